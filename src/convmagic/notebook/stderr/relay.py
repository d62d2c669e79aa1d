"""Makes standard error a pipe that a process of its own empties into a file, and follows that file.

A file alone loses text, since each `> /dev/stderr` truncates it. A pipe that a thread reads deadlocks, since XLA can
write more than it holds while keeping the GIL.
"""

import _thread
import codecs
import contextlib
import os
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable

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


_POLL_INTERVAL = 0.1
_CHUNK = 2**20
_KEPT_ON_DISK = 2**20


class StderrFile:
    """Follows the relay's file. It calls `on_text` with new text, and with "" at each poll that finds none."""

    def __init__(self, path: str, on_text: Callable[[str], None], server_log: int | None) -> None:
        self.lock = threading.RLock()
        self._on_text = on_text
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = self._released = 0
        self._pid = os.getpid()
        self._path = path
        self._closed = False
        self._reader = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            self._relay = Relay(path, server_log)
        except OSError:
            os.close(self._reader)
            raise
        # ipykernel 6 credits a threading.Thread's output to the cell that started it.
        _thread.start_new_thread(self._follow, ())

    @property
    def length(self) -> int:
        """The bytes that have been passed on so far."""
        return self._offset

    def drain(self) -> None:
        """Passes on what has been written so far."""
        if os.getpid() != self._pid:  # a forked child, which must not take the kernel's answers
            return
        with self.lock:
            if not self._closed:
                self._relay.catch_up()
                self._read()

    def check(self) -> None:
        """Raises OSError if standard error no longer comes here."""
        if self._relay.failure:
            raise self._relay.failure

    def close(self) -> None:
        """Gives descriptor 2 back. What children still write is forwarded to it."""
        if os.getpid() != self._pid:  # a forked child, whose copy of the lock may be held for good
            return
        with self.lock:
            if self._closed:
                return
            self._closed = True
            with contextlib.suppress(OSError):
                os.unlink(self._path)
            self._relay.hang_up()
            self._read()

    def _read(self) -> None:
        end = os.fstat(self._reader).st_size
        while self._offset < end and (data := os.pread(self._reader, _CHUNK, self._offset)):
            with contextlib.suppress(Exception):  # or the same text would come again at every poll
                self._on_text(self._decoder.decode(data))
            self._offset += len(data)  # only now: after an interrupt, a repeat is better than a loss
            relay_program.write(self._relay.server_log, data)
            if self._offset - self._released > 2 * _KEPT_ON_DISK:
                self._release_disk_space()

    def _follow(self) -> None:
        while not (self._closed or self._relay.failure):
            time.sleep(_POLL_INTERVAL)
            with self.lock, contextlib.suppress(Exception):
                offset = self._offset
                self.drain()
                if offset == self._offset and not self._closed:
                    self._on_text("")
        with self.lock:  # until close() has finished
            failed = self._relay.failure
        if failed:
            self._relay.stand_in()
        with self.lock:
            self._relay.release()
            os.close(self._reader)

    def _release_disk_space(self) -> None:
        """Frees what has been read by punching a hole in the file. Truncating would race with the writers."""
        import mmap

        end = (self._offset - _KEPT_ON_DISK) // _CHUNK * _CHUNK
        with (
            contextlib.suppress(AttributeError, OSError, ValueError),
            mmap.mmap(self._reader, end - self._released, offset=self._released) as region,
        ):
            region.madvise(mmap.MADV_REMOVE)
        self._released = end
