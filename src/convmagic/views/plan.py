"""The card's sections for a call: its plan, and its table of convs."""

from convmagic.model.evidence import Conv, Plan, Share
from convmagic.model.units import plural, size
from convmagic.views.convs import KINDS
from convmagic.views.markup import Html, tag

_MOST_ROWS = 400


def plan_lines(plan: Plan) -> list[str]:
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
            f"The batch of {batch.size:,} is axis {batch.axis} of {', '.join(batch.names)}. "
            "If not, give --batch NAME:AXIS."
        )
    if plan.planned and plan.need and plan.planned < plan.need:
        lines.append(f"XLA plans {size(plan.planned)}; the rest of the {size(plan.need)} is room for scratch space.")
    if plan.held > (plan.available or 0) / 50:
        lines.append(f"The notebook's other arrays hold {size(plan.held)}.")
    if plan.donation_saving:
        lines.append(
            f"Donating the arguments that the call replaces (donate_argnums) would save {size(plan.donation_saving)}."
        )
    return [*lines, *plan.caveats]


def plan_shares(plan: Plan) -> list[tuple[str, tuple[Share, ...]]]:
    tables = (("Arguments", plan.shares), ("Largest activations, by layer", plan.activations))
    return [(title, shares) for title, shares in tables if shares]


def plan_section(plan: Plan | None) -> Html | None:
    if plan is None:
        return None
    largest = max((share.bytes for share in (*plan.shares, *plan.activations)), default=0)
    return tag(
        "section",
        tag("h4", "The plan"),
        [tag("p.aside" if at else "p", line) for at, line in enumerate(plan_lines(plan))],
        [_shares(title, shares, largest) for title, shares in plan_shares(plan)],
    )


def _shares(title: str, shares: tuple[Share, ...], largest: int) -> Html:
    rows = [
        tag(
            "tr",
            tag("td", share.name),
            tag("td.gauge", tag("span", style=f"width:{share.bytes * 100 // max(largest, 1)}%")),
            tag("td.number", size(share.bytes)),
        )
        for share in shares
    ]
    return tag("table.amounts", tag("tr", tag("th", title, colspan="3")), rows)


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
