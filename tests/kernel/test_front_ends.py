"""Kernels as Colab and VS Code set them up, and restarts that a new kernel might not survive."""

import json
import shutil
import sysconfig
import venv
from pathlib import Path

import pytest
from support import fake_gpu, seams
from support.kernel import TESTS, widget_of

FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
START = "from support import fake_gpu; fake_gpu.start_jax()"
FAIL = "fake_gpu.fail('headroom')"
RESTART = "from support import seams; seams.restart(ROUND='1')"
PATHS = "__import__('sys').path, {k: v for k, v in __import__('os').environ.items() if 'PATH' in k or 'CONVM' in k}"


@pytest.fixture
def colab(start_kernel, tmp_path):
    fake_gpu.add_to_startup(tmp_path)
    return lambda **options: start_kernel(like_colab=True, JAX_PLATFORMS="cpu", **options)


@pytest.fixture
def not_installed(colab, tmp_path):
    """A kernel like Colab's, in a Python that finds convmagic and anywidget only in the folder `lib`."""
    venv.create(tmp_path / "python", symlinks=True)
    (packages,) = tmp_path.glob("python/lib/*/site-packages")
    lib = tmp_path / "lib"
    for source, name in ((TESTS.parent / "src/convmagic", "convmagic"), (TESTS.parent / "js", "convmagic/js")):
        shutil.copytree(source, lib / name)
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "convmagic" not in entry.name:
            ((lib if entry.name.startswith("anywidget") else packages) / entry.name).symlink_to(entry)
    (lib / "beside_convmagic.py").touch()
    return colab(load=False, python=tmp_path / "python/bin/python", PYTHONPATH=str(TESTS))


@pytest.mark.each_jax
@pytest.mark.each_ipykernel
def test_in_colab_a_failure_is_explained_cured_and_undone(colab):
    kernel = colab(fresh=True)
    assert kernel.value("get_ipython().kernel.parent.transport, get_ipython().history_manager.hist_file") == (
        "ipc",
        ":memory:",
    )
    noise = "E0102 03:04:05.000000 7 timer.cc:1] Delay kernel timed out\n"
    (log,) = kernel.ok(f"{START}\nimport os; os.write(2, {noise.encode()!r});").xla_logs
    assert "Delay kernel timed out" in log

    cell = kernel.run(fake_gpu.training_cell(batch=2))
    assert (cell.status, kernel.report()["cause"], cell.xla_logs) == ("error", "headroom", [])
    assert "cublas handle" in cell.cards[0]

    kernel.fix("smaller-pool")
    kernel.finish(kernel.start("'a cell of the front end itself'", store_history=False))
    assert f"Restarted. In force: {FRACTION}=0.72" in kernel.ok(START).stream("stdout")
    kernel.ok(fake_gpu.training_cell(batch=2))

    kernel.restart_with(lambda: kernel.ok("%convcheck --undo"))
    assert "Undone" in kernel.ok("pass").stream("stdout")
    assert kernel.env(FRACTION) is None


@pytest.mark.each_ipython
def test_the_log_is_not_in_the_widgets_state(kernel):
    error = "raise ValueError('RESOURCE_EXHAUSTED: Out of memory allocating 1099511627776 bytes.')"
    flood = "for n in range(2000): os.write(2, b'E0102 03:04:05.000000 7 a.cc:1] record %d\\n' % n)"
    cell = kernel.run(f"import os\n{flood}\n{error}")
    assert "record 1999" in cell.cards[0]
    assert "record 1" not in json.dumps(kernel.widgets)
    kernel.tell(widget_of(cell), type="log")
    assert kernel.hear("log")["text"].count("a.cc:1] record") == 2000


