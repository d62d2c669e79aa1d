"""The driver's view of each GPU."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, TypeVar

from convmagic.model.evidence import Gpu, Install, Process
from convmagic.probes import processes
from convmagic.probes.attempts import attempt, in_thread

T = TypeVar("T")

_TIME_LIMIT = 2.0
_VERSION_MISMATCH = 18  # NVML_ERROR_LIB_RM_VERSION_MISMATCH
_stuck: "Future[Any] | None" = None
_started = False


def read_gpus() -> list[Gpu]:
    """Every GPU or MIG instance in NVML's order, visible or not. Empty if the driver is absent or does not answer."""
    return _in_time(lambda: _read_all(_read_one)) or []


def read_sizes() -> list[Gpu]:
    """Like `read_gpus`, with memory only and no time limit: for a thread that nobody waits for."""
    return attempt(_read_all, _read_sizes) or []


def least_free() -> int | None:
    """The free memory of the fullest GPU. Quicker than a whole reading."""

    def read() -> int:
        nvml = _nvml()
        return int(min(nvml.nvmlDeviceGetMemoryInfo(handle).free for handle, _ in _handles(nvml)))

    return _in_time(read)


def read_driver() -> Install:
    """Fills in only the driver's fields."""

    def read() -> Install:
        try:
            nvml = _nvml()
            version = attempt(lambda: nvml.nvmlSystemGetDriverVersion())
            return Install(driver=version, gpu_count=nvml.nvmlDeviceGetCount())
        except Exception as error:
            is_mismatch = getattr(error, "value", None) == _VERSION_MISMATCH
            return Install(driver_error=str(error), driver_mismatched=is_mismatch)

    return _in_time(read) or Install(driver_error="no answer")


def _in_time(read: Callable[[], T]) -> T | None:
    """Gives up after a time limit, since a broken driver blocks its callers for good."""
    global _stuck
    if _stuck and not _stuck.done():
        return None
    reading = in_thread(lambda: attempt(read), _TIME_LIMIT)
    if reading.done():
        return reading.result()
    _stuck = reading
    return None


def _nvml() -> Any:
    global _started
    import pynvml

    if not _started:
        pynvml.nvmlInit()
        _started = True
    return pynvml


def _handles(nvml: Any) -> Iterator[tuple[Any, Any]]:
    """Each device's handle, with its card's. MIG cuts a card into instances, and CUDA then sees only those."""
    for index in range(nvml.nvmlDeviceGetCount()):
        card = attempt(nvml.nvmlDeviceGetHandleByIndex, index)
        yield from ((handle, card) for handle in attempt(_instances, nvml, card) or [card])


def _instances(nvml: Any, card: Any) -> list[Any]:
    slots = range(nvml.nvmlDeviceGetMaxMigDeviceCount(card) if nvml.nvmlDeviceGetMigMode(card)[0] else 0)
    found = (attempt(nvml.nvmlDeviceGetMigDeviceHandleByIndex, card, slot) for slot in slots)
    return [handle for handle in found if handle is not None]


def _read_all(read: Callable[[Any, Any, Any], Gpu]) -> list[Gpu]:
    nvml = _nvml()
    return [replace(attempt(read, nvml, *pair) or Gpu(0), ordinal=at) for at, pair in enumerate(_handles(nvml))]


def _read_one(nvml: Any, handle: Any, card: Any) -> Gpu:
    gpu = _read_sizes(nvml, handle, card)
    return replace(
        gpu,
        name=attempt(nvml.nvmlDeviceGetName, handle),
        exclusive=bool(attempt(lambda: nvml.nvmlDeviceGetComputeMode(card))),
        others=tuple(attempt(processes.identified, process) or process for process in gpu.others),
    )


def _read_sizes(nvml: Any, handle: Any, card: Any) -> Gpu:
    memory = attempt(lambda: nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2))
    memory = memory or attempt(nvml.nvmlDeviceGetMemoryInfo, handle)
    used = _memory_by_pid(nvml, handle)
    return Gpu(
        ordinal=0,
        capability=attempt(lambda: "{}.{}".format(*nvml.nvmlDeviceGetCudaComputeCapability(card))),
        uuid=attempt(nvml.nvmlDeviceGetUUID, handle),
        total=getattr(memory, "total", None),
        reserved=getattr(memory, "reserved", None),
        free=getattr(memory, "free", None),
        own=used.pop(os.getpid(), None) or None,
        others=tuple(Process(pid, None, size) for pid, size in sorted(used.items(), key=lambda item: -(item[1] or 0))),
    )


def _memory_by_pid(nvml: Any, handle: Any) -> dict[int, int | None]:
    used = {}
    for kind in ("Graphics", "Compute"):
        function = f"nvmlDeviceGet{kind}RunningProcesses"
        for name in (function, f"{function}_v2"):  # old drivers lack the first
            listed = attempt(getattr(nvml, name), handle) if hasattr(nvml, name) else None
            if listed is not None:
                used.update({process.pid: process.usedGpuMemory for process in listed})
                break
    return used
