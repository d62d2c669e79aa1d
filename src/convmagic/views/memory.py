"""The card's memory section."""

from convmagic.model.evidence import Evidence, Holder
from convmagic.model.memory_parts import Device, MemoryPart, devices_at_failure
from convmagic.model.messages import HostFull, PoolFull
from convmagic.model.units import plural, size
from convmagic.views.history import history_plot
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
_IN_THE_LEGEND = 2
Readings = list[tuple[str, Device]]  # each with its moment


def moment(evidence: Evidence) -> str:
    """The word for when the readings were taken."""
    return "check" if evidence.origin in ("check", "watch") else "failure"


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
    then_name, watching = moment(evidence), evidence.origin == "watch"
    refused = evidence.message(PoolFull, HostFull)
    request = refused.size if refused else evidence.plan.need if evidence.plan else None
    readings = {device.key: [(f"At {then_name}", device)] for device in then}
    for key in readings.keys() & current.keys():
        readings[key].append(("Now", current[key]))
    main = next((device for device in then if device.key == failed), then[0])
    others = [device for device in then if device is not main]
    # This legend stands under the Now bar's.
    dated = tag("span.key", f"At {then_name}: ") if main.key in current and not watching else None
    when = f" · {then_name} at {evidence.time[11:19]}" if evidence.time else ""
    arrays = _arrays(f"Largest arrays at the {then_name}", evidence.holders)
    if holders is not None and _amounts(holders) != _amounts(evidence.holders):
        arrays = join(arrays, _arrays("Largest arrays now", holders))
    return tag(
        "section.memory",
        tag(
            "div.device",
            tag(
                "div.title",
                tag("h4", "Memory"),
                " ",
                _name(main, bool(others) and main.key == failed and not watching, when),
            ),
            _bars(readings[main.key]),
            tag("p.aside.now-legend", _legend(current[main.key])) if main.key in current and not watching else None,
            _request(request, main.total) if request and main.total and main.key == failed else None,
            history_plot(evidence.history, tall=watching),
        ),
        tag(
            "details",
            tag("summary", dated, _legend(readings[main.key][-1 if watching else 0][1])),
            _table(readings[main.key]),
            [
                tag("div.device", tag("p", _name(other)), _bars(readings[other.key]), _table(readings[other.key]))
                for other in others
            ],
            arrays,
            open=watching,
        ),
    )


def _amounts(holders: tuple[Holder, ...]) -> list[tuple[str, int]]:
    return [(holder.name, holder.bytes) for holder in holders]


def _name(device: Device, failed: bool = False, when: str = "") -> Html:
    total = f" {size(device.total)}" if device.total else " The driver gave no reading."
    badge = tag("span.badge", "failed") if failed else None
    return tag("span.device-name", tag("b", device.title), tag("span.aside", total, when), " ", badge)


def _legend(device: Device) -> Html:
    """The largest parts, and what is free."""
    taken = sorted((part for part in device.parts if part.key != "free"), key=lambda part: -part.bytes)
    parts = [*taken[:_IN_THE_LEGEND], *(part for part in device.parts if part.key == "free")]
    return join([tag("span.key", _swatch(part), f" {part.name} {size(part.bytes)}"), " "] for part in parts) or Html(
        "Details"
    )


def _swatch(part: MemoryPart) -> Html:
    return tag("span.swatch", Html("&nbsp;"), style=_paint(part, "display:inline-block;width:10px"))


def _bars(readings: Readings) -> Html:
    return join(_bar(label, device, label == "Now") for label, device in readings if device.total and device.parts)


def _table(readings: Readings) -> Html:
    amounts = [{part.name: part.bytes for part in device.parts} for _, device in readings]
    parts = {part.name: part for _, device in readings for part in device.parts}
    order = list(_COLOURS)
    rows = [
        tag(
            "tr",
            tag("td", _swatch(part), " ", part.name),
            [tag("td.number", size(amount[part.name]) if part.name in amount else "–") for amount in amounts],
            data_part=part.key,
        )
        for part in sorted(parts.values(), key=lambda part: order.index(part.key))
    ]
    heads = tag("tr", tag("th"), [tag("th.number", label) for label, _ in readings]) if readings[1:] else None
    return tag("table.amounts", heads, rows)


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


def _paint(part: MemoryPart, style: str) -> str:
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
