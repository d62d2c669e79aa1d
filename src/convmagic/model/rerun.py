"""The cells that "Restart and run again" runs."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from convmagic.model.cell_runs import CellRun

NEVER_RAN = "This kernel has never run it."


@dataclass(frozen=True)
class PageCell:
    """A code cell as the front end shows it now."""

    id: str | None
    source: str
    may_fail: bool = False  # it has the tag `raises-exception`, so the front end goes on after its error


@dataclass(frozen=True)
class RerunOptions:
    """How the user asked for it."""

    typed: bool = False
    skip: Collection[int] = ()  # execution counts if typed, else places in the question's list
    page: tuple[PageCell, ...] | None = None
    yes: str | None = None  # the digest of the question that this answers
    choose: bool = False  # ask, also if nothing calls for it


@dataclass(frozen=True)
class PlannedCell:
    source: str
    cell_id: str | None
    name: str
    last_run: CellRun | None = None
    may_fail: bool = False
    concern: str | None = None  # why the user is asked about it
    allowed: bool = False  # the user has agreed to whatever it does to files


@dataclass(frozen=True)
class Rerun:
    cells: tuple[PlannedCell, ...]
    # "page": JupyterLab runs its own cells. "colab": the kernel runs the page's. "history": it runs what it ran before.
    origin: Literal["page", "colab", "history"]
    last: CellRun  # the card's cell, as it ran then
    runs: tuple[CellRun, ...] = ()  # the newest of every cell
    skipped: tuple[PlannedCell, ...] = ()
    left_out: tuple[str, ...] = ()  # the names of cells that are taken to lie below the card, or to be corrected

    @property
    def digest(self) -> str:
        """Ties the user's yes to exactly what was shown."""
        shown = [(cell.cell_id, cell.source, cell.concern) for cell in self.cells]
        return hashlib.sha256(ascii(shown).encode()).hexdigest()

    @property
    def needs_asking(self) -> bool:
        return self.origin == "history" or any(cell.concern for cell in self.cells)

    @property
    def lost(self) -> tuple[str, ...]:
        """The names of the cells that ran after the card's, and do not run again."""
        again = {cell.last_run.key for cell in self.cells if cell.last_run}
        later = (run for run in self.runs if (run.began or 0) > (self.last.began or 0))
        return tuple(run.name for run in later if run.key not in again and not run.is_only_ours)

    def without(self, places: Collection[int]) -> "Rerun":
        """The last cell stays."""
        out = set(places) & set(range(len(self.cells) - 1))
        kept, skipped = ([cell for at, cell in enumerate(self.cells) if (at in out) is side] for side in (False, True))
        return replace(self, cells=tuple(kept), skipped=tuple(skipped))

    def allowing(self, every: bool) -> "Rerun":
        """Once the user has agreed to every cell, or to those that were said to endanger a file."""
        cells = (replace(cell, allowed=every or cell.concern not in (None, NEVER_RAN)) for cell in self.cells)
        return replace(self, cells=tuple(cells))
