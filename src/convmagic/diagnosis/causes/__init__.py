"""One file for each cause, and one for vague failures. `diagnosis` imports them, and asks their rules in order."""

from collections.abc import Callable
from enum import Enum, auto

from convmagic.model.evidence import Evidence
from convmagic.model.report import Finding

Rule = Callable[[Evidence], Finding | list[Finding] | None]


class Stage(Enum):
    SETUP = auto()  # a flaw in the installation or the settings. Any number can hold at once.
    FAILURE = auto()  # what ended the job. The first to answer wins, so each may assume that those before it declined.
    WARNING = auto()  # the job runs. Any number can hold at once.


RULES: list[tuple[Stage, int, Rule]] = []


def rule(stage: Stage, rank: int) -> Callable[[Rule], Rule]:
    """Registers a function that looks for a cause. Within a stage, the lowest rank is asked first."""

    def register(function: Rule) -> Rule:
        RULES.append((stage, rank, function))
        return function

    return register
