"""Splits a device's memory into parts that add up to its total."""

from typing import Any, NamedTuple

from convmagic.model.evidence import Evidence, Gpu, HostMemory

_MOST_PROCESSES = 4


class MemoryPart(NamedTuple):
    key: str
    name: str
    bytes: int


class Device(NamedTuple):
    key: str
    title: str
    total: int | None
    parts: list[MemoryPart]


def devices(gpus: tuple[Gpu, ...], host: HostMemory | None, ours: str = "kernel") -> list[Device]:
    found = [
        Device(f"gpu{gpu.ordinal}", f"GPU {gpu.ordinal} · {gpu.name or 'unknown'}", gpu.total, _gpu_parts(gpu, ours))
        for gpu in gpus
    ]
    return [Device("host", "RAM", host.total, _host_parts(host, ours)), *found] if host else found


def devices_at_failure(evidence: Evidence) -> list[Device]:
    return devices(
        evidence.gpus, evidence.host if evidence.on_host else None, "program" if evidence.launch else "kernel"
    )


def memory_rows(evidence: Evidence) -> list[dict[str, Any]]:
    return [
        {"device": device.key, "part": part.key, "name": part.name, "bytes": part.bytes}
        for device in devices_at_failure(evidence)
        for part in device.parts
    ]


def _gpu_parts(gpu: Gpu, ours: str) -> list[MemoryPart]:
    frameworks = []
    if gpu.pool:
        frameworks.append(MemoryPart("jax-in-use", "JAX's pool, in use", gpu.pool.in_use))
        if gpu.pool.size is not None:
            frameworks.append(MemoryPart("jax-idle", "JAX's pool, idle", gpu.pool.size - gpu.pool.in_use))
    if gpu.torch_reserved:
        allocated = gpu.torch_allocated or 0
        frameworks.append(MemoryPart("torch-in-use", "PyTorch's tensors", allocated))
        frameworks.append(MemoryPart("torch-cache", "PyTorch's cache", gpu.torch_reserved - allocated))
    if gpu.total is None or gpu.free is None:
        return frameworks

    # The readings are not simultaneous, so each part takes no more than is left to explain.
    left = max(gpu.total - gpu.free, 0)

    def take(key: str, name: str, wanted: int) -> MemoryPart:
        nonlocal left
        taken = min(max(wanted, 0), left)
        left -= taken
        return MemoryPart(key, name, taken)

    driver = take("driver", "Driver", gpu.reserved or 0)
    frameworks = [take(*part) for part in frameworks]
    others = [
        take("process", f"{process.title} (PID {process.pid})", process.used or 0)
        for process in gpu.others[:_MOST_PROCESSES]
    ]
    if gpu.own is None:
        context = take("unattributed", "CUDA context and other processes", left)
    else:
        pool_known = not gpu.own or (gpu.pool and gpu.pool.size is not None)
        name = "CUDA context and libraries" if pool_known else f"CUDA context, libraries and the rest of this {ours}"
        context = take("context", name, gpu.own - sum(part.bytes for part in frameworks))
        if left > gpu.total / 200:
            others.append(take("process", "Other processes", left))
        else:  # the driver's bookkeeping for each context
            driver = driver._replace(bytes=driver.bytes + left)
    used = [part for part in (*others, driver, context, *frameworks) if part.bytes or part.key.startswith("jax")]
    return [*used, MemoryPart("free", "Free", min(gpu.free, gpu.total))]


def _host_parts(host: HostMemory, ours: str) -> list[MemoryPart]:
    if host.total is None or host.available is None:
        return []
    used = host.total - host.available
    own = min(host.own or 0, used)
    rest = MemoryPart("process", "Other processes and the system" if host.own else "In use", used - own)
    return [
        rest,
        *([MemoryPart("kernel", f"This {ours}", own)] if own else []),
        MemoryPart("free", "Available", host.available),
    ]
