"""Generates a document's answers as lighteval's transformers back end does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from logitpack.integrations._adapting import naming
from logitpack.integrations._generation_config import SETTINGS, generate_options, unsupported
from logitpack.integrations._growing import GrowingModel
from logitpack.integrations.transformers import LogitpackModel
from logitpack.model import Model


@dataclass(frozen=True)
class Sample:
    prompt: list[int]
    max_new_tokens: int
    stops: list[str]
    seed: int
    truncated: bool  # The prompt lost its start.
    capped: bool  # max_length allows fewer new tokens than were asked for.

    def has_stop(self, text: str) -> bool:
        return any(stop in text for stop in self.stops)


def generate(
    growing: GrowingModel,
    limit: int,
    settings: Mapping[str, Any],
    temperature: float,
    samples: Sequence[Sample],
) -> list[list[int]]:
    """The new tokens of each sample.

    Most answers end long before their budget, so each is first tried at the present `max_length`.
    The model grows, up to `limit`, only for those that this cuts short.
    """
    model, answers = growing.model, dict[int, list[int]]()
    if model.max_length < limit and not unsupported(settings, bool(temperature)):
        tries = {
            index: replace(sample, max_new_tokens=min(sample.max_new_tokens, room))
            for index, sample in enumerate(samples)
            if (room := model.max_length - len(sample.prompt)) > 0
        }
        for index, ids in _generate(model, settings, temperature, tries).items():
            sample = samples[index]
            if len(ids) == sample.max_new_tokens or sample.has_stop(model.tokenizer.decode(ids)):
                answers[index] = ids
    rest = {index: sample for index, sample in enumerate(samples) if index not in answers}
    longest = max((len(each.prompt) + each.max_new_tokens for each in rest.values()), default=0)
    answers |= _generate(growing.reserve(longest, limit), settings, temperature, rest)
    return [answers[index] for index in range(len(samples))]


def _generate(
    model: Model, settings: Mapping[str, Any], temperature: float, samples: Mapping[int, Sample]
) -> dict[int, list[int]]:
    lacks_setting = bool(unsupported(settings, bool(temperature)))
    answers = {}
    for index, sample in samples.items():
        # `Model.generate` needs a position for each new token, and a full prompt leaves none.
        is_full = not model.is_encoder_decoder and len(sample.prompt) == model.max_length
        if lacks_setting or is_full:
            with naming([index]):
                answers[index] = _transformers_generate(model, settings, temperature, sample)
    indices = [index for index in samples if index not in answers]
    if not indices:
        return answers
    rest, eos = [samples[index] for index in indices], model.tokenizer.eos_token_id
    options = [generate_options(settings, temperature, _start(model, each)) for each in rest]
    columns: dict[str, Any] = {name: [each[name] for each in options] for name in options[0]}
    with naming(indices):
        outs = model.generate(
            [sample.prompt for sample in rest],
            max_new_tokens=[sample.max_new_tokens for sample in rest],
            stop=[sample.stops for sample in rest],
            seed=[sample.seed for sample in rest],
            eos_token_ids=[] if eos is None else [eos],  # lighteval ignores the checkpoint's.
            **columns,
        )
    return answers | {i: out.token_ids.tolist() for i, out in zip(indices, outs, strict=True)}


def _start(model: Model, sample: Sample) -> int:
    """How many tokens the decoder has before the first new one."""
    return 1 if model.is_encoder_decoder else len(sample.prompt)


def _transformers_generate(
    model: Model, settings: Mapping[str, Any], temperature: float, sample: Sample
) -> list[int]:
    def has_stop(ids: torch.Tensor, scores: Any, **ignored: Any) -> torch.Tensor:
        texts = model.tokenizer.batch_decode(ids[:, start:])
        return torch.tensor(list(map(sample.has_stop, texts)))

    start, prompt = _start(model, sample), torch.tensor([sample.prompt])
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(sample.seed)
        sequences = LogitpackModel(model).generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=sample.max_new_tokens,
            do_sample=bool(temperature),
            temperature=float(temperature or 1),
            eos_token_id=model.tokenizer.eos_token_id,
            stopping_criteria=[has_stop],
            tokenizer=model.tokenizer,
            num_return_sequences=1,
            return_dict_in_generate=False,
            **{name: value for name, value in settings.items() if name in SETTINGS},
        )
    return list(sequences[0, start:].tolist())
