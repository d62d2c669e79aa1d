"""Notes each cell that the user runs: its id, its time, its outcome and the files that it changed."""

import re
import time
from typing import Any, NamedTuple

from convmagic.probes.file_watch import FileWatch
from convmagic.probes.jax_private import frameworks_started

_ALIKE = 0.7  # of two sources, where the front end gives cells no id
_COMMAND = r"\s*(?:%convcheck\b.*|#.*)?"
_LOAD = r"\s*%(?:re|un)?load_ext\s+convmagic\s*(?:#.*)?"

Request = dict[str, str]  # the header of a cell's request, by which the front end places output


class CellRun(NamedTuple):  # a dataclass would add a millisecond to loading
    source: str
    number: int | None = None  # the execution count
    cell_id: str | None = None
    began: float | None = None  # None: it ran before convmagic was loaded
    seconds: float | None = None
    error: str | None = None  # the name of its exception
    files: tuple[str, ...] = ()  # the paths that it wrote or removed
    request: Request = {}  # noqa: RUF012

    @property
    def name(self) -> str:
        return f"In[{self.number}]"

    @property
    def key(self) -> str:
        """The same for every run of one cell, as far as that is known."""
        return self.cell_id or self.source

    @property
    def is_command(self) -> bool:
        """Whether it holds nothing but %convcheck."""
        lines = self.source.splitlines()
        return self.source.lstrip().startswith("%%convcheck") or all(re.fullmatch(_COMMAND, line) for line in lines)

    @property
    def is_only_ours(self) -> bool:
        return self.is_command or all(re.fullmatch(f"{_COMMAND}|{_LOAD}", line) for line in self.source.splitlines())

    def has_lost_a_call(self, edited: "CellRun") -> bool:
        """Whether an edit has removed a call, which may be the one that failed."""
        before, after = (set(re.findall(r"\b\w+\(", re.sub(r"(?m)^\s*#.*", "", run.source))) for run in (self, edited))
        return not before <= after

    def is_same_cell(self, other: "CellRun") -> bool:
        """Whether `other` is this one, perhaps edited."""
        if self.source == other.source or (self.cell_id and other.cell_id):
            return self.source == other.source or self.cell_id == other.cell_id
        if self.has_lost_a_call(other):
            return False
        from difflib import SequenceMatcher

        own, theirs = (re.findall(r"\w+|\S", run.source)[:2000] for run in (self, other))
        return SequenceMatcher(None, own, theirs, autojunk=False).ratio() >= _ALIKE


class CellLog:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self.runs: list[CellRun] = []
        self.deleted: set[str] = set()  # the ids of cells, which only JupyterLab reports
        self.files = FileWatch(shell.ipython_dir)
        # What had started when the notebook came to its %load_ext. None if IPython loads convmagic by itself.
        self.before_load: tuple[str, ...] | None = None
        self.awaits_load = True
        self._running: CellRun | None = None
        self._catch_up()

    def _catch_up(self) -> None:
        """Adds the cells that ran while convmagic was not loaded. Only IPython 9 knows which of them failed."""
        history, known = self._shell.history_manager, max((run.number or 0 for run in self.runs), default=0)
        failed = getattr(history, "exceptions", {})
        for number, source in list(enumerate(history.input_hist_raw))[known + 1 :]:
            self.runs.append(CellRun(source, number, error=failed.get(number, {}).get("ename")))

    def loaded_by(self, info: Any) -> None:
        """Begins the record of the cell that loads the extension, which is in IPython's history already."""
        self._catch_up()
        if info.store_history and self.runs:
            self.begin(info, self.runs.pop().number)

    def note_load(self) -> None:
        if self.awaits_load:
            self.before_load, self.awaits_load = frameworks_started(), False

    def begin(self, info: Any, number: int | None = None) -> None:
        """Begins a cell's record. A front end's own cells, which are not in the history, get none."""
        metadata = self._message().get("metadata") or {}
        cell_id = metadata.get("cellId") or metadata.get("colab", {}).get("cell_id") or getattr(info, "cell_id", None)
        self.deleted.update(metadata.get("deletedCells") or ())
        self.deleted.discard(cell_id)
        number = number or metadata.get("shownAs") or max(len(self._shell.history_manager.input_hist_raw), 1)
        run = CellRun(info.raw_cell, number, cell_id and str(cell_id), time.time(), request=self.request())
        self._running = run if info.store_history else None
        self.files.begin()

    def end(self, error: BaseException | None) -> CellRun | None:
        run, self._running = self.running, None
        self.files.end()
        if run:
            self.runs.append(run := run._replace(error=type(error).__name__ if error else None))
        return run

    @property
    def is_running(self) -> bool:
        return self._running is not None

    @property
    def running(self) -> CellRun | None:
        """The running cell, with its time and its files so far."""
        run = self._running
        return run and run._replace(seconds=time.time() - (run.began or 0), files=self.files.changed())

    def every_run(self) -> list[CellRun]:
        return [*self.runs, *filter(None, [self.running])]

    def request(self) -> Request:
        header = self._message().get("header") or {}
        return {key: value.isoformat() if hasattr(value, "isoformat") else value for key, value in header.items()}

    def _message(self) -> dict[str, Any]:
        return getattr(self._shell, "parent_header", None) or {}
