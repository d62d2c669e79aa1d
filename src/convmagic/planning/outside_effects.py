"""Stops a trace before it reaches beyond Python's objects. A step that saves a checkpoint would leave it empty."""

import builtins
import contextlib
import io
import os
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

_FILE, _WORK = "changes a file", "hands work to another thread or process"
_CHANGERS = ("remove", "unlink", "rmdir", "rename", "replace", "truncate")
_STARTERS = (
    (threading.Thread, "start"), (ThreadPoolExecutor, "submit"), (ProcessPoolExecutor, "submit"),
    (subprocess.Popen, "__init__"), (os, "system"),
)  # fmt: skip
_MISSING = object()


class OutsideEffectError(Exception):
    """The message says what the call was about to do."""


@contextlib.contextmanager
def outside_untouched(namespace: dict[str, Any]) -> Iterator[None]:
    """Only this thread is held back. An audit hook would see more, but can never be taken off again."""
    guarded_thread: int | None = threading.get_ident()

    def stop(reason: str, applies: Callable[..., bool] = lambda *args, **kwargs: True) -> Callable[..., bool]:
        def check(*args: Any, **kwargs: Any) -> bool:
            if applies(*args, **kwargs) and not _is_importing():
                raise OutsideEffectError(reason)
            return False

        return check

    def guard(table: Any, name: str, skips: Callable[..., bool]) -> None:
        is_dict = isinstance(table, dict)
        real, own = (table[name], table[name]) if is_dict else (getattr(table, name), vars(table).get(name, _MISSING))

        def guarded(*args: Any, **kwargs: Any) -> Any:
            return None if threading.get_ident() == guarded_thread and skips(*args, **kwargs) else real(*args, **kwargs)

        put = table.__setitem__ if is_dict else lambda name, value: setattr(table, name, value)
        put(name, guarded)
        undo.callback(lambda: delattr(table, name) if own is _MISSING else put(name, own))

    # Modules such as bz2 keep `open` under a name of their own, and IPython gives the notebook another.
    real_open = io.open
    tables = [getattr(module, "__dict__", {}) for module in list(sys.modules.values()) if type(module) is type(os)]
    openers = [(table, name) for table in tables for name, value in list(table.items()) if value is real_open]
    openers += [(table, "open") for table in (vars(builtins), namespace) if callable(table.get("open"))]
    with contextlib.ExitStack() as undo:
        try:
            for table, name in openers:
                guard(table, name, stop(_FILE, _overwrites))
            guard(os, "open", stop(_FILE, lambda path, flags, *args, **kwargs: bool(flags & os.O_TRUNC)))
            guard(os, "mkdir", stop(_FILE, lambda path, *args, **kwargs: not os.path.exists(path)))
            for name in _CHANGERS:
                guard(os, name, stop(_FILE))
            for owner, name in _STARTERS:
                guard(owner, name, stop(_WORK))
            # The body's prints would show tracers. The stream itself stays, for whoever takes hold of it meanwhile.
            with contextlib.suppress(AttributeError, TypeError):
                guard(sys.stdout, "write", lambda *args: True)
            yield
        finally:
            guarded_thread = None  # a module that was imported meanwhile may have kept a guard


def _is_importing() -> bool:
    """An import, or convmagic's own work in a fitted step, is none of the call's doing."""
    frames = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(name in ("importlib._bootstrap", "convmagic.probes.attempts") for name in frames)


def _overwrites(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> bool:
    """A descriptor or an opener means a pipe or a temporary file."""
    by_name = not isinstance(file, int) and file != os.devnull and "opener" not in kwargs
    return by_name and bool({"w", "x", "+"} & set(mode)) and "a" not in mode
