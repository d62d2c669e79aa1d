"""The places in JAX that every jitted call passes once: where it is lowered, and where it first runs.

Later calls take JAX's C++ path and never come here. This file imports JAX only when a call is large or is to be fitted.
"""

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, NamedTuple

from convmagic.model import settings
from convmagic.probes import jax_private

SMALL = 2**24  # bytes that are not worth a reading of the machine
_MOST_RETRIES = 3


class Policy:
    """Fit what needs more than `memory`, or than is available. JAX keeps the programs of each policy apart."""

    def __init__(self, memory: int | None = None, announce: Callable[..., None] | None = None) -> None:
        """`announce` is given a fitted call's line, the call, and its variants before and after."""
        self.memory, self.announce, self.met_a_call = memory, announce, False


class Lowering(NamedTuple):
    """What JAX knows of a call besides its program. It holds no array, so it may be kept."""

    name: str
    shardings: tuple[Any, ...]
    on_device: tuple[bool, ...]
    donated: tuple[int, ...]
    policy: Policy | None = None
    replicas: int = 0  # of a pmap before JAX 0.8, whose program is that of one device
    axis_name: Any = None

    @classmethod
    def of(cls, args: Any, params: dict[str, Any], policy: Policy | None) -> "Lowering":
        declared = params.get("in_shardings") or [None] * len(args)
        shardings = (own if hasattr(own, "spec") else _sharding(arg) for arg, own in zip(args, declared, strict=True))
        is_there = (getattr(arg, "sharding", None) is not None and not getattr(arg, "is_np_array", 0) for arg in args)
        donated = (at for at, flag in enumerate(params["donated_invars"]) if flag)
        return cls(str(params["name"]), tuple(shardings), tuple(is_there), tuple(donated), policy)


class _Thread(threading.local):
    listener: Callable[[Any, Lowering], None] | None = None
    is_ours = False  # convmagic itself is lowering something
    retries = 0
    was_fitted = False


class _EveryThread:
    """What `convmagic run` asks of every call."""

    policy: Policy | None = None
    listener: Callable[[Any, Lowering], None] | None = None
    budget: int | None = None  # beyond which a call is stopped


EVERY_CALL = Policy(announce=lambda line, *_: print(f"convmagic: {line}"))
every_thread = _EveryThread()
marks: dict[str, Policy] = {}  # by the name of the scope that a fitted function leaves in an outer trace
lowered: "weakref.WeakKeyDictionary[Any, Lowering]" = weakref.WeakKeyDictionary()  # by jaxpr, the newest last
raised: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()  # by jaxpr, of its last error
this_thread = _Thread()
_passed: "weakref.WeakSet[Any]" = weakref.WeakSet()
_watchers: set[object] = set()
_setting: Any = None


def watch(watcher: object, on: bool) -> None:
    """While anyone watches, a call that cannot fit is stopped, and the environment can have every call fitted."""
    (_watchers.add if on else _watchers.discard)(watcher)


def install() -> bool:
    """Returns whether JAX is imported far enough. The hooks stay, and do nothing unasked."""
    global _setting
    if not all(map(jax_private.find, ("_resolve_and_lower", "_pjit_call_impl_python", "ExecuteReplicated"))):
        return False
    _wrap(sys.modules[jax_private.module_of("_resolve_and_lower")], "_resolve_and_lower", _lower)
    _wrap(sys.modules[jax_private.module_of("_pjit_call_impl_python")], "_pjit_call_impl_python", _call)
    _wrap(jax_private.find("ExecuteReplicated"), "__call__", _execute)
    if jax_private.find("lower_parallel_callable"):
        _wrap(sys.modules[jax_private.module_of("lower_parallel_callable")], "lower_parallel_callable", _lower_pmap)
    _setting = _setting or jax_private.new_setting("convmagic_policy")
    return True


def can_fit() -> bool:
    return install() and _setting is not None


@contextlib.contextmanager
def under(policy: Policy) -> Iterator[None]:
    before = _setting.swap_local(policy)
    try:
        yield
    finally:
        _setting.set_local(before)


@contextlib.contextmanager
def with_state(**state: Any) -> Iterator[None]:
    before = {name: getattr(this_thread, name) for name in state}
    vars(this_thread).update(state)
    try:
        yield
    finally:
        vars(this_thread).update(before)


def current_policy() -> Policy | None:
    if _setting is None:
        return None
    in_notebook = EVERY_CALL if _watchers and os.environ.get(settings.FIT) == "1" else None
    return _setting.value or every_thread.policy or in_notebook


