"""Hears Python write and remove files, through an audit hook.

Python cannot take such a hook off again, so a watch is made once, and does nothing until it begins.
"""

import os
import re
import sys
from collections.abc import Callable
from typing import Any

_MOST_FILES = 200  # of one cell
_PATH_EVENTS = ("os.remove", "os.rename", "os.truncate", "shutil.rmtree")
_COMMAND_EVENTS = {"os.system": 0, "subprocess.Popen": 1}  # and which argument is the command
_DOWNLOAD = "http.client.connect"
_DESTROYER = r"(?:^|[\s;&|/])(?:rm|mv|cp|rsync|tar|unzip|dd|truncate|shred)\s([^;&|\n]*)"


class FileWatch:
    def __init__(self, *own_folders: str) -> None:
        """Files in `own_folders` are the host's."""
        self.guard: Callable[[str, bool], None] | None = None  # is given a path, and whether it is only appended to
        self._changed: dict[str, None] | None = None
        self._downloading = False
        caches = [os.path.expanduser(f"~/{name}") for name in (".cache", ".config", ".keras", ".nv", ".triton")]
        self._machines = tuple(f"{folder}/" for folder in (*caches, *own_folders, "/proc", "/sys"))
        events, hear = frozenset(("open", _DOWNLOAD, *_PATH_EVENTS, *_COMMAND_EVENTS)), self._hear

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in events:  # every id() and sys._getframe() comes by here
                hear(event, arguments)

        sys.addaudithook(hook)

    def begin(self) -> None:
        self._changed, self._downloading = {}, False

    def end(self) -> None:
        self._changed = None

    def changed(self) -> tuple[str, ...]:
        return tuple(self._changed or ())

    def is_users(self, path: str) -> bool:
        """Whether it may be the user's data, unlike a cache, a lock or a device."""
        machines = r"/(?:__pycache__|(?:site|dist)-packages|convmagic-\d+)(?:/|$)|\.lock$|^/dev/(?!shm/)"
        return not path.startswith(self._machines) and not re.search(machines, path)

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        changed, guard = self._changed, self.guard
        if changed is None or (len(changed) >= _MOST_FILES and guard is None):
            return
        self._downloading |= event == _DOWNLOAD
        try:
            paths = [path for name in _named(event, arguments) if self.is_users(path := os.path.abspath(name))]
        except (OSError, TypeError, ValueError):  # the call itself will say what is wrong
            return
        appends = event == "open" and bool(arguments[2] & os.O_APPEND)
        for path in paths:
            # What a download made is not fetched again, as a rule. If it is, the guard sees that.
            if not appends and (not self._downloading or os.path.lexists(path)):
                changed[path] = None
            if guard:
                guard(path, appends)


def _named(event: str, arguments: tuple[Any, ...]) -> list[str]:
    """The paths that are about to be written or removed."""
    if event in _COMMAND_EVENTS:
        import glob

        command = arguments[_COMMAND_EVENTS[event]]
        line = " ".join(map(os.fsdecode, command if isinstance(command, list | tuple) else [command]))
        words = " ".join(re.findall(_DESTROYER, line)).split()
        return [path for word in words if word[0] != "-" for path in glob.glob(word.strip("'\"")) or [word]]
    if event == "open":
        writes = arguments[2] & (os.O_TRUNC | os.O_RDWR | os.O_APPEND) and not arguments[2] & os.O_EXCL
        names = arguments[:1] if writes and not os.path.isdir(arguments[0]) else ()
    elif event == "os.remove":  # with a folder's descriptor it is part of an rmtree, which has been heard
        names = arguments[:1] if arguments[1] in (-1, None) else ()
    else:
        names = {"os.rename": arguments[:2], _DOWNLOAD: ()}.get(event, arguments[:1])
    return [os.fsdecode(name) for name in names if not isinstance(name, int)]
