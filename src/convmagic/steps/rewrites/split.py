"""Splitting: runs the operations around a program's large values over one axis, a piece at a time.

The operations that an axis reaches are a region. A sum over the axis, or a value that something needs whole, has to
be complete before its readers run, so a region takes one loop or several. A later loop computes anew what it needs
from an earlier one, or reads it from a copy that is kept whole. Any choice of these is exact.
"""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property, partial

import jax
import numpy as np

from convmagic.steps.account import FLOPS_A_BYTE, Account, account, is_in_place, stored_until, work_of
from convmagic.steps.axes import Axes, Part, Split, split_of
from convmagic.steps.program import BARRIER, CONV, DOT, LOOP, Change, Estimate, Op, Program, Role, Value, can_rebuild
from convmagic.steps.rewrites import Goal
from convmagic.steps.rewrites.borders import with_borders_as_windows
from convmagic.steps.rewrites.pieces import Loop, Sharded, operand_margins
from convmagic.steps.rewrites.resizes import with_resizes_as_windows

_ALIGNED = 8
_GOOD_ENOUGH = 1.1  # of the program's own work
_LAUNCH = 5e8  # float operations in the time that a GPU takes to start a kernel
_ROOM_FOR_PIECES = (0.3, 0.12, 0.04)  # of a loop's room. The rest may go to values that are kept whole.
_FEW_PASSES = 4
_FAR_LARGER = 4
_ABOUT_AS_GOOD = 1.5
_WORTH_A_SECOND_SIDE = 1.1
_WORTH_KEEPING = 0.002  # of the program's own work
_LEAST_WORK_A_LOOP = 0.03  # likewise
_NOT_TINY = 0.1  # of a large value. A deep net has so many values of that size that they cannot all stay whole.
_NO_GAIN = 0.05  # of what else is alive. Where the goal is out of reach, smaller pieces than that only cost time.
_FILLS_A_GPU = 2**29  # bytes of one conv's tensors
_WORTH_HALVING = 1.03  # of a loop's work
_LARGEST_GROUPED = 2**26  # numbers in an operand of a grouped conv's filter gradient. Beyond, cuDNN can be 100× slower.


@dataclass(eq=False)
class _Region:
    splits: dict[Op, Split]
    seed: Value
    dim: int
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
        """A GPU's matrix units want multiples of 8, and pieces that divide the length need no masks."""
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
        """In the user's terms, with a gap for the number of pieces."""
        if self.width is not None:
            return "the image into {:,} tiles"
        length = min(part.length(value) for value, part in self._parts)
        if self.seed.shape.count(length) > 1 and length == max(self.seed.shape) > 255:
            return f"the pairs of {length:,} positions into {{:,}} parts"
        is_first = sum(value.bytes * (1 if part.dim == 0 else -1) for value, part in self._parts) > 0
        return f"{'the batch' if is_first else f'an axis of {length:,}'} into {{:,}} parts"


@dataclass(eq=False)
class _Pass:
    """One loop over a region."""

    region: _Region
    stage: int
    results: dict[Value, None] = field(default_factory=dict)
    ops: int = 0  # a bit for each operation that it would compute, with nothing kept


def split(program: Program, goal: Goal) -> Iterator[Account]:
    work, least = goal.account(program).work, (math.inf, math.inf)
    for version in _versions(program):
        for plan in _promising_first(_Plan(version, regions, goal) for regions in _choices(version, goal)):
            # Working out the loops' bodies takes long where there are many, so only a plan that may win gets that far.
            if work * (1 + _LEAST_WORK_A_LOOP * (plan.most_passes - 2)) < goal.work and plan.bound < least:
                for result in plan.accounts(work * _WORTH_KEEPING):
                    yield result
                    if (least := min(least, goal.rank(result))) <= (goal.peak, work * _GOOD_ENOUGH):
                        return


def _promising_first(plans: Iterator["_Plan"]) -> Iterator["_Plan"]:
    later = []
    for plan in plans:
        if plan.most_passes <= _FEW_PASSES:
            yield plan
        else:
            later.append(plan)
    # Of those that are about as good, the earlier dimension's comes first. That is the batch, and not the channels.
    alike = min((plan.bound for plan in later), default=(0, 0))[1] * _ABOUT_AS_GOOD
    yield from sorted(later, key=lambda plan: (plan.bound[0], max(plan.bound[1], alike)))


