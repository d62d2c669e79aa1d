"""Which errors get a card, and that every other one looks as it does without convmagic."""

import re
import sys

import pytest
from support import fake_gpu

# 4 TiB of output from 256 MiB of input: no machine allocates it.
TOO_BIG = """\
import jax, jax.numpy as jnp
def layer(x, w):
    return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
x, w = jnp.ones((64, 1024, 1024, 1)), jnp.ones((1, 1, 1, 16384))
"""
POOL_FULL = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1.50GiB."


@pytest.mark.each_jax
@pytest.mark.each_python
def test_a_real_cpu_failure_gets_its_cause_shapes_and_line(kernel):
    cell = kernel.run(TOO_BIG + "jax.jit(layer)(x, w).block_until_ready()")
    report = kernel.report()
    assert cell.status == "error"
    assert cell.reply["ename"] in ("XlaRuntimeError", "JaxRuntimeError")
    assert len(cell.cards) == 1
    assert report["cause"] == "host-memory"
    (conv,) = report["convs"]
    assert (conv["result"], conv["failed"]) == ("f32[64,1024,1024,16384]", True)
    assert conv["operands"] == ["f32[64,1024,1024,1]", "f32[1,1,1,16384]"]
    assert (conv["source"]["cell"], conv["source"]["line"]) == (2, 3)
    assert not any(fix["restart"] for fix in report["fixes"])
    assert report["arrays"][0] == {"name": "x", "count": 1, "bytes": 2**28}
    assert "Out of memory allocating" in cell.traceback


@pytest.mark.each_jax
def test_the_result_of_a_failed_computation_is_not_counted_as_memory(kernel):
    kernel.run(TOO_BIG + "y = layer(x, w)\ny.block_until_ready()")
    assert [holder["name"] for holder in kernel.report()["arrays"]] == ["x", "w"]


@pytest.mark.each_jax
def test_variables_that_keep_a_failed_result_are_named(kernel):
    kernel.ok(TOO_BIG + "fine = jnp.ones(3)\nstep = jax.jit(lambda x, w: (layer(x, w), {'w': w + 1}))")
    cell = kernel.run("y, state = step(x, w)\ny.block_until_ready()")
    if not kernel.value("'state' in globals()"):
        pytest.skip("this JAX fails before it returns the results")
    assert "results are in y, state. Make them anew" in cell.cards[0]
    kernel.run("del y\nstep(x[:1, :4, :4], state['w'])[0].block_until_ready()")
    assert [note.partition(".")[0] for note in kernel.report()["notes"]] == ["A failed call's results are in state"]


@pytest.mark.each_jax
def test_a_step_that_was_compiled_for_other_shapes_before_shows_the_failing_ones(kernel):
    kernel.ok(
        TOO_BIG + "mesh = jax.sharding.Mesh(jax.devices(), 'b')\n"
        "rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec('b'))\n"
        "step = jax.jit(lambda x, w: jax.lax.with_sharding_constraint(layer(x, w), rows))\n"
        "step(x[:2, :8, :8], w).block_until_ready()"
    )
    kernel.run("step(x, w).block_until_ready()")
    assert [conv["operands"] for conv in kernel.report()["convs"]] == [["f32[64,1024,1024,1]", "f32[1,1,1,16384]"]]


@pytest.mark.each_jax
@pytest.mark.each_python
@pytest.mark.skipif(sys.version_info < (3, 11), reason="tracebacks have no columns")
def test_no_check_is_offered_for_a_call_whose_arguments_failed(kernel):
    kernel.run(TOO_BIG + "layer(jnp.ones((2**22, 1024, 1024, 1)).block_until_ready(), w)")
    assert [fix["lines"] for fix in kernel.report()["fixes"] if "%convcheck" in (fix["lines"] or "")] == []


@pytest.mark.each_jax
@pytest.mark.parametrize(
    "call",
    [
        "jax.pmap(layer, in_axes=(0, None))(x.reshape(2, 32, 1024, 1024, 1), w)",
        "jax.jit(layer)(jax.device_put(x, jax.sharding.NamedSharding("
        "jax.sharding.Mesh(jax.devices(), 'b'), jax.sharding.PartitionSpec('b'))), w)",
    ],
    ids=["pmap", "sharding"],
)
def test_failures_across_devices(start_kernel, call):
    kernel = start_kernel(JAX_PLATFORMS="cpu", XLA_FLAGS="--xla_force_host_platform_device_count=2")
    kernel.run(f"{TOO_BIG}w = jnp.ones((3, 3, 1, 16384))\n{call}.block_until_ready()")
    report = kernel.report()
    assert report["cause"] == "host-memory"
    assert report["convs"][0]["result"] == f"f32[{32 if 'pmap' in call else 64},1024,1024,16384]"


