"""Finds the largest batch that fits: the account says where to look, and XLA plans a size near there."""

import math
import warnings
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple

from convmagic.planning import batch_size, xla_plan
from convmagic.planning.batch_axis import BatchAxis
from convmagic.planning.need import Need, XlaPlan
from convmagic.planning.tracing import Call
from convmagic.probes.attempts import attempt

_NEAR = 1.5  # a plan stands for the batches within this factor of its own
_MOST_PLANS = 3
# XLA can squeeze a batch of up to about 1.5 times the plain one into its pool. Its plan for one beyond that is the
# least that it can reach. With large arrays their packing decides, and whether a squeezed batch runs is chance.
_BEYOND_SQUEEZING = 1.6
_LARGE_ARRAY = 0.04  # of the pool
_SQUEEZING_AIM = 0.95  # of the pool. XLA stops there, and leaves the rest for its packing to overshoot into.


class _Aim(NamedTuple):
    length: int
    squeezed: bool = False


class Largest(NamedTuple):
    length: int
    need: Need  # scaled to XLA's plan for a batch near that one
    squeezed: bool


class BatchSearch:
    """Traces the call at another size, and raises what that raises."""

    def __init__(self, call: Call, axis: BatchAxis, need: Need, available: int, may_squeeze: bool) -> None:
        self._call, self._axis, self._need = call, axis, need
        self._available, self._may_squeeze = available, may_squeeze
        own, fixed = sum(call.leaves[at].bytes for at in axis.leaves), need.account.fixed()
        # As if all temporaries grew with the batch.
        times = (available - fixed + own) / (replace(need, scale=1).total() - fixed + own + 1)
        self._aim = self._aim_for(axis.length * times)
        self._unit = attempt(self._traced, self._aim.length) if self._aim.length != axis.length else None
        length = self._aim.length if self._unit else 2 * axis.length  # a step is sure to take twice its own batch
        other = self._unit or self._traced(length)
        self.growth = batch_size.measure(need.account.program, other.program(), axis, length)
        self._planning: Future[XlaPlan] | None = None

    def start_planning(self) -> None:
        """Beside the call's own plan, unless that will say as much."""
        if self._unit and (self._aim.squeezed or not _is_near(self._aim.length, self._axis.length)):
            self._planning = self._unit.start_planning(self._need.on_gpu, self._aim.squeezed)

    def estimated(self, need: Need) -> Largest:
        return Largest(self.growth.largest(need, self._available), need, False)

    def confirmed(self, need: Need) -> Largest:
        """`need` has XLA's plan for the call itself."""
        planned, aim, planning = _Aim(self._axis.length), self._aim, self._planning
        for plans in range(1, _MOST_PLANS + 1):
            if planning:
                plan, planned = planning.result(), aim
                if aim.squeezed:
                    plan = plan._replace(temporary=round(sum(plan) / _SQUEEZING_AIM) - plan.fixed)
                need = need.confirmed(plan, self.growth.at(aim.length))
            aim = self._aim_for(reach := self.estimated(need).length)
            is_enough = reach <= planned.length if planned.squeezed else _is_near(reach, planned.length)
            if is_enough or aim == planned or plans == _MOST_PLANS or not (unit := attempt(self._traced, aim.length)):
                break
            planning = unit.start_planning(need.on_gpu, aim.squeezed)
        return Largest(self.growth.largest(need, self._available, planned.length), need, planned.squeezed)

    def _aim_for(self, reach: float) -> _Aim:
        """The size to plan, if the limit is thought to lie at `reach`."""
        axis = self._axis
        array = max((life.value.bytes for life in self._need.account.temporaries), default=0)
        squeezed = self._may_squeeze and 0 < array * reach / axis.length <= self._available * _LARGE_ARRAY
        # A step may split its batch, most often in a power of two.
        step = math.lcm(math.gcd(axis.length, 8 * axis.shards), axis.shards)
        length = min(reach * (_BEYOND_SQUEEZING if squeezed else 1), batch_size.MOST)
        return _Aim(max(int(length) // step, 1) * step, squeezed)

    def _traced(self, length: int) -> xla_plan.Unit:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "convmagic.fit")  # about a size that nobody asked for
            return xla_plan.find_unit(self._call.trace(self._axis.shapes(self._call.leaves, length)))


def _is_near(length: int, other: int) -> bool:
    return other / _NEAR <= length <= other * _NEAR
