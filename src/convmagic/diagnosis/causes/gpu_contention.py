"""Another process, or another framework in this one, holds the memory."""

from dataclasses import replace

from convmagic.diagnosis import forecast, shared_fixes
from convmagic.diagnosis.causes import Stage, rule
from convmagic.diagnosis.frameworks import EMPTY_CACHE
from convmagic.diagnosis.shortage import JaxShortage, OtherShortage, jax_shortage, other_shortage, where_short
from convmagic.model.evidence import Evidence
from convmagic.model.fix import Fix, ShowCode
from convmagic.model.gpu_memory import CONTEXT, LEAST_ROOM, gpu_memory, once_started
from convmagic.model.messages import BackendFailed, Circumstance, Detail, GpuError, PoolRefused
from convmagic.model.report import Finding
from convmagic.model.units import size

CAUSE = "gpu-contention"
_LITTLE = 0.28  # of the GPU. A neighbour with JAX's default pool leaves just under a quarter.


@rule(Stage.FAILURE, 50)
def diagnose(evidence: Evidence) -> Finding | None:
    if other := other_shortage(evidence):
        return _in_other_framework(other) if other.is_crowded else None
    memory = jax_shortage(evidence)
    if abort := evidence.message(GpuError.REGROW):
        summary = "Something else held the GPU when JAX took its pool, and XLA aborts when such a pool grows later."
        return Finding(CAUSE, summary, (abort.cited,), (shared_fixes.find_others("Then start JAX anew."),))
    if memory is None and (busy := evidence.message(GpuError.BUSY)):
        summary = "The GPU could not be opened. Another process has filled it, or holds it in exclusive mode."
        how = "If nvidia-smi shows no process on that GPU, or fails, the driver is at fault."
        return Finding(CAUSE, summary, (busy.cited,), (shared_fixes.find_others("Then run again."),), ("driver",), how)
    if memory is None:
        return _from_log(evidence)
    if memory.free is None:
        return _refused(memory)
    never_started = evidence.message(BackendFailed) is not None
    if memory.shortage.where == "pool":
        need, shortfall = memory.need, memory.need - memory.largest_pool
        left = "JAX needs {} and could get {}".format(*memory.need_against(memory.reach))
        if shortfall <= 0 and memory.free < memory.request:
            shortfall = memory.request - memory.free  # the pool could not grow by a whole region
        if shortfall <= 0 or memory.leak or memory.old_traceback:
            return None
    else:
        need, shortfall = memory.peak, LEAST_ROOM + (CONTEXT if never_started else 0) - memory.free
        left = f"The {size(memory.free)} left is too little for {'JAX to start' if never_started else 'cuDNN'}"
        if memory.shortage.foreseen:
            shortfall, left = (
                2 * LEAST_ROOM,
                f"That leaves JAX {size(memory.pool + memory.free)}, too little for a conv",
            )
        if shortfall <= 0:
            return _gone_since(memory)
    if memory.foreign < max(shortfall, LEAST_ROOM // 2):
        return None

    # Freed memory reaches a running JAX only if its pool may still grow by that much.
    at_once = memory.recovers and need <= memory.limit and memory.request <= memory.limit - memory.pool
    then = f"Then {evidence.anew}, so that JAX takes its pool anew."
    then = "Then run the cell again." if at_once and not evidence.launch else then
    if memory.shortage.foreseen and memory.shortage.where != "pool" and not memory.peak and not evidence.launch:
        at_once, then = True, "Then check again."
    facts = memory.facts()
    if evidence.origin == "crash":
        then = "Then run the notebook again."
    elif not memory.recovers and not never_started and not memory.shortage.foreseen:
        then += " Without that, this JAX can crash when its pool grows."
    if never_started:
        facts += ("Until the kernel restarts, JAX runs on the CPU without saying so.",)
    fixes = (
        *(shared_fixes.free_torch_cache(memory, shortfall) if at_once else ()),
        *shared_fixes.free_gpu(memory, need),
        *_stop_others(memory, shortfall, then),
        *_release_torch(memory, shortfall, then, at_once),
        *(shared_fixes.shrink(evidence, need, memory.largest_pool) if memory.shortage.where == "pool" else ()),
    )
    return Finding(CAUSE, f"{_holder(memory)} of the GPU's {size(memory.usable)}. {left}.", facts, fixes)


def _holder(memory: JaxShortage) -> str:
    if memory.siblings > memory.others:
        what = "PyTorch's cache" if memory.torch_cache > memory.siblings * 0.9 else "PyTorch"
        return f"{what} in this process holds {size(memory.siblings)}"
    return shared_fixes.who_holds(memory)


def _stop_others(memory: JaxShortage, shortfall: int, then: str) -> list[Fix]:
    if memory.others < LEAST_ROOM // 2 or (memory.others < shortfall <= memory.siblings):
        return []
    return [shared_fixes.stop(memory.gpu.others, min(shortfall, memory.others * 9 // 10), then)]


def _release_torch(memory: JaxShortage, shortfall: int, then: str, cache_offered: bool) -> list[Fix]:
    if memory.siblings < LEAST_ROOM // 2 or (memory.siblings < shortfall <= memory.others):
        return []
    if cache_offered and shared_fixes.free_torch_cache(memory, shortfall):
        return []
    if memory.torch_cache >= shortfall:
        change = f"Put these lines between PyTorch's work and JAX's. {then}"
        return [Fix("empty-cache-in-code", "Empty PyTorch's cache before JAX runs", change, action=EMPTY_CACHE)]
    return [
        Fix(
            "release-torch",
            "Release PyTorch's memory before JAX runs",
            f"Delete its models and tensors or move them to the CPU, and add these lines after that. {then}",
            "PyTorch has to load them again.",
            ShowCode("import gc, torch\ngc.collect()\ntorch.cuda.empty_cache()"),
        )
    ]


def _refused(memory: JaxShortage) -> Finding | None:
    """With no reading from the driver, the only sign of another process is a pool that stopped short."""
    if memory.cap is None or not memory.pool < memory.need <= memory.capacity or memory.leak or memory.old_traceback:
        return None
    return Finding(
        CAUSE,
        f"JAX's pool may take {size(memory.limit)}, but the driver refused it more than {size(memory.pool)}. "
        "Most likely another process holds the rest.",
        memory.facts(),
        (shared_fixes.find_others(f"Then {memory.evidence.anew}."),),
        alternatives=("out-of-memory",),
        how_to_tell="If it also fails with nothing else on the GPU, the job is too big.",
    )


def _gone_since(memory: JaxShortage) -> Finding:
    return Finding(
        CAUSE,
        f"The driver refused memory, yet {size(memory.free)} was free a moment later. "
        "Either another process held it briefly, or a library asked for more than that.",
        memory.facts(),
        (shared_fixes.find_others("See whether something else is using this GPU."),),
        alternatives=("headroom",),
        how_to_tell="Run it again. A passing neighbour will not fail it twice.",
    )


def _from_log(evidence: Evidence) -> Finding | None:
    short, refused = where_short(evidence), evidence.message(PoolRefused, BackendFailed)
    if short and (taken := evidence.message(Circumstance.TENSORFLOW_HAS_GPU)):
        summary = (
            "JAX ran out of memory on a GPU that TensorFlow had opened, and TensorFlow takes nearly all by default."
        )
        other = "out-of-memory" if short.where == "pool" else "headroom"
        how = "If it also fails with TensorFlow off the GPU, TensorFlow was not the cause."
        return Finding(CAUSE, summary, (taken.cited, short.fact), (shared_fixes.HIDE_GPU,), (other,), how)
    if short is None or refused is None or short.where == "pool":
        return None
    if short.where == "maybe-outside" and refused.means(BackendFailed):
        return None  # a failed start with no word of memory could be anything
    return Finding(
        CAUSE,
        "The GPU's memory was taken before JAX asked for it, most likely by another process or framework.",
        (refused.cited, short.fact),
        (shared_fixes.find_others("Then run again."),),
        alternatives=("headroom",),
        how_to_tell="If nvidia-smi shows that JAX itself holds most of the GPU, its pool is too large.",
    )


def _in_other_framework(memory: OtherShortage) -> Finding:
    evidence, foreign = memory.evidence, memory.foreign
    if memory.where == "start":
        free, total = evidence.reading(Detail.FREE_AT_START) or 0, evidence.reading(Detail.TOTAL) or 0
        lead, foreign = (
            f"Only {size(free)} of the GPU's {size(total)} was free when {memory.name} started.",
            total - free,
        )
    elif memory.where == "pool":
        lead = f"{memory.asked}, with {size(memory.free)} free."
    else:
        lead = f"cuDNN had only {size(memory.free)}."
    jax = gpu_memory(replace(evidence, framework="jax"), evidence.gpu)
    if jax.gpu.pool and jax.pool > foreign / 2:
        summary = f"{lead} JAX's pool in this process holds {size(jax.pool)}."
        return Finding(CAUSE, summary, memory.facts, tuple(shared_fixes.grow_on_demand(evidence)))
    summary = f"{lead} Other processes, or another framework in this one, hold {size(foreign)}."
    stop = shared_fixes.stop(memory.gpu.others, foreign // 2, "Then run it again.")
    beside_jax = evidence.message(Circumstance.JAX) and not evidence.gpus
    return Finding(CAUSE, summary, memory.facts, (*(shared_fixes.grow_on_demand(evidence) if beside_jax else ()), stop))


@rule(Stage.WARNING, 15)
def crowded(evidence: Evidence) -> Finding | None:
    """A check finds that JAX can run, but that others leave it little of the GPU."""
    gpu, install = evidence.first_gpu, evidence.install
    if evidence.origin != "check" or evidence.plan or gpu is None or forecast.failure_to_come(evidence):
        return None
    if install and install.backends and "cuda" not in install.backends:
        return None
    memory = gpu_memory(evidence, once_started(evidence, gpu))
    if not memory.usable or memory.usable - memory.others > memory.usable * _LITTLE:
        return None
    if memory.limit <= memory.reach:  # its own fraction asks for no more, as when a GPU is shared on purpose
        return None
    has_pool = bool(gpu.pool and gpu.pool.size)
    then = "Then restart the kernel, so that JAX takes its pool anew." if has_pool else "Then check again."
    return Finding(
        CAUSE,
        f"{shared_fixes.who_holds(memory)} of the GPU's {size(memory.usable)}. That leaves JAX {size(memory.reach)}.",
        tuple(filter(None, [forecast.describe(evidence, gpu)])),
        (shared_fixes.stop(gpu.others, memory.others // 2, then),),
        topic="memory",
        mild=True,
    )
