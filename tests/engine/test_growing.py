"""By default, a model starts at 8,192 tokens and grows when a request needs more."""

import numpy as np
import pytest
import torch

import logitpack
from logitpack.backends.torch import EagerBackend
from tests.families.checks import assert_close, check_everything
from tests.support.configs import FAMILIES, LIMIT, VOCAB
from tests.support.models import reference_logprobs, reference_model, tiny_checkpoint, tiny_model

NARROW = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
ON_CUDA = {"device": "cuda", "dtype": "float32"}
CPU, CUDA = (
    pytest.param({"device": "cpu"}, id="cpu"),
    pytest.param(ON_CUDA, id="cuda", marks=NO_GPU),
)


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(3, VOCAB, count).tolist()


def held_length(model):
    return model._client.engine._layout.max_length


@pytest.fixture
def _short_start(monkeypatch):
    monkeypatch.setattr("logitpack.backends.sizing.DEFAULT_MAX_LENGTH", 8)


@pytest.mark.parametrize(
    ("options", "kernels", "length"),
    [
        pytest.param({"device": "cpu"}, "", 8400, id="cpu"),
        pytest.param({"backend": "xla"}, "", 8400, id="xla", marks=pytest.mark.slow),
        pytest.param({"device": "cpu"}, "off", 17000, id="narrow blocks", marks=pytest.mark.slow),
        pytest.param(ON_CUDA, "", 40000, id="cuda", marks=NO_GPU),
    ],
)
def test_a_context_of_over_8192_tokens_is_read_whole(options, kernels, length, monkeypatch):
    monkeypatch.setenv("LOGITPACK_KERNELS", kernels)
    folder = tiny_checkpoint("llama", None, max_position_embeddings=131072, **NARROW)
    reference = type(reference_model(folder)).from_pretrained(folder, attn_implementation="sdpa")
    context, tokens = random_ids(length), random_ids(20, seed=1)
    with logitpack.load(folder, **options) as model:
        assert (model.max_length, held_length(model)) == (131072, 8192)
        [score] = model.score([(context, tokens)])
        [out] = model.generate([context], max_new_tokens=3, eos_token_ids=[])
    assert not score.truncated
    assert_close(score.token_logprobs, reference_logprobs(reference, context, tokens))
    assert_close(out.token_logprobs, reference_logprobs(reference, context, out.token_ids))


def test_xla_grows_into_a_longer_bucket(monkeypatch):
    monkeypatch.setattr("logitpack.backends.sizing.DEFAULT_MAX_LENGTH", 64)
    folder = tiny_checkpoint("llama", None, max_position_embeddings=256, **NARROW)
    context, tokens = random_ids(200), random_ids(5, seed=1)
    with logitpack.load(folder, backend="xla", buckets=[64]) as model:
        [score] = model.score([(context, tokens)])
        assert (model.stats.forwards, held_length(model)) == (4, 256)
    assert_close(score.token_logprobs, reference_logprobs(folder, context, tokens))


def families():
    """CI runs one for each kind of cache row and of position table."""
    quick = {"llama", "gpt2", "t5", "gemma4_text", "qwen3_5_text", "ministral3"}
    for family in sorted(FAMILIES.keys() - {"bloom"}):  # Its limit is not in the tiny config.
        yield pytest.param(family, marks=[] if family in quick else [pytest.mark.slow])


@pytest.mark.usefixtures("_short_start")
@pytest.mark.parametrize("options", [CPU, CUDA])
@pytest.mark.parametrize("family", list(families()))
def test_a_grown_model_agrees_with_transformers(family, options):
    folder = tiny_checkpoint(family, None)
    with logitpack.load(folder, **options) as model:
        assert (model.max_length, held_length(model)) == (LIMIT, 8)
        check_everything(model, reference_model(folder))


@pytest.mark.slow
@pytest.mark.usefixtures("_short_start")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        *(
            (family, {"backend": "xla", "tp_degree": 2, "buckets": [32]})
            for family in ("t5", "mixtral", "gemma4_text", "qwen3_5_text")
        ),
        ("llama", {"device": "cpu", "dp_degree": 2}),
    ],
)
def test_ranks_and_replicas_grow(family, options):
    folder, context, tokens = tiny_checkpoint(family, None), random_ids(70), random_ids(5, seed=1)
    with logitpack.load(folder, **options) as model:
        for length in (3, 70, 4):
            [score] = model.score([(context[:length], tokens)])
            assert_close(score.token_logprobs, reference_logprobs(folder, context[:length], tokens))
        [out] = model.generate([context], max_new_tokens=4, eos_token_ids=[])
    assert_close(out.token_logprobs, reference_logprobs(folder, context, out.token_ids))


