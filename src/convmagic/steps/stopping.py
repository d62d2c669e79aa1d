"""Says whether a compiled call is certain to run out of memory, before it can take its arguments with it."""

import gc
import re
import sys
import traceback
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from convmagic.model.gpu_memory import gpu_memory
from convmagic.probes import system
from convmagic.probes.attempts import attempt, in_thread
from convmagic.probes.gpus import read_memory

_LONGEST_WAIT = 10  # seconds, as XLA's own allocator waits. Inside a callback, that work may be waiting for this call.
_TOUCHED = 0.9  # the least share of a plan's RAM that a program writes to. Linux lends the rest for nothing.


def reason_to_stop(executable: Any, stats: Any, args: Sequence[Any], budget: int | None) -> str | None:
    """The error's text, or None if it may fit. It is in XLA's words, so that handlers of those catch it too."""
    device, block = executable.local_devices()[0], stats.temp_size_in_bytes
    need = block + stats.output_size_in_bytes - stats.alias_size_in_bytes

    def cannot_fit() -> bool:
        if device.platform == "gpu":
            return _exceeds_gpu(device, need, block)
        return device.platform == "cpu" and _exceeds_ram(executable, need * len(executable.local_devices()), block)

    def still_cannot_fit() -> bool:
        """Earlier work, and cycles of dead objects, may have held memory."""
        gc.collect()
        in_thread(lambda: [attempt(array.block_until_ready) for array in jax.live_arrays()], _LONGEST_WAIT)
        return cannot_fit()

    total, over = need + stats.argument_size_in_bytes, ""
    if budget and block and total > budget:  # one with no temporaries only makes or copies data
        over = f" It needs {total} bytes, and --memory allows {budget}."
    elif not (cannot_fit() and still_cannot_fit()):
        return None
    said = f"while trying to allocate {need} bytes." if device.platform == "gpu" else f"allocating {need} bytes."
    whole = (
        "Its arguments are whole" if any(isinstance(arg, jax.Array | np.ndarray) for arg in args) else "It has not run"
    )
    name = executable.hlo_modules()[0].name
    said += f" convmagic stopped the call.{over} {whole}."
    return f"RESOURCE_EXHAUSTED: Out of memory {said} [executable_name='{name}']"


def _exceeds_gpu(device: Any, need: int, block: int) -> bool:
    """Whether the GPU certainly lacks `need` bytes, of which the temporaries are one `block`."""
    own = device.memory_stats() or {}
    if need <= own.get("largest_free_block_bytes", 0):
        return False
    evidence = read_memory()
    memory = gpu_memory(evidence, next(gpu for gpu in evidence.gpus if gpu.ordinal == device.local_hardware_id))
    pool = memory.gpu.pool
    if pool and pool.limit and memory.allocator.kind in ("preallocated", "on-demand", "unified"):
        is_complete = pool.size is not None and pool.size >= pool.limit * 0.999
        return need > pool.limit - pool.in_use or (is_complete and block > (pool.largest_free or block))
    if memory.free is None or memory.allocator.kind == "unified":
        return memory.usable is not None and need > memory.usable + memory.ram
    if pool and memory.allocator.kind == "growing" and block > max(memory.idle or 0, memory.free):
        return True
    return need > memory.free + (memory.gpu.own or memory.usable or need) - (memory.in_use or 0)


def _exceeds_ram(executable: Any, need: int, block: int) -> bool:
    room = system.read_ram_limits()
    if room is None or need * _TOUCHED <= min(room.usable, room.addressable):
        return False
    if need > room.addressable or block > room.largest_block:
        return True
    text = executable.hlo_modules()[0].to_string()
    may_be_skipped = re.search(r" conditional\(| while\((?!.*known_trip_count)", text)
    return need * _TOUCHED > room.usable and not may_be_skipped


def give_keras_its_weights() -> None:
    """While its loops run, Keras moves a model's weights into a local variable, which an error loses."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") != "keras.src.backend.jax.trainer":
            continue
        model, state = frame.f_locals.get("self"), frame.f_locals.get("state")
        if frame.f_code.co_name not in ("fit", "evaluate", "predict") or model is None or state is None:
            continue
        groups = [model.trainable_variables, model.non_trainable_variables]
        groups += [model.optimizer.variables] if frame.f_code.co_name == "fit" else []
        for variables, values in zip([*groups, model.metrics_variables], state, strict=False):
            for variable, value in zip(variables, values, strict=True):
                if not (isinstance(value, jax.Array) and value.is_deleted()):
                    variable._value = value
        model._jax_state_synced = True
        if frame.f_code.co_name == "fit":  # as it unwinds, it would put the moving averages in the weights' place
            optimiser = model.optimizer
            optimiser.finalize_variable_values = lambda _, own=optimiser: delattr(own, "finalize_variable_values")
        return
