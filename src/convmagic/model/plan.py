"""A call's plan: the memory that it needs, what fills it, and the ways to need less."""

from __future__ import annotations

from dataclasses import dataclass

from convmagic.model.convs import Place

NEAR_MISS = 1.25  # a need allows for scratch space that may go unused, so up to this far over, a call may still run
NO_BATCH = "No batch axis that the work depends on was found."


@dataclass(frozen=True)
class Share:
    name: str
    bytes: int
    source: Place | None = None
    parts: tuple[Share, ...] = ()  # of a block


@dataclass(frozen=True)
class Batch:
    names: tuple[str, ...]
    axis: int
    size: int  # over all devices
    devices: int = 1
    largest: int | None = None  # over all devices; 0 if one example does not fit
    largest_image: tuple[int, ...] | None = None
    note: str | None = None


@dataclass(frozen=True)
class Option:
    """A way to need less. `id` is its fix's."""

    id: str
    title: str
    need: int
    fits: bool
    change: str
    cost: str
    code: str | None = None


@dataclass(frozen=True)
class Plan:
    """What one call needs, and what could be done about it. Sizes are for one device."""

    call: str
    platform: str
    need: int | None = None  # with room for cuDNN's scratch space
    planned: int | None = None
    estimate: bool = False  # XLA has not confirmed it
    imagined: bool = False  # it is for a GPU that the user described
    held: int = 0  # by the notebook's other arrays
    available: int | None = None
    curve: tuple[int, ...] = ()  # the memory in use as the step goes on
    moments: tuple[Share, ...] = ()  # for each point of the curve, the layer or operation that runs, and its line
    turn: int | None = None  # where in the curve the backward pass begins
    peak: tuple[Share, ...] = ()  # what is alive at its highest point, by block. It adds up to `planned`.
    lines: tuple[Share, ...] = ()  # the temporaries among that, by the line that made them
    options: tuple[Option, ...] = ()
    shares: tuple[Share, ...] = ()
    activations: tuple[Share, ...] = ()
    donation_saving: int = 0
    batch: Batch | None = None
    partial: bool = False
    caveats: tuple[str, ...] = ()


@dataclass(frozen=True)
class Fitting:
    """A call that was fitted."""

    line: str
    before: Plan
    after: Plan
