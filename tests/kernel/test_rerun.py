"""Restarting with a fix and running the cells again, where no page can run them."""

import json
import os
import re
import signal

import pytest
from support import fake_gpu
from support.kernel import Kernel, widget_of

START = "%load_ext convmagic\n%convcheck --example headroom\nfrom support import fake_gpu; fake_gpu.start_jax()"
NEEDS_ROOM = "from support import needs_room; needs_room.conv()"


@pytest.fixture
def colab(start_kernel, tmp_path):
    fake_gpu.add_to_startup(tmp_path)
    return start_kernel(load=False, like_colab=True, fresh=True, JAX_PLATFORMS="cpu")


def send(kernel: Kernel, command):
    """Returns the command's cell, which goes on filling."""
    cell = kernel.ok(command)
    assert "Restarting the kernel" in cell.stream("stdout")
    return cell


def await_text(kernel, cell, text):
    kernel.until(lambda: text in cell.stream("stdout"), 90)


@pytest.mark.each_ipykernel
@pytest.mark.each_ipython
def test_the_command_runs_the_last_text_of_each_cell_once_and_keeps_their_secrets(colab):
    kernel = colab
    kernel.ok("order = ['before the load']")
    kernel.ok(START, cellId="start")
    kernel.run("order.append('overwritten'); 1 / 0", cellId="edited")
    kernel.ok("%convcheck --report", cellId="report")
    kernel.ok("order.append('left out')", cellId="skipped")
    awaiting = "%reload_ext convmagic\nimport asyncio; await asyncio.sleep(1); order.append('awaited')"
    kernel.ok(awaiting, cellId="await")
    kernel.finish(kernel.start("order.append('the front end')", store_history=False))
    kernel.ok("order.append('deleted')\n%env GONE=1", cellId="deleted")
    for _ in range(2):
        secret = kernel.ok("order.append('edited')\n%env KEY=made_up", cellId="edited", deletedCells=["deleted"])
    kernel.ok("order.append('small')", cellId="train")
    kernel.ok("order.append('below')", cellId="below")
    kernel.run(f"{NEEDS_ROOM}\nimport tqdm\nfor _ in tqdm.trange(2): order.append('trained')", cellId="train")
    kernel.ok("order.append('after the failure')", cellId="after")
    assert "In[3] is not among" in kernel.ok("%convcheck --fix smaller-pool --rerun --skip 3").stream("stdout")

    cell = send(kernel, "%convcheck --fix smaller-pool --rerun --skip 5")
    listed = cell.stream("stdout")
    assert re.findall(r"In\[(\d+)\]  ", listed) == ["1", "2", "9", "6", "12"]
    assert "side effects happen again" in listed and "edits, moves and deletions are not seen" in listed
    kernel.until(lambda: any("In[6], cell 4" in state.get("status", "") for state in kernel.widgets.values()), 90)
    assert kernel.value("order") == ["before the load", "edited", "awaited", "trained", "trained"]  # it has waited
    verdict = cell.stream("stdout").partition("Cured")[2]
    assert (
        "ran after the failure: In[13]." in verdict and "below the failed cell or corrected since: In[11]." in verdict
    )
    assert ("2/2" in cell.stream("stderr"), kernel.env("GONE")) == (True, None)
    assert (secret.stream("stdout"), kernel.saved().count("made_up")) == ("env: KEY=made_up\n", 2)  # its two runs
    assert "already loaded" not in kernel.saved()
    assert "--keep" not in cell.stream("stdout")  # this kernel has no notebook's name
    assert 'os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.72"' in kernel.ok("%convcheck --keep").stream("stdout")
    assert "already in force" in kernel.ok("%convcheck --fix smaller-pool --rerun").stream("stdout")


@pytest.mark.soak
@pytest.mark.each_ipykernel
def test_a_click_asks_first_and_the_run_stops_at_an_interrupt_and_at_an_error(colab):
    kernel = colab
    kernel.ok(f"{START}; import jax; jax.devices()")
    sleepy = "import os, time\nif os.path.exists('wait'): print('asleep', flush=True); time.sleep(90)\n"
    own = kernel.ok(f"{sleepy}open('once', 'x')  # <made_up>", cellId="sleepy")
    failed = kernel.run(f"{NEEDS_ROOM}; trained = True")
    widget = widget_of(failed)
    question = kernel.question(widget, "rerun:smaller-pool")
    assert "&lt;made_up&gt;" in question and "not seen" in question
    assert (kernel.value("'time' in globals()"), "made_up" in kernel.saved()) == (True, False)

    (kernel.folder / "wait").touch()
    kernel.agree(widget, "rerun:smaller-pool")
    await_text(kernel, own, "asleep")
    kernel.until(lambda: any(">asleep<" in message.get("html", "") for message in kernel.custom_messages))
    waiting = kernel.start("print('trained' in globals())")
    kernel.manager.interrupt_kernel()
    assert kernel.finish(waiting).stream("stdout") == "False\n"
    assert "Interrupted at In[2], cell 2 of 3. 1 later cell did not run." in kernel.widgets[widget]["status"]

    (kernel.folder / "wait").unlink()
    kernel.agree(widget, "retry")
    await_text(kernel, failed, "Stopped by FileExistsError at In[2]")
    assert ("Cured" in failed.stream("stdout"), "FileExistsError" in own.traceback) == (False, True)
    kernel.ok("corrected = True", cellId="sleepy")
    await_text(kernel, send(kernel, "%convcheck --fix smaller-pool --rerun"), "Cured")
    assert kernel.value("corrected")
    await_text(kernel, send(kernel, "%convcheck --undo"), "Undone")


