"""A jaxpr as one list of operations. It is about to be compiled, so calls and custom derivatives are opened up."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import jax

from convmagic.model.convs import Place

CONV, DOT, BARRIER, LOOP = "conv_general_dilated", "dot_general", "optimization_barrier", "split_loop"
BROADCASTS = ("broadcast_in_dim", "iota")
_CALLS = (
    "checkpoint", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr",
    "eval_jaxpr", "jit", "pjit", "remat2",
)  # fmt: skip
# Equinox's, which matter only to transformations. They are lowered as their `impl` is traced.
_MARKERS = (
    "maybe_set", "nonbatchable", "nondifferentiable", "nondifferentiable_backward", "select_if_vmap", "unvmap_all",
    "unvmap_any", "unvmap_max",
)  # fmt: skip
_VIEWS = {
    "copy", "copy_p", "mesh_cast", "name", "pbroadcast", "pvary", "reshape", "reshard", "sharding_constraint",
    "squeeze", "stop_gradient", "transpose",
}  # fmt: skip
_PICKING = {
    "broadcast_in_dim", "concatenate", "dynamic_slice", "gather", "iota", "pad", "random_bits", "slice", "split",
}  # fmt: skip
# Other operations whose operands and result have one rank work element by element.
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
_BODIES = {"scan": ("jaxpr",), "while": ("cond_jaxpr", "body_jaxpr"), "cond": ("branches",), "shard_map": ("jaxpr",)}
SizeOf = Callable[[Any], int]  # the bytes that one device holds of a value with this aval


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
    sharding: Any = None  # where the user has given one

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.aval, "shape", ()))

    def twin(self) -> "Value":
        return Value(self.aval, self.bytes)


class Change(NamedTuple):
    """What a rewrite has done, in the user's terms."""

    words: str  # a format string for the number
    number: int = 0


class Estimate(NamedTuple):
    """The memory and work of an operation that a rewrite has made, and that JAX has yet to trace."""

    scratch: int
    work: float
    change: Change
    to_come: float = 0  # of its work. Its tiles fit only once a further rewrite has cut them along a second side.


@dataclass(eq=False, slots=True, repr=False)  # in full, a loop's would take minutes to print
class Op:
    name: str
    equation: Any  # its own, or for one that a rewrite has made, the one whose line it goes by
    inputs: list[Value]
    outputs: list[Value]
    scope: Any  # JAX's name stack, from the start of the program that it stands in
    params: dict[str, Any] = field(default_factory=dict)
    apply: Callable[..., Sequence[Any]] | None = None  # in place of its equation's primitive
    estimate: Estimate | None = None
    role: Role = Role.KERNEL
    bodies: "list[Program]" = field(default_factory=list)
    backward: bool = False
    repeatable: bool = True  # running it twice gives the same, and does nothing else
    rebuilt: bool = False  # its bodies are no longer those of its equation
    again: bool = False  # it makes a value anew
    is_threshold: bool = False  # its result is good only beside the very operand that it was picked from
    flips: bool = False  # a conv that reverses its own filter, as an input's gradient needs it
    statement: int = 0  # the place of the outermost equation that it comes from
    caller: Any = None  # the equation that calls the function of JAX's own which it is part of
    splits: dict[Any, Any] = field(default_factory=dict, init=False)  # what axes.py has found out about its bodies

    @property
    def ports(self) -> list[Value]:
        return self.inputs + self.outputs

    @property
    def traceback(self) -> Any:
        """Where the user's code called it. JAX traces its own functions once, so those go by their caller's."""
        return (self.caller or self.equation).source_info.traceback

    @property
    def stack(self) -> tuple[Place, ...]:
        traceback = self.traceback
        return tuple(Place(frame.file_name, frame.line_num) for frame in (traceback.frames if traceback else ()))

    @property
    def source(self) -> Place | None:
        return next((place for place in self.stack if place.is_users), None)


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
        """The operations of the forward pass. It skips backward ones' bodies, which are not marked themselves."""
        for op in (op for op in self.ops if not op.backward):
            yield op
            for body in op.bodies:
                yield from body.forward_ops()

    def with_ops(self, ops: list[Op]) -> "Program":
        return self if ops == self.ops else Program(self.inputs, ops, self.outputs).pruned()

    def pruned(self) -> "Program":
        needed, ops = set(self.outputs), []
        for op in reversed(self.ops):
            if not op.repeatable or not needed.isdisjoint(op.outputs):
                needed.update(op.inputs)
                ops.append(op)
        return Program(self.inputs, ops[::-1], self.outputs)


