"""Findings for the failures that no cause explains: those of a known kind that is out of scope, and unknown ones."""

from dataclasses import replace

from convmagic.diagnosis import builds
from convmagic.model import settings
from convmagic.model.evidence import Evidence
from convmagic.model.fix import Fix, ShowCommand
from convmagic.model.messages import BackendFailed, Fault, GpuError, Meaning, OutOfScope
from convmagic.model.report import Finding
from convmagic.model.units import size

_MOST_QUOTES = 4
_SYNCHRONOUS = "The error surfaces late, so the traceback may blame another line. This makes it name the right one."
_BLOCKING = ShowCommand("export CUDA_LAUNCH_BLOCKING=1")
_SMALLER_BLOCKS = (
    "Lower its block sizes or stages, or use the library's plain implementation. The batch is not at fault."
)
# The most telling first. Each has its sentence and its step.
_KINDS: dict[Meaning, tuple[str, Fix]] = {
    OutOfScope.LABEL: (
        "A label is outside the range of the classes, and the loss's kernel stopped at it.",
        Fix("check-labels", "Check the labels", "Each must be a class's index: from 0 to one less than their number."),
    ),
    OutOfScope.ASSERT: (
        "A kernel's own check failed, most often at an index or a label that is out of range.",
        Fix("find-the-kernel", "Find the line, and check its indices", _SYNCHRONOUS, "Slower.", _BLOCKING),
    ),
    OutOfScope.HARDWARE: (
        "The GPU's memory gave a hardware error.",
        Fix("other-gpu", "Use another GPU, and tell the administrator", "", action=ShowCommand("nvidia-smi -q -d ECC")),
    ),
    OutOfScope.ON_CHIP: (
        "One kernel wants more of the chip's own small, fast memory than there is. The main memory is not full.",
        Fix("smaller-blocks", "Give that kernel smaller blocks", _SMALLER_BLOCKS),
    ),
    OutOfScope.TPU_MEMORY: (
        "A TPU ran out of memory. GPU settings do nothing there.",
        Fix("shrink", "Use a smaller batch, or shard the model over more chips", "Each chip's share must fit it."),
    ),
    OutOfScope.TPU_BUSY: (
        "Another process has the TPU, which serves one at a time.",
        Fix("find-process", "Stop that process, or wait", "", action=ShowCommand("sudo lsof -w /dev/accel0")),
    ),
    OutOfScope.TPU_START: (
        "JAX could not start on a TPU.",
        Fix(
            "check-tpu",
            "Check that no other process has the TPU, and that libtpu is JAX's own version",
            "Installing JAX with its extra, jax[tpu], brings that. On a machine with no TPU, unset JAX_PLATFORMS.",
            action=ShowCommand("pip show jax libtpu"),
        ),
    ),
    OutOfScope.ROCM_MEMORY: (
        "An AMD GPU ran out of memory.",
        Fix("shrink", "Use a smaller batch or smaller inputs", "rocm-smi --showpids shows who else is there."),
    ),
    OutOfScope.ROCM: (
        "This is a failure of AMD's ROCm, of which convmagic knows no more than that.",
        Fix(
            "check-rocm",
            "Check that this build supports the GPU and the installed ROCm version",
            "This shows the GPU's gfx name and its memory.",
            action=ShowCommand("rocminfo | grep gfx; rocm-smi --showmeminfo vram"),
        ),
    ),
    OutOfScope.ADDRESS: (
        "A kernel touched memory that is not its own: a bad index, or a bug in a kernel or in this library's version.",
        Fix(
            "find-the-kernel",
            "Find the kernel that does it",
            f"{_SYNCHRONOUS} If it is a library's, try a newer release.",
            "Slower.",
            _BLOCKING,
        ),
    ),
    OutOfScope.NCCL_SHARED: (
        "NCCL, which connects the GPUs, has too little shared memory in /dev/shm.",
        Fix("more-shared-memory", "Enlarge /dev/shm", "Start the container with --shm-size=8g or --ipc=host."),
    ),
    OutOfScope.HUNG: (
        "A collective, in which the GPUs exchange results, hung: some of them waited for one that never came.",
        Fix(
            "nccl-debug",
            "Find the GPU or process that did not come, and why",
            "Read each one's log: one may have died, or taken another branch or number of steps. This has NCCL, which "
            "connects them, say more. If all is alike, try NCCL_P2P_DISABLE=1, then another version of the framework.",
            action=ShowCommand("export NCCL_DEBUG=INFO"),
        ),
    ),
    OutOfScope.NCCL: (
        "NCCL, which connects the GPUs, failed. Often another rank failed first, so read each one's log.",
        Fix("nccl-debug", "Have NCCL say why", "Read its first warning.", action=ShowCommand("export NCCL_DEBUG=INFO")),
    ),
    OutOfScope.TWO_DEVICES: (
        "The code mixed data on the CPU with data on a GPU, or two GPUs' data.",
        Fix(
            "same-device",
            "Move them to one device",
            "Call .to(device) on the model and each input, and .cpu() before .numpy().",
        ),
    ),
    OutOfScope.TIME_LIMIT: (
        "Slurm ended the job at its time limit.",
        Fix("more-time", "Raise the job's --time", "Or go on from a checkpoint in a second job."),
    ),
    OutOfScope.PREEMPTED: (
        "Slurm ended the job to make room for another.",
        Fix("requeue", "Submit it again with --requeue", "Have it go on from its last checkpoint."),
    ),
    OutOfScope.NO_MAIN_GUARD: (
        "The job's workers ran the whole script again.",
        Fix("main-guard", 'Put the script\'s work under if __name__ == "__main__":', "A worker then only imports it."),
    ),
    OutOfScope.STOPPED: (
        "A signal told the job to stop. The log does not say who sent it.",
        Fix(
            "find-sender",
            "Find out who stopped it",
            "A scheduler does at a limit of time or RAM, a launcher when another of its processes has failed, and a "
            "terminal when it closes. Read their logs, or start it with nohup.",
        ),
    ),
    OutOfScope.FORK: (
        "A forked process cannot use the GPU that its parent has started.",
        Fix("spawn", "Start the workers with the spawn method", "Or keep the GPU out of them, and use num_workers=0."),
    ),
}


