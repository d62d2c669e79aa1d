"""What the probes read: memory and who holds it, the installation, and a trial run."""

from dataclasses import dataclass, field
from typing import Literal

CudnnSource = Literal["pip", "LD_LIBRARY_PATH", "conda", "the system"]
HolderKind = Literal["variable", "output", "traceback", "earlier-traceback"]
_LEAST_REPEATS = 4


@dataclass(frozen=True)
class Notebook:
    """A notebook or a console of this user's, which a Jupyter server runs."""

    name: str  # when its kernel started
    is_current: bool = True  # nothing suggests that it has been renamed since
    kernel_id: str | None = None  # its first digits, as JupyterLab lists them

    def __str__(self) -> str:
        if not self.is_current:
            return f"the notebook that started as {self.name}"
        return f"the notebook {self.name}" if self.name.endswith(".ipynb") else f"the Jupyter session {self.name}"


@dataclass(frozen=True)
class Process:
    pid: int
    name: str | None  # None: the PID may belong to another container's numbering
    used: int | None
    notebook: Notebook | None = None

    @property
    def title(self) -> str:
        return f"T{str(self.notebook)[1:]}" if self.notebook else self.name or "Another process"


@dataclass(frozen=True)
class Pool:
    """JAX's allocator on one GPU. `size` is what it holds; `limit` is only its cap."""

    in_use: int
    peak: int
    size: int | None = None
    limit: int | None = None
    largest_free: int | None = None


@dataclass(frozen=True)
class Gpu:
    ordinal: int  # CUDA's numbering, which JAX's messages use
    name: str | None = None
    uuid: str | None = None
    total: int | None = None
    reserved: int | None = None
    free: int | None = None
    own: int | None = None  # all that this process holds
    others: tuple[Process, ...] = ()
    pool: Pool | None = None
    torch_reserved: int | None = None
    torch_allocated: int | None = None
    capability: str | None = None
    exclusive: bool = False  # one process at a time


@dataclass(frozen=True)
class HostMemory:
    total: int | None = None
    available: int | None = None
    own: int | None = None


@dataclass(frozen=True)
class Holder:
    """Something in the notebook that keeps arrays alive."""

    name: str
    kind: HolderKind
    count: int
    bytes: int
    like_request: int = 0  # how many of its arrays have the size of the failed request
    grows: bool = False  # the loop that failed adds to it

    @property
    def repeats(self) -> bool:
        """Whether it looks as if it gained an array at each step."""
        return (self.count if self.grows else self.like_request) >= _LEAST_REPEATS

    @property
    def is_traceback(self) -> bool:
        return self.kind in ("traceback", "earlier-traceback")


@dataclass(frozen=True)
class Shortage:
    """Where memory ran out, or where a check expects it to. "outside" is on the GPU, beside the framework's pool."""

    where: Literal["pool", "outside", "maybe-outside", "ram"]
    fact: str
    size: int | None = None
    device: int | None = None
    foreseen: bool = False


@dataclass(frozen=True)
class CudnnCopy:
    folder: str
    version: str | None
    source: CudnnSource


@dataclass(frozen=True)
class Install:
    packages: dict[str, str] = field(default_factory=dict)
    jaxlib_floor: str | None = None
    cudnn_built: str | None = None
    torch_cudnn_pin: str | None = None
    cudnn_copies: tuple[CudnnCopy, ...] = ()  # in the order that they are looked for
    cudnn_loaded: tuple[CudnnCopy, ...] = ()  # the main library's folder first
    driver: str | None = None
    driver_error: str | None = None
    driver_mismatched: bool = False  # its kernel module and its libraries are different versions
    gpu_count: int = 0  # visible or not
    backends: tuple[str, ...] = ()  # those that have started in this process
    fixed: tuple[str, ...] = ()  # variables that this process has read already
    read_as: dict[str, str | None] = field(default_factory=dict)  # their values then, where known to differ
    configured_cpu: str | None = None  # the option of jax.config that asks for the CPU
    python: str | None = None
    torch_cuda: int | None = None  # the major version, if pip brings it
    torch_lacks: tuple[str, ...] = ()  # its requirements for NVIDIA's libraries that are installed in an older version

    @property
    def cuda_majors(self) -> list[int]:
        """The CUDA versions that JAX has a plugin for."""
        return [major for major in (12, 13) if f"jax-cuda{major}-plugin" in self.packages]

    @property
    def cudnn(self) -> CudnnCopy | None:
        return next(iter(self.cudnn_loaded or self.cudnn_copies), None)


@dataclass(frozen=True)
class Trial:
    """A conv, forward and backward, in a child process."""

    outcome: Literal["running", "passed", "failed", "crashed", "hung", "wrong", "skipped"]
    detail: str = ""
    platform: str | None = None
    overhead: int | None = None  # what it held outside its pool
    rejected_flags: tuple[str, ...] = ()
    accepted_flags: tuple[str, ...] = ()  # the rest, and those that only lacked their dashes
