"""Stops a conv that would kill the kernel, and leaves readings behind for one that kills it all the same.

From 0.11, JAX dies of SIGSEGV when it compiles a conv and cuDNN has had no room to start.
"""

import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from convmagic.logs.convs import stablehlo
from convmagic.model.evidence import Conv, Evidence, Place
from convmagic.model.gpu_memory import LEAST_ROOM
from convmagic.model.units import release, size
from convmagic.probes import compilation, cuda, frameworks, gpus, jax_private, nvml
from convmagic.probes.attempts import attempt
from convmagic.probes.compilation import Compilation, must_convolve
from convmagic.watching.host import Host

_DIES_FROM = (0, 11)
_WAITS_FOR_A_CONV_FROM = (0, 12)  # before that, any compilation starts cuDNN


class ConvGuard:
    def __init__(self, host: Host, saw_jax_start: bool) -> None:
        self._host = host
        self._had_room = self._needed_cudnn = not saw_jax_start  # in an earlier compilation
        self.last_death: Evidence | None = None  # the previous kernel's, if it died for lack of room

    def before_compiling(self, save_for_a_crash: Callable[[dict[str, Any] | None], None]) -> None:
        """`save_for_a_crash` is given the readings that would explain a death."""
        program = attempt(compilation.begin)
        free = attempt(_free_memory, program.gpu) if program and program.gpu is not None else None
        tight = free is not None and free < LEAST_ROOM
        readings = attempt(self._readings, program) if tight and program and program.text else None
        attempt(lambda: save_for_a_crash(_as_json(readings) if readings else None))
        if program is None or program.gpu is None:
            return
        # With no reading at all, only cuDNN itself can tell.
        if program.text and (tight or free is None) and (reason := attempt(self._objection, program, readings)):
            raise jax_private.runtime_error(f"RESOURCE_EXHAUSTED: {reason}")
        if not self._had_room and _DIES_FROM <= release(frameworks.jax_version()) < _WAITS_FOR_A_CONV_FROM:
            self._had_room = not tight or attempt(cuda.cudnn_can_start, program.gpu) is not False
        self._needed_cudnn |= program.may_use_cudnn
        if program.text:
            self.last_death = None  # cuDNN starts now, so a later conv does not meet what killed the last kernel

    def _objection(self, program: Compilation, readings: Evidence | None) -> str | None:
        stopped = f"convmagic stopped the compilation on device {program.gpu}"
        if self._would_die(program):
            return f"cuDNN cannot start in the GPU memory that is free. {stopped}, since JAX can crash there."
        if readings and (left := self._died_with(readings)):
            self.last_death = None
            return (
                f"This conv killed the previous kernel with {left} of GPU memory free, and there is no more now. "
                f"{stopped}. To try it anyway, run the cell again."
            )
        return None

    def _would_die(self, program: Compilation) -> bool:
        version = release(frameworks.jax_version())
        if version < _DIES_FROM or (version < _WAITS_FOR_A_CONV_FROM and self._had_room):
            return False
        if self._needed_cudnn and cuda.cudnn_has_run():  # alone, that may be PyTorch, whose handle is no use to JAX
            return False
        return must_convolve(program.module()) and cuda.cudnn_can_start(program.gpu or 0) is False

    def _died_with(self, now: Evidence) -> str | None:
        """The memory that was free, if these very convs killed the previous kernel with at least as much."""
        then = self.last_death
        if then is None or _shapes(then.convs) != _shapes(now.convs) or not (then.gpu and now.gpu):
            return None
        had, has = then.gpu.free, now.gpu.free
        return size(had) if had is not None and has is not None and has <= had else None

    def _readings(self, program: Compilation) -> Evidence:
        from convmagic.watching import gathering
        from convmagic.watching.source import UserCode

        stack = [Place(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())]
        convs = UserCode(self._host).with_user_places(stablehlo.convs_in_module(program.text))
        return replace(gathering.at_stack(self._host, stack), convs=convs)


def _as_json(readings: Evidence) -> dict[str, Any]:
    from convmagic.model import stored  # late, since few compilations need it

    return stored.to_json(readings)


def _free_memory(ordinal: int) -> int | None:
    """That GPU's free memory. Where every GPU has plenty, the quicker reading of the least stands in."""
    least = nvml.least_free()
    if least is None or least >= LEAST_ROOM:
        return least
    return next(gpu.free for gpu in gpus.read_gpus() if gpu.ordinal == ordinal)


def _shapes(convs: tuple[Conv, ...]) -> list[object]:
    return [(conv.operands, conv.result) for conv in convs]
