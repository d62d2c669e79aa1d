"""What becomes of text written to descriptor 2."""

import os
import random
import signal

import psutil
import pytest
from support import seams
from support.kernel import wait_for

RECORD = "E0101 10:00:00.000000     633 cuda_dnn.cc:12] trouble"
FLOOD = (
    f"import ctypes, os\ndata = b''.join(b'{RECORD} %d\\n' % i for i in range(20_000))\n"
    "ctypes.PyDLL(None).write(2, data, len(data));"
)
LATE_CHILD = (
    "import subprocess\nchild = subprocess.Popen("
    "'while [ ! -e go ]; do sleep 0.02; done; echo late > /dev/stderr && touch done', "
    "shell=True, start_new_session=True)"
)
WRITERS = """\
import ctypes, os, subprocess, threading, time
def shell(command): return lambda text: subprocess.run(command, shell=True, input=text, check=True)
def reopen(text):
    with open("/dev/stderr", "wb") as file: file.write(text)
def thread(text):
    writer = threading.Thread(target=os.write, args=(2, text)); writer.start(); writer.join()
routes = [
    shell("cat >&2"), shell("cat > /dev/stderr"), shell("cat >> /dev/stderr"), shell("cat > /proc/self/fd/2"),
    shell("tee /dev/stderr > /dev/null"), reopen, thread, lambda text: os.write(2, text),
    lambda text: ctypes.PyDLL(None).write(2, text, len(text)),
]
"""
TEXTS = [
    *(RECORD + "\n",) * 4,
    *("line {}\n", "  indented {}\n", "\ttabbed {}\n", "\n", "\n\n\n", "* item {}\n", "(pid={}) worker\n", "{} 2 3\n"),
    *("\r{}%|#  |\r100%|###|\n", " {}%\r 99%\r\n", "long {} " + "x" * 9000 + "\n"),
]


def relays(kernel):
    return seams.relays_of(kernel.pid)


@pytest.fixture
def kernel(kernel):
    kernel.pid = kernel.manager.provisioner.pid
    wait_for(lambda: relays(kernel))
    return kernel


@pytest.mark.each_ipykernel
def test_records_gather_in_one_output_and_the_rest_shows_as_before(kernel):
    cell = kernel.ok(
        "import os, subprocess, sys, time\nfrom support.fake_gpu import recording\n"
        "os.write(2, recording('headroom')[0].encode())\nos.write(2, b'my own line\\n')\ntime.sleep(0.7)\n"
        "os.write(2, recording('torch-cache')[0].encode())\n"
        "subprocess.run('echo child >&2', shell=True)\nos.write(2, 'unfinished é'.encode());"
    )
    (log,) = cell.xla_logs
    assert "failed to create cublas handle" in log
    assert "redzone_allocator.cc" in log
    assert cell.stream("stderr") == "my own line\nchild\nunfinished é"
    assert "my own line" in kernel.server_log.read_text()
    assert "failed to create cublas handle" in kernel.server_log.read_text()


@pytest.mark.each_ipykernel
def test_output_shows_while_the_cell_still_runs(kernel):
    request = kernel.start(
        f"import os, time\nos.write(2, b'{RECORD}\\nprogress 1/2')\nwhile not os.path.exists('go'): time.sleep(0.02)"
    )
    cell = kernel.cells[request]
    kernel.until(lambda: cell.xla_logs and cell.stream("stderr") == "progress 1/2")
    assert cell.status is None
    (kernel.folder / "go").touch()
    assert kernel.finish(request).status == "ok"


@pytest.mark.each_ipykernel
def test_a_flood_under_the_gil_neither_hangs_nor_fills_the_notebook(kernel):
    cell = kernel.ok(
        f"import ctypes, os\ndata = b''.join(b'{RECORD} %d\\n' % i for i in range(200_000))\n"
        "ctypes.PyDLL(None).write(2, data, len(data));"
    )
    (log,) = cell.xla_logs
    assert "trouble 0\n" in log
    assert "trouble 199999" in log
    assert "characters left out" in log
    assert len(log) < 2_100_000
    (path,) = kernel.folder.glob("tmp/convmagic-*/*.log")
    assert path.stat().st_blocks * 512 < 4 * 2**20


@pytest.mark.each_ipykernel
def test_any_mix_of_writers_shows_as_it_does_without_the_extension(start_kernel):
    plain, loaded = start_kernel(load=False), start_kernel()
    for kernel in (plain, loaded):
        kernel.ok(WRITERS)
    for seed in range(12):
        choose = random.Random(seed)
        writes = [(choose.randrange(9), choose.choice(TEXTS).format(number).encode()) for number in range(30)]
        # ipykernel alone does not wait for its pipe, so the cell does.
        code = (
            f"for route, text in {writes}: routes[route](text)\nos.write(2, b'the end')\n"
            f"while not os.path.exists('seen{seed}'): time.sleep(0.01)"
        )
        requests = {kernel: kernel.start(code) for kernel in (plain, loaded)}
        for kernel, request in requests.items():
            kernel.until(lambda cell=kernel.cells[request]: cell.stream("stderr").endswith("the end"))
        (plain.folder / f"seen{seed}").touch()
        without, beside = (kernel.finish(request) for kernel, request in requests.items())
        assert beside.stream("stderr") == without.stream("stderr").replace(RECORD + "\n", ""), seed
        assert bool(beside.xla_logs) == (RECORD in without.stream("stderr")), seed