def with_grouped_gradients_split(program: Program) -> Program:
    """JAX writes a grouped filter's gradient as a conv with groups in its batch, whose features are the examples."""
    ops = list(program.ops)
    for at, op in enumerate(ops):
        if can_rebuild(op) and (bodies := list(map(with_grouped_gradients_split, op.bodies))) != op.bodies:
            ops[at] = replace(op, bodies=bodies, rebuilt=True)
        elif op.name == CONV and op.params["batch_group_count"] > 1:
            dim, largest = op.params["dimension_numbers"].lhs_spec[1], max(value.aval.size for value in op.inputs)
            if largest > _LARGEST_GROUPED and op.inputs[0].shape[dim] > 1 and (how := split_of(op, 0, Part(dim))):
                region = _Region({op: how}, op.inputs[0], 0)
                size = region.size_up_to(region.length * _LARGEST_GROUPED / largest)
                run = partial(
                    Loop([op], region.splits, set(), op.outputs).run, size, math.ceil(region.length / size), None
                )
                ops[at] = replace(op, name=LOOP, inputs=list(dict.fromkeys(op.inputs)), apply=run)
    return program.with_ops(ops)


def _versions(program: Program) -> Iterator[Program]:
    ops: list[Op] = []
    reversals = {op.outputs[0]: op for op in program.ops if op.name == "rev"}
    for op in program.ops:
        if op.name == BARRIER:  # one around many values would tie them all to one loop
            ops += (replace(op, inputs=[a], outputs=[b]) for a, b in zip(op.inputs, op.outputs, strict=True))
        else:
            ops.append(_with_its_reversal(op, reversals.get(op.inputs[1])) if op.name == CONV else op)
    yield (program := program.with_ops(ops))
    if (windowed := with_borders_as_windows(with_resizes_as_windows(program))) is not program:
        yield windowed


def _with_its_reversal(conv: Op, reversal: Op | None) -> Op:
    """XLA knows an input's gradient by its reversed filter. With that left outside the loop, it takes slow kernels."""
    _, (_, _, *window), (_, _, *sides) = conv.params["dimension_numbers"]
    if not reversal or conv.flips or sorted(reversal.params["dimensions"]) != sorted(window):
        return conv
    is_a_filter = all(conv.inputs[1].shape[a] <= conv.outputs[0].shape[b] for a, b in zip(window, sides, strict=True))
    return replace(conv, inputs=[conv.inputs[0], *reversal.inputs], flips=True) if is_a_filter else conv


def _choices(program: Program, goal: Goal) -> Iterator[list[_Region]]:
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
) -> Iterator[_Region]:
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
            region = _Region(splits, value, chosen, _sharding(reached))
            if region.length > region.grain:
                yield region


def _stores_a_piece(op: Op, body: Program, axes: Axes) -> bool:
    """As a loop does in what it carries. Run whole, that happens in place. Split, it would need a copy of all of it."""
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
    """One that is needed whole is picked outside the loops, from the stored copy that its comparison then reads too."""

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


