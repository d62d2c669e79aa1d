"""A fix's restart, compared with the front end's own, and with shutdowns that go wrong."""

import bz2
import gzip
import shelve
import signal
import sys
import zipfile

import psutil
import pytest
from support import fake_gpu

START = "from support import fake_gpu; fake_gpu.start_jax()"
FAIL = "fake_gpu.fail('headroom')"
FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
HELPER = """\
import ctypes, gzip, os, shelve, tempfile, zipfile
archive = zipfile.ZipFile(f"{__name__}.zip", "w"); archive.writestr("a", "b")
shelf = shelve.open(os.path.abspath(f"{__name__}-shelf"), writeback=True); shelf["k"] = []; shelf["k"].append(1)
scratch = tempfile.NamedTemporaryFile(dir=".", prefix=f"{__name__}-scratch")
text = open(f"{__name__}.txt", "w"); text.write("buffered")
libc = ctypes.CDLL(None); libc.fopen.restype = ctypes.c_void_p
libc.fputs(b"buffered in C", ctypes.c_void_p(libc.fopen(f"{__name__}.c.txt".encode(), b"w")))
packed = gzip.open(f"{__name__}.gz", "wt"); packed.write("packed")
"""
# Python frees each at a different stage. A function makes the module's variables a cycle.
HELPERS = {
    "plain": HELPER,
    "cyclic": f"{HELPER}def hook(*_): pass",
    "held_by_the_shell": f"{HELPER}def hook(*_): pass\nget_ipython().events.register('post_run_cell', hook)",
    "held_by_the_interpreter": f"{HELPER}os.register_at_fork(after_in_child=lambda: None)",
}
ALL_KEPT = {"zip": True, "shelf": [1], "scratch": [], "text": "buffered", "C": "buffered in C", "gzip": b"packed"}
STATE = """\
import os, pathlib, resource, signal
def inheritable(number):
    try: return os.get_inheritable(number) and os.readlink(f"/proc/self/fd/{number}").partition(":")[0]
    except OSError: return None  # not open, or just closed by another thread
lines = pathlib.Path("/proc/self/status").read_text().splitlines()
state = dict(line.split(":") for line in lines if line.startswith(("Umask", "SigBlk", "SigIgn", "SigPnd", "ShdPnd")))
state |= {
    "limits": pathlib.Path("/proc/self/limits").read_text(),
    "timers": [signal.getitimer(timer) for timer in range(3)],
    "scheduler": os.sched_getscheduler(0),
    "cpus": sorted(os.sched_getaffinity(0)),
    "niceness": os.nice(0),
    "folder": os.getcwd(),
    "inheritable": sorted(filter(None, map(inheritable, range(3, 256)))),
}
"""
DISTURB = """\
import os, resource, signal
for number in (signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF): signal.signal(number, lambda *_: None)
for timer in range(3): signal.setitimer(timer, 0.02, 0.02)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1]); signal.raise_signal(signal.SIGUSR1)
signal.signal(signal.SIGUSR2, signal.SIG_IGN)
os.umask(0o007)
resource.setrlimit(resource.RLIMIT_CORE, (resource.getrlimit(resource.RLIMIT_CORE)[1],) * 2)
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
os.set_inheritable(os.open("leaked", os.O_RDWR | os.O_CREAT), True)
os.chdir("tmp")
"""
# Not a matrix product: on a CPU with AVX-512, a timer's signal during one aborts JAX 0.7.2, with or without convmagic.
BUSY_IN_JAX = """\
import threading, jax.numpy as jnp
def compute(x):
    while True: jnp.sort(x).block_until_ready(); started.set()
started = threading.Event()
threading.Thread(target=compute, args=(jnp.ones((300, 300)),), daemon=True).start(); started.wait()
"""
# Not gzip, which in recent releases of Python loses such a file at any exit.
LATE_WRITER = """\
import bz2
class Log:
    def __init__(self, path): self.file = bz2.open(path, "wt"); self.file.write("first")
    def __del__(self): self.file.write(" last"); self.file.close()
log = Log("log.bz2")
"""

pytestmark = [pytest.mark.each_ipykernel, pytest.mark.skipif(sys.platform != "linux", reason="a restart needs Linux")]


def import_helpers(kernel, prefix, helpers):
    for name, source in helpers.items():
        (kernel.folder / f"{prefix}_{name}.py").write_text(source)
        kernel.ok(f"__import__('importlib').invalidate_caches(); import {prefix}_{name}")


