"""Jits a plain function so that it can be fitted, where that leaves what it does unchanged."""

import functools
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from convmagic.planning.fitted_jit import FittedJit, cannot_transform, warn
from convmagic.planning.protection import Changes, nnx_types, state_kept
from convmagic.planning.subprograms import inner
from convmagic.planning.tracing import describe_error
from convmagic.probes.steps import FITTED

_ARRAYS = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.number, np.bool_)
_SIMPLE = (bool, int, float, str, type(None))


class _NotJittableError(Exception):
    pass


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    """Takes the place of a leaf that is no array, through a jit."""

    value: Any = field(compare=False)
    key: tuple[Any, ...]


class FittedFunction:
    def __init__(self, step: Callable[..., Any], memory: int | None) -> None:
        functools.update_wrapper(self, step, updated=())
        setattr(self, FITTED, True)
        self._step, self._memory = step, memory
        self._pure = functools.wraps(step, updated=())(lambda *args, **kwargs: self._traced(args, kwargs))
        self._jits: dict[Any, FittedJit | None] = {}  # by the arguments' structure; None runs the step as it is

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_disable_jit:
            return self._step(*args, **kwargs)
        given = _wrapped_arguments(args, kwargs)
        try:
            if jitted := self._jit_for(given):
                return _unwrapped(jitted(*given[0], **given[1]))
            reason = None
        except _NotJittableError as error:
            reason = str(error)
        if reason:
            warn(cannot_transform(reason) + " Give it the jitted step inside.")
        results = self._step(*args, **kwargs)
        self._jits[jax.tree.structure(given)] = None  # only now: a mistake in one call says nothing of the next
        return results

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        given = _wrapped_arguments(args, kwargs)
        return (self._jit_for(given) or jax.jit(self._pure)).lower(*given[0], **given[1])

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __deepcopy__(self, memo: Any) -> "FittedFunction":
        return self

    def _jit_for(self, given: tuple[Any, Any]) -> FittedJit | None:
        """It donates what the jits inside it donate, since theirs counts for nothing under another."""
        if (structure := jax.tree.structure(given)) not in self._jits:
            jaxpr = inner(jax.jit(self._pure).trace(*given[0], **given[1]).jaxpr)
            if any(equation.primitive.name == "xla_pmap" for equation in jaxpr.eqns):
                raise _NotJittableError("a pmap cannot be jitted")
            flags = (zip(eqn.invars, eqn.params.get("donated_invars", ()), strict=False) for eqn in jaxpr.eqns)
            gone = {id(var) for pairs in flags for var, is_donated in pairs if is_donated}
            inputs = iter(jaxpr.invars)
            each = ([id(next(inputs)) in gone for _ in jax.tree.leaves(argument)] for argument in given[0])
            donated = tuple(at for at, leaves in enumerate(each) if leaves and all(leaves))
            self._jits[structure] = FittedJit(jax.jit(self._pure, donate_argnums=donated), self._memory)
        return self._jits[structure]

    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        (args, kwargs), changes = _unwrapped(given := (args, kwargs)), Changes()
        statics = {id(leaf.value) for leaf in jax.tree.leaves(given, _is_static) if _is_static(leaf)}
        try:
            with state_kept({}, [self._step, args, kwargs], changes):
                results = self._step(*args, **kwargs)
        except Exception as error:
            raise _NotJittableError(describe_error(error)) from None
        if changes.put_back:
            raise _NotJittableError("it stores its results, which a jitted function cannot do")

        def wrapped(leaf: Any) -> Any:
            """A new number becomes an array, as under any jit, or a step counter would compile at each step."""
            is_array = isinstance(leaf, _ARRAYS) or (type(leaf) in (int, float) and id(leaf) not in statics)
            return leaf if is_array else _static(leaf)

        return jax.tree.map(wrapped, results)


def _wrapped_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Arrays are traced, and so are floats, but for those that are an object's field, such as a dropout rate."""
    kinds = nnx_types()

    def wrapped(path: tuple[Any, ...], leaf: Any) -> Any:
        if isinstance(leaf, kinds):  # their updates would be lost
            raise TypeError("This step takes NNX objects, so give convmagic.fit the step after nnx.jit.")
        is_loose = type(leaf) is float and not isinstance(path[-1], jax.tree_util.GetAttrKey)
        return leaf if is_loose or isinstance(leaf, _ARRAYS) else _static(leaf)

    given: tuple[Any, Any] = jax.tree_util.tree_map_with_path(
        wrapped, (args, kwargs), is_leaf=lambda value: isinstance(value, kinds)
    )
    return given


def _static(value: Any) -> _Static:
    """An object counts with its simple attributes, so that a changed setting is traced anew."""
    settings = tuple(item for item in getattr(value, "__dict__", {}).items() if type(item[1]) in _SIMPLE)
    return _Static(value, (type(value), value if isinstance(value, Hashable) else id(value), settings))


def _is_static(value: Any) -> bool:
    return type(value) is _Static


def _unwrapped(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.value if _is_static(leaf) else leaf, tree, is_leaf=_is_static)
