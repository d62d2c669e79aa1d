"""%convcheck's two checks: the set-up, and one call."""

import ast
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from convmagic import diagnosis
from convmagic.model.evidence import Trial
from convmagic.model.report import Report
from convmagic.probes import frameworks
from convmagic.shapes import rehearsal
from convmagic.steps import CallError
from convmagic.watching import gathering
from convmagic.watching.host import Host

_FILE = "<%convcheck>"
_EXAMPLE = "type a call, such as %convcheck train_step(state, batch)"
ShowProgress = Callable[[str | None, Report | None], None]  # is given the present step, and what is known so far


class CheckInterrupt(KeyboardInterrupt):
    def __init__(self, known: Report) -> None:
        self.known = replace(known, notes=(*known.notes, "The check was interrupted."))


def check_setup(host: Host, progress: ShowProgress | None = None) -> Report:
    evidence = gathering.of_setup(host)
    if progress:
        progress(None, diagnosis.diagnose(replace(evidence, trial=Trial("running", "Running in a child process…"))))
    return diagnosis.diagnose(*gathering.with_trial(evidence))


def check_call(host: Host, progress: ShowProgress, text: str, batch_option: str | None, memory: int | None) -> Report:
    """Raises CallError with what to type instead, or the call's own error."""
    node = _parse(text)
    # Once JAX has started, a bad setting has done its harm and can no longer be mended in place.
    if frameworks.jax_has_started() is False and not memory:
        report = check_setup(host, progress)
        if any(finding.topic != "device" and not finding.mild for finding in report.findings):
            note = "The call was not checked, because that would start JAX with this problem. "
            return replace(report, notes=(*report.notes, note + "To check it anyway, run jax.devices() first."))
    from convmagic.steps.capture import Arguments  # late, since these import JAX, which reads some settings then
    from convmagic.watching import call_plans

    known: Report | None = None

    def so_far(step: str, report: Report) -> None:
        nonlocal known
        progress(step, known := report)

    progress("Tracing the call…", None)
    try:
        function, args, kwargs = _evaluate(node, host.namespace)
        arguments, name = Arguments(args, kwargs), ast.unparse(node.func)
        rehearsal.rehearse(function, list(args.values()), kwargs)
        return call_plans.of_typed_call(host, text, name, function, arguments, so_far, batch_option, memory)
    except KeyboardInterrupt:
        if known is None:
            raise
        raise CheckInterrupt(known) from None
    except Exception as error:
        _advise(error)
        raise


def _parse(text: str) -> ast.Call:
    try:
        (statement,) = ast.parse(text).body
    except (SyntaxError, ValueError):
        raise CallError(f"that is not one Python call; {_EXAMPLE}") from None
    node = getattr(statement, "value", None)  # so `state = step(state)` works as well
    if not isinstance(node, ast.Call):
        raise CallError(f"{text} is not a call; {_EXAMPLE}")
    if any(isinstance(inner, ast.Call) for inner in ast.walk(node.func)) and _is_method_of_result(node):
        raise CallError(f"that would run the call; leave out .{ast.unparse(node.func).rpartition('.')[2]}()")
    if ast.unparse(node.func).rpartition(".")[2] in ("block_until_ready", "device_get", "float", "print"):
        raise CallError(f"that would run the call; leave out {ast.unparse(node.func)}()")
    return node


def _is_method_of_result(node: ast.Call) -> bool:
    """`step(x).mean()`, unlike `Net().apply(params, x)` or `jax.jit(step)(x)`."""
    return isinstance(node.func, ast.Attribute) and not node.args and not node.keywords


def _evaluate(node: ast.Call, namespace: dict[str, Any]) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    def value(part: ast.expr) -> Any:
        return eval(compile(ast.Expression(part), _FILE, "eval"), namespace)

    function = value(node.func)
    args: dict[str, Any] = {}
    kwargs: dict[str, Any] = {}
    if not callable(function):
        raise CallError(f"{ast.unparse(node.func)} is no function")
    for part in node.args:
        if isinstance(part, ast.Starred):
            args |= {f"{ast.unparse(part.value)}[{i}]": item for i, item in enumerate(value(part.value))}
        else:
            name = ast.unparse(part)
            args[f"argument {len(args) + 1}" if len(name) > 30 or name in args else name] = value(part)
    for keyword in node.keywords:
        kwargs |= {keyword.arg: value(keyword.value)} if keyword.arg else value(keyword.value)
    return function, args, kwargs


def _advise(error: Exception) -> None:
    """For an error of evaluating or tracing the call. Raises CallError for a slip in the typed line.

    Any other error only gets notes, and is to be raised again, so that its frames, %tb and %debug are there.
    """
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    message = str(error).strip().partition("\n")[0][:240]
    if isinstance(error, CallError):
        return
    if isinstance(error, NameError) and frame.f_code.co_filename == _FILE:
        raise CallError(f"{message}; run the cell that defines it first") from None
    if "out of memory" in message.lower():
        remark = "If its arrays do not fit, pass jax.ShapeDtypeStruct(shape, dtype) for the large ones."
        vars(error).setdefault("__notes__", []).append(f"convmagic: {remark}")
