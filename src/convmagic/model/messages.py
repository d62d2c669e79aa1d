"""The one table of library messages, and what each means.

A class is a family of meanings, and each member lists its messages under the library that prints them. A row is added
only once it has been seen in that library's source or in a real log. Rows match by text, never by version.

Case and line breaks do not count. `{size}` is a size with a unit, `{bytes}` one without, `…` a gap, `{map}` the
allocator's picture of its pool, `{libcu}` the file of a CUDA library, `{flags}` a list of flags, and any other `{name}`
a word that is kept in `LogMessage.values`. The recordings name these meanings, so a renaming has to reach them too.
"""

import re
from collections.abc import Iterator
from enum import Enum
from functools import cache
from typing import NamedTuple

_TOKEN = re.compile(r"(…|\{[a-z]+\})")
_PIECES = {
    "…": r".{0,1500}?",
    "{size}": r"(?P<size>\d{1,20}(?:\.\d{1,9})?) ?(?P<unit>[kmgtp]i?b?|bytes|b)\b",
    "{map}": r"(?P<map>[*x_]{100})",
    "{libcu}": r"(?P<library>libcu(?!rl\b|ps\b|da\.so:)\S{0,200})",  # not libcurl, libcups or the driver's link
    "{flags}": r"(?P<flag>\S{1,200}(?: --?[a-z]\S{0,200}){0,20})",
    "{bytes}": r"(?P<size>\d{1,20})\b",
}


class Library(NamedTuple):
    name: str

    def __call__(self, *texts: str, not_before: str | None = None, not_after: str | None = None) -> "list[Row]":
        return [Row(self, text, not_before, not_after) for text in texts]


class Row(NamedTuple):
    library: Library
    text: str
    not_before: str | None  # a regex that cancels the match if it comes soon after
    not_after: str | None  # likewise, if it ends where the match begins

    @property
    def literals(self) -> list[str]:
        """The fixed parts of its text, in lower case."""
        return _TOKEN.split(self.text.lower())[::2]

    @property
    def pattern(self) -> re.Pattern[str]:
        """Its regular expression, which matches text in lower case."""
        return _pattern(self.text)

    def is_cancelled(self, match: re.Match[str]) -> bool:
        """Whether the words around a match show that it means something else."""
        text, (start, end) = match.string, match.span()
        if self.not_after and re.search(self.not_after + "$", text[max(start - 200, 0) : start]):
            return True
        return bool(self.not_before and re.search(self.not_before, text[end : end + 1000]))


@cache
def _pattern(text: str) -> re.Pattern[str]:
    parts = _TOKEN.split(text)
    parts[::2] = (re.escape(literal.lower()) for literal in parts[::2])
    parts[1::2] = (_PIECES.get(gap) or rf"(?P<{gap[1:-1]}>\S{{0,200}})" for gap in parts[1::2])
    return re.compile("".join(parts))


class Meaning(Enum):
    rows: list[Row]

    def __new__(cls, *groups: list[Row]) -> "Meaning":
        meaning = object.__new__(cls)
        meaning._value_ = len(cls.__members__)
        meaning.rows = [row for group in groups for row in group]
        return meaning

    @classmethod
    def every(cls) -> Iterator["Meaning"]:
        """The members of this family and of those below it, in the table's order."""
        yield from cls
        for family in cls.__subclasses__():
            yield from family.every()


class Fault(Meaning):
    """Something failed."""


class SetupFault(Fault):
    """The installation is at fault, so the errors that follow say nothing about memory or convs."""


class Caution(Meaning):
    """The job runs. A cell that passes is searched for these."""


Xla, Jax, TensorFlow, PyTorch = map(Library, ("XLA", "JAX", "TensorFlow", "PyTorch"))
Cuda, Cudnn, Cublas, Nccl, Llvm = map(Library, ("CUDA", "cuDNN", "cuBLAS", "NCCL", "LLVM"))
Mxnet, Onnx, Julia, NumPy = map(Library, ("MXNet", "ONNX Runtime", "CUDA.jl", "NumPy"))
System, Convmagic = Library("libc, its loader, Python, MPI or Slurm"), Library("convmagic")
Rocm, Tpu, Other = map(Library, ("ROCm", "libtpu", "another library, tool or application"))

