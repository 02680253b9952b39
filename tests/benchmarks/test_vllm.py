import sys
from itertools import combinations, count
from pathlib import Path

import numpy as np
import pytest

from benchmarks import vllm
from benchmarks.server import TOLERANCE, variants

CASE = vllm._Case("A case", [[1, 2, 3], [4, 5, 6]], 1)


def turn(seconds, logprobs=(-1, -2, -3, -4), ranks=(1, 2, 3, 4)):
    return vllm._Turn(seconds, np.array(logprobs), np.array(ranks))


def test_only_the_first_case_shares_and_only_within_a_round():
    together, apart = vllm._cases(list(range(100, 200)), start=30, shared=3, length=9, clients=2)
    assert len({tuple(ids[:30]) for ids in together.prompts}) == 1
    assert len(set(map(tuple, together.prompts))) == 3
    rounds = variants(together.prompts + apart.prompts, 3, vocab=1000)
    firsts = [{ids[0] for ids in each} for each in rounds]
    assert [len(each) for each in firsts] == [1 + len(apart.prompts)] * 3
    assert not any(one & other for one, other in combinations(firsts, 2))


def test_a_token_is_read_by_its_id():
    position = {"7": {"logprob": -0.5, "rank": 1}, "2": {"logprob": -3.0, "rank": 9}}
    logprobs, ranks = vllm._own_tokens([[1, 2]], [{"prompt_logprobs": [None, position]}])
    assert (logprobs.tolist(), ranks.tolist()) == ([-3.0], [9])


def test_the_ratio_is_taken_within_each_round():
    ours = [turn(1), turn(2), turn(4)]
    theirs = [turn(6), turn(2), turn(8, ranks=(1, 2, 3, 6))]
    report = vllm._report(CASE, ours, theirs, TOLERANCE)
    assert "2.00 (1.00 to 6.00) times as fast" in report
    assert "91.67% of the ranks are equal, and the largest gap is 2." in report


@pytest.mark.parametrize("last", [-4.002, np.nan])
def test_no_time_is_given_for_answers_that_differ(last):
    with pytest.raises(SystemExit, match="apart"):
        vllm._report(CASE, [turn(1)] * 2, [turn(1), turn(1, (-1, -2, -3, last))], TOLERANCE)


def test_a_turn_waits_until_the_servers_are_idle(monkeypatch):
    readings = iter([0, 1, 1, 2, 2, 2, 99])
    monkeypatch.setattr(vllm, "_servers_cpu_seconds", readings.__next__)
    vllm._wait_until_idle(interval=0.001)
    assert list(readings) == [99]
    monkeypatch.setattr(vllm, "_servers_cpu_seconds", count().__next__)
    with pytest.raises(SystemExit, match="keeps computing"):
        vllm._wait_until_idle(interval=0.001)


def test_a_program_that_ends_is_not_waited_for():
    # Python finds no script named `serve`.
    with pytest.raises(SystemExit, match="status 2"), vllm._running_vllm(Path(sys.executable)):
        pass
