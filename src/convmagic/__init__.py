"""Turns JAX's convolution and GPU memory failures into one card. Start with `%load_ext convmagic`."""

import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable

    from convmagic.model.report import Report

__all__ = ["Report", "check", "explain", "fit", "last_report", "plan"]
__version__ = "0.1.0"


def explain(text: str) -> "Report":
    """Diagnoses a log. It may come from anywhere, so this machine's readings play no part."""
    from convmagic.diagnosis import diagnose
    from convmagic.logs.reader import read_saved_log

    if not isinstance(text, str):
        raise TypeError(f"explain() takes a log's text, not {type(text).__name__}")
    return diagnose(*read_saved_log([text]))


def check() -> "Report":
    """Checks this process's GPU set-up, without starting JAX or taking GPU memory in it."""
    from convmagic.watching.checks import check_setup
    from convmagic.watching.host import Host

    return check_setup(Host())


def fit(step: "Callable[..., Any] | None" = None, memory: int | str | None = None) -> Any:
    """The same function, whose jitted calls are split and recomputed as far as they must be to fit in memory.

    `memory` is for a whole call on one device, in bytes or as "12GiB". By default it is what is available.
    It also works as a decorator: `@convmagic.fit` or `@convmagic.fit(memory="12GiB")`.
    """
    from convmagic.model.units import parse_size
    from convmagic.steps.fitting import Fitted

    budget = None if memory is None else parse_size(memory)
    if step is None:
        return lambda function: fit(function, budget)
    if not callable(step):
        raise TypeError(f"fit() takes a step function, not {type(step).__name__}")
    return Fitted(step, budget)


def plan(step: "Callable[..., Any]", /, *args: Any, **kwargs: Any) -> "Report":
    """Checks `step(*args, **kwargs)` without running it, as `%convcheck` does."""
    if not callable(step):
        raise TypeError(f"plan() takes a step function and its arguments, not {type(step).__name__}")
    from convmagic.watching import call_plans

    return call_plans.of_function(step, args, kwargs)


def last_report() -> "Report | None":
    """The report on the last card that this kernel showed."""
    from convmagic.notebook import SESSION_ATTRIBUTE

    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(getattr(shell, SESSION_ATTRIBUTE, None), "last_report", None)


def load_ipython_extension(shell: Any) -> None:
    from convmagic.notebook import VSCODE_VARIABLE
    from convmagic.notebook.extension import Extension

    if VSCODE_VARIABLE in os.environ:  # first, so that the extension finds the notebook's name
        from convmagic.notebook.restart import editors
        from convmagic.probes.attempts import attempt

        attempt(editors.restore_vscode, shell)
    if getattr(shell, "_convmagic", None) is None:
        shell._convmagic = Extension(shell)


def unload_ipython_extension(shell: Any) -> None:
    if (extension := getattr(shell, "_convmagic", None)) and not extension.stays_for_a_rerun():
        del shell._convmagic
        extension.unload()


def __getattr__(name: str) -> Any:
    if name == "Report":
        from convmagic.model.report import Report

        return Report
    raise AttributeError(f"module 'convmagic' has no attribute {name!r}")
