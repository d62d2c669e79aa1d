"""The host inside one of the program's processes. It starts as a framework is imported, and imports the rest late."""

import contextlib
import faulthandler
import functools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from convmagic.programs import Folder
from convmagic.steps import hooks
from convmagic.watching.watched import WatchedHost

if TYPE_CHECKING:
    from convmagic.model.evidence import Evidence
    from convmagic.steps.call import Call
    from convmagic.steps.search import Variant

_RELAY = 0.05  # seconds, for what XLA has just written to reach the log
_MOST_PICTURES = 40


class ProgramHost(WatchedHost):
    def __init__(self, folder: str) -> None:
        super().__init__(vars(sys.modules["__main__"]))
        self._folder = Folder(folder)
        ((self._launcher, self._asked),) = self._folder.read("options").items()
        self._fitted: list[dict[str, Any]] = []
        self._noted: int | None = None  # the id of the last error
        self._has_readings = False
        self._busy = threading.Lock()
        self._keep_stacks()
        os.register_at_fork(after_in_child=self._forked)
        if self._asked["checks"]:
            hooks.every_thread.listener = self._check
        elif self._asked["fits"]:
            hooks.every_thread.policy = hooks.Policy(self._asked["memory"], self._announce)
        else:
            hooks.every_thread.budget = self._asked["memory"]
        self.start_watching()
        self.sampler.cell_began(True)
        # Whatever hook prints an error, this comes next: before JAX tidies up, and in multiprocessing's workers too.
        threading._register_atexit(self._at_exit)  # type: ignore[attr-defined]
        _hear_formatting(self._note_printed)

    def _keep_stacks(self) -> None:
        """Has a crash leave its stacks in a file. That the file exists says that a framework was imported."""
        stacks = os.open(self._folder.file(f"stacks-{os.getpid()}"), os.O_WRONLY | os.O_CREAT, 0o600)
        if not faulthandler.is_enabled():
            faulthandler.enable(stacks)

    def _forked(self) -> None:
        self._fitted, self._noted, self._busy = [], None, threading.Lock()

    def save_for_a_crash(self, readings: dict[str, Any] | None) -> None:
        if readings or self._has_readings:
            self._folder.write("readings", readings)
        self._has_readings = bool(readings)

    def _announce(self, line: str, call: "Call", variants: "tuple[Variant, Variant]") -> None:
        with contextlib.suppress(Exception):
            print(f"convmagic: {line}", file=sys.stderr, flush=True)
            if self._asked["draws"] and len(self._fitted) < _MOST_PICTURES:
                from convmagic.model.stored import to_json
                from convmagic.watching import call_plans

                self._fitted.append(
                    to_json(call_plans.before_and_after(self, line, call, *variants, self._asked["memory"]))
                )
                self._folder.write("fitted", self._fitted)

    def _check(self, jaxpr: Any, lowering: hooks.Lowering) -> None:
        from convmagic.model.stored import to_json
        from convmagic.probes.attempts import attempt
        from convmagic.steps.call import Call
        from convmagic.steps.capture import is_large
        from convmagic.watching import call_plans

        if not attempt(is_large, call := Call(jaxpr, lowering)):
            return
        try:
            with hooks.with_state(is_ours=True):
                found = {"evidence": to_json(call_plans.of_coming_call(self, call, self._asked["memory"]))}
        except Exception as error:
            found = {"error": {"call": call.name, "said": repr(error)}}
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        try:
            self._folder.write("check", found)
            os.kill(self._launcher, signal.SIGURG)
            time.sleep(5)  # for the launcher to end the whole program
        finally:
            os._exit(1)

    def _at_exit(self) -> None:
        with contextlib.suppress(Exception):
            if error := getattr(sys, "last_value", None):
                self._note(error, is_fatal=True)
            if self._asked["draws"] and self.memory:
                from convmagic.model.stored import to_json
                from convmagic.watching.memory_record import fullest_history

                self.memory.sample()
                self._folder.write("history", (history := fullest_history(self)) and to_json(history))

    def _note_printed(self, error: BaseException) -> None:
        """Launchers such as Hydra print an error and then exit, and so do multiprocessing's workers."""
        if error.__traceback__:
            self._note(error, is_fatal=error.__traceback__.tb_frame.f_code.co_name == "_bootstrap")

    def _note(self, error: BaseException, is_fatal: bool) -> None:
        if not self._busy.acquire(blocking=False):  # noting an error formats it too
            return
        try:
            with contextlib.suppress(Exception):
                if is_fatal or id(error) != self._noted:
                    self._noted = id(error)
                    self._folder.write("failure", self._record(error, is_fatal))
        finally:
            self._busy.release()

    def _record(self, error: BaseException, is_fatal: bool) -> dict[str, Any] | None:
        if (evidence := self._evidence(error)) is None:
            return None
        from convmagic.logs.excerpt import CappedText
        from convmagic.model.stored import to_json

        log = self._folder.log() or str(CappedText("".join(traceback.format_exception(error))))
        return {"evidence": to_json(evidence), "log": log, "is_fatal": is_fatal, "time": time.time()}

    def _evidence(self, error: BaseException) -> "Evidence | None":
        from dataclasses import replace

        from convmagic.probes import frameworks
        from convmagic.probes.exceptions import find_failure
        from convmagic.shapes import frames
        from convmagic.watching import gathering

        if (failure := find_failure(error)) is None:
            found = frames.in_chain(error)
            return gathering.of_mismatch(self, found) if found else gathering.of_failed_import(self, error)
        time.sleep(_RELAY)
        evidence = gathering.at_failure(self, failure, None, self._folder.log())
        if failure.framework == "jax" and not hooks.can_fit():
            said = f"JAX {frameworks.jax_version()} is too old for convmagic to fit its calls. That takes JAX 0.7.2."
            return replace(evidence, gaps=(*evidence.gaps, said))
        return replace(evidence, step=None) if self._asked["fits"] and not self._asked["checks"] else evidence


def _hear_formatting(hear: Callable[[BaseException], None]) -> None:
    """Every way to print or log a traceback passes here."""
    real = traceback.TracebackException.__init__

    @functools.wraps(real)
    def init(self: Any, exc_type: Any, exc_value: Any, *args: Any, **kwargs: Any) -> None:
        real(self, exc_type, exc_value, *args, **kwargs)
        if isinstance(exc_value, Exception) and kwargs.get("_seen") is None:  # not one of its chain
            hear(exc_value)

    traceback.TracebackException.__init__ = init  # type: ignore[method-assign]