_RETRY = r"^[^\]]{0,160}?(?:is not a failure|caller indicates)"
_REFUSAL = r"(?:bytes\)(?: from device)?|on host|failed to allocate \d+ bytes|cuinit|unified memory;)[:a-z_ ]{1,40}"
_OPTIONAL_LIBRARY = r"^[^\]]{0,30}?(?:nvinfer|tensorrt|cupti|libtpu)"
_PLAN_FAILED = r"(?:plan failed with.{0,150}|warning: \w*)"
_SIZE_FOLLOWS = r"^(?:\. tried to allocate| while trying to allocate)? [\d.]+ ?(?:[kmgtp]i?b?|bytes|b)\b"
# Many programs need no libdevice, so the warning is no fault if the log goes on, or fails in another way.
_ONLY_A_WARNING = r"^.{0,40}this may result(?:.{900}|.*(?:memory|oom when|cudnn))"
_NOT_A_GPU_CALL = r"^(?!.*(?:cu|gpu)).*"


class PinnedHostFull(Fault):
    """The RAM that is locked for transfers to the GPU ran out."""

    ANY = (
        Xla("_host_bfc) ran out of memory trying to allocate {size}", not_before=_RETRY),
        Xla(
            "Out of host memory while trying to allocate {size}",
            "could not allocate pinned host",
            "failed to alloc {size} on host",
            "Failed to allocate {size} ({count} bytes) of pinned host memory",
            "Failed to allocate a {name} pinned host staging buffer",
        ),
    )
    LOADER = ()  # no message: the driver refused memory while a data loader was pinning a batch


class HostFull(Fault):
    """RAM ran out."""

    # JAX's CPU backend
    JAX_CPU = Xla("Out of memory allocating {size}")
    ANY = (
        PyTorch("memory: you tried to allocate {size}", "[enforce fail at alloc_cpu…you tried to allocate {size}"),
        NumPy("Unable to allocate {size} for an array"),
        Cudnn("HOST_ALLOCATION_FAILED"),
        Llvm("LLVM ERROR: out of memory"),
        System("Cannot allocate memory", not_before=r"^ in static tls"),
        System("The paging file is too small"),
        System(
            "std::bad_alloc",  # GPU allocators throw it too
            not_before=r"^: (?:cuda|out_of_memory|rmm)",
        ),
        TensorFlow("Allocator ({name}cpu) ran out of memory trying to allocate {size}", not_before=_RETRY),
        TensorFlow("OOM when allocating tensor with shape{shape} and type {type} on {job}device:CPU"),
    )
    # The system ended the job for it
    KILLED = (
        System(
            "cgroup out-of-memory handler",
            "oom_kill event",
            "oom-kill event",
            "Out of memory: Killed process",
            "Exceeded job memory limit",
            "error: {node} task {task} Out Of Memory",
            "OUT_OF_MEMORY 0:125",
            "State: OUT_OF_MEMORY",
            "TERM_MEMLIMIT",
            "PBS: job killed: {kind}mem ",
            "with result 'oom-kill'",
        ),
        Other("OOMKilled", not_before=r'^"?[:=] ?false'),
        Other("killed due to the node running low on memory", "crashed after using all available RAM"),
    )
    # By SIGKILL, which is how the system does that, and others may
    MAYBE_KILLED = (
        PyTorch(
            "is killed by signal: Killed",
            "Signal 9 (SIGKILL) received",
            "worker (pid(s) {pid} exited unexpectedly",
            "terminated with signal SIGKILL",
        ),
        System("died with <Signals.SIGKILL: 9>", "exited on signal 9 (Killed)", "status=9/KILL"),
        Other("A worker died or was killed"),
    )
    # The RAM through which a data loader's workers hand over batches
    SHARED = PyTorch(
        "insufficient shared memory (shm)",
        "is killed by signal: Bus error",
        "unable to write to file </torch_",
        "unable to allocate shared memory(shm)",
    )


class PoolFull(Fault):
    """The framework's allocator could not serve a request."""

    ANY = (
        Xla("ran out of memory trying to allocate {size}", not_before=_RETRY, not_after=r"(?:host_bfc|cpu)\) "),
        TensorFlow("OOM when allocating tensor", not_before=r"^[^{]{0,200}?device:cpu"),
        Xla(
            "Out of memory while trying to allocate {size}",
            "Failed to allocate request for {size}",
            "Not enough PA budget: …allocation_size={size}",
            "cuMemAllocAsync failed to allocate {size}",
            "Sum Total of in-use chunks",  # the allocator dumps its state only when it is full
            "BufferAssignment OOM Debugging",
        ),
        PyTorch(
            "CUDA out of memory. Tried to allocate {size}",
            "out of memory at {folder}THCStorage.cu",
        ),
        PyTorch(
            "Allocation on device", not_before=r"^ (?:ordinal|cuda:|/job)", not_after=r"(?:memory|buffer|\ban?|the) "
        ),
        Julia("Out of GPU memory trying to allocate {size}"),
        Onnx("Failed to allocate memory for requested buffer of size {bytes}"),
        Mxnet(
            "cudaMalloc failed: out of memory",
            "cudaMalloc retry failed: out of memory",
            "Memory allocation failed out of memory",
        ),
        TensorFlow(
            "Dst tensor is not initialized",
            "ResourceExhaustedError: failed to allocate memory",
            "failed to allocate memory [Op:",
        ),
        PyTorch("CUDA out of memory", not_before=_SIZE_FOLLOWS),
        Julia("Out of GPU memory", not_before=r"^ trying to allocate \d"),
        Xla("EXHAUSTED: Out of memory", not_before=_SIZE_FOLLOWS + r"|^ allocating"),
    )
    # ONNX Runtime's pool is at its limit
    ARENA = Onnx("is smaller than requested bytes of {bytes}")


