"""Processes, as Linux's /proc shows them."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from convmagic.probes.attempts import attempt

_GPU_FILES = ("/dev/nvidia", "/dev/dxg")  # the second is WSL's


class Descendant(NamedTuple):
    pid: int
    group: int
    is_fork: bool


def describe_gpu_user(pid: int) -> str | None:
    """A short name for a process that NVML lists, or None if this PID is not that process."""
    folder = Path("/proc", str(pid))
    with contextlib.suppress(PermissionError):
        # In a container NVML may give the host's PIDs, which name unrelated processes here.
        if not any(str(attempt(os.readlink, fd)).startswith(_GPU_FILES) for fd in (folder / "fd").iterdir()):
            return None
    name = (folder / "comm").read_text(errors="replace").strip()
    arguments = _fields(folder / "cmdline")
    if any("kernel_launcher" in argument or argument == "ipykernel" for argument in arguments):
        environment = attempt(_fields, folder / "environ") or []
        notebook = next((entry for entry in environment if entry.startswith("JPY_SESSION_NAME=")), None)
        return f"kernel of {Path(notebook.partition('=')[2]).name}" if notebook else "Jupyter kernel"
    script = next((argument for argument in arguments[1:] if argument.endswith(".py")), None)
    return f"{name} {Path(script).name}" if script else name


def descendants() -> list[Descendant]:
    """The living processes that this one started, directly or not."""
    children: dict[int, list[tuple[int, int]]] = {}
    for entry in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError):
            state, parent, group = Path("/proc", entry, "stat").read_bytes().rpartition(b")")[2].split()[:3]
            if state != b"Z":
                children.setdefault(int(parent), []).append((int(entry), int(group)))
    command = _fields(Path("/proc/self/cmdline"))
    found = children.pop(os.getpid(), [])
    for pid, _ in found:
        found += children.pop(pid, [])
    return [Descendant(pid, group, attempt(_fields, Path(f"/proc/{pid}/cmdline")) == command) for pid, group in found]


def _fields(path: Path) -> list[str]:
    return path.read_bytes().decode(errors="replace").split("\0")
