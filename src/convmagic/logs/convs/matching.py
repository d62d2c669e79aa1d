"""Finds the convs that a log names in the program they came from.

XLA re-lays-out, fuses and de-duplicates convs, so they match by name and logical size, not by text.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from convmagic.logs.convs.naming import as_kind
from convmagic.model.evidence import Conv


def mark_failures(program: Sequence[Conv], logged: Sequence[Conv]) -> list[Conv]:
    """The program's convs with `failed` filled in, and any logged conv that is not among them."""
    if not logged:
        return list(program)
    convs = [replace(conv, failed=False) for conv in program]
    claims: dict[tuple[int, ...], list[Conv]] = defaultdict(list)
    for conv in logged:
        claims[_candidates(conv, program)].append(conv)
    for indices, claimants in claims.items():
        distinct = {(program[i].operands, program[i].stride, program[i].dilation) for i in indices}
        # The log has no operand shapes, so one line may fit several different convs.
        certain = len(claimants) >= len(distinct)
        for i in indices:
            convs[i] = _with_log_details(convs[i], claimants[0], True if certain else convs[i].failed or None)
    return convs + claims.get((), [])


def failing_first(convs: Sequence[Conv]) -> tuple[Conv, ...]:
    rank = {True: 0, None: 1, False: 2}
    return tuple(sorted(convs, key=lambda conv: (rank[conv.failed], -conv.bytes if conv.failed is None else 0)))


def _candidates(logged: Conv, program: Sequence[Conv]) -> tuple[int, ...]:
    def same_name(conv: Conv) -> bool:
        # Inside a nested function the program has only the end of the name.
        return bool(logged.op_name and conv.op_name and f"/{logged.op_name}".endswith(f"/{conv.op_name}"))

    def same_size(conv: Conv) -> bool:
        return _logical_size(conv) == _logical_size(logged)

    def same_kind(conv: Conv) -> bool:
        return conv.kind == logged.kind.replace("bias-activation", "forward")

    def same_window(conv: Conv) -> bool:
        return (conv.stride, conv.dilation) == (logged.stride, logged.dilation)

    # Sharding and channel padding change sizes, so a name alone is enough.
    found = [i for i, conv in enumerate(program) if same_name(conv)]
    found = found or [i for i, conv in enumerate(program) if same_size(conv)]
    tests: tuple[Callable[[Conv], bool], ...] = (same_size, same_kind, same_window)
    for test in tests:
        found = [i for i in found if test(program[i])] or found
    return tuple(found)


def _logical_size(conv: Conv) -> list[int]:
    return sorted(n for n in conv.result.dims if n != 1)


def _with_log_details(conv: Conv, logged: Conv, failed: bool | None) -> Conv:
    if logged.kind == "bias-activation" and conv.kind == "forward":
        conv = replace(conv, kind=logged.kind)
    elif logged.kind == "backward-filter":
        # Not so for backward-input, which is also how cuDNN runs a user's transposed conv.
        conv = as_kind(conv, logged.kind)
    return replace(conv, failed=failed, layer=logged.layer or conv.layer)


def with_origin(logged: Conv, compiled: Sequence[Conv]) -> Conv:
    """Adds the layer and the source line, which a warning leaves out and the compiled program still has."""
    twins = [
        conv
        for conv in compiled
        if (conv.kind, conv.result, conv.operands) == (logged.kind, logged.result, logged.operands)
    ]
    return replace(logged, layer=twins[0].layer, stack=twins[0].stack) if twins and not logged.layer else logged
