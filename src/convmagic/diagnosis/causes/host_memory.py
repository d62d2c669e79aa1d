"""The machine's RAM ran out, not the GPU's memory."""

from convmagic.diagnosis import shared_fixes
from convmagic.diagnosis.causes import Stage, rule
from convmagic.diagnosis.frameworks import traits
from convmagic.model import settings
from convmagic.model.evidence import Evidence, HostMemory, LogMessage, Shortage
from convmagic.model.fix import Fix, SetVariables
from convmagic.model.messages import Circumstance, HostFull, PinnedHostFull
from convmagic.model.report import Finding
from convmagic.model.units import GIB, plural, size

CAUSE = "host-memory"
_DEFAULT_PINNED_GIB = 64
_NO_PINNING = Fix("no-pinning", "Give the loader pin_memory=False", "It then needs none.", "Slower transfers.")
_UNPINNED_SAVES = Fix(
    "unpinned-checkpoints",
    "Save checkpoints without pinned RAM",
    "Give Orbax's PyTreeCheckpointHandler enable_pinned_host_transfer=False. In a program that is not yours, upgrade "
    "orbax-checkpoint and JAX, or save less often and go on from the last checkpoint.",
    "Saving is slower.",
)
_LESS_RAM = Fix(
    "less-ram",
    "Keep less in RAM",
    "Use fewer loader workers, a smaller batch or shuffle buffer, and do not load all the data at once. "
    "Saving a checkpoint copies the whole model to RAM, and JAX keeps a program for each shape that it has compiled.",
)
_MORE_SHARED = (
    Fix(
        "more-shared-memory",
        "Enlarge the shared memory, /dev/shm",
        "A container gets 64 MB unless it is started with --shm-size=8g or --ipc=host. In a batch job, raise --mem.",
    ),
    Fix("fewer-workers", "Use fewer loader workers", "With num_workers=0 the loader needs none.", "Slower loading."),
)


