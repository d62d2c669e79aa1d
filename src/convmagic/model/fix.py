"""A fix: what it is called, what it changes and costs, its action, and how applying it went."""

import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal

from convmagic.model import settings

Env = dict[str, str | None]  # None unsets


class Start(Enum):
    """How new settings come into force. The value is the verb for it."""

    RESTART = "Restart"
    IN_PLACE = "Continue"  # nothing has read them yet
    ELSEWHERE = "Run it"  # the job was another process's
    NEXT_COMMAND = "Run commands"  # that this kernel starts


@dataclass(frozen=True)
class SetVariables:
    env: Env
    whole: bool = False  # these are whole values, not flags to merge
    start: Start = Start.RESTART
    line: str | None = None  # that runs the program with them


@dataclass(frozen=True)
class FreeMemory:
    """Frees memory in the running kernel, with no restart."""

    holder: Literal["torch-cache", "tracebacks"]
    lines: str | None = None


@dataclass(frozen=True)
class FitCalls:
    """From now on, fits each call of this kernel that would not fit as it is."""

    name: str | None = None  # of the variable that holds the function, for doing it by hand

    @property
    def lines(self) -> str:
        return f"import convmagic\n{self.name} = convmagic.fit({self.name})" if self.name else "%convcheck --fit"


@dataclass(frozen=True)
class PlanCall:
    """Adds the ways out, with their prices, to a failure's report."""

    lines: str | None = None


@dataclass(frozen=True)
class ShowCode:
    lines: str | None


@dataclass(frozen=True)
class ShowCommand:
    lines: str


@dataclass(frozen=True)
class Fix:
    id: str
    what: str  # the title. For SetVariables, its words after the verb: "with a smaller pool".
    change: str
    cost: str = ""
    action: SetVariables | FreeMemory | FitCalls | PlanCall | ShowCode | ShowCommand | None = None
    cheap: bool = False  # `cost` reassures, as in "Full speed."
    warnings: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        return f"{self.action.start.value} {self.what}" if isinstance(self.action, SetVariables) else self.what

    @property
    def env(self) -> Env:
        return self.action.env if isinstance(self.action, SetVariables) else {}

    @property
    def restart(self) -> bool:
        return isinstance(self.action, SetVariables) and self.action.start in (Start.RESTART, Start.ELSEWHERE)

    @property
    def automatic(self) -> bool:
        """Whether convmagic can carry it out."""
        if isinstance(self.action, SetVariables):
            return self.action.start is not Start.ELSEWHERE
        return isinstance(self.action, FreeMemory | FitCalls | PlanCall)

    @property
    def lines(self) -> str | None:
        """What to paste to do this by hand."""
        if not isinstance(self.action, SetVariables):
            return self.action.lines if self.action else None
        return self.action.line or permanent_lines(self.env)


def permanent_lines(env: Env) -> str:
    """For a notebook's first cell. The library path is read only when a process starts, so it is set in the shell."""
    return f"{shell_lines(env)}  # before Jupyter starts" if settings.LIBRARY_PATH in env else env_lines(env)


def shell_lines(env: Env, on_windows: bool = False) -> str:
    if on_windows:  # for the Command Prompt, where a quote or a percent sign would end the value
        return "\n".join('set "{}={}"'.format(name, re.sub('["%]', "", value or "")) for name, value in env.items())
    return "\n".join(
        f"unset {shlex.quote(name)}" if value is None else f"export {name}={shlex.quote(value)}"
        for name, value in env.items()
    )


def env_lines(env: Env) -> str:
    lines = ["import os"]
    for name, value in env.items():
        if value is None:
            lines.append(f"os.environ.pop({json.dumps(name)}, None)")
        else:
            lines.append(f'os.environ["{name}"] = {json.dumps(value, ensure_ascii=False)}')
    return "\n".join(lines)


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


@dataclass(frozen=True)
class Launch:
    """How a program was started, so that a fix can give the very line to type next.

    That line is `before`, the settings, `convmagic run` with its options, and `after`.
    """

    before: str
    after: str
    command: str = "convmagic"
    options: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)  # the settings that it was given, which the next line keeps
    in_notebook: bool = False  # it was a cell's shell command, with no `convmagic run`
    can_check: bool = True  # no check has just been tried, and --memory would mean a whole GPU to one
    kernel_holds: int | None = None  # of the GPU, beside that command

    def line(self, env: Mapping[str, str | None], options: Sequence[str]) -> str:
        unset = [f"-u {quoted(name)}" for name, value in env.items() if value is None]
        given = {**({} if self.in_notebook else self.env), **env}
        words = ["env", *unset] if unset else []
        words += (f"{name}={quoted(value)}" for name, value in given.items() if value is not None)
        return self.before + " ".join([*words, self.command, "run", *options, self.after])


def quoted(word: str) -> str:
    """Quotes a word for a shell, on one line and with no character that would control a terminal."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(chr(n) if chr(n).isalnum() and n < 128 else f"\\x{n:02x}" for n in os.fsencode(word)) + "'"
