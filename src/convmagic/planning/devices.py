"""How much of a value one device holds, and how much room that device has."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax

from convmagic.model.evidence import Evidence
from convmagic.model.gpu_memory import gpu_memory, once_started
from convmagic.planning.program import whole_bytes


def bytes_on_one_device(arguments: Iterable[Any]) -> Callable[[Any], int]:
    """XLA shards the values later. One that has an argument's shape, or a sharded argument's length, follows it."""
    by_shape: dict[tuple[int, ...], int] = {}
    by_length: dict[int, int] = {}
    for argument in arguments:
        shape, sharding = (
            tuple(getattr(argument, "shape", ())),
            None if is_traced(argument) else getattr(argument, "sharding", None),
        )
        part = sharding.shard_shape(shape) if isinstance(sharding, jax.sharding.NamedSharding) else shape
        by_shape[shape] = math.prod(shape) // max(math.prod(part), 1)
        if shape and part[0] < shape[0]:
            by_length[shape[0]] = shape[0] // part[0]

    def size(aval: Any) -> int:
        shape: tuple[int, ...] = getattr(aval, "shape", ())
        stacked = shape[1] if len(shape) > 2 else None  # a scan puts its own axis first
        split = (n for length, n in by_length.items() if shape and (shape[0] % length == 0 or stacked == length))
        return whole_bytes(aval) // (by_shape.get(shape) or next(split, 1))

    return size


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_resident(value: Any) -> bool:
    return isinstance(value, jax.Array) and not is_traced(value) and not value.is_deleted()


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


def is_whole_pool(evidence: Evidence, available: int) -> bool:
    """XLA squeezes a program to fit the pool's limit, whatever else is in the pool."""
    memory = gpu_memory(evidence, evidence.first_gpu)
    return bool(
        memory.allocator.kind in ("preallocated", "on-demand") and memory.cap and available >= memory.cap * 0.98
    )
