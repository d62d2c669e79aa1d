"""The cells that a kernel has run, and those that a fix runs again."""

import re
from dataclasses import dataclass, field

_ALIKE = 0.7  # of two sources, where the front end gives cells no id
_COMMAND = r"\s*(?:%convcheck\b.*|#.*)?"
_LOAD = r"\s*%(?:re|un)?load_ext\s+convmagic\s*(?:#.*)?"

Request = dict[str, str]  # the header of a cell's request, by which the front end places output


@dataclass(frozen=True)
class CellRun:
    source: str
    number: int | None = None  # the execution count
    cell_id: str | None = None
    began: float | None = None  # None: it ran before convmagic was loaded
    seconds: float | None = None
    error: str | None = None  # the name of its exception
    files: tuple[str, ...] = ()  # the paths that it wrote or removed
    request: Request = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"In[{self.number}]"

    @property
    def key(self) -> str:
        """The same for every run of one cell, as far as that is known."""
        return self.cell_id or self.source

    @property
    def is_command(self) -> bool:
        """Whether it holds nothing but %convcheck."""
        lines = self.source.splitlines()
        return self.source.lstrip().startswith("%%convcheck") or all(re.fullmatch(_COMMAND, line) for line in lines)

    @property
    def is_only_ours(self) -> bool:
        return self.is_command or all(re.fullmatch(f"{_COMMAND}|{_LOAD}", line) for line in self.source.splitlines())

    def has_lost_a_call(self, edited: "CellRun") -> bool:
        """It may be the one that failed."""
        before, after = (set(re.findall(r"\b\w+\(", re.sub(r"(?m)^\s*#.*", "", run.source))) for run in (self, edited))
        return not before <= after

    def is_same_cell(self, other: "CellRun") -> bool:
        """Whether `other` is this one, perhaps edited."""
        if self.source == other.source or (self.cell_id and other.cell_id):
            return self.source == other.source or self.cell_id == other.cell_id
        if self.has_lost_a_call(other):
            return False
        from difflib import SequenceMatcher

        own, theirs = (re.findall(r"\w+|\S", run.source)[:2000] for run in (self, other))
        return SequenceMatcher(None, own, theirs, autojunk=False).ratio() >= _ALIKE


@dataclass(frozen=True)
class Trail:
    """The cells that led to a card."""

    earlier: tuple[CellRun, ...] = ()
    last: CellRun | None = None  # the one that shows the card
    has_failed: bool = False

    @property
    def failed(self) -> CellRun | None:
        return self.last if self.has_failed else None

    @property
    def can_rerun(self) -> bool:
        return self.last is not None and not all(run.is_only_ours for run in (*self.earlier, self.last))