@pytest.mark.usefixtures("_short_start")
@pytest.mark.parametrize(
    ("context", "tokens", "held"), [(8, 1, 8), (1, 8, 8), (9, 1, 16), (1, 9, 16), (1, LIMIT, LIMIT)]
)
def test_a_model_grows_just_when_a_request_needs_it(context, tokens, held):
    folder, pair = tiny_checkpoint("llama", None), (random_ids(context), random_ids(tokens, seed=1))
    model = logitpack.load(folder, device="cpu")
    assert_close(model.score([pair])[0].token_logprobs, reference_logprobs(folder, *pair))
    assert held_length(model) == held


def test_a_generation_grows_the_model_only_as_it_gets_long(monkeypatch):
    folder = tiny_checkpoint("llama", None, max_position_embeddings=4096, **NARROW)
    prompts = [random_ids(5), random_ids(40, seed=1)]
    sampling = {"max_new_tokens": 600, "temperature": 1.0, "seed": 0, "eos_token_ids": []}
    expected = logitpack.load(folder, device="cpu").generate(prompts, **sampling)
    monkeypatch.setattr("logitpack.backends.sizing.DEFAULT_MAX_LENGTH", 320)
    model = logitpack.load(folder, device="cpu")
    model.generate(prompts, max_new_tokens=4000, eos_token_ids=list(range(VOCAB)))
    assert held_length(model) == 320
    outs = model.generate(prompts, **sampling)
    assert held_length(model) == 640
    for prompt, out, other in zip(prompts, outs, expected, strict=True):
        assert out.token_ids.tolist() == other.token_ids.tolist()
        assert_close(out.token_logprobs, reference_logprobs(folder, prompt, out.token_ids))


@pytest.mark.usefixtures("_short_start")
@pytest.mark.parametrize("options", [CPU, pytest.param({"backend": "xla"}, marks=pytest.mark.slow)])
def test_weights_can_be_updated_before_and_after_growing(options):
    model = logitpack.load(tiny_checkpoint("llama", None), **options)
    context, tokens = random_ids(50), [5, 6]
    for seed in (1, 2):
        source = tiny_model("llama", seed)
        model.update_weights(source.state_dict())
        [score] = model.score([(context, tokens)])
        assert_close(score.token_logprobs, reference_logprobs(source, context, tokens))


@pytest.mark.usefixtures("_short_start")
def test_a_lack_of_memory_fails_only_the_long_request(monkeypatch):
    folder, sizes = tiny_checkpoint("llama", None), []
    model = logitpack.load(folder, device="cpu")
    backend: EagerBackend = model._client.engine._backend
    rows, context = len(backend._cache.rows[0]), random_ids(50)

    empty = backend._cache._allocate

    def room_for_one_layer(count, width, dtype):
        if count > rows:
            sizes.append(count)
            if len(sizes) > 1:
                raise torch.OutOfMemoryError
        return empty(count, width, dtype=dtype)

    stream = model.stream(context[:2], max_new_tokens=5, eos_token_ids=[])
    first = next(stream)
    with monkeypatch.context() as patch:
        patch.setattr(backend._cache, "_allocate", room_for_one_layer)
        for _ in range(3):
            with pytest.raises(logitpack.Error, match=r"request 1: .*memory.*--max-length 8"):
                model.score([(context[:3], [5]), (context, [5])])
    assert len(sizes) == 2  # Each attempt restarts the stream, so there was only one.
    assert list(map(len, backend._cache.rows)) == [rows, rows]
    [whole] = model.generate([context[:2]], max_new_tokens=5, eos_token_ids=[])
    streamed = np.concatenate([each.token_ids for each in (first, *stream)])
    assert streamed.tolist() == whole.token_ids.tolist()
    [score] = model.score([(context, [5])])
    assert_close(score.token_logprobs, reference_logprobs(folder, context, [5]))