def out_of_scope(evidence: Evidence) -> Finding | None:
    for meaning, (summary, fix) in _KINDS.items():
        if message := evidence.message(meaning):
            return Finding(None, summary, (message.cited,), (fix,))
    return None


def unknown(evidence: Evidence) -> Finding | None:
    messages = [message for message in evidence.messages if message.means(Fault)]
    facts = [message.cited for message in messages[:_MOST_QUOTES]] or ([evidence.error] if evidence.error else [])
    no_cause = "and the evidence fits no cause that convmagic knows."
    if evidence.origin == "check":
        trial, install = evidence.trial, None if evidence.plan else evidence.install
        shadowed = [builds.UNSHADOW] if evidence.env.get(settings.LIBRARY_PATH) else []
        anew = (*shadowed, builds.reinstall(evidence)) if evidence.gpus else ()
        if trial and trial.outcome in ("failed", "crashed", "hung"):
            summary = f"The test conv did not finish, {no_cause}"
            return Finding(None, summary, (trial.detail, *facts), anew, topic="trial")
        if evidence.gpus and install and install.backends and "cuda" not in install.backends:
            fix = Fix("restart", "Restart the kernel", "JAX tries the GPU only once in a process.")
            return Finding(None, "JAX started on the CPU in this kernel.", tuple(facts), (fix,), topic="device")
        if evidence.gpus and trial and trial.platform == "cpu":
            return Finding(None, f"JAX falls back to the CPU, {no_cause}", tuple(facts), anew, topic="device")
        return None
    if not messages and evidence.origin in ("log", "warning"):
        return None
    if evidence.origin == "log" and evidence.message(GpuError.AUTOTUNER):
        return Finding(
            None,
            "XLA found no algorithm that runs, and this part of the log does not say why.",
            tuple(facts),
            alternatives=("headroom", "library-mismatch"),
            how_to_tell="Explain the whole log: the reason is in the lines around this one. "
            "The first step below cures it only if it is memory.",
        )
    if (gpu := evidence.gpu) and gpu.free is not None:
        facts.append(f"GPU {gpu.ordinal} had {size(gpu.free)} free.")
    if evidence.origin == "crash":
        return Finding(None, f"The kernel died in native code, {no_cause}", tuple(facts))
    what = (
        "The job died in native code"
        if messages and messages[0].means(GpuError.CRASH)
        else "Something failed on the GPU"
    )
    finding = Finding(None, f"{what}, {no_cause}", tuple(facts))
    if evidence.origin != "log":
        return finding
    still_open = ("gpu-contention", "driver") if evidence.message(BackendFailed) else ("library-mismatch", "driver")
    how = "A log cannot rule out the set-up. If a tiny job runs there, the fault lies in this job."
    return replace(finding, alternatives=still_open, how_to_tell=how)
