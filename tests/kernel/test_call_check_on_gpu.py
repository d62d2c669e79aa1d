"""A call's plan against a GPU's pool. The GPU is faked, and the plans are XLA's for the CPU."""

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
    assert [option["id"] for option in too_big["plan"]["options"]] == ["shrink"]  # its result alone is too big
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


@pytest.mark.soak
def test_a_suggestion_passes_its_own_check_and_each_way_out_has_its_price(kernel):
    kernel.ok(DEEP)
    kernel.ok("%convcheck deep(w, x)")
    assert kernel.report()["plan"]["caveats"] == []
    largest = kernel.report()["plan"]["batch"]["largest"]
    kernel.ok(f"%convcheck deep(w, S(({largest}, 512, 512, 4), 'f4'))")
    assert kernel.report()["status"] == "ok"
    kernel.ok(f"%convcheck deep(w, S(({largest // 8 * 12}, 512, 512, 4), 'f4'))")
    plan = kernel.report()["plan"]
    assert [option["id"] for option in plan["options"]] == ["recompute", "bfloat16", "shrink"]
    assert all(option["need"] <= plan["available"] < plan["need"] for option in plan["options"])


@pytest.mark.soak
def test_a_gpu_that_was_described_gets_no_live_reading_of_this_one(kernel):
    kernel.ok(DEEP)
    widget = widget_of(kernel.ok("%convcheck --memory 2GiB deep(w, S((64, 512, 512, 4), 'f4'))"))
    kernel.tell(widget, type="watch", view="a", sight="on-screen")
    memory = kernel.until(lambda: kernel.widgets[widget]["memory"])
    assert ("as described" in memory, "Now" in memory) == (True, False)


@pytest.mark.soak
def test_the_search_for_tiny_examples_stops_at_its_bound(kernel):
    kernel.ok(DEEP)
    kernel.ok("%convcheck deep(w, S((64, 2, 2, 4), 'f4'))")
    batch = kernel.report()["plan"]["batch"]
    assert (batch["largest"], batch["note"]) == (2**20, "The search stops there; more may fit.")
