"""Notices when an iterator or a random generator has moved on. Neither shows it in an attribute."""

import operator
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any

from convmagic.probes import references

_MOST_REFERENTS = 100


def shared() -> dict[str, Any]:
    """The generators behind the functions of `random` and `np.random`, by those names."""
    numpy = sys.modules.get("numpy.random.mtrand")
    return {"random": vars(random).get("_inst"), "np.random": getattr(numpy, "_rand", None)}


def is_stream(value: Any) -> bool:
    return _is_random(value) or hasattr(type(value), "__next__")


def watch(stream: Any) -> Callable[[], list[Any]]:
    """Returns a function that gives the stream if it has moved since."""
    count, held = _position(stream)

    def moved() -> list[Any]:
        count_now, held_now = _position(stream)
        return [] if count == count_now and list(map(id, held)) == list(map(id, held_now)) else [stream]

    return moved


def _is_random(value: Any) -> bool:
    numpy = sys.modules.get("numpy.random")
    return type(value) in (random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ()))


def _position(stream: Any) -> tuple[Any, list[Any]]:
    if _is_random(stream):
        return pickle.dumps(stream), []
    left = operator.length_hint(stream) if references.package_of(type(stream)) == "builtins" else None
    frame = getattr(stream, "gi_frame", None) if type(stream).__name__ == "generator" else None
    if frame:
        return frame.f_lasti, list(frame.f_locals.values())
    return left, references.referents(stream, _MOST_REFERENTS)
