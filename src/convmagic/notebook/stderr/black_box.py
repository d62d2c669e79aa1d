"""What a kernel keeps on disk, so that the next one in its notebook can tell how it died.

It has two files: `.log` is its standard error, and `.box` holds one line of JSON, and then Python's stacks if a
fatal signal came. A clean exit deletes both. A plain kill leaves them, with no sign of a crash.
"""

import contextlib
import ctypes
import faulthandler
import fcntl
import hashlib
import json
import os
import signal
import stat
import tempfile
import time
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

from convmagic.notebook import notebook_path

if TYPE_CHECKING:
    from convmagic.watching.crash import Remains

_LAST_WORDS = 2**16
_KEPT_FOR = 7 * 86400
_FATAL_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


class _StackFile:
    """Tells whether faulthandler is still ours: it keeps this alive until someone enables or disables it."""

    def __init__(self, descriptor: int) -> None:
        self.fileno = lambda: descriptor


class BlackBox:
    def __init__(self, shell: Any) -> None:
        folder = _private_folder()
        # A restart keeps the connection file, but not in VS Code. A notebook can be renamed between kernels.
        connection = getattr(shell.kernel.parent, "connection_file", "") or str(os.getpid())
        notebook = notebook_path(shell) or connection
        keys = [hashlib.sha256(os.fsencode(key)).hexdigest()[:16] for key in (connection, notebook)]
        self._earlier = _leftovers(folder, keys)
        self._path = folder / f"{'-'.join(keys)}-{os.urandom(4).hex()}.box"
        self.log_path = str(self._path.with_suffix(".log"))
        self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        # Children do not inherit this kind of lock, so it lasts exactly as long as the kernel.
        fcntl.lockf(self._file, fcntl.LOCK_EX)
        self._state: dict[str, Any] = {"survived": 0, "readings": None, "faulthandler": True}
        self._handlers: list[int] = []
        self._stack_file: weakref.ref[_StackFile] | None = None
        if any(_handlers()):  # a JVM or Julia handles these signals as a matter of course
            self.note(faulthandler=False)
        else:
            faulthandler.enable(file := _StackFile(self._file))
            self._stack_file, self._handlers = weakref.ref(file, lambda _: self.note(faulthandler=False)), _handlers()
        os.register_at_fork(after_in_child=self._let_go)

    def note(self, **changes: Any) -> None:
        """`survived` is the length of the log that did no harm, and `readings` is Evidence as JSON data."""
        if self._file < 0 or changes.items() <= self._state.items():
            return
        self._state |= changes
        with contextlib.suppress(OSError):
            os.ftruncate(self._file, 0)
            os.write(self._file, json.dumps(self._state).encode() + b"\n")

    def take_remains(self) -> "Remains | None":
        """What this notebook's previous kernel left behind. It is deleted as it is read."""
        earlier, self._earlier = self._earlier, []
        if not earlier:
            return None
        try:
            return _read(earlier[-1])
        except (OSError, ValueError):
            return None
        finally:
            for path in earlier:
                _delete(path)

    def close(self) -> None:
        if self._file < 0:
            return
        _delete(self._path)
        if self._owns_faulthandler and self._handlers == _handlers():
            faulthandler.disable()
        if self._owns_faulthandler:  # disabling it would remove a later handler too
            self._let_go()
        else:
            os.close(self._file)
        self._file = -1

    @property
    def _owns_faulthandler(self) -> bool:
        return bool(self._stack_file and self._stack_file())

    def _let_go(self) -> None:
        """Sends stacks nowhere from now on. A forked child does this, since its crash is not the kernel's."""
        if self._file >= 0:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._file, inheritable=False)
            self._file = -1


def _handlers() -> list[int]:
    """Python's `signal.getsignal` does not see native handlers."""
    return [ctypes.pythonapi.PyOS_getsig(number) for number in _FATAL_SIGNALS]


def _private_folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"convmagic-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{folder} is not private")
    return folder


def _leftovers(folder: Path, keys: list[str]) -> list[Path]:
    """The boxes of dead kernels that share a key, oldest first. Deletes any other that is a week old."""
    found = []
    for path in (path for path in folder.iterdir() if path.suffix == ".box"):
        with contextlib.suppress(OSError), path.open("rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            changed = path.stat().st_mtime
            if time.time() - changed > _KEPT_FOR:
                _delete(path)
            elif any(key in path.name for key in keys):
                found.append((changed, path))
    return [path for _, path in sorted(found)]


def _delete(path: Path) -> None:
    for suffix in (".log", ".box"):
        with contextlib.suppress(OSError):
            path.with_suffix(suffix).unlink()


def _read(path: Path) -> "Remains":
    from convmagic.watching.crash import Remains

    text = path.read_text(errors="replace")
    line, _, stacks = text.partition("\n") if text.startswith("{") else ("{}", "", text)
    state = json.loads(line)
    log = path.with_suffix(".log")
    status, survived = log.stat(), state.get("survived", 0)
    with log.open("rb") as file:
        file.seek(max(status.st_size - _LAST_WORDS, survived))
        words = file.read().decode(errors="replace")
    return Remains(
        words, stacks, path.stat().st_mtime - status.st_mtime, state.get("readings"), state.get("faulthandler", True)
    )
