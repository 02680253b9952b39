"""Nothing that one request, call or thread does may change another's result."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import logitpack
from tests.support.models import reference_logprobs, tiny_model
from tests.support.requests import assert_match_reference, branching_pairs, random_ids

POISON = 0  # Random requests never hold this id.


@pytest.fixture(scope="module", params=["kernels", "pytorch", "xla"])
def load(request):
    def load(source):
        with pytest.MonkeyPatch.context() as patch:
            if request.param == "pytorch":
                patch.setenv("LOGITPACK_KERNELS", "off")
            backend = {"backend": "xla"} if request.param == "xla" else {"device": "cpu"}
            return logitpack.from_transformers(source, buckets=[16], **backend)

    return load


def test_the_top_k_lists_each_token_once_when_nearly_all_are_banned(load):
    source = tiny_model("gptj")
    source.lm_head.bias.data[3:] = -torch.inf
    model = load(source)
    (score,) = model.score([([5], [1])], top_logprobs=5)
    (generation,) = model.generate([[5]], max_new_tokens=1, top_logprobs=5, temperature=1.0)
    expected = source(torch.tensor([[5]])).logits[0, 0].detach().log_softmax(0)
    expected, ids = expected.sort(descending=True, stable=True)
    for result in (score, generation):
        assert result.top_ids[0].tolist() == ids[:5].tolist()
        assert result.top_logprobs[0].tolist() == pytest.approx(expected[:5].tolist(), abs=1e-4)


@pytest.fixture(scope="module")
def poisoned(load):
    source = tiny_model("llama")
    source.model.embed_tokens.weight.data[POISON] = torch.nan
    return load(source), source


@pytest.mark.parametrize(
    "context", [[POISON], [150, POISON, *random_ids(40)], [*random_ids(9), POISON]]
)
def test_a_nan_names_its_request_and_harms_no_other(poisoned, context):
    model, source = poisoned
    pairs, heard = branching_pairs(), []
    with pytest.raises(logitpack.Error, match=r"request 4: .*NaN"):
        model.score(
            [*pairs[:4], (context, [5]), *pairs[4:]], on_result=lambda _, s: heard.append(s)
        )
    assert_match_reference(source, heard + model.score(pairs))


def test_a_nan_is_named_in_every_kind_of_call(poisoned):
    model, source = poisoned
    inputs = [random_ids(150)[:20], [7], [7, POISON, 8], [9]]
    for call in (model.logits, model.hidden_states):
        with pytest.raises(logitpack.Error, match="request 2"):
            call(inputs)
    with pytest.raises(logitpack.Error, match="request 2"):
        model.score_documents([random_ids(200), *inputs[1:]])
    with pytest.raises(logitpack.Error, match="request 2"):
        model.generate(inputs, n=2, max_new_tokens=2)
    assert_match_reference(source, model.generate(inputs[:2], max_new_tokens=2))


def test_attention_scores_near_minus_200_000_stay_apart(load):
    source = tiny_model("gpt2")
    for block in source.transformer.h:  # every score becomes -200,000, give or take a little
        query, key, _ = block.attn.c_attn.bias.data.view(3, 3, 16)
        weights = block.attn.c_attn.weight.data.view(48, 3, 3, 16)
        weights[:, :2], query[:], key[:] = 0, 0, 0
        query[:, 0], key[:, 0] = 800, -1000
    assert_match_reference(source, load(source).score(branching_pairs()))


@pytest.mark.parametrize("call", ["score", "generate"])
def test_ctrl_c_in_mid_call_leaves_the_model_right(model, checkpoint, call):
    pairs = branching_pairs(30)
    inputs = pairs if call == "score" else [context for context, _ in pairs]
    options = {} if call == "score" else {"max_new_tokens": 3}
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            getattr(model, call)(
                inputs, on_result=lambda *_: os.kill(os.getpid(), signal.SIGINT), **options
            )
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_match_reference(checkpoint, getattr(model, call)(inputs[:8], **options))


def test_a_callback_may_use_the_model(torch_model, checkpoint):
    inner = []
    outer = torch_model.score(
        branching_pairs(4),
        on_result=lambda i, _: inner.extend(torch_model.score(branching_pairs(2, i))),
    )
    assert len(inner) == 8
    assert_match_reference(checkpoint, outer + inner)


def test_threads_get_their_own_results(model, checkpoint):
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(model.score, [branching_pairs(4, seed) for seed in range(6)]))
    assert_match_reference(checkpoint, [score for scores in results for score in scores])


@pytest.mark.parametrize(("backend", "kernels"), [("torch", ""), ("torch", "off"), ("xla", "")])
def test_global_settings_of_torch_change_nothing(checkpoint, backend, kernels, monkeypatch):
    monkeypatch.setenv("LOGITPACK_KERNELS", kernels)
    pair = random_ids(9), random_ids(5, 1)
    expected = reference_logprobs(checkpoint, *pair).sum()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"):
            model = logitpack.load(checkpoint, backend=backend, dtype="float32", buckets=[16])
            assert model.score([pair])[0].logprob == pytest.approx(expected, abs=1e-4)
            assert model.logits([pair[0]])[0].dtype == torch.float32
    finally:
        torch.set_default_dtype(torch.float32)
