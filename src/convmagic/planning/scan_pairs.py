"""Recomputes inside a `scan`. Its gradient is two scans: the first stacks each layer's values for the second."""

from dataclasses import replace

from convmagic.planning.program import CONV, DOT, Op, Program, Value, scan_parts


def with_scans_recomputing(program: Program, keep_products: bool) -> Program:
    """With `keep_products`, the results of convs and matrix products stay stacked, and only cheap values are remade."""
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
                    ops[first], ops[second] = _pair(forward, backward, only_there, keep_products)
                    break
    return program if ops == program.ops else Program(program.inputs, ops, program.outputs).pruned()


def _length(scan: Op) -> int:
    return int(scan.equation.params["length"])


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
    from jax._src.core import unmapped_aval

    return Value(unmapped_aval(length, 0, value.aval), value.bytes * length, growth=value.growth)
