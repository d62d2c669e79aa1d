"""Points file descriptor 2 at a file and follows it.

A pipe would deadlock: XLA can write more than a pipe holds while it keeps the GIL from the reader.
"""

import _thread
import codecs
import contextlib
import fcntl
import mmap
import os
import tempfile
import threading
import time
from collections.abc import Callable

_POLL_INTERVAL = 0.1
_CHUNK = 2**20
_KEPT_ON_DISK = 2**20


class StderrFile:
    """Calls `on_text` with new text, and with "" at each poll that finds none."""

    def __init__(self, path: str, on_text: Callable[[str], None], server_log: int | None) -> None:
        self.lock = threading.RLock()
        self._on_text: Callable[[str], None] | None = on_text
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = self._released = 0
        self._pid = os.getpid()
        self._path = path

        with tempfile.TemporaryFile(dir=os.path.dirname(path)) as scratch:
            self._scratch = os.dup(scratch.fileno())
        self.check_room()
        writer = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o600)
        try:
            # Every copy of the descriptor shares this lock, so it tells whether anyone can still write.
            fcntl.flock(writer, fcntl.LOCK_SH)
            self._reader = os.open(self._path, os.O_RDWR)
            self._previous = os.dup(2)
            self._server_log = self._previous if server_log is None else server_log
            os.dup2(writer, 2)
        finally:
            os.close(writer)
        # ipykernel 6 credits a threading.Thread's output to the cell that started it.
        _thread.start_new_thread(self._follow, ())

    @property
    def length(self) -> int:
        """Of what has been passed on."""
        return self._offset

    def drain(self) -> None:
        """Passes on what has been written so far."""
        with self.lock:
            end = os.fstat(self._reader).st_size
            if end < self._offset:  # a child's `> /dev/stderr` truncated the file
                self._offset = self._released = 0
            while self._offset < end and (data := os.pread(self._reader, _CHUNK, self._offset)):
                if self._on_text:
                    with contextlib.suppress(Exception):  # or the same text would come again at every poll
                        self._on_text(self._decoder.decode(data))
                self._offset += len(data)  # only now: after an interrupt, a repeat is better than a loss
                with contextlib.suppress(OSError):
                    _write_all(self._server_log if self._on_text else self._previous, data)
                if self._offset - self._released > 2 * _KEPT_ON_DISK:
                    self._release_disk_space()

    def check_room(self) -> None:
        """Raises OSError if the disk is full, since every write to standard error would then fail."""
        os.ftruncate(self._scratch, 0)
        os.pwrite(self._scratch, b".", 0)

    def close(self) -> None:
        """Gives descriptor 2 back. What children still write to the file is forwarded to it."""
        if os.getpid() != self._pid:  # a forked child, whose copy of the lock may be held for good
            return
        with self.lock:
            if self._on_text is None:
                return
            if os.path.sameopenfile(2, self._reader):
                os.dup2(self._previous, 2)
            self.drain()
            self._on_text = None
            with contextlib.suppress(OSError):
                os.unlink(self._path)

    def _follow(self) -> None:
        finished = False
        while not finished:
            time.sleep(_POLL_INTERVAL)
            with self.lock, contextlib.suppress(Exception):
                finished = self._on_text is None and _has_no_writer(self._reader)
                offset = self._offset
                self.drain()
                if self._on_text and offset == self._offset:
                    self._on_text("")
        for descriptor in (self._reader, self._previous, self._scratch):
            os.close(descriptor)

    def _release_disk_space(self) -> None:
        """Punches a hole: truncating would race with the writers."""
        end = (self._offset - _KEPT_ON_DISK) // _CHUNK * _CHUNK
        with (
            contextlib.suppress(AttributeError, OSError, ValueError),
            mmap.mmap(self._reader, end - self._released, offset=self._released) as region,
        ):
            region.madvise(mmap.MADV_REMOVE)
        self._released = end


def _has_no_writer(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]
