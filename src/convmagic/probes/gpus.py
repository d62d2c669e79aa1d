"""The GPUs that this kernel can see, with the driver's and the frameworks' readings joined."""

import os
from dataclasses import replace

from convmagic.model import settings
from convmagic.model.evidence import Evidence, Gpu
from convmagic.model.units import release
from convmagic.probes import cuda, frameworks, nvml, system
from convmagic.probes.attempts import attempt


def read_memory() -> Evidence:
    """The GPUs and the RAM, with what decides how JAX takes them."""
    return Evidence(
        gpus=attempt(read_gpus) or (),
        host=attempt(system.read_host),
        env=settings.relevant(os.environ),
        jax_version=frameworks.jax_version(),
    )


def read_gpus(sizes_only: bool = False) -> tuple[Gpu, ...]:
    """Reads each visible GPU. `sizes_only` is cheaper, but names no process and has no time limit."""
    pools = attempt(frameworks.jax_pools) or {}
    torch = attempt(frameworks.torch_memory) or {}
    listed = attempt(cuda.uuids) or os.environ.get(settings.VISIBLE_DEVICES)
    visible = dict(enumerate(in_cuda_order(nvml.read_sizes() if sizes_only else nvml.read_gpus(), listed)))
    gpus = []
    for ordinal in sorted(visible.keys() | pools.keys()):
        reserved, allocated = torch.get(ordinal, (None, None))
        pool = pools.get(ordinal)
        if pool and pool.size is None:  # cuda_async does not report it
            pool = replace(pool, size=attempt(cuda.async_pool_size, ordinal))
        gpu = replace(
            visible.get(ordinal, Gpu(ordinal)),
            ordinal=ordinal,
            pool=pool,
            torch_reserved=reserved,
            torch_allocated=allocated,
        )
        if gpu.own is None and (ordinal in pools or reserved or attempt(cuda.has_context, ordinal)):
            # WSL hides our size, and a container our PID, so one of the unnamed "others" may be this kernel.
            gpu = replace(gpu, others=tuple(process for process in gpu.others if process.name))
        elif gpu.own is None and gpu.total is not None:
            gpu = replace(gpu, own=0)
        gpus.append(gpu)
    return tuple(gpus)


def in_cuda_order(gpus: list[Gpu], listed: str | None) -> list[Gpu]:
    """Applies a CUDA_VISIBLE_DEVICES value, which NVML ignores. An invalid entry ends the list."""
    if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":  # the fastest first, which is as a rule the newest
        fastest = max(gpus, key=lambda gpu: release(gpu.capability), default=None)
        gpus = sorted(gpus, key=lambda gpu: gpu is not fastest)
    if listed is None:  # of MIG's instances, a process gets one
        return [gpu for gpu in gpus if (gpu.uuid or "").startswith("MIG-")][:1] or gpus
    visible: list[Gpu] = []
    for entry in map(str.strip, listed.split(",")):
        if entry.isdecimal():
            named = gpus[int(entry) : int(entry) + 1]
        else:  # CUDA gives an instance's UUID without the word MIG
            named = [
                gpu for gpu in gpus if entry[:4] in ("GPU-", "MIG-") and (gpu.uuid or "")[4:].startswith(entry[4:])
            ]
        if len(named) != 1:
            break
        if named[0] in visible:  # then CUDA does not start
            return []
        visible += named
    return visible
