"""%convcheck on a call, with real JAX, Flax and Equinox on the CPU."""

import re

import pytest
from support.kernel import Kernel

pytestmark = pytest.mark.xdist_group("calls")

BASE = """\
%load_ext convmagic
import functools, jax, jax.numpy as jnp, numpy as np
from jax import lax, ShapeDtypeStruct as S
from support import seams
def ram(mib): seams.set_ram(mib * 2**20)
def conv(x, w): return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
def loss(params, images, labels):
    return ((conv(jnp.tanh(conv(images, params["a"])), params["b"]).mean((1, 2)) @ params["head"] - labels) ** 2).mean()
def update(params, images, labels, *, rate=0.1, train=True):
    gradients = jax.grad(loss)(params, images, labels)
    return jax.tree.map(lambda p, g: p - rate * g, params, gradients) if train else params
params = {"a": jnp.ones((3, 3, 3, 32)), "b": jnp.ones((3, 3, 32, 32)), "head": jnp.ones((32, 10))}
images, labels = jnp.ones((32, 64, 64, 3)), jnp.ones((32, 10))
step = jax.jit(update, static_argnames="train", donate_argnums=0)
"""


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    flags = "--xla_force_host_platform_device_count=2"
    kernel = Kernel(tmp_path_factory.mktemp("calls"), JAX_PLATFORMS="cpu", XLA_FLAGS=flags)
    kernel.ok(BASE)
    yield kernel
    kernel.close()


@pytest.fixture
def kernel(shared_kernel):
    shared_kernel.ok("ram(4096)")
    return shared_kernel


def check(kernel, call):
    assert len(kernel.ok(f"%convcheck {call}", 500).cards) == 1
    return kernel.report()


def kinds(report):
    return sorted(conv["kind"] for conv in report["convs"])


@pytest.mark.each_jax
def test_a_jitted_step(kernel):
    report = check(kernel, "params = step(params, images, labels=labels, train=True)")
    assert report["status"] == "ok"
    assert kinds(report) == ["backward-filter", "backward-filter", "backward-input", "forward", "forward"]
    first = report["convs"][0]
    assert (first["layer"], first["flops"]) == ("params['a']", 2 * 32 * 64 * 64 * 32 * 27)
    assert {conv["layer"] for conv in report["convs"]} == {"params['a']", "params['b']"}
    # The head also starts with 32, but it is no part of the batch.
    assert (report["plan"]["batch"]["names"], report["plan"]["batch"]["axis"]) == (["images", "labels"], 0)
    assert kernel.value("float(params['a'].sum())") == 864


def test_the_room_for_a_call_counts_its_arguments_that_are_there_already(kernel):
    kernel.ok("ram(10)")  # the images take 1.5 MiB
    summary = check(kernel, "step(params, images, labels)")["findings"][0]["summary"]
    assert summary.endswith("of RAM, and 11.5 MiB is available to it.")


def test_the_largest_batch_fits_and_is_near_the_limit(kernel):
    kernel.ok("ram(40)")
    report = check(kernel, "step(params, S((256, 64, 64, 3), 'f4'), S((256, 10), 'f4'))")
    largest, available = report["plan"]["batch"]["largest"], report["plan"]["available"]
    fixes = {fix["id"]: fix for fix in report["fixes"]}
    assert (report["cause"], fixes["shrink"]["title"]) == ("host-memory", f"Cut the batch from 256 to {largest}")
    kernel.ok(
        "def planned(n):\n"
        "    s = step.lower(params, S((n, 64, 64, 3), 'f4'), S((n, 10), 'f4')).compile().memory_analysis()\n"
        "    return s.argument_size_in_bytes + s.output_size_in_bytes - s.alias_size_in_bytes + s.temp_size_in_bytes"
    )
    assert kernel.value(f"planned({largest})") <= available < kernel.value(f"planned({int(largest * 1.2) + 1})")


