"""Names a conv as its user knows it: by its layer, and as a forward conv or one of the two gradients.

JAX names an operation like `jit(step)/transpose(jvp(Net))/Conv_0/conv_general_dilated`, and writes a gradient as an
ordinary conv with swapped axes.
"""

import itertools
import re
from dataclasses import replace

from convmagic.model.evidence import Conv, ConvKind, Shape

_PLUMBING = re.compile(
    r"while|scan|branch_\d+_fun|checkpoint|remat\d?|rematted_computation|closed_call|core_call"
    r"|custom_[jv][vj]p_call\w*|shard_map|shmap_body|p?jit"
)


def without_parameters(op_name: str) -> str:
    """Older JAX appends the primitive's parameters; XLA joins the names of merged operations with `;`."""
    return re.sub(r"(?<=conv_general_dilated)\[.*", "", op_name.partition(";")[0]).replace("/jit(main)", "")


def layer(op_name: str | None) -> str | None:
    scopes = (op_name or "").rpartition("/")[0]
    scopes = re.sub(r"\b(?:p?jit|pmap|xla_pmap)\([^()]*\)", "", scopes)
    scopes = re.sub(r"\b\w+\(|\)", "", scopes)
    scopes = re.sub(r"\bwhile/(?:body|cond)\b|\bcond/(?=branch_)", "", scopes)  # alone, these are the user's names
    names = (name for name in scopes.split("/") if name and not _PLUMBING.fullmatch(name))
    return "/".join(name for name, _ in itertools.groupby(names)) or None


def is_gradient(op_name: str | None) -> bool:
    # A checkpoint's forward pass is recomputed inside the transposed function.
    return op_name is not None and "transpose(" in op_name and "rematted_computation" not in op_name


def name_gradients(convs: list[Conv]) -> list[Conv]:
    convs = [as_kind(conv, _kind(conv)) for conv in convs]
    if not any(is_gradient(conv.op_name) for conv in convs):
        # Older JAX marks no gradient outside a named scope. An input's has the filter's in and out swapped.
        layouts = {conv.tensor("filter").labels for conv in convs if conv.kind == "backward-filter"}
        swapped = {_swap(labels, "io", "oi") for labels in layouts} - layouts
        convs = [as_kind(c, "backward-input") if c.tensor("filter").labels in swapped else c for c in convs]
    # A strided gradient does not show padding that no window reached; its forward conv does.
    paddings = {_geometry(conv): conv.padding for conv in convs if conv.kind == "forward"}
    return [
        conv if conv.kind == "forward" else replace(conv, padding=paddings.get(_geometry(conv), conv.padding))
        for conv in convs
    ]


def as_kind(conv: Conv, kind: ConvKind) -> Conv:
    """Reads a conv that is written as a forward one as the given gradient."""
    if conv.kind != "forward" or not kind.startswith("backward") or not conv.dim_labels:
        return conv
    lhs, rhs, out = (tensor.labels for tensor in conv.tensors)
    if kind == "backward-filter":
        labels = f"{_swap(lhs, 'bf', 'fb')}_{_swap(out, 'bf', 'io')}->{_swap(rhs, 'io', 'bf')}"
        return replace(conv, kind=kind, dim_labels=labels, stride=conv.dilation, dilation=conv.stride)
    labels = f"{out}_{_swap(rhs, 'io', 'oi')}->{lhs}"
    conv = replace(conv, kind=kind, dim_labels=labels, stride=conv.input_dilation, input_dilation=conv.stride)
    return replace(conv, operands=_ungrouped(conv), padding=_forward_padding(conv))


def _kind(conv: Conv) -> ConvKind:
    lhs, rhs, _ = (tensor.labels for tensor in conv.tensors)
    features_first = lhs.find("f") < lhs.find("b")
    if is_gradient(conv.op_name):
        return "backward-filter" if features_first else "backward-input"
    # Outside jit the name does not mark a gradient, but nobody writes this layout by hand.
    return "backward-filter" if lhs.startswith("f") and rhs.startswith("i") else "forward"


def _swap(labels: str, old: str, new: str) -> str:
    return labels.translate(str.maketrans(old, new))


def _geometry(conv: Conv) -> object:
    shapes = sorted(str(tensor.shape) for tensor in conv.tensors)
    return conv.layer, conv.stack, conv.stride, conv.dilation, *shapes


def _ungrouped(conv: Conv) -> tuple[Shape, ...] | None:
    """The input gradient moves the groups from the filter's output axis to its input axis."""
    kernel, groups = conv.tensors[1], conv.groups or 1
    if not conv.operands or not kernel.shape or len(kernel.labels) != len(kernel.shape.dims):
        return conv.operands
    dims = (
        n * groups if label == "o" else n // groups if label == "i" else n
        for label, n in zip(kernel.labels, kernel.shape.dims, strict=True)
    )
    return conv.operands[0], Shape(kernel.shape.dtype, tuple(dims))


def _forward_padding(conv: Conv) -> tuple[tuple[int, ...], ...] | None:
    if not conv.padding or not conv.dilation:
        return None
    padding = []
    for axis, ((low, high), dilation) in enumerate(zip(conv.padding, conv.dilation, strict=False)):
        extent = conv.tensors[1].extent(str(axis))
        if extent is None:
            return None
        reach = (extent - 1) * dilation
        padding.append((reach - low, max(reach - high, 0)))
    return tuple(padding)
