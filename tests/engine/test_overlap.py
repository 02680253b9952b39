"""The next pack is scheduled and started while the caller still works on the last one."""

import threading
from collections import defaultdict

import numpy as np
import pytest

import logitpack
from benchmarks.parts.host import idle_model
from logitpack.engine.request import OutputSpec, Request
from logitpack.tools.estimate import CountingDevice
from tests.engine.test_client import interrupted
from tests.engine.test_engine import (
    assert_no_row_leaks,
    assert_right,
    engine_of,
    ints,
    random_request,
    run,
    scoring,
    submit,
)
from tests.standins.symbolic_backend import POISON
from tests.support.models import tiny_checkpoint
from tests.support.requests import random_ids

PAIRS = [(random_ids(12, seed), [5]) for seed in range(4)]


def forest(random, poison=0.0):
    def ids(most):
        return random.integers(0, 2, random.integers(1, most)).tolist()

    spec = OutputSpec(top_k=int(random.integers(1, 3)))
    prompts = [ids(14) + [POISON] * (random.random() < poison) for _ in range(12)]
    return [Request(ints(prompt), ints(ids(5)), spec) for prompt in prompts]


@pytest.mark.parametrize("seed", range(5))
def test_the_packs_are_those_of_an_engine_that_does_not_overlap(seed):
    packs = []
    for overlaps in (False, True):
        engine, backend = engine_of(overlaps=overlaps)
        submit(engine, forest(np.random.default_rng(seed)))
        run(engine)
        packs.append(
            [(b.input_ids.tolist(), np.stack(b.own[1:]).tolist()) for b in backend.batches]
        )
    assert packs[0] == packs[1]
    assert backend.starts == len(backend.batches)


@pytest.mark.parametrize("seed", range(12))
def test_arrivals_aborts_and_nans_beside_a_pack_that_has_started(seed):
    random = np.random.default_rng(seed)
    engine, backend = engine_of(length=20, spare=40, keep=[0, 15, 200][seed % 3], overlaps=True)
    for _ in range(5):
        requests = {each.id: each for each in submit(engine, forest(random, 0.1 * (seed % 2)))}
        outputs = defaultdict(list)
        while engine.has_requests:
            for output in engine.step():
                outputs[output.id].append(output)
                if output.finished:
                    assert_right(requests.pop(output.id), outputs[output.id])
            event = random.integers(25)
            if event == 0:
                (new,) = submit(engine, [random_request(random, 20, False, 0)])
                requests[new.id] = new
            elif event < 3:
                aborted = [key for key in requests if event == 1 or random.random() < 0.3]
                engine.abort(aborted)
                requests = {key: each for key, each in requests.items() if key not in aborted}
            elif event == 3:
                engine.reset_prefix_cache()
        assert not requests
        assert_no_row_leaks(engine)
    assert backend.starts


def test_a_short_score_waits_only_for_the_pack_that_has_started():
    engine, _ = engine_of(overlaps=True)
    submit(engine, [scoring([seed % 5, seed // 5] * 30, [0]) for seed in range(100)])
    engine.step()
    (short,) = submit(engine, [scoring([4, 4], [3])])
    assert short.id in [output.id for output in (*engine.step(), *engine.step())]


class HookedDevice(CountingDevice):
    """It calls `hook` in each pack that runs on another thread than the main one."""

    def hook(self):
        pass

    def run(self, graph):
        if "prefill" in graph and threading.current_thread() is not threading.main_thread():
            self.hook()
        super().run(graph)


@pytest.fixture
def device():
    return HookedDevice()


@pytest.fixture
def model(device):
    checkpoint = tiny_checkpoint("llama", num_hidden_layers=1)
    with idle_model(checkpoint, device, buckets=[16], max_length=16, prefix_cache=0) as model:
        yield model


def test_results_are_delivered_while_the_device_runs(model, device):
    has_result, in_time = threading.Event(), []
    # The first pack gives the first result, so it cannot wait for that.
    device.hook = lambda: in_time.append(not in_time or has_result.wait(10))
    model.score(PAIRS, on_result=lambda *_: has_result.set())
    assert in_time == [True] * 3


def test_an_error_on_the_other_thread_fails_only_its_call(model, device):
    def fail():
        raise logitpack.Error("the device lost a buffer")

    device.hook = fail
    with pytest.raises(logitpack.Error, match="lost a buffer"):
        model.score(PAIRS)
    del device.hook
    assert len(model.score(PAIRS)) == len(PAIRS)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_anywhere_leaves_the_model_working(model):
    model.score(PAIRS)
    for count in range(1, 100_000, 23):
        in_time, _ = interrupted(count, lambda: model.score(PAIRS))
        before = model.stats.forwards
        assert len(model.score(PAIRS)) == len(PAIRS)
        assert model.stats.forwards - before == 3
        if not in_time:
            break
    assert count > 500
