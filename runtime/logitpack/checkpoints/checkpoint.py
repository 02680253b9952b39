"""A checkpoint's tensors, checked against a model and turned into its weights."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from logitpack.arrays import Floats
from logitpack.checkpoints.experts import StoredExperts
from logitpack.checkpoints.files import Stored
from logitpack.checkpoints.lora import Adapter, split_adapter
from logitpack.errors import InputError
from logitpack.families import Family, Source
from logitpack.layers.quantization import (
    EMBEDDING,
    HEAD,
    Tied,
    Values,
    dense,
    quantize,
    select_rows,
    stack_experts,
)
from logitpack.layers.transformer import Transformer

_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
# Constants that transformers used to save, an unused T5 table, TRL's value head and CLIP's scale.
_NOT_WEIGHTS = re.compile(
    r".*\.(attn|attention)\.(bias|masked_bias|causal_mask|embed_positions)"
    r"|.*rotary_emb\w*\.\w*inv_freq|.*EncDecAttention\.relative_attention_bias\.weight"
    r"|.*decoder\.version|v_head\..*|logit_scale|.*\.embeddings\.position_ids"
)


class Checkpoint:
    """A model's stored tensors. It is immutable, and `updated` returns a new one.

    Tensors have transformers' names, without the base model's prefix.
    """

    def __init__(self, family: Family, model: Transformer, tensors: Mapping[str, Stored]) -> None:
        self._family, self._weights = family, model.weights
        self._quantization = model.sharding.quantization
        # For each of our weights, the name of the tensor that holds it, and how it is stored.
        self._sources: dict[str, tuple[str, Source]] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._outputs_first: set[str] = set()  # The matrices that are stored as [out, in].
        self._inputs_first: set[str] = set()
        self._experts = StoredExperts()
        for ours, weight in model.weights.items():
            if weight.compute is None:
                module, _, kind = ours.rpartition(".")
                source = family.source(module)
                theirs = f"{source.module}.{kind}"
                shape = [model.sharding.whole_size(axis) for axis in weight.axes]
                names = [theirs]
                if source.fused:
                    names, shape = self._experts.add(theirs, source, shape), shape[1:]
                if source.outputs is not None:
                    shape[weight.is_matrix] = source.stored_outputs
                if weight.is_matrix and not source.inputs_first:
                    self._outputs_first.update([theirs, *names])
                    shape.reverse()
                elif weight.is_matrix:
                    self._inputs_first.update(names)
                self._sources[ours] = theirs, source
                self._shapes |= dict.fromkeys(names, tuple(shape))

        self._host_shapes = dict(family.on_host)
        if projection := family.projection:
            self._host_shapes[projection.name] = (
                projection.outputs,
                family.architecture.output_width,
            )
            self._outputs_first.add(projection.name)
        self._shapes |= self._host_shapes
        self._ties: dict[str, str] = {}
        self._adapter = Adapter()
        self._tensors = self._renamed(tensors)
        head, embedding = (self._sources[f"{m}.weight"][0] for m in ("head", "embedding.tokens"))
        self._embedding = embedding
        is_absent = family.may_lack_head and not family.tied and head not in self._tensors
        self.has_lm_head = not (projection or is_absent)
        if not self.has_lm_head:
            # Back ends always hold a head. The embedding fills its place, and is never read there.
            self._ties = {head: embedding}
            del self._shapes[head]
            self._shapes.pop(head.removesuffix("weight") + "bias", None)
        # A stored head that differs is used, whatever the config says, as in transformers 5.
        elif family.tied and not _differ(self._tensors.get(head), self._tensors.get(embedding)):
            self._ties = {head: embedding}
            if head in self._tensors:
                self._tensors.setdefault(embedding, self._tensors.pop(head))
        if missing := sorted(self._shapes.keys() - self._tensors.keys() - self._ties.keys()):
            raise InputError(
                f"the checkpoint lacks {_some(missing)}; it must be a whole language model, "
                "saved with the config.json beside it"
            )
        self.on_host = self._read_on_host()

    @classmethod
    def of(cls, family: Family, tensors: Mapping[str, Stored]) -> Self:
        """A checkpoint that only checks and converts tensors, and so needs no back end."""
        return cls(family, Transformer(family.architecture, 1, torch.float32, 1), tensors)

    @classmethod
    def whole(
        cls,
        family: Family,
        model: Transformer,
        tensors: Mapping[str, Stored],
        lora_config: Mapping[str, Any] | None,
    ) -> Self:
        """From a state dict that may hold an adapter beside its base model."""
        base, adapter = split_adapter(tensors, lora_config)
        adapter = adapter or Adapter()
        # A bias that the adapter trains has no other copy, so it serves as the base model's too.
        checkpoint = cls(family, model, {**adapter.replacements, **base})
        checkpoint._adapter = checkpoint._checked(adapter)
        checkpoint.on_host = checkpoint._read_on_host()
        return checkpoint

    def tensors(self, vocab: int | None = None) -> dict[str, Stored]:
        """Every tensor of the base model, tied ones too, optionally for another vocabulary size."""
        tensors = dict(self._tensors)
        for ours, (theirs, _) in self._sources.items():
            if vocab is not None and theirs in tensors and "vocab" in self._weights[ours].axes:
                tensors[theirs] = _resized(tensors[theirs], vocab)
        ties = self._ties if self.has_lm_head else {}
        return tensors | {head: tensors[embedding] for head, embedding in ties.items()}

    def weights(self, names: Iterable[str]) -> Iterator[tuple[str, Values | Tied]]:
        """Whole weights, one at a time. They may share memory with the checkpoint."""
        wanted = dict.fromkeys(names)
        if self._ties and wanted.keys() & {EMBEDDING, HEAD}:
            # An adapter may change either of the two alone, so they always come together.
            wanted |= {EMBEDDING: None, HEAD: None}
            if not self._adapter.names & {*self._ties, self._embedding}:
                del wanted[EMBEDDING], wanted[HEAD]
                yield EMBEDDING, Tied(self._weight(HEAD).mT)
        for name in wanted:
            yield name, self._weight(name)

    def _weight(self, name: str) -> Values:
        weight = self._weights[name]
        if weight.compute is not None:
            return weight.compute()
        if name == "head.bias" and not self.has_lm_head:
            return torch.zeros(self._family.architecture.vocab, device="cpu")
        theirs, source = self._sources[name]
        values = self._read(theirs)
        if weight.is_matrix and source.inputs_first:
            values = values.mT  # Until the end, a matrix is [out, in].
        if source.outputs is not None:
            values = select_rows(values, source.outputs)
        if source.offset:
            values = dense(values, torch.float32) + source.offset
        if self._quantization and weight.is_rounded:
            # The head decides every score directly, so it keeps 8 bits.
            values = quantize(values, "int8" if name == HEAD else self._quantization)
        return values.mT if weight.is_matrix else values

    def updated(
        self, tensors: Mapping[str, Stored], lora_config: Mapping[str, Any] | None
    ) -> tuple[Self, list[str]]:
        """A checkpoint with these tensors or this adapter, and our names for what changed."""
        config = self._adapter.config if lora_config is None else lora_config
        base, adapter = split_adapter(tensors, config)
        if adapter is None and lora_config is not None:
            raise InputError("the adapter has no lora_A or lora_B weights; check how it was saved")
        other = copy.copy(self)
        replaced = self._renamed(base, self._ties)
        other._tensors = self._tensors | replaced
        changed = {*replaced, *(head for head, tied in self._ties.items() if tied in replaced)}
        if adapter is None:  # The new values may include the adapter, so it is not added again.
            other._adapter = self._adapter.without(changed)
        else:
            other._adapter = self._checked(adapter)
            changed |= self._adapter.names | other._adapter.names
        # They are checked now, so that a refusal leaves the model as it was.
        for name in filter(changed.__contains__, self._shapes):
            if not dense(other._read(name)).isfinite().all():
                raise InputError(f"{name} holds a NaN or an infinity; check the run that made it")
        changed |= {stack for stack, names in self._experts.stacks.items() if changed & {*names}}
        other.on_host = other._read_on_host()
        return other, [ours for ours, (theirs, _) in self._sources.items() if theirs in changed]

    @property
    def projection(self) -> Floats:
        """[outputs, width], if the family has one."""
        assert self._family.projection
        return self.on_host[self._family.projection.name]

    def _read_on_host(self) -> dict[str, Floats]:
        """The tensors that the host computes with. They are copies of the file's values."""
        arrays = {n: dense(self._read(n), torch.float32).numpy().copy() for n in self._host_shapes}
        for name, values in arrays.items():
            if not np.isfinite(values).all():
                raise InputError(f"{name} holds a NaN or an infinity; check the run that made it")
        return arrays

    def _read(self, name: str) -> Values:
        if experts := self._experts.stacks.get(name):
            return stack_experts([self._read(expert) for expert in experts])
        stored = self._adapter.replacements.get(name) or self._tensors[self._ties.get(name, name)]
        tensor = stored.read()
        if isinstance(tensor, Tensor) and tensor.dtype not in _DTYPES:
            raise InputError(
                f"{name} is {tensor.dtype}, but has no scales; quantised weights must be loaded "
                "from a checkpoint whose config.json has their quantization_config"
            )
        change = self._adapter.changes.get(name)
        return dense(tensor) + change.delta(name not in self._outputs_first) if change else tensor

    def _renamed(
        self, tensors: Mapping[str, Stored], ties: Mapping[str, str] | None = None
    ) -> dict[str, Stored]:
        tensors = self._experts.unfused(tensors, lambda name: _rename(self._family, name))
        used = (name for name in tensors if not self._family.skips(name))
        weights = (name for name in used if not _NOT_WEIGHTS.fullmatch(name))
        known = {name: _rename(self._family, name) for name in weights}
        for name in [name for name in known if known[name] not in self._shapes]:
            # Early GPTQ tools gave every projection a bias, of zeros if it had none.
            if name.endswith(".bias") and not dense(tensors[name].read()).any():
                del known[name]
        if surplus := sorted(name for name in known if known[name] not in self._shapes):
            raise InputError(
                f"the model has no place for {_some(surplus)}; the weights must be those of the "
                "language model that config.json describes, under transformers' names"
            )
        renamed: dict[str, Stored] = {}
        for given, name in known.items():
            stored = tensors[given]
            if stored.outputs_first and name in self._inputs_first:
                stored = stored.transposed()
            self._check_shape(name, stored.shape, given)
            name = (ties or {}).get(name, name)
            if _differ(renamed.get(name), stored):
                raise InputError(f"{given} is tied to {name} but differs from it; give one value")
            renamed[name] = stored
        return renamed

    def _checked(self, adapter: Adapter) -> Adapter:
        changes = {
            _rename(self._family, name): change
            for name, change in adapter.changes.items()
            if not self._family.skips(name)
        }
        for name, change in changes.items():
            if name not in self._shapes:
                raise InputError(
                    f"the adapter changes {name}, which this model lacks; check its base"
                )
            shape = (len(change.up), change.down.shape[1])
            self._check_shape(
                name, shape if name in self._outputs_first else shape[::-1], f"LoRA for {name}"
            )
        adapter = Adapter(adapter.config, changes, self._renamed(adapter.replacements))
        if self._family.architecture.encoder and self._embedding in adapter.names:
            raise InputError(
                "the adapter changes the embedding, which PEFT does apart for the encoder and the "
                "decoder; merge it with PEFT's merge_and_unload, and load the result"
            )
        return adapter

    def _check_shape(self, name: str, shape: tuple[int, ...], label: str) -> None:
        if shape != self._shapes[name]:
            raise InputError(
                f"{label} has shape {list(shape)}, but the config gives "
                f"{list(self._shapes[name])}; use weights and a config of the same model"
            )