def unpacked(path):
    try:
        return gzip.decompress(path.read_bytes())
    except EOFError:
        return None


def kept(folder, name):
    with shelve.open(str(folder / f"{name}-shelf")) as shelf:
        return {
            "zip": zipfile.is_zipfile(folder / f"{name}.zip"),
            "shelf": shelf.get("k"),
            "scratch": list(folder.glob(f"{name}-scratch*")),
            "text": (folder / f"{name}.txt").read_text(),
            "C": (folder / f"{name}.c.txt").read_text(),
            "gzip": unpacked(folder / f"{name}.gz"),
        }


def state_of(kernel):
    kernel.ok(STATE)
    return kernel.value("state")


@pytest.mark.soak
def test_a_fix_keeps_what_an_ordinary_restart_keeps_and_inherits_no_more(start_kernel, tmp_path):
    """The launcher's limits are tighter than the server's, and both restarts must keep them."""
    launcher = tmp_path / "launcher"
    launcher.write_text(f"#!/bin/sh\nulimit -Sn 500\nexec nice -n 1 '{sys.executable}' \"$@\"\n")
    launcher.chmod(0o755)
    fake_gpu.add_to_startup(tmp_path)
    kernel = start_kernel(python=launcher, JAX_PLATFORMS="cpu")

    import_helpers(kernel, "ordinary", HELPERS)
    kernel.manager.shutdown_wait_time = 60  # a busy machine must not have it killed halfway
    kernel.manager.restart_kernel()
    kernel.client.wait_for_ready(60)
    kernel.ok("%load_ext convmagic")
    ordinary_state = state_of(kernel)

    kernel.run(f"{START}\n{FAIL}")
    import_helpers(kernel, "fixed", HELPERS | {"busy": BUSY_IN_JAX, "late_writer": LATE_WRITER})
    kernel.ok(DISTURB)
    assert state_of(kernel) != ordinary_state
    kernel.fix("smaller-pool")

    assert state_of(kernel) == ordinary_state
    assert kept(tmp_path, "fixed_plain") == kept(tmp_path, "ordinary_plain") == ALL_KEPT
    assert bz2.decompress((tmp_path / "log.bz2").read_bytes()) == b"first last"
    for name in HELPERS:
        ordinary, fixed = kept(tmp_path, f"ordinary_{name}"), kept(tmp_path, f"fixed_{name}")
        assert [key for key in ALL_KEPT if ordinary[key] == ALL_KEPT[key] != fixed[key]] == [], name


@pytest.mark.soak
def test_no_hang_keeps_a_kernel_from_restarting_or_dying(start_kernel, tmp_path):
    """Side by side, since each waits for a time limit."""
    fake_gpu.add_to_startup(tmp_path)
    hangs = {
        "handler": "import atexit, gzip, time\natexit.register(time.sleep, 999)\n"
        "packed = gzip.open('packed.gz', 'wt'); packed.write('packed')",
        "finaliser": "import ctypes\nclass Last:\n"
        "    def __del__(self, libc=ctypes.PyDLL(None)): libc.sleep(999)\nlast = Last()",
        "thread": f"{HELPER}import multiprocessing, threading, time\n"
        "pool = multiprocessing.get_context('fork').Pool(2); pool.map(abs, [1])\n"
        "threading.Thread(target=time.sleep, args=(999,)).start()",
    }
    kernels = {}
    for name, source in hangs.items():
        kernels[name] = kernel = start_kernel(fresh=True, JAX_PLATFORMS="cpu")
        fresh_state = state_of(kernel)
        import_helpers(kernel, "hung", {name: source})
        kernel.run(f"{START}\n{FAIL}")
        kernel.ok(DISTURB)
        kernel.seam("hurry_shutdown()")
        if name == "thread":
            kernel.fix("smaller-pool")
        else:
            kernel.ok("%convcheck --fix smaller-pool")

    assert kept(tmp_path, "hung_thread") == ALL_KEPT
    assert kernels["finaliser"].manager.provisioner.process.wait(30) == -signal.SIGALRM
    late = kernels["handler"]
    late.until(lambda: FRACTION in psutil.Process(late.manager.provisioner.pid).environ())
    late.client.wait_for_ready(60)
    assert (state_of(late), unpacked(tmp_path / "packed.gz")) == (fresh_state, b"packed")
