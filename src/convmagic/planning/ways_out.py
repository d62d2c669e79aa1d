"""The ways for a step to need less memory, each priced from its account."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from convmagic.model.fix import FitStep
from convmagic.model.plan import Batch, Option
from convmagic.model.units import size
from convmagic.planning import fitting
from convmagic.planning.batch_size import Growth
from convmagic.planning.need import Need
from convmagic.planning.program import CONV, DOT, Op, Role, Value, scan_parts
from convmagic.planning.recomputing import recomputing
from convmagic.planning.tracing import Call
from convmagic.planning.xla_plan import Unit
from convmagic.probes import steps
from convmagic.probes.references import package_of

_WORTH_OFFERING = 0.95  # of the present need
_HALF = """\
def half(tree):
    return jax.tree.map(lambda a: a.astype("bfloat16") if getattr(a, "dtype", None) == "float32" else a, tree)

# In your loss function, apply half(model or parameters) to half(inputs), and take the loss in float32."""
# Flax's norms and RNN cells would turn the values back to float32.
_HALF_FLAX = """\
from functools import partial
from flax import {0}
Conv, {1}, BatchNorm = (partial(layer, dtype="bfloat16") for layer in ({0}.Conv, {0}.{1}, {0}.BatchNorm))

# Build the model with these, give its other layers the same dtype, and take the loss in float32."""
_FLAX_DENSE = {"linen": "Dense", "nnx": "Linear"}
_MULTI_STEPS = """\
optimiser = optax.MultiSteps(optimiser, {})  # before its state is made
# Then give the step batches of {}."""
_SCAN = """\
def accumulated(gradient, params, batch, parts={}):  # for gradient(params, batch)
    def add(total, part):
        new = gradient(params, part)
        return jax.tree.map(lambda t, g: t + g / parts, total, new), None
    split = jax.tree.map(lambda a: a.reshape(parts, -1, *a.shape[1:]), batch)
    return jax.lax.scan(add, jax.tree.map(jax.numpy.zeros_like, params), split)[0]"""


