"""What a kernel tells the one that replaces it.

It holds cells' text, so its file has no name. Only a descriptor leads to it, and it ends with the process.
"""

import json
import os
import tempfile
from dataclasses import dataclass, field

from convmagic.model import stored
from convmagic.model.cell_runs import Request, Trail
from convmagic.model.evidence import Evidence
from convmagic.model.fix import Env
from convmagic.model.rerun import Rerun
from convmagic.session import HANDOVER_VARIABLE
from convmagic.session.fix_history import Applied

VERSION = 4  # pip may have replaced convmagic under the running kernel


@dataclass(frozen=True)
class HandedOffer:
    evidence: Evidence | None = None
    log: str = ""
    settings: Env = field(default_factory=dict)
    trail: Trail = field(default_factory=Trail)
    request: Request = field(default_factory=dict)
    ended: str | None = None
    withdrawn: tuple[str, ...] = ()
    widget_id: str | None = None
    twin_id: str = ""
    asked: bool = False  # the restart is this one's


@dataclass(frozen=True)
class Handover:
    entries: tuple[Applied, ...]
    expected_env: Env
    undone: str | None = None  # the title of the fix that this restart takes back
    offers: tuple[HandedOffer, ...] = ()
    rerun: Rerun | None = None
    request: Request = field(default_factory=dict)  # of the cell under which the new kernel writes
    clicked: bool = False
    subshells: tuple[str, ...] = ()
    first_env: Env = field(default_factory=dict)  # what the front end started the kernel with
    before_load: tuple[str, ...] | None = None


def write(handover: Handover) -> Env:
    """Returns the environment that leads the next kernel to it."""
    with tempfile.TemporaryFile("w") as file:
        json.dump({"version": VERSION, **stored.to_json(handover)}, file)
        file.flush()
        os.set_inheritable(descriptor := os.dup(file.fileno()), True)
    return {HANDOVER_VARIABLE: f"{os.getpid()}:{descriptor}"}


def take() -> Handover | None:
    pid, descriptor = map(int, os.environ.pop(HANDOVER_VARIABLE).split(":"))
    if pid != os.getpid():  # a child of a kernel in which convmagic failed to load
        return None
    with open(descriptor) as file:
        file.seek(0)
        data = json.load(file)
    return stored.from_json(Handover, data) if data["version"] == VERSION else None
