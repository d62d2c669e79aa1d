"""Splitting and recomputing give the results of the program as written, in less memory."""

import itertools
import random
from concurrent.futures import Future
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import programs
from support.programs import call_of, conv, evaluate, filters, mlp, net, normal, pool, rewritten

import convmagic
from convmagic.steps import hooks, running
from convmagic.steps.account import account
from convmagic.steps.axes import RESAMPLE, Part, split_of
from convmagic.steps.call import Call
from convmagic.steps.need import XlaPlan
from convmagic.steps.program import BROADCASTS, CONV, Program
from convmagic.steps.rewrites import Goal, pieces
from convmagic.steps.rewrites.borders import with_borders_as_windows
from convmagic.steps.rewrites.pieces import Loop
from convmagic.steps.rewrites.recompute import recompute
from convmagic.steps.rewrites.resizes import with_resizes_as_windows
from convmagic.steps.rewrites.split import split
from convmagic.steps.rewrites.thresholds import with_own_thresholds
from convmagic.steps.search import as_written, search

pytestmark = pytest.mark.skipif(not hooks.can_fit(), reason="this JAX only has its calls checked")
DENSE = [normal(4, 64, scale=0.5), normal(64, 64, scale=0.1), normal(64, 3, scale=0.1)]


def some_quickly(names):
    """The others are left to CI."""
    return [pytest.param(name, marks=[pytest.mark.soak] if at % 3 else []) for at, name in enumerate(names)]


@pytest.mark.parametrize("name", some_quickly(programs.OVER_A_BATCH))
def test_a_batch_of_a_prime_size_is_split(name):
    version = rewritten(programs.OVER_A_BATCH[name], filters(4), normal(37, 8, 8, 2), share=0.25)
    assert "splits" in version.description


@pytest.mark.parametrize("gradient", [False, True], ids=["inference", "gradient"])
@pytest.mark.parametrize("name", some_quickly(programs.OVER_AN_IMAGE))
def test_one_image_is_tiled(name, gradient):
    def forward(ws, x):
        return programs.OVER_AN_IMAGE[name](ws, x)[..., :1]

    step = jax.grad(lambda ws, x: (forward(ws, x) ** 2).mean(), (0, 1)) if gradient else forward
    assert "tiles" in rewritten(step, filters(3), normal(1, 202, 6, 2), share=0.35).description


@pytest.mark.soak
@pytest.mark.parametrize("shape", [(1, 514, 2), (1, 4, 126, 4, 2)], ids=["1-D", "3-D"])
@pytest.mark.parametrize("name", ["strided", "unet"])
def test_tiles_in_other_dimensions(name, shape):
    step = jax.grad(lambda ws, x: (programs.OVER_AN_IMAGE[name](ws, x) ** 2).mean())
    rewritten(step, filters(3, rank=len(shape) - 2), normal(*shape), share=0.4)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        pytest.param("unet", (1, 206, 194, 2), marks=pytest.mark.each_jax),
        pytest.param("reflect", (1, 307, 293, 2), marks=pytest.mark.soak),
        pytest.param("strided", (1, 201, 211, 3, 2), marks=pytest.mark.soak),
    ],
)
def test_tiles_that_would_be_thin_are_cut_along_a_second_side(rounds_anew, name, shape):
    step = jax.value_and_grad(lambda ws, x: (programs.OVER_AN_IMAGE[name](ws, x) ** 2).mean(), (0, 1))
    version = rewritten(step, filters(3, 16, len(shape) - 2), normal(*shape), share=0.07)
    (outer,) = (op for op in version.need.account.program.ops if op.bodies)
    (inner,) = (op for op in outer.bodies[0].ops if op.bodies)
    assert version.description == f"splits the image into {outer.params['length'] * inner.params['length']} tiles"


@pytest.mark.soak
def test_so_they_are_around_a_bilinear_resize_which_takes_a_pass_each_way(rounds_anew):
    step = jax.value_and_grad(lambda ws, x: (programs.OVER_AN_IMAGE["bilinear"](ws, x) ** 2).mean(), (0, 1))
    version = rewritten(step, filters(3, 16), normal(1, 206, 194, 2), share=0.07)
    _, _, last = loops = _loops(version)
    assert sum(bool(op.bodies) for op in last.bodies[0].ops) == 1
    tiles = (a.params["length"] * b.params["length"] for a in loops for b in a.bodies[0].ops if b.bodies)
    assert version.description == f"splits the image into {max(tiles)} tiles"


