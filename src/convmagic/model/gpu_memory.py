"""One GPU's memory as one framework meets it: what there is, who holds it, and what that framework may still take.

A failure, a forecast and a call's plan all do their sums here.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from convmagic.model import settings
from convmagic.model.evidence import Evidence, Gpu, Pool
from convmagic.model.messages import Detail
from convmagic.model.units import GIB, MIB, release

AllocatorKind = Literal[
    "preallocated",  # one region, taken at the first allocation
    "growing",  # the same, and then further regions
    "on-demand",  # regions that double in size
    "unified",  # regions that may lie in RAM
    "cuda_async",  # the driver's own pool
    "vmm",  # no pool, but a cap
    "platform",  # neither
]

_DEFAULT_SHARE = 0.75
_GROWS_FROM = (0, 12, 1)
_POLICY = re.compile(rf"{settings.FRACTION_POLICY}=(\d*\.?\d+)(?:(\+)|-(\d*\.?\d+))?(?!\S)")
# A CUDA context with cuDNN loaded, for when the driver does not say. Measured: 563 MiB on Hopper.
CONTEXT = 600 * MIB
# What cuDNN, cuBLAS and cuSolver take together, on top of a context. Measured: 195 MiB on Hopper.
LIBRARIES = 200 * MIB
# Enough outside the pool for those and some kernel code.
LEAST_ROOM = 512 * MIB

_SMALLEST_CONTEXT = 100 * MIB
_BACK_OFF = 0.9  # XLA asks for this much of a refused pool, again and again
_SPARE_RAM = 0.8  # of what is available, for unified memory


@dataclass(frozen=True)
class Allocator:
    """Shares are of the GPU's memory, less what its driver reserves."""

    kind: AllocatorKind
    start: float  # taken up front
    cap: float | None  # None: only the GPU limits it
    set_by_flag: bool = False  # a flag overrides the fraction variables

    @property
    def has_regions(self) -> bool:
        """Whether its pool can fragment: free pieces never join across regions, or across an array."""
        return self.kind in ("preallocated", "growing", "on-demand", "unified")


def allocator_for(env: Mapping[str, str], jax_version: str | None) -> Allocator:
    name, up_front, fraction = settings.allocator(env), settings.preallocates(env), settings.fraction(env)
    share = fraction if fraction and 0 < fraction <= 1 else _DEFAULT_SHARE
    if name == "cuda_async":  # its bytes_limit is only how much the driver keeps for it when it is idle
        return Allocator("cuda_async", share if up_front else 0, None)
    if name == "vmm":
        return Allocator("vmm", 0, share)
    if name in ("platform", "address"):
        return Allocator("platform", 0, None)
    if settings.unified_memory(env):
        return Allocator("unified", 0, max(1.0, fraction or 1))

    cap, policy = share, None
    if release(jax_version) >= _GROWS_FROM:
        if policy := next(reversed(_POLICY.findall(env.get(settings.XLA_FLAGS, ""))), None):
            share, cap = float(policy[0]), 1 if policy[1] else float(policy[2] or policy[0])
        elif fraction is None:
            cap = 1
    if not up_front:
        return Allocator("on-demand", 0, share, bool(policy))
    return Allocator("growing" if cap > share else "preallocated", share, cap, bool(policy))


