"""The one search: among recomputing, splitting and both, for the least time within a budget."""

from dataclasses import dataclass, replace
from typing import Any

from convmagic.model.units import GIB
from convmagic.probes.attempts import attempt
from convmagic.steps import hooks
from convmagic.steps.account import Account, account
from convmagic.steps.call import Call
from convmagic.steps.need import Need
from convmagic.steps.program import Change, Op, Program, can_rebuild
from convmagic.steps.rewrites import Goal, Rewrite
from convmagic.steps.rewrites.pairs import with_both_passes_in_one_body
from convmagic.steps.rewrites.recompute import recompute
from convmagic.steps.rewrites.split import split, with_grouped_gradients_split
from convmagic.steps.rewrites.thresholds import with_own_thresholds

_MOST_AIMS = 6
_MOST_ROUNDS = 3  # a loop that one round makes can be rewritten by the next
_FIRST_AIM = 0.8  # of the room for temporaries, since pieces need scratch space too
_SMALL_BESIDE = 0.25  # of arguments and results that are too big by themselves. Less than that would only cost time.
_CLOSER = 0.96
_ABOUT_AS_QUICK = 1.2
_PROGRESS = 0.9  # of the temporaries, for a further round to be worth its time
_NEAR = (0.6, 1.4)  # within these shares of the budget, only XLA can say whether an estimate fits
_RECOMPUTED = Change("makes activations anew for the backward pass")


@dataclass(frozen=True)
class Variant:
    """A program with the call's results."""

    jaxpr: Any
    need: Need
    work: float = 1.0  # against the call as written
    changes: tuple[Change, ...] = ()
    instead_of: "Variant | None" = None  # the call as written, with XLA's plan if that was asked for

    @property
    def description(self) -> str:
        splits = [change.words.format(change.number) for change in self.changes if change != _RECOMPUTED]
        parts = [f"splits {' and '.join(splits[:3])}"] * bool(splits)
        return ", and ".join(parts + [_RECOMPUTED.words] * (_RECOMPUTED in self.changes)) or "runs as written"

    @property
    def cost(self) -> str:
        if self.work < 1.03:
            return "about the same time"
        return f"about {self.work - 1:.0%} more time" if self.work < 2 else f"about {self.work:.1f} times the time"

    @property
    def obstacle(self) -> Op | None:
        """The operation at its peak."""
        usage = self.need.account
        return usage.moments[min(int(usage.curve().argmax()), len(usage.moments) - 1)][-1] if usage.moments else None


def as_written(call: Call, on_gpu: bool) -> Variant:
    return Variant(call.jaxpr, Need(account(call.program, call.donated), on_gpu))


def search(call: Call, plain: Variant, budget: int, asks_xla: bool) -> Variant:
    """The quickest variant that needs at most `budget`, or else the smallest that it finds."""

    asked: dict[tuple[str, ...], Need] = {}  # by the kinds of change

    def confirmed(variant: Variant) -> Variant:
        if variant.need.is_confirmed or not asks_xla:
            return variant
        kinds, own = tuple(change.words for change in variant.changes), variant.need
        # For a GPU, asking takes nearly as long as the real compilation.
        is_smaller = own.on_gpu and kinds in asked and own.account.peak < asked[kinds].account.peak
        if is_smaller and (bound := own.judged_by(asked[kinds])).total() <= budget:
            return replace(variant, need=bound)
        plan = attempt(lambda: call.ask_xla(own.account.program, own.on_gpu).result())
        if plan:
            own = asked[kinds] = own.confirmed(plan)
        return replace(variant, need=own)

    if budget * _NEAR[0] < plain.need.total() < budget * _NEAR[1] * 1.5:
        plain = confirmed(plain)
    if plain.need.total() <= budget:
        return plain
    fixed, best = plain.need.account.fixed(), plain
    room = (budget - fixed) * _FIRST_AIM if budget > fixed else fixed * _SMALL_BESIDE
    if not plain.need.on_gpu:  # other programs want RAM too, and a CPU gains nothing from huge pieces
        room = min(room, max(room / 2, GIB))
    too_little, too_much, quickest = 0.0, 0.0, 0.0  # the last two are of the last variant that was too big
    with hooks.with_state(is_ours=True):
        for _ in range(_MOST_AIMS):
            variant, reached = _within(call, plain, Goal(fixed + room, call.donated, plain.need.on_gpu, two_sides=True))
            if variant.changes and (variant.need.total() < budget * _NEAR[1] or not reached):
                variant = confirmed(variant)
            best = min(best, variant, key=lambda own: (max(own.need.total(), budget), own.work))
            if reached and variant.need.total() > budget:
                too_much, quickest = room, variant.work
            else:
                too_little = room
            is_good = best.need.total() <= budget and best.work <= quickest * _ABOUT_AS_QUICK
            if is_good or not too_much or budget <= fixed:
                break
            used = min(variant.need.account.peak - fixed, room)
            room = used * (budget - fixed) / max(variant.need.total() - fixed, 1) * _CLOSER
            room = (too_little + too_much) / 2 if too_little else room
    return replace(best, instead_of=plain)


