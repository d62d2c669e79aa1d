"""An environment variable or a flag is wrong."""

import difflib
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from convmagic.diagnosis.causes import Stage, rule
from convmagic.model import settings
from convmagic.model.evidence import Evidence, Install
from convmagic.model.fix import Env, Fix, SetVariables, ShowCommand
from convmagic.model.gpu_memory import gpu_memory
from convmagic.model.messages import BadSetting, DriverFault, Meaning, Missing, VersionMismatch
from convmagic.model.report import Finding
from convmagic.model.units import GIB, plural, release, size

CAUSE = "bad-setting"
_ON_CPU = "so JAX runs on the CPU"
_ALLOCATORS = {"default": (), "bfc": (), "platform": (), "cuda_async": (), "vmm": (0, 10), "address": (0, 11)}
_SPELLINGS = (*settings.RELEVANT, "JAX_PLATFORM_NAME", "TF_XLA_FLAGS", "XLA_PYTHON_CLIENT_COLLECTIVE_MEM_SIZE_MB")
_FROM_LOG: dict[Meaning, tuple[str, str | None]] = {
    BadSetting.FLAGS: (
        "XLA_FLAGS holds {flag}, which XLA does not take, and that kills the process.",
        settings.XLA_FLAGS,
    ),
    BadSetting.ALLOCATOR: (f"{settings.ALLOCATOR} names no allocator, {_ON_CPU}.", settings.ALLOCATOR),
    BadSetting.FRACTIONS: (f"Both memory fraction variables are set, {_ON_CPU}.", settings.FRACTIONS[0]),
    BadSetting.FRACTION: (f"The memory fraction is not a number such as 0.8, {_ON_CPU}.", settings.FRACTIONS[0]),
    BadSetting.PERCENT: (
        "The pool asked for far more than a GPU has. Most likely its fraction is set to a percentage: 80 for 0.8.",
        settings.FRACTIONS[0],
    ),
    BadSetting.TF_FLAGS: ("TF_XLA_FLAGS holds {flag}, which XLA does not take.", "TF_XLA_FLAGS"),
    BadSetting.DEVICE: (
        "A GPU number, in the code or in CUDA_VISIBLE_DEVICES, names no GPU.",
        settings.VISIBLE_DEVICES,
    ),
    BadSetting.PLATFORMS: ("JAX_PLATFORMS asks for a backend that is not there.", settings.PLATFORMS),
    BadSetting.TORCH_ALLOCATOR: ("{variable} holds something that PyTorch does not take.", None),
}


class _Problem(NamedTuple):
    summary: str
    env: Env
    topic: str = "settings"


@rule(Stage.SETUP, 10)
def diagnose(evidence: Evidence) -> list[Finding]:
    problems = list(_problems(evidence, evidence.install)) if evidence.install else []
    if not problems:
        return _from_log(evidence)
    env = {name: value for problem in problems for name, value in problem.env.items()}
    findings = [Finding(CAUSE, problem.summary, topic=problem.topic) for problem in problems]
    if env:
        change = f"Changes only {plural(len(env), 'variable')}."
        fix = Fix("correct-settings", "with corrected settings", change, action=SetVariables(env, whole=True))
        findings[0] = replace(findings[0], fixes=(fix,))
    return findings


def _problems(evidence: Evidence, install: Install) -> Iterator[_Problem]:
    env = dict(evidence.env)
    # Each check sees the corrections of those before it, so that one fix mends them all.
    for check in (_misspelt, _fractions, _allocator, _flags, _preallocate, _hidden_gpu):
        for problem in list(check(env, evidence, install)):
            env = settings.changed(env, problem.env)
            yield problem
    # A value that is both late and wrong must not come back in place of its correction.
    for problem in _too_late(evidence, install):
        if all(env.get(name) == value for name, value in problem.env.items()):
            yield problem


def _on_cpu(install: Install) -> str:
    if "cuda" in install.backends:
        return "so JAX would run on the CPU after a restart"
    return _ON_CPU if install.gpu_count else "so JAX would not use a GPU"


def _misspelt(env: dict[str, str], evidence: Evidence, install: Install) -> Iterator[_Problem]:
    for name, value in env.items():
        close = difflib.get_close_matches(name.upper(), _SPELLINGS, 1, 0.86) if name not in _SPELLINGS else []
        if close and close[0] in settings.RELEVANT:
            corrected: Env = {name: None} | ({} if close[0] in env else {close[0]: value})
            yield _Problem(f"JAX ignores {name}. It reads {close[0]}.", corrected)


