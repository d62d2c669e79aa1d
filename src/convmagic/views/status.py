"""The card's box that says how a fix went and what is in force."""

from convmagic.model.status import Status
from convmagic.views.markup import Html, join, snippet, tag
from convmagic.views.rerun import choose_button

KEEPING_COMMANDS = {
    "keep": "%convcheck --keep keeps it for this notebook instead.",
    "forget": "%convcheck --forget stops keeping it.",
}
UNDO_COMMAND = "%convcheck --undo takes back the last fix that is in force."
_KEEPING_BUTTONS = {"keep": "Keep for this notebook", "forget": "Stop keeping it"}


def status_box(status: Status | None, live: bool = True) -> Html:
    if status is None:
        return Html("")
    return tag(
        f"div.status.{status.tone}",
        tag("p", tag("b", status.headline)),
        [tag("p", detail) for detail in status.details],
        snippet(status.lines, live) if status.lines else None,
        _buttons(status) if live else [tag("p.aside", command) for command in commands(status)],
    )


def commands(status: Status) -> list[str]:
    again = f"%convcheck --fix {status.retry} --rerun tries again; --skip N leaves out In[N]." if status.retry else ""
    return [
        *filter(None, [again]),
        *([KEEPING_COMMANDS[status.keeping]] if status.keeping else []),
        *[UNDO_COMMAND] * status.can_undo,
    ]


def _buttons(status: Status) -> Html | None:
    buttons, typed = [], []
    if status.retry:
        buttons.append(tag("button.primary", "Restart and run again", type="button", data_action="retry"))
        buttons.append(choose_button("retry"))
    if status.keeping:
        kind = "button.primary" if status.keeping == "keep" and not status.retry else "button"
        buttons.append(tag(kind, _KEEPING_BUTTONS[status.keeping], type="button", data_action=status.keeping))
        typed.append(tag("code", f"%convcheck --{status.keeping}"))
    if status.can_undo:
        title = "Only once JAX has started does it restart, and lose the variables." if status.undo_restarts else None
        label = "Restart and undo" if status.undo_restarts else "Undo"
        buttons.append(tag("button", label, type="button", data_action="undo", title=title))
        typed.append(join(" or " if typed else None, tag("code", "--undo" if typed else "%convcheck --undo")))
    return tag("p.action", buttons, " ", tag("span.aside", "Or run ", typed) if typed else None) if buttons else None
