"""The program's process: its signals, and a copy of its standard error."""

import contextlib
import ctypes
import fcntl
import os
import select
import shutil
import signal
import stat
import sys
import threading
import time
from typing import NoReturn

from convmagic.programs import Folder

_FORWARDED = {getattr(signal, f"SIG{name}") for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM")}
_HEARD = {*_FORWARDED, signal.SIGCHLD, signal.SIGURG}  # the last says that a check has its plan
_MOST_LOG = 2**23
_CATCH_UP = 0
_PARENT_DEATH_SIGNAL = 1  # of Linux's prctl


class Child:
    """A terminal or a file stays the program's standard error, and a file is read back. A pipe is passed on."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self.log, self.log_start = folder, folder.file("log"), 0
        self._piped: list[int] = []
        with contextlib.suppress(OSError):  # a stream may be closed
            status = os.fstat(2)
            if stat.S_ISREG(status.st_mode):
                self.log, self.log_start = os.path.realpath("/dev/fd/2"), status.st_size
            elif stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
                self._piped = [2]
                self._piped += [1] * os.path.sameopenfile(1, 2)  # or their order would be lost
        self.status = self.peak = 0
        self.was_told_to_stop = False
        self.ram: list[tuple[float, int]] = []  # (seconds, bytes)

    def start(self, command: list[str], env: dict[str, str]) -> None:
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HEARD)
        signal.signal(signal.SIGCHLD, lambda *_: None)  # on macOS, one that is ignored cannot be waited for
        self._kills_before = _kills_for_ram()
        (reader, writer), (questions, self._ask), (self._hear, answers) = os.pipe(), os.pipe(), os.pipe()
        if os.fork() == 0:
            for descriptor in (writer, self._ask, self._hear):
                os.close(descriptor)
            _accompany(self._folder, reader, questions, answers)
        parent = os.getpid()
        self.pid = os.fork()
        if self.pid == 0:
            self._become(command, env, writer, parent)
        for descriptor in (reader, writer, questions, answers):
            os.close(descriptor)

    def _become(self, command: list[str], env: dict[str, str], writer: int, parent: int) -> NoReturn:
        try:
            if sys.platform == "linux":  # a SIGKILL cannot be forwarded
                ctypes.CDLL(None).prctl(_PARENT_DEATH_SIGNAL, signal.SIGKILL)
            for descriptor in self._piped:
                os.dup2(writer, descriptor)
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
            if os.getppid() == parent:
                os.execvpe(command[0], command, env)
        except OSError as error:
            os.write(2, os.fsencode(f"convmagic run: {command[0]}: {error.strerror}\n"))
        finally:
            os._exit(126)

    def wait(self, samples_ram: bool) -> int:
        """Returns its exit status, or minus its signal."""
        if samples_ram:
            threading.Thread(target=self._sample_ram, daemon=True).start()
        while not (ended := os.wait4(self.pid, os.WNOHANG))[0]:
            number = signal.sigwait(_HEARD)
            if number == signal.SIGURG and self._folder.read("check"):
                self._kill()
            elif number in _FORWARDED:
                self.was_told_to_stop |= number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
                if not self._helper_says(number):
                    os.kill(self.pid, number)
        self._helper_says(_CATCH_UP)
        self.status = os.waitstatus_to_exitcode(ended[1])
        self.peak = ended[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        for number in signal.sigpending() & _FORWARDED:  # which came with its end
            signal.sigwait([number])
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        return self.status

    @property
    def kills_for_ram(self) -> int | None:
        """How many processes Linux has killed for lack of RAM since the start, on the whole machine."""
        now = _kills_for_ram()
        return None if now is None or self._kills_before is None else now - self._kills_before

    def _helper_says(self, question: int) -> bool:
        with contextlib.suppress(OSError):
            os.write(self._ask, bytes([question]))
            return os.read(self._hear, 1) == b"\1"
        return False

    def _kill(self) -> None:
        """Ends the program with SIGKILL, since a `finally` might save untrained weights over good ones."""
        import psutil

        for process in [root := psutil.Process(self.pid), *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _sample_ram(self) -> None:
        import psutil

        began = time.monotonic()
        with contextlib.suppress(psutil.Error):
            while (root := psutil.Process(self.pid)).status() != psutil.STATUS_ZOMBIE:
                with contextlib.suppress(psutil.Error):
                    # Forked workers share most of their pages, so a sum would mislead.
                    used = max(process.memory_info().rss for process in (root, *root.children(recursive=True)))
                    self.ram += [(time.monotonic() - began, used)] * bool(used)  # 0 once it is ending
                time.sleep(min(max((time.monotonic() - began) / 100, 0.05), 5))


def _accompany(folder: Folder, pipe: int, questions: int, answers: int) -> NoReturn:
    """Passes the pipe on for as long as anyone writes to it, also after the program's end.

    It also answers whether a signal came to it too. Then that went to the whole group, as Ctrl-C does, and the
    program must not get it a second time.
    """
    try:
        has_ended, watched = False, {pipe, questions}
        log = os.open(folder.file("log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        output = fcntl.fcntl(2, fcntl.F_DUPFD_CLOEXEC, 3)
        for descriptor in (0, 1, 2):  # a reader waits for every copy of its pipe to close
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)

        def pass_on() -> None:
            if not (data := os.read(pipe, 2**20)) or not _write(output, data):
                watched.remove(pipe)
                os.close(pipe)
                os.close(output)
            with contextlib.suppress(OSError):  # a full disk costs only the explanation
                if os.fstat(log).st_size > _MOST_LOG:
                    os.ftruncate(log, 0)
                os.write(log, data)

        while watched:
            ready = select.select(watched, [], [])[0]
            if pipe in ready:
                pass_on()
            if questions not in ready:
                continue
            if not (question := os.read(questions, 1)):
                watched.remove(questions)
            elif question[0] == _CATCH_UP:
                has_ended = True
                if pipe in watched and select.select([pipe], [], [], 0)[0]:
                    pass_on()
                _write(answers, b"\0")
            else:
                time.sleep(0.05)  # a scheduler signals one process after another
                came = question[0] in signal.sigpending()
                _write(answers, bytes([came and bool(signal.sigwait([question[0]]))]))
        if not has_ended:  # the launcher was killed
            shutil.rmtree(folder.path, ignore_errors=True)
    finally:
        os._exit(0)


def _write(descriptor: int, data: bytes) -> bool:
    """Writes all of it. Returns False once nobody reads."""
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
        except OSError:
            return False
    return True


def _kills_for_ram() -> int | None:
    with contextlib.suppress(OSError), open("/proc/vmstat") as file:
        return next((int(line.split()[1]) for line in file if line.startswith("oom_kill ")), None)
    return None
