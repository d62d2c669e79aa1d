"""Carries subshells over a restart.

JupyterLab 4.4 and 4.5 send widget messages to a subshell and never learn that exec ended it.
Before ipykernel 7.4 such messages are dropped, and every new widget would ignore clicks.
"""

import sys
from types import SimpleNamespace
from typing import Any


def existing(kernel: Any) -> tuple[str, ...]:
    thread = getattr(kernel, "shell_channel_thread", None)
    return tuple(thread.manager.list_subshell()) if thread else ()


def revive_on_first_use(kernel: Any, ids: tuple[str, ...]) -> None:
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
