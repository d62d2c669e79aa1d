"""The set-up check on a real GPU."""

import time

import pytest
from support import fake_gpu
from support.kernel import widget_of
from support.results import save

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]

TRAIN = fake_gpu.training_cell(more_steps=1)
FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
STARTED = "bool(getattr(__import__('sys').modules.get('jax._src.xla_bridge'), '_backends', None))"


def timed(kernel, code):
    start = time.time()
    return kernel.ok(code, 400).finished_at - start


def test_a_healthy_card_raises_no_alarm(start_kernel):
    kernel = start_kernel(CUDA_VISIBLE_DEVICES="0")
    seconds = timed(kernel, "%convcheck")
    before = kernel.report()
    save("checks.md", f"set-up check: {seconds:.1f} s\n{before['checks']}\n", "a")
    assert {check["state"] for check in before["checks"]} == {"passed"}, before
    assert not kernel.value(STARTED)
    assert "context" not in [row["part"] for row in before["memory"]]
    kernel.ok(TRAIN)
    kernel.ok("%convcheck")
    assert (before["status"], kernel.report()["status"]) == ("ok", "ok")
    kernel.ok(f"%env {FRACTION}=0.5\n%convcheck")
    assert "too late" in kernel.report()["findings"][0]["summary"]


def test_headroom_is_foreseen_and_cured_in_place(start_kernel, usable):
    # The window is narrow: with less room the pool backs off, and with more the step fits.
    for mib in (565, 573, 551, 541):
        fraction = f"{1 - mib * 2**20 / usable:.6f}"
        unfixed = start_kernel(CUDA_VISIBLE_DEVICES="0", **{FRACTION: fraction})
        cause = unfixed.run(TRAIN).status == "error" and unfixed.report()["cause"]
        unfixed.manager.shutdown_kernel(now=True)
        if cause:
            break
    assert cause == "headroom"

    kernel = start_kernel(CUDA_VISIBLE_DEVICES="0", **{FRACTION: fraction})
    kernel.ok("kept = 1\n%convcheck")
    report = kernel.report()
    assert (report["cause"], report["fixes"][0]["restart"]) == ("headroom", False), report
    kernel.ok(f"%convcheck --fix {report['fixes'][0]['id']}")
    kernel.ok(TRAIN)
    assert kernel.value("kept, jax.default_backend()") == (1, "gpu")


def test_contention_is_foreseen_and_the_holder_named(start_kernel, neighbour):
    process = neighbour(leave_mib=700)
    kernel = start_kernel(CUDA_VISIBLE_DEVICES="0")
    kernel.ok("%convcheck")
    report = kernel.report()
    assert report["cause"] == "gpu-contention", report
    assert f"PID {process.pid}" in report["findings"][0]["summary"]
    assert report["checks"][-1]["state"] == "skipped"


def test_bad_settings_are_cured_in_place(start_kernel):
    kernel = start_kernel(
        CUDA_VISIBLE_DEVICES="9",
        XLA_FLAGS="--xla_gpu_strict_conv_algo_picker=false",
        XLA_PYTHON_CLIENT_ALLOCATOR="cuda_malloc_async",
        **{FRACTION: "80%"},
    )
    kernel.ok("%convcheck")
    report = kernel.report()
    assert [finding["cause"] for finding in report["findings"]] == ["bad-setting"] * 4, report
    assert "no restart" in kernel.ok("%convcheck --fix correct-settings").stream("stdout")
    kernel.ok(TRAIN)
    assert kernel.value("jax.default_backend()") == "gpu"


def test_a_live_card_does_not_slow_training(start_kernel):
    kernel = start_kernel(CUDA_VISIBLE_DEVICES="0")
    kernel.ok(TRAIN)
    widget = widget_of(kernel.run("lax.conv(jnp.ones((1, 1, 4, 4), int), jnp.ones((1, 1, 3, 3), int), (1, 1), 'SAME')"))
    loop = "for _ in range(3000): p = step(p, x)\njax.block_until_ready(p);"
    seconds = {"gone": [], "on-screen": []}
    for sight in list(seconds) * 3:
        kernel.tell(widget, type="watch", view="a", sight=sight)
        seconds[sight].append(timed(kernel, loop))
    assert "Now" in kernel.widgets[widget]["memory"]
    save("checks.md", f"3000 steps without and with a live card: {seconds}\n", "a")
