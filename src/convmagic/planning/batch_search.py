"""Finds the largest batch that fits or, if one example is too big, the largest input."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from convmagic.model.evidence import Batch
from convmagic.planning import memory_plan
from convmagic.planning.batch_axis import BatchAxis
from convmagic.planning.memory_need import Need, Planner
from convmagic.planning.recomputation import RecomputingBatch, largest_with_recomputing
from convmagic.planning.tracing import Call, Trace, describe_error

_MOST = 2**20
_USUAL_ROUNDS, _MOST_ROUNDS = 4, 7
_LARGEST_MULTIPLE = 256
_CLOSE_ENOUGH = 0.96
_SIDE_STEP = 32  # networks halve their input about five times


@dataclass(frozen=True)
class BatchSearch:
    """A count is of the examples on one device, in units of `multiple`."""

    call: Call
    planner: Planner
    axis: BatchAxis
    available: int
    progress: Callable[[str], None]
    multiple: int = 1
    _traces: dict[int, Trace] = field(default_factory=dict, init=False)

    @property
    def _own_count(self) -> int:
        return self.axis.length // self.axis.shards // self.multiple

    def run(self, trace: Trace, own: Need, planned: Callable[[], None]) -> Batch | None:
        """None if the axis turns out not to be the batch. Calls `planned` once the call's own plan is in."""
        names = tuple(self.call.leaves[i].name for i in self.axis.leaves)
        batch = Batch(names, self.axis.axis, self._examples(self._own_count), self.axis.devices)
        needs: dict[int, int] = {}
        try:
            other = self.call.trace(self._shapes(self._own_count // 2 or 2))  # while the call's own plan compiles
            if self._flops(other) == self._flops(trace) > 0:
                return None
            fixed, plans = self._fixed(own), {self._own_count: own}
            needs |= {0: fixed, self._own_count: own.total}
            planned()
            if found := self._with_recomputing(plans, fixed):
                return replace(batch, largest=self._examples(found.largest), note=self._recomputing_note(found))
            needs |= {count: need.total for count, need in plans.items()}
            count = largest(self._need_at, needs, self.available)
            if count == 0 and 1 not in needs:
                needs[1] = self._need_at(1)
                count = int(needs[1] <= self.available)
            image = None if count or self.multiple > 1 else self._largest_image(needs[1])
        except Exception as error:
            if self.multiple == 1 and (multiple := self._required_multiple()) > 1:
                return replace(self, multiple=multiple).run(trace, own, planned)
            count = _largest_planned(needs, self.available)
            lead = "More may fit, but it cannot be planned" if count else "It cannot be planned at another size"
            return replace(batch, largest=self._examples(count) or None, note=f"{lead} ({describe_error(error)}).")
        return replace(batch, largest=self._examples(count), largest_image=image, note=self._note(count, bool(image)))

    def _fixed(self, own: Need) -> int:
        """The least that any batch needs: the other arguments, and their copies where they are not donated."""
        batch = sum(self.call.leaves[i].bytes for i in self.axis.leaves)
        copies = max(memory_plan.donation_saving(own.unit) - batch, 0)
        return own.arguments + (copies - batch) // self.planner.mapped

    def _with_recomputing(self, plans: dict[int, Need], fixed: int) -> RecomputingBatch | None:
        def array_at(count: int) -> int:
            return memory_plan.largest_array(self._trace_at(count).jaxpr, self.planner.shards)

        beyond_search = self._own_count * self.available > _MOST * (plans[self._own_count].planned - fixed)
        if beyond_search or not self.planner.has_whole_pool:
            return None
        return largest_with_recomputing(self._plan_at, array_at, plans, fixed, self.available)

    def _recomputing_note(self, found: RecomputingBatch) -> str:
        note = f"Above about {self._examples(found.without_recomputing):,}, XLA may recompute activations to fit. "
        note += "That is slower, and leaves little room for other arrays."
        return " ".join(filter(None, [note, self._note(found.largest, False)]))

    def _note(self, count: int, smaller_input_fits: bool) -> str | None:
        if count == _MOST:
            return "The search stops there; more may fit."
        if self.multiple > 1:
            return f"The call takes multiples of {self._examples(1):,}{'' if count else ', and none fits'}."
        if count or smaller_input_fits:
            return None
        return "It does not fit with one small example either: the rest of its arguments are too big."

    def _examples(self, count: int) -> int:
        return count * self.multiple * self.axis.devices

    def _flops(self, trace: Trace) -> int:
        return sum(found.conv.flops or 0 for found in trace.convs)

    def _required_multiple(self) -> int:
        """A step that accumulates gradients, or shards its input, splits the batch in equal parts."""
        own = self._own_count
        for part in [n for n in range(1, min(own, _LARGEST_MULTIPLE) + 1) if own % n == 0]:
            with contextlib.suppress(Exception):
                self.call.trace(self._shapes(own + part))
                return part
        return 1

    def _trace_at(self, count: int) -> Trace:
        if count not in self._traces:
            self.progress(f"Looking for the largest batch: planning {self._examples(count):,}…")
            self._traces[count] = self.call.trace(self._shapes(count))
        return self._traces[count]

    def _plan_at(self, count: int) -> Need:
        return self.planner.start(self._trace_at(count))

    def _need_at(self, count: int) -> int:
        return self._plan_at(count).total

    def _shapes(self, count: int) -> dict[int, tuple[int, ...]]:
        at, length = self.axis.axis, count * self.multiple * self.axis.shards
        shapes = {i: self.call.leaves[i].struct.shape for i in self.axis.leaves}
        return {i: (*shape[:at], length, *shape[at + 1 :]) for i, shape in shapes.items()}

    def _largest_image(self, need: int) -> tuple[int, ...] | None:
        shapes, start = self._shapes(1), self.axis.axis + 1
        first = self.call.trace(shapes).convs[0].conv
        sides = [n for label in "012" if (n := first.tensor("input").extent(label))]
        steps = max(sides) // _SIDE_STEP

        def scaled(n: int, count: int) -> int:
            return max(n * count // steps // _SIDE_STEP, 1) * _SIDE_STEP if n in sides and n >= _SIDE_STEP else n

        def need_at(count: int) -> int:
            self.progress(f"Planning inputs of {'×'.join(str(scaled(n, count)) for n in sides)}…")
            # Masks and other labels of the images' size shrink with them.
            resized = {i: (*s[:start], *(scaled(n, count) for n in s[start:])) for i, s in shapes.items()}
            return self.planner.start(self.call.trace(resized)).total

        count = largest(need_at, {steps: need}, self.available, power=len(sides), most=steps) if steps > 1 else 0
        return tuple(scaled(n, count) for n in sides) if count else None


def largest(
    need_at: Callable[[int], int], needs: dict[int, int], available: int, power: int = 1, most: int = _MOST
) -> int:
    """The largest count that was planned and fits, or 0. Need grows with `count ** power`.

    `needs` holds the plans made so far, and gains the new ones. Each estimate is planned in its turn.
    """
    for done in range(_MOST_ROUNDS):
        low = _largest_planned(needs, available)
        high = min((count for count, need in needs.items() if need > available and count > low), default=most + 1)
        if high - low <= 1 or (low and needs[low] >= available * _CLOSE_ENOUGH):
            break
        # Recomputed plans grow slowly, so estimates from them can stay just too high.
        stalled = high in needs and low < high * 0.8
        if done >= _USUAL_ROUNDS and not stalled:
            break
        nearest = sorted(needs, key=lambda count: abs(needs[count] - available))
        a, b = (low, high) if low and high in needs else (nearest[0], nearest[1] if nearest[1:] else 0)
        slope = (needs[a] - needs.get(b, 0)) / (a**power - b**power)
        if slope <= 0:
            estimate = (low + high) // 2 if high in needs else low * 2
        else:
            estimate = int(max(a**power + (available * 0.99 - needs[a]) / slope, 0) ** (1 / power))
        if stalled and done >= _USUAL_ROUNDS - 1:
            estimate = min(estimate, int(high * 0.85))
        estimate = min(max(estimate, low + 1), high - 1)
        needs[estimate] = need_at(estimate)
    return _largest_planned(needs, available)


def _largest_planned(needs: dict[int, int], available: int) -> int:
    return max((count for count, need in needs.items() if need <= available), default=0)
