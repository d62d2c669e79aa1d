"""A card's widget, its conversation with the browser, and the memory that it shows while someone looks."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from convmagic.logs.excerpt import fold_repeats
from convmagic.model.evidence import Evidence, Holder
from convmagic.model.fix import Status
from convmagic.model.memory_parts import devices
from convmagic.model.report import Report
from convmagic.notebook.rerun.choosing import PageCell, PlannedCell, RerunOptions
from convmagic.probes import arrays, gpus, system
from convmagic.probes.attempts import attempt
from convmagic.shapes.view import is_only_of_shapes
from convmagic.views.card import live_card
from convmagic.views.fixes import status_box
from convmagic.views.memory import memory_section
from convmagic.watching import gathering
from convmagic.watching.bug_report import bug_report
from convmagic.watching.host import Host

# A click waits in the queue behind a running cell. Were it obeyed an hour later, it would
# throw that hour away, so the browser has to repeat it in answer to a fresh token.
_TOKEN_LIFETIME = 4.0
_NEWS_TIME = 15.0  # in which a failure's card may scroll itself into view, once
INTERVAL = 1.0
LEASE = 25.0  # the view renews it every 10 s
_UNHEARD_INTERVAL = 10.0
_UNHEARD_AFTER = 600.0


# Is given "undo", "keep", "forget", "retry", or "fix:" or "rerun:" and a fix's id; or "page", after a restart.
OnClick = Callable[[str, RerunOptions], None]


class CardAddress(NamedTuple):
    """How a restarted kernel finds a card that is still in the browser."""

    widget_id: str
    twin_id: str


class LiveCard:
    def __init__(
        self,
        shell: Any,
        host: Host,
        report: Report | None,
        can_rerun: bool,
        is_busy: Callable[[], bool],
        on_click: OnClick,
        redraw_twin: Callable[[Report | None, Status | None, str | None], None],
        twin_id: str,
        adopt: str | None = None,
    ) -> None:
        """`adopt` is the id of a widget from before a restart, whose browser half is still there."""
        from convmagic.views.widget import CardWidget  # late, since it imports anywidget

        self._on_click, self._redraw_twin, self._report = on_click, redraw_twin, report
        self._can_rerun, self._caller = can_rerun, ""
        self._in_twin: Status | None = None
        self._token: tuple[str, float] | None = None
        self.answered = False  # whether a browser has been heard from
        self.has_page = False  # whether that browser can read and run the cells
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
        shown = report.evidence if report and not is_only_of_shapes(report) else None
        self._memory = LiveMemory(host, shown, is_busy, self._show_memory)
        self.address = CardAddress(self.widget.model_id, twin_id)
        self.widget.on_msg(self._receive)
        atexit.register(self._say_gone)

    def bundle(self) -> tuple[dict[str, Any], dict[str, Any]]:
        data, metadata = self.widget._repr_mimebundle_()
        # The saved card above it says everything, so where widgets do not show, this shows nothing.
        return {**data, "text/plain": ""}, metadata

    def tell(self, status: Status | None, offered: list[str], lapsed: bool) -> None:
        """Only the buttons of the `offered` fixes work. `lapsed` puts all fixes out of sight."""
        widget = self.widget
        with widget.hold_sync():
            widget.status, widget.offered, widget.phase = status_box(status), offered, "spent" if lapsed else "ready"
        if not self.answered:  # after a restart, what has not changed here may still differ in the browser
            widget.send_state(["offered", "phase", "page_wanted"])
        # The twin is what a reopened notebook shows.
        if status != self._in_twin and not (status and status.tone == "working"):
            self._in_twin = status
            self._redraw_twin(self._report, status, None)

    def redraw(self, report: Report) -> None:
        self._report, self.widget.card = report, live_card(report, self._can_rerun)
        self._redraw_twin(report, self._in_twin, None)

    def show_unsaved(self, html: str) -> None:
        """Shows HTML that is never saved. Other cells' text or output must not outlive them in the notebook."""
        self.widget.send({"type": "unsaved", "html": html})

    def want_page(self, tab: str) -> None:
        """The browser answers with the action "page". An empty `tab` takes the request back."""
        self.widget.page_wanted = tab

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
            self.widget.send_state(["status", "offered", "phase", "page_wanted"])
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
    return RerunOptions(
        False,
        message.get("skip") or (),
        page,
        message.get("yes"),
        bool(message.get("choose")),
        str(message.get("tab") or "any"),
    )


class LiveMemory:
    def __init__(
        self, host: Host, evidence: Evidence | None, is_busy: Callable[[], bool], show: Callable[[str | None], None]
    ) -> None:
        self._host, self._evidence, self._is_busy, self._show = host, evidence, is_busy, show
        self._lock = threading.Lock()
        self._views: dict[str, tuple[bool, float]] = {}  # id -> (on screen, last heard)
        self._polling = False
        self._holders: tuple[Holder, ...] | None = None
        self._holders_count: int | None = len(host.cells())

    def heard_from(self, view: str, sight: str) -> None:
        """`sight` is "on-screen", "off-screen" or "gone"."""
        with self._lock:
            self._views[view] = (sight == "on-screen", time.monotonic())
            if sight == "gone":
                del self._views[view]
            elif not self._polling:
                self._polling = True
                threading.Thread(target=self._poll, name="convmagic-memory", daemon=True).start()

    def stop(self) -> None:
        with self._lock:
            self._views.clear()

    def arrays_changed(self) -> None:
        self._holders_count = None

    def _poll(self) -> None:
        last_busy = 0.0
        while True:
            busy, now = self._is_busy(), time.monotonic()
            if busy:
                last_busy = now
            with self._lock:
                # A busy kernel hears nothing from its views: neither their renewals nor that they scrolled back.
                self._views = {k: v for k, v in self._views.items() if now - max(v[1], last_busy - LEASE + 3) < LEASE}
                if not self._views:
                    self._polling = False
                    return
                watched = busy or any(on_screen for on_screen, _ in self._views.values())
                silence = now - max(heard for _, heard in self._views.values())
            if watched:
                attempt(self._refresh, busy)
            time.sleep(INTERVAL if silence < _UNHEARD_AFTER else _UNHEARD_INTERVAL)

    def _refresh(self, busy: bool) -> None:
        if (evidence := self._evidence) is None:
            self._show(None)
            return
        readings = gpus.read_gpus()
        # Variables change only in cells, and walking them must not slow one down.
        if not busy and self._holders_count != len(self._host.cells()):
            self._holders_count = len(self._host.cells())
            failed = None if evidence.on_host or evidence.gpu is None else evidence.gpu.ordinal
            self._holders = arrays.find_holders(self._host, failed, error=getattr(sys, "last_value", None))
        now = devices(readings, system.read_host() if evidence.on_host else None)
        history = gathering.current_history(self._host, evidence)
        self._show(memory_section(replace(evidence, history=history), now, self._holders))
