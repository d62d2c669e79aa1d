"""Explains how this notebook's previous kernel died, from its last words and its last readings."""

import os
import re
from dataclasses import replace

from convmagic import diagnosis
from convmagic.logs.convs import matching
from convmagic.logs.reader import read_log
from convmagic.model import settings
from convmagic.model.evidence import Evidence, Gpu, LogMessage
from convmagic.model.gpu_memory import LIBRARIES
from convmagic.model.messages import LibraryFailed
from convmagic.model.report import Report
from convmagic.model.stored import from_json
from convmagic.model.units import size
from convmagic.notebook.stderr.black_box import Remains
from convmagic.probes import gpus, install
from convmagic.probes.attempts import attempt

_SIGNAL = "Fatal Python error"
_FATAL = re.compile(r"^(?:F\d{4} [\d:.]+ |[\d-]+ [\d:.]+: F |LLVM ERROR|terminate called)", re.M)
_NO_HANDLE = re.compile(r"^.*Could not create cudnn handle", re.M)
_IN_A_FRAMEWORK = re.compile(r'^  File ".*/(?:jax|jaxlib|torch|tensorflow)/', re.M)
_COMPILING = re.compile(r'^  File ".*/jax/.* in (?:backend_compile|compile_or_get_cached)', re.M)
_MOST_LINES_AFTER_A_RECORD = 3  # but for a stack trace. With more, it was a child that died.
# Whatever came earlier than these did not kill the kernel.
_LINES_BEFORE_A_RECORD = 1
_LINES_BEFORE_A_SIGNAL = 4
_LONGEST_SILENCE = 2.0


def explain(remains: Remains) -> Report | None:
    """None for a kernel that was merely killed, and for a crash that has nothing to do with a framework."""
    log = remains.words + remains.stacks
    words, by_signal, stacks = log.partition(_SIGNAL)  # someone else's faulthandler writes among the words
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
        seen = f"The kernel died without a word while it compiled a conv, with {size(free)} free."
        messages = (LogMessage(LibraryFailed.SILENT_DEATH, seen),)
    now = attempt(gpus.read_gpus) or () if known.gpus else ()
    evidence = replace(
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
    return diagnosis.diagnose(evidence, log)


def _last(pattern: re.Pattern[str], words: str) -> re.Match[str] | None:
    """The first match after which next to nothing came."""
    for match in pattern.finditer(words):
        if len(re.findall(r"\n[^\s*@]", words[match.start() :])) <= _MOST_LINES_AFTER_A_RECORD:
            return match
    return None


def _without_the_departed(then: Gpu, now: tuple[Gpu, ...]) -> Gpu:
    """A PID that has left the GPU may be another process's by now, so it gets no name and no kill command."""
    living = {(process.pid, process.name) for gpu in now for process in gpu.others}
    return replace(then, others=tuple(p if (p.pid, p.name) in living else replace(p, name=None) for p in then.others))
