"""A second process on the GPU: takes all but the given MiB, with plain allocations, until its input closes."""

import ctypes
import sys

cuda = ctypes.CDLL("libcuda.so.1")
context, spared, pointer = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == cuda.cuCtxSetCurrent(context) == 0
# The driver does not give out all that it calls free, so this takes what it can get around a block that it returns.
assert cuda.cuMemAlloc_v2(ctypes.byref(spared), ctypes.c_size_t(int(sys.argv[1]) * 2**20)) == 0
for power in range(40, 20, -1):
    while cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(2**power)) == 0:
        pass
assert cuda.cuMemFree_v2(spared) == 0
print("holding", flush=True)
sys.stdin.read()
