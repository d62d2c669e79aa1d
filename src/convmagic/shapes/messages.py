"""Reads the libraries' messages about a conv's shapes, with as much of the two operands as each gives."""

import re
from functools import cache

from convmagic.model.convs import Place
from convmagic.shapes.mismatch import ConvApi, Dims, Mismatch, MismatchKind, Operand, filter_labels, input_labels

# Messages are matched without these, so that no wrapping or quoting hides one.
_IGNORED = " \n'\"`\\"
_EXTENT = r"(?:\d{1,9}|\?|None)"
_SHAPE = rf"[\[(]{{1,2}}(?P<NAME>{_EXTENT}(?:[,x]{_EXTENT}){{0,7}}),?[\])]"
_GAPS = {
    **{name: _SHAPE.replace("NAME", name) for name in ("x", "w", "needed", "either", "image", "window")},
    **{name: rf"(?P<{name}>[\w.:]{{1,40}}?)" for name in ("xtype", "wtype")},
    **{name: rf"(?P<{name}>[1-8])" for name in ("rank", "xrank", "wrank")},
    "layer": r"(?P<layer>[\w./~-]{1,200}?)",
    "groups": r"(?P<groups>[1-9]\d{0,8})",
}
_CONV_LAYER = r"(?i)conv(?!.*lstm)[^/]*$"
_TORCH_CHANNELS = r"weight (?:of size)? (?:<w>\]?|\d{1,30}), (?:so)? expected input <x> to have <wanted> channels"
_KERAS_RANK = r"expected (?:min_)?ndim=<rank>, found ndim=<xrank>(?:\. Full shape received: <x>)?"
_KERAS_LAYER = "of layer <layer> is incompatible with the layer:{1,2}"
_TF_SHAPES = r".{0,600}? with input shapes: <x>, <w>"

# <x> and <w> are the input's and the filter's shapes; a gap that _GAPS lacks is a number.
_MESSAGES: tuple[tuple[MismatchKind, ConvApi, str], ...] = (
    ("channels", "jax", "rhs input feature dimension size, but <channels> // <groups> != <each>"),
    ("groups", "jax", "must divide lhs feature dimension size, but <groups> does not divide <channels>"),
    ("groups", "jax", "must be a multiple of feature_group_count, but <out> is not a multiple of <groups>"),
    ("rank", "jax", "convolution requires lhs and rhs ndim to be equal, got <xrank> and <wrank>"),
    ("rank", "jax", "conv_general_dilated lhs and rhs must have the same number of dimensions, but got <x> and <w>"),
    ("dtype", "jax", r"conv_general_dilated requires arguments to have the same dtypes, got <xtype>, <wtype>\."),
    (
        "stored",
        "linen",
        "For parameter kernel in <layer>, the given initializer is expected to generate shape <needed>, "
        "but the existing parameter it received has shape <w>",
    ),
    # Releases differ in which of the two shapes these name first.
    (
        "stored",
        "linen",
        r"expected to generate shape <either> but got shape <w> instead for parameter kernel in <layer>\.",
    ),
    ("stored", "linen", "between value and initializer for parameter kernel in <layer>: <either>, <w>"),
    ("stored", "haiku", "Error: <layer>/w with retrieved shape <w> does not match shape=<needed>"),
    ("rank", "haiku", r"Input to ConvND(?:Transpose)? needs to have rank in \[\d, <rank>\], but input has shape <x>"),
    ("rank", "equinox", "Input to Conv(?:Transpose)? needs to have rank <rank>,{1,2} but input has shape <x>"),
    ("channels", "torch", f"Given groups=<groups>, {_TORCH_CHANNELS}"),
    ("channels", "torch", f"Given transposed=<transposed>, {_TORCH_CHANNELS}"),
    ("groups", "torch", "expected weight to be divisible by <groups> at dimension 0, but got weight of size <w>"),
    ("rank", "torch", r"\(unbatched\) or <rank>D \(batched\) input to conv\w{2,12}, but got input of size: <x>"),
    ("rank", "torch", r"-dimensional input for <rank>-dimensional weight (?:<w>|\d{1,30}), but got .{20,30} size <x>"),
    ("window", "torch", r"Calculated padded input size per channel: <image>\. Kernel size: <window>"),
    ("dtype", "torch", r"Input type \(<xtype>\) and (?:weight|bias) type \(<wtype>\) should be the same"),
    ("dtype", "torch", "expected scalar type <xtype> but found (?P<wtype>Float|Double|Half|BFloat16)"),
    (
        "channels",
        "keras",
        f"{_KERAS_LAYER} expected axis -1 of input shape to have value <wanted>,? but received input with shape <x>",
    ),
    ("rank", "keras", f"{_KERAS_LAYER} {_KERAS_RANK}"),
    ("rank", "keras", f"is incompatible with layer <layer>: {_KERAS_RANK}"),
    ("channels", "keras", "input depth must be evenly divisible by filter depth: <channels> vs <each>"),
    (
        "channels",
        "keras",
        rf"Depth of input \(<channels>\) is not a multiple of input depth of filter \(<each>\)(?:{_TF_SHAPES})?",
    ),
    ("window", "keras", f"size caused by subtracting <reach> from <side> for .{{0,300}}?Conv[23]D{_TF_SHAPES}"),
)
_TORCH_TYPES = {"float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16", "byte": "uint8"}
_TORCH_TYPES |= {"unsignedchar": "uint8", "long": "int64", "longint": "int64", "int": "int32", "short": "int16"}
_LAYER_FILES: dict[str, ConvApi] = {
    "flax/nnx/nn/linear": "nnx", "flax/linen/linear": "linen", "equinox/nn/": "equinox", "haiku/_src/conv": "haiku",
}  # fmt: skip
_FRAME = r'(?m)^(?:File "(.{1,400}?)", line (\d{1,9}).*(?:\n(?!File )(.*))?|Cell In ?\[(\d{1,9})\], line (\d{1,9}))'
_MOST_MATCHES = 50
_LONGEST_TRACEBACK = 20_000