class PoolRefused(Meaning):
    """The driver denied the pool a region, which is harmless if a smaller one does."""

    ANY = Xla("failed to allocate {size}…CUDA_ERROR_OUT_OF_MEMORY", "Failed to allocate device memory of {size}")


class DriverFull(Fault):
    """There is no memory outside the pool."""

    ANY = (
        Cuda("CUDA_ERROR_OUT_OF_MEMORY", not_after=_REFUSAL),
        Cudnn("_STATUS_ALLOC_FAILED", "DEVICE_ALLOCATION_FAILED"),
        Xla(
            "Underlying backend ran out of memory",
            ": the resource allocation failed",
            "bytes for new constant",  # XLA takes a program's constants from the driver, not from the pool
        ),
        Cuda("cudaErrorMemoryAllocation"),
        PyTorch("CUDA error: out of memory"),
        Onnx("CUDA failure 2: out of memory"),
        Nccl("CUDA failure 2 'out of memory", "CUDA failure 'out of memory"),
        Mxnet("CUDA: out of memory"),
        TensorFlow("Status: out of memory"),
        Convmagic("cuDNN cannot start in the GPU memory that is free", "This conv killed the previous kernel with"),
        PyTorch("cuda runtime error (2) : out of memory", not_before=r"^ at \S*thcstorage"),
        Jax(") failed: out of memory", not_after=_NOT_A_GPU_CALL),
    )
    # For a library that has no pool of its own, or a small one
    ELSEWHERE = Other("CUDA error 2: out of memory", "cupy.cuda.memory.OutOfMemoryError", "[CUDA]: out of memory")


class Workspace(Fault):
    """A conv's scratch space is capped."""

    MINIMUM = Mxnet("Minimum workspace size: {bytes}")
    LIMIT = Mxnet("algorithm with workspace size of {size}")


class LibraryFailed(Fault):
    """cuDNN or cuBLAS failed without saying why."""

    START = (
        Xla(
            "could not create cudnn handle",
            "failed to create cublas handle",
            "DNN library initialization failed",
            "DNN library is not found",
            "dnn_support != nullptr",
            "dnn != nullptr",
            "No DNN in stream executor",
            "INTERNAL: the library was not initialized",
            "Failed to create cuFFT",
            "GetBlasGemmAlgorithms",
            "No BLAS support",
            "without BLAS support",
            "Failed to initialize BLAS support",
            "no supported devices found for platform CUDA",
        ),
        Cudnn("_STATUS_NOT_INITIALIZED"),
        TensorFlow(
            "This is probably because cuDNN failed to initialize",
            "Failed to get convolution algorithm",
            "->GetConvolveAlgorithms(",
            "Fail to find the dnn implementation",
        ),
        Jax("Create(&handle) failed", "cuSolver internal error", "cuSolver has not been initialized"),
    )
    RUN = (
        Cudnn("_STATUS_EXECUTION_FAILED", not_after=_PLAN_FAILED),
        Cudnn("_STATUS_INTERNAL_ERROR", not_before=r"^_host_alloc", not_after=_PLAN_FAILED),
        Xla("unknown cudnn status"),
        TensorFlow("GEMM launch failed", "cuDNN launch failure"),
    )
    SILENT_DEATH = ()  # no message: the kernel died while it compiled a conv


class NoAlgorithm(Fault):
    """The search for an algorithm failed without saying why."""

    MEMORY = PyTorch(
        "Unable to find a valid cuDNN algorithm to run convolution",
        "no valid convolution algorithms available",
        "FIND was unable to find an engine",
    )
    # Memory, or the conv itself
    EITHER = (
        TensorFlow("No algorithm worked!", "No algorithm without scratch worked"),
        Mxnet("Failed to find any {direction} convolution algorithm", not_before=r"^ with workspace"),
    )