def test_at_batch_one_the_largest_image_is_given(kernel):
    kernel.ok("ram(100)")
    report = check(kernel, "step(params, S((1, 2048, 2048, 3), 'f4'), labels[:1])")
    side, other = report["plan"]["batch"]["largest_image"]
    assert side == other < 2048
    assert check(kernel, f"step(params, S((1, {side}, {side}, 3), 'f4'), labels[:1])")["status"] == "ok"


@pytest.mark.each_jax
def test_convs_inside_control_flow_and_custom_rules(kernel):
    kernel.ok(
        "@jax.custom_jvp\ndef custom(x, w): return conv(x, w)\n"
        "custom.defjvp(lambda p, t: (conv(*p), conv(t[0], p[1])))\n"
        "def nested(x, w):\n"
        "    x = lax.scan(lambda x, _: (conv(x, w), None), x, None, length=7)[0]\n"
        "    x = lax.cond(x.sum() > 0, lambda x: conv(x, w), lambda x: x, x)\n"
        "    x = jax.checkpoint(conv)(x, w)\n"
        "    return custom(jax.vmap(lambda one: conv(one[None], w)[0])(x), w)"
    )
    report = check(kernel, "nested(jnp.ones((2, 8, 8, 32)), params['b'])")
    once = 2 * 2 * 8 * 8 * 32 * 9 * 32
    assert [conv["flops"] // once for conv in report["convs"]] == [7, 1, 1, 1, 1]
    assert report["status"] == "ok"
    gradient = check(
        kernel, "jax.grad(lambda x, w: (jax.checkpoint(conv)(x, w) ** 2).sum(), (0, 1))(images, params['a'])"
    )
    assert set(kinds(gradient)) == {"forward", "backward-input", "backward-filter"}


@pytest.mark.parametrize(
    ("call", "word"),
    [
        ("conv(S((2, 8, 8, 3), 'i4'), S((3, 3, 3, 4), 'i4'))", "int32"),
        (
            "jax.grad(lambda w, x: lax.conv(x, w, (1,) * 4, 'SAME').sum())(jnp.ones((2,) * 6), jnp.ones((2,) * 6))",
            "aborts",
        ),
        (
            "jax.grad(lambda w, x: conv(x, w).astype('f4').sum())"
            "(S((3, 3, 4, 8), jnp.float8_e4m3fn), S((2, 8, 8, 4), jnp.float8_e4m3fn))",
            "float8",
        ),
    ],
)
def test_convs_that_would_fail_on_a_gpu_are_found_and_not_compiled(kernel, call, word):
    report = check(kernel, call)
    assert (report["cause"], report["convs"][0]["failed"], report["plan"]["planned"]) == (
        "unsupported-conv",
        True,
        None,
    )
    assert word in report["findings"][0]["summary"]


def test_groups_that_vmap_made_are_told_from_the_users_own(kernel):
    per_example = "jax.vmap(jax.grad(lambda w, x: (conv(x[None], w) ** 2).sum()), (None, 0))(params['a'], images)"
    report = check(kernel, per_example)
    assert (report["cause"], report["fixes"][0]["id"]) == ("slow-conv", "map-instead")
    kernel.ok(
        "def depthwise(w, xs):\n"
        "    one = lambda x: lax.conv_general_dilated(x[None], w, (1,), 'SAME', feature_group_count=4)\n"
        "    return (jax.vmap(one)(xs) ** 2).sum()"
    )
    assert check(kernel, "jax.grad(depthwise, (0, 1))(jnp.ones((4, 1, 3)), jnp.ones((8, 4, 16)))")["status"] == "ok"


def test_a_batch_that_the_step_splits_is_searched_in_multiples(kernel):
    kernel.ok(
        "ram(100)\n@jax.jit\ndef in_parts(w, x):\n"
        "    return lax.map(lambda part: conv(part, w).sum(), x.reshape(4, -1, 64, 64, 3))"
    )
    batch = check(kernel, "in_parts(params['a'], images[:12])")["plan"]["batch"]
    assert (batch["size"], batch["largest"] % 4, batch["largest"] > 200) == (12, 0, True)
    assert batch["note"] == "The call takes multiples of 4."


def test_neither_a_data_set_nor_a_key_is_the_batch(kernel):
    kernel.ok("data, rows = S((5000, 16, 16, 3), 'f4'), jnp.arange(8)")
    batch = check(kernel, "(lambda w, x, i: conv(x[i], w))(params['a'], data, rows)")["plan"]["batch"]
    assert (batch["names"], batch["size"]) == (["rows"], 8)
    assert check(kernel, "(lambda w, x: conv(x[:8], w))(params['a'], data)")["plan"]["batch"] is None
    kernel.ok("def dropped(w, x, key): return conv(x, w) * jax.random.normal(key)")
    batch = check(kernel, "dropped(params['a'], images[:2], jax.random.PRNGKey(0))")["plan"]["batch"]
    assert (batch["names"], batch["largest"] > 2) == (["images[:2]"], True)


def test_unused_donation_is_named(kernel):
    small = "(params, images[:1, :4, :4], labels[:1])"
    assert check(kernel, f"step{small}")["plan"]["donation_saving"] == 0
    assert check(kernel, f"jax.jit(update){small}")["plan"]["donation_saving"] == 4 * (864 + 9216 + 320)


@pytest.mark.each_jax
def test_pmap_and_sharding_give_the_batch_for_each_device(kernel):
    kernel.ok(
        "mapped = jax.pmap(update, in_axes=(None, 0, 0))\n"
        "rows = jax.sharding.NamedSharding(jax.sharding.Mesh(jax.devices(), 'b'), jax.sharding.PartitionSpec('b'))\n"
        "x, y = jax.device_put((images, labels), rows)\nram(200)"
    )
    one = check(kernel, "step(params, images, labels)")["plan"]["batch"]["largest"]
    calls = {1: "mapped(params, images.reshape(2, 16, 64, 64, 3), labels.reshape(2, 16, 10))", 0: "step(params, x, y)"}
    for axis, call in calls.items():
        batch = check(kernel, call)["plan"]["batch"]
        assert (batch["axis"], batch["size"], batch["devices"]) == (axis, 32, 2)
        assert batch["largest"] == pytest.approx(2 * one, rel=0.15)


def test_shapes_inside_shard_map_are_not_divided_again(kernel):
    kernel.ok(
        "try: from jax import shard_map\nexcept ImportError: from jax.experimental.shard_map import shard_map\n"
        "P, mesh = jax.sharding.PartitionSpec, jax.sharding.Mesh(jax.devices(), 'b')\n"
        "by_hand = shard_map(conv, mesh=mesh, in_specs=(P('b'), P()), out_specs=P('b'))\n"
        "def sizes(f): return seams.sizes_on_one_device(jax.jit(f), x=spread, w=params['a'])\n"
        "spread = jax.device_put(images, jax.sharding.NamedSharding(mesh, P('b')))"
    )
    assert kernel.value("sizes(by_hand), sizes(conv)") == ((16 * 64 * 64 * 35 + 864) * 4,) * 2


@pytest.mark.soak
def test_resnet_50(kernel):
    kernel.ok("from support.models import training\ntrain, state, batch = training('resnet50', 4)")
    report = check(kernel, "--memory 16GiB train(state, batch)")
    assert len(report["convs"]) == 53 * 3 - 1
    assert report["convs"][1]["layer"] == "ResNet50/Bottleneck_0/Conv_0"
    assert report["plan"]["batch"]["names"] == ["batch['image']", "batch['label']"]
    shares = {share["name"]: share["bytes"] for share in report["plan"]["shares"]}
    assert shares["optimiser state"] == pytest.approx(2 * shares["parameters and other state"], rel=0.01)


NNX = """\
import optax
from flax import nnx
class Net(nnx.Module):
    def __init__(self, rngs):
        self.stem, self.norm = nnx.Conv(3, 8, (3, 3), rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
    def __call__(self, x):
        return self.norm(self.stem(x)).mean()
model = Net(nnx.Rngs(0))
new_style = hasattr(nnx, "ModelAndOptimizer")
optimiser = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
@nnx.jit
def nnx_step(model, optimiser, x):
    value, gradients = nnx.value_and_grad(lambda model: model(x))(model)
    optimiser.update(*([model] if new_style else []), gradients)
    return value
def closure(x): return nnx_step(model, optimiser, x)
values = lambda: [leaf.tolist() for leaf in jax.tree.leaves(nnx.state((model, optimiser)))]
before = values()
"""


@pytest.mark.each_jax
@pytest.mark.soak
def test_nnx_models_are_left_whole(kernel):
    if kernel.value("jax.__version_info__") < (0, 5):
        pytest.skip("NNX was experimental then")
    kernel.ok(NNX)
    report = check(kernel, "nnx_step(model, optimiser, images)")
    assert {conv["layer"] for conv in report["convs"]} == {"model.stem"}
    assert report["plan"]["batch"]["names"] == ["images"]
    assert "optimiser state" in [share["name"] for share in report["plan"]["shares"]]
    assert check(kernel, "closure(images)")["plan"]["need"] == report["plan"]["need"]
    if kernel.value("hasattr(nnx, 'cached_partial')"):
        kernel.ok("cached = nnx.cached_partial(nnx_step, model, optimiser)")
        assert check(kernel, "cached(images)")["plan"]["need"] == report["plan"]["need"]
    assert kernel.value("values() == before")
    kernel.ok("closure(images)")
    assert kernel.value("values() != before")


def test_equinox(kernel):
    kernel.ok(
        "import equinox as eqx\nkey = jax.random.PRNGKey(0)\n"
        "net = eqx.nn.Sequential([eqx.nn.Conv2d(3, 8, 3, key=key), eqx.nn.Lambda(jnp.tanh),"
        " eqx.nn.Conv2d(8, 8, 3, key=key)])\n"
        "@eqx.filter_jit\n@eqx.filter_grad\ndef gradient(net, xs): return jax.vmap(net)(xs).var()"
    )
    report = check(kernel, "gradient(net, S((8, 3, 32, 32), 'f4'))")
    assert {conv["layer"] for conv in report["convs"]} == {"net.layers[0]", "net.layers[2]"}
    assert (report["status"], report["plan"]["batch"]["size"]) == ("ok", 8)
    assert report["plan"]["batch"]["largest"] > 8
    assert "net.layers[0]" in [row["name"] for row in report["plan"]["peak"]]


def test_the_batch_axis_can_be_named(kernel):
    kernel.ok("def time_major(w, frames): return conv(frames.swapaxes(0, 1), w)")
    batch = check(kernel, "--batch frames:1 time_major(params['a'], frames=S((16, 5, 16, 3), 'f4'))")["plan"]["batch"]
    assert (batch["axis"], batch["size"]) == (1, 5)
    kernel.ok("batch = {'image': images}\ndef from_dict(w, batch): return conv(batch['image'], w)")
    assert check(kernel, "--batch image from_dict(params['a'], batch)")["plan"]["batch"]["names"] == ["batch['image']"]


def test_the_height_of_one_example_is_no_batch(kernel):
    assert check(kernel, "(lambda w, x: conv(x[None], w))(params['a'], images[0])")["plan"]["batch"] is None


def test_a_call_below_the_cell_magic_is_not_passed_as_a_clean_log(kernel):
    cell = kernel.run("%%convcheck\nstep(params,\n     images, labels)")
    assert (cell.cards, "takes a log" in cell.stream("stderr")) == ([], True)
    assert "--batch images" in kernel.ok("%convcheck --help").stream("stdout")


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("step", "type a call"),
        ("step(params,", "type a call"),
        ("missing(params)", "run the cell that defines it"),
        ("images(params)", "no function"),
        ("float(loss(params, images, labels))", "would run the call"),
        ("loss(params, images, labels).block_until_ready()", "would run the call"),
        ("--batch nope step(params, images, labels)", "one of params, images, labels"),
        ("--batch images", "goes before a call"),
        ("--batch 256 step(params, images, labels)", "takes no size"),
        ("np.zeros(3)", "only JAX calls"),
    ],
)
def test_a_bad_line_gets_one_line_that_says_what_to_type(kernel, line, hint):
    cell = kernel.run(f"%convcheck {line}")
    assert (cell.status, cell.cards) == ("error", [])
    assert re.fullmatch(rf"UsageError: .*{hint}.*\n", cell.stream("stderr"))


