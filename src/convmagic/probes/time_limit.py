"""Runs work that may never end, such as a call into a sick driver, without the caller hanging with it."""

import contextlib
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")


def in_thread(work: Callable[[], T], wait_for: float = 0) -> "Future[T]":
    """Returns once the work has ended or `wait_for` seconds have passed, whichever is first."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    # An executor's threads would hold up the kernel's exit until abandoned work ends.
    threading.Thread(target=run, name="convmagic-work", daemon=True).start()
    wait([future], wait_for)
    return future


def in_child(
    source: str, arguments: Sequence[str], env: Mapping[str, str], seconds: float, folder: str | None = None
) -> tuple[int | None, str]:
    """Runs Python source. Returns its exit status, or None if it was stopped at the limit, and all that it wrote."""
    with tempfile.TemporaryFile() as output:
        command = [sys.executable, "-c", source, *arguments]
        child = subprocess.Popen(command, env=env, cwd=folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        status = None
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = child.wait(seconds)
        finally:  # also on an interrupt
            child.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # a child stuck in the driver cannot be reaped
                child.wait(2)
        output.seek(0)
        return status, output.read().decode(errors="replace")
