"""`convmagic.fit`, and what becomes of a call that is to be fitted."""

import contextlib
import functools
import hashlib
import sys
import traceback
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import jax

from convmagic.model.convs import Place
from convmagic.model.units import size, sizes_apart
from convmagic.probes import jax_private
from convmagic.probes.gpus import read_memory
from convmagic.steps import hooks
from convmagic.steps.call import Call
from convmagic.steps.hooks import Lowering, Policy
from convmagic.steps.need import room
from convmagic.steps.search import Variant, as_written, search

_SPARE = 0.98  # of what is available, since the next batch and the last results come and go
_LESS = 0.7  # of the room for temporaries, at each retry
_NO_CALL = (
    "convmagic.fit had nothing to fit, since {0} made no jitted call. "
    "Jit the part that computes, as in convmagic.fit(jax.jit({0}))."
)
_decided: "weakref.WeakKeyDictionary[Any, dict[Any, tuple[int, Any, bool]]]" = weakref.WeakKeyDictionary()


class Fitted:
    """Runs a function as it is, and fits the jitted calls that it makes."""

    def __init__(self, function: Callable[..., Any], memory: int | None) -> None:
        if not hooks.can_fit():
            raise RuntimeError(
                f"convmagic.fit cannot work with JAX {jax.__version__}. It is tested from 0.7.2 to 0.12."
            )
        functools.update_wrapper(self, function, updated=())
        self._function, self._policy = function, Policy(memory)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        policy = self._policy
        if jax_private.get("trace_state_clean")():
            with hooks.under(policy):
                results = self._function(*args, **kwargs)
            if not policy.met_a_call and not jax.config.jax_disable_jit:
                policy.met_a_call = True
                _warn(_NO_CALL.format(name if (name := getattr(self, "__name__", "")).isidentifier() else "step"))
            return results
        # It is part of a larger program, which is lowered after this has returned.
        hooks.marks.setdefault(mark := f"convmagic.fit.{policy.memory or ''}", Policy(policy.memory))
        with hooks.under(policy), jax.named_scope(mark):
            return self._function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_function", "_policy"):
            raise AttributeError(name)
        found = getattr(self._function, name)
        if name != "lower":
            return found

        def lower(*args: Any, **kwargs: Any) -> Any:
            with hooks.under(self._policy):
                return found(*args, **kwargs)

        return lower

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """Pickles by name if it is a decorator, since pickle would look for its function under that name."""
        name = getattr(self, "__qualname__", "")
        module: Any = sys.modules.get(getattr(self, "__module__", ""))
        is_named = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module) is self
        return name if is_named else (Fitted, (self._function, self._policy.memory))


def program_for(jaxpr: Any, lowering: Lowering, retries: int) -> Any:
    """The jaxpr to compile: a fitted one, or the same one if that fits or if fitting fails."""
    known, key = _decided.setdefault(jaxpr, {}), (lowering.policy, lowering.shardings, lowering.donated)
    if key not in known or known[key][0] < retries:
        try:
            variant, can_retry = _decide(Call(jaxpr, lowering), retries)
        except Exception as error:
            variant, can_retry, said = None, False, str(error).strip().partition("\n")[0][:200]
            _warn(
                f"convmagic.fit cannot transform {lowering.name} ({type(error).__name__}: {said}). It runs as written."
            )
        known[key] = retries, variant.jaxpr if variant and variant.changes else None, can_retry
    hooks.this_thread.was_fitted = known[key][2]
    return known[key][1] or jaxpr


def budget_within(available: int) -> int:
    return int(available * _SPARE)


def _decide(call: Call, retries: int) -> tuple[Variant | None, bool]:
    """Chooses the variant to run, and says whether a smaller one is worth a try if that should fail."""
    if (policy := call.policy) is None:
        return None, False
    policy.met_a_call |= not call.is_jaxs_own
    plain = as_written(call, call.platform == "gpu")
    fixed, before = plain.need.account.fixed(), plain.need.total()
    if before - fixed < hooks.SMALL and before <= (policy.memory or before):
        return None, False
    budget = policy.memory
    if budget is None and (available := room(read_memory(), plain.need.on_gpu, call.resident)[1]) is not None:
        budget = budget_within(available)
    is_shared = any(sharding and not sharding.is_fully_addressable for sharding in call.lowering.shardings)
    if is_shared and budget is not None:
        budget = _agreed(call, budget)
    if budget is None:
        _warn(f"convmagic.fit has no reading of the memory, so {call.name} runs as written. Give it memory=.")
        return None, False
    aim = int(fixed + (min(budget, before) - fixed) * _LESS**retries) if retries else budget
    variant = search(call, plain, aim, asks_xla=True)
    if (need := variant.need.total()) > budget:
        least, most = sizes_apart(need, budget)
        lead = f"convmagic.fit cannot bring this step within {most}: {call.name} needs {least} at the least."
        _warn(f"{lead} {obstacle(variant, budget)}")
    elif variant.changes and policy.announce:
        plain, about = variant.instead_of or plain, "about " * (not variant.need.is_confirmed)
        line = f"{call.name} now needs {about}{size(need)} instead of about {size(plain.need.total())}. "
        policy.announce(f"{line}It {variant.description}, for {variant.cost}.", call, (plain, variant))
    return variant, need <= aim and not is_shared


def obstacle(variant: Variant, budget: int) -> str:
    fixed, op = variant.need.account.fixed(), variant.obstacle
    if op is None or fixed > budget * 0.9:
        return f"Its arguments and results alone take {size(fixed)}."
    where = f" at {op.source}" if op.source else ""
    return f"What stands in the way is the {op.name}{where}, with what has to be whole there."


def _agreed(call: Call, budget: int) -> int:
    """Every process of `jax.distributed` has to choose the same program. The first one to ask sets the budget."""
    client = jax_private.get("global_state").client
    key = "convmagic/" + hashlib.sha256(f"{call.name} {call.avals}".encode()).hexdigest()
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # another has been first
        client.key_value_set(key, str(budget))
    return int(client.blocking_key_value_get(key, 60_000))


def _warn(message: str) -> None:
    """Warns at the user's own line."""
    places = (Place(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
    warnings.warn(
        message, RuntimeWarning, stacklevel=next((at for at, place in enumerate(places, 1) if place.is_users), 1)
    )
