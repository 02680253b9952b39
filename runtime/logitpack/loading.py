"""The ways to get a model."""

import json
import logging
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from logitpack.api.frontend import Frontend
from logitpack.api.vision import ImageTower
from logitpack.arguments import flag, integer
from logitpack.backends import choice, fitting, growth, sizing, tuning
from logitpack.backends.batch import Bucket
from logitpack.backends.capabilities import BACKENDS
from logitpack.backends.compiled.graphs import MOST_LAYERS
from logitpack.backends.config import EngineConfig
from logitpack.checkpoints.checkpoint import Checkpoint, adapter_vocab
from logitpack.checkpoints.gguf.tokenizer import read_tokenizer
from logitpack.checkpoints.location import DEFAULT_HUB, Hub, Location
from logitpack.checkpoints.memory import config_of, lora_config_of, snapshot
from logitpack.checkpoints.origin import Origin
from logitpack.checkpoints.pooling import Pooling, read_pooling
from logitpack.checkpoints.quantized import decoded, decoders_for
from logitpack.checkpoints.saved import SavedModel
from logitpack.checkpoints.weights import (
    Weights,
    draw_model,
    read_adapter,
    read_model,
    warn_of_unused_adapter,
)
from logitpack.engine.client import EngineClient, ModelWeights
from logitpack.engine.replicas import placement
from logitpack.errors import InputError
from logitpack.families import Family, describe, text_settings, with_vocab
from logitpack.layers.architecture import Architecture
from logitpack.layers.sharding import TILE
from logitpack.model import Model
from logitpack.options import LOAD_OPTIONS, LoadOptions, Name, keywords_of
from logitpack.text.inputs import Inputs
from logitpack.text.loading import load_tokenizer
from logitpack.text.tokenizer import Tokenizer

_IMAGE_PACK = 1024  # A pack holds as many whole images as fit in this many tokens.
_ABOUT_FILES = {name for name, about in LOAD_OPTIONS.items() if about.finds_files}
_log = logging.getLogger("logitpack")


@keywords_of(LoadOptions)
def load(name: Name, **options: Any) -> Model:
    """Load a hub id, a folder or a GGUF file. docs/api.md has the options."""
    return load_from_hub(name, Hub(options.get("token")), **options)


def load_from_hub(
    name: Name,
    hub: Hub,
    *,
    adapter_revision: str | None = None,
    tokenizer_revision: str | None = None,
    resize_to_tokenizer: bool = False,
    **keywords: Any,
) -> Model:
    """`load`, with what the integrations need to behave like their hosts. It is not public.

    `hub` carries transformers' `token`, `cache_dir` and `local_files_only`, for the model, the
    adapter and the tokenizer alike. The `cache_dir` among `keywords` is still the compile cache.
    `adapter_revision` is that of `adapter`, and `tokenizer_revision` that of a named `tokenizer`.
    A folder ignores its revision.

    An adapter that was saved with resized embeddings sets the vocabulary size. Failing that,
    `resize_to_tokenizer` makes it `len(tokenizer)`, as lm-eval does before it applies an adapter.
    """
    options = LoadOptions(**keywords)
    pretrained, tokenizer = flag("pretrained", options.pretrained), options.tokenizer
    saved = SavedModel(name, options.revision, hub, options.gguf_file)
    location, config = saved.location, saved.config
    draft = _Draft.of(config, options)  # refuses what it can before any large download
    family, adapter, vocab, tokenizer_places = draft.family, None, None, [location]
    if family.vision and (options.adapter is not None or not pretrained):
        raise InputError(
            "CLIP takes neither adapter= nor pretrained=False; load a whole checkpoint"
        )
    if (adapter_name := options.adapter) is None:
        warn_of_unused_adapter(location)
    else:
        adapter_location = Location(adapter_name, adapter_revision, "adapter_config.json", hub)
        adapter = read_adapter(adapter_location)
        vocab = adapter_vocab(family, adapter.tensors, adapter.lora_config)
        if vocab not in (None, family.architecture.vocab):  # its tokenizer has the added tokens
            tokenizer_places.insert(0, adapter_location)
    weights = read_model(saved, family) if pretrained else draw_model(config)
    if tokenizer is None and saved.gguf:  # Its own comes after an adapter's.
        tokenizer = load_tokenizer(None, *tokenizer_places[:-1])
        tokenizer = read_tokenizer(saved.gguf) if tokenizer is None else tokenizer
    tokenizer = load_tokenizer(tokenizer, *tokenizer_places, revision=tokenizer_revision, hub=hub)
    if vocab is None and resize_to_tokenizer and tokenizer is not None:
        vocab = len(tokenizer)
    tensors = weights.tensors
    if vocab not in (None, family.architecture.vocab):
        tensors = Checkpoint.of(family, tensors).tensors(vocab)
        config = with_vocab(config, vocab)
        draft = _Draft.of(config, options)
    checkpoint = Checkpoint(draft.family, draft.engine_config.model(), tensors)
    origin, checkpoint = _with_adapter(adapter, Origin(config, weights.marks, hub=hub), checkpoint)
    generation = saved.generation_config()
    about = {"name": saved.name, "revision": location.revision}
    if family.vision:
        vision = read_model(saved, family.vision)
        origin = origin.marked(*vision.marks, json.dumps(saved.preprocessing(), sort_keys=True))
        images = draft.image_tower(family.vision, origin, vision, saved.preprocessing())
        try:
            return draft.build(origin, checkpoint, tokenizer, generation, about, images=images)
        except BaseException:
            images.client.close()
            raise
    pooling = read_pooling(saved)
    return draft.build(origin, checkpoint, tokenizer, generation, about, pooling)


