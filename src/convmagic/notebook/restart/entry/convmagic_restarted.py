"""The IPython extension through which a restarted kernel finds convmagic, installed or not.

replacing.py puts this folder on PYTHONPATH, so it must hold nothing else. The kernel's paths end up as they began.
"""

import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

earlier_path: list[str] = []  # kept for the next restart, which may come before the notebook has added its folders


def load_ipython_extension(shell: Any) -> None:
    earlier_path[:] = json.loads(os.environ.pop("CONVMAGIC_EARLIER_PATH"))
    folder = os.path.dirname(__file__)
    if others := [entry for entry in os.environ.pop("PYTHONPATH").split(os.pathsep) if entry != folder]:
        os.environ["PYTHONPATH"] = os.pathsep.join(others)
    sys.path.remove(folder)

    # The old card is answered through anywidget, which may have come from a folder that the notebook added.
    sys.path[:0] = earlier_path
    try:
        if "convmagic" not in sys.modules:
            _import_package(Path(folder).parents[2])
        shell.extension_manager.load_extension("convmagic")
    finally:
        for entry in earlier_path:
            sys.path.remove(entry)


def _import_package(folder: Path) -> None:
    """Imports it by its folder. The notebook may have taken that off the path, or put another copy in front."""
    spec = importlib.util.spec_from_file_location("convmagic", folder / "__init__.py")
    assert spec is not None and spec.loader is not None
    package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    sys.modules["convmagic"] = package
