"""From a real failure to a trained model with one click, and again with the kept fix."""

import json
import time

import pytest
from support import fake_gpu
from support.kernel import widget_of
from support.results import save

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(200)]

TRAIN = fake_gpu.training_cell(more_steps=30)
START = """%load_ext convmagic
import jax, numpy as np
weights = jax.block_until_ready(jax.device_put(np.ones(2**28, "f4")))"""


def test_one_click(start_kernel, neighbour, tmp_path):
    (notebook := tmp_path / "train.ipynb").touch()
    env = {"CUDA_VISIBLE_DEVICES": "0", "JPY_SESSION_NAME": str(notebook)}
    kernel = start_kernel(load=False, **env)
    kernel.ok(START, cellId="0")
    time.sleep(4)  # so that the history has the time before the neighbour, and after
    neighbour(leave_mib=2)
    time.sleep(4)
    failed = kernel.run(TRAIN, cellId="1")
    report, widget = kernel.report(), widget_of(failed)
    save("one-click.json", kernel.seam("recording()"))
    assert report["cause"] == "headroom", report["findings"]
    kernel.tell(widget, type="watch", view="a", sight="on-screen")
    kernel.until(lambda: kernel.widgets[widget]["memory"])
    save("one-click-card.json", json.dumps([kernel.widgets[widget], failed.traceback]))

    clicked = time.monotonic()
    trained = kernel.rerun_as_a_page(widget, f"rerun:{report['fixes'][0]['id']}", [START, TRAIN])
    print(f"from the click to the end: {time.monotonic() - clicked:.1f} s", trained.stream("stdout"), sep="\n")
    widget = widget_of(trained)
    assert ("ms a step" in trained.stream("stdout"), "Cured" in kernel.widgets[widget]["status"]) == (True, True)
    assert kernel.value("jax.default_backend()") == "gpu"

    kernel.click(widget, "keep")
    kernel.manager.shutdown_kernel(now=True)
    kernel = start_kernel(load=False, **env)
    assert "as kept for this notebook" in kernel.ok("%load_ext convmagic").stream("stdout")
    assert "ms a step" in kernel.ok(TRAIN).stream("stdout")