def test_a_real_failure_offers_the_line_that_finds_the_batch(kernel):
    kernel.run("big = jnp.ones((64, 1024, 1024, 1))\ny = conv(big, jnp.ones((1, 1, 1, 16384))).block_until_ready()")
    line = kernel.report()["fixes"][0]["lines"]
    assert line.endswith("\n%convcheck conv(big, jnp.ones((1, 1, 1, 16384)))")
    kernel.ok(line)
    assert kernel.report()["plan"]["batch"]["largest_image"]


# What the plan says


def options(report):
    return {option["id"]: option for option in report["plan"]["options"]}


def test_convs_that_do_not_grow_with_the_batch_rule_out_a_suggestion(kernel):
    kernel.ok(
        "@jax.jit\ndef gan(d, g, real):\n"
        "    fake = conv(jax.random.normal(jax.random.PRNGKey(0), (32, 64, 64, 3)), g)\n"
        "    return jax.grad(lambda d: jnp.tanh(conv(real, d)).mean() - jnp.tanh(conv(fake, d)).mean())(d)"
    )
    batch = check(kernel, "--batch images gan(params['a'], S((1, 1, 3, 3), 'f4'), images)")["plan"]["batch"]
    assert (batch["largest"], "stayed at a batch of 32 when images grew" in batch["note"]) == (None, True)