class Unsupported(Fault):
    """A conv cannot be done."""

    INTEGER = Xla("Can't lower one or more integer convolutions", "Integer convolutions for CuDNN must")
    FLOAT8_GPU = Xla("FP8 convolutions are only supported on CUDA GPUs with compute capability")
    FLOAT8 = Xla("The only FP8 types supported in convolutions are")
    RANK = Xla("Check failed: num_dimensions <= 3")
    SIZE = PyTorch(
        "canUse32BitIndexMath",
        "numel() <= std::numeric_limits<int32_t>",
        "input tensor must fit into 32-bit index math",
    )
    ANY = (
        Cudnn(
            "CUDNN_STATUS_NOT_SUPPORTED",
            not_before=r"^_(?:arch_mis|incompatible_cuda|runtime_pre|sublib)",
            not_after=_PLAN_FAILED,
        ),
        Xla(
            "supported configs found for HLO: %cudnn-conv",
            "any supported configs for HLO: %cudnn-conv",
            "gpu_conv_runner.cc:{line}] ",
            "convolution that is not implemented on GPU",
            "conv_rewriter.cc:{line}] Check failed",
        ),
        PyTorch("GET was unable to find an engine", "conv{name}_cuda\" not implemented for '"),
        Cudnn("Unsupported convolution", "No execution plans support the graph", "HEURISTIC_QUERY_FAILED"),
        Onnx("Could not find an implementation for Conv"),
        Julia("CUDNNError: CUDNN_STATUS_NOT_SUPPORTED"),
    )
    PARAMETERS = Cudnn("CUDNN_STATUS_BAD_PARAM")


class VersionMismatch(SetupFault):
    """Versions disagree."""

    CUDNN = (
        Xla(
            "Loaded runtime CuDNN library: {loaded} …was compiled with: {built}",
            "CuDNN library needs to have matching major",
            "but source was compiled with",
            "cuDNN version mismatch",
        ),
        PyTorch("cuDNN version incompatibility"),
        Mxnet("cuDNN lib mismatch"),
        Julia("could not find function cudnn"),
        Jax(
            "Outdated cuDNN installation found",
            "Found cuDNN version {loaded} but JAX was built against version {built} ",
        ),
        Cudnn("CUDNN_STATUS_VERSION_MISMATCH", "SUBLIBRARY_VERSION_MISMATCH"),
        Xla("Loaded runtime CuDNN library", not_before=r"was compiled with: \S"),
    )
    SYMBOL = (
        System(
            "libcudnn…undefined symbol",
            "libcu{name}: undefined symbol",
            "libcudnn…not defined in file",
            "not defined in file libcublas",
            "undefined symbol: nccl",
        ),
        PyTorch("compiled with different CUDA"),
        Cudnn("Cannot load symbol cu", not_after=r"invalid handle\. "),
    )
    # No CUDA runtime of the build's major version loaded
    RUNTIME = Xla("cudaGetErrorString symbol not found")
    CUDA = Jax(
        "Outdated {library} installation found",
        "but JAX was built against version",
        "The copy of CUDA that is installed must be",
    )
    PLUGIN = (
        Xla("Mismatched PJRT plugin", "Unexpected PJRT_{name} size", "Unexpected option name passed to PJRT_"),
        Xla("was defined more than once…xla/"),
        Jax(
            "is not compatible with the installed jaxlib",
            "is newer than and incompatible with jax",
            "but this version of jax requires version",
            "xla_client' has no attribute 'register_custom_type",
            "xla_client' has no attribute 'generate_pjrt",
            "register_custom_{name}(): incompatible function arguments",
        ),
    )
    API = ()  # no message: a library asks for a name that this JAX does not have
    LOADING = ()  # no message: any exception while JAX loads its compiled parts
    # The plugin lacks a GPU operation that JAX, or a library, calls by name
    OPERATION = Xla(
        "No registered implementation for…custom call to {name} for platform CUDA",
        "No FFI handler registered for {name} on a platform CUDA",
    )
    # CUDA's assembler does not know the GPU
    PTXAS = (
        Cuda("Unsupported .version", "newer than toolkit"),
        Xla(
            "ptxas too old",
            "which is older than 11.1. ptxas",
            "XLA requires ptxas version",
            "ptxas has a bug that we think can affect XLA",
        ),
    )


