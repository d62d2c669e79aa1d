"""Runs cells in a kernel that nobody has asked to, for front ends whose page cannot run them.

The front end never learnt of the restart, so it still puts output under the cell whose old request it names.
"""

import asyncio
import contextlib
import inspect
import re
import signal
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

from convmagic.logs.cleaning import COLOUR_CODE
from convmagic.notebook.cells import Request
from convmagic.notebook.rerun.choosing import PlannedCell

# Is given a cell, whether it is the last, and a listener for its text.
RunCell = Callable[[PlannedCell, bool, Callable[[str], None]], Awaitable[None]]
_RECONNECT_TIME = 0.2  # the server tries every 0.1 s, and what is published before then is lost
_LONGEST_TAIL = 4000


def go_on(kernel: Any, request: Request, work: Callable[[RunCell], Awaitable[None]]) -> None:
    """Schedules `work` as a request. A new kernel's loop has not started yet, so it comes before all others."""
    from tornado.ioloop import IOLoop

    IOLoop.current().add_callback(_as_a_request, kernel, request, work)


async def _as_a_request(kernel: Any, request: Request, work: Callable[[RunCell], Awaitable[None]]) -> None:
    time.sleep(_RECONNECT_TIME)  # without yielding, or a waiting cell would come first
    # The old request has had its busy and its idle. Without new ones, the front end stays at "starting".
    own = kernel.session.msg("execute_request")
    parent = {"header": request or own["header"], "content": {}, "metadata": {}}
    kernel.session.send(kernel.iopub_socket, "status", {"execution_state": "busy"}, parent=own)
    kernel.set_parent([], parent, "shell")
    with _other_cells_waiting(kernel), contextlib.suppress(KeyboardInterrupt):  # it would end the loop
        while_idle = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            await work(partial(_run, kernel, parent))
        finally:
            signal.signal(signal.SIGINT, while_idle)
            sys.stdout.flush()
            kernel.session.send(kernel.iopub_socket, "status", {"execution_state": "idle"}, parent=own)


@contextlib.contextmanager
def _other_cells_waiting(kernel: Any) -> Iterator[None]:
    """Holds back other cells, which the kernel would begin as soon as one of these reaches an `await`."""
    handlers, done = kernel.shell_handlers, asyncio.Event()
    execute = handlers["execute_request"]

    async def execute_later(stream: Any, ident: Any, parent: Any) -> None:
        await done.wait()
        kernel.set_parent(ident, parent, "shell")
        kernel.pre_handler_hook()  # anew, since the handler of interrupts has changed meanwhile
        kernel.session.send(kernel.iopub_socket, "status", {"execution_state": "busy"}, parent=parent)
        await execute(stream, ident, parent)

    handlers["execute_request"] = execute_later
    try:
        yield
    finally:
        handlers["execute_request"] = execute
        done.set()


async def _run(
    kernel: Any, asker: dict[str, Any], cell: PlannedCell, is_last: bool, hear: Callable[[str], None]
) -> None:
    """Runs one cell. Only the last one's output goes under the card, since the others' may hold secrets."""
    shell, number = kernel.shell, cell.last_run.number if cell.last_run else None
    while len(shell.history_manager.input_hist_raw) < (number or 0):  # so that it keeps the number on the page
        shell.history_manager.input_hist_raw.append("")
        shell.history_manager.input_hist_parsed.append("")
        shell.execution_count += 1
    own = (cell.last_run and cell.last_run.request) or kernel.session.msg("execute_request")["header"]
    metadata = {"cellId": cell.cell_id, "shownAs": number}
    parent = {"header": asker["header"] if is_last else own, "content": {}, "metadata": metadata}
    sys.stdout.flush()
    kernel.set_parent([], parent, "shell")
    try:
        if parent["header"] != asker["header"]:
            kernel.session.send(kernel.iopub_socket, "clear_output", {"wait": False}, parent=parent)
        with _overheard(kernel.session, hear):
            reply = kernel.do_execute(cell.source, silent=False, store_history=True, allow_stdin=False)
            if inspect.isawaitable(reply):
                await reply
            sys.stdout.flush()
            sys.stderr.flush()
    finally:
        kernel.set_parent([], asker, "shell")


@contextlib.contextmanager
def _overheard(session: Any, hear: Callable[[str], None]) -> Iterator[None]:
    """`hear` gets the end of the text, as a terminal would show it."""
    real, tail = session.send, ""

    def send(stream: Any, message: Any, content: Any = None, *args: Any, **kwargs: Any) -> Any:
        nonlocal tail
        whole = isinstance(message, dict)
        kind, body = (message["header"]["msg_type"], message["content"]) if whole else (message, content)
        sent = real(stream, message, content, *args, **kwargs)
        if kind in ("stream", "error"):
            text = body["text"] if kind == "stream" else "\n".join(body["traceback"])
            tail = COLOUR_CODE.sub("", re.sub(r"(?m)^.*\r(?=[^\r\n])", "", (tail + text)[-_LONGEST_TAIL:]))
            hear(tail.replace("\r", ""))
        return sent

    session.send = send
    try:
        yield
    finally:
        del session.send