def test_weights_that_feed_the_first_conv_are_no_batch_and_names_are_taken_as_they_are(kernel):
    kernel.ok(
        "def generate(p, real):\n    z = jnp.ones((len(real), 20)) @ p['optical_flow']\n"
        "    with jax.named_scope('body'): return ((conv(z.reshape(-1, 8, 8, 4), p['w']) - real) ** 2).mean()\n"
        "p, real = {'optical_flow': S((20, 256), 'f4'), 'w': S((3, 3, 4, 1), 'f4')}, S((64, 8, 8, 1), 'f4')"
    )
    report = check(kernel, "jax.jit(jax.grad(generate))(p, real)")
    batch = report["plan"]["batch"]
    assert (batch["names"], batch["size"], batch["largest"] > 64) == (["real"], 64, True)
    assert report["convs"][0]["layer"] == "body"
    assert "optimiser state" not in [share["name"] for share in report["plan"]["shares"]]


def test_the_peak_adds_up_and_an_attention_matrix_leads_it_in_a_step_with_no_conv(kernel):
    kernel.ok("def attend(w, x):\n    h = x @ w\n    return (jax.nn.softmax(h @ h.mT) @ h).sum()")
    plan = check(kernel, "jax.jit(jax.grad(attend))(S((8, 8), 'f4'), S((8, 16384, 8), 'f4'))")["plan"]
    top = next(row for row in plan["peak"] if row["source"])
    assert ("[8,16384,16384]" in top["name"], "softmax" in top["source"]["code"]) == (True, True)
    assert sum(row["bytes"] for row in plan["peak"]) == plan["planned"] == max(plan["curve"])
    assert [row["bytes"] for row in plan["peak"]] == sorted((row["bytes"] for row in plan["peak"]), reverse=True)
    assert (len(plan["batch"]["names"]), plan["batch"]["size"]) == (1, 8)


