"""The card's fixes, and its line that says how applying one went."""

from convmagic.model.fix import Fix
from convmagic.model.report import Report
from convmagic.model.status import Status
from convmagic.views.markup import Html, join, tag

_MOST_OPEN = 2


def magic_form(fix: Fix) -> str:
    return f"%convcheck --fix {fix.id}"


def cost_note(fix: Fix) -> str:
    return fix.cost if fix.cheap or not fix.cost else f"Cost: {fix.cost}"


def fix_section(report: Report, live: bool) -> Html | None:
    here = report.evidence.here
    rows = [_fix(fix, at == 0, live, here) for at, fix in enumerate(report.fixes)]
    if not rows:
        return None
    rest = rows[_MOST_OPEN:]
    more = f"{len(rest)} more {'fix' if len(rest) == 1 else 'fixes'}"
    return tag(
        "section.fixes",
        tag("h4", "What to do"),
        rows[:_MOST_OPEN],
        tag("details", tag("summary", more), rest) if rest else None,
    )


def status_box(status: Status | None) -> Html:
    if status is None:
        return Html("")
    restart = "Only once JAX has started does it restart, and lose the variables. " * status.undo_restarts
    undo = join(
        tag("button", "Restart and undo" if status.undo_restarts else "Undo", type="button", data_action="undo"),
        " ",
        tag("span.aside", f"{restart}Or run ", tag("code", "%convcheck --undo")),
    )
    return tag(
        f"div.status.{status.tone}",
        tag("p", tag("b", status.headline)),
        [tag("p", detail) for detail in status.details],
        _snippet(status.lines, live=True) if status.lines else None,
        tag("p.action", undo) if status.can_undo else None,
    )


def _fix(fix: Fix, first: bool, live: bool, here: bool) -> Html:
    button = live and fix.automatic
    action = tag("b", fix.title)
    if button:
        action = tag("button.primary" if first else "button", fix.title, type="button", data_action=f"fix:{fix.id}")
    lost = tag("span.aside", " Variables are lost.") if fix.restart and here else None
    magic = tag(
        "p.aside",
        "Run ",
        tag("code", magic_form(fix)),
        " to apply it." if not button else " instead of clicking.",
    )
    purpose = "To make it permanent, put" if here else "Put"
    by_hand = join(
        magic if fix.automatic and here else None,
        tag("p.aside", f"{purpose} this in the first cell, before the GPU is used:") if fix.env else None,
        _snippet(fix.lines, live) if fix.lines else None,
    )
    return tag(
        "div.fix",
        tag("p.action", action, lost),
        tag("p", fix.change, " ", tag("span.aside", cost_note(fix))),
        [tag("p.warning", warning) for warning in fix.warnings],
        tag("details.by-hand", tag("summary", _setting(fix) or "As code"), by_hand) if button else by_hand,
    )


def _setting(fix: Fix) -> Html:
    return join(tag("code", f"unset {name}" if value is None else f"{name}={value}") for name, value in fix.env.items())


def _snippet(lines: str, live: bool) -> Html:
    copy = tag("button.small", "Copy", type="button", data_copy=True) if live else None
    return tag("div.snippet", tag("pre", lines), copy)
