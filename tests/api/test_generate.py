import numpy as np
import pytest
import torch
import transformers

import logitpack
from logitpack.engine.sampler import sample
from logitpack.options import SamplingParams
from tests.support.configs import LIMIT, VOCAB
from tests.support.models import EOS, reference_logits, reference_model, tiny_model, tiny_tokenizer
from tests.support.requests import assert_match_reference, branching_pairs, random_ids

PROMPTS = [context for context, _ in branching_pairs(6)] + [[9]]


def tokens(outs):
    return [out.token_ids.tolist() for out in outs]


def reference_tokens(checkpoint, prompt, **options):
    ids = reference_model(checkpoint).generate(torch.tensor([prompt]), do_sample=False, **options)
    return ids[0, len(prompt) :].tolist()


@pytest.mark.parametrize("penalty", [1.0, 1.7])
def test_greedy_output_equals_transformers(model, checkpoint, penalty):
    options = {"max_new_tokens": 12, "repetition_penalty": penalty}
    outs = model.generate(PROMPTS, **options)
    assert tokens(outs) == [reference_tokens(checkpoint, each, **options) for each in PROMPTS]
    assert_match_reference(checkpoint, outs)


def test_generation_and_scoring_agree_whatever_the_sampling(model, checkpoint):
    details = {"top_logprobs": 3, "entropy": True}
    outs = model.generate(
        PROMPTS, max_new_tokens=7, temperature=0.6, top_k=9, return_logits=True, seed=0, **details
    )
    scores = model.score([(out.context_ids, out.token_ids) for out in outs], **details)
    for out, score in zip(outs, scores, strict=True):
        for field in ("token_logprobs", "top_logprobs", "top_ids", "token_entropies"):
            np.testing.assert_allclose(getattr(out, field), getattr(score, field), atol=1e-4)
        forward = reference_logits(checkpoint, [*out.context_ids, *out.token_ids])
        np.testing.assert_allclose(out.logits, forward[len(out.context_ids) - 1 : -1], atol=1e-4)


def test_a_finished_sequence_gives_its_place_to_the_next(model, checkpoint):
    prompts = [random_ids(30 + seed % 9, seed % 50) for seed in range(90)]
    budgets = [20 if index % 30 == 0 else 1 + index % 3 for index in range(90)]
    before = model.stats.tokens_computed + model.stats.tokens_cached
    outs = model.generate(prompts, max_new_tokens=budgets, eos_token_ids=[])
    assert [len(out.token_ids) for out in outs] == budgets
    assert_match_reference(checkpoint, outs[::6])
    prefixes = {tuple(prompt[:n]) for prompt in prompts for n in range(1, len(prompt))}
    after = model.stats.tokens_computed + model.stats.tokens_cached
    assert after - before == len(prefixes) + sum(budgets)


def test_the_longest_sequences_take_turns_in_a_full_pool(models, checkpoint):
    prompts = [random_ids(LIMIT - 4, seed) for seed in range(14)]
    assert_match_reference(checkpoint, models("xla").generate(prompts, max_new_tokens=4))


def test_a_seed_gives_the_same_samples_in_any_company(model):
    options = {"max_new_tokens": 8, "temperature": 1.0, "top_p": 0.9, "n": 3}
    alone = tokens(model.generate(PROMPTS[2:3], seed=5, **options))
    assert len(set(map(tuple, alone))) == 3
    assert tokens(model.generate(PROMPTS, seed=5, **options))[6:9] == alone
    twice = tokens(model.generate([PROMPTS[2]] * 2, seed=[6, 5], **options))
    assert twice[3:] == alone != twice[:3]


