"""Gathers the Evidence for an exception in this kernel."""

import itertools
import os
import traceback
from dataclasses import replace
from datetime import datetime
from typing import Any

from convmagic import diagnosis
from convmagic.logs import matching
from convmagic.logs.excerpt import CappedText
from convmagic.logs.reader import read_log
from convmagic.logs.signals import quote
from convmagic.model import settings
from convmagic.model.evidence import Evidence, Framework, Place
from convmagic.model.report import Report
from convmagic.probes import arrays, exceptions, frameworks, gpus, host, install, program, torch_convs
from convmagic.probes.attempts import attempt
from convmagic.session.cells import Cells
from convmagic.session.fix_history import ledger
from convmagic.views.text import printable


def investigate(
    shell: Any,
    error: BaseException,
    failure: tuple[BaseException, Framework],
    earlier_error: BaseException | None,
    log: str,
) -> Report:
    """`failure` is the framework's link in the chain of `error`."""
    link, framework = failure
    cells = Cells(shell)
    stack = [Place(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(link.__traceback__)]
    evidence = read_kernel(cells, stack[::-1])  # first, while the readings still show the failure
    said = read_log(log, str(CappedText(str(link))))
    evidence = replace(
        evidence,
        framework=framework,
        error=_one_line(link),
        signals=said.signals,
        convs=said.convs,
        call=attempt(cells.failed_call, link) if framework == "jax" else None,
    )
    if framework == "jax" and not evidence.signal("pool-full", "driver-full", "host-full", "unsupported"):
        evidence = replace(evidence, install=attempt(install.read_install))
    wanted = evidence.signal("host-full") if evidence.on_host else evidence.signal("pool-full")
    request = wanted.size if wanted else None
    evidence = _with_program(evidence, link, request)
    convs = [replace(conv, stack=attempt(cells.user_places, conv.stack) or ()) for conv in evidence.convs]

    device = None if evidence.on_host or evidence.gpu is None else evidence.gpu.ordinal
    holders = None
    if evidence.on_host or device is not None:
        holders = attempt(arrays.find_holders, shell, device, request, error, earlier_error)
    growing = attempt(cells.names_that_a_loop_fills, link) or set()
    holders = tuple(replace(holder, grows=holder.name in growing) for holder in holders or ())
    spoiled = attempt(arrays.find_spoiled, shell) if framework == "jax" else None
    evidence = replace(evidence, convs=matching.failing_first(convs), holders=holders, spoiled=spoiled or ())
    return diagnosis.diagnose(evidence, log + str(CappedText("".join(traceback.format_exception(error)))))


def read_kernel(cells: Cells, stack: list[Place]) -> Evidence:
    """This kernel's readings and settings. `stack` has the innermost frame first."""
    return Evidence(
        gpus=attempt(gpus.read_gpus) or (),
        origin="live",
        time=datetime.now().astimezone().isoformat(timespec="seconds"),
        place=min(attempt(cells.user_places, stack) or (), key=lambda place: place.cell is None, default=None),
        host=attempt(host.read_host),
        env=settings.relevant(os.environ),
        assignments=attempt(cells.assignments) or (),
        attempts=ledger.attempts(),
        jax_version=frameworks.jax_version(),
        gaps=frameworks.gaps(),
    )


def _with_program(evidence: Evidence, link: BaseException, request: int | None) -> Evidence:
    """Puts the program's own convs in the place of the log's."""
    if evidence.framework == "torch" and (conv := attempt(torch_convs.failed_conv, link)):
        return replace(evidence, convs=(conv,))
    if evidence.framework != "jax":
        return evidence
    found = attempt(program.failed_program, link, request, evidence.on_host)
    if found is None:
        gap = "convmagic cannot read this JAX's programs, so only convs that the log names are shown."
        return replace(evidence, gaps=(*evidence.gaps, gap))
    logged = [conv for conv in evidence.convs if conv.failed]
    convs = tuple(matching.mark_failures(found.convs, logged)) if found.convs else evidence.convs
    return replace(evidence, convs=convs, program_bytes=found.allocates, program_arguments=found.arguments)


def short_text(error: BaseException, failure: BaseException, report: Report) -> str:
    """What stands in place of the traceback. nbclient and papermill show only this."""
    lines = [_one_line(failure), f"convmagic: {report.summary}"]
    # The errors that followed may be the user's own, so they are shown in full.
    for later in reversed(list(itertools.takewhile(lambda link: link is not failure, exceptions.chain(error)))):
        outer = traceback.TracebackException.from_exception(later)
        outer.stack[:] = [frame for frame in outer.stack if "/IPython/" not in frame.filename]
        lines += ["", "It led to this error:", "".join(outer.format(chain=False)).rstrip()]
    return printable("\n".join([*lines, "%tb shows the full traceback."]))


def _one_line(error: BaseException) -> str:
    lines = str(error)[:1000].splitlines() or [""]
    # Some messages have only their status on the first line.
    return quote(f"{type(error).__name__}: {''.join(lines[: 1 if len(lines[0]) > 30 else 2])}")
