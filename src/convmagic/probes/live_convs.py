"""Whether a conv in a StableHLO module is sure to reach cuDNN.

XLA drops a conv that is empty, or whose result it can tell is unused, as in `where(False, conv(x, w), x)`.
"""

from typing import Any, Literal

# What a value is sure to come from: only constants, a conv, or neither.
Source = Literal["constant", "conv"] | None


def must_convolve(module: Any) -> bool:
    functions = {op.attributes["sym_name"].value: op for op in module.body.operations if "sym_name" in op.attributes}
    return "conv" in _returned(functions["main"].regions[0], {}, functions)


def _returned(region: Any, known: dict[Any, Source], functions: dict[str, Any]) -> list[Source]:
    *body, last = (op.operation for op in region.blocks[0])
    for op in body:
        given = [known.get(value) for value in op.operands]
        if op.name == "func.call":
            callee = functions[op.attributes["callee"].value].regions[0]
            made = _returned(callee, dict(zip(callee.blocks[0].arguments, given, strict=True)), functions)
        else:
            made = [_source(op, given, [_returned(inner, known, functions) for inner in op.regions])] * len(op.results)
        known.update(zip(op.results, made, strict=True))
    return [known.get(value) for value in last.operands]


def _source(op: Any, given: list[Source], regions: list[list[Source]]) -> Source:
    name = op.name.removeprefix("stablehlo.")
    if name in ("convolution", "slice") and not all(all(value.type.shape) for value in (*op.operands, *op.results)):
        return None
    if name == "convolution":
        return "conv"
    deciding = regions[0] if name == "while" else given[:1] if name in ("select", "case", "if") else []
    maker = getattr(op.operands[0].owner, "name", None) if name == "slice" else None  # an argument has none
    may_drop = deciding == ["constant"] or maker in ("stablehlo.concatenate", "stablehlo.pad")
    if any("conv" in sources for sources in (given, *regions)):
        return None if may_drop else "conv"
    # A mask that is made from indices selects both ways.
    return "constant" if name != "iota" and all(source == "constant" for source in given) else None
