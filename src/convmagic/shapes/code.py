"""Each change of a shape, as code in the user's library."""

from collections.abc import Sequence

from convmagic.shapes.mismatch import Mismatch, Operand

_GROUPS = {"torch": "groups", "torch.functional": "groups", "equinox": "groups", "keras": "groups"}
_OUTPUTS = {"nnx": "out_features", "linen": "features", "haiku": "output_channels", "keras": "filters"}
_INPUTS = {"nnx": "in_features", "equinox": "in_channels", "torch": "in_channels"}
INIT = "params = model.init(jax.random.key(0), x)"


def name_of(operand: Operand) -> str:
    return operand.name or ("x" if operand.role == "input" else "w")


def assign(operand: Operand, change: str) -> str:
    """`change` has {} for the operand."""
    return f"{name_of(operand)} = {change.replace('{}', name_of(operand))}"


def is_torch(found: Mismatch) -> bool:
    return found.library.startswith("torch")


def takes_arrays(found: Mismatch) -> bool:
    return found.library in ("jax", "torch.functional")


def transpose(found: Mismatch, operand: Operand, order: Sequence[int]) -> str:
    if "f" in operand.labels and "b" not in operand.labels:
        # Counted from the end, it also suits the batch that vmap took this example from.
        ends = (-len(order), -1) if operand.channels_last else (-1, -len(order))
        return f"{{}}.movedim{ends}" if is_torch(found) else f"jnp.moveaxis({{}}, {ends[0]}, {ends[1]})"
    if found.library == "keras":
        return f"np.transpose({{}}, {tuple(order)})"
    return f"{{}}.{'permute' if is_torch(found) else 'transpose'}{tuple(order)}"


def new_axes(labels: str, missing: str) -> str:
    """An index such as `[:, None]`."""
    parts = ", ".join("None" if label in missing else ":" for label in labels)
    while parts.endswith(", :"):
        parts = parts.removesuffix(", :")
    return f"[{parts.replace(':, :, :', '...').replace(':, :', '...')}]"


def cast(found: Mismatch, operand: Operand, dtype: str) -> str:
    if operand.role == "input" or takes_arrays(found):
        return assign(operand, f"{{}}.to(torch.{dtype})" if is_torch(found) else f"{{}}.astype(jnp.{dtype})")
    model = model_name(found)
    if is_torch(found):
        return f"{model} = {model}.to(torch.{dtype})"
    return f"{model} = jax.tree.map(lambda a: a.astype(jnp.{dtype}) if eqx.is_inexact_array(a) else a, {model})"


def model_name(found: Mismatch) -> str:
    root = (found.layer or "").partition(".")[0].partition("[")[0]
    return root if root.isidentifier() and root.islower() else "model"


def groups_argument(found: Mismatch, groups: int) -> str:
    return f"{_GROUPS.get(found.library, 'feature_group_count')}={groups}"


def outputs_argument(found: Mismatch, channels: int) -> str | None:
    return None if takes_arrays(found) else f"{_OUTPUTS.get(found.library, 'out_channels')}={channels}"


def new_filter(found: Mismatch, channels: int, groups: int) -> str:
    """The filter or the layer, made for this many input channels."""
    w, library = found.filter, found.library
    regrouped = f"\n# and in the conv: {groups_argument(found, groups)}" if groups != found.groups else ""
    if library in ("linen", "haiku"):
        return INIT + regrouped
    if library == "keras":
        return (
            f"keras.Input(shape={(*found.input.sides, channels)})" if found.input.whole and not found.is_inner else ""
        )
    each = channels if found.transposed and is_torch(found) else channels // groups
    if not w.whole and takes_arrays(found):
        return f"w = jax.random.normal(key, (out_channels, {each}, height, width))  # for OIHW{regrouped}"
    if not w.whole:
        return f"{_INPUTS[library]}={channels}  # where the layer is made{regrouped}"
    if takes_arrays(found):
        dims = tuple(each if label == "i" else n for label, n in zip(w.labels, w.dims, strict=True))
        made = f"torch.randn({dims})" if is_torch(found) else f"jax.random.normal(jax.random.key(0), {dims})"
        typed = "" if w.dtype in (None, "float32") else f", dtype={'torch' if is_torch(found) else 'jnp'}.{w.dtype}"
        return assign(w, f"0.1 * {made[:-1]}{typed})") + regrouped
    kind = "ConvTranspose" if found.transposed else "Conv"
    layer = f"nnx.{kind}" if library == "nnx" else f"{'eqx.' * (library == 'equinox')}nn.{kind}{len(w.sides)}d"
    out = (w.extent("o") or 0) * (found.groups if found.transposed and is_torch(found) else 1)
    arguments = [f"{_INPUTS[library]}={channels}", outputs_argument(found, out), f"kernel_size={w.sides}"]
    arguments += [groups_argument(found, groups)] * (found.groups > 1)
    arguments += [{"nnx": "rngs=rngs", "equinox": "key=key"}.get(library)]
    return f"{layer}({', '.join(filter(None, arguments))})"


def other_channels(found: Mismatch, channels: int, wanted: int) -> str | None:
    """Between grey, RGB and RGBA images, or else in the layer before."""
    x = found.input
    if not x.whole or "f" not in x.labels or (channels, wanted) not in ((1, 3), (3, 1), (4, 3)):
        return (argument := outputs_argument(found, wanted)) and f"{argument}  # in the layer before it"
    axis = x.labels.index("f") - len(x.labels)
    arrays = "np" if found.library == "keras" else "jnp"
    if channels == 4:
        return assign(x, f"{{}}[..., :3{', :' * (-axis - 1)}]  # drops the alpha channel")
    if channels == 3:
        return assign(x, f"{{}}.mean({axis}, keepdim{'' if is_torch(found) else 's'}=True)  # colour to grey")
    repeat = f"{{}}.repeat_interleave(3, {axis})" if is_torch(found) else f"{arrays}.repeat({{}}, 3, {axis})"
    return assign(x, f"{repeat}  # grey to colour")


def padding(found: Mismatch) -> str:
    if is_torch(found):  # its "same" takes no stride
        return f"padding={tuple(reach // 2 for reach in found.window)}"
    return 'padding="same"' if found.library == "keras" else 'padding="SAME"'
