"""Tries JAX in a child process, where a crash or a hang is only a finding."""

import json
import math
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from convmagic.model import settings
from convmagic.model.evidence import Gpu, Trial
from convmagic.model.units import MIB, size
from convmagic.probes import jax_private
from convmagic.probes.attempts import in_child

TIME_LIMIT = 40.0
# A second context with cuDNN and a small pool took 690 MiB on Hopper.
_ROOM_NEEDED = 1500 * MIB
_MOST_FLAG_ROUNDS = 4


@dataclass(frozen=True)
class ChildRun:
    status: int | None  # None: it was stopped at the time limit
    facts: dict[str, Any]
    log: str

    @property
    def cudnn_built(self) -> str | None:
        """91002 is 9.10.2, and 8902 is 8.9.2."""
        version = self.facts.get("cudnn_built") or 0
        major, rest = divmod(version, 10_000 if version >= 90_000 else 1000)
        return f"{major}.{rest // 100}.{rest % 100}" if version else None


def run_trial(gpus: tuple[Gpu, ...]) -> tuple[Trial, ChildRun | None]:
    skip = _reason_to_skip(gpus)
    flags = os.environ.get(settings.XLA_FLAGS, "").split()
    if skip and not flags:
        return Trial("skipped", skip), None
    rejected: list[str] = []
    for _ in range(_MOST_FLAG_ROUNDS):
        # On the CPU, XLA still reads the flags, and no context is made.
        run = _run({settings.XLA_FLAGS: " ".join(flags)} | ({settings.PLATFORMS: "cpu"} if skip else {}), bool(skip))
        bad = _rejected_flags(run.log, flags)
        if not bad:
            break
        rejected += bad
        flags = [mended for flag in flags if (mended := _mended(flag) if flag in bad else flag)]
    trial = Trial("skipped", skip) if skip else _outcome(run)
    return replace(trial, rejected_flags=tuple(rejected), accepted_flags=tuple(flags)), None if skip else run


def _reason_to_skip(gpus: tuple[Gpu, ...]) -> str | None:
    for gpu in gpus:
        if gpu.free is not None and gpu.free < _ROOM_NEEDED:
            return f"Skipped: GPU {gpu.ordinal} has {size(gpu.free)} free, too little for a second process."
        if gpu.exclusive and gpu.own != 0:
            return f"Skipped: GPU {gpu.ordinal} admits one process at a time, and this one has it."
    return None


def _run(env: dict[str, str], start_only: bool) -> ChildRun:
    source = Path(__file__).with_name("trial_program.py").read_text(encoding="utf-8")
    env = {**os.environ, **env, settings.PREALLOCATE: "false", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    status, text = in_child(
        source, [jax_private.module_of("cuda_versions"), *["start-only"] * start_only], env, TIME_LIMIT
    )
    said = r"\r?\nconvmagic-trial (.*)\n"
    facts = {key: value for line in re.findall(said, text) for key, value in json.loads(line).items()}
    return ChildRun(status, facts, re.sub(said, "", text))


def _rejected_flags(log: str, flags: list[str]) -> list[str]:
    if unknown := re.search(r"Unknown flags? in XLA_FLAGS: (.*)", log):
        return [flag for flag in flags if flag in unknown[1].split()] or flags
    if names := re.findall(r"Couldn't interpret value .* for flag (\w+)", log):
        return [flag for flag in flags if flag.lstrip("-").partition("=")[0] in names] or flags
    if "to read flags for environment variable" in log:
        return flags[:1]
    return flags if "Flag parsing failed" in log else []


def _mended(flag: str) -> str | None:
    """A flag that only lacks its dashes gets them; any other is dropped."""
    name = flag.lstrip("-–—")
    return f"--{name}" if name.startswith("xla_") and flag != f"--{name}" else None


def _outcome(run: ChildRun) -> Trial:
    platform = run.facts.get("platform")
    if run.status is None:
        return Trial("hung", f"It had not finished after {TIME_LIMIT:.0f} s.", platform)
    if run.status < 0:
        return Trial("crashed", f"It died of signal {-run.status}.", platform)
    if "sums" not in run.facts:
        errors = re.findall(r"^[\w.]*(?:Error|Exception): .*", run.log, re.M)
        return Trial("failed", errors[-1][:220] if errors else f"It ended with status {run.status}.", platform)
    if not all(math.isclose(total, run.facts["expected"], rel_tol=0.01) for total in run.facts["sums"]):
        return Trial("wrong", f"sums of {run.facts['sums']} where each should be {run.facts['expected']}", platform)
    return Trial("passed", platform=platform, overhead=run.facts.get("overhead"))
