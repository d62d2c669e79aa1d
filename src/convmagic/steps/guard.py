"""Stops a checked call before it does anything that a check must not, rather than undo it afterwards.

It hears each call that the user's code is about to make. What it does not know to be harmless, it does not let begin.
"""

import collections
import contextlib
import dis
import functools
import gc
import inspect
import io
import itertools
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType, FrameType, FunctionType, GeneratorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from convmagic.model.convs import Place
from convmagic.probes import jax_private
from convmagic.probes.file_watch import FileWatch
from convmagic.probes.frame_variables import attributes

_COMPUTING = frozenset(
    """abc builtins chex collections contextlib convmagic copy dataclasses diffrax einops enum equinox flax functools
    haiku importlib itertools jax jaxlib jaxtyping keras math ml_dtypes numpy operator optax re time typing warnings
    """.split()  # noqa: SIM905
)
_TRACING = ("jax.", "jaxlib.", "flax.core.", "flax.linen.", "optax.", "contextlib", "functools", "weakref")
_REPORTING = frozenset(("logging", "random", "tqdm", "ipykernel", "IPython"))  # harmless with real values
_STORING = frozenset(
    "h5py io orbax os pathlib pickle posix safetensors shutil sqlite3 subprocess tensorstore zarr".split()  # noqa: SIM905
)
_LOOKING = frozenset(("exists", "fspath", "get", "getenv", "join", "__getitem__", "__contains__", "__truediv__"))
_WRITING = re.compile(r"(?i)save|write|dump|create|delete|execute|commit|__setitem__")
_FRAMEWORKS = {"torch": "PyTorch", "tensorflow": "TensorFlow"}
_CHANGING = frozenset(
    "add append appendleft clear discard extend fill insert pop popitem popleft remove setdefault sort update".split()  # noqa: SIM905
)
_ATOMS = frozenset((int, float, str, bytes, bool, type(None)))
_HOLDERS = (list, tuple, dict, set, collections.deque, CellType, MethodType, SimpleNamespace, functools.partial)
_KERAS_LOOPS = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")


class Stopped(BaseException):
    """No Exception, so that the user's handlers let it by. Its text says what the call was about to do."""

    def __init__(self, what: str, framework: str | None = None) -> None:
        super().__init__(what)
        self.framework = framework


