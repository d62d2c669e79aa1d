"""Puts a call's plan into evidence or a report, with the user's own lines of code. Importing this imports JAX."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from convmagic import diagnosis
from convmagic.model.evidence import Evidence
from convmagic.model.plan import Fitting
from convmagic.model.report import Report
from convmagic.probes import gpus
from convmagic.probes.attempts import attempt
from convmagic.steps import CallError
from convmagic.steps.call import Call, call_named
from convmagic.steps.capture import Arguments, capture
from convmagic.steps.planner import Planner
from convmagic.steps.search import Variant
from convmagic.steps.ways_out import TypedCall
from convmagic.watching import gathering
from convmagic.watching.host import Host
from convmagic.watching.source import UserCode


def of_function(step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Report:
    """For `convmagic.plan`. The arguments go by the names of the step's parameters."""
    signature = attempt(inspect.signature, step)
    names = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD] if signature else []
    named = {names[at] if at < len(names) else f"argument {at + 1}": value for at, value in enumerate(args)}
    name = str(getattr(step, "__name__", "")) if str(getattr(step, "__name__", "")).isidentifier() else "step"
    return of_typed_call(Host(), f"{name}({', '.join([*named, *kwargs])})", name, step, Arguments(named, kwargs))


def of_typed_call(
    host: Host,
    text: str,
    name: str,
    function: Callable[..., Any],
    arguments: Arguments,
    so_far: Callable[[str, Report], None] | None = None,
    batch_option: str | None = None,
    memory: int | None = None,
) -> Report:
    captured = capture(function, arguments)
    typed = TypedCall(text, name if name.replace(".", "_").isidentifier() else None, function, arguments, captured)
    planner = Planner(captured.call, typed, batch_option, memory)
    ran = f"The check ran {name}'s Python once, up to its call of {captured.call.name}, so it may have taken a batch."

    def report_of(evidence: Evidence) -> Report:
        evidence = replace(evidence, gaps=(*evidence.gaps, *[ran] * captured.ran), step=typed.variable)
        return diagnosis.diagnose(UserCode(host).placed(evidence))

    # Only now has JAX started, and read its settings.
    evidence = gathering.around_call(host, {*arguments.args, *arguments.kwargs})
    return report_of(planner.plan(evidence, lambda stage, known: so_far(stage, report_of(known)) if so_far else None))


def of_coming_call(host: Host, call: Call, memory: int | None) -> Evidence:
    """For `convmagic run --check`."""
    return UserCode(host).placed(Planner(call, memory=memory).plan(gathering.around_call(host, ())))


def with_prices(host: Host, report: Report) -> Report:
    """Works out the memory and time of each fix for a failed call, without running the user's Python."""
    if (call := call_named(report.evidence.step or "")) is None or report.evidence.plan is None:
        raise CallError("JAX no longer has that program; run the cell again")
    plan = Planner(call).plan(report.evidence).plan
    return diagnosis.diagnose(replace(report.evidence, plan=plan and UserCode(host).placed_plan(plan)), report.log)


def before_and_after(host: Host, line: str, call: Call, plain: Variant, fitted: Variant, budget: int | None) -> Fitting:
    plans = Planner(call).pictures(gpus.read_memory(), budget, plain, fitted)
    return Fitting(line, *map(UserCode(host).placed_plan, plans))
