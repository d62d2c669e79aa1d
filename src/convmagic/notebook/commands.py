"""Hears what a cell's shell commands print, and explains one that has failed."""

import re
import sys
from collections import deque
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from convmagic.model.fix import Launch
    from convmagic.model.report import Report

_SHELL_CELL = r"\s*%%(?:bash|sh|script (?:ba)?sh)\b"
_COMMAND = rf"(?m)\A{_SHELL_CELL}|^[ \t]*!(?!!)"
_SETTINGS = r"""(?:\w+=(?:[^\s'"]|'[^']*'|"[^"]*")*\s+)*"""
_PYTHON = rf"(?:^|&&|;|!)\s*{_SETTINGS}(?=\S*python[\d.]*\s)"
_MOST_WRITES = 5000


class CommandOutput:
    """The commands run as ever. IPython writes what they print to the kernel's streams, where this listens."""

    def __init__(self, shell: Any, source: str) -> None:
        self._shell, self._source = shell, source
        self._written: deque[str] = deque(maxlen=_MOST_WRITES)
        self._undo: list[tuple[Any, Any, Any]] = []
        for stream in (sys.stdout, sys.stderr) if re.search(_COMMAND, source) else ():
            if hasattr(stream, "__dict__"):
                self._listen(stream)

    def _listen(self, stream: Any) -> None:
        real = stream.write

        def write(text: str) -> Any:
            if self._undo:
                self._written.append(text)
            return real(text)

        self._undo.append((stream, vars(stream).get("write"), write))
        stream.write = write

    def close(self) -> None:
        while self._undo:
            stream, before, ours = self._undo.pop()
            if vars(stream).get("write") is ours:
                vars(stream).pop("write") if before is None else setattr(stream, "write", before)

    def failure(self, error: BaseException | None) -> "Report | None":
        text, is_script = "".join(self._written), bool(re.match(_SHELL_CELL, self._source))
        status = getattr(error, "returncode", 0) if is_script else self._shell.user_ns.get("_exit_code")
        if not (self._written or status) or isinstance(error, KeyboardInterrupt):
            return None
        launch, runs_python = self._launch(is_script)
        # A later command, or a `| tee`, hides the status. A `cat` of an old log is no failure.
        if launch is None or not (status or (runs_python and _tells_of_a_death(text[-100_000:]))):
            return None
        from dataclasses import replace

        from convmagic.diagnosis import diagnose
        from convmagic.logs.reader import read_saved_log
        from convmagic.model.messages import Fault
        from convmagic.probes.gpus import read_memory

        found = diagnose(*read_saved_log([text + "\nKilled\n" * (status in (-9, 137) and runs_python)]))
        is_ours = found.evidence.message(Fault) or found.cause
        if not (found.findings and is_ours and (status or found.evidence.endings)) or found.findings[0].mild:
            return None
        now = read_memory()
        launch = replace(launch, env=now.env, kernel_holds=max((gpu.own or 0 for gpu in now.gpus), default=None))
        return diagnose(replace(found.evidence, env=now.env, launch=launch), found.log)

    def _launch(self, is_script: bool) -> "tuple[Launch | None, bool]":
        """The command, and whether it runs Python. None under `convmagic run`, which has explained it already."""
        lines = self._source.strip().splitlines()
        lines = lines[1:] if is_script else re.findall(r"(?m)^[ \t]*(!(?:.*\\\n)*.*)", self._source)
        if any(re.search(r"\bconvmagic (?:run|check|explain)\b", line) for line in lines) or not lines:
            return None, False
        from convmagic.model.fix import Launch
        from convmagic.probes.system import own_command

        line = next((line for line in reversed(lines) if re.search(_PYTHON, line)), None)
        if is_script and line is None:
            return Launch("%%script ", "bash\n" + "\n".join(lines), own_command(), in_notebook=True), False
        *_, found = re.finditer(_PYTHON if line else rf"(?:^!|&&)\s*{_SETTINGS}", line or lines[-1])
        before, after = found.string[: found.end()], found.string[found.end() :]
        if is_script:
            head, _, tail = self._source.strip().rpartition(found.string)
            before, after = head + before, after + tail
        return Launch(before, after, own_command(), in_notebook=True), bool(line)


def _tells_of_a_death(text: str) -> bool:
    from convmagic.logs import cleaning, tracebacks

    return any(ending.how in ("exception", "crash", "kill") for ending in tracebacks.endings(cleaning.clean(text)))
