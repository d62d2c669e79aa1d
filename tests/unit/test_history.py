"""The history of memory: its thinning, the leak detector, and its plot."""

import json
import math
import re
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.fake_gpu import RECORDED
from support.histories import GIB, LIMIT, TOTAL, as_they_grow, made

from convmagic.model.history import MOST_SAMPLES, History, Leak, Sample
from convmagic.model.stored import from_json
from convmagic.views.history import history_plot, leak_html, leak_text
from convmagic.watching.leaks import find_climb, growing_variable, leak_score

few = settings(max_examples=25)
seeds, bases, steps = st.integers(0, 10**6), st.floats(0, 0.7), st.floats(0, 0.2)


def first_leak(histories):
    """(the history, its climb) when the warning is due."""
    climbs = ((history, find_climb(history)) for history in histories)
    return next(((history, climb) for history, climb in climbs if climb and leak_score(climb) >= 1), None)


@few
@given(bases, steps, st.floats(0, 40), st.floats(10, 200), st.sampled_from([1000, 100, 30]), seeds)
def test_a_leak_is_found_in_time_and_its_end_is_foreseen(base, step, calm, length, pieces, seed):
    def in_use(time):
        return base + (1 - base - step) * math.floor(max(time - calm, 0) / length * pieces) / pieces

    history, climb = first_leak(as_they_grow(in_use, calm + length, step=step, seed=seed))
    left = calm + length - history.samples[-1].time
    assert left > length * 0.15
    assert climb.left == pytest.approx(left, rel=0.3)


@few
@given(st.floats(0.02, 0.3), st.just(0) | st.floats(0, 0.5), st.floats(10, 200), seeds)
@example(size=0.1, when=0, length=22.5, seed=0)
def test_a_dataset_that_loads_before_or_during_a_leak_is_no_part_of_its_rate(size, when, length, seed):
    def in_use(time):
        return (1 - size) * time / length + size * (time > when * length)

    climbs = [climb for history in as_they_grow(in_use, length, seed=seed) if (climb := find_climb(history))]
    assert climbs or when
    assert [climb.rate for climb in climbs] == pytest.approx([(1 - size) * LIMIT / length] * len(climbs), rel=0.01)


def test_a_leak_that_followed_a_dataset_on_an_h100():
    whole = from_json(History, json.loads((RECORDED / "gpu-suite/leak-history.json").read_text())["history"])
    _, climb = first_leak(replace(whole, samples=whole.samples[:count]) for count in range(len(whole.samples)))
    assert climb.rate == pytest.approx(3.86 * GIB, rel=0.05)  # as the loop timed itself


def test_a_slow_leak_is_found_early():
    hours = 4 * 3600
    history, climb = first_leak(as_they_grow(lambda time: 0.2 + 0.7 * time / hours, hours, step=0.1, interval=10))
    assert history.samples[-1].time < hours / 3
    assert climb.left == pytest.approx(hours - history.samples[-1].time, rel=0.1)


def test_a_leak_across_short_cells_is_counted_in_cells_whatever_the_pauses():
    def histories():
        history, time = History("jax", 0), 0
        for cell in range(1, 20):
            for pause in (0.1, 1, cell**3 % 200):
                time += pause
                history = history.then(Sample(time, cell / 10, cell, cell * 5 * GIB, cell * 5 * GIB, limit=LIMIT))
                yield history

    history, climb = first_leak(histories())
    assert (climb.clock, climb.rate, climb.left) == ("cells", 5 * GIB, 20 - history.samples[-1].cells)
    assert "5 GiB a cell" in leak_text(Leak(history, climb, "kept", 1))


@few
@given(bases, st.floats(0, 0.29), seeds)
def test_a_steady_loop_is_no_leak(base, step, seed):
    assert first_leak(as_they_grow(lambda time: base, 120, step=step, seed=seed)) is None


@few
@given(st.floats(0.1, 0.9), st.floats(0.5, 30), st.floats(0, 0.05), seeds)
def test_a_warm_up_is_no_leak(level, pace, step, seed):
    assert first_leak(as_they_grow(lambda t: level * (1 - math.exp(-t / pace)), 100, step=step, seed=seed)) is None


@few
@given(bases, st.floats(0.05, 0.6), st.integers(1, 200), st.floats(1, 100), seeds)
def test_a_dataset_that_loads_in_pieces_is_no_leak(base, share, pieces, length, seed):
    def in_use(time):
        return base + (1 - base) * share * min(math.floor(time / length * pieces) / pieces, 1)

    assert first_leak(as_they_grow(in_use, length + 20, seed=seed)) is None


