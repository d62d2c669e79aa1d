"""The suite needs GPU 0 to itself. CONVMAGIC_RESULTS names a folder for its recordings and its table."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import fake_gpu
from support.kernel import Kernel
from support.results import save

STEP_TIME = """\
def milliseconds(p, steps=300):
    start = time.perf_counter()
    for _ in range(steps):
        p = step(p, x)
    jax.block_until_ready(p)
    return (time.perf_counter() - start) * 1000 / steps
"""


def step_time(kernel):
    kernel.ok(fake_gpu.training_cell(more_steps=1), 25)
    kernel.ok(STEP_TIME)
    assert kernel.value("jax.default_backend()") == "gpu"
    assert kernel.value("milliseconds(p, 3)") < 20, "the step runs, but on a fallback algorithm"
    return kernel.value("min(milliseconds(p) for _ in range(4))")


@pytest.fixture(scope="session")
def usable():
    import pynvml

    pynvml.nvmlInit()
    memory = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0), version=pynvml.nvmlMemory_v2)
    return memory.total - memory.reserved


@pytest.fixture(scope="session")
def healthy_step(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("healthy"), CUDA_VISIBLE_DEVICES="0")
    try:
        return step_time(kernel)
    finally:
        kernel.close()


@pytest.fixture
def neighbour():
    started = []

    def start(leave_mib):
        script = Path(__file__).with_name("neighbour.py")
        env = os.environ | {"CUDA_VISIBLE_DEVICES": "0"}
        process = subprocess.Popen(
            [sys.executable, script, str(leave_mib)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env
        )
        started.append(process)
        assert process.stdout.readline() == b"holding\n"
        return process

    yield start
    for process in started:
        process.kill()
        process.communicate()


class Scenario:
    def __init__(self, name, start_kernel, healthy_step):
        self._name, self._start_kernel, self._healthy_step = name, start_kernel, healthy_step
        self.kernel = None

    def start(self, **env):
        if self.kernel and self.kernel.manager.has_kernel:
            self.kernel.manager.shutdown_kernel(now=True)
        self.kernel = self._start_kernel(CUDA_VISIBLE_DEVICES="0", **env)
        return self.kernel

    def fails(self, code, cause):
        cell = self.kernel.run(code)
        assert (cell.status, len(cell.cards)) == ("error", 1), cell.traceback
        self.explains(cause)
        assert cell.stream("stderr") == ""
        return self.report

    def explains(self, cause):
        save(f"{self._name}.json", self.kernel.seam("recording()"))
        self.report = self.kernel.report()
        assert self.report["cause"] == cause, self.report["findings"]
        return self.report

    def runs_at_full_speed(self):
        ratio = step_time(self.kernel) / self._healthy_step
        self.note(f"{ratio:.2f} × {self._healthy_step:.2f} ms")
        assert ratio <= 1.1

    def note(self, outcome):
        fix = self.report["fixes"][0]
        row = [self._name, self.report["findings"][0]["summary"], fix["title"], json.dumps(fix["env"]), outcome]
        save("table.md", f"| {' | '.join(row)} |\n", "a")


@pytest.fixture
def scenario(request, start_kernel, healthy_step):
    return Scenario(
        re.sub(r"[_[]", "-", request.node.name.removeprefix("test_")).rstrip("]"), start_kernel, healthy_step
    )
