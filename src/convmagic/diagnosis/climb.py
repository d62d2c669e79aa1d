"""Tells a leak from the other ways in which memory rises, by its history alone.

While it lasts, a dataset that loads in pieces has a leak's very shape. It differs only in that it stops,
so a climb counts once it has gone further than such loads do.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from itertools import pairwise
from statistics import median
from typing import Literal

from convmagic.model.history import Climb, History

_PARTS = 6  # of a climb, each of which must rise
_SHORTEST = {"running": 4.0, "cells": 6.0}
_LEAST_RISE = 0.02  # of the limit
_FAR = 2 / 3  # of the room that there was
_FAR_WITHOUT_A_VARIABLE = 0.85  # a slow first step climbs too, in arrays that no variable holds
_SLOW, _FAR_IF_SLOW = 15 * 60, 1 / 4
_LEAST_SHARE, _MOST_SHARE = 0.4, 2.5  # of the growth, for a variable to explain it


def find_climb(history: History) -> Climb | None:
    """The steady climb that is nearest to being a leak, if any is half-way there."""
    climbs = [climb for climb in (*_climbs(history, "running"), *_climbs(history, "cells")) if ripeness(climb) >= 0.5]
    # Where both clocks see it, the user thinks in cells.
    return max(climbs, key=lambda climb: (ripeness(climb) >= 1, climb.clock == "cells", ripeness(climb)), default=None)


def ripeness(climb: Climb, has_variable: bool = True) -> float:
    """From 1, it is a leak."""
    if climb.clock == "running" and climb.length >= _SLOW:
        return climb.progress / _FAR_IF_SLOW
    return climb.progress / (_FAR if has_variable else _FAR_WITHOUT_A_VARIABLE)


def growing_variable(
    before: Mapping[str, int | None], after: Mapping[str, int | None], growth: int
) -> tuple[str | None, float]:
    """The variable that grew as the memory in use did, and its share of that growth."""
    shares = {
        name: (now - then) / growth
        for name, now in after.items()
        if now is not None and (then := before.get(name)) is not None
    }
    name = max(shares, key=shares.__getitem__, default=None)
    return (name, min(shares[name], 1)) if name and _LEAST_SHARE <= shares[name] <= _MOST_SHARE else (None, 0)


def _climbs(history: History, clock: Literal["running", "cells"]) -> Iterator[Climb]:
    samples = history.samples
    if not samples or not (limit := samples[-1].limit):
        return
    times = [getattr(sample, clock) for sample in samples]
    lows, highs = [sample.low for sample in samples], [sample.high for sample in samples]
    for start in _starts(times, _SHORTEST[clock]):
        length = times[-1] - start
        part = length / _PARTS
        inner = (bisect_right(times, start + part * n + 1e-9) for n in range(_PARTS))
        edges = [bisect_left(times, start - part / 2), *inner, len(times)]
        if len(set(edges)) < len(edges):
            continue
        # The tops meet the limit, and are steadier than the lows, which a busy GPU seldom shows.
        first, level = max(highs[edges[0] : edges[1]]), max(highs[edges[-2] :])
        rise = level - first
        if rise < limit * _LEAST_RISE or level >= limit or rise < (limit - first) * _FAR_IF_SLOW / 2:
            continue
        tops = [max(range(begin, end), key=highs.__getitem__) for begin, end in pairwise(edges)]
        steps = [(highs[after] - highs[before]) * _PARTS / rise for before, after in pairwise(tops)]
        slows = sum(steps[-2:]) < 1.4 or sum(steps[-3:]) < 2.5  # as a warm-up does. An even step is 1.
        is_steady = min(steps) >= 0.3 and max(steps) <= 2 and not slows
        stays = min(lows[edges[-2] :]) - min(lows[edges[0] : edges[2]]) >= rise / 2
        # The next tooth of a saw: this cell has been as high, and has come down by itself.
        seen = any(s.cells == samples[-1].cells and s.low >= level - rise / _PARTS for s in samples[: edges[0]])
        if is_steady and stays and not seen:
            # The median leaves out a single jump, such as a dataset that loads as the leak begins.
            rate = median((highs[b] - highs[a]) / (times[b] - times[a]) for a, b in pairwise(tops))
            yield Climb(clock, length, samples[edges[1] - 1].time, first, level, limit, rate)


def _starts(times: list[float], shortest: float) -> Iterator[float]:
    """Of ever shorter stretches up to now."""
    at = 0
    while times[-1] - times[at] >= shortest:
        yield times[at]
        at = bisect_left(times, times[at] + (times[-1] - times[at]) / 12)
