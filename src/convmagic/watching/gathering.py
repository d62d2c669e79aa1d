"""Turns the probes' readings of this process into Evidence."""

import math
import os
import sys
import traceback
from collections.abc import Collection
from dataclasses import replace
from datetime import datetime

from convmagic.diagnosis import checklist
from convmagic.logs.convs import matching
from convmagic.logs.excerpt import CappedText
from convmagic.logs.reader import read_log
from convmagic.model import settings
from convmagic.model.evidence import Evidence, Framework, Place, Trial
from convmagic.model.history import History
from convmagic.model.messages import Caution, Detail, DriverFull, HostFull, PoolFull, Unsupported
from convmagic.model.report import Report
from convmagic.probes import arrays, exceptions, frameworks, gpus, install, program, system, torch_convs, trial
from convmagic.probes.attempts import attempt
from convmagic.shapes.mismatch import Mismatch
from convmagic.steps import hooks
from convmagic.watching import memory_record
from convmagic.watching.host import Host
from convmagic.watching.source import UserCode


def at_stack(host: Host, stack: list[Place]) -> Evidence:
    """`stack` has the innermost frame first."""
    evidence, places = _readings(host), attempt(UserCode(host).user_places, stack) or ()
    place = min(places, key=lambda place: place.cell is None, default=None)
    return replace(evidence, origin="live", place=place, attempts=host.attempts())


