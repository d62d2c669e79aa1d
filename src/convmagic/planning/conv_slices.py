"""Runs a large grouped conv on a slice of the batch at a time, since cuDNN is fast only on a small one."""

import math
from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from convmagic.planning.program import CONV, Op, Program, can_rebuild

_LARGEST = 0.02  # of the budget, for a slice's input and output together
_MOST_SLICES = 16  # each is compiled


def with_sliced_convs(program: Program, budget: int) -> Program:
    ops = [_sliced(op, budget) for op in program.ops]
    return program if ops == program.ops else replace(program, ops=ops)


def in_slices(op: Op, left: Any, right: Any) -> Any:
    params = op.equation.params
    axes = params["dimension_numbers"]
    lefts = jnp.array_split(left, op.slices, _batch_axis(op))
    if not _sums_over_the_batch(op):
        return jnp.concatenate([op.equation.primitive.bind(part, right, **params) for part in lefts], axes.out_spec[0])
    pairs = zip(lefts, jnp.array_split(right, op.slices, axes.rhs_spec[1]), strict=True)
    parts = jnp.stack([op.equation.primitive.bind(*pair, **params) for pair in pairs])
    return parts.sum(0).astype(parts.dtype)  # which adds 16-bit floats in 32 bits


def _sliced(op: Op, budget: int) -> Op:
    if can_rebuild(op) and (body := with_sliced_convs(op.bodies[0], budget)) is not op.bodies[0]:
        return replace(op, bodies=[body], rebuilt=True)
    if op.name != CONV or op.equation.params["feature_group_count"] == op.equation.params["batch_group_count"]:
        return op
    wanted = math.ceil(sum(value.bytes for value in (*op.inputs, *op.outputs)) / (budget * _LARGEST))
    slices = min(wanted, _MOST_SLICES, op.inputs[0].aval.shape[_batch_axis(op)])
    return replace(op, slices=slices) if slices > 1 else op


def _sums_over_the_batch(op: Op) -> bool:
    """JAX writes a grouped filter's gradient as a conv whose features are the examples."""
    return bool(op.equation.params["batch_group_count"] > 1)


def _batch_axis(op: Op) -> int:
    return int(op.equation.params["dimension_numbers"].lhs_spec[_sums_over_the_batch(op)])
