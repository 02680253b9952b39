"""lamorel's `Caller` and the names that go with it. The model runs in the agent's own process."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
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
    decoder_length,
    decoder_start,
    lacking,
    load_keywords,
    num_layers,
    padded,
    refuse,
    refuse_encoder,
    seeded,
)
from logitpack.loading import load
from logitpack.model import Model
from logitpack.options import Name

__all__ = ["BaseModelInitializer", "BaseModuleFunction", "BaseUpdater", "Caller", "lamorel_init"]

_SCORE = "__score"
# A compiled encoder runs at its full length for every call, so it gets a smaller default.
_COMPILED_MAX_LENGTH = 2048

_Pair = tuple[list[int], list[int]]  # the ids of a context and of one of its candidates


class BaseModuleFunction(torch.nn.Module):
    """The base of a custom head on the model, such as a value head. Heads run on the CPU.

    `Caller` sets `device` and `llm_config`, and then calls `initialize`.
    """

    device: str
    llm_config: Any

    def initialize(self) -> None:
        """Create the head's layers."""
        raise NotImplementedError

    def forward(
        self, forward_outputs: Any, minibatch: Any, tokenized_contexts: Any, **kwargs: Any
    ) -> torch.Tensor:
        """Return a tensor with one row for each row of the minibatch.

        `forward_outputs` has `logits` and `hidden_states`, or `decoder_hidden_states` for T5. Each
        costs a run of the model, and is computed only if it is read. As in lamorel, the context's
        last token is in column 0 for T5 or with `pre_encode_inputs`, and otherwise in column
        `len(tokenized_contexts[0]["input_ids"])`.
        """
        raise NotImplementedError


class BaseUpdater:
    """A script may define one, but `Caller` refuses it."""


class BaseModelInitializer:
    """A script may define one, but `Caller` refuses it."""


def lamorel_init() -> None:
    """Do nothing, since there are no processes to connect."""


