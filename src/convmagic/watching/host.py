"""The place in which the user's code runs."""

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from convmagic.model.evidence import Attempt
    from convmagic.watching.memory_record import MemoryRecord


class Host:
    """The defaults are those of a plain Python program. A notebook overrides what it does otherwise."""

    def __init__(self, namespace: dict[str, Any] | None = None, hidden: Mapping[str, Any] | None = None) -> None:
        self.namespace = {} if namespace is None else namespace  # the user's global variables
        self.hidden = {} if hidden is None else hidden  # those of them that the host itself has put there
        self.memory: MemoryRecord | None = None  # while it is being sampled
        self.env_at_start: Mapping[str, str] | None = None  # of JAX, if anyone saw that

    def cells(self, as_typed: bool = True) -> Sequence[str]:
        """The cells' text by execution count. Unless `as_typed`, magics appear as the Python that they became."""
        return ()

    def attempts(self) -> "tuple[Attempt, ...]":
        """The fixes that were applied, and have not been seen to help."""
        return ()

    def show_warning(self, data: dict[str, str]) -> None:
        """`data` holds it by MIME type."""
        print(data["text/plain"], file=sys.stderr)