def adapter_vocab(
    family: Family, tensors: Mapping[str, Stored], lora_config: Mapping[str, Any] | None
) -> int | None:
    """The vocabulary size that an adapter was trained with, if it touches the embedding or head."""
    base, adapter = split_adapter(tensors, lora_config)
    adapter = adapter or Adapter()
    head, embedding = (f"{family.source(m).module}.weight" for m in ("head", "embedding.tokens"))
    for name, stored in {**base, **adapter.replacements}.items():
        if _rename(family, name) in (head, embedding) and stored.shape:
            return stored.shape[0]
    for name, change in adapter.changes.items():
        if _rename(family, name) in (head, embedding):
            return len(change.up) if _rename(family, name) == head else change.down.shape[1]
    return None


def _resized(stored: Stored, rows: int) -> Stored:
    """Like transformers' `resize_token_embeddings`, whose new rows are the old ones' mean."""

    def read() -> Tensor:
        old = dense(stored.read())
        if rows <= len(old):
            return old[:rows]
        mean = old.float().mean(0).to(old.dtype)
        return torch.cat([old, mean.expand(rows - len(old), *mean.shape)])

    return Stored((rows, *stored.shape[1:]), read)


def _rename(family: Family, name: str) -> str:
    module, _, kind = name.rpartition(".")
    module = re.sub(rf"^(?:{family.prefix})\.", "", module)
    return f"{family.synonyms.get(module, module)}.{kind}"


def _differ(first: Stored | None, second: Stored | None) -> bool:
    if first is None or second is None or first is second:
        return False
    left, right = dense(first.read()), dense(second.read())
    return not torch.equal(left, right.to(left.dtype))


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
