"""Which dimensions of a program's values go together, and what each operation does along them.

Along an axis an operation works piece by piece, or it reduces over the axis, or each result reads a window of its
operand. One short rule for each primitive says which. Where no rule speaks, the operation needs its operands whole.
"""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import jax

from convmagic.steps.program import BARRIER, CONV, DOT, Op, Program, Value, can_rebuild, scan_parts

RESAMPLE = "resample"
SAME = "same"  # in the place of a reduction, for a result that every piece computes alike
_FEWEST_PIECES = 8  # a reshape that leaves fewer, as into two microbatches, would set the size of every piece
_ELEMENTWISE = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e cbrt
    ceil clamp clz complex conj convert_element_type copy copy_p cos cosh cospi digamma div eq erf erf_inv erfc exp
    exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma
    log log1p log2 log2p1 logistic lt lt_to max min mul mulhi name ne neg nextafter not one_minus_square or pbroadcast
    polygamma polynomial population_count pow pvary random_clone random_fold_in random_seed real reduce_precision
    regularized_incomplete_beta rem reshard round rsqrt select_n sharding_constraint shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sinpi sqrt square stage stop_gradient sub tan tanh tanpi threefry2x32 xor zeta
""".split()  # noqa: SIM905
MATRICES = "cholesky eig eigh geqrf householder_product lu qr svd triangular_solve tridiagonal_solve".split()  # noqa: SIM905
# Inside a loop or a branch, a piece's share of a sum may pass through these: the operands that may be shares. Where
# there are several, their shares are added, so one that is whole has to count once.
LINEAR = {
    **dict.fromkeys("broadcast_in_dim convert_element_type div neg reduce_sum reshape rev".split(), (0,)),  # noqa: SIM905
    **dict.fromkeys(("copy", "slice", "squeeze", "transpose", "dynamic_slice"), (0,)),
    **dict.fromkeys(("add", "add_any", "sub", "dynamic_update_slice", "pad"), (0, 1)),
    "scatter-add": (0, 2),
    "select_n": (1, 2),
}


class Part(NamedTuple):
    """Where an axis lies in a value."""

    dim: int
    outer: int = 1  # the dimension holds this many runs of the axis, as after a reshape
    scale: Fraction = Fraction(1)  # its positions for each one of the value that the axis was first seen in

    def length(self, value: Value) -> int:
        return value.shape[self.dim] // self.outer


class Window(NamedTuple):
    """Position `n` reads `size` places from `n * stride - pad`, of an operand that is spread out by `dilation`."""

    stride: int
    size: int
    pad: int
    dilation: int = 1


class Factor(NamedTuple):
    """One axis of one operation."""

    dims: Sequence[int | None]  # for each operand, and then each result
    reduction: str | None = None  # of the results that lack it
    window: Window | None = None
    scales: Sequence[Fraction | int] | None = None  # only for a dimension that is one run of the axis


@dataclass(frozen=True)
class Split:
    """How an operation runs in pieces."""

    parts: tuple[Part | None, ...]  # for each operand, and then each result
    reductions: tuple[str | None, ...]  # for each result
    unit: Fraction  # the scale of the smallest piece that it can take
    window: Window | None = None
    inside: "dict[Op, Split]" = field(default_factory=dict)  # of the operations in its bodies
    shares: frozenset[Value] = frozenset()  # the values in its bodies that hold one piece's share of a sum


class Axes:
    """Follows axes through one program."""

    def __init__(self, program: Program) -> None:
        self.touching: dict[Value, list[tuple[Op, int]]] = defaultdict(list)
        for op in program.ops:
            for port, value in enumerate(op.ports):
                self.touching[value].append((op, port))

    def spread(self, seeds: Iterable[tuple[Value, Part]], allowed: Callable[[Op], bool] = bool) -> dict[Op, Split]:
        """The operations that an axis reaches. One that it reaches in two ways takes that of the larger value."""
        splits: dict[Op, Split] = {}
        order = itertools.count()
        queue = [(-value.bytes, next(order), value, part) for value, part in seeds]
        seen = {item[2:] for item in queue}
        while queue:
            *_, value, part = heapq.heappop(queue)
            for op, port in self.touching[value]:
                if op not in splits and allowed(op) and (split := split_of(op, port, part)):
                    splits[op] = split
                    for found in zip(op.ports, split.parts, strict=True):
                        if found[1] and found not in seen:
                            seen.add(found)  # type: ignore[arg-type]
                            heapq.heappush(queue, (-found[0].bytes, next(order), found[0], found[1]))
        return splits


def split_of(op: Op, port: int, part: Part) -> Split | None:
    """How it runs in pieces of that part of that operand or result, if it can."""
    if not op.repeatable or any(0 in value.shape for value in op.ports):
        return None
    if op.bodies:
        return _through_bodies(op, {port: part}) if can_rebuild(op) and op.name != "shard_map" else None
    if op.name == "reshape":
        return _reshape(op, port, part)
    factor = next((factor for factor in factors(op) if factor.dims[port] == part.dim), None)
    if factor is None or (factor.scales and part.outer != 1):
        return None
    scales = factor.scales or [1] * len(factor.dims)
    unit = part.scale / scales[port]
    parts = tuple(
        None if dim is None else Part(dim, part.outer, unit * scale)
        for dim, scale in zip(factor.dims, scales, strict=True)
    )
    reductions = tuple(None if own else factor.reduction for own in parts[len(op.inputs) :])
    return Split(parts, reductions, unit, factor.window)


def factors(op: Op) -> Iterable[Factor]:
    return _RULES[op.name](op) if op.name in _RULES else ()


def common_unit(scales: Iterable[Fraction]) -> Fraction:
    scales = list(scales)
    return Fraction(math.gcd(*(s.numerator for s in scales)), math.lcm(*(s.denominator for s in scales)))


# The rules


def _along(op: Op, dims: Iterable[int]) -> Iterator[Factor]:
    """These dimensions of every operand and result. A scalar, or a dimension of 1, is broadcast."""
    for dim in dims:
        if (size := op.outputs[0].shape[dim]) > 1:
            yield Factor([dim if value.shape[dim : dim + 1] == (size,) else None for value in op.ports])


def _all_but(*names: str) -> Callable[[Op], Iterator[Factor]]:
    """Every dimension but those that these parameters name."""

    def rule(op: Op) -> Iterator[Factor]:
        rank, given = len(op.outputs[0].shape), [op.params.get(name, -1) for name in names]
        mixed = {dim % rank for dims in given for dim in (dims if isinstance(dims, Sequence) else [dims])}
        return _along(op, (dim for dim in range(rank) if dim not in mixed))

    return rule


def _leading(count: Callable[[Op], int]) -> Callable[[Op], Iterator[Factor]]:
    return lambda op: _along(op, range(count(op)))


def _unchanged(op: Op) -> Iterator[Factor]:
    """The dimensions that every array has at its full length."""
    shapes = [value.shape for value in op.ports if value.shape]
    return _along(op, (dim for dim, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) == 1))


def _dropping(name: str, reduction: str | None = None) -> Callable[[Op], Iterator[Factor]]:
    def rule(op: Op) -> Iterator[Factor]:
        dropped = op.params[name] if isinstance(op.params[name], Sequence) else [op.params[name]]
        for dim in range(len(op.inputs[0].shape)):
            if dim not in dropped:
                yield Factor([dim] + [dim - sum(other < dim for other in dropped)] * len(op.outputs))
            elif reduction:
                yield Factor((dim, None), reduction)

    return rule


def _stack(op: Op) -> Iterator[Factor]:
    return (Factor([d] * len(op.inputs) + [d + (d >= op.params["axis"])]) for d in range(len(op.inputs[0].shape)))


def _transpose(op: Op) -> Iterator[Factor]:
    return (Factor((source, dim)) for dim, source in enumerate(op.params["permutation"]))


def _broadcast(op: Op) -> Iterator[Factor]:
    sources = {dim: at for at, dim in enumerate(op.params["broadcast_dimensions"]) if op.inputs[0].shape[at] > 1}
    return (Factor((sources.get(dim), dim)) for dim in range(len(op.outputs[0].shape)))


def _random_bits(op: Op) -> Iterator[Factor]:
    """Partitionable threefry is a function of the key and of each element's position. Other generators are not."""
    if str(op.inputs[0].aval.dtype) != "key<fry>" or op.params.get("num_streams", 1) != 1:
        return
    keys, shape = len(op.inputs[0].shape), op.outputs[0].shape
    yield from (Factor((dim, dim)) for dim in range(keys))
    with op.equation.ctx.manager:
        is_partitionable = jax.config.jax_threefry_partitionable
    if op.name == "random_bits" and is_partitionable:
        small = (
            d for d in range(keys, len(shape)) if max(math.prod(shape[: d + 1]), math.prod(shape[d + 1 :])) < 2**31
        )
        yield from (Factor((None, dim)) for dim in small)