@contextlib.contextmanager
def guarded(placeholders: bool) -> Iterator[Callable[[list[FrameType]], bool]]:
    """With `placeholders` for the arrays, the call may only compute. With real ones it may also change objects.

    Enter it in the frame that makes the call. It gives a test of whether an exception may pass through some frames.
    """
    entry, is_old = sys._getframe(2), dict[FrameType, bool]()
    allowed = _COMPUTING if placeholders else _COMPUTING | _REPORTING
    # Tracing makes millions of calls among these, and reading a frame's code is slow.
    inside = {name for name in list(sys.modules) if name.startswith(_TRACING)}

    def hear(frame: FrameType, event: str, callee: Any) -> None:
        if event == "call":
            caller = frame.f_back
            if caller and frame.f_globals.get("__name__") in inside and caller.f_globals.get("__name__") in inside:
                return
            if _is_users(frame.f_code.co_filename):
                if frame.f_code.co_flags & inspect.CO_GENERATOR:
                    is_old.setdefault(frame, frame.f_lineno != frame.f_code.co_firstlineno)
                elif _catches_everything(frame.f_code):
                    stop(frame, "enter a try with a bare except, which would go on after the check")
                if placeholders and _changes_objects(frame.f_code):
                    stop(frame, "change a variable or an object")
            elif placeholders and frame.f_code.co_name in _KERAS_LOOPS and "keras" in frame.f_code.co_filename:
                stop(frame, "start a Keras loop")
            elif placeholders and "flax/nnx" in frame.f_code.co_filename and _takes_a_real_model_apart(frame):
                stop(frame, "change a model")
            elif caller is entry or (caller and _is_users(caller.f_code.co_filename)):
                judge(frame, str(frame.f_globals.get("__name__")), frame.f_code.co_name, None)
        elif event == "c_call" and frame.f_globals.get("__name__") not in inside:
            if _is_users(frame.f_code.co_filename):
                owner = getattr(callee, "__self__", None)
                module = getattr(callee, "__module__", None) or _library_of(type(owner))
                judge(frame, module, callee.__name__, owner)
            elif callee.__name__ == "open" and str(frame.f_globals.get("__name__")).startswith(("numpy", "keras")):
                stop(frame, "open a file", also_in_jit=True)

    def judge(frame: FrameType, module: str, name: str, owner: Any) -> None:
        package = module.partition(".")[0].lstrip("_").replace("frozen_importlib", "importlib")
        writes = bool(_WRITING.search(name)) and package not in allowed
        if package in _STORING or name in ("tofile", "dump"):
            if name not in _LOOKING:
                stop(frame, f"use {'a file' if package == 'io' else package}", also_in_jit=True, writes=writes)
        elif package == "keras" and sys.modules["keras"].backend.backend() != "jax":
            stop(frame, "use Keras", framework=_FRAMEWORKS.get(sys.modules["keras"].backend.backend(), "NumPy"))
        elif package not in allowed:
            if name not in ("__iter__", "__next__", "__len__", "__getitem__") or placeholders:  # a data loader's
                stop(frame, f"use {package}", writes=writes, framework=_FRAMEWORKS.get(package))
        elif placeholders and name in ("next", "print", "setattr"):
            stop(frame, f"call {name}")
        elif placeholders and name in _CHANGING and not inspect.ismodule(owner) and not _is_local(owner, frame):
            stop(frame, "change an object")

    def stop(
        frame: FrameType, what: str, also_in_jit: bool = False, writes: bool = False, framework: str | None = None
    ) -> None:
        frames = callers(frame, entry)
        modules = {str(own.f_globals.get("__name__")) for own in frames}
        # Under a jit, the real call's own tracing does the same.
        is_traced = jax_private.module_of("trace_to_jaxpr_dynamic") in modules
        if "importlib._bootstrap" in modules or (is_traced and not also_in_jit):
            return
        if placeholders or (writes and can_end(frames)) or not in_a_generator(frames[1:]):
            # Python drops a profiler that raises. A tracer hears the exception pass, before any `__exit__` runs.
            sys.settrace(lambda *_: None)
            for own in frames:
                own.f_trace = lambda *_: sys.setprofile(hear)
            raise Stopped(what, framework)

    def can_end(frames: list[FrameType]) -> bool:
        """A generator that was under way before the check may hold weights that nothing else does."""
        return not any(map(is_old.get, frames))

    def before_writing(path: str, _: bool) -> None:
        if threading.get_ident() == thread and os.path.lexists(path):
            stop(sys._getframe(), "change a file", also_in_jit=True, writes=True)

    before, files, thread = (sys.getprofile(), sys.gettrace()), _file_watch(), threading.get_ident()
    files.guard = before_writing
    files.begin()
    sys.setprofile(hear)
    try:
        yield can_end
    finally:
        sys.setprofile(before[0])
        sys.settrace(before[1])
        files.end()


@functools.cache
def _file_watch() -> FileWatch:
    return FileWatch()


def spare_generators(values: Iterable[Any], placeholders: bool) -> None:
    """Stops before a generator is read, as stopping inside ends it. Only a loader runs, and only with real values."""
    waiting = [value for value in _reachable(values) if type(value) is GeneratorType and value.gi_frame]
    if waiting and (placeholders or any(map(_may_train_or_write, _reachable(waiting)))):
        raise Stopped("take from a generator that may train or write")


def _may_train_or_write(value: Any) -> bool:
    if type(value) is CodeType:
        return any(map(_WRITING.search, value.co_names))
    return callable(value) and not isinstance(value, type) and bool(inspect.getattr_static(value, "lower", None))


def _reachable(values: Iterable[Any]) -> Iterator[Any]:
    """Walks containers, iterators, and the user's own objects and functions. None of their Python runs."""
    queue, seen = list(values), set[int]()
    for value in queue:
        kind = type(value)
        if kind in _ATOMS or id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        if kind is GeneratorType:
            if frame := value.gi_frame:
                queue += [frame.f_code, *frame.f_locals.values(), *map(frame.f_globals.get, _names(frame.f_code))]
        elif kind is FunctionType:
            if _is_users(value.__code__.co_filename):
                queue += [value.__code__, *map(value.__globals__.get, _names(value.__code__)), value.__defaults__]
            queue += value.__closure__ or ()
        elif issubclass(kind, type):
            queue += (own for base in value.__mro__ if _is_users_class(base) for own in vars(base).values())
        elif issubclass(kind, _HOLDERS) or hasattr(kind, "__next__") or _is_users_class(kind):
            queue += gc.get_referents(value) if not issubclass(kind, io.IOBase) else ()
        elif kind is not ModuleType and hasattr(kind, "__iter__"):  # such as a progress bar
            queue += (own for own in attributes(value).values() if hasattr(type(own), "__next__"))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from (name for own in code.co_consts if type(own) is CodeType for name in _names(own))


