"""A call's plan against a GPU's pool. The GPU is faked, and the plans are XLA's for the CPU."""

import re

import pytest
from support import fake_gpu
from support.kernel import widget_of

GIB = 2**30
STEP = """\
from support import fake_gpu, seams
import jax
fake_gpu.start_jax(); fake_gpu.plan_calls()
S = jax.ShapeDtypeStruct
w = S((1, 1, 4, 60), "f4")
images = lambda n: S((n, 1024, 1024, 4), "f4")  # with its output, a quarter of a GiB for each
@jax.jit
def step(w, x): return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
"""
DEEP = """\
def loss(w, x):
    for _ in range(40):
        x = jax.numpy.tanh(step(w, x))
    return x.sum()
deep, w, x = jax.jit(jax.grad(loss)), S((1, 1, 4, 4), "f4"), S((4, 512, 512, 4), "f4")
jax.devices()
"""


@pytest.fixture
def kernel(on_gpu):
    kernel = on_gpu(XLA_PYTHON_CLIENT_MEM_FRACTION="0.75")
    kernel.ok(STEP)
    return kernel


def check(kernel, batch):
    kernel.ok("jax.devices()")
    kernel.ok(f"%convcheck step(w, images({batch}))")
    return kernel.report()


@pytest.mark.each_jax
def test_a_call_fits_then_needs_a_larger_pool_then_does_not_fit(kernel):
    fits = check(kernel, 8)
    plan = fits["plan"]
    assert (fits["status"], plan["platform"], plan["caveats"]) == ("ok", "gpu", [])
    assert plan["available"] == pytest.approx(0.75 * fake_gpu.USABLE, rel=0.001)
    assert plan["need"] >= 3 * 2 * GIB  # tuning holds the conv's tensors three times
    largest = plan["batch"]["largest"]
    assert check(kernel, largest)["status"] == "ok"

    too_big = check(kernel, largest * 2)
    assert too_big["cause"] == "out-of-memory"
    assert [option["id"] for option in too_big["plan"]["options"]] == ["shrink"]  # it keeps no activations
    assert not any(fix["restart"] for fix in too_big["fixes"])
    assert int(too_big["fixes"][0]["title"].split()[-1]) == pytest.approx(largest, rel=0.04)

    larger = int(largest * 1.15)
    report = check(kernel, larger)
    assert (report["cause"], report["fixes"][0]["id"]) == ("pool-too-small", "larger-pool")
    assert report["findings"][0]["summary"].startswith("It may not fit")  # XLA's own plan does
    kernel.fix("larger-pool")
    kernel.ok(STEP)
    assert check(kernel, larger)["status"] == "ok"


@pytest.mark.each_jax
def test_a_check_that_starts_jax_offers_a_restart(kernel):
    assert not kernel.value("jax._src.xla_bridge._backends")
    text = kernel.ok("%convcheck step(w, images(160))").displays("text/plain")[0]
    assert "1. Restart with a larger pool" in text


def test_a_neighbour_is_named_when_only_it_is_in_the_way(kernel, tmp_path):
    largest = check(kernel, 8)["plan"]["batch"]["largest"]
    (tmp_path / "neighbour.txt").write_text(str(30 * GIB))
    report = check(kernel, int(largest * 1.15))
    assert report["cause"] == "gpu-contention"
    assert report["findings"][0]["summary"].startswith("Another process holds 30 GiB")


def test_a_suggestion_passes_its_own_check_and_each_way_out_has_its_price(kernel):
    kernel.ok(DEEP)
    kernel.ok("%convcheck deep(w, x)")
    assert kernel.report()["plan"]["caveats"] == []
    largest = kernel.report()["plan"]["batch"]["largest"]
    kernel.ok(f"%convcheck deep(w, S(({largest}, 512, 512, 4), 'f4'))")
    assert kernel.report()["status"] == "ok"
    kernel.ok(f"%convcheck deep(w, S(({largest // 8 * 12}, 512, 512, 4), 'f4'))")
    plan = kernel.report()["plan"]
    assert [option["id"] for option in plan["options"]] == ["recompute", "accumulate", "bfloat16", "shrink"]
    assert all(option["need"] <= plan["available"] < plan["need"] for option in plan["options"])


