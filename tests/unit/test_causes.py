"""The same log means different things under different memory facts."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import recorded

import convmagic
from convmagic.diagnosis import diagnose
from convmagic.logs.reader import read_log
from convmagic.model.evidence import Evidence, Gpu, Holder, HostMemory, Pool, Process
from convmagic.model.stored import from_json, to_json
from convmagic.model.units import GIB, MIB, size, sizes_apart
from convmagic.views.card import live_card, saved_card

FRACTION, NEW_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
FIRST_FIXES = {
    "headroom": ("smaller-pool", {FRACTION: "0.72"}),
    "headroom-own-fraction": ("smaller-pool", {FRACTION: "0.97"}),
    "neighbour": ("stop-process", {}),
    "neighbour-no-context": ("stop-process", {}),
    "torch-cache": ("empty-cache-in-code", {}),
    "pool-too-small": ("larger-pool", {FRACTION: "0.97"}),
    "fragmented": ("preallocate", {"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}),
    "kept-results": ("keep-less", {}),
    "too-big-flax": ("shrink", {}),
    "int32": ("cast", {}),
    "float8-gradient": ("cast", {}),
}
# JAX up to 0.7.2, which Colab has, words the failure like this.
OLD_ERROR = (
    "UNKNOWN: Failed to determine best cudnn convolution algorithm for:\n"
    "%cudnn-conv.7 = (f32[4,6,20,20]{3,2,1,0}, u8[0]{0}) custom-call(f32[4,5,20,20]{3,2,1,0} %a, "
    "f32[6,5,3,3]{3,2,1,0} %b), window={size=3x3 pad=1_1x1_1}, dim_labels=bf01_oi01->bf01, "
    'custom_call_target="__cudnn$convForward"\n\nOriginal error: INTERNAL: All algorithms tried for it failed.\n'
    "  Profiling failure on cuDNN engine 1: UNKNOWN: CUDNN_STATUS_EXECUTION_FAILED"
)


CONV_LOG = OLD_ERROR.partition("Original error")[0]


def wants(gib, device=0):
    return f"RESOURCE_EXHAUSTED: Out of memory while trying to allocate {gib:.2f}GiB on device {device}."


def small_gpu(pool=12.0, in_use=0.0, peak=None, others=0.0, ordinal=0, limit=12.0):
    """16 GiB, of which this process's context takes half a GiB. Arguments are in GiB."""
    pool, in_use, others = (int(gib * GIB) for gib in (pool, in_use, others))
    own = pool + GIB // 2
    stats = Pool(in_use, int((peak or 0) * GIB) or in_use, pool, int(limit * GIB), pool - in_use)
    neighbours = (Process(7, "python other.py", others),) if others else ()
    return Gpu(ordinal, "T4", f"GPU-{ordinal}", 16 * GIB, 0, 16 * GIB - own - others, own, neighbours, stats)


def report_for(error, *gpus, log="", **facts):
    return diagnose(replace(read_log(log, error), origin="live", gpus=gpus, **facts))


@pytest.mark.parametrize("name", FIRST_FIXES)
def test_recorded_failures_get_their_cause_and_first_fix(name):
    evidence = recorded.evidence(name)
    report = diagnose(evidence)
    assert report.cause == recorded.case(name)["cause"]
    assert (report.fixes[0].id, report.fixes[0].env) == FIRST_FIXES[name]
    assert sum(row["bytes"] for row in report.to_dict()["memory"]) == evidence.gpus[0].total
    assert from_json(Evidence, json.loads(json.dumps(to_json(evidence)))) == evidence


@pytest.mark.parametrize("name", [*FIRST_FIXES, "healthy", "host-callback", "channel-mismatch"])
def test_the_log_alone_gives_an_answer_that_it_allows(name):
    report, case = convmagic.explain(recorded.log(name)).to_dict(), recorded.case(name)
    assert report["cause"] in case["from_log"]
    assert case["cause"] in [report["cause"], *report["alternatives"]]
    assert (report["status"] == "ok") == (case["cause"] is None)
    if case["conv"]:
        assert case["conv"].items() <= report["convs"][0].items()


@pytest.mark.parametrize(
    ("gpu", "cause"),
    [
        (small_gpu(others=3.49), "headroom"),
        (small_gpu(pool=0.1, others=15.39), "gpu-contention"),
        (small_gpu(pool=15.49, in_use=15.3, limit=15.49), "out-of-memory"),
        (small_gpu(), None),
    ],
)
def test_one_old_message_under_four_sets_of_facts(gpu, cause):
    report = report_for(OLD_ERROR, gpu)
    assert report.cause == cause
    assert report.status == ("problem" if cause else "undiagnosed")
    assert report.to_dict()["convs"][0]["operands"] == ["f32[4,5,20,20]", "f32[6,5,3,3]"]


def test_a_version_mismatch_is_not_taken_for_memory():
    log = "E0101 10:00:00.0 1 cuda_dnn.cc:1] Loaded runtime CuDNN library: 9.1.0 but source was compiled with: 9.8.0."
    report = report_for("FAILED_PRECONDITION: DNN library initialization failed.", small_gpu(others=3.49), log=log)
    assert not {"headroom", "gpu-contention"} & {report.cause}
    assert "9.1.0" in report.findings[0].evidence[0]


