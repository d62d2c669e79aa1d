"""Restarts the kernel by replacing its process, so that the front end never sees it die."""

import json
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from convmagic.model import settings
from convmagic.notebook.restart import editors, process_state, shutdown
from convmagic.probes.attempts import attempt, in_child

_ENTRY = Path(os.path.abspath(__file__)).with_name("entry") / "convmagic_restarted.py"
_RESET_SCRIPT = _ENTRY.parent.with_name("process_state.py")
_CAN_USE_ENTRY = not sys.flags.ignore_environment and os.pathsep not in str(_ENTRY)  # it goes on PYTHONPATH
# Colab turns this on, and an extension that fails to load then kills the kernel.
_FATAL_LOADS = "--IPKernelApp.reraise_ipython_extension_failures"
_QUIET_TIME = 0.2
_LONGEST_WAIT = 2.0  # for such a pause in the requests
_REPLY_TIME = 0.1  # for the last messages to reach the front end
_IMPORT_LIMIT = 30.0
# What a restart uses of ipykernel, none of which it promises to keep.
_KERNEL_PARTS = (
    "_aborting",
    "io_loop",
    "session.digest_history",
    "parent.close",
    "parent.cleanup_connection_file",
    "parent.iopub_thread",
)


def refusal(shell: Any, changes: Mapping[str, str | None]) -> str | None:
    """Why this kernel cannot restart itself, if it cannot."""
    if getattr(shell, "kernel", None) is None:
        return "convmagic cannot restart a terminal session."
    if sys.platform != "linux":
        return "convmagic can restart a kernel only on Linux."
    if missing := next((name for name in _KERNEL_PARTS if attempt(attrgetter(name), shell.kernel) is None), None):
        return f"This ipykernel has no {missing}, so convmagic cannot restart it."
    # An embedded kernel has no such argument, and its command line would run the host program again.
    connection_file = os.path.basename(getattr(shell.kernel.parent, "connection_file", ""))
    if not connection_file or not any(connection_file in argument for argument in sys.orig_argv):
        return "This kernel was not started from a connection file, so it cannot restart itself."
    if not os.access(sys.executable, os.X_OK) or not os.path.isdir(shell.starting_dir):
        return "This kernel's Python or its starting folder is gone, so it cannot restart itself."
    folders = (shell.starting_dir, getattr(shell.kernel.parent, "connection_dir", ""))
    if not any(os.path.exists(os.path.join(folder, shell.kernel.parent.connection_file)) for folder in folders):
        return "This kernel's connection file is gone, so the notebook would not find a new one."
    if not (_ENTRY.exists() and _RESET_SCRIPT.exists()):
        return "convmagic's files have been moved or removed since it was loaded, so it cannot restart the kernel."
    if failure := _failure_to_start(shell, changes):
        return f"A new kernel would not start ({failure}), so this one was left running."
    return None


def _failure_to_start(shell: Any, changes: Mapping[str, str | None]) -> str | None:
    """Tries the kernel's imports in a child. A fix, an edit to os.environ or a pip install may have broken them."""
    modules = {"ipykernel.kernelapp", type(shell.kernel).__module__} - {"__main__"}
    # A launcher that is a script may build its own path.
    own_path = [] if "-m" in sys.orig_argv else _absolute_path()
    program = f"import sys; sys.path[:] = [*filter(None, sys.path), *sys.argv[1:]]; import {', '.join(modules)}"
    try:
        status, output = in_child(program, own_path, _environment(changes), _IMPORT_LIMIT, shell.starting_dir)
    except (OSError, ValueError) as error:
        return str(error)
    if status is None:
        return f"its imports took over {_IMPORT_LIMIT:.0f} s"
    errors = [line for line in output.splitlines() if "Error" in line] or [f"exit status {status}"]
    return errors[-1][:200] if status else None


def _absolute_path() -> list[str]:
    # A relative entry has no meaning once the current folder is deleted.
    return [folder for entry in sys.path if isinstance(entry, str) and (folder := attempt(os.path.abspath, entry))]


def _environment(changes: Mapping[str, str | None]) -> dict[str, str]:
    env = settings.changed(os.environ, changes)
    if _CAN_USE_ENTRY:
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_ENTRY.parent), env.get("PYTHONPATH")]))
        inherited = getattr(sys.modules.get(_ENTRY.stem), "earlier_path", [])
        env["CONVMAGIC_EARLIER_PATH"] = json.dumps(list(dict.fromkeys([*_absolute_path(), *inherited])))
    return env


def _kernel_command() -> list[str]:
    extensions = [*([f"--ext={_ENTRY.stem}"] if _CAN_USE_ENTRY else []), "--ext=convmagic"]
    kept = [word for word in sys.orig_argv[1:] if word not in extensions and not word.startswith(_FATAL_LOADS)]
    return [sys.executable, *kept, *extensions, f"{_FATAL_LOADS}=False"]


def schedule(shell: Any, changes: Mapping[str, str | None], streams: Sequence[Any]) -> None:
    """Restarts once the current request is answered. `streams` are the kernel's stdout and stderr."""
    kernel = shell.kernel
    # Queued cells are answered as aborted. Otherwise they would stay at [*], or run and lose their work.
    kernel._aborting = True
    kernel.io_loop.add_callback(_stop_listening, kernel, partial(_restart, shell, changes, streams))


def _stop_listening(kernel: Any, restart: Callable[[], None]) -> None:
    """Closes the socket for requests. What is sent then waits for the next kernel, and so is not lost."""
    deadline, stream = time.monotonic() + _LONGEST_WAIT, kernel.shell_stream

    def close_when_quiet(before: int | None) -> None:
        # Run All is skipped whole or not at all. The session keeps a signature for each message.
        heard = len(kernel.session.digest_history)
        if heard != before and time.monotonic() < deadline:
            kernel.io_loop.call_later(_QUIET_TIME, close_when_quiet, heard)
        else:
            attempt(lambda: stream.io_loop.add_callback(stream.close))  # on the thread that owns it
            kernel.io_loop.call_later(_REPLY_TIME, restart)

    close_when_quiet(None)


def _restart(shell: Any, changes: Mapping[str, str | None], streams: Sequence[Any]) -> None:
    env = _environment({**changes, **(attempt(editors.remember_vscode, shell) or {})})
    # Cells change the main thread, so one of ipykernel's own still has what the server and any launcher gave it.
    thread = attempt(lambda: process_state.of_thread(shell.kernel.parent.iopub_thread.thread.native_id))
    reset = [sys.executable, "-S", str(_RESET_SCRIPT), str(os.getpid()), shell.starting_dir, json.dumps(thread)]
    shutdown.exit_and_exec(shell.kernel.parent, streams, [*reset, *_kernel_command()], env)
