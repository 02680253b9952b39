"""A model file for `lighteval custom "NAME[,KEY=VALUE...]" FILE TASKS`.

That command passes on nothing but the name, so options travel in it. Prompts and tokens are those
of lighteval's transformers back end.
"""

import ast
import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import torch
from lighteval.metrics.normalizations import LogProbPMINorm
from lighteval.models.abstract_model import LightevalModel, ModelConfig
from lighteval.models.model_output import ModelResponse
from lighteval.tasks.prompt_manager import PromptManager
from lighteval.tasks.requests import Doc
from lighteval.utils.cache_management import SampleCache

import logitpack
from logitpack.api.lengths import room_beside
from logitpack.arguments import flag, integer, number, numbered
from logitpack.checkpoints.location import Hub
from logitpack.errors import Error, InputError
from logitpack.integrations.transformers import LogitpackModel as TransformersModel
from logitpack.integrations.transformers_arguments import (
    GENERATION_SETTINGS,
    LOAD_KEYWORDS,
    checkpoint_settings,
    decoder_length,
    generate_options,
    load_decoder,
    seeded,
    transformers_config,
    unsupported_settings,
)

T = TypeVar("T")
_LOADING = LOAD_KEYWORDS - {"add_bos", "pretrained"}
_GENERATING = {*GENERATION_SETTINGS, "max_new_tokens", "seed", "stop_tokens", "temperature"}
_PROMPTING = {"add_special_tokens", "override_chat_template", "system_prompt"}
_ALWAYS_TEXT = ("revision", "system_prompt", "token")


@dataclass(frozen=True)
class _Sample:
    prompt: list[int]
    max_new_tokens: int
    stops: list[str]
    seed: int
    truncated: bool  # The prompt lost its start.
    capped: bool  # max_length allows fewer new tokens than were asked for.

    def has_stop(self, text: str) -> bool:
        return any(stop in text for stop in self.stops)


