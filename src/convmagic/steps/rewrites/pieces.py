"""Runs operations over one axis, a piece at a time, as one loop.

Piece `n` owns `size` positions from `n * size`, each value at its own scale. A value is computed over that range and a
margin, which is what later windows read. Positions past the end repeat those of the piece before, so that they too
hold whole examples. They are masked wherever they could count, or sooner where zeros can do no harm.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from convmagic.probes import jax_private
from convmagic.steps.axes import LINEAR, MATRICES, RESAMPLE, SAME, Part, Split, Window, added_operands
from convmagic.steps.program import CONV, DOT, Op, Program, Value, barrier, can_pass_a_barrier, varying_axes
from convmagic.steps.running import bind, control, in_place_of, params_for, run

_REDUCERS = {
    "sum": jnp.add, "prod": lax.mul, "max": lax.max, "min": lax.min, "and": lax.bitwise_and, "or": lax.bitwise_or,
    SAME: lambda _, new: new,
}  # fmt: skip


class Margin(NamedTuple):
    """The overlap that a piece computes beyond its own range, at scale 1. One side may be negative."""

    before: Fraction = Fraction(0)
    after: Fraction = Fraction(0)

    def __or__(self, other: "Margin") -> "Margin":
        before = max(self.before, other.before)
        return Margin(before, max(self.after, other.after, -before))

    def ends(self, scale: Fraction) -> tuple[int, int]:
        """From the owned range's start and end, in whole positions."""
        return -math.ceil(self.before * scale), math.ceil(self.after * scale)

    @staticmethod
    def of(low: int, high: int, scale: Fraction) -> "Margin":
        return Margin(-low / scale, high / scale)


class Sharded(NamedTuple):
    """The mesh axes over which the split axis is spread."""

    mesh: Any
    names: tuple[str, ...]

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.mesh.shape[name] for name in self.names)


