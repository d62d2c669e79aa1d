"""The search near the pool's limit, on XLA 0.11.2's plans for an H100 and the batches that ran there.

The recording is in MiB: `plans` by batch, and `example`, `conv` and `array` for each example.
"""

import json
from concurrent.futures import Future

import numpy as np
from support.fake_gpu import RECORDED

from convmagic.planning.batch_search import largest
from convmagic.planning.memory_need import Need
from convmagic.planning.recomputation import largest_with_recomputing

MIB = 2**20
RECORDING = json.loads((RECORDED / "plans.json").read_text())


def search(name, own_count, **changes):
    """(the result, the counts that were planned beside the call's own)"""
    model, asked = RECORDING["models"][name] | changes, []
    counts, plans = zip(*model["plans"], strict=True)

    def plan_at(count):
        asked.append(count)
        planned = Future()
        planned.set_result(int(np.interp(count, counts, plans) * MIB))
        sizes = model["state"] + model["example"] * count, model["conv"] * count
        return Need(None, planned, *(int(size * MIB) for size in sizes))

    def array_at(count):
        assert count <= model.get("most", count), "too many"
        return max(model["array"] * count, model.get("weight", 0)) * MIB

    own = {own_count: plan_at(own_count)}
    return largest_with_recomputing(plan_at, array_at, own, model["state"] * MIB, RECORDING["pool"] * MIB), asked[1:]


def test_from_any_batch_resnet_50_gets_near_the_largest_that_ran():
    ran = RECORDING["models"]["resnet50"]["trials"]["runs"]
    for own_count in range(1, 200):
        found, asked = search("resnet50", own_count)
        assert 0.8 * ran <= found.largest <= 0.9 * ran, own_count
        assert found.without_recomputing < found.largest
        assert len(asked) <= 2
        assert search("resnet50", found.largest)[0].largest >= found.largest, "a suggestion must pass its own check"


def test_one_more_plan_is_enough_from_an_ordinary_batch():
    assert len(search("resnet50", 32)[1]) == 1


def test_large_arrays_are_not_left_to_recomputing():
    assert {search("unet3d", own_count)[0] for own_count in range(1, 64)} == {None}


def test_a_batch_that_xla_cannot_fit_is_followed_by_a_smaller_one():
    found, asked = search("unet3d", 4, array=8)
    assert (found.largest, asked) == (22, [30, 27])


def test_a_large_weight_does_not_count_as_growing_with_the_batch():
    assert search("resnet50", 16, weight=250) == search("resnet50", 16)
    assert search("resnet50", 16, weight=400)[0] is None


def test_a_step_that_refuses_the_probe_is_no_error():
    assert 60 < search("resnet50", 32, most=80)[0].largest < 75
    assert search("resnet50", 32, most=64)[0] is None


def test_the_plain_search_gets_below_a_long_level_range():
    def need_at(count):
        return count if count <= 1000 else 1005 + count // 50

    assert 850 <= largest(need_at, {0: 0, 1: need_at(1), 2000: need_at(2000)}, 1000) <= 1000


def test_where_xla_recomputes_nothing_no_batch_counts_on_it():
    assert search("resnet50", 32, plans=[[0, 293], [1000, 90_293]])[0] is None


def test_a_conv_too_big_to_tune_is_not_planned_beyond_that():
    assert search("resnet50", 8, conv=60)[0] is None
