"""Runs as a child process, from its source: a conv, forward and backward, checked against its known answer."""

import contextlib
import json
import os
import sys


def say(**facts: object) -> None:
    print("\nconvmagic-trial", json.dumps(facts), flush=True)


def own_gpu_memory() -> int | None:
    import pynvml

    pynvml.nvmlInit()
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    listed = (process for handle in handles for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle))
    return max((process.usedGpuMemory or 0 for process in listed if process.pid == os.getpid()), default=None)


def main() -> None:
    with contextlib.suppress(ImportError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    import jax
    import numpy as np

    device = jax.devices()[0]
    say(platform=device.platform)
    if sys.argv[2:] == ["start-only"]:
        return

    def total(x: jax.Array, w: jax.Array) -> jax.Array:
        return jax.lax.conv_general_dilated(x, w, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")).sum()

    try:
        x, w = np.ones((2, 10, 10, 8), "f4"), np.ones((3, 3, 8, 8), "f4")
        value, (dx, dw) = jax.device_get(jax.jit(jax.value_and_grad(total, (0, 1)))(x, w))
        products = 2 * 8 * 8 * 8 * 72
        say(sums=[float(value), float(dx.sum()), float(dw.sum())], expected=products)
    finally:
        with contextlib.suppress(Exception), open("/proc/self/maps") as maps:
            say(maps="".join(line for line in maps if "libcudnn" in line))
        with contextlib.suppress(Exception):
            say(cudnn_built=sys.modules[sys.argv[1]].cuda_versions.cudnn_build_version())
            say(overhead=own_gpu_memory() - device.memory_stats()["pool_bytes"])


if __name__ == "__main__":
    main()
    os._exit(0)  # tearing CUDA down politely takes half a second
