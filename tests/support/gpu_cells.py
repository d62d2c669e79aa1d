"""Cells that fill a real GPU, and what their cards must show."""

from support import fake_gpu

TRAIN = fake_gpu.training_cell(more_steps=1)
PRELUDE = """\
import jax, jax.numpy as jnp
def block(share):
    return jnp.ones((int({usable} * share) // 2**20, 2**18), "f4").block_until_ready()
@jax.jit
def widen(images, filters):
    return jax.lax.conv_general_dilated(images, filters, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
"""
TRAINING_OPERANDS = {
    "forward": [["f32[32,64,64,3]", "f32[3,3,3,64]"], ["f32[32,64,64,64]", "f32[3,3,64,64]"]],
    "backward-input": [["f32[32,64,64,64]", "f32[3,3,64,64]"]],
    "backward-filter": [["f32[32,64,64,3]", "f32[32,64,64,64]"], ["f32[32,64,64,64]", "f32[32,64,64,64]"]],
}


def assert_training_convs(report):
    assert len(report["convs"]) == 8
    assert report["convs"][0]["failed"] is not False
    assert all(conv["operands"] in TRAINING_OPERANDS[conv["kind"]] for conv in report["convs"])
    assert {conv["source"]["line"] for conv in report["convs"]} == {9}