def _fractions(env: dict[str, str], evidence: Evidence, install: Install) -> Iterator[_Problem]:
    old, new = settings.FRACTIONS
    names = [name for name in (new, old) if env.get(name)]
    if new in names and (0,) < release(install.packages.get("jaxlib")) < (0, 4, 33):
        yield _Problem(f"This JAX is too old to read {new}.", {new: None, old: env.get(old) or env[new]})
        return
    if len(names) == 2:
        yield _Problem(f"{old} and {new} are both set, {_on_cpu(install)}.", {old: None})
    for name in names[:1]:
        value = env[name]
        try:
            fraction = float(value)
        except ValueError:
            yield _Problem(f"{name}={value} is not a number, {_on_cpu(install)}.", {name: _meant_fraction(value)})
        else:
            # Above 1 is deliberate with unified memory.
            if math.isnan(fraction) or fraction <= 0 or (fraction > 1 and not settings.unified_memory(env)):
                yield _Problem(f"{name}={value} is not a share between 0 and 1.", {name: _meant_fraction(value)})


def _meant_fraction(value: str) -> str | None:
    number = re.fullmatch(r"""["' ]*(\d*[.,]?\d+) ?(%?)[+"' ]*""", value)
    if number is None:
        return None
    fraction = float(number[1].replace(",", "."))
    fraction /= 100 if number[2] or fraction >= 10 else 1
    return f"{fraction:g}" if 0 < fraction < 1 else None


def _allocator(env: dict[str, str], evidence: Evidence, install: Install) -> Iterator[_Problem]:
    version = release(install.packages.get("jaxlib")) or (99,)
    known = [name for name, since in _ALLOCATORS.items() if version >= since]
    value = env.get(settings.ALLOCATOR, "default")
    if value.lower() not in known:
        meant = next(iter(difflib.get_close_matches(value.lower(), known, 1)), None)
        yield _Problem(
            f"{settings.ALLOCATOR}={value} names no allocator, {_on_cpu(install)}.", {settings.ALLOCATOR: meant}
        )


def _preallocate(env: dict[str, str], evidence: Evidence, install: Install) -> Iterator[_Problem]:
    value = env.get(settings.PREALLOCATE, "")
    meant_off = value.strip("\"' ").lower() in ("false", "flase", "no", "n", "f", "off", "0", "none", "disabled")
    if meant_off and settings.preallocates(env):
        summary = f"JAX reads {settings.PREALLOCATE}={value} as on. Only false, False and 0 turn it off."
        yield _Problem(summary, {settings.PREALLOCATE: "false"})


def _flags(env: dict[str, str], evidence: Evidence, install: Install) -> Iterator[_Problem]:
    flags = env.get(settings.XLA_FLAGS, "").split()
    if evidence.trial and evidence.trial.rejected_flags:
        rejected = evidence.trial.rejected_flags
        flags = list(evidence.trial.accepted_flags)
        summary = f"XLA does not take {' '.join(rejected)} in XLA_FLAGS. That kills the process when JAX starts."
        yield _Problem(summary + _dash_hint("".join(rejected)), {settings.XLA_FLAGS: " ".join(flags) or None})
    if install.gpu_count and (off := "--xla_gpu_autotune_level=0") in flags:
        summary = f"XLA_FLAGS holds {off}, which can make convs hundreds of times slower."
        yield _Problem(summary, {settings.XLA_FLAGS: " ".join(flag for flag in flags if flag != off) or None})


def _hidden_gpu(env: dict[str, str], evidence: Evidence, install: Install) -> Iterator[_Problem]:
    if not install.gpu_count:
        return
    listed = env.get(settings.VISIBLE_DEVICES)
    if listed is not None and not evidence.gpus and not listed.startswith("MIG-"):
        # A scheduler hides all GPUs from a job that has none, and that is not ours to undo.
        deliberate = listed.strip() in ("", "-1", "NoDevFiles")
        summary = f"{settings.VISIBLE_DEVICES}={listed} shows none of this machine's {install.gpu_count} GPUs, "
        summary += f"{_on_cpu(install)}."
        yield _Problem(summary, {} if deliberate else {settings.VISIBLE_DEVICES: None}, "device")
    for name in (settings.PLATFORMS, "JAX_PLATFORM_NAME"):
        first = env.get(name, "").partition(",")[0]
        first = first if name == settings.PLATFORMS else first.lower()  # as JAX does
        if first and first not in ("cuda", "gpu"):
            effect = _on_cpu(install) if first == "cpu" else "which is not the GPU"
            yield _Problem(f"{name} is {env[name]}, {effect}.", {name: None}, "device")
    if (option := install.configured_cpu) and option.upper() not in env:
        summary = f"jax.config has {option}=cpu, {_on_cpu(install)}. "
        yield _Problem(summary + "For the GPU, remove the line that sets it, and restart.", {}, "device")


