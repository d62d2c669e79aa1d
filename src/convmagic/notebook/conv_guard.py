"""Stops a conv that would kill the kernel, and leaves readings behind for one that kills it all the same.

From 0.12, JAX starts cuDNN when it compiles its first conv, and dies of SIGSEGV if cuDNN has no room to start.
"""

import sys
import traceback
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from convmagic.evidence import Conv, Evidence, Place
from convmagic.evidence.gpu_memory import LEAST_ROOM
from convmagic.logs import stablehlo
from convmagic.probes import compilation, cuda, frameworks, nvml
from convmagic.probes.compilation import Compilation
from convmagic.probes.guard import attempt
from convmagic.units import numbers, size

if TYPE_CHECKING:
    from convmagic.notebook.black_box import BlackBox

_DIES_FROM = (0, 12)


class ConvGuard:
    def __init__(self, shell: Any, saw_jax_start: bool) -> None:
        self._shell = shell
        self._may_have_handle = not saw_jax_start
        self.last_death: Evidence | None = None  # the previous kernel's

    def before_compiling(self, box: "BlackBox | None") -> None:
        program = attempt(compilation.begin)
        if program is None or program.gpu is None:
            return
        reason = attempt(self._objection, program, program.gpu, box)
        if reason:
            raise sys.modules["jax"].errors.JaxRuntimeError(f"RESOURCE_EXHAUSTED: {reason}")
        self._may_have_handle |= program.may_use_cudnn

    def _objection(self, program: Compilation, gpu: int, box: "BlackBox | None") -> str | None:
        least = nvml.least_free() if program.text else LEAST_ROOM
        evidence = self._readings(program) if least is not None and least < LEAST_ROOM else None
        free = next((found.free for found in evidence.gpus if found.ordinal == gpu), None) if evidence else least
        tight = free is not None and free < LEAST_ROOM
        if box:
            box.note(readings=asdict(evidence) if evidence and tight else None)
        # With no reading at all, only cuDNN itself can tell.
        if not program.autotunes or not (tight or free is None):
            return None
        stopped = f"convmagic stopped the compilation on device {gpu}"
        if self._would_die(program, gpu):
            return f"cuDNN cannot start in the GPU memory that is free. {stopped}, since JAX can crash there."
        if evidence and (left := self._died_with(evidence)):
            self.last_death = None
            return (
                f"This conv killed the previous kernel with {left} of GPU memory free, and there is no more now. "
                f"{stopped}. To try it anyway, run the cell again."
            )
        return None

    def _would_die(self, program: Compilation, gpu: int) -> bool:
        # PyTorch loads the same engines, but its handle is of no use to JAX.
        if numbers(frameworks.jax_version()) < _DIES_FROM or (self._may_have_handle and cuda.cudnn_has_run()):
            return False
        return compilation.must_convolve(program.module()) and cuda.cudnn_can_start(gpu) is False

    def _died_with(self, now: Evidence) -> str | None:
        """The memory that was free, if these very convs killed the previous kernel with at least as much."""
        then = self.last_death
        if then is None or _shapes(then.convs) != _shapes(now.convs) or not (then.gpu and now.gpu):
            return None
        had, has = then.gpu.free, now.gpu.free
        return size(had) if had is not None and has is not None and has <= had else None

    def _readings(self, program: Compilation) -> Evidence:
        from convmagic.notebook.cells import Cells
        from convmagic.notebook.failure import read_kernel

        cells = Cells(self._shell)
        stack = [Place(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())]
        convs = (replace(conv, stack=cells.user_places(conv.stack)) for conv in stablehlo.convs_in_module(program.text))
        return replace(read_kernel(cells, stack), convs=tuple(convs))


def _shapes(convs: tuple[Conv, ...]) -> list[object]:
    return [(conv.operands, conv.result) for conv in convs]
