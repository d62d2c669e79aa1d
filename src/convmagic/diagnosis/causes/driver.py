"""The driver is absent, too old or not working."""

from dataclasses import replace

from convmagic.diagnosis import builds
from convmagic.diagnosis.causes import Stage, rule
from convmagic.model.evidence import Evidence
from convmagic.model.fix import Fix, ShowCommand
from convmagic.model.messages import Circumstance, DriverFault, DriverFull, Meaning
from convmagic.model.report import Finding
from convmagic.model.units import release

CAUSE = "driver"
_RIGHTS = "Needs an administrator."
_REBOOT = Fix(
    "reboot",
    "Reboot the machine",
    "That loads the module that matches the libraries. In a container, it is the image's own libcuda that must go.",
    _RIGHTS,
)
_HOST_DRIVER = Fix(
    "host-driver",
    "In a container, use the host's driver libraries",
    "The driver belongs to the host. Start the container with --gpus all (Apptainer: --nv), from an image that has no "
    "driver of its own, and take any cuda/compat folder off LD_LIBRARY_PATH. This shows the copies:",
    action=ShowCommand("ldconfig -p | grep libcuda.so; cat /proc/driver/nvidia/version"),
)
_OTHER_NODE = Fix(
    "other-node",
    "Run the job on another node, and tell the administrators",
    "The driver belongs to the node. Name this one in --exclude, and unload any module with its own libcuda.",
)
_TOOLKIT = Fix(
    "container-toolkit",
    "Give the container the host's GPU",
    "The host needs NVIDIA's container toolkit, and the container --gpus all. "
    "One that has lost its GPU must be started again.",
    action=ShowCommand("nvidia-ctk --version  # on the host"),
)
_FABRIC = Fix(
    "start-fabric-manager",
    "Start NVIDIA's fabric manager",
    "Machines with NVSwitch need it, in the driver's version. It runs on the host, not in a container.",
    _RIGHTS,
    ShowCommand("sudo systemctl start nvidia-fabricmanager"),
)
_TOO_OLD = (
    "library-mismatch",
    "nvidia-smi shows the driver's CUDA version. If that is the build's, a newer CUDA library was loaded.",
)
# meaning -> (the cause that stays open, how to tell)
_DOUBTS = {
    DriverFault.NO_DEVICE: ("bad-setting", "If nvidia-smi lists a GPU, look at CUDA_VISIBLE_DEVICES."),
    DriverFault.OLD: _TOO_OLD,
    DriverFault.SYMBOL: _TOO_OLD,
}
# Most telling first: a failed cuInit follows from any of the others.
_SUMMARIES = {
    DriverFault.STALE: "The driver's kernel module and its libraries are different versions.",
    DriverFault.OLD: "The driver is older than the CUDA that this build uses.",
    DriverFault.SYMBOL: "CUDA asked for a function that is not there. Most likely the driver is older "
    "than its libraries.",
    DriverFault.FABRIC: "The driver is loaded, but the GPUs are not ready.",
    DriverFault.CONTAINER: "The container cannot reach the host's GPU.",
    DriverFault.NO_DEVICE: "CUDA sees no GPU. Either the driver has none, or CUDA_VISIBLE_DEVICES hides it.",
    DriverFault.ABSENT: "The driver is missing or does not answer.",
}


@rule(Stage.SETUP, 20)
def diagnose(evidence: Evidence) -> Finding | None:
    if install := evidence.install:
        if install.driver_mismatched:
            facts = (f"NVML says: {install.driver_error}",)
            return Finding(CAUSE, _SUMMARIES[DriverFault.STALE], facts, _for_stale(evidence), topic="gpu")
        if not install.gpu_count or not evidence.gpus:
            return None  # a machine without a GPU is no problem, and a hidden GPU is a setting
        cuda = builds.installed_cuda(evidence)
        is_torchs = install.torch_cuda == 13 and (evidence.origin == "check" or evidence.framework == "torch")
        cuda = 13 if is_torchs else cuda
        undecided = evidence.trial is not None and evidence.trial.outcome == "running"
        if cuda and builds.driver_too_old(evidence, cuda) and not undecided:
            summary = f"Driver {install.driver} is too old for CUDA {cuda}, which needs {builds.OLDEST_DRIVER[cuda]}."
            summary += " This PyTorch is built for it." * is_torchs
            older = () if builds.driver_too_old(evidence, 12) else builds.use_cuda_12(evidence)
            return Finding(CAUSE, summary, fixes=(*older, _upgrade(evidence)), topic="gpu")
    for meaning, summary in _SUMMARIES.items():
        if (message := evidence.message(meaning)) and not evidence.message(DriverFull):
            other, how = _DOUBTS.get(meaning, (None, None))
            fixes = _fixes(meaning, evidence)
            return Finding(CAUSE, summary, (message.cited,), fixes, (other,) if other else (), how, "gpu")
    return None


def _fixes(meaning: Meaning, evidence: Evidence) -> tuple[Fix, ...]:
    if meaning is DriverFault.STALE:
        return _for_stale(evidence)
    if meaning in (DriverFault.OLD, DriverFault.SYMBOL):
        return (_upgrade(evidence),)
    own: dict[Meaning, Fix] = {DriverFault.FABRIC: _FABRIC, DriverFault.CONTAINER: _TOOLKIT}
    return (own.get(meaning) or builds.test_driver(evidence),)


def _for_stale(evidence: Evidence) -> tuple[Fix, ...]:
    if evidence.runs_in:
        return (_HOST_DRIVER,) if evidence.runs_in == "container" else (_OTHER_NODE, _HOST_DRIVER)
    # An update stays in its series as a rule, and an image brings whichever it was built with.
    versions = evidence.message(Circumstance.DRIVER_VERSIONS)
    other_series = versions and len({release(version, 1) for version in versions.values.values()} - {()}) > 1
    return (_HOST_DRIVER, _REBOOT) if other_series else (_REBOOT, _HOST_DRIVER)


def _upgrade(evidence: Evidence) -> Fix:
    change = "A newer driver runs older CUDA too. If you cannot, install a build for the CUDA that nvidia-smi shows."
    fix = Fix("upgrade-driver", "Upgrade the NVIDIA driver", change, _RIGHTS)
    if evidence.runs_in is None:
        return fix
    other = "an image" if evidence.runs_in == "container" else "a build or a module"
    change = f"The driver cannot be changed from inside. Without that, use {other} for the CUDA that nvidia-smi shows."
    return replace(fix, what="Have the host's NVIDIA driver upgraded, or use an older CUDA", change=change)
