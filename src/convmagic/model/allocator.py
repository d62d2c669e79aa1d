"""What JAX's allocator takes of a GPU and where it stops, for each setting and JAX version."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from convmagic.model import settings
from convmagic.model.units import release

Kind = Literal[
    "preallocated",  # one region, taken at the first allocation
    "growing",  # the same, and then further regions
    "on-demand",  # regions that double in size
    "unified",  # regions that may lie in RAM
    "cuda_async",  # the driver's own pool
    "vmm",  # no pool, but a cap
    "platform",  # neither
]

_DEFAULT_SHARE = 0.75
_GROWS_FROM = (0, 12, 1)
_POLICY = re.compile(rf"{settings.FRACTION_POLICY}=(\d*\.?\d+)(?:(\+)|-(\d*\.?\d+))?(?!\S)")


@dataclass(frozen=True)
class Allocator:
    """Shares are of the GPU's memory, less what its driver reserves."""

    kind: Kind
    start: float  # taken up front
    cap: float | None  # None: only the GPU limits it
    set_by_flag: bool = False  # a flag overrides the fraction variables

    @property
    def has_regions(self) -> bool:
        """Free pieces of different regions never join, nor do those on either side of an array."""
        return self.kind in ("preallocated", "growing", "on-demand", "unified")


def allocator_for(env: Mapping[str, str], jax_version: str | None) -> Allocator:
    name, up_front, fraction = settings.allocator(env), settings.preallocates(env), settings.fraction(env)
    share = fraction if fraction and 0 < fraction <= 1 else _DEFAULT_SHARE
    if name == "cuda_async":  # its bytes_limit is only how much the driver keeps for it when it is idle
        return Allocator("cuda_async", share if up_front else 0, None)
    if name == "vmm":
        return Allocator("vmm", 0, share)
    if name in ("platform", "address"):
        return Allocator("platform", 0, None)
    if settings.unified_memory(env):
        return Allocator("unified", 0, max(1.0, fraction or 1))

    cap, policy = share, None
    if release(jax_version) >= _GROWS_FROM:
        if policy := next(reversed(_POLICY.findall(env.get(settings.XLA_FLAGS, ""))), None):
            share, cap = float(policy[0]), 1 if policy[1] else float(policy[2] or policy[0])
        elif fraction is None:
            cap = 1
    if not up_front:
        return Allocator("on-demand", 0, share, bool(policy))
    return Allocator("growing" if cap > share else "preallocated", share, cap, bool(policy))
