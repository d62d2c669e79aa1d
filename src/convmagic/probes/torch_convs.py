"""Recovers PyTorch's failing conv, and its module's name, from the traceback."""

import ast
import re
import sys
from dataclasses import replace
from types import FrameType
from typing import Any

from convmagic.logs.convs.descriptors import channels_first
from convmagic.model.evidence import Conv, Place, Shape
from convmagic.probes import exceptions, frame_variables

_FUNCTION_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED_ARGUMENTS = (*_FUNCTION_ARGUMENTS[:5], "output_padding", "groups", "dilation")
FUNCTION = r"conv(?:_transpose)?[123]d"


def failed_conv(error: BaseException) -> Conv | None:
    torch = sys.modules["torch"]
    frames = exceptions.frames(error)
    frame, line = frames[-1]
    layer = frame.f_locals.get("self")
    if isinstance(layer, torch.nn.modules.conv._ConvNd):
        window = {key: getattr(layer, key) for key in ("stride", "padding", "dilation", "groups")}
        arguments = {"input": frame.f_locals["input"], "weight": layer.weight, **window}
        extra = layer.output_padding if layer.transposed else None
        conv = _conv(arguments, extra)
        modules = (module for f, _ in frames if isinstance(module := f.f_locals.get("self"), torch.nn.Module))
        root = next(modules)
        path = next((name for name, module in root.named_modules() if module is layer), "")
        name = f"{type(root).__name__}.{path}".rstrip(".")
    else:
        conv, name = _called_conv(frame, line), None
    stack = tuple(Place(f.f_code.co_filename, number) for f, number in reversed(frames))
    return conv and replace(conv, layer=name, stack=stack)


def is_named_in(frame: FrameType) -> bool:
    """Whether its code may call `F.conv2d` or its kin."""
    return "torch" in sys.modules and any(re.fullmatch(FUNCTION, name) for name in frame.f_code.co_names)


def call_at(frame: FrameType, line: int) -> tuple[str, dict[str, ast.expr]]:
    """The one such function that the line calls, and its arguments."""
    named = ((ast.unparse(call.func), call) for call in frame_variables.calls_at(frame, line))
    ((name, call),) = ((name, call) for name, call in named if re.search(rf"\b{FUNCTION}$", name))
    order = _TRANSPOSED_ARGUMENTS if "transpose" in name else _FUNCTION_ARGUMENTS
    return name, dict(zip(order, call.args, strict=False)) | {str(k.arg): k.value for k in call.keywords}


def _called_conv(frame: FrameType, line: int) -> Conv | None:
    name, nodes = call_at(frame, line)
    arguments = {key: frame_variables.value_of(node, frame) for key, node in nodes.items() if key != "bias"}
    return None if "transpose" in name else _conv(arguments, None)


def _conv(arguments: dict[str, Any], output_padding: tuple[int, ...] | None) -> Conv | None:
    """`output_padding` marks a transposed conv, which cuDNN runs as an input gradient."""
    x, w = _shape(arguments["input"]), _shape(arguments["weight"])
    rank, groups = len(w.dims) - 2, arguments.get("groups", 1)
    if len(x.dims) == rank + 1:
        x = Shape(x.dtype, (1, *x.dims))

    def each(key: str, default: int) -> tuple[int, ...]:
        value = arguments.get(key, default)
        return (value,) * rank if isinstance(value, int) else tuple(value)

    stride, dilation = each("stride", 1), each("dilation", 1)
    reach = [(k - 1) * d for k, d in zip(w.dims[2:], dilation, strict=True)]
    named = arguments.get("padding")
    total = reach if named == "same" else [0] * rank if named == "valid" else [2 * p for p in each("padding", 0)]
    axes = list(zip(x.dims[2:], stride, reach, total, strict=True))
    if output_padding is None:
        dims = (x.dims[0], w.dims[0], *((n + p - r - 1) // s + 1 for n, s, r, p in axes))
    else:
        sides = ((n - 1) * s - p + r + 1 + e for (n, s, r, p), e in zip(axes, output_padding, strict=True))
        dims = (x.dims[0], w.dims[1] * groups, *sides)
    shapes: list[Shape | None] = [x, w, Shape(x.dtype, dims)]
    padding = tuple(p // 2 for p in total)
    return channels_first(
        "forward" if output_padding is None else "backward-input", shapes, stride, padding, dilation, groups
    )


def _shape(tensor: Any) -> Shape:
    return Shape.of(str(tensor.dtype).removeprefix("torch."), tensor.shape)
