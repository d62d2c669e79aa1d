"""The one request of google.colab that convmagic makes. The test writes the page into `page.json`."""

import json
import sys
from pathlib import Path
from types import ModuleType


def install():
    def blocking_request(request_type, request="", timeout_sec=5, parent=None):
        assert request_type == "get_ipynb"
        return {"ipynb": json.loads(page.read_text())} if page.exists() else None  # None is its time-out

    page = Path("page.json").absolute()
    for name in ("google.colab", "google.colab._message"):
        sys.modules[name] = ModuleType(name)
    sys.modules["google.colab"].output = None  # JAX imports it
    sys.modules["google.colab._message"].blocking_request = blocking_request
