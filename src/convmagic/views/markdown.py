"""A bug report in Markdown, with nothing in it that names a person or a machine."""

import re
from collections.abc import Mapping

from convmagic.logs.excerpt import CappedText, fold_repeats
from convmagic.model import settings
from convmagic.model.evidence import Evidence
from convmagic.model.report import Report
from convmagic.views import reproduction
from convmagic.views.text import printable, report_text

_LOG_CAP = 40_000  # an issue on GitHub takes 65,536 characters
_HOME_FOLDER = r"(?:/(?:home|Users)/|\b[A-Za-z]:[\\/]+(?i:users)[\\/]+)([^\s\\/:\"']+)"
_HOST_NAME = r"(?i)(?:hostname: |diagnostic information for host: |\btempfile-(?=\w))([\w.]+(?:-[a-z][\w.]*)*)"
_SHARED_VARIABLES = (*settings.RELEVANT, *settings.TENSORFLOW_ONLY, *settings.TORCH_ALLOCATORS, settings.LIBRARY_PATH)
_ORDINARY_WORDS = {"root", "user", "localhost", "host", "main", "cuda", "jax", "gpu", "python"}


def markdown(report: Report, private_words: Mapping[str, str]) -> str:
    evidence = report.evidence
    sections = [
        ("Diagnosis", "text", report_text(report, for_shell=True)),
        ("Versions", "text", "\n".join(_versions(evidence))),
        ("Settings", "text", "\n".join(f"{k}={v}" for k, v in evidence.env.items() if k in _SHARED_VARIABLES)),
        ("Reproduction", "python", next(filter(None, map(reproduction.script, evidence.convs)), "")),
        ("Log", "text", str(CappedText(fold_repeats(report.log), _LOG_CAP))),
    ]
    text = "\n\n".join(
        f"### {title}\n\n{_fenced(body, language)}" for title, language, body in sections if body.strip()
    )
    return _redacted(printable(text), private_words)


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


def _redacted(text: str, private_words: Mapping[str, str]) -> str:
    # A log from elsewhere names its own user and host.
    words = dict.fromkeys(re.findall(_HOME_FOLDER, text), "<user>") | dict.fromkeys(
        re.findall(_HOST_NAME, text), "<host>"
    )
    text = re.sub(_HOME_FOLDER, "~", text)
    for word, stand_in in sorted((words | dict(private_words)).items(), key=lambda item: -len(item[0])):
        if word.lower() not in _ORDINARY_WORDS and len(word) > 2:
            text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(word)}(?![A-Za-z0-9])", stand_in, text)
    return text
