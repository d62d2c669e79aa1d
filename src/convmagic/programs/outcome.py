"""Makes the report of a run that has ended, from what its processes left behind."""

import argparse
import json
import os
import signal
import sys
import time
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from convmagic.programs import Folder
from convmagic.programs.child import Child

if TYPE_CHECKING:
    from convmagic.model.evidence import Evidence
    from convmagic.model.fix import Launch
    from convmagic.model.report import Report

_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
_SOON = 30  # seconds. An error that the program printed earlier than that before its end is one that it got over.
_ON_A_TERMINAL = "What XLA wrote went to the terminal, which convmagic does not read. Add 2>&1 | cat, and it does."


def tell(options: argparse.Namespace, words: list[str], folder: Folder, child: Child, files: dict[str, str]) -> int:
    """Returns the status to exit with."""
    status, found = child.status, None
    if checked := next(iter(folder.read("check").values()), None):
        if error := checked.get("error"):
            print(f"convmagic stopped at {error['call']}, but could not plan it: {error['said']}", file=sys.stderr)
            return 1
        found = _evidence(checked), ""
    elif not child.was_told_to_stop:
        found = _failure(folder, status) or _death(folder, child)
    if options.check and not (found or status):
        print("convmagic: the program ran to its end, and made no large JAX call to check.", file=sys.stderr)
    if not (found or files):
        return status
    from convmagic import diagnosis
    from convmagic.model.evidence import Evidence
    from convmagic.model.report import Report
    from convmagic.views.text import report_text

    ended = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    report = Report(Evidence("live"), all_clear=f"The program {ended}, and met no failure of a GPU or of memory.")
    if found:
        diagnosed = diagnosis.diagnose(replace(found[0], launch=_launch(options, words)), found[1])
        report = diagnosed if diagnosed.findings or checked else report
    if checked:
        status = int(report.status != "ok")
    if checked or report.findings:
        stream = sys.stdout if checked else sys.stderr
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
        print(f"\n{report_text(report, for_shell=True)}", file=stream, flush=True)
    _write(files, report, words, folder, child, status)
    return status


def _evidence(record: dict[str, Any]) -> "Evidence":
    from convmagic.model.evidence import Evidence
    from convmagic.model.stored import from_json

    return from_json(Evidence, record["evidence"])


def _failure(folder: Folder, status: int) -> "tuple[Evidence, str] | None":
    """The first failure of any process, since a launcher or another rank fails only because of it."""
    for record in folder.read("failure").values():
        if record["is_fatal"] or (status > 0 and time.time() - record["time"] < _SOON):
            return _evidence(record), record["log"]
    if status > 0 and not folder.texts("stacks") and "cu" in (log := folder.log()).lower():
        from convmagic.diagnosis import diagnose
        from convmagic.logs.reader import read_saved_log

        if (report := diagnose(*read_saved_log([log]))).cause and report.evidence.is_named:  # no Python of ours saw it
            return report.evidence, log
    return None


def _death(folder: Folder, child: Child) -> "tuple[Evidence, str] | None":
    """A death by a signal. A shell exits with 128 plus its number, and a launcher may merely fail."""
    number, processes = -child.status if child.status < 0 else child.status - 128, folder.texts("stacks")
    pid = next((pid for pid, stacks in processes.items() if stacks), None)
    if not child.status or not (processes or child.kills_for_ram):
        return None
    if number == signal.SIGKILL:
        return _killed(child), folder.log()
    if not processes or (number not in _CRASHES and pid is None):
        return _exit_in_native_code(folder) if processes and not folder.texts("failure") else None
    from convmagic.watching import crash

    stacks = processes[pid] if pid else f"{crash.SIGNAL}: {signal.strsignal(number)}\n"
    readings = folder.read("readings").get(pid or child.pid)
    evidence, log = crash.of_program(crash.Remains(folder.log(), stacks, 0, readings, True))
    return replace(evidence, gaps=(*evidence.gaps, *[_ON_A_TERMINAL] * os.isatty(2))), log


def _exit_in_native_code(folder: Folder) -> "tuple[Evidence, str] | None":
    """XLA ends the process with status 1 at a flag that it does not know."""
    if "F" not in (log := folder.log()):
        return None
    from convmagic.watching import crash

    return crash.of_program(crash.Remains(log, "", 0, None, True)) if crash.has_fatal_record(log) else None


def _killed(child: Child) -> "Evidence":
    from convmagic.model.evidence import Evidence, LogMessage
    from convmagic.model.messages import HostFull
    from convmagic.model.units import size
    from convmagic.probes import system

    kills, total = child.kills_for_ram, system.read_host().total
    said = f"The program was ended by SIGKILL. It had held {size(child.peak)} of the {size(total)} of RAM."
    if kills is not None:
        said += f" During the run, Linux killed {'a' if kills else 'no'} process on this machine for lack of RAM."
    meaning = HostFull.KILLED if kills else HostFull.MAYBE_KILLED
    return Evidence("live", messages=(LogMessage(meaning, said, is_reading=True),), site=system.site())


def _launch(options: argparse.Namespace, words: list[str]) -> "Launch":
    from convmagic.model import settings
    from convmagic.model.fix import Launch, quoted
    from convmagic.probes.system import own_command

    given = {name: value for name, value in settings.relevant(os.environ).items() if name != settings.LIBRARY_PATH}
    flags = [f"--memory {quoted(options.memory)}"] if options.memory and not options.check else []
    flags += ["--no-fit"] * options.no_fit
    can_check = not (options.check or options.memory)
    return Launch("", " ".join(map(quoted, words)), own_command(), tuple(flags), given, can_check=can_check)


def _write(
    files: dict[str, str], report: "Report", words: list[str], folder: Folder, child: Child, status: int
) -> None:
    from convmagic.model.history import RAM, History, Sample
    from convmagic.model.plan import Fitting
    from convmagic.model.stored import from_json
    from convmagic.views.page import page

    fitted = [from_json(Fitting, own) for records in folder.read("fitted").values() for own in records]
    histories = [from_json(History, own) for own in folder.read("history").values()]
    ram = History("jax", RAM)
    for seconds, used in list(child.ram):
        ram = ram.then(Sample(round(seconds, 3), round(seconds, 3), 1, used, used))
    for kind, path in files.items():
        if kind == "json":
            text = json.dumps(report.to_dict() | {"exit_status": status, "fitted": list(map(asdict, fitted))}, indent=2)
        else:  # its arguments may hold a secret, and a page gets passed on
            text = page(os.path.basename(words[words[0] == "-m"]), report, [*histories, ram], fitted)
        try:
            with open(path, "w", encoding="utf-8", errors="replace") as file:
                file.write(text + "\n")
        except OSError as error:
            print(f"convmagic could not write {path}: {error.strerror}", file=sys.stderr)
