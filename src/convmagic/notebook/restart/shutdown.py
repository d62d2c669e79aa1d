"""An ordinary shutdown that has time limits and ends in `exec`.

CPython finalises modules, drops its fork callbacks, collects garbage once more, and only then empties `sys` for the
second time. So a finaliser that a fork callback holds puts another one into `sys`.
"""

import atexit
import contextlib
import ctypes
import faulthandler
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import methodcaller
from typing import Any, NoReturn

from convmagic.notebook.restart import open_files, process_state
from convmagic.probes import processes
from convmagic.probes.attempts import attempt, in_thread

_THREAD_LIMIT = 4.0
_CLOSE_LIMIT = 2.0
_CHILD_LIMIT = 1.0
_HANDLER_LIMIT = 10.0  # for all that comes before finalisation
_FROZEN_LIMIT = 30.0  # for the same, when it holds the GIL so that no thread can step in
_FINALISATION_LIMIT = 10


def exit_and_exec(app: Any, streams: Sequence[Any], command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    """Shuts down, and then runs `command`. If it cannot get that far it dies, and the server starts anew."""
    # As bytes, since the codecs are gone by the end.
    encoded_env = {os.fsencode(name): os.fsencode(value) for name, value in env.items()}
    replace = partial(os.execve, os.fsencode(command[0]), list(map(os.fsencode, command)), encoded_env)
    flush_c_files = partial(ctypes.CDLL(None).fflush, None)
    # Descriptors, since a thread that held the streams would keep the shell from being finalised.
    logs = [getattr(stream, "_original_stdstream_copy", None) for stream in streams]
    last_calls: list[Callable[[], object]] = [replace]
    try:
        process_state.cancel_timers()
        attempt(faulthandler.dump_traceback_later, _FROZEN_LIMIT, exit=True, file=2)
        in_thread(partial(_replace_when_late, replace, flush_c_files, logs))
        _run_exit_handlers(app)
        app.heartbeat = None  # so that it beats until exec, for a front end that listens
        in_thread(app.close, _CLOSE_LIMIT)  # its threads would keep the shell from being finalised
        in_thread(open_files.flush_and_end_compressed, _CLOSE_LIMIT)
        if in_thread(flush_c_files, _CLOSE_LIMIT).done():  # it waits for any thread that is stuck in a read
            last_calls.insert(0, flush_c_files)
    finally:
        _leave_nothing_attached(logs)
        call_after_finalisation(last_calls)
        _die_after(_FINALISATION_LIMIT)
        _pause_threads_that_crash()
        sys.exit(1)


def _run_exit_handlers(app: Any) -> None:
    in_thread(open_files.flush, _CLOSE_LIMIT)
    vars(threading)["_shutdown"] = lambda: None  # Python's own wait for threads has no limit
    in_thread(_finish_threads, _THREAD_LIMIT)
    if util := sys.modules.get("multiprocessing.util"):
        # Pools end before their workers: a killed one keeps a lock for which the pool's exit handler waits for good.
        in_thread(lambda: util._run_finalizers(0), _CHILD_LIMIT)
    _stop_children()
    # The new kernel needs the connection file, and the handlers need the sockets.
    for keep in (app.close, app.cleanup_connection_file, app.iopub_thread.stop):
        atexit.unregister(keep)
    atexit._run_exitfuncs()  # IPython's handler clears the user's variables, which runs their finalisers
    gc.collect()  # and those of cycles, while their modules are whole


def _replace_when_late(replace: Callable[[], object], flush_c_files: Callable[[], object], logs: list[Any]) -> None:
    """Replaces the process if an exit handler hangs. Otherwise finalisation stops this thread first."""
    time.sleep(_HANDLER_LIMIT)
    try:
        for save in (
            open_files.close,
            flush_c_files,
            *(file.flush for file in (sys.__stdout__, sys.__stderr__) if file),
        ):
            in_thread(save, _CLOSE_LIMIT)
    finally:
        _leave_nothing_attached(logs)
        attempt(replace)
        os._exit(1)


def _leave_nothing_attached(logs: list[Any]) -> None:
    process_state.cancel_timers()  # their handlers are about to go, which makes them fatal
    attempt(_stop_children)
    for descriptor, log in enumerate(logs, 1):
        # The new kernel must inherit the server's log, not a pipe to a thread that is gone.
        with contextlib.suppress(OSError, TypeError):
            os.dup2(log, descriptor)


def _die_after(seconds: int) -> None:
    """Sets an alarm that kills, since no thread runs during finalisation. The reset script cancels it."""
    for action in (signal.SIG_IGN, signal.SIG_DFL):  # the first drops one that is pending
        signal.signal(signal.SIGALRM, action)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.alarm(seconds)


def _pause_threads_that_crash() -> None:
    """Finalisation ends a thread that comes back from native code, which JAX's code does not survive."""
    faulthandler.disable()  # or it would put the fatal handlers back
    libc = ctypes.CDLL(None)
    for number in (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGTRAP):
        libc.signal(number, libc.pause)


def _stop_children() -> None:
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


def _finish_threads() -> None:
    """Thread pools finish their queues, as a checkpoint that is being saved must."""
    for finish in reversed(getattr(threading, "_threading_atexits", [])):
        finish()
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.main_thread():
            thread.join()


def call_after_finalisation(functions: Sequence[Callable[[], object]]) -> None:
    """The functions must be written in C, since no module has its variables by then."""
    call_each: Callable[[], object] = partial(list, map(methodcaller("__call__"), functions))
    put_into_sys = partial(vars(sys).update, convmagic_last=_on_release(call_each))
    os.register_at_fork(before=partial(id, _on_release(put_into_sys)))


def _on_release(function: Callable[[], object]) -> object:
    return type("OnRelease", (), {"__del__": staticmethod(function)})()
