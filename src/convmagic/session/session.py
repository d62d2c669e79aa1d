"""A kernel's state: its last report, the fixes on offer, and those that were applied."""

import os
from dataclasses import dataclass, replace
from typing import Any

from convmagic import diagnosis
from convmagic.diagnosis.earlier_fixes import overwrite_warnings
from convmagic.model import settings
from convmagic.model.fix import Env, FitStep, Fix, FreeMemory, PlanCall, SetVariables, env_lines
from convmagic.model.report import Report
from convmagic.model.status import Status, cannot_restart, describe, in_force
from convmagic.planning import CallError
from convmagic.probes import install, steps
from convmagic.probes.attempts import attempt
from convmagic.session import checks, handover, in_place
from convmagic.session.cells import Cells
from convmagic.session.fix_history import Applied, FixHistory
from convmagic.session.front_end import Card, CardAddress, FrontEnd
from convmagic.session.restart import subshells
from convmagic.views.text import status_text


@dataclass
class Offer:
    """The report that `--fix` and the buttons act on."""

    report: Report
    fixes: dict[str, Fix]  # those that are still to be had
    failed_cell: str | None = None  # its source
    card: Card | None = None


class Session:
    def __init__(self, shell: Any, front_end: FrontEnd, earlier: "Session | None" = None) -> None:
        """`earlier` is this kernel's session from before the extension was reloaded."""
        self._shell, self._front_end = shell, front_end
        self.last_report: Report | None = earlier.last_report if earlier else None
        self.history: FixHistory = earlier.history if earlier else FixHistory()
        self.offer: Offer | None = None
        self._mentioned: set[object] = set()
        self._restart_due: Env | None = None
        self._restarting = False
        self._unannounced: tuple[Status, int] | None = None  # with the execution count at the restart
        self._known_overwrites: Env = {}

    def show(self, report: Report, failed_cell: str | None = None) -> None:
        self.last_report = report
        if not (report.evidence.here and (report.findings or report.evidence.plan)):  # nothing to click or watch
            self._front_end.show(report, None)
            if report.evidence.here and self.offer:
                self.offer.fixes = {}
            return
        self._offer(report, failed_cell).card = self._front_end.show(report, self.click)
        if report.evidence.attempts and (entry := self.history.undoable):
            self._tell(Status("note", f"Applied earlier: {entry.title}.", can_undo=True))

    def mention(self, report: Report) -> bool:
        """Shows one line, unless nothing is wrong or the same problem has had one. Returns whether it did."""
        problem = (report.cause, frozenset((conv.result, conv.operands) for conv in report.evidence.convs))
        if not report.findings or problem in self._mentioned:
            return False
        self._mentioned.add(problem)
        report = self.last_report = replace(report, checks=())  # the user asked for no check
        self._front_end.show_line(report)
        if any(fix.automatic for fix in report.fixes):
            self._offer(report)
        return True

    def close(self) -> None:
        if self.offer and self.offer.card:
            attempt(self.offer.card.close)
        self.offer = None

    def apply(self, fix_id: str) -> Status:
        offer = self.offer
        if offer is None or (fix := offer.fixes.get(fix_id)) is None:
            if self.history.in_force(fix_id):
                return Status("done", f"{fix_id} is already in force. Nothing changed.")
            offered = ", ".join(offer.fixes if offer else ()) or "nothing, until you run %convcheck or a cell fails"
            return Status("refused", f"{fix_id} is not on offer. Nothing changed. On offer: {offered}.")
        cause = offer.report.cause or ""
        if isinstance(fix.action, FreeMemory):
            self.history.entries.append(Applied(fix.id, fix.title, cause, failed_cell=offer.failed_cell))
            outcome = in_place.free(fix.action, self._shell)
            del offer.fixes[fix.id]
            if offer.card:
                offer.card.arrays_changed()
            return self._tell(Status("done", outcome, ("Run the cell again.",)))
        if isinstance(fix.action, FitStep):
            return self._fit_step(offer, fix, fix.action.name)
        if isinstance(fix.action, PlanCall):
            return self._add_plan(offer, fix.action.call)
        if not (fix.automatic and isinstance(fix.action, SetVariables)):
            return Status("refused", f"{fix.title}: this one is yours to do.", (fix.change,), fix.lines)

        env = settings.resolve(os.environ, fix.env, merge_flags=not fix.action.whole)
        entry = Applied(fix.id, fix.title, cause, env, {name: os.environ.get(name) for name in env}, offer.failed_cell)
        if fix.restart:
            return self._prepare_restart([*self.history.entries, entry], env)
        if not _still_unread(env):
            details = ("Run %convcheck again, and it will offer a restart.",)
            return self._tell(Status("refused", "JAX has started since the check. Nothing changed.", details))
        self.history.entries.append(entry)
        in_place.set_env(env)
        headline = f"In force, with no restart: {describe(env)}"
        return self._tell(in_force(headline, self.history.settings(), *fix.warnings), spent=True)

    def undo(self) -> Status:
        entry = self.history.undoable
        if entry is None:
            return Status("refused", "No fix has changed a setting here, so there is nothing to undo.")
        kept, env = [other for other in self.history.entries if other is not entry], entry.previous_env
        if entry.step:
            self.history.entries = kept
            done = in_place.unfit_step(entry.step, *self.history.steps.pop(entry.step), self._shell)
            return self._tell(Status("done", f"Undone: {entry.title}.", (done,), can_undo=bool(self.history.undoable)))
        if not _still_unread(env):
            return self._prepare_restart(kept, settings.resolve(os.environ, env, merge_flags=False), entry.title)
        in_place.set_env(env)
        self.history.entries = kept
        return self._tell(self._undone(entry.title, env))

    def click(self, action: str) -> None:
        if self._restart_due is not None or self._restarting:
            return
        fix_id = action.removeprefix("fix:")
        lines = fix.lines if self.offer and (fix := self.offer.fixes.get(fix_id)) else None
        if self._front_end.is_busy():
            status = Status("refused", "A cell is running, so nothing changed.", ("Click again when it ends.",), lines)
        else:
            try:
                status = self.undo() if action == "undo" else self.apply(fix_id)
            except Exception as error:
                status = Status("refused", f"That failed: {error}", lines=lines)
        self._tell(status)
        self._restart_if_due()

    def cell_finished(self, source: str | None, passed: bool) -> None:
        self._restart_if_due()
        offer = self.offer
        # Colab's and VS Code's own cells stay out of the history, and nobody sees what they print.
        if self._unannounced and self._unannounced[1] != self._shell.execution_count:
            if not (offer and offer.card and offer.card.answered):
                print(status_text(self._unannounced[0]))
            self._unannounced = None
        if passed and source and self.history.cell_passed(source):
            status = in_force("Cured: the cell that failed has run.", self.history.settings())
            if (entry := self.history.undoable) and entry.step:
                keep = (f"To make it permanent, put this after the definition of {entry.step}:",)
                status = Status("done", status.headline, keep, FitStep(entry.step).lines, True, undo_restarts=False)
            self._tell(status, spent=True)
        elif passed and source and offer and source == offer.failed_cell and offer.fixes:
            # A later --fix would throw away what the cell has made.
            self._tell(Status("done", "The cell that failed has run, so it needs no fix."), spent=True)
        known, self._known_overwrites = self._known_overwrites, self.history.overwritten()
        if (lost := self._known_overwrites) and lost != known:
            warnings = overwrite_warnings(lost, Cells(self._shell).assignments())
            headline = f"This cell changed {', '.join(lost)}, which a fix had set. The fix was:"
            print(status_text(self._tell(Status("refused", headline, warnings, env_lines(lost)))))

    def resume(self) -> None:
        """In a kernel that a fix has just restarted: checks the settings and tells the old card."""
        if (state := handover.take()) is None:
            return
        self.history.entries = list(state.entries)
        if state.subshells:
            attempt(subshells.revive_on_first_use, self._shell.kernel, state.subshells)
        actual = {name: os.environ.get(name) for name in state.expected_env}
        next_step = "Run the notebook again from the top."
        if actual != state.expected_env:
            details = ("A start-up script changed it. Put these lines in the first cell:",)
            status = Status("refused", f"Restarted, but {describe(actual)}.", details, env_lines(state.expected_env))
        elif state.undone:
            status = self._undone(state.undone, actual, next_step)
        else:
            warnings = overwrite_warnings(actual, state.evidence.assignments if state.evidence else ())
            status = in_force(f"Restarted. In force: {describe(actual)}", self.history.settings(), *warnings, next_step)
        self._unannounced = status, self._shell.execution_count
        if state.evidence:
            self.offer = Offer(diagnosis.diagnose(state.evidence, state.log), {})
            if state.widget_id:
                address = CardAddress(state.widget_id, state.twin_id)
                self.offer.card = self._front_end.adopt(self.offer.report, self.click, address)
                self._tell(status)

    def _fit_step(self, offer: Offer, fix: Fix, name: str) -> Status:
        if steps.is_fitted(self._shell.user_ns.get(name)):
            return self._tell(
                Status(
                    "done",
                    f"{name} is fitted already. Nothing changed.",
                    undo_restarts=False,
                    can_undo=name in self.history.steps,
                )
            )
        if not steps.can_be_fitted(self._shell.user_ns.get(name)):
            return self._tell(Status("refused", f"{name} is no longer the step that was checked. Nothing changed."))
        self.history.steps[name] = in_place.fit_step(name, self._shell)
        cause = offer.report.cause or ""
        self.history.entries.append(Applied(fix.id, fix.title, cause, failed_cell=offer.failed_cell, step=name))
        lost = ", ".join(offer.report.evidence.failed_results)
        details = (
            f"The failure left {lost} unusable, so make {'them' if ',' in lost else 'that'} again before you train."
            if lost
            else "Run the cell again.",
            f"Defining {name} again drops this. To make it permanent, put this after its definition:",
        )
        headline = f"{name} now recomputes activations, as far as it has to."
        return self._tell(Status("done", headline, details, fix.lines, can_undo=True, undo_restarts=False))

    def _add_plan(self, offer: Offer, call: str) -> Status:
        def progress(step: str | None, _: Report | None) -> None:
            self._tell(Status("working", step or "Checking…"))

        try:
            found = checks.check_call(self._shell, None, progress, call).evidence
        except CallError as error:
            return self._tell(Status("refused", f"There is no plan: {error}."))
        evidence = offer.report.evidence
        evidence = replace(evidence, plan=found.plan, gaps=tuple(dict.fromkeys([*evidence.gaps, *found.gaps])))
        report = diagnosis.diagnose(evidence, offer.report.log)
        if offer.card and not self._front_end.is_busy():  # a click has no cell to show a new card in
            offer.report = self.last_report = report
            offer.fixes = {fix.id: fix for fix in report.fixes}
            offer.card.redraw(report)
        else:
            self.show(report, offer.failed_cell)
        return self._tell(Status("note", "The card now has the step's plan."))

    def _offer(self, report: Report, failed_cell: str | None = None) -> Offer:
        self.close()
        self.offer = Offer(report, {fix.id: fix for fix in report.fixes}, failed_cell)
        return self.offer

    def _tell(self, status: Status, spent: bool = False) -> Status:
        if self.offer and spent:
            self.offer.fixes = {}
        if self.offer and self.offer.card:
            self.offer.card.tell(status, spent)
        return status

    def _undone(self, title: str, env: Env, *details: str) -> Status:
        details = (f"Now {describe(env)}.", *details)
        return Status("done", f"Undone: {title}.", details, can_undo=bool(self.history.undoable))

    def _prepare_restart(self, entries: list[Applied], env: Env, undone: str | None = None) -> Status:
        if self._restart_due is not None:
            return Status("refused", "A restart is already due. Nothing more changed.")
        if refusal := self._front_end.restart_refusal(env):
            return self._tell(cannot_restart(refusal, env))
        report, card = (self.offer.report, self.offer.card) if self.offer else (None, None)
        state = handover.Handover(
            entries=tuple(entries),
            expected_env=env,
            undone=undone,
            evidence=report.evidence if report else None,
            log=report.log if report else "",
            subshells=attempt(subshells.existing, getattr(self._shell, "kernel", None)) or (),
            **(card.address._asdict() if card else {}),
        )
        try:
            self._restart_due = env | handover.write(state)
        except OSError as error:
            return self._tell(cannot_restart(f"Cannot prepare the restart: {error}", env))
        details = ("Variables are lost, and queued cells are skipped. The new kernel starts with:",)
        return self._tell(Status("working", "Restarting the kernel…", details, env_lines(env)))

    def _restart_if_due(self) -> None:
        env, self._restart_due = self._restart_due, None
        if env is not None:
            self._restarting = True
            if self.offer and self.offer.card:
                self.offer.card.restarting()
            self._front_end.restart(env)


def _still_unread(env: Env) -> bool:
    return settings.unread(env, install.variables_already_read())
