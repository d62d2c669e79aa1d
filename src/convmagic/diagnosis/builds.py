"""The builds of JAX and PyTorch to have on a machine, and the one pip line that leads to them."""

import re
from typing import NamedTuple

from convmagic.diagnosis.frameworks import traits
from convmagic.model.evidence import Evidence, Gpu, Install
from convmagic.model.fix import Fix, ShowCommand
from convmagic.model.messages import Circumstance, CpuFallback, VersionMismatch
from convmagic.model.units import release

# For each of JAX's CUDA builds.
OLDEST_DRIVER = {12: 525, 13: 580}
OLDEST_CAPABILITY = {12: "5.2", 13: "7.5"}
_OLDEST_JAX = {12: "0.4.26", 13: "0.7.2"}  # whose plugin names its libraries' versions
_OLDEST_PYTHON_FOR_13 = (3, 11)
_NEWEST_KNOWN_JAX = "0.12.1"  # a later release may lack its plugin, as 0.12.2 does
_WITHDRAWN = {"0.4.32": "0.4.33"}
# PyTorch pins one cuDNN. Below each of these, that is the last JAX to accept it.
_LAST_JAX_BELOW_CUDNN = {(9,): "0.4.28", (9, 8): "0.5.3", (9, 10): "0.10.2"}
_OLDER_CUDNN = "nvidia-cudnn-cu12<9.11"  # from 9.11 on it needs what CUDA 13 does
_BLACKWELL, _FIRST_JAX_FOR_BLACKWELL, _FIRST_CUDNN_FOR_BLACKWELL = (10,), "0.6.0", (9, 7)
_TORCH_FAMILY = ("torchvision", "torchaudio")  # each is built for one PyTorch
UNSHADOW = Fix(
    "clear-library-path",
    "Start it without LD_LIBRARY_PATH",
    "A system or conda copy on that path can shadow the right one.",
    "Other libraries on the path are no longer found.",
    ShowCommand("unset LD_LIBRARY_PATH"),
)
FIND_PTXAS = Fix(
    "find-ptxas",
    "Look for an old CUDA compiler on the PATH",
    "One from the system or conda can shadow the right one. Upgrade it, or take its folder off the PATH.",
    action=ShowCommand("which -a ptxas nvlink; ptxas --version"),
)


class _Torch(NamedTuple):
    requirement: str
    cudnn: str
    says: str


_TORCH_FOR_CUDA_12 = _Torch("torch>=2.8,<2.11", "9.10.2", "PyTorch becomes 2.8 to 2.10, which are built for CUDA 12.")
_TORCH_FOR_OLD_GPUS = _Torch("torch>=2.7,<2.8", "9.5.1", "PyTorch becomes 2.7, the last that runs on this GPU.")


def pip_fix(fix_id: str, title: str, change: str, command: str) -> Fix:
    return Fix(
        fix_id,
        title,
        f"{change} Then restart the kernel or the program.",
        "Changes this environment.",
        ShowCommand(command),
    )


def conv_passed_on_gpu(evidence: Evidence) -> bool:
    return evidence.trial is not None and (evidence.trial.platform, evidence.trial.outcome) == ("gpu", "passed")


def stale_part(install: Install, cuda: int) -> str | None:
    """The package of this plugin that is from another release than jaxlib."""
    jaxlib = release(install.packages.get("jaxlib"))
    parts = (name for name in _plugin_parts(cuda) if name in install.packages)
    return next((name for name in parts if jaxlib and release(install.packages[name]) != jaxlib), None)


def gpu_too_old(evidence: Evidence, cuda: int) -> Gpu | None:
    oldest = release(OLDEST_CAPABILITY[cuda])
    return next((gpu for gpu in evidence.gpus if () < release(gpu.capability) < oldest), None)


def driver_too_old(evidence: Evidence, cuda: int) -> bool:
    install = evidence.install or Install()
    if install.cuda_majors and (conv_passed_on_gpu(evidence) or "cuda" in install.backends):
        # NVIDIA's compat package lets an older driver run. Of two sound plugins, only the older is proved.
        proved = min(install.cuda_majors, key=lambda major: (bool(stale_part(install, major)), major))
        if cuda <= proved:
            return False
    return () < release(install.driver, 1) < (OLDEST_DRIVER[cuda],)


def torch_lacks_gpu(evidence: Evidence) -> Gpu | None:
    """A GPU that the installed PyTorch has no code for."""
    install = evidence.install or Install()
    cudnn = release(install.torch_cudnn_pin)
    if install.torch_cuda == 13:
        return gpu_too_old(evidence, 13)
    is_too_new = (gpu for gpu in evidence.gpus if release(gpu.capability) >= _BLACKWELL)
    return next(is_too_new, None) if () < cudnn < _FIRST_CUDNN_FOR_BLACKWELL else None


def best_cuda(evidence: Evidence) -> int:
    """The CUDA build that every pip line leads to."""
    return _ranked_builds(evidence)[0]


