"""What a program needs of one device, and what that device has room for."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from convmagic.model.evidence import Evidence
from convmagic.model.gpu_memory import gpu_memory, once_started
from convmagic.steps.account import Account, Size, own_size
from convmagic.steps.program import CONV, DOT, Value

UNCONFIRMED = 1.2  # what is allowed for XLA's temporaries against the account's, until XLA has been asked
# A plan made without autotuning lacks cuDNN's workspace, and packs its buffers a little differently.
_WORKSPACE = 0.5  # of the largest conv's tensors
_PACKING = 1.02
_TUNING_COPIES = 3  # while it tunes a conv, XLA holds its tensors, a reference result and a workspace


class XlaPlan(NamedTuple):
    fixed: int  # arguments and results
    temporary: int


@dataclass(frozen=True)
class Need:
    """The account, scaled to XLA's plan, with room for what no plan shows.

    `size` asks about the same program with values of other sizes, as at another batch.
    """

    account: Account
    on_gpu: bool
    scale: float = UNCONFIRMED  # XLA's temporaries against the account's
    extra: int = 0  # what XLA counts among the arguments and results, and the account does not
    is_confirmed: bool = False
    tuning_copies: int = _TUNING_COPIES

    def confirmed(self, plan: XlaPlan, size: Size = own_size) -> "Need":
        fixed = self.account.fixed(size)
        temporary = self.account.peak_with(size) - fixed
        if not self.on_gpu:  # the CPU's libraries make a product in memory of their own, which no plan shows
            products = (size(life.value) for life in self.account.temporaries if life.makers[-1].name in (CONV, DOT))
            plan = plan._replace(temporary=max(plan.temporary, int(max(products, default=0))))
        if not temporary:
            return replace(self, extra=sum(plan) - fixed, is_confirmed=True)
        return replace(self, scale=plan.temporary / temporary, extra=plan.fixed - fixed, is_confirmed=True)

    def with_room_to_tune(self) -> "Need":
        """Reserves one more copy of a gradient's conv. XLA leaks GPU memory if it autotunes without room."""
        return replace(self, tuning_copies=_TUNING_COPIES + any(op.backward for op in self.account.program.every_op()))

    def judged_by(self, larger: "Need") -> "Need":
        """Estimates XLA's memory for smaller pieces, assuming no more overhead than it had for larger ones."""
        own, other = (need.account.peak - need.account.fixed() for need in (self, larger))
        return replace(self, scale=1 + max(larger.scale - 1, 0) * other / max(own, 1), extra=larger.extra)

    def planned(self, size: Size = own_size) -> int:
        fixed = self.account.fixed(size)
        return round(fixed + self.extra + (self.account.peak_with(size) - fixed) * self.scale)

    def total(self, size: Size = own_size) -> int:
        if not self.on_gpu:
            return self.planned(size)
        conv = max((sum(map(size, tensors)) for tensors in self._convs), default=0)
        running = self.planned(size) * _PACKING + conv * _WORKSPACE
        return int(max(running, sum(map(size, self.account.program.inputs)) + conv * self.tuning_copies))

    @cached_property
    def _convs(self) -> list[list[Value]]:
        return [op.ports for op in self.account.program.every_op() if op.name == CONV]


def room(evidence: Evidence, on_gpu: bool, resident: int) -> tuple[int, int | None]:
    """(what other arrays hold, what is available to a call), if `resident` bytes of its arguments are there."""
    if not on_gpu:
        available = evidence.host.available if evidence.host else None
        return 0, None if available is None else available + resident
    gpu = evidence.first_gpu
    if gpu is None:
        return 0, None
    memory = gpu_memory(evidence, once_started(evidence, gpu))
    held = max(gpu.pool.in_use - resident, 0) if gpu.pool else 0
    if not memory.usable:
        return held, None
    # A program's temporaries are one block.
    piece = gpu.pool.largest_free if gpu.pool and memory.allocator.kind == "preallocated" else None
    return held, min(memory.room_beside(held), resident + piece) if piece else memory.room_beside(held)
