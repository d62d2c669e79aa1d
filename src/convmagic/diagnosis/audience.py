"""Adapts advice to a reader who is in no notebook: one at a shell, on Windows, or running another's program."""

import re
from dataclasses import replace

from convmagic.diagnosis import builds
from convmagic.model import settings
from convmagic.model.evidence import Evidence
from convmagic.model.fix import Fix, FreeMemory, Launch, PlanCall, SetVariables, ShowCode, ShowCommand, Start
from convmagic.model.messages import Application, Circumstance, Meaning, Missing
from convmagic.model.report import Finding
from convmagic.model.units import GIB, size

_OF_SIZE = ("out-of-memory", "pool-too-small", "fragmentation")
_OF_MEMORY = ("out-of-memory", "gpu-contention", "headroom", "pool-too-small")
_LARGER_GPU = "If that is not enough, the GPU is too small for this model."
_SMALLER_JOB: dict[Meaning, tuple[str, str]] = {
    Application.COMFYUI: (
        "Lower the resolution, the frames or the batch",
        "Or load smaller weights, such as fp8 or GGUF, or start ComfyUI with --lowvram or --reserve-vram 2.",
    ),
    Application.WEBUI: (
        "Lower the resolution or the batch, or start it with --medvram",
        "That flag, or the slower --lowvram, goes in COMMANDLINE_ARGS in webui-user.bat or webui-user.sh.",
    ),
    Application.VLLM: (
        "Lower --max-model-len, --max-num-seqs or --gpu-memory-utilization",
        "Or load quantized weights, or spread them over GPUs with --tensor-parallel-size.",
    ),
    Application.COLABFOLD: (
        "Fold with fewer aligned sequences, or a shorter protein",
        "Add --max-msa 256:512, or split the protein into its domains. Memory grows with the square of the length.",
    ),
    Application.ALPHAFOLD: (
        "Fold a shorter protein, or fewer chains",
        "Memory grows with the square of the length.",
    ),
}
_SPILL = Fix(
    "unified-memory",
    "with unified memory",
    "What does not fit the GPU then goes to RAM, as AlphaFold's manual advises for large inputs.",
    "Much slower, and the job needs that much RAM.",
    SetVariables({settings.PREALLOCATE: "false", settings.UNIFIED_MEMORY: "true", settings.FRACTIONS[1]: "3.2"}),
)
_TILES = Fix(
    "smaller-tiles",
    "Decode in tiles, or in smaller ones",
    "It ran out in the VAE, which turns images into latents and back. Turn on its tiling, such as the node VAE Decode "
    "(Tiled), or halve the tile size if it is on. Fewer frames or a lower resolution help too.",
    "Tiles can show seams.",
)
_OTHER_WEIGHTS = Fix(
    "matching-weights",
    "Load weights that belong together",
    "A checkpoint, VAE, LoRA or ControlNet is for another model than the rest, as an SD 1.5 file is beside SDXL or "
    "Flux. Choose those that the workflow's author names, and check that an input image has no alpha channel.",
)
_ON_DEMAND = Fix(
    "grow-on-demand",
    "with memory taken on demand",
    "JAX and TensorFlow each take most of the GPU at their start, and these stop that. PyTorch does not.",
    "Full speed. A job that nearly fills the GPU can fragment its memory.",
    SetVariables({settings.PREALLOCATE: "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}),
    cheap=True,
)
_IN_WSL = {
    "jax": "JAX has no GPU build for Windows itself.",
    "tensorflow": "On Windows itself, only TensorFlow up to 2.10 uses a GPU, with CUDA 11.2 and cuDNN 8.1.",
}
_PAGE_FILE = "Close other programs, or enlarge the page file: Advanced system settings > Performance > Virtual memory."
_ONLY_ON_LINUX = re.compile(r"LD_LIBRARY_PATH|\b(?:ldconfig|sudo|grep|dmesg|convmagic run|expandable_segments)\b")


def for_log(finding: Finding, evidence: Evidence) -> Finding:
    if application := next((meaning for meaning in Application if evidence.message(meaning)), None):
        finding = _in_application(finding, evidence, application)
    if finding.cause in _OF_SIZE and evidence.message(Circumstance.DECODING) and evidence.framework == "torch":
        finding = replace(finding, fixes=(_TILES, *finding.fixes))
    if "gpu-contention" in (finding.cause, *finding.alternatives) or not evidence.is_named:
        # TensorFlow often loads a JAX program's data.
        finding = replace(finding, fixes=tuple(_ON_DEMAND if fix.id == _ON_DEMAND.id else fix for fix in finding.fixes))
    if not evidence.is_named:
        finding = _for_any_framework(finding)
    if evidence.on_windows:
        finding = _on_windows(finding, evidence)
    fixes = {fix.id: fix for fix in finding.fixes if not _has_just_failed(fix, evidence)}
    return replace(finding, fixes=tuple(fixes.values()))


def _has_just_failed(fix: Fix, evidence: Evidence) -> bool:
    return bool(fix.env) and all(value and evidence.env.get(name) == value for name, value in fix.env.items())


def _in_application(finding: Finding, evidence: Evidence, application: Meaning) -> Finding:
    """Advice for an application such as ComfyUI, whose user cannot edit a layer or choose the pool."""
    if finding.cause == "shape-mismatch":
        return replace(finding, fixes=(_OTHER_WEIGHTS,))
    title, change = _SMALLER_JOB[application]
    own = [Fix("shrink", title, f"{change} {_LARGER_GPU}")]
    fixes = [
        own[0] if fix.id == "shrink" else fix for fix in finding.fixes if fix.id not in ("empty-cache", "smaller-array")
    ]
    if finding.cause in _OF_SIZE and application in (Application.ALPHAFOLD, Application.COLABFOLD):
        # Both already work in parts and take nearly all of the GPU, and ColabFold spills into RAM by default.
        is_on = application is Application.COLABFOLD or settings.unified_memory(evidence.env)
        fixes = [*[_SPILL] * (not is_on), *own, *(fix for fix in fixes if fix.id in ("recompute", "find-process"))]
    return replace(finding, fixes=tuple(fixes or own))


def _for_any_framework(finding: Finding) -> Finding:
    def neutral(text: str) -> str:
        return re.sub(r"(^|\. )the", r"\1The", re.sub(r"\bJAX\b(?! runs)", "the framework", text))

    kept = tuple(fix for fix in finding.fixes if fix.id not in ("smaller-pool", "larger-pool", "no-pool"))
    how = finding.how_to_tell and neutral(finding.how_to_tell)
    return replace(finding, summary=neutral(finding.summary), how_to_tell=how, fixes=kept)


def _on_windows(finding: Finding, evidence: Evidence) -> Finding:
    fixes = []
    missing = evidence.message(Missing.LIBRARY) if finding.cause == "library-missing" else None
    if dll := missing and re.search(r"[\w.-]{1,80}\.dll\b", missing.quote, re.ASCII):
        change = (
            "The number in its name is the version that the program needs. It comes with NVIDIA's cuDNN or CUDA, and "
            "PyTorch has its own in torch\\lib. Open a new terminal afterwards. This shows whether it is found:"
        )
        title = f"Put the folder that holds {dll[0]} on the PATH"
        fixes.append(Fix("dll-path", title, change, action=ShowCommand(f"where.exe {dll[0]}")))
    for fix in finding.fixes:
        if fix.id == "compare-versions" and evidence.framework == "torch":
            change = (
                "This lists PyTorch's build, the driver and the GPU. After a crash, check the RAM and page file too."
            )
            fix = replace(fix, change=change, action=ShowCommand("python -m torch.utils.collect_env"))
        elif fix.id in ("reinstall", "compare-versions", "other-build", "install-nvcc") and evidence.is_named:
            fix = _windows_build(evidence) or fix
        elif fix.id == "more-ram":
            fix = replace(fix, change=_PAGE_FILE)
        elif fix.id == "show-settings":
            fix = replace(fix, action=ShowCommand("cmd /c set CUDA"))
        elif export := re.fullmatch(r"export (\w+=\w+)", fix.lines or ""):
            fix = replace(fix, action=ShowCommand(f'set "{export[1]}"'))
        elif fix.id == builds.FIND_PTXAS.id:
            fix = replace(fix, action=ShowCommand("where.exe ptxas"))
        if not _ONLY_ON_LINUX.search(fix.lines or "") and fix.id != "host-driver":
            fixes.append(fix)
    how = None if _ONLY_ON_LINUX.search(finding.how_to_tell or "") else finding.how_to_tell
    return replace(finding, fixes=tuple(fixes or [builds.test_driver(evidence)]), how_to_tell=how)


def _windows_build(evidence: Evidence) -> Fix | None:
    """How to get a GPU build on Windows, where NVIDIA's pip packages do not work."""
    if why := _IN_WSL.get(evidence.framework):
        change = f"{why} Install Linux with this, and the framework's Linux build inside it:"
        return Fix("use-wsl", "Run it in WSL 2, Windows's own Linux", change, action=ShowCommand("wsl --install"))
    return builds.CUDA_TORCH if evidence.framework == "torch" else None


def for_program(finding: Finding, evidence: Evidence, launch: Launch) -> Finding:
    """Turns fixes that a notebook would carry out into the lines that a program's user types next."""
    fixes = [fix for fix in finding.fixes if not isinstance(fix.action, FreeMemory) and fix.id != "delete-arrays"]
    fixes = [_as_a_line(fix, evidence, launch) for fix in fixes if launch.can_check or fix.id != "plan"]
    if (launch.kernel_holds or 0) > GIB and finding.cause in _OF_MEMORY and finding.topic == "memory":
        change = f"It holds {size(launch.kernel_holds)} of the GPU, which a command that it starts cannot use."
        title = "Restart the kernel, and run the command before any cell uses the GPU"
        fixes.insert(0, Fix("free-kernel", title, change, "Variables are lost."))
    return replace(finding, fixes=tuple(fixes))


def _as_a_line(fix: Fix, evidence: Evidence, launch: Launch) -> Fix:
    fitting = [option for option in launch.options if option != "--no-fit"]
    if isinstance(fix.action, SetVariables):
        start = Start.NEXT_COMMAND if launch.in_notebook else Start.ELSEWHERE
        own = [name for name in fix.env if evidence.env.get(name) not in (None, launch.env.get(name))]
        warnings = [f"The program sets {name} itself, which may override this. Change it there." for name in own]
        action = replace(fix.action, start=start, line=launch.line(fix.env, launch.options))
        return replace(fix, action=action, warnings=tuple(warnings))
    if fix.id == "recompute":
        return replace(fix, action=ShowCommand(launch.line({}, fitting)))
    if fix.id == "run-check" or fix.lines == "convmagic check":
        return replace(fix, action=ShowCommand(f"{'!' * launch.in_notebook}{launch.command} check"))
    is_rough = fix.id == "shrink" and evidence.origin != "check" and isinstance(fix.action, ShowCode)
    is_unplanned = is_rough and evidence.framework == "jax" and not evidence.step
    if launch.can_check and (isinstance(fix.action, PlanCall) or is_unplanned):
        change = "This stops the program at its first large call, and finds the largest batch."
        change = f"{fix.change} {change}" if is_rough else change
        return replace(fix, change=change, action=ShowCommand(launch.line({}, ["--check"])))
    return replace(fix, action=None) if is_rough else fix
