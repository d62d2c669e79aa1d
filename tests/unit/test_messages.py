"""Short and cut-off library messages, and the look-alikes that must name no cause."""

import re

import numpy as np
import pytest

import convmagic
from convmagic.model.messages import Meaning

LIBDEVICE = "Can't find libdevice directory /opt/nvvm. This may result in compilation or runtime failures."
OVERSIZED = "Can't reduce memory use below 9GiB by rematerialization; only reduced to 20.00GiB"
SAMPLES = {
    "pool-too-small": ["Minimum workspace size: 4096 Bytes"],
    "headroom": [
        "tensorflow: Total memory: 16.00GiB Free memory: 15.50GiB\ncould not create cudnn handle",
        "NCCL operation failed: Cuda failure 2 'out of memory'",
        "operation gpublasCreate(&handle) failed",
        "INTERNAL: the library was not initialized",
        "tensorflow: Blas xGEMM launch failed",
        "operation gpuGetLastError() failed: out of memory",
        "INTERNAL: Failed to allocate 4096 bytes for new constant",
        "cuda runtime error (2) : out of memory at /build/THC/THCGeneral.cpp:1",
    ],
    "out-of-memory": [
        "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 12",
        "CUDA out of memory.",
        "cuda runtime error (2) : out of memory at /build/THC/THCStorage.cu:1",
        OVERSIZED,
        "Out of GPU memory\nStacktrace:",
        "cuMemAllocAsync failed to allocate 4096 bytes: CUDA_ERROR_OUT_OF_MEMORY",
        f"{LIBDEVICE}\nOOM when allocating tensor with shape[8,8]",
    ],
    "host-memory": [
        "Unable to allocate 3.00 TiB for an array",
        "DefaultCPUAllocator: not enough memory: you tried to allocate 4096 bytes.",
        "RESOURCE_EXHAUSTED: Out of memory allocating 4096 bytes.",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED",
        "what(): std::bad_alloc",
        "OSError: [Errno 12] Cannot allocate memory",
    ],
    "library-mismatch": [
        "libcudnn_graph.so.9: undefined symbol: f\nInvalid handle. Cannot load symbol cudnnCreate",
        "Loaded runtime CuDNN library: 9.2.0 but",
        "9.2.0 but source was compiled with: 9.8.0.",
        "TypeError: register_custom_call_target(): incompatible function arguments.",
        "nvlink fatal : Input file 'a.cubin' newer than toolkit",
        "module 'jaxlib.xla_client' has no attribute 'register_custom_type_handler'",
    ],
    "library-missing": [
        "Unable to load any of {libcudnn_ops.so.9}\nInvalid handle. Cannot load symbol cudnnCreate",
        LIBDEVICE,
        "Unable to load cuBLAS.",
        "operation cufftGetVersion(&version) failed: The cuFFT library was not found.",
        "no platforms that are instances of gpu are present",
    ],
    "driver": [
        "cuDevicePrimaryCtxRetain: CUDA_ERROR_UNKNOWN",
        "CUDA driver not found",
        "This is usually caused by stale driver version.",
    ],
    "unsupported-gpu": [
        "with CUDA capability sm_130 is not compatible",
        "invalid value for --gpu-architecture",
        "CUDA error: device kernel image is invalid",
        "ptxas: 'x' cannot be compiled for architecture 'sm_120'",
    ],
    "unsupported-conv": [
        "torch: \"conv_depthwise2d_cuda\" not implemented for 'Int'",
        "F gpu_conv_rewriter.cc:1] Check failed: 1 == 2",
        "CUDNN_FE failure 8: HEURISTIC_QUERY_FAILED",
    ],
    "slow-conv": [
        "PyTorch: cuDNN cannot be used for large convolutions",
        "Trying algorithm eng3{} for conv (f32[2,",
        "cuDNN heuristics worked; trying",
    ],
    "bad-setting": [
        "Couldn't interpret value high for flag xla_gpu_autotune_level.",
        'XLA_PYTHON_CLIENT_ALLOCATOR env var must be "bfc", got "x"',
        "RuntimeError: Unable to initialize backend 'rocm': no (set JAX_PLATFORMS='' to choose)",
    ],
    None: [
        "Could not load dynamic library 'libcupti.so.12'; dlerror: libcupti.so.12: cannot open shared object file",
        "Could not load dynamic library 'cudart64_12.dll'\nIgnore above cudart dlerror",
        "module 'jaxlib.xla_extension' has no attribute 'DeviceArray'",
        "\"slow_conv2d_cpu\" not implemented for 'Half'",
        "read_table() failed: out of memory",
        "The tokenizer cannot be compiled for architecture riscv",
        f"{OVERSIZED}\nan illegal memory access was encountered",
        "libgomp.so: cannot allocate memory in static TLS block",
        "INFO Unable to initialize backend 'rocm': not found",
        "return torch.batch_norm(\nRuntimeError: cuDNN error: CUDNN_STATUS_NOT_SUPPORTED.",
        LIBDEVICE + "\nstep done" * 200,
    ],
}


@pytest.mark.parametrize(
    ("cause", "text"),
    [
        pytest.param(cause, text, id=f"{cause}-{at}")
        for cause, texts in SAMPLES.items()
        for at, text in enumerate(texts)
    ],
)
def test_a_fragment_names_its_cause(cause, text):
    assert convmagic.explain(text).to_dict()["cause"] == cause


@pytest.mark.parametrize(
    "text",
    [
        "CUDA error: misaligned address",
        "an illegal memory access was encountered",
        "CUBLAS_STATUS_MAPPING_ERROR",
        "Failed to initialize CUDNN Frontend",
    ],
)
def test_a_gpu_error_that_no_cause_explains_is_not_called_ok(text):
    assert convmagic.explain(text).status == "undiagnosed"


