"""What convmagic costs, measured in real kernels. Run it with `python dev.py benchmark`, or with --gpu."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import fake_gpu
from support.kernel import Kernel, widget_of

import convmagic

RUNS = 5
STEPS = """
import jax, time
step, x = jax.jit(lambda x: jax.numpy.tanh(x @ x)), jax.numpy.eye(192)
step(x).block_until_ready()
began = time.perf_counter()
for _ in range(4000): step(x).block_until_ready()
print(time.perf_counter() - began)
"""
START = "%load_ext convmagic\nfrom support import fake_gpu; fake_gpu.start_jax()"
TIMED = "import time; start = time.perf_counter()\n{}\nseconds = time.perf_counter() - start"
HEALTHY_CELL = """\
import timeit
from types import SimpleNamespace
info = SimpleNamespace(raw_cell="pass", store_history=True)
result = SimpleNamespace(info=info, success=True, error_before_exec=None, error_in_exec=None)
hooks = list(get_ipython()._convmagic._events.values())
running = get_ipython()._convmagic._cells.pop()  # so that these count as cells of their own
seconds = timeit.timeit(lambda: (hooks[0](info), hooks[1](result)), number=10_000) / 10_000
"""
COMPILATIONS = """\
import jax, statistics, time
from support import fake_gpu; fake_gpu.start_jax_that_dies()
shell, times = get_ipython(), []
guard, real = shell._convmagic.conv_guard, shell._convmagic.conv_guard.before_compiling
def timed(box):
    start = time.perf_counter(); real(box); times.append(time.perf_counter() - start)