def find(text: str, in_conv: bool = False) -> Mismatch | None:
    """The last mismatch in a clean text. `in_conv` says that a conv is known to have raised it."""
    packed = _pack(text)
    hits = [
        (match, kind, library)
        for kind, library, pattern in _MESSAGES
        if _pack(re.split(r"[<(\\]", pattern.lstrip("\\("))[0]) in packed
        for _, match in zip(range(_MOST_MATCHES), _compiled(pattern).finditer(packed), strict=False)
    ]
    for match, kind, library in sorted(hits, key=lambda hit: -hit[0].start())[:_MOST_MATCHES]:
        before = _traceback_before(text, match.start())
        said = {name: value for name, value in match.groupdict().items() if value}
        if library == "jax":
            library = next((name for file, name in _LAYER_FILES.items() if file in before.replace("\\", "/")), "jax")
        if not in_conv and not _is_of_conv(kind, match[0], said, before):
            continue
        if found := _mismatch(kind, library, said, _users_line(before)):
            return found
    return None


def _pack(text: str) -> str:
    for character in _IGNORED:
        text = text.replace(character, "")
    return text


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    def gap(match: re.Match[str]) -> str:
        return _GAPS.get(match[1], rf"(?P<{match[1]}>\d{{1,9}})")

    return re.compile(re.sub(r"(?<!\?P)<(\w+)>", gap, pattern.replace(" ", "")), re.ASCII)


def _traceback_before(text: str, packed_position: int) -> str:
    end = 0
    for line in text.split("\n"):
        packed_position -= len(_pack(line))
        if packed_position < 0:
            break
        end += len(line) + 1
    return text[max(end - _LONGEST_TRACEBACK, 0) : end].rpartition("Traceback (most recent call last)")[2]


