"""A standalone JAX script that makes the same conv."""

from convmagic.model.evidence import Conv


def script(conv: Conv) -> str | None:
    """None if the conv's shapes are not all known."""
    x, w, y = (conv.tensor(role) for role in ("input", "filter", "output"))
    if not (x.shape and w.shape and y.shape and conv.dim_labels and conv.stride and conv.padding):
        return None
    if any(len(tensor.labels) != len(x.shape.dims) for tensor in (x, w, y)):
        return None
    layouts = tuple(tensor.labels.translate(str.maketrans("bfio", "NCIO")) for tensor in (x, w, y))
    options = {
        "window_strides": conv.stride,
        "padding": conv.padding,
        "lhs_dilation": conv.input_dilation,
        "rhs_dilation": conv.dilation,
        "dimension_numbers": layouts,
        "feature_group_count": conv.groups or 1,
    }
    lines = [f"        {name}={value!r}," for name, value in options.items()]
    if y.shape.dtype != x.shape.dtype:
        lines.append(f"        preferred_element_type=jnp.{y.shape.dtype_name},")
    step = {
        "backward-input": "lambda x, w, dy: jax.linear_transpose(lambda x: conv(x, w), x)(dy)",
        "backward-filter": "lambda x, w, dy: jax.linear_transpose(lambda w: conv(x, w), w)(dy)",
    }.get(conv.kind)
    arrays = {"x": x.shape, "w": w.shape} | ({"dy": y.shape} if step else {})
    return "\n".join(
        [
            "import jax\nimport jax.numpy as jnp\n\n",
            '@jax.named_scope("Conv")',
            "def conv(x, w):\n    return jax.lax.conv_general_dilated(\n        x,\n        w,",
            *lines,
            "    )\n\n",
            *(f"{name} = jnp.ones({shape.dims}, jnp.{shape.dtype_name})" for name, shape in arrays.items()),
            f"step = jax.jit({step or 'conv'})",
            f"jax.block_until_ready(step({', '.join(arrays)}))",
        ]
    )