class Missing(SetupFault):
    """A file is not there."""

    NVCC = (
        Xla(
            "libdevice not found",
            "Couldn't find a suitable version of",
            "No PTX compilation provider",
            "Couldn't invoke ptxas",
            "Failed to launch ptxas",
        ),
        Xla("Can't find libdevice directory", not_before=_ONLY_A_WARNING),
    )
    UNLOADABLE = (
        Jax(
            "Unable to load {library} Is it installed",
            "Unable to load CUDA",
            "Unable to load cuDNN",
            "Unable to load cuBLAS",
            "Unable to load cuSPARSE",
            "Unable to load cuSOLVER",
            "Unable to load cuFFT",
        ),
        Jax("failed: The {library} library was not found"),
        Cudnn("Unable to load any of {libcudnn"),
    )
    LIBRARY = (
        Cudnn(
            "SUBLIBRARY_LOADING_FAILED",
            "RUNTIME_PREREQUISITE_MISSING",
            "Could not locate zlibwapi",
            "Could not locate cudnn",
            "Invalid handle. Cannot load symbol cu",  # the file that holds the symbol did not open
            "could not load library {file}cudnn",
        ),
        Julia("CUDNN: missing", "cuDNN is not available for your platform"),
        Jax("CUDNN not found"),
        Xla("Couldn't open CUDA library libcudnn"),
        PyTorch("not found in the system path"),
        PyTorch("Error loading {file}cudnn", not_after=r"paging file.{0,80}"),
        TensorFlow(
            "not currently supported without cudnn", "Cannot dlopen some GPU libraries", "Could not find 'cudnn64"
        ),
        Onnx("LoadLibrary failed with error 126"),
        System("libnvrtc{library} cannot open shared object", "libnvJitLink{name} cannot open shared object"),
        System(
            "{libcu}: cannot open shared object file",
            not_before=r"^.{0,700}ignore above cudart",
            not_after=r"'libcupti\S* dlerror: ",
        ),
        Xla(
            "Could not load dynamic library",
            not_before=r"^ '(?:lib)?cudart.{0,900}ignore above cudart|" + _OPTIONAL_LIBRARY,
        ),
    )
    # A link that comes with the driver
    DRIVER_LINK = System("libcuda.so: cannot open shared object file", not_before=r"^.{0,700}ignore above cudart")


class DriverFault(SetupFault):
    """The driver does not work."""

    OLD = (
        PyTorch("driver on your system is too old"),
        Cuda(
            "driver version is insufficient",
            "cudaErrorInsufficientDriver",
            "compiled with an unsupported toolchain",
            "CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
        ),
        Xla("usually caused by stale driver version"),
        Other("unsatisfied condition: cuda>="),
    )
    # CUDA's libraries asked the driver for something that it lacks
    SYMBOL = Cuda("cudaErrorSymbolNotFound")
    CONTAINER = Other(
        'could not select device driver "', "Failed to initialize NVML: Unknown Error", "nvidia-container-cli: "
    )
    STALE = (
        Xla("does not match DSO version"),
        Cuda(
            "SYSTEM_DRIVER_MISMATCH",
            "Driver/library version mismatch",
            "unsupported display driver / cuda driver",
            "COMPAT_NOT_SUPPORTED_ON_DEVICE",
            "forward compatibility was attempted",
        ),
    )
    FABRIC = Cuda("CUDA_ERROR_SYSTEM_NOT_READY", "system not yet initialized")
    NO_DEVICE = (
        Cuda("CUDA_ERROR_NO_DEVICE", "no CUDA-capable device is detected"),
        PyTorch("No CUDA GPUs are available"),
        Xla("No visible GPU devices"),
    )
    ABSENT = (
        Xla(
            "failed call to cuInit",
            "kernel driver does not appear to be running",
            "cuDevicePrimaryCtxRetain: CUDA_ERROR_UNKNOWN",
        ),
        Jax("cuInit(0) failed"),
        PyTorch("Found no NVIDIA driver", "CUDA driver initialization failed", "CUDA unknown error"),
        TensorFlow("Could not find 'nvcuda.dll'"),
        Cuda("GPU is lost", "couldn't communicate with the NVIDIA driver"),
        Julia("CUDA driver not found"),
        System("libcuda.so.1: cannot open shared object"),
    )


class WrongGpu(SetupFault):
    """The build has no code for this GPU."""

    ANY = (
        Cuda(
            "no kernel image is available",
            "CUDA_ERROR_NO_BINARY_FOR_GPU",
            "CUDA_ERROR_INVALID_PTX",
            "invalid device function",
            "invalid value for --gpu-architecture",
            "PTX JIT compilation failed",
            "device kernel image is invalid",
            "CUDA_ERROR_INVALID_IMAGE",
        ),
        Llvm("is not a recognized processor for this target", "does not support target '{target}'"),
        Cudnn("ARCH_MISMATCH"),
        PyTorch(
            "with CUDA capability {capability} is not compatible",
            "is not compatible with the current PyTorch installation",
            "cuda capability supported by this",
            "no longer supports this GPU",
        ),
        TensorFlow("Ignoring visible gpu device", "was not built with CUDA kernel binaries compatible"),
    )
    # CUDA's assembler does not know the GPU
    PTXAS = (
        Cuda(
            "cannot be compiled to future architecture",
            "cannot be compiled for architecture 'sm_",
            "is not defined for option 'gpu-name'",
        ),
        Xla("ptxas does not support"),
    )
    # The GPU is too old for a number format, or for a kernel that needs one
    FEATURE = (
        Xla(
            "Unsupported algorithm on the current device(s): {feature}",
            "Unsupported conversion from bf16",
            "Triton support is only enabled for Ampere",
        ),
        Cuda("requires .target sm_"),
        PyTorch("Current CUDA Device does not support bfloat16"),
        Other("FlashAttention only supports Ampere", "is only supported on GPUs with compute capability"),
    )


