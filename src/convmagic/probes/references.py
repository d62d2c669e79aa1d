"""Walks what objects refer to, as the garbage collector sees it, so that none of the user's code runs."""

import gc
import itertools
import math
import time
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

_PLAIN = (str, bytes, int, float, types.NoneType, types.CodeType, types.BuiltinFunctionType)
# These lead to the shell, and from there to every variable.
SHELL_PACKAGES = ("IPython", "ipykernel", "ipywidgets", "traitlets", "logging", "convmagic", "google")


def reachable(
    roots: Iterable[Any],
    children: Callable[[Any], Iterable[Any]],
    seen: set[int],
    most: int,
    until: float = math.inf,
) -> Iterator[Any]:
    """The nearest objects first, each once. It stops at about `most` objects, or at the monotonic time `until`."""
    queue = list(roots)
    for count, value in enumerate(queue):
        if count % 256 == 255 and time.monotonic() > until:
            return
        if id(value) not in seen and not issubclass(type(value), _PLAIN):
            seen.add(id(value))
            yield value
            queue += itertools.islice(children(value), max(most - len(queue), 0))


def referents(value: Any, most: int) -> list[Any]:
    """Up to `most` objects that it refers to. They are copied in one step, as other threads may change it."""
    if type(value) is dict:
        return [*itertools.islice(value.values(), most), *itertools.islice(value, most)]
    return list(itertools.islice(value if type(value) in (list, tuple) else gc.get_referents(value), most))


def package_of(kind: type) -> str:
    """The top package of a type. Empty for one that names no module, as a C extension's may."""
    return str(getattr(kind, "__module__", None) or "").partition(".")[0]


def is_opaque(kind: type, packages: Collection[str] = ()) -> bool:
    """Whether it belongs to the shell, to one of `packages`, or to none."""
    return not (package := package_of(kind)) or package in SHELL_PACKAGES or package in packages
