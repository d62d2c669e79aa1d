"""The history of memory and the leak warning, with real allocations. Run with -s for the figures."""

import re
import statistics
from itertools import pairwise

import pytest
from support import fake_gpu
from support.results import save

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(120)]

# The sampler rests while its lock is held. Each stretch is long enough for about two samples.
STEP_TIMES = """\
import contextlib, time
def milliseconds(p, holding):
    with holding:
        steps, start = 0, time.perf_counter()
        while time.perf_counter() - start < 1:
            p, steps = step(p, x), steps + 1
        jax.block_until_ready(p)
        return (time.perf_counter() - start) * 1000 / steps
sampler = get_ipython()._convmagic.sampler
def cpu_seconds(): return time.clock_gettime(time.pthread_getcpuclockid(sampler._thread.ident))
cpu_before, began = cpu_seconds(), time.perf_counter()
pairs = [(milliseconds(p, contextlib.nullcontext()), milliseconds(p, sampler._sampling)) for _ in range(5)]
cpu_share = (cpu_seconds() - cpu_before) / ((time.perf_counter() - began) / 2)
"""
LEAK = """\
import jax.numpy as jnp
data, outputs, tries = jnp.ones(8 * {count}), [], []
while True:
    tries.append(time.time())  # XLA then tries for 10 s before it raises
    outputs.append(jnp.ones({count}).block_until_ready())
    time.sleep(0.1)
"""


def warnings(cell):
    return [output for output in cell.outputs if "climbs steadily" in output.get("data", {}).get("text/plain", "")]


def tell(line):
    print(line)
    save("memory-history.txt", f"{line}\n", "a")


def test_a_steady_loop_is_quiet_and_a_leak_is_told_in_time(start_kernel, usable):
    kernel = start_kernel(CUDA_VISIBLE_DEVICES="0", XLA_PYTHON_CLIENT_MEM_FRACTION="0.5")
    steady = [kernel.ok(fake_gpu.training_cell(more_steps=1)), kernel.ok(STEP_TIMES)]
    assert kernel.value("jax.default_backend()") == "gpu"
    assert [warnings(cell) for cell in steady] == [[], []]
    pairs, cpu_share = kernel.value("pairs, cpu_share")
    ratio = statistics.median(sampled / alone for sampled, alone in pairs)
    tell(f"step with the sampler / without: {ratio:.4f}, from {[(round(a, 3), round(b, 3)) for a, b in pairs]} ms")
    tell(f"the sampler's thread took {cpu_share:.3%} of a core")

    count = usable // 2 // 100 // 4  # 100 arrays fill the pool
    cell = kernel.run(LEAK.format(count=count))
    (warning,) = warnings(cell)
    tries = kernel.value("tries[1:]")  # the first one compiles
    text, real = warning["data"]["text/plain"], tries[-1] - warning["sent_at"]
    rate = 4 * count * (len(tries) - 1) / (tries[-1] - tries[0]) / 2**30
    predicted = int(re.search(r"in about (\d+) s", text)[1])
    tell(f"{text}\nit grew by {rate:.2f} GiB a second, and failed {real:.1f} s after a warning of {predicted} s")
    save("leak-history.json", kernel.seam("recording()"))
    assert (cell.status, kernel.report()["cause"]) == ("error", "out-of-memory")
    assert float(re.search(r"outputs grows by ([\d.]+) GiB a second", text)[1]) == pytest.approx(rate, rel=0.15)
    assert real > 0

    history = kernel.value("__import__('support.sampling').sampling.at_failure()")
    ramp = [used for _, used, _ in history if 0.1 < used / (usable / 2) < 0.9]
    assert len(ramp) >= 8
    assert all(after > before for before, after in pairwise(ramp))
    assert history[-1][1] > 0.9 * usable / 2
