"""cuDNN, CUDA, ptxas, jaxlib or plugin versions disagree, or one copy shadows another."""

import os
from collections.abc import Iterator
from dataclasses import replace

from convmagic.diagnosis import builds
from convmagic.diagnosis.causes import Stage, rule
from convmagic.diagnosis.frameworks import traits
from convmagic.diagnosis.shortage import free_memory
from convmagic.model import settings
from convmagic.model.evidence import CudnnCopy, Evidence, Install
from convmagic.model.fix import Fix, SetVariables
from convmagic.model.gpu_memory import LEAST_ROOM
from convmagic.model.messages import DriverFull, LibraryFailed, Meaning, PoolFull, VersionMismatch
from convmagic.model.report import Finding
from convmagic.model.units import release, size

CAUSE = "library-mismatch"
_SUMMARIES: dict[Meaning, str] = {
    VersionMismatch.CUDNN: "The cuDNN that loaded is not one that {name} was built for.",
    VersionMismatch.SYMBOL: "Parts of two different CUDA or cuDNN installations were loaded together.",
    VersionMismatch.RUNTIME: "The CUDA that {name} was built for did not load. Another major version is "
    "installed, or none.",
    VersionMismatch.CUDA: "A CUDA library is older than the one that {name} was built with.",
    VersionMismatch.PLUGIN: "jax, jaxlib and the CUDA plugin are from different releases.",
    VersionMismatch.API: "A library asks for a part of JAX that this release does not have.",
    VersionMismatch.LOADING: "JAX failed as it loaded its compiled parts. Most likely one of them is not "
    "for this release.",
    VersionMismatch.OPERATION: "A GPU operation is unknown: its plugin is of another release, or was built "
    "without CUDA.",
    VersionMismatch.PTXAS: "The ptxas or nvlink that was found is not a version that {name} can use.",
}


@rule(Stage.SETUP, 40)
def diagnose(evidence: Evidence) -> list[Finding]:
    install = evidence.install
    found = [*_packages(evidence, install), *_cudnn(evidence, install), *_torch(evidence, install)] if install else []
    return found or list(_from_log(evidence))


def _packages(evidence: Evidence, install: Install) -> Iterator[Finding]:
    packages = install.packages
    jax, jaxlib = packages.get("jax"), packages.get("jaxlib")
    cuda, keep = builds.installed_cuda(evidence), builds.best_cuda(evidence)
    stale = cuda and builds.stale_part(install, cuda)
    plain = builds.pip_fix(
        "reinstall", "Install the matching jaxlib", "pip picks it, and keeps this JAX.", "pip install jax"
    )
    fix = builds.reinstall(evidence) if cuda else plain
    if jax and jaxlib and not release(install.jaxlib_floor) <= release(jaxlib) <= release(jax):
        yield Finding(CAUSE, f"jax {jax} does not work with jaxlib {jaxlib}.", fixes=(fix,), topic="packages")
    elif stale:
        summary = f"{stale} is {packages[stale]}, but jaxlib is {jaxlib}. They have to be the same."
        yield Finding(CAUSE, summary, fixes=(fix,), topic="packages")
    if len(install.cuda_majors) > 1 and (removal := builds.remove_other_plugin(evidence)):
        title = f"Keep only the CUDA {keep} plugin"
        if stale or not builds.conv_passed_on_gpu(evidence):
            fix = builds.one_line(evidence, "one-plugin", title)
        else:
            fix = builds.pip_fix("one-plugin", title, "JAX can use one.", removal)
        yield Finding(CAUSE, "JAX's CUDA 12 and CUDA 13 plugins are both installed.", fixes=(fix,), topic="packages")
    both = ("nvidia-cudnn-cu12", "nvidia-cudnn-cu13")
    # Colab has both, and works.
    untried = evidence.trial is not None and evidence.trial.outcome in ("running", "skipped")
    if cuda and packages.keys() >= set(both) and not (untried or builds.conv_passed_on_gpu(evidence)):
        fix = builds.one_line(evidence, "one-cudnn", f"Keep only cuDNN for CUDA {keep}")
        summary = "cuDNN is installed for both CUDA 12 and CUDA 13, and the two packages share one folder."
        yield Finding(CAUSE, summary, fixes=(fix,), topic="cudnn")


def suits(copy: CudnnCopy, built: str | None) -> bool:
    """XLA's rule: the same major version, and a minor one at least as high."""
    have, need = release(copy.version, 2), release(built, 2)
    return not have or not need or (have[0] == need[0] and (len(have) == 1 or have >= need))


