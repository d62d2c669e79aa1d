"""It runs, but the algorithms that XLA tried disagree on the result."""

import contextlib
import math

from convmagic.diagnosis.causes import Stage, rule
from convmagic.model.evidence import Conv, Evidence
from convmagic.model.fix import Fix
from convmagic.model.messages import DifferentResults
from convmagic.model.report import Finding

CAUSE = "wrong-results"
_ROUNDING = {"f16": 2**-11, "bf16": 2**-8, "f32": 2**-24, "f64": 2**-53}


@rule(Stage.WARNING, 10)
def diagnose(evidence: Evidence) -> Finding | None:
    if evidence.trial and evidence.trial.outcome == "wrong":
        summary = f"The test conv gave a wrong result: {evidence.trial.detail}."
        return Finding(CAUSE, summary, how_to_tell="Try another GPU, or another cuDNN.", topic="trial")
    message = evidence.message(DifferentResults)
    if message is None:
        return None
    difference = _largest_difference(evidence)
    conv = evidence.convs[-1] if evidence.convs else None  # XLA prints the conv after the differences
    summary = "The algorithms that XLA tried disagree"
    summary += f" by up to {difference:.0%}." if difference else "."
    terms = _terms(conv) if conv else None
    if conv and terms and difference and conv.result.dtype in _ROUNDING:
        # A running sum in the conv's own dtype loses up to one rounding step for each term.
        can = terms * _ROUNDING[conv.result.dtype] >= difference
        summary += (
            f" Rounding {'can' if can else 'cannot'} explain that in a {conv.result.dtype} sum of {terms:,} terms."
        )
    else:
        summary += " The log does not show whether rounding explains it."
    compare = Fix(
        "compare",
        "Check this layer against float32 on the CPU",
        "XLA tests with random data, so your own may fare better. If it differs there too, keep the layer in float32.",
        "One slow step.",
    )
    facts = tuple(message.cited for message in evidence.messages if message.means(DifferentResults))
    return Finding(CAUSE, summary, facts[:4], (compare,))


def _largest_difference(evidence: Evidence) -> float | None:
    differences = []
    for message in evidence.messages:
        with contextlib.suppress(KeyError, ValueError, ZeroDivisionError):
            got, expected = float(message.values["got"]), float(message.values["expected"])
            differences.append(abs(got - expected) / max(abs(got), abs(expected)))
    return max(filter(math.isfinite, differences), default=None)


def _terms(conv: Conv) -> int | None:
    """How many products are added up for one element of the result."""
    elements = math.prod(conv.result.dims)
    return conv.flops // (2 * elements) if conv.flops and elements else None
