"""A checked call would run, on shapes that cannot be meant. As a warning, it leaves room for the memory's finding."""

from convmagic.diagnosis.causes import Rank, Stage
from convmagic.model.evidence import Evidence
from convmagic.model.report import Finding
from convmagic.shapes import advice

CAUSE = "shape-mismatch"
RANK = Rank(Stage.WARNING, 1)


def diagnose(evidence: Evidence) -> Finding | None:
    if evidence.mismatch is None or evidence.origin != "check":
        return None
    summary, fixes = advice.advise(evidence.mismatch)
    return Finding(CAUSE, summary, (), fixes, topic="call", mild=evidence.mismatch.kind == "layout")
