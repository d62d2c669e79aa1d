"""Weighing variables from another thread."""

import sys

import jax
import numpy as np
import pytest

from convmagic.probes import arrays
from convmagic.probes.attempts import in_thread
from convmagic.watching.host import Host

pytestmark = pytest.mark.each_python


@pytest.fixture
def weigh(monkeypatch):
    """The CPU's arrays count as the GPU's, and nothing may ask whether one is ready."""
    monkeypatch.setattr(arrays, "_jax_bytes", lambda array, gpu: array.nbytes)
    monkeypatch.setattr(arrays, "_has_failed", lambda array: pytest.fail("it waited for an array"))
    monkeypatch.setattr(arrays, "_TIME_LIMIT", 60)
    return lambda names: in_thread(lambda: arrays.sizes(Host(names), 0), 60)


def array(size):
    return jax.device_put(np.ones(size, "u1"))


def test_a_long_list_is_estimated_and_what_its_items_share_counts_once(weigh):
    shared = array(10**6)
    names = {
        "mixed": [item for _ in range(1500) for item in (array(1000), "a label")],
        "records": [{"out": array(1000), "batch": shared} for _ in range(1000)],
    }
    found = weigh(names | {"alias": names["mixed"]}).result()
    assert (found["mixed"], found["records"], found["alias"]) == pytest.approx((1.5e6, 2e6, 0), rel=0.01)


def test_one_that_takes_too_long_is_unknown(weigh, monkeypatch):
    monkeypatch.setattr(arrays, "_TIME_LIMIT", -1)
    assert weigh({"kept": [array(8), array(8)]}).result()["kept"] is None


def test_a_running_function_keeps_its_locals(weigh):
    names = {"array": array, "weigh": weigh, "sys": sys}
    exec(
        "def train():\n    kept = [array(64)]\n    config = locals()\n    found = weigh(globals()).result()\n"
        "    return found['kept in train()'], 'kept' in config\n"
        "def profiled(profile):\n    kept = [array(64)]\n    sys.setprofile(profile); len(kept); sys.setprofile(None)\n"
        "    return len(kept)",
        names,
    )
    assert names["train"]() == (64, True)
    assert names["profiled"](lambda frame, event, arg: weigh(names)) == 1
