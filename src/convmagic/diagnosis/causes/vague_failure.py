"""A library failed in JAX without saying why, and memory was not read. The log's other messages rank the causes."""

from collections import Counter

from convmagic.diagnosis import builds, shared_fixes
from convmagic.diagnosis.causes import Stage, rule
from convmagic.diagnosis.shortage import jax_shortage, where_short
from convmagic.model.evidence import Evidence
from convmagic.model.messages import BackendFailed, Circumstance, GpuError, LibraryFailed, Meaning, PoolRefused
from convmagic.model.report import Finding

MEMORY, OTHERS, VERSIONS, DRIVER = "headroom", "gpu-contention", "library-mismatch", "driver"
# What each message adds to each cause, for a library that failed in JAX without saying why. On a full GPU a library
# most often fails at work or with a telling status. One that does not start at all is more often the wrong one.
_LEANINGS: dict[Meaning, dict[str, int]] = {
    LibraryFailed.START: {VERSIONS: 4, MEMORY: 3, DRIVER: 2, OTHERS: 1},
    LibraryFailed.RUN: {MEMORY: 6, OTHERS: 5, VERSIONS: 2},
    Circumstance.STARVED: {MEMORY: 4, OTHERS: 5},
    Circumstance.NEVER_STARTED: {VERSIONS: 2, DRIVER: 3},
    Circumstance.DRIVER_BEHIND: {VERSIONS: 4, DRIVER: 5},
    Circumstance.DRIVER_DOUBTED: {DRIVER: 3},
    Circumstance.TENSORFLOW_HAS_GPU: {OTHERS: 9},
}
_EXPLANATIONS = {
    MEMORY: "JAX's pool left it no memory",
    OTHERS: "another process or framework holds the memory",
    VERSIONS: "the CUDA libraries are not the versions that JAX was built for",
    DRIVER: "the driver is too old for the CUDA libraries",
}


@rule(Stage.FAILURE, 15)
def diagnose(evidence: Evidence) -> Finding | None:
    short = where_short(evidence)
    if short is None or short.where != "maybe-outside" or jax_shortage(evidence):
        return None
    if evidence.message(PoolRefused, BackendFailed, GpuError.BUSY, GpuError.REGROW):
        return None  # JAX did not get its pool, so someone else was there first
    found = {meaning: message for meaning in _LEANINGS if (message := evidence.message(meaning))}
    weights = Counter({MEMORY: 0, OTHERS: 0, VERSIONS: 0})
    for meaning in found:
        weights.update(_LEANINGS[meaning])
    first, second, third = (cause for cause, _ in weights.most_common(3))
    fixes = {
        MEMORY: shared_fixes.room_without_readings(evidence),
        OTHERS: [shared_fixes.HIDE_GPU] if evidence.message(Circumstance.TENSORFLOW_HAS_GPU) else [],
        VERSIONS: [builds.compare_versions(evidence)],
    }
    return Finding(
        first,
        f"A GPU library failed without saying why. Most likely {_EXPLANATIONS[first]}. "
        f"Otherwise {_EXPLANATIONS[second]}, or {_EXPLANATIONS[third]}.",
        tuple(
            dict.fromkeys([short.fact, *(message.cited for message in found.values() if message.means(Circumstance))])
        ),
        tuple(fixes.get(first, ())),
        alternatives=(second, third),
        how_to_tell="Run nvidia-smi while the failed process is alive. If plenty is free, it is not memory.",
    )
