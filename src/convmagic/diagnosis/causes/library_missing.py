"""cuDNN, libdevice, ptxas or the CUDA plugin is not found."""

import re

from convmagic.diagnosis import builds
from convmagic.model.evidence import Evidence
from convmagic.model.report import Finding, Fix

CAUSE = "library-missing"


def diagnose(evidence: Evidence) -> list[Finding]:
    install, name = evidence.install, builds.NAMES[evidence.framework]
    fix = builds.reinstall(evidence)
    if install and install.gpu_count and not install.cuda_majors and "cuda" not in install.packages.get("jaxlib", ""):
        summary = "JAX runs on the CPU, because its CUDA plugin is not installed."
        return [Finding(CAUSE, summary, fixes=(fix,), topic="packages")]
    signal = evidence.signal("missing")
    if signal is None or evidence.about("symbol") or (evidence.signal("driver") and "libcuda." in signal.quote):
        return []
    if signal.about == "nvcc":
        summary = f"{name} cannot find ptxas or libdevice, which come with CUDA's compiler."
        return [Finding(CAUSE, summary, (signal.cited,), (fix,), topic="packages")]
    if signal.values.get("library") == "da.so":
        link = Fix(
            "driver-link",
            "Put the driver's folder on the library path",
            "cuDNN opens libcuda.so, a link that comes with the driver. Under WSL it is in /usr/lib/wsl/lib.",
            "",
            command="ldconfig -p | grep libcuda.so",
        )
        how = "If nvidia-smi fails too, the driver itself is missing."
        return [Finding(CAUSE, "The driver's libcuda.so is not found.", (signal.cited,), (link,), ("driver",), how)]
    file = re.search(r"(?:lib(?:cu|nv)\w*\.so[.\d]*\d|\w+\.dll)(?=: cannot|')", signal.quote)
    library = file[0] if file else signal.values.get("library") or "a part of CUDA or cuDNN"
    return [
        Finding(
            CAUSE,
            f"{name} cannot load {library}. Either it is not installed, or another version is.",
            (signal.cited,),
            # A library that needs another copy's symbols fails to load, although its file is there.
            (fix, builds.UNSHADOW) if "Unable to load" in signal.quote else (fix,),
            alternatives=("library-mismatch",),
            how_to_tell="pip list | grep -i nvidia shows which versions are there.",
            topic="cudnn",
        )
    ]


def unexplained_fallback(evidence: Evidence) -> Finding | None:
    """JAX blames a missing plugin whatever went wrong, so this counts only when nothing else does."""
    signal = evidence.signal("cpu-fallback")
    if signal is None or (evidence.install and evidence.install.cuda_majors):
        return None
    return Finding(
        CAUSE,
        f"{builds.NAMES[evidence.framework]} did not get the GPU. Most often its CUDA build is not installed, "
        "but a driver or a setting gives the same message.",
        (signal.cited,),
        (builds.reinstall(evidence),),
        alternatives=("driver", "bad-setting"),
        how_to_tell="convmagic check names the reason."
        if evidence.framework == "jax"
        else "nvidia-smi tests the driver.",
    )