@pytest.mark.soak
def test_an_error_that_capture_swallows_stops_the_run(colab):
    kernel = colab
    kernel.ok(START)
    kernel.run("%%capture\n1 / 0")
    kernel.run(NEEDS_ROOM)
    await_text(kernel, send(kernel, "%convcheck --fix smaller-pool --rerun"), "Stopped by ZeroDivisionError at In[2]")


@pytest.mark.soak
def test_without_ids_a_text_that_may_be_overwritten_does_not_get_at_a_file(colab):
    kernel = colab
    kernel.ok(START)
    for run in "ab":
        kernel.ok(f"import os, shutil\nRUN = 'runs/{run}'; shutil.rmtree(RUN, ignore_errors=True); os.makedirs(RUN)")
    (model := kernel.folder / "runs/a/model").write_text("weights")
    kernel.run(NEEDS_ROOM)
    assert "In[2] may be an earlier text of In[3]" in kernel.ok("%convcheck --fix no-pool --rerun").stream("stdout")
    await_text(kernel, send(kernel, "%convcheck --fix smaller-pool --rerun --skip 2"), "Cured")
    assert model.read_text() == "weights"


@pytest.mark.each_ipykernel
@pytest.mark.each_ipython
@pytest.mark.soak
def test_colabs_page_is_read_and_a_long_cell_loses_neither_its_work_nor_the_old_file(colab):
    kernel = colab
    kernel.finish(kernel.start("from support import fake_colab; fake_colab.install()", store_history=False))
    (kernel.folder / "helper.py").write_text("def finish(text): open('model', 'w').write(text)")
    (kernel.folder / "model").write_text("old")
    save = "from support import seams; import helper; seams.count_any_work_as_long(); helper.finish(str(LR))"
    page = {"start": START, "rate": "LR = 0.1", "deleted": "LR = 9", "train": f"{NEEDS_ROOM}\n{save}", "below": "1 / 0"}
    *_, failed = (kernel.run(page[name], colab={"cell_id": name}) for name in list(page)[:4])

    def show(page):
        cells = [{"cell_type": "code", "metadata": {"id": k}, "source": v.splitlines(True)} for k, v in page.items()]
        (kernel.folder / "page.json").write_text(json.dumps({"cells": [{"cell_type": "markdown"}, *cells]}))

    assert "cannot be read" in kernel.question(widget_of(failed), "rerun:smaller-pool")  # Colab did not answer
    del page["deleted"]
    show({"new": "pass", **page})
    assert "has never run it" in kernel.question(widget_of(failed), "rerun:smaller-pool")
    show(page | {"rate": "LR = 0.001"})
    kernel.click(widget_of(failed), "rerun:smaller-pool")
    await_text(kernel, failed, "Cured")
    assert [path.read_text() for path in sorted(kernel.folder.glob("model*"))] == ["0.001", "old"]


def test_a_kill_during_the_restart_leaves_no_cells_text_on_disk(colab):
    kernel = colab
    kernel.ok(START)
    kernel.ok("import atexit, pathlib, time  # made_up\natexit.register(time.sleep, 9)")
    kernel.ok("atexit.register(pathlib.Path('down').touch)")
    kernel.run(NEEDS_ROOM)
    send(kernel, "%convcheck --fix smaller-pool --rerun")
    kernel.until((kernel.folder / "down").exists)
    os.kill(kernel.manager.provisioner.pid, signal.SIGKILL)
    assert [path for path in kernel.folder.rglob("*") if path.is_file() and b"made_up" in path.read_bytes()] == []


@pytest.mark.soak
def test_a_cell_that_fails_again_gets_a_card_whose_fix_runs_the_same_cells(colab):
    kernel = colab
    kernel.ok(START)
    kernel.run(NEEDS_ROOM)
    (kernel.folder / "neighbour.txt").write_text(str(fake_gpu.FULL_NEIGHBOUR + int(0.03 * fake_gpu.USABLE)))
    cell = send(kernel, "%convcheck --fix smaller-pool --rerun")
    await_text(kernel, cell, "cell 2 of 2.")
    assert "did not help" in cell.cards[0]
    kernel.agree(widget_of(cell), "rerun:grow-on-demand")
    await_text(kernel, cell, "Cured")


@pytest.mark.each_ipykernel
def test_every_request_around_a_restart_is_answered(gpu_kernel):
    kernel = gpu_kernel
    kernel.ok(
        "import atexit, pathlib, time; atexit.register(time.sleep, 1); atexit.register(pathlib.Path('down').touch)"
    )
    kernel.click(widget_of(kernel.run(NEEDS_ROOM)), "fix:smaller-pool")
    at_once = [kernel.start("ran = 1") for _ in range(3)]
    kernel.until((kernel.folder / "down").exists)
    during_shutdown = [kernel.start("ran = 2") for _ in range(3)]
    assert len({kernel.finish(request).status for request in at_once}) == 1
    assert [kernel.finish(request).status for request in during_shutdown] == ["ok"] * 3
