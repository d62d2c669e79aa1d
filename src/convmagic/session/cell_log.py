"""Notes each cell that the user runs: its id, its time, its outcome and the files that it changed."""

import time
from dataclasses import replace
from typing import Any

from convmagic.model.cell_runs import CellRun, Request
from convmagic.probes.jax_start import frameworks_started
from convmagic.session.rerun.file_watch import FileWatch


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
        """With cells that ran unwatched. Only IPython 9 knows which of them failed."""
        history, known = self._shell.history_manager, max((run.number or 0 for run in self.runs), default=0)
        failed = getattr(history, "exceptions", {})
        for number, source in list(enumerate(history.input_hist_raw))[known + 1 :]:
            self.runs.append(CellRun(source, number, error=failed.get(number, {}).get("ename")))

    def loaded_by(self, info: Any) -> None:
        """The cell that loads the extension is in IPython's history already."""
        self._catch_up()
        if info.store_history and self.runs:
            self.begin(info, self.runs.pop().number)

    def note_load(self) -> None:
        if self.awaits_load:
            self.before_load, self.awaits_load = frameworks_started(), False

    def begin(self, info: Any, number: int | None = None) -> None:
        """A front end's own cells stay out of the history, and out of here."""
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
            self.runs.append(run := replace(run, error=type(error).__name__ if error else None))
        return run

    @property
    def is_running(self) -> bool:
        return self._running is not None

    @property
    def running(self) -> CellRun | None:
        """As far as it has come."""
        run = self._running
        return run and replace(run, seconds=time.time() - (run.began or 0), files=self.files.changed())

    def every_run(self) -> list[CellRun]:
        return [*self.runs, *filter(None, [self.running])]

    def request(self) -> Request:
        header = self._message().get("header") or {}
        return {key: value.isoformat() if hasattr(value, "isoformat") else value for key, value in header.items()}

    def _message(self) -> dict[str, Any]:
        return getattr(self._shell, "parent_header", None) or {}