def _dot(op: Op) -> Iterator[Factor]:
    summed, batch = op.params["dimension_numbers"]
    yield from (Factor((*pair, None), "sum") for pair in zip(*summed, strict=True))
    free = [[d for d in range(len(op.inputs[at].shape)) if d not in (*summed[at], *batch[at])] for at in (0, 1)]
    kept = [*zip(*batch, strict=True), *((dim, None) for dim in free[0]), *((None, dim) for dim in free[1])]
    yield from (Factor((*pair, dim)) for dim, pair in enumerate(kept))


def _windowed(
    dims: Sequence[int | None], window: Window, length: int, reduction: str | None = None
) -> Iterator[Factor]:
    """The axis of a first operand that is read through a window. None if it reaches so far that no piece is small."""
    if abs(window.pad) * 4 < length * window.dilation and window.size * 2 < length * window.dilation:
        yield Factor(dims, reduction, window, [Fraction(window.stride, window.dilation)] + [1] * (len(dims) - 1))


def _conv(op: Op) -> Iterator[Factor]:
    params, (left, right, result) = op.params, (value.shape for value in op.ports)
    x, w, y = params["dimension_numbers"]
    groups, batch_groups = params["feature_group_count"], params["batch_group_count"]
    if batch_groups == 1:
        yield Factor((x[0], None, y[0]))
    if groups == 1:  # in a filter's gradient, this is the batch
        yield Factor((x[1], w[1], None), "sum")
    if groups == batch_groups == 1:
        yield Factor((None, w[0], y[1]))
    else:  # vmap puts its axis into the groups
        count, dim = max(groups, batch_groups), x[1] if groups > 1 else x[0]
        yield Factor((dim, w[0], y[1]), scales=(left[dim] // count, *[right[w[0]] // count] * 2))
    for at, (a, b, c) in enumerate(zip(x[2:], w[2:], y[2:], strict=True)):
        stride, spacing = params["window_strides"][at], params["rhs_dilation"][at]
        edge = params["padding"][at][0], params["lhs_dilation"][at]
        if result[c] >= right[b]:
            yield from _windowed((a, None, c), Window(stride, (right[b] - 1) * spacing + 1, *edge), left[a])
        else:  # a filter's gradient, whose "filter" is as large as the image
            yield from _windowed((a, b, None), Window(spacing, (result[c] - 1) * stride + 1, *edge), left[a], "sum")


def _pooling(op: Op) -> Iterator[Factor]:
    params, shape = op.params, op.inputs[-1].shape
    for dim, length in enumerate(shape):
        spacing, dilation = (
            params[name][dim] if name in params else 1 for name in ("window_dilation", "base_dilation")
        )
        size, (pad, after) = (params["window_dimensions"][dim] - 1) * spacing + 1, params["padding"][dim]
        window = Window(params["window_strides"][dim], size, pad, dilation)
        if window == (1, 1, 0, 1) and not after:
            yield Factor([dim] * len(op.ports))
        elif op.name != "select_and_scatter_add":
            yield from _windowed((dim, dim), window, length) if op.name.startswith("reduce") else ()
        elif size * 2 < length:  # max pooling's gradient: (the result's gradient, the operand) -> the operand's
            yield Factor((dim,) * 3, None, window, (1, window.stride, window.stride))


def _pad(op: Op) -> Iterator[Factor]:
    for dim, (before, after, between) in enumerate(op.params["padding_config"]):
        if before == after == between == 0:
            yield Factor((dim, None, dim))
        elif abs(after) * 4 < (length := op.inputs[0].shape[dim]) * (between + 1):
            yield from _windowed((dim, None, dim), Window(1, 1, before, between + 1), length)


def _slice(op: Op) -> Iterator[Factor]:
    yield from _unchanged(op)
    for dim, (length, left) in enumerate(zip(op.inputs[0].shape, op.outputs[0].shape, strict=True)):
        stride = op.params["strides"][dim] if op.params["strides"] else 1
        if left < length < left * stride * 4 / 3:
            yield from _windowed((dim, dim), Window(stride, 1, -op.params["start_indices"][dim]), length)


def _resample(op: Op) -> Iterator[Factor]:
    dim = op.params["dim"]
    yield from _all_but("dim")(op)
    yield from _windowed((dim, dim), op.params["window"], op.inputs[0].shape[dim])


def _indexed(op: Op) -> Iterator[tuple[int | None, int | None, int]]:
    """For each dimension of a gather's result or a scatter's updates: (the table's, the indices', its own)."""
    numbers, table, is_gather = op.params["dimension_numbers"], op.inputs[0].shape, op.name == "gather"
    offsets, collapsed, indexed, *batching = numbers  # alike for both, under other names
    table_batch, index_batch = batching or ((), ())
    rows = (op.outputs[0] if is_gather else op.inputs[2]).shape
    for at, dim in enumerate(dim for dim in range(len(rows)) if dim not in offsets):
        yield table_batch[index_batch.index(at)] if at in index_batch else None, at, dim
    sliced = (dim for dim in range(len(table)) if dim not in (*collapsed, *table_batch))
    yield from ((a, None, b) for a, b in zip(sliced, offsets, strict=True) if table[a] == rows[b] and a not in indexed)


def _gather(op: Op) -> Iterator[Factor]:
    return map(Factor, _indexed(op))


def _scatter(op: Op) -> Iterator[Factor]:
    for table, index, own in _indexed(op):
        if table is not None:
            yield Factor((table, index, own, table))
        elif op.name == "scatter-add":
            yield Factor((None, index, own, None), "sum")


_RULES: dict[str, Callable[[Op], Iterable[Factor]]] = {
    **dict.fromkeys((*_ELEMENTWISE, "iota", "empty"), _all_but()),
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "split", "top_k"), _all_but("axis")),
    **dict.fromkeys(("concatenate", "sort"), _all_but("dimension")),
    **dict.fromkeys(("dynamic_slice", "dynamic_update_slice", "tile"), _unchanged),
    **dict.fromkeys(MATRICES, _leading(lambda op: len(op.inputs[0].shape) - 2 + (op.name == "tridiagonal_solve"))),
    **dict.fromkeys(
        ("bitcast_convert_type", "random_unwrap", "random_wrap"),
        _leading(lambda op: min(len(v.shape) for v in op.ports)),
    ),
    **{f"reduce_{kind}": _dropping("axes", kind) for kind in ("and", "max", "min", "or", "prod", "sum")},
    **dict.fromkeys(("argmax", "argmin", "reduce_xor"), _dropping("axes")),
    **dict.fromkeys(("reduce_window_max", "reduce_window_min", "reduce_window_sum"), _pooling),
    **dict.fromkeys(("select_and_gather_add", "select_and_scatter_add"), _pooling),
    **dict.fromkeys(("scatter", "scatter-add", "scatter-max", "scatter-min", "scatter-mul", "scatter-sub"), _scatter),
    BARRIER: lambda op: _all_but()(op) if len(op.inputs) == 1 else (),
    CONV: _conv,
    DOT: _dot,
    RESAMPLE: _resample,
    "broadcast_in_dim": _broadcast,
    "fft": _leading(lambda op: len(op.inputs[0].shape) - len(op.params["fft_lengths"])),
    "gather": _gather,
    "lu_pivots_to_permutation": _leading(lambda op: len(op.inputs[0].shape) - 1),
    "pad": _pad,
    "random_bits": _random_bits,
    "random_split": _random_bits,
    "rev": _all_but("dimensions"),
    "slice": _slice,
    "squeeze": _dropping("dimensions"),
    "stack": _stack,
    "transpose": _transpose,
    "unstack": _dropping("axis"),
}