@pytest.mark.parametrize("warning", ["", "None of the algorithms provided by cuDNN heuristics worked; trying others\n"])
def test_a_failure_that_is_cut_before_its_reason_leads_and_asks_for_the_rest(warning):
    report = convmagic.explain(f"{warning}UNKNOWN: Failed to determine best cudnn convolution algorithm for:")
    assert (report.status, report.to_dict()["alternatives"]) == ("undiagnosed", ["headroom", "library-mismatch"])
    assert "whole log" in report.findings[0].how_to_tell


@pytest.mark.parametrize("failure", ["could not create cudnn handle", "OOM when allocating tensor with shape[8]"])
@pytest.mark.parametrize(
    "start", ["Total memory: 16.00GiB\nFree memory: 1.00GiB", "totalMemory: 16.00GiB freeMemory: 1.00GiB"]
)
def test_memory_that_was_gone_before_tensorflow_started_is_held_by_others(start, failure):
    assert convmagic.explain(f"tensorflow: {start}").status == "ok"
    report = convmagic.explain(f"tensorflow: {start}\n{failure}")
    assert report.cause == "gpu-contention"
    assert "hold 15" in report.summary


def test_ram_that_jax_ran_out_of_raises_the_question_of_the_device():
    assert "jax.devices()" in convmagic.explain("Out of memory allocating 4096 bytes.").findings[0].evidence[-1]


def test_the_real_form_of_a_complex_conv_gives_the_same_result():
    text = (
        "No supported configs found for HLO: %cudnn-conv = (c64[1,1,9]{2,1,0}, u8[0]{0}) "
        'custom-call(%x, %w), dim_labels=bf0_oi0->bf0, custom_call_target="__cudnn$convForward"'
    )
    names = {"conv": np.convolve, "x": np.array([1 + 2j, 3 - 1j]), "w": np.array([2 - 1j, 1j])}
    exec(convmagic.explain(text).fixes[0].lines, names)
    assert names["y"].tolist() == np.convolve(names["x"], names["w"]).tolist()


@pytest.mark.parametrize("framework", ["jaxlib", "PyTorch", "tensorflow", "mxnet", "CuArray", "onnxruntime"])
def test_every_cause_that_is_left_open_comes_with_a_way_to_tell(framework):
    left_open = {}
    for message in (message for meaning in Meaning.every() for message in meaning.rows):
        text = re.sub(r"…|\{[a-z]+\}", lambda gap: "8 MiB" if gap[0] == "{size}" else "8", message.text)
        for finding in convmagic.explain(f"{framework}\n{text} \n").findings:
            if finding.alternatives:
                left_open[finding.summary] = finding.how_to_tell
    assert len(left_open) > 5
    assert [summary for summary, how in left_open.items() if not how] == []


@pytest.mark.parametrize(("flag", "hinted"), [("--xla_nope", False), ("-\u2013xla_dump_to=a", True)])
def test_a_typographic_dash_in_a_flag_is_pointed_out(flag, hinted):
    assert ("typographic dash" in convmagic.explain(f"Unknown flag in XLA_FLAGS: {flag}").summary) is hinted


TORCH_FULL = (
    "CUDA out of memory. Tried to allocate 300.00 MiB. GPU 0 has a total capacity of 24.00 GiB of which 100.00 MiB is "
    "free. Of the allocated memory 23.00 GiB is allocated by PyTorch, and {} MiB is reserved by PyTorch but unallocated"
)


@pytest.mark.parametrize(
    ("text", "fixes"),
    [
        (TORCH_FULL.format(400), ["shrink", "expandable-segments"]),
        (TORCH_FULL.format(20), ["shrink"]),
        (
            "CUDA out of memory. Tried to allocate 9.00 GiB (GPU 0; 24.00 GiB total capacity; "
            "9.00 GiB already allocated; 7.00 GiB free; 16.00 GiB reserved in total by PyTorch)",
            ["expandable-segments", "shrink"],
        ),
        ("ptxas does not support CC 9.0", ["find-ptxas", "test-driver", "other-build"]),
        ("Unable to load cuFFT. Is it installed?", ["reinstall", "clear-library-path"]),
        ("CUDNNError: CUDNN_STATUS_BAD_PARAM", ["check-parameters", "cast", "shrink"]),
    ],
)
def test_the_fixes_follow_the_details(text, fixes):
    assert [fix.id for fix in convmagic.explain(text).fixes] == fixes


@pytest.mark.parametrize(
    ("text", "framework"),
    [
        ("tensorflow/core/a.cc:1] noise\nFound cuFFT version 1, but JAX was built against version 2", "jax"),
        ("src/operator/conv.h:1: Failed to find any forward convolution algorithm.", "mxnet"),
        ("NotFoundError: No algorithm worked!", "tensorflow"),
        ("Name: Check failed: err == cudaSuccess ErrStr:no kernel image is available", "mxnet"),
    ],
)
def test_a_message_tells_whose_it_is(text, framework):
    assert convmagic.explain(text).evidence.framework == framework


@pytest.mark.parametrize("side", [3, 41])
def test_a_large_filter_is_not_called_a_cost_of_compiling_alone(side):
    conv = f"(f32[1,1,9,9]{{3,2,1,0}}, u8[0]{{0}}) custom-call(f32[1,1,99,99], f32[1,1,{side},{side}]), "
    text = f'for conv {conv}dim_labels=bf01_oi01->bf01, custom_call_target="__cudnn$convForward" is taking a while'
    assert ("every step" in convmagic.explain(text).summary) is (side == 41)