class GpuError(Fault):
    """Any other trouble on a GPU."""

    BUSY = (
        Cuda("busy or unavailable", "CUDA_ERROR_DEVICE_UNAVAILABLE"),
        Xla("cuDevicePrimaryCtxRetain: CUDA_ERROR_OUT_OF_MEMORY"),
    )
    # A pool that was cut short tried to grow
    REGROW = Xla("spatial partitioning expects one central gap")
    AUTOTUNER = Xla(
        "Failed to determine best cudnn convolution algorithm",
        "All algorithms tried for",
        "Failed to get configs for",
        "Failed to profile configs",
        "No valid config found",
        "Autotuning failed for HLO",
        "Autotuner could not",
        "configs failed during profiling",
        "supported configs failed to compile",
        "No supported configs found",
        "No candidates could be compiled",
    )
    ANY = (
        Onnx("Failed to initialize CUDNN Frontend", "CUDNN_FE failure"),
        Xla("ptxas exited with non-zero"),
        PyTorch("cuDNN error: "),
        Julia("CUDNNError: "),
        Cuda("CUDA_ERROR_", not_before=r"^out_of_memory"),
        Cudnn("CUDNN_STATUS_", not_before=r"^success", not_after=_PLAN_FAILED),
        Cublas("CUBLAS_STATUS_", not_before=r"^success"),
    )
    CRASH = ()  # no message: native code ended the process
    # Says only that a call failed, often through a fault in the user's own code
    KERNEL = PyTorch("CUDA error: ", "cuda runtime error (")


class OutOfScope(Fault):
    """A known failure that convmagic does not diagnose. It gets one standard next step."""

    LABEL = PyTorch("Assertion `t >= 0 && t < n_classes` failed", "Assertion `cur_target >= 0 &&")
    ASSERT = (Cuda("device-side assert triggered", "CUDA_ERROR_ASSERT"), PyTorch(", thread: [{thread} Assertion `"))
    ADDRESS = Cuda(
        "an illegal memory access was encountered",
        "CUDA_ERROR_ILLEGAL_ADDRESS",
        "CUDA_ERROR_MISALIGNED_ADDRESS",
        ": misaligned address",
        "unspecified launch failure",
    )
    ON_CHIP = (
        Xla("Shared memory size limit exceeded", "Shared memory requested exceeds device resources"),
        Cuda("uses too much shared data", "too many resources requested for launch"),
        Other("out of resource: shared memory"),
        Tpu("Ran out of memory in memory space vmem"),
    )
    HARDWARE = Cuda("uncorrectable ECC error")
    NCCL_SHARED = (
        Nccl("Error while creating shared memory segment", " in ncclShmOpen"),  # the second in a debugger's frames
        Nccl("/dev/shm/nccl-", not_after=r"nccl info (?:(?!warn|error).){0,150}"),
    )
    HUNG = (Xla("Termination timeout for"), PyTorch("Watchdog caught collective operation timeout"))
    NCCL = (Xla("NCCL operation"), PyTorch("NCCL error"))
    TIME_LIMIT = System("DUE TO TIME LIMIT")
    PREEMPTED = System("DUE TO PREEMPTION")
    NO_MAIN_GUARD = System("has finished its bootstrapping phase")
    STOPPED = ()  # no message: a signal asked the job to end
    FORK = PyTorch("Cannot re-initialize CUDA in forked subprocess")
    TWO_DEVICES = PyTorch(
        "Expected all tensors to be on the same device",
        "device type tensor to numpy",
        "Input type (torch.cuda.{type} and weight type (torch.FloatTensor)",
        "Input type (torch.FloatTensor) and weight type (torch.cuda.",
    )
    TPU_MEMORY = Tpu("Ran out of memory in memory space hbm", "Attempting to allocate {size}. That was not possible")
    TPU_BUSY = Tpu("TPU is already in use by")
    TPU_START = Jax("RuntimeError: Unable to initialize backend 'tpu'")
    ROCM_MEMORY = Rocm("HIP out of memory", "HIP_ERROR_OutOfMemory", "hipErrorOutOfMemory")
    ROCM = Rocm("HIP_ERROR_", "HIP error: ", "hipError", "miopenStatus", "rocblas_status_")


