"""The plot of memory over time, and the warning that it is leaking."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from convmagic.model.history import RAM, Climb, History, Leak, Sample
from convmagic.model.units import duration, plural, size
from convmagic.views.markup import Html, tag

_OWN = {"jax": ("#3b62e0", "#9db4f5"), "torch": ("#b83d9b", "#e7a6d8")}  # as in the memory bar
_OTHERS, _LIMIT = "#e8833a", "#d9534f"
_WIDTH = 1000  # in the drawing's own units
_LINE = 14  # pixels, for a label
_EARLIER = 0.3  # of the width, for all that came before a short rise
_ONE_SAMPLE = 1.0  # seconds. A longer span is many samples that were alike.

Series = Callable[[Sample], int | None]
_LONGEST_NAME = 80
_BOX = (
    "box-sizing:border-box;max-width:820px;margin:6px 0;padding:6px 12px;border-left:3px solid #d98e04;"
    "font:13.5px/1.5 system-ui,sans-serif;overflow-wrap:anywhere"
)


class _Lane(NamedTuple):
    top: int  # pixels
    bottom: int
    least: float  # bytes
    most: float

    def y(self, value: float) -> float:
        share = (value - self.least) / (self.most - self.least)
        return self.bottom - min(max(share, 0), 1) * (self.bottom - self.top)


def history_plot(history: History | None, tall: bool = False) -> Html | None:
    """Draws the history 56 px high, or 140 if `tall`. None until there is a stretch of time to show."""
    if history is None or not history.samples or history.samples[-1].time - history.samples[0].time < 1:
        return None
    samples, now, height = history.samples, history.samples[-1], (9 if tall else 3) * _LINE
    split = _start_of_short_rise(samples)
    others = [sample.others for sample in samples if sample.others is not None]
    others_move = bool(others) and max(others) - min(others) > (history.total or 0) / 50
    lane = _own_lane(samples, height // 3 + 3 if others_move else 1, height)
    shows_limit = now.limit is not None and now.limit <= lane.most
    strong, pale = _OWN[history.framework]

    def area(read: Series, lane: _Lane, colour: str, opacity: float = 1) -> Html | None:
        points = _outline(samples, read, lane, split)
        if not points:
            return None
        corners = [(points[0][0], lane.bottom), *points, (points[-1][0], lane.bottom)]
        return tag("polygon", points=_written(corners), fill=colour, fill_opacity=str(opacity))

    shapes = [
        area(lambda sample: sample.others, _Lane(0, height // 3, 0, max(others)), _OTHERS) if others_move else None,
        area(lambda sample: sample.pool, lane, pale, 0.25),
        area(lambda sample: sample.high, lane, strong, 0.45),
        area(lambda sample: sample.low, lane, strong),
        _line(_outline(samples, lambda sample: sample.limit, lane, split), _LIMIT, "4 3") if shows_limit else None,
        _line([(0, height - 0.5), (_WIDTH, height - 0.5)], "currentColor", opacity=0.3),
        _line([(_EARLIER * _WIDTH, 0), (_EARLIER * _WIDTH, height)], "currentColor", "2 2") if split else None,
    ]
    labels = [
        _label(_OTHERS, f"others {size(now.others)}") if others_move else None,
        _label(_LIMIT, f"limit {size(now.limit)}") if shows_limit else _label(None, f"axis to {size(lane.most)}"),
        _label(strong, f"in use {size(now.low)}"),
        _label(None, f"axis from {size(lane.least)}") if lane.least else None,
    ]
    drawing = tag(
        "svg",
        shapes,
        viewBox=f"0 0 {_WIDTH} {height}",
        preserveAspectRatio="none",
        style=f"display:block;width:100%;max-width:none;height:{height}px",
    )
    return tag(
        "div.history",
        tag("div", drawing, _time_axis(samples, split), style="flex:1;min-width:0"),
        tag("div", labels, style="flex:none;width:112px;white-space:nowrap"),
        role="img",
        aria_label=_description(history, others if others_move else []),
        style=f"display:flex;gap:8px;height:{height + _LINE}px;font-size:11px;line-height:{_LINE}px",
    )


def _usual(samples: Sequence[Sample], share: float) -> int:
    """The level that memory in use was at or below for that share of the time."""
    spans = sorted((after.low, after.time - before.time) for before, after in pairwise(samples))
    wanted = (samples[-1].time - samples[0].time) * share
    passed = accumulate(seconds for _, seconds in spans)
    return next(low for (low, _), seconds in zip(spans, passed, strict=True) if seconds >= wanted)


def _start_of_short_rise(samples: Sequence[Sample]) -> float | None:
    """When a recent, short rise began. It gets most of the axis, or it would look like a step."""
    usual, reached = _usual(samples, 0.5), max(sample.low for sample in samples[-3:])
    if reached - usual < reached / 50:
        return None
    calm = max(at for at, sample in enumerate(samples) if sample.low <= usual + (reached - usual) / 20)
    length = samples[-1].time - samples[calm].time
    rises = len(set(accumulate((sample.low for sample in samples[calm:]), max)))
    return samples[-1].time - length * 1.2 if rises > 5 and length < (samples[-1].time - samples[0].time) / 4 else None


def _own_lane(samples: Sequence[Sample], top: int, bottom: int) -> _Lane:
    """The vertical axis: from zero to the limit, unless that would flatten a change."""
    peak, limit = max(sample.high for sample in samples), samples[-1].limit
    base, reached = _usual(samples, 0.1), max(sample.low for sample in samples[-3:])
    most = max(peak, limit) if limit and (peak > limit / 3 or peak <= base * 1.1) else max(peak * 1.1, 1)
    is_flattened = base > most * 0.6 and reached - base > most / 50
    return _Lane(top, bottom, base - (most - base) / 4 if is_flattened else 0, most)


def _outline(samples: Sequence[Sample], read: Series, lane: _Lane, split: float | None) -> list[tuple[float, float]]:
    first, last = samples[0].time, samples[-1].time

    def x(time: float) -> float:
        if split is None:
            return (time - first) / (last - first) * _WIDTH
        if time < split:
            return (time - first) / (split - first) * _EARLIER * _WIDTH
        return (_EARLIER + (time - split) / (last - split) * (1 - _EARLIER)) * _WIDTH

    points: list[tuple[float, float]] = []
    for before, sample in pairwise([samples[0], *samples]):
        if (value := read(sample)) is not None:
            for time in (min(before.time + _ONE_SAMPLE, sample.time), sample.time):
                point = (round(x(time)), round(lane.y(value), 1))
                if len(points) > 1 and points[-2][1] == points[-1][1] == point[1]:
                    points.pop()
                if point not in points[-1:]:
                    points.append(point)
    return points


def _written(points: Sequence[tuple[float, float]]) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in points)


def _line(points: Sequence[tuple[float, float]], colour: str, dashes: str | None = None, opacity: float = 1) -> Html:
    return tag(
        "polyline",
        points=_written(points),
        fill="none",
        stroke=colour,
        stroke_opacity=str(opacity),
        stroke_dasharray=dashes,
        vector_effect="non-scaling-stroke",
    )


def _label(colour: str | None, text: str) -> Html:
    return tag("div", text, style=f"padding-left:5px;border-left:3px solid {colour or 'transparent'}")


def _time_axis(samples: Sequence[Sample], split: float | None) -> Html:
    last = samples[-1].time
    return tag(
        "div",
        tag("span", f"\N{MINUS SIGN}{duration(last - samples[0].time)} ", style=f"width:{_EARLIER:.0%}"),
        tag("span", f"\N{MINUS SIGN}{duration(last - split)} ") if split else None,
        tag("span", "0", style="margin-left:auto"),
        style="display:flex;white-space:nowrap",
    )


def _description(history: History, others: Sequence[int]) -> str:
    first, now, peak = history.samples[0], history.samples[-1], max(sample.high for sample in history.samples)
    where = "RAM" if history.gpu == RAM else f"GPU {history.gpu}"
    text = (
        f"{where} over {duration(now.time - first.time)}: memory in use went from {size(first.low)} to "
        f"{size(now.low)}, and was at most {size(peak)}. The limit is {size(now.limit)}."
    )
    return text + (f" Others went from {size(others[0])} to {size(others[-1])}." if others else "")


def leak_text(leak: Leak) -> str:
    return f"convmagic: {_outlook(leak)} {_name(leak)}{_cause(leak)}"


def leak_html(leak: Leak) -> Html:
    return tag(
        "div",
        tag("div", tag("b", f"convmagic: {_outlook(leak)}")),
        tag("div", tag("code", _name(leak)) if leak.variable else None, _cause(leak), style="margin-bottom:4px"),
        history_plot(leak.history),
        class_="cm-leak tex2jax_ignore mathjax_ignore",
        role="alert",
        style=_BOX,
    )


def _outlook(leak: Leak) -> str:
    climb = leak.climb
    left = duration(climb.left) if climb.clock == "running" else plural(max(round(climb.left), 1), "more cell")
    return (
        f"GPU {leak.history.gpu}'s memory in use climbs steadily, and is at {size(climb.level)} of "
        f"{size(climb.limit)}. At this rate it runs out in about {left}."
    )


def _name(leak: Leak) -> str:
    return (leak.variable or "")[:_LONGEST_NAME]


def _cause(leak: Leak) -> str:
    if leak.variable is None:
        return (
            f"It grows by {_speed(leak.climb)}, and no variable was found to grow with it. "
            "Look for results that a library, a cache or a gradient's graph keeps."
        )
    rest = f", of {_speed(leak.climb)} in all" if leak.share < 0.8 else ""
    return (
        f" grows by {_speed(leak.climb, leak.share if rest else 1)}{rest}. "
        "Unless that is meant, keep less in it, or keep plain numbers or copies in RAM."
    )


def _speed(climb: Climb, share: float = 1) -> str:
    if climb.clock == "cells":
        return f"{size(climb.rate * share)} a cell"
    seconds, unit = (1, "a second") if climb.length < 120 else (60, "a minute")
    return f"{size(climb.rate * share * seconds)} {unit}"
