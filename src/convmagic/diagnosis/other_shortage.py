"""What a framework other than JAX lacked. Its pool is known mostly from the figures in its own messages."""

from dataclasses import dataclass
from typing import Literal

from convmagic.diagnosis.frameworks import traits
from convmagic.model.evidence import Evidence, Signal
from convmagic.model.gpu_memory import CONTEXT, LEAST_ROOM, GpuMemory, gpu_memory
from convmagic.model.messages import (
    DriverFull,
    GpuError,
    LibraryFailed,
    NoAlgorithm,
    PoolFull,
    PoolRefused,
    Reading,
    Workspace,
)
from convmagic.model.units import size


@dataclass(frozen=True)
class OtherShortage(GpuMemory):
    evidence: Evidence
    where: Literal["start", "workspace", "pool", "outside"]
    signal: Signal

    @property
    def name(self) -> str:
        return traits(self.evidence).name

    @property
    def facts(self) -> tuple[str, ...]:
        return (self.signal.cited,)

    @property
    def request(self) -> int:
        return self.signal.size or 0

    @property
    def need(self) -> int:
        return (self.in_use or 0) + self.request

    @property
    def asked(self) -> str:
        return f"{self.name} " + (f"asked for {size(self.request)} more" if self.request else "ran out of GPU memory")

    @property
    def left_cudnn(self) -> str:
        return f"{self.name} took {size(self.in_use)} and left cuDNN {size(self.free)}."

    @property
    def is_measured(self) -> bool:
        """A container hides which process is ours, and so how much the framework took."""
        known = self.in_use is not None or self.foreign > (self.usable or 0) / 2
        return bool(self.evidence.gpu and self.free is not None and known)

    @property
    def has_idle_cache(self) -> bool:
        return traits(self.evidence).has_cache and (self.idle or 0) >= LEAST_ROOM

    @property
    def is_crowded(self) -> bool:
        """Whether others hold the memory that it lacked."""
        if self.where == "pool" and self.usable:
            return self.foreign > max(self.usable // 4, LEAST_ROOM) and self.need <= self.usable - CONTEXT
        if self.where == "outside" and self.is_measured and not self.has_idle_cache:
            return self.foreign > max(self.in_use or 0, LEAST_ROOM)
        return self.where == "start"


def other_shortage(evidence: Evidence) -> OtherShortage | None:
    full = evidence.signal(PoolFull)
    if evidence.framework == "jax" or evidence.signal(GpuError.BUSY) or (evidence.broken_setup and not full):
        return None
    memory = gpu_memory(evidence, evidence.gpu)
    free, total = evidence.reading(Reading.FREE_AT_START), evidence.reading(Reading.TOTAL)
    half_taken = free is not None and total is not None and free <= total / 2
    outside = evidence.signal(DriverFull) or evidence.signal(LibraryFailed, NoAlgorithm, PoolRefused)
    where: Literal["start", "workspace", "pool", "outside"]
    if signal := evidence.signal(Workspace.MINIMUM):
        where = "workspace"
    elif half_taken and (signal := evidence.signal(PoolFull, DriverFull, LibraryFailed, NoAlgorithm, PoolRefused)):
        where = "start"
    elif signal := full:
        where = "pool"
    elif (signal := outside) and not signal.means(PoolRefused) and (memory.free or 0) < LEAST_ROOM:
        if signal.means(NoAlgorithm.EITHER) and memory.free is None:
            return None
        where = "outside"
    else:
        return None
    return OtherShortage(**vars(memory), evidence=evidence, where=where, signal=signal)
