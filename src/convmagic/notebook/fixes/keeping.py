"""Keeps the fixes' settings for one notebook on one kind of GPU, and applies them when the extension loads."""

import json
import os
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from convmagic.model import settings
from convmagic.model.fix import Env, Status, describe, permanent_lines
from convmagic.model.units import size
from convmagic.notebook import kept_file, notebook_path
from convmagic.notebook.cells import CellLog
from convmagic.notebook.fixes.history import KEPT, Applied, FixHistory, set_env
from convmagic.probes import gpus, install, nvml
from convmagic.probes.attempts import attempt
from convmagic.watching.source import assignments_in

VERSION = 1
_PASSING_NAME = re.compile(r"Untitled[\d-]*\.ipynb|__notebook\w*\.ipynb", re.I)  # the second is Kaggle's
_NO_GPU = "none"
_FIRST_CELL = "To keep it, put this in the first cell:"


class Setting(NamedTuple):
    value: str | None  # None unsets
    replaces: str | None  # what the variable held before the fix


Kept = dict[str, dict[str, Setting]]  # a kind of GPU -> a variable's name -> its setting


class NewerVersion(ValueError):
    pass


def can_hold(name: str, value: Any) -> bool:
    """Whether a setting can be kept: only what a fix can set, and a running kernel can still change."""
    if name not in (*settings.TIMED, settings.CUBLAS_WORKSPACE):
        return value is None and settings.is_misspelt(name) and name.isidentifier()
    return value is None or (isinstance(value, str) and value.isprintable())


def _read_file(path: Path) -> Kept:
    """Raises ValueError or OSError if it cannot be trusted."""
    try:
        data = json.loads(path.read_bytes())
        if data["version"] > VERSION:
            raise NewerVersion("a newer convmagic wrote it")
        kept = {gpu: {name: Setting(**one) for name, one in env.items()} for gpu, env in data["gpus"].items()}
    except FileNotFoundError:
        return {}
    except (KeyError, TypeError, AttributeError, RecursionError, json.JSONDecodeError, UnicodeError):
        raise ValueError("it is damaged") from None
    if not all(can_hold(name, setting.value) for env in kept.values() for name, setting in env.items()):
        raise ValueError("it holds something that no fix sets")
    return kept


