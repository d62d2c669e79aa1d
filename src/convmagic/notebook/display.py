"""An output of a cell that can be replaced."""

import os
from typing import Any


class UpdatingDisplay:
    def __init__(self, publisher: Any) -> None:
        self._publisher = publisher
        self._id: str | None = None

    def show(self, data: dict[str, str]) -> None:
        update, self._id = self._id is not None, self._id or os.urandom(16).hex()
        self._publisher.publish(data, metadata={}, transient={"display_id": self._id}, update=update)

    def clear(self) -> None:
        if self._id:
            self.show({"text/plain": "", "text/html": ""})
