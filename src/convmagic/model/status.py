"""How applying or undoing a fix went."""

from dataclasses import dataclass
from typing import Literal

from convmagic.model.fix import Env, env_lines


@dataclass(frozen=True)
class Status:
    tone: Literal["note", "working", "done", "refused"]
    headline: str
    details: tuple[str, ...] = ()
    lines: str | None = None
    can_undo: bool = False
    undo_restarts: bool = True  # once JAX has started


def in_force(headline: str, env: Env, *details: str) -> Status:
    if not env:
        return Status("done", headline, details)
    keep = "An ordinary restart drops the setting. To keep it, put this in the first cell:"
    return Status("done", headline, (*details, keep), env_lines(env), can_undo=True)


def cannot_restart(reason: str, env: Env) -> Status:
    by_hand = "Restart it yourself, and run these lines before JAX does anything:"
    return Status("refused", reason, (by_hand,), env_lines(env))


def describe(env: Env) -> str:
    return ", ".join(f"{name} is unset" if value is None else f"{name}={value}" for name, value in env.items())