@pytest.mark.each_jax
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_spreads_through_a_tiled_resize_as_it_does_whole(bad):
    def enlarge(x):
        return jnp.tanh(jax.image.resize(jnp.tile(x, 8), (404, 6, 16), "bilinear")).reshape(404, 6, 8, 2).sum(2)

    call = call_of(enlarge, x := normal(202, 6, 2).at[7, 2, 0].set(bad))
    program = with_resizes_as_windows(call.program)
    assert RESAMPLE in [op.name for op in program.ops]
    programs.assert_same(evaluate(call.staged(program), [x]), evaluate(call.jaxpr, [x]))
    image = normal(1, 202, 6, 2).at[0, 7, 2, 0].set(bad)
    step = lambda ws, x: programs.OVER_AN_IMAGE["bilinear"](ws, x)[..., :1]  # noqa: E731
    assert "tiles" in rewritten(step, filters(3), image, share=0.35).description


def _attention(w, x):
    q = x @ w
    scores = jnp.where(jnp.tri(len(x), dtype=bool), q @ q.T, -1e9)
    return ((jax.nn.softmax(scores) @ x) ** 2).mean()


def _vocabulary(table, tokens):
    logits = jnp.tanh(table[tokens[:-1]]) @ table.T
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[1:, None], 1).mean()


def _chain(key):
    def move(x, key):
        return x + 0.1 * jnp.tanh(mlp(DENSE, x + jax.random.normal(key, x.shape))).sum(1, keepdims=True), None

    return lax.scan(move, jnp.zeros((8, 4)), jax.random.split(key, 3))[0].sum()


OTHER_AXES = {
    "attention": lambda: (jax.grad(_attention), normal(8, 8, scale=0.3), normal(301, 8)),
    "vocabulary": lambda: (jax.grad(_vocabulary), normal(500, 4), jnp.arange(212) * 7 % 500),
    "pairs": lambda: (jax.grad(lambda x: jnp.exp(-((x[:, None] - x[None]) ** 2).sum(-1)).sum()), normal(211, 3)),
    "jacobian": lambda: (jax.jacfwd(lambda x: mlp(DENSE, x).sum(0)), normal(53, 4)),
    "hessians": lambda: (jax.vmap(jax.hessian(lambda x: mlp(DENSE, x).sum())), normal(101, 4)),
    "ensemble": lambda: (
        jax.vmap(lambda w: net([w, w, w], normal(1, 8, 8, 4)).mean()),
        normal(29, 3, 3, 4, 4, scale=0.2),
    ),
    "chains": lambda: (jax.vmap(_chain), jax.random.split(jax.random.key(0), 67)),
}


@pytest.mark.parametrize("name", OTHER_AXES)
@pytest.mark.each_jax
def test_whichever_axis_fills_the_memory_is_split(name):
    assert "splits" in rewritten(*OTHER_AXES[name]()).description


def test_a_long_loop_keeps_about_the_square_root_of_its_steps():
    def simulate(w, x):
        return lax.scan(lambda x, _: (x + 0.01 * jnp.tanh(conv(x, w)), None), x, length=1003)[0].var()

    version = rewritten(jax.grad(simulate), normal(3, 3, 2, 2), normal(1, 6, 6, 2), share=0.04)
    assert version.work < 2


def _mixing(ws, x):
    """No axis of it can be split."""
    for w in ws:
        x = jnp.tanh(x[::-1, ::-1] @ w + jnp.cumsum(x, 0) / len(x))
    return x


AROUND = {
    "cond": lambda ws, x: lax.cond(x[0, 0] < 9, _mixing, lambda ws, x: x * ws[0][0], ws, x),
    "switch": lambda ws, x: lax.switch(x[0].argmax() % 2, [lambda: jnp.sin(x), lambda: _mixing(ws, x)]),
    "checkpoint": jax.checkpoint(_mixing),
    "shard_map": lambda ws, x: jax.shard_map(
        _mixing, mesh=jax.sharding.Mesh(jax.devices(), "b"), in_specs=(jax.P(), jax.P("b")), out_specs=jax.P("b")
    )(ws, x),
}


