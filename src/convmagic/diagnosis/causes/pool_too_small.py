"""The job fits the GPU but not the limit of its framework's pool."""

from convmagic.diagnosis import shared_fixes
from convmagic.diagnosis.causes import Stage, rule
from convmagic.diagnosis.shortage import OtherShortage, jax_shortage, other_shortage
from convmagic.model.evidence import Evidence
from convmagic.model.fix import Fix
from convmagic.model.messages import PoolFull
from convmagic.model.report import Finding
from convmagic.model.units import GIB, size

CAUSE = "pool-too-small"


@rule(Stage.FAILURE, 40)
def diagnose(evidence: Evidence) -> Finding | None:
    if other := other_shortage(evidence):
        return _in_other_framework(other) if other.where != "outside" and not other.is_crowded else None
    memory = jax_shortage(evidence)
    if memory is None or memory.shortage.where != "pool" or memory.leak or memory.old_traceback:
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
    no_pool, less = (
        [] if memory.ram else shared_fixes.no_pool(evidence),
        shared_fixes.shrink(evidence, memory.need, room),
    )
    return Finding(
        CAUSE,
        memory.doubt or f"{summary} {where} another {size(memory.reach - room)}.",
        memory.facts(),
        (
            *larger,
            *shared_fixes.delete_arrays(evidence.holders, memory.past_stop),
            *(less + no_pool if evidence.step else no_pool + less),  # fitting costs less time than no pool
        ),
        alternatives=("gpu-contention",) if unread else (),
        how_to_tell="If a larger pool fails too, another process holds the rest." if unread else None,
    )


def _in_other_framework(memory: OtherShortage) -> Finding | None:
    cap, usable, asked = memory.cap, memory.usable, size(memory.request)
    if memory.where == "workspace":
        title, change = "Raise the layer's workspace argument", f"It is in MB; give it over {asked}."
        fix = Fix("raise-workspace", title, change, "That much more memory.")
        return Finding(CAUSE, f"The conv needs {asked} of workspace, more than its limit.", memory.facts, (fix,))
    if memory.message.means(PoolFull.ARENA):
        summary = f"{memory.asked}, which is past its arena's limit."
    elif cap and (cap < usable * 0.7 and memory.need <= usable if usable else cap % GIB == 0):
        summary = f"{memory.asked}, and its pool is limited to {size(cap)}."
    else:
        return None
    fix = shared_fixes.raise_limit(memory.evidence)
    how = "If it also fails with no limit, the job is too big."
    return Finding(CAUSE, summary, memory.facts, (fix,), ("out-of-memory",), how)
