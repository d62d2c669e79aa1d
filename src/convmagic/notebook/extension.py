"""What `%load_ext convmagic` installs. Whatever only a failure needs is imported at the failure."""

import contextlib
import os
import sys
import traceback
from functools import cached_property
from typing import TYPE_CHECKING, Any

from convmagic.notebook import CELLS_ATTRIBUTE, HANDOVER_VARIABLE, SESSION_ATTRIBUTE, kept_file, notebook_path
from convmagic.notebook.cells import CellLog
from convmagic.notebook.error_hook import ErrorHook
from convmagic.notebook.outputs import Outputs
from convmagic.probes import DRIVER_FILES
from convmagic.probes.jax_private import JaxStart
from convmagic.watching.watched import WatchedHost

if TYPE_CHECKING:
    from convmagic.model.evidence import Attempt
    from convmagic.model.report import Report
    from convmagic.notebook.commands import CommandOutput
    from convmagic.notebook.front_end import FrontEnd
    from convmagic.notebook.session import Session


class Extension(WatchedHost):
    def __init__(self, shell: Any) -> None:
        super().__init__(shell.user_ns, shell.user_ns_hidden)
        self.shell = shell
        self._cells: list[str] = []  # the running cell's source, and those of cells that it runs in turn
        self._explained: tuple[str, Report] | None = None
        self._inner_error: BaseException | None = None
        self._outputs = Outputs(shell)
        self._commands: CommandOutput | None = None
        self._cell_log: CellLog = getattr(shell, CELLS_ATTRIBUTE, None) or CellLog(shell)
        setattr(shell, CELLS_ATTRIBUTE, self._cell_log)
        self._jax_start = JaxStart()
        self.saw_jax_start = not self._jax_start.missed
        self.start_watching()
        self._hook = ErrorHook(shell, self._explain)
        self._events = {"pre_run_cell": self._before_cell, "post_run_cell": self._after_cell}
        for name, callback in self._events.items():
            shell.events.register(name, callback)
        self._register_magic()
        self._load_extension = shell.extension_manager.load_extension
        shell.extension_manager.load_extension = self._load_again
        loading = shell.displayhook.exec_result
        if loading:
            self._cell_log.loaded_by(loading.info)
            self._cell_log.note_load()
            self._listen_to_commands(loading.info.raw_cell)
            self.sampler.cell_began(loading.info.store_history)  # the rest of this cell may be the training
        self._cell_log.awaits_load = False
        if HANDOVER_VARIABLE in os.environ and self._outputs.in_kernel:
            with contextlib.suppress(OSError, ValueError):  # the old card's time limit tells the user
                self.session.resume()
        else:
            self._apply_kept(in_a_cell=bool(loading))
        # At once, since the rest of this cell may be what killed the last kernel.
        if loading:
            self._explain_last_death(loading.info)

    @cached_property
    def session(self) -> "Session":
        """It stays on the shell, for `last_report()` and for the session that follows a reload."""
        from convmagic.notebook.session import Session

        session = Session(
            self.shell, self, self._front_end, self._cell_log, getattr(self.shell, SESSION_ATTRIBUTE, None)
        )
        setattr(self.shell, SESSION_ATTRIBUTE, session)
        return session

    @cached_property
    def _front_end(self) -> "FrontEnd":
        from convmagic.notebook.front_end import FrontEnd

        return FrontEnd(self.shell, self, self._outputs, lambda: bool(self._cells) or self._cell_log.is_running)

    def cells(self, as_typed: bool = True) -> list[str]:
        history = self.shell.history_manager
        return list(history.input_hist_raw if as_typed else history.input_hist_parsed)

    def attempts(self) -> "tuple[Attempt, ...]":
        return self.session.history.attempts()

    def show_warning(self, data: dict[str, str]) -> None:
        self._outputs.publisher.publish(data)

    def stays_for_a_rerun(self) -> bool:
        """Whether to ignore an unload. A %reload_ext among the cells that run again would lose track of them."""
        if stays := hasattr(self.shell, SESSION_ATTRIBUTE) and self.session.is_rerunning:
            self._cell_log.note_load()
        return stays

    def unload(self) -> None:
        if vars(self.shell.extension_manager).get("load_extension") == self._load_again:
            self.shell.extension_manager.load_extension = self._load_extension
        self.stop_watching()
        if self._commands:
            self._commands.close()
        self._hook.remove()
        self._jax_start.close()
        for name, callback in self._events.items():
            self.shell.events.unregister(name, callback)
        for table in self.shell.magics_manager.magics.values():
            table.pop("convcheck", None)
        if self._outputs.log:
            self._outputs.log.close()
        if hasattr(self.shell, SESSION_ATTRIBUTE):
            getattr(self.shell, SESSION_ATTRIBUTE).close()

    def _load_again(self, name: str) -> Any:
        """Wraps `load_extension`, so that loading again names the fixes in force and not just "already loaded"."""
        answer = self._load_extension(name)
        is_typed = (name, answer) == ("convmagic", "already loaded") and self._cell_log.is_running
        if is_typed and hasattr(self.shell, SESSION_ATTRIBUTE):
            self._cell_log.note_load()
            with contextlib.suppress(Exception):
                return None if getattr(self.shell, SESSION_ATTRIBUTE).loaded_again() else answer
        return answer

    def _apply_kept(self, in_a_cell: bool) -> None:
        try:
            if hasattr(self.shell, SESSION_ATTRIBUTE):  # a reload
                self.session.loaded_again()
                return
            notebook = notebook_path(self.shell)
            if notebook and os.path.lexists(file := kept_file(self.shell, notebook)):
                self.session.apply_kept(file, in_a_cell)
        except Exception as error:
            print(f"convmagic could not apply this notebook's kept settings ({error}).", file=sys.stderr)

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
                memory, and the ways to need less. The arguments are evaluated, and may
                be jax.ShapeDtypeStructs. This starts JAX, once the set-up has passed.
                An interrupt keeps what was found so far.
            %convcheck --batch images,labels:0 train_step(state, images, labels)
                The same, naming the arguments that hold the batch, and its axis.
            %convcheck --memory 15GiB train_step(state, batch)
                The same, for a GPU of that size. This machine needs none.
            %convcheck --fit
                From now on, run any jitted call that would not fit in parts, with the same results.
            %convcheck --fix ID
                Do what that fix's button does. A fix that is in force, or not on offer,
                changes nothing. One that restarts does so when the cell ends.
            %convcheck --fix ID --rerun [--skip 3,5]
                Restart with that fix, and run the notebook up to the failed cell, but for In[3]
                and In[5]. It does not ask: like Run All, the cells may overwrite files.
            %convcheck --keep, %convcheck --forget
                Keep the settings in force for this notebook on this kind of GPU, or stop.
            %convcheck --undo
                Take back the last fix that changed a setting, or --fit.
            %convcheck --watch
                Show who holds the GPU's memory, live, and its plot over time.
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

            magic.Convcheck(self.shell, self, self.session, self._front_end, self._outputs).run(line, cell)

        self.shell.register_magic_function(convcheck, "line_cell", "convcheck")

    def _before_cell(self, info: Any) -> None:
        self._cells.append(info.raw_cell)
        if len(self._cells) == 1:
            self._explained = self._inner_error = None
            self._cell_log.begin(info)
            self._outputs.start_cell()
            self.sampler.cell_began(info.store_history)
            self._listen_to_commands(info.raw_cell)
            if hasattr(self.shell, SESSION_ATTRIBUTE):
                self.session.cell_began(info.raw_cell)
            self._explain_last_death(info)

    def _listen_to_commands(self, source: str) -> None:
        if self._commands:
            self._commands.close()
        self._commands = None
        if self._outputs.in_kernel and ("!" in source or "%%" in source):
            with contextlib.suppress(ImportError):  # convmagic may have been removed under a running kernel
                from convmagic.notebook.commands import CommandOutput

                self._commands = CommandOutput(self.shell, source)

    def _explain_commands(self, error: BaseException | None) -> None:
        commands, self._commands = self._commands, None
        if commands:
            commands.close()
            with contextlib.suppress(Exception):  # their output is on show
                if not self._explained and (report := commands.failure(error)):
                    self.session.show(report)

    def _explain_last_death(self, cell: Any) -> None:
        log = self._outputs.log
        # A front end's own cells stay out of the history, and nobody sees their output.
        remains = log.box.take_remains() if log and cell.store_history else None
        if remains is None or not (remains.words or remains.stacks):
            return
        with contextlib.suppress(Exception):
            from convmagic.watching import crash

            if report := crash.explain(remains):
                if report.cause in ("headroom", "gpu-contention"):
                    self.conv_guard.last_death = report.evidence
                self.session.show(report)
                self._outputs.streams[0].flush()  # waits until the card has left this process

    def save_for_a_crash(self, readings: dict[str, Any] | None) -> None:
        if self._outputs.log:
            self._outputs.log.box.note(readings=readings)

    def _after_cell(self, result: Any) -> None:
        # IPython sends this event without the one before it for an empty cell, and for the one that loads us.
        paired = self._cells and (result is None or result.info.raw_cell == self._cells[-1])
        if paired:
            self._cells.pop()
        error = (result.error_before_exec or result.error_in_exec) if result else KeyboardInterrupt()
        if self._cells:
            self._inner_error = self._inner_error or error  # %%capture would count as a success
            return
        self.sampler.cell_ended()
        if self._outputs.log:
            self._outputs.log.end_cell()
        error, self._inner_error = error or self._inner_error, None
        self._explain_commands(error)
        run = self._cell_log.end(error)
        ending = self.session.cell_finished(run, error) if hasattr(self.shell, SESSION_ATTRIBUTE) else None
        if ending and result and result.success:
            result.error_in_exec = ending  # so that the cells which the page has queued do not run
        if started := self._jax_start.just_happened():
            self.env_at_start = dict(os.environ)
        if not error:
            with contextlib.suppress(Exception):  # the cell has succeeded, and its log is on show
                self._mention_trouble(started)

    def _mention_trouble(self, jax_started: bool) -> None:
        # With no GPU here, there is nothing to import or ask.
        started_beside_a_gpu = jax_started and (any(map(os.path.exists, DRIVER_FILES)) or "pynvml" in sys.modules)
        log = self._outputs.log if self._outputs.log and self._outputs.log.worth_reading else None
        if not (started_beside_a_gpu or log):
            return
        from convmagic.diagnosis import diagnose
        from convmagic.watching import gathering

        if started_beside_a_gpu and (evidence := gathering.of_cpu_start(self, self._jax_start.log)):
            self.session.mention(diagnose(evidence, self._jax_start.log))
        if log and self.session.mention(diagnose(gathering.of_warnings(self, text := log.text()), text)):
            log.hand_to_card()

    def _explain(self, error: BaseException, earlier: BaseException | None) -> str | None:
        from convmagic.notebook import tracebacks
        from convmagic.probes.exceptions import find_failure

        if own := tracebacks.explain(self, error, lambda report: self.session.show(report)):
            return own
        failure, log = find_failure(error), self._outputs.log
        if failure is None:
            if log:
                log.flush()  # so that native output comes before the traceback
            return None
        from convmagic.diagnosis import diagnose
        from convmagic.logs.excerpt import CappedText
        from convmagic.watching import gathering

        # Each of IPython's formatters meets the same failed array, and one card will do.
        if not (self._cells and self._explained and self._explained[0] == str(failure.link)):
            text = log.text() if log else ""
            evidence = gathering.at_failure(self, failure, earlier, text)
            report = diagnose(evidence, text + str(CappedText("".join(traceback.format_exception(error)))))
            self._explained = (str(failure.link), report)
            self.session.show(report, failed=True)
            if log:
                log.hand_to_card()
        return tracebacks.short_error(failure, self._explained[1])