@dataclass(frozen=True)
class WaysOut:
    need: Need
    available: int
    unit: Unit
    call: Call
    weights: int  # bytes
    has_optimiser: bool

    def ranked(self, *options: Option | None) -> tuple[Option, ...]:
        """Those that are enough by themselves first, and otherwise as given."""
        useful = [
            option
            for option in options
            if option and (option.fits or option.need < self.need.total() * _WORTH_OFFERING)
        ]
        return tuple(sorted(useful, key=lambda option: not option.fits))

    def recompute(self, on_another_gpu: bool) -> Option | None:
        plain, is_fitted = self.need.account, self.unit.is_fitted
        if not fitting.is_supported() or (is_fitted and not on_another_gpu):
            return None
        version = recomputing(plain.program, self.unit.donated, self.need.peak_within(int(self.available * 0.98)))
        if version.program is plain.program:
            return None
        change = "The step keeps fewer activations, and makes the others again during the backward pass."
        cost = f"About {max(version.work / plain.work - 1, 0.01):.0%} more time for a step. The results stay the same."
        code: str | None = FitStep(self.call.name).lines
        if is_fitted:
            change, code = "The step is fitted already, and on that GPU it recomputes more.", None
        elif not self._jit and (name := self.unit.name or "").isidentifier() and not name.startswith("_"):
            code = FitStep(name).where_it_is_made
        need = replace(self.need, account=version).total()
        return self._option("recompute", "Recompute activations", need, change, cost, code)

    def donate(self, saving: int, arguments: set[str]) -> Option | None:
        if not arguments:
            return None
        places = (self.unit.leaves[at] for at in self.unit.donated)
        every = arguments | {self.call.leaves[at].argument for at in places if at is not None}
        names = " and ".join(name for name in (*self.call.args, *self.call.kwargs) if name in arguments)
        change = f"The results take the place of {names}, which frees {size(saving)}."
        change += "" if self._jit else " Set donate_argnums where the step is jitted or pmapped."
        cost = "No time. Those arguments cannot be used after the call."
        code = self._donating(every) if self._jit else None
        # XLA has kept temporaries in the results' memory, which it then cannot do.
        need = replace(self.need, scale=max(self.need.scale, 1)).total() - saving
        return self._option("donate", "Donate the arguments", need, change, cost, code)

    @property
    def _jit(self) -> Any:
        """None if the function that was called is no jit itself."""
        found = steps.inner_jit(self.call.function)
        return found and found[1]

    def _donating(self, arguments: set[str]) -> str:
        name, library = self.call.name, package_of(type(self.call.function))
        if library == "equinox":
            return f'{name} = eqx.filter_jit({name}, donate="all")'
        info = getattr(self._jit, "_jit_info", None)
        options = {
            "donate_argnums": tuple(at for at, argument in enumerate(self.call.args) if argument in arguments),
            "donate_argnames": tuple(keyword for keyword in self.call.kwargs if keyword in arguments),
        } | {key: getattr(info, key, ()) for key in ("static_argnums", "static_argnames")}
        given = "".join(f", {key}={value!r}" for key, value in options.items() if value)
        return f"{name} = {'nnx' if library == 'flax' else 'jax'}.jit({name}{given})"

    def accumulate(self, batch: Batch, growth: Growth) -> Option | None:
        program = self.need.account.program
        if not any(op.backward for op in program.every_op()):
            return None
        loops = [op for op in program.ops if op.name == "scan" and any(inside.backward for inside in op.bodies[0].ops)]
        if loops and _trains_inside(loops[0]):
            return None
        already = int(loops[0].equation.params["length"]) if loops else 1
        inputs = set(program.inputs)

        def need_in(parts: int) -> int:
            part = growth.at(growth.length * already / parts)
            if loops:  # it is given the whole batch, as now
                return self.need.total(lambda value: value.bytes if value in inputs else part(value))
            return self.need.total(part) + self.weights

        each = batch.size // batch.devices
        counts = (n for n in range(already + 1, each + 1) if each % n == 0)
        parts = next((n for n in counts if need_in(n) <= self.available), None)
        if parts is None:
            return None
        # A trace does not tell a mean from a sum, since any factor may stand in the loss.
        cost = "The same work in smaller pieces. The results stay the same, up to rounding, if " + (
            "the step averages its parts' mean losses, or adds their summed ones."
            if loops
            else f"the loss is a mean over the examples. If it is a sum, multiply it by {parts}."
        )
        if any(self._batch_statistics()):
            cost = "The results change: the step takes statistics over the batch, as batch norm does."
        elif any(value.growth > 1 for op in program.forward_ops() for value in op.outputs):
            cost = "The results change: the step compares the examples of a batch with each other."
        title, code = f"Accumulate gradients over {parts} microbatches", None
        if loops:
            title = f"Take {parts} microbatches instead of {already}"
        elif self.has_optimiser and "optax" in sys.modules:
            code = _MULTI_STEPS.format(parts, batch.size // parts)
        elif batch.axis == 0:
            code = _SCAN.format(parts)
        change = f"{parts} batches of {batch.size // parts:,} add up to one update, as your {batch.size:,} does now."
        return self._option("accumulate", title, need_in(parts), change, cost, code)

    def bfloat16(self) -> Option | None:
        program = self.need.account.program
        products = [op for op in program.forward_ops() if op.name in (CONV, DOT)]
        wide = [op for op in products if op.inputs[0].aval.dtype == "float32"]
        if sum(op.outputs[0].bytes for op in wide) * 2 <= sum(op.outputs[0].bytes for op in products):
            return None
        files = [Path(frame.file_name).parts for frame in wide[0].equation.source_info.traceback.frames]
        flax = next((api for api in _FLAX_DENSE for parts in files if parts[-4:].count("flax") and api in parts), None)
        exact = {*program.inputs, *program.outputs}

        def halved(value: Value) -> float:
            return value.bytes / (1 + (value not in exact and value.aval.dtype == "float32"))

        change = "Activations take half the bytes, and the weights stay in float32."
        cost = "The results change: bfloat16 has 8 bits of precision. It is usually faster."
        code = _HALF_FLAX.format(flax, _FLAX_DENSE[flax]) if flax else _HALF
        return self._option("bfloat16", "Compute in bfloat16", self.need.total(halved), change, cost, code)

    def shrink(self, batch: Batch, growth: Growth, sides: list[int]) -> Option | None:
        if batch.largest:
            title, cost = f"Cut the batch from {batch.size:,} to {batch.largest:,}", "More steps for the same data."
            change, length = "The learning rate may have to follow.", growth.length * batch.largest / batch.size
        elif batch.largest_image:
            title = f"Use inputs of at most {'×'.join(map(str, batch.largest_image))}, one for each device"
            change, cost = "One example is too big at its present size.", "Lower resolution, or tiles."
            length = growth.multiple * math.prod(batch.largest_image) / math.prod(sides)
        else:
            return None
        return self._option("shrink", title, self.need.total(growth.at(length)), change, cost, None)

    def _batch_statistics(self) -> Iterator[bool]:
        """A forward sum over the batch whose result flows back into values that grow with it."""
        pooled: set[Value] = set()
        for op in (op for op in self.need.account.program.forward_ops() if op.outputs):
            if op.role is Role.REDUCING and op.inputs[0].growth > 0 and not op.outputs[0].growth:
                pooled.update(op.outputs if op.outputs[0].aval.shape else ())
            elif not pooled.isdisjoint(op.inputs):
                yield op.outputs[0].growth > 0
                pooled.update(op.outputs)

    def _option(self, name: str, title: str, need: int, change: str, cost: str, code: str | None) -> Option:
        return Option(name, title, need, need <= self.available, change, cost, code)


def _trains_inside(scan: Op) -> bool:
    """Whether it takes a whole step in each turn: then what it carries are the weights, and not a sum."""
    (body,), (constants, carried) = scan.bodies, scan_parts(scan)
    weights = set(body.inputs[constants : constants + carried])
    for op in (op for op in body.ops if not op.backward and not weights.isdisjoint(op.inputs)):
        if op.name in (CONV, DOT) or op.bodies:
            return True
        weights.update(op.outputs)
    return False
