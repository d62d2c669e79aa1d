"""Times a 7x7 depthwise conv and its two gradients alone. By default it is ConvNeXt's first.

    XLA_PYTHON_CLIENT_MEM_FRACTION=0.14 python benchmarks/depthwise.py 340 432 700 700:4
    XLA_PYTHON_CLIENT_MEM_FRACTION=0.14 python benchmarks/depthwise.py --side 28 --channels 192 1300 1500
    XLA_PYTHON_CLIENT_MEM_FRACTION=0.9 python benchmarks/depthwise.py 700

Each argument is a batch, with the number of slices to run it in. If the large pool is fast and its `scratch MiB` is
large, cuDNN lacked scratch space in the small one. If both are slow, it has no fast kernel for that size.
"""

import argparse
import json
import timeit
from functools import partial

import jax
import jax.numpy as jnp

WINDOW = 7


def conv(x, w):
    axes = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=axes, feature_group_count=x.shape[3])


# name -> (the computation, how the results of its slices are joined)
PASSES = {
    "forward": (lambda x, w, _: conv(x, w), jnp.concatenate),
    "input's gradient": (lambda x, w, g: jax.vjp(conv, x, w)[1](g)[0], jnp.concatenate),
    "filter's gradient": (lambda x, w, g: jax.vjp(conv, x, w)[1](g)[1], sum),
}


def in_slices(name, slices, x, w, g):
    compute, join = PASSES[name]
    parts = zip(jnp.array_split(x, slices), jnp.array_split(g, slices), strict=True)
    return join([compute(x_part, w, g_part) for x_part, g_part in parts])


def measure(name, side, channels, batch, slices=1):
    x, g = (jnp.ones((batch, side, side, channels), jnp.bfloat16) for _ in range(2))
    w = jnp.ones((WINDOW, WINDOW, 1, channels), jnp.bfloat16)
    compiled = jax.jit(partial(in_slices, name, slices)).lower(x, w, g).compile()
    seconds = min(timeit.repeat(lambda: compiled(x, w, g).block_until_ready(), number=1, repeat=4))
    scratch = compiled.memory_analysis().temp_size_in_bytes  # with slices, this holds their copies too
    return {"ms an example": round(1000 * seconds / batch, 4), "scratch MiB": round(scratch / 2**20)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("batches", nargs="+", metavar="BATCH[:SLICES]")
    parser.add_argument("--side", type=int, default=56)
    parser.add_argument("--channels", type=int, default=96)
    options = parser.parse_args()
    for argument in options.batches:
        for name in PASSES:
            figures = measure(name, options.side, options.channels, *map(int, argument.split(":")))
            print(argument, name, json.dumps(figures), flush=True)
