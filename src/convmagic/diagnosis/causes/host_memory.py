"""The machine's RAM ran out, not the GPU's memory."""

from convmagic.diagnosis import shared_fixes
from convmagic.diagnosis.frameworks import traits
from convmagic.diagnosis.rank import Rank, Stage
from convmagic.model import settings
from convmagic.model.evidence import Evidence, Host, Shortage, Signal
from convmagic.model.fix import Fix, SetVariables
from convmagic.model.messages import HostFull, PinnedHostFull
from convmagic.model.report import Finding
from convmagic.model.units import GIB, size

CAUSE = "host-memory"
RANK = Rank(Stage.FAILURE, 10)
_DEFAULT_PINNED_GIB = 64


def diagnose(evidence: Evidence) -> Finding | None:
    signal = evidence.signal(HostFull, PinnedHostFull)
    short = evidence.foreseen or (Shortage("ram", signal.cited, signal.size) if signal else None)
    if short is None or not evidence.on_host:
        return None
    host, facts = evidence.host or Host(), [short.fact]
    if signal and signal.means(PinnedHostFull):
        return _pinned(evidence, signal, host, facts)
    need = max(short.size or 0, evidence.program_bytes or 0)
    who = traits(evidence).name if evidence.here else "The job"
    asked = "The call needs" if short.foreseen else f"{who} asked for"
    summary = f"{asked} {size(short.size)} of RAM" if short.size else f"{asked} more RAM"
    fixes = shared_fixes.shrink(evidence, need, host.available)
    if host.available is None or not need:
        summary += " and did not get it."
    elif short.foreseen:
        summary += f", and this machine has {size(host.available)} available."
    elif need <= host.available:
        summary += f" and was refused, although {size(host.available)} is available now."
        facts.append("Either the failure has freed memory since, or a limit such as ulimit -v refused it.")
    else:
        summary += f", and this machine has {size(host.available)} available.{shared_fixes.outlook(evidence)}"
        fixes += shared_fixes.delete_arrays(evidence.holders, need - host.available)
        fixes += shared_fixes.drop_tracebacks(evidence, host.available // 10)
    if need > (short.size or 0) * 1.01:
        facts.append(f"With its working space, the program needs {size(need)}.")
    if evidence.gpus and not evidence.gpus_in_use and evidence.framework == "jax":
        facts.append("This machine has a GPU, but JAX has put nothing on it. Check jax.devices().")
    elif evidence.origin == "log" and signal and signal.means(HostFull.JAX_CPU):
        facts.append("This is the message of JAX's CPU backend. If it should run on a GPU, check jax.devices().")
    return Finding(CAUSE, summary, tuple(facts), tuple(fixes))


def _pinned(evidence: Evidence, signal: Signal, host: Host, facts: list[str]) -> Finding:
    setting = evidence.env.get(settings.PINNED_HOST_LIMIT, "")
    limit = int(setting) if setting.isdecimal() else _DEFAULT_PINNED_GIB
    possible = int(((host.available or 0) + (host.own or 0)) * 0.8) // GIB
    fixes = shared_fixes.shrink(evidence)
    if evidence.framework == "jax" and possible * GIB >= limit * GIB + (signal.size or 0):
        larger = Fix(
            "larger-host-pool",
            "with more pinned RAM",
            f"Raises JAX's limit on pinned RAM from {limit} GiB to {possible} GiB.",
            "Pinned RAM cannot be swapped out or used by other programs.",
            SetVariables({settings.PINNED_HOST_LIMIT: str(possible)}),
        )
        fixes.insert(0, larger)
    summary = f"{traits(evidence).name} ran out of the pinned RAM that it uses for transfers to and from the GPU."
    return Finding(CAUSE, summary, tuple(facts), tuple(fixes))
