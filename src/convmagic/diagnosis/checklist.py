"""What a report says of all that is in order: its summary, and the set-up check's rows."""

from collections.abc import Sequence

from convmagic.diagnosis import forecast
from convmagic.model import settings
from convmagic.model.evidence import Evidence, Install
from convmagic.model.messages import Circumstance, Detail, Fault, Harmless, Meaning
from convmagic.model.report import Check, Finding
from convmagic.model.units import size

_REMARKS: dict[Meaning, str] = {
    Detail.PROGRAM: "XLA warned that a program might not fit, and the job went on.",
    Harmless.REGISTERED_TWICE: "The lines about registering twice are harmless: two libraries bring the same plugin.",
    Harmless.TENSORRT: "The line about TensorRT is harmless, unless you use TensorRT.",
    Harmless.OTHER_BACKEND: "The lines about a TPU or ROCm backend are harmless: JAX tries each kind of device.",
    Harmless.NUMA: "The line about a NUMA node is harmless.",
    Harmless.TIMER: "The line about the delay kernel is harmless: one timing of an algorithm was less exact.",
    Harmless.PTX_FEATURE: "The line about a feature that is not recognized is harmless.",
    Harmless.RETRY: "The allocator's warning is harmless: it went on with less scratch space, perhaps more slowly.",
    Circumstance.DRIVER_BEHIND: "That the driver is older than ptxas is harmless by itself: compiling takes longer.",
}
_TITLES = {
    "gpu": "GPU and driver",
    "packages": "Packages",
    "cudnn": "cuDNN",
    "settings": "Settings",
    "device": "JAX's device",
    "memory": "Memory",
    "trial": "Test conv",
}


def summary(evidence: Evidence) -> str:
    plan, trial = evidence.plan, evidence.trial
    if evidence.origin == "watch":
        return _watched(evidence)
    if plan:
        if plan.need is None or plan.available is None:
            part = "the part that could be traced" if plan.partial else "this call"
            return f"No conv in {part} is known to fail. Whether it fits is not known."
        where = "the GPU" if plan.platform == "gpu" else "RAM"
        verdict = "By estimate, it fits" if plan.estimate else "It fits"
        return f"{verdict}: the call needs about {size(plan.need)}, and {size(plan.available)} of {where} is available."
    if evidence.origin != "check":
        return _nothing_found(evidence)
    if trial and trial.outcome == "running":
        return "Nothing is wrong so far. Testing a conv…"
    if trial and trial.outcome == "passed" and trial.platform != "cpu":
        # NVML does not list another maker's accelerator.
        name = evidence.gpus[0].name if evidence.gpus else None
        return f"Ready to train on the {name or str(trial.platform).upper()}."
    if not evidence.gpus:
        return "There is no NVIDIA GPU here, so JAX runs on the CPU. Nothing else is wrong."
    return "Nothing is wrong in the set-up, but no conv was tested."


def _nothing_found(evidence: Evidence) -> str:
    said = [
        "No GPU failure found in this log.",
        *(words for meaning, words in _REMARKS.items() if evidence.message(meaning)),
    ]
    # Last, since they have no full stop.
    if caught := evidence.message(Fault):
        said.append(f"The job got over this, and went on: {caught.quote}")
    elif evidence.last_error:
        said.append(f"Its error is of another kind: {evidence.last_error}")
    return " ".join(said)


def _watched(evidence: Evidence) -> str:
    """The heading of --watch. It quotes no reading, since those go on changing."""
    if not evidence.gpus:
        return "No NVIDIA GPU is visible here, so there is no GPU memory to watch."
    if evidence.history is None:
        return "GPU memory. Its history begins when JAX or PyTorch starts on the GPU in this kernel."
    name = "JAX" if evidence.history.framework == "jax" else "PyTorch"
    return f"GPU memory, and its history since {name} started on GPU {evidence.history.gpu}."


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
