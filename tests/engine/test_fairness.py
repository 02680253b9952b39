"""A call with thousands of long generations holds up no small one, and waiting costs nothing."""

import sys
from collections import defaultdict

import pytest

from tests.engine.test_engine import (
    assert_no_row_leaks,
    assert_right,
    engine_of,
    generating,
    run,
    scoring,
    submit,
)
from tests.engine.test_faults import encoding, tokens

PLACES = 8
# Either the places in a decode step or the rows of the KV cache run out first.
SPARE = {"places": 6000, "rows": 1200}


def busy_engine(short_of, steps):
    engine, _ = engine_of([(16, 600)], 600, SPARE[short_of], keep=100, sequences=PLACES)
    ids = tokens(20)
    long = submit(engine, [generating(ids, 500) for _ in range(2048)])
    for _ in range(steps):
        engine.step()
    return engine, long


def steps_of(engine, requests):
    """The numbers of the steps that gave each of `requests` an output."""
    submit(engine, requests)
    steps, outputs = defaultdict(list), defaultdict(list)
    for turn in range(1, 100):
        for output in engine.step():
            steps[output.id].append(turn)
            outputs[output.id].append(output)
        assert len(engine.scheduler.running) <= 2 * PLACES
        if all(outputs[each.id] and outputs[each.id][-1].finished for each in requests):
            break
    for request in requests:
        assert_right(request, outputs[request.id])
    return [steps[request.id] for request in requests]


@pytest.mark.parametrize("steps", [0, 5, 40])
@pytest.mark.parametrize("short_of", SPARE)
def test_small_calls_go_at_their_usual_pace_beside_thousands_of_long_samples(short_of, steps):
    engine, long = busy_engine(short_of, steps)
    for seed in range(3):
        for turns in steps_of(engine, [generating(tokens(5, seed), 12) for _ in range(2)]):
            assert turns[0] <= 4
            assert turns[-1] - turns[0] <= 12 + 2
        ((turn,),) = steps_of(engine, [scoring(tokens(9, seed), [1])])
        assert turn <= 2
    assert max(map(max, steps_of(engine, [generating([1], 5) for _ in range(6)]))) <= 20
    engine.abort([request.id for request in long])
    assert_no_row_leaks(engine)


def test_a_long_score_gets_its_rows_from_sequences_that_have_outrun_their_promise(monkeypatch):
    monkeypatch.setattr("logitpack.engine.request._PROMISED_TOKENS", 1)
    engine, _ = engine_of([(16, 100)], 100, spare=200, keep=0, sequences=PLACES)
    submit(engine, [generating([1], 99) for _ in range(2048)])
    while engine.scheduler.cache.available > 16:
        engine.step()
    ((turn,),) = steps_of(engine, [scoring(tokens(96), [1])])
    assert turn <= 2 * 96 // 16


def test_a_second_large_call_need_not_wait_for_the_first():
    engine, _ = busy_engine("places", 10)
    second = submit(engine, [generating([1], 500) for _ in range(2048)])
    for _ in range(6):
        outputs = engine.step()
    assert sum(output.id[0] == second[0].id[0] for output in outputs) == PLACES // 2


def test_preempted_samples_end_right():
    engine, _ = engine_of([(16, 64)], spare=60, keep=0, sequences=PLACES)
    long, outputs = submit(engine, [generating([1, 2], 30) for _ in range(20)]), defaultdict(list)
    for turn in range(60):
        if turn % 10 == 5:
            long += submit(engine, [generating(tokens(30, turn), 3)])
        for output in engine.step():
            outputs[output.id].append(output)
    for output in run(engine):
        outputs[output.id].append(output)
    for request in long:
        assert_right(request, outputs[request.id])
    assert_no_row_leaks(engine)


CALLS = {
    "samples": lambda count: [[generating([1, 2], 3) for _ in range(count)]],
    "calls of one": lambda count: [[generating(tokens(9, n), 3)] for n in range(count)],
    "calls of five": lambda count: [[generating([1], 3) for _ in range(5)] for _ in range(count)],
    "encoder inputs": lambda count: [
        [encoding(tokens(9, n), scoring([0], [1, 2])) for n in range(count)]
    ],
}


@pytest.mark.parametrize("kind", CALLS)
def test_the_work_of_a_step_does_not_grow_with_what_waits(kind):
    def lines_run(count):
        engine, _ = engine_of()
        requests = [each for call in CALLS[kind](count) for each in submit(engine, call)]
        engine.step()
        lines = 0

        def trace(frame, event, argument):
            nonlocal lines
            lines += 1
            return trace if "logitpack/engine" in frame.f_code.co_filename else None

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            for _ in range(10):
                engine.abort([requests.pop().id])
                engine.step()
        finally:
            sys.settrace(previous)
        return lines

    assert lines_run(1000) <= 1.3 * lines_run(100)
