"""%convcheck's two checks: the set-up, and one call."""

import ast
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from convmagic import diagnosis
from convmagic.model.evidence import Evidence, Trial
from convmagic.model.report import Report
from convmagic.planning import protection
from convmagic.probes import frameworks, steps
from convmagic.probes.attempts import attempt
from convmagic.shapes import rehearsal
from convmagic.watching import gathering, typed_call
from convmagic.watching.host import Host
from convmagic.watching.source import UserCode

if TYPE_CHECKING:
    from convmagic.planning.call_plan import CallPlanner
    from convmagic.planning.tracing import Call

Progress = Callable[[str | None, Report | None], None]  # is given the present step, and what is known so far


class CheckInterrupt(KeyboardInterrupt):
    def __init__(self, known: Report) -> None:
        self.known = replace(known, notes=(*known.notes, "The check was interrupted."))


def check_setup(host: Host, progress: Progress | None = None) -> Report:
    evidence = gathering.of_setup(host)
    if progress:
        progress(None, diagnosis.diagnose(replace(evidence, trial=Trial("running", "Running in a child process…"))))
    return diagnosis.diagnose(*gathering.with_trial(evidence))


def check_call(
    host: Host,
    progress: Progress,
    text: str,
    batch_option: str | None = None,
    memory: int | None = None,
) -> Report:
    """Raises CallError with what to type instead, or the call's own error."""
    node = typed_call.parse(text)
    # Once JAX has started, a bad setting has done its harm and can no longer be mended in place.
    if frameworks.jax_has_started() is False and not memory:
        report = check_setup(host, progress)
        if any(finding.topic != "device" and not finding.mild for finding in report.findings):
            note = "The call was not checked, because that would start JAX with this problem. "
            return replace(report, notes=(*report.notes, note + "To check it anyway, run jax.devices() first."))
    from convmagic.planning.call_plan import CallPlanner
    from convmagic.planning.tracing import Call

    known: Report | None = None

    def so_far(step: str, report: Report) -> None:
        nonlocal known
        progress(step, known := report)

    progress("Tracing the call…", None)
    try:
        name = ast.unparse(node.func)
        is_name = all(part.isidentifier() for part in name.split("."))
        call = Call(*typed_call.evaluate(node, host.namespace), host.namespace, name if is_name else "step")
        rehearsal.rehearse(call.function, list(call.args.values()), call.kwargs)
        step = name if steps.can_be_fitted(host.namespace.get(name)) and not memory else None
        return _plan(host, call, CallPlanner(call, text, batch_option, memory), step, so_far)
    except KeyboardInterrupt:
        if known is None:
            raise
        raise CheckInterrupt(known) from None
    except Exception as error:
        left = _tracers_left(attempt(protection.names_with_tracers, host.namespace))
        typed_call.advise(error, left)
        raise


def plan(step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Report:
    """The call check for a script. The arguments go by the names of the step's parameters."""
    from convmagic.planning.call_plan import CallPlanner
    from convmagic.planning.tracing import Call

    signature = attempt(inspect.signature, step)
    names = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD] if signature else []
    named = {names[at] if at < len(names) else f"argument {at + 1}": value for at, value in enumerate(args)}
    name = str(getattr(step, "__name__", "")) if str(getattr(step, "__name__", "")).isidentifier() else "step"
    call = Call(step, named, kwargs, {}, name)
    return _plan(Host(), call, CallPlanner(call, f"{name}({', '.join([*named, *kwargs])})", None, None), None, None)


def _plan(
    host: Host,
    call: "Call",
    planner: "CallPlanner",
    step: str | None,
    so_far: Callable[[str, Report], None] | None,
) -> Report:
    def report_of(evidence: Evidence) -> Report:
        notes = _tracers_left(call.with_tracers)
        if changed := [name for name in call.changes.names if name not in call.with_tracers]:
            notes.append(f"Tracing ran the call's Python, and {', '.join(changed)} changed meanwhile.")
        evidence = replace(evidence, gaps=(*evidence.gaps, *notes), step=step)
        return diagnosis.diagnose(UserCode(host).placed(evidence))

    # Only now has JAX started, and read its settings.
    evidence = gathering.around_call(host, {leaf.argument for leaf in call.leaves})
    return report_of(planner.plan(evidence, lambda stage, known: so_far(stage, report_of(known)) if so_far else None))


def _tracers_left(names: list[str] | None) -> list[str]:
    return [f"Tracing left a placeholder in {', '.join(names)}, which JAX cannot use: make it anew."] if names else []
