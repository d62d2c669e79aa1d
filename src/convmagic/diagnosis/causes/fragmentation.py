"""The pool has the bytes, but not in one piece."""

from convmagic.diagnosis import shared_fixes
from convmagic.diagnosis.causes import Stage, rule
from convmagic.diagnosis.shortage import JaxShortage, OtherShortage, jax_shortage, other_shortage
from convmagic.model import settings
from convmagic.model.evidence import Evidence
from convmagic.model.fix import Env, Fix, SetVariables
from convmagic.model.messages import Detail
from convmagic.model.report import Finding
from convmagic.model.units import size, sizes_apart

CAUSE = "fragmentation"


@rule(Stage.FAILURE, 30)
def diagnose(evidence: Evidence) -> Finding | None:
    if other := other_shortage(evidence):
        return _in_other_framework(other) if other.where == "pool" and not other.is_crowded else None
    memory = jax_shortage(evidence)
    if memory is None or memory.shortage.where != "pool" or memory.shortage.foreseen or memory.gpu.pool is None:
        return None
    if not (memory.allocator.has_regions and memory.request) or memory.is_full or memory.leak:
        return None
    if memory.allocator.kind == "growing" and memory.in_use + memory.request > memory.first_region:
        return None  # a larger first region cures that
    largest, idle = memory.gpu.pool.largest_free, memory.idle or 0
    wanted = f"JAX needed {size(memory.request)} in one piece."
    if largest is not None and largest < memory.request <= idle:
        request, free, piece = sizes_apart(memory.request, idle, largest)
        summary = f"JAX needed {request} in one piece. Its pool had {free} free, but the largest piece was {piece}."
    elif memory.request <= (holes := _idle_at_the_failure(memory)):
        summary = f"{wanted} Its pool had about {size(holes)} free, but in smaller pieces."
    elif memory.peak + memory.request <= memory.pool:
        summary = f"{wanted} Its pool never had less than {size(memory.pool - memory.peak)} free, but not together."
    elif memory.allocator.kind == "on-demand" and memory.peak + memory.request <= memory.capacity:
        if memory.free is None and memory.request <= memory.limit - memory.pool:
            return None  # the pool was allowed another region, so the driver refused it
        summary = f"{wanted} Its pool had grown to {size(memory.pool)} in smaller pieces and could not add one."
    else:
        return None
    fixes = (
        *_one_piece(memory),
        _driver_pool(),
        *shared_fixes.no_pool(evidence),
    )
    return Finding(CAUSE, summary, memory.facts(), fixes)


def _idle_at_the_failure(memory: JaxShortage) -> int:
    """A lower bound of the pool's free bytes. Older JAX logs its pool as 100 marks, with `_` for a free one."""
    picture = memory.evidence.message(Detail.OCCUPANCY)
    return memory.pool * picture.values["map"].count("_") // 100 if picture else 0


def _one_piece(memory: JaxShortage) -> list[Fix]:
    if memory.allocator.kind != "on-demand":
        return []
    env: Env = {settings.PREALLOCATE: "true"}
    pool = min(memory.limit, memory.comfortable_pool)
    if pool < memory.limit:
        fraction = memory.fraction(pool, memory.least_need)
        if fraction is None:
            return []
        env |= shared_fixes.fraction_setting(memory.evidence, fraction)
        pool = memory.share(fraction)
    return [
        Fix(
            "preallocate",
            "with the pool in one piece",
            "With preallocation off, the pool grows in separate regions that never join.",
            f"Full speed. JAX takes {size(pool)} at its first allocation.",
            SetVariables(env),
            cheap=True,
        )
    ]


def _driver_pool() -> Fix:
    return Fix(
        "cuda-async",
        "with CUDA's own allocator",
        "The driver can join free pieces into one block, which JAX's pool cannot.",
        "JAX calls this allocator experimental.",
        SetVariables({settings.ALLOCATOR: "cuda_async"}),
    )


def _in_other_framework(memory: OtherShortage) -> Finding | None:
    idle, request = memory.idle or 0, memory.request
    in_pieces = idle >= request or (idle + (memory.free or 0) >= request * 1.25 and idle >= request / 2)
    if not (request and in_pieces and idle >= (memory.usable or 0) // 20):
        return None
    fixes = (shared_fixes.expandable_segments(memory.evidence), *shared_fixes.shrink(memory.evidence))
    return Finding(CAUSE, f"{memory.asked}. Its cache held {size(idle)} unused, but in pieces.", memory.facts, fixes)
