"""The set-up check's rows. A row fails if a finding has its topic, and otherwise says what was seen."""

from collections.abc import Sequence

from convmagic.diagnosis import forecast
from convmagic.model import settings
from convmagic.model.evidence import Evidence, Install
from convmagic.model.report import Check, Finding

_TITLES = {
    "gpu": "GPU and driver",
    "packages": "Packages",
    "cudnn": "cuDNN",
    "settings": "Settings",
    "device": "JAX's device",
    "memory": "Memory",
    "trial": "Test conv",
}


def checklist(evidence: Evidence, findings: Sequence[Finding]) -> tuple[Check, ...]:
    if evidence.origin != "check" or evidence.install is None or evidence.plan:
        return ()
    seen = _seen(evidence, evidence.install)
    checks = []
    for topic, title in _TITLES.items():
        problems = [finding.summary for finding in findings if finding.topic == topic]
        state, detail = ("failed", "\n".join(problems)) if problems else seen[topic]
        checks.append(Check(title, state, detail))
    return tuple(checks)


def _seen(evidence: Evidence, install: Install) -> dict[str, tuple[str, str]]:
    no_gpu = ("skipped", "No GPU to check.")
    cards = ", ".join(f"{gpu.name} (capability {gpu.capability or 'unknown'})" for gpu in evidence.gpus)
    packages = ", ".join(f"{name} {version}" for name, version in install.packages.items() if name.startswith("jax"))
    variables = [f"{name}={value}" for name, value in evidence.env.items() if name in settings.RELEVANT]
    if ignored := [name for name in settings.TENSORFLOW_ONLY if name in evidence.env]:
        variables.append(f"JAX does not read {' or '.join(ignored)}")
    memory = [text for gpu in evidence.gpus_in_use or evidence.gpus[:1] if (text := forecast.describe(evidence, gpu))]
    return {
        "gpu": ("passed", f"{cards}, driver {install.driver}.") if cards else ("skipped", _no_gpu(install)),
        "packages": ("passed", f"{packages}."),
        "cudnn": _cudnn(install) if cards else no_gpu,
        "settings": ("passed", "; ".join(variables) + "." if variables else "All are at their defaults."),
        "device": _device(evidence, install),
        "memory": ("passed", " ".join(memory)) if memory else ("skipped", "No reading.") if cards else no_gpu,
        "trial": _trial(evidence),
    }


def _no_gpu(install: Install) -> str:
    return "No GPU is visible." if install.driver else "No NVIDIA driver answers here."


def _cudnn(install: Install) -> tuple[str, str]:
    used = install.cudnn
    if used is None:
        return "skipped", "No copy is in the usual folders."
    verb = "loads" if install.cudnn_loaded else "will load"
    unused = "".join(
        f" {copy.version or 'A copy'} in {copy.folder} is not used."
        for copy in install.cudnn_copies
        if copy.folder != used.folder
    )
    built = f" JAX was built with {install.cudnn_built}." if install.cudnn_built else ""
    return "passed", f"{used.version or 'An unknown version'} {verb} from {used.folder}.{built}{unused}"


def _device(evidence: Evidence, install: Install) -> tuple[str, str]:
    if install.backends:
        return "passed", f"JAX has started on the {'GPU' if 'cuda' in install.backends else 'CPU'}."
    platform = evidence.trial.platform if evidence.trial else None
    if platform is None or (platform == "cpu" and evidence.gpus):
        return "skipped", "JAX has not started in this process."
    return "passed", f"JAX has not started yet, and will use the {platform.upper()}."


def _trial(evidence: Evidence) -> tuple[str, str]:
    trial = evidence.trial
    if trial is None or trial.outcome in ("running", "skipped"):
        return (trial.outcome, trial.detail) if trial else ("skipped", "Not run.")
    if trial.outcome != "passed":
        return "failed", trial.detail
    if trial.platform == "cpu" and evidence.gpus:
        return "failed", "It ran on the CPU, not the GPU."
    return "passed", f"Forward and backward are right on the {(trial.platform or 'device').upper()}."
