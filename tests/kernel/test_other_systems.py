"""Loading and explaining a log, in a kernel that has lost what macOS or Windows lacks."""

import pytest
from support import fake_gpu

WITHOUT_LINUX = """\
import anywidget, mmap, os, signal, sys  # anywidget's own imports are not under test
def no_proc(event, args):
    if event in ("open", "os.listdir", "os.scandir") and str(args[0]).startswith("/proc"):
        raise FileNotFoundError(args[0])
sys.addaudithook(no_proc)
del mmap.MADV_REMOVE
"""
SYSTEMS = {
    "macOS": "sys.platform = 'darwin'",
    "Windows": """\
sys.platform = "win32"
sys.modules.update(fcntl=None, pwd=None, resource=None)
del os.getuid, os.getpgrp, os.pread, os.pwrite, os.sysconf, os.RTLD_NOLOAD, signal.SIGKILL
""",
}


@pytest.mark.each_python
@pytest.mark.parametrize("system", SYSTEMS)
def test_it_loads_and_explains_a_log_and_a_failure(start_kernel, system):
    kernel = start_kernel(load=False, fresh=True)
    kernel.ok(WITHOUT_LINUX + SYSTEMS[system])
    assert kernel.ok("%load_ext convmagic").outputs == []

    (card,) = kernel.ok(f"%convcheck --log '{fake_gpu.RECORDED}/int32/output.log'").cards
    assert "unsupported-conv" in card
    assert "unsupported-conv" in kernel.ok("%convcheck --report").stream("stdout")

    (card,) = kernel.run("raise ValueError('RESOURCE_EXHAUSTED: Out of memory allocating 1099511627776 bytes.')").cards
    assert "1 TiB of RAM" in card
    assert "ZeroDivisionError" in kernel.run("1 / 0").traceback


def test_under_wsl_jax_on_the_cpu_beside_a_gpu_gets_its_line(start_kernel, tmp_path):
    (tmp_path / "pynvml.py").write_text(fake_gpu.STARTUP)
    kernel = start_kernel()
    kernel.ok("import os\nexists = os.path.exists\nos.path.exists = lambda path: path == '/dev/dxg' or exists(path)")
    (line,) = kernel.ok("import jax; jax.devices();").displays("text/plain")
    assert "runs on the CPU" in line
