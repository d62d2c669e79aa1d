"""Logs from any framework, as people bring them. Each sample is written here, in the words of its library."""

import bz2
import gzip
import html
import io
import json
import lzma
import os
import random
import subprocess
import sys
import textwrap
import tracemalloc
import zipfile

import pytest
from support import recorded

import convmagic
from convmagic.diagnosis import diagnose
from convmagic.logs import cleaning, files
from convmagic.logs.convs import stablehlo
from convmagic.logs.reader import read_saved_log
from convmagic.views import markdown
from convmagic.watching.bug_report import bug_report

XLA = "E0102 03:04:05.000000      77 some_file.cc:10] "
CONV = (
    "(f16[4,8,20,20]{3,2,1,0}, u8[0]{0}) custom-call(f16[4,512,20,20]{3,2,1,0}, f16[8,512,3,3]{3,2,1,0}), "
    'window={size=3x3 pad=1_1x1_1}, dim_labels=bf01_oi01->bf01, custom_call_target="__cudnn$convForward"'
)
TORCH_OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 16.00 GiB "
    "of which 512.00 MiB is free. Of the allocated memory {} GiB is allocated by PyTorch, and {} GiB is reserved by "
    "PyTorch but unallocated."
)
TORCH_DUMP = """RuntimeError: cuDNN error: CUDNN_STATUS_NOT_SUPPORTED
ConvolutionParams
    data_type = CUDNN_DATA_HALF
    padding = [2, 1, 0]
    stride = [2, 2, 0]
    dilation = [1, 1, 0]
    groups = 1
input: TensorDescriptor 0x1
    type = CUDNN_DATA_HALF
    dimA = 7, 5, 30, 30,
output: TensorDescriptor 0x2
    type = CUDNN_DATA_HALF
    dimA = 7, 6, 16, 15,
weight: FilterDescriptor 0x3
    type = CUDNN_DATA_HALF
    dimA = 6, 5, 3, 3,
"""
CUDNN_DUMP = """ERROR: CUDNNError: CUDNN_STATUS_BAD_PARAM
┌ Debug: CuDNN (v8900) function cudnnConvolutionBackwardFilter() called:
│     xDesc: type=cudnnTensorDescriptor_t:
│         dataType: type=cudnnDataType_t; val=CUDNN_DATA_HALF (2);
│         dimA: type=int; val=[2,3,9,9];
│     dyDesc: type=cudnnTensorDescriptor_t:
│         dataType: type=cudnnDataType_t; val=CUDNN_DATA_HALF (2);
│         dimA: type=int; val=[2,5,7,7];
│     convDesc: type=cudnnConvolutionDescriptor_t:
│         padA: type=int; val=[0,0];
│         strideA: type=int; val=[1,1];
│     dwDesc: type=cudnnFilterDescriptor_t:
│         dataType: type=cudnnDataType_t; val=CUDNN_DATA_HALF (2);
│         dimA: type=int; val=[5,3,3,3];
"""
FALLBACK = "An NVIDIA GPU may be present on this machine, but a CUDA-enabled jaxlib is not installed."
# text -> (cause, the first fix)
SAMPLES = {
    f"{XLA}Loaded runtime CuDNN library: 9.2.0 but source was compiled with: 9.8.0.\n"
    "jax.errors.JaxRuntimeError: FAILED_PRECONDITION: DNN library initialization failed.": (
        "library-mismatch",
        "reinstall",
    ),
    f"{XLA}Could not create cudnn handle: CUDNN_STATUS_INTERNAL_ERROR\n{XLA}Memory usage: 4194304 bytes free, "
    "8589934592 bytes total.": ("headroom", "grow-on-demand"),
    f"{XLA}Could not create cudnn handle: CUDNN_STATUS_INTERNAL_ERROR\n{XLA}Memory usage: 4294967296 bytes free, "
    "8589934592 bytes total.": ("library-mismatch", "compare-versions"),
    "XlaRuntimeError: INTERNAL: libdevice not found at ./libdevice.10.bc": ("library-missing", "install-nvcc"),
    "RuntimeError: CUDA error: all CUDA-capable devices are busy or unavailable": ("gpu-contention", "find-process"),
    "RuntimeError: CUDA error: invalid device ordinal": ("bad-setting", "correct-settings"),
    "ImportError: libcurl.so.4: cannot open shared object file": (None, None),
    f"{XLA}Check failed: spatial partitioning expects one central gap": ("gpu-contention", "find-process"),
    FALLBACK: ("library-missing", "reinstall"),
    f"ValueError: XLA_PYTHON_CLIENT_ALLOCATOR env var must be one of these\n{FALLBACK}": (
        "bad-setting",
        "correct-settings",
    ),
    f"{XLA}failed call to cuInit: CUDA_ERROR_SYSTEM_DRIVER_MISMATCH\n{FALLBACK}": ("driver", "reboot"),
    "XlaRuntimeError: INTERNAL: no kernel image is available for execution": ("unsupported-gpu", "other-build"),
    f"{XLA}Unknown flag in XLA_FLAGS: --xla_typo=1": ("bad-setting", "correct-settings"),
    f"{XLA}Trying algorithm eng1{{}} for conv {CONV} is taking a while...": ("slow-conv", "compilation-cache"),
    f"{XLA}Difference at 3: 100, expected 80\n{XLA}Results do not match the reference.\n{CONV}": (
        "wrong-results",
        "compare",
    ),
    TORCH_OOM.format(14.5, 0.1): ("out-of-memory", "shrink"),
    TORCH_OOM.format(10.0, 5.0): ("fragmentation", "expandable-segments"),
    TORCH_OOM.format(1.0, 0.1): ("gpu-contention", "find-process"),
    TORCH_DUMP: ("unsupported-conv", "cast"),
    "torch/x.py: UserWarning: Plan failed with a cudnnException: cudnn_status: CUDNN_STATUS_NOT_SUPPORTED": (
        "slow-conv",
        "more-algorithms",
    ),
    CUDNN_DUMP: ("unsupported-conv", "cast"),
    "tensorflow/stream_executor/cuda_dnn.cc:1] Could not create cudnn handle: CUDNN_STATUS_ALLOC_FAILED": (
        "headroom",
        "allow-growth",
    ),
    "MXNetError: Failed to find any forward deconvolution algorithm with workspace size of 1024 bytes": (
        "unsupported-conv",
        "skip-cudnn",
    ),
    "[E:onnxruntime] Failed to load library: libcublasLt.so.12: cannot open shared object file": (
        "library-missing",
        "reinstall",
    ),
    f"{XLA}Allocator (GPU_0_bfc) ran out of memory trying to allocate 1.00GiB with freed_by_count=0. "
    "The caller indicates that this is not a failure, but": (None, None),
    f"{XLA}Unable to register cuDNN factory: Attempting to register factory for plugin cuDNN": (None, None),
    "tensorflow/dso_loader.cc:1] Could not load dynamic library 'libnvinfer.so.7'; dlerror: gone": (None, None),
}
LOGS = [
    *SAMPLES,
    *map(recorded.log, ["headroom", "torch-cache", "too-big-flax", "float8-gradient", "neighbour-no-context"]),
]


