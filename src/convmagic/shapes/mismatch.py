"""A conv whose input and filter do not go together."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from convmagic.model.convs import Conv, Place, Tensor

# "stored": the saved parameters have another shape than the layer now needs. "layout": it runs, on swapped axes.
MismatchKind = Literal["rank", "channels", "groups", "dtype", "window", "stored", "layout"]
# "jax" and "torch.functional" take the filter as an array. The others keep it in a layer.
ConvApi = Literal["jax", "linen", "nnx", "equinox", "haiku", "torch", "torch.functional", "keras"]
Dims = tuple[int | None, ...]
_VARIABLE = r"""[\w.\[\]'"]+"""


@dataclass(frozen=True)
class Operand:
    role: str
    dims: Dims = ()
    labels: str = ""  # the axes that the conv takes, as in Conv.dim_labels. With a wrong rank, not as many as `dims`.
    dtype: str | None = None  # as NumPy spells it
    whole: bool = True  # a message may give only some of the axes
    name: str | None = None  # the user's variable

    @property
    def has_wrong_rank(self) -> bool:
        return bool(self.labels) and len(self.labels) != len(self.dims)

    def extent(self, label: str) -> int | None:
        return None if self.has_wrong_rank or label not in self.labels else self.dims[self.labels.index(label)]

    @property
    def sides(self) -> Dims:
        return tuple(self.extent(label) for label in sorted(self.labels) if label.isdigit())

    @property
    def channels_last(self) -> bool:
        return self.labels.endswith("f")

    @property
    def other_layout(self) -> tuple[int, ...]:
        """The transpose that mends it, if it was made for the other one of the two usual layouts."""
        sides = "".join(label for label in self.labels if label.isdigit())
        batch = "b" * self.labels.count("b")
        pair = (f"{batch}f{sides}", f"{batch}{sides}f") if "f" in self.labels else (f"oi{sides}", f"{sides}io")
        if self.labels not in pair or self.has_wrong_rank or not self.whole:
            return ()
        other = pair[self.labels == pair[0]]
        return tuple(at if label == "b" else other.index(label) for at, label in enumerate(self.labels))

    def transposed(self, order: Sequence[int]) -> "Operand":
        return replace(self, dims=tuple(self.dims[at] for at in order))


@dataclass(frozen=True)
class Mismatch:
    kind: MismatchKind
    library: ConvApi
    input: Operand  # for "stored", the filter that the layer needs
    filter: Operand
    groups: int = 1
    transposed: bool = False
    image: tuple[int, ...] = ()  # for "window": the input's sides with their padding
    window: tuple[int, ...] = ()  # and the filter's with their dilation
    layer: str | None = None
    stack: tuple[Place, ...] = ()  # innermost first
    is_inner: bool = False  # in a Keras model's `call`, where no `keras.Input` sizes its filter

    @property
    def wanted_channels(self) -> int | None:
        each = self.filter.extent("i")
        # PyTorch's transposed filters hold all input channels, and one group's output channels.
        return each and each * (1 if self.filter.labels.startswith("io") and self.transposed else self.groups)

    @property
    def disagreement(self) -> MismatchKind | None:
        """What the shapes alone show to be wrong."""
        if self.input.has_wrong_rank or self.filter.has_wrong_rank:
            return "rank"
        channels, wanted = self.input.extent("f"), self.wanted_channels
        split = (channels, None if self.transposed else self.filter.extent("o"))
        if channels is not None and wanted and channels != wanted:
            return "channels"
        return "groups" if any(count and count % self.groups for count in split) else None

    def with_input_from(self, arguments: Mapping[str, Dims]) -> "Mismatch":
        """Names the input after the one argument that has its shape. `arguments` has the shapes by their code."""
        names = [name for name, dims in arguments.items() if dims == self.input.dims]
        is_known = len(names) == 1 and re.fullmatch(_VARIABLE, names[0])
        return replace(self, input=replace(self.input, name=names[0])) if is_known else self

    def marked(self, operand: Operand) -> set[int]:
        """The axes to blame."""
        axes = range(len(operand.dims))
        if self.kind == "rank":
            return set(axes) if operand.has_wrong_rank or not operand.labels else set()
        if self.kind == "stored":
            ends = zip(reversed(self.input.dims), reversed(self.filter.dims), strict=False)
            return set(axes) - {len(axes) - back for back, (a, b) in enumerate(ends, 1) if a == b}
        sides = enumerate(zip(self.image, self.window, strict=False))
        blamed = {
            "channels": "fi",
            "layout": "fi",
            "groups": "".join(label for label in "fo" if (operand.extent(label) or 0) % self.groups),
            "window": "".join(str(axis) for axis, (side, reach) in sides if side < reach),
        }
        return {at for at, label in zip(axes, operand.labels, strict=False) if label in blamed.get(self.kind, "")}


def input_labels(library: ConvApi, sides: int, rank: int, channels_last: bool | None = None) -> str:
    """How the library reads an input of this rank. If it takes none, the axes that it usually gets."""
    spatial = "012345"[:sides]
    last = library in ("linen", "nnx", "haiku", "keras") if channels_last is None else channels_last
    extra = rank - sides - 1
    allowed = {"equinox": [0], "jax": [1], "keras": [1], "linen": [1, *range(rank)], "nnx": [1, *range(rank)]}
    counts = allowed.get(library, [1, 0])
    return "b" * (extra if extra in counts else counts[0]) + (f"{spatial}f" if last else f"f{spatial}")


def filter_labels(library: ConvApi, sides: int, transposed: bool = False) -> str:
    spatial = "012345"[:sides]
    if library.startswith("torch") or library in ("jax", "equinox"):
        return f"{'io' if transposed and library.startswith('torch') else 'oi'}{spatial}"
    return f"{spatial}io"


def in_trace(convs: Sequence[Conv], arguments: Mapping[str, Dims]) -> Mismatch | None:
    """Finds the mistakes that JAX runs without an error: swapped axes, and a window that leaves no output.

    `convs` are in the call's order, and `arguments` has the shapes of the call's arrays by their code.
    """
    forward = [conv for conv in convs if conv.kind == "forward" and conv.operands and not conv.grouped_by_vmap]
    # Only the first conv sees the images. Deeper down, a thin side with many channels is ordinary.
    if forward and _looks_transposed(found := _of_conv("layout", forward[0])):
        return found.with_input_from(arguments)
    for conv in forward:
        if 0 in _operand(conv.tensor("output")).sides and set(conv.input_dilation or [1]) == {1}:
            found, pads = _of_conv("window", conv), conv.padding or ()
            image = tuple((n or 0) + sum(pad) for n, pad in zip(found.input.sides, pads, strict=True))
            reach = (((n or 1) - 1) * d + 1 for n, d in zip(found.filter.sides, conv.dilation or (), strict=True))
            return replace(found, image=image, window=tuple(reach))
    return None


def _looks_transposed(found: Mismatch) -> bool:
    order = found.input.other_layout
    if not order or len(found.input.sides) != 2:
        return False
    other = found.input.transposed(order)
    channels, sides = other.extent("f"), [side or 0 for side in other.sides]
    # A sequence is often made a 1×n image, under a 1×k window.
    is_square = sides[0] == sides[1] and len(set(found.filter.sides)) == 1
    return min(sides) >= 16 and (channels == 3 or (channels in (1, 4) and is_square))


def _of_conv(kind: MismatchKind, conv: Conv) -> Mismatch:
    x, w = _operand(conv.tensor("input")), _operand(conv.tensor("filter"))
    return Mismatch(kind, "jax", x, w, conv.groups or 1, layer=conv.layer, stack=conv.stack)


def _operand(tensor: Tensor) -> Operand:
    shape = tensor.shape
    return Operand(tensor.role, shape.dims if shape else (), tensor.labels, shape.dtype_name if shape else None)