def installed_cuda(evidence: Evidence) -> int | None:
    """The build that the set-up is judged by: the best one that is there."""
    installed = evidence.install.cuda_majors if evidence.install else []
    return next((cuda for cuda in _ranked_builds(evidence) if cuda in installed), None)


def _ranked_builds(evidence: Evidence) -> list[int]:
    install = evidence.install or Install()
    jax, driver = release(install.packages.get("jax")), release(install.driver, 1)
    # JAX takes the extensions of 13 where it has both. Otherwise 12 is the one that runs on more machines.
    usual = 13 if len(install.cuda_majors) > 1 and driver >= (OLDEST_DRIVER[13],) else 12
    if evidence.install is None and evidence.message(Circumstance.CUDA_13):
        return [13, 12]

    def merits(cuda: int) -> tuple[bool, ...]:
        return (
            not gpu_too_old(evidence, cuda),
            not driver_too_old(evidence, cuda),
            cuda == 12 or not () < release(install.python) < _OLDEST_PYTHON_FOR_13,
            cuda == install.torch_cuda,  # both cuDNNs install into one folder
            cuda == 12 and {"tensorflow", "nvidia-cudnn-cu12"} <= install.packages.keys(),
            cuda in install.cuda_majors,
            not stale_part(install, cuda),
            cuda == 12 or jax >= release(_OLDEST_JAX[13]),
            f"nvidia-cudnn-cu{cuda}" in install.packages,
            cuda == usual,
        )

    return sorted(OLDEST_DRIVER, key=merits, reverse=True)


def _plugin_parts(cuda: int) -> tuple[str, str]:
    return f"jax-cuda{cuda}-plugin", f"jax-cuda{cuda}-pjrt"


def _pip(removed: list[str], wanted: list[str]) -> str:
    """The command line. Without -y pip would wait for an answer, which a notebook cannot give."""
    lines = [f"pip uninstall -y {' '.join(removed)}"] * bool(removed)
    return " && ".join(lines + ["pip install " + " ".join(f'"{each}"' for each in wanted)] * bool(wanted))


def remove_other_plugin(evidence: Evidence) -> str:
    return _pip(_other_plugin(evidence), [])


def _other_plugin(evidence: Evidence) -> list[str]:
    installed, best = evidence.install.cuda_majors if evidence.install else [], best_cuda(evidence)
    return [part for cuda in installed if cuda != best for part in _plugin_parts(cuda)]


def _torch(evidence: Evidence, install: Install, moves: bool) -> _Torch | None:
    """The PyTorch to install, if pip has brought its CUDA. It keeps its version wherever it can."""
    version = install.packages.get("torch", "").partition("+")[0]
    if not (install.torch_cudnn_pin and re.fullmatch(r"[\d.]+", version)):
        return None
    if moves or torch_lacks_gpu(evidence) or install.torch_cuda not in (None, best_cuda(evidence)):
        is_old = any(() < release(gpu.capability) < (7,) for gpu in evidence.gpus)
        return _TORCH_FOR_OLD_GPUS if is_old else _TORCH_FOR_CUDA_12
    return _Torch(f"torch=={version}", install.torch_cudnn_pin, f"PyTorch stays at {version}.")


def _jax(evidence: Evidence, torch: _Torch | None) -> tuple[str, str]:
    """The requirement for JAX, and a sentence on what becomes of it. pip keeps a version that is not named."""
    named, cuda = evidence.message(Circumstance.JAX_VERSION), best_cuda(evidence)
    had = evidence.install.packages.get("jax", "") if evidence.install else named.values["version"] if named else ""
    name = f"jax[cuda{cuda}]"
    if not re.fullmatch(r"[\d.]+", had):
        return name, "JAX keeps its version."
    is_blackwell = any(release(gpu.capability) >= _BLACKWELL for gpu in evidence.gpus)
    oldest = [_OLDEST_JAX[cuda], *[_FIRST_JAX_FOR_BLACKWELL] * is_blackwell]
    if torch and release(torch.cudnn) >= (9,):
        oldest.append("0.4.30")
    version, why = max(_WITHDRAWN.get(had, had), *oldest, key=release), "the oldest that works here"
    for cudnn, last in _LAST_JAX_BELOW_CUDNN.items():
        if torch and release(torch.cudnn) < cudnn and release(version) > release(last):
            version, why = last, "the last that takes PyTorch's cuDNN"
    if release(version) > release(_NEWEST_KNOWN_JAX):
        return f"{name}>={_NEWEST_KNOWN_JAX},<={had}", f"JAX stays at {had}, or goes back to the last with a plugin."
    return f"{name}=={version}", f"JAX stays at {had}." if version == had else f"JAX {had} becomes {version}, {why}."


def _cudnn(cuda: int, built: str) -> str:
    """XLA's rule: the same major version, and a minor one at least as high."""
    return f"nvidia-cudnn-cu{cuda}>={'.'.join(map(str, release(built)))},<{release(built)[0] + 1}"


