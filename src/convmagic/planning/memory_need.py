"""What a call needs of one device's memory, at its own sizes or at others."""

from concurrent.futures import Future
from dataclasses import dataclass

from convmagic.planning import memory_plan
from convmagic.planning.tracing import Trace, device_bytes

# The plan is made without autotuning, so it lacks cuDNN's workspace and packs its buffers differently.
PLAN_MARGIN = 1.04
# While it tunes a conv, XLA holds its tensors, a reference result and a workspace.
TUNING_COPIES = 3


@dataclass(frozen=True)
class Need:
    """XLA is still compiling. The properties wait for it, and raise what it raised."""

    unit: memory_plan.Unit
    compiling: "Future[int]"
    arguments: int
    largest_conv: int

    @property
    def planned(self) -> int:
        return self.compiling.result()

    @property
    def total(self) -> int:
        running = self.planned * PLAN_MARGIN + self.largest_conv
        return int(max(running, self.arguments + self.largest_conv * TUNING_COPIES))

    def is_tight(self, available: int) -> bool:
        """XLA's plan fits, but not with the margins."""
        return self.planned <= available < self.total


@dataclass(frozen=True)
class Planner:
    on_gpu: bool
    shards: int  # of the batch, under sharding
    mapped: int  # devices under pmap
    has_whole_pool: bool  # XLA recomputes to fit the pool, whatever else is in it

    def start(self, trace: Trace) -> Need:
        unit = memory_plan.find_unit(trace)
        compiling = memory_plan.start_planning(unit, self.on_gpu)
        found = trace.convs if self.on_gpu else []
        largest_conv = max((item.conv.bytes // (1 if item.per_device else self.shards) for item in found), default=0)
        arguments = sum(map(device_bytes, trace.structs)) // self.mapped
        return Need(unit, compiling, arguments, largest_conv)
