"""Recovers a conv's disagreeing input and filter from an error's frames, and else from its message."""

import dis
import re
import traceback
import weakref
from collections.abc import Iterator
from dataclasses import replace
from types import FrameType
from typing import Any

from convmagic.model.convs import Place, axis_labels
from convmagic.probes import frame_variables, jax_private, torch_convs
from convmagic.probes.attempts import attempt
from convmagic.probes.exceptions import chain
from convmagic.probes.frame_variables import Entry
from convmagic.shapes import messages
from convmagic.shapes.mismatch import ConvApi, Mismatch, Operand, filter_labels, input_labels

_LAYER_MODULES: dict[str, ConvApi] = {
    "flax.linen.linear": "linen",
    "flax.nnx.nn.linear": "nnx",
    "flax.nnx.nnx.nn.linear": "nnx",
    "equinox.nn._conv": "equinox",
    "haiku._src.conv": "haiku",
    "torch.nn.modules.conv": "torch",
}
_LAYER_METHOD = ("__call__", "forward", "_conv_forward")
_KERAS_REFUSAL = re.compile(
    r"""(?:of layer ['"](?P<layer>[^'"]+)['"] is incompatible|Invalid input shape for).*\((?P<shape>[\w, ]+)\)"""
)
_OF_DTYPES = "same dtypes|scalar type|Input type"


def in_chain(error: BaseException) -> Mismatch | None:
    return next(filter(None, (attempt(read, link) for link in chain(error))), None)


def read(error: BaseException) -> Mismatch | None:
    entries = list(traceback.walk_tb(error.__traceback__))
    if not entries or _is_users_own(error):
        return None
    message = str(error)[:4000]
    layer = next((frame for frame, _ in reversed(entries) if _is_conv_layer(frame)), None)
    library = _LAYER_MODULES[layer.f_globals["__name__"]] if layer else None
    if (refusal := _KERAS_REFUSAL.search(message)) and (own := attempt(_keras_layer, error, refusal["layer"])):
        if not (seen := attempt(_in_keras, own, refusal["shape"])):
            return None  # it is no conv, whatever its name
    else:
        seen = attempt(_in_lax, entries) or attempt(_in_torch_function, entries, type(error))
    said = messages.find(f"{type(error).__name__}: {message}", in_conv=bool(layer or seen))
    if layer and library:
        seen = attempt(_in_layer, layer, library, seen, said)
    found = _weighed(seen, said, message) if seen else said and replace(said, library=library or said.library)
    if found is None:
        return None
    users = [entry for entry in entries if frame_variables.is_users(entry[0])]
    x, w = (
        replace(operand, name=attempt(frame_variables.argument_like, users[-1], operand.dims, operand.dtype))
        if users and operand.whole
        else operand
        for operand in (found.input, found.filter)
    )
    name = attempt(_layer_name, layer, found.library, entries) if layer else None
    stack = tuple(Place(frame.f_code.co_filename, line) for frame, line in reversed(entries))
    is_inner = found.library == "keras" and any(frame.f_code.co_name == "call" for frame, _ in users)
    return replace(found, input=x, filter=w, layer=name or found.layer, stack=stack, is_inner=is_inner)


