"""What a job that ran out of GPU memory needed, set against that GPU's memory."""

from dataclasses import dataclass
from typing import Literal

from convmagic.diagnosis.frameworks import traits
from convmagic.model.evidence import Evidence, Holder, LogMessage, Shortage
from convmagic.model.gpu_memory import CONTEXT, LEAST_ROOM, GpuMemory, gpu_memory
from convmagic.model.messages import (
    BackendFailed,
    Detail,
    DriverFull,
    GpuError,
    LibraryFailed,
    NoAlgorithm,
    PoolFull,
    PoolRefused,
    Workspace,
)
from convmagic.model.plan import NEAR_MISS
from convmagic.model.units import plural, release, size, sizes_apart

# Any pool has some holes, so one that is fuller than this is simply full: joining them would buy next to nothing.
_FULL = 0.95


def free_memory(evidence: Evidence) -> int | None:
    """The GPU's free memory. The log's figure comes first, since it is closer to the failure than ours."""
    logged = evidence.reading(Detail.FREE)
    return evidence.gpu.free if logged is None and evidence.gpu else logged


def where_short(evidence: Evidence) -> Shortage | None:
    """Where JAX ran out of GPU memory, judged by the messages alone or as a check foresees it."""
    if evidence.on_host or evidence.framework != "jax":
        return None
    if evidence.foreseen:
        return evidence.foreseen
    first = evidence.message(PoolFull, DriverFull)
    if first and not first.in_error:
        first = evidence.message(DriverFull) or first
    if first:
        return Shortage("pool" if first.means(PoolFull) else "outside", first.cited, first.size)
    vague = evidence.message(LibraryFailed)
    if vague is None or evidence.broken_setup:
        return None
    free = free_memory(evidence)
    if free is None:
        return Shortage("maybe-outside", vague.cited)
    # With memory to spare, a library's vague failure is not about memory.
    return Shortage("outside", vague.cited) if free < LEAST_ROOM else None


@dataclass(frozen=True)
class JaxShortage(GpuMemory):
    """The failing GPU's memory at the failure, with what the job asked of it."""

    in_use: int
    evidence: Evidence
    shortage: Shortage

    @property
    def request(self) -> int:
        return self.shortage.size or 0

    @property
    def least_need(self) -> int:
        """What the job needs for certain."""
        # An argument that came from the host is freed by the failure, before the pool is read.
        # One that is passed twice counts twice among the arguments, but not in the peak.
        resident = max(self.in_use, min(self.evidence.program_arguments or 0, self.peak))
        needs = [
            resident + max(self.request, self.evidence.program_bytes or 0),
            self.evidence.reading(Detail.PROGRAM) or 0,
        ]
        if len(self.evidence.gpus_in_use) < 2:  # sharded convs have their global shapes
            needs += [conv.bytes for conv in self.evidence.convs if conv.failed]
        return max(needs)

    @property
    def is_full(self) -> bool:
        """Whether what is certain explains the failure, however well the pool were packed."""
        room = min(self.limit, self.reach)
        return self.least_need > room or (not self.shortage.foreseen and self.in_use > room * _FULL)

    @property
    def need(self) -> int:
        """What the job needed. The failure frees arrays, so where the rest would fit, the pool's peak counts."""
        if self.shortage.foreseen or self.is_full or self._needs_one_region(self.in_use):
            return self.least_need
        return max(self.least_need, self.peak + self.request)

    @property
    def over_limit(self) -> bool:
        return self.need > self.limit or (not self.shortage.foreseen and self.in_use > self.limit * _FULL)

    @property
    def outgrows_regions(self) -> bool:
        """Whether the request fits neither a region that a growing pool has, nor a new one that it could add."""
        return self._needs_one_region(self.in_use if self.shortage.foreseen else self.peak)

    def _needs_one_region(self, held: int) -> bool:
        return self.allocator.kind == "growing" and self.request > self.room_beside(held)

    @property
    def stop(self) -> int:
        """The size of pool that the job is up against."""
        return min(self.pool, self.first_region) if self.outgrows_regions and not self.over_limit else self.limit

    @property
    def past_stop(self) -> int:
        """How much more than that pool it takes. If the need only all but fills it, the request."""
        return self.need - self.stop if self.need > self.stop else self.request

    @property
    def doubt(self) -> str | None:
        """The verdict on a call whose plan fits, and whose estimated scratch space only just does not."""
        plan = self.evidence.plan
        if not (self.shortage.foreseen and plan and plan.planned and plan.need and plan.available):
            return None
        if not plan.planned <= plan.available < plan.need <= plan.available * NEAR_MISS:
            return None
        need, available = sizes_apart(plan.need, plan.available)
        return f"It may not fit: with room for scratch space the call needs about {need}, and {available} is available."

    def need_against(self, room: int) -> tuple[str, str]:
        """The need and the room in words. A forecast says "about", since it estimates cuDNN's scratch space."""
        need, other = sizes_apart(self.need, room)
        return f"{'about' if self.shortage.foreseen else 'at least'} {need}", other

    @property
    def cut_short(self) -> bool:
        """Whether the driver gave JAX less than it asked for up front."""
        return self.allocator.has_regions and 0 < self.pool < self.first_region * 0.99

    @property
    def recovers(self) -> bool:
        """Whether JAX can use memory that is freed now, with no restart."""
        # Seen with JAX 0.11.2: XLA aborts the process when a preallocated pool that was cut short grows.
        aborts = self.cut_short and not (0,) < release(self.evidence.jax_version) < (0, 11)
        return not aborts and self.evidence.origin != "crash" and self.evidence.message(BackendFailed) is None

    @property
    def leak(self) -> Holder | None:
        """A holder that gains an array each step, and so would fill a pool of any size."""
        for holder in self.evidence.holders:
            if holder.repeats and holder.bytes > max(min(self.limit, self.reach) / 2, self.limit / 8):
                return holder
        return None

    @property
    def old_traceback(self) -> Holder | None:
        """An old traceback, without which the job would have fitted."""
        for holder in self.evidence.holders:
            if holder.kind == "earlier-traceback" and self.need - holder.bytes <= self.pool < self.need:
                return holder
        return None

    def facts(self) -> tuple[str, ...]:
        name = f"GPU {self.gpu.ordinal}" + (f" ({self.gpu.name})" if self.gpu.name else "")
        facts = [self.shortage.fact]
        if self.free is None:
            facts.append(f"The driver gave no reading for {name}, so only JAX's own figures are known.")
        elif not self.shortage.foreseen:
            facts.append(f"{name} has {size(self.usable)} to give out; {size(self.free)} was free.")
        if self.gpu.pool and not self.shortage.foreseen:
            facts.append(
                f"JAX's pool held {size(self.pool)} of a possible {size(self.limit)}. "
                f"{size(self.in_use)} was in use, and {size(self.peak)} at its peak."
            )
        facts += [
            f"{holder.name} holds {size(holder.bytes)} in {plural(holder.count, 'array')}."
            for holder in self.evidence.holders
            if holder.bytes > (self.usable or self.limit) / 20
        ]
        return tuple(facts)


