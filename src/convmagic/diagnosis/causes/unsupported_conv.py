"""cuDNN or XLA cannot do this conv's dtype, rank or size."""

from dataclasses import replace

from convmagic.diagnosis.causes import Stage, rule
from convmagic.diagnosis.frameworks import traits
from convmagic.model.conv_limits import why_unsupported
from convmagic.model.evidence import Conv, Evidence, LogMessage
from convmagic.model.fix import Fix, ShowCode
from convmagic.model.messages import (
    Detail,
    DriverFull,
    LibraryFailed,
    Meaning,
    NoAlgorithm,
    PoolFull,
    Unsupported,
    Workspace,
)
from convmagic.model.report import Finding
from convmagic.model.units import size

CAUSE = "unsupported-conv"
_INTEGERS = ("s", "u")
_ON_CPU = Fix(
    "run-on-cpu",
    "Run this conv on the CPU",
    "Put its operands on the CPU, outside any jitted function, and the conv follows them.",
    "Much slower, plus the copies.",
    ShowCode('x, w = jax.device_put((x, w), jax.devices("cpu")[0])'),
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
    ShowCode("y = conv(x.real, w.real) - conv(x.imag, w.imag) + 1j * (conv(x.real, w.imag) + conv(x.imag, w.real))"),
)
_FLOAT_RESULT = Fix(
    "float-result",
    "Take the conv's result as float32",
    "Cast it before any other use, in the same jitted function. The operands stay int8.",
    "A sum above 16,777,216 is rounded.",
    ShowCode('y = conv(x, w).astype("float32")  # your conv, inside jax.jit'),
)
_CHECK_PARAMETERS = Fix(
    "check-parameters",
    "Check the conv's parameters",
    "Stride and dilation must be at least 1, padding at least 0, and no tensor empty. Dtypes and channels must match.",
)


@rule(Stage.FAILURE, 70)
def diagnose(evidence: Evidence) -> Finding | None:
    finding = _rejection(evidence)
    return finding and replace(finding, topic="trial")


def _rejection(evidence: Evidence) -> Finding | None:
    if evidence.plan:
        facts = () if evidence.plan.platform == "gpu" else ("It runs on the CPU. It is on a GPU that it would fail.",)
        for traced in evidence.convs:
            if reason := why_unsupported(traced, evidence):
                return _in_jax(traced, reason, facts)
    message = evidence.message(Unsupported) or evidence.message(NoAlgorithm, Workspace)
    # When memory or the libraries are at fault, every algorithm looks unsupported.
    if message is None or evidence.broken_setup or evidence.message(PoolFull, DriverFull, LibraryFailed):
        return None
    if evidence.message(Detail.OTHER_CALL) and not (evidence.convs or evidence.message(Detail.CONV_CALL)):
        return None  # cuDNN rejects an RNN or a batch norm in the same words
    if evidence.framework != "jax":
        return _elsewhere(evidence, message)
    suspects = [conv for conv in evidence.convs if conv.failed is not False]
    for suspect in suspects:
        # Only a trace shows what fuses. But XLA refuses an integer conv that did not, in words of its own.
        if (reason := why_unsupported(suspect, evidence)) and (reason is Unsupported.INTEGER) == bool(
            evidence.message(Unsupported.INTEGER)
        ):
            return _in_jax(suspect, reason, (message.cited,))
    return _in_jax(next(iter(suspects), None), message.meaning, (message.cited,))


def _in_jax(conv: Conv | None, reason: Meaning, facts: tuple[str, ...]) -> Finding:
    what = "conv's gradient" if conv and conv.kind.startswith("backward") else "conv"
    final = "No setting changes that."
    if reason is Unsupported.RANK:
        summary = f"cuDNN has no {what} with more than 3 spatial axes, and XLA aborts the process on one."
        return Finding(CAUSE, summary, facts, (_FEWER_AXES, _ON_CPU))
    if reason is Unsupported.INTEGER:
        name = conv.result.dtype_name if conv and conv.result.dtype.startswith(_INTEGERS) else None
        fix = _cast("float32", conv, "A sum above 16,777,216 is rounded.", name)
        from_int8 = conv and conv.operands and {shape.dtype for shape in conv.operands[:2]} == {"s8"}
        fixes = (_FLOAT_RESULT, fix, _ON_CPU) if from_int8 else (fix, _ON_CPU)
        return Finding(CAUSE, f"cuDNN cannot compute this {name or 'integer'} {what}. {final}", facts, fixes)
    if (conv and conv.result.dtype.startswith("f8")) or reason in (Unsupported.FLOAT8, Unsupported.FLOAT8_GPU):
        fix = _cast("bfloat16", conv, "Twice the memory for this conv's operands.")
        summary = f"cuDNN cannot compute this float8 {what}. {final}"
        if reason is Unsupported.FLOAT8_GPU:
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


def _elsewhere(evidence: Evidence, message: LogMessage) -> Finding:
    name, facts = traits(evidence).name, (message.cited,)
    cast = Fix(
        "cast",
        "Compute the conv in float32",
        "cuDNN supports the most there.",
        "Float32's memory and speed.",
        ShowCode(traits(evidence).to_float32),
    )
    smaller = Fix("shrink", "Split the batch", "Some algorithms stop at 2³¹ elements in a tensor.", "More calls.")
    if message.means(Workspace):
        fixes = [Fix("skip-cudnn", "Run this layer without cuDNN", "Pass cudnn_off=True to it.", "Slower.")]
        if evidence.message(Detail.DECONVOLUTION):
            fixes.append(
                Fix("upgrade", "Upgrade to MXNet 1.5 or later", "Its source mends a bug in a deconvolution's padding.")
            )
        return Finding(
            CAUSE,
            f"cuDNN offered {name} no algorithm. The message blames the {size(message.size)} workspace, "
            "but it says the same when cuDNN rejects the conv itself.",
            facts,
            tuple(fixes),
            alternatives=("pool-too-small",),
            how_to_tell="If a batch of 1 fails too, or the tensors are far smaller, it is not the workspace.",
        )
    if evidence.message(Detail.HALF) and evidence.framework == "julia":
        summary = "cuDNN rejects this Float16 conv: here it wants half data with Float32 as the compute type."
        return Finding(CAUSE, summary, facts, (cast,))
    if message.means(Unsupported.SIZE):
        return Finding(CAUSE, "A tensor of this conv has more elements than 32-bit indices reach.", facts, (smaller,))
    conv = next(iter(evidence.convs), None)
    if conv and conv.result.dtype[0] in _INTEGERS:
        return Finding(CAUSE, f"cuDNN cannot compute a conv of {conv.result.dtype_name} values.", facts, (cast,))
    alternatives: tuple[str, ...] = ()
    otherwise = ""
    if message.means(NoAlgorithm):
        alternatives, otherwise = ("out-of-memory", "headroom"), ", or memory ran short"
    elif traits(evidence).pins_cudnn and message.means(Unsupported.ANY) and conv is None:
        alternatives, otherwise = ("library-mismatch", "out-of-memory"), ", another cuDNN loaded, or memory ran short"
    return Finding(
        CAUSE,
        f"cuDNN rejected this conv of {name}'s. Either its dtype or its shape is not supported{otherwise}.",
        facts,
        (_CHECK_PARAMETERS, cast, smaller) if message.means(Unsupported.PARAMETERS) else (cast, smaller),
        alternatives=alternatives,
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
    return Fix("cast", f"Compute the conv in {dtype}", f"Cast both operands of the conv{where}.", cost, ShowCode(code))
