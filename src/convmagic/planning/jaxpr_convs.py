"""Every conv in a trace, however deeply nested, and the arguments that each one reads."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from convmagic.logs.convs import op_names
from convmagic.logs.convs.gradients import name_gradients
from convmagic.model.evidence import Conv, Place, Shape
from convmagic.planning.int8_fusion import fusable_convs
from convmagic.planning.subprograms import inner, subprograms

WEIGHT_SUFFIX = re.compile(r"\.(?:kernel|weight)$")  # what comes before it names the layer


@dataclass(frozen=True)
class Found:
    conv: Conv
    # Bit i is set if the operand depends on the trace's input i.
    lhs_sources: int
    rhs_sources: int
    per_device: bool = False  # inside shard_map, shapes are those of one shard


def find_convs(closed: Any, leaf_names: list[str]) -> list[Found]:
    jaxpr = inner(closed)
    found = list(_walk(jaxpr, [1 << i for i in range(len(jaxpr.invars))], "", 1))
    convs = name_gradients([f.conv for f in found])
    if any(conv.result.is_other_integer for conv in convs):
        answers = zip(convs, fusable_convs(jaxpr), strict=True)
        convs = [replace(conv, fusable=fusable and conv.result.is_other_integer) for conv, fusable in answers]
    found = [replace(f, conv=conv) for f, conv in zip(found, convs, strict=True)]

    # NNX and Equinox leave no names in the trace, so a layer is called after its filter.
    def filter_name(item: Found) -> str | None:
        if item.rhs_sources.bit_count() != 1:
            return None
        return WEIGHT_SUFFIX.sub("", leaf_names[item.rhs_sources.bit_length() - 1])

    def key(item: Found) -> object:
        return item.lhs_sources, item.conv.tensor("input").shape, item.conv.tensor("filter").shape

    # A filter's gradient does not read the filter, but it has its forward conv's input.
    by_input = defaultdict(set)
    for item in found:
        if item.conv.kind == "forward":
            by_input[key(item)].add(filter_name(item))

    def layer(item: Found) -> str | None:
        if item.conv.layer and "eqx." not in item.conv.layer:  # Equinox names only the layer's class
            return item.conv.layer
        names = by_input[key(item)] if item.conv.kind == "backward-filter" else {filter_name(item)}
        return (next(iter(names)) if len(names) == 1 else None) or item.conv.layer

    return [replace(item, conv=replace(item.conv, layer=layer(item))) for item in found]


def _walk(jaxpr: Any, inputs: list[int], scope: str, repeats: int) -> Iterator[Found]:
    # Aligned at the end: cond and while put their own operands first.
    sources = {id(var): mask for var, mask in zip(reversed(jaxpr.invars), reversed(inputs), strict=False)}
    producers: dict[int, Any] = {}
    for equation in jaxpr.eqns:
        masks = [sources.get(id(var), 0) for var in equation.invars]
        programs = subprograms(equation)
        if programs or equation.primitive.name == "conv_general_dilated":
            name = "/".join(filter(None, [scope, _scope(equation.source_info.name_stack)]))
            if not programs:
                yield Found(_conv(equation, name, repeats, producers.get(id(equation.invars[1]))), masks[0], masks[1])
            times = equation.params["length"] if equation.primitive.name == "scan" else 1
            if equation.params.get("differentiated") and "transpose(" not in name:
                name += "/transpose()"
            for program in programs:
                for found in _walk(program, masks, name, repeats * times):
                    yield replace(found, per_device=True) if equation.primitive.name == "shard_map" else found
        combined = 0
        for mask in masks:
            combined |= mask
        for var in equation.outvars:
            sources[id(var)], producers[id(var)] = combined, equation


def _scope(name_stack: Any) -> str:
    """Older JAX prints a transformation only around a named scope, so one is added and taken off again."""
    return str(name_stack.extend("_")).replace("/_)", ")").replace("(_)", "()").removesuffix("_").rstrip("/")


def _conv(equation: Any, scope: str, repeats: int, filter_producer: Any) -> Conv:
    params = equation.params
    lhs, rhs, out = params["dimension_numbers"]
    op_name = f"{scope}/conv_general_dilated"
    traceback = equation.source_info.traceback
    # vmap folds its axis into the filter, and so makes the groups.
    folded = (
        filter_producer is not None
        and filter_producer.primitive.name == "reshape"
        and filter_producer.invars[0].aval.ndim == len(rhs) + 1
    )
    return Conv(
        kind="forward",
        result=_shape(equation.outvars[0].aval),
        operands=tuple(_shape(var.aval) for var in equation.invars),
        dim_labels=f"{_labels(lhs, 'bf')}_{_labels(rhs, 'oi')}->{_labels(out, 'bf')}",
        stride=tuple(map(int, params["window_strides"])),
        padding=tuple((int(low), int(high)) for low, high in params["padding"]),
        input_dilation=tuple(map(int, params["lhs_dilation"])),
        dilation=tuple(map(int, params["rhs_dilation"])),
        groups=int(max(params["feature_group_count"], params["batch_group_count"])),
        op_name=op_name,
        layer=op_names.layer(op_name),
        stack=tuple(Place(frame.file_name, frame.line_num) for frame in (traceback.frames if traceback else ())),
        failed=False,
        grouped_by_vmap=folded and params["feature_group_count"] > 1 and "vmap(" in scope,
        repeats=repeats,
    )


def _labels(spec: tuple[int, ...], letters: str) -> str:
    names = [*letters, *map(str, range(len(spec) - 2))]
    return "".join(name for _, name in sorted(zip(spec, names, strict=True)))


def _shape(aval: Any) -> Shape:
    return Shape.of(aval.dtype.name, aval.shape)
