"""Decides whether an exception is one that convmagic explains."""

import re
import traceback
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple

from convmagic.model.messages import Caution, Fault, GpuError, Jax, Library, Meaning, OutOfScope, PoolRefused, PyTorch

if TYPE_CHECKING:
    from convmagic.model.evidence import Framework

_XLA_ERRORS = {"XlaRuntimeError", "JaxRuntimeError"}
# JAX's fast path raises XLA's text, which begins with a status, as a ValueError.
_STATUS = (
    r"(?:RESOURCE_EXHAUSTED|INTERNAL|UNKNOWN|NOT_FOUND|UNIMPLEMENTED|FAILED_PRECONDITION|INVALID_ARGUMENT"
    r"|UNAVAILABLE|ABORTED): "
)
# PyTorch raises a worker's error again, with the worker's traceback before its message.
_FROM_WORKER = r"\ACaught \w+ in (?:DataLoader worker|replica|pin memory)(?s:.*)\n[\w.]+: "
_HOST_CALLBACK = r"CpuCallback error|error calling callback|Traceback \(most recent call last\)"
# Most often a bug in the user's own PyTorch code, so the traceback is what they need.
_USERS_OWN = {
    GpuError.KERNEL,
    OutOfScope.LABEL,
    OutOfScope.ASSERT,
    OutOfScope.ADDRESS,
    OutOfScope.FORK,
    OutOfScope.TWO_DEVICES,
}
_GPU_WORDS = r"(?i)cuda|cudnn|cublas|cusolver|cufft|nccl|\bptx|\bgpu"


class Failure(NamedTuple):
    error: BaseException
    link: BaseException  # the framework's own exception, in the chain of `error`
    framework: "Framework"

    @property
    def line(self) -> str:
        from convmagic.logs.finding import quote

        lines = str(self.link)[:1000].splitlines() or [""]
        # Some messages have only their status on the first line.
        return quote(f"{type(self.link).__name__}: {''.join(lines[: 1 if len(lines[0]) > 30 else 2])}")


def chain(error: BaseException | None) -> list[BaseException]:
    """The exception and those that its traceback would show above it, outermost first."""
    links: list[BaseException] = []
    while error is not None and not any(error is link for link in links):
        links.append(error)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return links


def find_failure(error: BaseException) -> Failure | None:
    for link in chain(error) if isinstance(error, Exception) else ():
        if (framework := _raiser(link)) and _is_ours(link, framework):
            return Failure(error, link, framework)
    return None


def frames(error: BaseException | None) -> list[tuple[FrameType, int]]:
    """(frame, line) for the whole chain; each exception's outermost frame comes first."""
    return [entry for link in chain(error) for entry in traceback.walk_tb(link.__traceback__)]


def _raiser(error: BaseException) -> "Framework | None":
    """The framework that raised it. A user's own error may quote a framework's, but does not begin with it."""
    if _is_xla(error):
        return "jax"
    if any(base.__name__ == "OpError" and base.__module__.startswith("tensorflow") for base in type(error).__mro__):
        return "tensorflow"
    if type(error) not in (ValueError, RuntimeError, AssertionError) and not str(type(error).__module__).startswith(
        "torch"
    ):
        return None
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    package = modules[-1].partition(".")[0] if modules and type(error) is not ValueError else None
    message = "" if type(error) is AssertionError else str(error)
    if package == "torch" or _begins_as(PyTorch, re.sub(_FROM_WORKER, "", message)):
        return "torch"
    return "jax" if package == "jax" or re.match(_STATUS, message) or _begins_as(Jax, message) else None


def _begins_as(library: Library, message: str) -> bool:
    """Whether it begins with one of that library's messages. Rows with `not_before` are too vague to count."""
    start = message[:2000].lower()
    rows = (row for meaning in Fault.every() for row in meaning.rows if row.library is library and row.literals[0])
    return any(start.startswith(row.literals[0]) and not row.not_before and row.pattern.match(start) for row in rows)


def _is_ours(error: BaseException, framework: "Framework") -> bool:
    from convmagic.logs.reader import read_log

    message = str(error)
    if framework == "jax" and re.search(_HOST_CALLBACK, message[:300]):
        return False
    meanings: set[Meaning] = {
        s.meaning for s in read_log("", message[:100_000]).messages if s.means(Fault, Caution, PoolRefused)
    }
    if framework == "torch":
        return bool(meanings - _USERS_OWN)
    if framework == "tensorflow":
        return bool(meanings) or type(error).__name__ == "ResourceExhaustedError"
    return bool(meanings or (_is_xla(error) and re.search(_GPU_WORDS, message)))


def _is_xla(error: BaseException) -> bool:
    return any(base.__name__ in _XLA_ERRORS for base in type(error).__mro__)
