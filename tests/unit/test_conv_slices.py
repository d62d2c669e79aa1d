"""On a GPU, `fit` gives a large grouped conv its batch in slices."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import convmagic
from convmagic.planning import fitting
from convmagic.planning.conv_slices import with_sliced_convs
from convmagic.planning.program import read
from convmagic.planning.running import run

pytestmark = pytest.mark.skipif(not fitting.is_supported(), reason="the tour's test holds the error of an old JAX")


def numbers(*shape, dtype="f4"):
    return jnp.asarray(np.random.default_rng(sum(shape)).normal(0, 0.3, shape), dtype)


def convs(function, *args):
    return jax.jit(function).lower(*args).as_text().count("stablehlo.convolution")


def sliced(function, budget, *args):
    program = with_sliced_convs(read(jax.make_jaxpr(function)(*args)), budget)
    return lambda *args: run(program, *args)


def error(ours, theirs):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    ours, theirs = np.asarray(ours, "f8"), np.asarray(theirs, "f8")
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def depthwise(x, w):
    return lax.conv_general_dilated(x, w, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"), x.shape[-1])


@pytest.mark.parametrize("seed", range(12))
def test_random_grouped_convs_and_their_gradients_give_the_same_numbers(seed):
    rng = random.Random(seed)
    sides, groups, dtype = rng.choice(["W", "HW"]), rng.randint(2, 4), rng.choice(["f4", "bfloat16"])
    axes = tuple("".join(rng.sample(names + sides, 2 + len(sides))) for names in ("NC", "IO", "NC"))
    sizes = {"N": rng.randint(2, 23), "I": rng.randint(1, 2), "O": groups * rng.randint(1, 2)}
    sizes["C"] = sizes["I"] * groups
    x, w = (numbers(*(sizes.get(a, side) for a in order), dtype=dtype) for order, side in ((axes[0], 9), (axes[1], 3)))
    stride, spread, dilation = ([rng.randint(1, 2) for _ in sides] for _ in range(3))

    def conv(x, w):
        return lax.conv_general_dilated(x, w, stride, [(2, 1)] * len(sides), spread, dilation, axes, groups)

    def step(x, w):
        y, backward = jax.vjp(conv, x, w)
        return y, *backward(y)

    ours = sliced(step, x.nbytes * rng.choice([1, 20, 40]), x, w)
    assert convs(step, x, w) == 3 < 6 <= convs(ours, x, w) <= 3 * 16
    for a, b in zip(jax.jit(ours)(x, w), jax.jit(step)(x, w), strict=True):
        assert error(a, b) < (1e-6 if dtype == "f4" else 2**-7)


def test_a_small_conv_an_ordinary_one_and_a_single_example_stay_whole():
    def ordinary(x, w):
        return lax.conv_general_dilated(x, w, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"))

    x, w = numbers(8, 32, 4), numbers(3, 1, 4)
    cases = [(depthwise, 2**30, x, w), (ordinary, 1, x, numbers(3, 4, 4)), (depthwise, 1, x[:1], w)]
    assert [convs(sliced(*case), *case[2:]) for case in cases] == [1, 1, 1]


@pytest.mark.parametrize("scanned", [False, True])
def test_fit_slices_on_one_gpu_and_only_a_step_that_it_has_to_change(scanned, monkeypatch):
    def layer(x, w):
        return jnp.sin(jnp.tanh(depthwise(x, w))), None

    def loss(weights, x):
        return (lax.scan(layer, x, weights)[0] if scanned else [x := layer(x, w)[0] for w in weights][-1]).sum()

    step, weights, x = jax.jit(jax.grad(loss)), numbers(12, 3, 1, 8), numbers(3, 512, 8)
    budget = x.nbytes * 22  # as written, it needs 27 or more
    on_the_cpu = convs(convmagic.fit(step, budget), weights, x)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    fitted = convmagic.fit(step, budget)
    assert convs(fitted, weights, x) > 2 * on_the_cpu
    assert error(fitted(weights, x), step(weights, x)) < 1e-5
    assert convs(convmagic.fit(step, x.nbytes * 90), weights, x) == convs(step, weights, x)
    monkeypatch.setattr(jax, "device_count", lambda: 2)
    assert convs(convmagic.fit(step, budget), weights, x) < 1.5 * on_the_cpu
