"""The kernel's real outputs: errors pass through %%capture, and so must the card that stands for one."""

import io
import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from convmagic.notebook.stderr.xla_log import XlaLog


class Outputs:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self.in_kernel = hasattr(shell, "kernel")
        self.log: XlaLog | None = None
        self._attach()

    def start_cell(self) -> None:
        if self._captured:
            self._attach()
        try:
            if self.log:
                self.log.start_cell()
        except OSError as error:
            self._stop_gathering(error)

    def _attach(self) -> None:
        kernel = getattr(self._shell, "kernel", None)
        self.publisher = self._shell.display_pub
        self.streams = (getattr(kernel, "_stdout", None) or sys.stdout, getattr(kernel, "_stderr", None) or sys.stderr)
        capturing = type(self.publisher).__name__ == "CapturingDisplayPublisher"
        self._captured = capturing or isinstance(sys.stderr, io.StringIO)
        # In a terminal, descriptor 2 is the screen, and progress bars need it to stay so.
        if self._captured or not self.in_kernel or sys.platform == "win32":
            return
        from convmagic.notebook.stderr.xla_log import XlaLog

        try:
            self.log = XlaLog(self._shell, lambda: UpdatingDisplay(self.publisher), self.streams[1])
        except OSError as error:
            self._stop_gathering(error)

    def _stop_gathering(self, error: OSError) -> None:
        if self.log:
            self.log.close()
        self.log = None
        print(f"convmagic cannot gather XLA's log, so it will show as usual: {error}", file=sys.stderr)


class UpdatingDisplay:
    def __init__(self, publisher: Any, shown_as: str | None = None) -> None:
        """`shown_as` is the id of one that an earlier kernel showed."""
        self._publisher, self._is_shown = publisher, shown_as is not None
        self.id = shown_as or f"cm-{os.urandom(8).hex()}"

    def show(self, data: dict[str, str]) -> None:
        update, self._is_shown = self._is_shown, True
        self._publisher.publish(data, metadata={}, transient={"display_id": self.id}, update=update)

    def clear(self) -> None:
        if self._is_shown:
            self.show({"text/plain": "", "text/html": ""})
