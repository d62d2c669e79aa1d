"""A step's memory as it goes on, and what is alive at its peak."""

from collections import Counter
from dataclasses import replace

import numpy as np

from convmagic.logs.convs import op_names
from convmagic.model.evidence import Place, Plan, Shape, Share
from convmagic.planning.account import Lifetime
from convmagic.planning.jaxpr_convs import WEIGHT_SUFFIX
from convmagic.planning.need import Need
from convmagic.planning.program import CONV, DOT, Op, Program, Value, scan_parts

_POINTS = 120
_MOST_ROWS = 12
_MOST_ACTIVATIONS = 5


def with_picture(plan: Plan, need: Need, arguments: dict[Value, str], paths: dict[Value, str]) -> Plan:
    """`arguments` gives the group that each of the inputs and results counts in, and `paths` each input's name."""
    books, planned = need.account, need.planned()
    curve, fixed = books.curve(), books.fixed()
    top, by_weights = int(curve.argmax()), _layers_by_weights(books.program, paths)
    # XLA's plan has no rows. What it needs beyond the account gets one; if it needs less, each temporary shrinks.
    sizes: Counter[tuple[str, Place | None]] = Counter()
    layers: Counter[str] = Counter()
    for life in (life for life in books.lifetimes if life.start <= top <= life.end):
        name = _name(life, arguments, by_weights)
        size = int(life.value.bytes * (1 if books.is_fixed(life) else min(need.scale, 1)))
        sizes[name, None if books.is_fixed(life) else _source(life.makers[-1])] += size
        layers[name] += size * (not books.is_fixed(life))
    rows = [
        Share(name, size, source) for (name, source), size in sizes.most_common(_MOST_ROWS) if size > planned / 1000
    ]
    if rest := sum(sizes.values()) - sum(row.bytes for row in rows):
        rows.append(Share(f"{len(sizes) - len(rows):,} smaller entries", rest))
    if (unseen := planned - sum(sizes.values())) > planned / 200:
        rows.append(Share("room left for " * plan.estimate + "XLA's own copies and padding", unseen))
    elif rows:
        rows[0] = replace(rows[0], bytes=rows[0].bytes + unseen)

    # Time goes by the operations that change the memory in use, so that the optimiser's many small ones take little.
    clock = np.abs(np.diff(curve, prepend=fixed)).cumsum()
    points = (clock * (_POINTS - 1) / max(clock[-1], 1)).astype(int)
    first, last = np.searchsorted(points, range(_POINTS)), np.searchsorted(points, range(_POINTS), "right")
    used = [curve[min(a, b - 1) : b].max() if b else fixed for a, b in zip(first, last, strict=True)]
    turn = next((at for at, ops in enumerate(books.moments) if any(op.backward for op in ops)), None)
    return replace(
        plan,
        curve=tuple(round(fixed + need.extra + (value - fixed) * need.scale) for value in used),
        turn=None if turn is None else int(points[turn]),
        peak=tuple(sorted(rows, key=lambda row: -row.bytes)),
        activations=tuple(Share(name, size) for name, size in layers.most_common(_MOST_ACTIVATIONS) if size),
    )


def _layers_by_weights(program: Program, paths: dict[Value, str]) -> dict[Value, str]:
    """NNX and Equinox leave no names in a trace, so a value is called after the weights that it last met."""
    named = {value: WEIGHT_SUFFIX.subn("", path) for value, path in paths.items()}
    weights = {value: name for value, (name, is_weight) in named.items() if is_weight}
    layers: dict[Value, str] = {}
    for op in program.ops:
        if len(op.inputs) == 1 and op.inputs[0] in weights:  # cast or transposed
            weights |= dict.fromkeys(op.outputs, weights[op.inputs[0]])
        known = weights if op.name in (CONV, DOT) else layers
        if name := next((known[value] for value in reversed(op.inputs) if value in known), None):
            layers |= dict.fromkeys(op.outputs, name)
    return layers


def _name(life: Lifetime, arguments: dict[Value, str], by_weights: dict[Value, str]) -> str:
    if not life.makers:
        return arguments.get(life.value, "arrays that the step closes over")
    if life.value in arguments:
        return arguments[life.value]
    op, aval = life.makers[-1], life.value.aval
    layer = op_names.layer("/".join(str(maker.scope) for maker in life.makers) + "/")
    if not layer or "eqx." in layer:  # Equinox names only the layer's class
        layer = by_weights.get(life.value, layer)
    name = layer or f"{op.name} {Shape.of(aval.dtype.name, aval.shape)}"
    if op.name == "scan" and op.outputs.index(life.value) >= scan_parts(op)[1]:
        return f"{name}, stacked for {op.equation.params['length']} steps"
    return f"{name}, gradient" if any(maker.backward for maker in life.makers) else name


def _source(op: Op) -> Place | None:
    traceback = op.equation.source_info.traceback
    places = (Place(frame.file_name, frame.line_num) for frame in (traceback.frames if traceback else ()))
    return next((place for place in places if place.is_users), None)
