import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import fake_gpu, recorded

import convmagic
from convmagic.logs.excerpt import CappedText, fold_repeats
from convmagic.logs.reader import read_log
from convmagic.logs.records import RecordSplitter
from convmagic.model.messages import DriverFull, HostFull, PoolFull, PoolRefused

OLD_RECORD = "2024-05-06 07:08:09.101112: W external/xla/xla/picker.cc:9] Failed for:\n%conv = f32[1]\n\n"
NOT_XLA = (
    "W0101 10:00:00.000000 1 train.py:3] from Python's absl\n"
    "[W101 10:00:00.000 Module.cpp:3] from PyTorch\n  indented\n\r 10%|#|\r 20%|##|\n"
)
SAMPLE = fake_gpu.recording("headroom")[0][:2500].rpartition("\n")[0] + "\n"


@pytest.mark.parametrize("name", ["headroom", "neighbour", "torch-cache", "too-big-flax", "pool-too-small"])
def test_every_line_of_a_recorded_log_is_known_as_xlas(name):
    log = fake_gpu.recording(name)[0]
    assert RecordSplitter().feed(log) == (log, "")


def test_the_paragraphs_of_a_slow_operation_alarm_stay_with_it():
    record = "Constant folding an instruction is taking > 1s:\n\n  %a = f32[8]\n\nThis isn't necessarily a bug; so\n\n"
    prefix = "E0101 10:00:00.000000 1 slow_operation_alarm.cc:9] "
    log = f"{prefix}{record}If you'd like to file a bug, do\n{prefix}The operation took 2s\n{record}"
    assert RecordSplitter().feed(log) == (log, "")


@pytest.mark.parametrize(
    "text", ["  indented\n", "\ttab\n", "\n\n", "* item\n", "(pid=7) ray\n", "=== 1 ===\n", "% done\n", "\r 1%|#|"]
)
def test_what_anyone_may_write_after_a_record_passes_at_once(text):
    record = "I0101 10:00:00.000000 1 service.cc:9] XLA service initialized\n"
    assert RecordSplitter().feed(record + text) == (record, text)


def test_a_list_that_a_record_announces_stays_with_it_and_a_progress_bar_does_not():
    record = "W0101 10:00:00.000000 1 a.cc:9] Full\nPeak buffers:\n\tBuffer 1:\n\t\tSize: 1GiB\n\n\tBuffer 2:\n"
    assert RecordSplitter().feed(record + " 1%\r 2%\n") == (record, " 1%\r 2%\n")


def test_a_source_location_takes_one_blank_line_and_no_more():
    record = "E0101 10:00:00.000000 1 a.cc:9] Full\n=== Source Location Trace: ===\nxla/a.cc:87\n\n"
    assert RecordSplitter().feed(record + "\n  mine\n") == (record, "\n  mine\n")


@given(st.lists(st.integers(0, 3000), max_size=30))
def test_the_split_does_not_depend_on_how_the_stream_is_cut(cuts):
    stream, splitter = NOT_XLA + SAMPLE + NOT_XLA + OLD_RECORD + "tail", RecordSplitter()
    pieces = [splitter.feed(stream[a:b]) for a, b in itertools.pairwise([0, *sorted(cuts), None])]
    xla, other = map("".join, zip(*pieces, splitter.settle(), strict=True))
    assert (xla, other) == (SAMPLE + OLD_RECORD, NOT_XLA * 2 + "tail")


@given(st.lists(st.text("ab\n", max_size=40), max_size=8))
def test_capped_text_keeps_the_head_and_the_tail(pieces):
    capped, whole = CappedText(cap=40), "".join(pieces)
    for piece in pieces:
        capped.append(piece)
    if len(whole) <= 40:
        assert str(capped) == whole
    else:
        assert str(capped).startswith(f"{whole[:20]}\n[{len(whole) - 40} characters left out")
        assert str(capped).endswith(whole[-20:])


def test_repeats_are_counted_whatever_their_timestamps():
    log = "".join(f"E0101 10:00:0{i}.000000 1 a.cc:1] again\n  detail\n" for i in range(3)) + "end\nend\n"
    assert fold_repeats(log).splitlines() == [
        "E0101 10:00:00.000000 1 a.cc:1] again",
        "  detail",
        "    [these 2 lines × 3]",
        "end",
        "    [this line × 2]",
    ]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Out of memory while trying to allocate 1234 bytes.", (PoolFull, 1234, None)),
        ("Allocator (GPU_2_bfc) ran out of memory trying to allocate 1.50GiB", (PoolFull, 3 * 2**29, 2)),
        ("Failed to allocate request for 16.00MiB (16777216B) on device ordinal 1", (PoolFull, 2**24, 1)),
        (
            "failed to allocate 2.00G (2147483648 bytes) from device: CUDA_ERROR_OUT_OF_MEMORY",
            (PoolRefused, 2**31, None),
        ),
        ("[3] Failed to get module function f: CUDA_ERROR_OUT_OF_MEMORY", (DriverFull, None, 3)),
        ("Out of memory allocating 99 bytes.", (HostFull, 99, None)),
    ],
)
def test_messages(line, expected):
    message = read_log(line).messages[0]
    assert (type(message.meaning), message.size, message.device) == expected


@given(st.data())
def test_a_damaged_log_still_gives_a_report(data):
    lines = [
        line for line in recorded.log("int32").splitlines() + recorded.log("too-big-flax").splitlines() if "%" in line
    ]
    line = data.draw(st.sampled_from(lines))
    start = data.draw(st.integers(0, len(line)))
    noise = data.draw(st.text('0123456789x_,[]{}()="% bfio->', max_size=8))
    report = convmagic.explain(line[:start] + noise + line[start + data.draw(st.integers(0, 30)) :])
    assert report.to_dict()["schema"] == 1
    assert "cm-card" in report._repr_html_()
    assert repr(report).startswith("convmagic: ")
