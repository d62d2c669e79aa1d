"""On a GPU, `fit` takes a large grouped conv's filter gradient in slices of the batch."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import convmagic
from convmagic.planning import conv_slices, fitting
from convmagic.planning.program import read
from convmagic.planning.running import run

pytestmark = pytest.mark.skipif(not fitting.is_supported(), reason="the tour's test holds the error of an old JAX")


def numbers(*shape, dtype="f4"):
    return jnp.asarray(np.random.default_rng(sum(shape)).normal(0, 0.3, shape), dtype)


def convs(function, *args):
    return jax.jit(function).lower(*args).as_text().count("stablehlo.convolution")


def filter_gradients(function, *args):
    """Of a conv with 8 groups."""
    return jax.jit(function).lower(*args).as_text().count("batch_group_count = 8")


def sliced(function, *args):
    program = conv_slices.with_sliced_convs(read(jax.make_jaxpr(function)(*args)))
    return lambda *args: run(program, *args)


def error(ours, theirs):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    ours, theirs = np.asarray(ours, "f8"), np.asarray(theirs, "f8")
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def depthwise(x, w):
    return lax.conv_general_dilated(x, w, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"), x.shape[-1])


@pytest.mark.parametrize("seed", range(12))
def test_random_grouped_convs_and_their_gradients_give_the_same_numbers(seed, monkeypatch):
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

    monkeypatch.setattr(conv_slices, "_LARGEST", x.size // rng.choice([2, 3, 40]))
    ours = sliced(step, x, w)
    assert convs(step, x, w) == 3 < convs(ours, x, w) <= 2 + 16
    for a, b in zip(jax.jit(ours)(x, w), jax.jit(step)(x, w), strict=True):
        assert error(a, b) < (1e-6 if dtype == "f4" else 2**-7)


@pytest.mark.parametrize(
    ("batch", "length", "groups", "slices"),
    [
        (182, 3136, 96, 1),
        (432, 3136, 96, 2),
        (700, 3136, 96, 4),
        (7000, 3136, 96, 16),
        (1, 2**22, 96, 1),
        (700, 3136, 1, 1),
    ],
)
def test_only_the_filter_gradient_of_a_large_grouped_conv_is_sliced(batch, length, groups, slices):
    def conv(x, w):
        return lax.conv_general_dilated(x, w, (1,), "SAME", None, None, ("NWC", "WIO", "NWC"), groups)

    step = jax.value_and_grad(lambda x, w: conv(x, w).sum(), (0, 1))
    x, w = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((batch, length, 96), (7, 96 // groups, 96)))
    assert convs(sliced(step, x, w), x, w) == 2 + slices


@pytest.mark.parametrize("scanned", [False, True])
def test_fit_slices_on_one_gpu_and_only_a_step_that_it_has_to_change(scanned, monkeypatch):
    def layer(x, w):
        return jnp.sin(jnp.tanh(depthwise(x, w))), None

    def loss(weights, x):
        return (lax.scan(layer, x, weights)[0] if scanned else [x := layer(x, w)[0] for w in weights][-1]).sum()

    step, weights, x = jax.jit(jax.grad(loss)), numbers(12, 3, 1, 8), numbers(3, 512, 8)
    budget = x.nbytes * 22  # as written, it needs 27 or more
    monkeypatch.setattr(conv_slices, "_LARGEST", x.size // 3)
    whole = 1 if scanned else len(weights)
    assert filter_gradients(convmagic.fit(step, budget), weights, x) == whole
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    fitted = convmagic.fit(step, budget)
    assert filter_gradients(fitted, weights, x) == 3 * whole
    assert error(fitted(weights, x), step(weights, x)) < 1e-5
    assert convs(convmagic.fit(step, x.nbytes * 90), weights, x) == convs(step, weights, x)
    monkeypatch.setattr(jax, "device_count", lambda: 2)
    assert filter_gradients(convmagic.fit(step, budget), weights, x) == whole
