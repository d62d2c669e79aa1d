"""Finds which of the user's variables keep arrays alive, and how much they hold.

It never reads an array's contents: on a failed array that aborts the process. It runs none of the user's code.
"""

import inspect
import math
import re
import sys
import threading
import time
import types
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, Protocol

from convmagic.model.readings import Holder, HolderKind
from convmagic.probes import exceptions, jax_private, references
from convmagic.probes.attempts import attempt
from convmagic.probes.program import same_size

_TIME_LIMIT = 0.12
_MOST_HOLDERS = 8
_MOST_OBJECTS_A_NAME = 20_000
_WORTH_NAMING = 2**16
_PLAIN = (str, bytes, int, float, types.NoneType, types.CodeType, types.BuiltinFunctionType)
_CODE = (type, types.ModuleType, types.FunctionType, types.FrameType, types.TracebackType)

_READ_WHOLE = 256  # a longer container is estimated from some of its items
_RUNS, _RUN = 8, 12  # the items that are read then. A run holds whole rounds of items that take turns.
_MOST_ITEMS = 1_000_000
_LOADERS = ("from_pretrained", "load_state_dict", "restore", "restore_checkpoint")


class Scope(Protocol):
    namespace: dict[str, Any]
    hidden: Mapping[str, Any]


def find_holders(
    scope: Scope,
    gpu: int | None,
    request: int | None = None,
    error: BaseException | None = None,
    earlier_error: BaseException | None = None,
) -> tuple[Holder, ...]:
    """The largest holders of memory on one GPU, or of RAM. An array counts for the first name that has it."""
    deadline = time.monotonic() + _TIME_LIMIT
    named = list(roots(scope, error, earlier_error))
    seen = {id(scope.namespace), id(scope.hidden)}
    holders = []
    for done, (name, kind, value) in enumerate(named):
        # Each name gets a share of the time, so that one huge object does not hide those after it.
        now = time.monotonic()
        until = now + max(deadline - now, 0) / min(len(named) - done, 4)
        sizes = [n for array in _arrays_in(value, seen, until) if (n := attempt(_held_on, array, gpu, seen))]
        sizes = [n for n in sizes if n > 16]  # scalars would only inflate the count
        if sum(sizes) >= _WORTH_NAMING:
            holders.append(Holder(name, kind, len(sizes), sum(sizes), sum(same_size(n, request) for n in sizes)))
    return tuple(sorted(holders, key=lambda holder: -holder.bytes)[:_MOST_HOLDERS])


def find_failed_results(scope: Scope, call: str = "") -> tuple[str, ...]:
    """The variables that hold results of a computation that failed after it had returned them.

    Also those in `call`, the failed call's text, that were donated to it.
    """
    given = set(re.findall(r"\w+", call))
    named = [(name, value) for name, kind, value in roots(scope) if kind == "variable"]
    until, seen = time.monotonic() + _TIME_LIMIT / 2, {id(scope.namespace), id(scope.hidden)}
    return tuple(
        name
        for name, value in reversed(named)  # the newest first, in case time runs out
        if any(
            type(array).__name__ == "ArrayImpl" and (_has_failed(array) or (name in given and array.is_deleted()))
            for array in _arrays_in(value, seen, until)
        )
    )[::-1]


def _has_failed(array: Any) -> bool:
    try:
        if not array.is_deleted() and array.is_ready():
            array.block_until_ready()
    except Exception:
        return True
    return False


def roots(
    scope: Scope, error: BaseException | None = None, earlier_error: BaseException | None = None
) -> Iterator[tuple[str, HolderKind, Any]]:
    variables, hidden = dict(scope.namespace), scope.hidden
    for name, value in variables.items():
        if not (name in hidden and hidden[name] is value) and name not in ("__builtins__", "__builtin__"):
            yield str(name), "variable", value
    yield "Out (results shown in cells)", "output", list(variables.get("_oh", {}).values())
    yield "this error's traceback", "traceback", _locals(error)
    yield "an earlier error's traceback", "earlier-traceback", _locals(earlier_error)


def _locals(error: BaseException | None) -> list[Any]:
    frames = (frame for frame, _ in exceptions.frames(error) if frame.f_locals is not frame.f_globals)
    return [value for frame in frames for value in frame.f_locals.values()]


def _arrays_in(root: Any, seen: set[int], until: float) -> Iterator[Any]:
    """The nearest first, each once. It stops at about `_MOST_OBJECTS_A_NAME`, or at the monotonic time `until`."""
    kinds, queue = array_types(), [root]
    for count, value in enumerate(queue):
        if count % 256 == 255 and time.monotonic() > until:
            return
        if id(value) not in seen and not issubclass(type(value), _PLAIN):
            seen.add(id(value))
            if issubclass(type(value), kinds):
                yield value
            queue += contents(value, kinds, _MOST_OBJECTS_A_NAME)[: max(_MOST_OBJECTS_A_NAME - len(queue), 0)]


