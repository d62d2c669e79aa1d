"""Which integer and float8 convs are refused. Each verdict is that of XLA's GPU compiler in JAX 0.7.2 and 0.12.1."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from convmagic.diagnosis import diagnose
from convmagic.logs.convs import stablehlo
from convmagic.model.conv_limits import why_unsupported
from convmagic.model.evidence import Evidence, Gpu, LogMessage, Plan
from convmagic.model.messages import Unsupported
from convmagic.steps.capture import Arguments, capture
from convmagic.steps.convs import find_convs


def conv(x, w, result="int32"):
    return lax.conv_general_dilated(
        x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"), preferred_element_type=result
    )


def arguments(dtype="int8"):
    shapes = ((2, 8, 8, 32), dtype), ((3, 3, 32, 32), dtype), ((32,), "int32")
    return [jax.ShapeDtypeStruct(*shape) for shape in shapes]


def traced(function, dtype="int8"):
    found = capture(function, Arguments(dict(zip(["x", "w", "bias"], arguments(dtype), strict=True)), {}))
    return tuple(find_convs(found.call, found.is_jitted))


def reasons(function, dtype="int8"):
    return [why_unsupported(conv) for conv in traced(function, dtype)]


def checked(convs, **evidence):
    return diagnose(Evidence("check", convs=convs, plan=Plan("step()", "gpu"), **evidence))


def f32(y):
    return y.astype("float32")


def saturated(y, low=-128):
    return jnp.clip(y, low, 127).astype("int8")


FUSED = {
    "cast": lambda x, w, b: f32(conv(x, w)),
    "cast, scale and relu": lambda x, w, b: jax.nn.relu(f32(conv(x, w)) * f32(b) + 1),
    "promoted by a scale": lambda x, w, b: conv(x, w) * f32(b),
    "clip": lambda x, w, b: saturated(conv(x, w)),
    "clamp": lambda x, w, b: lax.clamp(-128, conv(x, w), 127).astype("int8"),
    "relu and clip": lambda x, w, b: saturated(jax.nn.relu(conv(x, w))),
    "constant scale and clip": lambda x, w, b: saturated(conv(x, w) * 3),
    "int16 and clip": lambda x, w, b: saturated(conv(x, w, "int16")),
    "two casts": lambda x, w, b: (f32(y := conv(x, w)) * 2, f32(y) + 1),
    "a dead use": lambda x, w, b: ((y := conv(x, w)) + 1, f32(y))[1],
    "a dead conv": lambda x, w, b: (conv(x, w), b)[1],
    "cast in a nested jit": lambda x, w, b: jax.jit(f32)(conv(x, w)),
    "conv in a nested jit": lambda x, w, b: f32(jax.jit(conv)(x, w)),
    "checkpoint": lambda x, w, b: f32(jax.checkpoint(conv)(x, w)),
    "cast in a loop": lambda x, w, b: lax.map(lambda x: f32(conv(x[None], w)), x),
    "widened operands": lambda x, w, b: f32(conv(x.astype("int32"), w.astype("int32"))),
    "reshape, which only the later version fuses": lambda x, w, b: f32(conv(x, w).reshape(2, -1)),
    "float32 result": lambda x, w, b: conv(x, w, "float32"),
    "int8 result": lambda x, w, b: conv(x, w, None),
}
REFUSED = {
    "bare": lambda x, w, b: conv(x, w),
    "bfloat16": lambda x, w, b: conv(x, w).astype("bfloat16"),
    "int8 with no clip": lambda x, w, b: conv(x, w).astype("int8"),
    "clip to another range": lambda x, w, b: saturated(conv(x, w), -127),
    "clip that stays int32": lambda x, w, b: jnp.clip(conv(x, w), -128, 127),
    "clip and float32": lambda x, w, b: f32(jnp.clip(conv(x, w), -128, 127)),
    "bias before the cast": lambda x, w, b: f32(conv(x, w) + b),
    "bias before the clip": lambda x, w, b: saturated(conv(x, w) + b),
    "relu before the cast": lambda x, w, b: f32(jnp.maximum(conv(x, w), 0)),
    "shift before the clip": lambda x, w, b: saturated(conv(x, w) >> 3),
    "slice before the cast": lambda x, w, b: f32(conv(x, w)[:, :4]),
    "also returned": lambda x, w, b: (f32(y := conv(x, w)), y),
    "cast and clipped": lambda x, w, b: (f32(y := conv(x, w)), saturated(y)),
    "int16 and cast": lambda x, w, b: f32(conv(x, w, "int16")),
    "cast after a loop": lambda x, w, b: f32(lax.map(lambda x: conv(x[None], w), x)),
    "zero point": lambda x, w, b: f32(conv(x.astype("int32") - 3, w.astype("int32"))),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_quantised_conv_that_xla_fuses_passes(name):
    assert reasons(jax.jit(FUSED[name])) == [None] * (name != "a dead conv")  # which XLA drops


@pytest.mark.parametrize("name", REFUSED)
def test_one_that_it_cannot_fuse_is_refused(name):
    assert reasons(jax.jit(REFUSED[name])) == [Unsupported.INTEGER]


def test_nothing_fuses_outside_jit():
    assert reasons(FUSED["cast"]) == reasons(FUSED["conv in a nested jit"]) == [Unsupported.INTEGER]


@pytest.mark.parametrize("dtype", ["uint8", "int32"])
def test_other_operands_need_a_float_conv_and_not_just_a_cast(dtype):
    assert reasons(jax.jit(FUSED["cast"]), dtype) == [Unsupported.INTEGER]
    assert reasons(jax.jit(FUSED["float32 result"]), dtype) == [None]


def test_each_call_of_one_layer_is_judged_by_its_own_use():
    layer = jax.jit(conv)
    assert reasons(jax.jit(lambda x, w, b: (f32(layer(x, w)), layer(-x, w)))) == [None, Unsupported.INTEGER]


def test_only_int8_operands_are_offered_a_float_result():
    bare = jax.jit(REFUSED["bare"])
    assert [fix.id for fix in checked(traced(bare)).fixes] == ["float-result", "cast", "run-on-cpu"]
    assert [fix.id for fix in checked(traced(bare, "int32")).fixes] == ["cast", "run-on-cpu"]
    assert checked(traced(jax.jit(FUSED["cast"]))).cause is None


def test_a_live_failure_is_put_down_to_integers_only_if_xla_says_so():
    step = jax.jit(lambda x, w, b: (conv(f32(x), f32(w), None), f32(conv(x, w))))
    convs = stablehlo.convs_in_module(step.lower(*arguments()).as_text())
    failure = Evidence(
        "live", convs=tuple(convs[::-1]), messages=(LogMessage(Unsupported.ANY, "CUDNN_STATUS_NOT_SUPPORTED"),)
    )
    assert diagnose(failure).summary.startswith("cuDNN has no algorithm")
    refusal = replace(failure, convs=tuple(convs), messages=(LogMessage(Unsupported.INTEGER, "Can't lower"),))
    assert diagnose(refusal).summary.startswith("cuDNN cannot compute this int32 conv")


def test_a_plan_that_the_compiler_refused_is_a_problem():
    convs = traced(jax.jit(FUSED["reshape, which only the later version fuses"]))
    assert checked(convs, messages=(LogMessage(Unsupported.INTEGER, "Can't lower"),)).cause == "unsupported-conv"


@pytest.mark.parametrize(
    ("dtype", "result", "capability", "version", "words"),
    [
        (jnp.float8_e4m3fn, None, "8.0", "0.7.2", "This GPU is too old"),
        (jnp.float8_e5m2, None, "8.9", "0.5.3", "This GPU is too old"),
        (jnp.float8_e4m3fn, None, "8.9", "0.7.2", None),
        (jnp.float8_e4m3fn, None, "10.0", "0.5.3", None),
        (jnp.float8_e4m3fn, None, None, "0.7.2", None),
        (jnp.float8_e4m3fn, "float32", "8.0", "0.7.2", None),
        (jnp.float8_e4m3fnuz, None, "9.0", "0.7.2", "cuDNN cannot compute this float8"),
    ],
)
def test_a_float8_conv_needs_a_recent_gpu(dtype, result, capability, version, words):
    convs = traced(lambda x, w, b: conv(x, w, result), dtype)
    report = checked(convs, gpus=(Gpu(0, capability=capability),), jax_version=version)
    assert report.cause == ("unsupported-conv" if words else None)
    assert not words or (report.summary.startswith(words) and "bfloat16" in report.fixes[0].lines)
