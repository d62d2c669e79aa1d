"""Reading convs, checked against what real JAX makes of known ones."""

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import recorded

from convmagic.logs.convs import hlo, matching, naming, stablehlo

LAYOUTS = {
    ("NHWC", "HWIO", "NHWC"): "b01f_01io->b01f",
    ("NCHW", "OIHW", "NCHW"): "bf01_oi01->bf01",
}
LINE = (
    "%cudnn-conv-bw-input.4 = (bf16[8,17,17,6]{3,2,1,0}, u8[0]{0}) custom-call(bf16[8,8,8,12]{3,2,1,0} %dy, "
    "bf16[12,3,3,2]{3,2,1,0} %w), window={size=3x3 stride=2x2 pad=0_1x-1_2 rhs_dilate=1x2}, "
    'dim_labels=b01f_o01i->b01f, feature_group_count=3, custom_call_target="__cudnn$convBackwardInput", '
    'metadata={op_name="jit(f)/transpose(jvp(Net))/Conv_1/conv_general_dilated[a=(1, 2)]" '
    'source_file="/src/net.py" source_line=41}'
)


def program_text(function, *args):
    return jax.jit(function).lower(*args).compiler_ir().operation.get_asm(enable_debug_info=True)


@settings(max_examples=25)
@given(
    layout=st.sampled_from(list(LAYOUTS)),
    stride=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    padding=st.tuples(*[st.tuples(st.integers(0, 2), st.integers(0, 2))] * 2),
    dilation=st.tuples(st.integers(1, 2), st.integers(1, 2)),
    groups=st.integers(1, 3),
    dtype=st.sampled_from([("float32", "f32"), ("bfloat16", "bf16")]),
)
def test_a_conv_and_both_its_gradients_describe_the_forward_conv(layout, stride, padding, dilation, groups, dtype):
    sizes = {"N": 2, "H": 11, "W": 13, "C": 4 * groups}, {"H": 3, "W": 2, "I": 4, "O": 5 * groups}
    x, w = (jax.ShapeDtypeStruct([size[axis] for axis in layout[i]], dtype[0]) for i, size in enumerate(sizes))

    @jax.named_scope("Net")
    @jax.named_scope("Conv_0")
    def conv(x, w):
        return jax.lax.conv_general_dilated(x, w, stride, padding, None, dilation, layout, groups)

    y = jax.eval_shape(conv, x, w)
    convs = stablehlo.convs_in_module(program_text(jax.grad(lambda x, w: (conv(x, w) ** 2).sum(), (0, 1)), x, w))
    assert {c.kind: [tensor.shape.dims for tensor in c.tensors] for c in convs} == {
        "forward": [x.shape, w.shape, y.shape],
        "backward-input": [y.shape, w.shape, x.shape],
        "backward-filter": [x.shape, y.shape, w.shape],
    }
    assert {(c.dim_labels, c.stride, c.padding, c.dilation, c.groups, c.layer, c.result.dtype) for c in convs} == {
        (LAYOUTS[layout], stride, padding, dilation, groups, "Net/Conv_0", dtype[1])
    }
    assert {c.stack[0].file for c in convs} == {__file__}


def test_a_flax_layer_is_named_through_remat_and_its_recomputation_is_forward():
    nn = pytest.importorskip("flax.linen")

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return (nn.remat(nn.Conv)(4, (3,), name="Entrée")(x) ** 2).sum()

    x = jnp.ones((1, 8, 2))
    convs = stablehlo.convs_in_module(program_text(jax.grad(Net().apply), Net().init(jax.random.key(0), x), x))
    assert {conv.kind for conv in convs} == {"forward", "backward-filter"}
    assert all(conv.layer.endswith("Entrée") for conv in convs)


def test_a_log_line():
    conv = hlo.conv_in_line("Could not get config for HLO: " + LINE)
    assert (conv.kind, conv.layer, str(conv.stack[0])) == ("backward-input", "Net/Conv_1", "/src/net.py, line 41")
    assert [f"{t.role} {t.shape} {t.labels}" for t in conv.tensors] == [
        "output gradient bf16[8,8,8,12] b01f",
        "filter bf16[12,3,3,2] o01i",
        "input gradient bf16[8,17,17,6] b01f",
    ]
    assert (conv.stride, conv.padding, conv.dilation, conv.groups) == ((2, 2), ((0, 1), (-1, 2)), (1, 2), 3)
    assert conv.result.bytes == 8 * 17 * 17 * 6 * 2


def test_a_line_cut_anywhere_gives_what_it_holds_and_nothing_wrong():
    whole = hlo.conv_in_line(LINE)
    for end in range(LINE.index("custom-call(") + 12, len(LINE)):
        conv = hlo.conv_in_line(LINE[:end])
        assert (conv.kind, conv.result) == (whole.kind, whole.result)
        assert conv.operands in (None, whole.operands[:1], whole.operands)
        for field in ("stride", "dim_labels", "groups", "layer"):
            assert getattr(conv, field) in (None, getattr(whole, field)), LINE[:end]


def test_a_compiled_module_gives_operands_and_stacks():
    text = (recorded.RECORDED / "kept-results/executable.hlo").read_text()
    first, second = hlo.convs_in_module(text)
    assert [str(shape) for shape in second.operands] == ["f32[102,512,512,64]", "f32[64,3,3,64]"]
    assert [place.line for place in first.stack] == [9, 13, 18, 26]


@pytest.mark.parametrize(
    ("name", "kind", "operands"),
    [
        ("torch-cache", "forward", ["f32[1,1,28,28]", "f32[2,1,3,3]"]),
        ("int32", "forward", ["s32[2,4,16,16]", "s32[8,4,3,3]"]),
        ("too-big-flax", "bias-activation", ["f32[357,512,512,32]", "f32[3,3,32,512]"]),
        ("float8-gradient", "backward-filter", ["f8e4m3fn[2,16,16,4]", "f8e4m3fn[2,16,16,8]"]),
    ],
)
def test_the_logged_conv_is_found_in_the_program(name, kind, operands):
    conv = recorded.evidence(name).convs[0]
    assert (conv.kind, [str(shape) for shape in conv.operands], conv.failed) == (kind, operands, True)


def test_a_line_that_fits_two_different_convs_leaves_both_as_candidates():
    program = stablehlo.convs_in_module((recorded.RECORDED / "headroom/program.mlir").read_text())
    line = next(line for line in recorded.log("headroom").splitlines() if "convForward" in line)
    marked = matching.mark_failures(program, [hlo.conv_in_line(line)])
    assert {(conv.kind, conv.failed) for conv in marked} == {
        ("forward", None),
        ("backward-input", False),
        ("backward-filter", False),
    }


@pytest.mark.parametrize(
    ("op_name", "layer"),
    [
        ("jit(apply)/jit(main)/Net/Block_2/Conv_0/conv_general_dilated", "Net/Block_2/Conv_0"),
        ("pmap(step)/vmap(transpose(jvp(Net/Stem)))/while/body/Conv_0/conv_general_dilated", "Net/Stem/Conv_0"),
        ("jit(step)/transpose(jvp())/conv_general_dilated", None),
    ],
)
def test_layer_names(op_name, layer):
    assert naming.layer(op_name) == layer
