"""Finds a call's batch among its program's axes, and writes the program out for another batch size."""

import bisect
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from convmagic.steps import CallError
from convmagic.steps.account import Size
from convmagic.steps.axes import factors, links
from convmagic.steps.call import Call
from convmagic.steps.need import Need
from convmagic.steps.program import CONV, DOT, Op, Program, Value
from convmagic.steps.running import bind, control, params_for, run

MOST = 2**20
_OWN_CHECK = 0.97  # of the room. XLA's plans wobble with the size, and a suggestion has to pass its own check.
_FEATURES = 1e-4  # for an axis that only the second operand of a product has, which is most often the weights
_LATER, _LOOPED_OVER = 0.8, 0.5  # for each dimension before it, and for one whose positions a scan takes in turn
_KEEPS_DIMENSIONS = ("concatenate", "pad", "slice", "split", "tile")  # even one that it cuts or joins
_MOVES_DIMENSIONS = (CONV, DOT, "broadcast_in_dim", "dynamic_slice", "gather", "reduce_sum", "scatter", "transpose")


class _Examples(NamedTuple):
    """Where the examples lie in a value: in that dimension, `outer` times over, `count` of them."""

    value: Value
    dim: int
    outer: int
    count: int  # type: ignore[assignment]


@dataclass(frozen=True)
class Axis:
    call: Call
    inputs: tuple[int, ...]  # the largest first
    dim: int
    examples: frozenset[_Examples]

    @property
    def length(self) -> int:
        return self.call.program.inputs[self.inputs[0]].shape[self.dim]

    @cached_property
    def dims(self) -> dict[Value, set[int]]:
        dims = defaultdict(set)
        for own in self.examples:
            dims[own.value].add(own.dim)
        return dict(dims)

    @cached_property
    def multiple(self) -> int:
        """What a batch size must be a multiple of, so that a microbatch or a device's share stays whole."""
        parts = (
            self.length // math.gcd(self.length, own.count) for own in self.examples if self.length % own.count == 0
        )
        return math.lcm(self.shards, *parts)

    @property
    def shards(self) -> int:
        value, sharding = self.call.program.inputs[self.inputs[0]], self.call.lowering.shardings[self.inputs[0]]
        return self.length // sharding.shard_shape(value.shape)[self.dim] if sharding else 1

    @property
    def count_not_growing(self) -> int:
        """Counts the forward convs and products that have the batch's length, but would not grow with it."""
        results = (op.outputs[0] for op in self.call.program.forward_ops() if op.name in (CONV, DOT))
        return sum(
            value.shape[:1] == (self.length,) and value.shape[2:] != () and value not in self.dims for value in results
        )

    def at(self, length: float) -> Size:
        return lambda value: value.bytes * (length / self.length) ** len(self.dims.get(value, ()))

    def largest(self, need: Need, available: int) -> int:
        """The largest batch that fits, or 0 if none does."""
        lengths = range(self.multiple, MOST + 1, self.multiple)
        return (
            bisect.bisect_right(lengths, available * _OWN_CHECK, key=lambda n: need.total(self.at(n))) * self.multiple
        )

    def resized(self, length: int) -> Call:
        """The call at another batch size, good only for its plan: a constant such as 1/size stays. May raise."""

        def shape(value: Value) -> tuple[int, ...]:
            dims = self.dims.get(value, ())
            return tuple(n * length // self.length if dim in dims else n for dim, n in enumerate(value.shape))

        def apply(op: Op, operands: list[Any]) -> Sequence[Any]:
            if op.bodies:
                steps = op.params.get("length")
                steps = steps and next(
                    (shape(v)[0] for v in op.ports if 0 in self.dims.get(v, ()) and _is_stack(op, v)), steps
                )
                return control(op, operands, [partial(run, body, apply=apply) for body in op.bodies], steps)
            return bind(op, operands, None if op.apply else params_for(op, list(map(shape, op.ports))))

        avals = [value.aval.update(shape=shape(value)) for value in self.call.program.inputs]
        return Call(
            self.call.stage(partial(run, self.call.program, apply=apply), avals), self.call.lowering, self.call.names
        )


def find(call: Call) -> Axis | None:
    """Of the inputs' axes that no forward product sums over or slides along, the one that is in most bytes."""
    follower, best, most = _Follower(call.program), None, 0.0
    seen: set[tuple[Value, int]] = set()
    inputs = set(call.program.inputs)
    for dim in range(3):
        for value in sorted(call.program.inputs, key=lambda value: -value.bytes):
            if dim < len(value.shape) and (value, dim) not in seen and not _is_key(value, dim):
                examples, likeness = follower.follow([(value, dim)])
                seen.update(own[:2] for own in examples if value.shape[dim] > 1)
                reach = likeness * sum(own.bytes for own in {own.value for own in examples} - inputs)
                given = (own for own in examples if own.value in inputs)
                first = max(given, key=lambda own: (own.value.bytes, -own.dim))
                if (reach := reach * _LATER**first.dim) > most:
                    best, most = (first.value, first.dim, examples), reach
    if best is None:
        return None
    value, dim, examples = best
    if value.shape[dim] == 1:  # followed only forwards, so the labels have to be found by where they lead
        others = (other for other in call.program.inputs if other.shape[: dim + 1] == value.shape[: dim + 1])
        found = (follower.follow([(other, dim)]) for other in others)
        examples = examples.union(*(own for own, likeness in found if likeness and not own.isdisjoint(examples)))
        like = {own.value.shape: own for own in examples}  # and the gradients by their shapes
        made = (other for op in call.program.every_op() for other in op.outputs if other.shape in like)
        examples = examples.union(like[other.shape]._replace(value=other) for other in made)
    places = {own[:2] for own in examples}
    axis = _axis(call, [at for at, own in enumerate(call.program.inputs) if (own, dim) in places], dim, examples)
    products = [op for op in call.program.forward_ops() if op.name in (CONV, DOT)]
    return axis if not products or any(op.outputs[0] in axis.dims for op in products) else None


def named(call: Call, option: str) -> Axis:
    """From `NAME[,NAME…][:AXIS]`. Raises CallError with what to type."""
    if option.isdecimal():
        raise CallError("--batch names the argument that holds the batch, as in --batch images; it takes no size")
    names, _, number = option.rpartition(":") if re.search(r":\d+$", option) else (option, "", "")
    inputs, chosen = call.program.inputs, []
    dim = max(int(number or 0) - bool(call.lowering.replicas), 0) if number or not call.mapped else 1
    for name in names.split(","):
        matching = [
            at for at, own in enumerate(call.names) if re.search(rf"(?:^|[.']){re.escape(name)}(?:$|[\[.'])", own)
        ]
        if not (matching := [at for at in matching if len(inputs[at].shape) > dim]):
            known = ", ".join(dict.fromkeys(map(call.argument, range(len(inputs)))))
            raise CallError(f"--batch takes one of {known}, with an axis that it has, and not {name}:{dim}")
        chosen += matching
    if len({inputs[at].shape[dim] for at in chosen}) > 1:
        raise CallError(f"--batch: the arrays of {names} differ in the length of axis {dim}")
    return _axis(call, chosen, dim, _Follower(call.program).follow([(inputs[at], dim) for at in chosen])[0])


def _axis(call: Call, inputs: list[int], dim: int, examples: frozenset[_Examples]) -> Axis:
    return Axis(call, tuple(sorted(inputs, key=lambda at: -call.program.inputs[at].bytes)), dim, examples)


def _is_key(value: Value, dim: int) -> bool:
    return value.aval.dtype == "uint32" and value.shape[dim:] == (2,)


def _is_stack(op: Op, value: Value) -> bool:
    return any(op.ports[port] is value and stacked for port, _, stacked in links(op))


class _Follower:
    """Follows an input's axis through a program. Unlike a split, it goes on through what mixes the examples."""

    def __init__(self, program: Program) -> None:
        self._touching: dict[Value, list[tuple[Op, int]]] = defaultdict(list)
        self._twins: dict[Value, list[tuple[Value, int]]] = defaultdict(list)
        self._forward, gradients = set(program.forward_ops()), set[Value]()
        for op in program.ops:  # what follows the gradients, such as clipping them, may well sum over the batch
            if op.backward or not gradients.isdisjoint(op.inputs):
                self._forward.discard(op)
                gradients.update(op.outputs)
        for op in program.every_op():
            if op.name in ("scan", "while", "cond"):
                pairs = [(op.ports[port], value, stacked) for port, value, stacked in links(op)]
            elif op.bodies:
                pairs = [
                    (a, b, 0) for a, b in zip(op.ports, (*op.bodies[0].inputs, *op.bodies[0].outputs), strict=True)
                ]
            else:
                pairs = []
                for port, value in enumerate(op.ports):
                    self._touching[value].append((op, port))
            for outside, inside, stacked in pairs:
                self._twins[outside].append((inside, -stacked))
                self._twins[inside].append((outside, stacked))

    def follow(self, seeds: list[tuple[Value, int]]) -> tuple[frozenset[_Examples], float]:
        """Where the axis lies in each value, and how much like a batch the forward pass treats it, from 0 to 1."""
        queue = [_Examples(value, dim, 1, value.shape[dim]) for value, dim in seeds]
        seen, kinds, only_forwards = {own[:2] for own in queue}, {1.0}, queue[0].count == 1
        for own in queue:
            found = [own._replace(value=twin, dim=own.dim + shift) for twin, shift in self._twins[own.value]]
            kinds.update(_LOOPED_OVER for other in found if other.dim < 0)
            for op, port in self._touching[own.value]:
                if not (only_forwards and port >= len(op.inputs)):
                    found += (
                        run
                        for run in self._through(op, port, own, kinds)
                        if not only_forwards or run.value in op.outputs
                    )
            for other in found:
                if 0 <= other.dim < len(other.value.shape) and other[:2] not in seen:
                    seen.add(other[:2])
                    queue.append(other._replace(count=min(other.count, other.value.shape[other.dim])))
        # Equinox puts the weights first. But a layer's features end at the next layer, and a batch goes on.
        products = {op for own in queue for op, _ in self._touching[own.value] if op.name in (CONV, DOT)}
        return frozenset(queue), min(kinds - {_FEATURES} if len(products & self._forward) > 2 else kinds)

    def _through(self, op: Op, port: int, own: _Examples, kinds: set[float]) -> Iterator[_Examples]:
        if op.name == "reshape":
            yield from _reshaped(own, op.ports[1 - port])
        elif factor := next((factor for factor in factors(op) if factor.dims[port] == own.dim), None):
            if op in self._forward and op.name in (CONV, DOT) and op.outputs[0].shape:
                kinds.add(0 if factor.window or factor.reduction else _FEATURES if factor.dims[0] is None else 1)
            yield from (
                own._replace(value=v, dim=dim) for v, dim in zip(op.ports, factor.dims, strict=True) if dim is not None
            )
        elif op.name == CONV and op in self._forward:
            kinds.add(0)
        elif not op.name.startswith(_MOVES_DIMENSIONS):
            size = own.value.shape[own.dim]
            for other in (other for other in op.ports if len(other.shape) == len(own.value.shape)):
                few, many = sorted((other.shape[own.dim], size))  # a few rows of a data set do not grow with it
                if few == many or (op.name in _KEEPS_DIMENSIONS and many <= few * 16 and few > 1):
                    yield own._replace(value=other, count=max(own.count * other.shape[own.dim] // size, 1))


def _reshaped(own: _Examples, other: Value) -> Iterator[_Examples]:
    """Where a reshape cuts the batch in two, as into microbatches, the inner part is taken to grow."""
    end = math.prod(own.value.shape[: own.dim]) * own.outer * own.count
    for dim, size in enumerate(other.shape):
        before = math.prod(other.shape[:dim])
        if end <= before * size and (before < end or own.count == 1):
            outer = max(end // own.count // before, 1)
            yield _Examples(other, dim, outer, max(end // (before * outer), 1))
            return
