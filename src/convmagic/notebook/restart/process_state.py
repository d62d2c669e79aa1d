"""Resets what a process keeps through `exec`. Runs as a script between the two kernels, so it imports no package."""

import contextlib
import json
import os
import signal
import sys
from typing import Any


def of_thread(thread_id: int) -> dict[str, Any]:
    """What Linux keeps for each thread, as JSON."""
    return {
        "blocked": _signals(f"self/task/{thread_id}", "SigBlk"),
        "cpus": list(os.sched_getaffinity(thread_id)),
        "niceness": os.getpriority(os.PRIO_PROCESS, thread_id),
        "policy": os.sched_getscheduler(thread_id),
        "priority": os.sched_getparam(thread_id).sched_priority,
    }


def cancel_timers() -> None:
    for timer in (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF):
        signal.setitimer(timer, 0)


def _reset(thread: dict[str, Any], server: int) -> None:
    steps = (
        cancel_timers,
        lambda: _reset_signals(ignored=_signals(server, "SigIgn")),
        lambda: signal.pthread_sigmask(signal.SIG_SETMASK, thread["blocked"]),
        _close_descriptors,
        lambda: os.umask(int(_status(server, "Umask"), 8)),
        lambda: os.sched_setaffinity(0, thread["cpus"]),
        lambda: os.sched_setscheduler(0, thread["policy"], os.sched_param(thread["priority"])),
        lambda: os.setpriority(os.PRIO_PROCESS, 0, thread["niceness"]),
        lambda: _lower_limits(server),
    )
    for step in steps:
        with contextlib.suppress(Exception):  # a kernel that inherits too much is better than none
            step()


def _close_descriptors() -> None:
    """Closes all but the hand-over's. An open descriptor of the driver would keep its GPU memory."""
    handover = int(os.environ.get("CONVMAGIC_HANDOVER", "2").rpartition(":")[2])
    os.closerange(3, handover)
    os.closerange(handover + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)


def _reset_signals(ignored: list[int]) -> None:
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_IGN)  # drops it if it is pending
        if number not in (*ignored, signal.SIGINT):  # an interrupt would kill a kernel that is starting
            signal.signal(number, signal.SIG_DFL)


def _lower_limits(server: int) -> None:
    """Resets the soft limits that exceed the server's. It keeps any that a launcher seems to have set."""
    import resource  # Windows has none

    for kind in {kind for name, kind in vars(resource).items() if name.startswith("RLIMIT_")} - {resource.RLIMIT_STACK}:
        (soft, hard), (servers_soft, servers_hard) = resource.getrlimit(kind), resource.prlimit(server, kind)
        if hard == servers_hard and (soft == resource.RLIM_INFINITY or 0 <= servers_soft < soft):
            resource.setrlimit(kind, (servers_soft, hard))


def _signals(process: int | str, field: str) -> list[int]:
    mask = int(_status(process, field), 16)
    return [number for number in signal.valid_signals() if mask >> (number - 1) & 1]


def _status(process: int | str, field: str) -> str:
    with open(f"/proc/{process}/status", errors="replace") as lines:
        return next(line.split()[1] for line in lines if line.startswith(f"{field}:"))


if __name__ == "__main__":
    pid, folder, thread, *command = sys.argv[1:]
    if int(pid) == os.getpid():  # a fork made during the shutdown must not become a second kernel
        _reset(json.loads(thread), os.getppid())
        os.chdir(folder)
        os.execv(command[0], command)
