"""Chooses the size of a loop's pieces, by the memory and the work that each size takes."""

import bisect
import math
from collections.abc import Collection
from dataclasses import replace
from fractions import Fraction

import numpy as np

from convmagic.steps.account import FLOPS_A_BYTE, account
from convmagic.steps.axes import Part
from convmagic.steps.program import CONV, Op, Program, Role, Value
from convmagic.steps.rewrites import Goal
from convmagic.steps.rewrites.pieces import Loop, operand_margins
from convmagic.steps.rewrites.regions import Region

_LAUNCH = 5e8  # float operations in the time that a GPU takes to start a kernel
_FAR_LARGER = 4
_WORTH_A_SECOND_SIDE = 1.1
_FILLS_A_GPU = 2**29  # bytes of one conv's tensors
_WORTH_HALVING = 1.03  # of a loop's work


class LoopCost:
    """A loop's memory and work, which both rise in a straight line with the size of its pieces."""

    def __init__(self, loop: Loop, work: dict[Op, float], stored: dict[Value, int]) -> None:
        shares: dict[Value, tuple[float, float]] = {}  # of the whole value: for each position of a piece, and besides
        self._work, ops = np.zeros(2), []
        self.conv = 0.0  # the bytes of its largest conv's tensors, for each position

        def share(value: Value, part: Part | None, margin: tuple[Fraction, Fraction]) -> tuple[float, float]:
            each = float(part.scale) / part.length(value) if part else 0
            return (each, each * (float(margin[0]) + float(margin[1]))) if part else (0, 1)

        for op in loop.ops:
            own, margin, inputs = loop.splits[op], loop.margins[op], list(op.inputs)
            for at, needed in enumerate(operand_margins(op, own, margin)):
                if own.parts[at] and (op, at) not in loop.flows:
                    inputs[at] = op.inputs[at].twin()
                    ops.append(
                        Op("dynamic_slice", op.equation, [op.inputs[at]], [inputs[at]], op.scope, role=Role.FUSIBLE)
                    )
                    shares[inputs[at]] = share(inputs[at], own.parts[at], needed)
            ports = [share(value, part, margin) for value, part in zip(op.ports, own.parts, strict=True)]
            shares.update(zip(op.outputs, ports[len(inputs) :], strict=True))
            if op.name == CONV:
                self.conv = max(self.conv, sum(v.bytes * each for v, (each, _) in zip(op.ports, ports, strict=True)))
            for inner in (inner for body in op.bodies for inner in body.every_op()):
                inside = own.inside[inner].parts[len(inner.inputs) :] if inner in own.inside else ()
                shares |= {v: share(v, part, margin) for v, part in zip(inner.outputs, inside, strict=False)}
            self._work += work[op] * np.array(next(pair for pair in reversed(ports) if pair[0]))
            ops.append(replace(op, inputs=inputs))
        sums = sum(value.bytes for value in loop.results if loop.makers[value][2])
        self.overlap = float(self._work[1] / max(self._work[0], 1))  # in positions, as far as it costs time
        self._results = sum(value.bytes * shares[value][0] for value in loop.results)  # for each position
        self._work[1] += 2 * FLOPS_A_BYTE * sums
        self.kernels = sum(value in stored for op in loop.ops for value in op.outputs)
        # Each result is used up as soon as it is made.
        readers = {
            loop.makers[v][0].outputs[0]: [w for w in loop.makers[v][0].outputs if w in loop.results]
            for v in loop.results
        }
        body = []
        for op in ops:
            body.append(op)
            if used := readers.get(op.outputs[0]):
                body.append(Op("write", op.equation, used, [], op.scope))
        whole = account(Program([], body, []))
        self._slope = whole.curve(lambda value: value.bytes * shares.get(value, (0, 0))[0])
        self._base = whole.curve(lambda value: value.bytes * shares.get(value, (0, value.constant is None))[1])

    def largest_size(self, room: float) -> float:
        return float(((room - self._base) / np.maximum(self._slope, 1e-9))[self._slope > 1e-9].min(initial=math.inf))

    def peak(self, size: int) -> int:
        return int((self._base + self._slope * size).max())

    def peak_of_square(self, side: int, width: float) -> float:
        """The peak memory of a square tile of that side, with the buffer that joins the tiles' results."""
        positions = side + self.peak(0) / max(self.peak(1) - self.peak(0), 1)
        return self.peak(side) * min(positions / width, 1) + self._results * side

    def work(self, size: int) -> float:
        return float(self._work @ (size, 1))


def by_room(rooms: dict[LoopCost, float]) -> list[dict[LoopCost, float]]:
    """The passes that have room for far larger pieces, and the others. Each further size would be tuned anew."""
    sizes = {body: body.largest_size(room) for body, room in rooms.items()}
    line = max(min(sizes.values()), 1) * _FAR_LARGER
    groups = ({body: room for body, room in rooms.items() if (sizes[body] < line) == side} for side in (True, False))
    return list(filter(None, groups))


def looped_work(goal: Goal, region: Region, body: LoopCost, size: int) -> float:
    return math.ceil(region.length / size) * (body.work(size) + _LAUNCH * body.kernels * goal.on_gpu)


def _easy_to_tune(goal: Goal, region: Region, bodies: Collection[LoopCost], size: int) -> int:
    """Halves the pieces while that costs little time, since XLA leaks memory if it autotunes without room."""

    def work(size: int) -> float:
        return sum(looped_work(goal, region, body, size) for body in bodies)

    most = work(size) * _WORTH_HALVING
    while goal.on_gpu and size * max(body.conv for body in bodies) > _FILLS_A_GPU:
        if (half := region.size_up_to(size / 2)) == size or work(half) > most:
            break
        size = half
    return size


def piece_size(goal: Goal, region: Region, rooms: dict[LoopCost, float]) -> tuple[int, bool]:
    """The size, and whether to cut along a second side. A thin tile is mostly overlap, and a square far less."""
    thin = region.size_up_to(min(body.largest_size(room) for body, room in rooms.items()))
    thin = _easy_to_tune(goal, region, rooms, thin)
    if not (goal.two_sides and (width := region.width)):
        return thin, False

    def is_too_big(side: int) -> bool:
        return any(body.peak_of_square(side, width) > room for body, room in rooms.items())

    side = region.size_up_to(bisect.bisect(range(region.length), False, key=is_too_big) - 1)
    squares = sum(body.work(side) / side * (1 + body.overlap / side) for body in rooms)
    is_better = squares * _WORTH_A_SECOND_SIDE < sum(body.work(thin) / thin for body in rooms)
    return (side, True) if is_better and not is_too_big(side) else (thin, False)
