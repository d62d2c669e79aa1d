"""Decides whether an exception is one that convmagic explains."""

import re
import traceback
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from convmagic.model.evidence import Framework

_XLA_ERRORS = {"XlaRuntimeError", "JaxRuntimeError"}
# JAX's fast path raises the same text as a ValueError, and a failed start is a RuntimeError.
_XLA_TEXT = (
    r"(?:RESOURCE_EXHAUSTED|INTERNAL|UNKNOWN|NOT_FOUND|UNIMPLEMENTED|FAILED_PRECONDITION|INVALID_ARGUMENT"
    r"|UNAVAILABLE|ABORTED): |Unable to initialize backend '(?:cuda|gpu)'|Backend '(?:cuda|gpu)' failed"
    r"|Unable to use CUDA because"
)
_TORCH_TEXT = (
    r"CUDA out of memory\. Tried|c?C?uDNN (?:error: |version incompat)|CUDA error: (?:out of memory|CUBLAS|no kernel)"
    r"|Unable to find a valid cuDNN|(?:GET|FIND) was unable to find|Unrecognized CachingAllocator"
    r"|\[enforce fail at alloc_cpu"
)
# PyTorch raises a worker's error again, with the worker's traceback before its message.
_FROM_WORKER = r"(?:Caught \w+ in (?:DataLoader worker|replica|pin memory)(?s:.*)\n[\w.]+: )?"
_HOST_CALLBACK = r"CpuCallback error|error calling callback|Traceback \(most recent call last\)"
_GPU_WORDS = r"(?i)cuda|cudnn|cublas|cusolver|cufft|nccl|\bptx|\bgpu"


def chain(error: BaseException | None) -> list[BaseException]:
    """The exception and those that its traceback would show above it, outermost first."""
    links: list[BaseException] = []
    while error is not None and not any(error is link for link in links):
        links.append(error)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return links


def find_failure(error: BaseException | None) -> "tuple[BaseException, Framework] | None":
    if not isinstance(error, Exception):
        return None
    return next(((link, framework) for link in chain(error) if (framework := _framework(link))), None)


def frames(error: BaseException | None) -> list[tuple[FrameType, int]]:
    """(frame, line) for the whole chain; each exception's outermost frame comes first."""
    return [entry for link in chain(error) for entry in traceback.walk_tb(link.__traceback__)]


def _framework(error: BaseException) -> "Framework | None":
    bases = type(error).__mro__
    is_xla = any(base.__name__ in _XLA_ERRORS for base in bases)
    is_tensorflow = any(base.__name__ == "OpError" and base.__module__.startswith("tensorflow") for base in bases)
    is_plain = type(error) in (ValueError, RuntimeError) or str(type(error).__module__).startswith("torch")
    if not (is_xla or is_tensorflow or is_plain):
        return None
    message = str(error)
    if is_plain and re.match(f"{_FROM_WORKER}(?:{_TORCH_TEXT})", message):
        return "torch"
    if not is_tensorflow and (not (is_xla or re.match(_XLA_TEXT, message)) or re.search(_HOST_CALLBACK, message[:300])):
        return None
    from convmagic.logs.reader import read_log

    known = any(signal.kind != "reading" for signal in read_log("", message[:100_000]).signals)
    if is_tensorflow:
        return "tensorflow" if known or type(error).__name__ == "ResourceExhaustedError" else None
    return "jax" if known or (is_xla and re.search(_GPU_WORDS, message)) else None
