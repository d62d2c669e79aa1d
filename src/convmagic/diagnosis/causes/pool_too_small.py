"""The job fits the GPU but not the limit of JAX's pool."""

from convmagic.diagnosis import shared_fixes
from convmagic.diagnosis.shortage import budget
from convmagic.model.evidence import Evidence
from convmagic.model.report import Finding
from convmagic.model.units import size

CAUSE = "pool-too-small"


def diagnose(evidence: Evidence) -> Finding | None:
    memory = budget(evidence)
    if memory is None or memory.shortage.where != "pool" or memory.hoard or memory.stale:
        return None
    if not (memory.over_limit or memory.outgrows_regions) or not (larger := shared_fixes.larger_pool(memory)):
        return None
    unread = not memory.is_attributed
    if unread and memory.cut_short:
        return None  # the driver has refused a smaller pool than that
    room = memory.stop
    need, stop = memory.need_against(room)
    if memory.over_limit:
        joint = "but JAX's pool stops at" if memory.need > room else "which all but fills JAX's pool of"
        summary = f"The job needs {need}, {joint} {stop}."
    else:
        summary = (
            f"The job needs {need}, {size(memory.request)} of it in one piece. "
            f"JAX's pool of {stop} can only add separate pieces."
        )
    where = "The GPU and RAM have" if memory.ram else "The GPU may have" if unread else "The GPU has"
    return Finding(
        CAUSE,
        memory.doubt or f"{summary} {where} another {size(memory.reach - room)}.",
        memory.facts(),
        (
            *larger,
            *shared_fixes.release(evidence.holders, memory.past_stop),
            *(shared_fixes.no_pool(evidence) if not memory.ram else ()),
            *shared_fixes.shrink(evidence, memory.need, room),
        ),
        alternatives=("gpu-contention",) if unread else (),
        how_to_tell="If a larger pool fails too, another process holds the rest." if unread else None,
    )
