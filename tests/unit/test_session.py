"""The session's offers and history, with a plain shell and a front end that only takes notes."""

import contextlib
import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
from IPython.core.interactiveshell import InteractiveShell
from support import recorded
from traitlets.config import Config

from convmagic.diagnosis import diagnose
from convmagic.model.evidence import Evidence
from convmagic.notebook.cells import CellLog
from convmagic.notebook.fixes.board import CELL_PASSED, CHECKED_AGAIN, SETTINGS_CHANGED
from convmagic.notebook.fixes.history import Applied, set_env
from convmagic.notebook.live_card import CardAddress
from convmagic.notebook.rerun.choosing import RerunOptions
from convmagic.notebook.session import Session
from convmagic.probes import install
from convmagic.watching.host import Host

pytestmark = pytest.mark.each_python

FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
FAILURE = diagnose(recorded.evidence("headroom"))


class Card:
    answered = True

    def __init__(self, address, on_click):
        self.address, self.click, self.told, self.offered, self.closed = address, on_click, [], None, None

    def tell(self, status, offered, lapsed):
        self.told.append(status and status.headline)
        self.offered = offered

    def restarting(self):
        self.told.append("restarting")

    def close(self, reason):
        self.closed = reason


class FrontEnd:
    busy, refusal = False, None

    def __init__(self):
        self.cards, self.lines, self.restarts = [], [], []

    def is_busy(self):
        return self.busy

    def show(self, report, on_click, rerun):
        return on_click and self.adopt(report, on_click, rerun, CardAddress(f"widget-{len(self.cards)}", "twin"))

    def show_line(self, report):
        self.lines.append(report.cause)

    def adopt(self, report, on_click, rerun, address):
        self.cards.append(Card(address, on_click))
        return self.cards[-1]

    def restart_refusal(self, env):
        return self.refusal

    def restart(self, env):
        self.restarts.append(env)

    def go_on(self, request, work):
        with contextlib.suppress(StopIteration):  # with no loop, since a browser test may have one running
            work(None).send(None)


class Kernel:
    """A session, and the events that the extension would send it."""

    def __init__(self, shell):
        self._shell, self.front_end, self._cells = shell, FrontEnd(), CellLog(shell)
        self.session = Session(shell, Host(), self.front_end, self._cells)
        self.cards = self.front_end.cards

    def run(self, source, cell_id=None, failure=None):
        self._cells.begin(SimpleNamespace(raw_cell=source, store_history=True, cell_id=cell_id))
        self._shell.history_manager.input_hist_raw.append(source)
        error = RuntimeError() if failure else None
        if failure:
            self.session.show(failure, failed=True)
        self.session.cell_finished(self._cells.end(error), error)

    def restarted(self):
        (env,) = self.front_end.restarts
        set_env(env)
        del self._shell.history_manager.input_hist_raw[1:]
        kernel = Kernel(self._shell)
        kernel.session.resume()
        return kernel


@pytest.fixture
def kernel(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"IPYTHONDIR": str(tmp_path)})
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(install, "variables_already_read", lambda: (FRACTION,))
    config = Config({"HistoryManager": {"enabled": False}})
    return Kernel(InteractiveShell(config=config, user_module=type(os)("notebook")))


def fixed(kernel, source="train()", cell_id=None):
    kernel.run(source, cell_id, FAILURE)
    kernel.cards[-1].click("fix:smaller-pool", RerunOptions())
    return kernel.restarted()


def test_a_fix_restarts_when_its_cell_ends_and_the_next_session_confirms_the_cure(kernel):
    kernel.run("train()", failure=FAILURE)
    assert (kernel.session.apply("smaller-pool").tone, kernel.front_end.restarts) == ("working", [])
    assert kernel.session.apply("no-pool").tone == "refused"
    kernel.run("%convcheck --fix smaller-pool")
    kernel = kernel.restarted()
    (card,), value = kernel.cards, FAILURE.fixes[0].env[FRACTION]
    assert (card.address.widget_id, card.told) == ("widget-0", [f"Restarted. In force: {FRACTION}={value}"])
    assert [attempt.fix for attempt in kernel.session.history.attempts()] == ["smaller-pool"]
    kernel.run("train()")
    assert (card.told[-1], kernel.session.history.attempts()) == (
        "Cured: the cell that failed has run.",
        (),
    )
    assert "already in force" in kernel.session.apply("smaller-pool").headline


