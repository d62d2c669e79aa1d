"""Plans one call without running it."""

import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import jax

from convmagic.logs.convs.matching import failing_first
from convmagic.logs.reader import read_log
from convmagic.model.conv_limits import why_unsupported
from convmagic.model.evidence import Batch, Evidence, Gpu, Plan, Share
from convmagic.model.messages import DriverFull, Unsupported
from convmagic.model.units import release
from convmagic.planning import CallError, batch_axis, batch_size, devices, xla_plan
from convmagic.planning.account import account
from convmagic.planning.batch_search import BatchSearch
from convmagic.planning.batch_size import Growth
from convmagic.planning.need import UNCONFIRMED, Need
from convmagic.planning.picture import with_picture
from convmagic.planning.subprograms import inner
from convmagic.planning.tracing import Call, describe_error
from convmagic.planning.ways_out import WaysOut
from convmagic.shapes.mismatch import in_trace

_WEIGHTS, _MOMENTS, _BATCH = "parameters and other state", "optimiser state", "batch"
_NO_AXIS = "No batch axis that the work depends on was found. Name it with --batch NAME:AXIS."
_SIDE_STEP = 32  # networks halve their input about five times
_SQUEEZED = "XLA fits it by making cheap values anew, which leaves little room for other arrays."


class CallPlanner:
    """`memory` is that of another GPU to plan for. Raises CallError, and whatever the call raises when it is traced."""

    def __init__(self, call: Call, text: str, batch_option: str | None, memory: int | None) -> None:
        self._call, self._text, self._memory = call, text, memory
        self._platform, self._trace = jax.default_backend(), call.trace()
        if not inner(self._trace.jaxpr).eqns and not self._trace.stopped_at:
            raise CallError("only JAX calls can be checked, and this one's Python ran without a JAX operation")
        mapped = xla_plan.pmap_devices(self._trace)
        pmap = mapped if mapped > 1 or "pmap" in type(call.function).__name__.lower() else None
        if batch_option:
            self._axis: batch_axis.BatchAxis | None = batch_axis.named(call.leaves, batch_option, pmap)
        else:
            self._axis = batch_axis.infer(call.leaves, self._trace, pmap)

    def plan(self, evidence: Evidence, so_far: Callable[[str, Evidence], None]) -> Evidence:
        """`so_far` is given the present step, and what is known before it."""
        if self._memory:
            evidence = replace(
                evidence, gpus=(Gpu(0, "as described", None, self._memory, 0, self._memory, 0),), holders=()
            )
        convs = [replace(item.conv, failed=bool(why_unsupported(item.conv, evidence))) for item in self._trace.convs]
        mismatch = in_trace(convs, {leaf.name: leaf.struct.shape for leaf in self._call.leaves})
        evidence = replace(evidence, convs=failing_first(convs), mismatch=mismatch)
        self._plan = Plan(self._text, "gpu" if self._memory else self._platform, imagined=bool(self._memory))
        if self._trace.stopped_at:
            self._note(f"Partial: the trace stopped where the call {self._trace.stopped_at}.", partial=True)
        if any(conv.failed for conv in convs):
            self._note("A conv would fail, so there is no memory plan.")
            return replace(evidence, plan=self._plan)
        try:
            self._plan_memory(evidence, lambda step: so_far(step, replace(evidence, plan=self._plan)))
        except Exception as error:  # the convs and the estimate are worth showing without the rest
            lead = "XLA did not confirm the estimate" if self._plan.estimate else "There is no memory plan"
            self._note(f"{lead} ({describe_error(error)}).")
            # Only the compiler knows what this version fuses, and whether cuDNN can start.
            said = read_log("", str(error)).messages
            evidence = replace(evidence, messages=tuple(s for s in said if s.means(Unsupported, DriverFull)))
        return replace(evidence, plan=self._plan)

    def _plan_memory(self, evidence: Evidence, show: Callable[[str], None]) -> None:
        unit, on_gpu = xla_plan.find_unit(self._trace), self._plan.platform == "gpu"
        program = unit.program()
        given = {value: at for value, at in zip(program.inputs, unit.leaves, strict=True) if at is not None}
        groups = dict.fromkeys(program.outputs, "results") | {value: self._group(at) for value, at in given.items()}
        paths = {value: self._call.leaves[at].name for value, at in given.items()}
        totals = Counter[str]()
        for value in given:
            totals[groups[value]] += value.bytes
        resident = sum(value.bytes for value, at in given.items() if self._call.leaves[at].on_device)
        held, available = devices.room(evidence, on_gpu, resident)
        shares = tuple(Share(name, totals[name]) for name in (_WEIGHTS, _MOMENTS, _BATCH) if totals[name])
        self._plan = replace(self._plan, held=held, available=available, shares=shares)
        if unit.name is None:
            self._note("The call is not one jitted step. It is planned as one, and may need more.")
        if not on_gpu:
            self._note("This is a plan for the CPU, against RAM. It says nothing certain about a GPU.")

        def settle(need: Need, estimate: bool) -> Need:
            plan = replace(self._plan, need=need.total(), planned=need.planned(), estimate=estimate)
            self._plan = with_picture(plan, need, groups, paths)
            return need

        need = settle(Need(account(program, unit.donated), on_gpu, UNCONFIRMED), estimate=True)
        show("Asking XLA to confirm the estimate…")
        asks_xla = self._platform == self._plan.platform  # a plan for the CPU is no guide to a GPU
        confirming = unit.start_planning(on_gpu) if asks_xla else None
        whole_pool = bool(on_gpu and available and not self._memory and devices.is_whole_pool(evidence, available))
        search = self._start_search(need, available, whole_pool) if available else None
        if confirming:
            if search:
                search.start_planning()
            need = need.confirmed(confirming.result())
        largest = search and (search.confirmed(need) if confirming else search.estimated(need))
        if largest and largest.squeezed and available and largest.need.total() <= available < need.total():
            need = largest.need
            self._note(_SQUEEZED)
        settle(need, estimate=not confirming)
        if self._memory:
            sure = "XLA planned it for this machine's GPU, and another kind needs a few percent more or less."
            unsure = "With no GPU here, XLA cannot confirm it, and its plan may differ by about a fifth either way."
            self._note(f"That GPU is taken to be empty, with this kernel's settings. {sure if asks_xla else unsure}")
        if available is None:
            return
        growth = search.growth if search else None
        if growth and largest:
            self._add_batch(growth, largest.need, max(largest.length, growth.length * (need.total() <= available)))
        saving, donors = unit.donation(program, self._axis.leaves if self._axis and growth else ())
        self._plan = replace(self._plan, donation_saving=saving * (saving > need.total() / 100))
        if need.total() > available:
            show("Pricing the ways out…")
            ways = WaysOut(need, available, unit, self._call, totals[_WEIGHTS], bool(totals[_MOMENTS]))
            self._add_options(ways, evidence, growth, saving, donors)

    def _start_search(self, need: Need, available: int, whole_pool: bool) -> BatchSearch | None:
        """None if no batch can be suggested. The plan then says why."""
        if (axis := self._axis) is None:
            self._note(_NO_AXIS)
            return None
        names = tuple(self._call.leaves[at].name for at in axis.leaves)
        batch = Batch(names, axis.axis, axis.length * axis.devices // axis.shards, axis.devices)
        try:
            search = BatchSearch(self._call, axis, need, available, whole_pool)
        except Exception as error:
            note = f"It cannot be planned at another size ({describe_error(error)})."
        else:
            if not search.growth.is_batch:
                self._note(_NO_AXIS)
                return None
            if not search.growth.staying:
                self._plan = replace(self._plan, batch=batch)
                return search
            note = f"{search.growth.staying} of its convs and products stayed at a batch of {axis.length:,} when "
            note += f"{', '.join(names)} grew, so no size can be suggested. Take their size from that argument."
        self._plan = replace(self._plan, batch=replace(batch, note=note))
        return None

    def _add_batch(self, growth: Growth, need: Need, length: int) -> None:
        batch, available = self._plan.batch, self._plan.available or 0
        assert batch is not None
        each, image, note = batch.size // growth.length, None, None
        if length + growth.multiple > batch_size.MOST:
            note = "The search stops there; more may fit."
        elif growth.multiple * each > batch.devices:
            note = f"The call takes multiples of {growth.multiple * each:,}{'' if length else ', and none fits'}."
        elif length and self._trace.is_fitted:
            note = "That is with what the step recomputes now. At a larger batch it recomputes more, if it can."
        elif not length and not (image := self._largest_image(growth, need, available)):
            note = "It does not fit with one small example either: the rest of its arguments are too big."
        self._plan = replace(self._plan, batch=replace(batch, largest=length * each, largest_image=image, note=note))

    def _largest_image(self, growth: Growth, need: Need, available: int) -> tuple[int, ...] | None:
        """What grows with the batch is taken to grow with the area too."""
        sides = self._sides()
        for longest in range(max(sides, default=0) // _SIDE_STEP * _SIDE_STEP, 0, -_SIDE_STEP):
            image = [max(n * longest // max(sides) // _SIDE_STEP * _SIDE_STEP, min(n, _SIDE_STEP)) for n in sides]
            if need.total(growth.at(growth.multiple * math.prod(image) / math.prod(sides))) <= available * 0.97:
                return tuple(image)
        return None

    def _sides(self) -> list[int]:
        first = self._trace.convs[0].conv.tensor("input") if self._trace.convs else None
        return [n for label in "012" if first and (n := first.extent(label))]

    def _add_options(
        self, ways: WaysOut, evidence: Evidence, growth: Growth | None, saving: int, donors: list[int]
    ) -> None:
        batch, gpu = self._plan.batch, evidence.first_gpu
        arguments = {self._call.leaves[at].argument for at in donors}
        has_bfloat16 = ways.need.on_gpu and gpu and release(gpu.capability) >= (8, 0)
        options = ways.ranked(
            ways.donate(saving, arguments),
            ways.recompute(self._plan.imagined),
            ways.accumulate(batch, growth) if batch and growth else None,
            ways.bfloat16() if has_bfloat16 else None,
            ways.shrink(batch, growth, self._sides()) if batch and growth else None,
        )
        self._plan = replace(self._plan, options=options)

    def _group(self, leaf: int) -> str:
        if self._axis and leaf in self._axis.leaves:
            return _BATCH
        is_moment = re.search(
            r"(?i)(?:\b|_)opt(?:\b|_|imi[sz]er|state)|\.(?:mu|nu|trace)\b", self._call.leaves[leaf].name
        )
        return _MOMENTS if is_moment else _WEIGHTS

    def _note(self, caveat: str, partial: bool = False) -> None:
        self._plan = replace(self._plan, caveats=(*self._plan.caveats, caveat), partial=partial or self._plan.partial)
