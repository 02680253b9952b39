"""Threads, forks and Ctrl-C, around a real model."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import logitpack
from logitpack.backends.torch import EagerBackend
from tests.support.models import tiny_checkpoint, tiny_model
from tests.support.requests import assert_match_reference, branching_pairs, random_ids

SAMPLING = {"max_new_tokens": 6, "temperature": 1.0, "seed": 1, "eos_token_ids": []}


@pytest.fixture
def checkpoint():
    return tiny_checkpoint("llama", num_hidden_layers=1)


@pytest.fixture
def model(checkpoint):
    with logitpack.load(checkpoint, device="cpu", buckets=[32]) as model:
        yield model


def before_each_forward(monkeypatch, action):
    def forward(backend, batch, real=EagerBackend.forward):
        action(batch)
        real(backend, batch)

    monkeypatch.setattr(EagerBackend, "forward", forward)


def test_calls_from_several_threads_share_a_forward(model, checkpoint, monkeypatch):
    in_forward, client = threading.Event(), model._client

    def wait_for_the_others(_):
        in_forward.set()
        while model.stats.forwards == 0 and len(client._inbox) < 6:
            os.sched_yield()

    before_each_forward(monkeypatch, wait_for_the_others)
    with ThreadPoolExecutor(7) as threads:
        first = threads.submit(model.score, [([5], [6])])
        in_forward.wait()
        others = list(threads.map(model.score, [[([7, 8, seed], [9])] for seed in range(6)]))
    assert_match_reference(checkpoint, [score for (score,) in (first.result(), *others)])
    assert (model.stats.forwards, model.stats.tokens_computed) == (2, 1 + 2 + 6)


class CtrlC:
    """Raises KeyboardInterrupt at the nth function call or return, as a signal's handler may."""

    def __init__(self, count):
        self.left = count

    def __call__(self, frame, event, _):
        if event in ("call", "c_return") and "logitpack" in frame.f_code.co_filename:
            self.left -= 1
            if not self.left:
                raise KeyboardInterrupt


def interrupted(count, call):
    """Whether Ctrl-C came in time, and the exception with its traceback, as a notebook keeps it.

    Python drops an exception that is raised in a finaliser, so Ctrl-C may come and go unnoticed.
    """
    sys.setprofile(ctrl_c := CtrlC(count))
    try:
        call()
    except KeyboardInterrupt as error:
        return True, error
    finally:
        sys.setprofile(None)
    return ctrl_c.left <= 0, None


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_anywhere_harms_neither_the_model_nor_an_open_stream(model):
    pairs, kept = branching_pairs(2), []
    scores, (out,) = model.score(pairs), model.generate([[9]], **SAMPLING)
    for count in range(1, 100_000, 13):
        model.reset_prefix_cache()
        stream = model.stream([9], **SAMPLING)
        first = next(stream)
        kept.append(interrupted(count, lambda: model.score(pairs)))
        assert torch.is_grad_enabled()
        assert [chunk.token_ids[0] for chunk in (first, *stream)] == out.token_ids.tolist()
        for found, expected in zip(model.score(pairs), scores, strict=True):
            assert found.logprob == pytest.approx(expected.logprob, abs=1e-4)
        if not kept[-1][0]:
            break
    assert len(kept) > 30


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_in_an_update_leaves_the_fingerprint_true_to_the_weights(checkpoint):
    pair, new = (random_ids(5), [7]), tiny_model("llama", seed=1, num_hidden_layers=1).state_dict()
    model, outcomes = logitpack.load(checkpoint, device="cpu"), set()
    old = model.fingerprint(), round(model.score([pair])[0].logprob, 3)
    for count in range(1, 100_000, 37):
        in_time, _ = interrupted(count, lambda: model.update_weights(new))
        outcomes.add((model.fingerprint() == old[0], round(model.score([pair])[0].logprob, 3)))
        if not in_time:
            break
        model.update_weights(checkpoint)
    assert outcomes == {(True, old[1]), (False, round(model.score([pair])[0].logprob, 3))}


def test_ctrl_c_while_a_call_is_submitted_leaves_no_work_behind(model, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(model._client, "count_requested", interrupt)
        with pytest.raises(KeyboardInterrupt):
            model.score([(random_ids(20, seed), [5]) for seed in range(8)])
    model.score([([5], [6])])
    assert model.stats.tokens_computed == 1


def test_an_update_does_not_wait_for_a_request_that_is_aborted_meanwhile(model, monkeypatch):
    stream = model.stream([9], max_new_tokens=50, eos_token_ids=[])
    next(stream)
    before = model.stats.forwards
    before_each_forward(monkeypatch, lambda _: stream.close())
    model.update_weights(tiny_model("llama", seed=1, num_hidden_layers=1).state_dict())
    assert model.stats.forwards - before == 1


def test_a_failed_forward_fails_its_call_and_empties_the_cache(model, checkpoint, monkeypatch):
    def lose_the_device(_):
        raise logitpack.Error("the device lost a buffer")

    pairs = branching_pairs()
    model.score(pairs)
    with monkeypatch.context() as patch:
        before_each_forward(patch, lose_the_device)
        with pytest.raises(logitpack.Error, match="lost a buffer"):
            model.score([([5], [6])])
    before = model.stats.tokens_cached
    assert_match_reference(checkpoint, model.score(pairs))
    assert model.stats.tokens_cached == before


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_another_threads_forward_can_score(model, monkeypatch):
    pairs, parent = branching_pairs(3), os.getpid()
    expected = [score.logprob for score in model.score(pairs)]
    in_forward, forked = threading.Event(), threading.Event()
    before_each_forward(
        monkeypatch, lambda _: os.getpid() != parent or (in_forward.set(), forked.wait())
    )
    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(model.score, [([5], [6])])
        in_forward.wait()
        if (child := os.fork()) == 0:
            try:
                found = [score.logprob for score in model.score(pairs)]
                os._exit(int(found != pytest.approx(expected, abs=1e-4)))
            finally:
                os._exit(2)
        forked.set()
        assert other.result()[0].logprob < 0
    assert os.waitpid(child, 0)[1] == 0


def test_a_forked_child_cannot_use_a_device(checkpoint, monkeypatch):
    model = logitpack.load(checkpoint, backend="xla", buckets=[16])
    monkeypatch.setattr(os, "getpid", os.getppid)
    with pytest.raises(logitpack.Error, match="spawn"):
        model.score([([5], [6])])
