"""In a pool of 11 GiB, a call that cannot fit is stopped with its weights whole, and one click trains it."""

import pytest
from support import notebooks

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(500)]

POOL = 11 * 2**30
NOTEBOOKS = {
    "keras": notebooks.keras(
        "keras.applications.ConvNeXtTiny(weights=None, classes=10, classifier_activation=None)", 256, 224
    ),
    "nnx": notebooks.nnx(64, 1024, 128),
    "linen": notebooks.one_cell(64, 1024, 128),
}
NEAR = """\
import jax, jax.numpy as jnp
w, device = jnp.ones(1000), jax.devices()[0]
def fill(w, mib): return w + jax.lax.optimization_barrier(jnp.full((mib, 2**18), w[0])).sum()
step = jax.jit(fill, static_argnums=1, donate_argnums=0)
def room():
    stats = device.memory_stats()
    return (stats["bytes_limit"] - stats["bytes_in_use"]) // 2**20
"""


@pytest.fixture
def kernel(start_kernel, usable):
    return start_kernel(CUDA_VISIBLE_DEVICES="0", XLA_PYTHON_CLIENT_MEM_FRACTION=f"{POOL / usable:.4f}")


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_one_click_trains(kernel, name):
    print(notebooks.fails_whole_and_trains_after_one_click(kernel, NOTEBOOKS[name]))


@pytest.mark.each_jax
@pytest.mark.parametrize("preallocate", ["true", "false"])
def test_a_near_miss_runs_and_a_call_just_beyond_is_stopped(start_kernel, usable, preallocate):
    env = {"XLA_PYTHON_CLIENT_MEM_FRACTION": f"{POOL / usable:.4f}", "XLA_PYTHON_CLIENT_PREALLOCATE": preallocate}
    kernel = start_kernel(CUDA_VISIBLE_DEVICES="0", **env)
    kernel.ok(NEAR)
    stopped = kernel.run("w = step(w, room() + 8)")
    assert ("convmagic stopped the call" in stopped.traceback, kernel.value("float(w.sum())")) == (True, 1000)
    kernel.ok("w = step(w, room() - 300).block_until_ready()")