def test_without_a_seed_torch_decides(torch_model):
    def draw():
        return tokens(torch_model.generate([[9], [9]], temperature=1.0, max_new_tokens=8))

    torch.manual_seed(0)
    first, second = draw(), draw()
    torch.manual_seed(0)
    assert draw() == first != second
    assert first[0] != first[1]


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"),
    [(0, 1.0, 0), (4, 1.0, 0), (0, 0.7, 0), (5, 0.6, 0), (99, 1e-9, 0), (9, 0.95, 0.3)],
)
def test_samples_follow_transformers_distribution(top_k, top_p, min_p):
    logits, seen = torch.randn(1, 12, generator=torch.Generator().manual_seed(1)), [0, 1, 2, 3, 1]
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(1.5),
        transformers.TemperatureLogitsWarper(0.8),
        transformers.TopKLogitsWarper(top_k or 12),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    expected = (
        transformers.LogitsProcessorList(steps)(torch.tensor([seen]), logits.clone())
        .softmax(1)[0]
        .numpy()
    )
    options = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "repetition_penalty": 1.5}
    seeded = (
        SamplingParams(max_new_tokens=1, temperature=0.8, seed=seed, **options)
        for seed in range(4000)
    )
    drawn = [sample(logits[0].numpy(), params, np.array(seen), []) for params in seeded]
    shares = np.bincount(drawn, minlength=12) / len(drawn)
    assert not shares[expected == 0].any()
    np.testing.assert_allclose(shares, expected, atol=0.025)


def test_stop_strings_and_eos_ids_per_prompt(torch_model):
    letters = {
        token for token in range(3, VOCAB) if torch_model.tokenizer.decode([token]).isascii()
    }
    options = {"max_new_tokens": 40, "temperature": 1.0, "seed": 3}
    (free,) = torch_model.generate([[9]], eos_token_ids=[], **options)
    ids, decode = free.token_ids.tolist(), torch_model.tokenizer.decode
    assert (free.finish_reason, free.text) == ("length", decode(ids))
    at = next(i for i in range(3, 39) if {ids[i], ids[i + 1]} <= letters)
    stop = decode(ids[at : at + 2])  # it spans two tokens

    by_text, by_id = torch_model.generate(
        [[9], [9]], stop=[["never", stop], None], eos_token_ids=[[], [EOS, ids[2]]], **options
    )
    assert (by_text.finish_reason, by_text.text) == ("stop", decode(ids[:at]))
    assert (by_id.finish_reason, by_id.text) == ("stop", decode(ids[:2]))
    assert tokens([by_text, by_id]) == [ids[: at + 2], ids[:3]]


def test_a_long_prompt_keeps_its_end(torch_model):
    ids = random_ids(LIMIT)
    with pytest.warns(UserWarning, match="1 of 1"):
        (out,) = torch_model.generate([ids], max_new_tokens=6)
    assert out.truncated
    assert list(out.context_ids) == ids[6:]


def test_scoring_alone_compiles_nothing_for_decoding(checkpoint, tmp_path):
    with logitpack.load(checkpoint, backend="xla", buckets=[16], cache_dir=tmp_path) as model:
        at_load = model.stats.compilations
        model.score(branching_pairs())
        assert model.stats.compilations == at_load
        model.warm_up(generate=True)
        assert (warm := model.stats.compilations) > at_load
        model.generate([[9]], max_new_tokens=2)
        assert model.stats.compilations == warm


@pytest.mark.parametrize("wrap", [np.array, torch.tensor])
def test_options_may_be_arrays_of_any_rank(torch_model, wrap):
    (free,) = torch_model.generate([[9]], max_new_tokens=5, eos_token_ids=[])
    eos = free.token_ids[1].item()
    for given in (wrap(eos), wrap([eos]), wrap([[eos]]), [wrap(eos)], [wrap([eos])]):
        (out,) = torch_model.generate([[9]], max_new_tokens=wrap(5), eos_token_ids=given)
        assert out.token_ids.tolist() == free.token_ids[:2].tolist()


def test_too_many_samples_are_refused_at_once(torch_model):
    with pytest.raises(logitpack.InputError, match="n must be an integer, from 1 to 1000000"):
        torch_model.generate([[9]], n=10**9)
    with pytest.raises(logitpack.InputError, match="several calls"):
        torch_model.generate([[9]] * 11, n=10**6)


def test_generation_stops_at_the_tokenizers_eos_as_well_as_the_configs():
    source = tiny_model("gptj", eos_token_id=7)
    source.lm_head.bias.data[EOS] = 99
    model = logitpack.from_transformers(source, tiny_tokenizer(), device="cpu")
    (out,) = model.generate(["the"])
    assert (out.token_ids.tolist(), out.text, out.finish_reason) == ([EOS], "", "stop")
    assert model.info["eos_token_ids"] == [7, EOS]
