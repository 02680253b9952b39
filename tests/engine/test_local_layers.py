"""Windows and recurrent states, over a back end that checks every row and state that is read."""

from dataclasses import replace

import numpy as np
import pytest

from logitpack.backends.interface import LocalLayout
from logitpack.engine import request as request_module
from logitpack.engine.budget import SPARED_STATES
from tests.engine.test_engine import (
    engine_of,
    random_request,
    run_random_requests,
)


def random_layout(random, is_recurrent, pack):
    """Its pools are often the smallest that can work."""
    reach, margin, interval, states = map(int, random.integers([0, 0, 1, 1], [6, 3, 4, 4]))
    longest = reach + (margin + 2 * interval + int(random.integers(6))) * is_recurrent
    local = LocalLayout(
        rows=0,
        states=is_recurrent * (2 * states + SPARED_STATES + 2 + int(random.choice([0, 3, 30]))),
        reach=reach,
        longest_tail=longest,
        pack_keys=longest + int(random.choice([0, 10])),
        pack_states=states,
        margin=margin,
        interval=interval,
        period=int(random.integers(4, 30)),
    )
    spare = int(random.choice([0, 0, 8, 100]))
    return replace(local, rows=local.working_rows(pack) + local.held_tail + spare)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("is_recurrent", [False, True])
def test_random_arrivals_aborts_evictions_preemptions_and_nans(is_recurrent, seed, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(request_module, "_PROMISED_TOKENS", random.choice([1, 256]))
    length = int(random.integers(2, 36))
    buckets = [tuple(random.integers([1, 0], 12).tolist()) for _ in range(random.integers(0, 3))]
    buckets.append((int(random.integers(1, 12)), length - 1))
    engine, _ = engine_of(
        buckets,
        length,
        spare=random.choice([0, 5, 60, 300]),
        keep=random.choice([0, 20, 1000, 1000]),
        static=seed % 4 > 0,
        sequences=int(random.integers(1, 9)),
        overlaps=seed % 2 == 1,
        local=random_layout(random, is_recurrent, max(buckets)[0]),
    )
    trunks = random.integers(2, size=(2, length))

    def make_request(poison):
        """Most requests follow one of two long sequences for a while."""
        request = random_request(random, length, False, poison / 4)
        shared = random.integers(len(request.prompt) + 1)
        request.prompt[:shared] = trunks[random.integers(2), :shared]
        return request

    run_random_requests(engine, random, make_request)
