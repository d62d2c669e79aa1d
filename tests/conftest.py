import gc
import os
from importlib.metadata import version

import pytest
from hypothesis import settings
from support import fake_gpu
from support.kernel import Kernel

os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # compiling takes most of the time
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
gc.set_threshold(100_000)  # looking for cycles at the usual rate is a tenth of an import's time
os.environ["TESTS_GC_THRESHOLD"] = str(gc.get_threshold()[0])
settings.register_profile("seeded", derandomize=True, max_examples=150, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def start_kernel(tmp_path):
    kernels = []

    def start(load=True, **env):
        kernels.append(Kernel(tmp_path, **env))
        if load:
            kernels[-1].ok("%load_ext convmagic")
        return kernels[-1]

    yield start
    for kernel in kernels:
        kernel.close()


@pytest.fixture
def kernel(start_kernel):
    return start_kernel(JAX_PLATFORMS="cpu")


@pytest.fixture
def gpu_kernel(start_kernel, tmp_path):
    """A kernel on the fake GPU, where the default pool leaves 3 MiB."""
    fake_gpu.add_to_startup(tmp_path)
    kernel = start_kernel(JAX_PLATFORMS="cpu")
    kernel.ok("from support import fake_gpu; fake_gpu.start_jax()")
    return kernel


@pytest.fixture
def on_gpu(start_kernel, tmp_path):
    """Starts a kernel on the fake GPU, with a CUDA plugin's metadata and a test conv that counts as the GPU's."""

    def start(neighbour=0, **env):
        fake_gpu.add_to_startup(tmp_path)
        (tmp_path / "neighbour.txt").write_text(str(neighbour))
        info = tmp_path / "jax_cuda12_plugin-0.dist-info"
        info.mkdir()
        metadata = f"Name: jax-cuda12-plugin\nVersion: {version('jaxlib')}\nRequires-Dist: nvidia-cudnn-cu12<10,>=9.8\n"
        (info / "METADATA").write_text(metadata)
        kernel = start_kernel(**env)
        kernel.ok("from support import fake_gpu; fake_gpu.pass_trials()")
        return kernel

    return start


def pytest_sessionfinish():
    gc.freeze()  # pytest, each IPython shell and Python itself would search all of JAX for garbage at the exit
