"""Takes a session across a restart: prepares it, sets it off, and reads in the new kernel what was handed over.

It holds cells' text, so its file has no name. Only a descriptor leads to it, and it ends with the process.
"""

import json
import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from convmagic import diagnosis
from convmagic.model import stored
from convmagic.model.evidence import Evidence
from convmagic.model.fix import Env, Status, cannot_restart, env_lines
from convmagic.notebook import HANDOVER_VARIABLE
from convmagic.notebook.cells import CellLog, Request
from convmagic.notebook.fixes.board import Offer
from convmagic.notebook.fixes.history import Applied
from convmagic.notebook.front_end import FrontEnd
from convmagic.notebook.rerun.choosing import Rerun, Trail
from convmagic.notebook.restart import editors
from convmagic.probes import processes
from convmagic.probes.attempts import attempt


@dataclass(frozen=True)
class HandedOffer:
    evidence: Evidence | None = None
    log: str = ""
    settings: Env = field(default_factory=dict)
    trail: Trail = field(default_factory=Trail)
    request: Request = field(default_factory=dict)
    ended: str | None = None
    withdrawn: tuple[str, ...] = ()
    widget_id: str | None = None
    twin_id: str = ""
    asked: bool = False  # the restart is this one's


@dataclass(frozen=True)
class Handover:
    entries: tuple[Applied, ...]
    expected_env: Env
    undone: str | None = None  # the title of the fix that this restart takes back
    offers: tuple[HandedOffer, ...] = ()
    rerun: Rerun | None = None
    request: Request = field(default_factory=dict)  # of the cell under which the new kernel writes
    clicked: bool = False
    subshells: tuple[str, ...] = ()
    first_env: Env = field(default_factory=dict)  # what the front end started the kernel with
    before_load: tuple[str, ...] | None = None


def write(handover: Handover) -> Env:
    """Returns the environment that leads the next kernel to it."""
    with tempfile.TemporaryFile("w") as file:
        json.dump(stored.to_json(handover), file)
        file.flush()
        os.set_inheritable(descriptor := os.dup(file.fileno()), True)
    return {HANDOVER_VARIABLE: f"{os.getpid()}:{descriptor}"}


def take() -> Handover | None:
    pid, descriptor = map(int, os.environ.pop(HANDOVER_VARIABLE).split(":"))
    if pid != os.getpid():  # a child of a kernel in which convmagic failed to load
        return None
    with open(descriptor) as file:
        file.seek(0)
        return attempt(stored.from_json, Handover, json.load(file))  # pip may have replaced convmagic meanwhile


class Restart:
    def __init__(self, shell: Any, front_end: FrontEnd, cells: CellLog) -> None:
        self._shell, self._front_end, self._cells = shell, front_end, cells
        self._due: Env | None = None
        self.is_coming = False

    def prepare(self, offers: Iterable[Offer], asker: Offer | None, **state: Any) -> Status:
        """`state` holds the other fields of the hand-over."""
        env, rerun = state["expected_env"], state.get("rerun")
        if self.is_coming:
            return Status("refused", "A restart is already due. Nothing more changed.")
        changes = env
        if rerun and "PATH" in (first := self._first_env()):  # else the process has written its title over it
            # A deleted cell's variables must go, and the other cells will set theirs again.
            fixed = {name: value for entry in state["entries"] for name, value in entry.env.items()}
            changes = dict.fromkeys(os.environ) | first | fixed
        if refusal := self._front_end.restart_refusal(changes):
            return cannot_restart(refusal, env)
        clicked = not self._front_end.is_busy()
        handed = Handover(
            offers=tuple(_handed(offer, offer is asker) for offer in offers),
            request=asker.request if asker and clicked else self._cells.request(),
            clicked=clicked,
            subshells=attempt(editors.subshells, getattr(self._shell, "kernel", None)) or (),
            first_env=self._first_env(),
            before_load=self._cells.before_load,
            **state,
        )
        try:
            self._due = changes | write(handed)
        except OSError as error:
            return cannot_restart(f"Cannot prepare the restart: {error}", env)
        self.is_coming = True
        details = ("Variables are lost, and queued cells are skipped. The new kernel starts with:",)
        return Status("working", "Restarting the kernel…", details, env_lines(env))

    def set_off_if_due(self, offers: Iterable[Offer]) -> None:
        env, self._due = self._due, None
        if env is not None:
            for offer in offers:
                if offer.card:
                    offer.card.restarting()
            self._front_end.restart(env)

    def take_over(self) -> Handover | None:
        state = take()
        if state and state.subshells:
            attempt(editors.revive_subshells, self._shell.kernel, state.subshells)
        if state:
            self._shell._convmagic_first_env = state.first_env
            self._cells.before_load, self._cells.awaits_load = state.before_load, state.before_load is not None
        return state

    def _first_env(self) -> Env:
        return getattr(self._shell, "_convmagic_first_env", None) or attempt(processes.starting_env) or {}


def revived(handed: HandedOffer) -> Offer:
    report = diagnosis.diagnose(handed.evidence, handed.log) if handed.evidence else None
    offer = Offer(report, handed.settings, handed.trail, handed.request, ended=handed.ended)
    offer.withdrawn.update(handed.withdrawn)
    offer.outlive_kernel()
    return offer


def _handed(offer: Offer, asked: bool) -> HandedOffer:
    evidence, log = (offer.report.evidence, offer.report.log) if offer.report else (None, "")
    handed = HandedOffer(evidence, log, offer.settings, offer.trail, offer.request, offer.ended, tuple(offer.withdrawn))
    return replace(handed, asked=asked, **(offer.card.address._asdict() if offer.card else {}))
