"""%convcheck's two checks: the set-up, and one call."""

import ast
import contextlib
import io
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError

from convmagic import diagnosis
from convmagic.model.evidence import Evidence
from convmagic.model.report import Report
from convmagic.planning import protection, setup_check
from convmagic.planning.only_jax import NotJaxError
from convmagic.probes import arrays, frameworks
from convmagic.probes.attempts import attempt
from convmagic.session.cells import Cells

if TYPE_CHECKING:
    from convmagic.notebook.extension import Extension
    from convmagic.planning.tracing import Call

_EXAMPLE = "type a call, such as %convcheck train_step(state, batch)"


def check_setup(extension: "Extension") -> None:
    with extension.desk.progress() as progress:
        extension.desk.show(setup_check.check_setup(_static_evidence(extension), progress.report), slot=progress)


def check_call(extension: "Extension", text: str, batch_option: str | None) -> None:
    node = _parse(text)
    shell, desk = extension.shell, extension.desk
    with desk.progress() as progress:
        # Once JAX has started, a bad setting has done its harm and can no longer be mended in place.
        if frameworks.jax_has_started() is False:
            report = setup_check.check_setup(_static_evidence(extension), progress.report)
            if any(finding.topic != "device" for finding in report.findings):
                note = "The call was not checked, because that would start JAX with this problem. "
                note += "To check it anyway, run jax.devices() first."
                desk.show(replace(report, notes=(*report.notes, note)), slot=progress)
                return
        from convmagic.planning.call_plan import check_call
        from convmagic.planning.tracing import Call

        def keep(evidence: Evidence) -> None:
            progress.beneath = attempt(_call_report, shell, evidence)

        def show(report: Report) -> None:
            if extension.log:
                extension.log.hand_to_card()  # what XLA says of the oversized plans is no news
            desk.show(report, slot=progress)

        progress.text("Tracing the call…")
        try:
            function, args, kwargs = _evaluate(node, shell.user_ns)
            with contextlib.redirect_stdout(io.StringIO()):  # the body's prints would show tracers, many times over
                call = Call(function, args, kwargs, shell.user_ns)
                read = partial(_call_evidence, extension, call)
                evidence = check_call(call, text, batch_option, read, progress.text, keep)
        except KeyboardInterrupt:
            if known := progress.beneath:
                show(replace(known, notes=(*known.notes, "The check was interrupted.")))
                raise KeyboardInterrupt from None  # without the pages of frames in which it waited for XLA
            raise
        except Exception as error:
            spoiled = attempt(protection.names_with_tracers, shell.user_ns)
            raise UsageError(" ".join([_one_line(error), *_leaks(spoiled)])) from None
        show(_call_report(shell, evidence))


def _call_evidence(extension: "Extension", call: "Call") -> Evidence:
    """The readings around a call that has been traced."""
    evidence = _static_evidence(extension)
    holders = attempt(arrays.find_holders, extension.shell, evidence.gpu.ordinal) if evidence.gpu else None
    arguments = {leaf.argument for leaf in call.leaves}
    others = tuple(holder for holder in holders or () if holder.name not in arguments)
    return replace(evidence, holders=others, gaps=(*evidence.gaps, *_leaks(call.spoiled)))


def _call_report(shell: Any, evidence: Evidence) -> Report:
    return diagnosis.diagnose(replace(evidence, convs=Cells(shell).with_user_places(evidence.convs)))


def _leaks(names: list[str] | None) -> list[str]:
    return [f"Tracing left a placeholder in {', '.join(names)}, which JAX cannot use: make it anew."] if names else []


def _static_evidence(extension: "Extension") -> Evidence:
    return setup_check.static_evidence(extension.start.env, Cells(extension.shell).assignments())


def _parse(text: str) -> ast.Call:
    try:
        (statement,) = ast.parse(text).body
    except (SyntaxError, ValueError):
        raise UsageError(f"that is not one Python call; {_EXAMPLE}") from None
    node = getattr(statement, "value", None)  # so `state = step(state)` works as well
    if not isinstance(node, ast.Call):
        raise UsageError(f"{text} is not a call; {_EXAMPLE}")
    if any(isinstance(inner, ast.Call) for inner in ast.walk(node.func)) and _is_method_of_result(node):
        raise UsageError(f"that would run the call; leave out .{ast.unparse(node.func).rpartition('.')[2]}()")
    if ast.unparse(node.func).endswith(("block_until_ready", "device_get", "float", "print")):
        raise UsageError(f"that would run the call; leave out {ast.unparse(node.func)}()")
    return node


def _is_method_of_result(node: ast.Call) -> bool:
    """`step(x).mean()`, unlike `Net().apply(params, x)` or `jax.jit(step)(x)`."""
    return isinstance(node.func, ast.Attribute) and not node.args and not node.keywords


def _evaluate(node: ast.Call, namespace: dict[str, Any]) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    def value(part: ast.expr) -> Any:
        return eval(compile(ast.Expression(part), "<%convcheck>", "eval"), namespace)

    function = value(node.func)
    args: dict[str, Any] = {}
    kwargs: dict[str, Any] = {}
    if not callable(function):
        raise TypeError(f"{ast.unparse(node.func)} is no function")
    for part in node.args:
        if isinstance(part, ast.Starred):
            args |= {f"{ast.unparse(part.value)}[{i}]": item for i, item in enumerate(value(part.value))}
        else:
            name = ast.unparse(part)
            args[f"argument {len(args) + 1}" if len(name) > 30 or name in args else name] = value(part)
    for keyword in node.keywords:
        kwargs |= {keyword.arg: value(keyword.value)} if keyword.arg else value(keyword.value)
    return function, args, kwargs


def _one_line(error: Exception) -> str:
    message = str(error).strip().partition("\n")[0][:240]
    if isinstance(error, NameError):
        return f"{message}; run the cell that defines it first"
    if type(error).__name__ == "TraceContextError" or "trace level" in message:
        return "the function changes an NNX model that it was not given; pass the model as an argument"
    if "out of memory" in message.lower():
        return "its arrays do not fit in memory; pass jax.ShapeDtypeStruct(shape, dtype) in place of the large ones"
    if isinstance(error, NotJaxError) or "--batch" in message:
        return message
    return f"the call cannot be traced: {type(error).__name__}: {message}"
