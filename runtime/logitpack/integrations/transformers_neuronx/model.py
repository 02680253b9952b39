"""What every family's class has: loading, saving and the call."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor

from logitpack.arguments import each_request, numbered, one_of
from logitpack.backends.choice import check_target
from logitpack.backends.config import EngineConfig
from logitpack.backends.devices.neuron import hardware_to_compile_for
from logitpack.backends.hardware import CHIPS, Hardware
from logitpack.backends.sizing import degree_note
from logitpack.checkpoints.location import Hub
from logitpack.checkpoints.saved import SavedModel
from logitpack.errors import Error, InputError
from logitpack.families import describe
from logitpack.integrations.transformers_arguments import (
    describes_encoder,
    id_batch,
    integers,
    lacking,
    needs_decoder,
    padded,
    refuse,
    split_hub,
    transformers_config,
)
from logitpack.integrations.transformers_neuronx import artifacts
from logitpack.integrations.transformers_neuronx.config import (
    NeuronConfig,
    load_options,
    with_backend,
)
from logitpack.loading import load_from_hub, plan
from logitpack.model import Model
from logitpack.options import LoadOptions, Name

_log = logging.getLogger("logitpack")


class _Row(NamedTuple):
    slot: int  # which sequence of the cache
    cached: list[int]  # the token at each cache id, this call's included
    start: int  # the cache id of the first real token
    fed: int  # how many this call gave, without padding on the right

    @property
    def tokens(self) -> list[int]:
        return self.cached[self.start :]


class _History:
    """What `cache_ids` and `start_ids` say, as whole sequences.

    transformers-neuronx keeps keys and values between calls. Here each call gives the engine the
    whole sequence, and its prefix cache supplies the keys and values of the earlier tokens.
    """

    def __init__(self, config: NeuronConfig) -> None:
        self._config = config
        self._rows: dict[int, _Row] = {}

    def read(self, input_ids: Any, cache_ids: Any, start_ids: Any) -> list[_Row]:
        """The rows as they would be after this call. Nothing changes until `keep`."""
        ids = id_batch("input_ids", input_ids)
        batch, length = ids.shape
        places = torch.arange(length) if cache_ids is None else integers("cache_ids", cache_ids)
        if places.shape not in ((length,), (1, length), ids.shape):
            raise InputError(f"cache_ids must have shape [{length}] or [{batch}, {length}]")
        given = None if start_ids is None else integers("start_ids", start_ids).flatten().tolist()
        if given is not None and (len(given) != batch or min(given) < 0):
            raise InputError(f"start_ids must hold {batch} numbers of 0 or more, one for each row")

        slots = list(range(batch))
        starts = given or [None] * batch
        if self._config.padding_side == "right":
            starts = [0] * batch
        if shared := self._config.continuous_batching:
            slots = given or slots
            if len(set(slots)) < batch or max(slots) >= shared.max_num_seqs:
                raise InputError(
                    "with continuous batching, start_ids must name a different sequence for each "
                    f"row, from 0 to {shared.max_num_seqs - 1}, not {slots}"
                )
        rows = zip(slots, ids.tolist(), places.expand_as(ids).tolist(), starts, strict=True)
        return each_request(lambda row: self._extended(*row), rows)

    def keep(self, rows: list[_Row]) -> None:
        self._rows |= {row.slot: row for row in rows}

    def clear(self) -> None:
        self._rows.clear()

    def reorder(self, sources: Any) -> None:
        order = integers("reorder_ids", sources).flatten().tolist()
        if not self._rows.keys() >= set(order):
            raise InputError(f"reorder_ids must name rows that have been fed, not {order}")
        self.keep([self._rows[old]._replace(slot=new) for new, old in enumerate(order)])

    def _extended(self, slot: int, ids: list[int], places: list[int], start: int | None) -> _Row:
        first = places[0]
        # On the right, the largest cache id marks the last real token.
        fed = places.index(max(places)) + 1 if self._config.padding_side == "right" else len(ids)
        if first < 0 or places[:fed] != list(range(first, first + fed)):
            raise InputError(f"its cache_ids must rise by one from 0 or more, not {places!r:.60}")
        before = self._rows.get(slot) if first else None
        cached = before.cached if before else []
        if first > len(cached):
            raise InputError(
                f"its cache_ids start at {first}, but only {len(cached)} tokens have been fed; "
                "feed those before it first"
            )
        if start is None:
            start = before.start if before else 0
        return _Row(slot, cached[:first] + ids[:fed], start, fed)


def read_config(name: Name, options: Mapping[str, Any], hub: Hub) -> Any:
    contents = SavedModel(name, options.get("revision"), hub, options.get("gguf_file")).config
    if describe(contents).architecture.encoder is not None:
        raise lacking("models with an encoder in these classes", "use logitpack.load")
    return transformers_config(contents).get_text_config()


class NeuronModelBase(torch.nn.Module):
    def __init__(
        self, name: Name, *, neuron_config: NeuronConfig | None = None, **options: Any
    ) -> None:
        super().__init__()
        self.neuron_config = neuron_config or NeuronConfig()
        if not isinstance(self.neuron_config, NeuronConfig):
            raise InputError(f"neuron_config must be the NeuronConfig of {__package__}")
        self._hub, options = split_hub(name, options)
        self.config = read_config(name, options, self._hub)
        if describes_encoder(self.config):
            raise needs_decoder(name)
        if self.neuron_config.quant:
            options.setdefault("quantization", "int8")
        self._name, self._options = name, load_options(self.config, **options)
        self._from_folder: dict[str, Any] = {}  # the options that `load` adds
        self._compiled_for: Hardware | None = None  # None stands for this host.
        self._history = _History(self.neuron_config)
        self._runtime: Model | None = None
        self.config.batch_size = options.get("batch_size", 1)
        self.config.amp = options.get("amp", "f32")
        self.config.tp_degree = options.get("tp_degree", "auto")
        self.config.n_positions = self._options["max_length"]

    @classmethod
    def from_pretrained(cls, pretrained_model_path: Name, **options: Any) -> Self:
        """Make a model from a hub id or a folder. Only its config.json is read now.

        This takes the options of `logitpack.load`, `local_files_only`, `neuron_config`, and these:

        - `n_positions` sets `max_length`. The default is 2,048, or the model's limit if less.
        - `amp` sets `dtype`: `"f32"`, which is the default, `"bf16"` or `"f16"`.
        - `context_length_estimate` and `batch_size` choose the graphs, and affect only speed.
        - The smaller of `unroll` and `context_unroll` sets `layers_per_graph`.
        - `prompt_batch_size`, `reorder_cache` and `init_n_active_tokens` are ignored.
        """
        return cls(pretrained_model_path, **options)

    @property
    def runtime(self) -> Model:
        """The logitpack model underneath, for `score` and the rest."""
        if self._runtime is None:
            raise Error("this model is not loaded yet; call to_neuron() first")
        return self._runtime

    def to_neuron(self) -> None:
        """Compile what the cache lacks, and load the weights."""
        if self._runtime is None:
            self._options = with_backend(self._options | self._from_folder)
            self._runtime = load_from_hub(self._name, self._hub, **self._options)
            self._compiled_for = None
            self.config.tp_degree = self._options["tp_degree"] = self._runtime.info["tp_degree"]

    def cpu_compile(self, target: str | None = None) -> None:
        """Compile with no chip, ready for `save`.

        `target` is `"inf2"` or `"trn1"`. By default it is the host's chip, or inf2 if it has none.
        Without a chip, the default `tp_degree` is that for the largest instance, so pass
        `tp_degree` to `from_pretrained` if yours has fewer cores.
        """
        self._compiled_for = None
        if target is not None:
            chip = CHIPS[one_of("target", target, list(CHIPS))]
            self._compiled_for = hardware_to_compile_for(chip)
        if self._options.get("backend", "auto") == "auto":
            self._options["backend"] = "neuron"
        options = self._options | self._from_folder
        engine_config = self._plan(options)
        if engine_config.capabilities.on_neuron_cores:
            check_target(engine_config.chip)
        if note := degree_note(engine_config, LoadOptions(**with_backend(options))):
            _log.warning(note)
        artifacts.build(engine_config, options.get("cache_dir"))

    def save(self, directory: Name, sharded_weights: bool = False) -> None:
        """Write the compiled graphs to a folder, including those that generate, but no weights.

        The `torch` back end compiles nothing, so there this writes only `logitpack.json`.
        """
        refuse({"sharded_weights": sharded_weights})
        options = self._options | self._from_folder
        artifacts.save(self._plan(options), options.get("cache_dir"), directory)

    def load(self, directory: Name) -> None:
        """Have `to_neuron` take its graphs from a folder that `save` wrote.

        A folder for another model, back end, chip, dtype or `n_positions` is refused. `tp_degree`,
        the buckets and `unroll` come from the folder if you left them out, and must match it if
        you gave them. The `torch` back end uses no graphs, so it checks only the folder's format.
        """
        if self._runtime is not None:
            raise Error("load has no effect after to_neuron(); call it before")
        self._from_folder = artifacts.options_for(directory, self._options, self._plan)

    def forward(
        self, input_ids: Tensor, cache_ids: Any = None, start_ids: Any = None, **others: Any
    ) -> Tensor:
        """Return the logits of each row's last token, as `[batch, vocabulary]`.

        With `output_all_logits`, several tokens give `[batch, length, vocabulary]`, with zeros at
        padding. `cache_ids` and `start_ids` mean what they do in transformers-neuronx, with left
        padding, right padding or continuous batching.
        """
        refuse(others)
        rows = self._history.read(input_ids, cache_ids, start_ids)
        length = len(input_ids[0])
        if self.neuron_config.output_all_logits and length > 1:
            logits = self._all_logits(rows, length)
        else:
            ids, mask = padded([row.tokens for row in rows], "left", width=1)
            logits = self.runtime.logits(ids, attention_mask=mask, positions="last")
        self._history.keep(rows)
        return logits.to(dtype=getattr(torch, self.neuron_config.cast_logits_dtype))

    def reset(self) -> None:
        """Forget the tokens that earlier calls fed."""
        self._history.clear()

    def reorder_cache(self, reorder_ids: Any) -> None:
        """Have row `i` continue the sequence that was in row `reorder_ids[i]`."""
        self._history.reorder(reorder_ids)

    def setup_reorder_cache(self) -> None:
        """`reorder_cache` needs nothing set up."""

    def enable_window_context_decoder(self, *args: Any, **kwargs: Any) -> None:
        """A prompt of any length already runs in packs."""

    def enable_speculative_decoder(self, *args: Any, **kwargs: Any) -> NoReturn:
        """This is refused, because logitpack has no speculative decoding."""
        raise lacking("enable_speculative_decoder")

    def _all_logits(self, rows: list[_Row], length: int) -> Tensor:
        """[batch, length, vocabulary], in the columns of the call's `input_ids`."""
        if all(len(row.tokens) <= row.fed for row in rows):
            ids, mask = padded([row.tokens for row in rows], "left", width=1)
            return _as_fed(self.runtime.logits(ids, attention_mask=mask), rows, length)
        # The cache holds no logits, so asking for every position would compute the earlier tokens
        # again. Each new token is asked for as the last of a prefix, and the prefixes share a pack.
        prefixes = {}
        for index, row in enumerate(rows):
            tokens = torch.tensor(row.tokens)
            for back in range(min(row.fed, len(tokens))):
                prefixes[index, row.fed - 1 - back] = tokens[: len(tokens) - back]
        with numbered([index for index, _ in prefixes]):
            found = self.runtime.logits(list(prefixes.values()), positions="last")
        logits = found[0].new_zeros(len(rows), length, self.runtime.vocab_size)
        for place, each in zip(prefixes, found, strict=True):
            logits[place] = each
        return logits

    def _plan(self, options: dict[str, Any]) -> EngineConfig:
        options = with_backend(options)
        shaping = {k: value for k, value in options.items() if k not in ("pretrained", "tokenizer")}
        return plan(self._name, hub=self._hub, hardware=self._compiled_for, **shaping)


def _as_fed(logits: Tensor, rows: list[_Row], length: int) -> Tensor:
    """From whole sequences padded on the left, to the columns of the call's `input_ids`."""
    width = logits.shape[1]
    if all(row.fed == width == length for row in rows):
        return logits
    arranged = logits.new_zeros(len(rows), length, logits.shape[2])
    for index, row in enumerate(rows):
        count = min(row.fed, width)
        arranged[index, row.fed - count : row.fed] = logits[index, width - count :]
    return arranged
