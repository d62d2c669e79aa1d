"""Trouble in a cell that succeeded: slow convs, results that differ, and JAX on the CPU."""

import os
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from convmagic import diagnosis
from convmagic.logs import matching
from convmagic.logs.reader import read_log
from convmagic.model.evidence import Evidence
from convmagic.model.report import Report
from convmagic.probes import frameworks, program
from convmagic.probes.attempts import attempt
from convmagic.session.cells import Cells

if TYPE_CHECKING:
    from convmagic.notebook.extension import Extension

_CAUSES = ("slow-conv", "wrong-results")


def from_xla_log(extension: "Extension", log: str) -> Report | None:
    evidence = read_log(log)
    # The cell got past whatever else the log holds.
    signals = tuple(s for s in evidence.signals if s.kind in ("slow", "different-results") or s.about == "took")
    if not signals:
        return None
    cells, recent = Cells(extension.shell), attempt(program.recent_convs) or []
    convs = [
        replace(conv, failed=None, stack=cells.user_places(conv.stack))
        for conv in (matching.with_origin(conv, recent) for conv in evidence.convs)
    ]
    evidence = Evidence(origin="warning", framework=evidence.framework, signals=signals, convs=tuple(convs))
    report = diagnosis.diagnose(evidence, log)
    return report if report.cause in _CAUSES else None


def from_jax_start(extension: "Extension") -> Report | None:
    if "cuda" in frameworks.jax_clients():
        return None
    jax = sys.modules["jax"]
    asked_for = jax.config.jax_platforms or os.environ.get("JAX_PLATFORM_NAME", "")
    if asked_for.startswith("cpu") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None  # the user's own choice
    from convmagic.planning.setup_check import static_evidence

    evidence = static_evidence(assignments=Cells(extension.shell).assignments())
    if not evidence.install or not evidence.install.gpu_count:
        return None
    log = extension.start.log
    report = diagnosis.diagnose(replace(evidence, signals=read_log(log).signals), log)
    return replace(report, checks=()) if report.findings else None
