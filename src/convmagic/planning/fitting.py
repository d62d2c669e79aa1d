"""`convmagic.fit`: finds the jit in whatever kind of step it is given."""

import copy
import dataclasses
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import jax

from convmagic.planning.fitted_function import FittedFunction
from convmagic.planning.fitted_jit import FittedJit
from convmagic.probes.steps import inner_jit


def fit(step: Callable[..., Any], memory: int | None) -> Any:
    if not is_supported():
        raise RuntimeError(f"convmagic.fit cannot work with JAX {jax.__version__}. It is tested from 0.7.2 to 0.12.")
    if isinstance(step, functools.partial):
        return type(step)(fit(step.func, memory), *step.args, **step.keywords)
    if isinstance(step, types.MethodType) and inner_jit(step.__func__):
        return types.MethodType(fit(step.__func__, memory), step.__self__)
    match inner_jit(step):
        case (None, jitted):
            return FittedJit(jitted, memory)
        case (name, jitted):  # NNX's and Equinox's wrappers go on doing their own work around it
            wrapper = copy.copy(step)
            object.__setattr__(wrapper, name, FittedJit(jitted, memory))
            if not dataclasses.is_dataclass(step):  # NNX finds its updates under the wrapper that made the jit
                same = {"__hash__": lambda _: hash(step), "__eq__": lambda self, other: other is self or step == other}
                wrapper.__class__ = type(
                    type(step).__name__, (type(step),), same | {"__module__": type(step).__module__}
                )
            return wrapper
    return FittedFunction(step, memory)


def is_supported() -> bool:
    maker = getattr(sys.modules.get("jax._src.pjit"), "_cpp_pjit", None)
    return bool(maker) and hasattr(jax.lax, "optimization_barrier") and hasattr(jax.jit(abs), "_jit_info")
