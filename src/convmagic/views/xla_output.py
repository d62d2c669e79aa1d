"""The small output that stands for XLA's records while there is no card."""

from convmagic.logs.excerpt import fold_repeats
from convmagic.logs.records import match_prefix
from convmagic.model.units import plural
from convmagic.views.markup import tag


def xla_output(log: str) -> str:
    messages = [line.partition("] ")[2] for line in log.splitlines() if match_prefix(line)]
    latest = messages[-1] if messages else ""
    return tag(
        "details",
        tag(
            "summary",
            f"XLA logged {plural(len(messages), 'message')}: {latest[:200]}",
            style="cursor:pointer;opacity:0.75;white-space:nowrap;overflow:hidden;text-overflow:ellipsis",
        ),
        tag("pre", fold_repeats(log), tabindex="0", style="max-height:24em;overflow:auto;white-space:pre-wrap"),
        class_="cm-xla-log tex2jax_ignore mathjax_ignore",
        style="font-size:12px",
    )
