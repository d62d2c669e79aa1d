"""Turns what a check knows into the Evidence of the failure to come, for the ordinary causes to explain."""

from dataclasses import replace

from convmagic import settings
from convmagic.causes.budget import CONTEXT, LEAST_ROOM
from convmagic.evidence import Evidence, Gpu, Pool, Signal
from convmagic.units import GIB, MIB, size, sizes_apart

_BACK_OFF = 0.9  # XLA asks for this much of a refused pool, again and again
_SMALLEST_CONTEXT = 100 * MIB
# cuDNN, cuBLAS and cuSolver together, on top of a context.
_LIBRARY_ROOM = 200 * MIB


def projected(evidence: Evidence, gpu: Gpu) -> Gpu | None:
    """The GPU as it will be once JAX has taken its pool."""
    if not gpu.total or gpu.free is None:
        return None
    if gpu.pool and gpu.pool.size:
        return gpu
    fraction = settings.fraction(evidence.env)
    usable = gpu.total - (gpu.reserved or 0)
    limit = (gpu.pool and gpu.pool.limit) or int(usable * (fraction if fraction and 0 < fraction <= 1 else 0.75))
    has_context = gpu.own != 0
    measured = evidence.trial.overhead if evidence.trial else None
    context = 0 if has_context else measured or CONTEXT
    pool = limit if settings.preallocates(evidence.env) and settings.allocator(evidence.env) != "platform" else 0
    # The context is smaller when the pool is taken than after a conv, so a pool that leaves too little may be granted.
    while pool > max(gpu.free - (0 if has_context else max(context - _LIBRARY_ROOM, _SMALLEST_CONTEXT)), 0):
        pool = int(pool * _BACK_OFF)
    pool = min(pool, max(gpu.free - context, 0))
    own = None if gpu.own is None else gpu.own + pool + min(context, gpu.free)
    return replace(gpu, free=max(gpu.free - context - pool, 0), own=own, pool=Pool(0, 0, pool, limit))


def describe(evidence: Evidence, gpu: Gpu) -> str | None:
    future = projected(evidence, gpu)
    if future is None or future.pool is None or future.pool.size is None:
        return None
    if future is gpu:
        return f"JAX's pool holds {size(future.pool.size)}, and {size(gpu.free)} is free beside it."
    taken = (gpu.total or 0) - (gpu.reserved or 0) - (gpu.free or 0)
    beside = f" Others hold {size(taken)}." if taken > GIB else ""
    if not future.pool.size:
        return f"JAX takes memory as it needs it, and {size(future.free)} is there to take.{beside}"
    short = f" (it asks for {size(future.pool.limit)})" if future.pool.size < (future.pool.limit or 0) * 0.99 else ""
    return f"JAX's pool will take {size(future.pool.size)}{short} and leave {size(future.free)}.{beside}"


def failure_to_come(evidence: Evidence) -> Evidence | None:
    if evidence.plan:
        return _from_plan(evidence)
    if evidence.install and evidence.install.backends and "cuda" not in evidence.install.backends:
        return None
    # JAX computes on the first GPU unless it is told otherwise.
    for gpu in evidence.gpus_in_use or evidence.gpus[:1]:
        future = projected(evidence, gpu)
        if future is None or future.pool is None or future.free is None:
            continue
        crowded = (future.pool.size or 0) + future.free < min(2 * LEAST_ROOM, future.pool.limit or 0)
        if crowded or future.free < _LIBRARY_ROOM:
            signal = Signal("driver-full", describe(evidence, gpu) or "", device=gpu.ordinal, about="forecast")
            gpus = tuple(future if other is gpu else other for other in evidence.gpus)
            return replace(evidence, gpus=gpus, signals=(signal,))
    return None


def _from_plan(evidence: Evidence) -> Evidence | None:
    plan = evidence.plan
    if plan is None or plan.need is None or plan.available is None or plan.need <= plan.available:
        return None
    quote = "The call needs {}, and {} is available to it.".format(*sizes_apart(plan.need, plan.available))
    gpu = evidence.first_gpu
    if plan.platform != "gpu" or gpu is None:
        return replace(evidence, signals=(Signal("host-full", quote, plan.need, about="forecast"),))
    request = plan.need + plan.held - (gpu.pool.in_use if gpu.pool else 0)
    return replace(evidence, signals=(Signal("pool-full", quote, request, gpu.ordinal, about="forecast"),))
