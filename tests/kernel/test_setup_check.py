"""Bare %convcheck, with a real child process."""

import pytest
from support import fake_gpu
from support.kernel import widget_of

FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
STARTED = "bool(getattr(__import__('sys').modules.get('jax._src.xla_bridge'), '_backends', None))"


def check(kernel):
    assert len(kernel.ok("%convcheck").cards) == 1
    return kernel.report()


@pytest.mark.each_jax
def test_without_a_gpu_it_is_calm_repeatable_and_starts_nothing(kernel):
    report = check(kernel)
    assert (report["status"], report["checks"][-1]["state"]) == ("ok", "passed")
    assert check(kernel) == report
    assert not kernel.value("'jax' in __import__('sys').modules")


@pytest.mark.each_jax
def test_flags_are_put_to_the_installed_xla_and_mended_in_place(start_kernel):
    good = "--xla_force_host_platform_device_count=2"
    kernel = start_kernel(JAX_PLATFORMS="cpu", XLA_FLAGS=f"{good[2:]} --xla_nope=1 --xla_gpu_autotune_level=x")
    kernel.ok("import jax, jax.numpy as jnp\n%convcheck jnp.sin(jnp.ones(3))")
    (fix,) = kernel.report()["fixes"]
    assert (fix["env"], fix["restart"]) == ({"XLA_FLAGS": good}, False)
    assert not kernel.value(STARTED)
    kernel.ok("%convcheck --fix correct-settings")
    assert kernel.value("jax.device_count()") == 2


def test_headroom_is_cured_in_place_and_undone_in_place(on_gpu):
    kernel = on_gpu(neighbour=fake_gpu.FULL_NEIGHBOUR)
    widget = widget_of(kernel.ok("kept = 1\n%convcheck"))
    report = kernel.report()
    assert (report["cause"], report["fixes"][0]["title"]) == ("headroom", "Continue with a smaller pool")
    kernel.click(widget, "fix:smaller-pool")
    assert kernel.env(FRACTION) == "0.72"
    kernel.ok("%convcheck --undo")
    assert kernel.env(FRACTION) is None
    kernel.ok("%convcheck\n%convcheck --fix smaller-pool\n%convcheck")
    assert kernel.report()["status"] == "ok"
    kernel.ok("fake_gpu.start_jax()\n" + fake_gpu.training_cell(batch=2))
    assert kernel.value("kept") == 1


@pytest.mark.each_jax
def test_an_in_place_fix_is_refused_once_jax_has_started(on_gpu):
    kernel = on_gpu(neighbour=fake_gpu.FULL_NEIGHBOUR)
    kernel.ok("%convcheck\nimport jax; jax.devices()")
    assert "has started since" in kernel.ok("%convcheck --fix smaller-pool").stream("stdout")
    assert kernel.env(FRACTION) is None


def test_a_full_card_is_contention_and_gets_no_second_context(on_gpu):
    report = check(on_gpu(neighbour=fake_gpu.USABLE - 700 * 2**20))
    assert (report["cause"], report["checks"][-1]["state"]) == ("gpu-contention", "skipped")


@pytest.mark.each_jax
def test_a_value_set_too_late(kernel):
    kernel.ok("import jax; jax.devices();")
    kernel.ok(f"%env {FRACTION}=0.5")
    report = check(kernel)
    assert "too late" in report["findings"][0]["summary"]
    assert (report["fixes"][0]["env"], report["fixes"][0]["restart"]) == ({FRACTION: "0.5"}, True)


@pytest.mark.soak
def test_a_shadowing_cudnn_is_taken_off_the_path(on_gpu, tmp_path):
    for folder, number in (("old", "9.1.0"), ("nvidia/cudnn/lib", "9.10.2")):  # pip's is beside the plugin
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / f"libcudnn.so.{number}").write_bytes(b"0" * 4096)
    kernel = on_gpu(LD_LIBRARY_PATH=f"{tmp_path}/old:/opt/other")
    kernel.ok(f"import sys; sys.path.append('{tmp_path}')")
    assert check(kernel)["status"] == "ok"
    kernel.ok("import mmap; file = open('old/libcudnn.so.9.1.0'); loaded = mmap.mmap(file.fileno(), 0, prot=1)")
    report = check(kernel)
    assert report["findings"][0]["summary"] == "cuDNN 9.1.0 loads from LD_LIBRARY_PATH, but JAX was built with 9.8."
    kernel.fix(report["fixes"][0]["id"])
    assert kernel.env("LD_LIBRARY_PATH") == "/opt/other"


@pytest.mark.parametrize(
    ("code", "word"), [("import os; os.abort()", "signal 6"), ("while True: pass", "not finished")]
)
def test_a_child_that_crashes_or_hangs_is_a_finding(kernel, code, word):
    (kernel.folder / "jax.py").write_text(code)
    if word == "not finished":
        kernel.seam("limit_trial(seconds=2)")
    report = check(kernel)
    assert report["status"] == "undiagnosed"
    assert word in report["findings"][0]["evidence"][0]
    assert kernel.children() == []


@pytest.mark.each_ipykernel
def test_static_findings_come_first_and_an_interrupt_leaves_no_child(kernel):
    (kernel.folder / "jax.py").write_text(
        "import signal, time; signal.signal(2, signal.SIG_IGN); open('up', 'w'); time.sleep(99)"
    )
    request = kernel.start(f"%env {FRACTION}=80%\n%convcheck")
    kernel.until(lambda: (kernel.folder / "up").exists() and kernel.cells[request].cards)
    assert "80% is not a number" in kernel.cells[request].cards[0]
    kernel.manager.interrupt_kernel()
    assert kernel.finish(request).reply["ename"] == "KeyboardInterrupt"
    assert kernel.children() == []


@pytest.mark.each_jax
def test_jax_falling_back_to_the_cpu_gets_one_quiet_line(start_kernel, tmp_path):
    fake_gpu.add_to_startup(tmp_path)
    kernel = start_kernel()
    cell = kernel.ok("import jax; jax.devices();")
    assert cell.displays("text/plain") == ["convmagic: JAX runs on the CPU, because its CUDA plugin is not installed."]
    assert kernel.ok("jax.devices();").outputs == []


@pytest.mark.each_jax
@pytest.mark.parametrize("option", ["jax_platforms", "jax_platform_name"])
def test_the_cpu_chosen_in_jaxs_config_is_the_reason(on_gpu, option):
    kernel = on_gpu()
    kernel.ok(f"import jax; jax.config.update({option!r}, 'cpu')")
    assert check(kernel)["findings"][0]["summary"].startswith(f"jax.config has {option}=cpu")


def test_a_misspelt_line_that_runs_again_does_not_overwrite_its_fix(kernel):
    line = "%env XLA_PYTHON_CLIENT_PREALOCATE=false"
    kernel.ok(f"{line}\n%convcheck\n%convcheck --fix correct-settings")
    assert "overwrite" not in kernel.ok(line).stream("stdout")
    assert "already in force" in kernel.ok("%convcheck --fix correct-settings").stream("stdout")
