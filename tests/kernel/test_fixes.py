"""Applying, confirming and undoing fixes in a real kernel."""

import gzip
import re
from pathlib import Path

import pytest
from support import fake_gpu
from support.kernel import widget_of

FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
START = "from support import fake_gpu; fake_gpu.start_jax()"
FAIL = "fake_gpu.fail('headroom')"


def fix_ids(kernel):
    return [fix["id"] for fix in kernel.report()["fixes"]]


@pytest.mark.each_ipykernel
def test_a_click_restarts_confirms_cures_and_can_be_undone(gpu_kernel):
    kernel = gpu_kernel
    widget = widget_of(kernel.run(fake_gpu.training_cell(batch=2)))
    kernel.restart_with(lambda: kernel.click(widget, "fix:smaller-pool"))
    assert kernel.env(FRACTION) == "0.72"
    assert kernel.value("'jax' in __import__('sys').modules or 'step' in globals()") is False
    kernel.tell(widget, type="hello")
    kernel.until(lambda: f"In force: {FRACTION}=0.72" in kernel.widgets[widget]["status"])

    assert "already in force" in kernel.ok("%convcheck --fix smaller-pool").stream("stdout")
    kernel.ok(START)
    kernel.ok(fake_gpu.training_cell(batch=2))
    kernel.until(lambda: "Cured" in kernel.widgets[widget]["status"])

    kernel.restart_with(lambda: kernel.click(widget, "undo"))
    assert kernel.env(FRACTION) is None
    assert "nothing to undo" in kernel.ok("%convcheck --undo").stream("stdout")


@pytest.mark.soak
def test_a_fix_that_did_not_help_gives_way_to_the_next(start_kernel, tmp_path):
    fake_gpu.add_to_startup(tmp_path)
    kernel = start_kernel(JAX_PLATFORMS="cpu", XLA_FLAGS="--xla_gpu_autotune_level=3 --xla_cpu_enable_fast_math=false")
    kernel.run(f"{START}\n{FAIL}")
    assert fix_ids(kernel) == ["smaller-pool", "grow-on-demand", "no-pool"]
    kernel.fix("smaller-pool")
    assert f"In force: {FRACTION}=0.72" in kernel.ok(START).stream("stdout")

    (tmp_path / "neighbour.txt").write_text(str(fake_gpu.FULL_NEIGHBOUR + int(0.03 * fake_gpu.USABLE)))
    assert "did not help" in kernel.run(FAIL).cards[0]
    assert fix_ids(kernel) == ["grow-on-demand", "no-pool", "no-autotuning"]
    kernel.fix("no-autotuning")
    assert kernel.env("XLA_FLAGS") == "--xla_cpu_enable_fast_math=false --xla_gpu_autotune_level=0"
    assert kernel.env(FRACTION) == "0.72"


@pytest.mark.each_ipython
def test_the_notebooks_own_line_is_named_before_and_after(gpu_kernel):
    kernel, own_line = gpu_kernel, f"import os\nos.environ['{FRACTION}'] = '0.75'"
    kernel.ok(own_line)
    kernel.run(FAIL)
    assert "cell In[3], line 2" in kernel.report()["fixes"][0]["warnings"][0]
    kernel.fix("smaller-pool")
    kernel.ok("pass")
    assert "cell In[2], line 2" in kernel.ok(own_line).stream("stdout")
    assert kernel.ok("pass").outputs == []
    assert "the notebook overwrote" in kernel.run(f"{START}\n{FAIL}").cards[0]
    assert fix_ids(kernel)[0] == "smaller-pool"


@pytest.mark.each_ipykernel
def test_a_restart_keeps_what_an_ordinary_one_keeps(gpu_kernel):
    kernel, folder = gpu_kernel, gpu_kernel.folder
    kernel.ok(
        "import atexit, concurrent.futures, gzip, json, multiprocessing, os, pathlib, subprocess, time, zipfile\n"
        "here = pathlib.Path.cwd()\n"
        "plain = open('plain.txt', 'w'); plain.write('buffered')\n"
        "json.kept_by_a_module = gzip.open('packed.gz', 'wt'); json.kept_by_a_module.write('packed')\n"
        "archive = zipfile.ZipFile('all.zip', 'w'); archive.writestr('a', 'b')\n"
        "atexit.register((here / 'handler.txt').write_text, 'ran')\n"
        "fork = multiprocessing.get_context('fork').Process(target=time.sleep, args=(300,)); fork.start()\n"
        "detached = subprocess.Popen(['sleep', '20'], start_new_session=True)\n"
        "os.mkdir('elsewhere'); os.chdir('elsewhere')"
    )
    fork, detached = kernel.value("fork.pid, detached.pid")
    kernel.run(FAIL)
    kernel.ok(
        "pool = concurrent.futures.ThreadPoolExecutor()\n"
        "pool.submit(lambda path=here / 'saved.txt', sleep=time.sleep: (sleep(1.5), path.write_text('saved')))"
    )
    kernel.fix("smaller-pool")
    assert [(folder / f"{name}.txt").read_text() for name in ("plain", "handler", "saved")] == [
        "buffered",
        "ran",
        "saved",
    ]
    assert gzip.decompress((folder / "packed.gz").read_bytes()) == b"packed"
    assert b"PK\x05\x06" in (folder / "all.zip").read_bytes()
    assert (Path(f"/proc/{fork}").exists(), Path(f"/proc/{detached}").exists()) == (False, True)
    assert kernel.value("__import__('os').getcwd()") == str(folder)
    kernel.ok(f"import os; os.kill({detached}, 9)")
    assert kernel.ok("os.write(2, b'heard\\n');").stream("stderr") == "heard\n"


