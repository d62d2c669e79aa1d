"""The job fits the GPU but not the limit of JAX's pool."""

from convmagic import settings
from convmagic.causes import remedies
from convmagic.causes.budget import budget
from convmagic.evidence import Evidence
from convmagic.report import Finding
from convmagic.units import size

CAUSE = "pool-too-small"


def diagnose(evidence: Evidence) -> Finding | None:
    memory = budget(evidence)
    if memory is None or memory.shortage.where != "pool" or memory.hoard or memory.stale:
        return None
    if not memory.limit < memory.need <= memory.largest_pool:
        return None
    need, limit = memory.need_against(memory.limit)
    return Finding(
        CAUSE,
        memory.doubt
        or f"The job needs {need}, but JAX's pool stops at {limit}. "
        f"The GPU has another {size(memory.pool + memory.free - memory.limit)}.",
        memory.facts(),
        (
            *remedies.larger_pool(memory),
            *remedies.release(evidence.holders, memory.need - memory.limit),
            *(remedies.no_pool(evidence) if settings.allocator(evidence.env) == "bfc" else ()),
            *remedies.shrink(evidence, memory.need, memory.limit),
        ),
    )
