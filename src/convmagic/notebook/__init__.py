"""The notebook as a host: the hooks, the magic, the live card, and the fixes that a kernel can carry out.

This file says which notebook a kernel serves, and where its state lies.
"""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Any

# Set only between convmagic's restart and the new kernel's loading of the extension.
HANDOVER_VARIABLE = "CONVMAGIC_HANDOVER"
VSCODE_VARIABLE = "CONVMAGIC_VSCODE"

# Of the shell, so that they outlive a reload.
SESSION_ATTRIBUTE = "_convmagic_session"
CELLS_ATTRIBUTE = "_convmagic_cells"


def notebook_path(shell: Any) -> str | None:
    """The notebook's path, as it was when the kernel started."""
    name = shell.user_ns.get("__vsc_ipynb_file__") or _session_name()
    if not name:
        return None
    # A kernel starts in its notebook's folder.
    return str(name) if os.path.isabs(str(name)) else os.path.join(shell.starting_dir, os.path.basename(str(name)))


def kept_file(shell: Any, notebook: str) -> Path:
    """The file of its kept settings. It is in IPython's folder, so that a shared notebook cannot bring one."""
    key = hashlib.sha256(os.fsencode(os.path.realpath(notebook))).hexdigest()[:32]
    return Path(shell.ipython_dir, "convmagic", f"{key}.json")


def _session_name() -> str | None:
    """The name that Jupyter gave this kernel. One inherited from another, as under papermill, does not count."""
    name = os.environ.get("JPY_SESSION_NAME")
    with contextlib.suppress(OSError):
        parents = Path(f"/proc/{os.getppid()}/environ").read_bytes().split(b"\0") if name else []
        if os.fsencode(f"JPY_SESSION_NAME={name}") in parents:
            return None
    return name
