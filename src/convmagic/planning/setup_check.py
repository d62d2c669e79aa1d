"""The set-up check. It never starts JAX or takes GPU memory in this process."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import datetime

from convmagic import diagnosis
from convmagic.logs.reader import read_log
from convmagic.model import settings
from convmagic.model.evidence import Assignment, Evidence, Trial
from convmagic.model.report import Report
from convmagic.probes import frameworks, gpus, host, install
from convmagic.probes.attempts import attempt
from convmagic.probes.trial import run_trial


def static_evidence(
    env_at_start: Mapping[str, str] | None = None, assignments: tuple[Assignment, ...] = ()
) -> Evidence:
    found = install.read_install(env_at_start)
    return Evidence(
        origin="check",
        time=datetime.now().astimezone().isoformat(timespec="seconds"),
        gpus=attempt(gpus.read_gpus) or (),
        host=attempt(host.read_host),
        env=settings.relevant(os.environ),
        assignments=assignments,
        jax_version=found.packages.get("jax"),
        install=found,
        gaps=frameworks.gaps(),
    )


def check_setup(evidence: Evidence | None = None, progress: Callable[[Report], None] | None = None) -> Report:
    evidence = evidence or static_evidence()
    if progress:
        progress(diagnosis.diagnose(replace(evidence, trial=Trial("running", "Running in a child process…"))))
    try:
        trial, run = run_trial(evidence.gpus)
    except OSError as error:
        trial, run = Trial("skipped", f"Skipped: no child process could be run ({error})."), None
    evidence = replace(evidence, trial=trial)
    if run is None or evidence.install is None:
        return diagnosis.diagnose(evidence)

    built = run.facts.get("cudnn_built")
    seen = replace(
        evidence.install,
        # What this process has loaded already, through PyTorch perhaps, is what JAX will get here.
        cudnn_loaded=evidence.install.cudnn_loaded or install.loaded_cudnn(run.facts.get("maps", "")),
        cudnn_built=_dotted(built) if built else evidence.install.cudnn_built,
    )
    healthy = trial.outcome == "passed" and (trial.platform == "gpu" or not seen.gpu_count)
    signals = () if healthy else read_log(run.log).signals
    return diagnosis.diagnose(replace(evidence, install=seen, signals=signals), "" if healthy else run.log)


def _dotted(version: int) -> str:
    """91002 is 9.10.2, and 8902 is 8.9.2."""
    major, rest = divmod(version, 10_000 if version >= 90_000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"
