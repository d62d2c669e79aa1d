"""Splitting: runs the operations around a program's large values over one axis, a piece at a time.

The operations that an axis reaches are a region. A sum over the axis, or a value that something needs whole, has to
be complete before its readers run, so a region takes one loop or several. A later loop computes anew what it needs
from an earlier one, or reads it from a copy that is kept whole. Any choice of these is exact.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from convmagic.steps.account import FLOPS_A_BYTE, Account, account, stored_until, work_of
from convmagic.steps.axes import Part, split_of
from convmagic.steps.program import BARRIER, CONV, LOOP, Change, Estimate, Op, Program, Role, Value, can_rebuild
from convmagic.steps.rewrites import Goal
from convmagic.steps.rewrites.borders import with_borders_as_windows
from convmagic.steps.rewrites.pieces import Loop
from convmagic.steps.rewrites.regions import Region, choices
from convmagic.steps.rewrites.resizes import with_resizes_as_windows
from convmagic.steps.rewrites.sizing import LoopCost, by_room, looped_work, piece_size

_GOOD_ENOUGH = 1.1  # of the program's own work
_ROOM_FOR_PIECES = (0.3, 0.12, 0.04)  # of a loop's room. The rest may go to values that are kept whole.
_FEW_PASSES = 4
_ABOUT_AS_GOOD = 1.5
_WORTH_KEEPING = 0.002  # of the program's own work
_LEAST_WORK_A_LOOP = 0.03  # likewise
_NO_GAIN = 0.05  # of what else is alive. Where the goal is out of reach, smaller pieces than that only cost time.
_LARGEST_GROUPED = 2**26  # numbers in an operand of a grouped conv's filter gradient. Beyond, cuDNN can be 100× slower.


@dataclass(eq=False)
class _Pass:
    """One loop over a region."""

    region: Region
    stage: int
    results: dict[Value, None] = field(default_factory=dict)
    ops: int = 0  # a bit for each operation that it would compute, with nothing kept


def split(program: Program, goal: Goal) -> Iterator[Account]:
    work, least = goal.account(program).work, (math.inf, math.inf)
    for variant in _variants(program):
        for schedule in _promising_first(_Schedule(variant, regions, goal) for regions in choices(variant, goal)):
            # Working out many loops' bodies takes long, so only a schedule that may win gets that far.
            if work * (1 + _LEAST_WORK_A_LOOP * (schedule.most_passes - 2)) < goal.work and schedule.bound < least:
                for result in schedule.accounts(work * _WORTH_KEEPING):
                    yield result
                    if (least := min(least, goal.rank(result))) <= (goal.peak, work * _GOOD_ENOUGH):
                        return


def _promising_first(schedules: Iterator["_Schedule"]) -> Iterator["_Schedule"]:
    later = []
    for schedule in schedules:
        if schedule.most_passes <= _FEW_PASSES:
            yield schedule
        else:
            later.append(schedule)
    # Of those that are about as good, the earlier dimension's comes first. That is the batch, and not the channels.
    alike = min((schedule.bound for schedule in later), default=(0, 0))[1] * _ABOUT_AS_GOOD
    yield from sorted(later, key=lambda schedule: (schedule.bound[0], max(schedule.bound[1], alike)))


def with_grouped_gradients_split(program: Program) -> Program:
    """JAX writes a grouped filter's gradient as a conv with groups in its batch, whose features are the examples."""
    ops = list(program.ops)
    for at, op in enumerate(ops):
        if can_rebuild(op) and (bodies := list(map(with_grouped_gradients_split, op.bodies))) != op.bodies:
            ops[at] = replace(op, bodies=bodies, rebuilt=True)
        elif op.name == CONV and op.params["batch_group_count"] > 1:
            dim, largest = op.params["dimension_numbers"].lhs_spec[1], max(value.aval.size for value in op.inputs)
            if largest > _LARGEST_GROUPED and op.inputs[0].shape[dim] > 1 and (how := split_of(op, 0, Part(dim))):
                region = Region({op: how}, op.inputs[0])
                size = region.size_up_to(region.length * _LARGEST_GROUPED / largest)
                run = partial(
                    Loop([op], region.splits, set(), op.outputs).run, size, math.ceil(region.length / size), None
                )
                ops[at] = replace(op, name=LOOP, inputs=list(dict.fromkeys(op.inputs)), apply=run)
    return program.with_ops(ops)


def _variants(program: Program) -> Iterator[Program]:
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


class _Schedule:
    def __init__(self, program: Program, regions: list[Region], goal: Goal) -> None:
        self._program, self._goal = program, goal
        self._region = {op: region for region in regions for op in region.splits}
        self._place = {op: at for at, op in enumerate(program.ops)}
        self._maker = {value: op for op in program.ops for value in op.outputs}
        self._stored = stored_until(program)
        self._work = {op: self._work_of(op) for op in self._region}
        self._flows = {op: [at for at in range(len(op.inputs)) if self._is_flow(op, at)] for op in self._region}
        self._pass_of = self._assign_passes()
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

    def _assign_passes(self) -> dict[Value, _Pass]:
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
        passes: dict[Region, dict[int, _Pass]] = defaultdict(dict)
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
            sources: list[Op] | list[Value]
            if isinstance(node, Op):
                readers.update(sources := [v for n in self._flows[node] if (v := node.inputs[n]) not in read])
            else:
                sources = [self._maker[node]]
            for source in sources:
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
        """Whether it sums over the image's other side. Once that is cut too, each such sum takes a whole pass."""
        width, part = self._region[op].width, self._region[op].splits[op].parts[0] if op.role is Role.REDUCING else None
        if not (self._goal.two_sides and width and part):
            return False
        return bool(op.inputs[0].aval.size / op.outputs[0].aval.size >= width * part.scale / 4)

    # The program

    def accounts(self, worth: float) -> Iterator[Account]:
        """Yields it with less and less room for pieces. Keeping nothing comes last where there are many passes."""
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
        loops = {item: (op, loop, LoopCost(loop, self._work, self._stored)) for item, (op, loop) in empty.items()}
        rooms: dict[Region, dict[LoopCost, float]] = defaultdict(dict)
        for item, (op, _, body) in loops.items():
            level = outer.beside[op]
            rooms[item.region][body] = max(self._goal.peak - level, level * _NO_GAIN * (level >= self._goal.peak))
        sizes: dict[LoopCost, tuple[int, bool]] = {}
        for region, own in rooms.items():
            for group in by_room(own) if len(own) > _FEW_PASSES and not region.has_windows else [own]:
                sizes |= dict.fromkeys(group, piece_size(self._goal, region, group))
        for item, (op, loop, body) in loops.items():
            region, (size, is_cut_again) = item.region, sizes[body]
            count = math.ceil(region.length / size)
            boundary = (
                *(part for value in loop.operands for part in loop.reads[value]),
                *(loop.makers[v][1] for v in loop.results),
            )
            sharded = region.sharded if all(part is None or part.outer == 1 for part in boundary) else None
            op.apply = partial(loop.run, size, count, sharded)
            work = looped_work(self._goal, region, body, size)
            to_come = work * body.overlap / size * is_cut_again
            scratch = int(min(body.peak(size), rooms[region][body] if is_cut_again else math.inf))
            op.estimate = Estimate(scratch, work + to_come, Change(region.description, count), to_come)
        return self._goal.account(outer.program)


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
