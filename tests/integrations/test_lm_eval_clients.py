"""`logitpack eval` with lm-eval's HTTP clients, against our server on loopback."""

import itertools

import pytest

import logitpack
from tests.integrations.lm_eval_support import WHOLE_TASKS, logged
from tests.serving.support import serve_thread
from tests.support.models import tiny_checkpoint

pytestmark = WHOLE_TASKS
CLIENTS = {
    "local-completions": ("/v1/completions", ()),
    "local-chat-completions": ("/v1/chat/completions", ("--apply_chat_template",)),
}


@pytest.fixture(scope="module")
def served():
    with logitpack.load(tiny_checkpoint("llama")) as model, serve_thread(model) as client:
        yield model, client.url


@pytest.fixture(params=CLIENTS)
def sample(request, served, tmp_path):
    (path, needed), numbers = CLIENTS[request.param], itertools.count()

    def run(*flags, extra="", task="pets_samples"):
        arguments = f"base_url={served[1]}{path},model={tiny_checkpoint('llama')}{extra}"
        common = ("--model", request.param, "--model_args", arguments, "--tasks", task, *needed)
        return logged(tmp_path / str(next(numbers)), *common, *flags)

    return run


def distinct(answers):
    return [len(set(repeats)) for repeats in answers]


def test_repeats_differ_and_depend_on_the_seed_alone(sample):
    first = sample()
    assert distinct(first) == [3] * 4
    assert sample("--batch_size", 5) == first
    assert sample("--batch_size", 2, extra=",num_concurrent=3") == first
    assert sample("--limit", 2) == first[:2]
    other = sample("--seed", 1235)
    assert not any(set(one) & set(two) for one, two in zip(first, other, strict=True))
    assert sample(extra=",seed=1235") == other == sample("--gen_kwargs", "seed=1235")


def test_the_server_may_still_pick_the_seeds(sample):
    picked = sample("--gen_kwargs", "seed=None")
    assert distinct(picked) == [3] * 4
    assert picked != sample()


def test_a_cache_keeps_repeats_and_models_apart(sample, served, tmp_path):
    cache = ("--use_cache", tmp_path / "answers")
    for _ in range(2):  # The clients sample at any temperature above 0.
        assert distinct(sample(*cache, "--gen_kwargs", "do_sample=False")) == [3] * 4
    first = sample(*cache, task="pets_generation")
    before = served[0].stats.forwards
    assert sample(*cache, task="pets_generation", extra=",num_concurrent=2") == first
    assert served[0].stats.forwards == before
    sample(*cache, task="pets_generation", extra=",revision=main")
    assert served[0].stats.forwards > before
