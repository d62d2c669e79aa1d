"""cuDNN or XLA cannot do this conv's dtype, rank or size."""

from convmagic.diagnosis.builds import NAMES
from convmagic.model.evidence import Conv, Evidence, Signal
from convmagic.model.report import Finding, Fix
from convmagic.model.units import numbers, size

CAUSE = "unsupported-conv"
_INTEGERS = ("s", "u")
_CUDNN_FLOAT8 = ("f8e4m3fn", "f8e5m2")
_ON_CPU = Fix(
    "run-on-cpu",
    "Run this conv on the CPU",
    "Put its operands on the CPU, outside any jitted function, and the conv follows them.",
    "Much slower, plus the copies.",
    code='x, w = jax.device_put((x, w), jax.devices("cpu")[0])',
)
_FEWER_AXES = Fix(
    "fewer-axes",
    "Write it as a sum of 3-D convs",
    "Loop over the filter's first spatial axis, and fold the input's into the batch.",
    "One conv for each position of the filter on that axis.",
)
_AS_REAL = Fix(
    "real-parts",
    "Write it with real convs",
    "A conv is linear in each operand.",
    "Four real convs.",
    code="y = conv(x.real, w.real) - conv(x.imag, w.imag) + 1j * (conv(x.real, w.imag) + conv(x.imag, w.real))",
)
_FLOAT_RESULT = Fix(
    "float-result",
    "Take the conv's result as float32",
    "Cast it before any other use, in the same jitted function. The operands stay int8.",
    "A sum above 16,777,216 is rounded.",
    code='y = conv(x, w).astype("float32")  # your conv, inside jax.jit',
)
_CHECK_PARAMETERS = Fix(
    "check-parameters",
    "Check the conv's parameters",
    "Stride and dilation must be at least 1, padding at least 0, and no tensor empty. Dtypes and channels must match.",
    "",
)
_FLOAT32 = {
    "torch": "x, model = x.float().contiguous(), model.float()",
    "tensorflow": "x = tf.cast(x, tf.float32)",
    "julia": "x, w = Float32.(x), Float32.(w)  # or model = Flux.f32(model)",
    "mxnet": 'x = x.astype("float32")',
}


def obstacle(conv: Conv, evidence: Evidence | None = None) -> str | None:
    """Why this conv fails on a GPU under JAX: on any, or on those of `evidence`."""
    dtypes = {shape.dtype for shape in (conv.result, *(conv.operands or ())[:2])}
    backward = conv.kind.startswith("backward")
    if backward and len(conv.result.dims) > 5:
        return "rank"
    # XLA first casts the operands to the result's dtype.
    if conv.result.is_other_integer and not conv.fusable:
        return "integer"
    if backward and any(dtype.startswith("f8") for dtype in dtypes):
        return "float8"
    if not conv.result.dtype.startswith("f8"):
        return None
    if conv.result.dtype not in _CUDNN_FLOAT8:
        return "float8"
    return "float8-gpu" if evidence and _lacks_float8(evidence) else None


def _lacks_float8(evidence: Evidence) -> bool:
    """XLA asks for capability 9.0, or for 8.9 with the cuDNN 9.8 that came with JAX 0.6."""
    oldest = (9, 0) if () < numbers(evidence.jax_version) < (0, 6) else (8, 9)
    gpu = evidence.first_gpu
    return gpu is not None and () < numbers(gpu.capability) < oldest


def diagnose(evidence: Evidence) -> Finding | None:
    if evidence.plan:
        facts = () if evidence.plan.platform == "gpu" else ("It runs on the CPU. It is on a GPU that it would fail.",)
        for traced in evidence.convs:
            if reason := obstacle(traced, evidence):
                return _in_jax(traced, reason, facts)
    signal = evidence.signal("unsupported") or evidence.signal("no-algorithm", "workspace")
    # When memory or the libraries are at fault, every algorithm looks unsupported.
    if signal is None or evidence.broken_setup or evidence.signal("pool-full", "driver-full", "library-failed"):
        return None
    if evidence.about("other-call") and not (evidence.convs or evidence.about("conv-call")):
        return None  # cuDNN rejects an RNN or a batch norm in the same words
    if evidence.framework != "jax":
        return _elsewhere(evidence, signal)
    suspects = [conv for conv in evidence.convs if conv.failed is not False]
    for suspect in suspects:
        # Only a trace shows what fuses. But XLA refuses an integer conv that did not, in words of its own.
        if (reason := obstacle(suspect, evidence)) and (reason == "integer") == bool(evidence.about("integer")):
            return _in_jax(suspect, reason, (signal.cited,))
    return _in_jax(next(iter(suspects), None), signal.about, (signal.cited,))