def _is_users_class(kind: type) -> bool:
    name = _module_of(kind)
    return name == "__main__" or _is_users(getattr(sys.modules.get(name), "__file__", None) or "<frozen")


def _module_of(kind: type) -> str:
    return getattr(kind, "__module__", "builtins")  # a native class may name none


def callers(frame: FrameType, entry: FrameType) -> list[FrameType]:
    frames = [own for own, _ in traceback.walk_stack(frame)]
    return frames[: frames.index(entry)] if entry in frames else frames


def in_a_generator(frames: list[FrameType]) -> bool:
    """Whether an exception would end a generator, such as a data loader. A context manager's does not count."""
    generators = (frame for frame in frames if frame.f_code.co_flags & inspect.CO_GENERATOR)
    return any(frame.f_back and frame.f_back.f_globals is not vars(contextlib) for frame in generators)


@functools.lru_cache(4096)
def _is_users(file: str) -> bool:
    """Whether it is the user's code. A typed call counts, and so does the code that a dataclass generates."""
    return not file.startswith(("<frozen", "<generated")) and (file.startswith("<") or Place(file, 0).is_users)


def _library_of(kind: type) -> str:
    """The first module among a class's bases that is not the notebook, where its methods may come from."""
    return next((name for name in map(_module_of, kind.__mro__) if name != "__main__"), "builtins")


def _takes_a_real_model_apart(frame: FrameType) -> bool:
    """NNX's transformations take a model apart to update it, and would fail before it was whole again."""
    if "nnx/transforms" not in frame.f_code.co_filename:
        return frame.f_code.co_name == "static_cache"  # of `nnx.cached_partial`, which holds its models
    given = frame.f_locals.get("args"), frame.f_locals.get("kwargs")
    models = sys.modules["jax"].tree.leaves(given, lambda value: hasattr(type(value), "_check_valid_context"))
    try:
        for model in (model for model in models if hasattr(type(model), "_check_valid_context")):
            model._check_valid_context(str)
    except Exception:
        return True
    return False


@functools.lru_cache(4096)
def _own_variables(code: CodeType) -> frozenset[str]:
    """The local variables that only ever hold a new container. Any other may be an alias of the user's state."""
    count = code.co_argcount + code.co_kwonlyargcount
    is_new = code.co_name in ("__init__", "__post_init__", "setup")
    made, others = set(code.co_varnames[:is_new]), set(code.co_varnames[is_new:count])
    for before, instruction in itertools.pairwise(dis.get_instructions(code)):
        if instruction.opname.startswith(("STORE_FAST", "STORE_DEREF")):
            names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
            names = names[:1] if "LOAD" in instruction.opname else names
            is_built = before.opname.startswith(("BUILD_", "LIST_EXTEND", "DICT_UPDATE")) and len(names) == 1
            (made if is_built else others).update(names)
    return frozenset(made - others)


@functools.lru_cache(4096)
def _catches_everything(code: CodeType) -> bool:
    """Whether it has a bare except. A loop that retries after any exception would never let the check end."""
    instructions = list(dis.get_instructions(code))
    handlers = {own.argval for own in instructions if own.opname == "SETUP_FINALLY"}  # before Python 3.11
    is_bare = (
        (own.opname, after.opname) == ("PUSH_EXC_INFO", "POP_TOP")
        or (own.offset in handlers and own.opname == "POP_TOP")
        for own, after in itertools.pairwise(instructions)
    )
    return any(is_bare) or "BaseException" in code.co_names


def _is_local(value: Any, frame: FrameType) -> bool:
    return value is None or any(frame.f_locals.get(name) is value for name in _own_variables(frame.f_code))


@functools.lru_cache(4096)
def _changes_objects(code: CodeType) -> bool:
    """Whether it assigns to anything but its own variables and their parts."""
    own, names = _own_variables(code), list[str]()
    for instruction in dis.get_instructions(code):
        name, target = instruction.opname, instruction.argval
        if name == "STORE_GLOBAL" or (name == "STORE_DEREF" and target in code.co_freevars):
            return True
        if name in ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR", "DELETE_ATTR"):
            depth = {"STORE_ATTR": 1, "DELETE_ATTR": 1, "STORE_SLICE": 3}.get(name, 2)
            if "".join(names[-depth:][:1]) not in own:
                return True
        loaded = target if name.startswith(("LOAD_FAST", "LOAD_DEREF")) else ""
        names += loaded if isinstance(loaded, tuple) else [loaded]
    return False
