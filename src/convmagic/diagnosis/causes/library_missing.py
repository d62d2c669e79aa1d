"""cuDNN, libdevice, ptxas or the CUDA plugin is not found."""

import re
from dataclasses import replace

from convmagic.diagnosis import builds
from convmagic.diagnosis.causes import Stage, rule
from convmagic.diagnosis.frameworks import traits
from convmagic.model.evidence import Evidence
from convmagic.model.fix import Fix, ShowCommand
from convmagic.model.messages import CpuFallback, DriverFault, Missing, VersionMismatch
from convmagic.model.report import Finding

CAUSE = "library-missing"
_DRIVER_FILES = ("libcuda.so", "libcuda.so.1")


@rule(Stage.SETUP, 50)
def diagnose(evidence: Evidence) -> Finding | None:
    install, name = evidence.install, traits(evidence).name
    fix = builds.reinstall(evidence)
    if install and install.gpu_count and not install.cuda_majors and "cuda" not in install.packages.get("jaxlib", ""):
        summary = "JAX runs on the CPU, because its CUDA plugin is not installed."
        return Finding(CAUSE, summary, fixes=(fix,), topic="packages")
    message = evidence.message(Missing)
    if message is None or evidence.message(VersionMismatch.SYMBOL):
        return _unexplained_fallback(evidence)
    file = re.search(r"(?:lib(?:cu|nv)\w*\.so[.\d]*|\w+\.dll)(?=: cannot|')", message.quote)
    library = file[0] if file else message.values.get("library") or "a part of CUDA or cuDNN"
    if evidence.message(DriverFault) and library in _DRIVER_FILES:
        return None
    if message.means(Missing.NVCC):
        summary = "XLA cannot find ptxas or libdevice, which come with CUDA's compiler, nvcc."
        change = "With a CUDA of your own, name its folder in XLA_FLAGS=--xla_gpu_cuda_data_dir=FOLDER instead."
        package = "nvidia-cuda-nvcc" if builds.best_cuda(evidence) == 13 else "nvidia-cuda-nvcc-cu12"
        fix = builds.pip_fix("install-nvcc", "Install CUDA's compiler", change, f"pip install {package}")
        return Finding(CAUSE, summary, (message.cited,), (fix,), topic="packages")
    if evidence.message(Missing.DRIVER_LINK):
        link = Fix(
            "driver-link",
            "Put the driver's folder on the library path",
            "cuDNN opens libcuda.so, a link that comes with the driver. Under WSL it is in /usr/lib/wsl/lib.",
            action=ShowCommand("ldconfig -p | grep libcuda.so"),
        )
        how = "If nvidia-smi fails too, the driver itself is missing."
        return Finding(CAUSE, "The driver's libcuda.so is not found.", (message.cited,), (link,), ("driver",), how)
    fixes = [fix]
    if "SUBLIBRARY" in message.quote and traits(evidence).pins_cudnn:  # cuDNN has loaded, so its parts are there
        fixes.insert(0, builds.UNSHADOW)
    elif evidence.message(Missing.UNLOADABLE):  # one that needs another copy's symbols fails too, though it is there
        change = f"{fix.change} If pip has nothing to do, another CUDA hides it: unset LD_LIBRARY_PATH and LD_PRELOAD."
        fixes = [replace(fix, change=change), builds.UNSHADOW]
    return Finding(
        CAUSE,
        f"{name} cannot load {library}. Either it is not installed, or another version is.",
        (message.cited,),
        tuple(fixes),
        alternatives=("library-mismatch",),
        how_to_tell="pip list shows which versions are there.",
        topic="cudnn",
    )


def _unexplained_fallback(evidence: Evidence) -> Finding | None:
    """For a fall back to the CPU. JAX blames a missing plugin, whatever went wrong."""
    message = evidence.message(CpuFallback)
    if message is None or (evidence.install and evidence.install.cuda_majors):
        return None
    return Finding(
        CAUSE,
        f"{traits(evidence).name} did not get the GPU. Most often its CUDA build is not installed, "
        "but a driver or a setting gives the same message.",
        (message.cited,),
        (builds.reinstall(evidence),),
        alternatives=("driver", "bad-setting"),
        how_to_tell="convmagic check names the reason."
        if evidence.framework == "jax"
        else "nvidia-smi tests the driver.",
        last_resort=True,
    )
