"""Three ways in which people train. Each is (the cell that sets up, the cell that trains, its weights as a list)."""


def keras(model, batch, side):
    set_up = f"""\
import os; os.environ["KERAS_BACKEND"] = "jax"
import keras, numpy as np
L = keras.layers
model = {model}
model.compile(keras.optimizers.Adam(use_ema=True), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
x, y = np.random.default_rng(0).normal(size=({batch}, {side}, {side}, 3)).astype("f4"), np.arange({batch}) % 10
"""
    return set_up, f"model.fit(x, y, batch_size={batch}, epochs=2, verbose=0)", "model.get_weights()"


def nnx(width, batch, side):
    set_up = f"""\
import jax, numpy as np, optax
from flax import nnx
class Trainer:
    def __init__(self, rngs):
        layers = [nnx.Conv(3 if n == 0 else {width}, {width}, (3, 3), rngs=rngs) for n in range(6)]
        self.model = nnx.Sequential(*(f for conv in layers for f in (conv, nnx.gelu)), nnx.Dropout(0.1, rngs=rngs))
        self.optimiser = nnx.Optimizer(self.model, optax.adam(1e-3), wrt=nnx.Param)
        self.update = nnx.jit(self.learn, donate_argnums=(0, 1))
    @staticmethod
    def learn(model, optimiser, x):
        loss, gradients = nnx.value_and_grad(lambda model: ((model(x) - 1) ** 2).mean())(model)
        optimiser.update(model, gradients)
        return loss
    def step(self, x):
        self.loss = float(self.update(self.model, self.optimiser, x))
trainer, x = Trainer(nnx.Rngs(0)), np.ones(({batch}, {side}, {side}, 3), "f4")
"""
    weights = "jax.tree.leaves(nnx.state(trainer.model, nnx.Param))"
    return set_up, "for _ in range(2): trainer.step(x)", weights


def one_cell(width, batch, side):
    cell = f"""\
import flax.linen as nn, functools, jax, numpy as np, optax
from flax.training.train_state import TrainState
class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(6): x = nn.gelu(nn.Conv({width}, (3, 3))(x))
        return nn.Dense(1)(x.mean((1, 2)))
@functools.partial(jax.jit, donate_argnums=0)
def train_step(state, x):
    return state.apply_gradients(grads=jax.grad(lambda p: ((state.apply_fn(p, x) - 1) ** 2).mean())(state.params))
x = np.ones(({batch}, {side}, {side}, 3), "f4")
first = jax.jit(Net().init)(jax.random.key(0), x[:1])
state = TrainState.create(apply_fn=Net().apply, params=jax.tree.map(jax.numpy.copy, first), tx=optax.sgd(0.01))
for _ in range(2): state = train_step(state, x)
"""
    return "import jax, numpy as np\nfirst = None", cell, "jax.tree.leaves(state.params)"


def fails_whole_and_trains_after_one_click(kernel, notebook, before_training=""):
    """Returns the line that the fitted call printed."""
    from support.kernel import widget_of

    set_up, train, weights = notebook
    kernel.ok(f"{set_up}\n{before_training}", 300, cellId="0")
    kernel.ok(f"before = None if 'first' in dir() else [np.array(w) for w in {weights}]")
    failed = kernel.run(train, 300, cellId="1")
    assert (failed.status, len(failed.cards)) == ("error", 1), failed.traceback
    report, widget = kernel.report(), widget_of(failed)
    assert "recompute" in [fix["id"] for fix in report["fixes"]], report["findings"]
    assert (report["plan"]["peak"] != [], "Alive at the peak" in failed.cards[0]) == (True, True)
    same = f"all(map(np.array_equal, before or jax.tree.leaves(first), {weights}))"
    assert kernel.value(same)

    page = [{"id": "0", "source": set_up}, {"id": "1", "source": train}]
    kernel.click(widget, "rerun:recompute", page=page)
    kernel.tell(widget, type="page", view="a", page=page)
    assert kernel.hear("run")["ids"] == ["1"]
    trained = kernel.ok(train, 400, cellId="1")
    assert "Cured" in kernel.widgets[widget_of(trained)]["status"]
    assert kernel.value(f"not {same} and all(np.isfinite(w).all() for w in {weights})")
    return next(line for line in trained.stream("stdout").splitlines() if "now needs" in line)
