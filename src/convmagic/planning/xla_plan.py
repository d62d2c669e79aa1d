"""Finds the one program in a trace that XLA would compile, and asks XLA for its plan."""

import warnings
from collections import Counter
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import jax

from convmagic.planning import devices
from convmagic.planning.account import account, signature
from convmagic.planning.need import CPU_OPTIONS, XlaPlan, ask_xla
from convmagic.planning.program import CONV, DOT, Program, read
from convmagic.planning.subprograms import inner, subprograms
from convmagic.planning.tracing import Trace
from convmagic.probes.attempts import in_thread

_NEGLIGIBLE = 0.1  # of a step's peak


@dataclass(frozen=True)
class Unit:
    """The call's jitted step if it has one, else the whole call."""

    closed: Any  # a closed jaxpr, or an old-style pmap's equation
    structs: list[Any]
    leaves: list[int | None]  # which of the call's arrays each input is
    donated: tuple[int, ...]
    name: str | None  # the jitted step's; None for a whole call
    is_fitted: bool  # then it is compiled with `fit`'s options

    def program(self) -> Program:
        if params := getattr(self.closed, "params", None):
            return read(params["call_jaxpr"])
        return read(self.closed, devices.bytes_on_one_device(self.structs))

    def start_planning(self, on_gpu: bool, squeezed: bool = False) -> "Future[XlaPlan]":
        """Lowers here and compiles in a thread, so that tracing goes on beside it and an interrupt is heard."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about unusable donations, which the real call will give
            lowered = _lower(self)
        return in_thread(lambda: ask_xla(lowered, on_gpu, CPU_OPTIONS if self.is_fitted else None, squeezed))

    def donation(self, whole: Program, batch: Collection[int]) -> tuple[int, list[int]]:
        """The bytes and the leaves of arguments that are not donated, although it returns arrays just like them."""
        spare = Counter(map(signature, whole.outputs))
        spare.subtract(signature(whole.inputs[at]) for at in self.donated)
        saving, donors = 0, []
        for at, (value, leaf) in enumerate(zip(whole.inputs, self.leaves, strict=True)):
            if at not in self.donated and leaf not in batch and spare[signature(value)] > 0:
                spare[signature(value)] -= 1
                saving += value.bytes
                donors += [] if leaf is None else [leaf]
        return saving, donors


def find_unit(trace: Trace) -> Unit:
    jaxpr = inner(trace.jaxpr)
    steps = (
        [eqn for eqn in jaxpr.eqns if _computes(eqn, CONV)]
        or [eqn for eqn in jaxpr.eqns if _computes(eqn, DOT)]
        or [eqn for eqn in jaxpr.eqns if len(jaxpr.eqns) == 1]
    )
    is_step = len(steps) == 1 and "donated_invars" in steps[0].params
    if not is_step or not (trace.stopped_at or _dwarfs_the_rest(steps[0], jaxpr)):
        if trace.stopped_at:
            raise ValueError("no single jitted step comes before the stop")
        return Unit(trace.jaxpr, trace.structs, list(range(len(trace.structs))), (), None, trace.is_fitted)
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
    places = {id(var): at for at, var in enumerate(jaxpr.invars)}
    closed = step if step.primitive.name == "xla_pmap" else step.params["jaxpr"]
    leaves = [places.get(id(var)) for var in step.invars]
    return Unit(closed, structs, leaves, donated, str(step.params["name"]), trace.is_fitted)


def _dwarfs_the_rest(step: Any, jaxpr: Any) -> bool:
    """Else, as with a backbone and a head or with gradients and their update, no one step stands for the call."""

    def peak(equation: Any) -> int:
        return max(account(read(body)).peak for body in subprograms(equation))

    rest = [peak(equation) for equation in jaxpr.eqns if equation is not step and subprograms(equation)]
    return not rest or max(rest) <= peak(step) * _NEGLIGIBLE


def _computes(equation: Any, name: str) -> bool:
    nested = (inside for body in subprograms(equation) for inside in body.eqns)
    return equation.primitive.name == name or any(_computes(inside, name) for inside in nested)


def pmap_devices(trace: Trace) -> int:
    """How many devices share the arguments' first axis, under pmap."""
    for step in inner(trace.jaxpr).eqns:
        if step.primitive.name == "xla_pmap":
            return int(step.params["axis_size"])
        for nested in (eqn for program in subprograms(step) for eqn in program.eqns):
            if nested.primitive.name == "shard_map" and step.params.get("name") == "_fun":
                return int(nested.params["mesh"].size)
    return 1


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
