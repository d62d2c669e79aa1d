"""A log's advice suits whoever it is from. Each sample is written here, in its library's words."""

import re
from dataclasses import replace

import pytest

import convmagic
from convmagic.diagnosis import diagnose
from convmagic.logs.reader import read_log
from convmagic.model.messages import Fault
from convmagic.views.text import report_text

TORCH_FULL = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 3.00 GiB."
JAX_FULL = "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 32212254720 bytes."
CHANNELS = "Given groups=1, weight of size [64, 16, 3, 3], expected input[1, 4, 64, 64] to have 16 channels, but got 4"
COMFY = 'File "/opt/ComfyUI/execution.py", line 1, in execute\n'
FOLD = 'File "/app/alphafold/run_alphafold.py", line 1, in main\n'


def samples():
    """A log for each fault in the table."""
    filling = {"size": "8 MiB", "libcu": "libcufft.so.11", "loaded": "9.1.0", "built": "9.8.0"}
    for meaning in Fault.every():
        for row in meaning.rows:
            yield (
                "cuda "
                + re.sub(r"…|\{([a-z]+)\}", lambda gap: filling.get(gap[1], "8") if gap[1] else " ", row.text)
                + " ."
            )


@pytest.mark.parametrize(
    ("log", "step", "words"),
    [
        (COMFY + TORCH_FULL, "shrink", "--lowvram"),
        (f"{COMFY}x = vae.decode(z)\nAllocation on device", "smaller-tiles", "Tiled"),
        (f"{COMFY}RuntimeError: {CHANNELS} channels instead", "matching-weights", "VAE"),
        (FOLD + JAX_FULL, "unified-memory", "RAM"),
        (f"export TF_FORCE_UNIFIED_MEMORY=true\n{FOLD}{JAX_FULL}", "shrink", "too small"),
        (f"Running colabfold 1.5.5\n{JAX_FULL}", "shrink", "--max-msa"),
        ("ValueError: implementation='triton' is unsupported on this GPU generation.", "plain-attention", "=xla"),
        (
            "Transferring arrays to host memory\ncould not allocate pinned host of size: 8",
            "unpinned-checkpoints",
            "Orbax",
        ),
        ("F rendezvous.cc:7] Termination timeout for `all-reduce` of 40 seconds exceeded.", "nccl-debug", "branch"),
        ("Could not create cudnn handle: CUDNN_STATUS_ALLOC_FAILED", "grow-on-demand", "TensorFlow"),
        ("kernel version 550.5.0 does not match DSO version \n(cut)", "reboot", "module"),
        (f"{CHANNELS} channels instead".replace("16", "3"), "match-input", "trained"),
        ("torch 2.5.1+cu124\nWindows fatal exception: access violation", "compare-versions", "page file"),
        ("Could not locate cudnn_ops64_9.dll. Please make sure it is in your library path!", "dll-path", "version"),
        ('File "C:\\envs\\jax\\a.py"\nNo GPU/TPU found, falling back to CPU.', "use-wsl", "no GPU build"),
    ],
)
def test_the_first_step_is_one_that_this_person_can_take(log, step, words):
    first = convmagic.explain(log).fixes[0]
    assert (first.id, words in first.change) == (step, True)


def test_a_setting_that_has_just_failed_is_not_advised_but_our_own_advice_is_no_setting():
    failure = "XlaRuntimeError: INTERNAL: CUDA_ERROR_OUT_OF_MEMORY"
    report = convmagic.explain(failure)
    again = convmagic.explain(f"{failure}\n{report_text(report, for_shell=True)}")
    tried = convmagic.explain(f"$ XLA_PYTHON_CLIENT_PREALLOCATE=false python a.py\n{failure}")
    assert report.fixes[0].id == again.fixes[0].id == "grow-on-demand"
    assert "grow-on-demand" not in [fix.id for fix in tried.fixes]


def test_a_log_that_names_no_framework_is_not_taken_for_jaxs():
    reports = [report for report in map(convmagic.explain, samples()) if not report.evidence.is_named]
    assert len(reports) > 100
    for report in reports:
        assert not re.search(r"jax\[|convmagic run", " ".join(fix.lines or "" for fix in report.fixes)), report.log
        assert not re.search(r"JAX(?!_| runs)", report.summary), report.log


@pytest.mark.parametrize("framework", ["jax", "torch", "tensorflow"])
def test_windows_gets_a_step_and_no_command_of_linux(framework):
    linux = re.compile(r"\$\(|\b(?:export|unset|grep|which|sudo|ldconfig|kill|convmagic run)\b|jax\[cuda|and-cuda")
    for log in samples():
        evidence = replace(read_log(log), framework=framework, is_named=True, on_windows=True)
        report = diagnose(evidence)
        commands = re.findall(r"(?m)^ {9}(\S.*)", report_text(report, for_shell=True))
        assert report.fixes and not linux.search("\n".join(commands)), log