@pytest.mark.each_jax
def test_a_compile_failure_gets_operands_from_the_program_and_replaces_the_log(gpu_kernel):
    cell = gpu_kernel.run(fake_gpu.training_cell())
    report = gpu_kernel.report()
    assert report["cause"] == "headroom"
    first = report["convs"][0]
    assert (first["operands"], first["failed"]) == (["f32[32,64,64,3]", "f32[3,3,3,64]"], True)
    assert (first["source"]["cell"], first["source"]["line"]) == (3, 9)
    assert (cell.stream("stderr"), cell.xla_logs) == ("", [])
    assert "failed to create cublas handle" in cell.cards[0]
    assert len(cell.traceback.splitlines()) == 3


@pytest.mark.each_jax
@pytest.mark.each_ipykernel
def test_every_route_of_a_failure_gets_one_card_and_fails_the_cell(kernel):
    kernel.ok(
        "from support.fake_gpu import xla_error\nfrom IPython.display import display\n"
        f"def fail(*_): raise xla_error({POOL_FULL!r})\n"
        "class Lazy:\n    __repr__ = _repr_html_ = fail"
    )
    routes = {
        "plain": "fail()",
        "fast path": f"raise ValueError({POOL_FULL!r})",
        "backend": "raise RuntimeError(\"Unable to initialize backend 'cuda': INTERNAL: no supported devices\")",
        "cause": "try: fail()\nexcept Exception as e: raise KeyError('step 3') from e",
        "context": "try: fail()\nexcept Exception: undefined_name",
        "result": "Lazy()",
        "display": "display(Lazy())",
        "time": "%%time\nfail()",
        "await": "import asyncio\nawait asyncio.sleep(0)\nfail()",
        "unknown": "raise xla_error('INTERNAL: Failed to launch CUDA kernel: fusion_3')",
    }
    cells = {name: kernel.run(code) for name, code in routes.items()}
    assert {name: (cell.status, len(cell.cards)) for name, cell in cells.items()} == dict.fromkeys(routes, ("error", 1))
    assert "KeyError: 'step 3'" in cells["cause"].traceback
    assert "name 'undefined_name' is not defined" in cells["context"].traceback
    report = kernel.report()
    assert (report["status"], report["cause"]) == ("undiagnosed", None)
    assert "fusion_3" in " ".join(report["findings"][0]["evidence"])


@pytest.mark.each_jax
@pytest.mark.each_ipykernel
def test_other_errors_are_untouched(start_kernel):
    errors = [
        "1 / 0",
        "raise ValueError('INTERNAL: my own status')",
        "raise RuntimeError('CUDA out of memory, says my own code')",
        f"try: raise ValueError({POOL_FULL!r})\nexcept ValueError: raise KeyError('hidden') from None",
        "import jax.numpy as jnp\njnp.ones((2, 3)) @ jnp.ones((2, 3))",
        (fake_gpu.RECORDED / "host-callback/cell.py").read_text().replace("bad label", "CUDA_ERROR_OUT_OF_MEMORY"),
        "def broken(:",
    ]
    # XLA puts the whole Python stack into a failed callback's message, and the hooks are on it.
    shown, varying = [], r'ipykernel_\d+|  File "[^"]*steps/hooks.py", line \d+, in \w+\n'
    varying += r"|(?<=skipping hidden )\d+" * (sys.version_info < (3, 11))  # there a frame cannot leave a traceback
    for first_cell in ("pass", "%load_ext convmagic"):
        kernel = start_kernel(load=False, JAX_PLATFORMS="cpu")
        kernel.ok(first_cell)
        cells = [kernel.run(code) for code in errors]
        shown.append([(cell.status, cell.cards, re.sub(varying, "", cell.traceback)) for cell in cells])
    assert shown[0] == shown[1]


