"""Undoes what tracing does to the notebook's state.

Tracing runs the function's Python body. A side effect such as `self.state = step(self.state)` would keep
a tracer, and a Flax NNX model that the function reaches through a closure would be left empty.
"""

import contextlib
import dis
import itertools
import re
import sys
import time
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from convmagic.model.convs import Place
from convmagic.planning import streams
from convmagic.probes import references

_LONGEST_COPY = 1_000_000
_MOST_OBJECTS = 50_000
_MOST_OBJECTS_A_VALUE = 2_000
_SEARCH_TIME = 0.1
# Their objects hold none of the user's training state, and lead to a great many others.
_LIBRARIES = ("threading", "jax", "jaxlib", "numpy", "pandas", "matplotlib", "torch", "tensorflow")

_PUT_BACK = object()
Restore = Callable[[], Iterable[Any]]  # returns _PUT_BACK, or what changed without getting a tracer: names, or objects


@dataclass
class Changes:
    names: dict[str, None] = field(default_factory=dict)  # of what changed without getting a tracer
    put_back: bool = False


@contextlib.contextmanager
def state_kept(namespace: dict[str, Any], roots: Iterable[Any], changes: Changes) -> Iterator[None]:
    """Looks only at what the function and its arguments, `roots`, can reach.

    Whatever got a tracer is put back. Any other change may be another thread's, so it is only named.
    """
    owners: dict[int, Any] = {}

    def children(value: Any) -> list[Any]:
        found = list(_children(value))
        for child in found:
            owners.setdefault(id(child), value)
        return found

    roots = list(roots)
    owners |= dict.fromkeys(map(id, roots))
    reached = list(references.reachable(roots, children, {id(namespace)}, _MOST_OBJECTS))
    functions = [value for value in reached if type(value) is types.FunctionType and _is_users_code(value)]
    assigned = {name for function in functions for name in _names(function.__code__)}
    tables = {id(table): table for table in (namespace, *(function.__globals__ for function in functions))}
    restores = [_variables_kept(table, table.__setitem__, table.pop, assigned) for table in tables.values()]
    kinds, shared = nnx_types(), streams.shared()
    restores += (way for value in reached for way in _ways_back(value, issubclass(type(value), kinds), assigned))
    restores += (streams.watch(value) for value in (*reached, *shared.values()) if streams.is_stream(value))
    try:
        yield
    finally:
        names = {id(value): name for name, value in (_variables(namespace) | shared).items()}
        for item in [item for restore in restores for item in restore()]:
            changes.put_back |= item is _PUT_BACK
            while item is not None and not isinstance(item, str):
                item = names.get(id(item)) or owners.get(id(item))
            if item:
                changes.names[item] = None


def names_with_tracers(namespace: dict[str, Any]) -> list[str]:
    """What could not be put back: a generator, for one, cannot be wound back. The newest are searched first."""
    until = time.monotonic() + _SEARCH_TIME
    newest = reversed(_variables(namespace).items())
    return [name for name, value in newest if time.monotonic() < until and _holds_tracer([value])][::-1]


def _variables(namespace: dict[str, Any]) -> dict[str, Any]:
    history = re.compile(r"_+|_i+|_i?\d+|_[dio]h|In|Out|__\w+__")
    return {name: value for name, value in dict(namespace).items() if not history.fullmatch(str(name))}


def _children(value: Any) -> Iterable[Any]:
    """Code leads to the variables that it names."""
    kind = type(value)
    if kind is types.FunctionType:
        named = _globals_in(value.__code__) if _is_users_code(value) else ()
        used = (value.__globals__[name] for name in named if name in value.__globals__)
        return [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, vars(value), *used]
    if issubclass(kind, types.ModuleType | type):
        bases = value.__bases__ if issubclass(kind, type) else ()
        return [*dict(vars(value)).values(), *bases] if _is_users(value) else ()
    if references.is_opaque(kind, _LIBRARIES):
        return [(_attributes(value) or {}).get("__wrapped__")]
    return [kind, *_data_in(value)]


def _data_in(value: Any) -> list[Any]:
    """Only the start of a long container, so that a data set leaves time for what lies beside it."""
    kind = type(value)
    if issubclass(kind, types.FunctionType | types.ModuleType | type) or references.is_opaque(kind, _LIBRARIES):
        return []
    # A frame leads to every module; a generator's own variables are among its referents.
    children = references.referents(value, _MOST_OBJECTS_A_VALUE)
    return [child for child in children if type(child) is not dict or "__builtins__" not in child]


