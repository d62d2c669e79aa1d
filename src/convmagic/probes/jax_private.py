"""All of JAX's private names that convmagic uses. JAX is neither imported nor started from here."""

import importlib
import logging
import sys
from collections.abc import Callable
from typing import Any, cast

# name -> its module, and the first JAX that has it. tests/unit/test_jax_private.py fails when one goes.
NAMES = {
    "_backends": ("jax._src.xla_bridge", (0,)),  # the public jax.devices() would start them
    "ArrayImpl": ("jax._src.array", (0,)),
    "_cached_compilation": ("jax._src.interpreters.pxla", (0,)),
    "conv_general_dilated": ("jax._src.lax.convolution", (0,)),
    "cuda_versions": ("jax._src.lib", (0,)),
    "_scalar_listeners": ("jax._src.monitoring", (0, 7)),
    "register_scalar_listener": ("jax._src.monitoring", (0, 7)),
    # Where calls are stopped and fitted
    "_resolve_and_lower": ("jax._src.pjit", (0,)),
    "_pjit_call_impl_python": ("jax._src.pjit", (0,)),
    "ExecuteReplicated": ("jax._src.interpreters.pxla", (0,)),
    "config_ext": ("jax._src.config", (0, 7)),
    "jax_xla_profile_version": ("jax._src.config", (0,)),
    "PjitFunctionCache": ("jaxlib._jax", (0, 7)),
    "trace_to_jaxpr_dynamic": ("jax._src.interpreters.partial_eval", (0,)),
    "global_state": ("jax._src.distributed", (0,)),
    # For writing a program out again
    "current_name_stack": ("jax._src.source_info_util", (0,)),
    "user_context": ("jax._src.source_info_util", (0,)),
    "trace_state_clean": ("jax._src.core", (0,)),
    "unmapped_aval": ("jax._src.core", (0,)),
    "pvary": ("jax._src.core", (0, 7)),
    "_convert_element_type": ("jax._src.lax.lax", (0,)),
    "threefry2x32_p": ("jax.extend.random", (0,)),
}
# From JAX 0.8, a pmap is a jit.
_OLD_PMAP = {"lower_parallel_callable": ("jax._src.interpreters.pxla", (0,)), "ClosedJaxpr": ("jax._src.core", (0,))}
_COMPILATION = "/jax/core/compile/backend_compile_duration"


def module_of(name: str) -> str:
    return (NAMES | _OLD_PMAP)[name][0]


def find(name: str, default: Any = None) -> Any:
    """`default` if JAX is not imported, or lacks it."""
    return getattr(sys.modules.get(module_of(name)), name, default)


def get(name: str) -> Any:
    """Imports the name's module if need be, and raises if the name is gone. For code that runs only with JAX."""
    return getattr(sys.modules.get(NAMES[name][0]) or importlib.import_module(NAMES[name][0]), name)


def runtime_error(message: str) -> Exception:
    """An exception of the class that XLA raises, which JAX 0.4.30 has not yet made public."""
    jax = sys.modules["jax"]
    kind = getattr(jax.errors, "JaxRuntimeError", None) or jax.lib.xla_client.XlaRuntimeError
    return cast(Exception, kind(message))


def new_setting(name: str) -> Any:
    """A per-thread setting by which JAX keeps compiled calls apart, without tracing them anew."""
    if (module := find("config_ext")) is None:
        return None
    is_named = "name" in (module.Config.__init__.__doc__ or "").partition(")")[0]
    return module.Config(*[name] * is_named, None, include_in_jit_key=True)


def forget_dispatches() -> None:
    """Each jitted function's next call goes through Python again. Nothing is traced or compiled anew for that."""
    if cache := find("PjitFunctionCache"):
        cache.clear_all()
    if old_pmap := getattr(sys.modules.get(module_of("lower_parallel_callable")), "parallel_callable", None):
        old_pmap.cache_clear()


def frameworks_started() -> tuple[str, ...]:
    """The parts that `settings.read_by` knows. A JAX that keeps its backends somewhere else counts as started."""
    started: list[str] = [name for name in ("jax", "torch", "tensorflow") if name in sys.modules]
    if "jax" in started and find("_backends", True):
        started.append("jax's backend")
    if (cuda := getattr(sys.modules.get("torch"), "cuda", None)) and cuda.is_initialized():
        started.append("torch.cuda")
    return tuple(started)


class JaxStart:
    """Notices when JAX's backend has started."""

    def __init__(self) -> None:
        self.log = ""
        self._seen = self.missed = bool(find("_backends"))
        logging.getLogger(module_of("_backends")).addFilter(self._note)

    def close(self) -> None:
        logging.getLogger(module_of("_backends")).removeFilter(self._note)

    def just_happened(self) -> bool:
        if self._seen or not find("_backends"):
            return False
        self._seen = True
        return True

    def _note(self, record: logging.LogRecord) -> bool:
        """A plugin's failure is only logged. As a filter, this changes nothing about where the record goes."""
        if record.levelno >= logging.WARNING and len(self.log) < 100_000:
            self.log += logging.Formatter().format(record) + "\n"
        return True


class CompileWatch:
    """Hears each compilation begin. An exception from `callback` stops it.

    `hook_in` is called as JAX is imported, until it says that it has succeeded.
    """

    def __init__(self, callback: Callable[[], None], hook_in: Callable[[], bool]) -> None:
        self._hook_in, self._is_hooked = hook_in, False
        self._callback: Callable[[], None] | None = callback
        self._listening = False
        self._listen()
        if not self._is_hooked:  # the cell that imports JAX may also compile
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Finds nothing. JAX imports hundreds of its modules after the one that is needed here."""
        if name.startswith("jax."):
            self._listen()

    def close(self) -> None:
        self._callback = None
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        listeners = find("_scalar_listeners", [])
        if self._hear in listeners:
            listeners.remove(self._hear)

    def _listen(self) -> None:
        self._is_hooked = self._is_hooked or self._hook_in()
        register = find("register_scalar_listener")
        if register and not self._listening:
            self._listening = True
            register(self._hear)

    def _hear(self, event: str, *_: object, **__: object) -> None:
        if event == _COMPILATION and self._callback:
            self._callback()