@pytest.mark.parametrize(
    ("request_gib", "gpu", "cause"),
    [
        (3, small_gpu(in_use=10), "pool-too-small"),
        (3, small_gpu(in_use=0, peak=10), "pool-too-small"),
        (3, small_gpu(in_use=10, others=3), "gpu-contention"),
        (3, small_gpu(pool=2, in_use=1, others=12), "gpu-contention"),
        (3, small_gpu(in_use=5), "fragmentation"),
        (7, small_gpu(in_use=10), "out-of-memory"),
        (17, small_gpu(others=3), "out-of-memory"),
    ],
)
def test_a_full_pool(request_gib, gpu, cause):
    report = report_for(wants(request_gib), gpu)
    assert report.cause == cause
    assert any(fix.restart for fix in report.fixes) == (cause in ("pool-too-small", "fragmentation"))


def test_no_larger_pool_is_offered_when_the_whole_program_would_not_fit_it():
    report = report_for(wants(3), small_gpu(in_use=10), program_bytes=8 * GIB)
    assert (report.cause, [fix.id for fix in report.fixes]) == ("out-of-memory", ["shrink"])


def test_arguments_that_the_failure_freed_count_towards_the_need():
    gpu = small_gpu(in_use=0.01, peak=6)
    report = report_for(wants(11.95), gpu, program_bytes=int(11.95 * GIB), program_arguments=80 * MIB)
    assert report.cause == "pool-too-small"
    assert "needs at least 12.03 GiB, but JAX's pool stops at 12.00 GiB" in report.summary


def test_an_argument_that_is_passed_twice_counts_once():
    report = report_for(wants(7), small_gpu(in_use=6), program_bytes=7 * GIB, program_arguments=12 * GIB)
    assert (report.cause, report.fixes[0].id) == ("pool-too-small", "larger-pool")


@given(st.integers(1, 2**50), st.floats(1.001, 4))
def test_sizes_that_differ_read_differently(count, factor):
    low, high = sizes_apart(count, int(count * factor) + 1)
    assert low != high
    assert sizes_apart(count, count) == [size(count)] * 2


def test_a_fraction_would_lower_the_limit_of_a_pool_that_grows():
    grown = small_gpu(pool=15, in_use=14, limit=16)  # such a pool reports the whole GPU as its limit
    ids = [fix.id for fix in report_for(wants(3), grown, jax_version="0.12.1").fixes]
    assert "larger-pool" not in ids


def test_too_big_says_what_must_shrink():
    report = diagnose(recorded.evidence("too-big-flax"))
    assert report.summary.startswith("Net/Block_2/Conv_0 needs 190 GiB by itself, and the GPU has 140 GiB.")
    assert "from 357 to about 98" in report.fixes[0].title
    assert not any(fix.restart for fix in report.fixes)


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({NEW_FRACTION: "0.75"}, {NEW_FRACTION: "0.72"}),
        ({NEW_FRACTION: "0.75", FRACTION: ""}, {NEW_FRACTION: "0.72", FRACTION: None}),
    ],
)
def test_only_one_fraction_variable_is_left(env, expected):
    assert diagnose(replace(recorded.evidence("headroom"), env=env)).fixes[0].env == expected


def test_the_gpu_that_failed_is_judged_and_a_free_one_is_offered():
    full, free = small_gpu(pool=2, in_use=1, others=13, ordinal=1), small_gpu(pool=0)
    report = report_for(wants(3, device=1), free, full)
    assert (report.cause, report.fixes[0].env) == ("gpu-contention", {"CUDA_VISIBLE_DEVICES": "GPU-0"})
    sharded = report_for(wants(3, device=1), small_gpu(pool=1, in_use=1), full)
    assert "free-gpu" not in [fix.id for fix in sharded.fixes]


@pytest.mark.parametrize(
    ("changes", "first"),
    [
        ({}, "empty-cache-in-code"),
        ({"env": {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}}, "free-torch-cache"),
        ({"jax_version": "0.7.2"}, "free-torch-cache"),
    ],
)
def test_pytorchs_cache_is_freed_in_place_only_where_the_pool_can_grow(changes, first):
    evidence = replace(recorded.evidence("torch-cache"), **changes)
    assert diagnose(evidence).fixes[0].id == first
    # XLA quotes any one of its failures in the exception, so it may as well be the pool's.
    pool_first = read_log(recorded.log("torch-cache"), wants(0.05)).messages
    report = diagnose(replace(evidence, messages=pool_first))
    assert (report.cause, report.fixes[0].id) == ("gpu-contention", first)


def test_no_kill_command_is_shown_for_a_pid_that_cannot_be_identified():
    evidence = recorded.evidence("neighbour", others=(Process(1, None, 139 * GIB),))
    assert diagnose(evidence).fixes[0].lines.startswith("nvidia-smi")


def test_an_old_traceback_is_dropped_without_a_restart():
    holders = (Holder("an earlier error's traceback", "earlier-traceback", 1, 8 * GIB),)
    (fix,) = report_for(wants(6), small_gpu(in_use=8), holders=holders).fixes
    assert (fix.id, fix.restart) == ("drop-traceback", False)


