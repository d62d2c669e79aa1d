"""The memory causes for frameworks other than JAX, whose pools and cures are their own."""

from dataclasses import replace

from convmagic.diagnosis import shared_fixes
from convmagic.diagnosis.builds import NAMES
from convmagic.diagnosis.causes import headroom
from convmagic.model import settings
from convmagic.model.evidence import Evidence, Signal
from convmagic.model.gpu_memory import CONTEXT, LEAST_ROOM, GpuMemory, gpu_memory
from convmagic.model.report import Finding, Fix
from convmagic.model.units import GIB, size

_MAKE_ROOM = {
    "torch": Fix(
        "empty-cache", "Free PyTorch's cache first", "cuDNN allocates outside it.", "", code=shared_fixes.EMPTY_CACHE
    ),
    "tensorflow": Fix(
        "allow-growth",
        "Restart with memory growth on",
        "TensorFlow takes memory as it needs it, not nearly all at once.",
        "Full speed. A job that nearly fills the GPU can fragment it.",
        env={"TF_FORCE_GPU_ALLOW_GROWTH": "true"},
    ),
    "julia": Fix(
        "reclaim", "Give back CUDA.jl's cache", "cuDNN allocates outside it.", "", code="GC.gc(); CUDA.reclaim()"
    ),
    "mxnet": Fix(
        "reserve",
        "Keep more memory out of MXNet's pool",
        "The value is a percentage.",
        "",
        command="export MXNET_GPU_MEM_POOL_RESERVE=15",
    ),
    "onnxruntime": Fix(
        "arena",
        "Make the arena grow by what is asked",
        "Pass this among the CUDA provider's options.",
        "",
        code='{"arena_extend_strategy": "kSameAsRequested", "cudnn_conv_algo_search": "HEURISTIC"}',
    ),
}
_RAISE_LIMIT = {
    "onnxruntime": "It is gpu_mem_limit, among the CUDA provider's options.",
    "torch": "Raise or remove torch.cuda.set_per_process_memory_fraction.",
    "tensorflow": "Raise or remove the logical device's memory_limit, or per_process_gpu_memory_fraction.",
}


def diagnose(evidence: Evidence) -> Finding | None:
    if (
        evidence.framework == "jax"
        or evidence.about("busy")
        or (evidence.broken_setup and not evidence.signal("pool-full"))
    ):
        return None
    memory = gpu_memory(evidence, evidence.gpu)
    if signal := evidence.about("minimum"):
        fix = Fix(
            "raise-workspace",
            "Raise the layer's workspace argument",
            f"It is in MB; give it over {size(signal.size)}.",
            "That much more memory.",
        )
        return Finding(
            "pool-too-small",
            f"The conv needs {size(signal.size)} of workspace, more than its limit.",
            (signal.cited,),
            (fix,),
        )
    if crowded := _crowded_at_start(evidence):
        return crowded
    if signal := evidence.signal("pool-full"):
        return _pool_full(evidence, signal, memory)
    signal = evidence.signal("driver-full") or evidence.signal("library-failed", "no-algorithm", "pool-refused")
    if signal is None or (memory.free or 0) >= LEAST_ROOM:
        return None
    if signal.kind == "pool-refused" or (signal.about == "either" and memory.free is None):
        return None
    return _no_room(evidence, signal, memory)


def _crowded_at_start(evidence: Evidence) -> Finding | None:
    free, total = evidence.reading("free-at-start"), evidence.reading("total")
    signal = evidence.signal("pool-full", "driver-full", "library-failed", "no-algorithm", "pool-refused")
    if signal is None or free is None or total is None or free > total / 2:
        return None
    lead = f"Only {size(free)} of the GPU's {size(total)} was free when {NAMES[evidence.framework]} started."
    return _contention(evidence, lead, (signal.cited,), total - free)


