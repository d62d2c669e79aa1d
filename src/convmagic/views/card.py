"""The whole card. The live one and the saved one differ only in buttons and slots."""

from convmagic.logs.excerpt import fold_repeats
from convmagic.logs.records import match_prefix
from convmagic.model.evidence import Evidence
from convmagic.model.fix import Status
from convmagic.model.report import Check, Finding, Report
from convmagic.model.units import plural
from convmagic.shapes.view import is_only_of_shapes, mismatch_section
from convmagic.views.convs import conv_section
from convmagic.views.fixes import fix_section, status_box
from convmagic.views.markup import Html, asset, join, tag
from convmagic.views.memory import memory_section
from convmagic.views.plan import conv_table, plan_section

# MathJax would otherwise typeset what stands between two dollar signs in a log.
_ROOT_CLASSES = "cm-card tex2jax_ignore mathjax_ignore"
MARKS = {"passed": "✓", "failed": "✗", "skipped": "–", "running": "…"}


def origin_note(evidence: Evidence) -> str | None:
    if evidence.origin == "recording":
        gpu = evidence.gpu.name if evidence.gpu else "another machine"
        return f"A recording from an {gpu} with JAX {evidence.jax_version}, not this machine"
    if evidence.origin == "crash":
        return "From what this notebook's previous kernel left when it died"
    if evidence.origin == "log" and evidence.launch:
        return "From the command's output"
    return "From the log alone, with no readings from this machine" if evidence.origin == "log" else None


def saved_card(
    report: Report, twin_id: str = "", has_cells: bool = False, note: str | None = None, status: Status | None = None
) -> str:
    """The card that a notebook saves, which needs no kernel. The live card, its twin, hides it by `twin_id`."""
    if note is None and report.evidence.has_buttons and any(fix.automatic for fix in report.fixes):
        when = f" of {report.evidence.time[:16].replace('T', ' ')}" if report.evidence.time else ""
        said = tag("p.aside", f"This is a record{when}. Its commands work only in the kernel that showed it.")
    else:
        said = tag("p.warning", note) if note else Html("")
    return _styled(_card(report, has_cells, status_box(status, live=False), False, f"cm-saved {twin_id}", said))


def saved_status(status: Status, twin_id: str) -> str:
    return _styled(tag("div", status_box(status, live=False), class_=f"{_ROOT_CLASSES} cm-bare cm-saved {twin_id}"))


def one_line(report: Report) -> str:
    line = tag("summary", f"convmagic: {report.summary}", style="cursor:pointer;opacity:0.8;font-size:12.5px")
    return tag("details", line, Html(saved_card(report)), class_="cm-quiet tex2jax_ignore mathjax_ignore")


def live_card(report: Report | None, has_cells: bool = False) -> str:
    """The widget's HTML. Without a report it shows only a status."""
    slots = join(
        tag("div", data_slot="status", role="status", tabindex="-1"), tag("div", data_slot="unsaved", tabindex="-1")
    )
    return _card(report, has_cells, slots, True) if report else tag("div", slots, class_=f"{_ROOT_CLASSES} cm-bare")


def log_fold(title: str, log: str, live: bool = False) -> Html:
    """The folded log. A live card leaves it to card.js, or the widget's saved state would hold it twice."""
    lines = plural(log.rstrip("\n").count("\n") + 1, "line")
    return tag(
        "details.log",
        tag("summary", title, tag("span.aside", f" · {lines}")),
        tag("p", tag("button.small", "Download", type="button", data_download="log")) if live else None,
        tag("pre", None if live else fold_repeats(log), tabindex="0", style="max-height:24em;overflow:auto"),
    )


def _styled(card: Html) -> str:
    return f"<style>{asset('card.css')}</style>{card}"


