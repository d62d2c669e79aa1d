"""Recognises padding that mirrors or repeats an image's border, so that the image can be tiled through it.

JAX cuts strips off the image and joins them to it, and by its rules that needs the whole image. Following the strips
shows that each position of the result reads only its neighbours. So does each one of the gradient.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from convmagic.steps.program import Op, Program, Role, Value
from convmagic.steps.rewrites.resizes import as_resample, is_near

_LONGEST = 2**18  # of a side, since each position is listed


class _Strip(NamedTuple):
    """A value whose position `rows[n]` along one dimension has position `sources[n]` of the image added to it."""

    image: Value
    dim: int
    length: int
    rows: Any
    sources: Any

    def moved(self, length: int, rows: Any) -> "_Strip":
        inside = (rows >= 0) & (rows < length)
        return self._replace(length=length, rows=rows[inside], sources=self.sources[inside])

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.image.shape[: self.dim], self.length, *self.image.shape[self.dim + 1 :])

    def lies_at(self, shape: tuple[int, ...], dim: int) -> bool:
        """Whether its dimension is `dim` of a value that holds the same numbers in that shape."""
        return math.prod(shape[:dim]) == math.prod(self.image.shape[: self.dim])


def with_borders_as_windows(program: Program) -> Program:
    strips: dict[Value, _Strip] = {}
    zeros: set[Value] = set()
    ops: list[Op] = []
    for op in program.ops:
        zeros.update(value for value in op.inputs if not value.shape and _is_plain(value) and value.constant == 0)
        zeros.update(op.outputs if op.role is Role.VIEW and op.inputs[0] in zeros else ())  # as on a mesh
        is_followed = op.inputs and _is_plain(op.inputs[0]) and (op.name != "pad" or op.inputs[1] in zeros)
        found = _follow(op, strips) if is_followed and op.inputs[0].shape and not op.inputs[0].aval.weak_type else []
        strips.update(zip(op.outputs, found, strict=False))
        ops += (_as_one(op, found[0]) if found and op.name in ("concatenate", "add_any") else None) or [op]
    return program.with_ops(ops)


def _is_plain(value: Value) -> bool:
    is_float = hasattr(value.aval, "dtype") and jax.numpy.issubdtype(value.aval.dtype, np.floating)
    return is_float and max(value.shape, default=0) <= _LONGEST


def _follow(op: Op, strips: dict[Value, _Strip]) -> list[_Strip]:
    """Its results, if they only move or add up the positions of one image along one dimension."""

    def along(value: Value, dim: int) -> _Strip:
        if (known := strips.get(value)) and (known.dim, known.shape) == (dim, value.shape):
            return known
        return _Strip(value, dim, value.shape[dim], *[np.arange(value.shape[dim])] * 2)

    def joined(parts: list[_Strip], length: int) -> list[_Strip]:
        rows, sources = (np.concatenate(arrays) for arrays in zip(*(part[3:] for part in parts), strict=True))
        return [parts[0]._replace(length=length, rows=rows, sources=sources)] * (len({p[:2] for p in parts}) == 1)

    given, params = op.inputs[0], op.params
    if op.name in ("slice", "pad"):
        ends = _added_at_the_ends(op)
        dims = [dim for dim, own in enumerate(ends) if any(own)]
        if not dims and given in strips and ends:
            return [strips[given]]
        if len(dims) == 1:
            strip, (before, after) = along(given, dims[0]), ends[dims[0]]
            return [strip.moved(before + strip.length + after, strip.rows + before)]
    elif op.name == "rev" and len(params["dimensions"]) == 1:
        return [(strip := along(given, params["dimensions"][0])).moved(strip.length, strip.length - 1 - strip.rows)]
    elif op.name == "split":
        strip, sizes = along(given, params["axis"]), list(map(int, params["sizes"]))
        return [strip.moved(size, strip.rows - sum(sizes[:at])) for at, size in enumerate(sizes)]
    elif op.name == "concatenate" and op.outputs[0].bytes:
        parts = [along(value, params["dimension"]) for value in op.inputs if value.bytes]
        starts = np.cumsum([0, *(part.length for part in parts)]).tolist()
        return joined([p.moved(starts[-1], p.rows + at) for p, at in zip(parts, starts, strict=False)], starts[-1])
    elif op.name == "add_any" and (known := next(filter(None, map(strips.get, op.inputs)), None)):
        is_alike = known.shape == given.shape == op.inputs[1].shape
        return joined([along(value, known.dim) for value in op.inputs], known.length) if is_alike else []
    elif given in strips:
        return _in_another_shape(op, strips[given])
    return []


def _added_at_the_ends(op: Op) -> list[tuple[int, int]]:
    """What a slice or a pad adds at both ends of each dimension. Empty if it skips or spreads positions."""
    if op.name == "slice":
        ends = zip(op.params["start_indices"], op.params["limit_indices"], op.inputs[0].shape, strict=True)
        return [(-start, end - size) for start, end, size in ends] * (set(op.params["strides"] or [1]) == {1})
    config = op.params["padding_config"]
    return [(int(before), int(after)) for before, after, _ in config] * (not any(between for *_, between in config))


def _in_another_shape(op: Op, strip: _Strip) -> list[_Strip]:
    """Follows a strip through a change of shape, as when a row is repeated or the repeats are summed."""
    before, after = op.inputs[0].shape, op.outputs[0].shape if op.outputs else ()
    if op.name == "reshape":
        return [strip] * (op.params["dimensions"] is None)
    if op.name == "broadcast_in_dim" and list(kept := op.params["broadcast_dimensions"]) == sorted(kept):
        new = [dim for dim, size in enumerate(after) if size != dict(zip(kept, before, strict=True)).get(dim, 1)]
        if len(new) == 1 and strip.length == 1 and strip.lies_at(after, new[0]) and (times := after[new[0]]) <= 64:
            rows, sources = np.arange(times).repeat(len(strip.rows)), np.tile(strip.sources, times)
            return [strip._replace(length=times, rows=rows, sources=sources)]
        return [strip] * (not new)
    if op.name == "reduce_sum":
        summed = [dim for dim in op.params["axes"] if before[dim] != 1]
        if len(summed) == 1 and before[summed[0]] == strip.length and strip.lies_at(before, summed[0]):
            return [strip.moved(1, strip.rows * 0)]
        return [strip] * (not summed)
    return []


def _as_one(op: Op, strip: _Strip) -> list[Op] | None:
    reach, side = abs(strip.sources - strip.rows).max(initial=0), strip.image.shape[strip.dim]
    if not reach and strip.length == side and np.array_equal(np.sort(strip.rows), np.arange(side)):
        return [replace(op, name="copy", inputs=[strip.image], apply=lambda x: [x], role=Role.VIEW)]
    if not is_near(reach, side):  # a periodic border reaches across the whole image
        return None
    order = np.argsort(strip.rows, kind="stable")
    entries = strip.rows[order], strip.sources[order], np.ones(len(order))
    return as_resample(op, strip.image, strip.dim, strip.length, *entries, strip.dim)
