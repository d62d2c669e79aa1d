"""Makes calls as the last thing that CPython does when it exits.

CPython finalises modules, drops its fork callbacks, collects garbage once more, and only then empties `sys` for the
second time. So a finaliser that a fork callback holds puts another one into `sys`.
"""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from operator import methodcaller


def call(functions: Sequence[Callable[[], object]]) -> None:
    """The functions must be written in C, since no module has its variables by then."""
    call_each: Callable[[], object] = partial(list, map(methodcaller("__call__"), functions))
    put_into_sys = partial(vars(sys).update, convmagic_last=_on_release(call_each))
    os.register_at_fork(before=partial(id, _on_release(put_into_sys)))


def _on_release(function: Callable[[], object]) -> object:
    return type("OnRelease", (), {"__del__": staticmethod(function)})()
