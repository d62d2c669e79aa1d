"""Gets the program of a call that is to be checked, without running that program.

First the call is traced, with placeholders for its arrays, as long as it only computes. If it comes to anything else
before its step, as a training loop does, it runs with its real arguments and is stopped where the step is lowered.
"""

import contextlib
import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from convmagic.probes import jax_private
from convmagic.steps import CallError, hooks
from convmagic.steps.account import account
from convmagic.steps.call import Call
from convmagic.steps.guard import Stopped, callers, guarded, in_a_generator, spare_generators
from convmagic.steps.hooks import Lowering
from convmagic.steps.program import CONV, DOT, inner

_HOST_READS = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
_NEGLIGIBLE = 0.1  # of a step's peak
_CACHE_KEYS = itertools.count(1_000_000)
_ASK = "check the part that computes, as in %convcheck jax.jit(step)(params, batch)"


@dataclass(frozen=True)
class Captured:
    call: Call
    is_jitted: bool = True  # else each of its statements would be compiled by itself
    is_direct: bool = False  # the typed function is the jit itself
    stopped_at: str | None = None  # what the Python was about to do, after its step
    ran: bool = False  # its Python ran with real values, up to the step


class Arguments:
    """The arrays among a call's arguments."""

    def __init__(self, args: dict[str, Any], kwargs: dict[str, Any]) -> None:
        """`args` go by their text in the call."""
        self.args, self.kwargs = args, kwargs
        nnx: Any = sys.modules.get("flax.nnx")
        kinds = (nnx.Module, nnx.Optimizer, nnx.Rngs, nnx.Metric) if nnx else ()
        flat, self._tree = jax.tree_util.tree_flatten_with_path(
            [*args.values(), *kwargs.values()], is_leaf=lambda value: isinstance(value, kinds)
        )
        given = [*args, *kwargs]
        named = [(given[path[0].idx] + jax.tree_util.keystr(path[1:]), leaf) for path, leaf in flat]
        self._nodes = [at for at, (_, leaf) in enumerate(named) if isinstance(leaf, kinds)]
        self._count = len(named)
        if self._nodes:  # taken apart together, so that the trace gets copies that share what these share
            self._graph, state = nnx.split([named[at][1] for at in self._nodes])
            flat, self._state = jax.tree_util.tree_flatten_with_path(state)
            for (first, *rest), leaf in flat:
                keys = "".join(f".{key.key}" for key in rest if hasattr(key, "key"))
                named.append((named[self._nodes[first.key]][0] + keys, leaf))
        self._leaves = [leaf for _, leaf in named]
        self.names = [name for name, leaf in named if _is_array(leaf)]
        self.arrays = list(filter(_is_array, self._leaves))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: array.shape for name, array in zip(self.names, self.arrays, strict=True)}

    def with_arrays(self, arrays: tuple[Any, ...]) -> tuple[list[Any], dict[str, Any], list[Any]]:
        """(args, kwargs, the NNX objects among them)"""
        given, nodes = iter(arrays), []
        leaves = [next(given) if _is_array(leaf) else leaf for leaf in self._leaves]
        if self._nodes:
            nodes = sys.modules["flax.nnx"].merge(self._graph, self._state.unflatten(leaves[self._count :]))
            for at, node in zip(self._nodes, nodes, strict=True):
                leaves[at] = node
        values = self._tree.unflatten(leaves[: self._count])
        return values[: len(self.args)], dict(zip(self.kwargs, values[len(self.args) :], strict=True)), nodes


def capture(function: Callable[..., Any], arguments: Arguments) -> Captured:
    """Raises CallError, and whatever the call itself raises."""
    hooks.install()
    # JAX keeps traces by this otherwise idle setting, so the real call does not get one from before a later edit.
    with jax_private.get("jax_xla_profile_version")(next(_CACHE_KEYS)):
        jaxpr, stopped = _traced(function, arguments)
        if stopped and stopped.framework:
            said = f"this one uses {stopped.framework}; type one on JAX or NumPy arrays"
            raise CallError(f"only JAX calls can be checked, and {said}")
        if step := _step_in(jaxpr, arguments, is_whole=not stopped):
            return replace(step, stopped_at=str(stopped) if stopped else None)
        if not stopped:
            if not inner(jaxpr).eqns:
                raise CallError("only JAX calls can be checked, and this one's Python ran without a JAX operation")
            lowering = Lowering.of(arguments.arrays, {"name": "the call", "donated_invars": ()}, hooks.current_policy())
            return Captured(Call(jaxpr, lowering, arguments.names), is_jitted=False)
        if any(isinstance(array, jax.ShapeDtypeStruct) for array in arguments.arrays):
            raise CallError(f"the call would {stopped} before any jitted step, and needs real arrays for that; {_ASK}")
        return Captured(_run_up_to_the_step(function, arguments), ran=True)


