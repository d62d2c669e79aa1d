"""Recomputing: cuts a forward pass into segments, and makes each one's values anew for the backward pass."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from convmagic.steps.account import Account, stored_until
from convmagic.steps.program import BARRIER, BROADCASTS, Op, Program, Role, Value, barrier, can_pass_a_barrier
from convmagic.steps.rewrites import Goal, pairs

_MOST_CUTS = 400
_WORTH_KEEPING = 16  # a reduction's result that is this many times smaller than its operand, such as a norm's mean
_WORKING_COPIES = 2  # of a segment's largest value, while the backward pass goes through it
_LOOSER = (1.0, 1.15, 1.4)


class Segment(NamedTuple):
    start: int
    stop: int
    backward_start: int  # where its forward pass ends


def recompute(program: Program, goal: Goal) -> Iterator[Account]:
    for variant in dict.fromkeys([program, *pairs.scans_stacking_less(program)]):
        yield (whole := goal.account(variant))
        if whole.peak > goal.peak:
            yield from _in_segments(variant, goal)


def _in_segments(program: Program, goal: Goal) -> list[Account]:
    """Every layout that it has tried on the way to the least recomputation."""
    segmenter = _Segmenter(program)
    tried: dict[tuple[Segment, ...], Account] = {}

    def peak(segments: list[Segment]) -> int:
        if (key := tuple(segments)) not in tried:
            tried[key] = goal.account(segmenter.rewritten(segments))
        return tried[key].peak

    if (layouts := segmenter.layouts()) and peak(chosen := min(layouts, key=peak)) <= goal.peak:
        # A late segment's values would soon be needed anyway, so those are the first to be left alone.
        count = bisect.bisect_left(range(len(chosen)), True, 1, key=lambda count: peak(chosen[:count]) <= goal.peak)
        *earlier, last = chosen[:count]
        stops = [cut for cut in segmenter.cuts if last.start < cut < last.stop]
        bisect.bisect_left(stops, True, key=lambda stop: peak([*earlier, last._replace(stop=stop)]) <= goal.peak)
    return list(tried.values())


class _Segmenter:
    def __init__(self, program: Program) -> None:
        self._program, self._stored = program, stored_until(program)
        self._maker = {value: at for at, op in enumerate(program.ops) for value in op.outputs}
        self._readers: dict[Value, list[int]] = {}
        for at, op in enumerate(program.ops):
            for value in op.inputs:
                self._readers.setdefault(value, []).append(at)
        for value in program.outputs:
            self._readers.setdefault(value, []).append(len(program.ops))
        self.cuts: list[int] = []

    def layouts(self) -> list[list[Segment]]:
        """A few ways to cut it that should keep the peak low."""
        layouts: list[list[Segment]] = [[] for _ in _LOOSER]
        for start, backward_start in self._forward_passes():
            for layout, cuts in zip(layouts, self._best_cuts(start, backward_start), strict=False):
                layout += (Segment(a, b, backward_start) for a, b in itertools.pairwise(cuts))
        return [list(layout) for layout in dict.fromkeys(map(tuple, layouts)) if layout]

    def rewritten(self, segments: Sequence[Segment]) -> Program:
        """The program with these segments made anew. Operations keep their order, so effects do too."""
        source = self._program.ops
        dropped = {segment: self._dropped(segment) for segment in segments}
        waiting = {value: segment for segment, values in dropped.items() for value in values}
        ops: list[Op] = []
        now: dict[Value, Value] = {}  # what stands for a value, after a barrier
        remade: dict[Value, Value] = {}
        fresh: list[Value] = []  # made by the backward pass since the last barrier
        for at, op in enumerate(source):
            for value in op.inputs if op.backward else ():
                if value in waiting and value not in remade and at >= waiting[value].backward_start:
                    anchors = [v for v in fresh if self._readers[v][-1] >= at and not self._is_broadcast(v)]
                    remade |= self._remake(dropped[waiting[value]], waiting[value], anchors, ops, now)
                    fresh = []
            if op.backward:
                fresh += (value for value in op.outputs if value in self._readers)
            inputs = [(op.backward and remade.get(value)) or now.get(value, value) for value in op.inputs]
            ops.append(op if inputs == op.inputs else replace(op, inputs=inputs))
        return Program(self._program.inputs, ops, [now.get(value, value) for value in self._program.outputs]).pruned()

    def _forward_passes(self) -> Iterator[tuple[int, int]]:
        start = 0
        for backward, run in itertools.groupby(self._program.ops, lambda op: op.backward):
            stop = start + sum(1 for _ in run)
            if not backward and stop < len(self._program.ops):
                yield start, stop
            start = stop

    def _is_broadcast(self, value: Value) -> bool:
        """A broadcast is made anew wherever it is needed, since a barrier would make XLA store it."""
        return value in self._maker and self._program.ops[self._maker[value]].name in BROADCASTS

    def _is_kept(self, value: Value, segment: Segment) -> bool:
        at = self._maker.get(value, -1)
        if not segment.start <= at < segment.stop or not (op := self._program.ops[at]).repeatable:
            return True
        if op.role is Role.REDUCING and not op.is_threshold and value.bytes * _WORTH_KEEPING <= op.inputs[0].bytes:
            return True
        later = (reader for reader in self._readers[value] if reader >= segment.stop)
        return any(reader == len(self._program.ops) or not self._program.ops[reader].backward for reader in later)

    def _dropped(self, segment: Segment) -> list[Value]:
        made = (value for op in self._program.ops[segment.start : segment.stop] for value in op.outputs)
        read_late = (value for value in made if self._readers.get(value, [0])[-1] >= segment.backward_start)
        return [value for value in read_late if not self._is_kept(value, segment)]

    def _remake(
        self, wanted: list[Value], segment: Segment, anchors: list[Value], ops: list[Op], now: dict[Value, Value]
    ) -> dict[Value, Value]:
        """The barrier keeps XLA from merging the copies with the originals, and from running them before `anchors`."""
        source, positions, pending = self._program.ops, set(), list(wanted)
        kept: dict[Value, None] = {}
        while pending:
            value = pending.pop()
            if self._is_kept(value, segment) and not self._is_broadcast(value):
                kept[value] = None
            elif self._maker[value] not in positions:
                positions.add(self._maker[value])
                pending += source[self._maker[value]].inputs
        held = [value for value in dict.fromkeys([*kept, *anchors]) if can_pass_a_barrier(value)]
        if held:
            last = source[max(positions)]
            before, after = [now.get(value, value) for value in held], [value.twin() for value in held]
            ops.append(Op(BARRIER, last.equation, before, after, last.scope, apply=barrier, backward=True))
            now.update(zip(held, after, strict=True))
        copies: dict[Value, Value] = {}
        for op in (source[at] for at in sorted(positions)):
            inputs = [copies.get(value) or now.get(value, value) for value in op.inputs]
            copies |= {value: value.twin() for value in op.outputs}
            ops.append(replace(op, inputs=inputs, outputs=[copies[value] for value in op.outputs], again=True))
        return {value: copies[value] for value in wanted}

    def _best_cuts(self, start: int, backward_start: int) -> list[list[int]]:
        """The peak is about what the earlier cuts keep, plus one segment's values. The last is never remade."""
        ops, saved, crossing = self._program.ops, np.zeros(backward_start + 1), np.zeros(backward_start + 2)
        spans = []
        for at in range(start, backward_start):
            for value in ops[at].outputs:
                saved[at + 1] += value.bytes * (self._stored.get(value, 0) >= backward_start)
                last = max((reader for reader in self._readers.get(value, ()) if reader < backward_start), default=at)
                if last > at and not self._is_broadcast(value):
                    spans.append((at, last, value.bytes))
                    crossing[at + 1] += value.bytes
                    crossing[last + 1] -= value.bytes
        crossing = crossing.cumsum()
        # One candidate between each two saved values: the last of the narrowest places.
        marks = sorted({*np.argsort(-saved, kind="stable")[:_MOST_CUTS].tolist()} & {*np.flatnonzero(saved).tolist()})
        if not marks:
            return []
        narrowest = (
            b - 1 - int(crossing[a:b][::-1].argmin()) for a, b in itertools.pairwise([*marks, backward_start + 1])
        )
        cuts = np.array(sorted({start, *narrowest, backward_start}))
        self.cuts += cuts.tolist()
        total, count = saved.cumsum()[cuts], len(cuts)
        load, keeps = total[None] - total[:, None], np.zeros((count, count))  # for a segment from one cut to another
        for row in range(count - 1):
            load[row, row + 1 :] += (
                _WORKING_COPIES * np.maximum.accumulate(saved[cuts[row] + 1 :])[cuts[row + 1 :] - cuts[row] - 1]
            )
        for made, last, size in spans:
            after = np.searchsorted(cuts, made, "right")
            keeps[:after, after : np.searchsorted(cuts, last, "right")] += size
        low, high = 0.0, float(load[0, -1])
        for _ in range(12):
            middle = (low + high) / 2
            low, high = (low, middle) if _cheapest_path(load, keeps, middle) else (middle, high)
        return [cuts[_cheapest_path(load, keeps, high * slack)[:-1]].tolist() for slack in _LOOSER]


def _cheapest_path(load: Any, keeps: Any, limit: float) -> list[int]:
    """The cuts that keep the least, while no segment takes the total past `limit`. Empty if there are none."""
    kept, before = np.zeros(len(load)), [0]
    for cut in range(1, len(load)):
        choices = np.where(kept[:cut] + load[:cut, cut] <= limit, kept[:cut] + keeps[:cut, cut], np.inf)
        before.append(int(choices.argmin()))
        kept[cut] = choices[before[-1]]
    path = [len(load) - 1]
    while path[0]:
        path.insert(0, before[path[0]])
    return path if np.isfinite(kept[-1]) else []