def fingerprint(error: BaseException) -> int:
    """Identifies an error without keeping it, and so its frames' arrays. Its id alone may be reused."""
    return hash((id(error), str(error)))


def _wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    real = getattr(owner, name)
    real = getattr(real, "_convmagic_real", real)

    @functools.wraps(real)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        try:
            return real(*args, **kwargs) if this_thread.is_ours else hook(real, *args, **kwargs)
        except Exception as error:
            error.__traceback__ = _without_hooks(error.__traceback__)
            raise

    hooked._convmagic_real = real  # type: ignore[attr-defined]
    setattr(owner, name, hooked)


def _without_hooks(entry: TracebackType | None) -> TracebackType | None:
    """Takes the hooks' frames out of a traceback, so that an error looks as it always does."""
    while entry and entry.tb_frame.f_globals is globals():
        entry = entry.tb_next
    return entry


def _sharding(argument: Any) -> Any:
    sharding = getattr(argument, "sharding", None)
    return sharding if hasattr(sharding, "spec") else None


def _program_for(jaxpr: Any, lowering: Lowering) -> Any:
    if this_thread.listener:
        this_thread.listener(jaxpr, lowering)
        return jaxpr
    if every_thread.listener:
        every_thread.listener(jaxpr, lowering)
    lowered.pop(jaxpr, None)
    lowered[jaxpr] = lowering
    if lowering.policy is None and not marks:
        return jaxpr
    from convmagic.steps import fitting

    return fitting.program_for(jaxpr, lowering, this_thread.retries)


def _lower(real: Callable[..., Any], args: Any, *more: Any, **params: Any) -> Any:
    __tracebackhide__ = True
    policy, lowering, args = current_policy(), None, list(args)
    if params.get("lowering_platforms", ()) is None and (policy or _watchers or marks or this_thread.listener):
        with contextlib.suppress(Exception):  # a call of a kind that is not known here runs as it is
            lowering = Lowering.of(args, params, policy)
    if lowering and (program := _program_for(params["jaxpr"], lowering)) is not params["jaxpr"]:
        from convmagic.steps.call import barrier_options

        params["jaxpr"] = program
        params["compiler_options_kvs"] += tuple(barrier_options().items())
    return real(args, *more, **params)


def _lower_pmap(real: Callable[..., Any], *args: Any, **params: Any) -> Any:
    __tracebackhide__ = True
    if "closed_jaxpr" in params and params["lowering_platforms"] is None:
        _, axis, size, _, _, name, _, flags, *_ = args
        count, donated = len(flags), tuple(at for at, flag in enumerate(flags) if flag)
        lowering = Lowering(name, (None,) * count, (True,) * count, donated, current_policy(), size, axis)
        params["closed_jaxpr"] = _program_for(params["closed_jaxpr"], lowering)
    return real(*args, **params)


def _call(real: Callable[..., Any], *args: Any, **params: Any) -> Any:
    """A fitted program that proves too big, when it is tuned or stopped, is fitted again to less."""
    __tracebackhide__ = True
    retries = 0
    while True:
        try:
            with with_state(retries=retries, was_fitted=False):
                try:
                    return real(*args, **params)
                except Exception as error:
                    raised[params["jaxpr"]] = fingerprint(error)
                    can_retry = this_thread.was_fitted and retries < _MOST_RETRIES and "RESOURCE_EXH" in str(error)
                    if not can_retry or any(arg.is_deleted() for arg in args if hasattr(arg, "is_deleted")):
                        raise
        except BaseException:
            if "keras" in sys.modules:
                from convmagic.steps.stopping import give_keras_its_weights

                with contextlib.suppress(Exception):
                    give_keras_its_weights()
            raise
        retries += 1


def _execute(real: Callable[..., Any], program: Any, *args: Any) -> Any:
    __tracebackhide__ = True
    if program not in _passed and (_watchers or current_policy()):
        reason = None
        with contextlib.suppress(Exception):
            stats = program.xla_executable.get_compiled_memory_stats()
            if stats.temp_size_in_bytes + stats.output_size_in_bytes >= SMALL or every_thread.budget:
                from convmagic.steps.stopping import reason_to_stop

                reason = reason_to_stop(program.xla_executable, stats, args, every_thread.budget)
        if reason:
            raise jax_private.runtime_error(reason)
        _passed.add(program)
    return real(program, *args)
