"""All that a session asks of whatever shows its reports."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol

from convmagic.model.cell_runs import Request
from convmagic.model.fix import Env
from convmagic.model.report import Report
from convmagic.model.rerun import PageCell, PlannedCell, RerunOptions
from convmagic.model.status import Status

# Is given "undo", "keep", "forget", "retry", or "fix:" or "rerun:" and a fix's id; or "page", after a restart.
OnClick = Callable[[str, RerunOptions], None]
# Is given a cell, whether it is the last, and a listener for its text.
RunCell = Callable[[PlannedCell, bool, Callable[[str], None]], Awaitable[None]]


class CardAddress(NamedTuple):
    """How a restarted kernel finds a card that is still in the browser."""

    widget_id: str
    twin_id: str


class Card(Protocol):
    """A report on show, with buttons."""

    address: CardAddress
    answered: bool  # whether a browser has been heard from
    has_page: bool  # whether it is on a page whose cells it can read and run

    def tell(self, status: Status | None, offered: list[str], lapsed: bool) -> None:
        """Only the buttons of the `offered` fixes work. `lapsed` puts all fixes out of sight."""

    def redraw(self, report: Report) -> None: ...

    def show_unsaved(self, html: str) -> None:
        """For what holds other cells' text or output, which must not outlive them in the notebook."""

    def run_on_page(self, cells: tuple[PlannedCell, ...]) -> None: ...

    def arrays_changed(self) -> None: ...

    def restarting(self) -> None: ...

    def close(self, reason: str) -> None:
        """Leaves the saved card, which gives the reason."""


class FrontEnd(Protocol):
    def is_busy(self) -> bool:
        """Whether a cell is running."""

    def read_page(self) -> tuple[PageCell, ...] | None:
        """Where the kernel can ask for the cells by itself."""

    def show(self, report: Report, on_click: OnClick | None, can_rerun: bool) -> Card | None:
        """With `on_click` it gives the report buttons, where it can."""

    def show_line(self, report: Report) -> None: ...

    def show_status(self, status: Status, on_click: OnClick) -> Card | None: ...

    def adopt(self, report: Report | None, on_click: OnClick, can_rerun: bool, address: CardAddress) -> Card | None: ...

    def restart_refusal(self, env: Env) -> str | None:
        """Why the kernel cannot restart itself with these changes, if it cannot."""

    def restart(self, env: Env) -> None: ...

    def go_on(self, request: Request, work: Callable[[RunCell], Awaitable[None]]) -> None:
        """In a new kernel: does `work` before any other request, with its output under that cell."""
