"""The %convcheck magic."""

import ast
import inspect
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from IPython.core import magic_arguments
from IPython.core.error import UsageError

from convmagic import diagnosis
from convmagic.logs import files
from convmagic.logs.reader import read_saved_log
from convmagic.model.evidence import Evidence
from convmagic.model.report import Report
from convmagic.model.stored import from_json
from convmagic.model.units import parse_size
from convmagic.notebook.front_end import FrontEnd
from convmagic.notebook.outputs import Outputs
from convmagic.notebook.rerun.choosing import RerunOptions
from convmagic.notebook.session import Session
from convmagic.steps import CallError
from convmagic.views.text import status_text
from convmagic.watching import checks, gathering
from convmagic.watching.bug_report import bug_report
from convmagic.watching.host import Host

_RECORDINGS = Path(__file__).parents[1] / "recordings"
_CALL_OPTION = r"--(batch|memory)[ =]+(\S+(?: [KMGT]i?B\b)?)"
_USAGE = (
    "type %convcheck, %convcheck step(args), or one of --fit, --fix ID, --undo, --keep, --forget, --watch, --log FILE, "
    "--report; %convcheck? says more"
)


@dataclass(frozen=True)
class Convcheck:
    shell: Any
    host: Host
    session: Session
    front_end: FrontEnd
    outputs: Outputs

    def run(self, line: str, cell: str | None) -> None:
        line = line.strip()
        if line in ("-h", "--help"):
            print(inspect.getdoc(self.shell.find_line_magic("convcheck")))
        elif cell is None and (call := re.fullmatch(rf"((?:{_CALL_OPTION}\s+)*)(?P<call>[^-#].*)", line, re.S)):
            options = dict(re.findall(_CALL_OPTION, call[1]))
            self._check_call(call["call"], options.get("batch"), options.get("memory"))
        else:
            self._run_options(re.sub(r"(?:^|\s)#.*", "", line).strip(), cell)

    def _run_options(self, line: str, cell: str | None) -> None:
        options = _parse(line)
        if cell is not None and (not cell.strip() or line not in ("", "--report")):
            raise UsageError("paste a log on the lines below %%convcheck; its only option is --report")
        if (options.fix or options.command) and self.session.is_rerunning:
            print("convmagic: This command changes nothing while the cells run again.")
        elif options.fix:
            again = RerunOptions(typed=True, skip=options.skip) if options.rerun else None
            if status := self.session.apply(options.fix, again):
                print(status_text(status))
        elif options.command:
            print(status_text(self.session.command(options.command)))
        elif options.watch:
            self.session.show(gathering.watch_report(self.host))
        elif not line and cell is None:
            with self.front_end.progress() as progress:
                self.session.show(checks.check_setup(self.host, progress))
        elif (report := _asked_for(options, cell) or self.session.last_report) is None:
            raise UsageError("there is no report yet; run %convcheck or the failing cell first")
        elif options.report:
            print(bug_report(report))
        else:
            self.session.show(report)

    def _check_call(self, text: str, batch_option: str | None, memory_option: str | None) -> None:
        try:
            interrupted, memory = False, parse_size(memory_option.strip("'\"")) if memory_option else None
        except ValueError as error:
            raise UsageError(str(error)) from None
        if self.outputs.log:
            self.outputs.log.begin_anew()  # so that the cell's earlier records stay
        with self.front_end.progress() as progress:
            try:
                report = checks.check_call(self.host, progress, text, batch_option, memory)
            except CallError as error:
                raise UsageError(str(error)) from None
            except checks.CheckInterrupt as interrupt:
                report, interrupted = interrupt.known, True
            if self.outputs.log and report.evidence.plan:
                self.outputs.log.hand_to_card()  # what XLA says of the oversized plans is no news
            self.session.show(report)
        if interrupted:
            raise KeyboardInterrupt  # anew, without the pages of frames in which it waited for XLA


def _parse(line: str) -> Any:
    if line.startswith("--batch"):
        raise UsageError(
            "--batch goes before a call, as in %convcheck --batch images,labels:0 step(state, images, labels)"
        )
    if line.startswith("--memory"):
        raise UsageError("--memory goes before a call, as in %convcheck --memory 15GiB step(state, batch)")
    parser = magic_arguments.MagicArgumentParser()
    parser.allow_abbrev = False
    forms = parser.add_mutually_exclusive_group()
    for option in ("--fix", "--log", "--example"):
        # IPython keeps a word's quotes, and its backslashes, as Windows paths need.
        forms.add_argument(option, type=lambda word: re.sub(r"""^(["'])(.*)\1$""", r"\2", word))
    for command in ("fit", "undo", "keep", "forget"):
        forms.add_argument(f"--{command}", dest="command", action="store_const", const=command)
    forms.add_argument("--watch", action="store_true")
    parser.add_argument("--report", action="store_true")
    parser.add_argument("--rerun", action="store_true")
    parser.add_argument("--skip", type=cell_numbers, default=())
    try:
        options = parser.parse_argstring(line)
    except (UsageError, ValueError) as error:
        raise UsageError(f"{error}; {_USAGE}") from None
    if (options.rerun and not options.fix) or (options.skip and not options.rerun):
        raise UsageError("--rerun goes with --fix, and --skip with both, as in %convcheck --fix ID --rerun --skip 3,5")
    return options


def cell_numbers(word: str) -> list[int]:
    """argparse puts this function's name in its error."""
    return [int(number) for number in word.split(",")]


def _asked_for(options: Any, cell: str | None) -> Report | None:
    if cell is not None:
        report = diagnosis.diagnose(*read_saved_log([cell]))
        if report.status == "ok" and _is_code(cell):  # "ok" would read as a passed check
            raise UsageError("that is code, and %%convcheck takes a log; to check a call, type %convcheck step(args)")
        return report
    if options.log is not None:
        try:
            return diagnosis.diagnose(*read_saved_log(files.read_file(options.log)))
        except files.LogError as error:
            raise UsageError(str(error)) from None
    return None if options.example is None else _recording(options.example)


def _is_code(text: str) -> bool:
    try:
        return any(isinstance(node, ast.Call) for node in ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False


def _recording(name: str) -> Report:
    known = {path.stem: path for path in sorted(_RECORDINGS.glob("*.json"))}
    if name not in known:
        raise UsageError(f"no example is called {name}; there are {', '.join(known)}")
    data = json.loads(known[name].read_text(encoding="utf-8"))
    return diagnosis.diagnose(replace(from_json(Evidence, data["evidence"]), origin="recording"), data["log"])
