"""The build has no code for this GPU's compute capability."""

import re

from convmagic.diagnosis import builds
from convmagic.diagnosis.causes import Stage, rule
from convmagic.diagnosis.frameworks import traits
from convmagic.model.evidence import Evidence
from convmagic.model.fix import Fix, ShowCommand
from convmagic.model.messages import GpuError, LibraryFailed, WrongGpu
from convmagic.model.report import Finding
from convmagic.model.units import release

CAUSE = "unsupported-gpu"
_PLAIN_KERNELS = Fix(
    "plain-attention",
    "Ask for the plain attention, such as implementation=xla",
    "FlashAttention and Triton kernels need compute capability 8.0, and a T4 or a V100 has less. The setting is "
    "implementation='xla' in JAX, --flash_attention_implementation=xla in AlphaFold 3, and attn_implementation='sdpa' "
    "in Transformers.",
    "Slower, and it takes more memory.",
)
_OLDER_DTYPE = Fix(
    "older-dtype",
    "Use float32 or float16",
    "bfloat16 and TF32 precision need compute capability 8.0, and float8 8.9. A T4 or a V100 has less. In a program "
    "that is not yours, look for an option such as --dtype or --precision.",
    "float32 takes twice the memory, and float16 may need loss scaling.",
)
_NEWER_GPU = Fix(
    "newer-gpu", "Use a newer GPU", "An A100 or an RTX 30 has 8.0 or more, and an L4, an RTX 40 or an H100 8.9 or more."
)


@rule(Stage.SETUP, 30)
def diagnose(evidence: Evidence) -> Finding | None:
    cuda = builds.installed_cuda(evidence)
    if cuda and (gpu := builds.gpu_too_old(evidence, cuda)):
        summary = (
            f"{gpu.name} has compute capability {gpu.capability}. "
            f"JAX's CUDA {cuda} build needs {builds.OLDEST_CAPABILITY[cuda]}."
        )
        return Finding(CAUSE, summary, fixes=builds.use_cuda_12(evidence), topic="gpu")
    if (gpu := builds.torch_lacks_gpu(evidence)) and (evidence.origin == "check" or evidence.framework == "torch"):
        summary = f"{gpu.name} has compute capability {gpu.capability}, and this PyTorch has no code for it."
        fix = builds.one_line(evidence, "other-build", "Install a PyTorch that covers this GPU")
        return Finding(CAUSE, summary, fixes=(fix,), topic="gpu")
    if dropped := _dropped_by_cudnn(evidence):
        return dropped
    message = evidence.message(WrongGpu)
    if message is None:
        return None
    if feature := evidence.message(WrongGpu.FEATURE):
        summary = "This GPU is too old for a number format or a kernel that the job asks for."
        is_kernel = re.search(r"(?i)triton|flash|attention|implementation", feature.quote)
        fixes = (_PLAIN_KERNELS if is_kernel else _OLDER_DTYPE, _NEWER_GPU)
        return Finding(CAUSE, summary, (feature.cited,), fixes, topic="gpu")
    name = traits(evidence).name
    is_checked = evidence.framework in ("jax", "torch") and not evidence.here
    other_build = Fix(
        "other-build",
        f"Install a build of {name} and a driver that cover this GPU",
        "A new GPU needs a newer build, for CUDA 12.8 or 13, and a driver as new as that. One below capability 7.5 "
        "needs a build for CUDA 12 or older. "
        + ("This gives the pip line:" if is_checked else "This shows the GPU's capability:"),
        action=ShowCommand(
            "convmagic check" if is_checked else "nvidia-smi --query-gpu=name,compute_cap,driver_version --format=csv"
        ),
    )
    return Finding(
        CAUSE,
        f"This build of {name} has no code that this GPU and its driver can run.",
        (message.cited,),
        (builds.FIND_PTXAS, other_build) if evidence.message(WrongGpu.PTXAS) else (other_build,),
        alternatives=("driver", "library-mismatch"),
        how_to_tell="If the build does list this GPU's capability, the driver or ptxas is too old for it.",
        topic="gpu",
    )


def _dropped_by_cudnn(evidence: Evidence) -> Finding | None:
    """For a GPU that this cuDNN no longer supports. It may still work, so a conv has to have failed."""
    cudnn, gpu = evidence.install and evidence.install.cudnn, builds.gpu_too_old(evidence, 13)
    failed = evidence.message(LibraryFailed, GpuError.AUTOTUNER, WrongGpu.ANY)
    if not (cudnn and gpu and failed and evidence.framework == "jax") or release(cudnn.version, 2) < (9, 11):
        return None
    summary = f"{gpu.name} has compute capability {gpu.capability}, and cuDNN {cudnn.version} needs 7.5."
    fix = builds.one_line(evidence, "older-cudnn", "Install an older cuDNN")
    return Finding(CAUSE, summary, (failed.cited,), (fix,), topic="gpu")
