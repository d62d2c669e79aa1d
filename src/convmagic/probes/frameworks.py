"""JAX's and PyTorch's own accounts of their memory. Neither is imported or started from here."""

import sys
from typing import Any

from convmagic.model.evidence import Pool
from convmagic.probes import jax_private


def jax_version() -> str | None:
    return getattr(sys.modules.get("jax"), "__version__", None)


def jax_clients() -> dict[str, Any]:
    """The backends that have started."""
    return dict(jax_private.find("_backends", {}))


def jax_has_started() -> bool | None:
    """Whether JAX has started a backend. None if this JAX keeps its backends somewhere else."""
    if "jax" not in sys.modules:
        return False
    return None if jax_private.find("_backends") is None else bool(jax_clients())


def option_that_asks_for_cpu() -> str | None:
    values = sys.modules["jax"].config.values if "jax" in sys.modules else {}
    return next((name for name in ("jax_platforms", "jax_platform_name") if str(values.get(name))[:3] == "cpu"), None)


def gaps() -> tuple[str, ...]:
    if jax_has_started() is not None:
        return ()
    return ("convmagic cannot see this JAX's backend, so its pool is not read and every setting takes a restart.",)


def jax_pools() -> dict[int, Pool | None]:
    """The pool of each GPU that JAX has started on, by CUDA ordinal. The platform allocator has none."""
    client = jax_clients().get("cuda")
    devices = client.local_devices() if client else []
    return {device.local_hardware_id: pool_from_stats(device.memory_stats()) for device in devices}


def pool_from_stats(stats: dict[str, int] | None) -> Pool | None:
    if not stats:
        return None
    return Pool(
        in_use=stats["bytes_in_use"],
        peak=stats["peak_bytes_in_use"],
        size=stats.get("pool_bytes"),
        limit=stats.get("bytes_limit"),
        largest_free=stats.get("largest_free_block_bytes") or None,  # older JAX leaves it at 0
    )


def torch_cuda() -> Any | None:
    """`torch.cuda`, if PyTorch has started on a GPU."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


def torch_peak(ordinal: int) -> int | None:
    return cuda.max_memory_allocated(ordinal) if (cuda := torch_cuda()) else None


def torch_memory() -> dict[int, tuple[int, int]]:
    """(reserved, allocated) by CUDA ordinal."""
    cuda = torch_cuda()
    if cuda is None:
        return {}
    return {i: (cuda.memory_reserved(i), cuda.memory_allocated(i)) for i in range(cuda.device_count())}
