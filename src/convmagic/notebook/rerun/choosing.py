"""Chooses the cells to run again: the page's own where it can be read, and else the last text that each cell ran."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from convmagic.notebook.cells import CellLog, CellRun

NEVER_RAN = "This kernel has never run it."


class Trail(NamedTuple):
    """The cells that led to a card."""

    earlier: tuple[CellRun, ...] = ()
    last: CellRun | None = None  # the one that shows the card
    has_failed: bool = False

    @property
    def failed(self) -> CellRun | None:
        return self.last if self.has_failed else None

    @property
    def can_rerun(self) -> bool:
        return self.last is not None and not all(run.is_only_ours for run in (*self.earlier, self.last))


@dataclass(frozen=True)
class PageCell:
    """A code cell as the front end shows it now."""

    id: str | None
    source: str
    may_fail: bool = False  # it has the tag `raises-exception`, so the front end goes on after its error


@dataclass(frozen=True)
class RerunOptions:
    """How the user asked for the cells to run again."""

    typed: bool = False
    skip: Collection[int] = ()  # execution counts if typed, else places in the question's list
    page: tuple[PageCell, ...] | None = None
    yes: str | None = None  # the digest of the question that this answers
    choose: bool = False  # ask, also if nothing calls for it
    tab: str = "any"  # of the browser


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
    tab: str = "any"  # of the browser, for origin "page"
    restarts: bool = True  # else only the card's cell runs

    @property
    def digest(self) -> str:
        """A hash of the question, so that the user's yes holds only for exactly what was shown."""
        shown = [(cell.cell_id, cell.source, cell.concern) for cell in self.cells]
        return hashlib.sha256(ascii(shown).encode()).hexdigest()

    @property
    def needs_asking(self) -> bool:
        return (self.origin == "history" and self.restarts) or any(cell.concern for cell in self.cells)

    @property
    def lost(self) -> tuple[str, ...]:
        """The names of the cells that ran after the card's, and do not run again."""
        again = {cell.last_run.key for cell in self.cells if cell.last_run}
        later = (run for run in self.runs if (run.began or 0) > (self.last.began or 0))
        return tuple(run.name for run in later if self.restarts and run.key not in again and not run.is_only_ours)

    def without(self, places: Collection[int]) -> "Rerun":
        """Leaves out the cells at these places. The last cell always stays."""
        out = set(places) & set(range(len(self.cells) - 1))
        kept, skipped = ([cell for at, cell in enumerate(self.cells) if (at in out) is side] for side in (False, True))
        return replace(self, cells=tuple(kept), skipped=tuple(skipped))

    def without_a_restart(self) -> "Rerun":
        return replace(self, cells=self.cells[-1:], left_out=(), restarts=False)

    def allowing(self, every: bool) -> "Rerun":
        """Lets cells change files: every one, or only those that the user was told would endanger a file."""
        cells = (replace(cell, allowed=every or cell.concern not in (None, NEVER_RAN)) for cell in self.cells)
        return replace(self, cells=tuple(cells))


class CannotRerun(Exception):
    """Its text says why."""


def agreed(rerun: Rerun, options: RerunOptions) -> Rerun | None:
    """The cells that the user has agreed to, or None if the user must be asked first."""
    if options.typed:
        rerun = without_numbers(rerun, options.skip)
        for cell in rerun.cells if rerun.origin == "history" else ():
            if cell.concern and cell.last_run and (later := later_text(cell.last_run, rerun.runs)):
                raise CannotRerun(
                    f"{cell.name} may be an earlier text of {later.name}, and it endangers a file. "
                    f"Add --skip {cell.last_run.number}, or choose the cells on the card"
                )
        return rerun.allowing(every=True)
    if options.yes == rerun.digest:
        return rerun.without(options.skip).allowing(every=rerun.origin == "history" and rerun.restarts)
    return None if options.yes or options.choose or rerun.needs_asking else rerun


def trail(log: CellLog, has_failed: bool) -> Trail:
    """The cells above the running one, taken to be those that had run before it first succeeded."""
    last = log.running
    if last is None:
        return Trail()
    worked = (at for at, run in enumerate(log.runs) if run.key == last.key and run.error in (None, "KeyboardInterrupt"))
    above = {run.key for run in log.runs[: next(worked, None)]} - {last.key}
    return Trail(tuple(run for run in newest(log.runs) if run.key in above), last, has_failed)


def newest(runs: Iterable[CellRun]) -> tuple[CellRun, ...]:
    """The last run of each cell, in the order in which the cells first ran."""
    runs = list(runs)
    ids = {run.source: run.cell_id for run in runs if run.cell_id}  # for those that ran before convmagic was loaded
    return tuple({run.cell_id or ids.get(run.source) or run.source: run for run in runs}.values())


