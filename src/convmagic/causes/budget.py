"""The arithmetic that the GPU memory causes share."""

import math
from dataclasses import dataclass
from typing import Literal

from convmagic import settings
from convmagic.causes.versions import numbers
from convmagic.evidence import Evidence, Gpu, Holder, Signal
from convmagic.units import GIB, MIB, plural, size, sizes_apart

# A CUDA context with cuDNN loaded, for when the driver does not say. Measured: 563 MiB on Hopper.
CONTEXT = 600 * MIB
# Enough outside the pool for the cuDNN, cuBLAS and cuSolver handles (195 MiB) and some kernel code.
LEAST_ROOM = 512 * MIB


@dataclass(frozen=True)
class Shortage:
    """Where memory ran out, by the messages alone."""

    where: Literal["pool", "outside", "maybe-outside"]
    signal: Signal

    @property
    def forecast(self) -> bool:
        return self.signal.about == "forecast"


def free_memory(evidence: Evidence) -> int | None:
    """The log's own reading is closer to the failure than ours."""
    logged = evidence.reading("free")
    return evidence.gpu.free if logged is None and evidence.gpu else logged


def pool_limit(evidence: Evidence, gpu: Gpu) -> int | None:
    """None if only the GPU limits it. From JAX 0.12.1 a pool with no fraction set may grow to fill it."""
    if numbers(evidence.jax_version) >= (0, 12, 1) and settings.fraction(evidence.env) is None:
        return None
    return gpu.pool.limit if gpu.pool else None


def shortage(evidence: Evidence) -> Shortage | None:
    if evidence.on_host or evidence.framework != "jax":
        return None
    first = evidence.signal("pool-full", "driver-full")
    if first and not first.in_error:
        first = evidence.signal("driver-full") or first
    if first:
        return Shortage("pool" if first.kind == "pool-full" else "outside", first)
    vague = evidence.signal("library-failed")
    if vague is None or evidence.broken_setup:
        return None
    free = free_memory(evidence)
    if free is None:
        return Shortage("maybe-outside", vague)
    # With memory to spare, a library's vague failure is not about memory.
    return Shortage("outside", vague) if free < LEAST_ROOM else None