@pytest.mark.each_jax
@pytest.mark.parametrize("name", AROUND)
@pytest.mark.soak
def test_it_recomputes_inside_what_the_gradient_is_taken_around(name):
    step = jax.value_and_grad(lambda ws, x: (AROUND[name](ws, x) ** 2).mean(), (0, 1))
    ws = [normal(4, 4, seed=n, scale=0.5) for n in range(16)]
    assert "anew" in rewritten(step, ws, normal(256, 4), share=0.6).description


def test_a_scan_over_layers_needs_no_more_than_nested_checkpoints():
    def layer(x, w):
        return x + jax.nn.gelu(x @ w) @ w.T, None

    def nested(x, ws):
        return lax.scan(jax.checkpoint(partial(lax.scan, jax.checkpoint(layer))), x, ws.reshape(8, 8, 16, 16))

    def total(step):
        stats = step.lower(ws, x).compile().memory_analysis()
        return stats.argument_size_in_bytes + stats.output_size_in_bytes + stats.temp_size_in_bytes

    ws, x = normal(64, 16, 16, scale=0.05), normal(2048, 16)
    plain, by_hand = (
        jax.jit(jax.grad(lambda ws, x, f=f: f(x, ws)[0].var())) for f in (partial(lax.scan, layer), nested)
    )
    assert total(convmagic.fit(plain, budget := total(by_hand))) <= budget


def test_callbacks_happen_once_and_in_order():
    heard = []

    def loss(ws, x):
        for n, w in enumerate(ws):
            x = jnp.tanh(conv(x, w))
            jax.debug.callback(lambda mean, n=n: heard.append((n, round(float(mean), 5))), x.mean(), ordered=True)
        return (x**2).mean()

    assert rewritten(jax.grad(loss), filters(3), normal(16, 8, 8, 2)).changes
    jax.effects_barrier()
    assert [n for n, _ in heard] == [0, 1, 2] * 2
    assert heard[:3] == heard[3:]


def test_16_bit_values_are_summed_in_float32():
    w, x = jnp.ones((1, 16), "bfloat16"), jnp.ones((8192, 1), "bfloat16")
    step = jax.grad(lambda w, x: jnp.sin(jnp.sin(x @ w) @ jnp.eye(16, dtype="bfloat16")).astype("float32").sum())
    rewritten(step, w, x, share=0.002, must_fit=False, tolerance=0.01)


@pytest.mark.soak
def test_a_diffrax_solve_with_a_conv_shrinks():
    diffrax = pytest.importorskip("diffrax")

    def loss(ws, x):
        term = diffrax.ODETerm(lambda t, y, ws: net(ws, y))
        return (diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.25, x, ws, max_steps=4).ys ** 2).mean()

    rewritten(
        jax.grad(loss), [normal(3, 3, 2, 24, scale=0.2), normal(3, 3, 24, 2, scale=0.1)], normal(24, 6, 6, 2), share=0.5
    )


# What is computed twice


@pytest.fixture
def rounds_anew(monkeypatch):
    """Each copy of a conv rounds in a way of its own, as it may on a GPU."""
    real, copies = running.bind, itertools.count()

    def bind(op, *args, **options):
        results = real(op, *args, **options)
        return [results[0] * np.float32(1 + next(copies) % 7 * 2**-22)] if op.name == CONV else results

    for module in (running, pieces):
        monkeypatch.setattr(module, "bind", bind)


