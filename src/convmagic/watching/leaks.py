"""Tells a leak from the other ways in which memory rises, and finds the variable that grows with it.

While it lasts, a dataset that loads in pieces has a leak's very shape. It differs only in that it stops,
so a climb counts once it has gone further than such loads do.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from statistics import median
from typing import Literal, NamedTuple

from convmagic.model.history import Climb, History, Leak
from convmagic.probes import arrays
from convmagic.probes.attempts import attempt
from convmagic.views.history import leak_html, leak_text
from convmagic.watching.host import Host

_PARTS = 6  # of a climb, each of which must rise
_SHORTEST = {"running": 4.0, "cells": 6.0}
_LEAST_RISE = 0.02  # of the limit
_FAR = 2 / 3  # of the room that there was
_FAR_WITHOUT_A_VARIABLE = 0.85  # a slow first step climbs too, in arrays that no variable holds
_SLOW, _FAR_IF_SLOW = 15 * 60, 1 / 4
_LEAST_SHARE, _MOST_SHARE = 0.4, 2.5  # of the growth, for a variable to explain it
_BETWEEN_WEIGHINGS = 30.0  # seconds, for memory that keeps climbing and falling
_LEAST_GROWTH = 0.03  # of the room, from one weighing to the next


def find_climb(history: History) -> Climb | None:
    """The steady climb that is nearest to being a leak, if any is half-way there."""
    climbs = [climb for climb in (*_climbs(history, "running"), *_climbs(history, "cells")) if leak_score(climb) >= 0.5]
    # Where both clocks see it, the user thinks in cells.
    return max(
        climbs, key=lambda climb: (leak_score(climb) >= 1, climb.clock == "cells", leak_score(climb)), default=None
    )


def leak_score(climb: Climb, has_variable: bool = True) -> float:
    """How far a climb has gone towards counting as a leak, which it does from 1."""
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
    """The starting times of ever shorter stretches that end now."""
    at = 0
    while times[-1] - times[at] >= shortest:
        yield times[at]
        at = bisect_left(times, times[at] + (times[-1] - times[at]) / 12)


class _Weighing(NamedTuple):
    time: float
    level: int
    sizes: dict[str, int | None]
    found_none: bool = False  # a second one has, since


class _Warned(NamedTuple):
    key: tuple[str, int]
    cell: int
    half_way: int


class LeakWatch:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._weighings: dict[tuple[str, int], _Weighing] = {}
        self._warned: _Warned | None = None  # one for all GPUs, since a sharded leak is one leak
        self._loaded_at = -1.0

    def warning(self, history: History, in_a_cell: bool) -> dict[str, str] | None:
        """The warning to show, by MIME type. Each leak gets one."""
        leak = self._leak(history, in_a_cell) if history.samples else None
        return {"text/plain": leak_text(leak), "text/html": leak_html(leak)} if leak else None

    def _leak(self, history: History, in_a_cell: bool) -> Leak | None:
        now, key = history.samples[-1], (history.framework, history.gpu)
        if warned := self._warned:
            if key == warned.key and now.cells > warned.cell and now.high < warned.half_way:
                self._warned = None  # that memory is given back, so the next climb is another leak
            return None
        climb = find_climb(replace(history, samples=tuple(s for s in history.samples if s.time > self._loaded_at)))
        if climb is None or (climb.clock == "running" and not in_a_cell):  # its cell has ended, or failed already
            return None
        if arrays.is_loading_weights():  # a model may well fill the GPU
            self._loaded_at = now.time
            return None
        leak = self._weigh(history, climb)
        if leak:
            self._warned = _Warned(key, now.cells, (climb.start + climb.level) // 2)
            self._weighings.clear()
        return leak

    def _weigh(self, history: History, climb: Climb) -> Leak | None:
        """Compares the variables' sizes at two points of the climb. None while it is too early to warn."""
        time, key = history.samples[-1].time, (history.framework, history.gpu)
        first = self._weighings.get(key)
        # One from before this climb says nothing of it.
        if first is None or (first.time < climb.began and time - first.time >= _BETWEEN_WEIGHINGS):
            self._weighings[key] = _Weighing(time, climb.level, self._sizes(history.gpu))
            return None
        growth = climb.level - first.level
        if leak_score(climb, not first.found_none) < 1 or growth < (climb.limit - climb.start) * _LEAST_GROWTH:
            return None
        name, share = growing_variable(first.sizes, self._sizes(history.gpu), growth)
        if name or leak_score(climb, has_variable=False) >= 1:
            return Leak(history, climb, name, share)
        self._weighings[key] = first._replace(found_none=True)
        return None

    def _sizes(self, gpu: int) -> dict[str, int | None]:
        return attempt(arrays.sizes, self._host, gpu) or {}
