"""What is installed, and what this process has loaded of it. Nothing is imported or opened as a library."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from convmagic.model import settings
from convmagic.model.readings import CudnnCopy, CudnnSource, Install
from convmagic.model.units import release
from convmagic.probes import cuda, frameworks, nvml
from convmagic.probes.attempts import attempt
from convmagic.probes.jax_private import frameworks_started

_PACKAGES = (
    "jax",
    "jaxlib",
    *(f"jax-cuda{major}-{part}" for major in (12, 13) for part in ("plugin", "pjrt")),
    "nvidia-cudnn-cu12",
    "nvidia-cudnn-cu13",
    "torch",
    "torchvision",
    "torchaudio",
    "tensorflow",
)
_FIRST_TO_PRELOAD = (0, 6, 2)
_SYSTEM_FOLDERS = ("/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib64", "/usr/local/cuda/lib64")


def read_install(env_at_start: Mapping[str, str] | None = None) -> Install:
    """`env_at_start` is the environment that JAX's backend started in, if someone saw it."""
    packages = {name: version for name in _PACKAGES if (version := attempt(metadata.version, name))}
    plugins = [name for name in packages if name.endswith("-plugin")]
    torch_needs = _requirements("torch", "nvidia-")
    backends = tuple(frameworks.jax_clients())
    read_as = {name: env_at_start.get(name) for name in settings.READ_AT_START} if env_at_start and backends else {}
    jax, wanted = sys.modules.get("jax"), os.environ.get(settings.PLATFORMS)
    if jax and wanted and jax.config.jax_platforms is None:
        read_as[settings.PLATFORMS] = None
    return replace(
        nvml.read_driver(),
        packages=packages,
        jaxlib_floor=_requirement("jax", "jaxlib", ">="),
        # The plugin asks for the cuDNN that it was built with. Of two, either may be the one that starts.
        cudnn_built=_requirement(plugins[0], "nvidia-cudnn", ">=") if len(plugins) == 1 else None,
        torch_cudnn_pin=_requirement("torch", "nvidia-cudnn", "=="),
        cudnn_copies=attempt(_cudnn_copies, plugins) or (),
        cudnn_loaded=loaded_cudnn(attempt(Path("/proc/self/maps").read_text) or ""),
        backends=backends,
        fixed=variables_already_read(),
        read_as=read_as,
        configured_cpu=attempt(frameworks.option_that_asks_for_cpu),
        python="{}.{}".format(*sys.version_info),
        torch_cuda=next((int(own.name[-2:]) for own in torch_needs if own.name.startswith("nvidia-cudnn-cu")), None),
        torch_lacks=tuple(f"{own.name}{own.specifier}" for own in torch_needs if _is_behind(own)),
    )


def variables_already_read() -> tuple[str, ...]:
    """The variables that this process has read already, so that changing one takes a restart."""
    read = [settings.LIBRARY_PATH, *settings.read_by(frameworks_started())]
    return (*read, settings.VISIBLE_DEVICES) if attempt(cuda.uuids) else tuple(read)


def loaded_cudnn(maps: str) -> tuple[CudnnCopy, ...]:
    """The copies of cuDNN that a process has loaded, from its memory map."""
    paths = sorted(set(re.findall(r"(/.*/libcudnn\w*\.so[.\d]*)", maps)), key=lambda path: "libcudnn_" in path)
    return _copies(os.path.dirname(path) for path in paths)


def _requirements(package: str, needs: str) -> list[Requirement]:
    listed = filter(None, (attempt(Requirement, line) for line in attempt(metadata.requires, package) or ()))
    wanted = (own for own in listed if own.name.startswith(needs))
    return [own for own in wanted if not own.marker or own.marker.evaluate({"extra": "with-cuda"})]


def _requirement(package: str, needs: str, operator: str) -> str | None:
    bounds = (bound for requirement in _requirements(package, needs) for bound in requirement.specifier)
    return next((bound.version for bound in bounds if bound.operator == operator), None)


def _is_behind(requirement: Requirement) -> bool:
    """Whether the installed version is too old. A missing library counts only if it is cuDNN."""
    have = release(attempt(metadata.version, requirement.name), 2)
    least = max((release(own.version, 2) for own in requirement.specifier if own.operator != "<"), default=())
    return have < least and bool(have or "cudnn" in requirement.name)


def _cudnn_copies(plugins: list[str]) -> tuple[CudnnCopy, ...]:
    """The copies of cuDNN in the order of JAX's search. Its plugin finds pip's first, by RPATH or sys.path."""
    roots = [entry for entry in sys.path if entry]
    if plugins and release(metadata.version(plugins[0])) < _FIRST_TO_PRELOAD:
        roots = [str(metadata.distribution(plugins[0]).locate_file(""))]
    folders = [os.path.join(root, "nvidia/cudnn/lib") for root in roots]
    folders += [*_library_path(), os.path.join(sys.prefix, "lib"), *_SYSTEM_FOLDERS]
    return _copies(folder for folder in folders if any(Path(folder).glob("libcudnn.so*")))


def _library_path() -> list[str]:
    return [os.path.normpath(folder) for folder in os.environ.get(settings.LIBRARY_PATH, "").split(":") if folder]


def _copies(folders: Iterable[str]) -> tuple[CudnnCopy, ...]:
    copies = {}
    for folder in map(os.path.realpath, folders):
        listed = next((entry for entry in _library_path() if os.path.realpath(entry) == folder), None)
        source: CudnnSource = "conda" if os.path.isdir(Path(folder).parent / "conda-meta") else "the system"
        source = "pip" if folder.endswith("nvidia/cudnn/lib") else "LD_LIBRARY_PATH" if listed else source
        copies[folder] = CudnnCopy(listed or folder, attempt(_cudnn_version, Path(folder)), source)
    return tuple(copies.values())


def _cudnn_version(folder: Path) -> str | None:
    """From the file's name where that is complete, else from the header beside it."""
    names = [path.name.partition(".so.")[2] for path in folder.glob("libcudnn*.so.*")]
    named = max(names, key=lambda name: (name.count("."), name), default=None)
    header = folder.with_name("include") / "cudnn_version.h"
    if "." not in (named or "") and header.exists():
        return ".".join(re.findall(r"#define CUDNN_(?:MAJOR|MINOR|PATCHLEVEL) (\d+)", header.read_text())) or named
    return named