def _cudnn(evidence: Evidence, install: Install) -> Iterator[Finding]:
    used, built = install.cudnn, install.cudnn_built
    if used is None or not install.gpu_count or not install.cuda_majors:
        return
    facts = tuple(f"cuDNN {copy.version} is in {copy.folder} ({copy.source})." for copy in install.cudnn_copies)
    strays = [copy for copy in install.cudnn_loaded[1:] if copy.version != used.version]
    if not suits(used, built):
        verb = "loads" if install.cudnn_loaded else "will load"
        summary = f"cuDNN {used.version} {verb} from {used.source}, but JAX was built with {built}."
        strays = [used]
    elif strays:
        summary = f"cuDNN {used.version} is mixed with parts of cuDNN {strays[0].version} from {strays[0].source}."
    else:
        return
    fixes = []
    path = evidence.env.get(settings.LIBRARY_PATH, "").split(os.pathsep)
    shadows = [folder for folder in path if any(os.path.normpath(folder) == copy.folder for copy in strays)]
    if shadows and any(suits(copy, built) and copy.folder != strays[0].folder for copy in install.cudnn_copies):
        fixes.append(
            Fix(
                "library-path",
                "without the shadowing folder",
                f"Takes {', '.join(shadows)} out of LD_LIBRARY_PATH.",
                "Other libraries in that folder are no longer found.",
                SetVariables({settings.LIBRARY_PATH: os.pathsep.join(f for f in path if f not in shadows) or None}),
            )
        )
    fixes.append(builds.one_line(evidence, "upgrade-cudnn", "Install the cuDNN that JAX needs", built))
    pinned = install.torch_cudnn_pin
    if pinned and not suits(CudnnCopy("", pinned, "pip"), built) and builds.best_cuda(evidence) == 12:
        other = builds.one_line(evidence, "upgrade-torch", "Or upgrade PyTorch instead", moves_torch=True)
        fixes += [other] * (other.lines != fixes[-1].lines)
    yield Finding(CAUSE, summary, facts, tuple(fixes), topic="cudnn")


def _torch(evidence: Evidence, install: Install) -> Iterator[Finding]:
    """Judges PyTorch by its packages alone. A library that is newer than its pin works as a rule."""
    if install.torch_lacks and evidence.gpus:
        fix = builds.reinstall(replace(evidence, framework="torch"))
        summary = f"PyTorch needs {', '.join(install.torch_lacks[:3])}, and has something older, or nothing."
        yield Finding(CAUSE, summary, fixes=(fix,), topic="packages")


def _match_library(evidence: Evidence) -> Fix:
    askers = (frame.file for ending in evidence.endings for frame in ending.frames[::-1] if "/" in frame.file)
    name = next((file.partition("/")[0] for file in askers if not file.startswith("jax/")), "that library")
    change = (
        f"JAX removes old names, and adds new ones. Upgrade {name} and JAX together. If the program needs its own "
        "versions, install those that its requirements file or README names, in a new environment."
    )
    return Fix("match-library", f"Use versions of {name} and JAX from the same time", change)


def _from_log(evidence: Evidence) -> Iterator[Finding]:
    name = traits(evidence).name
    fixes: tuple[Fix, ...] = (builds.reinstall(evidence), builds.UNSHADOW)
    if message := evidence.message(VersionMismatch):
        summary = _SUMMARIES[message.meaning].format(name=name)
        if loaded := message.values.get("loaded"):
            summary = f"cuDNN {loaded} loaded, but {name} was built with {message.values['built']}."
        if message.means(VersionMismatch.API):
            fixes = (_match_library(evidence),)
        elif message.means(VersionMismatch.SYMBOL) or (
            message.means(VersionMismatch.CUDNN) and traits(evidence).pins_cudnn
        ):
            fixes = fixes[::-1]
        elif message.means(VersionMismatch.PTXAS):
            fixes = (builds.FIND_PTXAS, fixes[0])
        elif message.means(VersionMismatch.PLUGIN, VersionMismatch.LOADING, VersionMismatch.OPERATION):
            fixes = fixes[:1]
        yield Finding(CAUSE, summary, (message.cited,), fixes, topic="cudnn")
        return
    failed, free = evidence.message(LibraryFailed.START), free_memory(evidence)
    if evidence.broken_setup or evidence.message(DriverFull, PoolFull):
        return
    if failed and free is not None and free >= LEAST_ROOM:
        yield Finding(
            CAUSE,
            f"A GPU library failed to start with {size(free)} free, so memory is unlikely to be the cause. "
            "Either its versions disagree, or a part of it is missing.",
            (failed.cited,),
            fixes,
            alternatives=("library-missing", "driver"),
            how_to_tell="Run it with CUDNN_LOGLEVEL_DBG=2 CUDNN_LOGDEST_DBG=stderr, and cuDNN says what it lacks.",
            topic="cudnn",
        )
