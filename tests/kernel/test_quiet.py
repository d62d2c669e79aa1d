"""Trouble in a cell that succeeds, and in one that kills the kernel."""

import pytest
from support.kernel import wait_for

XLA = "E0102 03:04:05.000000      77 slow_operation_alarm.cc:10] "
CONV = (
    "(f32[2,8,8,4]{3,2,1,0}, u8[0]{0}) custom-call(f32[2,8,8,3]{3,2,1,0}, f32[3,3,3,4]{3,2,1,0}), "
    'window={size=3x3 pad=1_1x1_1}, dim_labels=b01f_01io->b01f, custom_call_target="__cudnn$convForward"'
)
TRYING = f"Trying algorithm eng0{{}} for conv {CONV} is taking a while...\n"
SLOW = f"{XLA}{TRYING}{XLA}The operation took 1m2.5s\n{TRYING}"


@pytest.mark.each_jax
def test_a_slow_conv_gets_one_line_with_its_layer_and_time(kernel):
    kernel.ok(
        "import jax, jax.numpy as jnp, os\n@jax.jit\n@jax.named_scope('Net/Stem')\n"
        "def step(x, w):\n"
        "    return jax.lax.conv_general_dilated(x, w, (1, 1), 'SAME', None, None, ('NHWC', 'HWIO', 'NHWC'))"
    )
    code = f"step(jnp.ones((2, 8, 8, 3)), jnp.ones((3, 3, 3, 4))); os.write(2, {SLOW.encode()!r});"
    cell = kernel.ok(code)
    (line,) = cell.displays("text/plain")
    assert all(words in line for words in ("Net/Stem", "62.5 s", "paid once"))
    assert cell.cards[0].startswith("<details")
    again = kernel.ok(code)
    assert (again.cards, len(again.xla_logs)) == ([], 1)


def test_harmless_noise_raises_nothing(kernel):
    noise = f"{XLA}Delay kernel timed out\n{XLA}[Compiling module jit_f] is taking a while\n"
    cell = kernel.ok(f"import os; os.write(2, {noise.encode()!r});")
    assert (cell.cards, len(cell.xla_logs)) == ([], 1)


@pytest.mark.each_jax
def test_a_bad_flag_that_kills_the_kernel_is_explained_to_that_notebook_only(start_kernel):
    kernel = start_kernel(JAX_PLATFORMS="cpu")
    kernel.start("%env XLA_FLAGS=--xla_typo=1\nimport jax; jax.devices()")
    wait_for(lambda: not kernel.manager.is_alive(), 60)
    assert not start_kernel(load=False).ok("%load_ext convmagic").cards
    kernel.manager.restart_kernel(now=True)
    kernel.client.wait_for_ready(60)
    kernel.ok("%load_ext convmagic")
    assert kernel.report()["findings"][0]["summary"].startswith("XLA_FLAGS holds --xla_typo=1")
    assert kernel.ok("%convcheck --report").stream("stdout").startswith("### Diagnosis")
