"""Carries over a restart what VS Code sets up once a kernel, since it never learns of the new one."""

import json
import os
import sys
from typing import Any

from convmagic.session import VSCODE_VARIABLE

_NOTEBOOK = "__vsc_ipynb_file__"


def remember(shell: Any) -> dict[str, str | None]:
    """Returns the environment from which `restore` works."""
    notebook = shell.user_ns.get(_NOTEBOOK)
    if not isinstance(notebook, str):
        return {}
    # VS Code puts its working folder on the path. The kernel starts there, or enters it with its first %cd.
    entered = [str(folder) for folder in shell.user_ns.get("_dh", ())[:2]]
    folders = (os.path.dirname(notebook), shell.starting_dir)
    folder = next((folder for folder in folders if folder in entered and folder in sys.path), None)
    return {VSCODE_VARIABLE: json.dumps({"notebook": notebook, "folder": folder, "jedi": shell.Completer.use_jedi})}


def restore(shell: Any) -> None:
    state = json.loads(os.environ.pop(VSCODE_VARIABLE))
    shell.user_ns[_NOTEBOOK] = state["notebook"]
    shell.Completer.use_jedi = state["jedi"]
    if folder := state["folder"]:
        os.chdir(folder)
        shell.user_ns["_dh"].append(folder)
        sys.path.insert(0, folder)
