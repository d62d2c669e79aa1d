"""The job, or what the notebook keeps alive, is too big for the GPU."""

from convmagic.diagnosis import shared_fixes
from convmagic.diagnosis.causes import Stage, rule
from convmagic.diagnosis.shortage import JaxShortage, OtherShortage, jax_shortage, other_shortage, where_short
from convmagic.model.endings import Ending
from convmagic.model.evidence import Evidence, Holder, Shortage
from convmagic.model.fix import Fix, ShowCode
from convmagic.model.gpu_memory import CONTEXT, LEAST_ROOM
from convmagic.model.messages import Caution, Detail, Fault, PoolRefused
from convmagic.model.report import Finding
from convmagic.model.units import GIB, plural, size, sizes_apart

CAUSE = "out-of-memory"
_LARGE_ARRAY = GIB  # a smaller one is only the last straw


@rule(Stage.FAILURE, 60)
def diagnose(evidence: Evidence) -> Finding | None:
    if other := other_shortage(evidence):
        return _in_other_framework(other)
    short, memory = where_short(evidence), jax_shortage(evidence)
    if short is None:
        return _oversized_plan(evidence)
    if memory is None:
        return _from_log(evidence, short) if short.where == "pool" else None
    if memory.old_traceback:
        return Finding(
            CAUSE,
            f"An earlier error's traceback still held {size(memory.old_traceback.bytes)} of arrays, "
            f"so {size(memory.request)} more did not fit.",
            memory.facts(),
            tuple(shared_fixes.drop_tracebacks(evidence, 0)),
        )
    if memory.leak:
        return _leaking(memory, memory.leak)
    if short.where != "pool":
        summary = f"JAX's arrays fill {size(memory.peak)} of the GPU's {size(memory.usable)} and leave cuDNN no room."
        return _too_big(memory, summary, memory.peak + LEAST_ROOM) if memory.peak > LEAST_ROOM else None
    if memory.is_attributed and memory.need <= memory.capacity and not (short.foreseen or memory.is_full):
        return _from_log(evidence, short, memory.facts())  # the readings came too late to show it

    whole = (memory.usable or memory.reach) + memory.ram
    if not memory.is_attributed and (memory.usable is None or memory.need <= memory.largest_pool):
        return _too_big_or_crowded(memory)
    planned = (evidence.plan.available or 0) if evidence.plan and memory.shortage.foreseen else 0
    room = whole if memory.need > whole else max(memory.largest_pool, planned)
    need, has = memory.need_against(room)
    conv = max((conv for conv in evidence.convs if conv.failed), key=lambda conv: conv.bytes, default=None)
    if conv and conv.bytes > whole and len(evidence.gpus_in_use) < 2:
        what = f"{conv.layer or 'One conv'} needs {size(conv.bytes)} by itself"
    else:
        what = f"The job needs {need}"
    where = "the GPU and RAM" if memory.ram else "the GPU"
    if memory.need > whole:
        against = f"and {where} {'have' if memory.ram else 'has'} {has}"
    else:
        against = f"and {where} can give {has}" if memory.need > room else f"nearly all that {where} can give"
    summary = memory.doubt or f"{what}, {against}.{shared_fixes.outlook(evidence)}"
    top = next(iter(evidence.holders), None)
    if top and top.bytes > memory.need / 2 and not memory.doubt:
        summary += f" {top.name} holds {size(top.bytes)}."
    return _too_big(memory, summary, memory.need)


def _too_big_or_crowded(memory: JaxShortage) -> Finding:
    return Finding(
        CAUSE,
        f"The job needs {memory.need_against(0)[0]}, and the driver refused that much. "
        "Either it is too big for the GPU, or another process holds a part of it.",
        memory.facts(),
        (*shared_fixes.shrink(memory.evidence), shared_fixes.find_others("See who else is there.")),
        alternatives=("gpu-contention",),
        how_to_tell="If it also fails with nothing else on the GPU, the job is too big.",
    )


