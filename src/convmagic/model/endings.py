"""How a job in a log ended, whether or not the table of messages knows its words."""

import re
from dataclasses import dataclass
from typing import Literal

# "stop" is a signal that asks a job to end. A "complaint" is a log's last line, with no exception's name.
How = Literal["exception", "crash", "kill", "stop", "fallback", "complaint"]
# What follows a log's last trouble: any more work, or enough to show that the job got over it.
Sequel = Literal["went on", "recovered"]
_FRAMEWORKS = ("jax", "jaxlib", "torch", "tensorflow", "keras", "numpy", "flax", "equinox", "haiku", "optax", "absl")
_MAKERS = ("zeros", "ones", "full", "empty", "array", "asarray", "device_put", "stack", "concatenate", "tile")


@dataclass(frozen=True)
class Frame:
    file: str  # from its package on, or else only its name
    function: str

    @property
    def is_frameworks(self) -> bool:
        return self.file.partition("/")[0] in _FRAMEWORKS or self.file.startswith("<")

    def __str__(self) -> str:
        return self.file if self.function.startswith("<") else f"{self.function} in {self.file}"


@dataclass(frozen=True)
class Ending:
    line: str
    frames: tuple[Frame, ...] = ()  # the last few, innermost last
    how: How = "exception"

    @property
    def asker(self) -> Frame | None:
        """The frame that asked the framework for the work: the innermost one outside it."""
        return next((frame for frame in reversed(self.frames) if not frame.is_frameworks), None)

    @property
    def script(self) -> str | None:
        first = self.frames[0] if self.frames else None
        return (
            first.file if first and first.function == "<module>" and re.fullmatch(r"[\w.-]+\.py", first.file) else None
        )

    @property
    def is_jaxs(self) -> bool:
        return bool(self.frames) and self.frames[-1].file.startswith(("jax/", "jaxlib/"))

    @property
    def is_in_a_library(self) -> bool:
        """Whether an installed package, and not JAX, was the last to call JAX or to import from it."""
        callers = [frame.file for frame in self.frames if not frame.file.startswith(("jax/", "<"))]
        return bool(callers) and "/" in callers[-1]

    @property
    def is_in_jaxs_loading(self) -> bool:
        """Whether it failed as JAX loaded its compiled parts, where none of the user's values plays a part."""
        in_packages = [frame.file for frame in self.frames if "/" in frame.file]  # not in Python's own modules
        return bool(in_packages) and in_packages[-1].startswith(("jax/_src/lib/", "jax_plugins/"))

    @property
    def makes_an_array(self) -> bool:
        """Whether the failed call only makes or copies an array, as `jnp.zeros` does."""
        inside = self.frames[self.frames.index(self.asker) + 1 :] if self.asker else ()
        return bool(inside) and inside[0].function.removesuffix("_like") in _MAKERS