DEEP = """\
def block(h, filters):
    for w in filters: h = jnp.tanh(h @ w)
    return h
def scanned_loss(ws, x): return lax.scan(lambda h, w: (block(h, w), None), x, ws)[0].sum()
scanned, ws, x = jax.jit(jax.grad(scanned_loss)), np.full((8, 4, 32, 32), 0.02, "f4"), np.ones((4096, 32), "f4")
ram(16)
"""


SPREAD = """\
import convmagic, warnings
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
mesh = Mesh(jax.devices(), "b")
rows, everywhere = NamedSharding(mesh, P("b")), NamedSharding(mesh, P())
ws = [np.random.default_rng(i).normal(0, 0.2, (32, 32)).astype("f4") for i in range(24)]
x = jax.device_put(np.random.default_rng(0).normal(size=(4096, 32)).astype("f4"), rows)
gradient = jax.grad(lambda ws, x: (block(x, ws) ** 2).mean(), (0, 1))
def on_one_device(step):
    s = step.lower(ws, x).compile().memory_analysis()
    return s.argument_size_in_bytes + s.output_size_in_bytes + s.temp_size_in_bytes
"""


@pytest.mark.parametrize(
    "step",
    [
        "jax.jit(gradient)",
        "jax.jit(gradient, in_shardings=(everywhere, rows), out_shardings=everywhere)",
        "jax.jit(jax.shard_map(gradient, mesh=mesh, in_specs=(P(), P('b')), out_specs=(P(), P('b'))))",
    ],
    ids=["sharded arguments", "declared shardings", "shard_map"],
)
@pytest.mark.soak
def test_a_fitted_step_keeps_its_shardings_and_meets_the_budget_on_each_device(kernel, step):
    if kernel.value("jax.__version_info__") < (0, 7):
        pytest.skip("fit needs a newer JAX")
    kernel.ok(f"{DEEP}{SPREAD}spread = {step}\nbudget = on_one_device(spread) * 0.6")
    kernel.ok("fitted = convmagic.fit(spread, int(budget))")
    cell = kernel.ok("pair = [jax.tree.leaves(f(ws, x)) for f in (fitted, spread)]")
    assert (cell.stream("stderr"), kernel.value("on_one_device(fitted) <= budget")) == ("", True)
    same = "a.sharding.is_equivalent_to(b.sharding, 2) and np.allclose(a, b, 1e-4, 1e-5 * abs(b).max())"
    assert kernel.value(f"all({same} for a, b in zip(*pair))")


