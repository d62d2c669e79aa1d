"""Finds a call's batch axis."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from convmagic.planning import CallError
from convmagic.planning.program import DOT, read
from convmagic.planning.subprograms import inner
from convmagic.planning.tracing import Leaf, Trace


@dataclass(frozen=True)
class BatchAxis:
    leaves: tuple[int, ...]  # the largest first
    axis: int
    length: int
    shards: int  # the length has to be a multiple of this
    devices: int

    def shapes(self, leaves: Sequence[Leaf], length: int) -> dict[int, tuple[int, ...]]:
        """Those of its arrays, at another length."""
        shapes = {i: leaves[i].struct.shape for i in self.leaves}
        return {i: (*shape[: self.axis], length, *shape[self.axis + 1 :]) for i, shape in shapes.items()}


def infer(leaves: Sequence[Leaf], trace: Trace, pmap: int | None) -> BatchAxis | None:
    """The batch is what flows into the first conv. Its length alone would also match the layers' widths.

    `pmap` is the number of devices, if the call has a pmap.
    """
    convs, filters = trace.convs, 0
    for found in convs:
        filters |= found.rhs_sources if found.conv.kind == "forward" else 0
    weights = {leaf.argument for i, leaf in enumerate(leaves) if filters >> i & 1}
    fed = convs and any(
        convs[0].lhs_sources >> i & 1 and leaf.argument not in weights and leaf.struct.shape
        for i, leaf in enumerate(leaves)
    )
    if not fed and (data := _by_shape(leaves, trace, weights, pmap)):
        return data
    if not convs:
        return None
    conv = convs[0].conv
    examples = (conv.batch or 1) * conv.repeats * (conv.groups or 1) * (pmap or 1)
    feeding = [i for i in range(len(leaves)) if convs[0].lhs_sources >> i & 1 and not filters >> i & 1]
    feeding = sorted((i for i in feeding if leaves[i].struct.shape), key=lambda i: -math.prod(leaves[i].struct.shape))
    if not feeding:
        return None
    first = feeding[0]
    if leaves[first].struct.shape[0] > examples:  # a whole data set, if another argument picks from it
        first = next((i for i in feeding if _is_index(leaves[i], examples)), first)
    shape = leaves[first].struct.shape
    axis = int(shape[0] == pmap and shape[1:2] != () and (examples // shape[0]) % shape[1] == 0)
    if examples == (pmap or 1) and len(shape) - axis < len(conv.result.dims):
        return None  # one example, to which the function adds the axis
    # A leading axis that a scan runs over is not the batch.
    if conv.repeats > 1 and shape[axis : axis + 2] == (conv.repeats, conv.batch):
        axis += 1

    def matches(i: int) -> bool:
        alike = leaves[i].struct.shape[: axis + 1] == shape[: axis + 1]
        return bool(alike) and not filters >> i & 1 and not _is_key(leaves[i], axis)

    def argument_matches(name: str) -> bool:
        return all(matches(i) for i, leaf in enumerate(leaves) if leaf.argument == name)

    # Labels come in the images' argument, or in one whose every array is that long.
    chosen = [
        i
        for i, leaf in enumerate(leaves)
        if matches(i) and (leaf.argument == leaves[first].argument or argument_matches(leaf.argument))
    ]
    return _axis(leaves, chosen, axis, pmap) if chosen else None


def _by_shape(leaves: Sequence[Leaf], trace: Trace, weights: set[str], pmap: int | None) -> BatchAxis | None:
    """With no conv to follow, it is the length that most matrix products have, among the arguments of one length."""
    arguments: dict[str, list[int]] = {}
    for i, leaf in enumerate(leaves):
        if leaf.struct.shape and leaf.argument not in weights and not _is_key(leaf, 0):
            arguments.setdefault(leaf.argument, []).append(i)
    even = [found for found in arguments.values() if len({leaves[i].struct.shape[0] for i in found}) == 1]
    # Weights come back as gradients or as new weights.
    returned = {(var.aval.shape, var.aval.dtype) for var in inner(trace.jaxpr).outvars}
    data = [
        found for found in even if not all((leaves[i].struct.shape, leaves[i].struct.dtype) in returned for i in found)
    ]
    if not (data := data or even[-1:]):
        return None
    forward = list(read(trace.jaxpr).forward_ops())
    products = [op.outputs[0] for op in forward if op.name == DOT]
    scanned = {op.equation.params["length"] for op in forward if op.name == "scan"}

    def presence(length: int) -> tuple[int, ...]:
        return tuple(sum(v.bytes for v in products if length in v.aval.shape[:stop]) for stop in (None, 1))

    def axis_of(shape: tuple[int, ...]) -> int:
        is_looped = len(shape) > 1 and shape[0] in scanned and presence(shape[1]) > presence(shape[0])
        return int(is_looped or (shape[0] == pmap and len(shape) > 1))

    shapes = [leaves[found[0]].struct.shape for found in reversed(data)]
    shape = max(shapes, key=lambda shape: presence(shape[axis_of(shape)]))
    axis = axis_of(shape)
    chosen = [i for found in data for i in found if leaves[i].struct.shape[: axis + 1] == shape[: axis + 1]]
    return _axis(leaves, chosen, axis, pmap)


def _is_key(leaf: Leaf, axis: int) -> bool:
    """An old-style key is as long as a batch of 2 by chance."""
    return str(leaf.struct.dtype) == "uint32" and leaf.struct.shape[axis:] == (2,)


def _is_index(leaf: Leaf, examples: int) -> bool:
    return str(leaf.struct.dtype).startswith("int") and math.prod(leaf.struct.shape) == examples


def named(leaves: Sequence[Leaf], option: str, pmap: int | None) -> BatchAxis:
    """From `NAME[,NAME…][:AXIS]`. Raises CallError with what to type."""
    if option.isdecimal():
        raise CallError("--batch names the argument that holds the batch, as in --batch images; it takes no size")
    names, _, number = option.rpartition(":") if re.search(r":\d+$", option) else (option, "", "")
    by_device = any(leaf.struct.shape[:1] == (pmap,) for leaf in leaves if _is_called(leaf, names.partition(",")[0]))
    axis = int(number or by_device)
    chosen = []
    for name in names.split(","):
        matching = [i for i, leaf in enumerate(leaves) if _is_called(leaf, name) and len(leaf.struct.shape) > axis]
        if not matching:
            known = ", ".join(dict.fromkeys(leaf.argument for leaf in leaves))
            raise CallError(
                f"{name} is no array or pytree with an axis {axis}; type --batch NAME:AXIS with one of {known}"
            )
        chosen += matching
    if len({leaves[i].struct.shape[axis] for i in chosen}) > 1:
        raise CallError(f"the arrays of {names} differ in length on axis {axis}; give --batch those that hold it")
    return _axis(leaves, chosen, axis, pmap)


def _is_called(leaf: Leaf, name: str) -> bool:
    """`batch['image']` answers to that, to `batch` and to `image`."""
    return name in (leaf.argument, leaf.name) or leaf.path in (f"[{name!r}]", f".{name}")


def _axis(leaves: Sequence[Leaf], chosen: list[int], axis: int, pmap: int | None) -> BatchAxis:
    chosen.sort(key=lambda i: -leaves[i].bytes)
    struct = leaves[chosen[0]].struct
    shards = struct.shape[axis] // struct.sharding.shard_shape(struct.shape)[axis] if struct.sharding else 1
    if pmap and axis and struct.shape[0] == pmap:
        return BatchAxis(tuple(chosen), axis, struct.shape[axis], shards, shards * pmap)
    if pmap and struct.shape[axis] % pmap == 0:  # the function splits it between the devices
        shards = pmap
    return BatchAxis(tuple(chosen), axis, struct.shape[axis], shards, shards)
