"""A card's widget, and its conversation with the browser."""

import atexit
import os
import time
from collections.abc import Callable
from typing import Any

from convmagic.logs.excerpt import fold_repeats
from convmagic.model.report import Report
from convmagic.model.rerun import PageCell, PlannedCell, RerunOptions
from convmagic.model.status import Status
from convmagic.notebook.live_memory import LiveMemory
from convmagic.session.bug_report import bug_report
from convmagic.session.front_end import CardAddress, OnClick
from convmagic.views.card import live_card
from convmagic.views.status import status_box
from convmagic.views.widget import CardWidget

# A click waits in the queue behind a running cell. Were it obeyed an hour later, it would
# throw that hour away, so the browser has to repeat it in answer to a fresh token.
_TOKEN_LIFETIME = 4.0
_NEWS_TIME = 15.0  # in which a failure's card may scroll itself into view, once


class LiveCard:
    def __init__(
        self,
        shell: Any,
        report: Report | None,
        can_rerun: bool,
        is_busy: Callable[[], bool],
        on_click: OnClick,
        redraw_twin: Callable[[Report | None, Status | None, str | None], None],
        twin_id: str,
        adopt: str | None = None,
    ) -> None:
        """`adopt` is the id of a widget from before a restart, whose browser half is still there."""
        self._on_click, self._redraw_twin, self._report = on_click, redraw_twin, report
        self._can_rerun, self._caller = can_rerun, ""
        self._in_twin: Status | None = None
        self._token: tuple[str, float] | None = None
        self.answered = self.has_page = False
        is_news = report and report.evidence.origin == "live" and not adopt
        self._reveal_until = time.monotonic() + _NEWS_TIME if is_news else 0
        offered = [fix.id for fix in report.fixes] if report else []
        state = {"card": live_card(report, can_rerun), "twin_id": twin_id, "offered": offered}
        if adopt:
            from ipykernel.comm import Comm

            comm = Comm(comm_id=adopt, target_name="jupyter.widget", primary=False)
            shell.kernel.comm_manager.register_comm(comm)
            state["comm"] = comm
        self.widget = CardWidget(**state)
        self.widget.widget_id = self.widget.model_id
        self._memory = LiveMemory(shell, report.evidence if report else None, is_busy, self._show_memory)
        self.address = CardAddress(self.widget.model_id, twin_id)
        self.widget.on_msg(self._receive)
        atexit.register(self._say_gone)

    def bundle(self) -> tuple[dict[str, Any], dict[str, Any]]:
        data, metadata = self.widget._repr_mimebundle_()
        # The saved card above it says everything, so where widgets do not show, this shows nothing.
        return {**data, "text/plain": ""}, metadata

    def tell(self, status: Status | None, offered: list[str], lapsed: bool) -> None:
        widget = self.widget
        with widget.hold_sync():
            widget.status, widget.offered, widget.phase = status_box(status), offered, "spent" if lapsed else "ready"
        if not self.answered:  # after a restart, what has not changed here may still differ in the browser
            widget.send_state(["offered", "phase"])
        # The twin is what a reopened notebook shows.
        if status != self._in_twin and not (status and status.tone == "working"):
            self._in_twin = status
            self._redraw_twin(self._report, status, None)

    def redraw(self, report: Report) -> None:
        self._report, self.widget.card = report, live_card(report, self._can_rerun)
        self._redraw_twin(report, self._in_twin, None)

    def show_unsaved(self, html: str) -> None:
        self.widget.send({"type": "unsaved", "html": html})

    def run_on_page(self, cells: tuple[PlannedCell, ...]) -> None:
        self.widget.send({"type": "run", "view": self._caller, "ids": [cell.cell_id for cell in cells]})

    def arrays_changed(self) -> None:
        self._memory.arrays_changed()

    def restarting(self) -> None:
        self._let_go()
        self.widget.phase = "restarting"

    def close(self, reason: str) -> None:
        self._let_go()
        self._redraw_twin(self._report, None, reason)
        self.widget.send({"type": "retire"})
        self.widget.layout.close()
        self.widget.close()

    def _let_go(self) -> None:
        self._memory.stop()
        atexit.unregister(self._say_gone)

    def _say_gone(self) -> None:
        self.widget.phase = "gone"

    def _show_memory(self, html: str | None) -> None:
        if html is not None:
            self.widget.memory = html
        self.widget.send({"type": "pulse"})

    def _receive(self, _widget: Any, message: dict[str, Any], _buffers: Any) -> None:
        self.answered = True
        kind, report = message.get("type"), self._report
        if kind == "watch":
            self._memory.heard_from(str(message.get("view")), str(message.get("sight")))
            self.has_page = bool(message.get("page"))
            self.widget.send({"type": "heard", "reveal": time.monotonic() < self._reveal_until})
            self._reveal_until = 0
        elif kind == "hello":
            self.widget.send_state(["status", "offered", "phase"])
        elif kind == "page":
            self._caller = str(message.get("view"))
            self._on_click("page", _options(message))
        elif kind == "bug-report" and report:
            self.widget.send({"type": "bug-report", "text": bug_report(report)})
        elif kind == "log" and report:
            self.widget.send({"type": "log", "text": report.log})
        elif kind == "folded-log" and report:
            self.widget.send({"type": "folded-log", "text": fold_repeats(report.log)})
        elif kind == "ask":
            self._token = (os.urandom(8).hex(), time.monotonic())
            self.widget.send({"type": "token", "token": self._token[0], "click": message.get("click")})
        elif kind == "act" and self._token and message.get("token") == self._token[0]:
            fresh, self._token = time.monotonic() - self._token[1] < _TOKEN_LIFETIME, None
            if fresh:
                self._on_click(str(message.get("action")), _options(message))
            self.widget.send({"type": "acted", "fresh": fresh})


def _options(message: dict[str, Any]) -> RerunOptions:
    page = None if message.get("page") is None else tuple(PageCell(**cell) for cell in message["page"])
    return RerunOptions(False, message.get("skip") or (), page, message.get("yes"), bool(message.get("choose")))