def test_weights_under_pmap_count_whole_on_each_device(kernel):
    kernel.ok(
        "gradient = jax.grad(lambda w, x: jnp.tanh(conv(x, w)).sum())\n"
        "mapped = jax.pmap(lambda w, x: lax.pmean(gradient(w, x), 'b'), 'b', in_axes=(None, 0), out_axes=None)"
    )
    plan = check(kernel, "mapped(S((1, 1, 1024, 1024), 'f4'), S((2, 8, 8, 8, 1024), 'f4'))")["plan"]
    assert {share["name"]: share["bytes"] for share in plan["shares"]} == {
        "parameters and other state": 2**22,
        "batch": 2**21,
    }


@pytest.mark.parametrize("jit", ["eqx.filter_jit", "jax.jit"])
def test_the_line_that_donates_runs_in_the_steps_own_library(kernel, jit):
    kernel.ok(
        f"import equinox as eqx\nram(6)\nw = S((1024, 1024), 'f4')\nscale = {jit}(lambda w, x: w * (x @ w).sum())"
    )
    kernel.ok(options(check(kernel, "scale(w, S((2, 1024), 'f4'))"))["donate"]["code"])
    kernel.ok("w = jnp.ones((1024, 1024)); scale(w, jnp.ones((2, 1024)))")
    assert kernel.value("w.is_deleted()")


