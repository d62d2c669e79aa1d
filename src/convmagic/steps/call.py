"""One jitted call: its program, how much of each value a device holds, and XLA's plan for it."""

import math
import re
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property, partial
from typing import Any

import jax

from convmagic.model.units import release
from convmagic.probes.attempts import in_thread
from convmagic.probes.program import same_name
from convmagic.steps import hooks
from convmagic.steps.hooks import Lowering, Policy
from convmagic.steps.need import XlaPlan
from convmagic.steps.program import Program, Value, defined_at, inner, is_jaxs_own, read, whole_bytes
from convmagic.steps.running import run

_UNOPTIMISED = {"xla_backend_optimization_level": 0}  # only the buffers matter. For a GPU it would take longer.
_UNTUNED = {"xla_gpu_autotune_level": 0}  # so no GPU memory is taken
# XLA's own recomputation aims at the whole pool, whatever else is in there, and works only at some sizes.
_NO_RECOMPUTING = {"xla_disable_hlo_passes": "rematerialization"}
_PMAP = "_fun"  # from JAX 0.8, the name of every pmap's program


class Call:
    def __init__(self, jaxpr: Any, lowering: Lowering, names: list[str] | None = None) -> None:
        """`names` are those of its arrays, such as `state.params['kernel']`."""
        self.jaxpr, self.lowering = jaxpr, lowering
        self.name, self.donated = "pmap" if lowering.name == _PMAP else lowering.name, lowering.donated
        self.avals = [var.aval for var in inner(jaxpr).invars]
        own = getattr(getattr(inner(jaxpr), "debug_info", None), "arg_names", None) or ()
        names = names or list(own if len(own) == len(self.avals) else [""] * len(self.avals))
        self.names = [name or f"array {at + 1}" for at, name in enumerate(names)]
        self._parts: dict[tuple[int, ...], int] = {}  # by shape
        self._lengths: dict[int, int] = {}
        for aval, sharding in zip(self.avals, lowering.shardings, strict=True):
            shape: tuple[int, ...] = getattr(aval, "shape", ())
            part = sharding.shard_shape(shape) if sharding else shape
            self._parts[shape] = math.prod(shape) // max(math.prod(part), 1)
            if shape and part[0] < shape[0]:
                self._lengths[shape[0]] = shape[0] // part[0]

    @cached_property
    def program(self) -> Program:
        return self.read(self.jaxpr)

    @cached_property
    def policy(self) -> Policy | None:
        scopes = (part.name for op in self.program.every_op() for part in op.scope.stack) if hooks.marks else ()
        return next((hooks.marks[name] for name in scopes if name in hooks.marks), self.lowering.policy)

    @property
    def is_jaxs_own(self) -> bool:
        """Whether it is one of JAX's own functions. Outside any jit, each of those is a call by itself."""
        return is_jaxs_own(self.jaxpr) or not (defined_at(self.jaxpr) or self.lowering.replicas)

    @property
    def platform(self) -> str:
        device = jax.config.jax_default_device
        return str(getattr(device, "platform", device) or jax.default_backend())

    @property
    def resident(self) -> int:
        """The bytes of its inputs that are on the device already."""
        given = sum(v.bytes for v, there in zip(self.program.inputs, self.lowering.on_device, strict=True) if there)
        is_shared = getattr(jax.config, "jax_use_simplified_jaxpr_constants", False)  # or the program gets a copy
        return given + sum(v.bytes for v in _constants(self.program) if is_shared and isinstance(v.constant, jax.Array))

    @property
    def mapped(self) -> int:
        """The number of devices, if it is a pmap."""
        first = next((op for op in self.program.ops if op.name == "shard_map"), None)
        is_pmap = "pmap.py:" in defined_at(self.jaxpr) or self.lowering.name == _PMAP
        return int(first.params["mesh"].size) if first and is_pmap else self.lowering.replicas

    def argument(self, at: int) -> str:
        return re.split(r"[\[.]", self.names[at])[0]

    def size_of(self, aval: Any) -> int:
        """A value's bytes on one device. XLA shards later, so it is taken to follow an argument of like shape."""
        shape: tuple[int, ...] = getattr(aval, "shape", ())
        stacked = shape[1] if len(shape) > 2 else None  # a scan puts its own axis first
        split = (n for length, n in self._lengths.items() if shape and (shape[0] % length == 0 or stacked == length))
        return whole_bytes(aval) // (self._parts.get(shape) or next(split, 1))

    def read(self, jaxpr: Any) -> Program:
        return read(jaxpr, self.size_of, self.lowering.shardings)

    def staged(self, program: Program) -> Any:
        return self.stage(partial(run, program), self.avals)

    def stage(self, function: Callable[..., list[Any]], avals: list[Any]) -> Any:
        """Traces a function of ours into a closed jaxpr. None of the user's Python runs."""
        axes = [(self.lowering.axis_name, self.lowering.replicas)] if self.lowering.replicas else None
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):  # whatever the user has set
            return jax.make_jaxpr(function, axis_env=axes)(*avals)

    def ask_xla(self, program: Program, on_gpu: bool) -> "Future[XlaPlan]":
        """Asks XLA for a program's memory. It compiles in a thread, so that an interrupt is heard."""
        constants = _constants(program)  # as arguments, or lowering would copy them
        inputs = [*program.inputs, *constants]
        shardings = [*self.lowering.shardings, *[None] * len(constants)]
        mapped = (self.lowering.replicas,) * bool(self.lowering.replicas)
        structs = [
            jax.ShapeDtypeStruct((*mapped, *value.shape), value.aval.dtype, sharding=sharding)
            for value, sharding in zip(inputs, shardings, strict=True)
        ]
        compiled: Any = partial(jax.pmap, axis_name=self.lowering.axis_name) if mapped else jax.jit
        function = compiled(partial(run, Program(inputs, program.ops, program.outputs)), donate_argnums=self.donated)
        with warnings.catch_warnings(), hooks.with_state(is_ours=True):
            warnings.simplefilter("ignore")  # about unusable donations, which the real call will give
            lowered = function.lower(*structs)
        as_written = _NO_RECOMPUTING if release(jax.__version__) >= (0, 7) else {}
        options = _UNTUNED | as_written if on_gpu else _UNOPTIMISED | barrier_options()

        def plan() -> XlaPlan:
            stats = lowered.compile(options).memory_analysis()
            fixed = stats.argument_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes
            return XlaPlan(int(fixed), int(stats.temp_size_in_bytes))

        return in_thread(plan)


def barrier_options() -> dict[str, Any]:
    """Before JAX 0.8, XLA drops the CPU's barriers early, and then merges what was to be computed twice."""
    is_needed = (0, 7) <= release(jax.__version__) < (0, 8) and jax.default_backend() == "cpu"
    return {"xla_disable_hlo_passes": "cse_barrier_expander"} if is_needed else {}


def failed_call(error: BaseException) -> Call | None:
    """The call that the error names, since a call can fail after it returns, or else the one that raised it."""
    if named := re.search(r"executable_name='(?:p?jit|pmap).([^']*)'", str(error)):
        return call_named(named[1])
    calls, fingerprint = reversed(list(hooks.lowered.items())), hooks.fingerprint(error)
    return next((Call(*pair) for pair in calls if hooks.raised.get(pair[0]) == fingerprint), None)


def call_named(name: str) -> Call | None:
    """The newest call of that name."""
    calls = (Call(*pair) for pair in reversed(list(hooks.lowered.items())))
    return next((call for call in calls if call.name == name or same_name(call.lowering.name, name)), None)


def _constants(program: Program) -> list[Value]:
    used = (value for op in program.ops for value in op.inputs)
    return [value for value in dict.fromkeys(used) if value.constant is not None and value.bytes > 2**10]
