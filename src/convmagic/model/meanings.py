"""What the table in `messages.py` is made of. A row is one message's text, and several rows share a meaning."""

import re
from collections.abc import Iterator
from enum import Enum
from functools import cache
from typing import NamedTuple

_TOKEN = re.compile(r"(…|\{[a-z]+\})")
_PIECES = {
    "…": r".{0,1500}?",
    "{size}": r"(?P<size>\d{1,20}(?:\.\d{1,9})?) ?(?P<unit>[kmgtp]i?b?|bytes|b)\b",
    "{map}": r"(?P<map>[*x_]{100})",
    "{libcu}": r"(?P<library>libcu(?!rl\b|ps\b|da\.so:)\S{0,200})",  # not libcurl, libcups or the driver's link
    "{flags}": r"(?P<flag>\S{1,200}(?: --?[a-z]\S{0,200}){0,20})",
    "{bytes}": r"(?P<size>\d{1,20})\b",
}


class Library(NamedTuple):
    name: str

    def __call__(self, *texts: str, not_before: str | None = None, not_after: str | None = None) -> "list[Row]":
        return [Row(self, text, not_before, not_after) for text in texts]


class Row(NamedTuple):
    library: Library
    text: str
    not_before: str | None  # a regex that cancels the match if it comes soon after
    not_after: str | None  # likewise, if it ends where the match begins

    @property
    def literals(self) -> list[str]:
        """The fixed parts of its text, in lower case."""
        return _TOKEN.split(self.text.lower())[::2]

    @property
    def pattern(self) -> re.Pattern[str]:
        """For text in lower case."""
        return _pattern(self.text)


@cache
def _pattern(text: str) -> re.Pattern[str]:
    parts = _TOKEN.split(text)
    parts[::2] = (re.escape(literal.lower()) for literal in parts[::2])
    parts[1::2] = (_PIECES.get(gap) or rf"(?P<{gap[1:-1]}>\S{{0,200}})" for gap in parts[1::2])
    return re.compile("".join(parts))


class Meaning(Enum):
    rows: list[Row]

    def __new__(cls, *groups: list[Row]) -> "Meaning":
        meaning = object.__new__(cls)
        meaning._value_ = len(cls.__members__)
        meaning.rows = [row for group in groups for row in group]
        return meaning

    @classmethod
    def every(cls) -> Iterator["Meaning"]:
        """The members of this family and of those below it, in the table's order."""
        yield from cls
        for family in cls.__subclasses__():
            yield from family.every()


class Fault(Meaning):
    """Something failed."""


class SetupFault(Fault):
    """The installation is at fault, so the errors that follow say nothing about memory or convs."""


class Caution(Meaning):
    """The job runs. A cell that passes is searched for these."""