@dataclass(frozen=True)
class GpuMemory:
    """The pool is the memory that the framework's allocator holds. None is unknown."""

    gpu: Gpu
    allocator: Allocator  # JAX's
    usable: int | None  # what fractions are fractions of
    free: int | None
    in_use: int | None
    idle: int | None
    cap: int | None  # also None if only the GPU limits the pool
    siblings: int  # other frameworks in this process
    ram: int  # what the pool may take beyond the GPU

    @property
    def pool(self) -> int:
        return (self.in_use or 0) + (self.idle or 0)

    @property
    def peak(self) -> int:
        return self.gpu.pool.peak if self.gpu.pool else self.pool

    @property
    def first_region(self) -> int:
        """What JAX asks for up front."""
        asked = self.share(self.allocator.start)
        return self.cap or asked if self.allocator.kind == "preallocated" else asked

    @property
    def is_attributed(self) -> bool:
        """Whether the readings tell this process's memory from that of others."""
        return self.free is not None and (bool(self.gpu.own) or self.idle is not None)

    @property
    def others(self) -> int:
        """What other processes hold for certain."""
        if self.usable is None or self.free is None or not self.is_attributed:
            return sum(process.used or 0 for process in self.gpu.others if process.name)
        own = self.pool + self.siblings + CONTEXT if self.gpu.own is None else self.gpu.own
        return max(self.usable - self.free - own, 0)

    @property
    def foreign(self) -> int:
        return self.others + self.siblings

    @property
    def torch_cache(self) -> int:
        return (self.gpu.torch_reserved or 0) - (self.gpu.torch_allocated or 0)

    @property
    def reach(self) -> int:
        """The pool and all that is free. Where that is unknown, the most that it can be."""
        if not self.is_attributed or self.ram:
            return max((self.usable or 0) - CONTEXT - self.foreign + self.ram, self.pool)
        return self.pool + (self.free or 0)

    @property
    def limit(self) -> int:
        return self.cap or self.usable or self.reach

    @property
    def largest_pool(self) -> int:
        """The most that a pool could hold beside everything else now on the GPU."""
        return max(self.reach - LEAST_ROOM, 0)

    @property
    def comfortable_pool(self) -> int:
        return self.reach - min(max(GIB, (self.usable or 0) // 40), self.reach // 2)

    @property
    def capacity(self) -> int:
        """The most that this pool can hold, with its present settings."""
        return min(self.limit, max(self.largest_pool, self.pool))

    def room_beside(self, held: int) -> int:
        """The room for one program, whose temporaries are one block, while `held` bytes of other arrays stay."""
        if self.allocator.kind == "growing":
            known_piece = (self.gpu.pool and self.gpu.pool.largest_free) or 0
            inside = min(max(self.first_region - held, known_piece), self.pool - held)
            return max(inside, self.capacity - self.pool, 0)
        return max(self.capacity - held, 0)

    def fraction(self, pool: int, at_least: int) -> str | None:
        """The shortest fraction that gives a pool between these sizes."""
        # With unified memory, a fraction counts only above 1.
        low, high = (1, math.inf) if self.allocator.kind == "unified" else (0, 1)
        for digits in (2, 3, 4):
            value = math.floor(pool / self.usable * 10**digits) / 10**digits if self.usable else 0
            if low < value < high and self.share(value) >= at_least:
                return f"{value:.{digits}f}"
        return None

    def share(self, fraction: float | str) -> int:
        return int(float(fraction) * (self.usable or 0))


def gpu_memory(evidence: Evidence, gpu: Gpu | None) -> GpuMemory:
    """That GPU's memory as the failed framework sees it: from the readings, or else from the log's numbers."""
    gpu = gpu or Gpu(0)
    allocator = allocator_for(evidence.env, evidence.jax_version)
    usable = gpu.total - (gpu.reserved or 0) if gpu.total else evidence.reading(Detail.TOTAL)
    torch, logged_free = gpu.torch_reserved or 0, evidence.reading(Detail.FREE)
    if evidence.framework != "jax":
        jax = (_jax_pool(gpu) or gpu.pool.in_use) if gpu.pool else 0
        siblings = jax if evidence.framework == "torch" else jax + torch
        in_use, idle = _own_figures(evidence, gpu, siblings)
        # Its message is closer to the failure than our reading, since a failed call's tensors are freed.
        free = gpu.free if logged_free is None else logged_free
        return GpuMemory(gpu, allocator, usable, free, in_use, idle, evidence.reading(Detail.LIMIT), siblings, 0)

    cap = None
    if allocator.cap:
        cap = (gpu.pool and gpu.pool.limit) or int(allocator.cap * (usable or 0)) or None
        usable = usable or (cap and int(cap / allocator.cap))
    pool = _jax_pool(gpu)
    used = gpu.pool.in_use if gpu.pool else sum(holder.bytes for holder in evidence.holders) if pool is None else pool
    idle = None if pool is None else pool - used
    ram = int((evidence.host.available or 0) * _SPARE_RAM) if allocator.kind == "unified" and evidence.host else 0
    free = logged_free if gpu.free is None else gpu.free
    return GpuMemory(gpu, allocator, usable, free, used, idle, cap, torch, ram)


def once_started(evidence: Evidence, gpu: Gpu) -> Gpu:
    """The GPU as it will be once JAX has taken its pool. The same object if JAX has, or if that cannot be told."""
    now = gpu_memory(evidence, gpu)
    if now.free is None or not now.usable or (gpu.pool and gpu.pool.size != 0):
        return gpu
    has_context = gpu.own != 0
    context = 0 if has_context else (evidence.trial and evidence.trial.overhead) or CONTEXT
    # The context is smaller when the pool is taken than after a conv, so a pool that leaves too little may be granted.
    granted = max(now.free - (0 if has_context else max(context - LIBRARIES, _SMALLEST_CONTEXT)), 0)
    pool = now.first_region
    while pool > granted:
        pool = int(pool * _BACK_OFF)
    pool = min(pool, max(now.free - context, 0))
    own = None if gpu.own is None else gpu.own + pool + min(context, now.free)
    return replace(gpu, free=max(now.free - context - pool, 0), own=own, pool=Pool(0, 0, pool, now.cap))


def _jax_pool(gpu: Gpu) -> int | None:
    """The pool's size. Where the allocator does not report it, this process's unexplained memory stands in."""
    if gpu.pool and gpu.pool.size is not None:
        return gpu.pool.size
    if gpu.own is None:
        return None
    return max(gpu.own - (gpu.torch_reserved or 0) - CONTEXT, gpu.pool.in_use if gpu.pool else 0)


def _own_figures(evidence: Evidence, gpu: Gpu, siblings: int) -> tuple[int | None, int | None]:
    """(in use, idle) for a framework other than JAX."""
    in_use, idle = evidence.reading(Detail.ALLOCATED), evidence.reading(Detail.CACHED)
    if (reserved := evidence.reading(Detail.RESERVED)) and in_use is not None:
        idle = reserved - in_use
    if evidence.framework != "torch":
        return max(gpu.own - CONTEXT - siblings, 0) if gpu.own else in_use, idle
    if in_use is None and gpu.torch_reserved is not None:
        return gpu.torch_allocated, gpu.torch_reserved - (gpu.torch_allocated or 0)
    return in_use, idle
