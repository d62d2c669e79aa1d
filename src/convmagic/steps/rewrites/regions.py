"""Chooses what to split: the axes of a program's large values, and the operations that each one reaches."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import jax

from convmagic.steps.account import account, is_in_place
from convmagic.steps.axes import Axes, Part, Split
from convmagic.steps.program import CONV, DOT, Op, Program, Role, Value
from convmagic.steps.rewrites import Goal
from convmagic.steps.rewrites.pieces import Sharded

_ALIGNED = 8
_NOT_TINY = 0.1  # of a large value. A deep net has so many values of that size that they cannot all stay whole.


@dataclass(eq=False)
class Region:
    splits: dict[Op, Split]
    seed: Value
    sharded: Sharded | None = None

    def __post_init__(self) -> None:
        self._parts = [(v, p) for op, s in self.splits.items() for v, p in zip(op.ports, s.parts, strict=True) if p]
        units = {part.scale for _, part in self._parts} | {split.unit for split in self.splits.values()}
        self.grain = math.lcm(*(unit.denominator for unit in units))  # a piece's size is a multiple of this
        self.length = math.ceil(max(part.length(value) / part.scale for value, part in self._parts))
        self.has_windows = any(split.window for split in self.splits.values())
        if self.sharded:
            is_even = self.length % (self.grain * self.sharded.count) == 0 and not self.has_windows
            self.grain, self.sharded = (
                (self.grain * self.sharded.count, self.sharded) if is_even else (self.grain, None)
            )

    def size_up_to(self, most: float) -> int:
        """The best size of piece up to `most`. A GPU wants multiples of 8, and even pieces need no masks."""
        grain = (
            math.lcm(self.grain, _ALIGNED) if min(most, self.length / 2) >= 4 * _ALIGNED * self.grain else self.grain
        )
        units, steps = math.ceil(self.length / grain), max(int(min(most, self.length) / grain), 1)
        count = max(math.ceil(units / steps), 2)
        count = next((n for n in range(count, int(count * 1.3) + 1) if self.length % (n * grain) == 0), count)
        return math.ceil(units / count) * grain

    @cached_property
    def width(self) -> float | None:
        """The longest other side of the image that it tiles, in its own positions."""
        for op, own in self.splits.items():
            if op.name == CONV and own.window and (part := own.parts[0]):
                sides = (dim for dim in op.params["dimension_numbers"].lhs_spec[2:] if dim != part.dim)
                return max((op.inputs[0].shape[dim] for dim in sides), default=1) / float(part.scale)
        return None

    @cached_property
    def description(self) -> str:
        """What is split, in the user's terms, as a format string for the number of pieces."""
        if self.width is not None:
            return "the image into {:,} tiles"
        length = min(part.length(value) for value, part in self._parts)
        if self.seed.shape.count(length) > 1 and length == max(self.seed.shape) > 255:
            return f"the pairs of {length:,} positions into {{:,}} parts"
        is_first = sum(value.bytes * (1 if part.dim == 0 else -1) for value, part in self._parts) > 0
        return f"{'the batch' if is_first else f'an axis of {length:,}'} into {{:,}} parts"


def choices(program: Program, goal: Goal) -> Iterator[list[Region]]:
    """For each dimension of the largest value: all that its axis reaches, and then only what is large."""
    axes, alive = Axes(program), account(program).temporaries
    made = [life.value for life in alive if len(life.makers) == 1 and life.value.shape]
    made += (value for op in program.ops for value in op.outputs if op.role is Role.FUSIBLE or value in program.outputs)
    values = sorted(dict.fromkeys(made), key=lambda value: -value.bytes)
    # Where a result is the largest value, what is computed beside it matters.
    if not values or not (largest := values[0].bytes):
        return
    first, seen = (
        max((life.value for life in alive if life.value in values[:64]), key=lambda v: v.bytes, default=values[0]),
        [],
    )
    whole = {op for op in program.ops if goal.in_a_loop and _stores_a_piece(op, program, axes)}
    for is_local, dim in itertools.product((False, True), range(len(first.shape))):
        large = min(first.bytes / 4, goal.peak / 8) if is_local else min(largest / 8, goal.peak / 50)
        regions = list(_regions(axes, [first, *values], dim, large, is_local, whole)) if first.shape[dim] > 1 else []
        if regions and (splits := [region.splits for region in regions]) not in seen:
            seen.append(splits)
            yield regions


