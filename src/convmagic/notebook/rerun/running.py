"""Follows the cells as they run again in the new kernel, and keeps them from files that nobody was asked about."""

import os
import shutil
import threading
import time
from typing import Any

from convmagic.model.units import duration, listing, plural
from convmagic.notebook.cells import CellRun
from convmagic.notebook.rerun.choosing import PlannedCell, Rerun
from convmagic.notebook.rerun.concerns import files_at
from convmagic.probes.attempts import attempt
from convmagic.probes.file_watch import FileWatch

_WORK_WORTH_SAVING = 10.0  # seconds


class FileProtected(BaseException):
    """It is no `Exception`, so that the cell's own handlers do not carry on without the file."""

    def _render_traceback_(self) -> list[str]:
        return [f"convmagic stopped this cell before it removed or overwrote {self}."]


class Progress:
    def __init__(self, rerun: Rerun, shell: Any, files: FileWatch) -> None:
        self.rerun, self._shell, self._files = rerun, shell, files
        self.at = 0
        self.outcome: tuple[bool, str] | None = None  # whether every cell passed, and a sentence on how far it came
        self.began = self._cell_began = time.time()
        self._old: set[str] = set()  # files that were there, and have been appended to since
        self._protected: FileProtected | None = None

    @property
    def cell(self) -> PlannedCell:
        return self.rerun.cells[self.at]

    @property
    def place(self) -> str:
        return f"{self.cell.name}, cell {self.at + 1} of {len(self.rerun.cells)}"

    def cell_began(self, run: CellRun) -> bool:
        """Returns whether it is the cell that was to run next."""
        if run.source != self.cell.source:
            return False
        self._cell_began, self._protected = time.time(), None
        self._files.guard = None if self.cell.allowed else self._guard
        return True

    def cell_ended(self, error: BaseException | None) -> BaseException | None:
        """Returns what ends the run, also if the cell or one of its threads kept that to itself."""
        self._files.guard = None
        is_last = self.at + 1 == len(self.rerun.cells)
        error = self._protected or error
        if error and (is_last or not self.cell.may_fail):
            self.stop(error)
            return error
        if is_last:
            took = duration(time.time() - self.began)
            self.outcome = True, f"Ran {plural(len(self.rerun.cells), 'cell')} again, in {took}."
        else:
            self.at += 1
        return None

    def stop(self, error: BaseException) -> None:
        self._files.guard = None
        how = "Interrupted" if isinstance(error, KeyboardInterrupt) else f"Stopped by {type(error).__name__}"
        said = f"{how} at {self._place_now()}."
        if isinstance(error, FileProtected):
            said = f"Stopped at {self._place_now()}, before it removed or overwrote a file."
        if rest := len(self.rerun.cells) - self.at - 1:
            said += f" {plural(rest, 'later cell')} did not run."
        self.outcome = False, said

    def notes(self) -> list[str]:
        """Says which cells did not run again, and so what the new kernel lacks."""
        rerun, notes = self.rerun, []
        if rerun.skipped:
            notes.append(f"Left out, as you asked: {listing([cell.name for cell in rerun.skipped])}.")
        return [*notes, *absences(rerun)]

    def _place_now(self) -> str:
        """Where it stopped. A page has given its cells new numbers, so their old names are left out."""
        if self.rerun.origin == "page":
            return f"cell {self.at + 1} of {len(self.rerun.cells)}"
        return self.place

    def _guard(self, path: str, appends: bool) -> None:
        def is_old(file: str) -> bool:
            return file in self._old or (attempt(os.path.getctime, file) or self.began) < self.began - 0.02

        if not any(map(is_old, files_at(path))):
            return
        # Stopping a cell at the end of its training would lose the weights that it was about to save.
        has_worked = time.time() - self._cell_began > _WORK_WORTH_SAVING
        can_ask = self.rerun.origin == "page" and threading.current_thread() is threading.main_thread()
        if appends:
            self._old.add(path)
        elif has_worked and can_ask and self._user_agrees(path):
            self._files.guard = None
        elif has_worked and not can_ask and (copy := attempt(_copy_beside, path)):
            print(f"convmagic: This cell removes or overwrites {path}. What was there is now {copy}.")
        else:
            self._protected = FileProtected(path)
            raise self._protected

    def _user_agrees(self, path: str) -> bool:
        question = f"convmagic: This cell is about to remove or overwrite {path}. May it change your files? (yes/no) "
        answer = ""
        while answer not in ("yes", "y", "no", "n"):
            answer = self._shell.kernel.raw_input(question).strip().lower()
        return answer.startswith("y")


def _copy_beside(path: str) -> str:
    copy = f"{path}.before-{time.strftime('%Y%m%d-%H%M%S')}"
    if os.path.isdir(path):
        shutil.copytree(path, copy, symlinks=True)
    elif not os.path.exists(copy):
        shutil.copy2(path, copy)
    return copy


def absences(rerun: Rerun) -> list[str]:
    notes = []
    if rerun.lost:
        notes.append(f"The restart loses the variables of the cells that ran after the failure: {listing(rerun.lost)}.")
    if rerun.left_out:
        notes.append(f"Left out, as lying below the failed cell or corrected since: {listing(rerun.left_out)}.")
    return notes
