"""The files that are open for writing. Finalisation misses some, and may close a file's layers in the wrong order."""

import contextlib
import gc
import io
import sys
from collections.abc import Callable, Collection, Iterable
from typing import Any

from convmagic.probes.attempts import attempt

# Outer layers first: text, then wrappers such as gzip, then the buffers under them.
_LAYERS: dict[type, int] = {io.TextIOWrapper: 0, io.BufferedWriter: 2, io.BufferedRandom: 2, io.FileIO: 3}
_OWNER_DEPTH = 4  # its attributes, a container, a text layer, the wrapper


def flush() -> None:
    _call_on_each("flush", _files())


def close() -> None:
    _call_on_each("close", _files())


def flush_and_end_compressed() -> None:
    """Flushes all files, and closes compressed ones unless an owner's finaliser may still write to them."""
    files = _files()
    _call_on_each("flush", files)
    if wrappers := {id(file): file for file in files if type(file) not in _LAYERS}:
        holders = _of_kind(gc.get_objects(), lambda kind: hasattr(kind, "__del__") and not _is_file(kind))
        for _ in range(_OWNER_DEPTH):
            held = {id(value): value for value in gc.get_referents(*holders)}
            wrappers = {key: file for key, file in wrappers.items() if key not in held}
            holders = _of_kind(held.values(), lambda kind: kind in (dict, list, tuple) or _is_file(kind))
        _call_on_each("close", wrappers.values())


def _call_on_each(method: str, files: Iterable[Any]) -> None:
    kernels_own = [getattr(stream, "_original_stdstream_copy", None) for stream in (sys.stdout, sys.stderr)]
    for file in sorted(files, key=lambda file: _LAYERS.get(type(file), 1)):
        with contextlib.suppress(Exception):
            if file.writable() and file.fileno() > 2 and file.fileno() not in kernels_own:
                getattr(file, method)()


def _files() -> list[Any]:
    return _of_kind(gc.get_objects(), _is_file)


def _is_file(kind: type) -> bool:
    return issubclass(kind, io.IOBase) and not kind.__module__.startswith("ipykernel")


def _of_kind(values: Collection[Any], wanted: Callable[[type], bool]) -> list[Any]:
    kinds = {kind for kind in set(map(type, values)) if attempt(wanted, kind)}
    return [value for value in values if type(value) in kinds]
