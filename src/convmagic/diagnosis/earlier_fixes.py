"""Adjusts fixes for what was tried before, and for what the notebook sets by itself."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from convmagic.model import settings
from convmagic.model.evidence import Assignment, Evidence
from convmagic.model.fix import Fix, SetVariables
from convmagic.model.report import Finding


def learn_from_attempts(findings: list[Finding], evidence: Evidence) -> tuple[list[Finding], tuple[str, ...]]:
    """Returns the findings without the fixes that failed or repeat, and notes that say so."""
    notes, spent = [], set()
    for attempt in evidence.attempts if findings else ():
        if attempt.overwritten:
            notes.append(f"“{attempt.title}” was not in force: the notebook overwrote its setting.")
        elif attempt.cause == findings[0].cause:
            notes.append(f"“{attempt.title}” did not help, so it is not offered again.")
            spent.add(attempt.fix)
    any_failed = bool(spent)
    adjusted = []
    for finding in findings:
        fixes = tuple(
            replace(fix, warnings=overwrite_warnings(fix.env, evidence.assignments))
            for fix in finding.fixes
            if fix.id not in spent and not _is_in_force(fix, evidence)
        )
        spent |= {fix.id for fix in fixes}
        adjusted.append(replace(finding, fixes=fixes))
    if any_failed and not any(finding.fixes for finding in adjusted):
        notes.append("No fix is left to try. %convcheck --report writes a bug report.")
    return adjusted, tuple(notes)


def overwrite_warnings(env: Mapping[str, str | None], assignments: Iterable[Assignment]) -> tuple[str, ...]:
    warnings = []
    sets_fraction = any(env.get(name) for name in settings.FRACTIONS)
    for line in assignments:
        if settings.is_misspelt(line.variable):
            continue
        if line.variable in env and (line.value is None or line.value != env[line.variable]):
            effect = "overwrites this fix"
        elif line.variable not in env and line.variable in settings.FRACTIONS and sets_fraction:
            effect = "sets the other fraction variable, and with both set JAX runs on the CPU"
        else:
            continue
        warnings.append(f"Change or remove {line.place}, which sets {line.variable}. When it runs, it {effect}.")
    return tuple(warnings)


def _is_in_force(fix: Fix, evidence: Evidence) -> bool:
    """Whether the fix would change nothing. Corrected settings never count: they may have been set too late."""
    merges = isinstance(fix.action, SetVariables) and not fix.action.whole
    return merges and evidence.here and all(evidence.env.get(name) == value for name, value in fix.env.items())