def test_the_line_that_donates_keeps_an_earlier_donation_and_reaches_keywords_and_attributes(kernel):
    kernel.ok(
        "ram(14)\nclass Holder: pass\nholder, w = Holder(), S((1024, 1024), 'f4')\n"
        "holder.step = jax.jit(lambda a, b, x, c: (a + (x @ a).sum(), b + 1, c + 1), donate_argnums=0)"
    )
    call = "holder.step(w, w, S((2, 1024), 'f4'), c=w)"
    option = options(check(kernel, call))["donate"]
    kernel.ok(option["code"])
    assert [check(kernel, call)["plan"]["need"], option["need"]] == pytest.approx([12 * 2**20] * 2, rel=0.01)


def test_a_call_of_two_jits_needs_what_both_need(kernel):
    kernel.ok(
        "backbone, head = jax.jit(conv), jax.jit(lambda p, h: jnp.sort(h @ p).sum())\n"
        "def both(w, p, x): return head(p, backbone(x, w))\nwide = S((32, 64), 'f4')"
    )
    plain, jitted = (check(kernel, f"{f}(params['a'], wide, images)")["plan"] for f in ("both", "jax.jit(both)"))
    assert plain["need"] == jitted["need"] > 2**25
    assert "not one jitted step" in plain["caveats"][0]


def test_a_product_counts_although_the_cpus_plan_may_leave_it_out(kernel):
    kernel.ok("attention = jax.jit(lambda h: jax.nn.softmax(h @ h.mT) @ h)")
    assert check(kernel, "attention(S((4, 8192, 8), 'f4'))")["plan"]["need"] >= 2**30


def test_a_long_chain_of_cheap_operations_is_counted(kernel):
    kernel.ok(
        "def chain(w, x):\n    h = x[:, :, None] * w[0]\n"
        "    for _ in range(30): h = jnp.tanh(h * w[1] + h.mean(1, keepdims=True))\n    return h.mean()"
    )
    plan = check(kernel, "--memory 1GiB jax.jit(jax.grad(chain))(S((2, 512), 'f4'), S((128, 512), 'f4'))")["plan"]
    assert plan["peak"][0]["source"] and plan["planned"] > 10 * 2**27  # each layer's result takes 2**27


