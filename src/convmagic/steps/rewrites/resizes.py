"""Recognises `jax.image.resize`, so that an image can be tiled through it.

JAX writes it as a gather, or as a product with a matrix, and by its rules either needs the whole image. But the
indices and the matrix are constants, which show that each result reads only its neighbours.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from convmagic.probes.attempts import attempt
from convmagic.steps.axes import RESAMPLE, Window
from convmagic.steps.program import BROADCASTS, DOT, Op, Program, Role, Value, whole_bytes
from convmagic.steps.rewrites.pieces import resample
from convmagic.steps.running import bind, run

_SHORTEST = 16
_MOST_SOURCES = 16  # of one result
_SIMPLEST_RATIO = 16
_INDICES = (np.dtype("int32"), np.dtype("bool"))  # JAX lists which of them are negative too


def with_resizes_as_windows(program: Program) -> Program:
    made_here: set[Value] = set()  # from no argument, and from no constant but single numbers
    indices: set[Value] = set()  # likewise, or from listed indices. A listed matrix is a model's weights.
    ops: list[Op] = []
    for op in program.ops:
        made_here.update(value for value in op.inputs if value.constant is not None and not value.shape)
        indices.update(v for v in op.inputs if v in made_here or (v.constant is not None and v.aval.dtype in _INDICES))
        for known in (made_here, indices):
            known.update(op.outputs if op.repeatable and known.issuperset(op.inputs) else ())
        given = [value in (made_here if op.name == DOT else indices) for value in op.inputs]
        found = attempt(_recognised, op, given, program) if any(given) and not all(given) else None
        ops += found or [op]
    return program.with_ops(ops)


def _recognised(op: Op, is_constant: list[bool], program: Program) -> list[Op] | None:
    def anywhere(op: Op, operands: list[Any]) -> Sequence[Any]:
        """Outside the `shard_map` that it may stand in."""
        return operands if op.name == "pvary" else bind(op, operands)

    def evaluated(value: Value) -> Any:
        return np.asarray(jax.jit(partial(run, Program([], program.ops, [value]).pruned(), apply=anywhere))()[0])

    if not jnp.issubdtype(op.outputs[0].aval.dtype, jnp.floating) if op.outputs else True:
        return None
    if op.name == DOT:
        at, (summed, batch) = is_constant.index(True), op.params["dimension_numbers"]
        matrix, image = op.inputs[at], op.inputs[1 - at]
        is_alike = matrix.aval.dtype == image.aval.dtype == op.outputs[0].aval.dtype
        if len(matrix.shape) != 2 or len(summed[0]) != 1 or batch[0] or min(matrix.shape) < _SHORTEST or not is_alike:
            return None
        weights, (dim,) = np.moveaxis(evaluated(matrix), summed[at][0], 1), summed[1 - at]
        return _as_product(op, image, dim, weights, (len(image.shape) - 1) * at)
    if op.name not in ("gather", "scatter-add") or is_constant[1:] != [True, False][: len(op.inputs) - 1]:
        return None
    offsets, collapsed, indexed, *batching = op.params["dimension_numbers"]
    table, picked = op.inputs[0].shape, (op.outputs[0] if op.name == "gather" else op.inputs[2]).shape
    dim, rank = indexed[0], len(table)
    is_one_row = tuple(collapsed) == tuple(indexed) == (dim,) and len(picked) == rank and not any(batching)
    if not is_one_row or dim in offsets or table[:dim] + table[dim + 1 :] != picked[:dim] + picked[dim + 1 :]:
        return None
    if min(table[dim], picked[dim]) < _SHORTEST:
        return None
    indices, places = evaluated(op.inputs[1]).reshape(-1).astype(int), np.arange(picked[dim])
    if not 0 <= indices.min() <= indices.max() < table[dim]:
        return None
    if op.name == "gather":
        return as_resample(op, op.inputs[0], dim, picked[dim], places, indices, np.ones(len(places)), dim)
    order, added = np.argsort(indices, kind="stable"), op.outputs[0].twin()
    ops = as_resample(
        replace(op, outputs=[added]), op.inputs[2], dim, table[dim], indices[order], order, np.ones(len(order)), dim
    )
    add = replace(op, name="add", inputs=[op.inputs[0], added], apply=lambda a, b: [a + b], role=Role.FUSIBLE)
    return ops and [*ops, add]


def _as_product(op: Op, image: Value, dim: int, matrix: Any, to: int) -> list[Op] | None:
    """Zero times a NaN or an infinity is a NaN. So one that a result does not read spoils it all the same."""
    (result,), (rows, sources) = op.outputs, np.nonzero(matrix)

    def counts(like: Value, kept: Sequence[int | None]) -> Value:
        """With these of its dimensions, and None for a new one."""
        shape = tuple(1 if at is None else like.shape[at] for at in kept)
        spec = jax.P(*(None if at is None else like.aval.sharding.spec[at] for at in kept))
        aval = like.aval.update(shape=shape, dtype=np.dtype("f4"), sharding=like.aval.sharding.update(spec=spec))
        return Value(aval, like.bytes * whole_bytes(aval) // whole_bytes(like.aval))

    def step(name: str, inputs: list[Value], output: Value, apply: Any, role: Role = Role.FUSIBLE, **params: Any) -> Op:
        def listed(*operands: Any) -> list[Any]:
            return [apply(*operands)]

        return replace(op, name=name, inputs=inputs, outputs=[output], apply=listed, role=role, params=params)

    dims = range(len(image.shape))
    others = [at for at in dims if at != to]
    flags, near, resized = counts(image, dims), counts(result, dims), result.twin()
    total, spread = counts(result, others), counts(result, [None if at == to else at for at in dims])
    entries = dim, len(matrix), rows, sources
    resizing = as_resample(replace(op, outputs=[resized]), image, *entries, matrix[rows, sources], to)
    counting = as_resample(replace(op, outputs=[near]), flags, *entries, np.ones(len(rows)), to)
    if not (resizing and counting):
        return None
    return [
        step("is_finite", [image], flags, lambda x: (~jnp.isfinite(x)).astype("f4")),
        step("reduce_sum", [flags], total, lambda x: x.sum(dim), Role.REDUCING, axes=(dim,)),
        step(BROADCASTS[0], [total], spread, lambda x: jnp.expand_dims(x, to), Role.VIEW, broadcast_dimensions=others),
        *resizing,
        *counting,
        step("select_n", [spread, near, resized], result, lambda every, read, y: jnp.where(every > read, np.nan, y)),
    ]


def is_near(distance: int, side: int) -> bool:
    """Whether two positions along a side are as close as the two ends of a border are."""
    return abs(distance) <= max(8, side / 4)


def as_resample(
    op: Op, image: Value, dim: int, length: int, rows: Any, sources: Any, weights: Any, to: int
) -> list[Op] | None:
    """Result `rows[n]` takes `weights[n]` of position `sources[n]`. The dimension ends up at `to`."""
    side, counts = image.shape[dim], np.bincount(rows, minlength=length)
    ratios = [Fraction(1)] * is_near(length - side, side) + [Fraction(length, side)]
    ratios = [ratio for ratio in ratios if max(ratio.numerator, ratio.denominator) <= _SIMPLEST_RATIO]
    spec = getattr(getattr(image.aval, "sharding", None), "spec", ())
    if not (ratios and 0 < counts.max() <= _MOST_SOURCES) or any(tuple(spec)[dim : dim + 1]):
        return None
    ratio = min(ratios, key=lambda ratio: np.ptp(sources - rows / float(ratio)))
    reach = sources * ratio.numerator - rows * ratio.denominator
    size = max(int(reach.max() - reach.min()) + 1, ratio.numerator)
    window = Window(ratio.denominator, size, -int(reach.min()), ratio.numerator)
    places = rows, np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
    nearest = np.arange(length, dtype="i4")[:, None] * ratio.denominator // ratio.numerator  # for a weight of 0
    nearest = nearest.clip(0, image.shape[dim] - 1)
    params = {"dim": dim, "window": window, "sources": nearest.repeat(counts.max(), 1)}
    params["weights"] = np.zeros(
        (length, counts.max()), np.result_type(weights.dtype.name.replace("bfloat16", "f4"), "f4")
    )
    params["sources"][places], params["weights"][places] = sources, weights
    shape = (*image.shape[:dim], length, *image.shape[dim + 1 :])
    resized = Value(image.aval.update(shape=shape), image.bytes * math.prod(shape) // image.aval.size)
    order = [at for at in range(len(shape)) if at != dim]
    order.insert(to % len(shape), dim)
    # Inside a jit the indices stay constants, also in a loop, whose tiles can then be tiled along this dimension.
    apply = jax.jit(lambda x: [resample(x, dim, params["sources"], params["weights"])])
    first = replace(op, name=RESAMPLE, inputs=[image], outputs=[resized], params=params, apply=apply, role=Role.FUSIBLE)
    move = {"params": {"permutation": order}, "apply": lambda x: [x.transpose(order)], "role": Role.VIEW}
    return [first, replace(op, name="transpose", inputs=[resized], **move)]  # type: ignore[arg-type]
