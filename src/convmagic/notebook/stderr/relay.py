"""A pipe that a process of its own empties into a file.

A file alone loses text, since each `> /dev/stderr` truncates it. A pipe that a thread reads deadlocks, since XLA can
write more than it holds while keeping the GIL.
"""

import contextlib
import os
import select
import socket
import subprocess
import sys

from convmagic.notebook.stderr import relay_program

_PATIENCE_MS = 5000
# The shell ends at once, so the relay is no child for `os.wait()` to wait for or a clean-up to kill.
_DETACHED = ("/bin/sh", "-c", '"$@" &', "sh")


class Relay:
    """Takes descriptor 2. Its methods are for one thread at a time."""

    def __init__(self, path: str, server_log: int | None) -> None:
        # In a program that embeds Python, sys.executable may be that program.
        if "python" not in os.path.basename(sys.executable or "").lower() or not hasattr(select, "poll"):
            raise OSError(f"{sys.executable} cannot run its relay process")
        with contextlib.ExitStack() as opened:

            def keep(descriptor: int) -> int:
                opened.callback(os.close, descriptor)
                return descriptor

            self._log = keep(os.open(path, os.O_WRONLY | os.O_APPEND))
            # With the reading end open here too, the relay's death breaks nobody's pipe.
            self._pipe, self._writer = map(keep, os.pipe())
            os.set_blocking(self._pipe, False)
            self._previous = keep(os.dup(2))
            self.server_log = self._previous if server_log is None else server_log
            self._start()
            opened.pop_all()
        self.failure: OSError | None = None
        self._question = 0
        os.dup2(self._writer, 2)

    def catch_up(self) -> None:
        """Returns once the file has all that was written so far. Replaces a relay that has died."""
        if self.failure or not (self._waiting or self._activity.poll(0)) or self._ask():
            return
        try:
            dead = self._control
            self._start()
            dead.close()
            if not self._ask():
                raise OSError("its relay process does not start")
        except OSError as error:
            self.failure = error
            self._give_back()

    def hang_up(self) -> None:
        """Gives descriptor 2 back. What children write from now on goes there, and not to the file."""
        self._give_back()
        self.catch_up()
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)
            self._hear(None)
        self._control.close()
        for descriptor in (self._writer, self._log):
            os.close(descriptor)

    def stand_in(self) -> None:
        """Does the work of a relay that could not be started, until no one can write any more."""
        relay_program.forward(self._pipe, self._previous)

    def release(self) -> None:
        for descriptor in (self._pipe, self._previous):
            os.close(descriptor)

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            for end in (ours, theirs):
                end.setblocking(True)  # whatever the default timeout
            descriptors = (self._pipe, theirs.fileno(), self._log, self._previous, self.server_log)
            program = (sys.executable, "-I", "-S", relay_program.__file__, *map(str, (os.getpid(), *descriptors)))
            nowhere = subprocess.DEVNULL
            subprocess.call(
                [*_DETACHED, *program],
                stdin=nowhere,
                stdout=nowhere,
                stderr=nowhere,
                pass_fds=descriptors,
                cwd="/",
                start_new_session=True,  # out of reach of an interrupt, and of a kill of the kernel's group
            )
        self._control = ours
        self._answers = relay_program.watch(ours.fileno())
        self._activity = relay_program.watch(self._pipe, ours.fileno())  # in the order that text passes them
        self._waiting = self._stalled = False

    def _ask(self) -> bool:
        if self._stalled and not self._answers.poll(0):
            return True
        self._question = self._question % 255 + 1  # so that a late answer to an earlier one does not count
        question = bytes([self._question])
        self._waiting = True
        with contextlib.suppress(OSError):
            self._control.send(question, getattr(socket, "MSG_NOSIGNAL", 0) | socket.MSG_DONTWAIT)
        return self._hear(question)

    def _hear(self, answer: bytes | None) -> bool:
        """Waits for this answer. False if the relay hung up instead. One that is stuck is waited for only once."""
        while self._answers.poll(0 if self._stalled else _PATIENCE_MS):
            try:
                heard = self._control.recv(1)
            except OSError:
                heard = b""
            if not heard:
                return False
            self._stalled = False
            if heard == answer:
                self._waiting = False
                return True
        self._stalled = True
        return True

    def _give_back(self) -> None:
        with contextlib.suppress(OSError):
            if os.path.sameopenfile(2, self._writer):
                os.dup2(self._previous, 2)
