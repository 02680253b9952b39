"""The sampling options against transformers and OpenAI's formula, and their one declaration."""

import inspect
import math
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import typer
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor

import logitpack
from logitpack import InputError
from logitpack.cli import build_app
from logitpack.options import LOAD_OPTIONS, SAMPLING_OPTIONS, LoadOptions, SamplingParams
from tests.support.configs import EOS, VOCAB
from tests.support.models import reference_logits

PROMPT = [5, 6, 7]


@pytest.mark.parametrize("others", [0, 200])  # A bias on many tokens is held in another form.
def test_penalties_and_bias_follow_openai_s_formula(model, checkpoint, others):
    bias = {token: token / 100 for token in range(20, 20 + others)}
    bias |= {5: 20.0, 9: 19.5, 11: 19.0, EOS: -math.inf}
    new = []
    for _ in range(12):
        counts = torch.bincount(torch.tensor(new, dtype=torch.long), minlength=VOCAB)
        scores = reference_logits(checkpoint, PROMPT + new)[-1] - counts * 0.7 - (counts > 0) * 2
        scores[list(bias)] += torch.tensor(list(bias.values()))
        new.append(int(scores.argmax()))
    options = {"presence_penalty": 2, "frequency_penalty": 0.7, "max_new_tokens": 12}
    as_json = {str(token): value for token, value in bias.items()}
    outs = model.generate([PROMPT] * 3, logit_bias=[bias, as_json, None], **options)
    assert [out.token_ids.tolist() == new for out in outs] == [True, True, False]
    chunks = model.stream(PROMPT, logit_bias=bias, **options)
    assert [chunk.token_ids.item() for chunk in chunks] == new


def test_min_p_keeps_the_tokens_that_transformers_keeps(model, checkpoint):
    scores = MinPLogitsWarper(0.25)(None, reference_logits(checkpoint, PROMPT)[-1:] / 1.2)
    outs = model.generate([PROMPT], n=600, max_new_tokens=1, temperature=1.2, min_p=0.25, seed=0)
    assert {out.token_ids.item() for out in outs} == set(
        scores[0].isfinite().nonzero()[:, 0].tolist()
    )


@pytest.mark.parametrize("penalty", [1e-100, 1e100])
@pytest.mark.parametrize("temperature", [0, 1e-320, 1e-3])
def test_the_most_extreme_repetition_penalties_give_the_right_token(
    model, checkpoint, penalty, temperature
):
    prompt = list(range(5, 60))
    logits = reference_logits(checkpoint, prompt)[-1:].double()
    best = RepetitionPenaltyLogitsProcessor(penalty)(torch.tensor([prompt]), logits).argmax()
    options = {"repetition_penalty": penalty, "temperature": temperature, "max_new_tokens": 1}
    assert model.generate([prompt], seed=0, **options)[0].token_ids.item() == best


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("repetition_penalty", 1e-320),
        ("repetition_penalty", 1e308),
        ("presence_penalty", 1e308),
        ("frequency_penalty", math.nan),
        ("min_p", 1.5),
        ("logit_bias", {VOCAB: 1}),
        ("logit_bias", {-1: 1}),
        ("logit_bias", {2**70: 1}),
        ("logit_bias", {"the": 1}),
        ("logit_bias", {1.5: 1}),
        ("logit_bias", {(5, 6): 1}),
        ("logit_bias", {5: "1"}),
        ("logit_bias", {5: math.inf}),
        ("logit_bias", {5: math.nan}),
        ("logit_bias", 5),
        ("skip_special_tokens", 1),
    ],
)
def test_a_bad_value_is_refused_by_name(torch_model, name, value):
    with pytest.raises(InputError, match=name):
        torch_model.generate([PROMPT], **{name: value})


def test_a_bias_that_bans_every_token_fails_only_its_own_call(model):
    stream = model.stream(PROMPT, max_new_tokens=9, eos_token_ids=[])
    next(stream)
    with pytest.raises(logitpack.Error, match="no token to choose"):
        model.generate([PROMPT], logit_bias=dict.fromkeys(range(VOCAB), -math.inf))
    assert len(list(stream)) == 8


def test_an_unknown_keyword_is_a_type_error(torch_model, checkpoint):
    for name in ("typical_p", "substream"):
        with pytest.raises(TypeError, match=name):
            torch_model.generate([PROMPT], **{name: 1})
    with pytest.raises(TypeError, match="max_len"):
        logitpack.load(checkpoint, max_len=9)


def test_signatures_and_flags_have_every_option(torch_model):
    def flags(command):
        return {each.name for each in typer.main.get_command(build_app()).commands[command].params}

    for method in (torch_model.generate, torch_model.stream, torch_model.stream_batch):
        assert SAMPLING_OPTIONS.keys() <= inspect.signature(method).parameters.keys()
    assert LOAD_OPTIONS.keys() <= inspect.signature(logitpack.load).parameters.keys()
    for options, names in ((LoadOptions, LOAD_OPTIONS), (SamplingParams, SAMPLING_OPTIONS)):
        assert re.findall(r"^\s+(\w+): ", options.__doc__, re.MULTILINE) == list(names)
    flagged = {name for name, about in (LOAD_OPTIONS | SAMPLING_OPTIONS).items() if about.help}
    assert flagged <= flags("generate")


def test_a_new_sampling_option_reaches_the_sampler_even_when_greedy(monkeypatch):
    @dataclass(frozen=True, kw_only=True, eq=False)
    class WithNewOption(SamplingParams):
        new: int = 0

    monkeypatch.setitem(SAMPLING_OPTIONS, "new", SAMPLING_OPTIONS["min_new_tokens"])
    assert WithNewOption(top_k=5, seed=1, temperature=0).takes_argmax(0)
    assert not WithNewOption(new=2).takes_argmax(0)


def test_only_the_model_knows_its_private_parts():
    root = Path(logitpack.__file__).parent
    reach = re.compile(r"(?<!self)\._(frontend|client)\b")
    assert [path.name for path in root.rglob("*.py") if reach.search(path.read_text())] == [
        "model.py"
    ]
