"""A jitted step whose traced program is changed so that it recomputes."""

import functools
import os
import sys
import threading
import traceback
import types
import warnings
from collections.abc import Callable
from typing import Any

import jax

from convmagic.model import settings
from convmagic.model.evidence import Evidence, Place
from convmagic.planning import choosing, devices, program
from convmagic.planning.need import CPU_OPTIONS, XlaPlan, ask_xla
from convmagic.planning.running import run
from convmagic.planning.tracing import describe_error
from convmagic.probes import gpus, system
from convmagic.probes.attempts import attempt
from convmagic.probes.steps import FITTED


class FittedJit:
    """A `jax.jit` with the same options. It notes each call's arguments, since a trace cannot see where they are."""

    def __init__(self, jitted: Any, memory: int | None) -> None:
        functools.update_wrapper(self, jitted._fun, updated=())
        setattr(self, FITTED, True)
        self._fun, self._jit_info, self._memory = jitted._fun, jitted._jit_info, memory
        self._given = threading.local()
        self._function = functools.wraps(self._fun, updated=())(lambda *args, **kwargs: self._traced(args, kwargs))
        self._nested = self._jit(self._function)
        self._unfitted = _jit_with(self._fun, self._jit_info._replace(compiler_options_kvs=()))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._with_arguments("__call__", args, kwargs)

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        return self._with_arguments("lower", args, kwargs)

    def trace(self, *args: Any, **kwargs: Any) -> Any:
        return self._with_arguments("trace", args, kwargs)

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        return self._unfitted.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        for jitted in (self._unfitted, self._nested, self._outermost):
            jitted.clear_cache()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __deepcopy__(self, memo: Any) -> "FittedJit":
        return self

    def _with_arguments(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # JAX takes compiler options only on the outermost jit.
        with_options = CPU_OPTIONS and sys.modules["jax._src.core"].trace_state_clean()
        self._given.arguments = args, kwargs
        try:
            return getattr(self._outermost if with_options else self._nested, method)(*args, **kwargs)
        finally:
            self._given.arguments = None

    @functools.cached_property
    def _outermost(self) -> Any:
        return self._jit(self._function, tuple(CPU_OPTIONS.items()) if jax.default_backend() == "cpu" else ())

    def _jit(self, function: Callable[..., Any], options: tuple[Any, ...] = ()) -> Any:
        own = self._jit_info.compiler_options_kvs
        return _jit_with(function, self._jit_info._replace(compiler_options_kvs=(*own, *options)))

    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The user's function runs once. All later versions are made from its trace."""
        leaves = jax.tree.leaves((args, kwargs))
        if jax.config.jax_disable_jit or not any(map(devices.is_traced, leaves)):  # as when JAX hunts for a NaN
            return self._fun(*args, **kwargs)
        trace, given = self._unfitted.trace(*args, **kwargs), self._given.arguments or (args, kwargs)

        def running(version: program.Program, *args: Any, **kwargs: Any) -> Any:
            arrays = filter(devices.is_traced, jax.tree.leaves((args, kwargs)))
            return jax.tree.structure(trace.out_info).unflatten(run(version, *arrays))

        def confirm(version: program.Program) -> XlaPlan | None:
            """None under a map, whose axes exist only there."""
            if sys.modules["jax._src.core"].get_axis_env().axis_sizes:
                return None
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about unusable donations, which the real call will give
                lowered = self._jit(lambda *a, **k: running(version, *a, **k)).lower(*given[0], **given[1])
            return ask_xla(lowered, jax.default_backend() == "gpu", CPU_OPTIONS)

        try:
            pairs = [pair for pair in zip(leaves, jax.tree.leaves(given), strict=True) if devices.is_traced(pair[0])]
            whole = program.read(trace.jaxpr, devices.bytes_on_one_device(array for _, array in pairs))
            held = zip(whole.inputs, pairs, strict=True)
            resident = sum(value.bytes for value, (_, array) in held if devices.is_resident(array))
            donated = [at for at, leaf in enumerate(jax.tree.leaves(trace.args_info)) if leaf.donated]
            chosen, trouble = choosing.choose(whole, donated, self._memory or _available(resident), confirm)
            results = None if chosen is None else [running(chosen, *args, **kwargs)]
        except Exception as error:
            results, trouble = None, cannot_transform(describe_error(error))
        if trouble:
            warn(trouble)
        return results[0] if results else self._unfitted(*args, **kwargs)


def cannot_transform(reason: str) -> str:
    return f"cannot transform this step, so it runs as it is ({reason})."


def warn(text: str) -> None:
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]
    level = next((level for level, file in enumerate(files, 1) if Place(file, 0).is_users), 1)
    warnings.warn(f"convmagic.fit {text}", RuntimeWarning, stacklevel=level)


def _jit_with(function: Callable[..., Any], info: Any) -> Any:
    return sys.modules["jax._src.pjit"]._cpp_pjit(function, info)


def _available(resident: int) -> int | None:
    env, readings = settings.relevant(os.environ), attempt(gpus.read_gpus) or ()
    evidence = Evidence(gpus=readings, host=attempt(system.read_host), env=env, jax_version=jax.__version__)
    return devices.room(evidence, jax.default_backend() == "gpu", resident)[1]