def each_line(prefix):
    return lambda text: "".join(prefix + line for line in text.splitlines(keepends=True)).encode()


def wrapped(text):
    lines = (textwrap.wrap(line, 60, break_long_words=False, break_on_hyphens=False) for line in text.splitlines())
    return "".join(f"> {piece}\n" for pieces in lines for piece in pieces).encode()


def terminal(text, width, trim=False):
    rows = (line[at : at + width] for line in text.split("\n") for at in range(0, len(line) or 1, width))
    return "\n".join(row.rstrip() if trim else row for row in rows)


FORMS = {
    "80 columns": lambda text: terminal(text, 80).encode(),
    "80 columns, trimmed, from Windows": lambda text: terminal(text, 80, True).replace("\n", "\r\n").encode(),
    "120 columns": lambda text: terminal(text, 120).encode(),
    "120 columns, trimmed": lambda text: terminal(text, 120, True).encode(),
    "html": lambda text: html.escape(text).encode(),
    "repr": lambda text: repr(text).encode(),
    "repr of bytes": lambda text: repr(text.encode()).encode(),
    "repr in a terminal": lambda text: terminal(repr(text), 80).encode(),
    "repr of a result": lambda text: repr(subprocess.CompletedProcess("job", 1, stderr=f"{text}\n".encode())).encode(),
    "json": lambda text: json.dumps(text).encode(),
    "json of a terminal": lambda text: json.dumps({"log": terminal(text, 80) + "\n"}).replace("/", "\\/").encode(),
    "colour": lambda text: each_line("\x1b[1;31m")(text.replace(": ", "\x1b[0m: ")),
    "crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "latin-1": lambda text: "Voilà :\n".encode("latin-1") + text.encode(),
    "prose and fences": lambda text: f"Hello, this fails:\n```\n{text}\n```\nAny ideas?".encode(),
    "quoted": each_line("> > "),
    "rank": each_line("[rank3]: "),
    "slurm": each_line("12: "),
    "timestamps": each_line("2026-01-02T03:04:05.678Z "),
    "mail": wrapped,
    "notebook": lambda text: json.dumps(
        {"cells": [{"outputs": [{"output_type": "stream", "text": text.splitlines(True)}]}]}
    ).encode(),
}


