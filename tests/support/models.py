"""Training steps to check: ResNet-50, a 3-D U-Net and a plain stack of convs, in Flax linen with optax."""

import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax


class Bottleneck(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x):
        def conv(x, width, size, stride=1):
            return nn.BatchNorm(False)(nn.Conv(width, (size, size), stride, use_bias=False)(x))

        y = nn.relu(conv(nn.relu(conv(x, self.width, 1)), self.width, 3, self.stride))
        y = conv(y, self.width * 4, 1)
        return nn.relu(y + (x if x.shape == y.shape else conv(x, self.width * 4, 1, self.stride)))


class ResNet50(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.BatchNorm(False)(nn.Conv(64, (7, 7), 2, use_bias=False)(x)))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        for stage, blocks in enumerate((3, 4, 6, 3)):
            for block in range(blocks):
                x = Bottleneck(64 * 2**stage, 2 if stage and not block else 1)(x)
        return nn.Dense(1000)(x.mean((1, 2)))


class UNet3D(nn.Module):
    @nn.compact
    def __call__(self, x):
        def double(x, width):
            return nn.relu(nn.Conv(width, (3, 3, 3))(nn.relu(nn.Conv(width, (3, 3, 3))(x))))

        skips = []
        for width in (16, 32, 64):
            skips.append(double(x, width))
            x = nn.max_pool(skips[-1], (2, 2, 2), (2, 2, 2))
        x = double(x, 128)
        for skip in reversed(skips):
            x = nn.ConvTranspose(skip.shape[-1], (2, 2, 2), (2, 2, 2))(x)
            x = double(jnp.concatenate([x, skip], -1), skip.shape[-1])
        return nn.Conv(4, (1, 1, 1))(x)


class Plain(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(30):
            x = nn.relu(nn.Conv(64, (3, 3))(x))
        return nn.Dense(10)(x.mean((1, 2)))


MODELS = {
    "resnet50": (ResNet50(), (224, 224, 3), ()),
    "unet3d": (UNet3D(), (64, 64, 64, 1), (64, 64, 64)),
    "plain": (Plain(), (64, 64, 3), ()),
}


def host_batch(name, size):
    _, image, label = MODELS[name]
    return {"image": np.ones((size, *image), "f4"), "label": np.zeros((size, *label), "i4")}


def training(name, size):
    """(step, state, batch). The state is made on the host, so that nothing else is compiled."""
    model, image, _ = MODELS[name]
    optimiser = optax.adam(1e-3)

    def initial():
        variables = model.init(jax.random.key(0), jnp.ones((1, *image)))
        return {"variables": variables, "opt_state": optimiser.init(variables["params"])}

    def step(state, batch):
        def loss(params):
            logits, stats = model.apply(state["variables"] | {"params": params}, batch["image"], mutable="batch_stats")
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean(), stats

        params = state["variables"]["params"]
        gradients, stats = jax.grad(loss, has_aux=True)(params)
        updates, opt_state = optimiser.update(gradients, state["opt_state"])
        return {"variables": stats | {"params": optax.apply_updates(params, updates)}, "opt_state": opt_state}

    state = jax.tree.map(lambda s: np.full(s.shape, 0.01, s.dtype), jax.eval_shape(initial))
    return jax.jit(step, donate_argnums=0), *jax.device_put((state, host_batch(name, size)))


if __name__ == "__main__":
    step, state, batch = training(sys.argv[1], int(sys.argv[2]))
    jax.block_until_ready(step(step(state, batch), batch))