guard.before_compiling = timed
open("neighbour.txt", "w").write("0")
for n in range(1, 50): jax.numpy.ones(n)
seconds = statistics.median(times)
"""
SAMPLES = """\
import timeit
from support import fake_gpu, sampling; fake_gpu.start_jax()
sampling.stop_clock()
seconds = min(timeit.repeat(sampling.sample_here, number=400, repeat=3)[1:]) / 400  # the first fills the history
"""
WEIGHING = """\
import jax, numpy, timeit
from support import fake_gpu; fake_gpu.follow_arrays()
from convmagic.probes import arrays
kept = [jax.device_put(numpy.ones(4)) for _ in range(50_000)]
params = {n: jax.device_put(numpy.ones(4)) for n in range(250)}
fake_gpu.start_jax()  # whose pool takes no time to read
seconds = timeit.timeit(lambda: arrays.sizes(get_ipython()._convmagic, 0), number=20) / 20
"""
FAILURE = """\
import os, time
log, message = fake_gpu.recording("headroom")
log = "".join(log.replace(".cc:", f"{i}.cc:") for i in range(300_000 // len(log) + 1))
os.write(2, log.encode())
print(time.time())
raise fake_gpu.xla_error(message)
"""


def in_a_fresh_kernel(measure):
    with tempfile.TemporaryDirectory() as folder:
        if measure.__name__ != "seconds":  # nvitop needs the real pynvml
            fake_gpu.add_to_startup(Path(folder))
        kernel = Kernel(Path(folder), fresh=True, JAX_PLATFORMS="cpu")
        try:
            return measure(kernel)
        finally:
            kernel.close()


def print_medians(measures, runs):
    """They take turns, since the machine's speed drifts. The first round only writes the bytecode."""
    rounds = [[in_a_fresh_kernel(measure) for measure in measures.values()] for _ in range(runs + 1)]
    for name, *results in zip(measures, *rounds[1:], strict=True):
        print(f"{name:45} {statistics.median(results) * 1000:9.3f} ms", flush=True)


def seconds_for(*cells):
    def seconds(kernel):
        for cell in cells:
            kernel.ok(cell)
        return kernel.value("seconds")

    return seconds


def on_fake_gpu(cell):
    return lambda kernel: seconds_for("%load_ext convmagic", cell)(kernel)


def failure_to_card(kernel, mark, times=1):
    kernel.ok(START)
    for _ in range(times):
        cell = kernel.run(FAILURE)
    card = next(output for output in cell.outputs if mark in str(output.get("data")))
    return card["sent_at"] - float(cell.stream("stdout"))


def click_to_ready(kernel):
    kernel.ok(START)
    widget = widget_of(kernel.run("fake_gpu.fail('headroom')"))
    start = time.perf_counter()
    kernel.restart_with(lambda: kernel.click(widget, "fix:smaller-pool"))
    return time.perf_counter() - start


def ordinary_restart(kernel):
    kernel.ok(START)
    kernel.run("fake_gpu.fail('headroom')")
    start = time.perf_counter()
    kernel.manager.restart_kernel()
    kernel.client.wait_for_ready(60)
    return time.perf_counter() - start


def check_to_first_findings(kernel):
    kernel.ok("%load_ext convmagic")
    start = time.perf_counter()
    cell = kernel.cells[kernel.start("%convcheck")]
    kernel.until(lambda: cell.cards)
    return time.perf_counter() - start


def log_reading(megabytes, line_break):
    log = "".join(path.read_text() for path in sorted(fake_gpu.RECORDED.glob("*/output.log")))
    text = (log * (megabytes * 10**6 // len(log) + 1))[: megabytes * 10**6].replace("\n", line_break)
    return statistics.median(timeit.repeat(lambda: convmagic.explain(text), number=1, repeat=RUNS))


def under_run(source, runs):
    """The seconds that a program takes as it is and under `convmagic run`: whole, and by its own clock."""
    found = {(): [], (Path(sys.executable).with_name("convmagic"), "run"): []}
    for before in list(found) * runs:
        began = time.perf_counter()
        own = subprocess.check_output([*before, sys.executable, "-c", source])
        found[before].append((time.perf_counter() - began, float(own)))
    return [list(map(statistics.median, zip(*times, strict=True))) for times in found.values()]


def watched_step():
    """On a GPU: the time of 700 training steps with convmagic loaded, against that without."""
    loop = "for _ in range(700): p = step(p, x)\njax.block_until_ready(p)"
    seconds = {"%load_ext": [], "%unload_ext": []}
    with tempfile.TemporaryDirectory() as folder:
        kernel = Kernel(Path(folder), fresh=True)
        kernel.ok(fake_gpu.training_cell())
        for magic in list(seconds) * RUNS:
            seconds[magic].append(seconds_for(f"{magic} convmagic", TIMED.format(loop))(kernel))
        kernel.close()
    watched, plain = map(statistics.median, seconds.values())
    return watched / plain


def main():
    if sys.argv[1:] == ["--gpu"]:
        print(f"a watched step takes {watched_step():.4f} times as long")
        return
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    print_medians(
        {line: seconds_for(TIMED.format(line)) for line in ("%load_ext convmagic", "%load_ext watermark")}, 41
    )
    measures = {
        "import anywidget": seconds_for(TIMED.format("import anywidget")),
        "import nvitop": seconds_for(TIMED.format("import nvitop")),
        "a healthy cell": seconds_for("%load_ext convmagic", HEALTHY_CELL),
        "watching a small compilation": on_fake_gpu(COMPILATIONS),
        "a sample of memory, twice a second": on_fake_gpu(SAMPLES),
        "weighing variables, for a leak": on_fake_gpu(WEIGHING),
        "first failure to saved card, 300 KB log": lambda kernel: failure_to_card(kernel, "cm-saved"),
        "first failure to live card, 300 KB log": lambda kernel: failure_to_card(kernel, "model_id"),
        "later failure to live card, 300 KB log": lambda kernel: failure_to_card(kernel, "model_id", times=2),
        "click to ready kernel": click_to_ready,
        "ordinary restart to ready kernel": ordinary_restart,
        "%convcheck to its first findings": check_to_first_findings,
    }
    print_medians(measures, RUNS)
    logs = {"a 3 MB log": (3, "\n"), "a 30 MB log": (30, "\n"), "a 30 MB line": (30, " ")}
    for name, log in logs.items():
        print(f"reading {name:37} {log_reading(*log) * 1000:9.3f} ms", flush=True)
    for name, source in {"no framework": "print(0)", "JAX, 4,000 small steps": STEPS}.items():
        (plain, alone), (whole, watched) = under_run(source, 3 * RUNS)
        start = whole - plain - (watched - alone)
        print(f"convmagic run, {name}: {start:.3f} s more to start; the steps {watched:.3f} s against {alone:.3f} s")


if __name__ == "__main__":
    main()
