"""Recognises jitted steps among the notebook's variables, without running any of their code."""

import re
from typing import Any

from convmagic.probes.references import package_of

FITTED = "_convmagic_fitted"
_WRAPPERS = ("flax", "equinox")


def inner_jit(step: Any) -> tuple[str | None, Any] | None:
    """The `jax.jit` that a step is or wraps, after the name of the attribute that holds it."""
    if _is_jit(step):
        return None, step
    held = getattr(step, "__dict__", {}) if package_of(type(step)) in _WRAPPERS else {}
    return next(((name, value) for name, value in held.items() if _is_jit(value)), None)


def can_be_fitted(step: Any) -> bool:
    """A plain function is left out, since jitting it could change what it does."""
    found = inner_jit(step)
    return found is not None and hasattr(found[1], "_jit_info") and not is_fitted(step)


def is_fitted(step: Any) -> bool:
    found = inner_jit(step)
    return FITTED in getattr(found[1] if found else step, "__dict__", ())


def compiled_as(program: str, namespace: dict[str, Any]) -> list[str]:
    """The variables whose step has this name in XLA, such as `jit_train_step`."""
    steps = {
        name: found[1] for name, value in list(namespace.items()) if name[0] != "_" and (found := inner_jit(value))
    }
    words = re.findall(r"[^\W_]+", program)[1:]
    return [name for name, jit in steps.items() if re.findall(r"[^\W_]+", getattr(jit, "__name__", "")) == words]


def _is_jit(value: Any) -> bool:
    return type(value).__name__ in ("PjitFunction", "FittedJit")
