"""A bug report in Markdown, with no folder, host or address in it, and a script that makes the same conv."""

import re
from collections.abc import Mapping

from convmagic.logs.redacting import without_locations
from convmagic.model import settings
from convmagic.model.evidence import Conv, Evidence
from convmagic.model.report import Report
from convmagic.model.units import plural
from convmagic.views.text import printable, report_text

_SHARED_VARIABLES = (*settings.RELEVANT, *settings.TENSORFLOW_ONLY, *settings.TORCH_ALLOCATORS, settings.LIBRARY_PATH)


def markdown(report: Report, left_out: int, private_words: Mapping[str, str]) -> str:
    evidence = report.evidence
    sections = [
        ("Diagnosis", "text", report_text(report, for_shell=True)),
        ("Versions", "text", "\n".join(_versions(evidence))),
        ("Settings", "text", "\n".join(f"{k}={v}" for k, v in evidence.env.items() if k in _SHARED_VARIABLES)),
        ("Reproduction", "python", next(filter(None, map(script, evidence.convs)), "")),
        ("Log", "text", report.log),
    ]
    text = "\n\n".join(
        f"### {title}\n\n{_fenced(body, language)}" for title, language, body in sections if body.strip()
    )
    if left_out:
        text += f"\n\nLeft out: {plural(left_out, 'line')} of source code, repeats or other output."
    return _without(private_words, without_locations(printable(text)))


def _versions(evidence: Evidence) -> list[str]:
    lines = [f"{gpu.name}, compute capability {gpu.capability or 'unknown'}" for gpu in evidence.gpus]
    if install := evidence.install:
        lines += [f"driver {install.driver}"] if install.driver else []
        lines += [f"{name} {version}" for name, version in install.packages.items()]
        lines += [f"cuDNN {copy.version} loaded from {copy.folder}" for copy in install.cudnn_loaded]
    elif evidence.jax_version:
        lines.append(f"jax {evidence.jax_version}")
    return lines


def _fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _without(words: Mapping[str, str], text: str) -> str:
    for word in sorted(words, key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(word)}(?![A-Za-z0-9])", words[word], text)
    return text


def script(conv: Conv) -> str | None:
    """A script that runs the same conv, or None if its shapes are not all known."""
    x, w, y = (conv.tensor(role) for role in ("input", "filter", "output"))
    if not (x.shape and w.shape and y.shape and conv.dim_labels and conv.stride and conv.padding):
        return None
    if any(len(tensor.labels) != len(x.shape.dims) for tensor in (x, w, y)):
        return None
    layouts = tuple(tensor.labels.translate(str.maketrans("bfio", "NCIO")) for tensor in (x, w, y))
    options = {
        "window_strides": conv.stride,
        "padding": conv.padding,
        "lhs_dilation": conv.input_dilation,
        "rhs_dilation": conv.dilation,
        "dimension_numbers": layouts,
        "feature_group_count": conv.groups or 1,
    }
    lines = [f"        {name}={value!r}," for name, value in options.items()]
    if y.shape.dtype != x.shape.dtype:
        lines.append(f"        preferred_element_type=jnp.{y.shape.dtype_name},")
    step = {
        "backward-input": "lambda x, w, dy: jax.linear_transpose(lambda x: conv(x, w), x)(dy)",
        "backward-filter": "lambda x, w, dy: jax.linear_transpose(lambda w: conv(x, w), w)(dy)",
    }.get(conv.kind)
    arrays = {"x": x.shape, "w": w.shape} | ({"dy": y.shape} if step else {})
    return "\n".join(
        [
            "import jax\nimport jax.numpy as jnp\n\n",
            '@jax.named_scope("Conv")',
            "def conv(x, w):\n    return jax.lax.conv_general_dilated(\n        x,\n        w,",
            *lines,
            "    )\n\n",
            *(f"{name} = jnp.ones({shape.dims}, jnp.{shape.dtype_name})" for name, shape in arrays.items()),
            f"step = jax.jit({step or 'conv'})",
            f"jax.block_until_ready(step({', '.join(arrays)}))",
        ]
    )
