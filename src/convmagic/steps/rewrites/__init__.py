"""A rewrite takes a program and a goal, and gives programs that have the same results and need less memory."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from convmagic.steps.account import Account, account
from convmagic.steps.program import Program


@dataclass(frozen=True)
class Goal:
    peak: float  # of the account
    donated: Collection[int] = ()
    on_gpu: bool = False
    work: float = float("inf")  # of a variant that meets it already, so that a slower one is not worth making
    in_a_loop: bool = False  # the program is a loop's body
    two_sides: bool = False  # whether tiles may be left for a further rewrite to cut along another side

    def account(self, program: Program) -> Account:
        return account(program, self.donated)

    def rank(self, usage: Account) -> tuple[float, float]:
        """A sort key. Of the programs that meet the goal, the quickest comes first; of the others, the smallest."""
        return max(usage.peak, self.peak), usage.work


Rewrite = Callable[[Program, Goal], Iterable[Account]]
