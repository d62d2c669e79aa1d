"""A call's plan against a GPU's pool. The GPU is faked, and the plans are XLA's for the CPU."""

import re

import pytest
from support import fake_gpu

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
    assert too_big["findings"][0]["summary"].endswith("No setting can make it fit.")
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


@pytest.mark.each_jax
def test_a_deep_step_is_planned_past_the_limit_and_falls_back_if_nothing_is_recomputed(kernel):
    kernel.ok(DEEP + "asked = seams.watch_planned_batches()")
    kernel.ok("%convcheck deep(w, x)")
    batch = kernel.report()["plan"]["batch"]
    assert max(kernel.value("asked")) > 1.3 * batch["largest"]
    assert batch["note"] is None
    kernel.ok(f"%convcheck deep(w, S(({batch['largest']}, 512, 512, 4), 'f4'))")
    assert kernel.report()["status"] == "ok"
    kernel.ok(
        "def capped(w, x):\n    assert len(x) <= max(asked) * 0.85\n    return deep(w, x)\n%convcheck capped(w, x)"
    )
    assert kernel.report()["plan"]["batch"]["largest"] == batch["largest"]


def test_a_batch_that_fits_by_recomputing_is_never_shown_as_a_problem(kernel):
    # The CPU's compiler does not recompute, so its plans are bent as the GPU's are in recorded/plans.json.
    kernel.ok(DEEP + "seams.bend_plans(lambda n: min(n, max(fake_gpu.USABLE * 0.75 * 0.98, n / 1.45)))")
    first = kernel.ok("%convcheck deep(w, x)")
    batch = kernel.report()["plan"]["batch"]
    assert "XLA may recompute" in batch["note"]
    second = kernel.ok(f"%convcheck deep(w, S(({batch['largest']}, 512, 512, 4), 'f4'))")
    report = kernel.report()
    assert (report["status"], report["plan"]["need"]) == ("ok", report["plan"]["planned"])
    for cell in (first, second):
        drafts = "".join(draft.get("text/html", "") for draft in cell.drafts)
        assert set(re.findall(r'class="cm-cause">(.*?)<', drafts)) == {"ok"}


def test_the_search_for_tiny_examples_stops_at_its_bound(kernel):
    kernel.ok(DEEP)
    kernel.ok("%convcheck deep(w, S((64, 2, 2, 4), 'f4'))")
    batch = kernel.report()["plan"]["batch"]
    assert (batch["largest"], batch["note"]) == (2**20, "The search stops there; more may fit.")
