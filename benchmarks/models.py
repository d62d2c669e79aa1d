"""Training steps to measure `fit` and `%convcheck` on, in Flax linen with Adam."""

import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.models import Bottleneck, Plain, ResNet50, UNet3D


class CheckpointedResNet50(nn.Module):
    """As an expert would write it: `jax.checkpoint` around the stem and around each block."""

    @nn.compact
    def __call__(self, x):
        def stem(_, x):
            x = nn.relu(nn.BatchNorm(False)(nn.Conv(64, (7, 7), 2, use_bias=False)(x)))
            return nn.max_pool(x, (3, 3), (2, 2), "SAME")

        x = nn.remat(stem)(self, x)
        for stage, blocks in enumerate((3, 4, 6, 3)):
            for block in range(blocks):
                x = nn.remat(Bottleneck)(64 * 2**stage, 2 if stage and not block else 1)(x)
        return nn.Dense(1000)(x.mean((1, 2)))


class UNet(nn.Module):
    """As in a diffusion model: residual blocks with group norm, and attention at the bottom."""

    @nn.compact
    def __call__(self, x):
        def block(x, width):
            y = nn.Conv(width, (3, 3))(nn.silu(nn.GroupNorm(8)(x)))
            y = nn.Conv(width, (3, 3))(nn.silu(nn.GroupNorm(8)(y)))
            return y + (x if x.shape == y.shape else nn.Conv(width, (1, 1))(x))

        x, skips = nn.Conv(64, (3, 3))(x), []
        for width in (64, 128):
            skips.append(block(block(x, width), width))
            x = nn.avg_pool(skips[-1], (2, 2), (2, 2))
        x = block(x, 256)
        x += nn.SelfAttention(4)(x.reshape(len(x), -1, 256)).reshape(x.shape)
        for skip in reversed(skips):
            x = jnp.concatenate([x.repeat(2, 1).repeat(2, 2), skip], -1)
            x = block(block(x, skip.shape[-1]), skip.shape[-1])
        return nn.Conv(8, (1, 1))(x)


class Dilated(nn.Module):
    """A gated 1-D net."""

    @nn.compact
    def __call__(self, x):
        x, total = nn.Conv(64, (1,))(x), 0
        for layer in range(18):
            a, b = jnp.split(nn.Conv(128, (3,), kernel_dilation=2 ** (layer % 6))(x), 2, -1)
            y = nn.Conv(64, (1,))(jnp.tanh(a) * nn.sigmoid(b))
            x, total = x + y, total + y
        return nn.Conv(32, (1,))(nn.relu(total))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(1024, 512)(tokens) + self.param("places", nn.initializers.zeros, (512, 512))
        for _ in range(8):
            x += nn.SelfAttention(8)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(512)(nn.gelu(nn.Dense(2048)(nn.LayerNorm()(x))))
        return nn.Dense(1024)(nn.LayerNorm()(x))


class ConvNeXt(nn.Module):
    """In bfloat16."""

    @nn.compact
    def __call__(self, x):
        half = {"dtype": jnp.bfloat16}
        for stage, (width, blocks) in enumerate(((96, 3), (192, 3), (384, 6), (768, 2))):
            patch = 2 if stage else 4
            x = nn.LayerNorm(**half)(nn.Conv(width, (patch, patch), patch, **half)(x))
            for _ in range(blocks):
                y = nn.LayerNorm(**half)(nn.Conv(width, (7, 7), feature_group_count=width, **half)(x))
                x += nn.Dense(width, **half)(nn.gelu(nn.Dense(4 * width, **half)(y)))
        return nn.Dense(1000)(x.mean((1, 2)))


class VGG(nn.Module):
    @nn.compact
    def __call__(self, x):
        for width, convs in ((64, 2), (128, 2), (256, 3), (512, 3)):
            for _ in range(convs):
                x = nn.relu(nn.Conv(width, (3, 3))(x))
            x = nn.max_pool(x, (2, 2), (2, 2))
        return nn.Dense(100)(nn.relu(nn.Dense(1024)(x.reshape(len(x), -1))))


class Mixer(nn.Module):
    """An MLP-Mixer."""

    @nn.compact
    def __call__(self, x):
        def mlp(x, width):
            return nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(width)(x)))

        x = nn.Conv(512, (16, 16), 16)(x).reshape(len(x), -1, 512)
        for _ in range(8):
            x += mlp(nn.LayerNorm()(x).swapaxes(1, 2), 256).swapaxes(1, 2)
            x += mlp(nn.LayerNorm()(x), 2048)
        return nn.Dense(1000)(nn.LayerNorm()(x).mean(1))