def _names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


def _globals_in(code: types.CodeType) -> set[str]:
    own = {step.argval for step in dis.get_instructions(code) if step.opname.endswith(("_GLOBAL", "_NAME"))}
    return own.union(*(_globals_in(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


def _is_users_code(function: types.FunctionType) -> bool:
    return Place(function.__code__.co_filename, 0).is_users


def _is_users(owner: Any) -> bool:
    """Of a module or a class."""
    module = sys.modules.get(vars(owner).get("__module__", "")) if issubclass(type(owner), type) else owner
    known = vars(module) if module else {}
    return known.get("__name__") == "__main__" or Place(str(known.get("__file__") or "<none>"), 0).is_users


def _attributes(value: Any) -> dict[str, Any] | None:
    with contextlib.suppress(AttributeError, TypeError):
        found = object.__getattribute__(value, "__dict__")
        return found if type(found) is dict else None
    return None


def _ways_back(value: Any, always: bool, assigned: set[str]) -> Iterator[Restore]:
    """One function for each place in `value` that can be written to."""
    kind = type(value)
    if issubclass(kind, types.ModuleType | type):
        if _is_users(value):
            owner = type if issubclass(kind, type) else object
            put, remove = partial(owner.__setattr__, value), partial(owner.__delattr__, value)
            yield _variables_kept(vars(value), put, remove, assigned, f"{value.__name__}.")
    elif not references.is_opaque(kind, _LIBRARIES):
        if issubclass(kind, list | deque | dict) and len(value) <= _LONGEST_COPY:
            yield _contents_kept(value, value, always)
        if (attributes := _attributes(value)) is not None:
            yield _contents_kept(value, attributes, always)
        slots = [vars(types.CellType)["cell_contents"]] if kind is types.CellType else _slots(kind)
        for slot in slots:
            with contextlib.suppress(AttributeError, ValueError):  # it is empty
                yield _slot_kept(value, slot, always)


def _contents_kept(owner: Any, container: Any, always: bool) -> Restore:
    """Puts all of it back if tracing wrote to it, so that its counters agree with its weights."""
    is_dict = issubclass(type(container), dict)
    before = container.copy() if type(container) is dict else dict(container) if is_dict else list(container)

    def restore() -> list[Any]:
        old, new = (before.values(), container.values()) if is_dict else (before, container)  # type: ignore[union-attr]
        changed = [b for a, b in itertools.zip_longest(old, list(new)) if a is not b]
        if changed and (always or _holds_tracer(changed[::-1])):
            container.clear()
            (container.update if is_dict else container.extend)(before)
            return [_PUT_BACK]
        return [owner] if changed else []

    return restore


def _slot_kept(owner: Any, slot: Any, always: bool) -> Restore:
    before = slot.__get__(owner)

    def restore() -> list[Any]:
        with contextlib.suppress(AttributeError, ValueError):
            if (now := slot.__get__(owner)) is not before:
                if not (always or _holds_tracer([now])):
                    return [owner]
                slot.__set__(owner, before)
                return [_PUT_BACK]
        return []

    return restore


def _variables_kept(
    variables: Mapping[str, Any],
    put: Callable[[str, Any], object],
    remove: Callable[[str], object],
    assigned: set[str],
    prefix: str = "",
) -> Restore:
    before = dict(variables)

    def restore() -> Iterator[Any]:
        for name, value in dict(variables).items():
            if value is before.get(name):
                continue
            if not _holds_tracer([value]):
                yield from [prefix + name] if name in assigned else []
                continue
            if name in before:
                put(name, before[name])
            else:
                remove(name)
            yield _PUT_BACK

    return restore


def _holds_tracer(values: list[Any]) -> bool:
    tracer = sys.modules["jax"].core.Tracer
    inside = references.reachable(values, _data_in, set(), len(values) + _MOST_OBJECTS_A_VALUE)
    return any(issubclass(type(value), tracer) for value in inside)


def nnx_types() -> tuple[type, ...]:
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return ()
    return tuple(
        kind for name in ("Pytree", "Object", "Module", "Variable") if isinstance(kind := vars(nnx).get(name), type)
    )


def _slots(kind: type) -> list[Any]:
    bases = (base for base in kind.__mro__ if "__slots__" in vars(base))
    return [value for base in bases for value in vars(base).values() if type(value) is types.MemberDescriptorType]
