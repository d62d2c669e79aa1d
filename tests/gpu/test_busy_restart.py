"""A fix's restart lets Python finalise while JAX and PyTorch hold the GPU."""

import zipfile

import pytest

pytestmark = [pytest.mark.gpu]

BUSY = """\
import jax, jax.numpy as jnp, threading, torch
held = torch.ones(2**28, device="cuda")
open("helper.py", "w").write("import zipfile; kept = zipfile.ZipFile('results.zip', 'w'); kept.writestr('a', 'b')")
import helper
def work():
    while True: jnp.ones((512, 512)).sum().block_until_ready()
jnp.ones(3).block_until_ready(); threading.Thread(target=work, daemon=True).start()
"""


def test_the_new_kernel_has_the_gpu_and_the_old_ones_files_are_whole(start_kernel):
    kernel = start_kernel(CUDA_VISIBLE_DEVICES="0")
    kernel.ok(BUSY)
    kernel.restart_with(lambda: kernel.ok("from support import seams; seams.restart(ROUND='1')"))
    assert (kernel.env("ROUND"), zipfile.ZipFile(kernel.folder / "results.zip").read("a")) == ("1", b"b")
    kernel.ok("%convcheck")
    assert [row["part"] for row in kernel.report()["memory"] if row["bytes"] > 2**30] == ["free"]
    kernel.ok("import jax; assert jax.numpy.ones(3).device.platform == 'gpu'")
