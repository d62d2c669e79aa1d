"""Plans one call: its convs, its memory, its largest batch, and the ways to need less."""

import math
import re
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

from convmagic.logs.convs.matching import failing_first
from convmagic.logs.reader import read_log
from convmagic.model.conv_limits import why_unsupported
from convmagic.model.evidence import Batch, Evidence, Gpu, Plan, Share
from convmagic.model.messages import DriverFull, Unsupported
from convmagic.model.plan import NO_BATCH
from convmagic.model.units import release
from convmagic.probes.attempts import attempt
from convmagic.shapes.mismatch import in_trace
from convmagic.steps import batch, hooks
from convmagic.steps.call import Call
from convmagic.steps.capture import Captured
from convmagic.steps.convs import find_convs, layers_of
from convmagic.steps.fitting import budget_within
from convmagic.steps.need import Need, XlaPlan, room
from convmagic.steps.picture import with_picture
from convmagic.steps.search import Variant, as_written, search
from convmagic.steps.ways_out import TypedCall, WaysOut, donation

_WEIGHTS, _MOMENTS, _BATCH = "parameters and other state", "optimiser state", "batch"
_MOMENT = r"(?i)(?:\b|_)opt(?:\b|_|imi[sz]er|state)|\.(?:mu|nu|trace)\b"
_SIDE_STEP = 32  # networks halve their input about five times
_NEAR = 1.3  # XLA's plan at one batch says enough about another within this factor
_UNCONFIRMED_BATCH = 0.9