def _too_late(evidence: Evidence, install: Install) -> Iterator[_Problem]:
    late = {name: "" for name, value in install.read_as.items() if evidence.env.get(name) != value}
    gpu, env = next(iter(evidence.gpus_in_use), None), evidence.env
    if gpu and gpu.pool and gpu.pool.limit and gpu.total:
        # Set in the very cell that started JAX: only the pool shows which came first.
        pool, memory, fraction = gpu.pool, gpu_memory(evidence, gpu), settings.fraction(env)
        share = memory.allocator.cap or memory.allocator.start
        if fraction == share and memory.usable and abs(gpu.pool.limit / memory.usable - share) > 0.02:
            late[next(name for name in settings.FRACTIONS if env.get(name))] = (
                f" The pool's limit is {size(pool.limit)}."
            )
        if memory.allocator.kind == "on-demand" and (pool.size or 0) > max(pool.peak * 16, GIB):
            late[settings.PREALLOCATE] = f" The pool has taken {size(pool.size)}."
        if memory.allocator.kind in ("platform", "vmm") and pool.size:
            late[settings.ALLOCATOR] = " JAX has a pool."
    for name, proof in late.items():
        yield _Problem(f"{name} was changed too late: this process had read it already.{proof}", {name: env.get(name)})


def _from_log(evidence: Evidence) -> list[Finding]:
    message = evidence.message(BadSetting)
    # A plugin that fails for any reason leaves its backend unknown.
    if message is None or (
        message.means(BadSetting.PLATFORMS) and evidence.message(Missing, VersionMismatch, DriverFault)
    ):
        return []
    if message.means(BadSetting.WORKSPACE_CONFIG):
        env: Env = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
        fix = Fix(
            "correct-settings", "with cuBLAS's workspace set", "Makes cuBLAS repeatable.", action=SetVariables(env)
        )
        return [Finding(CAUSE, "Deterministic algorithms need CUBLAS_WORKSPACE_CONFIG.", (message.cited,), (fix,))]
    if message.means(BadSetting.UNIFIED):
        env = {settings.UNIFIED_MEMORY: None, **dict.fromkeys(settings.FRACTIONS)}
        change = "JAX then stays within the GPU. Or keep it, with a fraction that this machine's RAM can cover."
        fix = Fix("correct-settings", "without unified memory", change, action=SetVariables(env))
        summary = "Unified memory, which lets the pool spill into RAM, is on, and the driver refused that much of it."
        how = "WSL has no unified memory. Elsewhere, compare the size that was refused with the job's RAM."
        return [Finding(CAUSE, summary, (message.cited,), (fix,), ("host-memory",), how, "settings")]
    summary, variable = _FROM_LOG[message.meaning]
    variable = variable or settings.torch_allocator(evidence.env)
    change = "Or correct the value where you set it."
    fix = Fix("correct-settings", f"without {variable}", change, action=SetVariables({variable: None}))
    summary = summary.format(variable=variable, **message.values)
    if message.means(BadSetting.FLAGS, BadSetting.TF_FLAGS):
        flags = list(
            dict.fromkeys(
                f for s in evidence.messages if s.meaning is message.meaning for f in s.values["flag"].split()
            )
        )
        summary = _FROM_LOG[message.meaning][0].format(flag=" and ".join(flags)) + _dash_hint("".join(flags))
        fix = _without_flags(evidence, variable, flags)
    finding = Finding(CAUSE, summary, (message.cited,), (fix,), topic="settings")
    if message.means(BadSetting.PLATFORMS):
        how = "If it asks for cuda or gpu, convmagic check shows whether JAX's CUDA plugin is installed."
        finding = replace(finding, alternatives=("library-missing",), how_to_tell=how)
    return [finding]


def _without_flags(evidence: Evidence, variable: str, flags: list[str]) -> Fix:
    names = {flag.partition("=")[0].lstrip("-") for flag in flags}
    which = "that flag" if len(flags) == 1 else "those flags"
    if now := evidence.env.get(variable):
        rest = " ".join(flag for flag in now.split() if flag.partition("=")[0].lstrip("-") not in names)
        action = SetVariables({variable: rest or None}, whole=True)
        return Fix("correct-settings", f"without {which}", f"The rest of {variable} stays.", action=action)
    change = f"Delete {' and '.join(flags)} where {variable} is set, and keep the rest. XLA drops old flags in new "
    change += "releases. A script or an image may set it; this finds the place:"
    return Fix(
        "correct-settings",
        f"Remove {which} from {variable}",
        change,
        action=ShowCommand(f"env | grep {variable}; grep -rIn {variable} ."),
    )


def _dash_hint(flags: str) -> str:
    """Web pages and editors turn two hyphens into a dash that looks much the same."""
    return " It has a typographic dash in place of a hyphen." if re.search("[\u2010-\u2015\u2212]", flags) else ""
