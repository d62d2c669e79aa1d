"""What %convcheck finds out about the installation, and from a trial run."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class CudnnCopy:
    folder: str
    version: str | None
    source: Literal["pip", "LD_LIBRARY_PATH", "conda", "the system"]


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
