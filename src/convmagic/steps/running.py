"""Runs a program, which may have been rewritten, and so turns it back into a jaxpr."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from convmagic.probes import jax_private
from convmagic.steps.program import Op, Program, scan_parts

Body = Callable[..., list[Any]]
# The parameter that holds a primitive's result's shape.
_SHAPES = {
    "broadcast_in_dim": "shape", "dynamic_slice": "slice_sizes", "iota": "shape", "reshape": "new_sizes",
    "empty": "shape",
}  # fmt: skip


def run(program: Program, *arguments: Any, apply: Callable[[Op, list[Any]], Sequence[Any]] | None = None) -> list[Any]:
    known = dict(zip(program.inputs, arguments, strict=True))
    for op in program.ops:
        with in_place_of(op):
            results = (apply or bind)(op, [known.get(value, value.constant) for value in op.inputs])
        known.update(zip(op.outputs, results, strict=True))
    return [known.get(value, value.constant) for value in program.outputs]


@contextlib.contextmanager
def in_place_of(op: Op) -> Iterator[None]:
    """What is traced meanwhile gets its layer and its line of code."""
    scope = jax_private.get("current_name_stack")() + op.scope
    with jax_private.get("user_context")(op.traceback, name_stack=scope):
        yield


def bind(op: Op, operands: Sequence[Any], params: dict[str, Any] | None = None, context: bool = True) -> Sequence[Any]:
    """`context` is that of its equation: its mesh, and how it makes random numbers."""
    if op.apply:
        return op.apply(*operands)
    with op.equation.ctx.manager if context else contextlib.nullcontext():
        if op.rebuilt:
            return control(op, operands, [partial(run, body) for body in op.bodies])
        if op.flips:
            operands = [operands[0], jax.lax.rev(operands[1], (params or op.params)["dimension_numbers"].rhs_spec[2:])]
        primitive = op.equation.primitive
        binding = primitive.get_bind_params(op.params if params is None else params)
        functions, params = binding if isinstance(binding, tuple) else ((), binding)
        results = primitive.bind(*functions, *operands, **params)
    return list(results) if primitive.multiple_results else [results]


def control(op: Op, operands: Sequence[Any], bodies: Sequence[Body], length: int | None = None) -> list[Any]:
    """A loop, a branch or a `shard_map`, with these bodies."""
    params, operands = op.params, list(operands)
    if op.name == "scan":
        constants, carried = scan_parts(op)

        def iteration(carry: list[Any], items: list[Any]) -> tuple[Any, Any]:
            results = bodies[0](*operands[:constants], *carry, *items)
            return results[:carried], results[carried:]

        start, stacks = operands[constants : constants + carried], operands[constants + carried :]
        parts = jax.lax.scan(iteration, start, stacks, length or params["length"], params["reverse"], params["unroll"])
        return [result for part in parts for result in part]
    if op.name == "cond":
        return list(jax.lax.switch(operands[0], bodies, *operands[1:]))
    if op.name == "while":
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def goes_on(carry: list[Any]) -> Any:
            return bodies[0](*operands[:first], *carry)[0]

        def step(carry: list[Any]) -> list[Any]:
            new = bodies[1](*operands[first:second], *carry)
            if not op.bodies[0].outputs[0].shape:
                return new
            going = goes_on(carry)  # under vmap, each example stops by itself
            wide = (jax.lax.broadcast_in_dim(going, old.shape, range(going.ndim)) for old in carry)
            return list(map(jax.lax.select, wide, new, carry))

        return list(jax.lax.while_loop(lambda carry: jnp.any(goes_on(carry)), step, operands[second:]))
    options = {name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
    axes = params.get("manual_axes") or params["newly_manual_axes"]
    return list(jax.shard_map(lambda *given: tuple(bodies[0](*given)), axis_names=axes, **options)(*operands))


def params_for(op: Op, shapes: Sequence[tuple[int, ...]]) -> dict[str, Any]:
    """Its parameters, if its operands and results had these shapes."""
    params, old = dict(op.params), [value.shape for value in op.ports]
    first, result = shapes[0], shapes[len(op.inputs)]
    if op.name in _SHAPES:
        params[_SHAPES[op.name]] = result
    elif op.name in ("random_bits", "random_split"):
        params["shape"] = result[len(first) :]
    elif op.name == "slice":
        steps = params["strides"] or [1] * len(first)
        places = zip(params["start_indices"], params["limit_indices"], old[0], first, result, steps, strict=True)
        ranges = [(a, b) if n == m else (a * m // n, a * m // n + (k - 1) * s + 1) for a, b, n, m, k, s in places]
        params["start_indices"], params["limit_indices"] = map(tuple, zip(*ranges, strict=True))
    elif op.name == "gather":
        sizes = zip(params["slice_sizes"], old[0], first, strict=True)
        params["slice_sizes"] = tuple(new if size == was != 1 else size for size, was, new in sizes)
    elif op.name == "split":
        params["sizes"] = tuple(shape[params["axis"]] for shape in shapes[1:])
    elif op.name == "conv_general_dilated":
        left = params["dimension_numbers"].lhs_spec
        for name, dim in (("batch_group_count", left[0]), ("feature_group_count", left[1])):
            params[name] = params[name] * first[dim] // old[0][dim] if params[name] > 1 else 1
    return params
