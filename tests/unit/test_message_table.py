"""The one table serves pasted logs, live errors and stored evidence alike."""

import io
import json
import re

import pytest

import convmagic
from convmagic.diagnosis import causes
from convmagic.logs import files
from convmagic.logs.reader import read_log
from convmagic.model.evidence import Evidence, LogMessage
from convmagic.model.messages import Detail, Meaning
from convmagic.model.stored import from_json, to_json
from convmagic.probes.exceptions import find_failure

FILLING = {"{size}": "8 MiB", "{map}": "*" * 100, "{libcu}": "libcufft.so.11", "…": " "}


def test_every_row_is_found_by_its_own_text_and_is_there_once():
    rows = [(meaning, message.text) for meaning in Meaning.every() for message in meaning.rows]
    lost = []
    for meaning, text in rows:
        line = re.sub(r"…|\{[a-z]+\}", lambda gap: FILLING.get(gap[0], "8"), text)
        if not read_log(f"cuda {line} .\n").message(meaning):
            lost.append(text)
    assert (lost, len({text for _, text in rows})) == ([], len(rows))


def test_no_two_causes_share_a_rank():
    convmagic.explain("")
    owners = {}
    for stage, rank, rule in causes.RULES:
        assert owners.setdefault((stage, rank), rule) is rule, f"{rule.__module__} repeats rank {rank} of {stage}"
    assert len(owners) > 1


@pytest.mark.parametrize("data", [b"\x93NUMPY" + bytes(500), bytes(100)])
def test_a_file_of_zeros_is_no_log(data):
    with pytest.raises(files.LogError, match="binary"):
        list(files.read_stream(io.BytesIO(data), "x"))


def test_every_sign_survives_being_stored():
    evidence = Evidence(messages=tuple(LogMessage(meaning, "quote") for meaning in Meaning.every()))
    assert from_json(Evidence, json.loads(json.dumps(to_json(evidence)))) == evidence


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("Found no NVIDIA driver on your system. Please check that you have an NVIDIA GPU", "driver"),
        ("No CUDA GPUs are available", "driver"),
        ("CUDA error: invalid device ordinal", "bad-setting"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "gpu-contention"),
        ("CUDA out of memory. Tried to allocate 2.00 GiB.", "out-of-memory"),
        (
            "Caught RuntimeError in replica 0 on device 0.\n  File x\nRuntimeError: CUDA error: out of memory",
            "headroom",
        ),
    ],
)
def test_an_error_of_pytorchs_that_is_explained_when_pasted_is_ours_live(message, cause):
    assert convmagic.explain(f"torch\nRuntimeError: {message}").cause == cause
    assert find_failure(RuntimeError(message)).framework == "torch"


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("the last job hit CUDA out of memory. Tried to allocate 2.00 GiB"),
        ValueError("conversion of shard 3 failed: [Errno 12] Cannot allocate memory"),
        RuntimeError("Unable to load checkpoint: Cannot allocate memory"),
        AssertionError("CUDA out of memory was expected"),
        KeyError("CUDA error: out of memory"),
        RuntimeError("CUDA error: device-side assert triggered"),
        ValueError("INTERNAL: my own check failed"),
    ],
)
def test_the_users_own_errors_are_left_alone(error):
    assert find_failure(error) is None


def test_an_error_that_does_not_begin_as_a_row_is_ours_if_the_framework_raised_it():
    source = "raise RuntimeError('The NVIDIA driver on your system is too old (found version 11040).')"
    for module, framework in (("torch.cuda", "torch"), ("mine", None)):
        with pytest.raises(RuntimeError) as raised:
            exec(source, {"__name__": module})
        assert getattr(find_failure(raised.value), "framework", None) == framework


def test_a_workspaces_limit_is_not_the_pools():
    assert (
        read_log("mxnet: Failed to find any forward convolution algorithm with workspace size of 8 bytes").reading(
            Detail.LIMIT
        )
        is None
    )


@pytest.mark.parametrize("before", ["free; ", "in use. "])
def test_pytorchs_limit_is_read_in_both_of_its_forms(before):
    assert read_log(f"1 GiB {before}4.00 GiB allowed; Of the").reading(Detail.LIMIT) == 4 * 2**30


def test_a_missing_link_to_the_driver_is_not_put_down_to_cudnn():
    line = "Could not load library libcudnn_ops.so.8. Error: libcuda.so: cannot open shared object file: No such file"
    assert [fix.id for fix in convmagic.explain(line).fixes] == ["driver-link", "test-driver"]