@pytest.mark.soak
def test_the_suggestion_passes_its_own_check_when_the_weights_dwarf_the_checked_batch(kernel):
    kernel.ok(
        f"{DEEP}ram(3072)\nws = [S((4096, 4096), 'f4')] * 8\n@functools.partial(jax.jit, donate_argnums=(0, 1))\n"
        "def heavy(ws, ms, x):\n    gradient = jax.grad(lambda ws: block(x, ws).sum())(ws)\n"
        "    ms = jax.tree.map(lambda m, g: 0.9 * m + g, ms, gradient)\n"
        "    return jax.tree.map(jnp.subtract, ws, ms), ms"
    )

    def at(size):
        return check(kernel, f"heavy(ws, ws, S(({size}, 4096), 'f4'))")

    largest = at(8)["plan"]["batch"]["largest"]
    assert (at(largest)["status"], at(largest * 5 // 4)["status"]) == ("ok", "problem")


@pytest.mark.parametrize(
    ("body", "shapes", "found"),
    [
        ("jnp.tanh(x @ w) * other", "(24, 10, 32), (10, 32)", (24, 0)),
        ("lax.scan(lambda h, row: (jnp.tanh(h @ w + row), None), x[0], x)[0] * other", "(50, 24, 32), (32,)", (24, 1)),
        (
            "lax.scan(lambda h, row: (h @ w + row, None), x[:, 0], x.swapaxes(0, 1))[0]",
            "(32, 9, 32), ()",
            (32, 0),
        ),
    ],
    ids=["a mask comes last", "time comes first", "as wide as the batch is long"],
)
def test_with_no_conv_the_batch_is_the_length_that_the_products_have(kernel, body, shapes, found):
    kernel.ok(
        f"rnn = jax.jit(jax.grad(lambda w, x, other: ({body}).sum()))\n"
        f"w, x, other = (S(shape, 'f4') for shape in [(32, 32), {shapes}])"
    )
    batch = check(kernel, "rnn(w, x, other)")["plan"]["batch"]
    assert ((batch["size"], batch["axis"]), batch["names"], batch["largest"] > 100) == (found, ["x"], True)


@pytest.mark.soak
def test_another_gpu_is_planned_for_without_one_and_a_script_gets_the_same_report(kernel):
    kernel.ok("many = S((8192, 64, 64, 3), 'f4'), S((8192, 10), 'f4')")
    small, large = (check(kernel, f"--memory {size} step(params, *many)") for size in ("8GiB", "80 GiB"))
    assert (small["cause"], large["status"], large["plan"]["estimate"]) == ("out-of-memory", "ok", True)
    assert small["plan"]["available"] == pytest.approx(6 * 2**30, rel=0.01)
    assert "XLA cannot confirm it" in small["plan"]["caveats"][0]
    assert "12GiB" in kernel.run("%convcheck --memory lots step(params, *many)").stream("stderr")
    theirs = kernel.value("__import__('convmagic').plan(step, params, images, labels).to_dict()['plan']")
    ours = check(kernel, "step(params, images, labels)")["plan"]
    assert [theirs[key] for key in ("need", "batch")] == [ours[key] for key in ("need", "batch")]


@pytest.mark.parametrize("call", ["step", "jax.jit(update)"])
def test_the_lines_of_a_card_for_another_gpu_make_its_check_pass(kernel, call):
    line = f"--memory 8GiB {call}(params, S((8192, 64, 64, 3), 'f4'), S((8192, 10), 'f4'))"
    kernel.ok(f"original = step\n{check(kernel, line)['fixes'][0]['lines']}")
    report = check(kernel, line)
    kernel.ok("step = original\n%convcheck --undo")
    assert (report["status"], report["plan"]["batch"]["size"]) == ("ok", 8192)


def test_a_card_has_one_figure_for_what_is_available(kernel):
    report = check(kernel, "--memory 810MiB step(params, S((256, 64, 64, 3), 'f4'), S((256, 10), 'f4'))")
    assert "can give 210 MiB" in report["findings"][0]["summary"]


# What the check leaves as it was


@pytest.mark.each_jax
def test_the_real_call_does_not_get_the_checks_trace(kernel):
    kernel.ok("rate = 1.0\nf = jax.jit(lambda x, w: conv(x, w).mean() * rate)")
    check(kernel, "f(images, params['a'])")
    kernel.ok("rate = 0.0")
    assert kernel.value("float(f(images, params['a']))") == 0


# Python drops an interrupt that lands in a finaliser, so this says when the check only waits for XLA.
SLOW_COMPILE = """\
import pathlib, sys, threading, time, traceback, jax.stages as s
def slow(*_):
    def frames(): return [f.f_code.co_name for f, _ in traceback.walk_stack(sys._current_frames()[cell_thread])]
    while frames()[:2] != ["wait", "result"]: time.sleep(0.01)
    pathlib.Path({!r}).touch()
    time.sleep(60)
cell_thread, real, s.Lowered.compile = threading.get_ident(), s.Lowered.compile, slow
"""


def test_the_card_shows_an_estimate_first_and_an_interrupt_keeps_it(kernel, tmp_path):
    kernel.ok(SLOW_COMPILE.format(str(waiting := tmp_path / "waiting")))
    request = kernel.start("%convcheck conv(images, params['a'])")
    cell, summary = kernel.cells[request], "By estimate, it fits"
    kernel.until(lambda: any(summary in card for card in cell.cards) and waiting.exists())
    kernel.manager.interrupt_kernel()
    assert kernel.finish(request).reply["ename"] == "KeyboardInterrupt"
    kernel.ok("s.Lowered.compile = real")
    (card,) = cell.cards
    assert (summary in card, "The check was interrupted" in card, "…" in card) == (True, True, False)
