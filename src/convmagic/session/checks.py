"""%convcheck's two checks: the set-up, and one call."""

import contextlib
import io
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from convmagic import diagnosis
from convmagic.model.evidence import Evidence, Trial
from convmagic.model.report import Report
from convmagic.planning import CallError, protection
from convmagic.probes import frameworks
from convmagic.probes.attempts import attempt
from convmagic.session import gathering, typed_call
from convmagic.session.cells import Cells

Progress = Callable[[str | None, Report | None], None]  # is given the present step, and what is known so far


class CheckInterrupt(KeyboardInterrupt):
    def __init__(self, known: Report) -> None:
        self.known = replace(known, notes=(*known.notes, "The check was interrupted."))


def check_setup(
    shell: Any = None, env_at_start: Mapping[str, str] | None = None, progress: Progress | None = None
) -> Report:
    evidence = gathering.of_setup(shell, env_at_start)
    if progress:
        progress(None, diagnosis.diagnose(replace(evidence, trial=Trial("running", "Running in a child process…"))))
    return diagnosis.diagnose(*gathering.with_trial(evidence))


def check_call(
    shell: Any, env_at_start: Mapping[str, str] | None, progress: Progress, text: str, batch_option: str | None
) -> Report:
    """Raises CallError with what to type instead."""
    node = typed_call.parse(text)
    # Once JAX has started, a bad setting has done its harm and can no longer be mended in place.
    if frameworks.jax_has_started() is False:
        report = check_setup(shell, env_at_start, progress)
        if any(finding.topic != "device" for finding in report.findings):
            note = "The call was not checked, because that would start JAX with this problem. "
            return replace(report, notes=(*report.notes, note + "To check it anyway, run jax.devices() first."))
    from convmagic.planning.call_plan import plan_call
    from convmagic.planning.tracing import Call

    known: Report | None = None

    def report_of(evidence: Evidence) -> Report:
        return diagnosis.diagnose(replace(evidence, convs=Cells(shell).with_user_places(evidence.convs)))

    def keep(evidence: Evidence) -> None:
        nonlocal known
        known = attempt(report_of, evidence)

    def read() -> Evidence:
        evidence = gathering.around_call(shell, env_at_start, {leaf.argument for leaf in call.leaves})
        return replace(evidence, gaps=(*evidence.gaps, *_tracers_left(call.with_tracers)))

    progress("Tracing the call…", None)
    try:
        function, args, kwargs = typed_call.evaluate(node, shell.user_ns)
        with contextlib.redirect_stdout(io.StringIO()):  # the body's prints would show tracers, many times over
            call = Call(function, args, kwargs, shell.user_ns)
            evidence = plan_call(call, text, batch_option, read, lambda step: progress(step, known), keep)
    except KeyboardInterrupt:
        if known is None:
            raise
        raise CheckInterrupt(known) from None
    except Exception as error:
        left = _tracers_left(attempt(protection.names_with_tracers, shell.user_ns))
        raise CallError(" ".join([typed_call.advice(error), *left])) from None
    return report_of(evidence)


def _tracers_left(names: list[str] | None) -> list[str]:
    return [f"Tracing left a placeholder in {', '.join(names)}, which JAX cannot use: make it anew."] if names else []