class Autoencoder(nn.Module):
    """Strided convs down, transposed ones up, and no skips."""

    @nn.compact
    def __call__(self, x):
        for width in (64, 128, 256):
            x = nn.leaky_relu(nn.BatchNorm(False)(nn.Conv(width, (4, 4), 2)(x)))
        for width in (128, 64, 32):
            x = nn.relu(nn.BatchNorm(False)(nn.ConvTranspose(width, (4, 4), (2, 2))(x)))
        return nn.Conv(4, (3, 3))(x)


class MobileNet(nn.Module):
    """Inverted residual blocks, each with a depthwise conv."""

    @nn.compact
    def __call__(self, x):
        def layer(x, width, window, stride=1, groups=1):
            conv = nn.Conv(width, (window, window), stride, feature_group_count=groups, use_bias=False)
            return nn.BatchNorm(False)(conv(x))

        x = nn.relu6(layer(x, 16, 3, 2))
        for width, window, blocks in ((24, 3, 2), (40, 5, 3), (80, 3, 3), (160, 5, 2)):
            for block in range(blocks):
                wide = 6 * x.shape[-1]
                y = nn.relu6(layer(nn.relu6(layer(x, wide, 1)), wide, window, 1 if block else 2, wide))
                x = layer(y, width, 1) + (x if block else 0)
        return nn.Dense(1000)(x.mean((1, 2)))


# name -> (the model, one example's shape, its dtype, its labels' shape)
MODELS = {
    "resnet50": (ResNet50(), (224, 224, 3), "f4", ()),
    "resnet50-by-hand": (CheckpointedResNet50(), (224, 224, 3), "f4", ()),
    "unet3d": (UNet3D(), (64, 64, 64, 1), "f4", (64, 64, 64)),
    "plain": (Plain(), (64, 64, 3), "f4", ()),
    "unet": (UNet(), (64, 64, 3), "f4", (64, 64)),
    "dilated": (Dilated(), (16384, 1), "f4", (16384,)),
    "transformer": (Transformer(), (512,), "i4", (512,)),
    "convnext": (ConvNeXt(), (224, 224, 3), "f4", ()),
    "vgg": (VGG(), (128, 128, 3), "f4", ()),
    "mixer": (Mixer(), (224, 224, 3), "f4", ()),
    "autoencoder": (Autoencoder(), (256, 256, 3), "f4", (256, 256)),
    "mobilenet": (MobileNet(), (224, 224, 3), "f4", ()),
}


def host_batch(name, size):
    _, example, dtype, label = MODELS[name]
    random = np.random.default_rng(0)
    x = random.random((size, *example), "f4") if dtype == "f4" else random.integers(0, 1024, (size, *example), dtype)
    return {"x": x, "label": random.integers(0, 4, (size, *label), "i4")}


def training(name):
    """(the jitted step, the shapes of its state)"""
    model, optimiser = MODELS[name][0], optax.adam(1e-3)

    def initial():
        variables = model.init(jax.random.key(0), host_batch(name, 1)["x"])
        return {"variables": variables, "opt_state": optimiser.init(variables["params"])}

    def step(state, batch):
        def loss(params):
            logits, stats = model.apply(state["variables"] | {"params": params}, batch["x"], mutable="batch_stats")
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean(), stats

        params = state["variables"]["params"]
        gradients, stats = jax.grad(loss, has_aux=True)(params)
        updates, opt_state = optimiser.update(gradients, state["opt_state"])
        return {"variables": stats | {"params": optax.apply_updates(params, updates)}, "opt_state": opt_state}

    return jax.jit(step, donate_argnums=0), jax.eval_shape(initial)


def new_state(shapes):
    """Made on the host, so that nothing else is compiled."""
    random = np.random.default_rng(0)

    def weights(path, shape):
        if path[-1].key in ("scale", "var"):
            return np.ones(shape.shape, shape.dtype)
        return random.standard_normal(shape.shape, "f4") / np.float32(np.prod(shape.shape[:-1]) + 10) ** 0.5

    variables = jax.tree_util.tree_map_with_path(weights, shapes["variables"])
    moments = jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), shapes["opt_state"])
    return jax.device_put({"variables": variables, "opt_state": moments})
