"""The compilation that JAX is beginning in this thread, and those that it began lately."""

import sys
import traceback
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

from convmagic.probes import frameworks


@dataclass(frozen=True)
class Compilation:
    name: str
    module: "weakref.ref[Any]"  # a strong reference would keep the program's constants
    text: str  # empty if it has no conv
    gpu: int | None
    may_use_cudnn: bool
    keeps_activations: bool  # it takes a gradient, and convmagic.fit has not had it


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
        keeps_activations="transpose(jvp" in text and not any(map(_is_fitting, frames)),
    )
    recent.append(compilation)
    return compilation


def _is_fitting(frame: Any) -> bool:
    return bool(frame.f_globals.get("__name__") == "convmagic.planning.fitted_jit")


def gpu_ordinal(backend: Any, devices: Any) -> int | None:
    own = (device for device in devices if device.process_index == backend.process_index())
    return int(next(own).local_hardware_id) if backend is frameworks.jax_clients().get("cuda") else None


def module_name(module: Any) -> str:
    return str(module.operation.attributes["sym_name"].value)


def module_text(module: Any) -> str:
    return str(module.operation.get_asm(enable_debug_info=True, large_elements_limit=8, assume_verified=True))
