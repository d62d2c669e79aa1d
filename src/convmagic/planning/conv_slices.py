"""Takes a large grouped conv's filter gradient a slice of the batch at a time, so that cuDNN has a fast kernel."""

import math
from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from convmagic.planning.program import CONV, Op, Program, can_rebuild

_LARGEST = 2**26  # numbers in a slice of either operand. Near twice that, cuDNN can be 100 times slower.
_MOST_SLICES = 16  # each is compiled


def with_sliced_convs(program: Program) -> Program:
    ops = [_sliced(op) for op in program.ops]
    return program if ops == program.ops else replace(program, ops=ops)


def in_slices(op: Op, left: Any, right: Any) -> Any:
    params = op.equation.params
    axes = params["dimension_numbers"]
    lefts = jnp.array_split(left, op.slices, axes.lhs_spec[1])
    rights = jnp.array_split(right, op.slices, axes.rhs_spec[1])
    parts = jnp.stack([op.equation.primitive.bind(*pair, **params) for pair in zip(lefts, rights, strict=True)])
    return parts.sum(0).astype(parts.dtype)  # which adds 16-bit floats in 32 bits


def _sliced(op: Op) -> Op:
    if can_rebuild(op) and (body := with_sliced_convs(op.bodies[0])) is not op.bodies[0]:
        return replace(op, bodies=[body], rebuilt=True)
    # JAX writes a grouped filter's gradient as a conv with groups in its batch, whose features are the examples.
    if op.name != CONV or op.equation.params["batch_group_count"] == 1:
        return op
    examples = op.inputs[0].aval.shape[op.equation.params["dimension_numbers"].lhs_spec[1]]
    slices = min(math.ceil(max(value.aval.size for value in op.inputs) / _LARGEST), _MOST_SLICES, examples)
    return replace(op, slices=slices) if slices > 1 else op
