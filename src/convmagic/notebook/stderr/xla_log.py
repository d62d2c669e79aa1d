"""Gathers a cell's XLA records in one updating output, and lets the rest of standard error through."""

import atexit
import contextlib
import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from convmagic.logs.excerpt import CappedText, fold_repeats
from convmagic.logs.records import RecordSplitter
from convmagic.notebook.stderr.black_box import BlackBox
from convmagic.notebook.stderr.relay import StderrFile

if TYPE_CHECKING:
    from convmagic.notebook.outputs import UpdatingDisplay

_UPDATE_INTERVAL = 0.5
_LONGEST_LINE_TIME = 0.15  # a line that grows for longer, such as a row of dots, is not XLA's
_SECONDS_A_CHARACTER = 5e-6  # each update resends the log, so a long one is sent less often


class XlaLog:
    def __init__(self, shell: Any, new_display: Callable[[], "UpdatingDisplay"], stderr: Any) -> None:
        self._new_display, self._stderr = new_display, stderr
        self._splitter = RecordSplitter()
        self._line_began = time.monotonic()
        self._begin()
        # Without this descriptor the kernel does not show descriptor 2 in cells, and neither do we.
        server_log = getattr(stderr, "_original_stdstream_copy", None)
        self._echo = server_log is not None
        self.box = BlackBox(shell)
        try:
            self._file = StderrFile(self.box.log_path, self._receive, server_log)
        except OSError:
            self.box.close()
            raise
        atexit.register(self._close_files)

    @property
    def worth_reading(self) -> bool:
        """Whether it may hold a warning. The test is cheap, so that harmless noise costs a cell next to nothing."""
        if not self._text:
            return False
        from convmagic.model.messages import Caution

        text = str(self._text).lower()
        return any(all(part in text for part in row.literals) for s in Caution.every() for row in s.rows)

    def end_cell(self) -> None:
        self.flush()
        self.box.note(survived=self._file.length, readings=None)

    def flush(self) -> None:
        with self._file.lock:
            self._collect()
            self._publish()

    def begin_anew(self) -> None:
        """What comes from now on goes to another output."""
        with self._file.lock:
            self.flush()
            self._begin()

    def start_cell(self) -> None:
        self.begin_anew()
        self._file.check()

    def text(self) -> str:
        with self._file.lock:
            self._collect()
            return str(self._text)

    def hand_to_card(self) -> None:
        """Empties the output, now that a card holds its text."""
        with self._file.lock:
            self._display.clear()
            self._begin()

    def close(self) -> None:
        self.flush()
        self._close_files()
        atexit.unregister(self._close_files)

    def _close_files(self) -> None:
        self._file.close()
        self.box.close()

    def _begin(self) -> None:
        self._text = CappedText()
        self._display = self._new_display()
        self._changed = False
        self._next_update = 0.0

    def _collect(self) -> None:
        self._next_update = math.inf  # the caller publishes, or has a card that takes the text
        try:
            self._file.drain()
        finally:
            self._next_update = 0.0
        if not self._splitter.settled:
            self._route(*self._splitter.settle())

    def _receive(self, text: str) -> None:
        if text:
            self._route(*self._splitter.feed(text))
        if not text or "\n" in text:
            self._line_began = time.monotonic()
        if not text or time.monotonic() - self._line_began > _LONGEST_LINE_TIME:
            self._route(*self._splitter.settle())
        if time.monotonic() >= self._next_update:
            self._publish()

    def _route(self, xla: str, other: str) -> None:
        if xla:
            self._text.append(xla)
            self._changed = True
        if other and self._echo:
            self._stderr.write(other)

    def _publish(self) -> None:
        if not self._changed:
            return
        from convmagic.views.card import xla_output

        text, self._changed = str(self._text), False
        data = {"text/plain": text}
        with contextlib.suppress(Exception):  # the log must show, with or without its view
            data = {"text/plain": fold_repeats(text), "text/html": xla_output(text)}
        self._display.show(data)
        self._next_update = time.monotonic() + max(_UPDATE_INTERVAL, len(text) * _SECONDS_A_CHARACTER)
