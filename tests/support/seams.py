"""What kernel tests need of convmagic's insides, by name. When the source moves, only this and fake_gpu follow.

Most of these run inside a kernel, so nothing is imported before it is needed.
"""

import json
import pkgutil
import signal
import threading
from dataclasses import replace

# part -> the function that does it, as its caller finds it
_PARTS = {
    "diagnosis": "convmagic.diagnosis:diagnose",
    "saved card": "convmagic.notebook.front_end:saved_card",
    "live card": "convmagic.notebook.front_end:FrontEnd._open_card",
    "log view": "convmagic.views.card:xla_output",
    "log splitter": "convmagic.logs.records:RecordSplitter.feed",
    "gpu reading": "convmagic.probes.gpus:read_gpus",
    "guard": "convmagic.probes.compilation:begin",
}
SABOTAGED_LAYERS = {"probes", "diagnosis", "views"}


def _extension():
    from IPython import get_ipython

    return get_ipython()._convmagic


def _place(part):
    module, _, path = _PARTS[part].partition(":")
    owner, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{owner}")
    return owner, name, getattr(owner, name)


# Faults


def break_part(part):
    owner, name, _ = _place(part)
    setattr(owner, name, None)


def interrupt_in(part):
    """The main thread's next use of the part gets a SIGINT. Returns a function that says whether it came."""
    owner, name, real = _place(part)

    def interrupted(*args, **kwargs):
        if threading.current_thread() is threading.main_thread():
            setattr(owner, name, real)
            signal.raise_signal(signal.SIGINT)
        return real(*args, **kwargs)

    setattr(owner, name, interrupted)
    return lambda: getattr(owner, name) is real


class Saboteur:
    """Lists the functions of SABOTAGED_LAYERS that are called, and makes any one of them raise."""

    def __init__(self):
        self._called = {}

    def note(self, frame, event, _):
        """For `sys.setprofile`."""
        package, _, module = frame.f_globals.get("__name__", "").partition(".")
        if event == "call" and package == "convmagic" and module.partition(".")[0] in SABOTAGED_LAYERS:
            function = frame.f_globals.get(frame.f_code.co_name)
            if getattr(function, "__code__", None) is frame.f_code and not function.__closure__:
                self._called[f"{module}.{function.__name__}"] = (function, function.__code__)

    def victims(self):
        return list(self._called)

    def strike(self, victim):
        def broken(*args, **kwargs):
            raise ZeroDivisionError("sabotage")

        for name, (function, code) in self._called.items():
            function.__code__ = broken.__code__ if name == victim else code


def half_upgrade(package):
    """The copy in that folder still imports, but no longer loads as an extension."""
    module = package / "notebook/extension.py"
    assert module.exists()
    module.write_text("raise RuntimeError('half upgraded')")


# XLA's log


def hold_log():
    """Until `release_log`, only the main thread can read the log, and the thread that follows it cannot."""
    _extension()._outputs.log._file.lock.acquire()


def release_log():
    _extension()._outputs.log._file.lock.release()


def show_log_between_the_twins():
    """At the next failure, XLA's log shows after the saved card and before the live one."""
    owner, name, real = _place("live card")

    def after_the_log(*args, **kwargs):
        setattr(owner, name, real)
        _extension()._outputs.log.flush()
        release_log()
        return real(*args, **kwargs)

    setattr(owner, name, after_the_log)
    hold_log()


def relays_of(pid):
    """The processes that carry that kernel's descriptor 2."""
    import psutil

    commands = ((process, process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"]))
    return [process for process, words in commands if str(pid) in words[4:5] and words[3].endswith("relay_program.py")]


# Fixes and restarts


def restart(**env):
    """Asks for a restart as a fix does, with no failure before it, and prints "tone: headline"."""
    session = _extension().session
    status = session.restart.prepare(session.board, session.board.latest(), entries=(), expected_env=env)
    print(f"{status.tone}: {status.headline}")


def import_what_a_restart_needs():
    return _extension().session is not None


def fixes_applied():
    return [entry.fix for entry in _extension().session.history.entries]


# Readings and waits


def set_ram(available, total=2**40, own=0):
    from convmagic.model.evidence import HostMemory
    from convmagic.probes import system

    system.read_host = lambda: HostMemory(total, available, own)


def limit_trial(seconds):
    from convmagic.probes import trial

    trial.TIME_LIMIT = seconds


def count_any_work_as_long():
    from convmagic.notebook.rerun import running

    running._WORK_WORTH_SAVING = 0


def hurry_shutdown():
    from convmagic.notebook.restart import shutdown

    shutdown._THREAD_LIMIT, shutdown._HANDLER_LIMIT, shutdown._FINALISATION_LIMIT = 1, 3, 4


def hurry_live_memory(interval, lease):
    from convmagic.notebook import live_card

    live_card.INTERVAL, live_card.LEASE = interval, lease


def is_polling_memory():
    return any(thread.name == "convmagic-memory" for thread in threading.enumerate())


# Plans


def sizes_on_one_device(function, **arguments):
    """The account's peak, which XLA has not corrected."""
    from convmagic.steps import account, capture

    return account.account(capture.capture(function, capture.Arguments(arguments, {})).call.program).peak


# Views


def show_every_status():
    """On the live card."""
    from convmagic.model.fix import Status
    from convmagic.views.fixes import status_box

    tones = ("note", "working", "done", "refused")
    parts = {"can_undo": True, "keeping": "keep"}
    boxes = (status_box(Status(tone, f"A status: {tone}", ("Details.",), "import os", **parts)) for tone in tones)
    [*_extension().session.board][-1].card.widget.status = "".join(boxes)


def rare_views(log):
    """After a call's check: a card with each state of a check, an undiagnosed one, the quiet line and the log."""
    from IPython.display import HTML

    import convmagic
    from convmagic.model.report import Check, Finding
    from convmagic.views.card import one_line, xla_output

    checks = tuple(Check("A check", state, state) for state in ("passed", "failed", "skipped", "running"))
    return (
        replace(convmagic.last_report(), findings=(), all_clear="All is well.", checks=checks),
        replace(convmagic.explain(""), findings=(Finding(None, "No cause fits."),), notes=("A note.",)),
        HTML(one_line(convmagic.explain(log))),
        HTML(xla_output(log)),
    )


# On a real GPU


def recording():
    """The last report, as the files in tests/recorded hold one."""
    import convmagic
    from convmagic.model import stored

    report = convmagic.last_report()
    return json.dumps({"log": report.log, "evidence": stored.to_json(report.evidence)})


def cuda_readings():
    """(the visible GPUs' UUIDs, whether the first has a context)"""
    from convmagic.probes import cuda

    return cuda.uuids(), cuda.has_context(0)


def pool_reading():
    from convmagic.probes import gpus

    return vars(gpus.read_gpus()[0].pool)


def skip_cudnn_trial():
    """The guard cannot ask cuDNN first, so a conv with no room kills the kernel."""
    from convmagic.probes import cuda

    cuda.cudnn_can_start = lambda ordinal: None