def answer(report):
    data = report.to_dict()
    return [data[key] for key in ("status", "cause", "alternatives", "convs", "fixes")], report.summary


@pytest.mark.parametrize(("text", "expected"), SAMPLES.items(), ids=range(len(SAMPLES)))
def test_each_kind_of_message(text, expected):
    report = convmagic.explain(text)
    assert (report.cause, report.fixes[0].id if report.fixes else None) == expected
    assert (report.status == "ok") == (expected[0] is None)
    if report.evidence.framework != "jax":
        assert "XLA_" not in repr(report)


@pytest.mark.parametrize("form", FORMS)
def test_a_log_reads_the_same_however_it_arrives(form):
    for text in LOGS:
        report = diagnose(*read_saved_log(files.read_stream(io.BytesIO(FORMS[form](text)), "log")))
        assert answer(report) == answer(convmagic.explain(text)), text[:200]


def test_a_terminal_of_any_width_changes_nothing():
    chance = random.Random(0)
    for text in SAMPLES:
        expected = answer(convmagic.explain(text))
        for width in chance.sample(range(50, 201), 12):
            assert answer(convmagic.explain(terminal(text, width, chance.random() < 0.5))) == expected, (width, text)


@pytest.mark.parametrize(
    "text",
    [
        *LOGS,
        f"{XLA}Unknown flag in XLA_FLAGS: --xla_typo=true\nsrun: error: task 0: Aborted\n",
        f"{XLA}Failed to allocate memory for requested buffer of size 4096\n1 error generated.\n",
        "".join(f"{step} loss is 0.25, and the rate is at 0.001\n" for step in range(100, 200)),
        'File "C:\\new folder\\train.py", line 1\nFile "nets\\next.py"\ncuCtxGetCurrent(&current) &params\n',
    ],
    ids=lambda text: str(len(text)),
)
def test_a_clean_log_stays_as_it_is(text):
    assert convmagic.explain(text).log == text


@pytest.mark.parametrize("form", ["80 columns", "html", "repr", "repr of bytes", "json"])
def test_a_log_is_restored_across_the_blocks_that_it_is_read_in(monkeypatch, form):
    text = f"{XLA}Can't use <é> for {CONV}, with 12345678 bytes free\n" * 40
    for size in random.Random(0).sample(range(1000, 3000), 10):
        monkeypatch.setattr(cleaning, "_BLOCK", size)
        assert convmagic.explain(FORMS[form](text).decode()).log == text


def zipped(data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("job.log", data)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("pack", "command"),
    [
        (gzip.compress, "gzip -dc"),
        (bz2.compress, "bzip2 -dc"),
        (lzma.compress, "xz -dc"),
        (lambda data: b"\x28\xb5\x2f\xfd" + data, "zstd -dc"),
        (zipped, "unzip -p"),
    ],
)
def test_a_compressed_file_gets_the_pipe_to_use(tmp_path, monkeypatch, pack, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "-my $job").write_bytes(pack(FALLBACK.encode()))
    with pytest.raises(files.LogError, match="is compressed") as error:
        next(files.read_file("-my $job"))
    assert str(error.value).endswith(f"{command} './-my $job' | convmagic explain -")