def test_after_a_real_failure_one_click_shows_the_plan_and_another_fits_the_step(kernel):
    kernel.ok(DEEP + "ran = []\n@jax.jit\ndef train(w, x): ran.append(1); return deep(w, x)\noriginal = train")
    kernel.ok("w, small = jax.numpy.ones((1, 1, 4, 4)), jax.numpy.ones((1, 2, 2, 4)); train(w, small)")
    cell = kernel.run(
        "x = S((2048, 512, 512, 4), 'f4')\nif not ran: train(w, x)\n"
        "raise fake_gpu.xla_error('RESOURCE_EXHAUSTED: Out of memory while trying to allocate 320GiB.')"
    )
    report, widget = kernel.report(), widget_of(cell)
    assert [fix["id"] for fix in report["fixes"]] == ["recompute", "plan", "shrink"]
    assert (kernel.value("ran"), "No setting" in cell.cards[0], "320 GiB that did not fit" in cell.cards[0]) == (
        [1],
        False,
        True,
    )
    kernel.click(widget, "fix:plan")
    kernel.until(lambda: "Alive at the peak" in kernel.widgets[widget]["card"] and "Alive at the peak" in cell.cards[0])
    assert "accumulate" in [fix["id"] for fix in kernel.report()["fixes"]]
    kernel.click(widget, "fix:recompute")
    assert ("convmagic.fit(train)" in kernel.widgets[widget]["status"], kernel.value("train is original")) == (
        True,
        False,
    )
    kernel.click(widget, "undo")
    assert kernel.value("train is original")
    for said in ("now recomputes", "fitted already"):
        kernel.click(widget, "fix:recompute")
        assert said in kernel.widgets[widget]["status"]


def test_a_gpu_that_was_described_gets_no_live_reading_of_this_one(kernel):
    kernel.ok(DEEP)
    widget = widget_of(kernel.ok("%convcheck --memory 2GiB deep(w, S((64, 512, 512, 4), 'f4'))"))
    kernel.tell(widget, type="watch", view="a", sight="on-screen")
    memory = kernel.until(lambda: kernel.widgets[widget]["memory"])
    assert ("as described" in memory, "Now" in memory) == (True, False)


def test_a_step_that_is_no_variable_gets_the_lines_that_fit_it_and_a_fitted_one_does_not(kernel):
    kernel.ok(DEEP + "def train(w, x): return deep(w, x)\nclass Trainer: step = jax.jit(train)")
    failing = (
        "Trainer.step(jax.numpy.ones((1, 1, 4, 4)), jax.numpy.ones((1, 2, 2, 4)))\n"
        "raise fake_gpu.xla_error('RESOURCE_EXHAUSTED: Out of memory while trying to allocate 320GiB.')"
    )
    cell = kernel.run(failing)
    fix = kernel.report()["fixes"][0]
    assert (fix["id"], "train = convmagic.fit(train)" in fix["lines"]) == ("recompute", True)
    assert "Recomputing may make it fit" in cell.cards[0]
    assert "yours to do" in kernel.ok("%convcheck --fix recompute").stream("stdout")
    kernel.run("import convmagic; Trainer.step = convmagic.fit(jax.jit(train))\n" + failing)
    assert [fix["id"] for fix in kernel.report()["fixes"]] == ["shrink"]


def test_the_lines_for_bfloat16_work_with_flaxs_batch_norm(kernel):
    model = (
        "class Net(nn.Module):\n    @nn.compact\n    def __call__(self, x):\n"
        "        for _ in range(4): x = nn.relu(BatchNorm(False)(Dense(512)(x)))\n        return x.astype('f4').sum()\n"
        "state, x = jax.eval_shape(Net().init, jax.random.key(0), S((1, 512), 'f4')), S((2**24, 512), 'f4')\n"
        "train = jax.jit(jax.grad(lambda state, x: Net().apply(state, x, mutable='batch_stats')[0]))\n"
        "%convcheck train(state, x)"
    )
    kernel.ok("jax.devices(); from flax import linen as nn; from flax.linen import BatchNorm, Dense")
    kernel.ok(model)
    (lines,) = (fix["lines"] for fix in kernel.report()["fixes"] if fix["id"] == "bfloat16")
    kernel.ok(f"{lines}\n{model}")
    program = kernel.value("train.lower(state, x).as_text()")
    assert set(re.findall(r"(?m)dot_general.*x(\w+)>$", program)) == {"bf16"}
    assert "bfloat16" not in [fix["id"] for fix in kernel.report()["fixes"]]


def test_the_search_for_tiny_examples_stops_at_its_bound(kernel):
    kernel.ok(DEEP)
    kernel.ok("%convcheck deep(w, S((64, 2, 2, 4), 'f4'))")
    batch = kernel.report()["plan"]["batch"]
    assert (batch["largest"], batch["note"]) == (2**20, "The search stops there; more may fit.")
