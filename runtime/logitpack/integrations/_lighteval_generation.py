"""Generates a document's answers as lighteval's transformers back end does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from logitpack.arguments import numbered
from logitpack.integrations._generation_config import SETTINGS, generate_options, unsupported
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
    model: Model, settings: Mapping[str, Any], temperature: float, samples: Sequence[Sample]
) -> list[list[int]]:
    """The new tokens of each sample."""
    lacks_setting = bool(unsupported(settings, bool(temperature)))
    answers = {}
    for index, sample in enumerate(samples):
        # `Model.generate` needs a position for each new token, and a full prompt leaves none.
        is_full = not model.is_encoder_decoder and len(sample.prompt) == model.max_length
        if lacks_setting or is_full:
            with numbered([index]):
                answers[index] = _transformers_generate(model, settings, temperature, sample)
    if indices := [index for index in range(len(samples)) if index not in answers]:
        rest, eos = [samples[index] for index in indices], model.tokenizer.eos_token_id
        options = [generate_options(settings, temperature, _start(model, each)) for each in rest]
        columns: dict[str, Any] = {name: [each[name] for each in options] for name in options[0]}
        with numbered(indices):
            outs = model.generate(
                [sample.prompt for sample in rest],
                max_new_tokens=[sample.max_new_tokens for sample in rest],
                stop=[sample.stops for sample in rest],
                seed=[sample.seed for sample in rest],
                eos_token_ids=[] if eos is None else [eos],  # lighteval ignores the checkpoint's.
                **columns,
            )
        answers |= {i: out.token_ids.tolist() for i, out in zip(indices, outs, strict=True)}
    return [answers[index] for index in range(len(samples))]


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
