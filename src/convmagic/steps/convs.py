"""A program's convs, however deeply nested, and the names of its layers."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from convmagic.logs.convs import naming
from convmagic.model.convs import Conv, Shape, axis_labels
from convmagic.steps.axes import links
from convmagic.steps.call import Call
from convmagic.steps.program import CONV, DOT, Op, Program, Role, Value

_WEIGHT_SUFFIX = re.compile(r"\.(?:kernel|weight)(?:\.value)?$")  # what comes before it names the layer
_CAST = "convert_element_type"
_BEFORE_A_CLAMP = ("add", "mul", "max", "min", "clamp")  # cuDNN's bias, scale and ReLU, and the clamp itself
_INT8_RANGE = {-128, 127}
Layers = dict[Op, str]


def find_convs(call: Call, is_jitted: bool = True) -> list[Conv]:
    layers = layers_of(call)
    found = list(_walk(call.program, "", 1, is_jitted))
    convs = naming.name_gradients([conv for _, conv in found])
    # A filter's gradient does not read the filter, but it has its forward conv's input.
    by_input: dict[object, set[str | None]] = defaultdict(set)
    for (op, _), conv in zip(found, convs, strict=True):
        if conv.kind == "forward":
            for key in (op.inputs[0], conv.tensor("input").shape):
                by_input[key, conv.tensor("filter").shape].add(layers.get(op))

    def layer(op: Op, conv: Conv) -> str | None:
        if conv.layer and "eqx." not in conv.layer:
            return conv.layer
        keys = ((key, conv.tensor("filter").shape) for key in (op.inputs[0], conv.tensor("input").shape))
        names = (
            next(filter(None, map(by_input.get, keys)), set()) if conv.kind == "backward-filter" else {layers.get(op)}
        )
        return (next(iter(names)) if len(names) == 1 else None) or conv.layer

    return [replace(conv, layer=layer(op, conv)) for (op, _), conv in zip(found, convs, strict=True)]


def layers_of(call: Call) -> Layers:
    """Each operation's layer. NNX and Equinox leave no names in a trace, so a product goes by its weights.

    An operation between layers, such as an activation, goes with the layer that made its largest operand.
    """
    weights = {value: _WEIGHT_SUFFIX.sub("", name) for value, name in zip(call.program.inputs, call.names, strict=True)}
    layers: Layers = {}
    made: dict[Value, str] = {}

    def visit(program: Program, around: str) -> None:
        for op in program.ops:
            scope = "/".join(filter(None, [around, str(op.scope)]))
            own = re.sub(r"convmagic\.fit\.\d*/?", "", naming.layer(scope + "/") or "")
            if len(op.inputs) == 1 and op.inputs[0] in weights and op.outputs:  # cast or transposed
                weights[op.outputs[0]] = weights[op.inputs[0]]
            before = next((made[v] for v in sorted(op.inputs, key=lambda v: -v.bytes) if v in made), "")
            if op.name in (CONV, DOT):
                is_weight = op.inputs[1] in weights and not (op.backward and op.inputs[0] in made and op.name == DOT)
                before = weights[op.inputs[1]] if is_weight and (not own or "eqx." in own) else ""
            if name := before if before and (not own or "eqx." in own or before.startswith(own + "/")) else own:
                layers[op] = name
                made.update(dict.fromkeys(op.outputs, name))
            for port, value, _ in links(op) if op.name in ("scan", "while", "cond") else ():
                if op.ports[port] in weights and port < len(op.inputs):
                    weights[value] = weights[op.ports[port]]
            for body in op.bodies:
                visit(body, scope)

    visit(call.program, "")
    return layers


def _walk(program: Program, around: str, repeats: int, is_jitted: bool) -> Iterator[tuple[Op, Conv]]:
    makers = {value: op for op in program.ops for value in op.outputs}
    for op in (op for op in program.ops if op.bodies or op.name == CONV):
        scope = "/".join(filter(None, [around, _scope(op.scope)]))
        scope += "/transpose()" * (op.backward and "transpose(" not in scope)
        for body in op.bodies:
            yield from _walk(body, scope, repeats * (op.params["length"] if op.name == "scan" else 1), True)
        if op.name == CONV:
            conv = _conv(op, scope, repeats, makers.get(op.inputs[1]))
            yield op, replace(conv, fusable=_fuses(op, program, is_jitted)) if conv.result.is_other_integer else conv


def _scope(name_stack: Any) -> str:
    """Older JAX prints a transformation only around a named scope, so one is added and taken off again."""
    text = re.sub(r"convmagic\.fit\.\d*/", "", str(name_stack.extend("_")))
    return text.replace("/_)", ")").replace("(_)", "()").removesuffix("_").rstrip("/")


def _conv(op: Op, scope: str, repeats: int, filter_maker: Op | None) -> Conv:
    params, op_name = op.params, f"{scope}/{CONV}"
    lhs, rhs, out = params["dimension_numbers"]
    # vmap folds its axis into the filter, and so makes the groups.
    folded = filter_maker and filter_maker.name == "reshape" and len(filter_maker.inputs[0].shape) == len(rhs) + 1
    *operands, result = (Shape.of(value.aval.dtype.name, value.shape) for value in op.ports)
    return Conv(
        kind="forward",
        result=result,
        operands=tuple(operands),
        dim_labels=f"{axis_labels(lhs, 'bf')}_{axis_labels(rhs, 'oi')}->{axis_labels(out, 'bf')}",
        stride=tuple(map(int, params["window_strides"])),
        padding=tuple((int(low), int(high)) for low, high in params["padding"]),
        input_dilation=tuple(map(int, params["lhs_dilation"])),
        dilation=tuple(map(int, params["rhs_dilation"])),
        groups=int(max(params["feature_group_count"], params["batch_group_count"])),
        op_name=op_name,
        layer=naming.layer(op_name),
        stack=op.stack,
        failed=False,
        grouped_by_vmap=bool(folded) and params["feature_group_count"] > 1 and "vmap(" in scope,
        repeats=repeats,
    )


def _fuses(conv: Op, program: Program, is_jitted: bool) -> bool:
    """Whether XLA may turn an integer conv into one of cuDNN's two kinds: int8 to float32, and int8 to int8.

    It takes int8 operands, and one use of the result in the same compiled program: a cast to float32, or a clamp to
    int8's range and a cast to int8. Where JAX versions differ, as over a reshape before the cast, the conv passes.
    """
    ops = [op for op in program.ops if is_jitted or op.statement == conv.statement]
    makers = {value: op for op in ops for value in op.outputs}
    leaving = {*program.outputs, *(v for op in program.ops if op not in ops for v in op.inputs)}

    def keeps_values(op: Op) -> bool:
        return op.role is Role.VIEW or op.name == "broadcast_in_dim"

    def is_constant(value: Value) -> bool:
        return value.constant is not None or (value in makers and all(map(is_constant, makers[value].inputs)))

    def is_narrow(value: Value) -> bool:
        op = makers.get(value)
        passes = op and (keeps_values(op) or op.name in (_CAST, "mul")) and all(map(is_narrow, op.inputs))
        return value.aval.dtype == "int8" or is_constant(value) or bool(passes)

    def number(value: Value) -> int | None:
        if (op := makers.get(value)) and (keeps_values(op) or op.name == _CAST):
            return number(op.inputs[0])
        return int(value.constant) if value.constant is not None and not value.shape else None

    def casts(value: Value, bounds: set[int | None], changed: bool) -> set[str | None]:
        """The dtypes that it ends in, with None for a use that cannot be fused."""
        ends: set[str | None] = {None} if value in leaving else set()
        for op in (op for op in ops if value in op.inputs):
            others = [other for other in op.inputs if other is not value]
            dtype = str(op.outputs[0].aval.dtype) if op.outputs else None
            if keeps_values(op) or (op.name == _CAST and dtype == value.aval.dtype):
                ends |= casts(op.outputs[0], bounds, changed)
            elif op.name in _BEFORE_A_CLAMP and others and all(map(is_narrow, others)):
                limits = () if op.name in ("add", "mul") else map(number, filter(is_constant, others))
                ends |= casts(op.outputs[0], bounds.union(limits), True)
            else:
                to_float = value.aval.dtype == "int32" and dtype == "float32" and not changed
                to_int8 = dtype == "int8" and (bounds >= _INT8_RANGE or None in bounds)
                ends.add(dtype if op.name == _CAST and (to_float or to_int8) else None)
        return ends

    return all(map(is_narrow, conv.inputs)) and casts(conv.outputs[0], set(), False) in ({"float32"}, {"int8"})
