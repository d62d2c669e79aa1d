"""What a program needs of one device: its account, scaled to XLA's plan, with room for what no plan shows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax

from convmagic.planning.account import Account, Size, own_size
from convmagic.planning.program import CONV, DOT

# The kernels never run, and how well they are optimised leaves the plan as it is.
_UNOPTIMISED = {"xla_backend_optimization_level": 0}
_GPU_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}
# Near its pool's limit XLA squeezes a program, by making cheap values anew. That hides what the program needs.
# An older JAX may refuse the option.
_UNSQUEEZED = {"xla_disable_hlo_passes": "rematerialization"} if jax.__version_info__ >= (0, 7) else {}
UNCONFIRMED = 1.2  # what is allowed for XLA's temporaries against the account's, until XLA has been asked
# Before JAX 0.8, that pass takes the barriers out too early, and the CPU then recomputes nothing.
CPU_OPTIONS = {"xla_disable_hlo_passes": "cse_barrier_expander"} if jax.__version_info__ < (0, 8) else {}
# A plan made without autotuning lacks cuDNN's workspace, and packs its buffers a little differently.
_WORKSPACE = 0.5  # of the largest conv's tensors
_PACKING = 1.02
_TUNING_COPIES = 3  # while it tunes a conv, XLA holds its tensors, a reference result and a workspace


class XlaPlan(NamedTuple):
    fixed: int  # arguments and results
    temporary: int


def ask_xla(lowered: Any, on_gpu: bool, cpu_options: dict[str, Any] | None = None, squeezed: bool = False) -> XlaPlan:
    """Compiles without autotuning, so no GPU memory is taken."""
    options = _GPU_OPTIONS | ({} if squeezed else _UNSQUEEZED) if on_gpu else cpu_options or {}
    stats = lowered.compile(_UNOPTIMISED | options).memory_analysis()
    fixed = stats.argument_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes
    return XlaPlan(int(fixed), int(stats.temp_size_in_bytes))


@dataclass(frozen=True)
class Need:
    """`size` asks about the same program with values of other sizes, as at another batch."""

    account: Account
    on_gpu: bool
    scale: float = 1.0  # XLA's temporaries against the account's
    extra: int = 0  # what XLA counts among the arguments and results, and the account does not

    def confirmed(self, plan: XlaPlan, size: Size = own_size) -> "Need":
        fixed = self.account.fixed(size)
        temporary = self.account.peak_with(size) - fixed
        if not self.on_gpu:  # the CPU's libraries make a product in memory of their own, which no plan shows
            products = (size(life.value) for life in self.account.temporaries if life.makers[-1].name in (CONV, DOT))
            plan = plan._replace(temporary=max(plan.temporary, int(max(products, default=0))))
        if not temporary:
            return replace(self, extra=sum(plan) - fixed)
        return replace(self, scale=plan.temporary / temporary, extra=plan.fixed - fixed)

    def planned(self, size: Size = own_size) -> int:
        fixed = self.account.fixed(size)
        return round(fixed + self.extra + (self.account.peak_with(size) - fixed) * self.scale)

    def total(self, size: Size = own_size) -> int:
        if not self.on_gpu:
            return self.planned(size)
        conv = self._largest_conv(size)
        running = self.planned(size) * _PACKING + conv * _WORKSPACE
        return int(max(running, sum(map(size, self.account.program.inputs)) + conv * _TUNING_COPIES))

    def peak_within(self, available: int) -> float:
        """The account's peak at which a version of this program would need `available`."""
        fixed = self.account.fixed()
        planned = (available - self._largest_conv(own_size) * _WORKSPACE) / _PACKING if self.on_gpu else available
        return fixed + (planned - fixed - self.extra) / max(self.scale, 0.01)

    def _largest_conv(self, size: Size) -> float:
        return max((sum(map(size, tensors)) for tensors in self._convs), default=0)

    @cached_property
    def _convs(self) -> list[list[Any]]:
        return [[*op.inputs, *op.outputs] for op in self.account.program.every_op() if op.name == CONV]