class BadSetting(SetupFault):
    """A variable or a flag is wrong."""

    DEVICE = (Xla("cuInit: CUDA_ERROR_INVALID_DEVICE"), Cuda("invalid device ordinal"))
    TF_FLAGS = Xla("Unknown flag in TF_XLA_FLAGS: {flag}", "Unknown flags in TF_XLA_FLAGS: {flags}")
    FLAGS = Xla(
        "Unknown flag in XLA_FLAGS: {flag}",
        "Unknown flags in XLA_FLAGS: {flags}",
        "for flag {flag}…Flag parsing failed",
        "interpret value {value} for flag {flag}",
        'Could not open file "{flag}" to read flags',
    )
    ALLOCATOR = Jax("XLA_PYTHON_CLIENT_ALLOCATOR env var must be")
    FRACTIONS = Jax("XLA_CLIENT_MEM_FRACTION is specified together")
    FRACTION = Jax("generate_pjrt_gpu_plugin_options…could not convert string to float")
    PERCENT = ()  # no message: the pool asked the driver for many times what any GPU has
    PLATFORMS = Jax(
        "is not in the list of known backends",
        "RuntimeError: Unable to initialize backend 'rocm'…set JAX_PLATFORMS=''",  # older JAX reads "gpu" as both
    )
    TORCH_ALLOCATOR = PyTorch(
        "Unrecognized CachingAllocator option",
        "CachingAllocator option max_split_size_mb too small",
        "Unrecognized key '{key}' in",
    )
    UNIFIED = Xla("bytes unified memory; result: CUDA_ERROR_OUT_OF_MEMORY")
    WORKSPACE_CONFIG = PyTorch("you must set an environment variable…CUBLAS_WORKSPACE_CONFIG")


class CpuFallback(Fault):
    """The framework has no GPU, and does not say why."""

    ANY = (
        Jax(
            "a CUDA-enabled jaxlib is not installed",
            "No GPU/TPU found, falling back to CPU",
            "Jax plugin configuration error",
            "no platforms that are instances of gpu",
            "Unknown backend cuda. Available backends",
        ),
        PyTorch("Torch not compiled with CUDA enabled"),
        Mxnet("Compile with USE_CUDA=1"),
        Onnx("Failed to create CUDAExecutionProvider", "'CUDAExecutionProvider' is not in available"),
    )


class BackendFailed(Fault):
    """JAX could not start on the GPU."""

    ANY = Jax(
        "Unable to initialize backend 'cuda'",
        "Unable to initialize backend 'gpu'",
        "Backend 'cuda' failed to initialize",
        "CUDA backend failed to initialize",
    )


class Slow(Caution):
    """A conv, or the choice of its algorithm, is slow."""

    TUNING = (
        Xla("for conv (…is taking a while", "for conv %…is taking a while"),
        Xla("Trying algorithm {name} for conv", not_before=r"is taking a while"),
    )
    FALLBACK = (
        Xla("heuristics worked; trying"),
        Mxnet("not supported by cudnn, MXNET convolution is applied"),
        PyTorch(
            "Plan failed with a cudnnException", "cuDNN cannot be used for large", "Applied workaround for CuDNN issue"
        ),
        Julia("No valid algorithm found, probably bad params"),
        Onnx("running in Fallback mode"),
    )


class DifferentResults(Caution):
    """Algorithms disagree on a result."""

    ANY = Xla("Results mismatch between different convolution algorithms", "Results do not match the reference")
    DIFFERENCE = Xla("Difference at {index}: {got}, expected {expected}", "Difference at {index}: {got} vs {expected}")


class Harmless(Meaning):
    """It looks like an error, and is none."""

    REGISTERED_TWICE = Xla("Attempting to register factory for plugin", "computation placer already registered")
    TENSORRT = TensorFlow("Could not find TensorRT", "Could not load dynamic library 'libnvinfer")
    OTHER_BACKEND = Jax("Failed to open libtpu.so", "has no attribute 'GpuAllocatorConfig'")
    NUMA = Xla("successful NUMA node read from SysFS had negative value")
    TIMER = Xla("Delay kernel timed out")
    PTX_FEATURE = Llvm("is not a recognized feature for this target")
    RETRY = Xla("The caller indicates that this is not a failure")


class Application(Meaning):
    """A program that people run and do not edit. One that is built on another comes before it."""

    COMFYUI = Other("ComfyUI", "Error occurred when executing")
    WEBUI = Other("diffusion-webui", "webui-forge", "[Tiled VAE]")
    VLLM = Other("/vllm/")
    COLABFOLD = Other("colabfold", "Not Enough GPU memory?")
    ALPHAFOLD = Other("alphafold")