def known_runs(trail: Trail, log: CellLog) -> tuple[CellRun, ...]:
    """The newest run of each cell. Those in the trail may be from before a restart."""
    return newest([*trail.earlier, *filter(None, [trail.last]), *log.every_run()])


def from_page(
    page: Sequence[PageCell], last: CellRun, runs: tuple[CellRun, ...], origin: Literal["page", "colab"]
) -> Rerun:
    by_key = {run.key: run for run in runs}
    cells = []
    for place, cell in enumerate(page, 1):
        run = by_key.get(cell.id or "") or by_key.get(cell.source)
        name = run.name if run else f"code cell {place}"
        cells.append(PlannedCell(cell.source, cell.id, name, run, cell.may_fail))
    ends = [at for at, cell in enumerate(page) if last.key in (cell.id, cell.source)]
    if not ends and by_key.keys().isdisjoint(cell.id for cell in page):  # its requests name cells in another way
        ends = [at for at, cell in enumerate(page) if last.is_same_cell(CellRun(cell.source))]
    if len(ends) != 1:
        raise CannotRerun("This card's cell is no longer on the page")
    return _rerun([cell for cell in cells[: ends[0] + 1] if cell.source.strip()], origin, last, runs)


def from_page_later(last: CellRun, runs: tuple[CellRun, ...], skip: Collection[int]) -> Rerun:
    """Leaves the choice until after the restart: while a typed command runs, the kernel cannot hear the page."""
    others = [PlannedCell(run.source, run.cell_id, run.name, run) for run in runs if run.key != last.key]
    every = Rerun((*others, PlannedCell(last.source, last.cell_id, last.name)), "page", last, runs)
    return replace(without_numbers(every, skip), cells=())


def confirmed_by(page: Sequence[PageCell], rerun: Rerun) -> Rerun:
    """Checks the cells against the page after the restart, during which the user may have edited them."""

    def key(cell: PlannedCell) -> str | None:
        return cell.last_run.key if cell.last_run else cell.cell_id

    now, skipped = from_page(page, rerun.last, rerun.runs, "page"), set(map(key, rerun.skipped))
    now = now.without([at for at, cell in enumerate(now.cells) if key(cell) in skipped])
    now = now if rerun.restarts else now.without_a_restart()
    if not rerun.cells:
        return now.allowing(every=True)
    if [(cell.cell_id, cell.source) for cell in now.cells] != [(cell.cell_id, cell.source) for cell in rerun.cells]:
        raise CannotRerun("The cells were edited during the restart")
    return rerun


def from_history(trail: Trail, runs: tuple[CellRun, ...], deleted: Collection[str]) -> Rerun:
    assert trail.last is not None
    if trail.last.cell_id in deleted:
        raise CannotRerun("This card's cell is no longer on the page")
    present = {run.key: run for run in runs if run.cell_id not in deleted and not run.is_command}
    led_here = [present[run.key] for run in (*trail.earlier, trail.last) if run.key in present]
    chosen = [run for run in led_here if not (run.error and later_text(run, runs)) or run.key == trail.last.key]
    before = (run for run in present.values() if (run.began or 0) <= (trail.last.began or 0))
    left_out = tuple(run.name for run in before if run not in chosen and not run.is_only_ours)
    cells = [PlannedCell(run.source, run.cell_id, run.name, run) for run in chosen]
    return replace(_rerun(cells, "history", trail.last, runs), left_out=left_out)


def later_text(run: CellRun, runs: Sequence[CellRun]) -> CellRun | None:
    """For a cell with no id: a later one that looks like an edit of it."""
    later = () if run.cell_id else (other for other in runs if (other.number or 0) > (run.number or 0))
    return next((other for other in later if run.is_same_cell(other)), None)


def without_numbers(rerun: Rerun, numbers: Collection[int]) -> Rerun:
    places = {cell.last_run.number: at for at, cell in enumerate(rerun.cells[:-1]) if cell.last_run}
    if unknown := set(numbers) - places.keys():
        listed = ", ".join(map(str, places)) or "none"
        raise CannotRerun(f"In[{min(unknown)}] is not among the cells that can be left out ({listed})")
    return rerun.without([places[number] for number in numbers])


def _rerun(
    cells: list[PlannedCell], origin: Literal["page", "colab", "history"], last: CellRun, runs: tuple[CellRun, ...]
) -> Rerun:
    if not cells:
        raise CannotRerun("There is no cell to run again")
    return Rerun(tuple(cells), origin, last, runs)