def _regions(
    axes: Axes, values: list[Value], dim: int, large: float, is_local: bool, whole: set[Op]
) -> Iterator[Region]:
    """The first follows that dimension of the first value. The others take the large values that it leaves."""
    taken: set[Op] = set()
    tried: set[Value] = set()

    def is_large(op: Op, share: float = 1) -> bool:
        return any(value.bytes >= large * share for value in op.ports)

    def allowed(op: Op) -> bool:
        if op in taken or op in whole:
            return False
        return not (is_local and (op.name in (CONV, DOT) or op.bodies) and not is_large(op))

    def reach(found: dict[Op, Split]) -> int:
        return sum(
            value.bytes for op, own in found.items() for value, part in zip(op.ports, own.parts, strict=True) if part
        )

    for value in values:
        if value.bytes < large and value is not values[0]:
            return
        if value in tried or any(op in taken for op, _ in axes.touching[value]):
            continue
        same = [dim] if value.shape[: dim + 1] == values[0].shape[: dim + 1] else []
        dims = same or [at for at, size in enumerate(value.shape) if size > 1]
        spreads = {own: axes.spread([(value, Part(own))], allowed) for own in dims}
        chosen = max(spreads, key=lambda own: reach(spreads[own]), default=0)
        reached = spreads.get(chosen, {})
        tried.update(other for op in reached for other in op.outputs)
        # A loop's like values, such as each layer's filter, would each take a walk through its body.
        tried.update(
            other for op, _ in axes.touching[value] if op.bodies for other in op.ports if other.shape == value.shape
        )
        splits = _between_large_ones(axes, reached, partial(is_large, share=1 if is_local else _NOT_TINY))
        if splits := _without_whole_thresholds(axes, splits):
            taken.update(splits)
            region = Region(splits, value, _sharding(reached))
            if region.length > region.grain:
                yield region


def _stores_a_piece(op: Op, body: Program, axes: Axes) -> bool:
    """Whether it updates a slice of its loop's carry. That is in place, and splitting would force a copy."""
    is_last = is_in_place(op, body) and len(axes.touching[op.outputs[0]]) == 1
    return is_last and op.name == "dynamic_update_slice" and op.inputs[1].bytes * 2 <= op.inputs[0].bytes


def _between_large_ones(axes: Axes, reached: dict[Op, Split], is_large: Callable[[Op], bool]) -> dict[Op, Split]:
    """Small operations before or after all the large ones run whole. In a loop, their sums would add a pass."""

    def beyond(is_later: bool) -> set[Op]:
        queue = list(filter(is_large, reached))
        found = set(queue)
        for op in queue:
            ports = list(zip(op.ports, reached[op].parts, strict=True))
            for value, part in ports[len(op.inputs) :] if is_later else ports[: len(op.inputs)]:
                for other, port in axes.touching[value] if part else ():
                    if other in reached and other not in found and (port < len(other.inputs)) == is_later:
                        found.add(other)
                        queue.append(other)
        return found

    kept = beyond(True) & beyond(False)
    return {op: own for op, own in reached.items() if op in kept}


def _without_whole_thresholds(axes: Axes, splits: dict[Op, Split]) -> dict[Op, Split]:
    """Keeps a maximum outside the loops if it is needed whole, so that its comparison sees equal rounding."""

    def flows(op: Op) -> bool:
        results = zip(op.outputs, splits[op].parts[len(op.inputs) :], strict=True)
        ports = ((part, *port) for value, part in results for port in axes.touching[value])
        return all(part and other in splits and splits[other].parts[at] == part for part, other, at in ports)

    while whole := {op for op in splits if op.is_threshold and not flows(op)}:
        splits = {op: own for op, own in splits.items() if op not in whole}
    return splits


def _sharding(splits: dict[Op, Split]) -> Sharded | None:
    for op, own in splits.items():
        for value, part in zip(op.ports, own.parts, strict=True):
            if part and isinstance(value.sharding, jax.sharding.NamedSharding):
                names = (*value.sharding.spec, *[None] * len(value.shape))[part.dim]
                if isinstance(names, str | tuple):
                    found = Sharded(value.sharding.mesh, (names,) if isinstance(names, str) else names)
                    return found if found.count > 1 else None
    return None
