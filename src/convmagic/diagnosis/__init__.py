"""Evidence in, Report out. Nothing here does I/O."""

import importlib
import pkgutil
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from convmagic.diagnosis import audience, causes, checklist, earlier_fixes, forecast, next_steps, undiagnosed, weighing
from convmagic.diagnosis.causes import Stage
from convmagic.model import settings
from convmagic.model.evidence import Evidence
from convmagic.model.fix import Fix, SetVariables, Start
from convmagic.model.messages import BackendFailed, GpuError, LibraryFailed, SetupFault
from convmagic.model.report import Finding, Report

_MOST_NAMES = 8


def diagnose(evidence: Evidence, log: str = "") -> Report:
    weighed = weighing.weighed(evidence)
    findings = [next_steps.completed(finding, weighed) for finding in _ranked(weighed)]
    if evidence.origin == "log":
        findings = [audience.for_log(finding, weighed) for finding in findings]
    findings = [replace(f, fixes=tuple(_fitted(fix, evidence) for fix in f.fixes)) for f in findings]
    findings, notes = earlier_fixes.learn_from_attempts(findings, evidence)
    if evidence.launch:
        findings = [audience.for_program(finding, evidence, evidence.launch) for finding in findings]
    checks = checklist.checklist(evidence, findings)
    is_estimate = evidence.origin == "check" and evidence.plan and evidence.plan.estimate
    if is_estimate and findings and findings[0].topic == "memory":
        findings[0] = replace(findings[0], summary=f"By estimate: {findings[0].summary}")
    return Report(evidence, tuple(findings), (*notes, *_notes(evidence)), log, checks, checklist.summary(evidence))


@cache
def _rules() -> list[tuple[Stage, int, causes.Rule]]:
    for file in pkgutil.iter_modules(causes.__path__):
        importlib.import_module(f"{causes.__name__}.{file.name}")
    return sorted(causes.RULES, key=lambda entry: entry[1])


def _findings(stage: Stage, evidence: Evidence) -> Iterator[Finding]:
    for own, _, rule in _rules():
        if own is stage and (found := rule(evidence)):
            yield from found if isinstance(found, list) else [found]


def _ranked(evidence: Evidence) -> list[Finding]:
    # A call is planned only once the set-up has passed, or JAX has started with it.
    flaws = [] if evidence.plan and evidence.origin == "check" else list(_findings(Stage.SETUP, evidence))
    setup = [finding for finding in flaws if not finding.last_resort]
    warnings = [] if evidence.origin == "crash" else list(_findings(Stage.WARNING, evidence))
    failure, unknown = _failure(evidence), None
    if failure is None and evidence.origin == "check" and (coming := forecast.failure_to_come(evidence)):
        failure = _failure(coming)
    other = undiagnosed.out_of_scope(evidence)
    fallback = None if failure or setup or other else next(iter(flaws), None)
    # A live error is not put down to a flaw in the set-up unless its messages point there.
    points_at_setup = evidence.message(SetupFault, BackendFailed, LibraryFailed)
    if not (failure or fallback or other) and (not setup or (evidence.origin == "live" and not points_at_setup)):
        unknown = undiagnosed.unknown(evidence)

    more = _further_failures(evidence, failure) if evidence.origin == "log" else []
    if evidence.origin == "check":
        order = [*setup, failure, other, fallback, unknown, *warnings]
    elif evidence.origin in ("log", "warning") and not evidence.message(GpuError.AUTOTUNER):
        # With no exception at hand, an unexplained message is the least news.
        order = [failure, *setup, *more, other, fallback, *warnings, unknown]
    else:
        order = [failure, unknown, other, *setup, *more, fallback, *warnings]
    return [finding for finding in order if finding]


def _failure(evidence: Evidence) -> Finding | None:
    finding = next(_findings(Stage.FAILURE, evidence), None)
    return finding and replace(finding, topic=finding.topic or "memory")


def _further_failures(evidence: Evidence, first: Finding | None) -> list[Finding]:
    """The failures besides the first, since a log may hold several runs."""
    said = {first.cause, *first.alternatives} if first else set()
    found = (_failure(alone) for alone in weighing.other_failures(evidence))
    return [f for f in found if f and f.cause not in said and not (first and set(f.evidence) & set(first.evidence))]


def _fitted(fix: Fix, evidence: Evidence) -> Fix:
    """Merges a fix into this process's settings, and drops the restart while they are still unread."""
    if not isinstance(fix.action, SetVariables):
        return fix
    env = settings.resolve(evidence.env, fix.env, merge_flags=not fix.action.whole)
    if evidence.origin == "crash" and settings.changed(evidence.env, env) == evidence.env:
        change = "This kernel started without that fault, so one of the notebook's own lines brings it in."
        return Fix(fix.id, f"Correct the line that sets {' and '.join(env)}", change)
    elsewhere = evidence.origin == "log" or (evidence.plan and evidence.plan.imagined)
    start = Start.ELSEWHERE if elsewhere else Start.IN_PLACE if evidence.still_unread(env) else Start.RESTART
    return replace(fix, action=replace(fix.action, env=env, start=start))


def _notes(evidence: Evidence) -> Iterator[str]:
    # `state = step(state, batch)` keeps a failed result, which would make every cure look useless.
    if (names := evidence.failed_results) and not evidence.launch:
        listed = ", ".join(names[:_MOST_NAMES]) + ("…" if len(names) > _MOST_NAMES else "")
        yield (
            f"A failed call's results are in {listed}. Make them anew before you use them: "
            "any call that takes one fails with this same error, at any batch size."
        )
    if evidence.origin == "crash":
        yield "This notebook's previous kernel died of it. Unless something changes, the same cell may kill this one."
    yield from evidence.gaps
