"""The ways for a step to need less memory, each with its price."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from convmagic.model.fix import FitCalls
from convmagic.model.plan import Batch, Option
from convmagic.model.units import size
from convmagic.probes.references import package_of
from convmagic.steps.account import signature
from convmagic.steps.batch import Axis
from convmagic.steps.call import Call
from convmagic.steps.capture import Arguments, Captured
from convmagic.steps.fitting import obstacle
from convmagic.steps.need import Need
from convmagic.steps.program import CONV, DOT, Value
from convmagic.steps.search import Variant

_WORTH_OFFERING = 0.95  # of the present need
_WORTH_ACCUMULATING = 1.5  # of the time as written. A fitted step that is slower than this has a rival.


@dataclass(frozen=True)
class TypedCall:
    """The call as the user has it."""

    text: str
    name: str | None  # of its function, if that is a variable or an attribute
    function: Any
    arguments: Arguments
    captured: Captured

    @property
    def variable(self) -> str | None:
        return self.name if self.name and self.name.isidentifier() else None


def donation(call: Call, batch: Collection[int]) -> tuple[int, list[int]]:
    """The bytes and the places of arguments that are not donated, although it returns arrays just like them."""
    spare = Counter(map(signature, call.program.outputs))
    spare.subtract(signature(call.program.inputs[at]) for at in call.donated)
    donors = []
    for at, value in enumerate(call.program.inputs):
        if at not in call.donated and at not in batch and spare[signature(value)] > 0:
            spare[signature(value)] -= 1
            donors.append(at)
    return sum(call.program.inputs[at].bytes for at in donors), donors


@dataclass(frozen=True)
class WaysOut:
    call: Call
    need: Need
    available: int
    typed: TypedCall | None

    @property
    def _trains(self) -> bool:
        return any(op.backward for op in self.call.program.every_op())

    def ranked(self, *options: Option | None) -> tuple[Option, ...]:
        """The useful options: those that are enough by themselves first, and otherwise in the given order."""
        useful = [own for own in options if own and (own.fits or own.need < self.need.total() * _WORTH_OFFERING)]
        return tuple(sorted(useful, key=lambda option: not option.fits))

    def fit(self, variant: Variant) -> Option | None:
        if not variant.changes:
            return None
        change, need = f"It {variant.description}.", variant.need.total()
        change += f" {obstacle(variant, self.available)}" * (need > self.available)
        cost = f"{variant.cost.capitalize()}. The results stay the same."
        return self._option(
            "recompute", "Make it fit", need, change, cost, FitCalls(self.typed.variable if self.typed else None).lines
        )

    def donate(self, saving: int, donors: list[int]) -> Option | None:
        if not donors:
            return None
        arguments = dict.fromkeys(map(self.call.argument, donors))
        code = self._donating({self.call.names[at] for at in (*donors, *self.call.donated)})
        change = f"The results take the place of {' and '.join(arguments)}, which frees {size(saving)}."
        change += "" if code else " Set donate_argnums where the step is jitted or pmapped."
        cost = "No time. Those arguments cannot be used after the call."
        # XLA has kept temporaries in the results' memory, which it then cannot do.
        need = replace(self.need, scale=max(self.need.scale, 1)).total() - saving
        return self._option("donate", "Donate the arguments", need, change, cost, code)

    def _donating(self, arrays: set[str]) -> str | None:
        if not (typed := self.typed) or not typed.captured.is_direct or not typed.name or self.call.mapped:
            return None
        name, library = typed.name, package_of(type(typed.function))
        if library == "equinox":
            return f'import equinox\n{name} = equinox.filter_jit({name}, donate="all")'

        def is_donor(argument: str) -> bool:
            return any(own == argument or own.startswith((argument + ".", argument + "[")) for own in arrays)

        jit = next((own for own in getattr(typed.function, "__dict__", {}).values() if hasattr(own, "_jit_info")), None)
        info = getattr(jit or typed.function, "_jit_info", None)
        if info is None and library != "flax" and not hasattr(typed.function, "lower"):
            return None
        options = {
            "donate_argnums": tuple(at for at, argument in enumerate(typed.arguments.args) if is_donor(argument)),
            "donate_argnames": tuple(filter(is_donor, typed.arguments.kwargs)),
        } | {key: getattr(info, key, ()) for key in ("static_argnums", "static_argnames")}
        given = "".join(f", {key}={value!r}" for key, value in options.items() if value)
        module = "nnx" if library == "flax" else "jax"
        return f"{'from flax ' * (module == 'nnx')}import {module}\n{name} = {module}.jit({name}{given})"

    def accumulate(self, batch: Batch, fitted: Variant | None) -> Option | None:
        """Offers to accumulate gradients, but only where the exact way is slow, as with batch norm."""
        is_slow = fitted and (fitted.work > _WORTH_ACCUMULATING or fitted.need.total() > self.available)
        if not (self._trains and batch.largest and is_slow) or batch.largest >= batch.size:
            return None
        parts = math.ceil(batch.size / (batch.largest * 0.9))
        change = f"Give the step {parts} batches of {math.ceil(batch.size / parts):,}, and add up their gradients."
        cost = "Little time, but the results change: batch norm, or a loss that compares examples, sees only a part."
        return self._option(
            "accumulate", f"Accumulate gradients over {parts} microbatches", self.available, change, cost
        )

    def bfloat16(self) -> Option | None:
        program = self.call.program
        products = [op for op in program.forward_ops() if op.name in (CONV, DOT)]
        wide = [op for op in products if op.inputs[0].aval.dtype == "float32"]
        if sum(op.outputs[0].bytes for op in wide) * 2 <= sum(op.outputs[0].bytes for op in products):
            return None
        exact = {*program.inputs, *program.outputs}

        def halved(value: Value) -> float:
            return value.bytes / (1 + (value not in exact and value.aval.dtype == "float32"))

        change = 'Give every layer dtype="bfloat16". Activations take half the bytes, and the weights stay in float32.'
        cost = "The results change: bfloat16 has 8 bits of precision. It is usually faster."
        return self._option("bfloat16", "Compute in bfloat16", self.need.total(halved), change, cost)

    def shrink(self, batch: Batch, axis: Axis, need: Need, sides: list[int]) -> Option | None:
        if batch.largest:
            title, cost = f"Cut the batch from {batch.size:,} to {batch.largest:,}", "More steps for the same data."
            change = "The learning rate may have to follow." if self._trains else "Call it on one part after another."
            length = axis.length * batch.largest / batch.size
        elif batch.largest_image:
            title = f"Use inputs of at most {'×'.join(map(str, batch.largest_image))}, one for each device"
            change, cost = "One example is too big at its present size.", "Lower resolution."
            length = axis.multiple * math.prod(batch.largest_image) / math.prod(sides)
        else:
            return None
        return self._option("shrink", title, need.total(axis.at(length)), change, cost)

    def _option(self, name: str, title: str, need: int, change: str, cost: str, code: str | None = None) -> Option:
        return Option(name, title, need, need <= self.available, change, cost, code)
