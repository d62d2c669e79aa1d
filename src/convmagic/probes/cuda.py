"""Asks the CUDA driver and cuDNN, if this process has loaded them. Each call raises OSError if it has not."""

import ctypes
import os
import uuid
from pathlib import Path

_RESERVED_NOW = 5  # CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
_HANDLES = 2  # XLA makes one for running and one for compiling, and says nothing if only the second fails


def uuids() -> str | None:
    """The GPUs in CUDA's own order, if it has started. Later changes of CUDA_VISIBLE_DEVICES do not count."""
    cuda = _loaded("libcuda.so.1")
    count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if cuda.cuDeviceGetCount(ctypes.byref(count)):
        return None
    found = []
    for ordinal in range(count.value):
        if cuda.cuDeviceGet(ctypes.byref(device), ordinal) or cuda.cuDeviceGetUuid_v2(raw, device):
            return None
        found.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
    return ",".join(found)


def has_context(ordinal: int) -> bool:
    """Whether any framework in this process has started on that GPU."""
    cuda, device, flags, active = _loaded("libcuda.so.1"), ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    if cuda.cuDeviceGet(ctypes.byref(device), ordinal):
        return False
    return not cuda.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active)) and bool(active)


def async_pool_size(ordinal: int) -> int | None:
    """What the driver's own pool holds, in use or idle."""
    cuda, device, pool, size = _loaded("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
    if cuda.cuDeviceGet(ctypes.byref(device), ordinal) or cuda.cuDeviceGetDefaultMemPool(ctypes.byref(pool), device):
        return None
    return None if cuda.cuMemPoolGetAttribute(pool, _RESERVED_NOW, ctypes.byref(size)) else size.value or None


def cudnn_has_run() -> bool:
    """Whether cuDNN has been asked for an algorithm yet, which is when it loads its engine libraries."""
    return "libcudnn_engines" in Path("/proc/self/maps").read_text()


def cudnn_can_start(ordinal: int) -> bool | None:
    """Makes the handles that XLA is about to make, and gives them back.

    No reading can stand in for this: the driver keeps back a varying part of what it calls free.
    """
    cuda, cudnn = _loaded("libcuda.so.1"), _loaded("libcudnn.so.9")
    device, context = ctypes.c_int(), ctypes.c_void_p()
    if not has_context(ordinal) or cuda.cuDeviceGet(ctypes.byref(device), ordinal):
        return None
    if cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device):
        return None
    handles = [ctypes.c_void_p() for _ in range(_HANDLES)]
    cuda.cuCtxPushCurrent_v2(context)
    try:
        return not any(cudnn.cudnnCreate(ctypes.byref(handle)) for handle in handles)
    finally:
        for handle in filter(None, handles):
            cudnn.cudnnDestroy(handle)
        cuda.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
        cuda.cuDevicePrimaryCtxRelease_v2(device)


def _loaded(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(name, mode=os.RTLD_NOLOAD)
