import numpy as np
import pytest

import logitpack
from tests.serving.support import SCORING, serve_thread
from tests.support.configs import LIMIT, VOCAB
from tests.support.models import (
    BOS,
    EOS,
    reference_distributions,
    reference_logits,
    reference_logprobs,
    tiny_checkpoint,
    tiny_model,
    tiny_tokenizer,
)


def random_ids(length):
    return np.random.default_rng(length).integers(3, VOCAB, length).tolist()


@pytest.mark.parametrize("length", [1, 3, 65, LIMIT - 1, LIMIT, LIMIT + 1])
def test_echo_has_every_prompt_token_and_one_more(server, folder, length):
    ids = random_ids(length)
    (choice,) = server.choices(prompt=[ids], **SCORING)
    found = choice["logprobs"]
    assert {len(each) for each in found.values()} == {length + 1}
    assert found["token_logprobs"][0] is found["top_logprobs"][0] is None
    if length > 1:
        expected = reference_logprobs(folder, ids[:1], ids[1:])
        assert found["token_logprobs"][1:-1] == pytest.approx(expected, abs=1e-4)
    best_next = reference_logits(folder, ids[-LIMIT:])[-1].log_softmax(-1).max().item()
    assert found["token_logprobs"][-1] == pytest.approx(best_next, abs=1e-4)
    assert choice["truncated"] == (length > LIMIT)


def test_scoring_feeds_each_token_once(server):
    before = server.metric("tokens_computed_total")
    server.choices(prompt=[[250, 6, 7, 8], [250, 6, 7, 9]], **SCORING)
    assert server.metric("tokens_computed_total") - before == 5
    cached = server.metric("tokens_cached_total")
    server.choices(prompt=[250, 6, 7, 9, 4], **SCORING)  # The 9 must now predict another token.
    assert server.metric("tokens_computed_total") - before == 5 + 2
    assert server.metric("tokens_cached_total") - cached == 3


def test_the_token_read_from_scores_is_the_one_that_decoding_gives(server):
    prompts = [random_ids(length) for length in range(1, 20)]
    stop = server.choices(prompt=prompts, max_tokens=1, temperature=0)[3]["text"]
    quick = server.choices(prompt=prompts, stop=stop, **SCORING)
    decoded = server.choices(prompt=prompts, stop=stop, **SCORING | {"temperature": 1e-9})
    assert quick[3]["finish_reason"] == "stop"
    for one, other in zip(quick, decoded, strict=True):
        assert (one["text"], one["finish_reason"]) == (other["text"], other["finish_reason"])
        for field in ("tokens", "text_offset", "token_logprobs"):
            assert one["logprobs"][field] == pytest.approx(other["logprobs"][field], abs=1e-4)


def test_the_trailing_entry_stays_when_it_is_eos():
    source = tiny_model("llama")
    best = int(reference_logits(source, [5, 6, 7])[-1].argmax())
    source.lm_head.weight.data[EOS] = 2 * source.lm_head.weight.data[best]
    with (
        logitpack.from_transformers(source, tiny_tokenizer()) as model,
        serve_thread(model) as client,
    ):
        for temperature in (0, 1e-9):
            (choice,) = client.choices(prompt=[5, 6, 7], **SCORING | {"temperature": temperature})
            assert choice["logprobs"]["tokens"][3:] == ["</s>"]
            assert choice["finish_reason"] == "stop"
            assert choice["text"] == model.tokenizer.decode([5, 6, 7])


def test_sampling_options_never_reach_the_prompt_s_scores(server):
    (plain,) = server.choices(prompt="the cat sat", **SCORING)
    options = {"top_k": 1, "temperature": 0.5, "top_p": 0.1, "repetition_penalty": 2}
    (sampled,) = server.choices(prompt="the cat sat", **SCORING | options)
    assert sampled["logprobs"]["token_logprobs"][:-1] == pytest.approx(
        plain["logprobs"]["token_logprobs"][:-1], abs=1e-5
    )


def test_greedy_tokens_equal_the_top_entry_exactly(server, model):
    (out,) = model.generate([[5, 6]], max_new_tokens=20, eos_token_ids=[])
    (choice,) = server.choices(prompt=[5, 6, *out.token_ids.tolist()], **SCORING)
    found = choice["logprobs"]
    assert found["token_logprobs"][2:] == [max(top.values()) for top in found["top_logprobs"][2:]]


