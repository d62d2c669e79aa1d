"""What is known about one failure or check: frozen, JSON-safe data. Sizes are bytes, and None is unknown."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from convmagic.model import settings
from convmagic.model.convs import Conv, ConvKind, Place, Shape, Tensor
from convmagic.model.endings import Ending, Sequel
from convmagic.model.fix import Launch
from convmagic.model.history import History
from convmagic.model.messages import (
    Circumstance,
    Detail,
    DriverFull,
    HostFull,
    Meaning,
    PinnedHostFull,
    PoolFull,
    SetupFault,
)
from convmagic.model.plan import Batch, Plan, Share
from convmagic.model.readings import CudnnCopy, Gpu, Holder, HostMemory, Install, Pool, Process, Shortage, Trial
from convmagic.shapes.mismatch import Mismatch

__all__ = [
    "Assignment",
    "Attempt",
    "Batch",
    "Conv",
    "ConvKind",
    "CudnnCopy",
    "Evidence",
    "Framework",
    "Gpu",
    "Holder",
    "HostMemory",
    "Install",
    "LogMessage",
    "Place",
    "Plan",
    "Pool",
    "Process",
    "Shape",
    "Share",
    "Shortage",
    "Tensor",
    "Trial",
]  # fmt: skip

Framework = Literal["jax", "torch", "tensorflow", "mxnet", "julia", "onnxruntime"]
Site = Literal["container", "batch-job"]


@dataclass(frozen=True)
class LogMessage:
    """A message of the table, as it was found in a log or an error."""

    meaning: Meaning
    quote: str
    size: int | None = None
    device: int | None = None
    in_error: bool = False
    values: dict[str, str] = field(default_factory=dict)
    is_reading: bool = False  # convmagic saw it happen, and no log says so

    @property
    def cited(self) -> str:
        return f"The log says: {self.quote}" if self.meaning.rows and not self.is_reading else self.quote

    def means(self, *wanted: Meaning | type[Meaning]) -> bool:
        """Whether it has one of these meanings, or any meaning of one of these families."""
        return any(
            self.meaning is meaning or (isinstance(meaning, type) and isinstance(self.meaning, meaning))
            for meaning in wanted
        )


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
    origin: Literal["live", "warning", "check", "log", "crash", "recording", "watch"] = "log"
    framework: Framework = "jax"
    is_named: bool = True  # else nothing in the log names a framework, and `framework` only picks the rules
    on_windows: bool = False
    time: str | None = None
    error: str | None = None
    place: Place | None = None
    messages: tuple[LogMessage, ...] = ()
    endings: tuple[Ending, ...] = ()  # of the jobs in a log
    sequel: Sequel | None = None
    foreseen: Shortage | None = None  # what a check expects, in place of a failure's messages
    convs: tuple[Conv, ...] = ()
    program_bytes: int | None = None  # what the failed program allocates beyond its arguments
    program_arguments: int | None = None
    gpus: tuple[Gpu, ...] = ()
    host: HostMemory | None = None
    site: Site | None = None
    holders: tuple[Holder, ...] = ()
    history: History | None = None  # of the GPU that failed, or that is watched
    failed_results: tuple[str, ...] = ()  # variables that hold the results of a failed computation
    env: dict[str, str] = field(default_factory=dict)
    assignments: tuple[Assignment, ...] = ()
    attempts: tuple[Attempt, ...] = ()
    jax_version: str | None = None
    install: Install | None = None
    trial: Trial | None = None
    plan: Plan | None = None
    call: str | None = None  # the failed call, as %convcheck would take it
    step: str | None = None  # the name of the failed jitted call, if it can be fitted; or the checked one's variable
    gaps: tuple[str, ...] = ()  # what could not be read, and what follows from that
    read_since: tuple[str, ...] = ()  # after a crash, the variables that the new kernel has read already
    mismatch: Mismatch | None = None
    launch: Launch | None = None  # of a program, or of a cell's shell command

    @property
    def here(self) -> bool:
        """Whether it has this machine's own readings."""
        return self.origin in ("live", "warning", "check", "crash", "watch")

    @property
    def has_buttons(self) -> bool:
        """Whether this notebook can apply its fixes."""
        return self.launch.in_notebook if self.launch else self.here

    @property
    def anew(self) -> str:
        """The words that tell the user to start a new process."""
        return "restart the kernel" if self.here and not self.launch else "run it again"

    @property
    def runs_in(self) -> Site | None:
        """A container or a batch job, if that is known. There the user cannot change the machine."""
        if self.site or self.message(Circumstance.CONTAINER):
            return self.site or "container"
        return "batch-job" if self.message(Circumstance.BATCH_JOB) else None

    def still_unread(self, variables: Collection[str]) -> bool:
        """Whether nothing has read these variables yet, so that setting them takes no restart."""
        if self.origin == "crash":
            return settings.unread(variables, self.read_since)
        return self.origin == "check" and self.install is not None and settings.unread(variables, self.install.fixed)

    @property
    def last_error(self) -> str | None:
        """The exception that a log's job ended with."""
        raised = (ending.line for ending in reversed(self.endings) if ending.how == "exception")
        return None if self.sequel == "recovered" else next(raised, None)

    @property
    def broken_setup(self) -> LogMessage | None:
        return self.message(SetupFault)

    def message(self, *wanted: Meaning | type[Meaning]) -> LogMessage | None:
        """The first message with one of these meanings. Those in the exception come before those in the log."""
        return next((message for message in self.messages if message.means(*wanted)), None)

    def reading(self, meaning: Detail) -> int | None:
        return message.size if (message := self.message(meaning)) else None

    @property
    def on_host(self) -> bool:
        """Whether it was RAM that ran out."""
        if self.plan and self.origin == "check":
            return self.plan.platform != "gpu"
        first = self.message(HostFull, PinnedHostFull, PoolFull, DriverFull)
        return first is not None and first.means(HostFull, PinnedHostFull)

    @property
    def gpus_in_use(self) -> tuple[Gpu, ...]:
        return tuple(gpu for gpu in self.gpus if gpu.pool and gpu.pool.peak)

    @property
    def first_gpu(self) -> Gpu | None:
        """The GPU that a call is planned for."""
        return next(iter(self.gpus_in_use or self.gpus), None)

    @property
    def gpu(self) -> Gpu | None:
        """The GPU that failed: the one the messages name, else the fullest that JAX uses."""
        devices = [self.foreseen.device] if self.foreseen else [message.device for message in self.messages]
        named = next((device for device in devices if device is not None), self.history and self.history.gpu)
        if named is not None:
            return next((gpu for gpu in self.gpus if gpu.ordinal == named), None)
        if self.message(PoolFull) and self.gpus_in_use:
            return max(self.gpus_in_use, key=lambda gpu: gpu.pool.peak if gpu.pool else 0)
        candidates = self.gpus_in_use or self.gpus
        return min(candidates, key=lambda gpu: math.inf if gpu.free is None else gpu.free, default=None)
