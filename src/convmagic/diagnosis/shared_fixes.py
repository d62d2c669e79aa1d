"""Fixes that more than one cause offers. Each gives an empty list where it cannot work."""

import math

from convmagic.diagnosis.frameworks import EMPTY_CACHE, traits
from convmagic.diagnosis.shortage import JaxShortage
from convmagic.model import settings
from convmagic.model.evidence import Evidence, Holder, Process
from convmagic.model.fix import Env, FitCalls, Fix, FreeMemory, PlanCall, SetVariables, ShowCode, ShowCommand, quoted
from convmagic.model.gpu_memory import LEAST_ROOM, GpuMemory, allocator_for, gpu_memory, once_started
from convmagic.model.plan import Option
from convmagic.model.units import size

# Autotuning keeps spare copies of a conv's buffers, and the rest of the step needs memory too.
_BATCH_MARGIN = 0.5
_PLANNED_MARGIN = 0.85  # where XLA's plan gives the whole step's need
HIDE_GPU = Fix(
    "hide-gpu",
    "Keep TensorFlow off the GPU",
    "It has taken memory in this process, as it does when it only loads data. Put this before its first use.",
    action=ShowCode('import tensorflow as tf\ntf.config.set_visible_devices([], "GPU")'),
)


def fraction_setting(evidence: Evidence, value: str) -> Env:
    """Sets the pool's share in the way that the user does. Their line would otherwise override it, or clash."""
    old, new = settings.FRACTIONS
    if allocator_for(evidence.env, evidence.jax_version).set_by_flag:
        return {settings.XLA_FLAGS: f"{settings.FRACTION_POLICY}={value}"}
    return {new if evidence.env.get(new) else old: value}


def larger_pool(memory: JaxShortage, caveat: str = "") -> list[Fix]:
    """A pool as large as the GPU allows, since the job may need more than it had asked for when it failed."""
    least = memory.stop + memory.past_stop
    fraction = memory.fraction(memory.comfortable_pool, least) or memory.fraction(memory.largest_pool, least)
    if fraction is None or memory.cap is None:
        return []
    env = fraction_setting(memory.evidence, fraction)
    if memory.allocator.kind == "on-demand":
        env[settings.PREALLOCATE] = "true"  # a pool this full has to be in one piece
    pool = memory.share(fraction)
    left = f"Leaves {'up to ' * (not memory.is_attributed)}{size(memory.reach - pool)} for cuDNN and other programs."
    return [
        Fix(
            "larger-pool",
            "with a larger pool",
            f"The pool grows from {size(memory.stop)} to {size(pool)}. {caveat}".strip(),
            "Arrays that end up in RAM are much slower." if memory.ram else f"Full speed. {left}",
            SetVariables(env),
            cheap=not memory.ram,
        )
    ]


def no_pool(evidence: Evidence) -> list[Fix]:
    if allocator_for(evidence.env, evidence.jax_version).kind == "platform":
        return []
    return [
        Fix(
            "no-pool",
            "without a pool",
            "JAX asks the driver for each array and gives it back afterwards.",
            "Small steps run about 3 times slower.",
            SetVariables({settings.ALLOCATOR: "platform"}),
        )
    ]


def grow_on_demand(evidence: Evidence) -> list[Fix]:
    if not allocator_for(evidence.env, evidence.jax_version).start:
        return []
    return [
        Fix(
            "grow-on-demand",
            "with a pool that grows on demand",
            "JAX takes memory only when it needs it.",
            "Full speed. A job that nearly fills the GPU can fragment the pool.",
            SetVariables({settings.PREALLOCATE: "false"}),
            cheap=True,
        )
    ]


def room_without_readings(evidence: Evidence) -> list[Fix]:
    """The ways to leave memory outside JAX's pool."""
    start = allocator_for(evidence.env, evidence.jax_version).start
    first_try = Fix(
        "smaller-pool",
        "with a smaller pool",
        "With no readings this is a first try: under the default of 0.75, which was 0.9 in older JAX. "
        "Lower it if need be.",
        "Full speed. JAX can use at most that share of the GPU.",
        SetVariables(fraction_setting(evidence, f"{min(0.7, start * 0.94):.2g}")),
        cheap=True,
    )
    return [*grow_on_demand(evidence), *([first_try] if start else []), *no_pool(evidence)]


def more_ram(evidence: Evidence) -> Fix:
    ways = {
        "batch-job": "Raise the job's --mem. sacct -j JOB -o ReqMem,MaxRSS shows what it had and took.",
        "container": "Raise the container's --memory, or the pod's memory limit.",
    }
    change = ways.get(
        evidence.runs_in or "", "Raise Slurm's --mem or the container's --memory, or take a larger machine."
    )
    return Fix("more-ram", "Give the job more RAM", change)


def raise_limit(evidence: Evidence) -> Fix:
    return Fix("raise-limit", "Raise the memory limit", traits(evidence).raise_limit, "Less for other programs.")


