"""Explains how this notebook's previous kernel died, from its last words and its last readings."""

import os
import re
from dataclasses import replace

from convmagic import causes, settings
from convmagic.evidence import Evidence, Gpu, Signal, from_json
from convmagic.evidence.gpu_memory import LIBRARIES
from convmagic.logs import matching
from convmagic.logs.reader import read_log
from convmagic.notebook.black_box import Remains
from convmagic.probes import gpus, install
from convmagic.probes.guard import attempt
from convmagic.report import Report
from convmagic.units import size

_FATAL = re.compile(r"^F\d{4} [\d:.]+ |^[\d-]+ [\d:.]+: F |^LLVM ERROR|^terminate called|^Fatal Python error", re.M)
_IN_A_FRAMEWORK = re.compile(r'^  File ".*/(?:jax|jaxlib|torch|tensorflow)/', re.M)
_COMPILING = re.compile(r'^  File ".*/jax/.* in (?:backend_compile|compile_or_get_cached)', re.M)
# Whatever came earlier than these did not kill the kernel.
_LINES_BEFORE_A_RECORD = 1
_LINES_BEFORE_A_SIGNAL = 4
_LONGEST_SILENCE = 2.0


def explain(remains: Remains) -> Report | None:
    """None for a kernel that was merely killed, and for a crash that has nothing to do with a framework."""
    log = remains.words + remains.stacks
    fatal = _FATAL.search(log)
    if fatal is None:
        return None
    before, last = log[: fatal.start()].splitlines(keepends=True), log[fatal.start() :]
    by_signal = last.startswith("Fatal Python error")
    if not (by_signal and remains.silence > _LONGEST_SILENCE):
        last = "".join(before[-(_LINES_BEFORE_A_SIGNAL if by_signal else _LINES_BEFORE_A_RECORD) :]) + last
    said = read_log(last.partition("Fatal Python error")[0])  # the stacks name every framework that was imported
    if by_signal and not said.signals and not _IN_A_FRAMEWORK.search(log):
        return None

    known = attempt(from_json, Evidence, remains.readings) or Evidence(env=settings.relevant(os.environ))
    program = known.convs if _COMPILING.search(log) else ()
    free = known.gpu.free if known.gpu else None
    signals = said.signals
    if not signals and program and free is not None and free < LIBRARIES:
        seen = f"The kernel died without a word while it compiled a conv, with {size(free)} free."
        signals = (Signal("library-failed", seen, about="observed"),)
    now = attempt(gpus.read_gpus) or () if known.gpus else ()
    evidence = replace(
        known,
        origin="crash",
        framework=said.framework,
        error=log[fatal.start() :].partition("\n")[0][:300],
        place=known.place if program else None,
        signals=signals,
        convs=matching.failing_first(matching.mark_failures(program, [conv for conv in said.convs if conv.failed])),
        gpus=tuple(_without_the_departed(gpu, now) for gpu in known.gpus),
        read_since=install.variables_already_read(),
    )
    return causes.diagnose(evidence, log)


def _without_the_departed(then: Gpu, now: tuple[Gpu, ...]) -> Gpu:
    """A PID that has left the GPU may be another process's by now, so it gets no name and no kill command."""
    living = {(process.pid, process.name) for gpu in now for process in gpu.others}
    return replace(then, others=tuple(p if (p.pid, p.name) in living else replace(p, name=None) for p in then.others))
