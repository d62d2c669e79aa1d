"""All that a session asks of whatever shows its reports."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from convmagic.model.fix import Env
from convmagic.model.report import Report
from convmagic.model.status import Status

OnClick = Callable[[str], None]  # is given "undo", or "fix:" and a fix's id


class CardAddress(NamedTuple):
    """How a restarted kernel finds a card that is still in the browser."""

    widget_id: str
    twin_id: str


class Card(Protocol):
    """A report on show, with buttons."""

    address: CardAddress
    answered: bool  # whether a browser has been heard from

    def tell(self, status: Status, spent: bool = False) -> None:
        """`spent` turns its fixes' buttons off."""

    def redraw(self, report: Report) -> None: ...

    def arrays_changed(self) -> None: ...

    def restarting(self) -> None: ...

    def close(self) -> None: ...


class FrontEnd(Protocol):
    def is_busy(self) -> bool:
        """Whether a cell is running."""

    def show(self, report: Report, on_click: OnClick | None) -> Card | None:
        """With `on_click` it gives the report buttons, where it can."""

    def show_line(self, report: Report) -> None: ...

    def adopt(self, report: Report, on_click: OnClick, address: CardAddress) -> Card | None: ...

    def restart_refusal(self, env: Env) -> str | None:
        """Why the kernel cannot restart itself with these changes, if it cannot."""

    def restart(self, env: Env) -> None: ...
