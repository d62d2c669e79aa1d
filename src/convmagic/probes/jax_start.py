"""Notices the cell in which JAX's backend starts."""

import logging
import os
import sys

_BRIDGE = "jax._src.xla_bridge"


def frameworks_started() -> tuple[str, ...]:
    """The parts that `settings.read_by` knows. A JAX that keeps its backends somewhere else counts as started."""
    started: list[str] = [name for name in ("jax", "torch", "tensorflow") if name in sys.modules]
    if "jax" in started and getattr(sys.modules.get(_BRIDGE), "_backends", True):
        started.append("jax's backend")
    if (cuda := getattr(sys.modules.get("torch"), "cuda", None)) and cuda.is_initialized():
        started.append("torch.cuda")
    return tuple(started)


class JaxStart:
    def __init__(self) -> None:
        self.env: dict[str, str] | None = None
        self.log = ""
        self._seen = self.missed = self._has_started()
        logging.getLogger(_BRIDGE).addFilter(self._note)

    def close(self) -> None:
        logging.getLogger(_BRIDGE).removeFilter(self._note)

    def just_happened(self) -> bool:
        if self._seen or not self._has_started():
            return False
        self._seen, self.env = True, dict(os.environ)
        return True

    def _has_started(self) -> bool:
        return bool(getattr(sys.modules.get(_BRIDGE), "_backends", None))

    def _note(self, record: logging.LogRecord) -> bool:
        """A plugin's failure is only logged. As a filter, this changes nothing about where the record goes."""
        if record.levelno >= logging.WARNING and len(self.log) < 100_000:
            self.log += logging.Formatter().format(record) + "\n"
        return True
