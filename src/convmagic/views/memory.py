"""The card's memory section."""

from convmagic.model.evidence import Evidence, Holder
from convmagic.model.memory_parts import Device, Part, devices_at_failure
from convmagic.model.messages import HostFull, PoolFull
from convmagic.model.units import plural, size
from convmagic.views.markup import Html, join, tag

# Inline, so that the bars survive in an untrusted notebook, which loses its style sheet.
_COLOURS = {
    "process": "#e8833a",
    "unattributed": "#c9a227",
    "driver": "#6b7280",
    "context": "#14a3a3",
    "jax-in-use": "#3b62e0",
    "jax-idle": "#9db4f5",
    "kernel": "#3b62e0",
    "torch-in-use": "#b83d9b",
    "torch-cache": "#e7a6d8",
    "free": "transparent",
}


def memory_section(
    evidence: Evidence, now: list[Device] | None = None, holders: tuple[Holder, ...] | None = None
) -> Html:
    """Memory at the failure and, on a live card, now."""
    then = devices_at_failure(evidence)
    if not then:
        return Html("")
    failed = "host" if evidence.on_host else f"gpu{evidence.gpu.ordinal}" if evidence.gpu else None
    imagined = evidence.plan and evidence.plan.imagined  # then this machine's readings are of another GPU
    current = {} if imagined else {device.key: device for device in now or ()}
    moment = "check" if evidence.origin == "check" else "failure"
    refused = evidence.signal(PoolFull, HostFull)
    request = refused.size if refused else evidence.plan.need if evidence.plan else None
    shown = [
        _device(
            device,
            current.get(device.key),
            moment,
            device.key == failed and len(then) > 1,
            request if device.key == failed else None,
        )
        for device in then
    ]
    when = f" at {evidence.time[11:19]}" if evidence.time else ""
    arrays = _arrays(f"Largest arrays at the {moment}", evidence.holders)
    if holders is not None and _amounts(holders) != _amounts(evidence.holders):
        arrays = join(arrays, _arrays("Largest arrays now", holders))
    return tag("section", tag("h4", "Memory", tag("span.aside", f" {moment}{when}")), shown, arrays)


def _amounts(holders: tuple[Holder, ...]) -> list[tuple[str, int]]:
    return [(holder.name, holder.bytes) for holder in holders]


def _device(then: Device, now: Device | None, moment: str, failed: bool, request: int | None) -> Html:
    readings = [(f"At {moment}", then), *([("Now", now)] if now else [])]
    amounts = [{part.name: part.bytes for part in device.parts} for _, device in readings]
    parts = {part.name: part for _, device in readings for part in device.parts}
    order = list(_COLOURS)
    rows = [
        tag(
            "tr",
            tag(
                "td",
                tag("span.swatch", Html("&nbsp;"), style=_paint(part, "display:inline-block;width:10px")),
                " ",
                part.name,
            ),
            [tag("td.number", size(amount[part.name]) if part.name in amount else "–") for amount in amounts],
            data_part=part.key,
        )
        for part in sorted(parts.values(), key=lambda part: order.index(part.key))
    ]
    total = f" {size(then.total)}" if then.total else " The driver gave no reading."
    return tag(
        "div.device",
        tag(
            "p.device-name",
            tag("b", then.title),
            tag("span.aside", total),
            " ",
            tag("span.badge", "failed") if failed else None,
        ),
        [_bar(label, device, device is now) for label, device in readings if device.total and device.parts],
        _request(request, then.total) if request and then.total else None,
        tag(
            "table.amounts",
            tag("tr", tag("th"), [tag("th.number", label) for label, _ in readings]) if now else None,
            rows,
        ),
    )


def _bar(label: str, device: Device, live: bool) -> Html:
    order = list(_COLOURS)
    segments = [
        tag(
            "span",
            Html("&nbsp;"),
            style=_paint(part, f"display:inline-block;width:{part.bytes * 10_000 // (device.total or 1) / 100}%"),
            title=f"{part.name}: {size(part.bytes)}",
        )
        for part in sorted(device.parts, key=lambda part: order.index(part.key))
        if part.bytes
    ]
    description = ", ".join(f"{part.name} {size(part.bytes)}" for part in device.parts)
    return tag(
        "div.reading.now" if live else "div.reading",
        tag("span.aside", label),
        tag("div.bar", segments, role="img", aria_label=f"{label}: {description}", style="white-space:nowrap"),
    )


def _request(request: int, total: int) -> Html:
    width = f"display:inline-block;min-width:2px;width:{min(request / total, 1):.2%};background-color:#d9534f"
    bar = tag("div.bar", tag("span", Html("&nbsp;"), style=width), role="img", aria_label="Its share of the whole")
    scale = "to the same scale" if request <= total else "which is more than the whole"
    said = tag("p.aside", f"The red bar is the {size(request)} that did not fit, {scale}.")
    return join(tag("div.reading", tag("span.aside", "Wanted"), bar), said)


def _paint(part: Part, style: str) -> str:
    return f"{style};background-color:{_COLOURS[part.key]}"


def _arrays(title: str, holders: tuple[Holder, ...]) -> Html | None:
    if not holders:
        return None
    rows = [
        tag(
            "tr",
            tag("td", tag("code", holder.name) if holder.kind == "variable" else holder.name),
            tag("td.number", plural(holder.count, "array")),
            tag("td.number", size(holder.bytes)),
        )
        for holder in holders
    ]
    return tag("table.amounts.arrays", tag("tr", tag("th", title, colspan="3")), rows)
