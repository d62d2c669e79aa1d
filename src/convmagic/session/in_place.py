"""The fixes that need no restart."""

import gc
import os
import sys
import traceback
from typing import Any

from convmagic.model.fix import Env, FreeMemory
from convmagic.model.units import size
from convmagic.probes import exceptions, frameworks, host
from convmagic.probes.attempts import attempt


def free(action: FreeMemory, shell: Any) -> str:
    return _free_torch_cache() if action.holder == "torch-cache" else _drop_traceback(shell)


def fit_step(name: str, shell: Any) -> tuple[Any, Any]:
    """Returns the variable's value before and after."""
    from convmagic.planning.fitting import fit

    before = shell.user_ns[name]
    after = shell.user_ns[name] = fit(before, None)
    return before, after


def unfit_step(name: str, before: Any, after: Any, shell: Any) -> str:
    if shell.user_ns.get(name) is not after:
        return f"{name} has been set anew since, so it stays as it is."
    shell.user_ns[name] = before
    return f"{name} is the step that you defined."


def set_env(env: Env) -> None:
    for name, value in env.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _free_torch_cache() -> str:
    def reserved() -> int:
        return sum(reserved for reserved, _ in frameworks.torch_memory().values())

    before = reserved()
    if cuda := frameworks.torch_cuda():
        gc.collect()
        cuda.empty_cache()
    return f"PyTorch gave back {size(before - reserved())}."


def _drop_traceback(shell: Any) -> str:
    def in_use() -> int:
        pools = [pool.in_use for pool in (attempt(frameworks.jax_pools) or {}).values() if pool]
        return sum(pools) if pools else host.read_host().own or 0

    before = in_use()
    for error in exceptions.chain(getattr(sys, "last_value", None)):
        traceback.clear_frames(error.__traceback__)
        for frame, _ in traceback.walk_tb(error.__traceback__):
            _ = frame.f_locals  # before Python 3.13 this is a copy, refreshed only when it is read
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)
    shell.InteractiveTB.tb = None
    gc.collect()
    return f"Dropping the traceback freed {size(max(before - in_use(), 0))}."
