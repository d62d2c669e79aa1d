"""It runs, but with a fallback algorithm, slow autotuning or a slow pattern."""

import re

from convmagic.diagnosis.causes import Stage, rule
from convmagic.diagnosis.frameworks import traits
from convmagic.model.evidence import Conv, Evidence
from convmagic.model.fix import Fix, ShowCode
from convmagic.model.messages import Detail, GpuError, Slow
from convmagic.model.report import Finding

CAUSE = "slow-conv"
_SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}
_LARGE_FILTER = 16
_UNGROUP = Fix(
    "map-instead",
    "If vmap made the groups, loop instead",
    "vmap over filters or per-example gradients turns a conv into a grouped one. lax.map keeps it plain.",
    "The examples run one after another. Time both.",
    ShowCode("jax.lax.map(per_example, batch)  # in place of jax.vmap(per_example)(batch)"),
)
_CACHE = Fix(
    "compilation-cache",
    "Keep compiled programs between runs",
    "Then the search runs only once for each shape.",
    "Disk space.",
    ShowCode('jax.config.update("jax_compilation_cache_dir", "jax-cache")'),
)


@rule(Stage.WARNING, 20)
def diagnose(evidence: Evidence) -> Finding | None:
    if made := [conv for conv in evidence.convs if conv.grouped_by_vmap]:
        summary = (
            f"vmap turned {_name(made[0])} into a conv with {made[0].groups} groups, which can be slow on every step."
        )
        return Finding(CAUSE, summary, fixes=(_UNGROUP,), mild=True)
    message = evidence.message(Slow.FALLBACK) or evidence.message(Slow)
    if message is None or (message.means(Slow.FALLBACK) and evidence.message(GpuError.AUTOTUNER)):  # that failed too
        return None
    conv = next(iter(evidence.convs), None)
    took = _seconds(evidence)
    if message.means(Slow.TUNING):
        how_long = f"took at least {took:.1f} s" if took else "was slow"
        summary = f"Choosing an algorithm for {_name(conv)} {how_long}. That is paid once, at compile time."
        if conv and (side := conv.tensor("filter").extent("0") or 0) >= _LARGE_FILTER:
            summary += f" But a filter {side} wide can be slow on every step as well, so time one."
        return Finding(CAUSE, summary, (message.cited,), (_CACHE,) if evidence.framework == "jax" else (), mild=True)
    timing = f" Trying algorithms took at least {took:.1f} s." if took else ""
    summary = (
        f"cuDNN's preferred algorithms did not work for {_name(conv)}, so a fallback runs. "
        f"If that is slower, every step pays.{timing}"
    )
    advice = traits(evidence).when_slow
    fixes: tuple[Fix, ...] = (Fix("more-algorithms", "If the step is slow, widen cuDNN's choice", advice),)
    if grouped := [conv for conv in evidence.convs if (conv.groups or 1) > 1 and evidence.framework == "jax"]:
        summary += f" {len(grouped)} of the {len(evidence.convs)} convs have {grouped[0].groups} groups."
        fixes = (_UNGROUP, *fixes)
    return Finding(CAUSE, summary, (message.cited,), fixes, mild=True)


def _name(conv: Conv | None) -> str:
    return "a conv" if conv is None else conv.layer or f"the conv that makes {conv.result}"


def _seconds(evidence: Evidence) -> float:
    times = " ".join(message.values["time"] for message in evidence.messages if message.means(Detail.TOOK))
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(r"(\d+(?:\.\d+)?)(ms|[hms])", times))
