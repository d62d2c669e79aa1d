"""What a kernel tells the one that replaces it."""

import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from convmagic.model import stored
from convmagic.model.evidence import Evidence
from convmagic.model.fix import Env
from convmagic.session import HANDOVER_VARIABLE
from convmagic.session.fix_history import Applied


@dataclass(frozen=True)
class Handover:
    entries: tuple[Applied, ...]
    expected_env: Env
    undone: str | None = None  # the title of the fix that this restart takes back
    evidence: Evidence | None = None
    log: str = ""
    widget_id: str | None = None
    twin_id: str = ""
    subshells: tuple[str, ...] = ()


def write(handover: Handover) -> Env:
    """Returns the environment that leads the next kernel to it."""
    with tempfile.NamedTemporaryFile("w", prefix="convmagic-", suffix=".json", delete=False) as file:
        json.dump({"version": stored.VERSION, **stored.to_json(handover)}, file)
    return {HANDOVER_VARIABLE: file.name}


def take() -> Handover | None:
    path = Path(os.environ.pop(HANDOVER_VARIABLE))
    data = json.loads(path.read_text())
    path.unlink()
    return stored.from_json(Handover, data) if data["version"] <= stored.VERSION else None