@pytest.mark.parametrize("count", [0, 5, 20])
def test_top_logprobs_are_the_best_and_the_token_itself(server, folder, count):
    ids = random_ids(12)
    (choice,) = server.choices(prompt=ids, echo=True, logprobs=count, max_tokens=0)
    rows = reference_distributions(folder, ids[:1], ids[1:])
    for top, row, token in zip(choice["logprobs"]["top_logprobs"][1:], rows, ids[1:], strict=True):
        wanted = list(dict.fromkeys([*row.topk(count).indices.tolist(), token]))
        assert list(top.values()) == pytest.approx(row[wanted].tolist(), abs=1e-4)


def test_text_gets_one_bos_and_ids_get_none(server, model):
    ids = model.tokenizer("the cat", add_special_tokens=False).input_ids
    prompts = ["the cat", "<s>the cat", ids, ""]
    choices = server.choices(prompt=prompts, echo=True, logprobs=0, max_tokens=0)
    assert [each["logprobs"]["tokens"].count("<s>") for each in choices] == [1, 1, 0, 1]
    assert [each["text"] for each in choices] == ["the cat", "<s>the cat", "the cat", ""]
    assert server.ask("/tokenize", {"prompt": "the cat"})[1]["tokens"] == [BOS, *ids]


def test_generation_equals_that_in_process(server, model):
    prompts = ["the cat", "hello world", "dogs bark"]
    options = {"temperature": 0.8, "top_p": 0.9, "top_k": 40, "repetition_penalty": 1.2, "seed": 7}
    stop = model.generate(prompts, max_new_tokens=12, **options)[1].text[-3:]
    outs = model.generate(prompts, max_new_tokens=12, stop=stop, **options)
    choices = server.choices(prompt=prompts, max_tokens=12, stop=[stop, ""], logprobs=1, **options)
    assert outs[1].finish_reason == "stop"
    for choice, out in zip(choices, outs, strict=True):
        assert (choice["text"], choice["finish_reason"]) == (out.text, out.finish_reason)
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(out.token_logprobs, abs=1e-4)


def test_samples_differ_come_in_prompt_order_and_repeat_with_a_seed(server):
    def texts(seed):
        choices = server.choices(prompt=["the", "dog"], n=3, seed=seed, echo=True)
        assert [each["index"] for each in choices] == list(range(6))
        return [each["text"] for each in choices]

    assert [text[:3] for text in texts(1)] == ["the"] * 3 + ["dog"] * 3
    assert texts(1) == texts(1)
    assert len({*texts(1), *texts(2), *texts(None), *texts(None)}) == 24


@pytest.mark.parametrize(
    ("length", "max_tokens", "truncated"),
    [(LIMIT - 4, 4, False), (LIMIT - 3, 4, True), (LIMIT - 2, 4, None), (LIMIT + 2, 0, None)],
)
def test_a_prompt_that_does_not_fit_is_flagged_or_refused(server, length, max_tokens, truncated):
    before = server.metric("calls_total")
    body = {"prompt": [[5], random_ids(length)], "max_tokens": max_tokens}
    status, reply = server.ask("/v1/completions", body)
    if truncated is None:
        assert status == 400
        assert f"prompt 1 has {length} tokens" in reply["error"]["message"]
        assert reply["error"]["param"] == "prompt"
        assert server.metric("calls_total") == before
    else:
        assert [choice["truncated"] for choice in reply["choices"]] == [False, truncated]


def test_a_model_without_a_tokenizer_works_on_ids():
    with logitpack.load(tiny_checkpoint("gpt2", None)) as model, serve_thread(model) as client:
        (choice,) = client.choices(prompt=[5, 6], **SCORING)
        assert choice["logprobs"]["tokens"][:2] == ["token_id:5", "token_id:6"]
        assert choice["logprobs"]["token_logprobs"][1] == pytest.approx(
            model.score([([5], [6])])[0].logprob, abs=1e-5
        )
        for path in ("/v1/completions", "/tokenize"):
            status, reply = client.ask(path, {"prompt": "text"})
            assert status == 400
            assert "no tokenizer" in reply["error"]["message"]


def test_a_model_with_an_encoder_generates_and_refuses_to_score():
    with logitpack.load(tiny_checkpoint("t5")) as model, serve_thread(model) as client:
        (out,) = model.generate(["the cat"], max_new_tokens=16)
        (choice,) = client.choices(prompt="the cat", temperature=0, logprobs=1)
        assert choice["text"] == out.text
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(out.token_logprobs, abs=1e-4)
        for path, body in [("/v1/completions", SCORING), ("/score_sequence", {}), ("/embed", {})]:
            status, reply = client.ask(path, body | {"prompt": "the cat"})
            assert status == 400
            assert "without an encoder" in str(reply)
