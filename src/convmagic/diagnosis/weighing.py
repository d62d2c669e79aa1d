"""Decides which messages count, before any cause reads them."""

import re
from collections.abc import Iterator
from dataclasses import replace

from convmagic.model.evidence import Evidence, LogMessage
from convmagic.model.messages import (
    BackendFailed,
    BadSetting,
    Caution,
    Circumstance,
    CpuFallback,
    Detail,
    DriverFull,
    Fault,
    GpuError,
    Harmless,
    HostFull,
    LibraryFailed,
    Missing,
    NoAlgorithm,
    OutOfScope,
    PinnedHostFull,
    PoolFull,
    PoolRefused,
    SetupFault,
    Unsupported,
    VersionMismatch,
    WrongGpu,
)
from convmagic.model.units import GIB

_VAGUE = (LibraryFailed, NoAlgorithm, Unsupported.ANY, Unsupported.PARAMETERS, GpuError.AUTOTUNER)
_NOT_NVIDIA = (
    OutOfScope.ROCM,
    OutOfScope.ROCM_MEMORY,
    OutOfScope.TPU_MEMORY,
    OutOfScope.TPU_BUSY,
    OutOfScope.TPU_START,
)
_FATAL = ("exception", "crash")
_SURVIVABLE = ("exception", "complaint", "fallback")
# A job that goes on after one of these is on the CPU, or has lost a process.
_LASTING = (SetupFault, CpuFallback, BackendFailed, HostFull.KILLED, HostFull.MAYBE_KILLED, OutOfScope)
_ENDED = {
    "kill": HostFull.MAYBE_KILLED,
    "crash": GpuError.CRASH,
    "stop": OutOfScope.STOPPED,
    "fallback": CpuFallback.ANY,
}
_MORE_THAN_ANY_GPU = 1000 * GIB
_NEAR_A_GPU = re.compile(
    r"(?i)(?<![a-z])(?:lib)?(?:cuda|cudnn|cublas|cusolver|cufft|cusparse|nccl|ptx|gpu\b|vram|nvidia|nvml|triton)"
    r"|kernel launch"
)
_SLIP_IN_CODE = re.compile(r"(?:Name|UnboundLocal|Key|Index|Attribute|Type|Syntax)Error")
_NO_MEMORY = re.compile(r"(?i)out of memory|failed to allocate|cannot allocate|resource.?exhausted")
_NOT_ON_THIS_GPU = re.compile(
    r"(?i)(?:(?:un|not |only )supported|requires?) .{0,60}(?:this GPU|compute capability|ampere|\bsm_?\d\d)"
)
# An array's class is jaxlib's too, so a missing attribute counts only on a module, or where JAX itself asked for it.
_JAX_PARTS = r"(?:jaxlib|jax_plugins|jax_cuda\d+_plugin)"
_PART_IS_MISSING = re.compile(rf"(?:ImportError: .*|AttributeError: .*module '){_JAX_PARTS}")
_ATTRIBUTE_IS_MISSING = re.compile(rf"AttributeError: .*{_JAX_PARTS}(?!\S*(?:Array|Pjit))")
_NAME_IS_GONE = re.compile(
    r"(?:Attribute|Import|ModuleNotFound)Error: (?:.*(?:module|from) 'jax[.']|.*named 'jax\.|jax\.)"
)
_CONV_LIMITS = (Unsupported.INTEGER, Unsupported.FLOAT8, Unsupported.FLOAT8_GPU, Unsupported.RANK, Unsupported.SIZE)