class _Plan:
    def __init__(self, program: Program, regions: list[_Region], goal: Goal) -> None:
        self._program, self._goal = program, goal
        self._region = {op: region for region in regions for op in region.splits}
        self._place = {op: at for at, op in enumerate(program.ops)}
        self._maker = {value: op for op in program.ops for value in op.outputs}
        self._stored = stored_until(program)
        self._work = {op: self._work_of(op) for op in self._region}
        self._flows = {op: [at for at in range(len(op.inputs)) if self._is_flow(op, at)] for op in self._region}
        self._pass_of = self._schedule()
        self._order = self._ordered()
        self._passes = [item for item in self._order if isinstance(item, _Pass)]
        self._index = {item: at for at, item in enumerate(self._passes)}
        self.most_passes = max(Counter(item.region for item in self._passes).values(), default=0)
        self._kept: dict[Value, list[tuple[int, int]]] = {}  # the passes from which and up to which it is whole
        self._known: dict[int, tuple[list[Value], list[Op], set[Value]]] = {}
        outer, loops = self._outline()
        self._beside = [outer.beside[op] for op, _ in loops.values()]  # for each pass, with nothing kept
        # With nothing kept it ranks no better: this counts only what stays whole, and what its loops compute.
        self.bound = goal.rank(outer)[0], sum(self._work[op] for _, loop in loops.values() for op in loop.ops)

    def _work_of(self, op: Op) -> float:
        times = op.params["length"] if op.name == "scan" else 1
        return work_of(op, self._stored) + times * sum(account(body).work for body in op.bodies)

    def _is_flow(self, op: Op, at: int) -> bool:
        """Whether that operand can be handed over a piece at a time."""
        maker, region = self._maker.get(op.inputs[at]), self._region[op]
        if maker is None or self._region.get(maker) is not region or region.splits[op].parts[at] is None:
            return False
        return (
            region.splits[maker].parts[len(maker.inputs) + maker.outputs.index(op.inputs[at])]
            == region.splits[op].parts[at]
        )

    def _whole_inputs(self, op: Op) -> list[Value]:
        return [value for at, value in enumerate(op.inputs) if at not in self._flows.get(op, ())]

    def _pieces_from(self, op: Op) -> list[Op]:
        return [self._maker[op.inputs[at]] for at in self._flows[op]]

    # Which pass completes which value

    def _schedule(self) -> dict[Value, _Pass]:
        """A value goes to the pass that has most of its operands at hand, among those that its readers allow."""
        ops = self._program.ops
        whole = {*self._program.outputs, *(value for op in ops for value in self._whole_inputs(op))}
        upstream: dict[Op, int] = {}
        for op in (op for op in ops if op in self._region):
            upstream[op] = 1 << self._place[op] if self._work[op] else 0
            for other in self._pieces_from(op):
                upstream[op] |= upstream[other]
        first = self._stages(whole, lambda value, stage: stage)
        last = self._last_stages(max(first.values(), default=0) + 1, whole)
        passes: dict[_Region, dict[int, _Pass]] = defaultdict(dict)
        chosen: dict[Value, _Pass] = {}

        def put(value: Value, stage: int) -> int:
            op = self._maker[value]
            chosen[value] = passes[self._region[op]].setdefault(stage, _Pass(self._region[op], stage))
            chosen[value].results[value] = None
            chosen[value].ops |= upstream[op]
            return stage

        def place(value: Value, earliest: int) -> int:
            if value in chosen:
                return chosen[value].stage
            own = upstream[op := self._maker[value]]
            open_ = [item for item in passes[self._region[op]].values() if earliest <= item.stage <= last[value]]
            best = min(open_, key=lambda item: ((own & ~item.ops).bit_count(), item.stage), default=None)
            return put(value, best.stage if best else last[value])

        for value in (value for value, stage in first.items() if stage == last[value]):
            put(value, first[value])
        self._stages(whole, place)
        return chosen

    def _stages(self, whole: set[Value], place: Callable[[Value, int], int]) -> dict[Value, int]:
        """The stage of each value that a pass completes. `place` is given the earliest that it can have."""
        ready: dict[Value, int] = {}
        earliest: dict[Op, int] = {}
        stages, after_effects = {}, 0
        for op in self._program.ops:
            stage = max((ready.get(value, 0) for value in self._whole_inputs(op)), default=0)
            if op in self._region:
                earliest[op] = stage = max([stage, *(earliest[other] for other in self._pieces_from(op))])
                for value in (value for value in op.outputs if value in whole):
                    stages[value] = place(value, stage)
                    ready[value] = stages[value] + 1
            else:
                if not op.repeatable:  # effects keep their order
                    after_effects = stage = max(stage, after_effects)
                ready |= dict.fromkeys(op.outputs, stage)
        return stages

    def _last_stages(self, end: int, whole: set[Value]) -> dict[Value, int]:
        due: dict[Value, int] = defaultdict(lambda: end)  # when it has to be whole
        latest: dict[Op, int] = defaultdict(lambda: end - 1)
        before_effects = end
        for op in reversed(self._program.ops):
            stage = min((due[value] - (op in self._region) for value in op.outputs), default=end)
            if op in self._region:
                stage = min(stage, latest[op])
                for other in self._pieces_from(op):
                    latest[other] = min(latest[other], stage)
            elif not op.repeatable:
                before_effects = stage = min(stage, before_effects)
            for value in self._whole_inputs(op):
                due[value] = min(due[value], stage)
        return {value: due[value] - 1 for value in whole}

    def _ordered(self) -> list["Op | _Pass"]:
        """The program's own order, but that each comes after what it reads, and a region's passes take turns."""
        before: dict[Op | _Pass, Op | _Pass] = {}
        passes = sorted(dict.fromkeys(self._pass_of.values()), key=lambda item: item.stage)
        chains: list[list[Op | _Pass]] = [[op for op in self._program.ops if not op.repeatable]]
        chains += ([item for item in passes if item.region is own] for own in dict.fromkeys(self._region.values()))
        for chain in chains:
            before |= {later: earlier for earlier, later in itertools.pairwise(chain)}

        def sources(item: Op | _Pass) -> Iterator[Op | _Pass]:
            yield from [before[item]] if item in before else ()
            # What an earlier pass reads is in order already.
            ops = [item] if isinstance(item, Op) else self._closure(list(item.results), met.__contains__)[0]
            met.update(value for op in ops for value in op.outputs)
            for value in (value for op in ops for value in self._whole_inputs(op) if value in self._maker):
                yield self._pass_of.get(value) or self._maker[value]

        order: dict[Op | _Pass, None] = {}
        met: set[Value] = set()
        roots: list[Op | _Pass] = [*(op for op in self._program.ops if op not in self._region), *passes]
        for root in roots:
            stack = [(root, sources(root))] if root not in order else []
            while stack:
                if (source := next((other for other in stack[-1][1] if other not in order), None)) is None:
                    order[stack.pop()[0]] = None
                else:
                    stack.append((source, sources(source)))
        return list(order)

    def _closure(self, results: list[Value], is_whole: Callable[[Value], bool]) -> tuple[list[Op], set[Value]]:
        """(the operations that make them, the values that could flow but are read from a whole copy)"""
        queue = list(dict.fromkeys(self._maker[value] for value in results))
        found, read = set(queue), set()
        for op in queue:
            for at in self._flows[op]:
                if is_whole(value := op.inputs[at]):
                    read.add(value)
                elif (maker := self._maker[value]) not in found:
                    found.add(maker)
                    queue.append(maker)
        return sorted(queue, key=self._place.__getitem__), read

    def _contents(self) -> list[tuple[list[Value], list[Op], set[Value]]]:
        """For each pass: its results, its operations, and the copies that it reads."""
        wanted: dict[int, dict[Value, None]] = defaultdict(dict)
        for at in reversed(range(len(self._passes))):
            results = list(self._passes[at].results | wanted[at])
            if at not in self._known or self._known[at][0] != results:
                self._known[at] = (
                    results,
                    *self._closure(results, partial(self._is_whole, at)),
                )
            for value in sorted(self._known[at][2], key=lambda value: self._place[self._maker[value]]):
                wanted[self._source(value, at) or 0][value] = None
        return [self._known[at] for at in range(len(self._passes))]

    def _is_whole(self, at: int, value: Value) -> bool:
        return self._source(value, at) is not None

    def _source(self, value: Value, at: int) -> int | None:
        """The earlier pass whose whole copy of it this one can read."""
        if value in self._pass_of and self._index[self._pass_of[value]] < at:
            return self._index[self._pass_of[value]]
        return next((first for first, last in self._kept.get(value, ()) if first < at <= last), None)

    # Trading memory for time

    def _keep_values(self, worth: float, share: float) -> bool:
        """In rounds, keeps whole the values that save most work for their bytes and passes. Returns if any did."""
        self._kept, self._known = {}, {}
        room = np.array([(self._goal.peak - beside) * (1 - share) for beside in self._beside])
        savings: dict[int, tuple[list[Op], dict[Value, float]]] = {}
        for _ in range(4 * len(self._passes)):
            contents, left = self._contents(), room.copy()
            ends: dict[tuple[Value, int], int] = {}
            uses: dict[Value, list[tuple[int, float]]] = defaultdict(list)
            for at, (results, ops, read) in enumerate(contents):
                ends |= {(value, self._source(value, at) or 0): at for value in read if value not in self._pass_of}
                if at not in savings or savings[at][0] is not ops:
                    savings[at] = ops, self._savings(results, ops, read)
                for value, saving in savings[at][1].items():
                    uses[value].append((at, saving))
            for (value, first), last in ends.items():
                left[first : last + 1] -= value.bytes
            # For each size, how many passes up to each one have no room for it.
            full = {size: [0, *(left < size).cumsum().tolist()] for size in {value.bytes for value in uses}}
            offers = [offer for v, own in uses.items() if own[1:] for offer in _stretches(v, own, full[v.bytes], worth)]
            if not offers:
                break
            changed = np.zeros(len(left), bool)
            for _, value, first, last in sorted(offers, key=lambda offer: -offer[0]):
                if not changed[first : last + 1].any():  # or what it saves may be saved already
                    changed[first : last + 1] = True
                    self._kept.setdefault(value, []).append((first, last))
            self._known = {at: known for at, known in self._known.items() if not changed[at]}
        return bool(self._kept)

    def _savings(self, results: list[Value], ops: list[Op], read: set[Value]) -> dict[Value, float]:
        """The work that a pass does for each stored value alone, which is that of the operations it dominates."""
        nodes: list[Op | Value | None] = [None]  # each comes after those that need it
        for op in reversed(ops):
            nodes += [*op.outputs, op]
        place = {node: at for at, node in enumerate(nodes)}
        dominator, readers = {place[value]: 0 for value in results}, Counter[Value]()
        for at, node in enumerate(nodes):
            if node is None or at not in dominator:
                continue
            flowing = (
                [v for n in self._flows[node] if (v := node.inputs[n]) not in read] if isinstance(node, Op) else []
            )
            readers.update(flowing)
            for source in flowing if isinstance(node, Op) else [self._maker[node]]:
                a, b = at, dominator.get(place[source], at)
                while a != b:
                    a, b = (dominator[a], b) if a > b else (a, dominator[b])
                dominator[place[source]] = a
        work = [self._work[node] if isinstance(node, Op) else 0.0 for node in nodes]
        for at in sorted(dominator, reverse=True):
            work[dominator[at]] += work[at]
        worth = (value for value, count in readers.items() if value in self._stored or count > 1)
        makers = {value: op for value in worth if not (op := self._maker[value]).is_threshold}
        return {value: work[0 if self._sums_across(op) else place[value]] for value, op in makers.items()}

    def _sums_across(self, op: Op) -> bool:
        """Over an image's other side. Once that is cut too, each such sum takes a whole pass."""
        width, part = self._region[op].width, self._region[op].splits[op].parts[0] if op.role is Role.REDUCING else None
        if not (self._goal.two_sides and width and part):
            return False
        return bool(op.inputs[0].aval.size / op.outputs[0].aval.size >= width * part.scale / 4)

    # The program

    def accounts(self, worth: float) -> Iterator[Account]:
        """With nothing kept, each of many passes would repeat all before it. There that is the last resort."""
        lowest = math.inf
        if self.most_passes <= _FEW_PASSES:
            yield self._account()
        for share in _ROOM_FOR_PIECES if self.most_passes > 1 else ():
            if self._keep_values(worth, share):
                yield (result := self._account())
                lowest = min(lowest, result.peak)
        if self.most_passes > _FEW_PASSES and lowest > self._goal.peak:
            self._kept, self._known = {}, {}
            yield self._account()

    def _outline(self) -> tuple[Account, dict[_Pass, tuple[Op, Loop]]]:
        """The program with loops that are still empty."""
        loops, now, ops = {}, dict[Value, Value](), []
        contents = self._contents()
        for item in self._order:
            if isinstance(item, Op):
                ops.append(item)
                continue
            results, inside, read = contents[self._index[item]]
            flows = {(op, at) for op in inside for at in self._flows[op] if op.inputs[at] not in read}
            loop = Loop(inside, item.region.splits, flows, results)
            inputs = [now.get(value, value) if value in read else value for value in loop.operands]
            now |= {value: value if value in item.results else value.twin() for value in results}
            op = Op(LOOP, inside[-1].equation, inputs, [now[value] for value in results], type(inside[0].scope)())
            op.backward = any(own.backward for own in inside)
            loops[item] = op, loop
            ops.append(op)
        return self._goal.account(Program(self._program.inputs, ops, self._program.outputs)), loops

    def _account(self) -> Account:
        outer, empty = self._outline()
        loops = {item: (op, loop, _Body(loop, self._work, self._stored)) for item, (op, loop) in empty.items()}
        rooms: dict[_Region, dict[_Body, float]] = defaultdict(dict)
        for item, (op, _, body) in loops.items():
            level = outer.beside[op]
            rooms[item.region][body] = max(self._goal.peak - level, level * _NO_GAIN * (level >= self._goal.peak))
        sizes: dict[_Body, tuple[int, bool]] = {}
        for region, own in rooms.items():
            for group in _alike(own) if len(own) > _FEW_PASSES and not region.has_windows else [own]:
                sizes |= dict.fromkeys(group, self._piece_size(region, group))
        for item, (op, loop, body) in loops.items():
            region, (size, is_cut_again) = item.region, sizes[body]
            count = math.ceil(region.length / size)
            boundary = (
                *(part for value in loop.operands for part in loop.whole_parts(value)),
                *(loop.makers[v][1] for v in loop.results),
            )
            sharded = region.sharded if all(part is None or part.outer == 1 for part in boundary) else None
            op.apply = partial(loop.run, size, count, sharded)
            work = self._looped_work(region, body, size)
            to_come = work * body.overlap / size * is_cut_again
            scratch = int(min(body.peak(size), rooms[region][body] if is_cut_again else math.inf))
            op.estimate = Estimate(scratch, work + to_come, Change(region.description, count), to_come)
        return self._goal.account(outer.program)

    def _looped_work(self, region: _Region, body: "_Body", size: int) -> float:
        return math.ceil(region.length / size) * (body.work(size) + _LAUNCH * body.kernels * self._goal.on_gpu)

    def _easy_to_tune(self, region: _Region, bodies: "Collection[_Body]", size: int) -> int:
        """XLA tries some thirty kernels on each conv. One with no room for its scratch space leaks a result's bytes."""

        def work(size: int) -> float:
            return sum(self._looped_work(region, body, size) for body in bodies)

        most = work(size) * _WORTH_HALVING
        while self._goal.on_gpu and size * max(body.conv for body in bodies) > _FILLS_A_GPU:
            if (half := region.size_up_to(size / 2)) == size or work(half) > most:
                break
            size = half
        return size

    def _piece_size(self, region: _Region, rooms: "dict[_Body, float]") -> tuple[int, bool]:
        """Also says whether a piece has to be cut again. A thin tile is mostly overlap, and a square one far less."""
        thin = region.size_up_to(min(body.largest_size(room) for body, room in rooms.items()))
        thin = self._easy_to_tune(region, rooms, thin)
        if not (self._goal.two_sides and (width := region.width)):
            return thin, False

        def is_too_big(side: int) -> bool:
            return any(body.peak_of_square(side, width) > room for body, room in rooms.items())

        side = region.size_up_to(bisect.bisect(range(region.length), False, key=is_too_big) - 1)
        squares = sum(body.work(side) / side * (1 + body.overlap / side) for body in rooms)
        is_better = squares * _WORTH_A_SECOND_SIDE < sum(body.work(thin) / thin for body in rooms)
        return (side, True) if is_better and not is_too_big(side) else (thin, False)


