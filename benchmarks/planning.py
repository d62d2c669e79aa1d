"""Times the search at a usual depth and at ten times that, with a sixteenth of the temporaries as the budget.

It only plans, so it needs no GPU. docs/performance.md has the figures.
"""

import sys
import time
from pathlib import Path

import jax

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.programs import call_of, conv

from convmagic.steps.search import as_written, search


def residual(x, w):
    return x + jax.nn.gelu(conv(x, w))


def attention(x, w):
    rows = x.reshape(len(x), -1, x.shape[-1])
    return x + (jax.nn.softmax(rows @ w[0, 0] @ rows.mT) @ rows).reshape(x.shape)


def batch_norm(x, w):
    return x + jax.nn.relu(jax.nn.standardize(conv(x, w), (0, 1, 2)))


CASES = {
    "a batch": (residual, (2048, 64, 64, 32)),
    "one image": (residual, (1, 16384, 1024, 32)),
    "one sequence": (attention, (1, 128, 128, 32)),
    "batch norm": (batch_norm, (2048, 64, 64, 32)),
}


def measure(layer, shape, depth):
    def loss(filters, x):
        for w in filters:
            x = layer(x, w)
        return (x**2).mean()

    filters, x = [jax.ShapeDtypeStruct((3, 3, 32, 32), "f4")] * depth, jax.ShapeDtypeStruct(shape, "f4")
    call, began = call_of(jax.grad(loss), filters, x), time.process_time()
    plain = as_written(call, on_gpu=True)
    fixed = plain.need.account.fixed()
    version = search(call, plain, budget := fixed + (plain.need.total() - fixed) // 16, asks_xla=False)
    fits = "fits" if version.need.total() <= budget else "does not fit"
    return f"{time.process_time() - began:.1f} s, {fits}, {version.description}, {version.work:.2f} of the work"


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        for depth in (12, 120):
            print(f"{name}, {depth} layers: {measure(*CASES[name], depth)}", flush=True)
