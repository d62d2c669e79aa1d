"""%convcheck on a call, against the real call. Trials take turns: side by side, their autotuning takes minutes."""

import subprocess
import sys
import time

import pytest
from support.kernel import TESTS, kernel_env
from support.results import save

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]

OWN_BATCH = {"resnet50": 32, "unet3d": 4, "plain": 32}
CHECK = "%convcheck step(state, batch)"
# As a data loader would: each batch is new, and is sent while the step before it still runs.
TRAIN = """\
import time
del batch
state = jax.block_until_ready(step(state, host_batch(name, {size})))
data, start = host_batch(name, {size}), time.perf_counter()
for _ in range(20):
    batch = jax.device_put(data)
    state = step(state, batch)
jax.block_until_ready(state)
seconds = (time.perf_counter() - start) / 20
"""


def training(name):
    return f"from support.models import *\nname = {name!r}\nstep, state, batch = training(name, {OWN_BATCH[name]})"


def pool_of(gib, usable):
    return {"CUDA_VISIBLE_DEVICES": "0", "XLA_PYTHON_CLIENT_MEM_FRACTION": f"{gib * 2**30 / usable:.6f}"}


def suggestion_that_trains(kernel, name, gib):
    kernel.ok(training(name))
    kernel.ok(CHECK, 200)
    batch = kernel.report()["plan"]["batch"]
    save("calls.md", f"{name} in {gib} GiB: {batch}\n", "a")
    cell = kernel.ok(TRAIN.format(size=batch["largest"]), 200)
    assert not cell.cards
    save("calls.md", f"  trains at {kernel.value('seconds') * 1000:.0f} ms a step\n", "a")
    kernel.manager.shutdown_kernel(now=True)
    return batch["largest"]


@pytest.mark.parametrize("name", ["resnet50", "unet3d"])
def test_the_suggested_batch_against_trials(start_kernel, usable, tmp_path, name):
    env = pool_of(6, usable)
    runs = suggestion_that_trains(start_kernel(**env), name, 6)
    fails = round(runs * 1.5)  # supposed, until a trial fails
    for _ in range(3):
        size = (runs + fails + 1) // 2
        command = [sys.executable, TESTS / "support/models.py", name, str(size)]
        result = subprocess.run(command, env=kernel_env(tmp_path, **env), capture_output=True, text=True, timeout=120)
        assert result.returncode == 0 or "RESOURCE_EXHAUSTED" in result.stderr, result.stderr[-2000:]
        save("calls.md", f"  {size} {'fails' if result.returncode else 'runs'}\n", "a")
        runs, fails = (runs, size) if result.returncode else (size, fails)
        if fails - runs == 1:
            break


# 11 GiB is the default pool of Colab's T4, and 59 GiB that of an H100.
@pytest.mark.parametrize(("name", "gib"), [("resnet50", 11), ("unet3d", 11), ("plain", 11), ("resnet50", 59)])
def test_the_suggested_batch_trains(start_kernel, usable, name, gib):
    assert suggestion_that_trains(start_kernel(**pool_of(gib, usable)), name, gib) > OWN_BATCH[name]


def test_checking_against_the_first_call(start_kernel):
    kernel = start_kernel(CUDA_VISIBLE_DEVICES="0")
    kernel.ok(training("resnet50"))
    start, request = time.time(), kernel.start(CHECK)
    cell, seconds = kernel.cells[request], {}
    for stage, text in (("convs", "All 158 convs"), ("verdict", "It fits"), ("batch", "The largest batch")):
        kernel.until(lambda text=text: any(text in card for card in cell.cards), 120)
        seconds[stage] = round(time.time() - start, 1)
    assert kernel.finish(request).status == "ok"
    largest = kernel.report()["plan"]["batch"]["largest"]
    kernel.manager.shutdown_kernel(now=True)

    fresh = start_kernel(CUDA_VISIBLE_DEVICES="0")  # the check leaves its trace in JAX's cache
    fresh.ok(training("resnet50"))
    start = time.time()
    first_call = fresh.ok("jax.block_until_ready(step(state, batch));", 200).finished_at - start
    save("calls.md", f"ResNet-50: {seconds} (largest {largest}), first call {first_call:.1f} s\n", "a")