def _write_file(path: Path, notebook: str, kept: Kept) -> None:
    gpus = {gpu: {name: setting._asdict() for name, setting in env.items()} for gpu, env in kept.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        with draft.open("w") as file:
            json.dump({"version": VERSION, "notebook": notebook, "gpus": gpus}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


class CannotKeep(Exception):
    """Its text says why."""


class Keeping:
    def __init__(self, shell: Any, history: FixHistory, cells: CellLog) -> None:
        self._shell, self._history, self._cells = shell, history, cells

    def in_force(self, headline: str, *details: str) -> Status:
        """A status that also says what becomes of the settings at an ordinary restart."""
        env, last = self._history.settings_in_force(), self._history.undoable
        restarts = not (last and (last.for_commands or last.env.keys() == {settings.FIT}))
        status = Status("done", headline, details, can_undo=bool(last), undo_restarts=restarts)
        if not env:
            return status
        if self.is_kept() and not self._loads_too_late():
            kept = "It is kept for this notebook, so %load_ext convmagic applies it after a restart."
            return replace(status, details=(*details, kept), keeping="forget")
        try:
            self._place()
            status, how = replace(status, keeping="keep"), _FIRST_CELL
        except CannotKeep as reason:
            how = f"convmagic cannot keep it here ({reason}), so put this in the first cell:"
        drops = f"An ordinary restart drops the setting, unless it is kept. {how}"
        return replace(status, details=(*details, drops), lines=permanent_lines(env))

    def kept(self) -> Env:
        """What the next kernel will start with."""

        def read() -> Env:
            file = kept_file(self._shell, self._notebook())
            return {name: setting.value for name, setting in _read_file(file)[self._gpu()].items()}

        return attempt(read) or {}

    def is_kept(self) -> bool:
        return self._history.settings_in_force().items() <= self.kept().items()

    def keep(self) -> Status:
        env, replaced = self._history.settings_in_force(), self._history.replaced()
        if not env:
            return Status("refused", "No fix's setting is in force, so there is nothing to keep.")
        try:
            notebook, gpu = self._place()
            file = kept_file(self._shell, notebook)
            others = _read_or_nothing(file)
            own = {name: Setting(value, replaced.get(name)) for name, value in env.items()}
            _write_file(file, notebook, others | {gpu: own})
        except (CannotKeep, OSError, NewerVersion) as error:
            return Status("refused", f"Nothing was kept: {error}.", (_FIRST_CELL,), permanent_lines(env), can_undo=True)
        details = [f"On this kind of GPU ({gpu}), %load_ext convmagic applies it from now on, before JAX starts."]
        if not os.path.exists(notebook):
            details.append(f"There is no file {notebook} now. If you have renamed it, put this in its first cell:")
        headline = f"Kept for {os.path.basename(notebook)}: {describe(env)}"
        return Status(
            "done", headline, tuple(details), permanent_lines(env) if details[1:] else None, True, keeping="forget"
        )

    def forget(self) -> Status:
        notebook = attempt(self._notebook)
        try:
            if not notebook:
                raise FileNotFoundError
            kept_file(self._shell, notebook).unlink()
        except FileNotFoundError:
            return Status("refused", "No settings are kept for this notebook, so there is nothing to forget.")
        except OSError as error:
            return Status("refused", f"The kept settings could not be removed: {error}")
        env = self._history.settings_in_force()
        still = [f"Still in force in this kernel: {describe(env)}"] if env else []
        return self.in_force(f"Forgotten: {os.path.basename(notebook)} has no kept settings now.", *still)

    def apply(self, file: Path) -> str | None:
        """Applies the settings that are kept in that file. Returns a line that says what it did."""
        try:
            kept = _read_file(file)
        except (OSError, ValueError) as error:
            return (
                f"This notebook's kept settings were not applied: {error} ({file}). %convcheck --forget removes them."
            )
        own = kept.get(attempt(self._gpu) or "")
        if not own:
            return (
                f"This notebook's kept settings were not applied: they are for {' and '.join(kept)}." if kept else None
            )
        # The loading cell is among these, and may set one further down.
        theirs = {name for source in self._shell.history_manager.input_hist_raw for name in _claimed_in(source)}
        for name, setting in own.items():
            started_with = (rival for rival in _rivals(name) if os.environ.get(rival) not in (None, setting.value))
            theirs |= {rival for rival in started_with if rival not in own or os.environ[rival] != own[rival].replaces}
        env = {name: setting.value for name, setting in own.items() if theirs.isdisjoint(_rivals(name))}
        theirs &= {rival for name in own for rival in _rivals(name)}
        changes = {name: value for name, value in env.items() if os.environ.get(name) != value}
        if not changes.keys().isdisjoint(install.variables_already_read()):
            return (
                f"JAX or PyTorch has started already, so this notebook's kept {describe(changes)} was not applied. "
                "Put %load_ext convmagic first, and restart."
            )
        if changes:
            previous = {name: os.environ.get(name) for name in changes}
            self._history.entries.append(Applied(KEPT, "the kept settings", "", changes, previous, cured=True))
            set_env(changes)
        said = [applied_line(env)] if env else []
        said += [f"Your own {' and '.join(sorted(theirs))} overrides what is kept for this notebook."] if theirs else []
        return " ".join(said)

    def yield_to(self, source: str) -> None:
        """Unsets a kept variable that this cell sets too. With its old and new name both set, JAX uses the CPU."""
        kept = next((entry.env for entry in self._history.entries if entry.fix == KEPT), {})
        for name, value in kept.items():
            is_ours = value is not None and os.environ.get(name) == value
            if is_ours and not _claimed_in(source).isdisjoint(_rivals(name)):
                del os.environ[name]

    def _place(self) -> tuple[str, str]:
        """(the notebook, the kind of GPU)"""
        env = self._history.settings_in_force()
        if odd := [name for name, value in env.items() if not can_hold(name, value)]:
            raise CannotKeep(f"{' and '.join(odd)} cannot be set once a kernel has started")
        place = self._notebook(), self._gpu()
        if place[1] == _NO_GPU and env.keys() != {settings.FIT}:
            raise CannotKeep("the driver does not say which GPU this is")
        if self._loads_too_late():
            raise CannotKeep("this notebook starts JAX or PyTorch before its %load_ext convmagic")
        return place

    def _loads_too_late(self) -> bool:
        return not self._history.settings_in_force().keys().isdisjoint(settings.read_by(self._cells.before_load or ()))

    def _notebook(self) -> str:
        if "google.colab" in sys.modules or "COLAB_RELEASE_TAG" in os.environ:
            raise CannotKeep("Colab's disk does not last")
        path = notebook_path(self._shell)
        if not path or not path.endswith(".ipynb"):
            raise CannotKeep("this kernel was not told its notebook's name")
        if not os.path.exists(path):
            path = attempt(self._renamed, path) or path
        if _PASSING_NAME.fullmatch(name := os.path.basename(path)):
            raise CannotKeep(f"the next new notebook may be called {name} too; rename and save this one first")
        return path

    def _renamed(self, path: str) -> str | None:
        """Finds a renamed notebook by its cells' ids. A kernel hears the new name only at an ordinary restart."""
        marks = [
            f'"id": "{cell_id}"'.encode() for cell_id in {run.cell_id for run in self._cells.every_run()} if cell_id
        ]
        found = [file for file in Path(path).parent.glob("*.ipynb") if any(map(file.read_bytes().__contains__, marks))]
        return str(found[0]) if len(found) == 1 else None

    def _gpu(self) -> str:
        """The kind of GPU, such as "NVIDIA L4, 22.5 GiB", among those that were visible before any fix."""
        listed = (os.environ | self._history.replaced()).get(settings.VISIBLE_DEVICES)
        every = nvml.read_gpus()
        kinds = {f"{gpu.name}, {size(gpu.total)}" for gpu in gpus.in_cuda_order(every, listed) or every if gpu.name}
        return " and ".join(sorted(kinds)) or _NO_GPU


def applied_line(env: Env) -> str:
    return f"In force, as kept for this notebook: {describe(env)} (%convcheck --forget ends that)."


def _claimed_in(source: str) -> set[str]:
    """The variables that a cell sets, also if only by default."""
    by_default = re.findall(r"""environ\.setdefault\(\s*["'](\w+)""", source)
    return {*by_default, *(line.variable for line in assignments_in(source, None))}


def _rivals(name: str) -> tuple[str, ...]:
    """The variables that say the same thing."""
    return next((names for names in (settings.FRACTIONS, settings.TORCH_ALLOCATORS) if name in names), (name,))


def _read_or_nothing(file: Path) -> Kept:
    """A damaged file may be replaced, but not a newer one."""
    try:
        return _read_file(file)
    except NewerVersion:
        raise
    except ValueError:
        return {}
