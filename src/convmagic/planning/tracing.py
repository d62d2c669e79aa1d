"""Traces a call on shapes alone, so that nothing is computed or donated."""

import itertools
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import numpy as np

from convmagic.planning import devices
from convmagic.planning.jaxpr_convs import Found, find_convs
from convmagic.planning.only_jax import only_jax
from convmagic.planning.outside_effects import OutsideEffectError, outside_untouched
from convmagic.planning.protection import Changes, names_with_tracers, nnx_types, state_kept
from convmagic.probes import steps
from convmagic.probes.attempts import attempt

_HOST_READS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
_CACHE_KEYS = itertools.count(1_000_000)


@dataclass(frozen=True)
class Leaf:
    """An array among the arguments."""

    argument: str
    path: str
    struct: Any
    on_device: bool

    @property
    def name(self) -> str:
        return self.argument + self.path

    @property
    def bytes(self) -> int:
        return device_bytes(self.struct)


@dataclass(frozen=True)
class Trace:
    jaxpr: Any  # its inputs are the call's leaves, in order
    structs: list[Any]
    stopped_at: str | None  # what the call did there, such as "changes a file"
    leaf_names: list[str]
    is_fitted: bool

    @cached_property
    def convs(self) -> list[Found]:
        return find_convs(self.jaxpr, self.leaf_names)


@dataclass
class Call:
    function: Callable[..., Any]
    args: dict[str, Any]  # by their text in the expression
    kwargs: dict[str, Any]
    namespace: dict[str, Any]
    name: str = "step"  # of the function, in code
    leaves: list[Leaf] = field(init=False, default_factory=list)
    with_tracers: list[str] = field(init=False, default_factory=list)  # variables that could not be put back
    changes: Changes = field(init=False, default_factory=Changes)

    def __post_init__(self) -> None:
        kinds = nnx_types()
        self._cache_key = next(_CACHE_KEYS)
        self._structures: list[Any] = []
        self._flat: list[Any] = []
        nodes = []
        self._array_slots, self._node_slots = [], []
        for name, value in (*self.args.items(), *self.kwargs.items()):
            flat, structure = jax.tree_util.tree_flatten_with_path(value, is_leaf=lambda v: isinstance(v, kinds))
            self._structures.append(structure)
            for path, leaf in flat:
                if isinstance(leaf, kinds):
                    self._node_slots.append(len(self._flat))
                    nodes.append((name, jax.tree_util.keystr(path), leaf))
                elif _is_array(leaf):
                    self._array_slots.append(len(self._flat))
                    self.leaves.append(_leaf(name, jax.tree_util.keystr(path), leaf))
                self._flat.append(leaf)
        self._graph = self._split(nodes) if nodes else None

    def _split(self, nodes: list[tuple[str, str, Any]]) -> Any:
        """NNX objects are taken apart together, so that the trace gets copies that share what these share."""
        graph, state = sys.modules["flax.nnx"].split([node for _, _, node in nodes])
        flat, structure = jax.tree_util.tree_flatten_with_path(state)
        for (first, *rest), value in flat:
            if _is_array(value):
                name, path, _ = nodes[first.key]
                keys = "".join(f".{key.key}" for key in rest if hasattr(key, "key"))
                self.leaves.append(_leaf(name, path + keys, value))
        return graph, structure, [value for _, value in flat]

    def trace(self, shapes: Mapping[int, tuple[int, ...]] | None = None) -> Trace:
        """`shapes` gives other shapes for some leaves."""
        structs = [
            jax.ShapeDtypeStruct(shapes[i], leaf.struct.dtype, sharding=leaf.struct.sharding)
            if shapes and i in shapes
            else leaf.struct
            for i, leaf in enumerate(self.leaves)
        ]
        stopped_at = []

        def body(*arrays: Any) -> list[Any]:
            flat, tracers, nodes = list(self._flat), iter(arrays), []
            for slot in self._array_slots:
                flat[slot] = next(tracers)
            if self._graph:
                graph, structure, values = self._graph
                state = structure.unflatten([next(tracers) if _is_array(value) else value for value in values])
                nodes = sys.modules["flax.nnx"].merge(graph, state)
                for slot, node in zip(self._node_slots, nodes, strict=True):
                    flat[slot] = node
            rest = iter(flat)
            values = [tree.unflatten([next(rest) for _ in range(tree.num_leaves)]) for tree in self._structures]
            try:
                with only_jax(self.function), outside_untouched(self.namespace):
                    result = self.function(
                        *values[: len(self.args)], **dict(zip(self.kwargs, values[len(self.args) :], strict=True))
                    )
            except Exception as error:
                if not (reason := _reason_to_stop(error)):
                    raise
                stopped_at.append(reason)
                return []
            changed = [leaf for leaf in jax.tree_util.tree_leaves(nodes) if not any(leaf is array for array in arrays)]
            return [
                leaf for leaf in (*jax.tree_util.tree_leaves(result), *changed) if isinstance(leaf, jax.core.Tracer)
            ]

        # JAX keeps traces by this otherwise idle setting, so the real call does not get one from before a later edit.
        own_cache = sys.modules["jax._src.config"].jax_xla_profile_version(self._cache_key)
        roots = [self.function, *self.args.values(), *self.kwargs.values()]
        with state_kept(self.namespace, roots, self.changes), own_cache:
            jaxpr = jax.make_jaxpr(body)(*structs)
        if shapes is None:  # a later trace can end a generator that holds one, which then shows no tracer
            self.with_tracers = attempt(names_with_tracers, self.namespace) or []
        names = [leaf.name for leaf in self.leaves]
        return Trace(jaxpr, structs, next(iter(stopped_at), None), names, steps.is_fitted(self.function))


def _reason_to_stop(error: Exception) -> str | None:
    if isinstance(error, OutsideEffectError):
        return str(error)
    formatted = isinstance(error, TypeError) and "Tracer.__format__" in str(error)
    return "reads a value on the host" if formatted or isinstance(error, _HOST_READS) else None


def describe_error(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:160]}"


def device_bytes(struct: Any) -> int:
    """On one device."""
    sharding = getattr(struct, "sharding", None)
    shape = (
        sharding.shard_shape(struct.shape) if isinstance(struct, jax.ShapeDtypeStruct) and sharding else struct.shape
    )
    return math.prod(shape) * int(struct.dtype.itemsize)


def _is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "OUS"
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct)


def _leaf(argument: str, path: str, value: Any) -> Leaf:
    sharding = getattr(value, "sharding", None)
    spread = isinstance(sharding, jax.sharding.NamedSharding)
    dtype = jax.dtypes.canonicalize_dtype(value.dtype) if isinstance(value, np.ndarray) else value.dtype
    struct = jax.ShapeDtypeStruct(value.shape, dtype, sharding=sharding if spread else None)
    return Leaf(argument, path, struct, devices.is_resident(value))
