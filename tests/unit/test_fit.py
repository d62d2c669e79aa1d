"""convmagic.fit gives the same numbers in less memory."""

import copy
import dataclasses
import functools
import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import convmagic
from convmagic.planning import fitting

pytestmark = pytest.mark.skipif(not fitting.is_supported(), reason="the tour's test holds the error of an old JAX")
WIDTH, ROWS = 16, 2048
KEY = np.array([0, 7], "u4")


@pytest.fixture(autouse=True, scope="module")
def quick_compilation():
    """Machine code is left unoptimised, which changes no plan."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).normal(0, 0.3, shape).astype("f4")


WEIGHTS, X = [numbers(WIDTH, WIDTH, seed=i) for i in range(24)], numbers(ROWS, WIDTH)


def loss(weights, x):
    for w in weights:
        x = jnp.tanh(x @ w)
    return (x**2).mean()


def planned(step, *args, **kwargs):
    lowered = step.lower(*args, **kwargs)
    stats = getattr(lowered, "lowered", lowered).compile().memory_analysis()
    fixed = stats.argument_size_in_bytes + stats.output_size_in_bytes - stats.alias_size_in_bytes
    return fixed + stats.temp_size_in_bytes


def assert_same(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5 * np.abs(b).max())


def halved(step, *args, **kwargs):
    """The step fitted into half of what it needs, which must take no warning."""
    budget = planned(step, *args, **kwargs) // 2
    fitted = convmagic.fit(step, budget)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "convmagic")
        assert planned(fitted, *args, **kwargs) <= budget
    return fitted


def products(step, *args):
    return step.lower(*args).as_text().count("dot_general")


def test_it_recomputes_as_little_as_will_fit():
    step = jax.jit(jax.value_and_grad(loss))
    need = planned(step, WEIGHTS, X)
    counts = [products(convmagic.fit(step, int(need * share)), WEIGHTS, X) for share in (9, 1.01, 0.85, 0.5)]
    assert products(step, WEIGHTS, X) == counts[0] == counts[1] < counts[2] < counts[3] <= counts[0] + 24
    assert counts[2] <= counts[0] + 8
    assert_same(halved(step, WEIGHTS, X)(WEIGHTS, X), step(WEIGHTS, X))


def test_donation_static_arguments_and_one_trace_for_each_signature():
    traces = []

    @functools.partial(jax.jit, donate_argnums=0, static_argnames="mode")
    def step(weights, x, rate, *, mode):
        traces.append(mode)
        return jax.tree.map(lambda w, g: w - rate * len(mode) * g, weights, jax.grad(jax.jit(loss))(weights, x))

    expected = step(jax.device_put(WEIGHTS), X, 0.2, mode="ab")
    fitted = halved(step, jax.device_put(WEIGHTS), X, 0.1, mode="ab")
    traces.clear()
    weights = jax.device_put(WEIGHTS)
    assert_same(fitted(weights, X, 0.2, mode="ab"), expected)
    assert weights[0].is_deleted()
    for _ in range(2):
        fitted(jax.device_put(WEIGHTS), X, 0.3, mode="abc")
    assert traces == ["abc"]


def test_callbacks_and_prints_happen_once_and_random_numbers_stay(capsys):
    calls = []

    def noisy(weights, x, key):
        for at, w in enumerate(weights):
            x = jnp.tanh(x @ w) * jax.random.bernoulli(jax.random.fold_in(key, at), 0.9, x.shape)
            if at == 2:
                jax.debug.print("layer {}", at, ordered=True)
                x *= jax.pure_callback(lambda: calls.append(1) or np.float32(2), jax.ShapeDtypeStruct((), "f4"))
        return (x**2).mean()

    step, weights = jax.jit(jax.grad(noisy)), WEIGHTS[:8]
    expected = step(weights, X, jax.random.key(1))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fitted = convmagic.fit(step, 1024)
        assert_same(fitted(weights, X, jax.random.key(1)), expected)
    jax.effects_barrier()
    assert "optimization_barrier" in fitted.lower(weights, X, jax.random.key(1)).as_text()
    assert (calls, capsys.readouterr().out) == ([1, 1], "layer 2\n" * 2)


def test_inside_a_scan_over_layers_and_inside_one_that_accumulates():
    stacked = np.stack(WEIGHTS).reshape(6, 4, WIDTH, WIDTH)

    def block(x, weights):
        for w in weights:
            x = jax.nn.gelu(x @ w)
        return x, None

    def accumulate(weights, x):
        def add(total, part):
            return jax.tree.map(jnp.add, total, jax.grad(loss)(weights, part)), None

        return lax.scan(add, jax.tree.map(jnp.zeros_like, weights), x.reshape(2, -1, WIDTH))[0]

    scanned = jax.jit(jax.grad(lambda weights, x: (lax.scan(block, x, weights)[0] ** 2).sum()))
    for step, weights in ((scanned, stacked), (jax.jit(accumulate), WEIGHTS)):
        assert_same(halved(step, weights, X)(weights, X), step(weights, X))


def test_a_budget_out_of_reach_says_the_least_and_what_else_to_change():
    step = jax.jit(jax.grad(loss))
    with pytest.warns(RuntimeWarning, match=r"within 10 KiB. The least that it can reach is [\d.]+ .iB.*smaller batch"):
        assert_same(convmagic.fit(step, "10KiB")(WEIGHTS, X), step(WEIGHTS, X))
    with pytest.warns(RuntimeWarning, match="takes no gradient"):
        convmagic.fit(jax.jit(loss), "10KiB")(WEIGHTS, X)
    looped = jax.jit(lambda w, x: lax.while_loop(lambda w: w[0][0, 0] > 9, lambda w: step(w, x), w))
    with pytest.warns(RuntimeWarning, match="kept by a while_loop"):
        convmagic.fit(looped, "10KiB")(WEIGHTS, X)


def test_a_near_miss_on_a_gpu_may_fit_all_the_same(monkeypatch):
    def said(budget):
        with pytest.warns(RuntimeWarning, match="cannot bring this step within") as caught:
            convmagic.fit(step, budget).lower(WEIGHTS, X)
        return str(caught[0].message)

    step = jax.jit(loss)
    need = planned(step, WEIGHTS, X)
    assert "may fit" not in said(need * 9 // 10)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert ["may fit all the same" in said(budget) for budget in (need * 9 // 10, need // 2)] == [True, False]


def test_an_activation_function_is_not_blamed_for_a_budget_out_of_reach():
    def rectified(weights, x):
        for weight in weights:
            x = jax.nn.relu(x + x @ weight @ weight.T)
        return (x**2).sum()

    with pytest.warns(RuntimeWarning, match="cannot bring this step within") as said:
        convmagic.fit(jax.jit(jax.grad(rectified)), "10KiB").lower([jnp.ones((8, 1))] * 12, jnp.ones((4096, 8)))
    assert "kept by" not in str(said[0].message)


@pytest.mark.parametrize("memory", ["lots", "12 apples", -1, 0, 0.5, True, float("nan"), "12"])
def test_a_bad_budget_is_refused(memory):
    with pytest.raises(ValueError, match="12GiB"):
        convmagic.fit(loss, memory)


def test_a_plain_function_and_a_partial():
    def step(weights, x, scale, name):
        return {name: jax.grad(loss)(weights, x * scale)}

    expected = step(WEIGHTS, X, 2.0, "g")
    budget = planned(jax.jit(step, static_argnums=3), WEIGHTS, X, 2.0, "g") // 2
    assert_same(convmagic.fit(step, budget)(WEIGHTS, X, 2.0, "g"), expected)
    partial = functools.partial(jax.jit(step, static_argnames="name"), name="g")
    assert_same(convmagic.fit(partial, budget)(WEIGHTS, X, 2.0), expected)


def test_a_plain_function_keeps_what_is_no_array_and_follows_a_changed_setting():
    import equinox as eqx

    @dataclasses.dataclass
    class Settings:
        rate: float

        def step(self, net, x, dtype):
            gradient = eqx.filter_grad(lambda net: (jax.vmap(net[0])(x) ** 2).sum())(net)
            return net, jax.tree.map(lambda g: (self.rate * g).astype(dtype), gradient), "done"

        fitted = convmagic.fit(step, "1GiB")

    settings, net = Settings(0.1), (eqx.nn.MLP(WIDTH, WIDTH, WIDTH, 2, key=KEY), eqx.nn.Dropout(0.5))
    for settings.rate in (0.1, 0.2):
        ours, theirs = (step(net, X, jnp.float32) for step in (settings.fitted, settings.step))
        assert (bool(eqx.tree_equal(ours[0], net)), ours[2]) == (True, "done")
        assert_same(ours[1], theirs[1])


def test_a_plain_function_donates_what_its_jit_donates():
    update = jax.jit(lambda w, x: jax.tree.map(jnp.subtract, w, jax.grad(loss)(w, x)), donate_argnums=0)
    weights, x = jax.device_put((WEIGHTS, X))
    budget = planned(update, weights, x) // 2
    fitted = convmagic.fit(lambda w, x: update(w, x), budget)
    assert planned(fitted, weights, x) <= budget
    assert_same(fitted(weights, x), update(WEIGHTS, X))
    assert (weights[0].is_deleted(), x.is_deleted()) == (True, False)


@pytest.mark.parametrize("read", [lambda value: value, float], ids=["stores", "reads on the host"])
def test_a_function_that_cannot_be_jitted_goes_on_training_and_says_so_once(read):
    class Trainer:
        weights, gradient = WEIGHTS[:2], staticmethod(jax.jit(jax.value_and_grad(loss)))

        def step(self, x):
            value, gradient = self.gradient(self.weights, x)
            self.weights = jax.tree.map(jnp.subtract, self.weights, gradient)
            return read(value)

    plain, fitted = Trainer().step, convmagic.fit(Trainer().step, 1024)
    with pytest.warns(RuntimeWarning, match="runs as it is.*jitted step inside") as said:
        assert [fitted(X) for _ in range(3)] == [plain(X) for _ in range(3)]
    assert len(said) == 1


def test_debugging_and_copying_work_as_with_the_step_itself():
    def branching(weights, batch):
        return jax.grad(loss)(weights, batch["x"]) if batch["x"][0, 0] else None

    fitted = convmagic.fit(jax.jit(branching), 1024)
    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"function branching (.|\n)*batch\['x'\]"):
        fitted(WEIGHTS[:2], {"x": X})
    with jax.disable_jit():
        assert_same(copy.deepcopy(fitted)(WEIGHTS[:2], {"x": X}), branching(WEIGHTS[:2], {"x": X}))


def test_a_print_in_a_scanned_layer_comes_once_and_the_rest_is_recomputed(capsys):
    def block(x, weights):
        jax.debug.print("a layer of {}", (x == x).all())
        return functools.reduce(lambda x, w: jax.nn.gelu(x @ w), weights, x), None

    step = jax.jit(jax.grad(lambda weights, x: (lax.scan(block, x, weights)[0] ** 2).sum()))
    stacked = np.stack(WEIGHTS).reshape(6, 4, WIDTH, WIDTH)
    assert_same(halved(step, stacked, X)(stacked, X), step(stacked, X))
    jax.effects_barrier()
    assert capsys.readouterr().out == "a layer of True\n" * 12


@pytest.mark.filterwarnings("error:convmagic.fit")
def test_under_a_map_whose_axis_it_uses():
    step = jax.jit(lambda w, x: lax.pmean(jax.grad(loss)(w, x), "b"))
    fitted = convmagic.fit(step, planned(jax.jit(jax.grad(loss)), WEIGHTS, X) * 2 // 3)
    ours, theirs = (jax.jit(jax.vmap(f, (None, 0), axis_name="b")) for f in (fitted, step))
    assert products(ours, WEIGHTS, X[None]) > products(theirs, WEIGHTS, X[None])
    assert_same(ours(WEIGHTS, X[None]), theirs(WEIGHTS, X[None]))


def test_a_custom_rule_survives_a_further_gradient():
    clipped = jax.custom_jvp(lambda x: x)
    clipped.defjvp(lambda primal, tangent: (clipped(*primal), 0.5 * tangent[0]))
    step = jax.jit(lambda w, x: jax.value_and_grad(loss)(w, clipped(x)))
    fitted = halved(step, WEIGHTS, X)
    ours, theirs = (
        jax.grad(lambda x, f=f: sum(a.sum() for a in jax.tree.leaves(f(WEIGHTS, x))))(X) for f in (fitted, step)
    )
    assert_same(ours, theirs)


def test_nnx_updates_its_model_and_batch_statistics_once():
    nnx = pytest.importorskip("flax.nnx")

    def model():
        rngs = nnx.Rngs(0)
        makers = (
            lambda: nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs),
            lambda: nnx.BatchNorm(WIDTH, rngs=rngs),
            lambda: jnp.tanh,
        )
        return nnx.Sequential(*(make() for _ in range(10) for make in makers))

    @nnx.jit
    def step(net, x):
        return nnx.grad(lambda net: (net(x) ** 3).mean())(net)

    ours, theirs = model(), model()
    assert_same(halved(step, ours, X)(ours, X), step(theirs, X))
    assert_same(nnx.state(ours), nnx.state(theirs))
    with pytest.raises(TypeError, match=r"after nnx\.jit"):
        convmagic.fit(step.__wrapped__)(ours, X)


def test_equinox_linen_and_haiku():
    import equinox as eqx
    import flax.linen as nn
    import haiku as hk

    mlp = eqx.nn.MLP(WIDTH, WIDTH, WIDTH, 20, jnp.tanh, key=KEY)
    linen = nn.Sequential([layer for _ in range(20) for layer in (nn.Dense(WIDTH), jnp.tanh)])
    haiku = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([WIDTH] * 20, activation=jnp.tanh)(x)))
    cases = [(eqx.filter_jit(eqx.filter_grad(lambda net, x: (jax.vmap(net)(x) ** 2).sum())), mlp)]
    for net in (linen, haiku):
        cases.append((jax.jit(jax.grad(lambda p, x, net=net: (net.apply(p, x) ** 2).sum())), net.init(KEY, X)))
    for step, parameters in cases:
        assert_same(halved(step, parameters, X)(parameters, X), step(parameters, X))


def random_layer(rng, w):
    """A function of (the value so far, earlier ones, a key)."""

    def convolve(x, *_):
        return lax.conv_general_dilated(x[None], w[None], (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))[0]

    pick = rng.random()
    return rng.choice(
        [
            lambda x, *_: jnp.tanh(x @ w),
            lambda x, *_: jax.nn.relu(x @ w) + 0.1,
            lambda x, *_: (x - x.mean(0)) / (x.std(0) + 1),
            lambda x, earlier, _: x + earlier[int(pick * len(earlier))],
            lambda x, earlier, _: jnp.sin(jnp.concatenate([x, earlier[int(pick * len(earlier))]], 1)[:, ::2] @ w),
            lambda x, _, key: x * jax.random.bernoulli(jax.random.fold_in(key, int(pick * 99)), 0.8, x.shape),
            lambda x, *_: jax.nn.softmax(x @ x.T) @ x,
            lambda x, *_: jax.jit(lambda x: jnp.sin(x * numbers(WIDTH)) @ w)(x),
            lambda x, *_: jax.checkpoint(lambda x: jnp.cos(x @ w))(x),
            lambda x, *_: lax.scan(
                lambda h, v: (jnp.tanh(h @ v) * h, None), x, jnp.stack([w, w.T, -w]), reverse=pick < 0.5
            )[0],
            lambda x, *_: lax.scan(lambda h, row: (jnp.tanh(h @ w + row),) * 2, x[0], x)[1],
            lambda x, *_: lax.cond(x[0, 0] > 0, jnp.sin, lambda x: jnp.cos(x @ w), x),
            lambda x, *_: jnp.cumsum(x, 1)[jnp.arange(len(x)) // 2] * lax.stop_gradient(x),
            convolve,
        ]
    )


@pytest.mark.filterwarnings("ignore:convmagic.fit cannot bring")
@pytest.mark.filterwarnings("error:convmagic.fit cannot transform")
@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(4, 12))])
def test_random_programs_give_the_same_numbers(seed):
    def forward(weights, x, key):
        rng, earlier = random.Random(seed), [x]
        for w in weights:
            earlier.append(random_layer(rng, w)(earlier[-1], earlier, key))
        return (earlier[-1] ** 2).mean(), earlier[3].max(0)

    step, arguments = jax.jit(jax.value_and_grad(forward, (0, 1), has_aux=True)), (WEIGHTS[:10], X[:64], KEY)
    fitted = convmagic.fit(step, 1024)
    assert str(fitted.trace(*arguments).jaxpr) != str(step.trace(*arguments).jaxpr)
    assert_same(fitted(*arguments), step(*arguments))
