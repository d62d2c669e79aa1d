"""A convolution, and where it stands in the user's code."""

import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

ConvKind = Literal["forward", "backward-input", "backward-filter", "bias-activation"]

_XLA_FAMILIES = {"float": "f", "bfloat": "bf", "int": "s", "uint": "u", "complex": "c", "bool": "pred"}
_NUMPY_FAMILIES = {xla: name for name, xla in _XLA_FAMILIES.items()}
_DTYPE = re.compile(r"([a-z]*)(\d*)_?(.*)")
_LIBRARY = re.compile(r"[/\\](?:site|dist)-packages[/\\]|[/\\]lib[/\\]python3[^/\\]*[/\\]|^<(?!ipython-input)")
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


@dataclass(frozen=True)
class Shape:
    dtype: str  # as XLA spells it
    dims: tuple[int, ...]

    @classmethod
    def of(cls, dtype_name: str, dims: Iterable[int]) -> "Shape":
        """From a dtype as NumPy and PyTorch spell it, such as "float32"."""
        family, bits, layout = _DTYPE.findall(dtype_name)[0]
        return cls(_XLA_FAMILIES.get(family, family) + bits + layout, tuple(map(int, dims)))

    @property
    def dtype_name(self) -> str:
        family, bits, layout = _DTYPE.findall(self.dtype)[0]
        return f"{_NUMPY_FAMILIES.get(family, family)}{bits}{'_' if layout else ''}{layout}"

    @property
    def is_other_integer(self) -> bool:
        """Whether it holds integers other than int8, which is the only kind that cuDNN can convolve."""
        return self.dtype.startswith(("s", "u")) and self.dtype != "s8"

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.dims))}]"

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.dims) * (int(bits[0]) if bits else 8) // 8


@dataclass(frozen=True)
class Place:
    """A line of source code. `cell` is its notebook cell's execution count."""

    file: str
    line: int
    cell: int | None = None
    code: str | None = None

    @property
    def is_users(self) -> bool:
        return not _LIBRARY.search(self.file) and not self.file.startswith(_OUR_FOLDER)

    def __str__(self) -> str:
        return f"{self.file if self.cell is None else f'cell In[{self.cell}]'}, line {self.line}"


@dataclass(frozen=True)
class Tensor:
    """One of a conv's three tensors. `labels` has a letter for each axis."""

    role: str
    shape: Shape | None
    labels: str

    def extent(self, label: str) -> int | None:
        if self.shape is None or label not in self.labels or len(self.labels) != len(self.shape.dims):
            return None
        return self.shape.dims[self.labels.index(label)]


@dataclass(frozen=True)
class Conv:
    """As in cuDNN, the labels and the window describe the forward conv, also for a gradient."""

    kind: ConvKind
    result: Shape
    operands: tuple[Shape, ...] | None = None
    dim_labels: str | None = None
    stride: tuple[int, ...] | None = None
    padding: tuple[tuple[int, ...], ...] | None = None
    input_dilation: tuple[int, ...] | None = None
    dilation: tuple[int, ...] | None = None
    groups: int | None = None
    name: str | None = None  # XLA's name for the instruction
    op_name: str | None = None
    layer: str | None = None
    stack: tuple[Place, ...] = ()  # innermost first
    failed: bool | None = None  # None: a candidate
    grouped_by_vmap: bool = False
    repeats: int = 1  # as in a scan
    fusable: bool = False  # a trace shows that XLA may make an int8 conv of this wider one

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        """The two operands and the result."""
        x, w, y = re.split("_|->", self.dim_labels or "_->")
        first, second = (*(self.operands or ()), None, None)[:2]
        if self.kind == "backward-input":
            parts = ("output gradient", y), ("filter", w), ("input gradient", x)
        elif self.kind == "backward-filter":
            parts = ("input", x), ("output gradient", y), ("filter gradient", w)
        else:
            parts = ("input", x), ("filter", w), ("output", y)
        return (
            Tensor(parts[0][0], first, parts[0][1]),
            Tensor(parts[1][0], second, parts[1][1]),
            Tensor(parts[2][0], self.result, parts[2][1]),
        )

    @property
    def bytes(self) -> int:
        """The size of its operands and its result, as far as they are known."""
        return self.result.bytes + sum(shape.bytes for shape in self.operands or ())

    @property
    def batch(self) -> int | None:
        return next((n for tensor in self.tensors if (n := tensor.extent("b"))), None)

    def tensor(self, role: Literal["input", "filter", "output"]) -> Tensor:
        """The forward conv's tensor, or the gradient that has its shape."""
        return next(tensor for tensor in self.tensors if tensor.role.startswith(role))

    @property
    def flops(self) -> int | None:
        output, kernel = self.tensor("output"), self.tensor("filter")
        features = kernel.extent("o")
        if not output.shape or not kernel.shape or not features:
            return None
        products = math.prod(output.shape.dims) * math.prod(kernel.shape.dims) // features
        return 2 * self.repeats * products // max(math.prod(self.input_dilation or ()), 1)


def axis_labels(positions: Iterable[int], letters: str) -> str:
    """From JAX's positions of the two axes that `letters` names, and then of the sides: "b01f" for (0, 3, 1, 2)."""
    return "".join(label for _, label in sorted(zip(positions, letters + "0123456789", strict=False)))
