"""The less common failures, each provoked on a real GPU in a real kernel, and its first fix."""

import re

import pytest
from support import fake_gpu
from support.gpu_cells import PRELUDE, TRAIN, assert_training_convs

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]

FILL_CACHE = """\
import torch
cache = torch.empty(torch.cuda.mem_get_info()[0] - {} * 2**20, dtype=torch.uint8, device="cuda")
del cache
"""


def test_no_context(scenario, neighbour):
    process = neighbour(leave_mib=300)
    scenario.start()
    report = scenario.fails(TRAIN, "gpu-contention")
    assert report["fixes"][0]["lines"] == f"kill {process.pid}"
    assert "restart the kernel" in report["fixes"][0]["change"]
    process.communicate()
    scenario.start()
    scenario.runs_at_full_speed()


def test_torch_cache(scenario):
    scenario.start().ok(FILL_CACHE.format(100))
    report = scenario.fails(TRAIN, "gpu-contention")
    assert_training_convs(report)
    assert "restart the kernel" in report["fixes"][0]["change"]
    scenario.start().ok(f"{FILL_CACHE.format(100)}\n{report['fixes'][0]['lines']}")
    scenario.runs_at_full_speed()


def test_torch_cache_in_place(scenario):
    kernel = scenario.start(XLA_PYTHON_CLIENT_PREALLOCATE="false")
    kernel.ok(FILL_CACHE.format(40))
    cell = "import jax; from jax.numpy import ones\n"
    cell += "jax.lax.conv(ones((1, 1, 28, 28)), ones((2, 1, 3, 3)), (1, 1), 'SAME').block_until_ready();"
    report = scenario.fails(cell, "gpu-contention")
    assert report["convs"][0]["operands"] == ["f32[1,1,28,28]", "f32[2,1,3,3]"]
    assert "PyTorch gave back" in kernel.ok(f"%convcheck --fix {report['fixes'][0]['id']}").stream("stdout")
    kernel.ok(cell, 20)
    scenario.runs_at_full_speed()


def test_batch_from_the_host(scenario, usable):
    """The result alone fits the pool, and the batch that did not fit beside it is gone when the pool is read."""
    kernel = scenario.start(XLA_PYTHON_CLIENT_MEM_FRACTION=f"{4 * 2**30 / usable:.6f}")
    cell = "import jax, numpy as np\ntile = jax.jit(lambda x: jax.numpy.tile(x, 40))\n"
    cell += "tile(np.ones(101 * 2**18, 'f4')).block_until_ready();"
    report = scenario.fails(cell, "pool-too-small")
    kernel.fix(report["fixes"][0]["id"])
    kernel.ok(cell)
    scenario.runs_at_full_speed()


def test_too_big(scenario, usable):
    kernel = scenario.start()
    batch = int(usable * 1.3) // (512 * 512 * 512 * 4)
    cell = (fake_gpu.RECORDED / "too-big-flax/cell.py").read_text()
    report = scenario.fails(cell.replace("357", str(batch)), "out-of-memory")
    conv = report["convs"][0]
    assert (conv["layer"], conv["failed"], conv["source"]["line"]) == ("Net/Block_2/Conv_0", True, 15)
    assert conv["operands"] == [f"f32[{batch},512,512,32]", "f32[3,3,32,512]"]
    assert "Net/Block_2/Conv_0" in report["findings"][0]["summary"]
    assert not any(fix["restart"] for fix in report["fixes"])
    assert [fix["id"] for fix in report["fixes"][:3]] == ["recompute", "plan", "shrink"]
    assert "is made to fit" in kernel.ok("%convcheck --fix recompute").stream("stdout")
    assert "now needs" in kernel.ok(cell.replace("357", str(batch)) + "None", 200).stream("stdout")
    kernel.ok("%convcheck --undo")
    smaller = re.search(r"to about (\d+)", report["fixes"][2]["title"])[1]
    assert kernel.ok(cell.replace("357", smaller) + "None").stream("stdout") == ""
    scenario.note(f"the batch of {batch} runs fitted, and one of {smaller} as written")


def test_stale_traceback(scenario, usable):
    kernel = scenario.start()
    kernel.ok(PRELUDE.format(usable=usable) + "def train(n):\n    data = block(0.5)\n    return 1 / n")
    assert kernel.run("train(0)").reply["ename"] == "ZeroDivisionError"
    report = scenario.fails("train(1)", "out-of-memory")
    assert report["fixes"][0]["id"] == "drop-traceback"
    kernel.ok("%convcheck --fix drop-traceback")
    kernel.ok("train(1)")
    scenario.runs_at_full_speed()


def test_integer_conv(scenario):
    kernel = scenario.start()
    kernel.ok(
        "import jax, jax.numpy as jnp\nconv = lambda x, w: jax.lax.conv(x, w, (1, 1), 'VALID')\n"
        "x, w = jnp.full((2, 4, 16, 16), 4097), jnp.full((8, 4, 3, 3), 3)"
    )
    report = scenario.fails("conv(x, w)", "unsupported-conv")
    assert report["convs"][0]["operands"] == ["s32[2,4,16,16]", "s32[8,4,3,3]"]
    kernel.ok(report["fixes"][0]["lines"])
    assert kernel.value("set(y.ravel().tolist())") == {4097 * 3 * 36}
    scenario.note("the cast gives the exact result")
