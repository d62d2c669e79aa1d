"""When a private part of JAX or ipykernel is gone, one feature steps down with a note, and the rest works."""

import pytest
from support import fake_gpu

FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
CONV = "import jax, jax.numpy as jnp\nconv = lambda x, w: jax.lax.conv(x, w, (1, 1), 'SAME')"
HOST_FULL = "jnp.ones(2**42).block_until_ready()"


def hide(module, name):
    """JAX keeps its own references, so only those who look the name up from outside miss it."""
    return (
        f"import sys, types\nreal = sys.modules[{module!r}]\n"
        f"sys.modules[{module!r}] = copy = types.ModuleType({module!r})\n"
        f"vars(copy).update({{k: v for k, v in vars(real).items() if k != {name!r}}})"
    )


@pytest.mark.each_jax
def test_without_jaxs_backends_a_failure_is_still_explained_and_no_setting_is_changed_in_place(kernel):
    kernel.ok(f"{CONV}\njax.devices()\n{hide('jax._src.xla_bridge', '_backends')}")
    (card,) = kernel.run(HOST_FULL).cards
    assert kernel.report()["cause"] == "host-memory"
    assert "cannot see this JAX's backend" in card
    assert "cannot read this JAX's programs" in card
    (card,) = kernel.ok(f"%env {FRACTION}=80%\n%convcheck").cards
    assert "cannot see this JAX's backend" in card
    assert [fix["restart"] for fix in kernel.report()["fixes"]] == [True]


@pytest.mark.each_jax
def test_with_them_there_is_no_note(kernel):
    kernel.run("raise ValueError('RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1.50GiB.')")
    assert kernel.report()["notes"] == []
    kernel.run(f"{CONV}\n{HOST_FULL}")
    assert kernel.report()["notes"] == []


@pytest.mark.each_jax
def test_without_a_way_to_ask_xla_a_call_keeps_its_convs_and_its_estimate(kernel):
    kernel.ok(f"{CONV}\nx, w = jnp.ones((2, 3, 8, 8)), jnp.ones((4, 3, 1, 1))\ndel jax.stages.Compiled.memory_analysis")
    (card,) = kernel.ok("%convcheck conv(x, w)").cards
    report = kernel.report()
    assert ([conv["result"] for conv in report["convs"]], report["plan"]["estimate"]) == (["f32[2,4,8,8]"], True)
    assert "By estimate, it fits" in card
    assert "XLA did not confirm the estimate (AttributeError" in card


@pytest.mark.each_ipykernel
@pytest.mark.parametrize("part", ["cleanup_connection_file", "iopub_thread"])
def test_without_a_part_of_ipykernel_a_restart_gives_the_lines_and_loses_nothing(gpu_kernel, part):
    gpu_kernel.ok(f"kept = 1\nget_ipython().kernel.parent.{part} = None")
    gpu_kernel.run(fake_gpu.training_cell())
    said = gpu_kernel.ok("%convcheck --fix smaller-pool").stream("stdout")
    assert f"has no parent.{part}" in said
    assert f'os.environ["{FRACTION}"] = "0.72"' in said
    assert gpu_kernel.value("kept") == 1
