"""Runs a program, which may have been rewritten."""

from collections.abc import Sequence
from typing import Any

import jax

from convmagic.planning.conv_slices import in_slices
from convmagic.planning.program import BARRIER, Op, Program, scan_parts


def run(program: Program, *arguments: Any) -> list[Any]:
    """Under a trace, this puts the program into it."""
    from jax._src import source_info_util

    known = dict(zip(program.inputs, arguments, strict=True))
    for op in program.ops:
        scope = source_info_util.current_name_stack() + op.scope
        with (
            source_info_util.user_context(op.equation.source_info.traceback, name_stack=scope),
            op.equation.ctx.manager,
        ):
            results = _apply(op, [known.get(value, value.constant) for value in op.inputs])
        known.update(zip(op.outputs, results, strict=True))
    return [known.get(value, value.constant) for value in program.outputs]


def _apply(op: Op, operands: list[Any]) -> Sequence[Any]:
    primitive, params = op.equation.primitive, op.equation.params
    if op.name == BARRIER:
        return _behind_barriers(operands)
    if op.slices > 1:
        return [in_slices(op, *operands)]
    if not op.rebuilt:
        binding = primitive.get_bind_params(params)
        functions, params = binding if isinstance(binding, tuple) else ((), binding)
        results = primitive.bind(*functions, *operands, **params)
        return list(results) if primitive.multiple_results else [results]

    def body(*arguments: Any) -> tuple[Any, ...]:
        return tuple(run(op.bodies[0], *arguments))

    if op.name == "scan":
        constants, carried = scan_parts(op)

        def iteration(carry: tuple[Any, ...], items: list[Any]) -> tuple[Any, Any]:
            results = body(*operands[:constants], *carry, *items)
            return results[:carried], results[carried:]

        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        start, stacks = tuple(operands[constants : constants + carried]), operands[constants + carried :]
        return [result for part in jax.lax.scan(iteration, start, stacks, **options) for result in part]
    if op.name == "shard_map":
        options = {name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")}
        axes = params.get("manual_axes") or params["newly_manual_axes"]
        return list(jax.shard_map(body, axis_names=axes, **options)(*operands))
    sides = {
        side: tuple(given if isinstance(given, jax.sharding.Sharding) else None for given in params[side])
        for side in ("in_shardings", "out_shardings")
    }
    return list(jax.jit(body, **sides)(*operands))


def _behind_barriers(operands: list[Any]) -> list[Any]:
    """Inside a `shard_map`, one barrier cannot hold values that vary among the devices beside those that do not."""
    kinds = [getattr(jax.typeof(operand), "vma", None) for operand in operands]
    groups = {kind: [x for x, own in zip(operands, kinds, strict=True) if own == kind] for kind in kinds}
    passed = {kind: iter(jax.lax.optimization_barrier(group)) for kind, group in groups.items()}
    return [next(passed[kind]) for kind in kinds]
