"""The programs that JAX compiles: the one that is beginning, the last few, and whether one needs cuDNN.

XLA drops a conv that is empty, or whose result it can tell is unused, as in `where(False, conv(x, w), x)`.
"""

import sys
import traceback
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any, Literal

from convmagic.probes import frameworks

# What a value is sure to come from: only constants, a conv, or neither.
Source = Literal["constant", "conv"] | None


@dataclass(frozen=True)
class Compilation:
    name: str
    module: "weakref.ref[Any]"  # a strong reference would keep the program's constants
    text: str  # empty if it has no conv
    gpu: int | None
    may_use_cudnn: bool


# JAX forgets a function that was jitted inline as soon as it has been called, before its failure surfaces.
recent: deque[Compilation] = deque(maxlen=16)


def begin() -> Compilation:
    """Raises if JAX's private parts are not as expected."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    call = next(frame for frame in frames if frame.f_code.co_name == "_cached_compilation").f_locals
    module = call["computation"]
    text = module_text(module)
    compilation = Compilation(
        name=module_name(module),
        module=weakref.ref(module),
        text=text if "hlo.convolution" in text else "",
        gpu=gpu_ordinal(call["backend"], call["da"]),
        may_use_cudnn=any(word in text for word in ("hlo.convolution", "hlo.dot", "hlo.custom_call", "hlo.composite")),
    )
    recent.append(compilation)
    return compilation


def gpu_ordinal(backend: Any, devices: Any) -> int | None:
    own = (device for device in devices if device.process_index == backend.process_index())
    return int(next(own).local_hardware_id) if backend is frameworks.jax_clients().get("cuda") else None


def module_name(module: Any) -> str:
    return str(module.operation.attributes["sym_name"].value)


def module_text(module: Any) -> str:
    return str(module.operation.get_asm(enable_debug_info=True, large_elements_limit=8, assume_verified=True))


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
