"""The processes that use the GPU, and those that this one started."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

import psutil

from convmagic.probes.attempts import attempt

_GPU_FILES = ("/dev/nvidia", "/dev/dxg")  # the second is WSL's


class Descendant(NamedTuple):
    pid: int
    group: int
    is_fork: bool


def describe_gpu_user(pid: int) -> str | None:
    """A short name for a process that NVML lists, or None if this PID is not that process."""
    with contextlib.suppress(PermissionError):
        # In a container NVML may give the host's PIDs, which name unrelated processes here.
        descriptors = Path(f"/proc/{pid}/fd").iterdir()  # psutil's open_files leaves out devices
        if not any(str(attempt(os.readlink, descriptor)).startswith(_GPU_FILES) for descriptor in descriptors):
            return None
    # psutil gives undecodable bytes as surrogates, which no output can encode.
    return os.fsencode(_short_name(psutil.Process(pid))).decode(errors="replace")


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
    if any("kernel_launcher" in argument or argument == "ipykernel" for argument in arguments):
        notebook = (attempt(process.environ) or {}).get("JPY_SESSION_NAME")
        return f"kernel of {Path(notebook).name}" if notebook else "Jupyter kernel"
    script = next((argument for argument in arguments[1:] if argument.endswith(".py")), None)
    return f"{process.name()} {Path(script).name}" if script else str(process.name())
