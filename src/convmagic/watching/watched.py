"""What a notebook and a program both start: the hooks in JAX, the guard of convs, and the history of memory."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from convmagic.probes.jax_private import CompileWatch, JaxStart
from convmagic.steps import hooks
from convmagic.watching.host import Host
from convmagic.watching.sampler import Sampler

if TYPE_CHECKING:
    from convmagic.watching.conv_guard import ConvGuard


class WatchedHost(Host):
    def start_watching(self) -> None:
        self.jax_start, self.sampler = JaxStart(), Sampler(self)
        self._compilations = CompileWatch(self._before_compiling, hooks.install)
        hooks.watch(self, True)

    def stop_watching(self) -> None:
        hooks.watch(self, False)
        for part in (self._compilations, self.sampler, self.jax_start):
            part.close()

    def leave_behind(self, readings: dict[str, Any] | None) -> None:
        """Saves Evidence, as JSON data, where it outlives a crash. None takes it back."""

    @cached_property
    def conv_guard(self) -> "ConvGuard":
        from convmagic.watching.conv_guard import ConvGuard

        return ConvGuard(self, saw_jax_start=not self.jax_start.missed)

    def _before_compiling(self) -> None:
        try:
            guard = self.conv_guard
        except Exception:  # as when convmagic was removed or upgraded under a running process
            return
        guard.before_compiling(self.leave_behind)
