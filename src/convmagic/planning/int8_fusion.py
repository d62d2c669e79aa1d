"""Which integer convs XLA may turn into one of cuDNN's two kinds: int8 to float32, and int8 to int8.

It takes int8 operands, and one use of the result in the same compiled program: a cast to float32, or a clamp to
int8's range and a cast to int8. Where JAX versions differ, as over a reshape before the cast, the conv passes.
"""

from dataclasses import dataclass, field
from typing import Any

from convmagic.planning.subprograms import subprograms

_CONV, _CAST = "conv_general_dilated", "convert_element_type"

_INLINED = {
    "checkpoint", "closed_call", "custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr", "jit", "pjit",
    "remat", "remat2", "shard_map",
}  # fmt: skip
_SAME_VALUES = {
    "broadcast_in_dim", "copy", "name", "reshape", "sharding_constraint", "squeeze", "stop_gradient", "transpose",
}  # fmt: skip
_BEFORE_A_CLAMP = {"add", "mul", "max", "min", "clamp"}  # cuDNN's bias, scale and ReLU, and the clamp itself
_INT8_RANGE = {-128, 127}


@dataclass(eq=False)
class _Value:
    """The result of one operation, in a program whose calls are inlined."""

    operation: str
    dtype: str
    operands: list["_Value"] = field(default_factory=list)
    constant: bool = False
    number: Any = None  # where it is one known number throughout
    narrow: bool = False  # whether XLA may find that int8 holds it
    users: list["_Value"] = field(default_factory=list)  # only those that the program needs


def fusable_convs(jaxpr: Any) -> list[bool]:
    """An answer for each conv of a traced call, in the order of its equations and their subprograms."""
    values: list[_Value] = []
    for equation in jaxpr.eqns:  # outside jit, each is compiled alone
        operands = [_input(var) for var in equation.invars]
        values.append(_Value("output", "", _add_equation(equation, operands, values)))
    for value in reversed(values):
        if value.users or value.operation == "output":
            for operand in value.operands:
                operand.users.append(value)
    return [_fuses(value) for value in values if value.operation == _CONV]


def _fuses(conv: _Value) -> bool:
    if not conv.users:
        return True  # XLA drops it
    narrow = all(operand.narrow for operand in conv.operands)
    return narrow and _casts(conv, frozenset(), changed=False) in ({"float32"}, {"int8"})


def _casts(value: _Value, bounds: frozenset[Any], changed: bool) -> set[str | None]:
    """The dtypes that a conv's result ends in, with None for a use that cannot be fused."""
    ends: set[str | None] = set()
    for user in value.users:
        others = [operand for operand in user.operands if operand is not value]
        if user.operation in _SAME_VALUES or (user.operation == _CAST and user.dtype == value.dtype):
            ends |= _casts(user, bounds, changed)
        elif user.operation in _BEFORE_A_CLAMP and others and all(other.narrow for other in others):
            limits = set() if user.operation in ("add", "mul") else {other.number for other in others if other.constant}
            ends |= _casts(user, bounds | limits, changed=True)
        else:
            to_float = (value.dtype, user.dtype) == ("int32", "float32") and not changed
            to_int8 = user.dtype == "int8" and (bounds >= _INT8_RANGE or None in bounds)
            ends.add(user.dtype if user.operation == _CAST and (to_float or to_int8) else None)
    return ends


def _add_program(jaxpr: Any, inputs: list[_Value], values: list[_Value]) -> list[_Value]:
    known = {id(var): value for var, value in zip(jaxpr.invars, inputs, strict=True)}
    known |= {id(var): _Value("constant", _dtype(var), constant=True, narrow=True) for var in jaxpr.constvars}
    for equation in jaxpr.eqns:
        results = _add_equation(equation, [known.get(id(var)) or _input(var) for var in equation.invars], values)
        known.update(zip(map(id, equation.outvars), results, strict=True))
    return [known.get(id(var)) or _input(var) for var in jaxpr.outvars]


def _add_equation(equation: Any, operands: list[_Value], values: list[_Value]) -> list[_Value]:
    name, programs = equation.primitive.name, subprograms(equation)
    if name in _INLINED and len(programs) == 1 and len(programs[0].invars) == len(operands):
        return _add_program(programs[0], operands, values)
    for program in programs:  # nothing fuses across the edge of a loop or a branch
        values.append(_Value("output", "", _add_program(program, list(map(_input, program.invars)), values)))
    if equation.effects:
        values.append(_Value("output", "", operands))
    same = name in _SAME_VALUES or name == _CAST
    constant = all(operand.constant for operand in operands)
    narrow = constant or ((same or name == "mul") and all(operand.narrow for operand in operands))
    results = [
        _Value(name, dtype, operands, constant, operands[0].number if same else None, narrow or dtype == "int8")
        for dtype in map(_dtype, equation.outvars)
    ]
    values += results
    return results


def _input(var: Any) -> _Value:
    if hasattr(var, "val"):  # a literal
        number = int(var.val) if "int" in _dtype(var) and not var.aval.shape else None
        return _Value("constant", _dtype(var), constant=True, number=number, narrow=True)
    return _Value("input", _dtype(var), narrow=_dtype(var) == "int8")


def _dtype(var: Any) -> str:
    return str(getattr(var.aval, "dtype", ""))
