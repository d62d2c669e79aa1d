"""Reads what a dead kernel's black box holds."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from convmagic.session.black_box import VERSION

_LAST_WORDS = 2**16


class Remains(NamedTuple):
    words: str  # what came on standard error after the last cell that ended
    stacks: str
    silence: float  # seconds from the last words to the stacks
    readings: dict[str, Any] | None
    heard_signals: bool  # if so, no stacks means no crash


def read(path: Path) -> Remains:
    text = path.read_text(errors="replace")
    line, _, stacks = text.partition("\n") if text.startswith("{") else ("{}", "", text)
    state = json.loads(line)
    state = state if state.get("version") == VERSION else {}
    log = path.with_suffix(".log")
    status, survived = log.stat(), state.get("survived", 0)
    with log.open("rb") as file:
        file.seek(max(status.st_size - _LAST_WORDS, survived))
        words = file.read().decode(errors="replace")
    return Remains(words, stacks, path.stat().st_mtime - status.st_mtime, state.get("readings"), not state.get("deaf"))
