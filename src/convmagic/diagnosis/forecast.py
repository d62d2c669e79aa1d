"""Turns what a check knows into the Evidence of the failure to come, for the ordinary causes to explain."""

from dataclasses import replace

from convmagic.model.evidence import Evidence, Gpu, Shortage
from convmagic.model.gpu_memory import LEAST_ROOM, LIBRARIES, gpu_memory, once_started
from convmagic.model.units import GIB, size, sizes_apart


def describe(evidence: Evidence, gpu: Gpu) -> str | None:
    now, future = gpu_memory(evidence, gpu), gpu_memory(evidence, once_started(evidence, gpu))
    if future.gpu.pool is None:
        return None
    if future.gpu is gpu:
        beside = "the driver gives no reading of what is free" if now.free is None else f"{size(now.free)} is free"
        return f"JAX's pool holds {size(now.pool)}, and {beside} beside it."
    taken = (now.usable or 0) - (now.free or 0)
    beside = f" Others hold {size(taken)}." if taken > GIB else ""
    if not future.first_region:
        return f"JAX takes memory as it needs it, and {size(future.free)} is there to take.{beside}"
    short = f" (it asks for {size(future.first_region)})" if future.pool < future.first_region * 0.99 else ""
    grows = " It grows from there if it has to." if future.allocator.kind in ("growing", "cuda_async") else ""
    return f"JAX's pool will take {size(future.pool)}{short} and leave {size(future.free)}.{grows}{beside}"


def failure_to_come(evidence: Evidence) -> Evidence | None:
    if evidence.plan:
        return _from_plan(evidence)
    if evidence.install and evidence.install.backends and "cuda" not in evidence.install.backends:
        return None
    # JAX computes on the first GPU unless it is told otherwise.
    for gpu in evidence.gpus_in_use or evidence.gpus[:1]:
        future = gpu_memory(evidence, once_started(evidence, gpu))
        if future.free is not None and (
            future.pool + future.free < min(2 * LEAST_ROOM, future.limit) or future.free < LIBRARIES
        ):
            shortage = Shortage("outside", describe(evidence, gpu) or "", device=gpu.ordinal, foreseen=True)
            return replace(_started(evidence, gpu), messages=(), foreseen=shortage)
    return None


def _from_plan(evidence: Evidence) -> Evidence | None:
    plan = evidence.plan
    if plan is None or plan.need is None or plan.available is None or plan.need <= plan.available:
        return None
    fact = "The call needs {}, and {} is available to it.".format(*sizes_apart(plan.need, plan.available))
    gpu = evidence.first_gpu
    if plan.platform != "gpu" or gpu is None:
        return replace(evidence, messages=(), foreseen=Shortage("ram", fact, plan.need, foreseen=True))
    request = plan.need + plan.held - (gpu.pool.in_use if gpu.pool else 0)
    shortage = Shortage("pool", fact, request, gpu.ordinal, foreseen=True)
    return replace(_started(evidence, gpu), messages=(), foreseen=shortage)


def _started(evidence: Evidence, gpu: Gpu) -> Evidence:
    future = once_started(evidence, gpu)
    return replace(evidence, gpus=tuple(future if other is gpu else other for other in evidence.gpus))
