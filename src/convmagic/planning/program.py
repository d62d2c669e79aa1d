"""A traced step as one list of operations, with nested `jit`s opened up."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import jax

from convmagic.planning.subprograms import inner, subprograms

CONV, DOT, BARRIER = "conv_general_dilated", "dot_general", "optimization_barrier"
BROADCASTS = ("broadcast_in_dim", "iota")
_CALLS = ("jit", "pjit", "closed_call", "core_call")
_CUSTOM = ("custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr")  # kept whole, so that their rules are
_VIEWS = {
    "copy", "copy_p", "mesh_cast", "name", "pbroadcast", "pvary", "reshape", "reshard", "sharding_constraint",
    "squeeze", "stop_gradient", "transpose",
}  # fmt: skip
_PICKING = {
    "broadcast_in_dim", "concatenate", "dynamic_slice", "gather", "iota", "pad", "random_bits", "slice", "split",
}  # fmt: skip
# Other operations whose operands and result have one shape work element by element.
_KERNELS = (
    CONV,
    DOT,
    "cum",
    "sort",
    "fft",
    "scatter",
    "dynamic_update",
    "select_and",
    "cholesky",
    "triangular",
    "psum",
)
_NOT_REPEATABLE = ("callback", "ffi_call", "rng_uniform", "infeed", "outfeed", "pallas", "custom_partitioning")


class Role(Enum):
    """What XLA makes of an operation."""

    VIEW = auto()  # the same bytes, seen otherwise
    FUSIBLE = auto()  # may be computed inside its readers, and never stored
    REDUCING = auto()  # is stored, but computes its fusible operands inside
    KERNEL = auto()  # needs its operands stored


@dataclass(eq=False, slots=True)
class Value:
    aval: Any
    bytes: int  # on one device
    constant: Any = None
    growth: float = 0  # its bytes go with this power of the batch

    def twin(self) -> "Value":
        return Value(self.aval, self.bytes, growth=self.growth)


@dataclass(eq=False, slots=True)
class Op:
    name: str
    equation: Any
    inputs: list[Value]
    outputs: list[Value]
    scope: Any  # JAX's name stack, from the start of the program that it stands in
    role: Role = Role.KERNEL
    bodies: "list[Program]" = field(default_factory=list)
    backward: bool = False
    repeatable: bool = True  # running it twice gives the same, and does nothing else
    rebuilt: bool = False  # its body is no longer that of its equation
    again: bool = False  # it makes a value anew
    slices: int = 1  # of the batch, over which a filter's gradient is summed


@dataclass(eq=False)
class Program:
    inputs: list[Value]
    ops: list[Op]
    outputs: list[Value]

    def every_op(self) -> Iterator[Op]:
        for op in self.ops:
            yield op
            for body in op.bodies:
                yield from body.every_op()

    def forward_ops(self) -> Iterator[Op]:
        """A body's operations do not know that they are part of a backward one."""
        for op in (op for op in self.ops if not op.backward):
            yield op
            for body in op.bodies:
                yield from body.forward_ops()

    def pruned(self) -> "Program":
        needed, ops = set(self.outputs), []
        for op in reversed(self.ops):
            if not op.repeatable or not needed.isdisjoint(op.outputs):
                needed.update(op.inputs)
                ops.append(op)
        return Program(self.inputs, ops[::-1], self.outputs)


def whole_bytes(aval: Any) -> int:
    return math.prod(getattr(aval, "shape", ())) * int(getattr(getattr(aval, "dtype", None), "itemsize", 0))


def read(closed: Any, size_of: Callable[[Any], int] = whole_bytes) -> Program:
    """`size_of` gives the bytes that one device holds of a value."""
    inputs = [Value(var.aval, size_of(var.aval)) for var in inner(closed).invars]
    ops: list[Op] = []
    outputs = _open(closed, inputs, None, size_of, ops)
    return Program(inputs, ops, outputs).pruned()


