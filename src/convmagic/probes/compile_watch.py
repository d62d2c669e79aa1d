"""Hears each of JAX's compilations begin, without importing JAX."""

import sys
from collections.abc import Callable

_MONITORING = "jax._src.monitoring"
_COMPILATION = "/jax/core/compile/backend_compile_duration"


class CompileWatch:
    """An exception from `callback` stops the compilation."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback: Callable[[], None] | None = callback
        self._listening = False
        self._listen()
        if not self._listening:  # the cell that imports JAX may also compile
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Finds nothing. JAX imports hundreds of its modules after the one that is needed here."""
        if name.startswith("jax."):
            self._listen()

    def close(self) -> None:
        self._callback = None
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        listeners = getattr(sys.modules.get(_MONITORING), "_scalar_listeners", [])
        if self._hear in listeners:
            listeners.remove(self._hear)

    def _listen(self) -> None:
        register = getattr(sys.modules.get(_MONITORING), "register_scalar_listener", None)
        if register and not self._listening:
            self._listening = True
            register(self._hear)

    def _hear(self, event: str, *_: object, **__: object) -> None:
        if event == _COMPILATION and self._callback:
            self._callback()