def at_failure(host: Host, failure: exceptions.Failure, earlier: BaseException | None, log: str) -> Evidence:
    """`earlier` is the error that IPython kept before this one."""
    link, cells, in_jax = failure.link, UserCode(host), failure.framework == "jax"
    stack = [Place(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(link.__traceback__)]
    evidence = at_stack(host, stack[::-1])  # first, while the readings still show the failure
    said = read_log(log, str(CappedText(str(link))), is_live=True)
    evidence = replace(
        evidence,
        framework=failure.framework,
        error=failure.line,
        messages=said.messages,
        convs=said.convs,
        call=attempt(cells.failed_call, link) if in_jax else None,
    )
    if in_jax and not evidence.message(PoolFull, DriverFull, HostFull, Unsupported):
        evidence = replace(evidence, install=attempt(install.read_install))
    wanted = evidence.message(HostFull if evidence.on_host else PoolFull)
    request = wanted.size if wanted else None
    evidence = _with_program(evidence, link, request)
    if in_jax and wanted:
        evidence = attempt(_with_picture, evidence, host, link) or evidence
    convs = [replace(conv, stack=attempt(cells.user_places, conv.stack) or ()) for conv in evidence.convs]

    device = None if evidence.on_host or evidence.gpu is None else evidence.gpu.ordinal
    holders = None
    if evidence.on_host or device is not None:
        holders = attempt(arrays.find_holders, host, device, request, failure.error, earlier)
    growing = attempt(cells.names_that_a_loop_fills, link) or set()
    return replace(
        evidence,
        convs=matching.failing_first(convs),
        history=None if device is None else attempt(memory_record.history_up_to, host, evidence, device),
        holders=tuple(replace(holder, grows=holder.name in growing) for holder in holders or ()),
        failed_results=(attempt(arrays.find_failed_results, host, evidence.call or "") if in_jax else None) or (),
    )


def of_mismatch(host: Host, found: Mismatch) -> Evidence:
    """No reading of the machine has a bearing on a conv's shapes, so none is taken."""
    found = replace(found, stack=UserCode(host).user_places(found.stack))
    framework: Framework = "torch" if found.library.startswith("torch") else "jax"
    return Evidence("live", framework, place=next(iter(found.stack), None), mismatch=found)


def of_failed_import(host: Host, error: BaseException) -> Evidence | None:
    """For an error while a framework is imported. Parts that do not go together can raise any kind."""
    loading = (f.f_globals.get("__name__") for f, _ in exceptions.frames(error) if f.f_code.co_name == "<module>")
    if not {"jax", "torch", "tensorflow"}.intersection(loading):
        return None
    said = read_log("".join(traceback.format_exception(error)))
    found = replace(of_setup(host), origin="live", framework=said.framework, messages=said.messages)
    return replace(found, endings=said.endings)


def of_setup(host: Host) -> Evidence:
    """Reads the installation and the memory. It neither starts JAX nor takes GPU memory."""
    found = install.read_install(host.env_at_start)
    return replace(_readings(host), origin="check", jax_version=found.packages.get("jax"), install=found)


def with_trial(evidence: Evidence) -> tuple[Evidence, str]:
    """Runs the test conv in a child process. Also returns its log, if something was wrong."""
    try:
        outcome, run = trial.run_trial(evidence.gpus)
    except OSError as error:
        outcome, run = Trial("skipped", f"Skipped: no child process could be run ({error})."), None
    if run is None or evidence.install is None:
        return replace(evidence, trial=outcome), ""
    seen = replace(
        evidence.install,
        # What this process has loaded already, through PyTorch perhaps, is what JAX will get here.
        cudnn_loaded=evidence.install.cudnn_loaded or install.loaded_cudnn(run.facts.get("maps", "")),
        cudnn_built=run.cudnn_built or evidence.install.cudnn_built,
    )
    log = "" if outcome.outcome == "passed" and (outcome.platform == "gpu" or not seen.gpu_count) else run.log
    return replace(evidence, trial=outcome, install=seen, messages=read_log(log).messages), log


def around_call(host: Host, arguments: Collection[str]) -> Evidence:
    """The set-up, and the arrays that the notebook holds besides a call's arguments."""
    evidence = of_setup(host)
    holders = attempt(arrays.find_holders, host, evidence.gpu.ordinal) if evidence.gpu else None
    return replace(evidence, holders=tuple(holder for holder in holders or () if holder.name not in arguments))


def of_warnings(host: Host, log: str) -> Evidence:
    """Reads the warnings of a cell that passed. Any failure in its log is one that it got over."""
    said = read_log(log, is_live=True)
    recent = (attempt(program.recent_convs) if said.convs else None) or []
    convs = UserCode(host).with_user_places(replace(matching.with_origin(c, recent), failed=None) for c in said.convs)
    messages = tuple(message for message in said.messages if message.means(Caution, Detail))
    return Evidence(origin="warning", framework=said.framework, messages=messages, convs=convs)


def of_cpu_start(host: Host, log: str) -> Evidence | None:
    """None unless JAX has started on the CPU, unasked, on a machine with a GPU."""
    asked_for = sys.modules["jax"].config.jax_platforms or os.environ.get("JAX_PLATFORM_NAME", "")
    by_choice = asked_for.startswith("cpu") or os.environ.get(settings.VISIBLE_DEVICES) in ("", "-1")
    if by_choice or "cuda" in frameworks.jax_clients():
        return None
    evidence = of_setup(host)
    return (
        replace(evidence, messages=read_log(log).messages) if evidence.install and evidence.install.gpu_count else None
    )


def _with_picture(evidence: Evidence, host: Host, error: BaseException) -> Evidence:
    """Adds the failed call's memory plan. One of JAX's own functions, called outside a jit, gets none."""
    from convmagic.steps.call import failed_call  # late, since these import JAX
    from convmagic.steps.planner import Planner

    if (call := failed_call(error)) is None or call.is_jaxs_own:
        return evidence
    plan = Planner(call).picture(evidence)
    plan = replace(plan, available=evidence.reading(Detail.BUDGET) or plan.available)
    could_fit = hooks.can_fit() and sum(value.bytes for value in call.program.outputs) < (plan.available or math.inf)
    return replace(evidence, plan=UserCode(host).placed_plan(plan), step=call.name if could_fit else None)


def _readings(host: Host) -> Evidence:
    return replace(
        gpus.read_memory(),
        time=datetime.now().astimezone().isoformat(timespec="seconds"),
        site=system.site(),
        assignments=attempt(UserCode(host).assignments) or (),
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


def watch_report(host: Host) -> Report:
    """Reads the memory and its history, for --watch. It starts no framework, and takes no GPU memory."""
    evidence = replace(_readings(host), origin="watch")
    history = attempt(memory_record.fullest_history, host, evidence.gpus)
    gpu = history.gpu if history else evidence.gpu.ordinal if evidence.gpu else None
    holders = None if gpu is None else attempt(arrays.find_holders, host, gpu)
    framework = history.framework if history else "jax"
    evidence = replace(evidence, framework=framework, history=history, holders=holders or ())
    return Report(evidence, notes=evidence.gaps, all_clear=checklist.summary(evidence))


def current_history(host: Host, evidence: Evidence) -> History | None:
    """The history for a live card's plot, which moves on only under --watch. Any thread may call this often."""
    return memory_record.fullest_history(host) if evidence.origin == "watch" else evidence.history
