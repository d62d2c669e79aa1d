"""Finds a batch that fits because XLA recomputes activations when a plan nears the pool's limit.

There the plan stays just under the limit while the batch grows, so it does not show the room for cuDNN's
workspace. A larger batch that XLA can still fit does show it.

XLA aims at 95% of the pool, and packing the buffers can waste about one of them. So with larger arrays than the
other 5%, whether a batch runs is chance: a 3-D U-Net failed at 0.8 of a batch that XLA could fit.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass

from convmagic.planning.memory_need import PLAN_MARGIN, TUNING_COPIES, Need

# The batches to try, against the one that would fill the pool with nothing recomputed.
_REACHES = (1.33, 1.2)
_UNTOUCHED = 0.9  # of the pool. XLA recomputes from 0.95.
_SLACK = 0.05
_MOST_ROUNDS = 4


@dataclass(frozen=True)
class RecomputingBatch:
    largest: int
    without_recomputing: int


def largest_with_recomputing(
    plan_at: Callable[[int], Need],
    array_at: Callable[[int], int],
    plans: dict[int, Need],
    fixed: int,
    available: int,
) -> RecomputingBatch | None:
    """`plans` holds the call's own plan, and gains those in which nothing is recomputed.

    `array_at` gives the largest array's bytes, and `fixed` is the part of a plan that does not grow with the batch.
    """
    ((own_count, own),) = plans.items()
    if fixed >= min(own.planned, available * _UNTOUCHED):
        return None
    half = max(own_count * (available - fixed) // (own.planned - fixed) // 2, 1)
    # A recomputed plan hides the growth, and so does a small one, in which the gradients take much of the room.
    if (half < own_count and not _untouched(own, available)) or (half > own_count and own.planned < 4 * fixed):
        plans[half] = plan_at(half)

    def fitting(count: int) -> Need | None:
        with contextlib.suppress(Exception):  # the step may refuse a batch so far over the limit
            if array_at(count) <= available * _SLACK and (need := plan_at(count)).planned <= available:
                return need
        return None

    too_many = math.inf
    for _ in range(_MOST_ROUNDS):
        basis = max((count for count, need in plans.items() if _untouched(need, available)), default=0)
        if not basis or plans[basis].planned <= fixed:
            break
        growth = (plans[basis].planned - fixed) / basis
        probes = [int((available - fixed) / growth * reach) for reach in _REACHES]
        if own.is_tight(available):  # it may be an earlier suggestion, which must pass its own check
            with_margins = fixed * (PLAN_MARGIN - 1) + growth * own_count * PLAN_MARGIN + own.largest_conv
            probes.append(min(math.ceil(with_margins / growth), probes[0]))
        probe = max((count for count in probes if count < too_many), default=0)
        plain, count = (
            _count_within(plan, plans[basis], basis, fixed, available) for plan in (available, fixed + growth * probe)
        )
        if not 0 < plain < count:
            break
        if (need := fitting(probe)) is None:
            too_many = probe
        elif _untouched(need, available):
            plans[probe] = need
        else:  # the growth differs a little with its basis
            near = count < own_count <= count * PLAN_MARGIN and own.planned <= available
            return RecomputingBatch(own_count if near else count, plain)
    return None


def _untouched(need: Need, available: int) -> bool:
    return need.planned < available * _UNTOUCHED


def _count_within(plan: float, need: Need, count: int, fixed: int, available: int) -> int:
    """Scales `need`, which is for `count`, until its margins fill `plan` or its convs can only just be tuned."""
    running = (plan - fixed * PLAN_MARGIN) / ((need.planned - fixed) * PLAN_MARGIN + need.largest_conv)
    tuning = (available - fixed) / (max(need.arguments - fixed, 1) + need.largest_conv * TUNING_COPIES)
    return int(count * min(running, tuning))
