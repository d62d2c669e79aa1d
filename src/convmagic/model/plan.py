"""A call's plan: the memory that it needs, and the batch that fits."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Share:
    name: str
    bytes: int


@dataclass(frozen=True)
class Batch:
    names: tuple[str, ...]
    axis: int
    size: int  # over all devices
    devices: int = 1
    largest: int | None = None  # over all devices; 0 if one example does not fit
    largest_image: tuple[int, ...] | None = None
    note: str | None = None

    @property
    def accumulation(self) -> tuple[int, int]:
        """(steps, batch for each) that make up the user's batch, exactly if a few more steps allow it."""
        each, most = self.size // self.devices, max((self.largest or 0) // self.devices, 1)
        fewest = -(-each // most)
        steps = next((n for n in range(fewest, 2 * fewest + 1) if each % n == 0), fewest)
        return steps, -(-each // steps) * self.devices


@dataclass(frozen=True)
class Plan:
    """Sizes are for one device."""

    call: str
    platform: str
    need: int | None = None  # with room for cuDNN's scratch space
    planned: int | None = None
    held: int = 0  # by the notebook's other arrays
    available: int | None = None
    shares: tuple[Share, ...] = ()
    activations: tuple[Share, ...] = ()
    donation_saving: int = 0
    batch: Batch | None = None
    partial: bool = False
    caveats: tuple[str, ...] = ()
