"""Plans one call without running it."""

import re
from collections.abc import Callable
from dataclasses import replace

import jax

from convmagic.logs.matching import failing_first
from convmagic.logs.reader import read_log
from convmagic.model.conv_limits import why_unsupported
from convmagic.model.evidence import Batch, Evidence, Plan, Share
from convmagic.model.gpu_memory import gpu_memory, once_started
from convmagic.model.messages import DriverFull, Unsupported
from convmagic.planning import CallError, batch_axis, memory_plan
from convmagic.planning.batch_axis import BatchAxis
from convmagic.planning.batch_search import BatchSearch
from convmagic.planning.memory_need import Planner
from convmagic.planning.subprograms import inner
from convmagic.planning.tracing import Call, Trace, describe_error

_MOST_ACTIVATIONS = 5
_WHOLE_POOL = 0.98
_NO_AXIS = "No batch axis that the convs depend on was found. Name it with --batch NAME:AXIS."


def plan_call(
    call: Call,
    text: str,
    batch_option: str | None,
    read: Callable[[], Evidence],
    progress: Callable[[str], None],
    so_far: Callable[[Evidence], None],
) -> Evidence:
    """Each plan takes a compilation, so `so_far` is given what is known before it.

    Raises CallError for a bad `batch_option`, and whatever the call raises while it is traced.
    """
    platform, trace = jax.default_backend(), call.trace()
    if not inner(trace.jaxpr).eqns and not trace.stopped_at:
        raise CallError("only JAX calls can be checked, and this one's Python ran without a JAX operation")
    mapped = memory_plan.pmap_devices(trace)
    pmap = mapped if mapped > 1 or "pmap" in type(call.function).__name__.lower() else None
    if batch_option:
        axis: BatchAxis | None = batch_axis.named(call.leaves, batch_option, pmap)
    else:
        axis = batch_axis.infer(call.leaves, trace.convs, pmap)

    evidence = read()  # only now has JAX started and read its settings
    convs = [replace(item.conv, failed=bool(why_unsupported(item.conv, evidence))) for item in trace.convs]
    evidence = replace(evidence, convs=failing_first(convs))
    plan = Plan(text, platform, shares=_shares(call, axis, mapped), activations=_activations(evidence))
    if trace.stopped_at:
        caveat = f"Partial: the trace stopped where the call {trace.stopped_at}."
        plan = replace(plan, partial=True, caveats=(caveat,))
    if any(conv.failed for conv in convs):
        return replace(evidence, plan=_with_caveat(plan, "A conv would fail, so there is no memory plan."))

    so_far(replace(evidence, plan=plan))
    progress("Planning the memory…")
    held, available = _room(evidence, platform, call, mapped)
    shards = axis.shards if axis and mapped == 1 else 1
    planner = Planner(platform == "gpu", shards, mapped, platform == "gpu" and _is_whole_pool(evidence, available))
    search = BatchSearch(call, planner, axis, available, progress) if axis and available is not None else None
    try:
        plan = replace(plan, held=held, available=available)
        plan = _with_memory(plan, planner, trace, search, lambda plan: so_far(replace(evidence, plan=plan)))
        if plan.batch is None and (axis is None or search):
            plan = _with_caveat(plan, _NO_AXIS)
    except Exception as error:  # the convs are worth showing without it
        plan = _with_caveat(plan, f"There is no memory plan ({describe_error(error)}).")
        # Only the compiler knows what this version fuses, and whether cuDNN can start.
        said = read_log("", str(error)).signals
        evidence = replace(evidence, signals=tuple(s for s in said if s.means(Unsupported, DriverFull)))
    return replace(evidence, plan=plan)


def _with_memory(
    plan: Plan, planner: Planner, trace: Trace, search: BatchSearch | None, so_far: Callable[[Plan], None]
) -> Plan:
    need = planner.start(trace)
    saving = memory_plan.donation_saving(need.unit) // planner.mapped
    if not need.unit.is_step:
        plan = _with_caveat(plan, "The call is not one jitted step. It is planned as one, and may need more.")
    if not planner.on_gpu:
        plan = _with_caveat(plan, "This is a plan for the CPU, against RAM. It says nothing certain about a GPU.")

    def is_tight() -> bool:
        """Only the search can then tell whether the call fits."""
        return planner.has_whole_pool and need.is_tight(plan.available or 0)

    def with_need(batch: Batch | None) -> Plan:
        total = need.total
        if is_tight() and batch and batch.size <= (batch.largest or 0):
            total = need.planned  # XLA can recompute enough to make room for the margin
        worth_naming = saving * (saving > total / 100)
        return replace(plan, need=total, planned=need.planned, donation_saving=worth_naming, batch=batch)

    if search is None:
        return with_need(None)
    return with_need(search.run(trace, need, lambda: so_far(plan if is_tight() else with_need(None))))


def _with_caveat(plan: Plan, caveat: str) -> Plan:
    return replace(plan, caveats=(*plan.caveats, caveat))


def _shares(call: Call, axis: BatchAxis | None, mapped: int) -> tuple[Share, ...]:
    totals = dict.fromkeys(("parameters and other state", "optimiser state", "batch"), 0)
    for i, leaf in enumerate(call.leaves):
        if axis and i in axis.leaves:
            totals["batch"] += leaf.bytes
        elif re.search(r"(?i)(?:\b|_)opt|\.(?:mu|nu|trace)\b", leaf.name):
            totals["optimiser state"] += leaf.bytes
        else:
            totals["parameters and other state"] += leaf.bytes
    return tuple(Share(name, total // mapped) for name, total in totals.items() if total)


def _room(evidence: Evidence, platform: str, call: Call, mapped: int) -> tuple[int, int | None]:
    """(what the notebook's other arrays hold, what is available to the call and its arguments)"""
    resident = sum(leaf.bytes for leaf in call.leaves if leaf.on_device) // mapped
    if platform != "gpu":
        available = evidence.host.available if evidence.host else None
        return 0, None if available is None else available + resident
    gpu = evidence.first_gpu
    if gpu is None:
        return 0, None
    memory = gpu_memory(evidence, once_started(evidence, gpu))
    held = max(gpu.pool.in_use - resident, 0) if gpu.pool else 0
    return held, memory.room_beside(held) if memory.usable else None


def _is_whole_pool(evidence: Evidence, available: int | None) -> bool:
    memory = gpu_memory(evidence, evidence.first_gpu)
    fixed = memory.allocator.kind in ("preallocated", "on-demand")
    return bool(fixed and memory.cap and available and available >= memory.cap * _WHOLE_POOL)


def _activations(evidence: Evidence) -> tuple[Share, ...]:
    forward = [conv for conv in evidence.convs if conv.kind == "forward"]
    shares = {Share(conv.layer or f"the conv that makes {conv.result}", conv.result.bytes): None for conv in forward}
    return tuple(sorted(shares, key=lambda share: -share.bytes)[:_MOST_ACTIVATIONS])