@pytest.mark.each_ipython
def test_with_the_live_card_off_no_widget_is_made_and_the_magic_confirms(colab):
    kernel = colab()
    kernel.ok(f"%env CONVMAGIC_LIVE_CARD=0\n{START}")
    assert "%convcheck --fix smaller-pool" in kernel.run(FAIL).cards[0]
    assert "Restarting the kernel" in kernel.fix("smaller-pool").stream("stdout")
    assert f"Restarted. In force: {FRACTION}=0.72" in kernel.ok(START).stream("stdout")
    assert kernel.run(FAIL).cards
    assert (kernel.widgets, kernel.value("'anywidget' in __import__('sys').modules")) == ({}, False)


@pytest.mark.each_ipykernel
@pytest.mark.soak
def test_a_copy_found_through_sys_path_comes_back_and_leaves_the_paths_as_they_began(not_installed):
    kernel = not_installed
    fresh = kernel.value(PATHS)
    assert kernel.run("%load_ext convmagic").reply["ename"] == "ModuleNotFoundError"
    kernel.ok(f"import os, sys; sys.path.insert(0, os.path.abspath('lib'))\n%load_ext convmagic\n{START}")
    widget = widget_of(kernel.run(FAIL))
    triggers = {
        f"In force: {FRACTION}=0.72": lambda: kernel.click(widget, "fix:smaller-pool"),
        "In force: ROUND=1": lambda: kernel.ok(RESTART),  # with `lib` not yet back on the path
    }
    for confirmation, trigger in triggers.items():
        kernel.restart_with(trigger)
        kernel.tell(widget, type="hello")
        kernel.until(lambda words=confirmation: words in kernel.widgets[widget]["status"])
        assert kernel.value(PATHS) == fresh
        assert kernel.run("import beside_convmagic").reply["ename"] == "ModuleNotFoundError"


@pytest.mark.each_ipykernel
def test_a_restart_that_would_kill_the_kernel_is_refused_and_a_broken_convmagic_does_not_kill_it(not_installed):
    kernel, folder = not_installed, not_installed.folder
    kernel.ok("import sys; sys.path.append('lib')\n%load_ext convmagic\nkept = 1")
    kernel.seam("import_what_a_restart_needs()")
    needed = {
        "No module named 'zmq'": next(folder.glob("python/lib/*/site-packages/zmq")),
        "convmagic's files have been moved or removed": folder / "lib/convmagic",
        "connection file is gone": Path(kernel.manager.connection_file),
    }
    for reason, path in needed.items():
        away = path.rename(path.with_name(f"{path.name}-away"))
        assert reason in kernel.ok(RESTART).stream("stdout")
        away.rename(path)
    assert "would not start" in kernel.ok(f"%env PYTHONHOME=nowhere\n{RESTART}").stream("stdout")
    kernel.ok("import os; del os.environ['PYTHONHOME']")
    assert kernel.value("kept") == 1

    seams.half_upgrade(folder / "lib/convmagic")
    kernel.restart_with(lambda: kernel.ok(RESTART))
    assert (kernel.env("ROUND"), kernel.env("PYTHONPATH")) == ("1", str(TESTS))
    assert "half upgraded" in kernel.run("%load_ext convmagic").traceback


@pytest.mark.each_ipykernel
def test_what_vs_code_set_up_outlives_restarts(start_kernel, tmp_path):
    project = tmp_path / "project"
    (project / "data").mkdir(parents=True)
    notebook = str(project / "train.ipynb")
    kernel = start_kernel(load=False)
    kernel.ok(
        f"%cd {project}\nimport sys; sys.path.insert(0, {str(project)!r})\n"
        f"__vsc_ipynb_file__ = {notebook!r}\n%config Completer.use_jedi = False"
    )
    state = f"__vsc_ipynb_file__, __import__('os').getcwd(), get_ipython().Completer.use_jedi, {PATHS}"
    fresh = kernel.value(state)
    for _ in range(2):
        kernel.ok("%load_ext convmagic\n%cd data")
        kernel.restart_with(lambda: kernel.ok(RESTART))
        assert kernel.value(state) == fresh
