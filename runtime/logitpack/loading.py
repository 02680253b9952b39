"""The ways to get a model."""

import json
import logging
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypedDict, Unpack

import torch

from logitpack.arguments import flag, integer
from logitpack.backends import choice, sizing
from logitpack.backends.blueprint import Blueprint
from logitpack.calls.calls import Calls
from logitpack.calls.session import Session
from logitpack.checkpoints.checkpoint import Checkpoint
from logitpack.checkpoints.location import Location
from logitpack.checkpoints.lora import checked_config
from logitpack.checkpoints.memory import config_of, lora_config_of, snapshot
from logitpack.checkpoints.origin import Origin
from logitpack.errors import InputError
from logitpack.families import Family, describe
from logitpack.model import Model
from logitpack.running.replicas import placement
from logitpack.text.codec import Codec
from logitpack.text.inputs import Inputs
from logitpack.text.loading import load_tokenizer

Name = str | os.PathLike[str]
_log = logging.getLogger("logitpack")


class Options(TypedDict, total=False):
    backend: str
    dtype: str | torch.dtype
    tp_degree: sizing.Degree
    dp_degree: sizing.Degree
    max_length: int | None
    buckets: sizing.Buckets | None
    cache_dir: Name | None
    add_bos: bool | None
    device: str | torch.device | None
    layers_per_graph: int | None
    adapter: Name | None


def load(
    name: Name,
    *,
    backend: str = "auto",
    dtype: str | torch.dtype = "auto",
    tp_degree: sizing.Degree = "auto",
    dp_degree: sizing.Degree = "auto",
    max_length: int | None = None,
    buckets: sizing.Buckets | None = None,
    cache_dir: Name | None = None,
    revision: str | None = None,
    tokenizer: Any = None,
    add_bos: bool | None = None,
    device: str | torch.device | None = None,
    layers_per_graph: int | None = None,
    adapter: Name | None = None,
) -> Model:
    """Load a hub id or a folder, compiling what the cache lacks. docs/api.md has the options."""
    options = Options(
        backend=backend,
        dtype=dtype,
        tp_degree=tp_degree,
        dp_degree=dp_degree,
        max_length=max_length,
        buckets=buckets,
        cache_dir=cache_dir,
        add_bos=add_bos,
        device=device,
        layers_per_graph=layers_per_graph,
        adapter=adapter,
    )
    location = Location(name, revision, "config.json")
    origin = Origin(location.read_json("config.json"))
    draft = _Draft.of(origin.config, options)  # refuses what it can before any large download
    if adapter is None and location.folder and location.find("adapter_config.json"):
        warnings.warn(f"the adapter in {name} is left out; adapter= applies it", stacklevel=2)
    origin, tensors = origin.opened(location, "model.safetensors", "pytorch_model.bin")
    checkpoint = Checkpoint(draft.family, draft.blueprint.model(), tensors)
    generation = location.read_json("generation_config.json")
    about = {"name": location.name, "revision": location.revision}
    return draft.build(origin, checkpoint, load_tokenizer(tokenizer, location), generation, about)


def from_transformers(model: Any, tokenizer: Any = None, **options: Unpack[Options]) -> Model:
    """Copy a transformers or PEFT model from memory. The options are those of `load`."""
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "config"):
        raise InputError(f"expected a transformers model, not {type(model).__name__}; see load")
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"from_transformers() got an unexpected keyword argument {min(unknown)!r}")
    source: Any = model
    origin = Origin(config_of(model)).changed()
    draft = _Draft.of(origin.config, options)
    lora = lora_config_of(model)
    checkpoint = Checkpoint.whole(
        draft.family, draft.blueprint.model(), snapshot(source.state_dict()), lora
    )
    defaults = getattr(source, "generation_config", None)
    generation = {} if defaults is None else json.loads(defaults.to_json_string())
    about = {"name": source.config.name_or_path or type(model).__name__, "revision": None}
    return draft.build(origin, checkpoint, load_tokenizer(tokenizer, None), generation, about)


def plan(name: Name, *, revision: str | None = None, **options: Unpack[Options]) -> Blueprint:
    """What `load` would compile, from config.json alone."""
    return _Draft.of(
        Location(name, revision, "config.json").read_json("config.json"), options
    ).blueprint


