"""Python imports this at its start, since `convmagic run` puts this folder on PYTHONPATH.

It runs in any Python that the program starts, however old, and does nothing until a framework is imported.
"""

import os
import sys
from importlib.machinery import PathFinder

_HERE = os.path.dirname(os.path.abspath(__file__))
_FRAMEWORKS = ("jax", "torch", "tensorflow")
_DEPENDENCIES = "attr attrs cattrs exceptiongroup markupsafe packaging psutil pynvml typing_extensions"


class _Finder:
    """In another environment, it lends convmagic and what that lacks for it, and never a framework."""

    has_started = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> "object":
        if name == "convmagic":
            return PathFinder.find_spec(name, [os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))])
        if self.has_started and name in _DEPENDENCIES.split() and not PathFinder.find_spec(name):
            return PathFinder.find_spec(name, os.environ.get("CONVMAGIC_RUN_PATH", "").split(os.pathsep))
        if name in _FRAMEWORKS and not self.has_started:
            self.has_started = True
            try:
                from convmagic.programs import inside

                inside.ProgramHost(_FOLDER)
            except Exception as error:
                if os.path.isdir(_FOLDER):  # else the run has ended, and left this process behind
                    sys.stderr.write("convmagic cannot watch this process: " + repr(error) + "\n")
        return None


_FOLDER = os.environ.get("CONVMAGIC_RUN", "")
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
if _FOLDER and sys.version_info >= (3, 10):
    sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]

_own = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")  # the one that this has hidden
except ImportError as missing:
    if getattr(missing, "name", None) not in ("sitecustomize", None):
        raise
finally:
    sys.modules.setdefault("sitecustomize", _own)