def _alike(rooms: "dict[_Body, float]") -> "list[dict[_Body, float]]":
    """The passes that have room for far larger pieces, and the others. Each further size would be tuned anew."""
    sizes = {body: body.largest_size(room) for body, room in rooms.items()}
    line = max(min(sizes.values()), 1) * _FAR_LARGER
    groups = ({body: room for body, room in rooms.items() if (sizes[body] < line) == side} for side in (True, False))
    return list(filter(None, groups))


def _stretches(
    value: Value, uses: list[tuple[int, float]], full: list[int], worth: float
) -> Iterator[tuple[float, Value, int, int]]:
    """The runs of passes that have room for it: (the work saved for each byte and pass, it, first, last)"""
    first = 0
    for at in range(1, len(uses) + 1):
        if at == len(uses) or full[uses[at][0] + 1] > full[uses[at - 1][0]]:
            saved = sum(saving for _, saving in uses[first + 1 : at]) - FLOPS_A_BYTE * value.bytes * (at - first) / 2
            if saved > worth:
                yield (
                    saved / value.bytes / (uses[at - 1][0] - uses[first][0] + 1),
                    value,
                    uses[first][0],
                    uses[at - 1][0],
                )
            first = at


class _Body:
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
        """Of a tile that is cut as finely across that width. Its results are then put together before they leave."""
        positions = side + self.peak(0) / max(self.peak(1) - self.peak(0), 1)
        return self.peak(side) * min(positions / width, 1) + self._results * side

    def work(self, size: int) -> float:
        return float(self._work @ (size, 1))