def _too_big(memory: JaxShortage, summary: str, need: int) -> Finding:
    evidence, available = memory.evidence, min(memory.limit, memory.largest_pool)
    facts = memory.facts()
    if largest := max((conv for conv in evidence.convs if conv.failed), key=lambda c: c.bytes, default=None):
        tensor = max(largest.tensors, key=lambda tensor: tensor.shape.bytes if tensor.shape else 0)
        if tensor.shape:
            facts += (f"The failing conv's {tensor.role}, {tensor.shape}, takes {size(tensor.shape.bytes)}.",)
    fixes = (
        *shared_fixes.free_gpu(memory, need),
        *shared_fixes.shrink(evidence, need, available),
        *shared_fixes.delete_arrays(evidence.holders, need - available),
        *shared_fixes.drop_tracebacks(evidence, memory.limit // 20),
    )
    # The peak may date from an earlier cell.
    if (
        not evidence.launch
        and memory.shortage.where == "pool"
        and need > memory.least_need
        and memory.least_need <= available
    ):
        return Finding(
            CAUSE,
            f"JAX's pool peaked at {size(memory.peak)} and had no room for {size(memory.request)} more. "
            f"Together that is more than the GPU can give.",
            facts,
            fixes,
            alternatives=("pool-too-small",) if memory.limit < memory.largest_pool else (),
            how_to_tell="If an earlier cell made that peak, restart and run only this job for a true reading.",
        )
    return Finding(CAUSE, summary, facts, fixes)


def _leaking(memory: JaxShortage, leak: Holder) -> Finding:
    each = memory.request if leak.like_request * 2 > leak.count else leak.bytes // leak.count
    more = max((memory.comfortable_pool - memory.need) // max(each, 1) + 1, 1)
    outcome = f"the next {size(memory.request)} did not fit" if memory.request else "nothing more fitted"
    larger = shared_fixes.larger_pool(memory, f"That holds about {plural(more, 'more such array')}, then fills too.")
    crowd = f" Others hold {size(memory.foreign)}." if memory.foreign > memory.pool / 2 else ""
    keep_less = Fix(
        "keep-less",
        f"Keep fewer arrays in {leak.name}",
        f"Each one takes {size(each)}. Store a summary, or move each to RAM as it is made.",
        "A copy to the host for each array, and RAM to hold it.",
        ShowCode("result = jax.device_get(result)  # before you store it"),
    )
    return Finding(
        CAUSE,
        f"{leak.name} holds {plural(leak.count, 'array')}, {size(leak.bytes)} of JAX's {size(memory.pool)} pool, "
        f"and {outcome}.{crowd}",
        memory.facts(),
        (keep_less, *shared_fixes.drop_tracebacks(memory.evidence, memory.limit // 20), *larger),
        alternatives=("pool-too-small",) if larger else (),
        how_to_tell="If the loop was nearly done, a larger pool is enough." if larger else None,
    )


def _oversized_plan(evidence: Evidence) -> Finding | None:
    """For XLA's warning that a program is too big. Any failure or other warning in the log says more."""
    plan = evidence.message(Detail.PROGRAM)
    if plan is None or evidence.origin != "log" or evidence.sequel or evidence.message(Fault, Caution, PoolRefused):
        return None
    return Finding(
        CAUSE,
        f"XLA plans {size(plan.size)} for a program, which is more than its pool has room for. "
        "The log ends before it shows whether that ran.",
        (plan.cited,),
        tuple(shared_fixes.shrink(evidence)),
        alternatives=("pool-too-small",),
        how_to_tell="If that is under the GPU's size, a larger memory fraction is enough.",
    )


def _from_log(evidence: Evidence, short: Shortage, facts: tuple[str, ...] = ()) -> Finding:
    figures = [message for meaning in (Detail.ALL_BUFFERS, Detail.ARGUMENTS) if (message := evidence.message(meaning))]
    ending = next((ending for ending in evidence.endings if "memory" in ending.line.lower()), None)
    asked = [f"It was asked for by {ending.asker}."] if ending and ending.asker else []
    summary, fixes = _one_array(evidence, short, ending) or _whole_program(evidence, short)
    alternatives, other = ("pool-too-small", "fragmentation"), "the pool is too small or in pieces"
    if evidence.message(PoolRefused):
        alternatives, other = ("gpu-contention", "pool-too-small"), "something else holds a part of it"
    return Finding(
        CAUSE,
        f"{summary} Either the job is too big for the GPU, or {other}.",
        facts or (short.fact, *(message.cited for message in figures), *asked),
        tuple(fixes),
        alternatives,
        "Run it alone on the GPU with XLA_PYTHON_CLIENT_ALLOCATOR=platform. If it still fails, the job is too big.",
    )


def _one_array(evidence: Evidence, short: Shortage, ending: Ending | None) -> tuple[str, list[Fix]] | None:
    """For a request that was one array. Its size alone does not tell: a program's temporaries are one too."""
    if not short.size or short.size < _LARGE_ARRAY:
        return None
    program = evidence.reading(Detail.PROGRAM) or 0
    is_result = evidence.message(Detail.RESULTS_TOO_BIG) and abs(program - short.size) <= short.size / 1000
    if not (is_result or (ending and ending.makes_an_array)):
        return None
    asker = ending.asker if ending else None
    fix = Fix(
        "smaller-array",
        f"Make that array of {size(short.size)} smaller" + (f", in {asker.file}" if asker else ""),
        "A smaller batch helps only if this array grows with it. If it is a buffer, a cache or a whole dataset, "
        "give it fewer rows or a smaller dtype, or keep it in RAM as a NumPy array.",
    )
    who = f", which {asker} asked for" if asker else ""
    return f"JAX's pool had no room for one array of {size(short.size)}{who}.", [fix]


def _whole_program(evidence: Evidence, short: Shortage) -> tuple[str, list[Fix]]:
    summary = f"JAX's pool had no room for {f'{size(short.size)} more' if short.size else 'a request'}."
    whole, arguments = evidence.reading(Detail.ALL_BUFFERS), evidence.reading(Detail.ARGUMENTS)
    fixes = shared_fixes.shrink(evidence)
    if program := whole or evidence.reading(Detail.PROGRAM):
        summary += f" XLA plans {size(program)} for the program."
    if arguments and arguments > (whole or arguments + (short.size or 0)) / 2:
        change = (
            f"They take {size(arguments)}. A smaller batch helps only if they are the batch. "
            "Otherwise donate them, use a smaller model or dtype, or shard them over more GPUs."
        )
        fixes.insert(0, Fix("smaller-arguments", "Give the program smaller arguments", change))
    return summary, fixes


def _in_other_framework(memory: OtherShortage) -> Finding:
    evidence, usable, facts = memory.evidence, memory.usable, memory.facts
    if memory.where == "outside":
        return Finding(CAUSE, memory.left_cudnn, facts, tuple(shared_fixes.shrink(evidence)))
    fixes = (
        *shared_fixes.shrink(evidence, memory.need, usable - CONTEXT - memory.foreign if usable else None),
        *shared_fixes.delete_arrays(evidence.holders, memory.request),
        *shared_fixes.drop_tracebacks(evidence, (usable or GIB) // 20),
    )
    if not usable or memory.in_use is None:
        summary = f"{memory.asked}. Either the job is too big for the GPU, or something else holds a part of it."
        how = "nvidia-smi, before the job starts, shows what else is there."
        return Finding(CAUSE, summary, facts, fixes, ("gpu-contention", "pool-too-small"), how)
    held = f"{memory.asked} while it held {size(memory.in_use)} of the GPU's {size(usable)}."
    if not (memory.idle and 0 < memory.request <= memory.idle + (memory.free or 0)):
        return Finding(CAUSE, f"{held} The job is too big.", facts, fixes)
    how = f"The {size(memory.idle)} in its cache is in pieces. If expandable segments do not help, the job is too big."
    fixes += (shared_fixes.expandable_segments(evidence),)
    return Finding(CAUSE, f"{held} That is a tight fit.", facts, fixes, ("fragmentation",), how)


@rule(Stage.FAILURE, 5)
def over_budget(evidence: Evidence) -> Finding | None:
    """`convmagic run --no-fit` has stopped a call that needs more than its --memory."""
    if (message := evidence.message(Detail.BUDGET)) is None or not message.values["need"].isdecimal():
        return None
    need, budget = int(message.values["need"]), message.size or 0
    return Finding(
        "host-memory" if evidence.on_host else CAUSE,
        "The call needs {}, and --memory allows {}.".format(*sizes_apart(need, budget))
        + shared_fixes.outlook(evidence),
        (message.cited,),
        tuple(shared_fixes.shrink(evidence, need, budget)),
    )
