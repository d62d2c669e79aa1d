"""The thread that keeps the history of GPU memory. It loads with the extension, so it imports the rest late."""

import atexit
import contextlib
import contextvars
import os
import sys
import threading
import time
from typing import TYPE_CHECKING, NamedTuple

from convmagic.probes import DRIVER_FILES, jax_private
from convmagic.watching.host import Host

if TYPE_CHECKING:
    from convmagic.watching.leaks import LeakWatch

INTERVAL = 0.5
_LONGEST_INTERVAL = 5.0
_CPU_SHARE = 0.004  # where a sample takes long, as with many GPUs, they come less often
_SHORTEST_GAP = 0.05
_PATIENCE = 0.5  # with a sample that is under way


class _Cells(NamedTuple):
    """The cells' clocks. They are replaced whole, so that the thread needs no lock to read them."""

    begun: int = 0
    spent: float = 0.0  # in those that have ended
    began: float | None = None  # the running one
    context: contextvars.Context | None = None  # by which ipykernel 7 knows the cell that an output is for


class Sampler:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._leaks: LeakWatch | None = None
        self._warnings: list[dict[str, str]] = []  # that wait for a cell to show in
        self._origin, self._cells = time.monotonic(), _Cells()
        self._thread: threading.Thread | None = None
        self._wake, self._closed, self._sampling = threading.Event(), threading.Event(), threading.RLock()

    def cell_began(self, is_users: bool) -> None:
        if self._thread is None:
            if not (any(map(os.path.exists, DRIVER_FILES)) or "pynvml" in sys.modules):
                return
            self._start()
        if is_users:  # nobody sees the output of a front end's own cells
            begun, spent, *_ = self._cells
            self._cells = _Cells(begun + 1, spent, time.monotonic(), contextvars.copy_context())
            self._show_warnings()

    def cell_ended(self) -> None:
        if self._cells.began is not None:
            self._cells = _Cells(self._cells.begun, self._clocks()[1])
            self._wake.set()  # a short cell gets a sample too

    def _clocks(self) -> tuple[float, float, int]:
        cells, now = self._cells, time.monotonic()
        return now - self._origin, cells.spent + (0 if cells.began is None else now - cells.began), cells.begun

    def close(self) -> None:
        self._closed.set()
        self._wake.set()
        if self._thread and self._thread.is_alive():
            atexit.unregister(self.close)
            self._thread.join(_PATIENCE)
        self._host.memory = None

    def _start(self) -> None:
        self._thread = threading.Thread(target=self._run, name="convmagic-history", daemon=True)
        with contextlib.suppress(RuntimeError):  # the system has no thread to spare
            self._thread.start()
            atexit.register(self.close)  # finalisation kills a thread that is inside JAX, and the process with it
            _hold_across_forks(self._sampling)

    def _run(self) -> None:
        last_cost = 0.0
        while not self._closed.is_set():
            began = time.thread_time()
            self._wake.clear()
            with self._sampling, contextlib.suppress(Exception):  # its traceback would land in the user's cell
                if _may_have_started():
                    self._sample()
            self._show_warnings()
            cost = time.thread_time() - began
            # It takes two slow samples in a row to lengthen the pause.
            pause = min(max(INTERVAL, min(cost, last_cost) / _CPU_SHARE), _LONGEST_INTERVAL)
            last_cost = cost
            self._closed.wait(_SHORTEST_GAP)
            # Unevenly, or a step that takes about as long would be seen to climb through its phases.
            self._wake.wait(pause * (0.75 + os.urandom(1)[0] / 512) - _SHORTEST_GAP)

    def _sample(self) -> None:
        if self._host.memory is None or self._leaks is None:
            from convmagic.probes.attempts import QUIET
            from convmagic.watching.leaks import LeakWatch
            from convmagic.watching.memory_record import MemoryRecord

            QUIET.set(True)
            self._host.memory, self._leaks = MemoryRecord(self._clocks), LeakWatch(self._host)
        for history in self._host.memory.sample():
            if warning := self._leaks.warning(history, in_a_cell=self._cells.began is not None):
                self._warnings.append(warning)

    def _show_warnings(self) -> None:
        context = self._cells.context
        with contextlib.suppress(Exception):  # the other thread may have taken it
            while context is not None and self._warnings and not self._closed.is_set():
                context.copy().run(self._host.show_warning, self._warnings.pop(0))


def _may_have_started() -> bool:
    """Imports nothing. An import beside the user's own can upset a library that is going through sys.modules."""
    can_ask = "convmagic.probes.frameworks" in sys.modules
    return can_ask or bool(
        jax_private.find("_backends") or getattr(sys.modules.get("torch.cuda"), "_initialized", None)
    )


def _hold_across_forks(lock: "threading.RLock") -> None:
    """A child that is forked during a sample would inherit the driver's and the allocator's locks, held for good."""

    def release() -> None:
        with contextlib.suppress(RuntimeError):  # it was not to be had in time
            lock.release()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lambda: lock.acquire(timeout=_PATIENCE), after_in_parent=release)
