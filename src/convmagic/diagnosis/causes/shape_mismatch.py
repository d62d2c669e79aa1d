"""A conv refused its input and filter."""

from convmagic.diagnosis.causes import Rank, Stage
from convmagic.model.evidence import Evidence
from convmagic.model.report import Finding
from convmagic.shapes import advice

CAUSE = "shape-mismatch"
RANK = Rank(Stage.FAILURE, 1)


def diagnose(evidence: Evidence) -> Finding | None:
    if evidence.mismatch is None or evidence.origin not in ("live", "log"):
        return None
    summary, fixes = advice.advise(evidence.mismatch)
    return Finding(CAUSE, summary, (), fixes, topic="call")
