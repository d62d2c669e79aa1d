"""What a notebook and a program both start: the hooks in JAX, the guard of convs, and the history of memory."""

import sys
from functools import cached_property
from typing import TYPE_CHECKING, Any

from convmagic.probes.jax_private import CompileWatch
from convmagic.watching.host import Host
from convmagic.watching.sampler import Sampler

if TYPE_CHECKING:
    from convmagic.watching.conv_guard import ConvGuard


class WatchedHost(Host):
    saw_jax_start = True

    def start_watching(self) -> None:
        self.sampler, self._compilations = Sampler(self), CompileWatch(self._before_compiling, self._hook_into_jax)

    def stop_watching(self) -> None:
        self._compilations.close()
        self.sampler.close()
        if hooks := sys.modules.get("convmagic.steps.hooks"):
            hooks.watch(self, False)

    def _hook_into_jax(self) -> bool:
        if "jax" not in sys.modules:
            return False
        try:
            from convmagic.steps import hooks  # only with JAX, which keeps a millisecond out of loading
        except Exception:  # convmagic was removed or upgraded, and JAX must import all the same
            return True
        hooks.watch(self, True)
        return hooks.install()

    def save_for_a_crash(self, readings: dict[str, Any] | None) -> None:
        """Saves the readings, which are Evidence as JSON data, where they outlive a crash. None erases them."""

    @cached_property
    def conv_guard(self) -> "ConvGuard":
        from convmagic.watching.conv_guard import ConvGuard

        return ConvGuard(self, saw_jax_start=self.saw_jax_start)

    def _before_compiling(self) -> None:
        try:
            guard = self.conv_guard
        except Exception:  # as when convmagic was removed or upgraded under a running process
            return
        guard.before_compiling(self.save_for_a_crash)
