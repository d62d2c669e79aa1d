"""The page of `convmagic run --html`. It has no script, and needs no network."""

from collections.abc import Sequence

from convmagic.model.history import RAM, History
from convmagic.model.plan import Fitting
from convmagic.model.report import Report
from convmagic.model.units import duration, size
from convmagic.views.card import saved_card
from convmagic.views.history import history_plot
from convmagic.views.markup import Html, tag
from convmagic.views.plan import peak_table, picture

_STYLE = ":root{color-scheme:light dark}body{max-width:820px;margin:24px auto;padding:0 12px;font-family:system-ui}"
_NOTHING_FROM_OUTSIDE = "default-src 'none'; style-src 'unsafe-inline'"


def page(program: str, report: Report, histories: Sequence[History], fitted: Sequence[Fitting]) -> str:
    title = f"convmagic run {program}"
    head = tag(
        "head",
        Html(f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_NOTHING_FROM_OUTSIDE}">'),
        Html('<meta name="viewport" content="width=device-width">'),
        tag("title", title),
        tag("style", Html(_STYLE)),
    )
    memory = tag("div.card.ok", [_over_time(history) for history in histories if history.samples])
    body = tag(
        "body",
        tag("h1", title, style="font-size:20px"),
        Html(saved_card(report)),
        memory if any(history.samples for history in histories) else None,
        map(_fitted, fitted),
    )
    return f"<!doctype html><!-- convmagic -->{tag('html', head, body, lang='en')}"


def _over_time(history: History) -> Html:
    where = "RAM of its largest process" if history.gpu == RAM else f"GPU {history.gpu}"
    peak, length = max(sample.high for sample in history.samples), history.samples[-1].time - history.samples[0].time
    aside = tag("span.aside", f" {where}: at most {size(peak)} in {duration(length)}")
    return tag("section", tag("h4", "Memory over the run", aside), history_plot(history, tall=True))


def _fitted(fitting: Fitting) -> Html:
    """Draws a call before and after. Each has its own scale, or the second would be a flat line."""
    sections = (
        tag("section", tag("h4", title, tag("span.aside", f" {size(plan.planned)}")), picture(plan), fold)
        for title, plan in (("Before, as written", fitting.before), ("After, fitted", fitting.after))
        for fold in [tag("details", tag("summary", "What is alive at the peak"), peak_table(plan))]
    )
    return tag("div.card.ok", tag("section.head", tag("p.summary", tag("b", fitting.line))), sections)
