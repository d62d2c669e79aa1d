"""The one account of a program's memory: which values are stored, and from when to when.

XLA computes a cheap value inside each kernel that reads it, where that moves fewer bytes than storing it. Then it is
the value's operands that stay alive. The account follows that rule, and keeps the program's order.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from convmagic.steps.program import BARRIER, BROADCASTS, CONV, DOT, Op, Program, Role, Value, scan_parts

# A GPU does about this many float operations in the time that it takes to write a byte and read it back.
FLOPS_A_BYTE = 100
_MOST_REPEATS = 8  # XLA does not compute one value inside ever more kernels, however small its operands
Size = Callable[[Value], float]


def own_size(value: Value) -> float:
    return value.bytes


class Lifetime(NamedTuple):
    value: Value
    start: int
    end: int  # the last moment at which it is alive
    makers: tuple[Op, ...]  # the operation that makes it, after the loops and calls around that; none for an input


@dataclass(frozen=True)
class Account:
    """The stored values over time. Time counts in moments: one for each operation, also inside a loop's body."""

    program: Program
    lifetimes: list[Lifetime]
    moments: list[tuple[Op, ...]]
    work: float  # in float operations, with memory traffic converted

    @cached_property
    def peak(self) -> int:
        return self.peak_with(own_size)

    def peak_with(self, size: Size) -> int:
        return int(self.curve(size).max())

    def curve(self, size: Size = own_size) -> Any:
        changes, sizes = np.zeros(len(self.moments) + 2), [size(life.value) for life in self.lifetimes]
        np.add.at(changes, np.array([life.start for life in self.lifetimes], int), sizes)
        np.subtract.at(changes, np.array([life.end + 1 for life in self.lifetimes], int), sizes)
        return changes.cumsum()[:-1]

    @cached_property
    def beside(self) -> dict[Op, float]:
        """What is alive at each of the program's own operations, without the values inside its bodies."""
        return {moment[0]: level for moment, level in zip(self.moments, self.curve(), strict=False) if len(moment) == 1}

    def is_fixed(self, life: Lifetime) -> bool:
        """Whether it is an argument or a result, whose size XLA's plan has exactly."""
        return life.start == 0 and life.end == len(self.moments)

    @cached_property
    def temporaries(self) -> list[Lifetime]:
        return [life for life in self.lifetimes if not self.is_fixed(life)]

    def fixed(self, size: Size = own_size) -> int:
        return int(sum(size(life.value) for life in self.lifetimes if self.is_fixed(life)))


def account(program: Program, donated: Collection[int] = ()) -> Account:
    lifetimes: list[Lifetime] = []
    moments: list[tuple[Op, ...]] = []
    work = _add(program, (), lifetimes, moments, keeps_outputs=False)
    # Results are allocated before the program starts, but for those that take a donated argument's place.
    spare = Counter(signature(program.inputs[i]) for i in donated)
    makers = {value: (op,) for op in program.ops for value in op.outputs}
    held = dict.fromkeys([*program.inputs, *(v for op in program.ops for v in op.inputs if v.constant is not None)])
    for value in program.outputs:
        spare[signature(value)] -= 1
        if spare[signature(value)] < 0:
            held[value] = None
    lifetimes += (Lifetime(value, 0, len(moments), makers.get(value, ())) for value in held if value.bytes)
    return Account(program, lifetimes, moments, work)


def signature(value: Value) -> object:
    return getattr(value.aval, "shape", None), getattr(value.aval, "dtype", None)


