"""The session's front end: a notebook's cells, or a terminal."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from convmagic.model.fix import Env
from convmagic.model.report import Report
from convmagic.notebook.display import UpdatingDisplay
from convmagic.notebook.outputs import Outputs
from convmagic.probes.attempts import attempt
from convmagic.session.front_end import Card, CardAddress, OnClick
from convmagic.session.restart import replacing
from convmagic.views.card import one_line, saved_card
from convmagic.views.markup import tag
from convmagic.views.text import report_text

if TYPE_CHECKING:
    from convmagic.notebook.live_card import LiveCard


class ShellFrontEnd:
    def __init__(self, shell: Any, outputs: Outputs, is_busy: Callable[[], bool]) -> None:
        self._shell, self._outputs, self.is_busy = shell, outputs, is_busy
        self._progress: UpdatingDisplay | None = None

    def show(self, report: Report, on_click: OnClick | None) -> Card | None:
        twin_id = f"cm-twin-{os.urandom(6).hex()}"
        display = self._publish(report_text(report), saved_card(report, twin_id))
        if not (on_click and self._outputs.in_kernel and _live_card_is_wanted()):
            return None
        if card := attempt(self._open_card, report, on_click, twin_id):  # the saved card is complete without it
            card.redraw_twin = lambda new: display.show(
                {"text/plain": report_text(new), "text/html": saved_card(new, twin_id)}
            )
        return card

    def show_line(self, report: Report) -> None:
        self._publish(f"convmagic: {report.summary}", one_line(report))

    def adopt(self, report: Report, on_click: OnClick, address: CardAddress) -> Card | None:
        return attempt(self._open_card, report, on_click, address.twin_id, address.widget_id)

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

    def _publish(self, text: str, html: str) -> UpdatingDisplay:
        display, self._progress = self._progress or UpdatingDisplay(self._outputs.publisher), None
        if self._outputs.in_kernel:
            display.show({"text/plain": text, "text/html": html})
        else:
            print(text, end="\n\n")
        return display

    def _open_card(self, report: Report, on_click: OnClick, twin_id: str, adopt: str | None = None) -> "LiveCard":
        from convmagic.notebook.live_card import LiveCard

        card = LiveCard(self._shell, report, self.is_busy, on_click, twin_id, adopt)
        if adopt is None:
            self._outputs.publisher.publish(*card.bundle())
        return card


def _live_card_is_wanted() -> bool:
    return os.environ.get("CONVMAGIC_LIVE_CARD", "").strip().lower() not in ("0", "false", "no", "off")
