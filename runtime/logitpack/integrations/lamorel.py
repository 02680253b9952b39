"""lamorel's `Caller`, in the agent's own process. See docs/migrating.md."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import StopStringCriteria

from logitpack.arguments import each_request, flag, integer, listed, numbered, one_of
from logitpack.backends.choice import choose
from logitpack.backends.hardware import BACKENDS
from logitpack.backends.sizing import DEFAULT_MAX_LENGTH
from logitpack.checkpoints.location import Hub
from logitpack.checkpoints.saved import SavedModel
from logitpack.errors import InputError
from logitpack.families import describe
from logitpack.integrations.transformers import LogitpackModel
from logitpack.integrations.transformers_arguments import (
    NO_GRADIENTS,
    depth,
    lacking,
    load_keywords,
    padded,
    refuse,
)
from logitpack.loading import load
from logitpack.model import Model
from logitpack.options import Name

# The names that a script for lamorel imports besides `Caller`.


class BaseModuleFunction(torch.nn.Module):
    """A head on the model. `Caller` sets `device` and `llm_config`, then calls `initialize`."""

    device: str
    llm_config: Any

    def initialize(self) -> None:
        raise NotImplementedError

    def forward(
        self, forward_outputs: Any, minibatch: Any, tokenized_contexts: Any, **kwargs: Any
    ) -> torch.Tensor:
        """A tensor with one row for each row of the minibatch."""
        raise NotImplementedError


class BaseUpdater:
    """A script may define one, but `Caller` refuses it."""


class BaseModelInitializer:
    """A script may define one, but `Caller` refuses it."""


def lamorel_init() -> None:
    """There are no processes to connect."""


# Reads `lamorel_args`, which may be an OmegaConf node, a dict or a namespace.


# A compiled encoder runs at its full length for every call, so it gets a smaller default.
_COMPILED_MAX_LENGTH = 2048


@dataclass(frozen=True)
class Settings:
    model_path: str
    is_encoder_decoder: bool
    pre_encode_inputs: bool
    minibatch_size: int
    seed: int
    load_options: dict[str, Any]

    @classmethod
    def read(cls, config: Any, load_options: Mapping[str, Any]) -> "Settings":
        def setting(name: str, default: Any = None) -> Any:
            return _find(config, f"llm_args.{name}", default)

        if setting("model_path") is None:
            raise InputError("the config has no llm_args.model_path; pass its lamorel_args part")
        several = _find(config, "distributed_setup_args.n_rl_processes", 1) != 1
        refuse({"n_rl_processes above 1": several}, "batch all the environments in one process")

        own = {"pretrained": setting("pretrained", True), "load_in_4bit": setting("load_in_4bit")}
        options = load_keywords({**own, **load_options})
        backend, _ = choose(options.get("backend", "auto"), options.get("device"))
        if not BACKENDS[backend].compiles and not setting("parallelism.use_gpu", True):
            options.setdefault("device", "cpu")
        if options.get("max_length") is None:
            options["max_length"] = _max_length(setting("model_path"), options, backend)
        return cls(
            setting("model_path"),
            one_of("model_type", setting("model_type"), ["causal", "seq2seq"]) == "seq2seq",
            flag("pre_encode_inputs", setting("pre_encode_inputs", False)),
            integer("minibatch_size", setting("minibatch_size", 64), 1),
            integer("seed", setting("seed", 42), 0),
            options,
        )


def _max_length(name: str, options: Mapping[str, Any], backend: str) -> int | None:
    """lamorel never cuts a context, and T5 or Bloom can read more than their configs state."""
    hub = Hub(options.get("token"))
    saved = SavedModel(name, options.get("revision"), hub, options.get("gguf_file"))
    architecture = describe(saved.config).architecture
    longer = _COMPILED_MAX_LENGTH if BACKENDS[backend].compiles else DEFAULT_MAX_LENGTH
    return longer if architecture.stretches and architecture.max_positions < longer else None


def _find(node: Any, path: str, default: Any) -> Any:
    for key in path.split("."):
        node = node.get(key) if isinstance(node, Mapping) else getattr(node, key, None)
    return default if node is None else node


# `Caller.generate`: transformers' options in, lamorel's dicts out.


def generate(
    model: LogitpackModel, contexts: list[list[int]], as_logprobs: bool, options: dict[str, Any]
) -> list[list[dict[str, Any]]]:
    def setting(name: str) -> Any:
        configs = options.get("generation_config"), model.generation_config
        values = (getattr(config, name, None) for config in configs)
        return options.get(name, next((value for value in values if value is not None), None))

    # The output does not show where a custom criterion ended a row and its padding began.
    refuse({"stopping_criteria": options.get("stopping_criteria")}, "use stop_strings")
    runtime, tokenizer = model.runtime, model.runtime.tokenizer
    ids, mask = padded(contexts, "right" if runtime.is_encoder_decoder else "left")
    has_beams = (setting("num_beams") or 1) > 1
    ours = {"tokenizer": tokenizer, "return_dict_in_generate": True, "output_scores": has_beams}
    output = model.generate(ids, attention_mask=mask, **options | ours)

    start = 1 if runtime.is_encoder_decoder else ids.shape[1]
    stops = setting("stop_strings") and StopStringCriteria(tokenizer, setting("stop_strings"))
    ends = np.isin(output.sequences.numpy(), setting("eos_token_id"))
    for column in range(start, ends.shape[1] if stops else 0):
        ends[:, column] |= stops(output.sequences[:, : column + 1], None).numpy()
    ends[:, -1] = True
    lengths = ends[:, start:].argmax(1) + 1
    drawn = [row[start:][:length] for row, length in zip(output.sequences, lengths, strict=True)]

    each = len(drawn) // len(contexts)
    scores = runtime.score([(contexts[row // each], tokens) for row, tokens in enumerate(drawn)])
    kind, convert = ("logprob", np.asarray) if as_logprobs else ("probability", np.exp)
    results = [
        {
            "text": tokenizer.decode(tokens, skip_special_tokens=True),
            "tokens": tokens,
            f"text_{kind}": np.asarray(convert(score.logprob)),
            f"tokens_{kind}": convert(score.token_logprobs),
        }
        for tokens, score in zip(drawn, scores, strict=True)
    ]
    if has_beams:
        for result, beam_score in zip(results, output.sequences_scores.tolist(), strict=True):
            result["beam_score"] = beam_score
    return [results[first : first + each] for first in range(0, len(results), each)]


# What a head is given, laid out as lamorel does it and computed only if the head reads it.
#
# A head for a causal model finds the last token of the context in column 0 if inputs are
# pre-encoded, and otherwise in column `len(tokenized_contexts[0]["input_ids"])`. lamorel gets there
# by cutting that token off the contexts. We keep it, and put one more column of padding on the
# left:
#
#     tokenized_contexts    . a b        c d e
#     input_ids           . . a b X Y  . c d e Z .      pre-encoded:  b X Y  e Z .


Pair = tuple[list[int], list[int]]  # the ids of a context and of one of its candidates


@dataclass(frozen=True)
class Minibatch:
    model: Model
    pairs: Sequence[Pair]
    context_width: int  # of the longest context in the whole call
    pre_encoded: bool
    depth: int

    def tokenized_contexts(self) -> list[dict[str, list[int]]]:
        rows = zip(*(part.tolist() for part in self._contexts()), strict=True)
        return [{"input_ids": ids, "attention_mask": mask} for ids, mask in rows]

    def inputs(self) -> dict[str, Any]:
        contexts, context_mask = self._contexts()
        inputs: dict[str, Any] = {"output_hidden_states": True}
        if self.model.is_encoder_decoder:
            ids, mask = padded(self._decoder_ids(), "right")
            inputs |= {"decoder_input_ids": ids, "decoder_attention_mask": mask}
            return inputs | {"input_ids": contexts, "attention_mask": context_mask}
        candidates, candidate_mask = padded([candidate for _, candidate in self.pairs], "right")
        column = torch.zeros(len(self.pairs), 1, dtype=torch.long)
        ids = torch.cat([column, contexts, candidates], 1)
        return inputs | {
            "input_ids": ids[:, self.context_width :] if self.pre_encoded else ids,
            "attention_mask": torch.cat([column, context_mask, candidate_mask], 1),
        }

    def outputs(self) -> "Outputs":
        key = "decoder_hidden_states" if self.model.is_encoder_decoder else "hidden_states"
        layers = Layers(lambda layers: self._read(self.model.hidden_states, layers), self.depth)
        return Outputs(
            {"logits": cache(lambda: self._read(self.model.logits)), key: lambda: layers}
        )

    def _contexts(self) -> tuple[Tensor, Tensor]:
        side = "right" if self.model.is_encoder_decoder else "left"
        return padded([context for context, _ in self.pairs], side, self.context_width)

    def _decoder_ids(self) -> list[list[int]]:
        start = self.model.config.get("decoder_start_token_id") or 0
        return [[start, *candidate] for _, candidate in self.pairs]

    def _read(self, call: Callable[..., Any], layers: range | None = None) -> Any:
        """[rows, length, width] with zeros at padding, and an axis before length for `layers`."""
        options = {} if layers is None else {"layers": layers}
        inputs = self.inputs()
        if self.model.is_encoder_decoder:
            options |= {key: inputs[key] for key in ("attention_mask", "decoder_input_ids")}
            return call(inputs["input_ids"], **options)
        if not self.pre_encoded:
            return call(inputs["input_ids"], attention_mask=inputs["attention_mask"], **options)
        # One request for each wanted position. They share all their work, and the rest is not read.
        counts = [len(candidate) + 1 for _, candidate in self.pairs]
        prefixes = [a + b[:stop] for a, b in self.pairs for stop in range(len(b) + 1)]
        with numbered([row for row, count in enumerate(counts) for _ in range(count)]):
            found = torch.stack(call(prefixes, positions="last", **options))
        rows = pad_sequence(list(found.split(counts)), batch_first=True)
        return rows if layers is None else rows.transpose(1, 2)


class Outputs(Mapping[str, Any]):
    """Read by key or by attribute, like an output of transformers."""

    def __init__(self, readers: Mapping[str, Callable[[], Any]]) -> None:
        self._readers = readers

    def __getitem__(self, key: str) -> Any:
        if key not in self._readers:
            raise lacking(f"forward_outputs[{key!r}]", f"a head can read {' and '.join(self)}")
        return self._readers[key]()

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or key not in self:
            raise AttributeError(f"logitpack gives a head no {key} in forward_outputs")
        return self[key]

    def __contains__(self, key: object) -> bool:
        return key in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


class Layers(Sequence[Tensor]):
    """The hidden states. Most heads want only the last, and the others cost more on a chip."""

    def __init__(self, read: Callable[[range], Tensor], depth: int) -> None:
        self._read, self._depth = cache(read), depth

    def __getitem__(self, index: Any) -> Any:
        layer = range(len(self))[index]
        if isinstance(layer, range):
            return tuple(self[each] for each in layer)
        if layer == self._depth:
            return self._read(range(layer, layer + 1))[:, 0]
        return self._read(range(self._depth))[:, layer]

    def __len__(self) -> int:
        return self._depth + 1

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """`torch.stack` and its like want a real tuple."""

        def plain(value: Any) -> Any:
            return value[:] if isinstance(value, cls) else value

        return function(*map(plain, args), **{k: plain(v) for k, v in (kwargs or {}).items()})


# The object that an agent calls.


SCORE = "__score"


class Caller:
    """Takes `lamorel_args`, and then the keywords of `logitpack.load`.

    As in lamorel, contexts and candidates are tokenised apart, with no special tokens.
    """

    def __init__(
        self,
        config: Any,
        custom_updater: Any = None,
        custom_module_functions: Mapping[str, Any] | None = None,
        custom_model_initializer: Any = None,
        **load_options: Any,
    ) -> None:
        refuse({"custom_updater": custom_updater}, NO_GRADIENTS)
        remedy = "pass adapter= for LoRA, or call update_weights"
        refuse({"custom_model_initializer": custom_model_initializer}, remedy)
        heads = custom_module_functions or {}
        if not isinstance(heads, Mapping) or not all(
            hasattr(h, "initialize") for h in heads.values()
        ):
            raise InputError("custom_module_functions must be a dict of BaseModuleFunction objects")
        self._heads = dict(heads)
        if SCORE in self._heads:
            raise InputError(f"{SCORE} is the key of the built-in score; give your head another")
        self._settings = settings = Settings.read(config, load_options)
        self._seeds = torch.Generator().manual_seed(settings.seed)
        with torch.random.fork_rng(devices=[]):  # With `pretrained: false`, the seed draws weights.
            torch.default_generator.manual_seed(settings.seed)
            self.runtime = load(settings.model_path, **settings.load_options)
        try:
            self._check_model()
            self._model, self._depth = LogitpackModel(self.runtime), depth(self.runtime)
            with self._own_randomness():
                for head in self._heads.values():
                    head.device, head.llm_config = "cpu", self._model.config.get_text_config()
                    head.initialize()
        except BaseException:
            self.close()
            raise

    def score(
        self,
        contexts: Sequence[str],
        candidates: Sequence[Sequence[str]],
        additional_module_function_keys: Sequence[str] = (),
        **options: Any,
    ) -> list[Any]:
        """For each context, the summed log-probability of each candidate.

        With more keys, that is a dict in which the scores are under "__score".
        """
        keys = listed("additional_module_function_keys", additional_module_function_keys)
        results = self.custom_module_fns([SCORE, *keys], contexts, candidates, **options)
        return results if keys else [result[SCORE] for result in results]

    def custom_module_fns(
        self,
        module_function_keys: Sequence[str],
        contexts: Sequence[str],
        candidates: Sequence[Sequence[str]] | None = None,
        require_grad: bool = False,
        minibatch_size: int | None = None,
        **head_options: Any,
    ) -> list[dict[str, Tensor]]:
        """For each context and key, a tensor with a row for each candidate."""
        refuse({"require_grad": require_grad}, NO_GRADIENTS)
        keys = listed("module_function_keys", module_function_keys)
        if unknown := [key for key in keys if key not in [SCORE, *self._heads]]:
            raise InputError(f"{unknown[0]!r} is not in custom_module_functions: {[*self._heads]}")
        size = self._settings.minibatch_size if minibatch_size is None else minibatch_size
        size = integer("minibatch_size", size, 1)
        groups = self._pairs(contexts, candidates, must_have_some=SCORE in keys)
        if not groups:
            return []
        pairs = [pair for group in groups for pair in group]
        owners = [index for index, group in enumerate(groups) for _ in group]
        heads = {key: self._heads[key] for key in keys if key != SCORE}
        columns = self._run_heads(heads, pairs, owners, size, head_options) if heads else {}
        if SCORE in keys:
            columns[SCORE] = self._scores(pairs, owners)
        split = {key: columns[key].split(list(map(len, groups))) for key in keys}
        return [{key: split[key][index] for key in keys} for index in range(len(groups))]

    def generate(
        self, contexts: Sequence[str], return_logprobs: bool = False, **options: Any
    ) -> list[list[dict[str, Any]]]:
        """For each context, a dict for each sequence. The options are those of transformers.

        Probabilities are the model's own, before any sampling option.
        """
        ids = self._contexts(contexts)
        with self._own_randomness():
            return generate(self._model, ids, return_logprobs, options) if ids else []

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(NO_GRADIENTS)

    def update_weights(
        self,
        state_dict: Mapping[str, Tensor] | Name,
        revision: str | None = None,
        *,
        lora_config: Any = None,
    ) -> None:
        """`Model.update_weights`. The heads are your own objects, and can be changed in place."""
        self.runtime.update_weights(state_dict, revision, lora_config=lora_config)

    def close(self) -> None:
        self.runtime.close()

    def _check_model(self) -> None:
        path = self._settings.model_path
        if self.runtime.is_encoder_decoder != self._settings.is_encoder_decoder:
            kind = "seq2seq" if self.runtime.is_encoder_decoder else "causal"
            raise InputError(f"{path} is a {kind} model; set model_type to {kind}")
        if self.runtime.tokenizer is None:
            raise InputError(f"{path} has no tokenizer; pass tokenizer=")

    def _tokenized(self, name: str, given: Any) -> list[list[int]]:
        texts = listed(name, given)
        if strays := [text for text in texts if not isinstance(text, str)]:
            raise InputError(f"{name} must hold strings, not {strays[0]!r:.60}")
        try:
            "".join(texts).encode()
        except UnicodeEncodeError:
            raise InputError(f"{name} hold half of a surrogate pair; mend the text") from None
        options = {"add_special_tokens": False, "verbose": False}
        return list(self.runtime.tokenizer(texts, **options)["input_ids"]) if texts else []

    def _contexts(self, contexts: Any) -> list[list[int]]:
        ids = self._tokenized("contexts", contexts)
        if not all(ids):
            raise InputError("the context has no tokens; give it at least one", ids.index([]))
        return ids

    def _pairs(self, contexts: Any, candidates: Any, must_have_some: bool) -> list[list[Pair]]:
        def paired(given: tuple[list[int], Any]) -> list[Pair]:
            own = self._tokenized("its candidates", given[1])
            if not own and must_have_some:
                raise InputError("it has no candidates to score; give it at least one")
            self._check_length(len(given[0]), max(map(len, own), default=0))
            return [(given[0], candidate) for candidate in own or [[]]]

        ids = self._contexts(contexts)
        lists = listed("candidates", [] if candidates is None else candidates) or [[]] * len(ids)
        if len(lists) != len(ids):
            raise InputError(
                f"there are {len(ids)} contexts but {len(lists)} lists of candidates; give one each"
            )
        return each_request(paired, zip(ids, lists, strict=True))

    def _check_length(self, context: int, candidate: int) -> None:
        """`Model.score` would drop the start of a long context, which lamorel never does."""
        limit, has_encoder = self.runtime.max_length, self.runtime.is_encoder_decoder
        needed = max(context, candidate) if has_encoder else context + candidate - 1
        if needed > limit:
            raise InputError(
                f"a context of {context} tokens and a candidate of {candidate} exceed "
                f"max_length={limit}; shorten the context, or give Caller max_length={needed}"
            )

    def _scores(self, pairs: list[Pair], owners: list[int]) -> Tensor:
        rows = [row for row, (_, candidate) in enumerate(pairs) if candidate]
        with numbered([owners[row] for row in rows]):
            scores = self.runtime.score([pairs[row] for row in rows])
        logprobs = torch.zeros(len(pairs))  # An empty candidate has probability 1.
        logprobs[rows] = torch.tensor([score.logprob for score in scores])
        return logprobs

    @torch.no_grad()
    def _run_heads(
        self,
        heads: Mapping[str, Any],
        pairs: list[Pair],
        owners: list[int],
        size: int,
        options: Mapping[str, Any],
    ) -> dict[str, Tensor]:
        layout = max(len(context) for context, _ in pairs), self._settings.pre_encode_inputs
        parts: dict[str, list[Tensor]] = {key: [] for key in heads}
        for first in range(0, len(pairs), size):
            batch = Minibatch(self.runtime, pairs[first : first + size], *layout, self._depth)
            outputs, count = batch.outputs(), len(batch.pairs)
            given = {"minibatch": batch.inputs(), "tokenized_contexts": batch.tokenized_contexts()}
            for key, head in heads.items():
                with numbered(owners[first:]):
                    rows = head(outputs, **given, **options)
                if not isinstance(rows, Tensor) or rows.shape[:1] != (count,):
                    raise InputError(f"the head {key!r} must return a tensor with {count} rows")
                parts[key].append(rows)
        return {key: torch.cat(rows) for key, rows in parts.items()}

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """Keep the agent's random state as it was, as lamorel's separate model process does."""
        with torch.random.fork_rng(devices=[]):
            seed = int(torch.randint(2**62, (), generator=self._seeds))
            torch.default_generator.manual_seed(seed)
            yield


# lamorel's `Caller`, in the agent's own process. See docs/migrating.md.


__all__ = ["BaseModelInitializer", "BaseModuleFunction", "BaseUpdater", "Caller", "lamorel_init"]
