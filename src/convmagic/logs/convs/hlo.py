"""Convs in XLA's HLO text: single lines in a log, or a whole compiled module."""

import re
from dataclasses import replace

from convmagic.logs.convs import naming
from convmagic.model.evidence import Conv, ConvKind, Place, Shape

_SHAPE = r"\b(pred|(?:bf|[fsuc])\d{1,3}(?:e\dm\d\w{0,8})?)\[((?:\d{1,18},){0,15}\d{1,18}|)\]"
_LAYOUT = r"(?:\{[^{}\s]{0,80}\})?"
_RESULT = rf"{_SHAPE}{_LAYOUT}(?:, \w{{1,16}}\[[\d,]{{0,80}}\]{_LAYOUT}){{0,3}}\)? $"
_CALL = re.compile(r"(?<= )(custom-call|convolution)\(")
_LABELS = re.compile(r"dim_labels=([bf\d]{2,9}_[io\d]{2,9}->[bf\d]{2,9})(?=[,\s])")
_TARGETS: dict[str, ConvKind] = {
    "convForward": "forward",
    "convForwardGraph": "forward",
    "convBiasActivationForward": "bias-activation",
    "convBackwardInput": "backward-input",
    "convBackwardFilter": "backward-filter",
}
_NAMES: dict[str, ConvKind] = {
    "cudnn-conv-bias-activation": "bias-activation",
    "cudnn-conv-bw-input": "backward-input",
    "cudnn-conv-bw-filter": "backward-filter",
    "cudnn-conv": "forward",
}
_LONGEST_INSTRUCTION = 4000


def shapes(text: str) -> tuple[Shape, ...]:
    return tuple(_shape(*match) for match in re.findall(_SHAPE, text))


def conv_in_line(line: str, defined: dict[str, Shape] | None = None) -> Conv | None:
    """`defined` gives the shapes of operands that the line only names."""
    *_, call = None, *_CALL.finditer(line)
    if call is None:
        return None
    head = line[max(call.start() - 400, 0) : call.start()]
    arguments, _, attributes = line[call.end() : call.end() + _LONGEST_INSTRUCTION].partition("), ")
    if call[1] == "convolution":
        attributes += " "  # a module's lines are whole; a log's may end in the middle of a value
    result = re.search(_RESULT, head)
    if result is None:
        return None
    name = _find(r"([\w.-]{1,100}) = \(?$", head[: result.start()])
    kind = "forward" if call[1] == "convolution" else _cudnn_kind(name, attributes)
    if kind is None:
        return None

    labels = _LABELS.search(attributes)
    window = _find(r"window=\{([^}]*)\}", attributes)
    op_name = _find(r'op_name="((?:[^"\\]|\\.)*)"', attributes)
    op_name = op_name and naming.without_parameters(op_name)
    source = re.search(r'source_file="([^"]*)" source_line=(\d{1,9})', attributes)
    groups = [int(count) for count in re.findall(r"_group_count=(\d{1,9})[,\s]", attributes)]
    conv = Conv(
        kind=kind,
        result=_shape(result[1], result[2]),
        operands=_operands(arguments, defined or {}),
        dim_labels=labels[1] if labels else None,
        groups=max(groups, default=1 if "_target=" in attributes or call[1] == "convolution" else None),
        name=name,
        op_name=op_name,
        layer=naming.layer(op_name),
        stack=(Place(source[1], int(source[2])),) if source else (),
    )
    return conv if window is None else _with_window(conv, window)


def convs_in_module(text: str) -> list[Conv]:
    defined: dict[str, Shape] = {}
    stacks = _StackTables(text)
    plain: list[Conv] = []
    cudnn: list[Conv] = []
    for line in text.splitlines():
        if definition := re.match(rf"\s*(?:ROOT )?%?([\w.-]+) = {_SHAPE}", line):
            defined[definition[1]] = _shape(definition[2], definition[3])
        if "dim_labels=" in line and (conv := conv_in_line(line, defined)):
            if frame := _find(r"stack_frame_id=(\d+)", line):
                conv = replace(conv, stack=stacks.stack(int(frame)))
            (cudnn if "__cudnn$" in line else plain).append(conv)
    return cudnn + naming.name_gradients(plain)


def _find(pattern: str, text: str) -> str | None:
    match = re.search(pattern, text)
    return match[1] if match else None


def _shape(dtype: str, dims: str) -> Shape:
    return Shape(dtype, tuple(int(n) for n in dims.split(",") if n))


def _cudnn_kind(name: str | None, attributes: str) -> ConvKind | None:
    if target := _find(r'custom_call_target=\\?"([^"\\]+)\\?"', attributes):
        return _TARGETS.get(target.removeprefix("__cudnn$"))
    # The line was cut short; the instruction's name says the same.
    return _NAMES.get((name or "").partition(".")[0])


def _operands(arguments: str, defined: dict[str, Shape]) -> tuple[Shape, ...] | None:
    if printed := shapes(arguments):
        return printed
    names = re.findall(r"[\w.-]+", re.sub(r"/\*\w+=\d+\*/", "", arguments))
    return tuple(defined[name] for name in names) if names and defined.keys() >= set(names) else None


def _with_window(conv: Conv, window: str) -> Conv:
    given = dict(re.findall(r"(\w+)=((?:-?\d{1,9}[x_])*-?\d{1,9})\b", window))
    rank = given.get("size", "").count("x") + 1

    def steps(key: str) -> tuple[int, ...]:
        return tuple(map(int, re.split("[x_]", given[key]))) if key in given else (1,) * rank

    pairs = re.findall(r"(-?\d+)_(-?\d+)", given.get("pad", ""))
    return replace(
        conv,
        stride=steps("stride"),
        input_dilation=steps("lhs_dilate"),
        dilation=steps("rhs_dilate"),
        padding=tuple((int(low), int(high)) for low, high in pairs) or ((0, 0),) * rank,
    )


class _StackTables:
    """The file, location and frame tables that JAX 0.8.2 and later print at a module's top."""

    def __init__(self, text: str) -> None:
        self._files = dict(re.findall(r'^(\d+) "(.*)"$', text.partition("\nFunctionNames")[0], re.M))
        locations = re.findall(r"^(\d+) \{file_name_id=(\d+) function_name_id=\d+ line=(\d+)", text, re.M)
        self._places = {key: Place(self._files.get(file, "?"), int(line)) for key, file, line in locations}
        frames = re.findall(r"^(\d+) \{file_location_id=(\d+) parent_frame_id=(\d+)", text, re.M)
        # Some versions print each parent's id one too high, so that the first frame is its own parent.
        offset = int(frames[0][2]) if frames else 0
        self._frames = {int(key): (place, int(parent) - offset) for key, place, parent in frames}

    def stack(self, frame: int) -> tuple[Place, ...]:
        places = []
        while frame in self._frames and self._frames[frame][0] in self._places:
            place, parent = self._frames[frame]
            places.append(self._places[place])
            frame = parent if parent < frame else 0
        return tuple(places)