@few
@given(st.floats(0.3, 0.95), st.integers(1, 3), seeds)
def test_nor_are_a_few_pieces_that_nearly_fill_the_gpu(share, pieces, seed):
    assert first_leak(as_they_grow(lambda t: share * min(t // 4 / pieces, 1), 30, seed=seed)) is None


@few
@given(bases, st.floats(0.05, 0.6), st.floats(0.3, 60), seeds)
def test_a_sawtooth_is_no_leak(base, share, period, seed):
    assert first_leak(as_they_grow(lambda t: base + (1 - base) * share * (t / period % 1), 150, seed=seed)) is None


def test_only_the_first_tooth_of_a_saw_that_nearly_fills_the_gpu_looks_like_a_leak():
    histories = list(as_they_grow(lambda time: 0.9 * (time / 20 % 1), 100))
    assert first_leak(histories[:35])
    assert first_leak(history for history in histories if history.samples[-1].time > 20) is None


def test_with_no_limit_nothing_is_foreseen():
    history = made(lambda time: time / 100, 80)
    assert find_climb(history)
    assert find_climb(replace(history, samples=tuple(replace(s, limit=None) for s in history.samples))) is None


@pytest.mark.parametrize(
    ("after", "found"),
    [
        ({"kept": 110, "data": 900}, ("kept", 1)),
        ({"kept": 60, "data": 900}, ("kept", 0.5)),
        ({"kept": 15, "data": 900}, (None, 0)),
        ({"kept": None, "data": 900, "unread": 100, "new": 100}, (None, 0)),
        ({"kept": 9000}, (None, 0)),
    ],
)
def test_a_variable_is_named_only_if_it_grew_as_the_memory_did(after, found):
    assert growing_variable({"kept": 10, "data": 900, "unread": None}, after, 100) == found


def test_hours_fit_a_few_hundred_samples_and_steps_stay_steps():
    def others(time):
        return 30 if 3000 < time < 3010 or time > 5000 else 0

    samples = made(lambda time: 0.2 if time < 1000 else 0.5, 3 * 3600, others, step=0.1, interval=2).samples
    assert (len(samples) <= MOST_SAMPLES, samples[0].time) == (True, 0)
    changes = [before.time for before, after in pairwise(samples) if before.others != after.others]
    assert changes == pytest.approx([3000, 3010, 5000], abs=2.5)
    assert [a.time for a, b in pairwise(samples) if b.low - a.low > 15 * GIB] == pytest.approx([1000], abs=2.5)


def outline(plot, colour="#3b62e0"):
    """The last shape of that colour, without its two feet, as (x of 1000, pixels from the top)."""
    points = re.findall(rf'<polygon points="([^"]*)" fill="{colour}"', plot)[-1].split()[1:-1]
    return [tuple(map(float, point.split(","))) for point in points]


@pytest.mark.parametrize(
    ("in_use", "seconds", "interval"),
    [
        pytest.param(lambda time: time / 60, 60, 0.5, id="to the limit"),
        pytest.param(lambda time: time / 60_000, 60, 0.5, id="a small job on a huge GPU"),
        pytest.param(lambda time: 0.9 + time / 600, 60, 0.5, id="on top of a large dataset"),
        pytest.param(lambda time: 0.1 + max(time - 7200, 0) / 70, 7260, 2, id="after hours of calm"),
    ],
)
def test_a_leak_is_drawn_as_a_ramp(in_use, seconds, interval):
    points = outline(history_plot(made(in_use, seconds, interval=interval)))
    heights = [max(y for x, y in points if x >= left) for left in (400, 550, 700, 850, 980)]
    assert all(3 < before - after < 12 for before, after in pairwise(heights)), heights


def test_a_neighbour_is_drawn_as_a_step():
    plot = history_plot(made(lambda time: 0.01, 3600, lambda time: 30 * (time > 1800), interval=2))
    assert outline(plot, "#e8833a") == [(0, 14), (500, 14), (500, 0), (1000, 0)]
    assert "Others went from 0 B to 30 GiB" in plot


sizes = st.integers(0, TOTAL)


@given(st.lists(st.tuples(st.floats(0, 1e4), sizes, sizes, *[st.none() | sizes] * 3), max_size=12), st.booleans())
def test_any_history_can_be_drawn_and_searched(rows, tall):
    history, time = History("torch", 0), 0
    for cell, (pause, low, more, pool, others, limit) in enumerate(rows):
        time = round(time + pause, 3)
        history = history.then(Sample(time, time, cell, low, low + more, pool, others, limit))
    plot, climb = history_plot(history, tall), find_climb(history)
    assert (plot is None) == (not rows or time - history.samples[0].time < 1)
    assert not re.search("nan|inf", plot or "")
    assert climb is None or climb.left > 0


def test_a_variables_name_stays_text_and_none_is_guessed():
    history, climb = first_leak(as_they_grow(lambda time: time / 100, 100))
    assert "<code>&lt;img src=x&gt;</code> grows by 1 GiB a second." in leak_html(
        Leak(history, climb, "<img src=x>", 1)
    )
    assert "no variable was found" in leak_text(Leak(history, climb, None))
