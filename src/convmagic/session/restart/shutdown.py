"""What an ordinary shutdown does, which `exec` alone would skip."""

import atexit
import contextlib
import ctypes
import gc
import io
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from convmagic.probes import processes
from convmagic.probes.attempts import attempt

_THREAD_LIMIT = 4.0
_FLUSH_LIMIT = 2.0
_CHILD_LIMIT = 1.0


def run_exit_handlers(app: Any) -> None:
    """May block for good; the caller keeps the time."""
    _within(_FLUSH_LIMIT, lambda: _each_open_file("flush"))
    _within(_THREAD_LIMIT, _finish_threads)
    stop_children()
    # The sockets and the connection file must last until exec, or the front end sees a death.
    for keep in (app.close, app.cleanup_connection_file, app.iopub_thread.stop):
        atexit.unregister(keep)
    atexit._run_exitfuncs()  # IPython's handler clears the user's variables, which runs their finalisers
    gc.collect()


def close_files() -> None:
    _within(_FLUSH_LIMIT, lambda: _each_open_file("close"))
    _within(_FLUSH_LIMIT, lambda: ctypes.CDLL(None).fflush(None))
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        _within(_FLUSH_LIMIT, stream.flush)


def stop_children() -> None:
    """As ipykernel does, spares children that left the process group, unless they hold its sockets."""

    def living() -> list[int]:
        return [child.pid for child in processes.descendants() if child.group == os.getpgrp() or child.is_fork]

    for signum in (signal.SIGTERM, signal.SIGKILL):
        for pid in living():
            with contextlib.suppress(OSError):
                os.kill(pid, signum)
        deadline = time.monotonic() + _CHILD_LIMIT
        while living() and time.monotonic() < deadline:
            time.sleep(0.02)
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _within(seconds: float, work: Callable[[], object]) -> None:
    worker = threading.Thread(target=attempt, args=(work,), daemon=True)
    worker.start()
    worker.join(seconds)


def _finish_threads() -> None:
    """Thread pools finish their queues, as a checkpoint that is being saved must."""
    for finish in reversed(getattr(threading, "_threading_atexits", [])):
        finish()
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.main_thread():
            thread.join()


def _each_open_file(method: str) -> None:
    kinds: dict[type, bool] = {}
    files = []
    for value in gc.get_objects():
        kind = type(value)
        if kind not in kinds:
            kinds[kind] = bool(attempt(issubclass, kind, io.IOBase)) and not kind.__module__.startswith("ipykernel")
        if kinds[kind]:
            files.append(value)
    # Outer layers first: text, then wrappers such as gzip, then the buffers under them.
    layers: dict[type, int] = {io.TextIOWrapper: 0, io.BufferedWriter: 2, io.BufferedRandom: 2, io.FileIO: 3}
    for file in sorted(files, key=lambda file: layers.get(type(file), 1)):
        with contextlib.suppress(Exception):
            if file.writable() and file.fileno() > 2 and file.fileno() not in _kernel_descriptors():
                getattr(file, method)()


def _kernel_descriptors() -> list[int | None]:
    return [getattr(stream, "_original_stdstream_copy", None) for stream in (sys.stdout, sys.stderr)]
