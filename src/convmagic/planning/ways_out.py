"""The ways for a step to need less memory, each priced from its account."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from convmagic.model.fix import FitStep
from convmagic.model.plan import Batch, Option
from convmagic.model.units import size
from convmagic.planning import fitting
from convmagic.planning.batch_size import Growth
from convmagic.planning.need import Need
from convmagic.planning.program import CONV, DOT, Role, Value
from convmagic.planning.recomputing import recomputing
from convmagic.probes.references import package_of
from convmagic.probes.steps import inner_jit

_WORTH_OFFERING = 0.95  # of the present need
_HALF = """\
def half(tree):
    return jax.tree.map(lambda a: a.astype("bfloat16") if getattr(a, "dtype", None) == "float32" else a, tree)

# In your loss function, apply half(model or parameters) to half(inputs), and take the loss in float32."""
_SCAN = """\
def accumulated(gradient, params, batch, parts={}):  # use it in place of gradient(params, batch)
    split = jax.tree.map(lambda a: a.reshape(parts, -1, *a.shape[1:]), batch)
    add = lambda total, part: (jax.tree.map(lambda t, g: t + g / parts, total, gradient(params, part)), None)
    return jax.lax.scan(add, jax.tree.map(jax.numpy.zeros_like, params), split)[0]"""


@dataclass(frozen=True)
class WaysOut:
    need: Need
    available: int
    donated: tuple[int, ...]
    step: Any
    name: str  # of the step, in code
    weights: int  # bytes

    def ranked(self, *options: Option | None) -> tuple[Option, ...]:
        """Those that are enough by themselves first, and otherwise as given."""
        useful = [
            option
            for option in options
            if option and (option.fits or option.need < self.need.total() * _WORTH_OFFERING)
        ]
        return tuple(sorted(useful, key=lambda option: not option.fits))

    def recompute(self) -> Option | None:
        plain = self.need.account
        version = recomputing(plain.program, self.donated, self.need.peak_within(int(self.available * 0.98)))
        if version.program is plain.program or not fitting.is_supported():
            return None
        change = "The step keeps fewer activations, and makes the others again during the backward pass."
        cost = f"About {max(version.work / plain.work - 1, 0.01):.0%} more time for a step. The results stay the same."
        code = FitStep(self.name).lines
        return self._option(
            "recompute", "Recompute activations", replace(self.need, account=version).total(), change, cost, code
        )

    def donate(self, saving: int, positions: tuple[int, ...]) -> Option | None:
        if not positions:
            return None
        library, found = package_of(type(self.step)), inner_jit(self.step)
        info = getattr(found[1], "_jit_info", None) if found and library != "equinox" else None
        static = "".join(
            f", {key}={value!r}" for key in ("static_argnums", "static_argnames") if (value := getattr(info, key, ()))
        )
        jit = f"{'nnx' if library == 'flax' else 'jax'}.jit({self.name}, donate_argnums={positions}{static})"
        code = f"{self.name} = " + (f'eqx.filter_jit({self.name}, donate="all")' if library == "equinox" else jit)
        change = f"The results take the place of the arguments that they replace, which frees {size(saving)}."
        cost = "No time. Those arguments cannot be used after the call."
        return self._option("donate", "Donate the arguments", self.need.total() - saving, change, cost, code)

    def accumulate(self, batch: Batch, growth: Growth) -> Option | None:
        program = self.need.account.program
        if not any(op.backward for op in program.every_op()):
            return None
        loops = [op for op in program.ops if op.name == "scan" and any(inside.backward for inside in op.bodies[0].ops)]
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
        cost = "The same work in smaller pieces. The results stay the same, up to rounding."
        if any(self._batch_statistics()):
            cost = "The results change: the step takes statistics over the batch, as batch norm does."
        if loops:
            title, code = f"Take {parts} microbatches instead of {already}", None
        else:
            title, code = f"Accumulate gradients over {parts} microbatches", _SCAN.format(parts)
            if "optax" in sys.modules:
                code = f"optimiser = optax.MultiSteps(optimiser, {parts})  # before its state is made"
        change = f"{parts} batches of {batch.size // parts:,} add up to one update, as your {batch.size:,} does now."
        return self._option("accumulate", title, need_in(parts), change, cost, code)

    def bfloat16(self) -> Option | None:
        program = self.need.account.program
        if not any(op.name in (CONV, DOT) and op.inputs[0].aval.dtype == "float32" for op in program.every_op()):
            return None
        exact = {*program.inputs, *program.outputs}

        def halved(value: Value) -> float:
            return value.bytes / (1 + (value not in exact and value.aval.dtype == "float32"))

        change = "Activations take half the bytes, and the weights stay in float32."
        cost = "The results change: bfloat16 has 8 bits of precision. It is usually faster."
        return self._option("bfloat16", "Compute in bfloat16", self.need.total(halved), change, cost, _HALF)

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
        for op in (op for op in self.need.account.program.every_op() if not op.backward and op.outputs):
            if op.role is Role.REDUCING and op.inputs[0].growth > 0 and not op.outputs[0].growth:
                pooled.update(op.outputs if op.outputs[0].aval.shape else ())
            elif not pooled.isdisjoint(op.inputs):
                yield op.outputs[0].growth > 0
                pooled.update(op.outputs)

    def _option(self, name: str, title: str, need: int, change: str, cost: str, code: str | None) -> Option:
        return Option(name, title, need, need <= self.available, change, cost, code)
