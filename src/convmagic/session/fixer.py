"""Carries out the fix that the user picks, confirms it, and takes it back."""

import os
from typing import TYPE_CHECKING

from convmagic import diagnosis
from convmagic.diagnosis.earlier_fixes import overwrite_warnings
from convmagic.model import settings
from convmagic.model.report import env_lines
from convmagic.probes import install
from convmagic.probes.attempts import attempt
from convmagic.session import handover, in_place
from convmagic.session.cells import Cells
from convmagic.session.fix_history import Applied, ledger
from convmagic.session.restart import replacing, subshells
from convmagic.views.fixes import Status
from convmagic.views.text import status_text

if TYPE_CHECKING:
    from convmagic.notebook.extension import Extension
    from convmagic.session.session import Desk

_BY_HAND = "Restart it yourself, and run these lines before JAX does anything:"


class Fixer:
    def __init__(self, extension: "Extension", desk: "Desk") -> None:
        self._extension, self._shell, self._desk = extension, extension.shell, desk
        self._restart_env: dict[str, str | None] | None = None  # of the restart that is due
        self._unannounced: Status | None = None
        self._count_at_restart: int | None = None
        self._known_overwrites: dict[str, str | None] = {}

    def apply(self, fix_id: str) -> Status:
        fix = self._desk.offers.get(fix_id)
        if fix is None or self._desk.report is None:
            if ledger.in_force(fix_id):
                return Status("done", f"{fix_id} is already in force. Nothing changed.")
            offered = ", ".join(self._desk.offers) or "nothing, until you run %convcheck or a cell fails"
            return Status("refused", f"{fix_id} is not on offer. Nothing changed. On offer: {offered}.")
        if not fix.automatic:
            return Status("refused", f"{fix.title}: this one is yours to do.", (fix.change,), fix.lines)
        env = settings.resolve(os.environ, fix.env, merge_flags=not fix.exact) if fix.env else {}
        previous = {name: os.environ.get(name) for name in env}
        entry = Applied(fix.id, fix.title, self._desk.report.cause or "", env, previous, self._desk.failed_cell)
        if fix.restart:
            return self._restart([*ledger.entries, entry], env)
        if env and not _still_unread(env):
            details = ("Run %convcheck again, and it will offer a restart.",)
            return self._desk.tell(Status("refused", "JAX has started since the check. Nothing changed.", details))
        ledger.entries.append(entry)
        if env:
            in_place.set_env(env)
            self._desk.offers = {}
            status = _in_force(f"In force, with no restart: {_describe(env)}", ledger.settings(), *fix.warnings)
            return self._desk.tell(status, "spent")
        outcome = in_place.apply(fix.id, self._shell)
        del self._desk.offers[fix.id]
        if self._desk.card:
            self._desk.card.memory.arrays_changed()
        return self._desk.tell(Status("done", outcome, ("Run the cell again.",)))

    def undo(self) -> Status:
        entry = ledger.undoable
        if entry is None:
            return Status("refused", "No fix has changed a setting here, so there is nothing to undo.")
        kept = [other for other in ledger.entries if other is not entry]
        env = entry.previous_env
        if not _still_unread(env):
            return self._restart(kept, settings.resolve(os.environ, env, merge_flags=False), undone=entry.title)
        in_place.set_env(env)
        ledger.entries = kept
        return self._desk.tell(_undone(entry.title, env))

    def cell_finished(self, source: str | None, passed: bool) -> None:
        if self._restart_env is not None:
            self._begin_restart()
        # Colab's and VS Code's own cells stay out of the history, and nobody sees what they print.
        if self._unannounced and self._shell.execution_count != self._count_at_restart:
            if not (self._desk.card and self._desk.card.answered):
                print(status_text(self._unannounced))
            self._unannounced = None
        if passed and source and ledger.cell_passed(source):
            self._desk.offers = {}
            self._desk.tell(_in_force("Cured: the cell that failed has run.", ledger.settings()), "spent")
        elif passed and source and source == self._desk.failed_cell and self._desk.offers:
            self._desk.offers = {}  # or a later --fix would throw away what the cell has made
            self._desk.tell(Status("done", "The cell that failed has run, so it needs no fix."), "spent")
        if not ledger.entries:
            return
        overwritten = ledger.overwritten()
        if overwritten != self._known_overwrites:
            self._known_overwrites = overwritten
            if overwritten:
                warnings = overwrite_warnings(overwritten, Cells(self._shell).assignments())
                headline = f"This cell changed {', '.join(overwritten)}, which a fix had set. The fix was:"
                print(status_text(self._desk.tell(Status("refused", headline, warnings, env_lines(overwritten)))))

    def resume(self) -> None:
        """In a kernel that a fix has just restarted: checks the settings and tells the old card."""
        state = handover.take()
        if state is None:
            return
        ledger.entries = list(state.entries)
        if state.subshells:
            attempt(subshells.revive_on_first_use, self._shell.kernel, state.subshells)
        actual = {name: os.environ.get(name) for name in state.expected_env}
        next_step = "Run the notebook again from the top."
        if actual != state.expected_env:
            details = ("A start-up script changed it. Put these lines in the first cell:",)
            status = Status("refused", f"Restarted, but {_describe(actual)}.", details, env_lines(state.expected_env))
        elif state.undone:
            status = _undone(state.undone, actual, next_step)
        else:
            warnings = overwrite_warnings(actual, state.evidence.assignments if state.evidence else ())
            status = _in_force(f"Restarted. In force: {_describe(actual)}", ledger.settings(), *warnings, next_step)
        self._unannounced, self._count_at_restart = status, self._shell.execution_count
        if state.evidence:
            self._desk.report = diagnosis.diagnose(state.evidence, state.log)
            if state.widget_id:
                attempt(self._desk.open_card, self._desk.report, state.twin_id, state.widget_id)
                self._desk.tell(status)

    def click(self, action: str) -> None:
        if self._restart_env is not None or (self._desk.card and self._desk.card.widget.phase == "restarting"):
            return
        fix = self._desk.offers.get(action.removeprefix("fix:"))
        lines = fix.lines if fix else None
        if self._extension.busy:
            status = Status("refused", "A cell is running, so nothing changed.", ("Click again when it ends.",), lines)
        else:
            try:
                status = self.undo() if action == "undo" else self.apply(action.removeprefix("fix:"))
            except Exception as error:
                status = Status("refused", f"That failed: {error}", lines=lines)
        self._desk.tell(status)
        if self._restart_env is not None:
            self._begin_restart()

    def _restart(self, entries: list[Applied], env: dict[str, str | None], undone: str | None = None) -> Status:
        if self._restart_env is not None:
            return Status("refused", "A restart is already due. Nothing more changed.")
        if refusal := replacing.refusal(self._shell, env):
            return self._desk.tell(Status("refused", refusal, (_BY_HAND,), env_lines(env)))
        state = handover.Handover(
            entries=tuple(entries),
            expected_env=env,
            undone=undone,
            evidence=self._desk.report.evidence if self._desk.report else None,
            log=self._desk.report.log if self._desk.report else "",
            widget_id=self._desk.card.widget.model_id if self._desk.card else None,
            twin_id=self._desk.card.widget.twin_id if self._desk.card else "",
            subshells=attempt(subshells.existing, self._shell.kernel) or (),
        )
        try:
            self._restart_env = env | handover.write(state)
        except OSError as error:
            return self._desk.tell(
                Status("refused", f"Cannot prepare the restart: {error}", (_BY_HAND,), env_lines(env))
            )
        details = ("Variables are lost, and queued cells are skipped. The new kernel starts with:",)
        return self._desk.tell(Status("working", "Restarting the kernel…", details, env_lines(env)))

    def _begin_restart(self) -> None:
        env, self._restart_env = self._restart_env or {}, None
        if self._desk.card:
            self._desk.card.memory.stop()
            self._desk.card.widget.phase = "restarting"
        replacing.schedule(self._shell, env, self._extension.streams)


def _undone(title: str, env: dict[str, str | None], *details: str) -> Status:
    return Status("done", f"Undone: {title}.", (f"Now {_describe(env)}.", *details), can_undo=bool(ledger.undoable))


def _in_force(headline: str, env: dict[str, str | None], *details: str) -> Status:
    if not env:
        return Status("done", headline, details)
    keep = "An ordinary restart drops the setting. To keep it, put this in the first cell:"
    return Status("done", headline, (*details, keep), env_lines(env), can_undo=True)


def _describe(env: dict[str, str | None]) -> str:
    return ", ".join(f"{name} is unset" if value is None else f"{name}={value}" for name, value in env.items())


def _still_unread(env: dict[str, str | None]) -> bool:
    return not env.keys() & set(install.variables_already_read())
