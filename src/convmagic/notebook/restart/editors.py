"""Carries over a restart what a front end sets up once a kernel, since it never learns of the new one."""

import json
import os
import sys
from types import SimpleNamespace
from typing import Any

from convmagic.notebook import VSCODE_VARIABLE

_NOTEBOOK = "__vsc_ipynb_file__"


def remember_vscode(shell: Any) -> dict[str, str | None]:
    """Returns the environment from which `restore_vscode` works."""
    notebook = shell.user_ns.get(_NOTEBOOK)
    if not isinstance(notebook, str):
        return {}
    # VS Code puts its working folder on the path. The kernel starts there, or enters it with its first %cd.
    entered = [str(folder) for folder in shell.user_ns.get("_dh", ())[:2]]
    folders = (os.path.dirname(notebook), shell.starting_dir)
    folder = next((folder for folder in folders if folder in entered and folder in sys.path), None)
    return {VSCODE_VARIABLE: json.dumps({"notebook": notebook, "folder": folder, "jedi": shell.Completer.use_jedi})}


def restore_vscode(shell: Any) -> None:
    state = json.loads(os.environ.pop(VSCODE_VARIABLE))
    shell.user_ns[_NOTEBOOK] = state["notebook"]
    shell.Completer.use_jedi = state["jedi"]
    if folder := state["folder"]:
        os.chdir(folder)
        shell.user_ns["_dh"].append(folder)
        sys.path.insert(0, folder)


def subshells(kernel: Any) -> tuple[str, ...]:
    thread = getattr(kernel, "shell_channel_thread", None)
    return tuple(thread.manager.list_subshell()) if thread else ()


def revive_subshells(kernel: Any, ids: tuple[str, ...]) -> None:
    """Recreates the old kernel's subshells, or ipykernel before 7.4 would drop JupyterLab 4.5's widget messages."""
    manager = kernel.shell_channel_thread.manager
    module: Any = sys.modules[type(manager).__module__]
    find_socket = manager.get_shell_channel_to_subshell_socket
    missing = set(ids)

    def find_or_revive(subshell_id: str | None) -> Any:
        if subshell_id in missing:
            missing.remove(subshell_id)
            # ipykernel has no way to choose a subshell's id.
            real_uuid, module.uuid = module.uuid, SimpleNamespace(uuid4=lambda: subshell_id)
            try:
                manager._create_subshell()
            finally:
                module.uuid = real_uuid
        return find_socket(subshell_id)

    manager.get_shell_channel_to_subshell_socket = find_or_revive
