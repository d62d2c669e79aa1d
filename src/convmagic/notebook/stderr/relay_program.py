"""The process that empties the kernel's standard-error pipe. It runs as a script, with the standard library alone.

Until the kernel hangs up, text goes to the log file. After that, or on a full disk, it goes where it would have gone
without convmagic. Each byte that the kernel sends comes back once all that was written before it has been moved.
"""

import os
import select
import sys

_NEWS = b"\0"  # precedes text out of the pipe, so a kernel that finds neither need not ask
_MORE_THAN_A_PIPE_HOLDS = 2**20
_MOST_UNSENT = 2**27
_LOOK_FOR_THE_KERNEL_MS = 500


def run(kernel: int, pipe: int, control: int, log: int, previous: int, server_log: int) -> None:
    """Ends when no one can write any more."""
    unsent = _serve(kernel, pipe, control, log, previous)
    os.close(log)
    os.close(control)
    ready = watch(pipe)
    text: bytes | None = unsent
    while text is not None and _exists(kernel):
        write(server_log, write(previous, text))  # a restart in place leaves `previous` without a reader
        ready.poll(_LOOK_FOR_THE_KERNEL_MS)
        text = _read(pipe)
    if server_log != previous:
        os.close(server_log)  # whoever started the kernel may be waiting for its end
    write(previous, text or b"")
    forward(pipe, previous)


def forward(pipe: int, outlet: int) -> None:
    """Until the pipe has no writer."""
    ready = watch(pipe)
    while ready.poll() and (text := _read(pipe)) is not None:
        write(outlet, text)


def write(descriptor: int, data: bytes) -> bytes:
    """Returns what could not be written."""
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            watch(descriptor, writing=True).poll()
        except OSError:
            break
    return data


def watch(*descriptors: int, writing: bool = False) -> "select.poll":
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLOUT if writing else select.POLLIN)
    return poll


def _serve(kernel: int, pipe: int, control: int, log: int, previous: int) -> bytes:
    """Until the kernel hangs up or dies. Returns what neither the log nor `previous` has taken yet."""
    idle, sending = watch(pipe, control), watch(pipe, control)
    sending.register(previous, select.POLLOUT)
    unsent = bytearray()  # `previous` may be read by a thread that waits for the GIL
    announced = False
    while True:
        events = dict((sending if unsent else idle).poll(_LOOK_FOR_THE_KERNEL_MS))
        question = _read(control, 1) if control in events else b""
        alive = _exists(kernel)  # a fork of a dead kernel keeps the line open
        if pipe in events and not announced:
            write(control, _NEWS)
            announced = True
        text = _read(pipe) if announced or question != b"" or not alive else b""
        unsent += write(log, text or b"")
        if question is None or text is None or not alive:
            return bytes(unsent)
        if question:
            write(control, question)
            announced = False
        if previous in events or len(unsent) > _MOST_UNSENT:
            length = max(select.PIPE_BUF, len(unsent) - _MOST_UNSENT)
            write(previous, bytes(unsent[:length]))
            del unsent[:length]


def _read(descriptor: int, length: int = _MORE_THAN_A_PIPE_HOLDS) -> bytes | None:
    """Reads without waiting. Returns None once the other end has closed."""
    try:
        return os.read(descriptor, length) or None
    except BlockingIOError:
        return b""
    except OSError:
        return None


def _exists(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


if __name__ == "__main__":
    run(*map(int, sys.argv[1:]))