class LogitpackModel(LightevalModel):  # type: ignore[misc]
    """A lighteval model whose options follow its name, as in `NAME,max_length=2048,seed=1`.

    The options are those of `logitpack.load` except `add_bos` and `pretrained`, transformers'
    generation settings, `temperature`, `seed`, `max_new_tokens`, `stop_tokens`,
    `add_special_tokens`, `override_chat_template` and `system_prompt`.
    """

    def __init__(self, config: ModelConfig) -> None:
        name, given = _parse(config.model_name)
        options = config.generation_parameters.model_dump(exclude_defaults=True) | given
        known = _LOADING | _GENERATING | _PROMPTING
        if unknown := options.keys() - known:
            raise InputError(f"there is no option {min(unknown)}; use {', '.join(sorted(known))}")
        self.config, self._options = config, options
        self._special = flag("add_special_tokens", options.get("add_special_tokens", True))
        asked = options.get("temperature", 0)
        self._temperature = number("temperature", asked, "of 0 or more", lambda value: value >= 0)
        # lighteval reads a named tokenizer at the model's revision.
        loading = self._chosen(_LOADING - {"token"})
        loading["tokenizer_revision"] = options.get("revision")
        self.model = load_decoder(name, Hub(options.get("token")), **loading)
        if self.tokenizer is None:
            raise InputError(f"{name} has no tokenizer; add ,tokenizer=NAME to its name")
        self.tokenizer.truncation_side = "left"
        self._their_length: int = options.get("max_length") or _lighteval_max_length(self.model)
        self._is_capped = self.model.max_length < self._their_length
        chat = options.get("override_chat_template", self.tokenizer.chat_template is not None)
        self._chat = flag("override_chat_template", chat)
        system_prompt = options.get("system_prompt", config.system_prompt)
        self._prompts = PromptManager(self._chat, self.tokenizer, system_prompt)
        # The pipeline needs a cache. We store no answers, as they would outlive new weights.
        self._cache = SampleCache(ModelConfig(model_name="logitpack", cache_dir=config.cache_dir))

    @property
    def tokenizer(self) -> Any:
        return self.model.tokenizer

    @property
    def add_special_tokens(self) -> bool:
        return self._special

    @property
    def max_length(self) -> int:
        return min(self.model.max_length, self._their_length)

    def cleanup(self) -> None:
        self.model.close()

    def loglikelihood(self, docs: list[Doc]) -> list[ModelResponse]:
        prompts = list(map(self._prompts.prepare_prompt, docs))
        pairs = [
            self._pairs(prompt, doc.choices) for prompt, doc in zip(prompts, docs, strict=True)
        ]
        for own, doc in zip(pairs, docs, strict=True):
            if doc.unconditioned_query is not None and self._uses_pmi(doc.task_name):
                own += self._pairs(doc.unconditioned_query, doc.choices)
        groups = _by_doc(self._score, docs, pairs)
        return [
            ModelResponse(
                input=prompt,
                input_tokens=self._whole_context(own[0][0], scores[0]),
                output_tokens=[score.token_ids.tolist() for score in scores[: len(doc.choices)]],
                argmax_logits_eq_gold=[score.is_greedy for score in scores[: len(doc.choices)]],
                logprobs=[score.logprob for score in scores],
            )
            for doc, prompt, own, scores in zip(docs, prompts, pairs, groups, strict=True)
        ]

    def loglikelihood_rolling(self, docs: list[Doc]) -> list[ModelResponse]:
        groups = _by_doc(self._score_documents, docs, [[doc.query] for doc in docs])
        return [
            ModelResponse(
                input=doc.query,
                input_tokens=score.context_ids.tolist(),
                output_tokens=[score.token_ids.tolist()],
                argmax_logits_eq_gold=[score.is_greedy],
                logprobs=[score.logprob],
            )
            for doc, (score,) in zip(docs, groups, strict=True)
        ]

    def greedy_until(self, docs: list[Doc]) -> list[ModelResponse]:
        prompts = list(map(self._prompts.prepare_prompt, docs))
        samples = list(map(self._samples, prompts, docs))
        return [
            ModelResponse(
                input=prompt,
                input_tokens=own[0].prompt,
                output_tokens=answers,
                text=[self._text(ids, own[0].stops) for ids in answers],
            )
            for prompt, own, answers in zip(
                prompts, samples, _by_doc(self._generate, docs, samples), strict=True
            )
        ]

    def _chosen(self, names: Set[str]) -> dict[str, Any]:
        return {name: value for name, value in self._options.items() if name in names}

    def _refuse_if_capped(self, are_cut: Sequence[bool]) -> None:
        """Only the user may choose a `max_length` below that of lighteval's own back end."""
        if self._is_capped and any(are_cut):
            raise InputError(
                f"it does not fit in max_length={self.max_length}, where lighteval's own back end "
                f"allows {self._their_length}; add ,max_length=N to the model's name, to allow "
                "more or to cut it there",
                are_cut.index(True),
            )

    def _report(self, are_cut: Sequence[bool], what: str) -> None:
        self._refuse_if_capped(are_cut)
        if count := sum(are_cut):
            warnings.warn(
                f"{count} of {len(are_cut)} requests {what} max_length={self.max_length}, "
                "as in lighteval's own back end",
                stacklevel=2,
            )

    def _score_documents(self, texts: list[str]) -> list[logitpack.Score]:
        self._refuse_if_capped([len(self.tok_encode(text)) > self.max_length for text in texts])
        return self.model.score_documents(texts)

    def _score(self, pairs: list[tuple[Any, Any]]) -> list[logitpack.Score]:
        if self.model.is_encoder_decoder:
            return self.model.score(pairs)
        # lighteval feeds a choice's last token too, so it keeps one token fewer than `score` can.
        kept = [context[-max(self.max_length - len(choice), 1) :] for context, choice in pairs]
        cut = [len(ids) < len(context) for ids, (context, _) in zip(kept, pairs, strict=True)]
        self._report(cut, "lost the start of their context, to fit")
        return self.model.score(zip(kept, (choice for _, choice in pairs), strict=True))

    def _whole_context(self, given: Any, score: logitpack.Score) -> list[int]:
        """lighteval reports a context as it was before truncation."""
        return given if given and isinstance(given, list) else score.context_ids.tolist()

    def _pairs(self, context: str, choices: list[str]) -> list[tuple[Any, Any]]:
        if self.model.is_encoder_decoder:  # lighteval would drop the EOS that an encoder expects.
            return [(context, choice) for choice in choices]
        return list(zip(*self.tok_encode_pair(context, choices, pairwise=True), strict=True))

    def _uses_pmi(self, task_name: str) -> bool:
        """Only PMI metrics want unconditioned scores. Others would take them for more choices."""
        if self._cache.registry is None:  # There is no pipeline, so the metrics are unknown.
            return True
        tasks = self._cache.registry.task_to_configs[task_name.rsplit("|", 1)[0]]
        return any(
            isinstance(setting, LogProbPMINorm)
            for task in tasks
            for metric in task.metrics
            for setting in getattr(metric.sample_level_fn, "__dict__", {}).values()
        )

    def _samples(self, prompt: str, doc: Doc) -> list[_Sample]:
        if doc.num_samples > 1 and not self._temperature:
            raise InputError(
                f"task {doc.task_name} wants {doc.num_samples} samples, which would all be the "
                "same; add ,temperature=T to the model's name"
            )
        ids = self.tok_encode(prompt)
        truncated = len(ids) > self.max_length
        if truncated:  # The tokenizer's own truncation keeps the special tokens.
            fit = {"truncation": True, "max_length": self.max_length}
            ids = self.tokenizer.encode(prompt, add_special_tokens=self._special, **fit)
        room = room_beside(self.model, len(ids), self.max_length)
        size = self._options.get("max_new_tokens", doc.generation_size)
        wanted = math.inf if size in (None, -1) else integer("max_new_tokens", size, 1)
        budget = int(min(wanted, max(room, 1)))
        given = self._options.get("stop_tokens") or []
        listed = [
            self.tokenizer.eos_token,
            *(given if isinstance(given, list | tuple) else [given]),
            *([] if self._chat else doc.stop_sequences or []),
        ]
        stops = [stop for stop in listed if stop]
        seed = self._options.get("seed")
        if seed is None:
            seed = int(torch.randint(2**62, ())) if self._temperature else 0
        seeds = range(integer("seed", seed, -(2**63)), seed + doc.num_samples)
        return [_Sample(ids, budget, stops, each, truncated, budget < wanted) for each in seeds]

    def _generate(self, samples: list[_Sample]) -> list[list[int]]:
        """The new tokens of each sample."""
        self._report([each.truncated for each in samples], "lost the start of their prompt, to fit")
        model = self.model
        settings = checkpoint_settings(model) | self._chosen(GENERATION_SETTINGS)
        lacks_setting = unsupported_settings(settings, do_sample=bool(self._temperature))
        found = {}
        for index, sample in enumerate(samples):
            # `Model.generate` needs a position for each new token, and a full prompt leaves none.
            if lacks_setting or room_beside(model, len(sample.prompt)) == 0:
                with numbered([index]):
                    found[index] = self._generate_in_transformers(sample, settings)
        if rest := [index for index in range(len(samples)) if index not in found]:
            with numbered(rest):
                outputs = self._generate_together([samples[index] for index in rest], settings)
            found.update(zip(rest, outputs, strict=True))
        answers = [found[index] for index in range(len(samples))]
        shortened = [
            sample.capped and not sample.has_stop(self.tokenizer.decode(ids))
            for sample, ids in zip(samples, answers, strict=True)
        ]
        self._report(shortened, "had their answer cut short by")
        return answers

    def _generate_together(
        self, samples: list[_Sample], settings: Mapping[str, Any]
    ) -> list[list[int]]:
        starts = [decoder_length(self.model, len(sample.prompt)) for sample in samples]
        rows = [generate_options(settings, self._temperature, start) for start in starts]
        options: dict[str, Any] = {name: [row[name] for row in rows] for name in rows[0]}
        eos = self.tokenizer.eos_token_id  # lighteval ignores the checkpoint's.
        outputs = self.model.generate(
            [sample.prompt for sample in samples],
            max_new_tokens=[sample.max_new_tokens for sample in samples],
            stop=[sample.stops for sample in samples],
            seed=[sample.seed for sample in samples],
            eos_token_ids=[] if eos is None else [eos],
            **options,
        )
        return [output.token_ids.tolist() for output in outputs]

    def _generate_in_transformers(self, sample: _Sample, settings: Mapping[str, Any]) -> list[int]:
        start = decoder_length(self.model, len(sample.prompt))
        prompt = torch.tensor([sample.prompt])

        def has_stop(ids: torch.Tensor, scores: Any, **ignored: Any) -> torch.Tensor:
            texts = self.tokenizer.batch_decode(ids[:, start:])
            return torch.tensor(list(map(sample.has_stop, texts)))

        with seeded(sample.seed):
            sequences = TransformersModel(self.model).generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=sample.max_new_tokens,
                do_sample=bool(self._temperature),
                temperature=float(self._temperature or 1),
                eos_token_id=self.tokenizer.eos_token_id,
                stopping_criteria=[has_stop],
                tokenizer=self.tokenizer,
                num_return_sequences=1,
                return_dict_in_generate=False,
                **{name: value for name, value in settings.items() if name in GENERATION_SETTINGS},
            )
        return list(sequences[0, start:].tolist())

    def _text(self, ids: list[int], stops: list[str]) -> str:
        text: str = self.tokenizer.decode(ids, skip_special_tokens=True)
        for stop in stops:
            text = text.split(stop)[0]
        return text