class Planner:
    """`memory` is that of another GPU to plan for. Raises CallError for a `batch_option` that does not apply."""

    def __init__(
        self, call: Call, typed: TypedCall | None = None, batch_option: str | None = None, memory: int | None = None
    ) -> None:
        self._call, self._typed, self._memory = call, typed, memory
        self._captured, text = (typed.captured, typed.text) if typed else (Captured(call), call.name)
        self._axis = batch.named(self._call, batch_option) if batch_option else attempt(batch.find, self._call)
        self._plan = Plan(text, "gpu" if memory else self._call.platform, imagined=bool(memory))
        self._on_gpu = self._plan.platform == "gpu"
        # A plan for the CPU is no guide to a GPU.
        self._asks_xla = self._call.platform == self._plan.platform

    def picture(self, evidence: Evidence) -> Plan:
        """The plan of a call that has just failed. Nothing is compiled, so it comes at once."""
        need = as_written(self._call, self._on_gpu).need
        if evidence.program_bytes and (temporary := evidence.program_bytes + (evidence.program_arguments or 0)):
            fixed = need.account.fixed()
            need = need.confirmed(XlaPlan(fixed, max(temporary - fixed, 0)))
        self._find_room(evidence)
        self._settle(self._call, need)
        return self._plan

    def plan(self, evidence: Evidence, so_far: Callable[[str, Evidence], None] = lambda *_: None) -> Evidence:
        """`so_far` is given the present step, and what is known before it."""
        if self._memory:
            described = Gpu(0, "as described", None, self._memory, 0, self._memory, 0)
            evidence = replace(evidence, gpus=(described,), holders=())
        self._convs = find_convs(self._call, self._captured.is_jitted)
        convs = [replace(conv, failed=bool(why_unsupported(conv, evidence))) for conv in self._convs]
        mismatch = in_trace(convs, self._typed.arguments.shapes if self._typed else {})
        evidence = replace(evidence, convs=failing_first(convs), mismatch=mismatch)
        if what := self._captured.stopped_at:
            self._note(
                f"Partial: the check stopped after {self._call.name}, where the call would {what}.", partial=True
            )
        if any(conv.failed for conv in convs):
            self._note("A conv would fail, so there is no memory plan.")
            return replace(evidence, plan=self._plan)
        try:
            self._plan_memory(evidence, lambda step: so_far(step, replace(evidence, plan=self._plan)))
        except Exception as error:  # the convs and the estimate are worth showing without the rest
            lead = "XLA did not confirm the estimate" if self._plan.estimate else "There is no memory plan"
            self._note(f"{lead} ({type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]}).")
            # Only the compiler knows what this version of XLA fuses, and whether cuDNN can start.
            said = read_log("", str(error)).messages
            evidence = replace(evidence, messages=tuple(s for s in said if s.means(Unsupported, DriverFull)))
        return replace(evidence, plan=self._plan)

    def _plan_memory(self, evidence: Evidence, show: Callable[[str], None]) -> None:
        call, available = self._call, self._find_room(evidence)
        if not self._captured.is_jitted:
            self._note("The call is not one jitted step. It is planned as one, and may need more.")
        if not self._on_gpu:
            self._note("This is a plan for the CPU, against RAM. It says nothing certain about a GPU.")
        if self._memory:
            sure = "XLA planned it for this machine's GPU, and another kind needs a few percent more or less."
            unsure = "With no GPU here, XLA cannot confirm it, and its plan may differ by about a fifth either way."
            self._note(
                f"That GPU is taken to be empty, with the present settings. {sure if self._asks_xla else unsure}"
            )
        plain = as_written(call, self._on_gpu)
        self._settle(call, plain.need)
        show("Asking XLA to confirm the estimate…")
        confirming = call.ask_xla(call.program, self._on_gpu) if self._asks_xla else None
        other = attempt(self._plan_near_the_limit, plain.need, available) if available and not call.policy else None
        if confirming:
            self._settle(call, (plain := replace(plain, need=plain.need.confirmed(confirming.result()))).need)
        if available is None:
            return
        saving, donors = donation(call, self._axis.inputs if self._axis else ())
        self._plan = replace(self._plan, donation_saving=saving * (saving > plain.need.total() / 100))
        if call.policy and self._captured.is_jitted:
            self._plan_as_fitted(plain, call.policy.memory or budget_within(available))
            return
        scaled = self._add_batch(plain.need, other, available)
        if plain.need.total() > available:
            show("Pricing the ways out…")
            can_fit = hooks.can_fit() and self._captured.is_jitted
            fitted = attempt(search, call, plain, budget_within(available), self._asks_xla) if can_fit else None
            ways, found, gpu = WaysOut(call, plain.need, available, self._typed), self._plan.batch, evidence.first_gpu
            options = ways.ranked(
                ways.donate(saving, donors),
                ways.fit(fitted) if fitted else None,
                ways.accumulate(found, fitted) if found else None,
                ways.bfloat16() if self._on_gpu and gpu and release(gpu.capability) >= (8, 0) else None,
                ways.shrink(found, self._axis, scaled, self._sides()) if found and self._axis else None,
            )
            self._plan = replace(self._plan, options=options)

    def _find_room(self, evidence: Evidence) -> int | None:
        totals = Counter[str]()
        for at, value in enumerate(self._call.program.inputs):
            totals[self._group(at)] += value.bytes
        held, available = room(evidence, self._on_gpu, 0 if self._memory else self._call.resident)
        shares = tuple(Share(name, totals[name]) for name in (_WEIGHTS, _MOMENTS, _BATCH) if totals[name])
        self._plan = replace(self._plan, held=held, available=available, shares=shares)
        return available

    def _settle(self, call: Call, need: Need) -> None:
        program = need.account.program
        groups = dict.fromkeys(program.outputs, "results") | {v: self._group(at) for at, v in enumerate(program.inputs)}
        plan = replace(self._plan, need=need.total(), planned=need.planned(), estimate=not need.is_confirmed)
        self._plan = with_picture(plan, need, groups, layers_of(call))

    def _plan_as_fitted(self, plain: Variant, budget: int) -> None:
        variant = search(self._call, plain, budget, self._asks_xla)
        if variant.changes:
            self._draw(variant)
        note = f"The call is fitted: it {variant.description}" + f", for {variant.cost}" * bool(variant.changes)
        self._note(f"{note}.")
        self._plan = replace(self._plan, batch=self._batch())

    def _draw(self, variant: Variant) -> Plan:
        call = Call(variant.jaxpr, self._call.lowering, self._call.names)
        call.program = variant.need.account.program
        self._settle(call, variant.need)
        if variant.changes:
            self._plan = replace(self._plan, turn=None)  # the passes take turns
        return self._plan

    def pictures(self, evidence: Evidence, budget: int | None, *variants: Variant) -> list[Plan]:
        available = self._find_room(evidence)
        self._plan = replace(self._plan, available=budget or available)
        return list(map(self._draw, variants))

    # The batch

    def _batch(self) -> Batch | None:
        if (axis := self._axis) is None:
            self._note(NO_BATCH)
            return None
        names, mapped = tuple(self._call.names[at] for at in axis.inputs), self._call.mapped or 1
        return Batch(names, axis.dim + bool(self._call.lowering.replicas), axis.length * mapped, axis.shards * mapped)

    def _plan_near_the_limit(self, need: Need, available: int) -> "tuple[int, Future[XlaPlan]] | None":
        """Asks XLA about the largest batch that may fit, unless the call's own batch is near enough to it."""
        if (axis := self._axis) is None or not self._asks_xla:
            return None
        length = axis.largest(replace(need, scale=1), available)
        if not length or axis.length / _NEAR <= length <= axis.length * _NEAR:
            return None
        other = axis.resized(length)
        return length, other.ask_xla(other.program, self._on_gpu)

    def _add_batch(self, need: Need, other: "tuple[int, Future[XlaPlan]] | None", available: int) -> Need:
        """Returns the need as XLA's plan has it near the limit."""
        if (found := self._batch()) is None or (axis := self._axis) is None:
            return need
        if axis.length > 1 and axis.count_not_growing:
            said = f"{axis.count_not_growing} of its convs and products stayed at a batch of {axis.length:,} when "
            said += f"{', '.join(found.names)} grew, so no size can be suggested. Take their size from that argument."
            self._plan = replace(self._plan, batch=replace(found, note=said))
            return need
        fits, planned = need.total() <= available, axis.length
        if other and (plan := attempt(other[1].result)):
            need, planned = need.confirmed(plan, axis.at(other[0])), other[0]
        length = axis.largest(need, available)
        if need.is_confirmed and not planned / _NEAR <= length <= planned * _NEAR:
            need = replace(need, scale=max(need.scale, 1)) if length > planned else need
            length = axis.largest(need, int(available * _UNCONFIRMED_BATCH)) or length
        length = max(length, axis.length) if fits else min(length, axis.length - axis.multiple)
        each, image, note = found.size // axis.length, None, None
        if length + axis.multiple > batch.MOST * _UNCONFIRMED_BATCH:
            note = "The search stops there; more may fit."
        elif axis.multiple * each > found.devices:
            note = f"The call takes multiples of {axis.multiple * each:,}{'' if length else ', and none fits'}."
        elif not length and not (image := self._largest_image(axis, need, available)):
            note = "It does not fit with one small example either: the rest of its arguments are too big."
        self._plan = replace(self._plan, batch=replace(found, largest=length * each, largest_image=image, note=note))
        return need

    def _largest_image(self, axis: batch.Axis, need: Need, available: int) -> tuple[int, ...] | None:
        """The largest image that fits alone. What grows with the batch is taken to grow with the area too."""
        sides = self._sides()
        for longest in range(max(sides, default=0) // _SIDE_STEP * _SIDE_STEP, 0, -_SIDE_STEP):
            image = [max(n * longest // max(sides) // _SIDE_STEP * _SIDE_STEP, min(n, _SIDE_STEP)) for n in sides]
            if need.total(axis.at(axis.multiple * math.prod(image) / math.prod(sides))) <= available * 0.97:
                return tuple(image)
        return None

    def _sides(self) -> list[int]:
        first = self._convs[0].tensor("input") if self._convs else None
        return [n for label in "012" if first and (n := first.extent(label))]

    def _group(self, at: int) -> str:
        if self._axis and at in self._axis.inputs:
            return _BATCH
        return _MOMENTS if re.search(_MOMENT, self._call.names[at]) else _WEIGHTS

    def _note(self, caveat: str, partial: bool = False) -> None:
        self._plan = replace(self._plan, caveats=(*self._plan.caveats, caveat), partial=partial or self._plan.partial)
