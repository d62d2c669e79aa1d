"""Convs in PyTorch's `ConvolutionParams` dump and in cuDNN's own log of its calls."""

import re

from convmagic.model.evidence import Conv, ConvKind, Shape

_DTYPES = {"FLOAT": "f32", "DOUBLE": "f64", "HALF": "f16", "BFLOAT16": "bf16", "INT8": "s8", "INT32": "s32"}
_LONGEST_DUMP = 6000
_MOST_DUMPS = 20
# function -> (kind, the descriptors of its operands and its result)
_CUDNN_CALLS: dict[str, tuple[ConvKind, tuple[str, ...]]] = {
    "Forward": ("forward", ("xDesc", "wDesc", "yDesc")),
    "BiasActivationForward": ("bias-activation", ("xDesc", "wDesc", "yDesc")),
    "BackwardData": ("backward-input", ("dyDesc", "wDesc", "dxDesc")),
    "BackwardFilter": ("backward-filter", ("xDesc", "dyDesc", "dwDesc")),
}


def convs_in_dumps(flat: str) -> list[Conv]:
    """`flat` is a log with its line breaks turned into spaces."""
    found = []
    if "ConvolutionParams" in flat:
        found += [_torch(dump[:_LONGEST_DUMP]) for dump in flat.split("ConvolutionParams", _MOST_DUMPS)[1:]]
    if "function cudnnConvolution" in flat:
        found += [_cudnn(dump[:_LONGEST_DUMP]) for dump in flat.split("function cudnnConvolution", _MOST_DUMPS)[1:]]
    return [conv for conv in found if conv]


def channels_first(
    kind: ConvKind,
    shapes: list[Shape | None],
    stride: tuple[int, ...],
    padding: tuple[int, ...],
    dilation: tuple[int, ...],
    groups: int | None,
) -> Conv | None:
    """`shapes` are the two operands and the result, in the order of axes that cuDNN and PyTorch use."""
    first, second, result = shapes
    if result is None or not 3 <= len(result.dims) <= 5:
        return None
    rank = len(result.dims) - 2
    axes = "012"[:rank]
    return Conv(
        kind=kind,
        result=result,
        operands=(first, second) if first and second else None,
        dim_labels=f"bf{axes}_oi{axes}->bf{axes}",
        stride=stride[:rank] or None,
        padding=tuple((pad, pad) for pad in padding[:rank]) or None,
        dilation=dilation[:rank] or None,
        groups=groups,
        failed=True,
    )


def _numbers(pattern: str, text: str) -> tuple[int, ...]:
    found = re.search(pattern + r"((?:\d{1,12}, ?){0,8}\d{1,12})", text)
    return tuple(map(int, re.findall(r"\d+", found[1]))) if found else ()


def _shape(descriptor: str, dims: str) -> Shape | None:
    dtype, sizes = re.search(r"CUDNN_DATA_(\w+)", descriptor), _numbers(dims, descriptor)
    return Shape(_DTYPES.get(dtype[1], dtype[1].lower()), sizes) if dtype and sizes else None


def _torch(dump: str) -> Conv | None:
    names = ("input: Tensor", "weight: Filter", "output: Tensor")
    shapes = [_shape(dump.partition(name)[2], "dimA = ") for name in names]
    stride, padding, dilation = (_numbers(rf"\b{key} = \[", dump) for key in ("stride", "padding", "dilation"))
    return channels_first("forward", shapes, stride, padding, dilation, next(iter(_numbers("groups = ", dump)), None))


def _cudnn(dump: str) -> Conv | None:
    if (call := _CUDNN_CALLS.get(dump.partition("(")[0])) is None:
        return None
    value = r": type=int; val=\[?"
    shapes = [_shape(dump.partition(f" {name}: ")[2], f"dimA{value}") for name in call[1]]
    window = dump.partition(" convDesc: ")[2]
    stride, padding, dilation, groups = (
        _numbers(key + value, window) for key in ("strideA", "padA", "dilationA", "groupCount")
    )
    return channels_first(call[0], shapes, stride, padding, dilation, next(iter(groups), None))