def stop(others: tuple[Process, ...], shortfall: int, then: str) -> Fix:
    named, freed = [], 0
    for process in others:
        if process.name and process.used and freed < shortfall:
            named.append(process)
            freed += process.used
    if freed < shortfall or not named:
        return find_others(then)
    command = ShowCommand("kill " + " ".join(str(process.pid) for process in named))
    who = " and ".join(str(process.notebook or process.name) for process in named)
    notebooks = [notebook for process in named if (notebook := process.notebook)]
    how = ""
    if notebooks:
        ids = " and ".join(notebook.kernel_id for notebook in notebooks if notebook.kernel_id)
        listed = f", where its kernel is {ids}" if ids and not all(n.is_current for n in notebooks) else ""
        how = (
            "Choose Kernel > Shut Down Kernel in that notebook, or shut it down in the Running Terminals and Kernels "
            f"panel{listed}. Closing its tab is not enough. "
        )
    title, cost = f"Stop {who}, or wait for it", "Its unsaved work is lost, so check whose it is."
    if len(notebooks) == len(named):
        title, cost = f"Shut down {who}", "Its variables are lost, and any cell that it is running stops."
    return Fix("stop-process", title, f"{how}Frees {size(freed)}. {then}", cost, command)


def who_holds(memory: GpuMemory) -> str:
    """Words such as "Another process holds 3 GiB", to begin a sentence with."""
    top = next(iter(memory.gpu.others), None)
    if not (top and top.used and top.used > memory.others * 0.8):
        return f"Other processes hold {size(memory.others)}"
    if top.notebook:
        return f"{top.title} holds {size(top.used)}"
    return f"Another process{f' ({top.name}, PID {top.pid})' if top.name else ''} holds {size(top.used)}"


def find_others(change: str) -> Fix:
    return Fix(
        "find-process",
        "Find the process that holds the GPU, and stop it or wait",
        f"{change} From inside a container it may be invisible: run this on the host.",
        action=ShowCommand("nvidia-smi --query-compute-apps=pid,process_name,used_memory --format=csv"),
    )


def free_torch_cache(memory: JaxShortage, shortfall: int) -> list[Fix]:
    enough = memory.torch_cache >= max(shortfall, LEAST_ROOM)
    return torch_cache_fixes(memory.torch_cache) if enough and memory.recovers else []


def torch_cache_fixes(cached: int) -> list[Fix]:
    return [
        Fix(
            "free-torch-cache",
            "Free PyTorch's cache",
            f"Gives back the {size(cached)} that PyTorch holds and does not use.",
            "No restart, and no tensor is lost.",
            FreeMemory("torch-cache", EMPTY_CACHE.lines),
            cheap=True,
        ),
        Fix(
            "empty-cache-in-code",
            "If the same code fills the cache again, empty it there",
            "Put these lines just before the line that failed.",
            "PyTorch's next allocations are a little slower.",
            EMPTY_CACHE,
        ),
    ]


def free_gpu(memory: JaxShortage, need: int) -> list[Fix]:
    if len(memory.evidence.gpus_in_use) > 1:
        return []  # the job spans several GPUs
    choices = []
    for gpu in memory.evidence.gpus:
        if gpu is not memory.gpu and gpu.uuid and gpu.total and gpu.free is not None:
            there = gpu_memory(memory.evidence, once_started(memory.evidence, gpu))
            if need <= there.room_beside(0) and there.first_region <= there.largest_pool:
                choices.append((gpu.free, gpu.ordinal, gpu.uuid))
    if not choices:
        return []
    free, ordinal, uuid = max(choices, key=lambda choice: choice[0])
    return [
        Fix(
            "free-gpu",
            f"on GPU {ordinal}",
            f"It has {size(free)} free.",
            "Full speed. It sees only that GPU.",
            SetVariables({settings.VISIBLE_DEVICES: uuid}),
            cheap=True,
        )
    ]


def drop_tracebacks(evidence: Evidence, worth: int) -> list[Fix]:
    pinned = sum(holder.bytes for holder in evidence.holders if holder.is_traceback)
    if pinned < worth:
        return []
    return [
        Fix(
            "drop-traceback",
            "Free the arrays that tracebacks hold",
            f"Python keeps a failed call's local variables. Dropping them frees {size(pinned)} for the next run.",
            "No restart, and your variables stay. %debug and %tb forget this error.",
            FreeMemory("tracebacks"),
            cheap=True,
        )
    ]


def delete_arrays(holders: tuple[Holder, ...], shortfall: int) -> list[Fix]:
    """The fewest of the notebook's names that cover the shortfall."""
    chosen: list[Holder] = []
    for holder in holders:
        if holder.kind == "output" or (holder.kind == "variable" and holder.name.isidentifier()):
            chosen.append(holder)
        if chosen and (freed := sum(holder.bytes for holder in chosen)) >= shortfall:
            lines = ("%reset -f out" if holder.kind == "output" else f"del {holder.name}" for holder in chosen)
            return [
                Fix(
                    "delete-arrays",
                    f"Delete {' and '.join(holder.name for holder in chosen)}, if you can do without",
                    f"Frees {size(freed)}; at least {size(shortfall)} has to go.",
                    "No restart. Those values are lost.",
                    ShowCode("\n".join(lines)),
                    cheap=True,
                )
            ]
    return []