@dataclass(frozen=True)
class Budget:
    """The failing GPU's memory at the failure."""

    evidence: Evidence
    shortage: Shortage
    gpu: Gpu
    usable: int  # what fractions are fractions of
    free: int

    @property
    def torch(self) -> int:
        return self.gpu.torch_reserved or 0

    @property
    def torch_cache(self) -> int:
        return self.torch - (self.gpu.torch_allocated or 0)

    @property
    def pool(self) -> int:
        """What JAX holds. Allocators that do not report it get this process's unexplained memory."""
        if self.gpu.pool and self.gpu.pool.size is not None:
            return self.gpu.pool.size
        return max((self.gpu.own or 0) - self.torch - CONTEXT, self.gpu.pool.in_use if self.gpu.pool else 0)

    @property
    def in_use(self) -> int:
        return self.gpu.pool.in_use if self.gpu.pool else self.pool

    @property
    def peak(self) -> int:
        return self.gpu.pool.peak if self.gpu.pool else self.pool

    @property
    def limit(self) -> int:
        return pool_limit(self.evidence, self.gpu) or self.usable

    @property
    def others(self) -> int:
        own = self.pool + self.torch + CONTEXT if self.gpu.own is None else self.gpu.own
        return max(self.usable - self.free - own, 0)

    @property
    def foreign(self) -> int:
        return self.others + self.torch

    @property
    def largest_pool(self) -> int:
        """The most that a pool could hold beside everything else now on the GPU."""
        return self.pool + self.free - LEAST_ROOM

    @property
    def comfortable_pool(self) -> int:
        return self.pool + self.free - min(max(GIB, self.usable // 40), (self.pool + self.free) // 2)

    @property
    def request(self) -> int:
        return self.shortage.signal.size or 0

    @property
    def least_need(self) -> int:
        """What the job needs for certain."""
        # An argument that came from the host is freed by the failure, before the pool is read.
        # One that is passed twice counts twice among the arguments, but not in the peak.
        resident = max(self.in_use, min(self.evidence.program_arguments or 0, self.peak))
        needs = [
            resident + max(self.request, self.evidence.program_bytes or 0),
            self.evidence.reading("program") or 0,
        ]
        if len(self.evidence.gpus_in_use) < 2:  # sharded convs have their global shapes
            needs += [conv.bytes for conv in self.evidence.convs if conv.failed]
        return max(needs)

    @property
    def need(self) -> int:
        """The failure frees arrays. If what is left does not explain it, the pool's peak does."""
        if self.shortage.forecast or self.least_need > min(self.limit, self.pool + self.free):
            return self.least_need
        return max(self.least_need, self.peak + self.request)

    @property
    def doubt(self) -> str | None:
        """The verdict on a call whose plan fits, and whose estimated scratch space only just does not."""
        plan = self.evidence.plan
        if not (plan and plan.planned and plan.need and plan.available):
            return None
        if not plan.planned <= plan.available < plan.need <= plan.available * 1.25:
            return None
        need, available = sizes_apart(plan.need, plan.available)
        return f"It may not fit: with room for scratch space the call needs about {need}, and {available} is available."

    def need_against(self, room: int) -> tuple[str, str]:
        """Both in words. A forecast's need includes an estimate of cuDNN's scratch space."""
        need, other = sizes_apart(self.need, room)
        return f"{'about' if self.shortage.forecast else 'at least'} {need}", other

    @property
    def recovers(self) -> bool:
        """Whether JAX can use memory that is freed now, with no restart."""
        env, version = self.evidence.env, numbers(self.evidence.jax_version)
        cut_short = (
            settings.preallocates(env) and settings.allocator(env) == "bfc" and 0 < self.pool < self.limit * 0.99
        )
        # Seen with JAX 0.11.2: XLA aborts the process when a preallocated pool that was cut short grows.
        aborts = cut_short and not (0,) < version < (0, 11)
        return not aborts and self.evidence.signal("backend-failed") is None

    @property
    def hoard(self) -> Holder | None:
        """A holder that gains an array each step, and so would fill a pool of any size."""
        for holder in self.evidence.holders:
            if holder.like_request >= 4 and holder.bytes > self.limit / 2:
                return holder
        return None

    @property
    def stale(self) -> Holder | None:
        """An old traceback, without which the job would have fitted."""
        for holder in self.evidence.holders:
            if holder.kind == "earlier-traceback" and self.need - holder.bytes <= self.pool < self.need:
                return holder
        return None

    def fraction(self, pool: int, at_least: int) -> str | None:
        """The shortest fraction that gives a pool between these sizes."""
        for digits in (2, 3, 4):
            value = math.floor(pool / self.usable * 10**digits) / 10**digits
            if 0 < value < 1 and value * self.usable >= at_least:
                return f"{value:.{digits}f}"
        return None

    def facts(self) -> tuple[str, ...]:
        name = f"GPU {self.gpu.ordinal}" + (f" ({self.gpu.name})" if self.gpu.name else "")
        facts = [
            self.shortage.signal.cited,
            f"{name} has {size(self.usable)} to give out; {size(self.free)} was free.",
        ]
        if self.shortage.forecast:
            del facts[1]
        elif self.gpu.pool:
            facts.append(
                f"JAX's pool held {size(self.pool)} of a possible {size(self.limit)}. "
                f"{size(self.in_use)} was in use, and {size(self.peak)} at its peak."
            )
        facts += [
            f"{holder.name} holds {size(holder.bytes)} in {plural(holder.count, 'array')}."
            for holder in self.evidence.holders
            if holder.bytes > self.usable / 20
        ]
        return tuple(facts)


def budget(evidence: Evidence) -> Budget | None:
    """None unless GPU memory ran out and the driver's readings are known."""
    short, gpu = shortage(evidence), evidence.gpu
    if short is None or gpu is None or not gpu.total or gpu.free is None:
        return None
    return Budget(evidence, short, gpu, gpu.total - (gpu.reserved or 0), gpu.free)
