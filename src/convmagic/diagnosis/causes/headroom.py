"""The framework's own pool leaves no memory outside it for cuDNN, cuBLAS or kernel code."""

from convmagic.diagnosis import shared_fixes
from convmagic.diagnosis.causes import Stage, rule
from convmagic.diagnosis.frameworks import traits
from convmagic.diagnosis.shortage import JaxShortage, OtherShortage, jax_shortage, other_shortage, where_short
from convmagic.model import settings
from convmagic.model.evidence import Evidence, Shortage
from convmagic.model.fix import Fix, SetVariables
from convmagic.model.gpu_memory import LEAST_ROOM
from convmagic.model.messages import (
    BackendFailed,
    Circumstance,
    DriverFull,
    GpuError,
    LibraryFailed,
    NoAlgorithm,
    PoolRefused,
)
from convmagic.model.report import Finding
from convmagic.model.units import size

CAUSE = "headroom"
_HOW_TO_TELL = {
    "out-of-memory": "If a smaller pool runs out in its turn, the job is too big.",
    "gpu-contention": "If a smaller pool runs out in its turn, the job needs what the others hold.",
}


@rule(Stage.FAILURE, 20)
def diagnose(evidence: Evidence) -> Finding | None:
    if other := other_shortage(evidence):
        return _in_other_framework(other) if other.where == "outside" and not other.is_crowded else None
    short, memory = where_short(evidence), jax_shortage(evidence)
    if short is None or short.where == "pool":
        return None
    if memory is None:
        return _from_log(evidence, short)
    never_used = memory.pool - memory.peak >= LEAST_ROOM
    # The peak counts autotuning's optional scratch space, so a pool that is idle now may be enough.
    idle_now = (memory.idle or 0) >= LEAST_ROOM and memory.foreign < LEAST_ROOM
    if short.foreseen and memory.reach < 2 * LEAST_ROOM:
        return None  # no pool of any size would leave room to train in
    if (memory.free or 0) >= LEAST_ROOM or memory.ram or not (never_used or idle_now):
        return None
    to_come = short.foreseen and not memory.peak
    took, left = ("will take", "leave") if to_come else ("took", "left")
    free = size(memory.free) if memory.free or not short.foreseen else "next to nothing"
    summary = f"JAX's pool {took} {size(memory.pool)} and {left} {free}. cuDNN needs room outside the pool."
    doubt, stop = (None if never_used else "out-of-memory"), []
    if memory.others > memory.pool:
        by_name = any(process.notebook for process in memory.gpu.others)
        summary += f" {shared_fixes.who_holds(memory)}." if by_name else f" Other processes hold {size(memory.others)}."
        then = "Then check again." if to_come else f"Then {memory.evidence.anew}."
        doubt, stop = "gpu-contention", [shared_fixes.stop(memory.gpu.others, memory.others // 2, then)]
    return Finding(
        CAUSE,
        summary,
        memory.facts(),
        (
            *shared_fixes.free_torch_cache(memory, LEAST_ROOM),
            *_smaller_pool(memory, memory.peak if never_used else memory.in_use),
            *shared_fixes.grow_on_demand(evidence),
            *shared_fixes.free_gpu(memory, memory.peak),
            *stop,
            *shared_fixes.no_pool(evidence),
            *_no_autotuning(evidence),
        ),
        alternatives=(doubt,) if doubt else (),
        how_to_tell=doubt and _HOW_TO_TELL[doubt],
    )


def _summary_without_readings(name: str, certain: bool) -> str:
    what = "The GPU had no memory left" if certain else "A GPU library failed, as it does with no memory"
    return f"{what} outside {name}'s pool. Either the pool took it, or another process did."


def _from_log(evidence: Evidence, short: Shortage) -> Finding | None:
    if evidence.message(PoolRefused, BackendFailed, GpuError.BUSY, GpuError.REGROW, Circumstance.TENSORFLOW_HAS_GPU):
        return None  # JAX did not get its pool, so someone else was there first
    summary = _summary_without_readings("JAX", certain=True)
    if evidence.message(DriverFull.ELSEWHERE):
        summary = (
            "A library found no GPU memory. If JAX runs beside it, its pool has taken 75%; else something else has."
        )
    return Finding(
        CAUSE,
        summary,
        (short.fact,),
        tuple(shared_fixes.room_without_readings(evidence)),
        alternatives=("gpu-contention", "out-of-memory")
        if evidence.message(DriverFull.ELSEWHERE)
        else ("gpu-contention",),
        how_to_tell="Run nvidia-smi while the failed process is alive, and see who holds the memory.",
    )


def _smaller_pool(memory: JaxShortage, needed: int) -> list[Fix]:
    target = min(max(memory.comfortable_pool, (needed + memory.largest_pool) // 2), memory.largest_pool)
    fraction = memory.fraction(target, needed)
    if fraction is None:
        return []
    pool = memory.share(fraction)
    return [
        Fix(
            "smaller-pool",
            "with a smaller pool",
            f"A pool of {size(pool)} leaves {size(memory.reach - pool)} for cuDNN.",
            f"Full speed. JAX can use at most {size(pool)}.",
            SetVariables(shared_fixes.fraction_setting(memory.evidence, fraction)),
            cheap=True,
        )
    ]


def _no_autotuning(evidence: Evidence) -> list[Fix]:
    if not any(attempt.cause == CAUSE and not attempt.overwritten for attempt in evidence.attempts):
        return []  # so slow that it is only worth showing once something better has failed
    return [
        Fix(
            "no-autotuning",
            "without autotuning",
            "XLA takes each conv's default algorithm instead of trying them out.",
            "A last resort: a small training step ran 290 times slower.",
            SetVariables({settings.XLA_FLAGS: "--xla_gpu_autotune_level=0"}),
        )
    ]


def _in_other_framework(memory: OtherShortage) -> Finding | None:
    evidence, framework = memory.evidence, traits(memory.evidence)
    make_room = (framework.make_room,) if framework.make_room else ()
    if not memory.is_measured:
        less = shared_fixes.shrink(evidence)
        # A framework with a cache empties it by itself before it gives up on an algorithm.
        wants_less = framework.has_cache and memory.message.means(NoAlgorithm)
        return Finding(
            CAUSE,
            _summary_without_readings(memory.name, certain=memory.message.means(DriverFull)),
            memory.facts,
            (*less, *make_room)
            if wants_less
            else (*make_room, shared_fixes.find_others("See who else is there."), *less),
            ("gpu-contention", "library-mismatch" if memory.message.means(LibraryFailed) else "out-of-memory"),
            "Run nvidia-smi while the failed process is alive, and see who holds the memory.",
        )
    if memory.has_idle_cache:
        took = f"{memory.name}'s cache took {size(memory.idle)} and left {size(memory.free)}."
        fixes = tuple(shared_fixes.torch_cache_fixes(memory.idle or 0))
        return Finding(CAUSE, f"{took} cuDNN needs room outside it.", memory.facts, fixes)
    return None if framework.has_cache else Finding(CAUSE, memory.left_cudnn, memory.facts, make_room)
