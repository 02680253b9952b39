"""Greedy search and sampling on logitpack's decoder, in place of transformers' loop.

transformers has by now turned the options into logits processors and stopping criteria.
"""

from collections import deque
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import torch
from torch import Tensor
from transformers.generation import logits_process, stopping_criteria, utils

from logitpack.integrations.transformers_arguments import decoder_start
from logitpack.model import Model
from logitpack.results import GenerationChunk

_NATIVE_CRITERIA = (stopping_criteria.MaxLengthCriteria, stopping_criteria.EosTokenCriteria)

# The processors that logitpack's decoder has, in its order: (their attribute, our option).
_NATIVE = {
    logits_process.RepetitionPenaltyLogitsProcessor: ("penalty", "repetition_penalty"),
    logits_process.MinLengthLogitsProcessor: ("min_length", "min_length"),
    logits_process.MinNewTokensLengthLogitsProcessor: ("min_new_tokens", "min_new_tokens"),
    logits_process.TemperatureLogitsWarper: ("temperature", "temperature"),
    logits_process.TopKLogitsWarper: ("top_k", "top_k"),
    logits_process.TopPLogitsWarper: ("top_p", "top_p"),
    logits_process.MinPLogitsWarper: ("min_p", "min_p"),
}


@dataclass(frozen=True)
class Decoder:
    """The decoding loop of one call of `generate`."""

    model: Model
    ids: Tensor  # [batch, length] fed to the decoder
    prompts: list[list[int]]  # without padding; what the encoder reads, if there is one
    processors: Any
    criteria: Any
    config: Any

    def missing_feature(self) -> str | None:
        """What logitpack's decoder cannot do, if anything."""
        later = iter(_NATIVE)  # Each `in` advances it, so the order is checked too.
        for processor in self.processors:
            if type(processor) not in later or not self._is_plain(processor):
                return type(processor).__name__
        if self.model.is_encoder_decoder and (
            self._start > 1 or (self.ids != decoder_start(self.model)).any()
        ):
            return "a prompt for the decoder"
        has_own_criteria = any(type(each) not in _NATIVE_CRITERIA for each in self.criteria)
        if has_own_criteria and self._wants("scores"):
            return "stopping criteria together with output_scores"
        return None

    def run(self, streamer: Any) -> Any:
        sequences = self.ids
        done = torch.zeros(len(sequences), dtype=torch.bool)
        logits: dict[tuple[int, int], Tensor] = {}  # by (column, row)
        keeps_logits = self._wants("logits") or self._wants("scores")
        pad = self.config.pad_token_id
        if pad is None:
            pad = next(iter(self._eos_ids), 0)
        stream = self.model.stream_batch(
            self.prompts, return_logits=keeps_logits, **self._options()
        )
        # transformers' criteria and streamers want a column at a time, but rows may run ahead.
        ahead = [deque[GenerationChunk]() for _ in self.prompts]
        with stream:
            chunks = iter(stream)
            while live := (~done).nonzero()[:, 0].tolist():
                tokens = torch.full((len(done),), pad)
                for row in live:
                    while not ahead[row]:
                        chunk = next(chunks)
                        ahead[chunk.index].append(chunk)
                    chunk = ahead[row].popleft()
                    tokens[row] = chunk.token_ids.item()
                    if chunk.logits is not None:
                        logits[sequences.shape[1], row] = torch.from_numpy(chunk.logits[0])
                sequences = torch.cat([sequences, tokens[:, None].to(sequences.device)], 1)
                if streamer is not None:
                    streamer.put(tokens)
                done |= self.criteria(sequences, None).cpu()
                done |= torch.isin(tokens, torch.tensor(self._eos_ids, dtype=torch.long))
                done |= sequences.shape[1] >= self.config.max_length
                for row in live:
                    if done[row]:
                        stream.abort(row)
        if streamer is not None:
            streamer.end()
        if not self.config.return_dict_in_generate:
            return sequences
        return self._output(sequences, self._steps(sequences, logits) if keeps_logits else ())

    @property
    def _start(self) -> int:
        return self.ids.shape[1]

    @cached_property
    def _eos_ids(self) -> list[int]:
        given = self.config.eos_token_id
        ids = [] if given is None else torch.as_tensor(given).flatten().tolist()
        return [each for each in ids if 0 <= each < self.model.vocab_size]

    def _wants(self, field: str) -> bool:
        return bool(self.config.return_dict_in_generate and getattr(self.config, f"output_{field}"))

    def _is_plain(self, processor: Any) -> bool:
        """False if a caller built it with settings that no GenerationConfig gives."""
        settings = vars(processor)
        ignored = settings.get("prompt_ignore_length")  # A tensor here counts the padding.
        return bool(
            settings.get("min_tokens_to_keep", 1) == 1
            and settings.get("filter_value", -torch.inf) == -torch.inf
            and settings.get("prompt_length_to_skip", self._start) == self._start
            and torch.as_tensor(settings.get("eos_token_id", self._eos_ids)).flatten().tolist()
            == self._eos_ids
            and (isinstance(ignored, Tensor) or not ignored)
        )

    def _options(self) -> dict[str, Any]:
        """The options as `Model.generate` names them."""
        options = {}
        for processor in self.processors:
            attribute, option = _NATIVE[type(processor)]
            options[option] = getattr(processor, attribute)
        least = max(options.pop("min_length", 0), options.pop("min_new_tokens", 0) + self._start)
        return options | {
            "temperature": options.get("temperature", 1.0) if self.config.do_sample else 0.0,
            "max_new_tokens": self.config.max_length - self._start,
            "min_new_tokens": max(least - self._start, 0),
            "eos_token_ids": self._eos_ids,
        }

    def _steps(self, sequences: Tensor, logits: dict[tuple[int, int], Tensor]) -> list[Tensor]:
        """[batch, vocabulary] for each step. As in transformers, finished rows read padding."""
        columns, rows = range(self._start, sequences.shape[1]), range(len(sequences))
        missing = [place for place in product(columns, rows) if place not in logits]
        if self.model.is_encoder_decoder:
            fed = [self.prompts[row] for _, row in missing]
            decoded = [sequences[row, :column].tolist() for column, row in missing]
        else:
            fed = [
                self.prompts[row] + sequences[row, self._start : at].tolist() for at, row in missing
            ]
            decoded = None
        found = self.model.logits(fed, positions="last", decoder_input_ids=decoded)
        logits = logits | dict(zip(missing, found, strict=True))
        steps = (torch.stack([logits[column, row] for row in rows]) for column in columns)
        return [step.to(sequences.device) for step in steps]

    def _output(self, sequences: Any, steps: Any) -> Any:
        fields: dict[str, Any] = {"logits": tuple(steps)} if self._wants("logits") else {}
        if self._wants("scores"):
            fields["scores"] = tuple(
                self.processors(sequences[:, :column], logits.clone())
                for column, logits in enumerate(steps, self._start)
            )
        if self.model.is_encoder_decoder:
            return utils.GenerateEncoderDecoderOutput(sequences=sequences, **fields)
        return utils.GenerateDecoderOnlyOutput(sequences=sequences, **fields)