def shrink(evidence: Evidence, need: int | None = None, available: int | None = None) -> list[Fix]:
    """The ways to need less, priced if the call has been planned."""
    if evidence.plan and evidence.plan.options:
        return [_priced(option, evidence) for option in evidence.plan.options]
    fixes = []
    if evidence.step and evidence.origin != "check":
        change = f"convmagic runs {evidence.step} in parts, or makes its activations anew, as far as it has to."
        cost = "Most often up to a third more time for a step. The results stay the same."
        fixes.append(Fix("recompute", "Make it fit", f"{change} The same goes for any later call.", cost, FitCalls()))
        change = "Also finds the largest batch. It takes a few seconds, and runs none of your code."
        fixes.append(Fix("plan", "Price the ways out", change, action=PlanCall()))
    elif evidence.origin == "log" and evidence.framework == "jax" and evidence.is_named:
        fixes.append(_run_fitted(evidence))
    return [*fixes, _smaller_batch(evidence, need, available)]


def _run_fitted(evidence: Evidence) -> Fix:
    change = "Under convmagic run, a call that is too big runs in parts, with no smaller batch and no edit."
    cost = "Most often up to a third more time for a step. The results stay the same."
    if not evidence.launch:
        change += " Put it before the command that failed. In a notebook, use %convcheck --fit instead."
    scripts = (ending.script for ending in evidence.endings if ending.script)
    command = ShowCommand(f"convmagic run {quoted(next(scripts, 'train.py'))}")
    return Fix(
        "recompute", "Make it fit" if evidence.launch else "Make it fit with convmagic run", change, cost, command
    )


def _priced(option: Option, evidence: Evidence) -> Fix:
    price = f"It then needs about {size(option.need)}{'' if option.fits else ', which is still too much'}."
    is_here = option.id == "recompute" and evidence.plan and not evidence.plan.imagined
    action = FitCalls(evidence.step if evidence.origin == "check" else None) if is_here else ShowCode(option.code)
    return Fix(option.id, option.title, f"{option.change} {price}", option.cost, action)


def _smaller_batch(evidence: Evidence, need: int | None, available: int | None) -> Fix:
    """Suggests a rough batch size, from the failure alone."""
    title, cost = "Use a smaller batch or smaller inputs", "More steps for the same data."
    exact = evidence.call and f"# Finds the largest size that fits, without running it:\n%convcheck {evidence.call}"
    if not need or available is None or not 0 < available < need:
        return Fix("shrink", title, "A step's memory grows with its batch and its images.", cost, ShowCode(exact))
    change = f"The need must fall from {size(need)} to under {size(available)}."
    suspects = [conv for conv in evidence.convs if conv.failed is not False]
    conv = max(suspects, key=lambda conv: conv.bytes, default=None)
    if conv and conv.batch and conv.batch * available >= need:
        most = conv.batch * available // need
        kept = _kept_by_notebook(evidence, available)
        likely = conv.batch * (available - kept) // (need - kept)
        margin = _PLANNED_MARGIN if evidence.program_bytes and not conv.failed else _BATCH_MARGIN
        title = f"Cut the batch from {conv.batch:,} to about {max(int(likely * margin), 1):,}"
        change += f" That takes a batch below {most + 1:,}, and the suggestion leaves room for the rest of the step."
        cost = "More steps for the same data. Accumulating gradients keeps the effective batch."
    elif conv and conv.batch and (rank := len(conv.result.dims) - 2) > 0:
        scale = (conv.batch * available * _BATCH_MARGIN / need) ** (1 / rank)
        title = f"Use a batch of 1, and inputs about {max(math.floor(scale * 100), 1)}% as long on each side"
        change += " One example is too big by itself."
        cost = "Lower resolution, or tiles. Fewer channels would do as well."
    return Fix("shrink", title, change, cost, ShowCode(exact))


def _kept_by_notebook(evidence: Evidence, available: int) -> int:
    """The part of the need that a smaller batch may not shrink. Available RAM already leaves it out."""
    kept = sum(holder.bytes for holder in evidence.holders if not holder.is_traceback)
    return 0 if evidence.on_host else min(kept, available)


def expandable_segments(evidence: Evidence) -> Fix:
    key, variable = "expandable_segments", settings.torch_allocator(evidence.env)
    kept = [item for item in evidence.env.get(variable, "").split(",") if item and key not in item]
    action = SetVariables({settings.TORCH_ALLOCATORS[0]: ",".join([*kept, f"{key}:True"])})
    change = "PyTorch can then join free pieces."
    return Fix("expandable-segments", "with expandable segments", change, "PyTorch calls it experimental.", action)


def outlook(evidence: Evidence) -> str:
    """The sentence that follows "the job is too big": whether convmagic can make it fit."""
    if evidence.plan and evidence.plan.options:
        return " convmagic can make it fit." * any(o.id == "recompute" and o.fits for o in evidence.plan.options)
    return (
        " convmagic may be able to make it fit."
        if (evidence.step and evidence.origin != "check") or (evidence.origin == "log" and evidence.framework == "jax")
        else " No setting can make it fit."
    )