def _in_jax(conv: Conv | None, reason: str | None, facts: tuple[str, ...]) -> Finding:
    what = "conv's gradient" if conv and conv.kind.startswith("backward") else "conv"
    final = "No setting changes that."
    if reason == "rank":
        summary = f"cuDNN has no {what} with more than 3 spatial axes, and XLA aborts the process on one."
        return Finding(CAUSE, summary, facts, (_FEWER_AXES, _ON_CPU))
    if reason == "integer":
        name = conv.result.dtype_name if conv and conv.result.dtype.startswith(_INTEGERS) else None
        fix = _cast("float32", conv, "A sum above 16,777,216 is rounded.", name)
        from_int8 = conv and conv.operands and {shape.dtype for shape in conv.operands[:2]} == {"s8"}
        fixes = (_FLOAT_RESULT, fix, _ON_CPU) if from_int8 else (fix, _ON_CPU)
        return Finding(CAUSE, f"cuDNN cannot compute this {name or 'integer'} {what}. {final}", facts, fixes)
    if (conv and conv.result.dtype.startswith("f8")) or reason in ("float8", "float8-gpu"):
        fix = _cast("bfloat16", conv, "Twice the memory for this conv's operands.")
        summary = f"cuDNN cannot compute this float8 {what}. {final}"
        if reason == "float8-gpu":
            summary = "This GPU is too old for float8 convs. They need compute capability 8.9, or 9.0 before JAX 0.6."
        return Finding(CAUSE, summary, facts, (fix,))
    if conv and conv.result.dtype.startswith("c"):
        return Finding(CAUSE, f"cuDNN has no algorithm for this complex {what}.", facts, (_AS_REAL, _ON_CPU))
    castable = conv is None or conv.result.dtype in ("f16", "bf16", "f64")
    return Finding(
        CAUSE,
        f"cuDNN has no algorithm for this {what}. Either its dtype or its shape is not supported.",
        facts,
        (*([_cast("float32", conv, "Float32's memory and speed for this conv.")] if castable else []), _ON_CPU),
        how_to_tell="Try it with a batch of 1, and in float32, to see which it is.",
    )


def _elsewhere(evidence: Evidence, signal: Signal) -> Finding:
    name, facts = NAMES[evidence.framework], (signal.cited,)
    cast = Fix(
        "cast",
        "Compute the conv in float32",
        "cuDNN supports the most there.",
        "Float32's memory and speed.",
        code=_FLOAT32.get(evidence.framework),
    )
    smaller = Fix("shrink", "Split the batch", "Some algorithms stop at 2³¹ elements in a tensor.", "More calls.")
    if signal.kind == "workspace":
        fixes = [Fix("skip-cudnn", "Run this layer without cuDNN", "Pass cudnn_off=True to it.", "Slower.")]
        if evidence.about("deconvolution"):
            fixes.append(
                Fix(
                    "upgrade",
                    "Upgrade to MXNet 1.5 or later",
                    "Its source mends a bug in a deconvolution's padding.",
                    "",
                )
            )
        return Finding(
            CAUSE,
            f"cuDNN offered {name} no algorithm. The message blames the {size(signal.size)} workspace, "
            "but it says the same when cuDNN rejects the conv itself.",
            facts,
            tuple(fixes),
            alternatives=("pool-too-small",),
            how_to_tell="If a batch of 1 fails too, or the tensors are far smaller, it is not the workspace.",
        )
    if evidence.about("half") and evidence.framework == "julia":
        summary = "cuDNN rejects this Float16 conv: here it wants half data with Float32 as the compute type."
        return Finding(CAUSE, summary, facts, (cast,))
    if signal.about == "size":
        return Finding(CAUSE, "A tensor of this conv has more elements than 32-bit indices reach.", facts, (smaller,))
    conv = next(iter(evidence.convs), None)
    if conv and conv.result.dtype[0] in _INTEGERS:
        return Finding(CAUSE, f"cuDNN cannot compute a conv of {conv.result.dtype_name} values.", facts, (cast,))
    vague = signal.kind == "no-algorithm"
    return Finding(
        CAUSE,
        f"cuDNN rejected this conv of {name}'s. Either its dtype or its shape is not supported"
        + (", or memory ran short." if vague else "."),
        facts,
        (_CHECK_PARAMETERS, cast, smaller) if signal.about == "parameters" else (cast, smaller),
        alternatives=("out-of-memory", "headroom") if vague else (),
        how_to_tell="On the CPU, an empty tensor or wrong channels get a clear error. Then try a batch of 1.",
    )


def _cast(dtype: str, conv: Conv | None, cost: str, back_to: str | None = None) -> Fix:
    code = f'x, w = x.astype("{dtype}"), w.astype("{dtype}")'
    if back_to:
        # A GPU's default precision keeps only 11 bits of each float32 factor.
        code += (
            '\nwith jax.default_matmul_precision("highest"):\n    y = conv(x, w)  # your conv'
            f'\ny = y.round().astype("{back_to}")'
        )
    where = f" at {conv.stack[0]}" if conv and conv.stack else ""
    return Fix("cast", f"Compute the conv in {dtype}", f"Cast both operands of the conv{where}.", cost, code=code)