@dataclass(eq=False)
class Loop:
    ops: list[Op]
    splits: dict[Op, Split]
    flows: set[tuple[Op, int]]  # the operands that come as pieces from an operation of this loop
    results: list[Value]

    @cached_property
    def margins(self) -> dict[Op, Margin]:
        """The margin over which each operation's results are computed."""
        margins, wanted = dict.fromkeys(self.ops, Margin()), dict.fromkeys(self.results, Margin())
        for op in reversed(self.ops) if self.has_windows else ():
            split, margin = self.splits[op], None
            for value in op.outputs:
                if value in wanted:
                    margin = wanted[value] | (margin or wanted[value])
            margin = (margin or Margin()) | Margin() if any(split.reductions) else margin or Margin()
            unit = next((part.scale for part in split.parts[::-1] if part), split.unit) if split.window else split.unit
            margins[op] = Margin.of(*margin.ends(unit), unit)
            for at, needed in enumerate(operand_margins(op, split, margins[op])):
                if (op, at) in self.flows:
                    wanted[op.inputs[at]] = needed | wanted.get(op.inputs[at], needed)
        return margins

    @cached_property
    def has_windows(self) -> bool:
        return any(self.splits[op].window for op in self.ops)

    @cached_property
    def zeroed(self) -> set[Value]:
        """The factors of its sums that are masked where they are made, so that XLA stores no second copy of each."""
        # On zeros a loop may never end. They may also become NaNs, which can cross between the groups of a conv.
        in_groups = any(op.name == CONV and all(self.splits[op].parts) for op in self.ops)
        if self.has_windows or in_groups or any(op.bodies or op.name in MATRICES for op in self.ops):
            return set()
        return {op.inputs[at] for op, at in self.flows if op.name in (CONV, DOT) and self.splits[op].reductions[0]}

    @cached_property
    def operands(self) -> list[Value]:
        """The values that it reads from outside."""
        read = (v for op in self.ops for at, v in enumerate(op.inputs) if (op, at) not in self.flows)
        return [value for value in dict.fromkeys(read) if value.bytes or value.constant is None]

    @cached_property
    def makers(self) -> dict[Value, tuple[Op, Part | None, str | None]]:
        """For each value, its operation, its part and its reduction."""
        return {
            value: (op, part, reduction)
            for op in self.ops
            for value, part, reduction in zip(
                op.outputs, self.splits[op].parts[len(op.inputs) :], self.splits[op].reductions, strict=True
            )
        }

    @cached_property
    def reads(self) -> dict[Value, set[Part | None]]:
        """The ways in which it reads each operand from outside."""
        reads: dict[Value, set[Part | None]] = {}
        for op in self.ops:
            for at, value in enumerate(op.inputs):
                if (op, at) not in self.flows:
                    reads.setdefault(value, set()).add(self.splits[op].parts[at])
        return reads

    def run(self, size: int, count: int, sharded: Sharded | None, *operands: Any) -> list[Any]:
        """With `sharded`, each device loops over its own examples, and sums meet once, afterwards."""
        keys = [(value, part) for value in self.operands for part in sorted(self.reads[value], key=str)]
        arrays = {v: x if v.constant is None else jnp.asarray(x) for v, x in zip(self.operands, operands, strict=True)}
        typed = [getattr(value.aval, "sharding", None) for value in (*self.results, *self.operands)]
        explicit = next((own.mesh for own in typed if own and own.mesh.explicit_axes), None)

        def looped(*given: Any) -> list[Any]:
            each = size // sharded.count if sharded else size
            return self._looped(dict(zip(keys, given, strict=True)), _Piece(0, each, count, sharded, bool(explicit)))

        def spec(part: Part | None) -> Any:
            return jax.sharding.PartitionSpec(*([None] * part.dim + [sharded.names] if part and sharded else []))

        def on_each_device(*given: Any) -> list[Any]:
            assert sharded is not None
            specs = tuple(spec(part) for _, part in keys), [spec(self.makers[value][1]) for value in self.results]
            mesh = jax.sharding.get_abstract_mesh() if explicit else sharded.mesh
            options = {"mesh": mesh, "axis_names": set(sharded.names), "check_vma": False}
            return list(jax.shard_map(looped, in_specs=specs[0], out_specs=specs[1], **options)(*given))

        loop = on_each_device if sharded else looped
        if explicit:  # such a mesh wants each value's sharding stated, which is left to XLA for the pieces
            wanted = [jax.NamedSharding(explicit, value.aval.sharding.spec) for value in self.results]
            loop = jax.sharding.auto_axes(loop, axes=explicit.explicit_axes, out_sharding=wanted)
        results = zip(loop(*(arrays[value] for value, _ in keys)), self.results, strict=True)
        # A piece need not divide among the devices, so the user's constraints apply only now.
        return [lax.with_sharding_constraint(x, value.sharding) if value.sharding else x for x, value in results]

    def _looped(self, whole: dict[tuple[Value, Part | None], Any], first: "_Piece") -> list[Any]:
        sharded = first.sharded

        def fill(value: Value) -> Any:
            reduction, dtype = self.makers[value][2], value.aval.dtype
            zero = jnp.zeros((), _wide(dtype) if reduction == "sum" else dtype)
            own = zero if reduction in (None, SAME, "sum") else jnp.full_like(zero, _identity(reduction, dtype))
            return own if sharded else _varying_like(own, value.aval)

        def start(value: Value, fill: Any) -> Any:
            dim = part.dim if sharded and (part := self.makers[value][1]) else None
            return lax.broadcast(
                fill, [n // sharded.count if sharded and at == dim else n for at, n in enumerate(value.shape)]
            )

        fills = list(map(fill, self.results))
        # Or XLA makes every loop's results at once, before the first one.
        if any(self.makers[value][1] for value in self.results):
            held = {key: x for key, x in whole.items() if can_pass_a_barrier(key[0])}
            passed = barrier(*fills, *held.values())
            fills, whole = passed[: len(fills)], whole | dict(zip(held, passed[len(fills) :], strict=True))

        def step(totals: list[Any], index: Any) -> tuple[list[Any], None]:
            piece = replace(first, index=index)
            known = piece.compute(self, whole)
            for at, value in enumerate(self.results):
                op, part, reduction = self.makers[value]
                if reduction:
                    totals[at] = _REDUCERS[reduction](totals[at], _strong(known[value], totals[at].dtype))
                elif part:
                    own = piece.crop(known[value], part, self.margins[op], Margin())
                    totals[at] = piece.write(totals[at], _strong(own, totals[at].dtype), value, part)
            return totals, None

        totals, _ = lax.scan(step, list(map(start, self.results, fills)), jnp.arange(first.count, dtype="int32"))
        for at, value in enumerate(self.results):
            if sharded and (reduction := self.makers[value][2]) not in (None, SAME):
                across = lax.psum if reduction == "sum" else partial(_across_devices, reduction)
                totals[at] = across(totals[at], sharded.names)
            totals[at] = _typed_like(totals[at], value.aval)
        return list(totals)


def operand_margins(op: Op, split: Split, margin: Margin) -> list[Margin]:
    """What it reads of each operand, to compute its results over `margin`."""
    if split.window is None:
        return [margin] * len(op.inputs)
    (stride, size, pad, dilation), scale = split.window, split.unit
    if op.name == "select_and_scatter_add":  # every window that touches those positions, and all that these read
        low, high = margin.ends(scale * stride)
        low, high = (low + pad - size + 1) // stride, -((1 - high - pad) // stride) + 1
        return [
            Margin.of(low, high, scale),
            Margin.of(low * stride - pad, (high - 1) * stride - pad + size, scale * stride),
        ]
    first, last = _reach(split.window, *margin.ends(scale))
    read = Margin.of(-(-first // dilation), last // dilation + 1, scale * stride / dilation)
    return [read] + [margin] * (len(op.inputs) - 1)


def _reach(window: Window, low: int, high: int) -> tuple[int, int]:
    """The first and the last place that results from `low` up to `high` read, in the spread-out operand."""
    return low * window.stride - window.pad, (high - 1) * window.stride - window.pad + window.size - 1


@dataclass(frozen=True)
class _Piece:
    index: Any
    size: int
    count: int
    sharded: Sharded | None
    was_explicit: bool  # its operations were traced for a mesh with explicit axes

    def compute(self, loop: Loop, whole: dict[tuple[Value, Part | None], Any]) -> dict[Value, Any]:
        known: dict[Value, Any] = {}
        read: dict[tuple[Value, Part, Margin], Any] = {}
        piece = self
        for op in loop.ops:
            split, margin, operands = loop.splits[op], loop.margins[op], []
            with in_place_of(op):
                for at, needed in enumerate(operand_margins(op, split, margin)):
                    value, part = op.inputs[at], split.parts[at]
                    if part is None:
                        operands.append(whole.get((value, None), value.constant))
                    elif (op, at) in loop.flows:
                        operands.append(self.crop(known[value], part, loop.margins[loop.makers[value][0]], needed))
                    else:
                        if (value, part, needed) not in read:
                            read[value, part, needed] = self._read(whole[value, part], value, part, needed)
                        operands.append(read[value, part, needed])
                zeroed = {at for at, value in enumerate(op.inputs) if (op, at) in loop.flows and value in loop.zeroed}
                results = piece._apply(op, split, margin, operands, (), zeroed)
                # Or XLA would make the sum a part of the conv, which rules out cuDNN's best kernels. A tile's later
                # masks wait for it too, or XLA would put off every filter's gradient and keep all their operands.
                if op.name == CONV and split.reductions[0]:
                    *results, index = barrier(*results, piece.index)
                    piece = replace(self, index=index) if loop.has_windows else self
                for value, x in zip(op.outputs, results, strict=True):
                    part = loop.makers[value][1] if value in loop.zeroed else None
                    known[value] = self._masked(x, value, part, margin, 0, owned=True) if part else x
        return known

    # Positions

    def _range(self, part: Part, margin: Margin) -> tuple[int, int]:
        """(where it begins, from the start of what the piece owns; its length)"""
        low, high = margin.ends(part.scale)
        return low, int(self.size * part.scale) + high - low

    def _length(self, value: Value, part: Part) -> int:
        return part.length(value) // (self.sharded.count if self.sharded else 1)

    def _start(self, part: Part) -> Any:
        return self.index * int(self.size * part.scale)

    def _positions(self, part: Part, margin: Margin) -> Any:
        low, length = self._range(part, margin)
        return self._start(part) + low + jnp.arange(length, dtype="int32")

    def _is_inside(self, value: Value, part: Part, margin: Margin) -> bool:
        """Whether every piece, with that margin, lies inside the value."""
        low, length = self._range(part, margin)
        return low >= 0 and (self.count - 1) * self.size * part.scale + low + length <= self._length(value, part)

    def _sources(self, value: Value, part: Part, margin: Margin) -> Any:
        """The position whose data each one holds."""
        places, length = self._positions(part, margin), self._length(value, part)
        return jnp.clip(places - (places >= length) * int(self.size * part.scale), 0, length - 1)

    def _indices(self, value: Value, part: Part, margin: Margin) -> Any:
        """The piece's indices along the whole value's dimension."""
        own, length = self._sources(value, part, margin), self._length(value, part)
        own += lax.axis_index(self.sharded.names) * length if self.sharded else 0
        return (jnp.arange(part.outer, dtype="int32")[:, None] * part.length(value) + own).reshape(-1)

    def _once(self, x: Any) -> Any:
        first = self.index + (lax.axis_index(self.sharded.names) if self.sharded else 0) == 0
        return jnp.where(first, x, jnp.zeros_like(x))

    # Moving data

    def crop(self, x: Any, part: Part, has: Margin, wanted: Margin) -> Any:
        (own, total), (low, length) = self._range(part, has), self._range(part, wanted)
        if (own, total) == (low, length):
            return x
        return _merged(lax.slice_in_dim(_runs(x, part), low - own, low - own + length, axis=_dim(part)), part)

    def _read(self, x: Any, value: Value, part: Part, margin: Margin) -> Any:
        (low, length), total, dim = self._range(part, margin), self._length(value, part), _dim(part)
        start = jnp.clip(self._start(part) + low, 0, max(total - length, 0))
        x = lax.dynamic_slice_in_dim(_runs(x, part), start, min(length, total), dim)
        if not self._is_inside(value, part, margin):
            x = jnp.take(x, self._sources(value, part, margin) - start, dim, mode="clip")
        return _merged(x, part)

    def write(self, whole: Any, x: Any, value: Value, part: Part) -> Any:
        whole, x, dim, start = _runs(whole, part), _runs(x, part), _dim(part), self._start(part)
        if not self._is_inside(value, part, Margin()):  # it is moved back, over what the piece before it wrote
            length = min(x.shape[dim], total := self._length(value, part))
            start, shift = jnp.minimum(start, total - length), jnp.maximum(start - total + length, 0)
            places = jnp.arange(length, dtype="int32") - shift
            old = lax.dynamic_slice_in_dim(whole, start, length, dim)
            x = _where(places >= 0, dim, jnp.take(x, places, dim, mode="clip"), old)
        return _merged(lax.dynamic_update_slice_in_dim(whole, x, start, dim), part)

    def _masked(self, x: Any, value: Value, part: Part, margin: Margin, fill: Any, owned: bool) -> Any:
        """`fill` stands outside the whole value and, with `owned`, also outside the piece's own range."""
        if self._is_inside(value, part, margin) and not (owned and margin != Margin()):
            return x
        places, start = self._positions(part, margin), self._start(part)
        keep = (places >= 0) & (places < self._length(value, part))
        if owned:
            keep &= (places >= start) & (places < start + int(self.size * part.scale))
        return _where(jnp.tile(keep, part.outer), part.dim, x, jnp.full_like(x, fill))

    # Operations

    def _apply(
        self,
        op: Op,
        split: Split,
        margin: Margin,
        operands: list[Any],
        shares: Collection[Value],
        zeroed: Collection[int] = (),
    ) -> Sequence[Any]:
        """`shares` are the values that hold this piece's share of a sum. The `zeroed` operands are masked for one."""
        for at in added_operands(op, split):
            operands[at] = operands[at] if op.inputs[at] in shares else self._once(operands[at])
        if op.bodies:
            return control(op, operands, [partial(self._body, op, body, split, margin) for body in op.bodies])
        reduction, first = split.reductions[0], bool(split.window)
        for at in range(first, len(op.inputs)) if reduction else ():
            if (part := split.parts[at]) and not (reduction == "sum" and at in zeroed):
                fill = _identity(reduction, operands[at].dtype)
                operands[at] = self._masked(operands[at], op.inputs[at], part, margin, fill, owned=True)
        if op.name in ("iota", "random_bits") and not split.parts[0] if op.inputs else op.name == "iota":
            return [_varying_like(self._generated(op, split, margin, operands), op.outputs[0].aval)]
        if op.name in ("sharding_constraint", "reshard") or (op.name == "pvary" and self.sharded):
            return operands
        shapes = [jnp.shape(x) for x in operands]
        shapes += (self._shape(v, part, margin) for v, part in zip(op.outputs, split.parts[len(shapes) :], strict=True))
        if split.window:
            return self._windowed(op, split, margin, operands)
        if op.name == RESAMPLE:
            return bind(op, operands)
        params = params_for(op, shapes)
        if reduction == "sum":
            if op.name == DOT:
                params["preferred_element_type"] = np.dtype(_wide(op.outputs[0].aval.dtype))
            elif op.name == "scatter-add":
                params |= {"unique_indices": False, "indices_are_sorted": False}
            elif op.name == "reduce_sum":
                operands = [operands[0].astype(_wide(operands[0].dtype))]
        return self._bind(op, operands, params)

    def _bind(self, op: Op, operands: Sequence[Any], params: dict[str, Any] | None = None) -> Sequence[Any]:
        own = op.params if params is None else params
        if op.name == CONV and jax.default_backend() == "cpu":
            return [_channels_last(partial(self._bind_as_it_is, op), operands, own)]
        return self._bind_as_it_is(op, operands, own)

    def _bind_as_it_is(self, op: Op, operands: Sequence[Any], own: dict[str, Any]) -> Sequence[Any]:
        if not (self.sharded or self.was_explicit):
            return bind(op, operands, own)
        return bind(
            op, operands, own | {key: None for key in ("sharding", "out_sharding") if key in own}, context=False
        )

    def _shape(self, value: Value, part: Part | None, margin: Margin) -> tuple[int, ...]:
        if part is None:
            return value.shape
        return (*value.shape[: part.dim], part.outer * self._range(part, margin)[1], *value.shape[part.dim + 1 :])

    def _body(self, op: Op, body: Program, split: Split, margin: Margin, *arguments: Any) -> list[Any]:
        def apply(inner: Op, operands: list[Any]) -> Sequence[Any]:
            if inner in split.inside:
                results = self._apply(inner, split.inside[inner], margin, operands, split.shares)
                return [_typed_like(x, value.aval) for x, value in zip(results, inner.outputs, strict=True)]
            if not split.shares.isdisjoint(inner.inputs) and inner.name != "mul":
                for at in LINEAR[inner.name]:
                    operands[at] = operands[at] if inner.inputs[at] in split.shares else self._once(operands[at])
            return self._bind(inner, operands)

        results = run(body, *arguments, apply=apply)
        if op.name == "while" and body is op.bodies[0]:
            return results
        kinds = zip(results, body.outputs, split.reductions, strict=True)
        return [self._once(x) if kind == "sum" and value not in split.shares else x for x, value, kind in kinds]

    def _windowed(self, op: Op, split: Split, margin: Margin, operands: list[Any]) -> Sequence[Any]:
        """What lay outside the operand was padding. The piece has it as data, and pads only between its values."""
        assert split.window is not None
        params, margins, dtype = dict(op.params), operand_margins(op, split, margin), operands[0].dtype
        parts = [part for part in split.parts if part]
        part, fills = parts[0], [operands[1] if op.name == "pad" else _identity(op.name[-3:], dtype)]
        if op.name == "select_and_scatter_add":
            fills.append(_identity("max" if params["select_prim"].name == "ge" else "min", dtype))
        for at, fill in enumerate(fills if op.name not in ("slice", RESAMPLE) else ()):
            operands[at] = self._masked(operands[at], op.inputs[at], parts[at], margins[at], fill, owned=False)

        def put(name: str, at: int, item: Any) -> None:
            params[name] = (*params[name][:at], item, *params[name][at + 1 :])

        if op.name == "select_and_scatter_add":
            put("padding", part.dim, (0, 0))
            return [self.crop(self._bind(op, operands, params)[0], parts[1], margins[1], margin)]
        (first, last), (low, high) = _reach(split.window, *margin.ends(split.unit)), margins[0].ends(part.scale)
        padding = low * split.window.dilation - first, last - (high - 1) * split.window.dilation
        if op.name == RESAMPLE:
            rows = self._indices(op.outputs[0], parts[1], margin)
            sources, weights = (jnp.asarray(params[name])[rows] for name in ("sources", "weights"))
            return [resample(operands[0], part.dim, sources - self._start(part) - low, weights)]
        if op.name == "slice":
            put("start_indices", part.dim, 0)
            put("limit_indices", part.dim, operands[0].shape[part.dim])
        elif op.name == "pad":
            put("padding_config", part.dim, (*padding, split.window.dilation - 1))
        else:
            put(
                "padding",
                params["dimension_numbers"].lhs_spec.index(part.dim) - 2 if op.name == CONV else part.dim,
                padding,
            )
        return self._bind(op, operands, params)

    def _generated(self, op: Op, split: Split, margin: Margin, operands: list[Any]) -> Any:
        """An iota, or random bits. Each element is a function of its position in the whole value."""
        (value,), part = op.outputs, split.parts[-1]
        assert part is not None
        shape, indices = self._shape(value, part, margin), self._indices(value, part, margin)
        if op.name == "iota":
            dim = op.params["dimension"]
            own = indices.astype(value.aval.dtype) if dim == part.dim else lax.iota(value.aval.dtype, shape[dim])
            return lax.broadcast_in_dim(own, shape, (dim,))
        keys = len(op.inputs[0].shape)
        before, after = value.shape[keys : part.dim], math.prod(value.shape[part.dim + 1 :])
        rows = jnp.arange(math.prod(before), dtype="uint32")[:, None] * value.shape[part.dim] + indices.astype("uint32")
        high, low = (half[..., None] for half in _times(rows, after))
        position = low + jnp.arange(after, dtype="uint32")
        key = jax.random.key_data(operands[0]).reshape(-1, 2, 1, 1, 1)
        words = jnp.broadcast_arrays(key[:, 0], key[:, 1], high + (position < low).astype("uint32"), position)
        first, second = (word.reshape(shape) for word in jax_private.get("threefry2x32_p").bind(*words))
        dtype = value.aval.dtype
        return (
            first.astype(dtype) << 32 | second.astype(dtype) if dtype.itemsize == 8 else (first ^ second).astype(dtype)
        )


def resample(x: Any, dim: int, sources: Any, weights: Any) -> Any:
    """Position `n` of the result adds up `x` at `sources[n]`, times `weights[n]`."""

    def term(at: int) -> Any:
        taken = jnp.take(x, sources[:, at], dim, mode="clip").astype(_wide(x.dtype))
        weight = weights[:, at].astype(taken.dtype).reshape(-1, *[1] * (x.ndim - dim - 1))
        return jnp.where(weight != 0, taken * weight, 0)

    return sum(map(term, range(1, sources.shape[1])), term(0)).astype(x.dtype)


def _channels_last(convolve: Callable[..., Sequence[Any]], operands: Sequence[Any], params: dict[str, Any]) -> Any:
    """Inside a loop, XLA's fast conv for the CPU takes only this layout. Any other is some twenty times slower."""
    numbers = params["dimension_numbers"]
    (batch, features, *sides), (outer, inner, *window), result = numbers
    x, w = lax.transpose(operands[0], (batch, *sides, features)), lax.transpose(operands[1], (*window, inner, outer))
    last = len(sides) + 1
    image, kernel = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
    changed = {"dimension_numbers": type(numbers)(image, kernel, image)}
    (y,) = convolve([x, w], params | changed | ({"out_sharding": None} if "out_sharding" in params else {}))
    return y.transpose([image[result.index(dim)] for dim in range(last + 1)])


def _times(rows: Any, factor: int) -> tuple[Any, Any]:
    """The high and the low 32 bits of a product."""
    (a, b), (c, d) = (rows >> 16, rows & 0xFFFF), map(np.uint32, divmod(factor, 2**16))
    middle = a * d + (b * d >> 16)
    return a * c + (middle >> 16) + ((middle & 0xFFFF) + b * c >> 16), rows * np.uint32(factor)


def _dim(part: Part) -> int:
    return part.dim + (part.outer > 1)


def _runs(x: Any, part: Part) -> Any:
    """Reshapes it, so that the axis is a dimension of its own."""
    return x if part.outer == 1 else x.reshape(*x.shape[: part.dim], part.outer, -1, *x.shape[part.dim + 1 :])


def _merged(x: Any, part: Part) -> Any:
    return x if part.outer == 1 else x.reshape(*x.shape[: part.dim], -1, *x.shape[part.dim + 2 :])


def _where(keep: Any, dim: int, x: Any, other: Any) -> Any:
    return jnp.where(keep.reshape(-1, *[1] * (x.ndim - dim - 1)), x, other)


def _wide(dtype: Any) -> Any:
    return jnp.float32 if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def _identity(reduction: str | None, dtype: Any) -> Any:
    if reduction == "and" or (reduction == "min" and dtype == np.bool_):
        return ~np.zeros((), dtype)
    if reduction in ("max", "min") and dtype != np.bool_:
        info = jnp.finfo(dtype) if jnp.issubdtype(dtype, jnp.inexact) else jnp.iinfo(dtype)
        has_infinity = jnp.issubdtype(dtype, jnp.inexact) and np.isinf(np.asarray(np.inf, dtype))  # float8 may not
        return np.asarray(((-np.inf, np.inf) if has_infinity else (info.min, info.max))[reduction == "min"], dtype)
    return np.asarray(reduction == "prod", dtype)


def _across_devices(reduction: str, x: Any, names: tuple[str, ...]) -> Any:
    return lax.reduce(lax.all_gather(x, names), _identity(reduction, x.dtype), _REDUCERS[reduction], (0,))


def _varying_like(x: Any, aval: Any) -> Any:
    """Marks `x` as varying among the devices of a `shard_map`, along the axes that `aval` does."""
    missing = tuple(sorted(varying_axes(aval) - varying_axes(jax.typeof(x))))
    return jax_private.get("pvary")(x, missing) if missing else x


def _strong(x: Any, dtype: Any) -> Any:
    return x if jnp.issubdtype(x.dtype, jax.dtypes.extended) else lax.convert_element_type(x, dtype)


def _typed_like(x: Any, aval: Any) -> Any:
    """Casts to that type, weak or not. A weak type decides the dtypes of the user's later arithmetic."""
    own = jax.typeof(x)
    if (own.dtype, own.weak_type) == (aval.dtype, aval.weak_type):
        return x
    return jax_private.get("_convert_element_type")(x, aval.dtype, aval.weak_type)
