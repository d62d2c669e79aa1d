"""The card's section for the set-up check."""

from convmagic.model.report import Check
from convmagic.model.units import plural
from convmagic.views.markup import Html, tag

MARKS = {"passed": "✓", "failed": "✗", "skipped": "–", "running": "…"}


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
