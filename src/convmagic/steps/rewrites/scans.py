"""Recomputing in a `scan`. Its gradient is two scans: the first stacks each step's values for the second."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from convmagic.probes import jax_private
from convmagic.steps.account import account
from convmagic.steps.program import CONV, DOT, Estimate, Op, Program, Value, scan_parts
from convmagic.steps.running import control, run

_FEWEST_STEPS_FOR_BLOCKS = 9


def versions(program: Program) -> Iterator[Program]:
    """Each stacks less than the one before: only products, only what is carried, and that only now and then."""
    yield _with_pairs(program, partial(_pair, keep_products=True))
    yield (carries := _with_pairs(program, partial(_pair, keep_products=False)))
    yield _with_pairs(carries, _in_blocks)


def _with_pairs(program: Program, change: Callable[[Op, Op, set[Value]], tuple[Op, Op]]) -> Program:
    """`change` is given the two scans, and the stacks that only the second reads."""
    ops = list(program.ops)
    for first, forward in enumerate(ops):
        if forward.name != "scan" or forward.backward:
            continue
        stacks = set(forward.outputs[scan_parts(forward)[1] :]) - set(program.outputs)
        readers = {at: stacks.intersection(op.inputs) for at, op in enumerate(ops) if not stacks.isdisjoint(op.inputs)}
        for second, read in readers.items():
            backward = ops[second]
            if backward.name == "scan" and backward.backward and _length(backward) == _length(forward):
                read = read.difference(backward.inputs[: sum(scan_parts(backward))])
                if only_there := read.difference(*(other for at, other in readers.items() if at != second)):
                    ops[first], ops[second] = change(forward, backward, only_there)
                    break
    return program.with_ops(ops)


def _length(scan: Op) -> int:
    return int(scan.params["length"])


def _pair(forward: Op, backward: Op, dropped: set[Value], keep_products: bool) -> tuple[Op, Op]:
    (layer,), (gradient,) = forward.bodies, backward.bodies
    constants, carried = scan_parts(forward)
    in_layer = dict(zip(forward.outputs, layer.outputs, strict=True))
    kept = [op for op in layer.ops if not op.repeatable or (keep_products and op.name in (CONV, DOT))]
    wanted = {
        inside: in_layer[stack]
        for stack, inside in zip(backward.inputs, gradient.inputs, strict=True)
        if stack in dropped
    }
    remaking = Program([], [op for op in layer.ops if op not in kept], list(wanted.values())).pruned()
    read = {*wanted.values(), *(value for op in remaking.ops for value in op.inputs)}

    starts = [*layer.inputs[constants : constants + carried], *(value for op in kept for value in op.outputs)]
    stacked = [(_stack_of(value, _length(forward)), value) for value in starts if value in read]
    results = [pair for pair in zip(forward.outputs, layer.outputs, strict=True) if pair[0] not in dropped] + stacked
    new_layer = Program(layer.inputs, layer.ops, [inside for _, inside in results]).pruned()

    # Each pair is an operand of the scan, and what its body calls it.
    given = list(zip(forward.inputs, layer.inputs, strict=True))
    operands = [pair for pair in given[:constants] if pair[1] in read]
    operands += (pair for pair in zip(backward.inputs, gradient.inputs, strict=True) if pair[1] not in wanted)
    operands += [pair for pair in given[constants + carried :] if pair[1] in read] + stacked
    body = [replace(op, again=True) for op in remaking.ops]
    body += (replace(op, inputs=[wanted.get(value, value) for value in op.inputs]) for op in gradient.ops)
    new_gradient = Program([inside for _, inside in operands], body, [wanted.get(v, v) for v in gradient.outputs])
    return (
        replace(forward, outputs=[outside for outside, _ in results], bodies=[new_layer], rebuilt=True),
        replace(backward, inputs=[outside for outside, _ in operands], bodies=[new_gradient], rebuilt=True),
    )


def _stack_of(value: Value, length: int) -> Value:
    return Value(jax_private.get("unmapped_aval")(length, 0, value.aval), value.bytes * length)


def _in_blocks(forward: Op, backward: Op, dropped: set[Value]) -> tuple[Op, Op]:
    """Keeps what is carried only at the start of each block of steps, and runs a block again before its gradient."""
    (layer,), (gradient,), length = forward.bodies, backward.bodies, _length(forward)
    opposite = forward.params["reverse"] != backward.params["reverse"]
    if length < _FEWEST_STEPS_FOR_BLOCKS or not (forward.repeatable and opposite):
        return forward, backward
    (constants, carried), (later_constants, later_carried) = scan_parts(forward), scan_parts(backward)
    each, reverse = math.isqrt(length - 1) + 1, forward.params["reverse"]
    blocks, rest = divmod(length, each)
    kept = [at for at, value in enumerate(forward.outputs) if value not in dropped]
    starts = [_stack_of(value, blocks + 1) for value in layer.inputs[constants : constants + carried]]
    given = [value for value in backward.inputs if value not in dropped]

    def steps_of(stacks: list[Any], block: Any, count: int) -> list[Any]:
        first = length - block * each - count if reverse else block * each
        return [jax.lax.dynamic_slice_in_dim(stack, first, count) for stack in stacks]

    def forward_block(operands: list[Any], carry: list[Any], block: Any, count: int) -> list[Any]:
        items = steps_of(operands[constants + carried :], block, count)
        return control(forward, [*operands[:constants], *carry, *items], [partial(run, layer)], count)

    def joined(stacks: Any, last: Any) -> Any:
        """From the whole blocks' stacks, and the last block's."""
        pieces = [jnp.reshape(stacks[::-1] if reverse else stacks, (-1, *stacks.shape[2:])), *[last] * bool(rest)]
        return jnp.concatenate(pieces[::-1] if reverse else pieces)

    def first_pass(*operands: Any) -> list[Any]:
        def one(carry: list[Any], block: Any, count: int = each) -> tuple[Any, Any]:
            results = forward_block(list(operands), carry, block, count)
            return results[:carried], (carry, [results[at] for at in kept[carried:]])

        start = list(operands[constants : constants + carried])
        carry, (saved, stacks) = jax.lax.scan(one, start, jnp.arange(blocks))
        saved = [jnp.concatenate([earlier, last[None]]) for earlier, last in zip(saved, carry, strict=True)]
        carry, (_, last) = one(carry, blocks, rest) if rest else (carry, (None, stacks))
        return [*carry, *map(joined, stacks, last), *saved]

    def second_pass(*every: Any) -> list[Any]:
        known = dict(zip((*forward.inputs, *starts, *given), every, strict=True))
        operands, fixed = [known[value] for value in forward.inputs], later_constants + later_carried

        def one(carry: list[Any], block: Any, count: int = each) -> tuple[Any, Any]:
            start = [jax.lax.dynamic_index_in_dim(known[value], block, keepdims=False) for value in starts]
            anew = dict(zip(forward.outputs, forward_block(operands, start, block, count), strict=True))
            items = [
                anew[v] if v in dropped else steps_of([known[v]], block, count)[0] for v in backward.inputs[fixed:]
            ]
            first = [known[value] for value in backward.inputs[:later_constants]]
            results = control(backward, [*first, *carry, *items], [partial(run, gradient)], count)
            return results[:later_carried], results[later_carried:]

        carry, last = [known[value] for value in backward.inputs[later_constants:fixed]], None
        if rest:
            carry, last = one(carry, blocks, rest)
        carry, stacks = jax.lax.scan(one, carry, jnp.arange(blocks), reverse=True)
        return [*carry, *map(joined, stacks, last or stacks)]

    there, back = account(layer), account(gradient)
    stacked = sum(value.bytes for value in dropped) * each // length
    change = f"a loop of {length:,} steps, in blocks of {each:,}"
    first = Estimate(there.peak - there.fixed(), there.work * length, change)
    second = Estimate(stacked + back.peak - back.fixed(), (there.work + back.work) * length, change)
    outputs, inputs = [*(forward.outputs[at] for at in kept), *starts], [*forward.inputs, *starts, *given]
    return (
        replace(forward, name="blocks", outputs=outputs, apply=first_pass, estimate=first, bodies=[]),
        replace(backward, name="blocks", inputs=inputs, apply=second_pass, estimate=second, bodies=[], again=True),
    )
