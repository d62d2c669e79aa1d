"""Explains how a process died, from its last words and its last readings."""

import os
import re
from dataclasses import replace
from typing import Any, NamedTuple

from convmagic import diagnosis
from convmagic.logs.convs import matching
from convmagic.logs.reader import read_log
from convmagic.model import settings
from convmagic.model.evidence import Evidence, Gpu, LogMessage, Place, Process
from convmagic.model.gpu_memory import LIBRARIES
from convmagic.model.messages import Fault, GpuError, LibraryFailed
from convmagic.model.report import Report
from convmagic.model.stored import from_json
from convmagic.model.units import size
from convmagic.probes import gpus, install
from convmagic.probes.attempts import attempt

SIGNAL = "Fatal Python error"
_FATAL = re.compile(r"^(?:F\d{4} [\d:.]+ |[\d-]+ [\d:.]+: F |LLVM ERROR|terminate called)", re.M)
_NO_HANDLE = re.compile(r"^.*Could not create cudnn handle", re.M)
_IN_A_FRAMEWORK = re.compile(r'^  File ".*/(?:jax|jaxlib|torch|tensorflow)/', re.M)
_COMPILING = re.compile(r'^  File ".*/jax/.* in (?:backend_compile|compile_or_get_cached)', re.M)
_MOST_LINES_AFTER_A_RECORD = 3  # but for a stack trace. With more, it was a child that died.
# Whatever came earlier than these did not kill the kernel.
_LINES_BEFORE_A_RECORD = 1
_LINES_BEFORE_A_SIGNAL = 4
_LONGEST_SILENCE = 2.0


class Remains(NamedTuple):
    words: str  # the last that came on standard error
    stacks: str
    silence: float  # seconds from the last words to the stacks
    readings: dict[str, Any] | None
    had_faulthandler: bool  # if so, a crash would have left stacks


def explain(remains: Remains) -> Report | None:
    """Explains a kernel's death. None if it was merely killed, or if no framework had a part in the crash."""
    evidence = _evidence(remains)
    return diagnosis.diagnose(evidence, remains.words + remains.stacks) if evidence else None


def of_program(remains: Remains) -> tuple[Evidence, str]:
    """The evidence and the log of a program that is known to have crashed."""
    log = remains.words + remains.stacks
    evidence = _evidence(remains) or Evidence(env=settings.relevant(os.environ))
    first, _, stacks = log.partition(SIGNAL)[2].partition("\n")
    found = re.findall(r'(?m)^  File "(.*)", line (\d+) in', stacks.partition("Current thread")[2] or stacks)
    places = [Place(file, int(line)) for file, line in found]
    if not evidence.message(Fault):
        where = f", while Python was at {places[0]}" if places else ""
        said = f"It died of a signal ({first.strip(': ')}){where}." if first else evidence.error or ""
        evidence = replace(evidence, messages=(*evidence.messages, LogMessage(GpuError.CRASH, said)))
    place = evidence.place or next((place for place in places if place.is_users), None)
    return replace(evidence, origin="live", place=place, read_since=()), log


def has_fatal_record(words: str) -> bool:
    return _last(_FATAL, words) is not None


def _evidence(remains: Remains) -> Evidence | None:
    log = remains.words + remains.stacks
    words, by_signal, stacks = log.partition(SIGNAL)  # someone else's faulthandler writes among the words
    if by_signal and remains.silence > _LONGEST_SILENCE and not _last(_FATAL, words):
        words = ""
    record = _last(_FATAL, words) or (None if remains.had_faulthandler else _last(_NO_HANDLE, words))
    if record is None and not by_signal:
        return None
    end = record.start() if record else len(words)
    before = words[:end].splitlines(keepends=True)[-(_LINES_BEFORE_A_RECORD if record else _LINES_BEFORE_A_SIGNAL) :]
    said = read_log("".join(before) + words[end:])
    # A thread of native code has no stack of its own, and works for one that waits.
    crashed = stacks.partition("Current thread")[2].partition("\n\n")[0] or stacks
    if not (record or said.messages or _IN_A_FRAMEWORK.search(crashed)):
        return None

    known = attempt(from_json, Evidence, remains.readings) or Evidence(env=settings.relevant(os.environ))
    program = known.convs if _COMPILING.search(stacks) or not by_signal else ()
    free = known.gpu.free if known.gpu else None
    messages = said.messages
    if not messages and program and free is not None and free < LIBRARIES:
        seen = f"It died without a word while it compiled a conv, with {size(free)} free."
        messages = (LogMessage(LibraryFailed.SILENT_DEATH, seen),)
    now = attempt(gpus.read_gpus) or () if known.gpus else ()
    return replace(
        known,
        origin="crash",
        framework=said.framework,
        error=(words[end:] or by_signal + stacks).partition("\n")[0][:300],
        place=known.place if program else None,
        messages=messages,
        convs=matching.failing_first(matching.mark_failures(program, [conv for conv in said.convs if conv.failed])),
        gpus=tuple(_without_the_departed(gpu, now) for gpu in known.gpus),
        read_since=install.variables_already_read(),
    )


def _last(pattern: re.Pattern[str], words: str) -> re.Match[str] | None:
    """The first match after which next to nothing came."""
    for match in pattern.finditer(words):
        if len(re.findall(r"\n[^\s*@]", words[match.start() :])) <= _MOST_LINES_AFTER_A_RECORD:
            return match
    return None


def _without_the_departed(then: Gpu, now: tuple[Gpu, ...]) -> Gpu:
    """A PID that has left the GPU may be another process's by now, so it gets no name and no kill command."""
    living = {(process.pid, process.name) for gpu in now for process in gpu.others}
    others = (p if (p.pid, p.name) in living else Process(p.pid, None, p.used) for p in then.others)
    return replace(then, others=tuple(others))
