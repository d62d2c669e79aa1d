"""Asks XLA how much memory a trace needs. It compiles without autotuning, so no GPU memory is taken."""

import warnings
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import jax

from convmagic.planning.jaxpr_convs import has_conv
from convmagic.planning.subprograms import inner, subprograms
from convmagic.planning.tracing import Trace, device_bytes
from convmagic.probes.time_limit import in_thread

# The kernels never run, and how well they are optimised leaves the plan as it is.
_GPU_OPTIONS = {
    "xla_gpu_autotune_level": 0,
    "xla_backend_optimization_level": 0,
    "xla_gpu_disable_gpuasm_optimizations": True,
}


@dataclass(frozen=True)
class Unit:
    """The program that holds the call's convs: its jitted step if it has one, else the whole call."""

    closed: Any  # a closed jaxpr, or an old-style pmap's equation
    structs: list[Any]
    donated: tuple[int, ...]
    is_step: bool


def find_unit(trace: Trace) -> Unit:
    jaxpr = inner(trace.jaxpr)
    steps = [eqn for eqn in jaxpr.eqns if has_conv(eqn)] or [eqn for eqn in jaxpr.eqns if len(jaxpr.eqns) == 1]
    if len(steps) != 1 or "donated_invars" not in steps[0].params:
        if trace.stopped_at:
            raise ValueError("no single jitted step comes before the stop")
        return Unit(trace.jaxpr, trace.structs, (), is_step=False)
    step = steps[0]
    given = {id(var): struct.sharding for var, struct in zip(jaxpr.invars, trace.structs, strict=True)}
    declared = step.params.get("in_shardings") or [None] * len(step.invars)
    structs = [
        jax.ShapeDtypeStruct(
            var.aval.shape,
            var.aval.dtype,
            sharding=sharding if isinstance(sharding, jax.sharding.NamedSharding) else given.get(id(var)),
        )
        for var, sharding in zip(step.invars, declared, strict=True)
    ]
    donated = tuple(i for i, flag in enumerate(step.params["donated_invars"]) if flag)
    return Unit(step if step.primitive.name == "xla_pmap" else step.params["jaxpr"], structs, donated, is_step=True)


def pmap_devices(trace: Trace) -> int:
    """How many devices share the arguments' first axis, under pmap."""
    for step in inner(trace.jaxpr).eqns:
        if step.primitive.name == "xla_pmap":
            return int(step.params["axis_size"])
        for nested in (eqn for program in subprograms(step) for eqn in program.eqns):
            if nested.primitive.name == "shard_map" and step.params.get("name") == "_fun":
                return int(nested.params["mesh"].size)
    return 1


def start_planning(unit: Unit, on_gpu: bool) -> "Future[int]":
    """Lowers here and compiles in a thread, so that tracing goes on beside it and an interrupt is heard."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about unusable donations, which the real call will give
        lowered = _lower(unit)
    return in_thread(lambda: _planned_bytes(lowered, _GPU_OPTIONS if on_gpu else {}))


def donation_saving(unit: Unit) -> int:
    """The bytes of arguments that are not donated, although the call returns arrays just like them."""
    spare = Counter((var.aval.shape, var.aval.dtype) for var in inner(unit.closed).outvars)
    spare.subtract((unit.structs[i].shape, unit.structs[i].dtype) for i in unit.donated)
    saving = 0
    for i, struct in enumerate(unit.structs):
        if i not in unit.donated and spare[struct.shape, struct.dtype] > 0:
            spare[struct.shape, struct.dtype] -= 1
            saving += device_bytes(struct)
    return saving


def largest_array(program: Any, shards: int) -> int:
    """One device's bytes of the largest value that it computes, though XLA may never store that one."""
    sizes = [0]
    for equation in inner(program).eqns:
        split = 1 if equation.primitive.name == "shard_map" else shards
        sizes += (largest_array(nested, split) for nested in subprograms(equation))
        sizes += (device_bytes(var.aval) // shards for var in equation.outvars if hasattr(var.aval, "dtype"))
    return max(sizes)


def _lower(unit: Unit) -> Any:
    from jax._src.core import eval_jaxpr  # late: if this private name moves, only the plan is lost

    if params := getattr(unit.closed, "params", None):
        mapped = jax.pmap(
            lambda *args: eval_jaxpr(params["call_jaxpr"], (), *args),
            axis_name=params["axis_name"],
            in_axes=params["in_axes"],
            donate_argnums=unit.donated,
        )
        return mapped.lower(*unit.structs)
    # Arrays that the function closes over become arguments, or lowering would copy them into the program.
    constants = [
        jax.ShapeDtypeStruct(value.shape, value.dtype)
        for value in map(jax.core.get_aval if hasattr(jax.core, "get_aval") else jax.typeof, unit.closed.consts)
    ]
    jaxpr, count = inner(unit.closed), len(unit.structs)
    function = jax.jit(lambda *args: eval_jaxpr(jaxpr, args[count:], *args[:count]), donate_argnums=unit.donated)
    return function.lower(*unit.structs, *constants)


def _planned_bytes(lowered: Any, options: dict[str, Any]) -> int:
    stats = lowered.compile(options).memory_analysis()
    return int(
        stats.argument_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes + stats.temp_size_in_bytes
    )
