"""Recovers PyTorch's failing conv, and its module's name, from the traceback."""

import ast
import linecache
import sys
from dataclasses import replace
from types import FrameType
from typing import Any

from convmagic.logs.descriptors import channels_first
from convmagic.model.evidence import Conv, Place, Shape
from convmagic.probes import exceptions

_FUNCTION_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")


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
        conv, name = _conv(_arguments_on_line(frame, line), None), None
    stack = tuple(Place(f.f_code.co_filename, number) for f, number in reversed(frames))
    return conv and replace(conv, layer=name, stack=stack)


def _arguments_on_line(frame: FrameType, line: int) -> dict[str, Any]:
    """For a direct call of `F.conv2d` and its kin. Only names and literals are read: nothing is run."""
    tree = ast.parse(linecache.getline(frame.f_code.co_filename, line).strip().removeprefix("return "))
    names = ("conv1d", "conv2d", "conv3d")
    (call,) = (n for n in ast.walk(tree) if isinstance(n, ast.Call) and ast.unparse(n.func).endswith(names))
    nodes = dict(zip(_FUNCTION_ARGUMENTS, call.args, strict=False)) | {str(k.arg): k.value for k in call.keywords}
    scope = {**frame.f_globals, **frame.f_locals}
    return {
        key: scope[node.id] if isinstance(node, ast.Name) else ast.literal_eval(node)
        for key, node in nodes.items()
        if key != "bias"
    }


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
