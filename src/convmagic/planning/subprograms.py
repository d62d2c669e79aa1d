"""The programs inside a trace's equations, under the names of any JAX version."""

from typing import Any


def inner(closed: Any) -> Any:
    return getattr(closed, "jaxpr", closed)


def subprograms(equation: Any) -> list[Any]:
    values = (
        item for value in equation.params.values() for item in (value if isinstance(value, tuple | list) else [value])
    )
    return [inner(value) for value in values if hasattr(inner(value), "eqns")]
