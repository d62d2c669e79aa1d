"""Has descriptor 2 relayed to a file, and follows the file."""

import _thread
import codecs
import contextlib
import os
import threading
import time
from collections.abc import Callable

from convmagic.notebook.stderr.relay import Relay
from convmagic.notebook.stderr.relay_program import write

_POLL_INTERVAL = 0.1
_CHUNK = 2**20
_KEPT_ON_DISK = 2**20


class StderrFile:
    """Calls `on_text` with new text, and with "" at each poll that finds none."""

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
            write(self._relay.server_log, data)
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
