"""The report for a terminal, and for front ends that show no HTML."""

import re
import textwrap

from convmagic.model.evidence import Evidence
from convmagic.model.fix import Status, shell_lines
from convmagic.model.memory_parts import devices_at_failure
from convmagic.model.report import Report
from convmagic.model.units import plural, size
from convmagic.shapes.view import is_only_of_shapes, mismatch_lines
from convmagic.views import convs
from convmagic.views.card import MARKS, origin_note
from convmagic.views.fixes import commands, cost_note, magic_form
from convmagic.views.memory import moment
from convmagic.views.plan import plan_lines


def printable(text: str) -> str:
    """Replaces control characters, with which a log or a process name could control the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)


def report_text(report: Report, for_shell: bool = False) -> str:
    evidence = report.evidence
    lines = [f"convmagic: {report.label}", report.summary]
    if note := origin_note(evidence):
        lines.append(f"({note}.)")
    for finding in report.findings:
        if finding is not report.findings[0]:
            lines.append(f"Also: {finding.summary}")
        if finding.alternatives:
            lines.append(f"It could {'also ' if finding.cause else ''}be {' or '.join(finding.alternatives)}.")
        if finding.how_to_tell:
            lines.append(f"How to tell: {finding.how_to_tell}")
        lines += [f"  - {fact}" for fact in finding.evidence]
    lines += report.notes
    lines += mismatch_lines(evidence.mismatch)
    lines += _fixes(report, for_shell)
    if report.checks:
        rows = (f"  {MARKS[check.state]} {check.title}: {check.detail}" for check in report.checks)
        lines += ["", *(row.replace("\n", "\n    ") for row in rows)]
    if evidence.plan:
        lines += ["", *plan_lines(evidence.plan, not evidence.launch)]
        lines += ["Alive at the peak"] * bool(evidence.plan.peak)
        lines += [
            f"  {size(row.bytes):>10}  {row.name}{f' ({row.source})' * bool(row.source)}" for row in evidence.plan.peak
        ]
    lines += _convs(evidence) + (_memory(evidence) if report.shows_memory and not is_only_of_shapes(report) else [])
    return printable("\n".join(lines))


def status_text(status: Status) -> str:
    lines = [f"convmagic: {status.headline}", *status.details]
    if status.lines:
        lines.append(textwrap.indent(status.lines, "    "))
    lines += commands(status)
    return printable("\n".join(lines))


def _fixes(report: Report, for_shell: bool) -> list[str]:
    lines = ["", "What to do"] if report.fixes else []
    for number, fix in enumerate(report.fixes, 1):
        magic = f"  ({magic_form(fix)})" if fix.automatic and report.evidence.has_buttons and not for_shell else ""
        lines += [f"  {number}. {fix.title}{magic}", f"     {fix.change} {cost_note(fix)}".rstrip()]
        lines += [f"     {warning}" for warning in fix.warnings]
        is_setting = for_shell and fix.env and not report.evidence.launch
        if by_hand := shell_lines(fix.env, report.evidence.on_windows) if is_setting else fix.lines:
            lines.append(textwrap.indent(by_hand, " " * 9))
    return lines


def _convs(evidence: Evidence) -> list[str]:
    if not evidence.convs or (evidence.plan and not evidence.convs[0].failed):
        return []
    heading, shown, folded = convs.split(evidence.convs, evidence.origin)
    lines = ["", heading]
    for conv in shown:
        where = [conv.layer, convs.KINDS[conv.kind], *map(str, conv.stack[:1])]
        lines.append("  " + ", ".join(filter(None, where)))
        for operator, tensor in zip((" ", "*", "="), conv.tensors, strict=True):
            axes = ", ".join(filter(None, convs.axis_names(tensor)))
            shape = f"{tensor.shape} ({axes}) {size(tensor.shape.bytes)}" if tensor.shape else "not in the log"
            lines.append(f"  {operator} {tensor.role}: {shape}")
        lines.append("    " + ", ".join(convs.window(conv)))
    return lines + ([f"  {convs.folded_count(shown, folded)}"] if folded else [])


def _memory(evidence: Evidence) -> list[str]:
    lines = []
    for device in devices_at_failure(evidence):
        lines += [
            "",
            f"{device.title}, {size(device.total)}, at the {moment(evidence)}",
        ]
        lines += [f"  {size(part.bytes):>10}  {part.name}" for part in device.parts]
    if evidence.holders:
        lines += ["", "Largest arrays"]
        lines += [f"  {size(h.bytes):>10}  {h.name}: {plural(h.count, 'array')}" for h in evidence.holders]
    return lines
