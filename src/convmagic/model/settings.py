"""JAX's environment variables, read the way JAX reads them."""

from collections.abc import Collection, Iterable, Mapping

PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
ALLOCATOR = "XLA_PYTHON_CLIENT_ALLOCATOR"
FRACTIONS = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
PINNED_HOST_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
XLA_FLAGS = "XLA_FLAGS"
PLATFORMS = "JAX_PLATFORMS"
LIBRARY_PATH = "LD_LIBRARY_PATH"
UNIFIED_MEMORY = "TF_FORCE_UNIFIED_MEMORY"
CUBLAS_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
FIT = "CONVMAGIC_FIT"  # convmagic's own, read at each first call
FRACTION_POLICY = "--xla_gpu_memory_fraction_policy"
TORCH_ALLOCATORS = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # the first wins, and 2.9 reads only it
READ_AT_START = (PREALLOCATE, ALLOCATOR, *FRACTIONS, PINNED_HOST_LIMIT, XLA_FLAGS)  # of JAX's backend
RELEVANT = (*READ_AT_START, VISIBLE_DEVICES, PLATFORMS)
TENSORFLOW_ONLY = ("TF_FORCE_GPU_ALLOW_GROWTH", "TF_GPU_ALLOCATOR")
# Where it is known when a variable is read, a change before then takes no restart.
TIMED = (*RELEVANT, *TORCH_ALLOCATORS, *TENSORFLOW_ONLY, "JAX_PLATFORM_NAME", FIT)
_ALSO_READ = (LIBRARY_PATH, *TORCH_ALLOCATORS, *TENSORFLOW_ONLY, UNIFIED_MEMORY)


def relevant(env: Mapping[str, str]) -> dict[str, str]:
    """The variables that bear on a GPU, also if they are misspelt. None of them could hold a secret."""
    prefixes = ("XLA_", "JAX_PLAT", "JAX_PYTHON_CLIENT", "CUDA_VIS")
    return {name: value for name, value in env.items() if name.upper().startswith(prefixes) or name in _ALSO_READ}


def is_misspelt(name: str) -> bool:
    return bool(relevant({name: ""})) and name not in (*RELEVANT, *_ALSO_READ, "JAX_PLATFORM_NAME")


def unread(names: Collection[str], read: Iterable[str]) -> bool:
    """Whether changing these takes no restart. Any variable that is not known here may have been read."""
    return all(name in TIMED or is_misspelt(name) for name in names) and set(names).isdisjoint(read)


def read_by(started: Collection[str]) -> list[str]:
    """The variables that it is too late to change once these parts of the frameworks have started."""
    readers = {
        "jax": (PLATFORMS, "JAX_PLATFORM_NAME"),
        "jax's backend": RELEVANT,
        "torch": (*TORCH_ALLOCATORS, *TENSORFLOW_ONLY),
        "tensorflow": (*TORCH_ALLOCATORS, *TENSORFLOW_ONLY),
        "torch.cuda": (VISIBLE_DEVICES, CUBLAS_WORKSPACE),
    }
    return [name for part in started for name in readers[part]]


def preallocates(env: Mapping[str, str]) -> bool:
    return env.get(PREALLOCATE) not in ("false", "False", "0")


def unified_memory(env: Mapping[str, str]) -> bool:
    return env.get(UNIFIED_MEMORY, "").lower() in ("1", "true")


def torch_allocator(env: Mapping[str, str]) -> str:
    """The variable from which PyTorch takes its allocator's options. It never merges the two."""
    return next((name for name in TORCH_ALLOCATORS if name in env), TORCH_ALLOCATORS[0])


def allocator(env: Mapping[str, str]) -> str:
    name = env.get(ALLOCATOR, "default").lower()
    return "bfc" if name == "default" else name


def fraction(env: Mapping[str, str]) -> float | None:
    try:
        return next((float(env[name]) for name in FRACTIONS if env.get(name)), None)
    except ValueError:
        return None


def with_flags(flags: str, added: str) -> str:
    """`flags` with `added` appended, less any earlier value of the same flags."""
    names = {flag.partition("=")[0] for flag in added.split()}
    return " ".join([*(flag for flag in flags.split() if flag.partition("=")[0] not in names), *added.split()])


def changed(env: Mapping[str, str], changes: Mapping[str, str | None]) -> dict[str, str]:
    """A copy of `env` after `changes`, in which None unsets a variable."""
    return {name: value for name, value in {**env, **changes}.items() if value is not None}


def resolve(
    env: Mapping[str, str], changes: Mapping[str, str | None], merge_flags: bool = True
) -> dict[str, str | None]:
    """What `changes` come to on top of `env`: flags are merged, and one fraction variable is left."""
    resolved = dict(changes)
    if merge_flags and (added := changes.get(XLA_FLAGS)):
        resolved[XLA_FLAGS] = with_flags(env.get(XLA_FLAGS, ""), added)
    for name, twin in (FRACTIONS, FRACTIONS[::-1]):
        # With both names set, JAX's GPU plugin fails and JAX runs on the CPU.
        if resolved.get(name, env.get(name)) and twin in env and twin not in resolved:
            resolved[twin] = None
            break
    return resolved
