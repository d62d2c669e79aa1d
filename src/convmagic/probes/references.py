"""Reads what objects refer to, as the garbage collector sees it, so that none of the user's code runs."""

import gc
import itertools
from typing import Any

# These lead to the shell, and from there to every variable.
SHELL_PACKAGES = ("IPython", "ipykernel", "ipywidgets", "traitlets", "logging", "convmagic", "google")


def referents(value: Any, most: int) -> list[Any]:
    """What it refers to, up to about `most` objects. They are copied in one step, as threads may change it."""
    if type(value) is dict:
        return [*itertools.islice(value.values(), most), *itertools.islice(value, most)]
    return list(itertools.islice(value if type(value) in (list, tuple) else gc.get_referents(value), most))


def package_of(kind: type) -> str:
    """The top package of a type. Empty for one that names no module, as a C extension's may."""
    return str(getattr(kind, "__module__", None) or "").partition(".")[0]


def is_opaque(kind: type) -> bool:
    """Whether it belongs to the shell, or to no package."""
    return not (package := package_of(kind)) or package in SHELL_PACKAGES