@pytest.mark.each_ipykernel
def test_tb_and_debug_see_the_real_error(kernel):
    kernel.run("def earlier(): 1 / 0\nearlier()")
    kernel.run(f"def train():\n    secret = 41\n    raise ValueError({POOL_FULL!r})\ntrain()")
    full = kernel.run("%tb")
    assert "secret" in full.traceback
    assert not full.cards
    request = kernel.start("%debug", allow_stdin=True)
    for command in ("p secret + 1", "q"):
        kernel.client.get_stdin_msg(timeout=30)
        kernel.client.input(command)
    assert "42" in kernel.finish(request).stream("stdout").split()


@pytest.mark.each_ipykernel
def test_run_all_stops(kernel):
    requests = [kernel.start(code) for code in (f"import time; time.sleep(.3); raise ValueError({POOL_FULL!r})", "1")]
    assert [kernel.finish(request).status for request in requests] == ["error", "aborted"]


@pytest.mark.each_ipykernel
@pytest.mark.parametrize(
    ("second", "cards"),
    [("INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS: an illegal memory access was encountered", 2), (POOL_FULL, 1)],
)
def test_the_error_that_ends_the_cell_is_the_one_shown(kernel, second, cards):
    cell = kernel.run(
        "from support.fake_gpu import xla_error\nimport jax\n"
        "def trial(kind, message): raise kind('trial failed') from xla_error(message)\n"
        f"try: trial(RuntimeError, {POOL_FULL!r})\nexcept RuntimeError: get_ipython().showtraceback()\n"
        f"trial(OSError, {second!r})"
    )
    last = cell.reply["traceback"][0]
    assert (second[-40:] in last, "OSError: trial failed" in last, len(cell.cards)) == (True, True, cards)


@pytest.mark.each_ipython
def test_capture_does_not_swallow_the_card(kernel):
    assert len(kernel.run(f"%%capture\nraise ValueError({POOL_FULL!r})").cards) == 1


@pytest.mark.parametrize("part", ["diagnosis", pytest.param("saved card", marks=pytest.mark.each_ipython)])
def test_a_fault_of_ours_leaves_the_traceback_and_the_log(gpu_kernel, part):
    gpu_kernel.seam(f"break_part({part!r})")
    cell = gpu_kernel.run("fake_gpu.fail('headroom')")
    assert cell.status == "error"
    assert "Failed to get configs for: 8 out of 16" in cell.traceback
    assert "fake_gpu.fail" in cell.traceback
    assert "failed to create cublas handle" in cell.xla_logs[0]


@pytest.mark.each_ipykernel
def test_loading_is_light_repeatable_and_reversible(start_kernel):
    kernel = start_kernel(load=False, fresh=True)
    state = (
        "import os, sys\nshell = get_ipython()\n"
        "state = lambda: (os.fstat(2).st_ino, shell.showtraceback, shell.find_line_magic('convcheck'),"
        " {name: list(callbacks) for name, callbacks in shell.events.callbacks.items()})\nbefore = state()"
    )
    kernel.ok(state)
    kernel.ok("%load_ext convmagic\n%load_ext convmagic\n%reload_ext convmagic")
    kernel.ok("import convmagic; convmagic.load_ipython_extension(shell)")
    assert kernel.value("sys.modules.keys() & {'jax', 'pandas', 'ipywidgets', 'anywidget', 'pynvml'}") == set()
    assert len(kernel.run(f"raise ValueError({POOL_FULL!r})").cards) == 1
    kernel.ok("%unload_ext convmagic")
    assert kernel.value("state() == before")
    assert not kernel.run(f"raise ValueError({POOL_FULL!r})").cards


@pytest.mark.each_jax
@pytest.mark.each_python
def test_arrays_are_named_and_never_kept_alive(kernel):
    kernel.ok(
        TOO_BIG + "import dataclasses, weakref\n"
        "history = [jnp.full(2**18, i) for i in range(14)]\nalias = history\n"
        "@dataclasses.dataclass\nclass State:\n    params: dict\nstate = State({'w': jnp.ones(2**20)})\n"
        "watched = weakref.ref(history[0])"
    )
    kernel.run("layer(x, w).block_until_ready()")
    arrays = {holder["name"]: (holder["count"], holder["bytes"]) for holder in kernel.report()["arrays"]}
    assert (arrays["history"], arrays["state"]) == ((14, 14 * 2**20), (1, 2**22))
    assert "alias" not in arrays
    kernel.ok("del history, alias")
    assert kernel.value("watched() is None")
