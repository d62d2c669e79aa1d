"""What `%load_ext convmagic` installs. Whatever only a failure needs is imported at the failure."""

import contextlib
import io
import os
import sys
from typing import TYPE_CHECKING, Any

from convmagic.notebook.compile_watch import CompileWatch
from convmagic.notebook.error_hook import ErrorHook
from convmagic.notebook.jax_start import JaxStart
from convmagic.session import HANDOVER_VARIABLE

if TYPE_CHECKING:
    from convmagic.model.report import Report
    from convmagic.notebook.conv_guard import ConvGuard
    from convmagic.notebook.xla_log import XlaLog
    from convmagic.session.session import Desk

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")  # the second is WSL's


class Extension:
    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.in_kernel = hasattr(shell, "kernel")
        self._desk: Desk | None = None
        self._cells: list[str] = []  # the running cell's source, and those of cells that it runs in turn
        self._explained: tuple[str, Report] | None = None
        self.log: XlaLog | None = None
        self._attach()
        self.start = JaxStart()
        self._guard: ConvGuard | None = None
        self._watch = CompileWatch(self._before_compiling)
        self._hook = ErrorHook(shell, self._explain)
        self._events = {"pre_run_cell": self._before_cell, "post_run_cell": self._after_cell}
        for name, callback in self._events.items():
            shell.events.register(name, callback)
        self._register_magic()
        if HANDOVER_VARIABLE in os.environ and self.in_kernel:
            with contextlib.suppress(OSError, ValueError):  # the old card's time limit tells the user
                self.desk.fixer.resume()
        # At once, since the rest of this cell may be what killed the last kernel.
        if loading := shell.displayhook.exec_result:
            self._explain_last_death(loading.info)

    @property
    def busy(self) -> bool:
        return bool(self._cells)

    @property
    def desk(self) -> "Desk":
        if self._desk is None:
            from convmagic.session.session import Desk

            self._desk = Desk(self)
        return self._desk

    @property
    def guard(self) -> "ConvGuard":
        if self._guard is None:
            from convmagic.notebook.conv_guard import ConvGuard

            self._guard = ConvGuard(self.shell, saw_jax_start=not self.start.missed)
        return self._guard

    def unload(self) -> None:
        self._watch.close()
        self._hook.remove()
        self.start.close()
        for name, callback in self._events.items():
            self.shell.events.unregister(name, callback)
        for table in self.shell.magics_manager.magics.values():
            table.pop("convcheck", None)
        if self.log:
            self.log.close()
        if self._desk:
            self._desk.close()

    def _attach(self) -> None:
        """Keeps the real outputs: errors pass through %%capture, and so must the card that stands for one."""
        kernel = getattr(self.shell, "kernel", None)
        self.publisher = self.shell.display_pub
        self.streams = (getattr(kernel, "_stdout", None) or sys.stdout, getattr(kernel, "_stderr", None) or sys.stderr)
        self._captured = type(self.publisher).__name__ == "CapturingDisplayPublisher" or isinstance(
            sys.stderr, io.StringIO
        )
        # In a terminal, descriptor 2 is the screen, and progress bars need it to stay so.
        if self._captured or not self.in_kernel or sys.platform == "win32":
            return
        from convmagic.notebook.xla_log import XlaLog

        try:
            self.log = XlaLog(self.shell, self.publisher, self.streams[1])
        except OSError as error:
            self._stop_gathering(error)

    def _stop_gathering(self, error: OSError) -> None:
        if self.log:
            self.log.close()
        self.log = None
        print(f"convmagic cannot gather XLA's log, so it will show as usual: {error}", file=sys.stderr)

    def _register_magic(self) -> None:
        from IPython.core.magic import no_var_expand

        @no_var_expand  # type: ignore[untyped-decorator]
        def convcheck(line: str, cell: str | None = None) -> None:
            """Find GPU trouble before training, apply a fix, or explain a log.

            %convcheck
                Check the GPU, driver, packages, cuDNN, settings and memory, and run a conv in
                a child process. JAX is not started, so most fixes then need no restart.
            %convcheck train_step(state, batch)
                Trace that JAX call without running it: its convs, those that would fail, its
                memory, and the largest batch that fits. The arguments are evaluated, and may
                be jax.ShapeDtypeStructs. This starts JAX, once the set-up has passed.
                An interrupt keeps what was found so far.
            %convcheck --batch images,labels:0 train_step(state, images, labels)
                The same, naming the arguments that hold the batch, and its axis.
            %convcheck --fix ID
                Do what that fix's button does. A fix that is in force, or not on offer,
                changes nothing. One that restarts does so when the cell ends.
            %convcheck --undo
                Take back the last fix that changed a setting.
            %convcheck --log FILE
                Explain a log file or a saved notebook.
            %%convcheck
                Explain the log that is pasted below this line.
            %convcheck --report
                Print the last report as a Markdown bug report. Also goes with a log.
            %convcheck --example NAME
                Show a recorded GPU failure: headroom, contention or too-big.

            convmagic.last_report() gives the result as data.
            """
            from convmagic.notebook import magic

            magic.run(self, line, cell)

        self.shell.register_magic_function(convcheck, "line_cell", "convcheck")

    def _before_cell(self, info: Any) -> None:
        self._cells.append(info.raw_cell)
        if len(self._cells) > 1:
            return
        self._explained = None
        if self._captured:
            self._attach()
        try:
            if self.log:
                self.log.start_cell()
        except OSError as error:
            self._stop_gathering(error)
        self._explain_last_death(info)

    def _explain_last_death(self, cell: Any) -> None:
        # A front end's own cells stay out of the history, and nobody sees their output.
        remains = self.log.box.take_remains() if self.log and cell.store_history else None
        if remains is None or not (remains.words or remains.stacks):
            return
        with contextlib.suppress(Exception):
            from convmagic.session import crash

            if report := crash.explain(remains):
                if report.cause in ("headroom", "gpu-contention"):
                    self.guard.last_death = report.evidence
                self.desk.show(report)
                self.streams[0].flush()  # waits until the card has left this process

    def _before_compiling(self) -> None:
        try:
            guard = self.guard
        except Exception:  # as when convmagic was removed or upgraded under a running kernel
            return
        guard.before_compiling(self.log.box if self.log else None)

    def _after_cell(self, result: Any) -> None:
        # IPython sends this event without the one before it for an empty cell, and for the one that loads us.
        paired = self._cells and (result is None or result.info.raw_cell == self._cells[-1])
        source = self._cells.pop() if paired else None
        if self._cells:
            return
        if self.log:
            self.log.end_cell()
        passed = result is not None and result.success
        if self._desk:
            self._desk.fixer.cell_finished(source, passed)
        started = self.start.just_happened()
        if passed and (started or (self.log and self.log.worth_reading)):
            with contextlib.suppress(Exception):  # the cell has succeeded, and its log is on show
                self._mention_trouble(started)

    def _mention_trouble(self, jax_started: bool) -> None:
        if jax_started and not (any(map(os.path.exists, _DRIVER_FILES)) or "pynvml" in sys.modules):
            jax_started = False  # no GPU here, so nothing to import or ask
        worth_reading = self.log is not None and self.log.worth_reading
        if not jax_started and not worth_reading:
            return
        from convmagic.notebook import quiet

        if jax_started and (report := quiet.from_jax_start(self)):
            self.desk.mention(report)
        report = quiet.from_xla_log(self, self.log.text()) if self.log and worth_reading else None
        if self.log and report and self.desk.mention(report):
            self.log.hand_to_card()

    def _explain(self, error: BaseException, earlier_error: BaseException | None) -> str | None:
        from convmagic.probes.exceptions import find_failure

        failure = find_failure(error)
        if failure is None:
            if self.log:
                self.log.flush()  # so that native output comes before the traceback
            return None
        from convmagic.session.gathering import investigate, short_text

        # Each of IPython's formatters meets the same failed array, and one card will do.
        if not (self.busy and self._explained and self._explained[0] == str(failure[0])):
            report = investigate(self.shell, error, failure, earlier_error, self.log.text() if self.log else "")
            self._explained = (str(failure[0]), report)
            self.desk.show(report, self._cells[0] if self._cells else None)
            if self.log:
                self.log.hand_to_card()
        return short_text(error, failure[0], self._explained[1])