@pytest.mark.parametrize(
    ("ids", "source", "settles"),
    [
        (("a", "a"), "anything_else()", True),
        (("a", "b"), "state = train(state, epochs=4)", False),
        ((None, None), "state = train(state, epochs=4)\nprint(1)", True),
        ((None, None), "state = make_state()", False),
        ((None, None), "state = test(state, epochs=30)", False),
    ],
)
def test_an_edited_cell_that_passes_clears_the_fix_without_claiming_a_cure(kernel, ids, source, settles):
    kernel = fixed(kernel, "state = train(state, epochs=30)", ids[0])
    kernel.run(source, ids[1])
    assert (kernel.session.history.attempts() == ()) is settles
    assert (kernel.cards[0].told[-1] == "The cell that failed has run after an edit.") is settles


@pytest.mark.parametrize(("state", "said"), [({"busy": True}, "A cell is running"), ({"refusal": "No."}, "No.")])
def test_a_click_that_cannot_be_obeyed_changes_nothing(kernel, state, said):
    kernel.run("train()", failure=FAILURE)
    vars(kernel.front_end).update(state)
    kernel.cards[0].click("fix:smaller-pool", RerunOptions())
    assert kernel.cards[0].told[-1].startswith(said)
    assert (kernel.front_end.restarts, kernel.session.history.entries) == ([], [])


def test_an_offer_outlasts_a_pasted_log_and_a_clean_check_but_not_its_cells_passing(kernel):
    kernel.run("train()", failure=FAILURE)
    kernel.session.show(diagnose(replace(FAILURE.evidence, origin="log")))
    kernel.session.show(diagnose(Evidence("check")))
    assert kernel.session.board.offering("smaller-pool")
    kernel.run("train()")
    assert (kernel.session.apply("smaller-pool").details, kernel.cards[0].offered) == ((CELL_PASSED,), [])


def test_a_checks_offer_ends_at_a_check_that_finds_otherwise(kernel):
    check = replace(FAILURE, evidence=replace(FAILURE.evidence, origin="check"))
    kernel.session.show(check)
    kernel.session.show(check)
    assert "smaller-pool" in kernel.cards[0].offered
    kernel.session.show(diagnose(Evidence("check")))
    assert [(card.told[-1], card.offered) for card in kernel.cards] == [(CHECKED_AGAIN, [])] * 2


def test_every_card_crosses_a_restart_and_an_undo_brings_their_fixes_back(kernel):
    kernel.run("evaluate()", failure=FAILURE)
    kernel = fixed(kernel)
    assert (kernel.cards[0].told, kernel.cards[0].offered) == ([SETTINGS_CHANGED], [])
    kernel.cards[0].click("undo", RerunOptions())
    kernel = kernel.restarted()
    assert [card.offered for card in kernel.cards] == [[fix.id for fix in FAILURE.fixes]] * 2


def test_the_oldest_of_too_many_cards_says_why_it_has_no_buttons(kernel):
    for count in range(9):
        kernel.run(f"train({count})", failure=FAILURE)
    assert [bool(card.closed) for card in kernel.cards] == [True] + [False] * 8
    assert "out of date" in kernel.cards[0].closed


def test_a_cure_is_taken_back_when_its_cell_fails_again(kernel):
    kernel = fixed(kernel)
    kernel.run("train()")
    kernel.run("train()", failure=FAILURE)
    assert [headline[:5] for headline in kernel.cards[0].told[-2:]] == ["Cured", SETTINGS_CHANGED[:5]]


def test_a_cell_whose_failing_call_is_commented_out_keeps_its_fixes(kernel):
    kernel.run("train()", "a", FAILURE)
    kernel.run("# train()\nprint(x.shape)", "a")
    assert kernel.session.board.offering("smaller-pool")


def test_undoing_a_variable_of_unknown_timing_restarts(kernel):
    kernel.session.history.entries.append(Applied("other", "It", "a cause", {"OTHER": "1"}, {"OTHER": None}))
    assert kernel.session.command("undo").headline == "Restarting the kernel…"


def test_a_problem_is_mentioned_once_and_no_problem_never(kernel):
    mentioned = [kernel.session.mention(report) for report in (diagnose(Evidence("warning")), FAILURE, FAILURE)]
    assert (mentioned, kernel.front_end.lines) == ([False, True, False], ["headroom"])
