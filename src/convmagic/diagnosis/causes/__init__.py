"""One file for each cause. `diagnosis` finds them by looking here, and orders them by their rank."""

from enum import Enum, auto
from typing import NamedTuple


class Stage(Enum):
    SETUP = auto()  # a flaw in the installation or the settings. Any number can hold at once.
    FAILURE = auto()  # what ended the job. The first to answer wins, so each may assume that those before it declined.
    WARNING = auto()  # the job runs. Any number can hold at once.


class Rank(NamedTuple):
    stage: Stage
    order: int  # within the stage, the lowest first
