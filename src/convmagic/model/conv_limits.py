"""The convs that JAX cannot run on a GPU."""

from convmagic.model.evidence import Conv, Evidence
from convmagic.model.messages import Unsupported
from convmagic.model.units import release

_CUDNN_FLOAT8 = ("f8e4m3fn", "f8e5m2")


def why_unsupported(conv: Conv, evidence: Evidence | None = None) -> Unsupported | None:
    """Why this conv fails on a GPU under JAX: on any, or on those of `evidence`."""
    dtypes = {shape.dtype for shape in (conv.result, *(conv.operands or ())[:2])}
    backward = conv.kind.startswith("backward")
    if backward and len(conv.result.dims) > 5:
        return Unsupported.RANK
    # XLA first casts the operands to the result's dtype.
    if conv.result.is_other_integer and not conv.fusable:
        return Unsupported.INTEGER
    if backward and any(dtype.startswith("f8") for dtype in dtypes):
        return Unsupported.FLOAT8
    if not conv.result.dtype.startswith("f8"):
        return None
    if conv.result.dtype not in _CUDNN_FLOAT8:
        return Unsupported.FLOAT8
    return Unsupported.FLOAT8_GPU if evidence and _lacks_float8(evidence) else None


def _lacks_float8(evidence: Evidence) -> bool:
    """XLA asks for capability 9.0, or for 8.9 with the cuDNN 9.8 that came with JAX 0.6."""
    oldest = (9, 0) if () < release(evidence.jax_version) < (0, 6) else (8, 9)
    gpu = evidence.first_gpu
    return gpu is not None and () < release(gpu.capability) < oldest