def contents(value: Any, arrays: tuple[type, ...], most: int) -> list[Any]:
    """What it refers to, if that may be the user's data."""
    kind = type(value)
    return [] if issubclass(kind, _CODE + arrays) or references.is_opaque(kind) else references.referents(value, most)


def array_types() -> tuple[type, ...]:
    others = (
        getattr(sys.modules.get(module), name, None) for module, name in (("torch", "Tensor"), ("numpy", "ndarray"))
    )
    return tuple(filter(None, [jax_private.find("ArrayImpl"), *others]))


def _held_on(array: Any, gpu: int | None, seen: set[int]) -> int:
    size = bytes_on(array, gpu, seen)
    return 0 if size and type(array).__name__ == "ArrayImpl" and _has_failed(array) else size


def bytes_on(array: Any, gpu: int | None, seen: set[int]) -> int:
    """The bytes that an array holds on that GPU, or in RAM. It reads no data, so it never waits."""
    if type(array).__name__ == "ArrayImpl":
        return _jax_bytes(array, gpu)
    if hasattr(type(array), "untyped_storage"):
        storage = array.untyped_storage()
        here = array.device.type == "cpu" if gpu is None else array.is_cuda and array.device.index == gpu
        address, size = -storage.data_ptr(), storage.nbytes() if here else 0
    else:
        owner: Any = array.base if isinstance(array.base, array_types()[-1]) else array
        address, size = -id(owner), owner.nbytes if gpu is None and owner.flags.owndata else 0
    # Views share their memory. The sign keeps these keys apart from object ids.
    if address in seen:
        return 0
    seen.add(address)
    return int(size)


def _jax_bytes(array: Any, gpu: int | None) -> int:
    if array.is_deleted():
        return 0
    devices = array.sharding.addressable_devices
    shards = sum(
        device.platform == "cpu" if gpu is None else device.platform == "gpu" and device.local_hardware_id == gpu
        for device in devices
    )
    size = int(array.nbytes)
    if len(array.sharding.device_set) > 1:
        size = size * math.prod(array.sharding.shard_shape(array.shape)) // max(array.size, 1)
    return shards * size


def sizes(scope: Scope, gpu: int) -> dict[str, int | None]:
    """Each variable's rough size while a cell runs, with locals as `losses in train()`. None: out of time."""
    deadline = time.monotonic() + _TIME_LIMIT
    named = [(name, value) for name, _, value in roots(scope)] + list(_running_locals(scope.namespace))
    seen = {id(scope.namespace), id(scope.hidden)}
    found = {}
    for done, (name, value) in enumerate(named):
        now = time.monotonic()
        # Plain values cost nothing, so each name has a moment even after huge ones.
        until = now + max((deadline - now) / min(len(named) - done, 4), _TIME_LIMIT / len(named))
        found[name] = _size(value, gpu, seen, until)
    return found


def is_loading_weights() -> bool:
    return any(frame.f_code.co_name in _LOADERS for frame in _running_frames())


def _size(root: Any, gpu: int, seen: set[int], until: float) -> int | None:
    kinds, total, stack = array_types(), 0.0, [(root, 1.0)]
    while stack:
        value, weight = stack.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if issubclass(type(value), kinds):
            total += weight * (attempt(bytes_on, value, gpu, seen) or 0)
        elif len(items := contents(value, kinds, _MOST_ITEMS)) <= _READ_WHOLE:
            stack += [(item, weight) for item in items]
        else:
            starts = (1 + n * (len(items) - 1 - _RUN) // (_RUNS - 1) for n in range(_RUNS))
            each = weight * (len(items) - 1) / (_RUNS * _RUN)
            stack += [(item, each) for start in starts for item in items[start : start + _RUN]]
            stack.append((items[0], weight))  # read first, so that what all the items share counts once
        if stack and time.monotonic() > until:
            return None
    return int(total)


def _running_frames() -> Iterator[FrameType]:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame:
        yield frame
        frame = frame.f_back


def _running_locals(namespace: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The local variables of the notebook's own running functions, the outermost first."""
    frames = list(_running_frames())
    # Before 3.13, a debugger's or profiler's callback writes a frame's snapshot back into its variables.
    if any(frame.f_trace or {"frame", "event"} <= set(frame.f_code.co_varnames[:3]) for frame in frames):
        return
    for frame in reversed(frames):
        if frame.f_globals is namespace and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            snapshot = frame.f_locals
            items = list(snapshot.items())
            # The frame keeps that snapshot, which would keep replaced arrays alive. More references are the user's.
            if isinstance(snapshot, dict) and sys.getrefcount(snapshot) <= 3:
                snapshot.clear()
            yield from ((f"{name} in {frame.f_code.co_name}()", value) for name, value in items)