class Circumstance(Meaning):
    """No failure by itself. It makes one cause of a vague failure likelier, or says where the job ran."""

    DRIVER_BEHIND = Xla("The NVIDIA driver's CUDA version is {driver} which is older than the")
    DRIVER_DOUBTED = Xla("Possibly insufficient driver version")
    DRIVER_VERSIONS = Xla("kernel version {module} does not match DSO version {libraries}")
    # Statuses that a full GPU gives far more often than a wrong version does
    STARVED = (
        Xla("cudnn handle: CUDNN_STATUS_INTERNAL_ERROR", "cublas handle: CUBLAS_STATUS_NOT_INITIALIZED"),
        # cuBLAS takes its workspace when it starts
        Xla(
            "may be due to OOM (cublas", ": the library was not initialized", "->GetBlasGemmAlgorithms", "BLAS support"
        ),
        Jax("blasCreate(&handle) failed"),
    )
    NEVER_STARTED = Xla("cudnn handle: CUDNN_STATUS_NOT_INITIALIZED")
    TENSORFLOW_HAS_GPU = TensorFlow("Created device {device} with {size} memory", "Created TensorFlow device (")
    PINNING = PyTorch("in pin memory thread for device", "return data.pin_memory(")
    CHECKPOINT = Other("Transferring arrays to host memory", "orbax/checkpoint")
    DECODING = Other(
        "VAEDecode", "VAEEncode", "vae.decode(", "vae.encode(", "Tiled VAE", "_first_stage", "autoencoder_kl"
    )
    JAX = Jax("-packages/jax/", "jax._src.xla_bridge", "xla_bridge.py:")
    JAX_HAS_GPU = Jax("CudaDevice(id=", "GpuDevice(id=", "[cuda(id=")
    JAX_VERSION = Jax("incompatible with jax version {version}", "with the installed jaxlib version {version}")
    CUDA_13 = Jax("xla_cuda13", "jax_cuda13_plugin")
    BATCH_JOB = System("slurmstepd: ", "srun: ")
    CONTAINER = Other("/usr/local/nvidia/lib", "/cuda/compat/", "nvidia-container-cli", "response from daemon:")


class Detail(Meaning):
    """No failure by itself: a number or a fact that a cause may quote."""

    # The allocator's picture of its pool
    OCCUPANCY = Xla("bfc_allocator.cc:{line}] {map}")
    FREE = (Xla("Memory usage: {size} free"), PyTorch("of which {size} is free", "allocated; {size} free"))
    # Before TensorFlow takes its pool
    FREE_AT_START = TensorFlow("Free memory: {size}", "freeMemory: {size}")
    TOTAL = (
        PyTorch("total capacity of {size}", "total capacty of {size}", "; {size} total capacity"),
        TensorFlow("Total memory: {size}", "totalMemory: {size}"),
        Xla("bytes free, {size} total"),
    )
    ALLOCATED = (PyTorch("memory {size} is allocated by PyTorch", "; {size} already allocated"), Xla(" InUse: {bytes}"))
    CACHED = PyTorch("and {size} is reserved by PyTorch but unallocated", "free; {size} cached")
    RESERVED = PyTorch("; {size} reserved in total")
    LIMIT = (Xla("Stats: Limit: {bytes}", "memory_limit_: {bytes}"), PyTorch("{size} allowed;"))
    PROGRAM = Xla("by rematerialization; only reduced to {size}")
    # XLA takes the results' size off the pool's, and aims at what is left
    RESULTS_TOO_BIG = Xla("Can't reduce memory use below -")
    BUDGET = Convmagic("It needs {need} bytes, and --memory allows {bytes}")
    ALL_BUFFERS = Xla("total allocation: {size}")
    ARGUMENTS = Xla("parameter allocation: {size}")
    HALF = (Julia("CuArray{Float16", "rand(Float16"), Cudnn("val=CUDNN_DATA_HALF"))
    CONV_CALL = (Cudnn("cudnnConvolution", "ConvolutionNdDescriptor"), PyTorch("F.conv"))
    OTHER_CALL = (
        Cudnn("cudnnRNN", "cudnnBatchNorm", "cudnnPooling", "cudnnSoftmax", "cudnnCTC"),
        PyTorch("torch.batch_norm(", "torch.grid_sampler(", "_VF.lstm(", "_VF.gru("),
    )
    DECONVOLUTION = Mxnet("deconvolution algorithm")
    TOOK = Xla("The operation took {time} Trying algorithm")
