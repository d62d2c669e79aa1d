"""The %convcheck magic."""

import argparse
import ast
import inspect
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from IPython.core.error import UsageError

import convmagic
from convmagic import diagnosis
from convmagic.logs import files
from convmagic.model.evidence import Evidence, from_json
from convmagic.model.report import Report
from convmagic.session import typed_call
from convmagic.session.saved_logs import explain_pieces
from convmagic.views.text import status_text

if TYPE_CHECKING:
    from convmagic.notebook.extension import Extension

_RECORDINGS = Path(convmagic.__file__).with_name("recordings")
_USAGE = (
    "type %convcheck, %convcheck step(args), or one of --fix ID, --undo, --log FILE, --report; %convcheck? says more"
)
_WORD = re.compile(r""""([^"]*)"|'([^']*)'|(\S+)""")  # no escapes, so that Windows paths stay whole


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; {_USAGE}")


def run(extension: "Extension", line: str, cell: str | None) -> None:
    line, desk = line.strip(), extension.desk
    if line in ("-h", "--help"):
        print(inspect.getdoc(extension.shell.find_line_magic("convcheck")))
        return
    call = re.fullmatch(r"(?:--batch[ =]+(\S+)\s+)?([^-#].*)", line, re.S)
    if call and cell is None:
        typed_call.check_call(extension, call[2], call[1])
        return

    parser = _Parser(add_help=False, allow_abbrev=False)
    forms = parser.add_mutually_exclusive_group()
    for option in ("--fix", "--log", "--example"):
        forms.add_argument(option)
    forms.add_argument("--undo", action="store_true")
    parser.add_argument("--report", action="store_true")
    words = ["".join(groups) for groups in _WORD.findall(re.sub(r"(?:^|\s)#.*", "", line))]
    if any(word.startswith("--batch") for word in words):
        raise UsageError(
            "--batch goes before a call, as in %convcheck --batch images,labels:0 step(state, images, labels)"
        )
    options = parser.parse_args(words)
    if cell is not None and (not cell.strip() or set(words) - {"--report"}):
        raise UsageError("paste a log on the lines below %%convcheck; its only option is --report")

    if options.fix or options.undo:
        print(status_text(desk.fixer.undo() if options.undo else desk.fixer.apply(options.fix)))
    elif not words and cell is None:
        typed_call.check_setup(extension)
    elif (report := _asked_for(options, cell)) is None:
        raise UsageError("there is no report yet; run %convcheck or the failing cell first")
    elif options.report:
        print(desk.bug_report(report))
    else:
        desk.show(report)


def _asked_for(options: argparse.Namespace, cell: str | None) -> Report | None:
    if cell is not None:
        report = convmagic.explain(cell)
        if report.status == "ok" and _is_code(cell):  # "ok" would read as a passed check
            raise UsageError("that is code, and %%convcheck takes a log; to check a call, type %convcheck step(args)")
        return report
    if options.log is not None:
        try:
            return explain_pieces(files.read_file(options.log))
        except files.LogError as error:
            raise UsageError(str(error)) from None
    return convmagic.last_report() if options.example is None else _recording(options.example)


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
