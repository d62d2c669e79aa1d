"""Convs in a StableHLO module: the program as the user wrote it, before XLA rearranges it."""

import re

from convmagic.logs.convs import naming
from convmagic.model.evidence import Conv, Place, Shape

_CONV = re.compile(
    r"hlo\.convolution\([^)]*\) dim_numbers = \[([^]]*)\]x\[([^]]*)\]->\[([^]]*)\], window = \{([^}]*)\}"
    r"(.*) : \(tensor<(\S+)>, tensor<(\S+)>\) -> tensor<(\S+)>(?: loc\((#loc\d*)\))?"
)
_DEEPEST_STACK = 60


def convs_in_module(text: str) -> list[Conv]:
    locations = dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", text, re.M))
    return naming.name_gradients([_conv(match, locations) for match in _CONV.finditer(text)])


def shapes(text: str) -> tuple[Shape, ...]:
    return tuple(map(_shape, re.findall(r"tensor<(\w+(?:<\w+>)?)>", text)))


def _conv(match: re.Match[str], locations: dict[str, str]) -> Conv:
    lhs, rhs, out = (labels.replace(", ", "") for labels in match.group(1, 2, 3))
    window, attributes, location = match.group(4, 5, 9)
    rank = len(lhs) - 2

    def numbers(key: str) -> tuple[int, ...]:
        found = re.search(rf"\b{key} = \[([^a-z]*)\]", window)
        return tuple(map(int, re.findall(r"-?\d+", found[1]))) if found else ()

    named = re.match(r'"((?:[^"\\]|\\.)*)"\(', locations.get(location, ""))
    op_name = naming.without_parameters(_unescape(named[1])) if named else None
    pad = numbers("pad") or (0,) * 2 * rank
    return Conv(
        kind="forward",
        result=_shape(match[8]),
        operands=(_shape(match[6]), _shape(match[7])),
        dim_labels=f"{lhs}_{rhs}->{out}",
        stride=numbers("stride") or (1,) * rank,
        padding=tuple(zip(pad[::2], pad[1::2], strict=False)),
        input_dilation=numbers("lhs_dilate") or (1,) * rank,
        dilation=numbers("rhs_dilate") or (1,) * rank,
        groups=max(map(int, re.findall(r"_group_count = (\d+)", attributes)), default=1),
        op_name=op_name,
        layer=naming.layer(op_name),
        stack=_stack(location, locations),
    )


def _shape(text: str) -> Shape:
    dims = re.match(r"(?:\d+x)*", text)
    sizes = dims[0] if dims else ""
    dtype = text[len(sizes) :].lower()
    dtype = {"i1": "pred", "complex<f32>": "c64", "complex<f64>": "c128"}.get(dtype, dtype)
    dtype = re.sub(r"^i", "s", re.sub(r"^ui", "u", dtype))
    return Shape(dtype, tuple(int(n) for n in sizes.split("x") if n))


def _stack(location: str, locations: dict[str, str]) -> tuple[Place, ...]:
    places, pending = [], [location]
    for _ in range(_DEEPEST_STACK * 3):  # a frame is a call site, a name and a position
        if not pending:
            break
        text = locations.get(pending.pop(), "")
        if position := re.match(r'"((?:[^"\\]|\\.)*)":(\d+):', text):
            places.append(Place(_unescape(position[1]), int(position[2])))
        else:
            pending += reversed(re.findall(r"#loc\d*", text))
    return tuple(places)


def _unescape(text: str) -> str:
    """MLIR writes quotes and each byte of a non-ASCII character as two hex digits."""
    escape = rb"\\([0-9A-F]{2}|\\)"
    raw = re.sub(escape, lambda m: m[1] if m[1] == b"\\" else bytes([int(m[1], 16)]), text.encode())
    return raw.decode(errors="replace")