def _is_of_conv(kind: MismatchKind, message: str, said: dict[str, str], before: str) -> bool:
    """Whether a conv raised it. Dense, attention and other layers share some of these messages."""
    if message.startswith("expectedscalar"):
        return bool(re.search(r"_conv_forward|F\.conv", before[-400:]))
    if "layer" not in said:
        return True
    is_named = bool(re.search(_CONV_LAYER, said["layer"]))
    if kind != "stored":
        return is_named or bool(re.search(r"min_ndim=[45]", message))  # which only a conv asks for
    return min(len(_dims(said[name])) for name in ("w", "needed", "either") if name in said) >= 4 - is_named


def _users_line(before: str) -> tuple[Place, ...]:
    places = [
        Place(file, int(line), None, code.strip()[:200] or None) if file else Place("cell", int(row), int(cell))
        for file, line, code, cell, row in re.findall(_FRAME, before)
    ]
    return tuple(place for place in places if place.is_users)[-1:]


def _dims(text: str) -> Dims:
    return tuple(int(word) if word.isdigit() else None for word in re.split("[,x]", text) if word)


def _dtype(word: str) -> str:
    return _TORCH_TYPES.get(re.sub(r"^torch\.(?:cuda\.)?|^c10::|tensor$", "", word.lower()), word)


def _mismatch(kind: MismatchKind, library: ConvApi, said: dict[str, str], stack: tuple[Place, ...]) -> Mismatch | None:
    number = {name: int(value) for name, value in said.items() if value.isdigit() and name not in ("x", "w")}
    groups, transposed = number.get("groups", 1), "transposed" in said
    x = _dims(said.get("x", "")) or (None,) * number.get("xrank", 0)
    w = _dims(said.get("w", "")) or (None,) * number.get("wrank", 0)
    sides = number.get("rank", len(w or x)) - (1 if library == "equinox" and "rank" in said else 2)
    image, window = (tuple(n or 0 for n in _dims(said.get(name, ""))) for name in ("image", "window"))
    each = number.get("each") or number.get("wanted", 0) // groups

    def part(role: str, extents: dict[str, int | None]) -> Operand:
        known = {label: n for label, n in extents.items() if n}
        return Operand(role, tuple(known.values()), "".join(known), whole=False)

    first = part("input", {"f": number.get("channels"), **{str(at): n for at, n in enumerate(image[:3])}})
    second = part("filter", {"i": each, "o": number.get("out"), **{str(at): n for at, n in enumerate(window[:3])}})
    # Plain JAX takes any order of axes, and its messages do not say which.
    is_labelled = library != "jax" and sides in (1, 2, 3)
    if x:
        rank = sides + 2 if kind == "rank" else len(x)  # older PyTorch took no single image
        first = Operand("input", x, input_labels(library, sides, rank) if is_labelled else "")
    if w:
        second = Operand("filter", w, filter_labels(library, sides, transposed) if is_labelled else "")
    if kind == "stored":
        needed = _dims(said.get("needed") or said["either"])
        roles = ("needed filter", "stored filter") if "needed" in said else ("one filter", "the other")
        first, second = (
            Operand(role, dims, filter_labels(library, len(dims) - 2) if 2 < len(dims) < 6 else "")
            for role, dims in zip(roles, (needed, w), strict=True)
        )
    elif kind == "dtype":
        types = _dtype(said["xtype"]), _dtype(said["wtype"])
        if types[0] == types[1] or not all(re.fullmatch(r"[a-z]\w+", name) for name in types):
            return None  # PyTorch says this of two devices too
        first, second = Operand("input", (), "", types[0], False), Operand("filter", (), "", types[1], False)
    elif "side" in number:
        image, window = tuple(n or number["reach"] for n in first.sides), tuple(n or 1 for n in second.sides)
        if not any(side < reach for side, reach in zip(image, window, strict=False)):  # dilated, or channels first
            first, second = part("input", {"0": number["side"]}), part("filter", {"0": number["reach"]})
            image, window = (number["side"],), (number["reach"],)
    elif transposed and "each" not in said and not w:
        second = part("filter", {"i": number.get("wanted")})
    layer = said.get("layer", "").strip("/") or None
    return Mismatch(kind, library, first, second, groups, transposed, image, window, layer, stack)