def _traced(function: Callable[..., Any], arguments: Arguments) -> tuple[Any, Stopped | None]:
    stopped: list[Stopped] = []
    keras: Any = sys.modules.get("keras")

    def body(*arrays: Any) -> list[Any]:
        args, kwargs, nodes = arguments.with_arrays(arrays)
        try:
            unchanged = keras.StatelessScope(initialize_variables=False) if hasattr(keras, "StatelessScope") else None
            spare_generators([function, arguments.args, arguments.kwargs], placeholders=True)
            with unchanged or contextlib.nullcontext(), guarded(placeholders=True):
                result = function(*args, **kwargs)
        except (Stopped, Exception) as error:
            is_read = isinstance(error, _HOST_READS) or "Tracer.__format__" in str(error)
            if not (isinstance(error, Stopped) or is_read or type(error).__name__ == "TraceContextError"):
                raise
            stopped.append(
                error if isinstance(error, Stopped) else Stopped("read a value" if is_read else "change a model")
            )
            return []
        given = set(map(id, arrays))
        changed = [leaf for leaf in jax.tree.leaves(nodes) if id(leaf) not in given]
        return [leaf for leaf in (*jax.tree.leaves(result), *changed) if isinstance(leaf, jax.core.Tracer)]

    return jax.make_jaxpr(body)(*map(_struct, arguments.arrays)), next(iter(stopped), None)


def _step_in(closed: Any, arguments: Arguments, is_whole: bool) -> Captured | None:
    """The jitted call that does the work. None if a whole trace has several, such as a backbone and its head."""
    jaxpr = inner(closed)
    given = {id(var): at for at, var in enumerate(jaxpr.invars)}
    constants = dict(zip(map(id, jaxpr.constvars), closed.consts, strict=False))

    def call_of(equation: Any) -> Call:
        params, places = equation.params, [given.get(id(var)) for var in equation.invars]
        arrays = [constants.get(id(var), getattr(var, "val", None)) for var in equation.invars]
        arrays = [own if at is None else arguments.arrays[at] for at, own in zip(places, arrays, strict=True)]
        marks = (hooks.marks[part.name] for part in equation.source_info.name_stack.stack if part.name in hooks.marks)
        lowering = Lowering.of(arrays, params, next(marks, hooks.current_policy()))
        names = ["" if at is None else arguments.names[at] for at in places]
        if "call_jaxpr" not in params:
            return Call(params["jaxpr"], lowering, names)
        lowering = lowering._replace(
            shardings=(None,) * len(arrays), replicas=params["axis_size"], axis_name=params["axis_name"]
        )
        return Call(jax_private.find("ClosedJaxpr")(params["call_jaxpr"], ()), lowering, names)

    calls = [call_of(equation) for equation in jaxpr.eqns if "donated_invars" in equation.params]
    loose = {equation.primitive.name for equation in jaxpr.eqns} & {CONV, DOT, "scan", "while", "shard_map"}
    if not calls or loose:
        return None
    peaks = {call: account(call.program).peak for call in calls}
    step = max(calls, key=peaks.__getitem__)
    if len(jaxpr.eqns) == 1 and is_whole:
        return Captured(step, is_direct=True)
    is_alone = all(peak <= peaks[step] * _NEGLIGIBLE for call, peak in peaks.items() if call is not step)
    return Captured(step) if _is_step(step) and not step.is_jaxs_own and (is_alone or not is_whole) else None


def _trains(call: Call) -> bool:
    return bool(call.donated) or any(op.backward for op in call.program.every_op())


def _is_step(call: Call) -> bool:
    """Whether it does real work, unlike making a key or scaling a batch."""
    if _trains(call) or any(op.name in (CONV, DOT) for op in call.program.every_op()):
        return True
    return not call.is_jaxs_own and account(call.program).peak >= hooks.SMALL


def is_large(call: Call) -> bool:
    """Whether it is a program's own call, and worth a plan. One that only draws the first weights is not."""
    usage, names = account(call.program), {op.name for op in call.program.every_op()}
    only_draws = "random_bits" in names and names.isdisjoint((CONV, DOT, "scan", "while"))
    return usage.peak - usage.fixed() >= hooks.SMALL and not (only_draws or call.is_jaxs_own)


def _run_up_to_the_step(function: Callable[..., Any], arguments: Arguments) -> Call:
    found: list[Call] = []
    entry = sys._getframe()

    def hear(jaxpr: Any, lowering: Lowering) -> None:
        call, frames = Call(jaxpr, lowering), callers(sys._getframe(), entry)
        if (_trains(call) and can_end(frames)) if in_a_generator(frames) else _is_step(call):
            found.extend([] if call.is_jaxs_own else [call])
            raise Stopped("compute outside any jit")

    if "keras" in sys.modules and arguments.kwargs.get("callbacks"):
        raise CallError("its callbacks would start, and may write files; leave out callbacks=")
    try:
        spare_generators([function, arguments.args, arguments.kwargs], placeholders=False)
        with hooks.with_state(listener=hear), guarded(placeholders=False) as can_end:
            function(*arguments.args.values(), **arguments.kwargs)
    except Stopped as stopped:
        if found:
            return found[0]
        what = f"only JAX calls can be checked, and this one uses {stopped.framework}" if stopped.framework else None
        raise CallError(
            f"{what or f'the call was stopped where it would {stopped}, before any jitted step'}. "
            f"Its Python ran once, up to there; {_ASK}"
        ) from None
    raise CallError(f"the call's Python ran once, to its end, and made no jitted step; {_ASK}")


def _is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "OUS"
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct)


def _struct(value: Any) -> Any:
    sharding = getattr(value, "sharding", None)
    dtype = jax.dtypes.canonicalize_dtype(value.dtype) if isinstance(value, np.ndarray) else value.dtype
    return jax.ShapeDtypeStruct(value.shape, dtype, sharding=sharding if hasattr(sharding, "spec") else None)
