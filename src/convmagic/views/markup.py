"""Builds HTML in which text stays text."""

import html
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from markupsafe import Markup

Html = Markup  # text that is escaped already
Content = str | Iterable["Content"] | None


def join(*children: Content) -> Html:
    """Joins HTML and escapes plain text. Quotes stay as they are, so that a saved notebook can be searched."""
    texts = (child if isinstance(child, str) else join(*child) for child in children if child is not None)
    return Html("".join(text if isinstance(text, Html) else html.escape(text, quote=False) for text in texts))


def tag(selector: str, *children: Content, **attributes: str | bool | None) -> Html:
    """`tag("p.note", text, data_id="1")` gives `<p class="cm-note" data-id="1">…</p>`."""
    name, *classes = selector.split(".")
    given = {"class": " ".join(f"cm-{c}" for c in classes) or None, **attributes}
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{"" if value is True else html.escape(value)}"'
        for key, value in given.items()
        if value
    )
    if name == "input":
        return Html(f"<{name}{written}>")
    return Html(f"<{name}{written}>{join(*children)}</{name}>")


def snippet(lines: str, live: bool) -> Html:
    """Lines to paste."""
    copy = tag("button.small", "Copy", type="button", data_copy=True) if live else None
    return tag("div.snippet", tag("pre", lines), copy, style="margin-bottom:1.2em")  # for want of a style sheet


@cache
def asset(name: str) -> str:
    """A file from js/, which is inside the package in a wheel and beside src/ in a checkout."""
    package = Path(__file__).parents[1]
    checkout = package.parents[1] / "js" / name
    installed = package / "js" / name
    return (installed if installed.exists() else checkout).read_text(encoding="utf-8")
