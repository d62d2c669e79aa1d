"""Recomputing across a `scan`, a `cond` or a `shard_map`.

The gradient of each is a pair of its kind, of which the first saves values for the second. A scan stacks them by step.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from convmagic.probes import jax_private
from convmagic.steps.account import account
from convmagic.steps.program import CONV, DOT, Change, Estimate, Op, Program, Value, can_rebuild, scan_parts
from convmagic.steps.running import control, run

_FEWEST_STEPS_FOR_BLOCKS = 9


def scans_stacking_less(program: Program) -> Iterator[Program]:
    """Each stacks less than the one before: only products, only what is carried, and that only now and then."""
    yield _with_pairs(program, ("scan",), partial(_pair, keep_products=True))
    yield (carries := _with_pairs(program, ("scan",), partial(_pair, keep_products=False)))
    yield _with_pairs(carries, ("scan",), _in_blocks)


def with_both_passes_in_one_body(program: Program) -> Program:
    """Copies the forward pass into a cond's or a shard_map's gradient, so that one body can be rewritten."""
    return _with_pairs(program, ("cond", "shard_map"), _joined)


def _with_pairs(
    program: Program, kinds: tuple[str, ...], change: Callable[[Op, Op, set[Value]], tuple[Op, Op]]
) -> Program:
    """`change` is given the two, and the saved values that only the second reads."""
    ops = list(program.ops)
    for first, forward in enumerate(ops):
        if forward.name not in kinds or forward.backward or not can_rebuild(forward):
            continue
        is_scan = forward.name == "scan"
        saved = set(forward.outputs[scan_parts(forward)[1] if is_scan else 0 :]) - set(program.outputs)
        readers = {at: saved.intersection(op.inputs) for at, op in enumerate(ops) if not saved.isdisjoint(op.inputs)}
        for second, read in readers.items():
            if (backward := ops[second]).backward and can_rebuild(backward) and _extent(backward) == _extent(forward):
                read = read.difference(backward.inputs[: sum(scan_parts(backward)) if is_scan else 0])
                if only_there := read.difference(*(other for at, other in readers.items() if at != second)):
                    ops[first], ops[second] = change(forward, backward, only_there)
                    break
    return program.with_ops(ops)


def _extent(op: Op) -> object:
    """What the two have to share: their steps, their branches, or their devices."""
    shared = (op.params.get(name) for name in ("length", "mesh", "manual_axes", "newly_manual_axes", "check_vma"))
    return op.name, len(op.bodies), op.name == "cond" and op.inputs[0], *shared


def _joined(forward: Op, backward: Op, dropped: set[Value]) -> tuple[Op, Op]:
    """The second gets the first one's operands, and makes the saved values itself."""
    skip = int(forward.name == "cond")  # the branch's number is no operand of the body
    source = {at: forward.outputs.index(v) for at, v in enumerate(backward.inputs[skip:]) if v in dropped}
    specs = backward.params.get("in_specs"), forward.params.get("out_specs")
    is_alike = skip or all(specs[0][at] == specs[1][origin] for at, origin in source.items())  # type: ignore[index]
    if not (forward.repeatable and is_alike):
        return forward, backward

    def left(items: Any) -> list[Any]:
        return [item for item, value in zip(items, forward.outputs, strict=True) if value not in dropped]

    def others(items: Any) -> list[Any]:
        return [item for at, item in enumerate(items) if at not in source]

    def joined(there: Program, back: Program) -> Program:
        twins = {v: v.twin() for v in (*there.inputs, *(value for op in there.ops for value in op.outputs))}
        twins |= {back.inputs[at]: twins.get(there.outputs[n], there.outputs[n]) for at, n in source.items()}

        def renamed(values: list[Value]) -> list[Value]:
            return [twins.get(value, value) for value in values]

        ops = [replace(op, inputs=renamed(op.inputs), outputs=renamed(op.outputs), again=True) for op in there.ops]
        ops += (replace(op, inputs=renamed(op.inputs), backward=True) for op in back.ops)
        return Program([*others(back.inputs), *renamed(there.inputs)], ops, renamed(back.outputs)).pruned()

    bodies = [Program(body.inputs, body.ops, left(body.outputs)).pruned() for body in forward.bodies]
    first = replace(forward, outputs=left(forward.outputs), bodies=bodies, rebuilt=True)
    inputs = [*backward.inputs[:skip], *others(backward.inputs[skip:]), *forward.inputs[skip:]]
    second = replace(backward, inputs=inputs, bodies=list(map(joined, forward.bodies, backward.bodies)), rebuilt=True)
    if not skip:
        first.params = forward.params | {"out_specs": tuple(left(specs[1]))}
        second.params = backward.params | {"in_specs": (*others(specs[0]), *forward.params["in_specs"])}
    return first, second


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
        pieces = [
            jnp.reshape(stacks[::-1] if reverse else stacks, (blocks * each, *stacks.shape[2:])),
            *[last] * bool(rest),
        ]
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
    change = Change(f"a loop of {length:,} steps into blocks of {{:,}}", each)
    first = Estimate(there.peak - there.fixed(), there.work * length, change)
    second = Estimate(stacked + back.peak - back.fixed(), (there.work + back.work) * length, change)
    outputs, inputs = [*(forward.outputs[at] for at in kept), *starts], [*forward.inputs, *starts, *given]
    return (
        replace(forward, name="blocks", outputs=outputs, apply=first_pass, estimate=first, bodies=[]),
        replace(backward, name="blocks", inputs=inputs, apply=second_pass, estimate=second, bodies=[], again=True),
    )
