"""The driver is absent, too old or not working."""

from convmagic.diagnosis import builds
from convmagic.diagnosis.rank import Rank, Stage
from convmagic.model.evidence import Evidence
from convmagic.model.fix import Fix, ShowCommand
from convmagic.model.messages import Driver, DriverFull
from convmagic.model.report import Finding

CAUSE = "driver"
RANK = Rank(Stage.SETUP, 20)
_RIGHTS = "Needs an administrator."
_UPGRADE = Fix("upgrade-driver", "Upgrade the NVIDIA driver", "A newer driver runs older CUDA too.", _RIGHTS)
_REBOOT = Fix(
    "reboot",
    "Reboot the machine",
    "That loads the module that matches the libraries. In a container, remove the image's own libcuda instead.",
    _RIGHTS,
)
_TEST = Fix(
    "test-driver",
    "Test the driver",
    "If this fails, install or reload the driver. A container needs --gpus all, and Colab a GPU runtime.",
    action=ShowCommand("nvidia-smi"),
)
_FABRIC = Fix(
    "start-fabric-manager",
    "Start NVIDIA's fabric manager",
    "Machines with NVSwitch need it, in the driver's version.",
    _RIGHTS,
    ShowCommand("sudo systemctl start nvidia-fabricmanager"),
)
# sign -> (the cause that stays open, how to tell)
_DOUBTS = {
    Driver.NO_DEVICE: ("bad-setting", "If nvidia-smi lists a GPU, look at CUDA_VISIBLE_DEVICES."),
    Driver.OLD: (
        "library-mismatch",
        "nvidia-smi shows the driver's CUDA version. If that is the build's, a newer CUDA library was loaded.",
    ),
}
# Most telling first: a failed cuInit follows from any of the others.
_ADVICE = {
    Driver.STALE: ("The driver's kernel module and its libraries are different versions, as after an update.", _REBOOT),
    Driver.OLD: ("The driver is older than the CUDA that this build uses.", _UPGRADE),
    Driver.FABRIC: ("The driver is loaded, but the GPUs are not ready.", _FABRIC),
    Driver.NO_DEVICE: ("CUDA sees no GPU. Either the driver has none, or CUDA_VISIBLE_DEVICES hides it.", _TEST),
    Driver.ABSENT: ("The driver is missing or does not answer.", _TEST),
}


def diagnose(evidence: Evidence) -> list[Finding]:
    if install := evidence.install:
        if install.driver_mismatched:
            summary, fix = _ADVICE[Driver.STALE]
            return [Finding(CAUSE, summary, (f"NVML says: {install.driver_error}",), (fix,), topic="gpu")]
        if not install.gpu_count or not evidence.gpus:
            return []  # a machine without a GPU is no problem, and a hidden GPU is a setting
        cuda = builds.installed_cuda(evidence)
        undecided = evidence.trial is not None and evidence.trial.outcome == "running"
        if cuda and builds.driver_too_old(evidence, cuda) and not undecided:
            summary = f"Driver {install.driver} is too old for CUDA {cuda}, which needs {builds.OLDEST_DRIVER[cuda]}."
            older = () if builds.driver_too_old(evidence, 12) else builds.use_cuda_12(evidence)
            return [Finding(CAUSE, summary, fixes=(*older, _UPGRADE), topic="gpu")]
    for sign, (summary, fix) in _ADVICE.items():
        if (signal := evidence.signal(sign)) and not evidence.signal(DriverFull):
            other, how = _DOUBTS.get(sign, (None, None))
            return [Finding(CAUSE, summary, (signal.cited,), (fix,), (other,) if other else (), how, "gpu")]
    return []