@pytest.mark.each_ipykernel
@pytest.mark.soak
def test_a_hung_exit_handler_delays_the_restart_but_loses_no_file(gpu_kernel):
    gpu_kernel.ok(
        "import atexit, threading, time\nfile = open('out.txt', 'w'); file.write('kept')\n"
        "atexit.register(time.sleep, 999)\nthreading.Thread(target=time.sleep, args=(999,)).start()"
    )
    gpu_kernel.seam("hurry_shutdown()")
    gpu_kernel.run(FAIL)
    gpu_kernel.fix("grow-on-demand")
    assert gpu_kernel.env("XLA_PYTHON_CLIENT_PREALLOCATE") == "false"
    assert (gpu_kernel.folder / "out.txt").read_text() == "kept"
    request = gpu_kernel.start("import time; print('asleep', flush=True); time.sleep(60)")
    gpu_kernel.until(lambda: "asleep" in gpu_kernel.cells[request].stream("stdout"))
    gpu_kernel.manager.interrupt_kernel()
    assert gpu_kernel.finish(request).reply["ename"] == "KeyboardInterrupt"


@pytest.mark.each_ipykernel
def test_cells_queued_behind_the_magic_are_skipped_not_left_waiting(gpu_kernel):
    gpu_kernel.run(FAIL)

    def run_all():
        requests = [gpu_kernel.start(code) for code in ("%convcheck --fix smaller-pool", "open('ran', 'w')")]
        return [gpu_kernel.finish(request).status for request in requests]

    assert gpu_kernel.restart_with(run_all) == ["ok", "aborted"]
    assert not (gpu_kernel.folder / "ran").exists()


@pytest.mark.soak
def test_a_click_that_waited_behind_a_cell_does_nothing(gpu_kernel):
    kernel = gpu_kernel
    widget = widget_of(kernel.run(FAIL))
    kernel.tell(widget, type="ask", click=1)
    token = kernel.hear("token")["token"]
    kernel.ok("import time; time.sleep(4.1); result = 1")
    kernel.tell(widget, type="act", action="fix:smaller-pool", token=token)
    assert kernel.hear("acted")["fresh"] is False
    assert kernel.value("result") == 1


def test_where_it_cannot_restart_it_gives_the_lines(gpu_kernel):
    gpu_kernel.run(FAIL)
    cell = gpu_kernel.ok("import sys; sys.platform = 'win32'\n%convcheck --fix smaller-pool\nsys.platform = 'linux'")
    assert "only on Linux" in cell.stream("stdout")
    assert f'os.environ["{FRACTION}"] = "0.72"' in cell.stream("stdout")
    assert gpu_kernel.env(FRACTION) is None


@pytest.mark.each_jax
@pytest.mark.each_python
def test_dropping_the_traceback_frees_its_arrays_without_a_restart(kernel):
    kernel.ok(
        "import jax.numpy as jnp, weakref\n"
        "from support import seams; seams.set_ram(2**28, total=2**30, own=2**29)\n"
        "def train():\n    global watched\n    big = jnp.ones(2**24); watched = weakref.ref(big)\n"
        "    jnp.ones(2**42).block_until_ready()"
    )
    kernel.run("train()")
    assert kernel.report()["arrays"] == [{"name": "this error's traceback", "count": 1, "bytes": 2**26}]
    assert kernel.value("watched() is not None")
    kernel.ok("%convcheck --fix drop-traceback")
    assert kernel.value("watched() is None")


@pytest.mark.each_ipython
def test_bad_input_gets_one_line(kernel):
    assert "not on offer" in kernel.ok("%convcheck --fix smaller-pool").stream("stdout")
    (kernel.folder / "empty.log").touch()
    for line in (
        "--fix",
        "--nope",
        "--rerun",
        "--keep --forget",
        "--fix a --skip 1",
        "--fix a --rerun --skip one",
        "--fix a --undo",
        "--log 'open",
        "--log gone.log",
        "--log empty.log",
        "--example x",
    ):
        cell = kernel.run(f"%convcheck {line}")
        assert cell.status == "error"
        assert re.fullmatch(r"UsageError: .+\n", cell.stream("stderr"))


def test_a_pasted_log_is_not_mixed_with_this_machine(gpu_kernel):
    (card,) = gpu_kernel.ok("%%convcheck\n" + (fake_gpu.RECORDED / "headroom/output.log").read_text()).cards
    assert "From the log alone" in card
    assert gpu_kernel.report()["memory"] == []
    assert "not on offer" in gpu_kernel.ok("%convcheck --fix grow-on-demand").stream("stdout")


def test_settings_that_would_stop_python_from_starting_are_refused(kernel):
    cell = kernel.ok("kept = 1\nfrom support import seams; seams.restart(PYTHONHOME='nowhere')")
    assert (cell.stream("stdout").partition(":")[0], kernel.value("kept")) == ("refused", 1)


def test_an_offer_lapses_once_the_failed_cell_has_run(gpu_kernel):
    cell = "if __import__('os').path.exists('crowded'): fake_gpu.fail('headroom')"
    (gpu_kernel.folder / "crowded").touch()
    assert gpu_kernel.run(cell).cards
    (gpu_kernel.folder / "crowded").unlink()
    gpu_kernel.ok(cell)
    assert "not on offer" in gpu_kernel.ok("%convcheck --fix smaller-pool").stream("stdout")
