"""The batch size search and the check of answers, on made-up times and answers."""

from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.race import figures
from benchmarks.race.agreement import Agreement
from benchmarks.race.entry import Entry
from benchmarks.race.tuning import search
from benchmarks.timing import Seconds
from benchmarks.workloads.census import Census, Group, middle, slots
from benchmarks.workloads.window import Window
from benchmarks.workloads.workload import Workload

SIZES = (1, 2, 4, 8, 16, 32, 64)
EVEN = [Group(100, [index]) for index in range(200)]


def clock(seconds_a_sequence):
    def seconds_for(requests, size):
        return seconds_a_sequence[size] and len(requests) * seconds_a_sequence[size]

    return seconds_for


def test_the_search_survives_one_worse_size_and_stops_after_two():
    forecasts = search(EVEN, SIZES, clock({1: 5, 2: 6, 4: 3, 8: 4, 16: 4}))
    assert forecasts == {1: 1000, 2: 1200, 4: 600, 8: 800, 16: 800}


def test_the_search_passes_over_sizes_that_fail_or_exceed_the_workload():
    forecasts = search(EVEN[:20], SIZES[::-1], clock({32: None, 16: 1, 8: 2, 4: 3}))
    assert forecasts == {16: 20, 8: 40, 4: 60}


def test_the_search_charges_for_padding_that_its_sample_lacks():
    groups = [Group(10_000, [200]), *EVEN[:199]]
    assert slots(groups, 2) == 2 * 10_000 + 198 * 100
    assert search(groups, (1, 2), clock({1: 1.1, 2: 1})) == pytest.approx({1: 328.9, 2: 398})


@pytest.mark.parametrize(
    ("kind", "ours", "theirs", "agree"),
    [
        ("loglikelihood", (-5.0, True), (-5.0019, True), True),
        ("loglikelihood", (-5.0, True), (-5.0021, True), False),
        ("loglikelihood", (-5.0, True), (-5.0, False), False),
        ("loglikelihood_rolling", -5.0, float("nan"), False),
        ("generate_until", "a b", "a b", True),
        ("generate_until", "a b", "a c", False),
        ("logits", np.eye(2), np.eye(2) + 1e-4, True),
        ("logits", np.eye(2), np.eye(2) * 1.01, False),
    ],
)
def test_answers_must_agree_within_the_tolerance_for_their_tokens(kind, ours, theirs, agree):
    agreement = Agreement(1e-3, exact=True)
    assert agreement.holds(kind, agreement.gaps(kind, [ours], [theirs], scored=[2])) == agree


@pytest.mark.parametrize("copies", [(4, 4, 1, 1, 4, 4), (1, 1, 4, 4, 1, 1)])
def test_a_sample_gives_the_speed_up_that_a_whole_pass_would(copies):
    lengths = np.repeat([30, 14, 12, 10, 8, 6], copies)
    census = Census.of("loglikelihood", [[Window(np.ones(n, np.int32), 0)] for n in lengths], None)
    workload = Workload("made up", "loglikelihood", [("", "")] * len(lengths))

    def entry(groups):  # a second for each token run
        remote = SimpleNamespace(name="loop")
        return Entry(remote, workload, census, groups, batch_size=2, seconds=[slots(groups, 2)])

    heat = figures.Heat(entry(census.groups), [entry(middle(census.groups, 2))])
    assert figures.of(heat, None)["results"][1]["logitpack_speedup"] == pytest.approx(1)


def test_spread_is_the_range_over_the_median():
    assert Seconds.of([3, 1, 2]) == Seconds([3, 1, 2], 2, 1.0)
    assert Seconds.of([3]).spread is None
