"""Carries out a fix, or takes the last one back."""

import gc
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from convmagic.model import settings
from convmagic.model.fix import Env, FitCalls, Fix, FreeMemory, PlanCall, SetVariables, Start, Status, describe
from convmagic.model.report import Report
from convmagic.model.units import size
from convmagic.notebook.cells import CellLog
from convmagic.notebook.fixes.board import Board, Offer
from convmagic.notebook.fixes.handover import Restart
from convmagic.notebook.fixes.history import Applied, FixHistory, set_env
from convmagic.notebook.fixes.keeping import Keeping
from convmagic.notebook.front_end import FrontEnd
from convmagic.notebook.rerun import choosing
from convmagic.notebook.rerun import question as rerun_views
from convmagic.notebook.rerun.choosing import Rerun, RerunOptions
from convmagic.notebook.rerun.concerns import with_concerns
from convmagic.notebook.rerun.running import absences
from convmagic.probes import exceptions, frameworks, install, system
from convmagic.probes.attempts import attempt
from convmagic.steps import CallError, hooks
from convmagic.watching.host import Host


@dataclass(frozen=True)
class Applying:
    shell: Any
    host: Host
    front_end: FrontEnd
    cells: CellLog
    history: FixHistory
    board: Board
    keeping: Keeping
    restart: Restart
    revise: Callable[[Offer, Report], None]
    run_again: Callable[[Rerun, Offer], None]  # in this kernel

    def apply(self, offer: Offer, fix: Fix, again: RerunOptions | None) -> Status | None:
        """With `again` it runs the cells again. None means that the card now asks about them."""
        assert offer.report is not None
        entry = Applied(fix.id, fix.title, offer.report.cause or "", failed_cell=offer.trail.failed)
        if not fix.automatic:
            return Status("refused", f"{fix.title}: this one is yours to do.", (fix.change,), fix.lines)
        if isinstance(fix.action, FitCalls):
            return self.fit_calls(offer, again)
        if again and not fix.restart:
            return Status("refused", f"{fix.id} needs no restart, so it takes no --rerun. Nothing changed.")
        if isinstance(fix.action, FreeMemory):
            return self._free(offer, entry, fix.action)
        if isinstance(fix.action, PlanCall):
            return self._add_plan(offer, offer.report)
        assert isinstance(fix.action, SetVariables)
        env = settings.resolve(os.environ, fix.env, merge_flags=not fix.action.whole)
        entry = replace(entry, env=env, previous_env={name: os.environ.get(name) for name in env})
        if fix.restart:
            return self._restart_with(offer, (*self.history.entries, entry), again, f"rerun:{fix.id}")
        entry = replace(entry, for_commands=fix.action.start is Start.NEXT_COMMAND)
        if not (entry.for_commands or _still_unread(env)):
            details = ("Run %convcheck again, and it will offer a restart.",)
            return self.board.tell(
                offer, Status("refused", "JAX has started since the check. Nothing changed.", details)
            )
        self.history.entries.append(entry)
        set_env(env)
        again_by_hand = ["Run the command again."] * entry.for_commands
        status = self.keeping.in_force(f"In force, with no restart: {describe(env)}", *fix.warnings, *again_by_hand)
        return self.board.announce(offer, status)

    def retry(self, offer: Offer, again: RerunOptions) -> Status | None:
        """Restarts and runs the cells again, with the settings as they are."""
        return self._restart_with(offer, tuple(self.history.entries), again, "retry")

    def undo(self, offer: Offer | None) -> Status:
        entry = self.history.undoable
        if entry is None:
            return Status("refused", "No fix has changed a setting here, so there is nothing to undo.")
        rest, env = [other for other in self.history.entries if other is not entry], entry.previous_env
        if not (entry.for_commands or _still_unread(env)):
            env = settings.resolve(os.environ, env, merge_flags=False)
            status = self.restart.prepare(self.board, offer, entries=tuple(rest), expected_env=env, undone=entry.title)
            return self.board.tell(offer, status)
        set_env(env)
        self.history.entries = rest
        return self.board.announce(offer, self.undone(entry.title, env))

    def undone(self, title: str, env: Env, *details: str) -> Status:
        status = Status("done", f"Undone: {title}.", (f"Now {describe(env)}.", *details))
        if kept := {name: value for name, value in self.keeping.kept().items() if env.get(name, value) != value}:
            still = f"This is still kept for this notebook, and comes back at an ordinary restart: {describe(kept)}"
            status = replace(status, details=(*status.details, still), keeping="forget")
        return replace(status, can_undo=bool(self.history.undoable))

    def _restart_with(
        self, offer: Offer, entries: tuple[Applied, ...], again: RerunOptions | None, action: str
    ) -> Status | None:
        try:
            rerun = self._cells_to_run(offer, again, action) if again else None
        except choosing.CannotRerun as reason:
            return Status("refused", f"{reason}. Nothing changed.")
        if again and not rerun:
            return None
        status = self.restart.prepare(self.board, offer, entries=entries, expected_env=entries[-1].env, rerun=rerun)
        self.board.tell(offer, status)
        if rerun and status.tone == "working" and again and again.typed:
            return replace(status, details=(*rerun_views.announcement(rerun), *absences(rerun), *status.details))
        return status

    def _cells_to_run(self, offer: Offer, again: RerunOptions, action: str, restarts: bool = True) -> Rerun | None:
        if (last := offer.trail.last) is None:
            raise choosing.CannotRerun("There is no cell to run again")
        if not restarts and not hasattr(self.shell, "kernel"):
            raise choosing.CannotRerun("Only a notebook's cell can be run again")
        runs = choosing.known_runs(offer.trail, self.cells)
        if again.page is not None:
            rerun = replace(choosing.from_page(again.page, last, runs, "page"), tab=again.tab)
        elif (page := self.front_end.read_page()) is not None:
            rerun = choosing.from_page(page, last, runs, "colab")
        elif again.typed and any(other.card and other.card.has_page for other in self.board):
            return replace(choosing.from_page_later(last, runs, again.skip), restarts=restarts)
        else:
            rerun = choosing.from_history(offer.trail, runs, self.cells.deleted)
        rerun = with_concerns(rerun if restarts else rerun.without_a_restart(), self.shell, self.cells.files)
        agreed = choosing.agreed(rerun, again)
        if agreed is None and offer.card:
            offer.card.show_unsaved(rerun_views.question(rerun, action, absences(rerun)))
        return agreed

    def _free(self, offer: Offer, entry: Applied, action: FreeMemory) -> Status:
        self.history.entries.append(entry)
        outcome = _free_torch_cache() if action.holder == "torch-cache" else _drop_traceback(self.shell)
        offer.withdrawn.add(entry.fix)
        if offer.card:
            offer.card.arrays_changed()
        return self.board.tell(offer, Status("done", outcome, ("Run the cell again.",)))

    def fit_calls(self, offer: Offer | None, again: RerunOptions | None = None) -> Status | None:
        """With `again` it runs the failed cell again. None means that the card now asks about that."""
        if "jax" in sys.modules and not hooks.can_fit():
            return Status("refused", f"Fitting cannot work with JAX {frameworks.jax_version()}. Nothing changed.")
        if os.environ.get(settings.FIT) == "1" and not again:
            return Status("done", "Calls are fitted already. Nothing changed.")
        try:
            rerun = self._cells_to_run(offer, again, "rerun:recompute", restarts=False) if offer and again else None
        except choosing.CannotRerun as reason:
            return Status("refused", f"{reason}. Nothing changed.")
        if again and not rerun:
            return None
        report, env = offer and offer.report, {settings.FIT: "1"}
        cause, failed = (report.cause if report else None) or "", offer.trail.failed if offer else None
        self.history.entries.append(Applied("recompute", "Make it fit", cause, dict(env), dict.fromkeys(env), failed))
        set_env(dict(env))
        lost = ", ".join(report.evidence.failed_results) if report else ""
        details = [f"The failure left {lost} unusable, so make {'them' if ',' in lost else 'that'} again."] * bool(lost)
        details += ["Run the cell again."] * bool(failed and not rerun)
        status = self.keeping.in_force("From now on, a call that would not fit is made to fit.", *details)
        self.board.announce(offer, status)
        if offer and rerun and not lost:
            self.run_again(rerun, offer)
        return status

    def _add_plan(self, offer: Offer, report: Report) -> Status:
        from convmagic.watching import call_plans  # late, since it imports JAX

        self.board.tell(offer, Status("working", "Pricing the ways out…"))
        try:
            self.revise(offer, call_plans.with_prices(self.host, report))
        except CallError as error:
            return self.board.tell(offer, Status("refused", f"There is no plan: {error}."))
        where = "The card now has" if not self.front_end.is_busy() else "A new card has"
        return self.board.tell(offer, Status("note", f"{where} the ways out, with their prices."))


def _still_unread(env: Env) -> bool:
    return settings.unread(env, install.variables_already_read())


def _free_torch_cache() -> str:
    def reserved() -> int:
        return sum(reserved for reserved, _ in frameworks.torch_memory().values())

    before = reserved()
    if cuda := frameworks.torch_cuda():
        gc.collect()
        cuda.empty_cache()
    return f"PyTorch gave back {size(before - reserved())}."


def _drop_traceback(shell: Any) -> str:
    def in_use() -> int:
        pools = [pool.in_use for pool in (attempt(frameworks.jax_pools) or {}).values() if pool]
        return sum(pools) if pools else system.read_host().own or 0

    before = in_use()
    for error in exceptions.chain(getattr(sys, "last_value", None)):
        traceback.clear_frames(error.__traceback__)
        for frame, _ in traceback.walk_tb(error.__traceback__):
            _ = frame.f_locals  # before Python 3.13 this is a copy, refreshed only when it is read
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)
    shell.InteractiveTB.tb = None
    gc.collect()
    return f"Dropping the traceback freed {size(max(before - in_use(), 0))}."