def one_line(evidence: Evidence, fix_id: str, title: str, cudnn: str | None = None, moves_torch: bool = False) -> Fix:
    """The pip line for this GPU, driver and Python, with one CUDA for all. `cudnn` is the oldest allowed."""
    install, cuda = evidence.install or Install(), best_cuda(evidence)
    torch = _torch(evidence, install, moves_torch)
    jax, says = _jax(evidence, torch)
    wanted, removed, said = [jax], _other_plugin(evidence), [says]
    if torch:
        wanted += [torch.requirement, *(name for name in _TORCH_FAMILY if name in install.packages)]
        said.append(torch.says)
    elif gpu_too_old(evidence, 13):
        wanted.append(_OLDER_CUDNN)
        said.append("cuDNN is kept below 9.11, which has dropped this GPU.")
    elif cudnn:
        wanted.append(_cudnn(cuda, cudnn))
    copies = [name for major in OLDEST_DRIVER if (name := f"nvidia-cudnn-cu{major}") in install.packages]
    if set(copies) - {f"nvidia-cudnn-cu{cuda}"}:
        removed += copies  # removing one alone would take the other's files with it
    said.append(f"The plugin and NVIDIA's libraries become those for CUDA {cuda} that go with this.")
    return pip_fix(fix_id, title, " ".join(said), _pip(removed, wanted))


def use_cuda_12(evidence: Evidence) -> tuple[Fix, ...]:
    """The change to CUDA 12, if that runs where the installed build does not."""
    if best_cuda(evidence) != 12 or gpu_too_old(evidence, 12):
        return ()
    return (one_line(evidence, "use-cuda-12", "Use the builds for CUDA 12"),)


def reinstall(evidence: Evidence) -> Fix:
    framework, install = traits(evidence), evidence.install
    title = f"Install {framework.name} with the CUDA libraries it was built for"
    built = message.values.get("built") if (message := evidence.message(VersionMismatch.CUDNN)) else None
    is_on_pip = (8, 9) <= release(built) < (100,)
    if not evidence.is_named:
        if not (built and is_on_pip):
            return compare_versions(evidence)
        change = "Under conda, upgrade its cudnn package instead. Beside PyTorch, take convmagic check's line."
        return pip_fix("reinstall", f"Install cuDNN {built} or later", change, _pip([], [_cudnn(12, built)]))
    if framework.system_cuda:
        return Fix("reinstall", title, framework.system_cuda, "Changes this environment.")
    if evidence.framework == "torch" and evidence.message(CpuFallback):
        return CUDA_TORCH
    if framework.reinstall and not (install and install.torch_cudnn_pin and install.cuda_majors):
        change = f"It keeps its version, and gets the libraries it asks for.{framework.after_install}"
        return pip_fix("reinstall", title, change, framework.reinstall)
    if built and not is_on_pip:
        change = f"This JAX is older than its pip packages. Install cuDNN {built} for its CUDA, or upgrade it:"
        return pip_fix("reinstall", title, change, 'pip install --upgrade "jax[cuda12]"')
    return one_line(evidence, "reinstall", title, built)


CUDA_TORCH = Fix(
    "reinstall",
    "Install PyTorch's CUDA build in the place of this one",
    "Uninstall torch, torchvision and torchaudio, then take the pip line for your system from "
    "pytorch.org/get-started/locally. Use the Python that runs the program. This shows which build is there:",
    "Changes this environment.",
    ShowCommand('python -c "import torch; print(torch.__version__, torch.version.cuda)"'),
)


def compare_versions(evidence: Evidence) -> Fix:
    """A step that shows the installed versions, which a log seldom names."""
    framework = traits(evidence)
    if evidence.install and evidence.is_named:
        return reinstall(evidence)
    if evidence.framework not in ("jax", "torch"):
        change = framework.system_cuda or f"If they disagree, or cuDNN is missing, run {framework.reinstall}."
        title = f"Compare the versions of {framework.name} and its CUDA libraries"
        return Fix("compare-versions", title, change, action=ShowCommand("pip list"))
    return Fix(
        "compare-versions",
        "Check the versions in the environment where it failed",
        "This compares the GPU, the driver, JAX, PyTorch and their CUDA libraries, tries a conv, and gives the one pip "
        "line that makes them match. If all is well, try the versions that the program asks for, or the newest.",
        action=ShowCommand("%convcheck" if evidence.here and not evidence.launch else "convmagic check"),
    )


def test_driver(evidence: Evidence) -> Fix:
    change = {
        "container": "If this fails, start the container with --gpus all (Apptainer: --nv). The driver is the host's.",
        "batch-job": "If this fails, ask for a GPU with --gres=gpu:1. If the job has one, try another node.",
        None: "If this fails, install or reload the driver. A container needs --gpus all, and Colab a GPU runtime.",
    }[evidence.runs_in]
    change += " If its CUDA version is older than the build's, upgrade the driver."
    if (behind := evidence.message(Circumstance.DRIVER_BEHIND)) and (cuda := release(behind.values["driver"], 2))[1:]:
        change = f"It is for CUDA {cuda[0]}.{cuda[1]}, and ptxas is newer. Upgrade the driver."
    return Fix("test-driver", "Test the driver", change, action=ShowCommand("nvidia-smi"))