def _is_users_own(error: BaseException) -> bool:
    """Whether a `raise` in the user's code made it. Such an error may quote a library's."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    is_raise = last and last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return bool(last and is_raise and frame_variables.is_users(last.tb_frame))


def _weighed(seen: Mismatch, said: Mismatch | None, message: str) -> Mismatch | None:
    """Decides the kind of mismatch. Differing dtypes count only if the error says so, as autocast allows them."""
    if kind := seen.disagreement:
        return replace(seen, kind=kind)
    if said and said.kind == "stored":
        return replace(said, library=seen.library)
    if said and said.kind == "window":
        return replace(seen, kind="window", image=said.image, window=said.window)
    if said and said.kind == "dtype" and not seen.library.startswith("torch"):  # JAX narrows NumPy's 64 bits first
        x, w = replace(seen.input, dtype=said.input.dtype), replace(seen.filter, dtype=said.filter.dtype)
        return replace(seen, kind="dtype", input=x, filter=w)
    differ = seen.input.dtype != seen.filter.dtype
    return replace(seen, kind="dtype") if differ and re.search(_OF_DTYPES, message) else None


def _operand(role: str, value: Any, labels: str = "") -> Operand:
    found = frame_variables.shape_and_dtype(value)
    if found is None:
        raise TypeError(f"the {role} is no array")
    return Operand(role, found[0], labels, found[1])


def _in_lax(entries: list[Entry]) -> Mismatch | None:
    module = jax_private.module_of("conv_general_dilated")
    calls = {f.f_code.co_name: f.f_locals for f, _ in entries if f.f_globals.get("__name__") == module}
    call = calls.get("conv_general_dilated") or calls.get("conv_transpose")
    if call is None:
        return None
    x, w = _operand("input", call["lhs"]), _operand("filter", call["rhs"])
    numbers, sides = call["dimension_numbers"], len(call.get("window_strides") or call["strides"])
    if numbers is None or (len(x.dims) != len(w.dims) and len(numbers[0]) != sides + 2):
        # With wrong strides alone, the operands agree with each other.
        sides = len(x.dims) - 2 if len(x.dims) == len(w.dims) > 2 else sides
        like: ConvApi = "keras" if "conv_transpose" in calls else "jax"
        labels = input_labels(like, sides, sides + 2), filter_labels(like, sides)
    else:
        labels = _lax_labels(numbers[0], "NC", "bf"), _lax_labels(numbers[1], "OI", "oi")
    w = replace(w, labels=labels[1])
    if len(calls) > 1 and calls.get("conv_transpose", {}).get("transpose_kernel") and not w.has_wrong_rank:
        swapped = w.labels.translate(str.maketrans("io", "oi"))  # as the user has it
        w = replace(w.transposed([w.labels.index(label) for label in swapped]), labels=swapped)
    return Mismatch("rank", "jax", replace(x, labels=labels[0]), w, int(call.get("feature_group_count", 1)))


def _lax_labels(spec: str | tuple[int, ...], theirs: str, ours: str) -> str:
    """From "NHWC", or from the positions of the batch, the channels and the sides."""
    if isinstance(spec, str):
        spec = (*map(spec.index, theirs), *(at for at, letter in enumerate(spec) if letter not in theirs))
    return axis_labels(spec, ours)


def _keras_layer(error: BaseException, name: str | None) -> Any:
    """Finds the layer in the frames that Keras has left in the traceback, or in their callers."""
    frames = [
        frame for link in (error, error.__context__) if link for frame, _ in traceback.walk_tb(link.__traceback__)
    ]
    frames = [*(frame for frame, _ in traceback.walk_stack(frames[-1])), *reversed(frames)]
    scopes = (frame.f_locals for frame in frames if str(frame.f_globals.get("__name__")).startswith("keras"))
    called: Iterator[Any] = (own for scope in scopes for own in (scope.get("self"), *scope.get("args", ())[:1]))
    layers = (layer for own in called if hasattr(type(own), "_flatten_layers") for layer in own._flatten_layers())
    return next(layer for layer in layers if name in (None, layer.name))


def _first_with_weights(layer: Any) -> Any:
    """A model's first layer that has weights. Those before it only scale, crop or flip the images."""
    if not (hasattr(layer, "operations") or hasattr(layer, "_functional")):
        return layer
    return _first_with_weights(
        next(own for own in layer.layers if own.trainable_weights or hasattr(own, "kernel_size"))
    )


