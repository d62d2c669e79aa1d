"""What is known about one failure or check: frozen, JSON-safe data. Sizes are bytes, and None is unknown."""

import math
import types
import typing
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal, TypeVar

from convmagic.model.convs import Conv, ConvKind, Place, Shape, Tensor
from convmagic.model.readings import Gpu, Holder, Host, Pool, Process
from convmagic.model.setup import Batch, CudnnCopy, Install, Plan, Share, Trial

__all__ = [
    "Assignment", "Attempt", "Batch", "Conv", "ConvKind", "CudnnCopy", "Evidence", "Framework", "Gpu", "Holder",
    "Host", "Install", "Place", "Plan", "Pool", "Process", "Shape", "Share", "Signal", "SignalKind", "Tensor",
    "Trial", "from_json",
]  # fmt: skip

T = TypeVar("T")

Framework = Literal["jax", "torch", "tensorflow", "mxnet", "julia", "onnxruntime"]
SignalKind = Literal[
    "pool-full",  # the framework's allocator could not serve a request
    "pool-refused",  # the driver denied the pool a region; harmless if a smaller one does
    "driver-full",  # no memory outside the pool
    "library-failed",  # cuDNN or cuBLAS failed without saying why
    "no-algorithm",  # so did the search for an algorithm
    "workspace",  # a conv's scratch space is capped
    "reading",  # a number that the log itself gives
    "host-full",
    "pinned-host-full",
    "unsupported",
    "mismatch",
    "missing",
    "driver",
    "wrong-gpu",
    "setting",
    "cpu-fallback",
    "backend-failed",
    "slow",
    "different-results",
    "gpu-error",  # any other sign of trouble on a GPU
]


@dataclass(frozen=True)
class Signal:
    """A message that means something. `about` tells messages of one kind apart."""

    kind: SignalKind
    quote: str
    size: int | None = None
    device: int | None = None
    in_error: bool = False
    about: str = ""
    values: dict[str, str] = field(default_factory=dict)

    @property
    def cited(self) -> str:
        return self.quote if self.about in ("forecast", "observed") else f"The log says: {self.quote}"


@dataclass(frozen=True)
class Attempt:
    """A fix that was applied earlier and has not been seen to cure its cell."""

    fix: str
    title: str
    cause: str
    overwritten: bool = False


@dataclass(frozen=True)
class Assignment:
    """A line of the notebook that sets an environment variable."""

    variable: str
    value: str | None
    place: Place


@dataclass(frozen=True)
class Evidence:
    origin: Literal["live", "warning", "check", "log", "crash", "recording"] = "log"
    framework: Framework = "jax"
    time: str | None = None
    error: str | None = None
    place: Place | None = None
    signals: tuple[Signal, ...] = ()
    convs: tuple[Conv, ...] = ()
    program_bytes: int | None = None  # what the failed program allocates beyond its arguments
    program_arguments: int | None = None
    gpus: tuple[Gpu, ...] = ()
    host: Host | None = None
    holders: tuple[Holder, ...] = ()
    spoiled: tuple[str, ...] = ()  # variables that hold the results of a failed computation
    env: dict[str, str] = field(default_factory=dict)
    assignments: tuple[Assignment, ...] = ()
    attempts: tuple[Attempt, ...] = ()
    jax_version: str | None = None
    install: Install | None = None
    trial: Trial | None = None
    plan: Plan | None = None
    call: str | None = None  # the failed call, as %convcheck would take it
    gaps: tuple[str, ...] = ()  # what could not be read, and what follows from that
    read_since: tuple[str, ...] = ()  # after a crash, the variables that the new kernel has read already

    @property
    def here(self) -> bool:
        """Whether it describes this notebook, so that its fixes can be applied."""
        return self.origin in ("live", "warning", "check", "crash")

    def still_unread(self, variables: Iterable[str]) -> bool:
        """Whether setting them takes no restart."""
        if self.origin == "crash":
            return set(variables).isdisjoint(self.read_since)
        return self.origin == "check" and self.install is not None and set(variables).isdisjoint(self.install.fixed)

    @property
    def broken_setup(self) -> Signal | None:
        """Once the libraries are at fault, the errors that follow say nothing about memory or convs."""
        return self.signal("mismatch", "missing", "driver", "wrong-gpu", "setting")

    def about(self, *topics: str) -> Signal | None:
        return next((signal for signal in self.signals if signal.about in topics), None)

    def reading(self, topic: str) -> int | None:
        return signal.size if (signal := self.about(topic)) else None

    def signal(self, *kinds: SignalKind) -> Signal | None:
        """The first signal of these kinds. The exception's come before the log's."""
        return next((signal for signal in self.signals if signal.kind in kinds), None)

    @property
    def on_host(self) -> bool:
        """Whether it was RAM that ran out."""
        if self.plan:
            return self.plan.platform != "gpu"
        first = self.signal("host-full", "pinned-host-full", "pool-full", "driver-full")
        return first is not None and first.kind in ("host-full", "pinned-host-full")

    @property
    def gpus_in_use(self) -> tuple[Gpu, ...]:
        return tuple(gpu for gpu in self.gpus if gpu.pool and gpu.pool.peak)

    @property
    def first_gpu(self) -> Gpu | None:
        """The one that a call is planned for."""
        return next(iter(self.gpus_in_use or self.gpus), None)

    @property
    def gpu(self) -> Gpu | None:
        """The GPU that failed: the one the messages name, else the fullest that JAX uses."""
        named = next((signal.device for signal in self.signals if signal.device is not None), None)
        if named is not None:
            return next((gpu for gpu in self.gpus if gpu.ordinal == named), None)
        if self.signal("pool-full") and self.gpus_in_use:
            return max(self.gpus_in_use, key=lambda gpu: gpu.pool.peak if gpu.pool else 0)
        candidates = self.gpus_in_use or self.gpus
        return min(candidates, key=lambda gpu: math.inf if gpu.free is None else gpu.free, default=None)


def from_json(kind: type[T], data: Any) -> T:
    """The inverse of `dataclasses.asdict`. Missing keys take their defaults."""
    return typing.cast(T, _rebuild(kind, data))


def _rebuild(kind: Any, data: Any) -> Any:
    if data is None:
        return None
    if isinstance(kind, types.UnionType):
        return _rebuild(typing.get_args(kind)[0], data)
    if typing.get_origin(kind) is tuple:
        return tuple(_rebuild(typing.get_args(kind)[0], item) for item in data)
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(**{f.name: _rebuild(f.type, data[f.name]) for f in fields(kind) if f.name in data})
    return data