def _open(closed: Any, inputs: list[Value], scope: Any, size_of: Callable[[Any], int], ops: list[Op]) -> list[Value]:
    jaxpr = inner(closed)
    known = {id(var): value for var, value in zip(jaxpr.invars, inputs, strict=True)}
    for var, constant in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=False):
        known[id(var)] = Value(var.aval, size_of(var.aval), constant)

    def value_of(var: Any) -> Value:
        return known.get(id(var)) or Value(var.aval, 0, var.val)

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(value_of, equation.invars))
        here = equation.source_info.name_stack if scope is None else scope + equation.source_info.name_stack
        if name in _CALLS and not _has_shardings(equation):
            results = _open(_closed_bodies(equation)[0], operands, here, size_of, ops)
        else:
            results = [Value(var.aval, size_of(var.aval)) for var in equation.outvars]
            ops.append(_describe(Op(name, equation, operands, results, here), size_of))
        known.update(zip(map(id, equation.outvars), results, strict=True))
    return list(map(value_of, jaxpr.outvars))


def _closed_bodies(equation: Any) -> list[Any]:
    values = (v for value in equation.params.values() for v in (value if isinstance(value, tuple | list) else [value]))
    return [value for value in values if hasattr(inner(value), "eqns")]


def _has_shardings(equation: Any) -> bool:
    shardings = (*equation.params.get("in_shardings", ()), *equation.params.get("out_shardings", ()))
    return any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)


def _describe(op: Op, size_of: Callable[[Any], int]) -> Op:
    local = op.name in ("shard_map", "xla_pmap")  # inside, shapes are those of one device
    if subprograms(op.equation) and not op.name.startswith(("scatter", "reduce", "select_and")):
        op.bodies = [read(body, whole_bytes if local else size_of) for body in _closed_bodies(op.equation)]
    if local or op.name in _CALLS:
        (body,) = op.bodies
        for outside, inside in zip((*op.inputs, *op.outputs), (*body.inputs, *body.outputs), strict=True):
            outside.bytes = min(outside.bytes, inside.bytes)
    inside_ops = [nested for body in op.bodies for nested in body.ops]
    transforms = (part.name for part in op.scope.stack if type(part).__name__ == "Transform")
    op.backward = next((name for name in transforms if name in ("jvp", "transpose")), None) == "transpose"
    op.backward |= bool(op.equation.params.get("differentiated"))
    op.repeatable = (
        not op.equation.effects
        and not any(word in op.name for word in _NOT_REPEATABLE)
        and all(isinstance(value.aval, jax.core.ShapedArray) for value in (*op.inputs, *op.outputs))
        and all(nested.repeatable for nested in inside_ops)
    )
    op.role = _role(op, inside_ops)
    return op


def _role(op: Op, inside: list[Op]) -> Role:
    if op.bodies:
        simple = op.name in _CUSTOM and all(nested.role in (Role.VIEW, Role.FUSIBLE) for nested in inside)
        return Role.FUSIBLE if simple else Role.KERNEL
    if not op.repeatable or op.name.startswith(_KERNELS) or op.name == BARRIER:
        return Role.KERNEL
    if op.name in _VIEWS or (op.name == "broadcast_in_dim" and op.inputs[0].bytes == op.outputs[0].bytes):
        return Role.VIEW
    if op.name.startswith(("reduce_", "argm")) and op.name != "reduce_precision":
        return Role.REDUCING
    alike = len({len(value.aval.shape) for value in (*op.inputs, *op.outputs)} - {0}) <= 1
    return Role.FUSIBLE if op.name in _PICKING or (alike and len(op.outputs) == 1) else Role.KERNEL


def scan_parts(op: Op) -> tuple[int, int]:
    """(constants, carried values). The other operands, and the other results, have one more axis than in the body."""
    (body,) = op.bodies

    def unstacked(outside: list[Value], inside: list[Value]) -> int:
        ranks = ([len(getattr(value.aval, "shape", ())) for value in values] for values in (outside, inside))
        return sum(a == b for a, b in zip(*ranks, strict=True))

    carried = unstacked(op.outputs, body.outputs)
    return unstacked(op.inputs, body.inputs) - carried, carried


def can_rebuild(op: Op) -> bool:
    return op.name in ("scan", "shard_map", *_CALLS)
