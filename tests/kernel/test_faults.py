"""Whatever goes wrong in or around convmagic, no error is hidden, no output is lost and no cell hangs."""

import json
import os
from itertools import product

import psutil
import pytest
from support import fake_gpu, seams
from support.kernel import wait_for, widget_of

FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
RECORD = "E0101 10:00:00.000000     633 cuda_dnn.cc:12] trouble"
POOL_FULL = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1.50GiB."
RAISE = f"raise ValueError({POOL_FULL!r})"
# In hex, or a traceback that quotes the cell would pass for the log.
LOG = f"import os; os.write(2, bytes.fromhex('{RECORD.encode().hex()}') + b'\\nmy own line\\n')"
LOG_AND_RAISE = f"{LOG}\n{RAISE}"
START = "from support import fake_gpu; fake_gpu.start_jax()"
FAIL = "fake_gpu.fail('headroom')"

OTHER_EXTENSION = """\
import os
def load_ipython_extension(shell):
    global original
    original = getattr(shell, os.environ["WRAPPED"])
    def wrapper(*args, **kwargs):
        print("the other extension")
        return original(*args, **kwargs)
    setattr(shell, os.environ["WRAPPED"], wrapper)
def unload_ipython_extension(shell):
    setattr(shell, os.environ["WRAPPED"], original)
"""


def shown(cell):
    return json.dumps(cell.outputs)


def footprint(kernel):
    process = psutil.Process(kernel.manager.provisioner.pid)
    return process.num_threads(), process.num_fds(), process.memory_info().rss


@pytest.mark.soak
def test_a_fault_in_any_probe_cause_or_view_leaves_a_card_or_the_whole_traceback(gpu_kernel):
    kernel, failing = gpu_kernel, f"def my_step(): {FAIL}\nmy_step()"
    kernel.ok("import sys\nfrom support import seams\nsaboteur = seams.Saboteur()")
    kernel.run(failing)  # imports what a failure needs
    kernel.run(f"sys.setprofile(saboteur.note)\n{failing}")
    kernel.ok("sys.setprofile(None)")
    victims = kernel.value("saboteur.victims()")
    assert {victim.partition(".")[0] for victim in victims} == seams.SABOTAGED_LAYERS
    harmed = []
    for victim in victims:
        cell = kernel.run(f"saboteur.strike({victim!r})\n{failing}")
        whole = "my_step" in cell.traceback and "Failed to get configs for: 8 out of 16" in cell.traceback
        log_kept = "failed to create cublas handle" in shown(cell)
        if not (cell.status == "error" and log_kept and (whole or cell.cards)) or "sabotage" in cell.reply["evalue"]:
            harmed.append(victim)
    assert harmed == []


def test_a_fault_in_the_logs_own_view_does_not_lose_the_log(kernel):
    kernel.seam("break_part('log view')")
    cell = kernel.run(f"{LOG}\n1 / 0")
    assert cell.reply["ename"] == "ZeroDivisionError"
    assert RECORD in shown(cell)


@pytest.mark.each_python
def test_an_error_that_takes_no_attributes_still_shows(kernel):
    kernel.ok("import dataclasses\n@dataclasses.dataclass(frozen=True)\nclass StepFailed(Exception):\n    step: int")
    cell = kernel.run(f"try: {RAISE}\nexcept ValueError: raise StepFailed(3)", seconds=20)
    assert (cell.status, cell.reply["ename"]) == ("error", "StepFailed")
    assert "StepFailed" in cell.traceback
    assert "FrozenInstanceError" not in shown(cell)


@pytest.mark.each_ipython
def test_an_error_that_the_cell_handles_and_shows_does_not_fail_it(kernel):
    handled = [
        f"try: {RAISE}\nexcept ValueError: get_ipython().showtraceback()",
        f"import ipywidgets\nwith ipywidgets.Output(): {RAISE}",
    ]
    cells = [kernel.run(code) for code in handled]
    assert [(cell.status, POOL_FULL in cell.traceback) for cell in cells] == [("ok", True)] * 2


