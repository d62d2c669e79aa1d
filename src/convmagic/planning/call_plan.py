"""Plans one call without running it."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple

import jax

from convmagic.logs.matching import failing_first
from convmagic.logs.reader import read_log
from convmagic.model.conv_limits import why_unsupported
from convmagic.model.evidence import Batch, Evidence, Gpu, Plan, Share
from convmagic.model.messages import DriverFull, Unsupported
from convmagic.model.units import release
from convmagic.planning import CallError, batch_axis, batch_size, devices, xla_plan
from convmagic.planning.account import account
from convmagic.planning.batch_size import Growth
from convmagic.planning.need import UNCONFIRMED, Need, XlaPlan
from convmagic.planning.picture import with_picture
from convmagic.planning.subprograms import inner
from convmagic.planning.tracing import Call, describe_error
from convmagic.planning.ways_out import WaysOut
from convmagic.probes import steps
from convmagic.probes.attempts import attempt

_WEIGHTS, _MOMENTS, _BATCH = "parameters and other state", "optimiser state", "batch"
_NO_AXIS = "No batch axis that the work depends on was found. Name it with --batch NAME:AXIS."
_SIDE_STEP = 32  # networks halve their input about five times
# XLA can squeeze a batch of up to about 1.5 times the plain one into its pool. Its plan for one beyond that is the
# least that it can reach. With large arrays their packing decides, and whether a squeezed batch runs is chance.
_BEYOND_SQUEEZING = 1.6
_NEAR = 1.5  # a plan for a batch within this factor of the limit stands for the limit
_LARGE_ARRAY = 0.04  # of the pool
_SQUEEZING_AIM = 0.95  # of the pool. XLA stops there, and what it leaves is for its own packing to overshoot into.
_SQUEEZED = "XLA fits it by making cheap values anew, which leaves little room for other arrays."


class _OtherSize(NamedTuple):
    length: int
    squeezed: bool
    plan: "Future[XlaPlan]"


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
        evidence = replace(evidence, convs=failing_first(convs))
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
            said = read_log("", str(error)).signals
            evidence = replace(evidence, signals=tuple(s for s in said if s.means(Unsupported, DriverFull)))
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
        growth, other = self._growth(need, asks_xla, whole_pool) if available else (None, None)
        near = need = need.confirmed(confirming.result()) if confirming else need
        if growth and other:
            plan = other.plan.result()
            if other.squeezed:
                plan = plan._replace(temporary=round(sum(plan) / _SQUEEZING_AIM) - plan.fixed)
            near = need.confirmed(plan, growth.at(other.length))
        if other and other.squeezed and available and near.total() <= available < need.total():
            need = near
            self._note(_SQUEEZED)
        settle(need, estimate=not confirming)
        if self._memory:
            sure = "XLA planned it for this machine's GPU, and another kind needs a few percent more or less."
            unsure = "With no GPU here, XLA cannot confirm it, and its plan may differ by about a fifth either way."
            self._note(f"That GPU is taken to be empty, with this kernel's settings. {sure if asks_xla else unsure}")
        if available is None:
            return
        if growth:
            confirmed = other.length if other else growth.length if confirming else batch_size.MOST
            own = growth.length * (need.total() <= available)
            self._add_batch(growth, near, max(growth.largest(near, available, confirmed), own))
        saving, donors = unit.donation(program, self._axis.leaves if self._axis and growth else ())
        self._plan = replace(self._plan, donation_saving=saving * (saving > need.total() / 100))
        if need.total() > available:
            show("Pricing the ways out…")
            ways = WaysOut(need, available, unit, self._call, totals[_WEIGHTS], bool(totals[_MOMENTS]))
            self._add_options(ways, evidence, growth, saving, donors)

    def _growth(self, need: Need, asks_xla: bool, whole_pool: bool) -> tuple[Growth | None, _OtherSize | None]:
        """From a trace near the limit. XLA plans that as well, unless the call's own plan says as much."""
        axis, fixed = self._axis, need.account.fixed()
        if axis is None:
            self._note(_NO_AXIS)
            return None, None
        names = tuple(self._call.leaves[at].name for at in axis.leaves)
        batch = Batch(names, axis.axis, axis.length * axis.devices // axis.shards, axis.devices)
        available, plain = self._plan.available or 0, replace(need, scale=1)
        array = max((life.value.bytes for life in need.account.lifetimes if not need.account.is_fixed(life)), default=0)

        def aim_for(times: float) -> tuple[int, bool]:
            squeezed = whole_pool and 0 < array * times <= available * _LARGE_ARRAY
            # A step may split its batch, most often in a power of two.
            step = math.lcm(math.gcd(axis.length, 8 * axis.shards), axis.shards)
            length = min(axis.length * times * (_BEYOND_SQUEEZING if squeezed else 1), batch_size.MOST)
            return max(int(length) // step, 1) * step, squeezed

        own = sum(self._call.leaves[at].bytes for at in axis.leaves)
        times = (available - fixed + own) / (plain.total() - fixed + own + 1)  # if all temporaries grow
        aim, squeezed = aim_for(times)
        try:
            length, unit = self._traced_near(axis, aim)
        except Exception as error:
            note = f"It cannot be planned at another size ({describe_error(error)})."
            self._plan = replace(self._plan, batch=replace(batch, note=note))
            return None, None
        growth = batch_size.measure(need.account.program, unit.program(), axis, length)
        if not growth.is_batch:
            self._note(_NO_AXIS)
            return None, None
        if growth.staying:
            note = f"{growth.staying} of its convs and products stayed at a batch of {axis.length:,} when "
            note += f"{', '.join(names)} grew, so no size can be suggested. Take their size from that argument."
            self._plan = replace(self._plan, batch=replace(batch, note=note))
            return None, None
        self._plan = replace(self._plan, batch=batch)
        reach = growth.largest(plain, available) / axis.length
        # The first guess is far off if most temporaries are the weights' gradients.
        if asks_xla and not times / _NEAR < reach < times * _NEAR:
            times, (aim, squeezed) = reach, aim_for(reach)
            if aim not in (length, axis.length):
                length, unit = attempt(self._traced_near, axis, aim) or (length, unit)
        says_more = asks_xla and length == aim and (squeezed or not 1 / 2 < times < 2)
        return growth, _OtherSize(length, squeezed, unit.start_planning(need.on_gpu, squeezed)) if says_more else None

    def _traced_near(self, axis: batch_axis.BatchAxis, aim: int) -> tuple[int, xla_plan.Unit]:
        """At that length if the step takes it. It is sure to take twice its own."""

        def at(length: int) -> tuple[int, xla_plan.Unit]:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "convmagic.fit")  # about a size that nobody asked for
                return length, xla_plan.find_unit(self._call.trace(axis.shapes(self._call.leaves, length)))

        return (attempt(at, aim) if aim not in (axis.length, 2 * axis.length) else None) or at(2 * axis.length)

    def _add_batch(self, growth: Growth, need: Need, length: int) -> None:
        batch, available = self._plan.batch, self._plan.available or 0
        assert batch is not None
        each, image, note = batch.size // growth.length, None, None
        if length + growth.multiple > batch_size.MOST:
            note = "The search stops there; more may fit."
        elif growth.multiple * each > batch.devices:
            note = f"The call takes multiples of {growth.multiple * each:,}{'' if length else ', and none fits'}."
        elif length and steps.is_fitted(self._call.function):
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
