"""The session's offers and history, with a plain shell and a front end that only takes notes."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
from IPython.core.interactiveshell import InteractiveShell
from support import recorded
from support.fake_gpu import RECORDED
from traitlets.config import Config

from convmagic.diagnosis import diagnose
from convmagic.model.evidence import Evidence
from convmagic.probes import install
from convmagic.session import HANDOVER_VARIABLE
from convmagic.session.fix_history import Applied
from convmagic.session.front_end import CardAddress
from convmagic.session.session import Session

FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
FAILURE = diagnose(recorded.evidence("headroom"))


class Card:
    answered = True

    def __init__(self, address):
        self.address, self.told, self.spent, self.closed = address, [], False, False

    def tell(self, status, spent=False):
        self.told.append(status.headline)
        self.spent |= spent

    def restarting(self):
        self.told.append("restarting")

    def close(self):
        self.closed = True


class FrontEnd:
    busy, refusal = False, None

    def __init__(self):
        self.cards, self.lines, self.restarts = [], [], []

    def is_busy(self):
        return self.busy

    def show(self, report, on_click):
        return on_click and self.adopt(report, on_click, CardAddress(f"widget-{len(self.cards)}", "twin"))

    def show_line(self, report):
        self.lines.append(report.cause)

    def adopt(self, report, on_click, address):
        self.cards.append(Card(address))
        return self.cards[-1]

    def restart_refusal(self, env):
        return self.refusal

    def restart(self, env):
        self.restarts.append(env)


@pytest.fixture
def start(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"IPYTHONDIR": str(tmp_path)})
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(install, "variables_already_read", lambda: (FRACTION,))
    shell = InteractiveShell(config=Config({"HistoryManager": {"enabled": False}}), user_module=type(os)("notebook"))

    def start(earlier=None):
        front_end = FrontEnd()
        return Session(shell, front_end, earlier), front_end

    return start


def test_a_fix_restarts_when_its_cell_ends_and_the_next_session_confirms_the_cure(start):
    session, front_end = start()
    session.show(FAILURE, "train()")
    assert (session.apply("smaller-pool").tone, front_end.restarts) == ("working", [])
    assert session.apply("no-pool").tone == "refused"
    session.cell_finished("%convcheck --fix smaller-pool", passed=True)
    (env,) = front_end.restarts
    assert env[FRACTION] == FAILURE.fixes[0].env[FRACTION]

    os.environ.update(env)
    session, front_end = start()
    session.resume()
    (card,) = front_end.cards
    assert (card.address.widget_id, card.told) == ("widget-0", [f"Restarted. In force: {FRACTION}={env[FRACTION]}"])
    assert [attempt.fix for attempt in session.history.attempts()] == ["smaller-pool"]
    session.cell_finished("train()", passed=True)
    assert (card.told[-1], session.history.attempts()) == ("Cured: the cell that failed has run.", ())
    assert "already in force" in start(session)[0].apply("smaller-pool").headline


@pytest.mark.parametrize(("state", "said"), [({"busy": True}, "A cell is running"), ({"refusal": "No."}, "No.")])
def test_a_click_that_cannot_be_obeyed_changes_nothing(start, state, said):
    session, front_end = start()
    session.show(FAILURE, "train()")
    vars(front_end).update(state)
    session.click("fix:smaller-pool")
    assert front_end.cards[0].told[-1].startswith(said)
    assert (front_end.restarts, session.history.entries) == ([], [])


def test_an_offer_ends_when_the_cell_passes_or_a_check_is_clean_but_not_at_a_pasted_log(start):
    session, front_end = start()
    session.show(FAILURE, "train()")
    session.show(diagnose(replace(FAILURE.evidence, origin="log")))
    assert "smaller-pool" in session.offer.fixes
    session.cell_finished("train()", passed=True)
    assert (session.apply("smaller-pool").tone, front_end.cards[0].spent) == ("refused", True)
    session.show(FAILURE, "train()")
    session.show(diagnose(Evidence("check")))
    assert (session.apply("smaller-pool").tone, front_end.cards[0].closed) == ("refused", True)


def test_undoing_a_variable_of_unknown_timing_restarts(start):
    session, _ = start()
    session.history.entries.append(Applied("other", "Restart with it", "a cause", {"OTHER": "1"}, {"OTHER": None}))
    assert session.undo().headline == "Restarting the kernel…"


def test_a_problem_is_mentioned_once_and_no_problem_never(start):
    session, front_end = start()
    reports = (diagnose(Evidence("warning")), FAILURE, FAILURE)
    assert ([session.mention(report) for report in reports], front_end.lines) == ([False, True, False], ["headroom"])


def test_a_hand_over_of_version_1_is_taken_whole(start, tmp_path):
    evidence = json.loads((RECORDED / "jax-0.7.2/headroom.json").read_text())["evidence"] | {"spoiled": ["state"]}
    entry = {"fix": "smaller-pool", "title": "Restart with a smaller pool", "cause": "headroom", "env": {FRACTION: "1"}}
    data = {"version": 1, "entries": [entry], "expected_env": {FRACTION: "1"}, "evidence": evidence, "widget_id": "w"}
    Path(path := tmp_path / "hand-over.json").write_text(json.dumps(data))
    os.environ.update({HANDOVER_VARIABLE: str(path), FRACTION: "1"})
    session, _ = start()
    session.resume()
    report = session.offer.report
    assert (report.cause, report.evidence.failed_results) == ("headroom", ("state",))
    assert session.history.in_force("smaller-pool")