@pytest.mark.each_ipykernel
def test_loading_under_capture_loses_nothing_later(start_kernel):
    kernel = start_kernel(load=False)
    kernel.ok("%%capture\n%load_ext convmagic")
    cell = kernel.run(LOG_AND_RAISE)
    assert (len(cell.cards), RECORD in shown(cell), cell.stream("stderr")) == (1, True, "my own line\n")


@pytest.mark.soak
def test_100_mb_under_the_gil_leaves_a_small_card_and_no_large_file(kernel):
    kernel.ok(f"import ctypes, os\ndata = b''.join(b'{RECORD} %d %s\\n' % (i, b'.' * 440) for i in range(200_000))")
    assert kernel.value("len(data)") >= 10**8
    cell = kernel.run(f"ctypes.PyDLL(None).write(2, data, len(data))\nos.write(2, b'my own line\\n')\n{RAISE}")
    (card,) = cell.cards
    assert all(text in card for text in ("trouble 0 ", "trouble 199999 ", "characters left out"))
    assert (cell.status, cell.stream("stderr")) == ("error", "my own line\n")
    assert len(shown(cell)) < 3_000_000
    (log,) = kernel.folder.glob("tmp/convmagic-*/*.log")
    assert log.stat().st_blocks * 512 < 4 * 2**20
    assert kernel.server_log.stat().st_size >= 10**8
    kernel.server_log.unlink()


@pytest.mark.each_ipykernel
def test_an_unusable_temp_folder_costs_only_the_gathering_and_the_restart(start_kernel, tmp_path):
    fake_gpu.add_to_startup(tmp_path)
    kernel = start_kernel(load=False, JAX_PLATFORMS="cpu")
    kernel.ok(f"{START}\nimport os, tempfile; tempfile.tempdir = os.devnull")  # root ignores a folder's mode
    assert "cannot gather" in kernel.ok("%load_ext convmagic").stream("stderr")
    cell = kernel.run(FAIL)
    assert len(cell.cards) == 1
    kernel.until(lambda: "failed to create cublas handle" in "".join(map(shown, kernel.cells.values())))
    assert f'os.environ["{FRACTION}"]' in kernel.ok("%convcheck --fix smaller-pool").stream("stdout")
    assert kernel.value("tempfile.tempdir") == os.devnull


@pytest.mark.each_ipykernel
@pytest.mark.parametrize("full", ["before loading", "after loading"])
def test_a_full_temp_folder_does_not_break_standard_error(start_kernel, full):
    """A limit on the size of files stands in for the full disk. The server's log and the history are elsewhere."""
    fill = (
        "import os, resource, subprocess, sys\nget_ipython().history_manager.db_cache_size = 999\n"
        "os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr._original_stdstream_copy)\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))"
    )
    kernel = start_kernel(load=full == "after loading")
    kernel.ok(fill)
    kernel.ok("%load_ext convmagic")
    cell = kernel.ok("child = subprocess.run('echo heard >&2', shell=True, restore_signals=False)")
    kernel.until(lambda: "heard" in cell.stream("stderr"))  # first, or ipykernel may credit it to the next request
    assert kernel.value("child.returncode") == 0


@pytest.mark.each_ipykernel
def test_progress_bars_loggers_and_children_show_beside_a_card(kernel):
    pytest.importorskip("tqdm")
    cell = kernel.run(
        "import logging, os, subprocess, sys, tqdm\n"
        f"os.write(2, b'{RECORD}\\n')\n"
        "subprocess.run([sys.executable, '-c', 'import tqdm; list(tqdm.trange(7, desc=\"child\"))'])\n"
        "list(tqdm.trange(5, desc='kernel'))\n"
        "logging.basicConfig(force=True); logging.warning('to the cell')\n"
        "logging.basicConfig(force=True, stream=sys.__stderr__); logging.warning('to the descriptor')\n"
        f"os.write(2, b'W0101 10:00:00.000000 633 train.py:9] from absl\\n')\n{RAISE}"
    )
    expected = ["child: 100%", "kernel: 100%", "to the cell", "to the descriptor", "from absl"]
    assert [text for text in expected if text not in cell.stream("stderr")] == []
    assert RECORD in cell.cards[0]
    assert RECORD not in cell.stream("stderr")