def stored_until(program: Program) -> dict[Value, int]:
    """The values that are stored, each with the position of the last operation that needs it."""
    traffic: dict[Value, int] = {}  # what reading a value costs: a broadcast is read from its small source
    for op in program.ops:
        if op.role is not Role.KERNEL and len(op.outputs) == 1:
            traffic[op.outputs[0]] = min(op.outputs[0].bytes, sum(traffic.get(v, v.bytes) for v in op.inputs))
    end = len(program.ops)
    readers: dict[Value, set[int]] = defaultdict(set, {value: {end} for value in program.outputs})
    must_store = set(program.outputs)
    stored: dict[Value, int] = {}
    for at in reversed(range(end)):
        op = program.ops[at]
        kernels = {at}
        if op.name == BARRIER:
            for before, after in zip(op.inputs, op.outputs, strict=True):
                readers[before] |= readers[after]
        elif op.role is Role.VIEW:
            kernels = readers[op.outputs[0]]
            must_store.update(op.inputs if op.outputs[0] in must_store else ())
        elif op.role is Role.FUSIBLE and must_store.isdisjoint(op.outputs) and _is_fused(op, readers, traffic):
            kernels = set().union(*(readers[value] for value in op.outputs))
        else:
            stored |= {value: max(readers[value]) for value in op.outputs if readers[value]}
        for value in op.inputs:
            readers[value] |= kernels
        must_store.update(op.inputs if op.role is Role.KERNEL else ())
    return stored


def flops(op: Op) -> int:
    if op.name not in (CONV, DOT):
        return 0
    left, right, result = (value.aval for value in (*op.inputs, *op.outputs))
    numbers = op.params["dimension_numbers"]
    if op.name == DOT:
        terms = math.prod(left.shape[axis] for axis in numbers[0][0])
    else:
        terms = math.prod(right.shape) // max(right.shape[numbers.rhs_spec[0]], 1)
        terms //= math.prod(op.params["lhs_dilation"])
    return int(2 * terms * op.outputs[0].bytes // result.dtype.itemsize)


def work_of(op: Op, stored: Collection[Value]) -> float:
    """An operation's work without its bodies', in float operations. Memory traffic is converted into those."""
    if op.estimate:
        return op.estimate.work
    return flops(op) + FLOPS_A_BYTE * sum(value.bytes for value in op.outputs if value in stored)


def _is_fused(op: Op, readers: dict[Value, set[int]], traffic: dict[Value, int]) -> bool:
    count, result = len(readers[op.outputs[0]]), op.outputs[0].bytes
    operands = sum(min(traffic.get(value, value.bytes), 2 * result) for value in set(op.inputs))
    if count > _MOST_REPEATS and op.name not in BROADCASTS:
        return False
    return count * operands <= operands + (1 + count) * result


def _add(
    program: Program,
    around: tuple[Op, ...],
    lifetimes: list[Lifetime],
    moments: list[tuple[Op, ...]],
    keeps_outputs: bool,
) -> float:
    """Returns the program's work."""
    stored, spans, work = stored_until(program), [], 0.0
    for op in program.ops:
        first, is_loop = len(moments), op.name in ("scan", "while")
        for body in op.bodies if op.role is Role.KERNEL else ():
            times = op.params["length"] if op.name == "scan" else 1
            work += times * _add(body, (*around, op), lifetimes, moments, keeps_outputs=is_loop)
        # A loop's results exist from its start. A fusible one can take the place of an operand that dies.
        spans.append((first if is_loop else len(moments) + (op.role is Role.FUSIBLE), len(moments)))
        moments.append((*around, op))
        if op.estimate:
            lifetimes.append(Lifetime(Value(None, op.estimate.scratch), first, first, (*around, op)))
        work += work_of(op, stored)
    for op, (start, _) in zip(program.ops, spans, strict=True):
        for value in op.outputs:
            last = stored.get(value, -1)
            if value.bytes and last >= 0 and (last < len(spans) or (keeps_outputs and not is_in_place(op, program))):
                end = spans[min(last, len(spans) - 1)][1]
                if last < len(spans) and value in _carried_by(program.ops[last]):  # the loop's result takes its place
                    end = spans[last][0] - 1
                    if op.name in BROADCASTS:
                        continue
                lifetimes.append(Lifetime(value, min(start, end), end, (*around, op)))
    return work


def is_in_place(op: Op, body: Program) -> bool:
    """Whether it updates what its loop carries."""
    return op.name in ("add", "dynamic_update_slice") and op.inputs[0] in body.inputs


def _carried_by(op: Op) -> list[Value]:
    if op.name == "scan" and op.bodies:
        constants, carried = scan_parts(op)
        return op.inputs[constants : constants + carried]
    return op.inputs[len(op.inputs) - len(op.outputs) :] if op.name == "while" else []
