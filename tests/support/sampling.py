"""Drives the thread that samples memory, inside a kernel, so that no test depends on the machine's speed."""

import threading
import time
from types import SimpleNamespace

from IPython import get_ipython

from convmagic.watching import sampler

_now = 0.0
_ticking = False


def _sampler():
    return get_ipython()._convmagic.sampler


def stop_clock():
    """From now on time passes, and the thread samples, only in `tick`. Else the history would vary between runs."""
    global _now
    may_have_started = sampler._may_have_started
    with _sampler()._sampling:
        _now = time.monotonic()
        sampler.time = SimpleNamespace(monotonic=lambda: _now, thread_time=time.thread_time)
        sampler._SHORTEST_GAP = 0
        sampler._may_have_started = lambda: _ticking and may_have_started()


def tick(seconds=0.5):
    """Returns once the thread has taken a sample at the new time, and shown any warning."""
    global _now, _ticking
    _now += seconds
    _ticking = True
    for _ in range(2):  # the thread shows a warning between one sample and the next
        count = _newest()
        while _newest() is count:
            _sampler()._wake.set()
            time.sleep(0.001)
    with _sampler()._sampling:
        _ticking = False


def sample_freely():
    """The thread samples whenever it wakes, as it does for a user."""
    global _ticking
    _ticking = True


def _newest():
    return getattr(_sampler()._host.memory, "histories", None) or None


def sample_here():
    """The thread's work, for a benchmark."""
    global _now
    _now += sampler.INTERVAL
    _sampler()._sample()


def is_sampling():
    return any(thread.name == "convmagic-history" for thread in threading.enumerate())


def watch():
    """What `%convcheck --watch` shows: (its summary, its holders, the newest bytes in use)."""
    from convmagic.watching import gathering

    report = gathering.watch_report(get_ipython()._convmagic)
    assert (report.evidence.origin, report.findings) == ("watch", ())
    history = gathering.current_history(get_ipython()._convmagic, report.evidence)
    return report.summary, [holder.name for holder in report.evidence.holders], history and history.samples[-1].low


def at_failure():
    """The last report's history, as (time, in use, others), after a round trip through JSON."""
    import json

    import convmagic
    from convmagic.model import stored

    evidence = convmagic.last_report().evidence
    assert stored.from_json(type(evidence), json.loads(json.dumps(stored.to_json(evidence)))) == evidence
    return [(sample.time, sample.low, sample.others) for sample in evidence.history.samples]


def count_weighings():
    """Returns a list that gets an item each time the variables are walked."""
    from convmagic.probes import arrays

    real, calls = arrays.sizes, []
    arrays.sizes = lambda *args: calls.append(1) or real(*args)
    return calls