@pytest.mark.each_ipykernel
def test_forked_workers_are_each_heard_and_leave_the_capture_working(kernel):
    cell = kernel.ok(
        "import multiprocessing, os\n"
        "def load(i):\n    for j in range(50): os.write(2, b'worker %d line %d\\n' % (i, j))\n"
        "for i in range(24):\n"
        "    worker = multiprocessing.get_context('fork').Process(target=load, args=(i,)); worker.start()\n"
        "    if i % 4 == 3: [child.join() for child in multiprocessing.active_children()]"
    )
    heard = [line for line in cell.stream("stderr").splitlines() if line.startswith("worker")]
    # A fork copies what ipykernel has not sent yet and sends it too, so a line may come twice.
    assert set(heard) >= {f"worker {i} line {j}" for i, j in product(range(24), range(50))}
    assert RECORD in kernel.run(LOG_AND_RAISE).cards[0]


@pytest.mark.each_ipykernel
@pytest.mark.parametrize("order", [("convmagic", "wurlitzer"), ("wurlitzer", "convmagic")], ids="-".join)
def test_wurlitzer_and_convmagic_lose_nothing_between_them(start_kernel, order):
    pytest.importorskip("wurlitzer")
    kernel = start_kernel(load=False)
    steps = [f"%{verb}_ext {name}" for verb, name in product(("load", "unload"), order)]
    for number, step in enumerate(steps):
        kernel.ok(step)
        cell = kernel.run(LOG_AND_RAISE)
        # With or without us, wurlitzer sends descriptor 2 to the server's log and not to the cell.
        wait_for(lambda number=number: kernel.server_log.read_text().count(RECORD) == number + 1)
        assert (cell.status, POOL_FULL in cell.traceback) == ("error", True)
        assert bool(cell.cards) == (number - order.index("convmagic") in (0, 1)), step
    kernel.until(lambda: "my own line" in cell.stream("stderr"))


@pytest.mark.each_ipykernel
@pytest.mark.parametrize("wrapped", ["showtraceback", "_showtraceback"])
def test_another_traceback_hook_works_in_any_order_of_loading_and_unloading(start_kernel, tmp_path, wrapped):
    (tmp_path / "other.py").write_text(OTHER_EXTENSION)
    kernel = start_kernel(load=False, WRAPPED=wrapped)
    orders = [("convmagic", "other"), ("other", "convmagic")]
    for loading, unloading in product(orders, orders):
        for name in loading:
            kernel.ok(f"%load_ext {name}")
        cell = kernel.run(RAISE)
        assert (len(cell.cards), cell.stream("stdout")) == (1, "the other extension\n")
        for name, left in zip(unloading, (unloading[1], None), strict=True):
            kernel.ok(f"%unload_ext {name}")
            cell = kernel.run(RAISE)
            assert (cell.status, POOL_FULL in cell.traceback) == ("error", True)
            assert cell.stream("stdout").count("the other extension") == (left == "other")
            assert left == "convmagic" or not cell.cards


@pytest.mark.each_ipykernel
@pytest.mark.parametrize("part", ["gpu reading", "live card", "log splitter"])
def test_an_interrupt_during_diagnosis_leaves_the_error_and_the_log(kernel, part):
    kernel.run(RAISE)
    # Holding the log keeps the follower from reading the text before the diagnosis does.
    trap = f"from support import seams\nseams.hold_log()\nwas_interrupted = seams.interrupt_in({part!r})"
    cell = kernel.run(f"{trap}\n{LOG_AND_RAISE}")
    kernel.ok("seams.release_log()")
    assert kernel.value("was_interrupted()")
    assert (cell.status, cell.reply["ename"], POOL_FULL in cell.traceback) == ("error", "ValueError", True)
    assert (RECORD in shown(cell), "my own line" in cell.stream("stderr")) == (True, True)
    assert len(kernel.run(RAISE).cards) == 1


