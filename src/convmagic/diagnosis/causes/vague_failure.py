"""A library failed in JAX without saying why, and memory was not read. The log's other messages rank the causes."""

from convmagic.diagnosis import builds, shared_fixes, weighing
from convmagic.diagnosis.causes import Rank, Stage
from convmagic.diagnosis.shortage import jax_shortage, where_short
from convmagic.model.evidence import Evidence
from convmagic.model.messages import BackendFailed, Circumstance, GpuError, PoolRefused
from convmagic.model.report import Finding

CAUSE = "headroom"  # or whichever of the others weighs most
RANK = Rank(Stage.FAILURE, 15)
_EXPLANATIONS = {
    weighing.MEMORY: "JAX's pool left it no memory",
    weighing.OTHERS: "another process or framework holds the memory",
    weighing.VERSIONS: "the CUDA libraries are not the versions that JAX was built for",
    weighing.DRIVER: "the driver is too old for the CUDA libraries",
}


def diagnose(evidence: Evidence) -> Finding | None:
    short = where_short(evidence)
    if short is None or short.where != "maybe-outside" or jax_shortage(evidence):
        return None
    if evidence.message(PoolRefused, BackendFailed, GpuError.BUSY, GpuError.REGROW):
        return None  # JAX did not get its pool, so someone else was there first
    first, second, third = weighing.suspects(evidence)
    fixes = {
        weighing.MEMORY: shared_fixes.room_without_readings(evidence),
        weighing.OTHERS: [shared_fixes.HIDE_GPU] if evidence.message(Circumstance.TENSORFLOW_HAS_GPU) else [],
        weighing.VERSIONS: [builds.compare_versions(evidence)],
    }
    return Finding(
        first,
        f"A GPU library failed without saying why. Most likely {_EXPLANATIONS[first]}. "
        f"Otherwise {_EXPLANATIONS[second]}, or {_EXPLANATIONS[third]}.",
        tuple(dict.fromkeys([short.fact, *weighing.deciding_messages(evidence)])),
        tuple(fixes.get(first, ())),
        alternatives=(second, third),
        how_to_tell="Run nvidia-smi while the failed process is alive. If plenty is free, it is not memory.",
    )
