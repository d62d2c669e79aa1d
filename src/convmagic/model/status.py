"""How applying, keeping or undoing a fix went."""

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
    keeping: Literal["keep", "forget"] | None = None  # what is on offer for the settings in force
    retry: str | None = None  # the fix whose cells stopped before the one that had failed was through


def cannot_restart(reason: str, env: Env) -> Status:
    by_hand = "Restart it yourself, and run these lines before JAX does anything:"
    return Status("refused", reason, (by_hand,), env_lines(env))


def describe(env: Env) -> str:
    return ", ".join(f"{name} is unset" if value is None else f"{name}={value}" for name, value in env.items())
