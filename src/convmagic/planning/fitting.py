"""`convmagic.fit`: the same jitted step, with its traced program changed so that it recomputes."""

import copy
import dataclasses
import functools
import os
import sys
import threading
import traceback
import types
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax

from convmagic.model import settings
from convmagic.model.evidence import Evidence, Place
from convmagic.model.units import release, size, sizes_apart
from convmagic.planning import devices, program
from convmagic.planning.account import account
from convmagic.planning.need import CPU_OPTIONS, UNCONFIRMED, Need, XlaPlan, ask_xla
from convmagic.planning.protection import nnx_types
from convmagic.planning.recomputing import recomputing
from convmagic.probes import gpus, host
from convmagic.probes.attempts import attempt
from convmagic.probes.steps import FITTED, inner_jit

_SURELY_FITS = 4  # times the account's peak. Then XLA need not be asked.
_MOST_COMPILATIONS = 4
_WASTEFUL = 0.8  # of the budget. A version that needs less recomputes more than it has to.


def fit(step: Callable[..., Any], memory: int | None) -> Any:
    if not is_supported():
        raise RuntimeError(f"convmagic.fit cannot work with JAX {jax.__version__}. It is tested from 0.7.2 to 0.12.")
    if isinstance(step, functools.partial):
        return functools.partial(fit(step.func, memory), *step.args, **step.keywords)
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
    return _Unjitted(step, memory)


def is_supported() -> bool:
    maker = getattr(sys.modules.get("jax._src.pjit"), "_cpp_pjit", None)
    return bool(maker) and hasattr(jax.lax, "optimization_barrier") and hasattr(jax.jit(abs), "_jit_info")