def weighed(evidence: Evidence) -> Evidence:
    """Drops the messages that only follow from another, and adds those that unknown exceptions amount to."""
    messages = [_in_context(message, evidence) for message in (*evidence.messages, *from_endings(evidence))]
    if evidence.sequel == "recovered" and all(ending.how in _SURVIVABLE for ending in evidence.endings):
        messages = [message for message in messages if message.means(*_LASTING) or not message.means(Fault)]
    if evidence.message(Circumstance.JAX_HAS_GPU) and not any(ending.how in _FATAL for ending in evidence.endings):
        # TensorFlow or PyTorch, which only loads the data, has not found the GPU.
        messages = [message for message in messages if not message.means(Missing.LIBRARY, CpuFallback)]
    in_time = sorted(messages, key=lambda message: message.in_error)
    first = next((message for message in in_time if message.means(OutOfScope, *_VAGUE)), None)
    if evidence.message(*_NOT_NVIDIA):  # no advice for CUDA holds
        messages = [s for s in messages if not s.means(*_VAGUE, SetupFault, DriverFull, CpuFallback, BackendFailed)]
    elif evidence.message(OutOfScope.LABEL, OutOfScope.ASSERT, OutOfScope.HARDWARE, OutOfScope.ON_CHIP) or (
        first and first.means(OutOfScope.ADDRESS)
    ):  # after such a fault, every call of the process fails
        messages = [message for message in messages if not message.means(*_VAGUE)]
    if evidence.message(BadSetting.UNIFIED):  # the pool was never made
        messages = [message for message in messages if not message.means(PoolFull, DriverFull)]
    # A launcher stops, then kills, the rest when one of its processes has failed.
    for follows in (OutOfScope.STOPPED, HostFull.MAYBE_KILLED):
        if any(s.means(Fault) and not s.means(follows, OutOfScope.NCCL) for s in messages):
            messages = [message for message in messages if not message.means(follows)]
    return replace(evidence, messages=tuple(messages))


def other_failures(evidence: Evidence) -> Iterator[Evidence]:
    """The log as it would be with each failure alone whose message cannot follow from another's."""
    in_ram = [message for message in evidence.messages if message.means(HostFull, PinnedHostFull)]
    sizes_in_ram = {message.size for message in in_ram}
    on_gpu = [s for s in evidence.messages if s.means(PoolFull) and s.size and s.size not in sizes_in_ram]
    if not evidence.message(PinnedHostFull):
        on_gpu += [message for message in evidence.messages if message.means(DriverFull)]
    limits = [message for message in evidence.messages if message.means(*_CONV_LIMITS)]
    for own in (in_ram, on_gpu, limits):
        if own:
            yield replace(
                evidence,
                mismatch=None,
                messages=(*own, *(s for s in evidence.messages if s.means(Detail, Circumstance))),
            )


def _in_context(message: LogMessage, evidence: Evidence) -> LogMessage:
    if evidence.here:  # the readings say more
        return message
    if message.means(DriverFull) and evidence.message(Circumstance.PINNING):
        return replace(message, meaning=PinnedHostFull.LOADER)
    # Without a pool, an array of that size is refused in the same words, but then the allocator complains too.
    if message.means(PoolRefused) and (message.size or 0) > _MORE_THAN_ANY_GPU and not evidence.message(PoolFull):
        return replace(message, meaning=BadSetting.PERCENT)
    return message


def from_endings(evidence: Evidence) -> Iterator[LogMessage]:
    """Classifies unknown exceptions by their words, unless a known message already explains the failure."""
    if any(message.means(Fault) and not message.means(GpuError.ANY, GpuError.KERNEL) for message in evidence.messages):
        return
    for ending in evidence.endings:
        if ending.how in _ENDED:
            yield LogMessage(_ENDED[ending.how], ending.line)
        elif ending.how == "complaint" and evidence.message(Harmless, Caution, PoolRefused):  # the table knows it
            continue
        elif ending.line == "MemoryError":
            yield LogMessage(HostFull.ANY, ending.line)
        elif _PART_IS_MISSING.match(ending.line) or (ending.is_jaxs and _ATTRIBUTE_IS_MISSING.match(ending.line)):
            yield LogMessage(VersionMismatch.PLUGIN, ending.line)
        elif ending.is_in_jaxs_loading:
            yield LogMessage(VersionMismatch.LOADING, ending.line)
        elif _NAME_IS_GONE.match(ending.line) and (ending.is_in_a_library or "remov" in ending.line):
            yield LogMessage(VersionMismatch.API, ending.line)
        elif _SLIP_IN_CODE.match(ending.line):
            continue
        elif _NOT_ON_THIS_GPU.search(ending.line):
            yield LogMessage(WrongGpu.FEATURE, ending.line)
        elif _NEAR_A_GPU.search(re.sub(r"\S*/\S*", "", ending.line)):
            yield LogMessage(DriverFull.ELSEWHERE if _NO_MEMORY.search(ending.line) else GpuError.ANY, ending.line)
        elif re.match(
            r"\S*(?:Xla|Jax)RuntimeError: (?:RESOURCE_EXHAUSTED|INTERNAL|UNKNOWN)(?!.*(?i:callback))", ending.line
        ):
            yield LogMessage(GpuError.ANY, ending.line)