class Caller:
    """Scores and generates for an agent, in place of lamorel's `Caller`.

    `config` is lamorel's `lamorel_args`. From its `llm_args`, these are read: `model_type`,
    `model_path`, `pretrained`, `minibatch_size`, `pre_encode_inputs`, `seed`, `load_in_4bit` and
    `parallelism.use_gpu`. With `pretrained: false` the weights are random, and `seed` decides them.
    `custom_module_functions` maps names to `BaseModuleFunction` heads. Other keywords go to
    `logitpack.load`, and `runtime` is the model that it returns.

    As in lamorel, contexts and candidates are tokenised apart, with no special tokens, and a
    context is never cut. One that does not fit in `max_length` is refused. For T5 and Bloom, which
    can read more than their configs say, its default is 8,192 in PyTorch and 2,048 on the back
    ends that compile. A compiled encoder always runs at its full length, so lower `max_length` if
    your contexts are short.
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
        self._heads = _checked_heads(custom_module_functions or {})
        llm_args = _find(config, "llm_args")
        if (path := _find(llm_args, "model_path")) is None:
            raise InputError("the config has no llm_args.model_path; pass its lamorel_args part")
        if _find(config, "distributed_setup_args.n_rl_processes", 1) != 1:
            raise lacking("n_rl_processes above 1", "batch all the environments in one process")
        options = _load_options(llm_args, load_options)
        model_type = one_of("model_type", _find(llm_args, "model_type"), ["causal", "seq2seq"])
        pre_encodes = _find(llm_args, "pre_encode_inputs", default=False)
        self._pre_encodes = flag("pre_encode_inputs", pre_encodes)
        self._minibatch_size = integer("minibatch_size", _find(llm_args, "minibatch_size", 64), 1)
        seed = integer("seed", _find(llm_args, "seed", 42), 0)
        self._seeds = torch.Generator().manual_seed(seed)
        with seeded(seed):  # With `pretrained: false`, the seed draws the weights.
            self.runtime = load(path, **options)
        try:
            refuse_encoder(self.runtime)
            actual = "seq2seq" if self.runtime.is_encoder_decoder else "causal"
            if actual != model_type:
                raise InputError(f"{path} is a {actual} model; set model_type to {actual}")
            if self.runtime.tokenizer is None:
                raise InputError(f"{path} has no tokenizer; pass tokenizer=")
            self._model = LogitpackModel(self.runtime)
            self._depth = num_layers(self.runtime)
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
        """For each context, a tensor with the summed log-probability of each of its candidates.

        With the keys of some heads, each context gets a dict, with the scores under `"__score"`.
        """
        keys = listed("additional_module_function_keys", additional_module_function_keys)
        results = self.custom_module_fns([_SCORE, *keys], contexts, candidates, **options)
        return results if keys else [result[_SCORE] for result in results]

    def custom_module_fns(
        self,
        module_function_keys: Sequence[str],
        contexts: Sequence[str],
        candidates: Sequence[Sequence[str]] | None = None,
        require_grad: bool = False,
        minibatch_size: int | None = None,
        **head_options: Any,
    ) -> list[dict[str, Tensor]]:
        """Run the named heads. Each context gets a dict of tensors, with a row per candidate."""
        refuse({"require_grad": require_grad}, NO_GRADIENTS)
        keys = listed("module_function_keys", module_function_keys)
        if unknown := [key for key in keys if key not in [_SCORE, *self._heads]]:
            raise InputError(f"{unknown[0]!r} is not in custom_module_functions: {[*self._heads]}")
        size = self._minibatch_size if minibatch_size is None else minibatch_size
        size = integer("minibatch_size", size, 1)
        groups = self._pairs(contexts, candidates, must_have_some=_SCORE in keys)
        if not groups:
            return []
        pairs = [pair for group in groups for pair in group]
        owners = [index for index, group in enumerate(groups) for _ in group]
        heads = {key: self._heads[key] for key in keys if key != _SCORE}
        columns = self._run_heads(heads, pairs, owners, size, head_options) if heads else {}
        if _SCORE in keys:
            columns[_SCORE] = self._scores(pairs, owners)
        split = {key: columns[key].split(list(map(len, groups))) for key in keys}
        return [{key: split[key][index] for key in keys} for index in range(len(groups))]

    def generate(
        self, contexts: Sequence[str], return_logprobs: bool = False, **options: Any
    ) -> list[list[dict[str, Any]]]:
        """For each context, a dict for each generated sequence.

        It has `text`, `tokens`, `text_probability` and `tokens_probability`; with `return_logprobs`
        the last two end in `_logprob`. They are the model's own, before any sampling option.
        The options are those of transformers' `generate`, except `stopping_criteria`.
        """
        ids = self._contexts(contexts)
        with self._own_randomness():
            return _generate(self._model, ids, return_logprobs, options) if ids else []

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        """This is refused, because there are no gradients. Use `update_weights`."""
        raise InputError(NO_GRADIENTS)

    def update_weights(
        self,
        state_dict: Mapping[str, Tensor] | Name,
        revision: str | None = None,
        *,
        lora_config: Any = None,
    ) -> None:
        """Swap in new weights, as `Model.update_weights` does. Heads can be changed in place."""
        self.runtime.update_weights(state_dict, revision, lora_config=lora_config)

    def close(self) -> None:
        """Free the device."""
        self.runtime.close()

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

    def _pairs(self, contexts: Any, candidates: Any, must_have_some: bool) -> list[list[_Pair]]:
        def paired(given: tuple[list[int], Any]) -> list[_Pair]:
            context, texts = given
            own = self._tokenized("its candidates", texts)
            if not own and must_have_some:
                raise InputError("it has no candidates to score; give it at least one")
            self._check_length(len(context), max(map(len, own), default=0))
            return [(context, candidate) for candidate in own or [[]]]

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

    def _scores(self, pairs: list[_Pair], owners: list[int]) -> Tensor:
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
        pairs: list[_Pair],
        owners: list[int],
        size: int,
        options: Mapping[str, Any],
    ) -> dict[str, Tensor]:
        width = max(len(context) for context, _ in pairs)
        parts: dict[str, list[Tensor]] = {key: [] for key in heads}
        for first in range(0, len(pairs), size):
            own = pairs[first : first + size]
            batch = _Minibatch(self.runtime, own, width, self._pre_encodes, self._depth)
            outputs = batch.outputs()
            given = {"minibatch": batch.inputs(), "tokenized_contexts": batch.tokenized_contexts()}
            for key, head in heads.items():
                with numbered(owners[first:]):
                    rows = head(outputs, **given, **options)
                if not isinstance(rows, Tensor) or rows.shape[:1] != (len(own),):
                    raise InputError(f"the head {key!r} must return a tensor with {len(own)} rows")
                parts[key].append(rows)
        return {key: torch.cat(rows) for key, rows in parts.items()}

    def _own_randomness(self) -> AbstractContextManager[None]:
        """Keep the agent's random state as it was, as lamorel's separate model process does."""
        return seeded(int(torch.randint(2**62, (), generator=self._seeds)))


def _checked_heads(heads: Any) -> dict[str, Any]:
    if not isinstance(heads, Mapping) or not all(hasattr(h, "initialize") for h in heads.values()):
        raise InputError("custom_module_functions must be a dict of BaseModuleFunction objects")
    if _SCORE in heads:
        raise InputError(f"{_SCORE} is the key of the built-in score; give your head another")
    return dict(heads)


def _find(node: Any, path: str, default: Any = None) -> Any:
    """A setting of `lamorel_args`, which may be an OmegaConf node, a dict or a namespace."""
    for key in path.split("."):
        node = node.get(key) if isinstance(node, Mapping) else getattr(node, key, None)
    return default if node is None else node


def _load_options(llm_args: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    own = {
        "pretrained": _find(llm_args, "pretrained", default=True),
        "load_in_4bit": _find(llm_args, "load_in_4bit"),
    }
    options = load_keywords({**own, **given})
    backend, _ = choose(options.get("backend", "auto"), options.get("device"))
    compiles = BACKENDS[backend].compiles
    if not compiles and not _find(llm_args, "parallelism.use_gpu", default=True):
        options.setdefault("device", "cpu")
    if options.get("max_length") is None:
        # lamorel never cuts a context, and T5 or Bloom can read more than their configs state.
        name, hub = _find(llm_args, "model_path"), Hub(options.get("token"))
        saved = SavedModel(name, options.get("revision"), hub, options.get("gguf_file"))
        architecture = describe(saved.config).architecture
        longer = _COMPILED_MAX_LENGTH if compiles else DEFAULT_MAX_LENGTH
        if architecture.stretches and architecture.max_positions < longer:
            options["max_length"] = longer
    return options


def _generate(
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

    start = decoder_length(runtime, ids.shape[1])
    ends = np.isin(output.sequences.numpy(), setting("eos_token_id"))
    if stop_strings := setting("stop_strings"):
        has_stop: Any = StopStringCriteria(tokenizer, stop_strings)
        for column in range(start, ends.shape[1]):
            ends[:, column] |= has_stop(output.sequences[:, : column + 1], None).numpy()
    ends[:, -1] = True
    lengths = ends[:, start:].argmax(1) + 1
    drawn = [row[start:][:length] for row, length in zip(output.sequences, lengths, strict=True)]

    n = len(drawn) // len(contexts)
    scores = runtime.score([(contexts[row // n], tokens) for row, tokens in enumerate(drawn)])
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
    return [results[first : first + n] for first in range(0, len(results), n)]


@dataclass(frozen=True)
class _Minibatch:
    """What a head is given, laid out as lamorel does it and computed only if the head reads it.

    A head for a causal model finds the last token of the context in column 0 if inputs are
    pre-encoded, and otherwise in column `len(tokenized_contexts[0]["input_ids"])`. lamorel gets
    there by cutting that token off the contexts. We keep it, and pad one more column on the left:

        tokenized_contexts    . a b        c d e
        input_ids           . . a b X Y  . c d e Z .      pre-encoded:  b X Y  e Z .
    """

    model: Model
    pairs: Sequence[_Pair]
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
            start = decoder_start(self.model)
            ids, mask = padded([[start, *candidate] for _, candidate in self.pairs], "right")
            inputs |= {"decoder_input_ids": ids, "decoder_attention_mask": mask}
            return inputs | {"input_ids": contexts, "attention_mask": context_mask}
        candidates, candidate_mask = padded([candidate for _, candidate in self.pairs], "right")
        column = torch.zeros(len(self.pairs), 1, dtype=torch.long)
        ids = torch.cat([column, contexts, candidates], 1)
        return inputs | {
            "input_ids": ids[:, self.context_width :] if self.pre_encoded else ids,
            "attention_mask": torch.cat([column, context_mask, candidate_mask], 1),
        }

    def outputs(self) -> "_Outputs":
        key = "decoder_hidden_states" if self.model.is_encoder_decoder else "hidden_states"
        layers = _HiddenStates(
            lambda layers: self._read(self.model.hidden_states, layers), self.depth
        )
        return _Outputs(
            {"logits": cache(lambda: self._read(self.model.logits)), key: lambda: layers}
        )

    def _contexts(self) -> tuple[Tensor, Tensor]:
        side = "right" if self.model.is_encoder_decoder else "left"
        return padded([context for context, _ in self.pairs], side, self.context_width)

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
        prefixes = [
            context + candidate[:stop]
            for context, candidate in self.pairs
            for stop in range(len(candidate) + 1)
        ]
        with numbered([row for row, count in enumerate(counts) for _ in range(count)]):
            found = torch.stack(call(prefixes, positions="last", **options))
        rows = pad_sequence(list(found.split(counts)), batch_first=True)
        return rows if layers is None else rows.transpose(1, 2)


class _Outputs(Mapping[str, Any]):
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


class _HiddenStates(Sequence[Tensor]):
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
