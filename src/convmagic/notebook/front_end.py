"""The session's front end: a notebook's cells, or a terminal."""

import contextlib
import importlib
import os
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from convmagic.model.fix import Env, Status
from convmagic.model.report import Report
from convmagic.notebook.cells import Request
from convmagic.notebook.live_card import CardAddress, LiveCard, OnClick
from convmagic.notebook.outputs import Outputs, UpdatingDisplay
from convmagic.notebook.rerun import replay
from convmagic.notebook.rerun.choosing import PageCell
from convmagic.notebook.rerun.replay import RunCell
from convmagic.notebook.restart import replacing
from convmagic.probes.attempts import attempt
from convmagic.views.card import one_line, saved_card, saved_status
from convmagic.views.markup import tag
from convmagic.views.text import report_text, status_text
from convmagic.watching.host import Host


class FrontEnd:
    def __init__(self, shell: Any, host: Host, outputs: Outputs, is_busy: Callable[[], bool]) -> None:
        self._shell, self._host, self._outputs, self.is_busy = shell, host, outputs, is_busy
        self._progress: UpdatingDisplay | None = None

    def read_page(self) -> tuple[PageCell, ...] | None:
        """The notebook's cells, where the kernel can ask the page for them. That is only in Colab."""
        return attempt(_colab_cells) if "google.colab" in sys.modules else None

    def show(self, report: Report, on_click: OnClick | None, can_rerun: bool) -> LiveCard | None:
        display = self._publish(report_text(report), lambda twin_id: saved_card(report, twin_id, can_rerun))
        return self._with_buttons(report, on_click, can_rerun, display.id) if on_click else None

    def show_line(self, report: Report) -> None:
        self._publish(f"convmagic: {report.summary}", lambda _: one_line(report))

    def show_status(self, status: Status, on_click: OnClick) -> LiveCard | None:
        dated = _dated(status)
        display = self._publish(status_text(dated), lambda twin_id: saved_status(dated, twin_id))
        return self._with_buttons(None, on_click, False, display.id)

    def adopt(self, report: Report | None, on_click: OnClick, can_rerun: bool, address: CardAddress) -> LiveCard | None:
        return attempt(self._open_card, report, on_click, can_rerun, address.twin_id, address.widget_id)

    def go_on(self, request: Request, work: Callable[[RunCell], Awaitable[None]]) -> None:
        """In a new kernel: does `work` before any other request, with its output under that cell."""
        replay.go_on(self._shell.kernel, request, work)

    def restart_refusal(self, env: Env) -> str | None:
        return replacing.refusal(self._shell, env)

    def restart(self, env: Env) -> None:
        replacing.schedule(self._shell, env, self._outputs.streams)

    @contextlib.contextmanager
    def progress(self) -> Iterator[Callable[[str | None, Report | None], None]]:
        """An output for how far a check is. The next report takes its place."""
        display = self._progress = UpdatingDisplay(self._outputs.publisher)

        def show(step: str | None, known: Report | None) -> None:
            if not self._outputs.in_kernel:
                print(step or "Testing a conv…", file=sys.stderr)
            elif known:
                text = "\n\n".join(filter(None, [step, report_text(known)]))
                html = f"{tag('p', step, role='status') if step else ''}{saved_card(known)}"
                display.show({"text/plain": text, "text/html": html})
            else:
                display.show({"text/plain": step or ""})

        try:
            yield show
        finally:
            if self._progress:
                display.clear()
            self._progress = None

    def _publish(self, text: str, html: Callable[[str], str]) -> UpdatingDisplay:
        """`html` is given the display's id, which is also the class by which a live twin hides it."""
        display, self._progress = self._progress or UpdatingDisplay(self._outputs.publisher), None
        if self._outputs.in_kernel:
            display.show({"text/plain": text, "text/html": html(display.id)})
        else:
            print(text, end="\n\n")
        return display

    def _with_buttons(self, report: Report | None, on_click: OnClick, can_rerun: bool, twin_id: str) -> LiveCard | None:
        if not (self._outputs.in_kernel and _live_card_is_wanted()):
            return None
        return attempt(self._open_card, report, on_click, can_rerun, twin_id)  # the saved card is complete without it

    def _open_card(
        self, report: Report | None, on_click: OnClick, can_rerun: bool, twin_id: str, adopt: str | None = None
    ) -> LiveCard:
        redraw_twin = partial(self._redraw_twin, twin_id, can_rerun)
        card = LiveCard(self._shell, self._host, report, can_rerun, self.is_busy, on_click, redraw_twin, twin_id, adopt)
        if adopt is None:
            self._outputs.publisher.publish(*card.bundle())
        return card

    def _redraw_twin(
        self, twin_id: str, can_rerun: bool, report: Report | None, status: Status | None, note: str | None
    ) -> None:
        status = _dated(status) if status else None
        if report:
            html = saved_card(report, twin_id, can_rerun, note, status)
            text = "\n\n".join(filter(None, [note, status_text(status) if status else None, report_text(report)]))
        else:
            status = status or Status("note", note or "")
            html, text = saved_status(status, twin_id), status_text(status)
        UpdatingDisplay(self._outputs.publisher, twin_id).show({"text/plain": text, "text/html": html})


def _dated(status: Status) -> Status:
    return replace(status, headline=f"{status.headline} (as of {time.strftime('%Y-%m-%d %H:%M')})")


def _colab_cells() -> tuple[PageCell, ...]:
    """Asks Colab's page by a private request. If that goes unanswered, the page counts as unreadable."""
    reply = importlib.import_module("google.colab._message").blocking_request("get_ipynb", timeout_sec=10)
    code = (cell for cell in reply["ipynb"]["cells"] if cell["cell_type"] == "code")
    return tuple(
        PageCell(cell.get("metadata", {}).get("id") or cell.get("id"), "".join(cell["source"])) for cell in code
    )


def _live_card_is_wanted() -> bool:
    return os.environ.get("CONVMAGIC_LIVE_CARD", "").strip().lower() not in ("0", "false", "no", "off")