def _pool_full(evidence: Evidence, signal: Signal, n: GpuMemory) -> Finding:
    name, request, facts = NAMES[evidence.framework], signal.size or 0, (signal.cited,)
    asked = f"{name} asked for {size(request)} more" if request else f"{name} ran out of GPU memory"
    need = (n.in_use or 0) + request
    if n.usable and n.foreign > max(n.usable // 4, LEAST_ROOM) and need <= n.usable - CONTEXT:
        return _contention(evidence, f"{asked}, with {size(n.free)} free.", facts, n.foreign)
    if signal.about == "arena":
        return _limited(f"{asked}, which is past its arena's limit.", facts, "onnxruntime")
    in_pieces = (n.idle or 0) + (n.free or 0) >= request * 1.25 and (n.idle or 0) >= request / 2
    if request and (n.idle or 0) >= (n.usable or 0) // 20 and (in_pieces or (n.idle or 0) >= request):
        summary = f"{asked}. Its cache held {size(n.idle)} unused, but in pieces."
        return Finding(
            "fragmentation", summary, facts, (_expandable(evidence), *shared_fixes.shrink(evidence, None, None))
        )
    if n.cap and (n.cap < n.usable * 0.7 if n.usable else n.cap % GIB == 0) and need <= (n.usable or need):
        return _limited(f"{asked}, and its pool is limited to {size(n.cap)}.", facts, evidence.framework)
    fixes = shared_fixes.shrink(evidence, need, n.usable - CONTEXT - n.foreign if n.usable else None)
    fixes += shared_fixes.release(evidence.holders, request) + shared_fixes.drop_tracebacks(
        evidence, (n.usable or GIB) // 20
    )
    if n.usable and n.in_use is not None and request and n.idle and n.idle + (n.free or 0) >= request:
        summary = f"{asked} while it held {size(n.in_use)} of the GPU's {size(n.usable)}. That is a tight fit."
        how = f"The {size(n.idle)} in its cache is in pieces. If expandable segments do not help, the job is too big."
        return Finding("out-of-memory", summary, facts, (*fixes, _expandable(evidence)), ("fragmentation",), how)
    if n.usable and n.in_use is not None:
        summary = f"{asked} while it held {size(n.in_use)} of the GPU's {size(n.usable)}. The job is too big."
        return Finding("out-of-memory", summary, facts, tuple(fixes))
    return Finding(
        "out-of-memory",
        f"{asked}. Either the job is too big for the GPU, or something else holds a part of it.",
        facts,
        tuple(fixes),
        alternatives=("gpu-contention", "pool-too-small"),
        how_to_tell="nvidia-smi, before the job starts, shows what else is there.",
    )


def _expandable(evidence: Evidence) -> Fix:
    key = "expandable_segments"
    variable = settings.torch_allocator(evidence.env)
    kept = [item for item in evidence.env.get(variable, "").split(",") if item and key not in item]
    return Fix(
        "expandable-segments",
        "Restart with expandable segments",
        "PyTorch can then join free pieces.",
        "PyTorch calls it experimental.",
        env={variable: ",".join([*kept, f"{key}:True"])},
    )


def _limited(summary: str, facts: tuple[str, ...], framework: str) -> Finding:
    advice = _RAISE_LIMIT.get(framework, "Look for where the job sets it.")
    fix = Fix("raise-limit", "Raise the memory limit", advice, "Less for other programs.")
    how = "If it also fails with no limit, the job is too big."
    return Finding("pool-too-small", summary, facts, (fix,), ("out-of-memory",), how)


def _no_room(evidence: Evidence, signal: Signal, n: GpuMemory) -> Finding:
    name, facts = NAMES[evidence.framework], (signal.cited,)
    make_room = _MAKE_ROOM[evidence.framework]
    # A container hides which process is ours, and so how much the framework took.
    if evidence.gpu and n.free is not None and (n.in_use is not None or n.foreign > (n.usable or 0) / 2):
        if evidence.framework == "torch" and (n.idle or 0) >= LEAST_ROOM:
            summary = f"PyTorch's cache took {size(n.idle)} and left {size(n.free)}. cuDNN needs room outside it."
            return Finding("headroom", summary, facts, tuple(shared_fixes.torch_cache_fixes(n.idle or 0)))
        if n.foreign > max(n.in_use or 0, LEAST_ROOM):
            return _contention(evidence, f"cuDNN had only {size(n.free)}.", facts, n.foreign)
        summary = f"{name} took {size(n.in_use)} and left cuDNN {size(n.free)}."
        if evidence.framework == "torch":
            return Finding("out-of-memory", summary, facts, tuple(shared_fixes.shrink(evidence, None, None)))
        return Finding("headroom", summary, facts, (make_room,))
    return Finding(
        "headroom",
        headroom.summary_without_readings(name, certain=signal.kind == "driver-full"),
        facts,
        (make_room, shared_fixes.find_others("See who else is there."), *shared_fixes.shrink(evidence, None, None)),
        alternatives=("gpu-contention", "library-mismatch" if signal.kind == "library-failed" else "out-of-memory"),
        how_to_tell="Run nvidia-smi while the failed process is alive, and see who holds the memory.",
    )


def _contention(evidence: Evidence, lead: str, facts: tuple[str, ...], foreign: int) -> Finding:
    jax = gpu_memory(replace(evidence, framework="jax"), evidence.gpu)
    if jax.gpu.pool and jax.pool > foreign / 2:
        summary = f"{lead} JAX's pool in this kernel holds {size(jax.pool)}."
        return Finding("gpu-contention", summary, facts, tuple(shared_fixes.grow_on_demand(evidence)))
    summary = f"{lead} Other processes, or another framework in this one, hold {size(foreign)}."
    others = evidence.gpu.others if evidence.gpu else ()
    return Finding("gpu-contention", summary, facts, (shared_fixes.stop(others, foreign // 2, "Then run it again."),))