class FittedJit:
    """A `jax.jit` with the same options. It notes each call's arguments, since a trace cannot see where they are."""

    def __init__(self, jitted: Any, memory: int | None) -> None:
        functools.update_wrapper(self, jitted._fun, updated=())
        setattr(self, FITTED, True)
        self._fun, self._jit_info, self._memory = jitted._fun, jitted._jit_info, memory
        self._given = threading.local()
        traced = functools.wraps(self._fun, updated=())(lambda *args, **kwargs: self._traced(args, kwargs))
        self._nested = self._jit(traced)
        self._cpu_options = CPU_OPTIONS if release(jax.__version__) < (0, 8) else {}
        self._traced_function = traced

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._with_arguments("__call__", args, kwargs)

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        return self._with_arguments("lower", args, kwargs)

    def trace(self, *args: Any, **kwargs: Any) -> Any:
        return self._with_arguments("trace", args, kwargs)

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any:
        return self._jit(self._fun).eval_shape(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _with_arguments(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # JAX takes compiler options only on the outermost jit.
        with_options = self._cpu_options and sys.modules["jax._src.core"].trace_state_clean()
        self._given.arguments = args, kwargs
        try:
            return getattr(self._outermost if with_options else self._nested, method)(*args, **kwargs)
        finally:
            self._given.arguments = None

    @functools.cached_property
    def _outermost(self) -> Any:
        options = tuple(self._cpu_options.items()) if jax.default_backend() == "cpu" else ()
        return self._jit(self._traced_function, options)

    def _jit(self, function: Callable[..., Any], options: tuple[Any, ...] = ()) -> Any:
        info = self._jit_info._replace(compiler_options_kvs=(*self._jit_info.compiler_options_kvs, *options))
        return sys.modules["jax._src.pjit"]._cpp_pjit(function, info)

    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The user's function runs once. All later versions are made from its trace."""
        leaves, structure = jax.tree.flatten((args, kwargs))
        slots = [at for at, leaf in enumerate(leaves) if devices.is_traced(leaf)]
        results: list[Any] = []

        def flat(*arrays: Any) -> list[Any]:
            known = dict(zip(slots, arrays, strict=True))
            inner = structure.unflatten([known.get(at, leaf) for at, leaf in enumerate(leaves)])
            # A static argument stays the very object that it was.
            keep = functools.partial(_if_dynamic, {id(leaves[at]) for at in slots})
            named = {name: keep(kwargs[name], inner[1][name]) for name in kwargs}
            outputs, shape = jax.tree.flatten(self._fun(*map(keep, args, inner[0]), **named))
            results.append(shape)
            return list(outputs)

        closed = jax.make_jaxpr(flat)(*(leaves[at] for at in slots))

        def running(version: program.Program | None, *args: Any, **kwargs: Any) -> Any:
            arrays = [leaf for leaf in jax.tree.leaves((args, kwargs)) if devices.is_traced(leaf)]
            if version is None:
                return results[0].unflatten(sys.modules["jax._src.core"].jaxpr_as_fun(closed)(*arrays))
            return results[0].unflatten(program.run(version, *arrays))

        given = self._given.arguments or (args, kwargs)

        def confirm(version: program.Program) -> XlaPlan:
            lowered = self._jit(lambda *a, **k: running(version, *a, **k)).lower(*given[0], **given[1])
            return ask_xla(lowered, jax.default_backend() == "gpu", self._cpu_options)

        try:
            arrays = [leaf for at, leaf in enumerate(jax.tree.leaves(given)) if at in set(slots)]
            donated = {id(leaf) for leaf in self._donated(args, kwargs)}
            whole = program.read(closed, devices.bytes_on_one_device(arrays))
            gone = [i for i, at in enumerate(slots) if id(leaves[at]) in donated]
            resident = sum(v.bytes for v, array in zip(whole.inputs, arrays, strict=True) if devices.is_resident(array))
            chosen = _choose(whole, gone, self._memory or _available(resident), confirm)
        except Exception as error:
            _warn(f"cannot transform this step, so it runs as it is ({type(error).__name__}: {str(error)[:200]}).")
            chosen = None
        return running(chosen, *args, **kwargs)

    def _donated(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        by_place = [arg for at, arg in enumerate(args) if at in self._jit_info.donate_argnums]
        return list(jax.tree.leaves((by_place, [kwargs.get(name) for name in self._jit_info.donate_argnames])))


class _Unjitted:
    """Jits a plain function. Arrays and floats are traced, and all else is static."""

    def __init__(self, step: Callable[..., Any], memory: int | None) -> None:
        functools.update_wrapper(self, step, updated=())
        self._step, self._memory = step, memory

        @functools.wraps(step, assigned=("__name__",), updated=())
        def flat(static: Any, arrays: list[Any]) -> Any:
            rest = iter(arrays)
            args, kwargs = static[0].unflatten([next(rest) if leaf is None else leaf[1] for leaf in static[1]])
            return step(*args, **kwargs)

        del flat.__wrapped__
        self._jit = FittedJit(jax.jit(flat, static_argnums=0), memory)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._jit(*self._split(args, kwargs))

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        return self._jit.lower(*self._split(args, kwargs))

    def _split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
        kinds = nnx_types()
        leaves, structure = jax.tree.flatten((args, kwargs), lambda value: isinstance(value, kinds))
        if any(isinstance(leaf, kinds) for leaf in leaves):  # their updates would be lost
            raise TypeError("This step takes NNX objects, so give convmagic.fit the step after nnx.jit.")
        static = tuple(None if isinstance(v, float) or hasattr(v, "dtype") else (type(v), v) for v in leaves)
        return (structure, static), [leaf for leaf, fixed in zip(leaves, static, strict=True) if fixed is None]


def _if_dynamic(traced: set[int], original: Any, rebuilt: Any) -> Any:
    return rebuilt if any(id(leaf) in traced for leaf in jax.tree.leaves(original)) else original


def _available(resident: int) -> int | None:
    env, readings = settings.relevant(os.environ), attempt(gpus.read_gpus) or ()
    evidence = Evidence(gpus=readings, host=attempt(host.read_host), env=env, jax_version=jax.__version__)
    return devices.room(evidence, jax.default_backend() == "gpu", resident)[1]


def _choose(
    whole: program.Program, donated: list[int], budget: int | None, confirm: Callable[[program.Program], XlaPlan]
) -> program.Program | None:
    """None for the step as it is. Each of XLA's plans corrects the account, for the next try."""
    if budget is None:
        _warn("cannot read how much memory is available, so the step runs as it is. Pass memory=.")
        return None
    need = Need(account(whole, donated), jax.default_backend() == "gpu")
    if need.total() * _SURELY_FITS <= budget:
        return None
    if need.on_gpu and need.total() > budget:
        need = replace(need, scale=UNCONFIRMED)  # which often saves a second compilation
    tried: dict[float, Need] = {}  # by their work, which tells the versions apart
    aim = 1.0
    for _ in range(2 * _MOST_COMPILATIONS):
        version = recomputing(whole, donated, need.peak_within(int(budget * aim)))
        if version.work in tried:
            if tried[version.work].total() <= budget or version.peak > need.peak_within(int(budget * aim)):
                break
            aim *= 0.9
            continue
        need = tried[version.work] = replace(need, account=version).confirmed(confirm(version.program))
        enough = need.total() <= budget and (version.program is whole or need.total() >= budget * _WASTEFUL)
        if enough or len(tried) == _MOST_COMPILATIONS:
            break
        aim = 0.98
    fitting = [work for work, need in tried.items() if need.total() <= budget]
    best = tried[min(fitting)] if fitting else min(tried.values(), key=Need.total)
    if not fitting:
        _warn(_shortfall(best, whole, budget))
    return None if best.account.program is whole else best.account.program


def _shortfall(best: Need, whole: program.Program, budget: int) -> str:
    least, wanted = sizes_apart(best.total(), budget)
    said = f"cannot bring this step within {wanted}. The least that it can reach is {least}, and it runs with that."
    if best.account.program is whole:
        loops = {
            op.name for op in whole.ops if any(inside.backward for body in op.bodies for inside in body.every_op())
        }
        if not any(op.backward for op in whole.every_op()):
            said += " The step takes no gradient, so it saves nothing that could be recomputed."
        elif closed := sorted(loops & {"while", "cond", "xla_pmap"}):
            said += f" It cannot change what is inside {' or '.join(closed)}."
    fixed = size(best.account.fixed() + best.extra)
    return (
        f"{said} The arguments and results take {fixed}. Donate the arguments, accumulate gradients, use bfloat16 or "
        "take a smaller batch: %convcheck on the call gives each one's need."
    )


def _warn(text: str) -> None:
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())]
    level = next((level for level, file in enumerate(files, 1) if Place(file, 0).is_users), 1)
    warnings.warn(f"convmagic.fit {text}", RuntimeWarning, stacklevel=level)
