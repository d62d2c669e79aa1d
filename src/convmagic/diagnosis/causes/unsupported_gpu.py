"""The build has no code for this GPU's compute capability."""

from convmagic.diagnosis import builds
from convmagic.diagnosis.causes import Rank, Stage
from convmagic.diagnosis.frameworks import traits
from convmagic.model.evidence import Evidence
from convmagic.model.fix import Fix, ShowCommand
from convmagic.model.messages import GpuError, LibraryFailed, WrongGpu
from convmagic.model.report import Finding
from convmagic.model.units import release

CAUSE = "unsupported-gpu"
RANK = Rank(Stage.SETUP, 30)
_WITHOUT_THE_FEATURE = (
    Fix(
        "older-dtype",
        "Use float32 or float16, with the default precision and attention",
        "bfloat16, TF32 precision, FlashAttention and Triton kernels need compute capability 8.0, and float8 8.9. "
        "A T4 or a V100 has less.",
        "float32 takes twice the memory, and float16 may need loss scaling.",
    ),
    Fix(
        "newer-gpu",
        "Use a newer GPU",
        "An A100 or an RTX 30 has 8.0 or more, and an L4, an RTX 40 or an H100 8.9 or more.",
    ),
)


def diagnose(evidence: Evidence) -> list[Finding]:
    cuda = builds.installed_cuda(evidence)
    if cuda and (gpu := builds.gpu_too_old(evidence, cuda)):
        summary = (
            f"{gpu.name} has compute capability {gpu.capability}. "
            f"JAX's CUDA {cuda} build needs {builds.OLDEST_CAPABILITY[cuda]}."
        )
        return [Finding(CAUSE, summary, fixes=builds.use_cuda_12(evidence), topic="gpu")]
    if dropped := _dropped_by_cudnn(evidence):
        return [dropped]
    message = evidence.message(WrongGpu)
    if message is None:
        return []
    if feature := evidence.message(WrongGpu.FEATURE):
        summary = "This GPU is too old for a number format or a kernel that the job asks for."
        return [Finding(CAUSE, summary, (feature.cited,), _WITHOUT_THE_FEATURE, topic="gpu")]
    name = traits(evidence).name
    other_build = Fix(
        "other-build",
        f"Install a build of {name} that covers this GPU",
        "A new GPU needs a newer build, for CUDA 13. One below capability 7.5 needs a build for CUDA 12 or older. "
        "This shows the GPU's capability:",
        action=ShowCommand("nvidia-smi --query-gpu=name,compute_cap,driver_version --format=csv"),
    )
    return [
        Finding(
            CAUSE,
            f"This build of {name} has no code that this GPU and its driver can run.",
            (message.cited,),
            (builds.FIND_PTXAS, other_build) if evidence.message(WrongGpu.PTXAS) else (other_build,),
            alternatives=("driver", "library-mismatch"),
            how_to_tell="If the build does list this GPU's capability, the driver or ptxas is too old for it.",
            topic="gpu",
        )
    ]


def _dropped_by_cudnn(evidence: Evidence) -> Finding | None:
    """Only once a conv has failed, since a release may still run what it no longer promises to."""
    cudnn, gpu = evidence.install and evidence.install.cudnn, builds.gpu_too_old(evidence, 13)
    failed = evidence.message(LibraryFailed, GpuError.AUTOTUNER, WrongGpu.ANY)
    if not (cudnn and gpu and failed and evidence.framework == "jax") or release(cudnn.version, 2) < (9, 11):
        return None
    summary = f"{gpu.name} has compute capability {gpu.capability}, and cuDNN {cudnn.version} needs 7.5."
    change = "cuDNN 9.10 is the last for this GPU. If pip says that JAX needs a newer one, JAX has to go back too."
    fix = builds.pip_fix("older-cudnn", "Install an older cuDNN", change, builds.OLDER_CUDNN)
    return Finding(CAUSE, summary, (failed.cited,), (fix,), topic="gpu")