@pytest.mark.parametrize("step", ["\r 50%|#|", ".", "1 "])
def test_a_line_that_keeps_growing_after_a_record_shows_as_it_grows(kernel, step):
    request = kernel.start(
        f"import os, time\nos.write(2, b'{RECORD}\\n')\n"
        f"while not os.path.exists('go'): os.write(2, {step.encode()}); time.sleep(0.002)"
    )
    kernel.until(lambda: step * 3 in kernel.cells[request].stream("stderr"))


@pytest.mark.each_ipykernel
def test_the_relay_is_no_child_and_outlasts_an_interrupt(kernel):
    before = relays(kernel)
    assert kernel.value("__import__('psutil').Process().children(recursive=True)") == []
    assert kernel.run("import os; os.wait()").reply["ename"] == "ChildProcessError"
    request = kernel.start("import time; print('asleep', flush=True); time.sleep(100)")
    kernel.until(lambda: kernel.cells[request].outputs)
    kernel.manager.interrupt_kernel()
    assert kernel.finish(request).reply["ename"] == "KeyboardInterrupt"
    assert relays(kernel) == before


def test_a_relay_that_dies_is_replaced(kernel):
    (relay,) = relays(kernel)
    relay.kill()
    assert kernel.ok("import os; os.system('seq 30000 >&2');").stream("stderr").split() == [
        str(number + 1) for number in range(30000)
    ]
    assert "trouble 19999" in kernel.ok(FLOOD).xla_logs[0]


@pytest.mark.each_ipykernel
def test_a_relay_that_cannot_start_costs_only_the_gathering(start_kernel):
    kernel = start_kernel(load=False)
    kernel.ok(f"import sys; sys.executable = '/no/python'\n%load_ext convmagic\n{LATE_CHILD}")
    wait_for(lambda: kernel.run("pass") and any("cannot gather" in c.stream("stderr") for c in kernel.cells.values()))
    (kernel.folder / "go").touch()
    assert wait_for(lambda: "late" in kernel.server_log.read_text())


def test_a_disk_that_fills_loses_nothing_and_hangs_no_flood(kernel):
    (relay,) = relays(kernel)
    relay.rlimit(psutil.RLIMIT_FSIZE, (0, 0))
    kernel.ok(FLOOD)
    assert wait_for(lambda: kernel.server_log.read_text().count(RECORD) == 20_000)


@pytest.mark.parametrize(
    "ending",
    ["unload", pytest.param("shutdown", marks=pytest.mark.each_ipykernel), "kill of the group", "kill beside a fork"],
)
def test_the_relay_ends_with_its_last_writer(kernel, ending):
    kernel.ok(LATE_CHILD)
    if ending == "unload":
        kernel.ok("%unload_ext convmagic")
    elif ending == "shutdown":
        kernel.manager.shutdown_kernel()
    elif ending == "kill of the group":
        os.killpg(kernel.pid, signal.SIGKILL)
    else:
        kernel.ok(
            "import os, time\nif not os.fork():\n    while not os.path.exists('go'): time.sleep(0.02)\n    os._exit(0)"
        )
        os.kill(kernel.pid, signal.SIGKILL)
    assert relays(kernel)
    (kernel.folder / "go").touch()
    assert wait_for(lambda: (kernel.folder / "done").exists() and not relays(kernel))


@pytest.mark.each_ipykernel
def test_a_child_is_still_heard_after_a_restart_in_place(gpu_kernel):
    gpu_kernel.ok(LATE_CHILD)
    gpu_kernel.run("fake_gpu.fail('headroom')")
    gpu_kernel.fix("smaller-pool")
    (gpu_kernel.folder / "go").touch()
    assert wait_for(lambda: "late\n" in gpu_kernel.server_log.read_text())


@pytest.mark.each_ipykernel
def test_a_child_is_still_heard_after_unloading(kernel):
    kernel.ok("import subprocess; child = subprocess.Popen('read x; echo late >&2', shell=True, stdin=subprocess.PIPE)")
    kernel.ok("%unload_ext convmagic")
    kernel.ok("child.communicate(b'\\n');")
    assert wait_for(lambda: "late" in kernel.server_log.read_text())


@pytest.mark.each_ipykernel
def test_the_last_words_of_a_crash_are_shown_once(kernel):
    kernel.start(
        "import os; os.write(2, b'F0101 10:00:00.000000 1 gpu.cc:7] Check failed: it <b>broke\\n'); os.abort()"
    )
    wait_for(lambda: not kernel.manager.is_alive())
    kernel.manager.restart_kernel(now=True)
    kernel.client.wait_for_ready(60)
    (card,) = kernel.ok("%load_ext convmagic").cards
    assert "Check failed: it &lt;b&gt;broke" in card
    kernel.manager.restart_kernel(now=True)
    kernel.client.wait_for_ready(60)
    assert not kernel.ok("%load_ext convmagic").cards


@pytest.mark.each_ipykernel
def test_a_clean_shutdown_leaves_no_file(kernel):
    (path,) = kernel.folder.glob("tmp/convmagic-*/*.log")
    assert path.stat().st_mode & 0o077 == 0
    kernel.manager.shutdown_kernel()
    assert not path.exists()
