"""The processes that use the GPU, and those that this one started."""

import contextlib
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil

from convmagic.model.readings import Notebook, Process
from convmagic.probes.attempts import attempt

_GPU_FILES = ("/dev/nvidia", "/dev/dxg")  # the second is WSL's
_SESSION = "JPY_SESSION_NAME"


class Descendant(NamedTuple):
    pid: int
    group: int
    is_fork: bool


def identified(process: Process) -> Process:
    """Adds the process's name and its notebook, as far as they can be told."""
    name = describe_gpu_user(process.pid)
    return replace(process, name=name, notebook=attempt(_notebook, psutil.Process(process.pid)) if name else None)


def describe_gpu_user(pid: int) -> str | None:
    """A short name for a process that NVML lists, or None if this PID is not that process."""
    with contextlib.suppress(PermissionError):
        # In a container NVML may give the host's PIDs, which name unrelated processes here.
        descriptors = Path(f"/proc/{pid}/fd").iterdir()  # psutil's open_files leaves out devices
        if not any(str(attempt(os.readlink, descriptor)).startswith(_GPU_FILES) for descriptor in descriptors):
            return None
    return _printable(_short_name(psutil.Process(pid)))


def descendants() -> list[Descendant]:
    """The living processes that this one started, directly or not."""
    this = psutil.Process()
    command, found = this.cmdline(), []
    for child in this.children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            if child.status() != psutil.STATUS_ZOMBIE:
                found.append(Descendant(child.pid, os.getpgid(child.pid), attempt(child.cmdline) == command))
    return found


def _short_name(process: psutil.Process) -> str:
    arguments = process.cmdline()
    if _is_kernel(arguments):
        notebook = attempt(_notebook, process)
        return f"kernel of {notebook.name}" if notebook else "Jupyter kernel"
    script = next((argument for argument in arguments[1:] if argument.endswith(".py")), None)
    return f"{process.name()} {Path(script).name}" if script else str(process.name())


def _is_kernel(arguments: list[str]) -> bool:
    return any("kernel_launcher" in argument or argument == "ipykernel" for argument in arguments)


def _notebook(process: psutil.Process) -> Notebook | None:
    """Jupyter Server gives a kernel its notebook's path at its start, and cannot change that on a rename."""
    arguments = process.cmdline()
    if not _is_kernel(arguments) or process.uids().real != os.getuid():
        return None
    path, parent = process.environ().get(_SESSION), process.parent()
    # A kernel that papermill starts from a notebook inherits that notebook's path.
    if not path or (parent and (attempt(parent.environ) or {}).get(_SESSION) == path):
        return None
    name = Path(path).name
    moved = name.endswith(".ipynb") and not (Path(path).is_absolute() and os.path.exists(path))
    # A new notebook takes the name Untitled.ipynb as soon as a rename has freed it.
    is_current = not (moved or re.fullmatch(r"Untitled\d*\.ipynb", name))
    kernel_id = re.search(r"kernel-([0-9a-f]{8})-[-0-9a-f]{27}\.json", " ".join(arguments))
    return Notebook(_printable(name), is_current, kernel_id[1] if kernel_id else None)


def _printable(text: str) -> str:
    """psutil gives undecodable bytes as surrogates, which no output can encode."""
    return os.fsencode(text).decode(errors="replace")


def starting_env() -> dict[str, str | None]:
    """The environment that this process started with, before any edit to os.environ."""
    return dict(psutil.Process().environ())
