"""What a kernel tells the one that replaces it."""

import json
import os
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from convmagic.model.evidence import Evidence, from_json
from convmagic.session import HANDOVER_VARIABLE
from convmagic.session.fix_history import Applied

VERSION = 1


@dataclass(frozen=True)
class Handover:
    entries: tuple[Applied, ...]
    expected_env: dict[str, str | None]
    undone: str | None = None  # the title of the fix that this restart takes back
    evidence: Evidence | None = None
    log: str = ""
    widget_id: str | None = None
    twin_id: str = ""
    subshells: tuple[str, ...] = ()


def write(handover: Handover) -> dict[str, str | None]:
    """Returns the environment that leads the next kernel to it."""
    with tempfile.NamedTemporaryFile("w", prefix="convmagic-", suffix=".json", delete=False) as file:
        json.dump({"version": VERSION, **asdict(handover)}, file)
    return {HANDOVER_VARIABLE: file.name}


def take() -> Handover | None:
    path = Path(os.environ.pop(HANDOVER_VARIABLE))
    data = json.loads(path.read_text())
    path.unlink()
    return from_json(Handover, data) if data["version"] == VERSION else None
