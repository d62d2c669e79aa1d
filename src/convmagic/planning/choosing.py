"""Chooses the version of a step that `fit` runs, and has XLA confirm it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import jax

from convmagic.model.plan import NEAR_MISS
from convmagic.model.units import size, sizes_apart
from convmagic.planning.account import account
from convmagic.planning.conv_slices import with_sliced_convs
from convmagic.planning.need import UNCONFIRMED, Need, XlaPlan
from convmagic.planning.program import Program, Role
from convmagic.planning.recomputing import recomputing

_SURELY_FITS = 4  # times the account's peak. Then XLA need not be asked.
_MOST_COMPILATIONS = 4
_WASTEFUL = 0.8  # of the budget. A version that needs less recomputes more than it has to.
_USERS_NAMES = {"pjit": "jit", "remat2": "checkpoint", "while": "while_loop", "xla_pmap": "pmap"}


def choose(
    whole: Program, donated: list[int], budget: int | None, confirm: Callable[[Program], XlaPlan | None]
) -> tuple[Program | None, str | None]:
    """(the version, or None for the step as it is; what to warn of). Each of XLA's plans corrects the account."""
    if budget is None:
        return None, "cannot read how much memory is available, so the step runs as it is. Pass memory=."
    need = Need(account(whole, donated), jax.default_backend() == "gpu")
    if need.total() * _SURELY_FITS <= budget:
        return None, None
    if need.on_gpu and need.total() > budget:
        need = replace(need, scale=UNCONFIRMED)  # which often saves a second compilation

    def finished(version: Program) -> Program:
        # A trace need not show that its batch is spread over several GPUs, and slices would move between them.
        on_one_gpu = need.on_gpu and jax.device_count() == 1
        return with_sliced_convs(version) if on_one_gpu and version is not whole else version

    tried: dict[float, Need] = {}  # by their work, which tells the versions apart
    aim = 1.0
    for _ in range(2 * _MOST_COMPILATIONS):
        version = recomputing(whole, donated, need.peak_within(int(budget * aim)))
        if version.work in tried:
            if tried[version.work].total() <= budget or version.peak > need.peak_within(int(budget * aim)):
                break
            aim *= 0.9
            continue
        need, plan = replace(need, account=version), confirm(finished(version.program))
        need = tried[version.work] = need.confirmed(plan) if plan else replace(need, scale=UNCONFIRMED)
        enough = need.total() <= budget and (version.program is whole or need.total() >= budget * _WASTEFUL)
        if enough or len(tried) == _MOST_COMPILATIONS:
            break
        aim = 0.98
    fitting = [work for work, need in tried.items() if need.total() <= budget]
    best = tried[min(fitting)] if fitting else min(tried.values(), key=Need.total)
    version_chosen = None if best.account.program is whole else finished(best.account.program)
    return version_chosen, None if fitting else _shortfall(best, budget)


def _shortfall(best: Need, budget: int) -> str:
    books, (least, wanted) = best.account, sizes_apart(best.total(), budget)
    said = f"cannot bring this step within {wanted}. The least that it can reach is {least}, and it runs with that."
    if best.on_gpu and best.total() <= budget * NEAR_MISS:
        said += " That errs on the safe side, so it may fit all the same."
    top, enclosed = books.curve().argmax(), Counter[str]()
    for life in books.temporaries:
        if life.start <= top <= life.end and (op := life.makers[0]).bodies and op.role is Role.KERNEL:
            enclosed[_USERS_NAMES.get(op.name, op.name)] += life.value.bytes
    if not any(op.backward for op in books.program.every_op()):
        said += " The step takes no gradient, so it saves nothing that could be recomputed."
    elif enclosed and (most := enclosed.most_common(1)[0])[1] * 2 > books.peak - books.fixed():
        said += f" Most of its activations are kept by a {most[0]}, where it can save no more."
    return (
        f"{said} The arguments and results take {size(books.fixed() + best.extra)}. Donate the arguments, accumulate "
        "gradients, use bfloat16 or take a smaller batch: %convcheck on the call gives each one's need."
    )
