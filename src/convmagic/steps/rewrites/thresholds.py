"""Keeps a comparison exact where a value meets its own maximum, as in the gradient of `max`.

A value that is computed twice may differ in its last bit, and would then equal nothing that was picked from its first
copy. So each such comparison picks its threshold anew, from the very copy that it compares.
"""

from collections import Counter
from dataclasses import replace

import jax.numpy as jnp

from convmagic.steps.program import Op, Program, Value, can_rebuild

_COMPARING = ("eq", "ne", "ge", "gt", "le", "lt")
_PICKING = {
    "clamp", "cummax", "cummin", "max", "min", "reduce_max", "reduce_min", "reduce_window_max", "reduce_window_min",
    "scatter-max", "scatter-min", "sort", "top_k",
}  # fmt: skip
_EXACT = _PICKING | {
    "abs", "broadcast_in_dim", "convert_element_type", "copy", "dynamic_slice", "gather", "neg", "reshape", "rev",
    "select_n", "slice", "squeeze", "stop_gradient", "transpose",
}  # fmt: skip
_LONGEST_WAY = 8


def with_own_thresholds(program: Program) -> Program:
    """XLA merges the added operations with their originals wherever both read one copy."""
    places = {value: at for at, op in enumerate(program.ops) for value in op.outputs if op.name in _EXACT}
    ops: list[Op] = []
    for op in program.ops:
        if can_rebuild(op) and (bodies := list(map(with_own_thresholds, op.bodies))) != op.bodies:
            op = replace(op, bodies=bodies, rebuilt=True)
        if len(op.inputs) > 1 and _compares(op):
            found = Counter(source for value in set(op.inputs) for source in _sources(value, program, places))
            shared = {value for value, count in found.items() if count > 1 and value.constant is None}
            copies = {value: value for value in shared}
            way = []
            for step in (program.ops[at] for at in sorted({places[v] for v in found.keys() - shared if v in places})):
                if not copies.keys().isdisjoint(step.inputs):
                    inputs = [copies.get(value, value) for value in step.inputs]
                    copies |= {value: value.twin() for value in step.outputs}
                    outputs = [copies[value] for value in step.outputs]
                    way.append(replace(step, inputs=inputs, outputs=outputs, backward=op.backward, is_threshold=True))
            if any(step.name in _PICKING for step in way):
                ops += way
                op = replace(op, inputs=[copies.get(value, value) for value in op.inputs])
        ops.append(op)
    return program.with_ops(ops)


def _compares(op: Op) -> bool:
    if op.name in _COMPARING:
        return bool(jnp.issubdtype(op.inputs[0].aval.dtype, jnp.floating))
    return any(_compares(inner) for body in op.bodies for inner in body.ops)


def _sources(value: Value, program: Program, places: dict[Value, int]) -> set[Value]:
    """It, and the values whose numbers it holds unchanged."""
    found = {value}
    for _ in range(_LONGEST_WAY):
        found |= {source for own in found if own in places for source in program.ops[places[own]].inputs}
    return found
