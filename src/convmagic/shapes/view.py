"""Draws a conv's two operands, with a mark under what disagrees."""

from convmagic.model.report import Report
from convmagic.model.units import plural
from convmagic.shapes.mismatch import Mismatch, Operand
from convmagic.views.convs import axis_name, source_lines
from convmagic.views.markup import Html, tag

_MARK = "▲"


def is_only_of_shapes(report: Report) -> bool:
    """Whether shapes are all that is wrong. The card then leaves out the memory and the plan."""
    return report.evidence.mismatch is not None and {finding.topic for finding in report.findings} == {"call"}


def mismatch_section(found: Mismatch | None) -> Html | None:
    if found is None:
        return None
    symbol, spoken = (" ≠ ", "differs from") if found.kind == "stored" else (" ∗ ", "convolved with")
    second = tag("span.operator", symbol, aria_label=spoken), _operand(found, found.filter)
    return tag(
        "section",
        tag(
            "div.conv",
            tag(
                "div.title",
                tag("h4", "The conv"),
                " ",
                tag("b", found.layer, " ") if found.layer else None,
                tag("span.aside", " · ".join(_remarks(found))),
            ),
            tag("div.equation", _operand(found, found.input), tag("div.term", second, style="display:inline-block")),
            source_lines(found.stack),
        ),
    )


def mismatch_lines(found: Mismatch | None) -> list[str]:
    if found is None:
        return []
    lines = ["", ", ".join(filter(None, ["The conv", found.layer, *_remarks(found, ">…<")]))]
    for operand in (found.input, found.filter):
        axes = (
            f">{n} {name}".rstrip() + "<" if bad else f"{n} {name}".rstrip() for n, name, bad in _axes(found, operand)
        )
        dtype = f">{operand.dtype}<" if found.kind == "dtype" else operand.dtype
        parts = [dtype, f"({', '.join(axes)})" if operand.dims else None, _aside(operand)]
        lines.append(f"  {operand.role}: {' '.join(filter(None, parts))}")
    return lines + [f"  {place}{f': {place.code}' * bool(place.code)}" for place in found.stack]


def _remarks(found: Mismatch, mark: str = _MARK) -> list[str]:
    groups = [plural(found.groups, "group")] * (found.groups > 1)
    return [*["transposed"] * found.transposed, *groups, f"{mark} marks what to look at"]


def _names(operand: Operand) -> list[str]:
    sides = len(operand.sides) if operand.whole or len(operand.sides) > 1 else 0
    return [axis_name(label, sides) for label in operand.labels]


def _axes(found: Mismatch, operand: Operand) -> list[tuple[str, str, bool]]:
    """Each one's extent, its name, and whether it is to blame."""
    names = _names(operand) if operand.labels and not operand.has_wrong_rank else [""] * len(operand.dims)
    marked = found.marked(operand)
    return [("?" if n is None else str(n), names[at], at in marked) for at, n in enumerate(operand.dims)]


def _aside(operand: Operand) -> str | None:
    if operand.has_wrong_rank:
        return f"should be ({', '.join(_names(operand))})"
    return None if operand.whole else "other axes not in the message" if operand.dims else "shape not in the message"


def _operand(found: Mismatch, operand: Operand) -> Html:
    axes = _axes(found, operand)
    dtype = tag("mark.blamed", f"{_MARK} {operand.dtype}") if found.kind == "dtype" else operand.dtype
    table = tag(
        "table.axes",
        tag("tr.extents", [tag("td", tag("mark.blamed", n) if bad else n) for n, _, bad in axes]),
        tag("tr.aside", [tag("td", f"{_MARK} {name}".strip() if bad else name) for _, name, bad in axes]),
    )
    return tag(
        "div.tensor",
        tag("div.role", tag("b", operand.role), " ", tag("code", operand.name, " ") if operand.name else None, dtype),
        table if axes else None,
        tag("div.aside", aside) if (aside := _aside(operand)) else None,
        style="display:inline-block;vertical-align:middle",
    )
