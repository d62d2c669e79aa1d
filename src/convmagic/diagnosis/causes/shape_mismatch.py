"""A conv's input and filter do not go together."""

from convmagic.diagnosis.causes import Stage, rule
from convmagic.model.evidence import Evidence
from convmagic.model.report import Finding
from convmagic.shapes import advice

CAUSE = "shape-mismatch"


@rule(Stage.FAILURE, 1)
def diagnose(evidence: Evidence) -> Finding | None:
    if evidence.mismatch is None or evidence.origin not in ("live", "log"):
        return None
    summary, fixes = advice.advise(evidence.mismatch)
    return Finding(CAUSE, summary, (), fixes, topic="call")


@rule(Stage.WARNING, 1)
def unlikely_shapes(evidence: Evidence) -> Finding | None:
    """A checked call would run, on shapes that cannot be meant. As a warning, it does not hide a shortage."""
    if evidence.mismatch is None or evidence.origin != "check":
        return None
    summary, fixes = advice.advise(evidence.mismatch)
    return Finding(CAUSE, summary, (), fixes, topic="call", mild=evidence.mismatch.kind == "layout")