@keywords_of(LoadOptions, without={*_ABOUT_FILES, "tokenizer"})
def from_transformers(model: Any, tokenizer: Any = None, **keywords: Any) -> Model:
    """Copy a transformers or PEFT model from memory. The options are those of `load`."""
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "config"):
        raise InputError(f"expected a transformers model, not {type(model).__name__}; see load")
    if unknown := keywords.keys() & _ABOUT_FILES:
        raise TypeError(f"from_transformers() got an unexpected keyword argument {min(unknown)!r}")
    options = LoadOptions(**keywords)
    source: Any = model
    origin = Origin(config_of(model)).changed()
    draft = _Draft.of(origin.config, options)
    lora = lora_config_of(model)
    tensors = snapshot({k: v for k, v in source.state_dict().items() if not draft.family.skips(k)})
    tensors = decoded(tensors, origin.config)
    checkpoint = Checkpoint.whole(draft.family, draft.engine_config.model(), tensors, lora)
    if (name := options.adapter) is not None:
        adapter = read_adapter(Location(name, None, "adapter_config.json"))
        origin, checkpoint = _with_adapter(adapter, origin, checkpoint)
    defaults = getattr(source, "generation_config", None)
    generation = {} if defaults is None else json.loads(defaults.to_json_string())
    about = {"name": source.config.name_or_path or type(model).__name__, "revision": None}
    return draft.build(origin, checkpoint, load_tokenizer(tokenizer), generation, about)


def plan(name: Name, *, hub: Hub = DEFAULT_HUB, **keywords: Any) -> EngineConfig:
    """What `load` would compile, from config.json and any adapter, without the model's weights."""
    options = LoadOptions(**keywords)
    config = SavedModel(name, options.revision, hub, options.gguf_file).config
    if (adapter_name := options.adapter) is not None:
        adapter = read_adapter(Location(adapter_name, None, "adapter_config.json", hub))
        if vocab := adapter_vocab(describe(config), adapter.tensors, adapter.lora_config):
            config = with_vocab(config, vocab)
    return _Draft.of(config, options).engine_config