def jax_shortage(evidence: Evidence) -> JaxShortage | None:
    """None unless GPU memory ran out, and there are readings of the place where it did."""
    short = where_short(evidence)
    if short is None or evidence.gpu is None:
        return None
    memory = gpu_memory(evidence, evidence.gpu)
    known = memory.usable and memory.free is not None
    if not (known or (short.where == "pool" and memory.gpu.pool and memory.limit)):
        return None
    return JaxShortage(**vars(memory), evidence=evidence, shortage=short)


@dataclass(frozen=True)
class OtherShortage(GpuMemory):
    evidence: Evidence
    where: Literal["start", "workspace", "pool", "outside"]
    message: LogMessage

    @property
    def name(self) -> str:
        return traits(self.evidence).name

    @property
    def facts(self) -> tuple[str, ...]:
        return (self.message.cited,)

    @property
    def request(self) -> int:
        return self.message.size or 0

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
        """Whether the readings say how much the framework took. A container hides which process is ours."""
        known = self.in_use is not None or self.foreign > (self.usable or 0) / 2
        return bool(self.evidence.gpu and self.free is not None and known)

    @property
    def has_idle_cache(self) -> bool:
        return traits(self.evidence).has_cache and (self.idle or 0) >= LEAST_ROOM

    @property
    def is_crowded(self) -> bool:
        """Whether others hold the memory that it lacked."""
        if self.where == "pool" and self.usable:
            had_room = (self.free or 0) > self.request + LEAST_ROOM  # so a limit of its own refused it
            return (
                self.foreign > max(self.usable // 4, LEAST_ROOM) and self.need <= self.usable - CONTEXT and not had_room
            )
        if self.where == "outside" and self.is_measured and not self.has_idle_cache:
            return self.foreign > max(self.in_use or 0, LEAST_ROOM)
        return self.where == "start"


def other_shortage(evidence: Evidence) -> OtherShortage | None:
    full = evidence.message(PoolFull)
    if evidence.framework == "jax" or evidence.message(GpuError.BUSY) or (evidence.broken_setup and not full):
        return None
    memory = gpu_memory(evidence, evidence.gpu)
    free, total = evidence.reading(Detail.FREE_AT_START), evidence.reading(Detail.TOTAL)
    half_taken = free is not None and total is not None and free <= total / 2
    outside = evidence.message(DriverFull) or evidence.message(LibraryFailed, NoAlgorithm, PoolRefused)
    where: Literal["start", "workspace", "pool", "outside"]
    if message := evidence.message(Workspace.MINIMUM):
        where = "workspace"
    elif half_taken and (message := evidence.message(PoolFull, DriverFull, LibraryFailed, NoAlgorithm, PoolRefused)):
        where = "start"
    elif message := full:
        where = "pool"
    elif (message := outside) and not message.means(PoolRefused) and (memory.free or 0) < LEAST_ROOM:
        if message.means(NoAlgorithm.EITHER) and memory.free is None:
            return None
        where = "outside"
    else:
        return None
    return OtherShortage(**vars(memory), evidence=evidence, where=where, message=message)
