"""Chooses the least recomputation that brings a program's account within a budget."""

import bisect
from collections.abc import Collection
from dataclasses import replace

from convmagic.planning.account import Account, account
from convmagic.planning.program import Program, can_rebuild
from convmagic.planning.scan_pairs import with_scans_recomputing
from convmagic.planning.segments import Segment, Segmenter

_NO_GAIN = 1.01


def recomputing(program: Program, donated: Collection[int], budget: float) -> Account:
    """The account of the cheapest version that fits. If none does, that of the smallest."""
    choices = [account(program, donated)]
    if choices[0].peak <= budget:
        return choices[0]
    for version in dict.fromkeys([program, *(with_scans_recomputing(program, keep) for keep in (True, False))]):
        choices.append(_in_bodies(account(version, donated), donated, budget))
        if choices[-1].peak > budget:
            choices += _in_segments(choices[-1].program, donated, budget)
    least = min(choice.peak for choice in choices)
    reach = budget if least <= budget else least * _NO_GAIN
    return min((choice for choice in choices if choice.peak <= reach), key=lambda choice: choice.work)


def _in_bodies(outer: Account, donated: Collection[int], budget: float) -> Account:
    """A loop that accumulates gradients, or a `shard_map`, has both passes in its body."""
    excess = dict.fromkeys((op for op in outer.program.ops if can_rebuild(op) and not op.backward), 0.0)
    for moment, used in zip(outer.moments, outer.curve() if excess else (), strict=False):
        if moment[0] in excess:
            excess[moment[0]] = max(excess[moment[0]], used - budget)
    ops = list(outer.program.ops)
    for at, op in enumerate(ops):
        if excess.get(op):
            body = recomputing(op.bodies[0], (), account(op.bodies[0]).peak - excess[op]).program
            ops[at] = op if body is op.bodies[0] else replace(op, bodies=[body], rebuilt=True)
    return outer if ops == outer.program.ops else account(replace(outer.program, ops=ops), donated)


def _in_segments(program: Program, donated: Collection[int], budget: float) -> list[Account]:
    segmenter = Segmenter(program)
    tried: dict[tuple[Segment, ...], Account] = {}

    def price(segments: list[Segment]) -> Account:
        if (key := tuple(segments)) not in tried:
            tried[key] = account(segmenter.rewritten(segments), donated)
        return tried[key]

    if layouts := segmenter.layouts():
        chosen = min(layouts, key=lambda layout: price(layout).peak)
        limit = max(budget, price(chosen).peak)
        # A late segment's values would soon be needed anyway, so those are the first to be left alone.
        for segment in reversed(chosen):
            if price(fewer := [other for other in chosen if other != segment]).peak <= limit:
                chosen = fewer
        if chosen:
            stops = [cut for cut in segmenter.cuts if chosen[-1].start < cut < chosen[-1].stop]
            # Each try is kept among the choices.
            bisect.bisect_left(
                stops, True, key=lambda stop: price([*chosen[:-1], chosen[-1]._replace(stop=stop)]).peak <= limit
            )
    return list(tried.values())
