"""Undoes what tracing does to the notebook's state.

Tracing runs the function's Python body. A side effect such as `self.state = step(self.state)` would keep
a tracer, and a Flax NNX model that the function reaches through a closure would be left empty.
"""

import contextlib
import gc
import itertools
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from convmagic.probes import references

_LONGEST_COPY = 1_000_000
_MOST_CHILDREN = 200
_MOST_OBJECTS = 50_000
_MOST_OBJECTS_A_VALUE = 2_000
# Their objects hold none of the user's training state, and lead to a great many others.
_LIBRARIES = ("threading", "jax", "jaxlib", "numpy", "pandas", "matplotlib", "torch", "tensorflow")


@contextlib.contextmanager
def state_kept(namespace: dict[str, Any], roots: Iterable[Any]) -> Iterator[None]:
    """`roots` are the function and its arguments, which are looked at before the notebook's variables."""
    restores: list[Callable[[], None]] = [_variables_kept(namespace)]
    for value in _reachable([*roots, *_variables(namespace).values()], _MOST_OBJECTS, {id(namespace)}):
        restores += _ways_back(value)
    for node in _nnx_objects():
        restores += _ways_back(node, always=True)
    try:
        yield
    finally:
        for restore in restores:
            restore()


def names_with_tracers(namespace: dict[str, Any]) -> list[str]:
    """What could not be put back: a generator, for one, cannot be wound back."""
    return [name for name, value in _variables(namespace).items() if _holds_tracer([value])]


def _variables(namespace: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in namespace.items() if name[:1] != "_" and name not in ("In", "Out")}


def _reachable(roots: list[Any], most: int, seen: set[int], through_code: bool = True) -> Iterator[Any]:
    return references.reachable(
        roots, lambda v: itertools.islice(_children(v, through_code), _MOST_CHILDREN), seen, most
    )


def _children(value: Any, through_code: bool) -> Iterable[Any]:
    kind = type(value)
    if issubclass(kind, types.FunctionType):
        return [*(value.__closure__ or ()), sys.modules.get(value.__module__)] if through_code else ()
    if issubclass(kind, types.ModuleType):
        return _variables(vars(value)).values() if through_code and _is_users(value) else ()
    inside = () if references.is_opaque(kind, _LIBRARIES) else references.referents(value, _MOST_CHILDREN)
    # A frame leads to every module; a generator's own variables are among its referents.
    return (child for child in inside if kind in (list, tuple) or type(child) is not dict or "__name__" not in child)


def _is_users(module: types.ModuleType) -> bool:
    file = vars(module).get("__file__")
    name = str(vars(module).get("__name__")).partition(".")[0]
    return (
        bool(file)
        and "-packages" not in str(file)
        and name not in (*sys.stdlib_module_names, *_LIBRARIES, *references.SHELL_PACKAGES)
    )


def _ways_back(value: Any, always: bool = False) -> Iterator[Callable[[], None]]:
    """One function for each place in `value` that can be written to."""
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        if _is_users(value):
            yield _variables_kept(vars(value))
    elif not references.is_opaque(kind, _LIBRARIES) and kind is not types.FunctionType:
        if issubclass(kind, list | deque | dict) and len(value) <= _LONGEST_COPY:
            yield _contents_kept(value, always)
        with contextlib.suppress(AttributeError, TypeError):
            yield _contents_kept(object.__getattribute__(value, "__dict__"), always)
        slots = [vars(types.CellType)["cell_contents"]] if kind is types.CellType else _slots(kind)
        for slot in slots:
            with contextlib.suppress(AttributeError, ValueError):  # it is empty
                yield _slot_kept(value, slot, always)


def _contents_kept(container: Any, always: bool) -> Callable[[], None]:
    """Puts all of it back if tracing wrote to it, so that its counters agree with its weights."""
    is_dict = issubclass(type(container), dict)
    before = container.copy() if type(container) is dict else dict(container) if is_dict else list(container)

    def restore() -> None:
        old, new = (before.values(), container.values()) if is_dict else (before, container)  # type: ignore[union-attr]
        changed = [b for a, b in itertools.zip_longest(old, list(new)) if a is not b]
        if changed and (always or _holds_tracer(changed[::-1])):
            container.clear()
            (container.update if is_dict else container.extend)(before)

    return restore


def _slot_kept(owner: Any, slot: Any, always: bool) -> Callable[[], None]:
    before = slot.__get__(owner)

    def restore() -> None:
        with contextlib.suppress(AttributeError, ValueError):
            if always or ((now := slot.__get__(owner)) is not before and _holds_tracer([now])):
                slot.__set__(owner, before)

    return restore


def _variables_kept(variables: dict[str, Any]) -> Callable[[], None]:
    """Writes only the names in which tracing left a tracer. Other threads' changes stay."""
    before = dict(variables)

    def restore() -> None:
        for name, value in list(variables.items()):
            if value is not before.get(name) and _holds_tracer([value]):
                del variables[name]
        variables.update({name: value for name, value in before.items() if name not in variables})

    return restore


def _holds_tracer(values: list[Any]) -> bool:
    tracer = sys.modules["jax"].core.Tracer
    inside = _reachable(values, len(values) + _MOST_OBJECTS_A_VALUE, set(), through_code=False)
    return any(issubclass(type(value), tracer) for value in inside)


def nnx_types() -> tuple[type, ...]:
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return ()
    return tuple(
        kind for name in ("Pytree", "Object", "Module", "Variable") if isinstance(kind := vars(nnx).get(name), type)
    )


def _nnx_objects() -> list[Any]:
    kinds = set(nnx_types())
    if not kinds:
        return []
    objects = gc.get_objects()
    matching = {kind for kind in set(map(type, objects)) if kinds.intersection(kind.__mro__)}
    return [value for value in objects if type(value) in matching]


def _slots(kind: type) -> list[Any]:
    bases = (base for base in kind.__mro__ if "__slots__" in vars(base))
    return [value for base in bases for value in vars(base).values() if type(value) is types.MemberDescriptorType]
