"""What to say of each kind of mismatch. Where either side may be wrong, there is a fix for each, the likelier first."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from convmagic.model.fix import Fix, ShowCode
from convmagic.model.units import plural
from convmagic.shapes import code as code
from convmagic.shapes.mismatch import Dims, Mismatch, Operand

Advice = tuple[str, Iterable[Fix | None]]
_WIDEST_WINDOW = 11  # AlexNet's


def advise(found: Mismatch) -> tuple[str, tuple[Fix, ...]]:
    """The finding's sentence and fixes."""
    kinds = {"rank": _rank, "channels": _channels, "groups": _groups, "dtype": _dtype, "window": _window}
    summary, fixes = (kinds | {"stored": _stored, "layout": _layout})[found.kind](found)
    return summary, tuple(fix for fix in fixes if fix)


def _who(found: Mismatch, start: bool = False) -> str:
    return found.layer or ("The conv" if start else "the conv")


def _times(dims: Dims) -> str:
    return "×".join("?" if n is None else str(n) for n in dims)


def _lines(*lines: str | None) -> ShowCode:
    return ShowCode("\n".join(filter(None, lines)) or None)


def _other_layout(x: Operand) -> str:
    return "channels-first" if x.channels_last else "channels-last"


def _channels(found: Mismatch) -> Advice:
    x, channels, wanted = found.input, found.input.extent("f"), found.wanted_channels
    if not channels or not wanted:
        fix = Fix("match-input", "Check the input's channel axis", "It must be as long as the filter's.")
        return f"{_who(found, True)} takes another number of channels than its input has.", [fix]
    groups = f" ({found.groups} groups of {wanted // found.groups})" if found.groups > 1 else ""
    summary = f"{_who(found, True)} takes {plural(wanted, 'channel')}{groups}, but its input has {channels}"
    moved, lead, second = _transposes(found), None, None
    if moved and _may_be_chance(found, moved):
        summary += f": either the filter is for other channels, or the input is {_other_layout(x)}"
        second = _transpose_fix(found, moved, " Not if the input comes from another conv.")
        if len(x.sides) == 1 and not x.channels_last:  # sequences usually come with their channels last
            lead, second = second, None
    elif moved:
        lead = _transpose_fix(found, moved)
        looks = f"the input looks {_other_layout(x)}" if moved[0].role == "input" else "the filter's axes look swapped"
        summary += f": {looks}"
    elif wanted == 1 and channels != 3 and (lead := _grey_batch(found)):
        summary += ": it looks like a batch with no channel axis"

    out, each = found.filter.extent("o") or 0, found.filter.extent("i") or 1
    shared = math.gcd(found.groups, channels, 0 if found.transposed else out)
    remade = "Its weights start anew." if code.takes_arrays(found) else "Keep its other arguments."
    if found.library in ("linen", "haiku"):
        remade = "Its parameters were made for another input, so make them from this one."
    the_filter = Fix(
        "match-filter",
        f"Give the filter a shape for {plural(channels, 'input channel')}",
        f"If the input is right. {remade}",
        action=_lines(code.new_filter(found, channels, shared)),
    )
    the_input = Fix(
        "match-input",
        f"Give the input {plural(wanted, 'channel')} on that axis",
        "If the filter is right, as with trained weights.",
        action=_lines(code.other_channels(found, channels, wanted)),
    )
    regroup = None
    if code.takes_arrays(found) and out and channels % each == 0 and out % (channels // each) == 0:
        lines = _lines(code.groups_argument(found, channels // each))
        why = f"If each output is meant to see only {plural(each, 'channel')}."
        regroup = Fix("match-groups", f"Convolve in {plural(channels // each, 'group')}", why, action=lines)
    unseen = None
    if not x.whole:
        why = f"If {channels} is the images' height or width. The message does not give their whole shape."
        lines = _lines(_either_transpose(found))
        unseen = Fix("transpose", "Move the channels to the axis that the conv reads", why, action=lines)
    if (channels, wanted) == (4, 3) and not lead:  # a PNG's alpha channel
        lead = the_input
    return f"{summary}.", [lead, the_filter, second, None if lead else the_input, regroup, unseen]


def _either_transpose(found: Mismatch) -> str:
    to_first, to_last = "x = jnp.moveaxis(x, -1, -3)  # NHWC to NCHW", "x = jnp.moveaxis(x, -3, -1)  # NCHW to NHWC"
    if found.library == "keras":
        return to_last.replace("jnp", "np")
    return to_first if found.library in ("jax", "equinox") else to_last


def _is_square(operand: Operand) -> bool:
    return len(operand.sides) > 1 and len(set(operand.sides)) == 1


def _is_usual_window(w: Operand) -> bool:
    return len(set(w.sides)) == 1 and (w.sides[0] or 0) <= _WIDEST_WINDOW


def _transposes(found: Mismatch) -> list[Operand]:
    """The operands that agree once they are read in the other layout, unless that is only by chance."""
    x, w = found.input, found.filter
    inputs, filters = [x], [w]
    if x.other_layout and _is_square(moved := x.transposed(x.other_layout)) >= _is_square(x):
        inputs.append(moved)
    is_free = code.takes_arrays(found) and w.other_layout and not _is_usual_window(w)
    if is_free and _is_usual_window(moved := w.transposed(w.other_layout)):
        filters.insert(0, moved)
    for new_w, new_x in ((a, b) for a in filters for b in inputs):
        if not replace(found, input=new_x, filter=new_w).disagreement:
            return [old for old, new in ((x, new_x), (w, new_w)) if new is not old]
    return []


def _may_be_chance(found: Mismatch, moved: list[Operand]) -> bool:
    """Whether the transpose may fit by chance. Deep in a network, a side often equals a layer's width."""
    x = found.input
    is_image = (found.wanted_channels or 0) <= 4 or _is_square(x.transposed(x.other_layout)) > _is_square(x)
    return moved == [x] and not is_image


def _transpose_fix(found: Mismatch, operands: list[Operand], then: str = "") -> Fix:
    shapes = (f"the {o.role} becomes {_times(o.transposed(o.other_layout).dims)}" for o in operands)
    return Fix(
        "transpose",
        f"Transpose the axes of the {' and the '.join(operand.role for operand in operands)}",
        f"Then {' and '.join(shapes)}, as the conv reads {'it' if len(operands) == 1 else 'them'}.{then}",
        action=_lines(*(code.assign(o, code.transpose(found, o, o.other_layout)) for o in operands)),
    )


def _grey_batch(found: Mismatch) -> Fix | None:
    """For a batch of grey images, which a library that takes single images has read as one."""
    x = found.input
    if not x.whole or None in x.dims:
        return None
    if found.library == "equinox":
        lines = f"jax.vmap({code.model_name(found)})({code.name_of(x)}[:, None])"
    elif "b" not in x.labels:
        lines = code.assign(x, "{}[..., None]" if x.channels_last else "{}[:, None]")
    elif code.is_torch(found) and x.dims[0] == 1 and not x.dtype:  # PyTorch's message adds that 1 to a single image
        lines = code.assign(x, f"{{}}.reshape{(-1, 1, *x.sides)}")
    else:
        return None
    return Fix("add-axis", "Add the channel axis", "If these are examples of one channel each.", action=_lines(lines))


def _groups(found: Mismatch) -> Advice:
    channels, out = found.input.extent("f") or 0, found.filter.extent("o") or 0
    count, side = (channels, "input") if channels % found.groups else (out, "output")
    shared = math.gcd(found.groups, channels, out)
    lines = code.groups_argument(found, shared)
    if channels and found.filter.whole and found.library not in ("linen", "haiku"):
        lines = code.new_filter(found, channels, shared)
    rounded = math.ceil(count / found.groups) * found.groups
    argument = code.outputs_argument(found, rounded)
    return f"{_who(found, True)} cannot split {plural(count, f'{side} channel')} into {found.groups} groups.", [
        Fix(
            "match-groups",
            f"Use {plural(shared, 'group')}, and a filter of that shape",
            "The number of groups must divide both the input and the output channels.",
            action=_lines(lines),
        ),
        Fix(
            "match-filter" if side == "output" else "match-input",
            f"Use {rounded} {side} channels",
            "If the groups are right.",
            action=_lines(argument and argument + "  # in the layer before it" * (side == "input")),
        ),
    ]


def _rank(found: Mismatch) -> Advice:
    x, w = found.input, found.filter
    if not x.labels:  # a message that gives only the two ranks
        fewer = min(x, w, key=lambda operand: len(operand.dims))
        lines = _lines(code.assign(fewer, f"{{}}[{', '.join(['None'] * abs(len(x.dims) - len(w.dims)) or ['None'])}]"))
        why = "An input has a batch axis, a channel axis and its sides. A filter has two channel axes and its sides."
        summary = f"The conv's input has {_axes(len(x.dims))} and its filter {len(w.dims)}, but they need as many."
        return summary, [Fix("add-axis", f"Add what the {fewer.role}'s shape lacks", why, action=lines)]
    wrong = x if x.has_wrong_rank or not w.has_wrong_rank else w
    summary = (
        f"{_who(found, True)} takes {'an input' if wrong is x else 'a filter'} with {_axes(len(wrong.labels))}, "
        f"but this one has {len(wrong.dims)}."
    )
    sides = len(x.dims) - len(x.labels) + len(x.sides)
    other = None
    if wrong is x and sides in (1, 2, 3):
        why = f"If the input is right, and has {plural(sides, 'side')} beside its other axes."
        other = Fix("match-filter", f"Use a {sides}-D conv, whose filter has that shape", why)
    fixes = list(_rank_fixes(found))[:1]
    if not fixes:
        names = {"b": "batch", "f": "channels", "i": "in", "o": "out"}
        axes = ", ".join(names.get(label, "side") for label in wrong.labels)
        fixes = [Fix("match-input", f"Give the {wrong.role} the shape ({axes})", "Check the step that makes it.")]
    return summary, [*fixes, other]


def _axes(count: int) -> str:
    return f"{count} {'axis' if count == 1 else 'axes'}"


def _rank_fixes(found: Mismatch) -> Iterator[Fix]:
    """Each way to the right rank that also gives the right channels, the likeliest first."""
    x, w, lines = found.input, found.filter, []
    if w.has_wrong_rank:
        if len(w.dims) != len(w.sides):
            return
        lines.append(code.assign(w, "{}" + code.new_axes(w.labels, "io")))
        w = replace(w, dims=_with_ones(w, "io"))
        found = replace(found, filter=w)
        if not found.disagreement:
            yield Fix("add-axis", "Add the filter's channel axes", "It has only its sides.", action=_lines(*lines))

    def ways(dims: Dims, before: str) -> Iterator[tuple[str, str]]:
        """Code for the input at that shape, as it is or transposed, and words for the latter."""
        new = replace(x, dims=dims)
        if not replace(found, input=new).disagreement:
            yield before, ""
        elif _transposes(replace(found, input=new)) == [new]:
            moved = code.transpose(found, new, new.other_layout).replace("{}", before)
            yield moved, f" It also looks {_other_layout(x)}, so this transposes it."

    extra = len(x.dims) - len(x.labels)
    # With few channels at either end it is one image. Otherwise it is more likely a batch of grey ones.
    is_image = any(n in (1, 3, 4) for n in (*x.dims[:1], *x.dims[-1:])) and x.dims[0] is not None
    is_image = is_image or not any(x.dims) or (found.wanted_channels or 1) > 1
    for missing in ("b", "f", "bf") if is_image else ("f", "b", "bf"):
        if len(missing) == -extra and all(label in x.labels for label in missing):
            what = {"b": "batch axis", "f": "channel axis", "bf": "batch and channel axes"}[missing]
            why = {"b": "is one example", "f": "has one channel", "bf": "is one example with one channel"}[missing]
            # Counted from the end, it also suits the batch that vmap took this example from.
            index = f"[..., None{', :' * len(x.dims)}]" if x.labels[0] == "f" else code.new_axes(x.labels, missing)
            for change, also in ways(_with_ones(x, missing), "{}" + index):
                action = _lines(code.assign(x, change), *lines)
                yield Fix("add-axis", f"Add the {what}", f"If the input {why}.{also}", action=action)
    if extra > 0 and found.library == "equinox":
        for change, also in ways(x.dims[extra:], "{}"):
            call = (
                f"{'jax.vmap(' * extra}{code.model_name(found)}{')' * extra}({change.replace('{}', code.name_of(x))})"
            )
            why = f"An Equinox layer takes one example at a time.{also}"
            yield Fix("map-batch", "Map the model over the batch axis", why, action=_lines(call))
    elif extra > 0 and x.labels.startswith("b") and None not in x.dims[1:]:
        ones = [at for at, n in enumerate(x.dims) if n == 1] if extra == 1 else []
        for at in sorted(ones, key=lambda at: at == 0):
            for change, also in ways(x.dims[:at] + x.dims[at + 1 :], f"{{}}.squeeze({at})"):
                why = f"Its length is 1, so nothing is lost.{also}"
                yield Fix("drop-axis", f"Remove axis {at}", why, action=_lines(code.assign(x, change)))
        rest = x.dims[extra + 1 :]
        for change, also in ways((None, *rest), f"{{}}.reshape{(-1, *rest)}"):
            why = f"If each entry along them is an example, as a video's frames are.{also}"
            yield Fix(
                "drop-axis", "Fold the leading axes into the batch axis", why, action=_lines(code.assign(x, change))
            )


def _with_ones(operand: Operand, missing: str) -> Dims:
    extents = iter(operand.dims)
    return tuple(1 if label in missing else next(extents) for label in operand.labels)


def _dtype(found: Mismatch) -> Advice:
    x, w = found.input, found.filter
    fixes = []
    for operand, other in ((x, w), (w, x)):
        # A cast to integers would round the values away.
        if "float" in (dtype := other.dtype or "") or "complex" in dtype or "float" not in (operand.dtype or ""):
            why = f"If {dtype} is what the conv should compute in."
            if operand.dtype == "uint8":
                why += " Pixels from 0 to 255 usually need dividing by 255 as well."
            title, action = f"Cast the {operand.role} to the dtype {dtype}", _lines(code.cast(found, operand, dtype))
            if operand is x:
                fixes.append(Fix("cast-input", title, why, action=action))
            else:
                fixes.append(Fix("cast-filter", title, why, action=action))
    return f"The input of {_who(found)} is {x.dtype}, but its filter is {w.dtype}.", fixes


def _window(found: Mismatch) -> Advice:
    is_padded = found.input.whole and None not in found.input.sides and found.image != found.input.sides
    summary = (
        f"The input of {_who(found)} is {_times(found.image)}{' with its padding' * is_padded}, smaller than its "
        f"window of {_times(found.window)}{', so its output is empty' * (found.library == 'jax')}."
    )
    pad = Fix(
        "pad-input",
        "Pad the input, so that its shape covers the window",
        "Give the conv this argument. Later layers may then see another size.",
        action=_lines(code.padding(found)),
    )
    enlarge = Fix(
        "larger-image",
        "Start from a larger shape, or shrink it less",
        f"This conv needs at least {_times(found.window)}. Use larger inputs, or drop a stride or a pooling before it.",
    )
    return summary, [enlarge] if 0 in found.input.sides else [pad, enlarge]


def _stored(found: Mismatch) -> Advice:
    a, b = found.input, found.filter
    shapes = f"{_times(a.dims)} for this call, but its stored one is {_times(b.dims)}"
    if a.role != "needed filter":
        shapes = f"another shape than its stored one: they are {_times(a.dims)} and {_times(b.dims)}"
    differing = {a.labels[at : at + 1] for at in found.marked(a)} if len(a.dims) == len(b.dims) else set()
    if differing == {"i"}:
        title = "Give the input the channels that the parameters were made for, on the last axis"
        other = Fix("match-input", title, "If the parameters are right. A channels-first batch needs a transpose.")
    else:
        what = "number of output channels" if differing == {"o"} else "window"
        why = f"If the parameters are right, as from a checkpoint. The two shapes differ in their {what}."
        if len(a.dims) != len(b.dims):
            why = "If the parameters are right. Each entry of kernel_size is one axis, and a plain 3 means (3,)."
        other = Fix("match-layer", "Give the layer the shape that the parameters were made for", why)
    remake = Fix(
        "match-filter",
        "Make the parameters anew, for this shape",
        "If the model and its input are right. Trained weights are lost.",
        action=_lines(code.INIT),
    )
    return f"{_who(found, True)} needs a filter of {shapes}.", [other, remake]


def _layout(found: Mismatch) -> Advice:
    x = found.input
    summary = (
        f"{_who(found, True)} reads {x.extent('f')} channels on a {_times(x.sides)} image, "
        f"which looks like a {_other_layout(x)} batch."
    )
    then = (
        f" Make the parameters anew, since they are for {x.extent('f')} channels. If the shape is meant, ignore this."
    )
    return summary, [_transpose_fix(found, [x], then)]