@rule(Stage.FAILURE, 10)
def diagnose(evidence: Evidence) -> Finding | None:
    message = evidence.message(HostFull, PinnedHostFull)
    short = evidence.foreseen or (Shortage("ram", message.cited, message.size) if message else None)
    if short is None or not evidence.on_host:
        return None
    host, facts = evidence.host or HostMemory(), [short.fact]
    if message and message.means(PinnedHostFull.LOADER):
        summary = "A data loader could not pin a batch, that is, lock it in RAM for the GPU."
        how = "WSL allows little pinned RAM. Pinning also opens the first GPU, which fails if that one is full."
        return Finding(CAUSE, summary, tuple(facts), (_NO_PINNING,), ("gpu-contention",), how)
    if message and message.means(PinnedHostFull):
        return _pinned(evidence, message, host, facts)
    if shared := evidence.message(HostFull.SHARED):
        summary = "A data loader's workers ran out of shared memory, the part of RAM in which they hand over batches."
        return Finding(CAUSE, summary, (shared.cited,), _MORE_SHARED)
    if message and message.means(HostFull.KILLED, HostFull.MAYBE_KILLED):
        return _killed(evidence, evidence.message(HostFull.KILLED) or message)
    if leak := _leak(evidence, host):
        return leak
    need = max(short.size or 0, evidence.program_bytes or 0)
    who = traits(evidence).name if evidence.here else "The job"
    asked = "The call needs" if short.foreseen else f"{who} asked for"
    summary = f"{asked} {size(short.size)} of RAM" if short.size else f"{asked} more RAM"
    fixes = shared_fixes.shrink(evidence, need, host.available)
    if host.available is None or not need:
        summary += " and did not get it."
        if not evidence.here:  # with no size, nothing says that a step's arrays took the RAM
            more = shared_fixes.more_ram(evidence)
            fixes = [*fixes, more] if need else [more, _LESS_RAM, *fixes]
    elif short.foreseen:  # its need counts the arguments that are in RAM already, so its room does too
        summary += f", and {size((evidence.plan and evidence.plan.available) or host.available)} is available to it."
    elif need <= host.available:
        summary += f" and was refused, although {size(host.available)} is available now."
        facts.append("Either the failure has freed memory since, or a limit that convmagic cannot read refused it.")
    else:
        summary += f", and this machine has {size(host.available)} available.{shared_fixes.outlook(evidence)}"
        fixes += shared_fixes.delete_arrays(evidence.holders, need - host.available)
        fixes += shared_fixes.drop_tracebacks(evidence, host.available // 10)
    if need > (short.size or 0) * 1.01:
        facts.append(f"With its working space, the program needs {size(need)}.")
    if evidence.gpus and not evidence.gpus_in_use and evidence.framework == "jax":
        facts.append("This machine has a GPU, but JAX has put nothing on it. Check jax.devices().")
    elif evidence.origin == "log" and message and message.means(HostFull.JAX_CPU):
        facts.append("This is the message of JAX's CPU backend. If it should run on a GPU, check jax.devices().")
    return Finding(CAUSE, summary, tuple(facts), tuple(fixes))


def _killed(evidence: Evidence, message: LogMessage) -> Finding:
    if message.means(HostFull.KILLED):
        summary, how = "The system killed the job for using too much RAM. The GPU's memory is not at fault.", None
    else:
        summary = "The job, or a worker, died with no error of its own. Most often the system has killed it for RAM."
        how = "dmesg -T | grep -i 'killed process' shows whether it did. A time limit or a person can do the same."
    return Finding(CAUSE, summary, (message.cited,), (shared_fixes.more_ram(evidence), _LESS_RAM), how_to_tell=how)


def _leak(evidence: Evidence, host: HostMemory) -> Finding | None:
    """A holder that gains an array each step, and so would fill any RAM."""
    room = (host.own or 0) + (host.available or 0)
    holder = next((holder for holder in evidence.holders if holder.repeats and holder.bytes > room / 2 > 0), None)
    if holder is None or evidence.foreseen:
        return None
    change = (
        f"Each one takes {size(holder.bytes // holder.count)}. Store a summary, or write each to disk as it is made."
    )
    fixes = (
        Fix("keep-less", f"Keep fewer arrays in {holder.name}", change),
        *shared_fixes.drop_tracebacks(evidence, room // 10),
    )
    summary = f"{holder.name} holds {plural(holder.count, 'array')}, {size(holder.bytes)} of RAM, and no more fitted."
    return Finding(CAUSE, summary, tuple(s.cited for s in evidence.messages if s.means(HostFull))[:1], fixes)


def _pinned(evidence: Evidence, message: LogMessage, host: HostMemory, facts: list[str]) -> Finding:
    setting = evidence.env.get(settings.PINNED_HOST_LIMIT, "")
    limit = int(setting) if setting.isdecimal() else _DEFAULT_PINNED_GIB
    possible = int(((host.available or 0) + (host.own or 0)) * 0.8) // GIB
    fixes = shared_fixes.shrink(evidence)
    if evidence.framework == "jax" and possible * GIB >= limit * GIB + (message.size or 0):
        larger = Fix(
            "larger-host-pool",
            "with more pinned RAM",
            f"Raises JAX's limit on pinned RAM from {limit} GiB to {possible} GiB.",
            "Pinned RAM cannot be swapped out or used by other programs.",
            SetVariables({settings.PINNED_HOST_LIMIT: str(possible)}),
        )
        fixes.insert(0, larger)
    summary = f"{traits(evidence).name} ran out of the pinned RAM that it uses for transfers to and from the GPU."
    if saving := evidence.message(Circumstance.CHECKPOINT):
        summary += " It was saving a checkpoint, and pinned RAM can grow with each one."
        facts, fixes = [*facts, saving.cited], [_UNPINNED_SAVES, shared_fixes.more_ram(evidence)]
    return Finding(CAUSE, summary, tuple(facts), tuple(fixes))