def _in_keras(layer: Any, shape: str) -> Mismatch:
    layer = _first_with_weights(layer)
    kind = next(base.__name__ for base in type(layer).__mro__ if re.fullmatch(r"Base\w*Conv\w*", base.__name__))
    dims = tuple(int(n) if n.isdecimal() else None for n in re.findall(r"\w+", shape))
    is_last = layer.data_format == "channels_last"
    x = Operand("input", dims, input_labels("keras", layer.rank, len(dims), is_last))
    # Each kind keeps its filters in a way of its own, and all note the channels that they were built for.
    channels, groups = next(iter(layer.input_spec.axes.values()), None), getattr(layer, "groups", 1)
    out = getattr(layer, "filters", None) or (channels and channels * layer.depth_multiplier)
    w = Operand(
        "filter", (*layer.kernel_size, channels and channels // groups, out), filter_labels("keras", layer.rank)
    )
    return Mismatch("rank", "keras", x, w, int(groups), "Transpose" in kind, layer=layer.name)


def _in_torch_function(entries: list[Entry], error_type: type) -> Mismatch | None:
    # It has no frame of its own, and under %convcheck ours lie below its caller's.
    callers = [entry for entry in entries if frame_variables.is_users(entry[0])]
    if error_type is not RuntimeError or not callers or not torch_convs.is_named_in(callers[-1][0]):
        return None
    function, nodes = torch_convs.call_at(*callers[-1])
    given: dict[str, Any] = {
        key: frame_variables.value_of(nodes[key], callers[-1][0])
        for key in ("input", "weight", "groups")
        if key in nodes
    }
    return in_torch("torch.functional", given, int(function[-2]), "transpose" in function)


def in_torch(library: ConvApi, given: dict[str, Any], sides: int, transposed: bool) -> Mismatch:
    x, w = _operand("input", given["input"]), _operand("filter", given["weight"])
    x = replace(x, labels=input_labels(library, sides, len(x.dims)))
    w = replace(w, labels=filter_labels(library, sides, transposed))
    return Mismatch("rank", library, x, w, int(given.get("groups", 1)), transposed)


def _is_conv_layer(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__")
    if module not in _LAYER_MODULES or frame.f_code.co_name not in _LAYER_METHOD:
        return False
    bases = [base.__name__ for base in type(frame.f_locals.get("self")).__mro__ if base.__module__ == module]
    return any("Conv" in name for name in bases) and "ConvLocal" not in bases


def _in_layer(frame: FrameType, library: ConvApi, inner: Mismatch | None, said: Mismatch | None) -> Mismatch:
    """`inner` is what the layer passed on to JAX, after changing its input's rank."""
    scope = frame.f_locals
    layer = frame_variables.attributes(scope["self"])
    transposed = any("Transpose" in base.__name__ for base in type(scope["self"]).__mro__)
    size = layer.get("kernel_size") or layer["kernel_shape"]
    sides = 1 if isinstance(size, int) else len(size)
    if library == "torch":
        return in_torch(library, {**layer, **scope}, sides, transposed)

    x = _operand("input", scope["x" if library == "equinox" else "inputs"])
    if len(pads := scope.get("pads", ())) == len(x.dims):  # Flax has padded it, as for "REFLECT"
        x = replace(x, dims=tuple(n and n - sum(pad) for n, pad in zip(x.dims, pads, strict=True)))
    if "input_batch_shape" in scope:
        x = replace(x, dims=(*scope["input_batch_shape"], *x.dims[1:]))
    elif (library == "equinox" and inner) or scope.get("unbatched"):
        x = replace(x, dims=x.dims[1:])
    last = layer["channel_index"] == -1 if library == "haiku" else None
    x = replace(x, labels=input_labels(library, sides, len(x.dims), last))

    labels = filter_labels(library, sides)
    if layer.get("transpose_kernel") or (library == "haiku" and transposed):
        labels = f"{labels[:-2]}oi"
    if said and said.kind == "stored":
        # Flax's releases differ in which of the two shapes they name first.
        is_needed = said.filter.dims == tuple(scope.get("kernel_shape", ()))
        dims = (said.input if is_needed else said.filter).dims
        w = Operand("filter", dims, labels if len(dims) == len(labels) else "")
    elif library == "equinox" or (inner and not x.has_wrong_rank):
        w = replace(inner.filter, labels=labels) if inner else _operand("filter", layer["weight"], labels)
    else:  # it has not come as far as its filter, or has sized that by the wrong axis
        window = (size,) if isinstance(size, int) else tuple(size[:sides])
        out = next(layer[key] for key in ("features", "out_features", "output_channels") if key in layer)
        extents = {"o": out, "i": layer.get("in_features") and layer["kernel_shape"][labels.index("i")]}
        w = Operand("filter", (*window, *(extents[label] for label in labels[-2:])), labels)
    groups = layer.get("feature_group_count") or layer.get("groups") or 1
    return Mismatch("rank", library, x, w, int(groups), transposed)


def _layer_name(frame: FrameType, library: ConvApi, entries: list[Entry]) -> str:
    layer = frame.f_locals["self"]
    if library == "haiku":
        return str(frame_variables.attributes(layer)["module_name"])
    if library != "linen":
        return frame_variables.layer_name(layer, entries)
    # A linen module runs as a copy, and its name is its parameters' path.
    path, root = frame_variables.attributes(layer)["scope"].path, layer
    while "scope" in frame_variables.attributes(parent := _linen_parent(root)):
        root = parent
    return "/".join([type(root).__name__, *path])


def _linen_parent(module: Any) -> Any:
    reference = frame_variables.attributes(module).get("_parent_ref")
    return reference() if isinstance(reference, weakref.ref) else reference