def _card(
    report: Report, has_cells: bool, status: Html, live: bool, extra_class: str = "", note: Html | None = None
) -> Html:
    evidence = report.evidence
    tone = "warning-only" if report.findings and report.findings[0].mild else report.status
    only_shapes = is_only_of_shapes(report)
    drawn = tuple(conv for conv in evidence.convs if conv.failed or not evidence.plan)
    return tag(
        "div",
        _header(report, note),
        status,
        mismatch_section(evidence.mismatch),
        fix_section(report, has_cells, live),
        checklist_section(report.checks),
        None if only_shapes else plan_section(evidence.plan, not evidence.launch),
        conv_section(drawn, evidence.origin),
        conv_table(evidence.convs, live) if evidence.plan else None,
        tag("div", memory_section(evidence), data_slot="memory") if report.shows_memory and not only_shapes else None,
        tag("section", tag("button.small", "Stop watching", type="button", data_stop=True))
        if live and evidence.origin == "watch"
        else None,
        _footer(report, live),
        class_=f"{_ROOT_CLASSES} cm-{tone} {extra_class}".strip(),
        role="group",
        aria_label="convmagic diagnosis",
    )


def _footer(report: Report, live: bool) -> Html | None:
    title = "Log and traceback" if report.evidence.origin == "live" else "Log"
    parts = [
        _facts(report.findings[0]) if report.fixes else None,
        log_fold(title, report.log, live) if report.log else None,
        tag("p", tag("button.small", "Download a bug report", type="button", data_download="bug-report"))
        if live and report.findings
        else None,
    ]
    return tag("section.foot", tag("div.folds", parts)) if any(parts) else None


def _facts(finding: Finding, is_open: bool = False) -> Html | None:
    facts = [tag("li", fact) for fact in finding.evidence]
    return tag("details", tag("summary", "Evidence"), tag("ul", facts), open=is_open) if facts else None


def _header(report: Report, note: Html | None) -> Html:
    finding = report.findings[0] if report.findings else None
    causes = " or ".join([report.cause, *finding.alternatives]) if finding and report.cause else report.label
    plan, place = report.evidence.plan, report.evidence.place
    where = origin_note(report.evidence) or str(place or (plan.call if plan else ""))
    notes = [tag("p.warning", text) for text in report.notes]
    details = join(notes)
    if finding:
        details = join(
            tag("p", tag("b", "How to tell: "), finding.how_to_tell) if finding.how_to_tell else None,
            None if report.checks else [tag("p", tag("b", "Also: "), other.summary) for other in report.findings[1:]],
            notes,
            None if report.fixes else _facts(finding, is_open=True),
        )
    return tag(
        "section.head",
        tag("p.eyebrow", tag("span.cause", causes), " ", tag("span.aside", where), " ", tag("span.brand", "convmagic")),
        tag("p.summary", tag("b", report.summary)),
        details,
        note,
    )


def xla_output(log: str) -> str:
    messages = [line.partition("] ")[2] for line in log.splitlines() if match_prefix(line)]
    latest = messages[-1] if messages else ""
    return tag(
        "details",
        tag(
            "summary",
            f"XLA logged {plural(len(messages), 'message')}: {latest[:200]}",
            style="cursor:pointer;opacity:0.75;white-space:nowrap;overflow:hidden;text-overflow:ellipsis",
        ),
        tag("pre", fold_repeats(log), tabindex="0", style="max-height:24em;overflow:auto;white-space:pre-wrap"),
        class_="cm-xla-log tex2jax_ignore mathjax_ignore",
        style="font-size:12px",
    )


def checklist_section(checks: tuple[Check, ...]) -> Html | None:
    if not checks:
        return None
    passed = [check for check in checks if check.state == "passed"]
    # One line for all that was skipped for the same reason.
    rest: dict[tuple[str, str], list[str]] = {}
    for check in sorted(checks, key=lambda check: check.state != "failed"):
        if check.state != "passed":
            rest.setdefault((check.state, check.detail), []).append(check.title)
    return tag(
        "section.checks",
        [_check(Check(", ".join(titles), *key)) for key, titles in rest.items()],
        tag("details", tag("summary", f"{plural(len(passed), 'check')} passed"), map(_check, passed))
        if passed
        else None,
    )


def _check(check: Check) -> Html:
    mark = tag("span.mark", MARKS[check.state], role="img", aria_label=check.state)
    return tag(f"p.check.{check.state}", mark, " ", tag("span", tag("b", check.title), " ", check.detail))
