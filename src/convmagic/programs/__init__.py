"""The host behind `convmagic run`.

`launching` starts the program as a child, and `startup/` brings `inside` into each of its Python processes that
imports a framework. These leave records in the run's private folder, from which `outcome` makes the report.
"""

import json
import os
from typing import Any

FOLDER_VARIABLE = "CONVMAGIC_RUN"  # startup/sitecustomize.py spells it too
_LAST_WORDS = 2**18


class Folder:
    def __init__(self, path: str) -> None:
        self.path = path

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def write(self, kind: str, data: Any) -> None:
        """Takes the place of this process's last record of that kind."""
        with open(draft := self.file(f"draft-{os.urandom(8).hex()}"), "w") as file:
            json.dump(data, file)
        os.replace(draft, self.file(f"{kind}-{os.getpid()}"))

    def texts(self, kind: str) -> dict[int, str]:
        """The records of that kind, by process id, the oldest first."""
        found = {}
        entries = (entry for entry in os.scandir(self.path) if entry.name.startswith(f"{kind}-"))
        for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime_ns):
            with open(entry, errors="replace") as file:
                found[int(entry.name.rpartition("-")[2])] = file.read()
        return found

    def read(self, kind: str) -> dict[int, Any]:
        return {pid: data for pid, text in self.texts(kind).items() if (data := json.loads(text)) is not None}

    def log(self) -> str:
        """The end of the program's standard error. A terminal's is not read."""
        (options,) = self.read("options").values()
        try:
            with open(options["log"], "rb") as file:
                file.seek(max(os.fstat(file.fileno()).st_size - _LAST_WORDS, options["log_start"]))
                return file.read().decode(errors="replace")
        except OSError:
            return ""