def whole_bytes(aval: Any) -> int:
    return math.prod(getattr(aval, "shape", ())) * int(getattr(getattr(aval, "dtype", None), "itemsize", 0))


def inner(closed: Any) -> Any:
    return getattr(closed, "jaxpr", closed)


def defined_at(closed: Any) -> str:
    return str(getattr(getattr(inner(closed), "debug_info", None), "func_src_info", ""))


def is_jaxs_own(closed: Any) -> bool:
    return bool(
        re.search(r"[/\\]jax[/\\]_src[/\\](?:numpy|lax|nn|random|dispatch|scipy|image|ops|prng)", defined_at(closed))
    )


def read(closed: Any, size_of: SizeOf = whole_bytes, shardings: Sequence[Any] = ()) -> Program:
    inputs = [Value(var.aval, size_of(var.aval)) for var in inner(closed).invars]
    for value, sharding in zip(inputs, shardings, strict=False):
        value.sharding = sharding
    reader = _JaxprReader(size_of)
    return Program(inputs, reader.ops, reader.open(closed, inputs, None, False)).pruned()


class _JaxprReader:
    def __init__(self, size_of: SizeOf) -> None:
        self._size_of, self._statement = size_of, 0
        self._caller: Any = None
        self.ops: list[Op] = []

    def open(self, closed: Any, inputs: list[Value], scope: Any, backward: bool) -> list[Value]:
        jaxpr = inner(closed)
        known = {id(var): value for var, value in zip(jaxpr.invars, inputs, strict=True)}
        for var, constant in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=False):
            known[id(var)] = Value(var.aval, self._size_of(var.aval), constant)

        def value_of(var: Any) -> Value:
            if id(var) not in known:  # a literal. From JAX 0.11 that may be a whole array.
                size = self._size_of(var.aval) if getattr(var.aval, "shape", ()) else 0
                return (
                    known.setdefault(id(var.val), Value(var.aval, size, var.val))
                    if size
                    else Value(var.aval, 0, var.val)
                )
            return known[id(var)]

        for equation in jaxpr.eqns:
            self._statement += scope is None
            here = equation.source_info.name_stack if scope is None else scope + equation.source_info.name_stack
            results = self._add(equation, list(map(value_of, equation.invars)), here, backward)
            known.update(zip(map(id, equation.outvars), results, strict=True))
        return list(map(value_of, jaxpr.outvars))

    def _add(self, equation: Any, operands: list[Value], scope: Any, backward: bool) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        transforms = (part.name for part in scope.stack if type(part).__name__ == "Transform")
        backward |= next((name for name in transforms if name in ("jvp", "transpose")), None) == "transpose"
        backward |= bool(params.get("differentiated"))
        # The forward pass that a user's checkpoint repeats can be cut into segments too.
        backward &= not any(part.name == "rematted_computation" for part in scope.stack)

        def add(name: str, inputs: list[Value], avals: list[Any], **more: Any) -> list[Value]:
            outputs = [Value(aval, self._size_of(aval)) for aval in avals]
            op = Op(name, equation, inputs, outputs, scope, backward=backward, statement=self._statement, **more)
            op.caller = self._caller
            self.ops.append(op)
            return outputs

        def constrained(values: list[Value], shardings: Sequence[Any]) -> list[Value]:
            values = list(values)
            for at, sharding in enumerate(shardings):
                if isinstance(sharding, jax.sharding.Sharding):
                    apply = lambda x, sharding=sharding: [jax.lax.with_sharding_constraint(x, sharding)]  # noqa: E731
                    (values[at],) = add(
                        "sharding_constraint", [values[at]], [values[at].aval], apply=apply, role=Role.VIEW
                    )
                    values[at].sharding = sharding
            return values

        if name == "custom_linear_solve":  # its other functions serve only its derivatives
            counts = params["const_lengths"]
            start = counts.matvec + counts.vecmat
            operands = operands[start : start + counts.solve] + operands[sum(counts) :]
            return self.open(params["jaxprs"].solve, operands, scope, backward)
        if name in _MARKERS or (name == "reshape" and params["dimensions"] and not params.get("sharding")):
            plain = partial(equation.primitive.impl if name in _MARKERS else _transposed_and_reshaped, **params)
            body = jax.make_jaxpr(plain)(*(value.aval for value in operands))
            inner(body).eqns[:] = (
                own.replace(source_info=equation.source_info.replace(name_stack=type(scope)()))
                for own in inner(body).eqns
            )
            return self.open(body, operands, scope, backward)
        if name in _CALLS:
            if params.get("differentiated") and params.get("prevent_cse"):  # or XLA would undo the user's checkpoint
                held = list(filter(can_pass_a_barrier, dict.fromkeys(operands)))
                passed = dict(zip(held, add(BARRIER, held, [v.aval for v in held], apply=barrier), strict=True))
                operands = [passed.get(value, value) for value in operands]
            body = next(value for value in params.values() if hasattr(inner(value), "eqns"))
            outer = self._caller
            self._caller = outer or (equation if is_jaxs_own(body) else None)
            results = self.open(body, constrained(operands, params.get("in_shardings", ())), scope, backward)
            self._caller = outer
            return constrained(results, params.get("out_shardings", ()))
        results = add(name, operands, [var.aval for var in equation.outvars], params=params)
        _describe(self.ops[-1], self._size_of)
        return results


