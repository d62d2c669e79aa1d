"""The card's sections for a call: its plan, and its table of convs."""

import os
from dataclasses import replace

from convmagic.model.evidence import Conv, Plan, Share
from convmagic.model.plan import NO_BATCH
from convmagic.model.units import plural, size
from convmagic.views.convs import KINDS
from convmagic.views.markup import Html, join, tag

_MOST_ROWS = 400
_OPEN_ROWS = 5
_HEIGHT = 96


def plan_lines(plan: Plan, in_notebook: bool) -> list[str]:
    lines = []
    if batch := plan.batch:
        if batch.largest:
            each = (
                f" ({batch.largest // batch.devices:,} on each of {batch.devices} devices)" if batch.devices > 1 else ""
            )
            lines.append(f"The largest batch that fits is {batch.largest:,}{each}.")
        elif batch.largest_image:
            lines.append(f"At a batch of 1, the largest input that fits is {'×'.join(map(str, batch.largest_image))}.")
        if batch.note:
            lines.append(batch.note)
        lines.append(
            f"The batch of {batch.size:,} is axis {batch.axis} of {', '.join(batch.names)}."
            + " If not, give --batch NAME:AXIS." * in_notebook
        )
    elif in_notebook and NO_BATCH in plan.caveats:
        lines.append("To name the batch, give --batch NAME:AXIS.")
    if plan.planned and plan.need and plan.planned < plan.need:
        lead = "The estimate is" if plan.estimate else "XLA plans"
        lines.append(f"{lead} {size(plan.planned)}; the rest of the {size(plan.need)} is room for scratch space.")
    if plan.held > (plan.available or 0) / 50:
        lines.append(f"Other arrays hold {size(plan.held)}.")
    if plan.donation_saving:
        lines.append(f"Donating the arguments that the call replaces would save {size(plan.donation_saving)}.")
    return [*lines, *plan.caveats]


def plan_section(plan: Plan | None, in_notebook: bool) -> Html | None:
    if plan is None:
        return None
    lines = [tag("p.aside" if at else "p", line) for at, line in enumerate(plan_lines(plan, in_notebook))]
    title = tag("h4", "The step's memory", tag("span.aside", " an estimate" if plan.estimate else " on one device"))
    return tag("section", title, picture(plan), peak_table(plan), lines)


def picture(plan: Plan) -> Html | None:
    """Draws the step's memory as bars, since an untrusted notebook loses SVG."""
    if not plan.curve:
        return None
    limit = plan.available if plan.available and plan.available < 4 * max(plan.curve) else None
    top, turn = max(*plan.curve, limit or 0, 1), len(plan.curve) if plan.turn is None else plan.turn

    def bar(at: int, used: int) -> Html:
        over = max(used - (limit or used), 0) * _HEIGHT // top
        style = f"display:inline-block;vertical-align:bottom;box-sizing:content-box;width:{100 / len(plan.curve):.3f}%;"
        style += f"height:{used * _HEIGHT // top - over}px;border-top:{over}px solid #d9534f;"
        now = plan.moments[at] if plan.moments else Share("", used)
        where = now.source and replace(now.source, file=os.path.basename(now.source.file))
        said = " · ".join(filter(None, [size(used), now.name, *((str(where), where.code) if where else ())]))
        return tag("span", style=style + f"background-color:{'#3b62e0' if at < turn else '#9db4f5'}", title=said)

    said = f"The step's memory peaks at {size(max(plan.curve))}" + (f", against {size(limit)}" if limit else "")
    line = tag("div.limit", style=f"bottom:{limit * _HEIGHT // top}px") if limit else None
    passes = [
        tag("span", "forward pass", style=f"display:inline-block;min-width:7em;width:{turn * 100 // len(plan.curve)}%"),
        "backward pass",
    ]
    return join(
        tag("p.limit-key", f"{size(limit)} available") if limit else None,  # on the line, bars could cover it
        tag(
            "div.picture",
            [bar(*point) for point in enumerate(plan.curve)],
            line,
            role="img",
            aria_label=said,
            style="white-space:nowrap;line-height:0",
        ),
        tag("p.aside.passes", passes) if plan.turn is not None else None,
    )


def peak_table(plan: Plan) -> Html | None:
    if not plan.peak:
        return None
    largest = plan.peak[0].bytes
    rows = [_row(share, largest) for share in plan.peak]
    head, rest = tag("tr", tag("th", f"Alive at the peak: {size(plan.planned)}", colspan="3")), rows[_OPEN_ROWS:]
    lines = [_row(share, max(largest, plan.lines[0].bytes)) for share in plan.lines]
    return join(
        tag("table.amounts", head, rows[:_OPEN_ROWS]),
        tag("details", tag("summary", f"{len(rest)} more"), tag("table.amounts", rest)) if rest else None,
        tag("details", tag("summary", "By line of code"), tag("table.amounts", lines)) if lines else None,
    )


def _row(share: Share, largest: int) -> Html:
    def named(share: Share) -> Html:
        place = share.source
        source = tag("span.aside", f" {place} ", tag("code", place.code) if place.code else None) if place else None
        return join(share.name, source)

    parts = [tag("li", f"{size(part.bytes)}: ", named(part)) for part in share.parts]
    name = tag("details", tag("summary", share.name), tag("ul", parts)) if parts else named(share)
    return tag(
        "tr",
        tag("td", name),
        tag("td.gauge", tag("span", style=f"width:{min(share.bytes * 100 // max(largest, 1), 100)}%")),
        tag("td.number", size(share.bytes)),
        style="vertical-align:baseline",
    )


def conv_table(convs: tuple[Conv, ...], live: bool) -> Html | None:
    if not convs:
        return None
    titles = ("layer", "kind", "bytes", "FLOPs", "operands", "result")
    head = [tag("th", tag("button.small", title, type="button", data_sort=True) if live else title) for title in titles]
    rows = [
        tag(
            "tr",
            tag("td", conv.layer or "–"),
            tag(
                "td",
                KINDS[conv.kind] + (f" × {conv.repeats}" if conv.repeats > 1 else ""),
                " ",
                tag("span.badge", "fails") if conv.failed else None,
            ),
            tag("td.number", size(conv.bytes), data_value=str(conv.bytes)),
            tag("td.number", flops(conv.flops or 0), data_value=str(conv.flops or 0)),
            tag("td", tag("code", " ∗ ".join(map(str, conv.operands or ())))),
            tag("td", tag("code", str(conv.result))),
        )
        for conv in convs[:_MOST_ROWS]
    ]
    total = flops(sum(conv.flops or 0 for conv in convs))
    cut = f", the first {_MOST_ROWS} shown" if len(convs) > _MOST_ROWS else ""
    table = tag("table.amounts", tag("thead", tag("tr", head)), tag("tbody", rows))
    summary = tag("summary", f"All {plural(len(convs), 'conv')}: {total}FLOPs{cut}")
    return tag("section", tag("details", summary, tag("div.conv-table", table, tabindex="0")))


def flops(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 6)
    return f"{count / 1000**power:.3g} {' kMGTPE'[power].strip()}"