@dataclass(frozen=True)
class _Draft:
    family: Family
    engine_config: EngineConfig
    device: torch.device | None
    options: LoadOptions

    @classmethod
    def of(cls, config: Mapping[str, Any], options: LoadOptions) -> "_Draft":
        family = describe(config)
        decoders_for(config)  # This refuses a method of quantisation that we lack.
        backend, device = choice.choose(options.backend, options.device)
        if options.add_bos is not None:
            flag("add_bos", options.add_bos)
        if options.dp_degree != "auto":
            integer("dp_degree", options.dp_degree, 1)
        tp_degree = options.tp_degree
        can = BACKENDS[backend]
        if can.on_neuron_cores and can.tensor_parallel and tp_degree == "auto":
            tp_degree = placement.held_degree() or "auto"  # later models share the first's cores
        on_cpu = can.on_host or (device is not None and device.type == "cpu")
        chosen = replace(options, backend=backend, tp_degree=tp_degree)
        size = partial(sizing.size, family.architecture, chosen, on_cpu)
        first = tuning.applied(size(), size, options)
        return cls(family, growth.with_longer(first, device, options), device, options)

    def build(
        self,
        origin: Origin,
        checkpoint: Checkpoint,
        tokenizer: Any,
        generation: Mapping[str, Any],
        about: Mapping[str, Any],
        pooling: Pooling | None = None,
        images: ImageTower | None = None,
    ) -> Model:
        architecture, layout = self.engine_config.architecture, self.engine_config.layout
        adapter = self.options.adapter
        add_bos, has_encoder = self.options.add_bos, architecture.encoder is not None
        wrapped = None if tokenizer is None else Tokenizer(tokenizer, add_bos, has_encoder)
        own = {key: getattr(tokenizer, key, None) for key in ("bos_token_id", "eos_token_id")}
        config = text_settings(origin.config)
        declared_eos = _ids("eos_token_id", generation, config) + _ids("eos_token_id", own)
        eos_ids = list(dict.fromkeys(declared_eos))
        start_id = _start_id(wrapped, config, generation, architecture.vocab)
        length, media_ids = self.engine_config.max_length, self.family.media_ids
        inputs = Inputs(architecture.vocab, wrapped, start_id, length, media_ids)

        if warning := fitting.memory_warning(self.engine_config):
            _log.warning(warning)
        named = replace(self.engine_config, name=str(about["name"]))
        origin = replace(
            origin, generation_config=dict(generation), quantization=layout.quantization
        )
        client, replicas = self._start(named, checkpoint, origin)
        # An option stands as it was given, unless loading has settled its value.
        given = {
            key: getattr(self.options, key) for key, each in LOAD_OPTIONS.items() if each.in_info
        }
        info = {
            **given,
            **about,
            "adapter": adapter and os.fspath(adapter),
            "backend": self.engine_config.backend,
            "device": client.engine.description,
            "dtype": str(layout.dtype).removeprefix("torch."),
            "tp_degree": layout.tp_degree,
            "dp_degree": replicas,
            "max_length": length,
            "max_length_given": self.options.max_length is not None,
            "model_limit": architecture.max_positions,
            "buckets": [list(bucket) for bucket in layout.buckets],
            "layers_per_graph": layout.layers_per_graph,
            "prefix_cache": self.engine_config.prefix_cache,
            "add_bos": bool(wrapped and wrapped.opening),
            "start_token_id": start_id,
            "eos_token_ids": eos_ids,
        }
        _log.info("running on the %(backend)s back end (%(device)s) in %(dtype)s", info)
        start = self.family.decoder_start
        eos, family = frozenset(eos_ids), self.family
        may_cut = bool(info["max_length_given"]) or length >= _own_limit(architecture, config)
        parts = client, inputs, architecture, length, start, eos, family, pooling, images
        return Model(Frontend(*parts, may_cut=may_cut), info)

    def image_tower(
        self, family: Family, origin: Origin, weights: Weights, preprocessing: Mapping[str, Any]
    ) -> ImageTower:
        """It has an engine of its own, with the text tower's back end, dtype and degrees."""
        text, length = self.engine_config.layout, family.architecture.max_positions
        pack = Bucket(-(-max(_IMAGE_PACK // length, 1) * length // TILE) * TILE, 0)
        layout = replace(
            text,
            max_length=length,
            buckets=(pack,),
            extra_buckets=(),
            decode_buckets=(pack,),
            cache_rows=pack.tokens,
            layers_per_graph=text.layers_per_graph or MOST_LAYERS,
        )
        backend = self.engine_config.backend
        config = EngineConfig(backend, family.architecture, layout, 0, "CLIP's image tower")
        client, _ = self._start(config, Checkpoint(family, config.model(), weights.tensors), origin)
        return ImageTower(client, family.architecture, preprocessing)

    def _start(
        self, config: EngineConfig, checkpoint: Checkpoint, origin: Origin
    ) -> tuple[EngineClient, int]:
        """The client of a running engine, and its number of replicas."""
        degree, cache_dir = self.options.dp_degree, self.options.cache_dir
        engine, replicas = placement.start(config, self.device, degree, cache_dir)
        weights = ModelWeights(checkpoint, origin, list(config.model().weights))
        on_cpu = self.device is not None and self.device.type == "cpu"
        client = EngineClient(engine, weights, survives_fork=on_cpu and replicas == 1)
        try:
            client.prepare(decode=False)
        except BaseException:
            client.close()
            raise
        return client, replicas


def _with_adapter(
    adapter: Weights | None, origin: Origin, checkpoint: Checkpoint
) -> tuple[Origin, Checkpoint]:
    if adapter is None:
        return origin, checkpoint
    checkpoint, _ = checkpoint.updated(adapter.tensors, adapter.lora_config)
    return origin.marked(*adapter.marks), checkpoint


def _own_limit(architecture: Architecture, config: Mapping[str, Any]) -> float:
    """The most tokens that transformers reads. With LongRoPE that is more than we can."""
    if declared := config.get("max_position_embeddings"):
        return max(int(declared), architecture.max_positions)
    return math.inf if architecture.stretches else architecture.max_positions


def _start_id(
    tokenizer: Tokenizer | None,
    config: Mapping[str, Any],
    generation: Mapping[str, Any],
    vocab: int,
) -> int | None:
    """The token before a document: a BOS, or else an EOS that does not merely end a chat's turn."""
    declared = _ids("bos_token_id", config, generation)
    ends = _ids("eos_token_id", config) + _ids("eos_token_id", generation)
    if tokenizer is None:
        return next(iter(declared + ends), None)
    hf = tokenizer.hf
    starts = [*tokenizer.opening, hf.bos_token_id, *declared]
    template = str(getattr(hf, "chat_template", None) or "")
    if "eos_token" in template or (hf.eos_token and hf.eos_token in template):
        others = (t for t in ends if t in tokenizer.special_ids and t != hf.eos_token_id)
        starts += [token for token in others if hf.decode([token]) not in template]
    starts.append(hf.eos_token_id)
    return next((token for token in starts if token is not None and 0 <= token < vocab), None)


def _ids(key: str, *places: Mapping[str, Any]) -> list[int]:
    """From the first place that has any. Id 0 counts."""
    for value in (place.get(key) for place in places):
        ids = [
            each for each in (value if isinstance(value, list) else [value]) if type(each) is int
        ]
        if ids:
            return ids
    return []