def _transposed_and_reshaped(x: Any, *, dimensions: Any, new_sizes: Any, **_: Any) -> Any:
    return x.transpose(dimensions).reshape(new_sizes)


def _describe(op: Op, size_of: SizeOf) -> None:
    local = op.name in ("shard_map", "xla_pmap")  # inside, shapes are those of one device
    for key in _BODIES.get(op.name, ("call_jaxpr",) * local):
        bodies = op.params[key] if key == "branches" else [op.params[key]]
        op.bodies += (read(body, whole_bytes if local else size_of) for body in bodies)
    if local:
        for outside, inside in zip(op.ports, (*op.bodies[0].inputs, *op.bodies[0].outputs), strict=True):
            outside.bytes = min(outside.bytes, inside.bytes)
    if op.name == "sharding_constraint":
        op.outputs[0].sharding = op.params["sharding"]
    op.repeatable = (
        not any(type(effect).__name__ != "NamedAxisEffect" for effect in op.equation.effects)
        and not any(word in op.name for word in _NOT_REPEATABLE)
        and all(isinstance(value.aval, jax.core.ShapedArray) for value in op.ports)
        and all(nested.repeatable for body in op.bodies for nested in body.ops)
    )
    op.role = _role(op)


def _role(op: Op) -> Role:
    if op.bodies or not op.repeatable or op.name.startswith(_KERNELS) or op.name == BARRIER:
        return Role.KERNEL
    if op.name in _VIEWS or (op.name == "broadcast_in_dim" and op.inputs[0].bytes == op.outputs[0].bytes):
        return Role.VIEW
    if op.name.startswith(("reduce_", "argm")) and op.name != "reduce_precision":
        return Role.REDUCING
    alike = len({len(value.shape) for value in op.ports} - {0}) <= 1
    return Role.FUSIBLE if op.name in _PICKING or (alike and len(op.outputs) == 1) else Role.KERNEL


def scan_parts(op: Op) -> tuple[int, int]:
    """(constants, carried values). The other operands, and the other results, have one more axis than in the body."""
    (body,) = op.bodies

    def unstacked(outside: list[Value], inside: list[Value]) -> int:
        return sum(len(a.shape) == len(b.shape) for a, b in zip(outside, inside, strict=True))

    carried = unstacked(op.outputs, body.outputs)
    return unstacked(op.inputs, body.inputs) - carried, carried


def can_rebuild(op: Op) -> bool:
    """Whether its bodies can be replaced. Not a cond by platform, whose other branches may not compile here."""
    return op.name in _BODIES and op.apply is None and not op.params.get("branches_platforms")


def can_pass_a_barrier(value: Value) -> bool:
    is_array = isinstance(value.aval, jax.core.ShapedArray) and value.aval.dtype != jax.dtypes.float0
    return is_array and value.constant is None


def barrier(*operands: Any) -> list[Any]:
    """Inside a `shard_map`, one barrier cannot hold values that vary among the devices beside those that do not."""
    if not hasattr(jax, "typeof"):  # such a JAX only has calls checked
        return list(operands)
    kinds = [varying_axes(jax.typeof(operand)) for operand in operands]
    groups = {kind: [x for x, own in zip(operands, kinds, strict=True) if own == kind] for kind in kinds}
    passed = {kind: iter(jax.lax.optimization_barrier(group)) for kind, group in groups.items()}
    return [next(passed[kind]) for kind in kinds]


def varying_axes(aval: Any) -> frozenset[str]:
    """The axes of a `shard_map`'s mesh along which a value differs."""
    return frozenset(aval.mat.varying if hasattr(aval, "mat") else getattr(aval, "vma", ()))