SELECTING = {
    "maximum": lambda y: jnp.maximum(y, 0.1),
    "clip": lambda y: jnp.clip(y, -0.5, 0.5),
    "of each example": lambda y: y + y.max((1, 2), keepdims=True),
    "of the batch": lambda y: y - y.min(),
    "of segments": lambda y: jax.vmap(
        lambda rows: jax.ops.segment_max(rows, jnp.arange(len(rows)) // 2, len(rows))[jnp.arange(len(rows)) // 2]
    )(y),
    "top-k": lambda y: y * (abs(y) >= lax.top_k(abs(lax.stop_gradient(y)), 3)[0][..., -1:]),
}


@pytest.mark.parametrize("how", some_quickly(["split", "recomputed", "tiled"]))
@pytest.mark.parametrize("name", SELECTING)
def test_a_value_still_equals_the_maximum_that_was_taken_from_it(rounds_anew, name, how):
    def loss(ws, x):
        for w in ws:
            x = SELECTING[name](conv(x, w))
            x = x - x.mean((0, 1, 2))
        return (x**2).mean()

    call = call_of(jax.grad(loss), *(args := (filters(4, 4), normal(*(1, 96, 4) if how == "tiled" else (24, 4, 4), 2))))
    usage = account(program := with_own_thresholds(call.program))
    goal = Goal(usage.fixed() + (usage.peak - usage.fixed()) * 0.7)
    found = min((recompute if how == "recomputed" else split)(program, goal), key=goal.rank)
    assert found.program is not program
    programs.assert_same(evaluate(call.staged(found.program), args), evaluate(call.jaxpr, args))


@pytest.mark.parametrize("share", [0.9, 0.5])
@pytest.mark.parametrize(
    "threshold", [lambda y: y.T.max((1, 2, 3)), lambda y: y.ravel().max(), lambda y: jnp.where(y < 0.9, y, 0).max(0)]
)
def test_so_it_does_where_the_maximum_is_over_the_split_axis(rounds_anew, threshold, share):
    def count(ws, x):
        return ((y := net(ws, x)) == threshold(y)).sum(0)

    rewritten(count, filters(3), normal(41, 2, 2, 2), share=share, must_fit=False)


# What a GPU's compiler needs


def _shapes(*shapes):
    return [jax.ShapeDtypeStruct(shape, "f4") for shape in shapes]


def _planned(function, *args, budget=11 * 2**30, on_gpu=True, asks_xla=False):
    call = call_of(function, *args)
    return search(call, as_written(call, on_gpu), budget, asks_xla)


def _loops(version):
    return [op for op in version.need.account.program.ops if op.bodies]


def _makers(program):
    return {value: op for op in program.ops for value in op.outputs}


def _conv_bytes(version):
    convs = (op for op in version.need.account.program.every_op() if op.name == CONV)
    return max(sum(value.bytes for value in op.ports) for op in convs)


def _normed(ws, x):
    for w in ws:
        x = x + jax.nn.relu(jax.nn.standardize(conv(x, w), (0, 1, 2)))
    return (x**2).mean()


def test_an_inputs_gradient_reverses_its_filter_inside_the_loop(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    step = jax.grad(lambda ws, x: conv(net(ws[:1], x), ws[1], 2).sum() ** 2)
    *_, loop = _loops(_planned(step, _shapes(*[(3, 3, 64, 64)] * 2), *_shapes((4099, 64, 64, 64))))
    (spread,) = (op for op in loop.bodies[0].ops if op.name == CONV and op.params["lhs_dilation"] == (2, 2))
    assert _makers(loop.bodies[0])[spread.inputs[1]].name == "rev"


def test_a_factor_of_a_filters_gradient_is_stored_once(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    step = jax.grad(lambda ws, x: net(ws, x).sum())
    (loop,) = _loops(_planned(step, _shapes((3, 3, 2, 64), (3, 3, 64, 64)), *_shapes((10007, 64, 64, 2))))
    images = [op.inputs[0] for op in loop.bodies[0].ops if op.name == CONV and op.inputs[0].shape[-1] == 64]
    assert len(images) == 3  # forward, and the two gradients, of which the filter's reads what the forward one did
    assert len(set(images)) == 2


def test_a_tile_finishes_each_filters_gradient_before_the_next(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    step = jax.grad(lambda ws, x: net(ws, x).sum())
    (loop,) = _loops(_planned(step, _shapes((3, 3, 2, 64), *[(3, 3, 64, 64)] * 2), *_shapes((1, 30000, 1000, 2))))
    body = loop.bodies[0]
    gradients = [op for op in body.ops if op.name == CONV and op.outputs[0].shape[:2] == (3, 3)]
    assert len(gradients) == 3
    for earlier, later in itertools.pairwise(gradients):
        assert earlier in Program([], body.ops, later.outputs).pruned().ops


def test_what_a_pass_keeps_whole_is_not_made_before_the_pass_it_follows():
    version = _planned(jax.grad(_normed), _shapes(*[(3, 3, 32, 32)] * 4), *_shapes((4096, 64, 64, 32)))
    program, (first, *later) = version.need.account.program, _loops(version)
    makers = _makers(program)
    empty = [v for op in later for v in op.inputs if v.bytes > 2**30 and v in makers and makers[v].name in BROADCASTS]
    assert empty
    assert all(first in Program([], program.ops, [value]).pruned().ops for value in empty)


def test_passes_with_more_room_take_larger_pieces():
    version = rewritten(jax.grad(_normed), filters(4, 8, first=8), normal(131, 8, 8, 8), share=0.4)
    counts = sorted({op.params["length"] for op in _loops(version)})
    assert len(counts) == 2
    assert counts[1] > 2 * counts[0]


@pytest.mark.soak
def test_resnet50_keeps_the_values_that_save_most_work():
    from support.models import ResNet50

    def loss(variables, x):
        return (ResNet50().apply(variables, x, mutable="batch_stats")[0] ** 2).mean()

    variables = jax.eval_shape(ResNet50().init, jax.random.key(0), *_shapes((1, 224, 224, 3)))
    version = _planned(jax.grad(loss), variables, *_shapes((1031, 224, 224, 3)))
    assert version.need.total() <= 11 * 2**30
    assert version.work < 3.6


def test_on_a_gpu_pieces_are_no_larger_than_pays():
    args = _shapes((3, 3, 2, 256), *[(3, 3, 256, 256)] * 3), *_shapes((4096, 128, 128, 2))
    step = lambda ws, x: net(ws, x).mean((1, 2))  # noqa: E731
    version = _planned(step, *args)
    assert _conv_bytes(version) < 0.6 * 2**30 < _conv_bytes(_planned(step, *args, on_gpu=False))
    assert version.work < 1.05


def test_a_tiled_loop_can_be_split_over_its_batch_too():
    def rollout(ws, x):
        return lax.fori_loop(0, 4, lambda _, x: x + net(ws, x)[..., :2], x)

    version = rewritten(rollout, filters(3, 16), normal(7, 128, 128, 2), share=0.03)
    assert "tiles" in version.description
    assert "the batch" in version.description


def test_recomputing_needs_no_more_room_to_tune_than_the_step_as_written():
    def loss(ws, x):
        for w in ws:
            x = jax.nn.relu(jax.nn.standardize(conv(x, w), (1, 2)))
        return (x**2).mean()

    args = _shapes((3, 3, 2, 64), *[(3, 3, 64, 64)] * 4), *_shapes((1, 4096, 4096, 2))
    assert "splits" not in _planned(jax.grad(loss), *args, budget=27 * 2**30).description


def test_a_gradients_tiles_leave_room_to_tune():
    step = jax.grad(lambda ws, x: net(ws, x).sum())
    version = _planned(step, _shapes((3, 3, 2, 256), (3, 3, 256, 2)), *_shapes((1, 30000, 1000, 2)))
    assert 4 * _conv_bytes(version) < version.need.total() <= 11 * 2**30


@pytest.mark.parametrize(("excess", "asks"), [(1.45, 1), (2.5, 2)])
def test_xla_is_asked_again_only_if_its_excess_would_not_fit(monkeypatch, excess, asks):
    asked = []

    def ask_xla(call, program, on_gpu):
        usage, plan = account(program), Future()
        asked.append(program)
        plan.set_result(XlaPlan(usage.fixed(), int((usage.peak - usage.fixed()) * excess)))
        return plan

    monkeypatch.setattr(Call, "ask_xla", ask_xla)
    step = jax.grad(lambda ws, x: jnp.sum(mlp(ws, x) ** 2))
    version = _planned(step, _shapes((4, 512), *[(512, 512)] * 8), *_shapes((10**7, 4)), asks_xla=True)
    usage = version.need.account
    assert (len(asked), version.need.is_confirmed) == (asks, asks > 1)
    assert (usage.peak - usage.fixed()) * excess + usage.fixed() <= version.need.total() <= 11 * 2**30


# Past the end of the last piece

ROWS_OF_3 = normal(101, 3, 4)
AWKWARD = {
    "examples and their rows": lambda x, low: jax.grad(
        lambda ws: (jnp.log(x[..., 0].ravel() - low)[:, None] * mlp(ws, x).reshape(-1, 3)).sum()
    )(DENSE),
    "infinity": lambda x, _: jnp.log(jax.nn.relu(x[:, 0] @ DENSE[0][:, :63])).T @ jnp.ones((101, 1)),
    "a direction": lambda x, _: jax.grad(
        lambda w: ((y := jnp.tanh(x[:, 0] @ w) @ DENSE[1]) / jnp.linalg.norm(y, axis=1, keepdims=True))[:, 0].sum()
    )(DENSE[0]),
    "a loop that zeros would never leave": lambda x, _: (
        (y := jnp.tanh(x[:, 0] @ DENSE[0])).T @ y[:, :2],
        jax.vmap(lambda row: lax.while_loop(lambda z: abs(z).sum() < 99, lambda z: 2 * z, row))(y).sum(1),
    ),
    "a filter for each example": lambda x, _: jax.grad(
        lambda w: jax.vmap(
            lambda image, own: ((y := conv(image[None], own.reshape(2, 4, 8))) / jnp.linalg.norm(y))[0, 0, 0]
        )(x, jnp.tanh(x[:, 0] @ w) @ DENSE[1]).sum()
    )(DENSE[0]),
    "float8": lambda x, _: jnp.tanh(x @ DENSE[0]).astype(jnp.float8_e4m3fn).max().astype("f4"),
    "truth values": lambda x, _: (high := jnp.tanh(x[:, 0] @ DENSE[0][:, :7]) > 0.9).T @ high,
}


@pytest.mark.parametrize("name", AWKWARD)
def test_what_fills_the_last_piece_does_not_count(name):
    args = ROWS_OF_3, ROWS_OF_3[..., 0].ravel() - 0.1
    call = call_of(AWKWARD[name], *args)
    usage = account(call.program)
    found = next(split(call.program, Goal(usage.fixed() + (usage.peak - usage.fixed()) * 0.3)))
    with jax.numpy_rank_promotion("raise"):
        jaxpr = call.staged(found.program)
    programs.assert_same(evaluate(jaxpr, args), evaluate(call.jaxpr, args))


# Each rule by itself

X, ROWS = normal(7, 9, 5), jnp.arange(7) * 3 % 7
RULES = {
    "elementwise": lambda x: jnp.where(x > 0, x * x[:1], x[:, :, :1]).astype("int32") % 3,
    "reductions": lambda x: [f(x, axis) for f in (jnp.sum, jnp.max, jnp.min, jnp.prod, jnp.argmax) for axis in (0, 2)],
    "logic": lambda x: ((x > 1).any(0), (x > -2).all(1)),
    "cumulative": lambda x: (lax.cumsum(x, 1), lax.cummax(x, 2, reverse=True)),
    "sort": lambda x: (jnp.sort(x, 1), lax.top_k(x, 2)),
    "shapes": lambda x: (
        x.transpose(2, 0, 1),
        x[:, None].squeeze(1),
        x[:, ::-1],
        jnp.stack([x, x], 1),
        jnp.split(x, 3, 1),
    ),
    "reshape": lambda x: (x.reshape(63, 5), x.reshape(7, 45), jnp.tile(x, (1, 2, 1))),
    "slices": lambda x: (
        x[1:, 1:8, ::2],
        jnp.pad(x, ((1, 0), (2, 1), (0, 0))),
        lax.dynamic_slice(x, (0, 2, 0), (7, 3, 5)),
    ),
    "interior padding": lambda x: lax.pad(x, 2.0, [(0, 0, 0), (1, -1, 1), (0, 0, 0)]),
    "products": lambda x: (jnp.einsum("abc,adc->abd", x, x), jnp.einsum("abc,abd->cd", x, x)),
    "gather": lambda x: (x[ROWS], x[:, ROWS], jnp.take_along_axis(x, jnp.argsort(x, 1), 1)),
    "scatter": lambda x: (x[0].at[ROWS].add(x[:, 0]), x.at[:, 2].set(1.0), x.at[:, ROWS[:2]].max(x[:, :2])),
    "iota": lambda x: [lax.broadcasted_iota("int32", x.shape, dim) for dim in (0, 2)],
    "random": lambda x: [jax.random.bits(programs.KEY, x.shape, dtype) for dtype in ("uint8", "uint16", "uint32")],
    "keys": lambda x: jax.vmap(lambda key: jax.random.normal(jax.random.split(key)[1], (3,)))(
        jax.random.split(programs.KEY, 7)
    ),
    "fft": lambda x: jnp.fft.fft(x),
    "matrices": lambda x: (
        jnp.linalg.inv(x[:, :5] + 4 * jnp.eye(5)),
        jnp.linalg.svd(x, compute_uv=False),
        jnp.linalg.qr(x),
    ),
    "conv": lambda x: jax.grad(lambda x, w: conv(x, w, 2).var(), (0, 1))(x, normal(3, 5, 4)),
    "grouped conv": lambda x: jax.grad(lambda x, w: conv(x, w, feature_group_count=5).var(), (0, 1))(
        x, normal(3, 1, 10)
    ),
    "pooling": lambda x: jax.grad(lambda x: (pool(x, size=3, padding="SAME") * pool(x, lax.add, 3, 2, "SAME")).sum())(
        x
    ),
}


@pytest.mark.soak
@pytest.mark.parametrize("name", RULES)
def test_each_rule_against_the_unsplit_operation(name):
    call, checked = call_of(RULES[name], X), []

    def both(op, operands):
        results = running.bind(op, operands)
        for port, value in enumerate(op.ports):
            for dim in range(len(value.shape)):
                if (how := split_of(op, port, Part(dim))) and (
                    key := (op, tuple(p and p[:2] for p in how.parts))
                ) not in seen:
                    seen.add(key)
                    parts = [(v, p) for v, p in zip(op.ports, how.parts, strict=True) if p]
                    length = max(p.length(v) / p.scale for v, p in parts)
                    size = 2 * int(np.lcm.reduce([how.unit.denominator, *(p.scale.denominator for _, p in parts)]))
                    loop = Loop([op], {op: how}, set(), op.outputs)
                    given = dict(zip(op.inputs, operands, strict=True))
                    pieces = loop.run(size, -int(-length // size), None, *(given[v] for v in loop.operands))
                    checked.append((pieces, results))
        return results

    def everything(x):
        running.run(Program(call.program.inputs, call.program.ops, []), x, apply=both)
        return [x for pair in checked for x in pair[0]], [x for pair in checked for x in pair[1]]

    seen = set()
    results = evaluate(jax.make_jaxpr(everything)(X), [X])
    assert checked
    programs.assert_same(results[: len(results) // 2], results[len(results) // 2 :])


# Borders


def _rearranged(rng, x):
    """Strips of it along one dimension, joined. Now and then a strip comes from elsewhere, or is not only moved."""
    dim, side = rng.randrange(2), 40

    def strip(at):
        y = lax.slice_in_dim(x, at, at + rng.randint(1, 2), axis=dim)
        padded = partial(lax.pad, y, padding_config=[(int(own == dim), 0, 0) for own in range(3)])
        kinds = [y, jnp.flip(y, dim), jnp.repeat(y, 2, dim), y.sum(dim, keepdims=True), padded(0.0)]
        return rng.choice([*kinds * 2, jnp.flip(y, 1 - dim), y * 2, padded(1.0), y.swapaxes(0, 1).reshape(y.shape)])

    middle = lax.slice_in_dim(x, rng.randrange(2), side - rng.randrange(2), axis=dim)
    return jnp.concatenate([strip(rng.randrange(3)), middle, strip(side - rng.randint(2, 4))], dim)


@pytest.mark.each_jax
def test_a_border_that_is_recognised_has_the_same_numbers():
    def every(x):
        steps = [
            partial(jnp.pad, pad_width=[(3, 1), (0, 2), (0, 0)], mode=mode) for mode in ("reflect", "edge", "wrap")
        ]
        steps += [partial(_rearranged, random.Random(seed)) for seed in range(20)]
        return [(y, pull(jnp.sin(y))) for y, pull in (jax.vjp(step, x) for step in steps)]

    call = call_of(every, x := normal(40, 40, 2))
    program = with_borders_as_windows(call.program)
    assert sum(op.name == RESAMPLE for op in program.ops) > 8  # which is what the pads alone give
    programs.assert_same(evaluate(call.staged(program), [x]), evaluate(call.jaxpr, [x]), 1e-6)


@pytest.mark.each_jax
@pytest.mark.soak
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_mirrored_border_is_tiled_on_a_mesh(kind):
    def step(ws, x, small):
        return jax.grad(lambda ws: programs.bordered(ws, x, "reflect").var())(ws), jnp.concatenate([small, small])

    with jax.set_mesh(jax.make_mesh((2,), ("d",), (getattr(jax.sharding.AxisType, kind),))):
        small = jax.device_put(normal(4), jax.P("d"))
        assert "tiles" in rewritten(step, filters(3), normal(1, 202, 6, 2), small, share=0.35).description


def test_listed_indices_are_a_window_but_a_matrix_made_from_them_is_not():
    rows = np.arange(80, dtype="int32") // 2
    for read, count in ((lambda x: x[rows], 1), (lambda x: jax.nn.one_hot(rows, 40) @ x, 0)):
        program = with_resizes_as_windows(call_of(read, normal(40, 3)).program)
        assert sum(op.name == RESAMPLE for op in program.ops) == count


def test_a_large_update_of_an_argument_is_not_stored_whole():
    def prefill(cache, x):
        return lax.dynamic_update_slice(cache, jnp.tanh(jnp.tanh(x @ DENSE[0]) @ DENSE[1]), (0, 0, 0))

    rewritten(prefill, normal(64, 16, 64), normal(64, 8, 4), share=0.2)


# Random programs


def _layers(rng):
    w = normal(3, 3, 4, 4, seed=rng.randrange(99), scale=0.2)
    axis, key = rng.randrange(3), jax.random.key(rng.randrange(99))
    mode = rng.choice(["reflect", "edge", "symmetric", "wrap"])
    return [
        lambda x, s: jnp.tanh(conv(x, w * s)),
        lambda x, s: jnp.tanh(conv(x, w * s, rhs_dilation=(2, 1))) + x,
        lambda x, s: jnp.sin(x @ (w[0, 0] * s)),
        lambda x, s: jax.image.resize(pool(x * s, lax.add, 3, 2, "SAME"), x.shape, "nearest"),
        lambda x, s: pool(jnp.sin(x * s), size=3, stride=1, padding="SAME"),
        lambda x, s: (x - x.mean(axis, keepdims=True)) * s,
        lambda x, s: jax.nn.softmax(x * s, axis),
        lambda x, s: jnp.clip(conv(x, w * s), -0.7, 0.7) + x.max(axis, keepdims=True),
        lambda x, s: x * jax.random.bernoulli(key, 0.8, x.shape),
        lambda x, s: jnp.sort(x * s, axis),
        lambda x, s: jnp.cumsum(x, axis) / x.shape[axis],
        lambda x, s: jnp.roll(x, 1, axis) + x * s,
        lambda x, s: jnp.take(x, jax.random.permutation(key, x.shape[axis]), axis),
        lambda x, s: x.swapaxes(0, 1).reshape(x.shape) * s,
        lambda x, s: jnp.tanh(x.reshape(-1, 4) @ (w[1, 1] * s)).reshape(x.shape),
        lambda x, s: x + jnp.arange(len(x))[:, None, None, None] * 0.01 * s,
        lambda x, s: jnp.pad(x, ((0, 0), (1, 1), (0, 0), (0, 0)), constant_values=0.5)[:, 2:] * s,
        lambda x, s: lax.scan(lambda x, _: (jnp.tanh(conv(x, w * s)), None), x, length=2)[0],
        lambda x, s: lax.cond(s > 0, lambda: jnp.cos(x * s), lambda: x),
        lambda x, s: lax.cond(s < 0, lambda: jnp.sin(x), lambda: jnp.tanh(conv(jnp.sort(x, 0), w * s))),
        lambda x, s: jax.checkpoint(lambda x: jnp.tanh(conv(x, w * s)))(x),
        lambda x, s: programs.bordered([w * s], x, mode, [(1, 1), (axis, 2 - axis)]),
    ]


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(4, 16))])
def test_random_programs_keep_their_results(rounds_anew, seed):
    rng = random.Random(seed)
    layers = [rng.choice(_layers(rng)) for _ in range(rng.randint(2, 6))]

    def loss(scales, x):
        for layer, scale in zip(layers, scales, strict=True):
            x = layer(x, scale)
        return (x**2).mean() + x[..., 0].max(), (x[..., 0] ** 2).sum(2)  # a plain sum may be only rounding

    step = rng.choice([loss, jax.grad(loss, has_aux=True), jax.value_and_grad(loss, (0, 1), has_aux=True)])
    x = normal(*rng.choice([(13, 6, 5), (16, 16, 4), (1, 67, 6), (2, 5, 48), (1, 45, 51)]), 4, seed=seed)
    rewritten(
        step, [jnp.float32(1)] * len(layers), x, share=rng.choice([0.1, 0.3, 0.6]), must_fit=False, tolerance=3e-4
    )
