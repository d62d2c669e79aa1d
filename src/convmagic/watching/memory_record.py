"""Turns readings into a history for each framework and GPU. One thread adds to it, and any may read it."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Literal

from convmagic.model import settings
from convmagic.model.evidence import Evidence, Gpu
from convmagic.model.gpu_memory import gpu_memory
from convmagic.model.history import History, Sample
from convmagic.probes import frameworks, gpus
from convmagic.probes.attempts import attempt
from convmagic.watching.host import Host

Sampled = Literal["jax", "torch"]  # the frameworks whose memory can be read


class MemoryRecord:
    def __init__(self, clocks: Callable[[], tuple[float, float, int]]) -> None:
        """`clocks` gives a Sample's time, running and cells."""
        self._clocks = clocks
        self.histories: dict[tuple[Sampled, int], History] = {}
        self._peaks: dict[tuple[Sampled, int], int | None] = {}
        self._env: dict[str, str] | None = None  # that JAX started with

    def sample(self) -> list[History]:
        """Adds a sample to the history of each GPU in use, and returns those histories."""
        on_jax = attempt(frameworks.jax_pools) or {}
        if not on_jax and attempt(frameworks.torch_cuda) is None:
            return []
        if on_jax and self._env is None:
            self._env = settings.relevant(dict(os.environ))
        added = []
        for gpu in gpus.read_gpus(sizes_only=True):
            started: dict[Sampled, object] = {"jax": gpu.ordinal in on_jax, "torch": gpu.torch_reserved}
            for framework, has_started in started.items():
                if has_started or (framework, gpu.ordinal) in self.histories:
                    peak = _peak(framework, gpu)
                    added.append(self.up_to(framework, gpu, peak))
                    self._peaks[framework, gpu.ordinal] = peak
        self.histories = self.histories | {(history.framework, history.gpu): history for history in added}
        return added

    def up_to(self, framework: Sampled, gpu: Gpu, peak: int | None) -> History:
        """The history so far, and then this reading."""
        history = self.histories.get((framework, gpu.ordinal)) or History(framework, gpu.ordinal)
        evidence = Evidence(framework=framework, env=self._env or {}, jax_version=frameworks.jax_version())
        memory = gpu_memory(evidence, gpu)
        if memory.in_use is None or (memory.idle is None and gpu.pool is None):
            return history
        # A peak that has risen was reached between two samples, as a step's temporaries are.
        earlier_peak = self._peaks.get((framework, gpu.ordinal))
        high = peak if peak and earlier_peak is not None and peak > earlier_peak else 0
        time, running, cells = self._clocks()
        sample = Sample(
            round(time, 3),
            round(running, 3),
            cells,
            low=memory.in_use,
            high=max(high, memory.in_use),
            pool=None if memory.idle is None else memory.pool,
            others=memory.foreign if memory.is_attributed else None,
            limit=(memory.capacity if memory.usable and memory.free is not None else memory.cap) or None,
        )
        return replace(history, total=memory.usable).then(sample)


def history_up_to(host: Host, evidence: Evidence, ordinal: int) -> History | None:
    """That GPU's history, which ends with the evidence's own reading."""
    record, gpu = host.memory, next(gpu for gpu in evidence.gpus if gpu.ordinal == ordinal)
    if record is None or evidence.framework not in ("jax", "torch"):
        return None
    framework: Sampled = "jax" if evidence.framework == "jax" else "torch"
    history = record.up_to(framework, gpu, _peak(framework, gpu))
    return history if history.samples else None


def fullest_history(host: Host, readings: Iterable[Gpu] = ()) -> History | None:
    """The history with the most memory in use of late. It ends with its GPU's reading, if that is given."""
    record = host.memory
    histories = [history for history in record.histories.values() if history.samples] if record else []
    history = max(histories, key=lambda history: max(s.high for s in history.samples[-20:]), default=None)
    gpu = next((gpu for gpu in readings if history and gpu.ordinal == history.gpu), None)
    return record.up_to(history.framework, gpu, None) if record and history and gpu else history


def _peak(framework: Sampled, gpu: Gpu) -> int | None:
    if framework == "torch":
        return attempt(frameworks.torch_peak, gpu.ordinal)
    return gpu.pool.peak if gpu.pool else None
