"""An output that shows how far a check is, until its card takes the place."""

import os
import sys
from typing import Any

from convmagic.model.report import Report
from convmagic.views.card import saved_card
from convmagic.views.markup import tag
from convmagic.views.text import report_text


class Slot:
    def __init__(self, publisher: Any | None) -> None:
        """Without a publisher, as in a terminal, progress goes to standard error."""
        self._publisher = publisher
        self._id: str | None = None
        self._final = False
        self.beneath: Report | None = None  # what is known so far, shown under each text

    def __enter__(self) -> "Slot":
        return self

    def __exit__(self, *_: object) -> None:
        if self._id and not self._final:
            self._publish({"text/plain": "", "text/html": ""})

    def text(self, text: str) -> None:
        if not self._publisher:
            print(text, file=sys.stderr)
        elif self.beneath:
            html = f"{tag('p', text, role='status')}{saved_card(self.beneath)}"
            self._publish({"text/plain": f"{text}\n\n{report_text(self.beneath)}", "text/html": html})
        else:
            self._publish({"text/plain": text})

    def report(self, report: Report) -> None:
        if self._publisher:
            self._publish({"text/plain": report_text(report), "text/html": saved_card(report)})
        else:
            self.text("Testing a conv…")

    def finish(self, data: dict[str, str]) -> None:
        self._final = True
        if self._publisher:
            self._publish(data)
        else:
            print(data["text/plain"], end="\n\n")

    def _publish(self, data: dict[str, str]) -> None:
        assert self._publisher is not None
        update, self._id = self._id is not None, self._id or os.urandom(16).hex()
        self._publisher.publish(data, metadata={}, transient={"display_id": self._id}, update=update)