def test_pinned_ram_is_raised_only_where_the_machine_has_more():
    error = "RESOURCE_EXHAUSTED: Out of host memory while trying to allocate 8.00GiB."
    roomy = report_for(error, host=HostMemory(500 * GIB, 400 * GIB, 100 * GIB))
    assert (roomy.cause, roomy.fixes[0].env) == ("host-memory", {"XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB": "400"})
    assert not report_for(error, host=HostMemory(64 * GIB, GIB, 60 * GIB)).fixes[0].restart


def test_tables():
    report = diagnose(recorded.evidence("too-big-flax"))
    assert list(report.conv_table()["layer"][:2]) == ["Net/Block_2/Conv_0", "Net/Block_3/Conv_0"]
    assert report.memory_table()["bytes"].sum() == report.evidence.gpus[0].total


amounts = st.integers(0, 20_000).map(lambda n: n * MIB)
unknowable = st.none() | amounts


@settings(max_examples=600)
@given(
    with_conv=st.booleans(),
    error=st.sampled_from([OLD_ERROR, "CUDA_ERROR_OUT_OF_MEMORY"]) | st.floats(0, 30).map(wants),
    gpu=st.builds(
        Gpu,
        ordinal=st.just(0),
        total=st.none() | st.just(20_000 * MIB),
        reserved=st.none() | st.just(300 * MIB),
        free=unknowable | st.integers(0, 600 * MIB),
        own=unknowable,
        others=st.lists(st.builds(Process, st.just(5), st.none() | st.text(), unknowable), max_size=6).map(tuple),
        pool=st.none() | st.builds(Pool, amounts, amounts, unknowable, unknowable, unknowable),
        torch_reserved=unknowable,
        torch_allocated=unknowable,
    ),
)
@pytest.mark.soak
def test_any_readings_give_a_card_whose_parts_add_up(error, gpu, with_conv):
    report = report_for(error, gpu, log=CONV_LOG if with_conv else "")
    assert report.status != "ok"
    assert all(report.summary[:8].partition("'")[0] in view(report) for view in (saved_card, live_card, repr))
    rows = report.to_dict()["memory"]
    if gpu.total and gpu.free is not None:
        assert sum(row["bytes"] for row in rows) == gpu.total
        assert all(row["bytes"] >= 0 for row in rows)
    assert all(0 < float(fix.env[FRACTION]) < 1 for fix in report.fixes if fix.env.get(FRACTION))


@pytest.mark.parametrize(
    ("name", "cause", "fix"),
    [
        ("headroom", "headroom", "smaller-pool"),
        ("contention", "gpu-contention", "stop-process"),
        ("no-context", "gpu-contention", "stop-process"),
        ("torch-cache", "gpu-contention", "empty-cache-in-code"),
        ("torch-cache-in-place", "gpu-contention", "free-torch-cache"),
        ("pool-too-small", "pool-too-small", "larger-pool"),
        ("batch-from-the-host", "pool-too-small", "larger-pool"),
        ("fragmentation", "fragmentation", "preallocate"),
        ("holes-in-the-pool", "fragmentation", "cuda-async"),
        ("too-big", "out-of-memory", "shrink"),
        ("kept-results", "out-of-memory", "keep-less"),
        ("stale-traceback", "out-of-memory", "drop-traceback"),
        ("integer-conv", "unsupported-conv", "cast"),
        ("torch-too-big", "out-of-memory", "shrink"),
        ("torch-headroom", "headroom", "free-torch-cache"),
    ],
)
def test_evidence_recorded_by_the_gpu_suite(name, cause, fix):
    data = json.loads((recorded.RECORDED / f"gpu-suite/{name}.json").read_text())
    report = diagnose(from_json(Evidence, data["evidence"]))
    assert (report.cause, report.fixes[0].id) == (cause, fix)


@pytest.mark.parametrize("dataset", [0, 6, 11, 11.8])
def test_the_suggested_batch_fits_beside_what_the_notebook_keeps(dataset):
    conv = CONV_LOG.replace("f32[4,6,20,20]", "f32[1024,64,256,256]").replace("f32[4,5,20,20]", "f32[1024,1,256,256]")
    holders = (Holder("dataset", "variable", 1, int(dataset * GIB), 0),)
    report = report_for(wants(16), small_gpu(in_use=dataset), log=conv, holders=holders)
    title = next(fix.title for fix in report.fixes if fix.id == "shrink")
    share = int(title.removeprefix("Cut the batch from 1,024 to about ")) / 1024
    assert (12 - dataset) * 0.4 < 16.25 * share < 12 - dataset


def test_headroom_beside_a_larger_neighbour_offers_to_stop_it_too():
    report = report_for(OLD_ERROR, small_gpu(pool=2, others=13.5))
    assert (report.cause, report.findings[0].alternatives) == ("headroom", ("gpu-contention",))
    assert "Other processes hold 13.5 GiB" in report.summary
    assert "kill 7" in [fix.lines for fix in report.fixes]