def _reshape(op: Op, port: int, part: Part) -> Split | None:
    """Follows an axis through a reshape. As many elements come before it on both sides, which locates it."""
    if op.params["dimensions"] is not None:
        return None
    own, other = op.ports[port], op.ports[1 - port].shape
    before, length = math.prod(own.shape[: part.dim]) * part.outer, part.length(own)
    for dim, size in enumerate(other):
        outer, rest = divmod(before, math.prod(other[:dim]))
        if outer < size:
            if rest or size % outer or max(size // outer, length) % min(size // outer, length):
                return None
            found = Part(dim, outer, part.scale * Fraction(size // outer, length))
            if found.scale < min(part.scale, Fraction(1)) and size // outer < _FEWEST_PIECES:
                return None
            return Split((found, part) if port else (part, found), (None,), min(found.scale, part.scale))
    return None


# Loops and branches


def links(op: Op) -> list[tuple[int, Value, int]]:
    """(a port, a value in a body that stands for it, how many leading dimensions that lacks)"""
    count, last = len(op.inputs), op.bodies[-1]
    if op.name == "cond":
        inside = ((*enumerate(b.inputs, 1), *enumerate(b.outputs, count)) for b in op.bodies)
        return [(port, value, 0) for pairs in inside for port, value in pairs]
    if op.name == "while":
        first, carried = op.params["cond_nconsts"], len(op.outputs)
        test = op.bodies[0].inputs
        pairs = [*enumerate(test[:first]), *enumerate(test[first:], count - carried), *enumerate(last.inputs, first)]
        start = count - carried
    else:
        (start, carried), pairs = scan_parts(op), list(enumerate(last.inputs))
    pairs += enumerate(last.outputs, count)
    pairs += enumerate(last.outputs[:carried], start)  # a carried value goes round
    return [(port, value, len(op.ports[port].shape) - len(value.shape)) for port, value in pairs]


def _through_bodies(op: Op, outer: dict[int, Part], given_shares: Collection[int] = ()) -> Split | None:
    """How a loop or a branch runs in pieces. None unless each piece can go through all of it by itself."""
    # Each loop around it asks again and again, so with nesting the time would grow as a power.
    known: dict[object, Split | None] = op.splits
    if (key := (frozenset(outer.items()), frozenset(given_shares))) not in known:
        known[key] = _follow_bodies(op, outer, given_shares)
    return known[key]


def _follow_bodies(op: Op, outer: dict[int, Part], given_shares: Collection[int]) -> Split | None:
    if Axes not in op.splits:
        op.splits[Axes] = links(op), Axes(Program([], [inner for body in op.bodies for inner in body.ops], []))
    joined, axes = op.splits[Axes]
    parts: dict[Value, Part] = {}
    inside: dict[Op, Split] = {}
    while True:
        known = len(outer), len(parts)
        for at, value, stacked in joined:
            if own := outer.get(at):
                if own.dim < stacked or parts.setdefault(value, own := own._replace(dim=own.dim - stacked)) != own:
                    return None
            elif own := parts.get(value):
                outer[at] = own._replace(dim=own.dim + stacked)
        inside |= axes.spread(parts.items(), partial(_is_new, inside))
        for inner in (inner for body in op.bodies for inner in body.ops if inner.name == BARRIER):
            pairs = [parts.get(a) or parts.get(b) for a, b in zip(inner.inputs, inner.outputs, strict=True)]
            if scales := [part.scale for part in pairs if part]:  # each value passes through by itself
                inside[inner] = Split((*pairs, *pairs), (None,) * len(pairs), common_unit(scales))
        for inner, split in inside.items():
            reached = {at: parts[value] for at, value in enumerate(inner.ports) if value in parts}
            if inner.bodies and any(split.parts[at] is None for at in reached):  # values that meet only outside it
                split = inside[inner] = _through_bodies(inner, reached) or split
            if split.window:
                return None
            parts |= {v: p for v, p in zip(inner.ports, split.parts, strict=True) if p and v not in parts}
        if known == (len(outer), len(parts)):
            break
    for inner in (inner for value in parts for inner, _ in axes.touching[value]):
        wanted = inside[inner].parts if inner in inside else (None,) * len(inner.ports)
        if wanted != tuple(map(parts.get, inner.ports)):
            return None
    shares = _shares(op, inside, joined, given_shares)
    if shares is None or any(value.constant is not None for value in parts) or (op.name == "cond" and 0 in outer):
        return None
    if (
        op.name == "while"
        and (test := op.bodies[0].outputs[0])
        and (test in shares or (test.shape and test not in parts))
    ):
        return None
    sums = {at for at, value, _ in joined if value in shares}
    results = range(len(op.inputs), len(op.ports))
    reductions = tuple(None if at in outer else "sum" if at in sums else SAME for at in results)
    unit = common_unit([*(own.scale for own in outer.values()), *(split.unit for split in inside.values())])
    return Split(tuple(map(outer.get, range(len(op.ports)))), reductions, unit, None, inside, frozenset(shares))


def _is_new(known: dict[Op, Split], op: Op) -> bool:
    return op not in known


def _shares(
    op: Op, inside: dict[Op, Split], joined: list[tuple[int, Value, int]], operands: Collection[int]
) -> set[Value] | None:
    """The values that hold one piece's share of a sum. None if something needs a sum before it is complete."""
    entering = {value for body in op.bodies for value in body.inputs}
    shares = {value for at, value, _ in joined if at in operands and value in entering}
    while True:
        known = len(shares)
        for inner in (inner for body in op.bodies for inner in body.ops):
            given, split = {at for at, value in enumerate(inner.inputs) if value in shares}, inside.get(inner)
            if split and inner.bodies and not given <= set(added_operands(inner, split)):
                parts = {at: part for at, part in enumerate(split.parts) if part}
                split = inside[inner] = _through_bodies(inner, parts, given) or split
            if split:
                if not given <= set(added_operands(inner, split)) or set(split.reductions) - {None, SAME, "sum"}:
                    return None
                shares.update(
                    value for value, kind in zip(inner.outputs, split.reductions, strict=True) if kind == "sum"
                )
            elif given:
                scales = inner.name == "mul" and len(given) == 1
                is_float = jax.numpy.issubdtype(inner.outputs[0].aval.dtype, jax.numpy.inexact)
                has_more_cases = inner.name == "select_n" and len(inner.inputs) > 3
                if not is_float or has_more_cases or not (scales or given <= set(LINEAR.get(inner.name, ()))):
                    return None
                shares.update(inner.outputs)
        carried = {at for at, value, _ in joined if value in shares and at < len(op.inputs)}
        shares.update(value for at, value, _ in joined if at in carried and value in entering)
        if known == len(shares):
            return shares


def added_operands(op: Op, split: Split) -> list[int]:
    """The operands that a sum starts from, and that so must count once among the pieces."""
    if op.bodies:
        return sorted({at for at, value, _ in links(op) if value in split.shares and at < len(op.inputs)})
    return [0] if op.name == "scatter-add" and split.reductions[0] else []
