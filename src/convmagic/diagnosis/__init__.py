"""Evidence in, Report out. Nothing here does I/O."""

from dataclasses import replace

from convmagic.diagnosis import all_clear, checklist, earlier_fixes, forecast, other_frameworks
from convmagic.diagnosis.causes import (
    bad_setting,
    driver,
    fragmentation,
    gpu_contention,
    headroom,
    host_memory,
    library_mismatch,
    library_missing,
    out_of_memory,
    pool_too_small,
    slow_conv,
    unsupported_conv,
    unsupported_gpu,
    wrong_results,
)
from convmagic.model import settings
from convmagic.model.evidence import Evidence
from convmagic.model.report import Finding, Fix, Report
from convmagic.model.units import size

# Any number of these can hold at once.
SETUP_CAUSES = (bad_setting, driver, unsupported_gpu, library_mismatch, library_missing)
# The first to recognise a failure explains it, so each may assume that those before it declined.
FAILURE_CAUSES = (
    host_memory,
    other_frameworks,
    unsupported_conv,
    headroom,
    fragmentation,
    pool_too_small,
    gpu_contention,
    out_of_memory,
)
WARNING_CAUSES = (wrong_results, slow_conv)

_MOST_QUOTES = 4
_NO_FAILURE = ("pool-refused", "reading", "slow", "different-results")


def diagnose(evidence: Evidence, log: str = "") -> Report:
    findings = [replace(f, fixes=tuple(_fitted(fix, evidence) for fix in f.fixes)) for f in _ranked(evidence)]
    findings, notes = earlier_fixes.learn_from_attempts(findings, evidence)
    notes += (*earlier_fixes.spoiled_notes(evidence), *earlier_fixes.crash_notes(evidence), *evidence.gaps)
    checks = checklist.checklist(evidence, findings)
    return Report(evidence, tuple(findings), notes, log, checks, all_clear.summary(evidence))


def _ranked(evidence: Evidence) -> list[Finding]:
    # A call is planned only once the set-up has passed, or JAX has started with it.
    setup = [] if evidence.plan else [finding for cause in SETUP_CAUSES for finding in cause.diagnose(evidence)]
    warnings = [cause.diagnose(evidence) for cause in WARNING_CAUSES if evidence.origin != "crash"]
    failure, fallback, unknown = _failure(evidence), None, None
    if failure is None and evidence.origin == "check" and (coming := forecast.failure_to_come(evidence)):
        failure = _failure(coming)
    if failure is None and not setup:
        fallback = library_missing.unexplained_fallback(evidence)
    # A live error is not put down to a flaw in the set-up unless its messages point there.
    points_at_setup = evidence.broken_setup or evidence.signal("backend-failed", "library-failed")
    if not (failure or fallback) and (not setup or (evidence.origin == "live" and not points_at_setup)):
        unknown = _undiagnosed(evidence)

    if evidence.origin == "check":
        order = [*setup, failure, fallback, unknown, *warnings]
    elif evidence.origin in ("log", "warning") and not evidence.about("autotuner"):
        # With no exception at hand, an unexplained message is the least news.
        order = [failure, *setup, fallback, *warnings, unknown]
    else:
        order = [failure, unknown, *setup, fallback, *warnings]
    return [finding for finding in order if finding]


def _failure(evidence: Evidence) -> Finding | None:
    finding = next(filter(None, (cause.diagnose(evidence) for cause in FAILURE_CAUSES)), None)
    return finding and replace(finding, topic="trial" if finding.cause == unsupported_conv.CAUSE else "memory")


def _fitted(fix: Fix, evidence: Evidence) -> Fix:
    """Merges a fix into this process's settings, and drops the restart while they are still unread."""
    if not fix.env:
        return fix
    fix = replace(fix, env=settings.resolve(evidence.env, fix.env, merge_flags=not fix.exact))
    if evidence.origin == "crash" and settings.changed(evidence.env, fix.env) == evidence.env:
        change = "This kernel started without that fault, so one of the notebook's own lines brings it in."
        return Fix(fix.id, f"Correct the line that sets {' and '.join(fix.env)}", change, "")
    if not evidence.here:
        return (
            replace(fix, title=fix.title.replace("Restart ", "Run it ", 1)) if evidence.origin != "recording" else fix
        )
    if evidence.still_unread(fix.env):
        return replace(fix, in_place=True, title=fix.title.replace("Restart ", "Continue ", 1))
    return fix


def _undiagnosed(evidence: Evidence) -> Finding | None:
    signals = [signal for signal in evidence.signals if signal.kind not in _NO_FAILURE]
    facts = [signal.cited for signal in signals[:_MOST_QUOTES]] or ([evidence.error] if evidence.error else [])
    unknown = "and the evidence fits no cause that convmagic knows."
    if evidence.origin == "check":
        trial, install = evidence.trial, None if evidence.plan else evidence.install
        if trial and trial.outcome in ("failed", "crashed", "hung"):
            return Finding(None, f"The test conv did not finish, {unknown}", (trial.detail, *facts), topic="trial")
        if evidence.gpus and install and install.backends and "cuda" not in install.backends:
            fix = Fix("restart", "Restart the kernel", "JAX tries the GPU only once in a process.", "")
            return Finding(None, "JAX started on the CPU in this kernel.", tuple(facts), (fix,), topic="device")
        if evidence.gpus and trial and trial.platform == "cpu":
            return Finding(None, f"JAX falls back to the CPU, {unknown}", tuple(facts), topic="device")
        return None
    if not signals and evidence.origin in ("log", "warning"):
        return None
    if evidence.origin == "log" and evidence.about("autotuner"):
        return Finding(
            None,
            "XLA found no algorithm that runs, and this part of the log does not say why.",
            tuple(facts),
            alternatives=("headroom", "library-mismatch"),
            how_to_tell="Explain the whole log: the reason is in the lines around this one. "
            "Or run it with XLA_PYTHON_CLIENT_PREALLOCATE=false, which cures it only if it is memory.",
        )
    if (gpu := evidence.gpu) and gpu.free is not None:
        facts.append(f"GPU {gpu.ordinal} had {size(gpu.free)} free.")
    what = "The kernel died in native code" if evidence.origin == "crash" else "Something failed on the GPU"
    return Finding(None, f"{what}, {unknown}", tuple(facts))