@dataclass(frozen=True)
class _Draft:
    family: Family
    blueprint: Blueprint
    device: torch.device | None
    options: Options

    @classmethod
    def of(cls, config: Mapping[str, Any], options: Options) -> "_Draft":
        family = describe(config)
        backend, device = choice.choose(options.get("backend", "auto"), options.get("device"))
        if options.get("add_bos") is not None:
            flag("add_bos", options["add_bos"])
        if options.get("dp_degree", "auto") != "auto":
            integer("dp_degree", options["dp_degree"], 1)
        tp_degree = options.get("tp_degree", "auto")
        if backend == "neuron" and tp_degree == "auto":
            tp_degree = placement.held_degree() or "auto"  # later models share the first's cores
        blueprint = sizing.size(
            family.architecture,
            backend,
            on_cpu=backend == "xla" or (device is not None and device.type == "cpu"),
            dtype=options.get("dtype", "auto"),
            tp_degree=tp_degree,
            max_length=options.get("max_length"),
            buckets=options.get("buckets"),
            layers_per_graph=options.get("layers_per_graph"),
        )
        return cls(family, blueprint, device, options)

    def build(
        self,
        origin: Origin,
        checkpoint: Checkpoint,
        tokenizer: Any,
        generation: Mapping[str, Any],
        about: Mapping[str, Any],
    ) -> Model:
        architecture, layout = self.blueprint.architecture, self.blueprint.layout
        if (adapter := self.options.get("adapter")) is not None:
            origin, checkpoint = _with_adapter(adapter, origin, checkpoint)
        add_bos, has_encoder = self.options.get("add_bos"), architecture.encoder is not None
        codec = None if tokenizer is None else Codec(tokenizer, add_bos, has_encoder)
        own = {key: getattr(tokenizer, key, None) for key in ("bos_token_id", "eos_token_id")}
        eos_ids = _ids("eos_token_id", generation, origin.config, own)
        declared = own if tokenizer is not None else origin.config
        starts = (
            (codec.opening if codec else [])
            + _ids("bos_token_id", declared)
            + _ids("eos_token_id", declared)
        )
        inputs = Inputs(architecture.vocab, codec, starts[0] if starts else None)

        degree, cache_dir = self.options.get("dp_degree", "auto"), self.options.get("cache_dir")
        named = replace(self.blueprint, name=str(about["name"]))
        engine, replicas = placement.start(named, self.device, degree, cache_dir)
        session = Session(engine, checkpoint, self.blueprint.model().weights)
        try:
            engine.prepare(generate=False)
            with session.turn():  # which copies the weights in
                pass
        except BaseException:
            session.close()
            raise
        info = {
            **about,
            "adapter": adapter and os.fspath(adapter),
            "backend": self.blueprint.backend,
            "device": engine.description,
            "dtype": str(layout.dtype).removeprefix("torch."),
            "tp_degree": layout.tp_degree,
            "dp_degree": replicas,
            "max_length": layout.max_length,
            "model_limit": architecture.max_positions,
            "buckets": [list(bucket) for bucket in layout.buckets],
            "add_bos": bool(codec and codec.opening),
            "eos_token_ids": eos_ids,
        }
        _log.info("running on the %(backend)s back end (%(device)s) in %(dtype)s", info)
        start = self.family.decoder_start
        return Model(
            Calls(session, inputs, architecture, layout.max_length, start, frozenset(eos_ids)),
            replace(origin, generation_config=dict(generation)),
            info,
        )


def _with_adapter(name: Name, origin: Origin, checkpoint: Checkpoint) -> tuple[Origin, Checkpoint]:
    location = Location(name, None, "adapter_config.json")
    config = checked_config(location.read_json("adapter_config.json"))
    origin, tensors = origin.opened(location, "adapter_model.safetensors", "adapter_model.bin")
    return origin.marked(json.dumps(config, sort_keys=True)), checkpoint.updated(tensors, config)[0]


def _ids(key: str, *places: Mapping[str, Any]) -> list[int]:
    """From the first place that has any. Id 0 counts."""
    for value in (place.get(key) for place in places):
        ids = [
            each for each in (value if isinstance(value, list) else [value]) if type(each) is int
        ]
        if ids:
            return ids
    return []
