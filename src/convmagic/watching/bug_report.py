"""A report that is made only of what strangers may read."""

import getpass
import platform
import re
from dataclasses import replace

from convmagic import diagnosis
from convmagic.diagnosis import weighing
from convmagic.logs.excerpt import CappedText, fold_repeats, thinned
from convmagic.logs.finding import library_words
from convmagic.logs.reader import read_log
from convmagic.logs.redacting import understood, without_locations
from convmagic.model.evidence import Evidence, Framework, LogMessage
from convmagic.model.plan import Plan, Share
from convmagic.model.report import Report
from convmagic.probes import install
from convmagic.probes.attempts import attempt
from convmagic.shapes.mismatch import Mismatch
from convmagic.views.markdown import markdown

_LOG_CAP = 40_000  # an issue on GitHub takes 65,536 characters
# In words that the reader knows them by.
_NAMES: dict[Framework, str] = {
    "jax": "JAX and jaxlib",
    "torch": "PyTorch",
    "tensorflow": "TensorFlow",
    "mxnet": "MXNet",
    "julia": "Julia and CuArrays",
    "onnxruntime": "ONNXRuntime",
}
_NOBODYS = {"root", "user", "localhost", "main", "python"}


def bug_report(report: Report) -> str:
    evidence = report.evidence
    if evidence.here and evidence.install is None:
        evidence = replace(evidence, install=attempt(install.read_install))
    shared, left_out = shareable(evidence, report.log)
    return markdown(shared, left_out, private_words())


def shareable(evidence: Evidence, log: str) -> tuple[Report, int]:
    """The report without private text, and the count of lines left out. A new diagnosis quotes none of them."""
    text, left_out = understood(log)
    text = fold_repeats(without_locations(text))
    if len(text) > _LOG_CAP:
        shorter = str(CappedText(thinned(text), _LOG_CAP))
        text, left_out = shorter, left_out + text.count("\n") - shorter.count("\n")
    read = read_log(text)
    if text and read.framework != evidence.framework:  # only a line that was left out had named it
        text = f"[A log of {_NAMES[evidence.framework]}]\n{text}"
    quotes = {(message.meaning, message.size): message.quote for message in reversed(read.messages)}
    messages = tuple(replace(s, quote=quotes.get((s.meaning, s.size)) or _own_words(s)) for s in evidence.messages)
    # The words that these rest on are an unknown exception's, and may be gone from the text.
    messages += tuple(replace(s, quote=understood(s.quote).text or "…") for s in weighing.from_endings(evidence))
    # The middle of a long log is gone, and may have held the failure.
    lost = dict.fromkeys(s.quote for s in messages if s.meaning.rows and (s.meaning, s.size) not in quotes)
    evidence = replace(
        evidence,
        messages=messages,
        endings=read.endings if evidence.endings else (),
        launch=None,  # a command's arguments may hold a secret
        error=evidence.error and understood(evidence.error).text,
        call=evidence.call and _without_arguments(evidence.call),
        mismatch=evidence.mismatch and _mismatch_without_code(evidence.mismatch),
        plan=evidence.plan and _plan_without_code(evidence.plan),
        assignments=(),
        gpus=tuple(
            replace(gpu, uuid=None, others=tuple(replace(process, name=None, notebook=None) for process in gpu.others))
            for gpu in evidence.gpus
        ),
    )
    return diagnosis.diagnose(evidence, "\n".join([text, *lost])), left_out


def _own_words(message: LogMessage) -> str:
    return (understood(message.quote).text or "…") if message.meaning.rows else message.quote


def _without_arguments(code: str) -> str:
    return re.sub(r"(?s)(?<=\w)\(.*", "(…)", code)


def _mismatch_without_code(found: Mismatch) -> Mismatch:
    stack = tuple(replace(place, code=None) for place in found.stack)
    return replace(found, input=replace(found.input, name=None), filter=replace(found.filter, name=None), stack=stack)


def _plan_without_code(plan: Plan) -> Plan:
    """Takes the code out of a plan, also from the arguments' names, which are what was typed for them."""

    def named(shares: tuple[Share, ...]) -> tuple[Share, ...]:
        return tuple(replace(own, name=_without_arguments(own.name), parts=named(own.parts)) for own in shares)

    return replace(
        plan,
        peak=named(plan.peak),
        lines=(),
        moments=(),
        shares=named(plan.shares),
        options=tuple(replace(option, code=None) for option in plan.options),
        batch=plan.batch and replace(plan.batch, names=tuple(map(_without_arguments, plan.batch.names))),
    )


def private_words() -> dict[str, str]:
    """word -> what stands in its place"""
    host = platform.node()
    words = {
        host: "<host>",
        host.partition(".")[0]: "<host>",
        attempt(getpass.getuser) or "": "<user>",
    }
    ordinary = _NOBODYS | library_words()  # to replace these would spoil the messages
    return {word: stand_in for word, stand_in in words.items() if len(word) > 2 and word.lower() not in ordinary}
