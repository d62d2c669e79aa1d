"""How a program's values grow with its batch, and the largest batch that fits."""

import bisect
import math
from dataclasses import dataclass

from convmagic.planning.account import Size
from convmagic.planning.batch_axis import BatchAxis
from convmagic.planning.need import Need
from convmagic.planning.program import CONV, DOT, Program, Value

MOST = 2**20
_OWN_CHECK = 0.98  # of the room. XLA's plans wobble with the size, and a suggestion has to pass its own check.


@dataclass(frozen=True)
class Growth:
    """A length is that of the batch's axis."""

    length: int
    multiple: int  # the step takes only multiples of this
    is_batch: bool  # whether the work grows with it
    staying: int  # forward convs and products that have this length, and keep it when the batch grows

    def at(self, length: float) -> Size:
        return lambda value: value.bytes * (length / self.length) ** value.growth

    def largest(self, need: Need, available: int, confirmed: int = MOST) -> int:
        """0 if even the smallest does not fit. `confirmed` is the length at which XLA gave the need its scale.

        XLA's plan does not say which temporaries grow, so beyond that length all are taken to.
        """
        fixed = {life.value for life in need.account.lifetimes if need.account.is_fixed(life)}

        def total(length: int) -> int:
            there, known, times = self.at(length), self.at(min(length, confirmed)), max(length / confirmed, 1)
            return need.total(lambda v: there(v) if v in fixed else max(there(v), known(v) * times))

        lengths = range(self.multiple, MOST + 1, self.multiple)
        return bisect.bisect_right(lengths, available * _OWN_CHECK, key=total) * self.multiple


def measure(own: Program, other: Program, axis: BatchAxis, other_length: int) -> Growth:
    """Sets each value's `growth`, from the same step traced at another length."""
    ratio, multiple = other_length / axis.length, axis.shards
    ops, others = list(own.every_op()), list(other.every_op())
    if [op.name for op in ops] != [op.name for op in others]:  # Python loops over the examples, or pads them
        for op in ops:
            for value in op.outputs:
                value.growth = 1
        ops = others = []
    pairs = list(zip(own.inputs, other.inputs, strict=False))
    for op, twin in zip(ops, others, strict=True):
        pairs += zip(op.outputs, twin.outputs, strict=False)
    for value, grown in pairs:
        if value.bytes and grown.bytes:
            value.growth = round(math.log(grown.bytes / value.bytes, ratio), 6)
        for extent, later in zip(_shape(value), _shape(grown), strict=False):
            if (
                later * axis.length == extent * other_length
            ):  # a part of the batch, such as a microbatch, must stay whole
                multiple = math.lcm(multiple, axis.length // math.gcd(axis.length, extent))
    products = [op for op in own.forward_ops() if ops and op.name in (CONV, DOT)]
    longer = any(
        op.equation.params.get("length") != twin.equation.params.get("length")
        for op, twin in zip(ops, others, strict=True)
    )
    is_batch = (
        not ops or longer or any(value.growth > 0 for op in products or ops for value in (*op.inputs, *op.outputs))
    )
    largest = max((op.outputs[0].bytes for op in products), default=0)
    staying = sum(
        not longer
        and value.growth == 0
        and _shape(value)[:1] == (axis.length,)
        and value.bytes * 10 > largest
        and axis.length > 1
        for value in (op.outputs[0] for op in products)
    )
    return Growth(axis.length, multiple, is_batch, staying)


def _shape(value: Value) -> tuple[int, ...]:
    return tuple(getattr(value.aval, "shape", ()))