def _lighteval_max_length(model: logitpack.Model) -> int:
    """The length that lighteval's own back end takes from the config."""
    config = transformers_config(model.config).get_text_config()
    names = ("n_positions", "max_position_embeddings", "n_ctx")
    return int(next((getattr(config, name) for name in names if hasattr(config, name)), 2048))


def _parse(model_name: str) -> tuple[str, dict[str, Any]]:
    name, *settings = re.split(r",(?=\w+=)", model_name)
    options = {}
    for setting in settings:
        key, _, text = setting.partition("=")
        try:
            options[key] = text if key in _ALWAYS_TEXT else ast.literal_eval(text)
        except (SyntaxError, ValueError):
            options[key] = {"true": True, "false": False}.get(text, text)
    return name, options


def _by_doc(
    call: Callable[[list[Any]], list[T]], docs: Sequence[Doc], requests: Sequence[list[Any]]
) -> list[list[T]]:
    """Run all docs' requests as one call, so that they share packs."""
    owners = [doc for doc, own in zip(docs, requests, strict=True) for _ in own]
    try:
        results = iter(call([each for own in requests for each in own]) if owners else [])
    except Error as error:
        if error.request is None:
            raise
        doc = owners[error.request]
        raise type(error)(f"task {doc.task_name}, document {doc.id}: {error.reason}") from None
    return [list(islice(results, len(own))) for own in requests]
