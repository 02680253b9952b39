"""The sampling options, against transformers' logits and OpenAI's definitions."""

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper

import logitpack
from logitpack.serving.replies import TokenText
from tests.serving.support import SCORING, serve_thread
from tests.support.configs import VOCAB
from tests.support.models import EOS, reference_logits, tiny_model, tiny_tokenizer

PROMPT = [5, 6, 7]


@pytest.mark.parametrize(("presence", "frequency"), [(0, 0), (2, 0), (0, 0.7), (-1, 0.5)])
def test_penalties_and_bias_follow_openai_s_formula(server, model, folder, presence, frequency):
    bias, new = {5: 20.0, 9: 19.5, 11: 19.0, EOS: -100.0}, []
    for _ in range(12):
        counts = torch.bincount(torch.tensor(new, dtype=torch.long), minlength=VOCAB)
        scores = reference_logits(folder, PROMPT + new)[-1]
        scores = scores - counts * frequency - (counts > 0) * presence
        scores[list(bias)] += torch.tensor(list(bias.values()))
        new.append(int(scores.argmax()))
    options = {"presence_penalty": presence, "frequency_penalty": frequency, "logit_bias": bias}
    (choice,) = server.choices(prompt=PROMPT, max_tokens=12, temperature=0, logprobs=0, **options)
    assert choice["logprobs"]["tokens"] == list(map(TokenText(model).name, new))


def test_a_bias_reaches_the_token_after_an_echo_but_not_its_logprob(server, model, folder):
    (choice,) = server.choices(prompt=PROMPT, logit_bias={"40": 100}, **SCORING)
    expected = reference_logits(folder, PROMPT)[-1].log_softmax(-1)[40].item()
    assert choice["logprobs"]["tokens"][-1] == TokenText(model).name(40)
    assert choice["logprobs"]["token_logprobs"][-1] == pytest.approx(expected, abs=1e-4)


def test_min_p_keeps_the_tokens_that_transformers_keeps(server, model, folder):
    scores = MinPLogitsWarper(0.25)(None, reference_logits(folder, PROMPT)[-1:] / 1.2)
    kept = set(map(TokenText(model).name, scores[0].isfinite().nonzero()[:, 0].tolist()))
    options = {"max_tokens": 1, "temperature": 1.2, "min_p": 0.25, "seed": 0, "logprobs": 0}
    choices = server.choices(prompt=PROMPT, n=600, **options)
    assert {each["logprobs"]["tokens"][0] for each in choices} == kept
    assert 1 < len(kept) < VOCAB / 4


def test_seeded_samples_are_those_in_process(server, model):
    outs = model.generate([PROMPT], n=3, seed=5, temperature=1, max_new_tokens=6)
    choices = server.choices(prompt=PROMPT, n=3, seed=5, max_tokens=6, skip_special_tokens=False)
    assert [each["text"] for each in choices] == [out.text for out in outs]


def test_a_banned_token_gets_a_number_that_json_can_hold():
    source = tiny_model("gptj")
    source.lm_head.bias.data[4:] = -np.inf
    with (
        logitpack.from_transformers(source, tiny_tokenizer()) as model,
        serve_thread(model) as client,
    ):
        (choice,) = client.choices(prompt=[3, 9], **SCORING | {"logprobs": 5})
        assert choice["logprobs"]["token_logprobs"][1] == -9999
        assert min(choice["logprobs"]["top_logprobs"][2].values()) == -9999
        assert client.choices("/score_sequence", prompt=[3, 9])[0]["logprob"] == -9999
        chat = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 5}
        (choice,) = client.choices("/v1/chat/completions", max_tokens=1, **chat)
        assert choice["logprobs"]["content"][0]["top_logprobs"][-1]["logprob"] == -9999