def test_a_reader_that_has_left_causes_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-c", "from convmagic.cli import main; exit(main())", "explain", "-"]
    run = subprocess.run(command, input=FALLBACK, stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert (run.returncode, run.stderr) == (0, "")


@pytest.mark.parametrize("text", LOGS, ids=range(len(LOGS)))
def test_a_bug_reports_log_gets_the_same_diagnosis(text):
    def gist(report):
        convs = [(conv.kind, conv.result, conv.operands, conv.failed) for conv in report.evidence.convs]
        return report.status, report.cause, [fix.id for fix in report.fixes], convs

    report = convmagic.explain(text)
    assert gist(convmagic.explain(bug_report(report).partition("### Log")[2] or " ")) == gist(report)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (TORCH_DUMP, ("forward", ["f16[7,5,30,30]", "f16[6,5,3,3]"], "f16[7,6,16,15]", [[2, 2], [1, 1]])),
        (CUDNN_DUMP, ("backward-filter", ["f16[2,3,9,9]", "f16[2,5,7,7]"], "f16[5,3,3,3]", [[0, 0], [0, 0]])),
    ],
    ids=["torch", "cudnn"],
)
def test_descriptor_dumps_give_the_conv(text, expected):
    (conv,) = convmagic.explain(text).to_dict()["convs"]
    assert (conv["kind"], conv["operands"], conv["result"], conv["padding"]) == expected


@pytest.mark.parametrize(("dtype", "verdict"), [("f16", "Rounding can explain"), ("f32", "Rounding cannot explain")])
def test_a_mismatch_says_how_far_and_whether_rounding_explains_it(dtype, verdict):
    summary = convmagic.explain(f"{XLA}Difference at 3: 100, expected 80\n{CONV.replace('f16', dtype)}").summary
    assert "by up to 20%" in summary
    assert f"{verdict} that in a {dtype} sum of 4,608 terms" in summary


@pytest.mark.soak
def test_a_failure_deep_in_a_huge_line_is_found_in_bounded_memory():
    def pieces(megabytes):
        yield from ["step done " * 100_000] * megabytes
        yield from ("Out of memory while try", "ing to allocate 2.00GiB. ")
        yield from ["step done " * 100_000] * 3

    def peak(megabytes):
        tracemalloc.start()
        try:
            assert diagnose(*read_saved_log(pieces(megabytes))).cause == "out-of-memory"
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(3) + 2_000_000 > peak(20)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.log").open("wb") as file:
        file.truncate(files.LIMIT + 1)
    with pytest.raises(files.LogError, match="larger than 512 MiB"):
        next(files.read_file(str(tmp_path / "huge.log")))


@pytest.mark.parametrize("kind", ["forward", "backward-input", "backward-filter"])
def test_the_reproduction_runs_and_makes_the_same_conv(kind):
    target = {"forward": "Forward", "backward-input": "BackwardInput", "backward-filter": "BackwardFilter"}[kind]
    x, w, y = "bf16[2,9,9,4]", "bf16[6,3,3,2]", "bf16[2,4,3,6]"
    first, second, result = {"forward": (x, w, y), "backward-input": (y, w, x), "backward-filter": (x, y, w)}[kind]
    (conv,) = convmagic.explain(
        f"({result}, u8[0]) custom-call({first}, {second}), window={{size=3x3 stride=2x2 pad=1_0x0_0 rhs_dilate=1x2}}, "
        f'dim_labels=b01f_o01i->b01f, feature_group_count=2, custom_call_target="__cudnn$conv{target}"'
    ).evidence.convs
    arguments = "x, w" if kind == "forward" else "x, w, dy"
    dump = f"\nprint(step.lower({arguments}).compiler_ir().operation.get_asm(enable_debug_info=True))"
    run = subprocess.run([sys.executable, "-c", markdown.script(conv) + dump], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    (made,) = stablehlo.convs_in_module(run.stdout)
    for field in ("kind", "operands", "result", "dim_labels", "stride", "dilation", "groups"):
        assert getattr(made, field) == getattr(conv, field)
    assert [low for low, _ in made.padding] == [1, 0]