def test_two_kernels_keep_their_logs_and_restarts_apart(gpu_kernel, start_kernel):
    other = start_kernel(JAX_PLATFORMS="cpu")
    other.ok("kept = 1")
    first, second = gpu_kernel.start(FAIL), other.start(LOG_AND_RAISE)
    first, second = gpu_kernel.finish(first), other.finish(second)
    assert ["cublas handle" in shown(cell) for cell in (first, second)] == [True, False]
    assert [RECORD in shown(cell) for cell in (first, second)] == [False, True]
    gpu_kernel.fix("smaller-pool")
    assert (gpu_kernel.env(FRACTION), other.env(FRACTION), other.value("kept")) == ("0.72", None, 1)
    assert RECORD in other.run(LOG_AND_RAISE).cards[0]


@pytest.mark.each_ipykernel
def test_another_cards_token_does_nothing_and_a_double_click_restarts_once(gpu_kernel):
    kernel = gpu_kernel

    def token(widget):
        kernel.tell(widget, type="ask", click=1)
        return kernel.hear("token")["token"]

    old = widget_of(kernel.run(FAIL))
    stale = token(old)
    new = widget_of(kernel.run(FAIL))
    kernel.tell(new, type="act", action="fix:no-pool", token=stale)
    fresh = token(new)
    kernel.restart_with(lambda: [kernel.tell(new, type="act", action="fix:smaller-pool", token=fresh) for _ in "12"])
    assert kernel.seam("fixes_applied()") == ["smaller-pool"]
    assert not list(kernel.folder.glob("tmp/*.json"))


@pytest.mark.soak
def test_restarts_in_a_row_leak_nothing(start_kernel, tmp_path):
    kernel = start_kernel()
    # The restart itself, as a fix asks for it: going through a failure would import JAX each time.
    restart = "from support import seams; seams.restart(ROUND='{}')"
    footprints = []
    for number in range(6):
        kernel.restart_with(lambda number=number: kernel.ok(restart.format(number)))
        assert f"In force: ROUND={number}" in kernel.ok("import os, sys").stream("stdout")
        footprints.append(footprint(kernel))
    (threads, descriptors, _), (last_threads, last_descriptors, _) = footprints[0], footprints[-1]
    assert last_threads <= threads + 2
    assert last_descriptors <= descriptors + 4
    assert kernel.value("sys.orig_argv.count('--ext=convmagic')") == 1
    assert len([path for path in tmp_path.glob("tmp/**/*") if path.suffix in (".log", ".json")]) == 1
    cell = kernel.run(LOG_AND_RAISE)
    assert (RECORD in cell.cards[0], cell.stream("stderr")) == (True, "my own line\n")


@pytest.mark.soak
def test_100_failing_cells_stay_bounded_and_keep_no_array_alive(gpu_kernel):
    kernel = gpu_kernel
    kernel.ok(
        "import gc, weakref, jax.numpy as jnp\nwatched = []\n"
        f"def step():\n    local = jnp.ones(2**18); watched.append(weakref.ref(local))\n    {FAIL}"
    )
    sizes, footprints = [], []
    for number in range(100):
        if number % 10 == 9:
            kernel.ok("gc.collect();")  # closed widgets are cycles, and only what outlives them counts
        cell = kernel.run("step()")
        kernel.tell(widget_of(cell), type="watch", view="a", sight="on-screen")
        sizes.append(len(shown(cell)))
        footprints.append(footprint(kernel))
    threads, descriptors, memory = footprints[9]
    # ipykernel opens a socket for each thread that sends, and closes those of dead threads every 10 s.
    wait_for(lambda: footprint(kernel)[0] <= threads + 2 and footprint(kernel)[1] <= descriptors + 4)
    assert footprints[-1][2] < memory + 28 * 2**20
    assert max(sizes) < min(1.1 * sizes[9], 150_000)
    assert len(kernel.widgets) == 2 * 8  # the newest cards and their layouts
    kernel.run("1 / 0")  # IPython itself keeps the last error's frames
    assert kernel.value("(gc.collect(), sum(ref() is not None for ref in watched))[1]") == 0
