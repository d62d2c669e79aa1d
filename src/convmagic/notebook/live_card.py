"""The newest card's widget, and its conversation with the browser."""

import os
import time
from collections.abc import Callable
from typing import Any

from convmagic.logs.excerpt import fold_repeats
from convmagic.model.report import Report
from convmagic.model.status import Status
from convmagic.notebook.live_memory import LiveMemory
from convmagic.session.bug_report import bug_report
from convmagic.session.front_end import CardAddress
from convmagic.views.card import live_card
from convmagic.views.fixes import status_box
from convmagic.views.widget import CardWidget

# A click waits in the queue behind a running cell. Were it obeyed an hour later, it would
# throw that hour away, so the browser has to repeat it in answer to a fresh token.
_TOKEN_LIFETIME = 4.0


class LiveCard:
    def __init__(
        self,
        shell: Any,
        report: Report,
        is_busy: Callable[[], bool],
        on_click: Callable[[str], None],
        twin_id: str,
        adopt: str | None = None,
    ) -> None:
        """`adopt` is the id of a widget from before a restart, whose browser half is still there."""
        self._on_click, self._report, self._log = on_click, report, report.log
        self._token: tuple[str, float] | None = None
        self.answered = False
        self.redraw_twin: Callable[[Report], None] | None = None
        state = {"card": live_card(report), "twin_id": twin_id}
        if adopt:
            from ipykernel.comm import Comm

            comm = Comm(comm_id=adopt, target_name="jupyter.widget", primary=False)
            shell.kernel.comm_manager.register_comm(comm)
            self.widget = CardWidget(comm=comm, phase="spent", **state)
        else:
            self.widget = CardWidget(**state)
        self._memory = LiveMemory(shell, report.evidence, is_busy, lambda html: setattr(self.widget, "memory", html))
        self.address = CardAddress(self.widget.model_id, twin_id)
        self.widget.on_msg(self._receive)

    def bundle(self) -> tuple[dict[str, Any], dict[str, Any]]:
        data, metadata = self.widget._repr_mimebundle_()
        # The saved card above it says everything, so where widgets do not show, this shows nothing.
        return {**data, "text/plain": ""}, metadata

    def tell(self, status: Status, spent: bool = False) -> None:
        with self.widget.hold_sync():
            self.widget.status = status_box(status)
            self.widget.phase = "spent" if spent else self.widget.phase

    def redraw(self, report: Report) -> None:
        self._report, self.widget.card = report, live_card(report)
        if self.redraw_twin:
            self.redraw_twin(report)

    def arrays_changed(self) -> None:
        self._memory.arrays_changed()

    def restarting(self) -> None:
        self._memory.stop()
        self.widget.phase = "restarting"

    def close(self) -> None:
        """The browser then shows the saved card again."""
        self._memory.stop()
        self.widget.send({"type": "retire"})
        self.widget.layout.close()
        self.widget.close()

    def _receive(self, _widget: Any, message: dict[str, Any], _buffers: Any) -> None:
        self.answered = True
        kind = message.get("type")
        if kind == "watch":
            self._memory.heard_from(str(message.get("view")), str(message.get("sight")))
            self.widget.send({"type": "heard"})
        elif kind == "hello":
            self.widget.send_state(["status", "phase"])
        elif kind == "bug-report":
            self.widget.send({"type": "bug-report", "text": bug_report(self._report)})
        elif kind == "log":
            self.widget.send({"type": "log", "text": self._log})
        elif kind == "folded-log":
            self.widget.send({"type": "folded-log", "text": fold_repeats(self._log)})
        elif kind == "ask":
            self._token = (os.urandom(8).hex(), time.monotonic())
            self.widget.send({"type": "token", "token": self._token[0], "click": message.get("click")})
        elif kind == "act" and self._token and message.get("token") == self._token[0]:
            fresh, self._token = time.monotonic() - self._token[1] < _TOKEN_LIFETIME, None
            if fresh:
                self._on_click(str(message.get("action")))
            self.widget.send({"type": "acted", "fresh": fresh})