def _within(call: Call, plain: Variant, goal: Goal) -> tuple[Variant, bool]:
    """Rewrites in rounds towards the goal. Returns the variant, and whether its account has reached that."""
    variant, usage, has_reached, promised = plain, plain.need.account, False, None
    for number in range(_MOST_ROUNDS):
        start = with_own_thresholds(usage.program)
        found = _least_work(start, replace(goal, two_sides=False) if number else goal)
        to_come = sum(op.estimate.to_come for op in found.program.ops if op.estimate)
        has_reached = found.peak <= goal.peak and not to_come
        is_stuck = found.peak > goal.peak and found.peak - found.fixed() > (usage.peak - usage.fixed()) * _PROGRESS
        if found.program is start or is_stuck:
            break
        promised = found.work / usage.work if to_come else promised
        work, jaxpr = variant.work * (found.work - to_come) / max(usage.work, 1), call.staged(found.program)
        usage = goal.account(program := call.read(jaxpr))
        is_one_gpu = goal.on_gpu and not any(call.lowering.shardings)
        if is_one_gpu and (faster := with_grouped_gradients_split(program)) is not program:
            usage = goal.account(call.read(jaxpr := call.staged(faster)))
        need, changes = Need(usage, goal.on_gpu), _changes(variant.changes, found.program)
        variant = Variant(jaxpr, need.with_room_to_tune() if set(changes) - {_RECOMPUTED} else need, work, changes)
        if has_reached:
            break
    if promised and not (has_reached and variant.work <= promised * _ABOUT_AS_QUICK):
        both = (variant, has_reached), _within(call, plain, replace(goal, two_sides=False))
        return min(both, key=lambda own: (0, own[0].work) if own[1] else (1, own[0].need.total()))
    return variant, has_reached


def _changes(earlier: tuple[Change, ...], program: Program) -> tuple[Change, ...]:
    """Each layer may split the same thing in a way of its own, and the finest stands for them all."""
    before, numbers, outermost = dict(earlier), dict(earlier), set(program.ops)
    for op in program.every_op():
        if op.estimate:
            words, number = op.estimate.change
            number *= 1 if op in outermost else before.get(words, 1)  # inside an earlier loop, it cuts each piece
            numbers[words] = max(numbers.get(words, 0), number)
    numbers.update([_RECOMPUTED] * any(op.again for op in program.every_op()))
    return tuple(map(Change._make, numbers.items()))


def _least_work(program: Program, goal: Goal) -> Account:
    tried = [goal.account(program)]

    def best(accounts: list[Account]) -> Account:
        return min(accounts, key=goal.rank)

    def add(rewrite: Rewrite, start: Account) -> Account:
        work = min((usage.work for usage in tried if usage.peak <= goal.peak), default=goal.work)
        found = list(rewrite(start.program, replace(goal, work=work))) if start.peak > goal.peak else []
        tried.extend(found)
        return best([start, *found])

    lean = add(recompute, tried[0])
    add(split, tried[0])
    inside = add(_in_bodies, lean)
    if (joined := with_both_passes_in_one_body(program)) is not program:
        inside = best([inside, add(_in_bodies, goal.account(joined))])
    if best(tried).peak > goal.peak and inside is not tried[0]:
        add(split, inside)
    return best(tried)


def _in_bodies(program: Program, goal: Goal) -> list[Account]:
    """Rewrites each loop, branch and `shard_map` by itself, within what the rest leaves it."""
    usage, ops = goal.account(program), list(program.ops)
    levels = zip(usage.moments, usage.curve(), strict=False)
    too_high = {moment[0] for moment, level in levels if len(moment) > 1 and level > goal.peak}
    for at, op in enumerate(ops):
        if op in too_high and can_rebuild(op):
            inside = Goal(goal.peak - usage.beside[op], (), goal.on_gpu, in_a_loop=op.name in ("scan", "while"))
            goals = (replace(inside, peak=inside.peak + account(body).fixed()) for body in op.bodies)
            bodies = [_least_work(body, own).program for body, own in zip(op.bodies, goals, strict=True)]
            ops[at] = op if bodies == op.bodies else replace(op, bodies=bodies, rebuilt=True)
    return [] if ops == program.ops else [goal.account(program.with_ops(ops))]
