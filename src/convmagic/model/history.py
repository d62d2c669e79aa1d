"""One framework's memory on one GPU, over time. Sizes are bytes, and None is unknown."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

RAM = -1
MOST_SAMPLES = 300
_MERGED_AT_ONCE = 40
_KEPT_WHOLE = 60  # the newest
_NO_CHANGE = 0.02  # what merging equal samples counts as, so that short spans go before long ones


@dataclass(frozen=True)
class Sample:
    """The memory in the span since the sample before. Its three clocks are read at the span's end."""

    time: float  # seconds since the history began
    running: float  # how many of those were spent in cells
    cells: int  # how many cells have begun
    low: int  # the least in use
    high: int  # the most
    pool: int | None = None
    others: int | None = None  # other processes, and other frameworks in this one
    limit: int | None = None  # the most that could be in use


@dataclass(frozen=True)
class History:
    framework: Literal["jax", "torch"]
    gpu: int  # or RAM
    total: int | None = None
    samples: tuple[Sample, ...] = ()

    def then(self, sample: Sample) -> "History":
        samples = (*self.samples, sample)
        return replace(self, samples=_thinned(samples) if len(samples) > MOST_SAMPLES else samples)


@dataclass(frozen=True)
class Climb:
    """A steady rise of the memory in use, up to the newest sample."""

    clock: Literal["running", "cells"]
    length: float  # on that clock
    began: float  # a sample's time
    start: int
    level: int
    limit: int
    rate: float  # bytes for each unit of that clock

    @property
    def left(self) -> float:
        return (self.limit - self.level) / self.rate

    @property
    def progress(self) -> float:
        """How much of the room that was free at its start it has taken, from 0 to 1."""
        return (self.level - self.start) / (self.limit - self.start)


@dataclass(frozen=True)
class Leak:
    history: History
    climb: Climb
    variable: str | None
    share: float = 0  # of the growth, that the variable explains


def _thinned(samples: Sequence[Sample]) -> tuple[Sample, ...]:
    """Merges the pairs of samples whose loss shows least: old, short and alike. A sudden step so stays sharp."""
    now = samples[-1].time
    own = max(sample.high for sample in samples) or 1
    whole = max(own, *((sample.others or 0) + (sample.pool or 0) for sample in samples))

    def loss(at: int) -> float:
        before, first, second = samples[at - 1 : at + 2]
        low, high = min(first.low, second.low), max(first.high, second.high)
        spans = ((first, first.time - before.time), (second, second.time - first.time))
        blur = sum((sample.low - low + high - sample.high) * seconds for sample, seconds in spans)
        held = abs((first.others or 0) - (second.others or 0)) + abs((first.pool or 0) - (second.pool or 0))
        return (blur / own + (second.time - before.time) * (_NO_CHANGE + held / whole)) / (now - first.time + 1)

    firsts: set[int] = set()
    for at in sorted(range(1, len(samples) - _KEPT_WHOLE - 1), key=loss):
        if len(firsts) < _MERGED_AT_ONCE and not firsts & {at - 1, at + 1}:
            firsts.add(at)
    return tuple(
        _merged(samples[at - 1], sample) if at - 1 in firsts else sample
        for at, sample in enumerate(samples)
        if at not in firsts
    )


def _merged(first: Sample, second: Sample) -> Sample:
    return replace(second, low=min(first.low, second.low), high=max(first.high, second.high))
