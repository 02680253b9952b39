"""A checkpoint's tensors, checked against a model and turned into its weights."""

import copy
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from logitpack.arrays import Floats
from logitpack.checkpoints import projections
from logitpack.checkpoints.files import LazyTensor, StoredExperts, unwrapped
from logitpack.checkpoints.lora import Adapter, split_adapter
from logitpack.checkpoints.rounding import bits_in_int4, quantize
from logitpack.errors import InputError
from logitpack.families import Family, Source
from logitpack.layers.quantization import (
    EMBEDDING,
    HEAD,
    Tied,
    Values,
    dense,
    select_rows,
    stack_experts,
)
from logitpack.layers.transformer import Transformer

_FINAL_NORM = "decoder.final.norm.weight"
_HEAD_TRANSFORM = "head_transform.dense.weight"
_OLD_NORM_NAMES = {"gamma": "weight", "beta": "bias"}  # BERT's first checkpoints have these.
_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
# Checkpoints also hold these, which are ignored: constants that transformers used to save, an
# unused table of T5's, TRL's value head and CLIP's scale.
_NOT_WEIGHTS = re.compile(
    r".*\.(attn|attention)\.(bias|masked_bias|causal_mask|embed_positions)"
    r"|.*rotary_emb\w*\.\w*inv_freq|.*EncDecAttention\.relative_attention_bias\.weight"
    r"|.*decoder\.version|v_head\..*|logit_scale|(.*\.)?embeddings\.position_ids"
)


class Checkpoint:
    """A model's stored tensors, with any adapter. It is immutable: `updated` returns a new one.

    Tensors have transformers' names, without the base model's prefix. Weights have our own names,
    and `Family.sources` says which tensor holds each weight. A tensor is read only when needed.
    """

    def __init__(
        self, family: Family, model: Transformer | None, tensors: Mapping[str, LazyTensor]
    ) -> None:
        """Without a `model`, it only checks and converts tensors, and so needs no back end."""
        model = model or Transformer(family.architecture, 1, torch.float32, 1)
        self._family, self._weights = family, model.weights
        self._quantization = model.sharding.quantization
        # For each of our weights, this has the name of its tensor, and how that is stored.
        self._sources: dict[str, tuple[str, Source]] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}  # The tensors that the model has a place for.
        self._outputs_first: set[str] = set()  # The matrices that are stored as [out, in].
        self._inputs_first: set[str] = set()  # The matrices that are stored as [in, out].
        self._experts = StoredExperts()
        for name, weight in model.weights.items():
            if weight.compute is None:
                self._expect(name, [model.sharding.whole_size(axis) for axis in weight.axes])
        self._host_shapes = {**family.on_host, **projections.shapes(family)}
        self._outputs_first |= {f"{each.module}.weight" for each in family.projections}
        self._shapes |= self._host_shapes

        self._adapter = Adapter()
        self._enabled: Self | None = None  # The same with its adapter, while that is disabled.
        # The tensors for which the base model has no values of its own, only an adapter's.
        self.adapter_only = frozenset[str]()
        self.has_room_to_untie = True  # The device can hold a tied head apart from the embedding.
        self._ties: dict[str, str] = {}  # This maps a tied head's name to the embedding's.
        self._tensors = self._renamed(tensors)
        head, self._embedding = _head_and_embedding(family)
        lacks_head = family.may_lack_head and not family.tied and head not in self._tensors
        if family.architecture.bidirectional:  # Many name a head in config.json, and save none.
            transform, _ = self._sources.get(_HEAD_TRANSFORM, (None, None))
            lacks_head = transform not in self._tensors
        self.has_lm_head = not (family.projections or lacks_head)
        self._tie_head(head)
        if missing := sorted(self._shapes.keys() - self._tensors.keys() - self._ties.keys()):
            raise InputError(
                f"the checkpoint lacks {_some(missing)}; it must be a whole language model, "
                "saved with the config.json beside it"
            )
        self.on_host = self._read_on_host()

    @classmethod
    def from_state_dict(
        cls,
        family: Family,
        model: Transformer | None,
        tensors: Mapping[str, LazyTensor],
        lora_config: Mapping[str, Any] | None,
        head_is_new: bool = False,
    ) -> Self:
        """The state dict may hold an adapter beside its base model.

        `head_is_new` says that the base model was saved without its classifier's head.
        """
        base, adapter = split_adapter(tensors, lora_config)
        adapter = adapter or Adapter()
        # A bias that the adapter trains has no other copy, so it serves as the base model's too.
        checkpoint = cls(family, model, {**adapter.replacements, **base})
        checkpoint._adapter = checkpoint._checked(adapter)
        own = {_rename(family, name) for name in base} | checkpoint._ties.keys()
        if head_is_new:
            own -= {family.classifier.weight}
        checkpoint.adapter_only = frozenset(checkpoint._adapter.replacements.keys() - own)
        checkpoint.on_host = checkpoint._read_on_host()
        return checkpoint

    @classmethod
    def from_base_model(
        cls,
        family: Family,
        model: Transformer | None,
        tensors: Mapping[str, LazyTensor],
        base_family: Family,
        adapter: Adapter | None,
    ) -> Self:
        """`tensors` are those of the base model alone.

        The adapter turns `base_family` into `family`, which may have another vocabulary size, or a
        classifier's head.
        """
        vocab, labels = family.architecture.vocab, len(family.labels)
        is_resized = vocab != base_family.architecture.vocab
        has_new_head = labels != len(base_family.labels)
        adapter_only: set[str] = set()
        if is_resized or has_new_head:
            lacks_head = base_family.may_lack_head or has_new_head
            base = cls(replace(base_family, may_lack_head=lacks_head), None, tensors)
            given, tensors = tensors, base.tensors(vocab if is_resized else None)
            if is_resized:
                adapter_only.add(base._embedding)
            if has_new_head:
                assert adapter
                classifier_head(family, adapter)  # This refuses an adapter without one.
                # The first of its layers may be the base model's, as BERT's pooler is.
                given = {**given, **adapter.frozen, **adapter.replacements}
                needed = projections.shapes(family)
                named = {_rename(family, name): stored for name, stored in given.items()}
                tensors |= {name: named[name] for name in needed.keys() & named.keys()}
                adapter_only.add(family.classifier.weight)
        checkpoint = cls(family, model, tensors)
        if adapter is not None:
            # The embeddings' added rows must outlast this adapter, as a later one may omit them.
            checkpoint, _ = checkpoint.updated(adapter.frozen if is_resized else {}, adapter)
        checkpoint.adapter_only = frozenset(adapter_only)
        return checkpoint

    @property
    def lora_config(self) -> Mapping[str, Any] | None:
        """The config of the last adapter."""
        return self._adapter.config

    @property
    def keeps_earlier_adapter(self) -> bool:
        """Whether an earlier adapter's values stay in use. A classifier's head is replaced."""
        return bool(self.adapter_only - {self._family.classifier.weight})

    @property
    def has_adapter(self) -> bool:
        return bool(self._adapter.names or self._adapter.frozen)

    @property
    def is_tied(self) -> bool:
        """Whether the head is the embedding's transpose, with the adapter merged in."""
        return bool(self._ties) and not self._adapter.names & {*self._ties, self._embedding}

    def project(self, vectors: np.ndarray) -> np.ndarray:
        """The family's projections of [..., width], in float64."""
        return projections.apply(self._family, self.on_host, vectors)

    def tensors(self, vocab: int | None = None) -> dict[str, LazyTensor]:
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
            if self.is_tied:
                del wanted[EMBEDDING], wanted[HEAD]
                yield EMBEDDING, Tied(self._weight(HEAD).mT)
        for name in wanted:
            yield name, self._weight(name)

    def updated(
        self, base: Mapping[str, LazyTensor], adapter: Adapter | None
    ) -> tuple[Self, list[str]]:
        """A checkpoint with these tensors of the base model, and this adapter in place of the last.

        Like `disabled` and `enabled`, it also returns the names of the weights that have changed.
        """
        if adapter is not None and adapter.is_for_classifying and not self._family.labels:
            raise InputError(
                "the adapter makes a classifier of this model, so new weights are not enough; "
                "give it to logitpack.load as adapter="
            )
        other = copy.copy(self)
        replaced = self._renamed(base, self._ties)
        other._tensors = self._tensors | replaced
        changed = self._with_ties(replaced)
        other.adapter_only = self.adapter_only - changed
        if adapter is None:  # The new values may include the adapter, so it is not added again.
            other._adapter = self._adapter.without(changed)
        else:
            if (head := self._family.classifier.weight) in self.adapter_only:
                other.adapter_only |= {head}  # The head under a PEFT model's adapter is random.
                classifier_head(self._family, adapter)  # This refuses an adapter without one.
            other._adapter = self._checked(adapter)
            changed |= self._adapted_names() | other._adapted_names()
        if not (other.is_tied or self.has_room_to_untie):
            raise InputError(
                "the adapter changes the embedding or the head that is tied to it, and the cores "
                "have no room for a second table; in a new process, give the adapter to "
                "logitpack.load as adapter= or its PEFT model to from_transformers, which choose a "
                "tp_degree with room"
            )
        # The new values are checked now, so that a refusal leaves the model as it was.
        head_bias, _ = self._sources.get("head.bias", (None, None))
        for name in [name for name in self._shapes if name in changed]:
            values = dense(other._read(name))
            if name == head_bias:
                values = values[~values.isneginf()]  # Minus infinity only bans a token.
            _check_finite(name, values)
        other.on_host = other._read_on_host()
        return other, self._our_names(changed)

    def disabled(self, for_good: bool) -> tuple[Self, list[str]]:
        """The base model. Unless it is `for_good`, `enabled` brings the adapter back."""
        if self.adapter_only:
            if self._family.classifier.weight in self.adapter_only:
                cause = "the classifier's head is the adapter's"
            elif self._embedding in self.adapter_only:
                cause = "the vocabulary was resized for the adapter"
            else:
                cause = f"training has overwritten {_some(sorted(self.adapter_only))} in memory"
            raise InputError(
                f"{cause}, so there is no base model to go back to; load that model by itself"
            )
        other, changed = copy.copy(self), self._adapted_names()
        other._adapter = Adapter()
        other._enabled = None if for_good else self
        for name in changed:
            other._read(name)  # A file that has changed is refused now, with the model as it was.
        other.on_host = other._read_on_host()
        return other, self._our_names(changed)

    def enabled(self) -> tuple[Self, list[str]]:
        """It reads nothing, so it cannot fail and leave the base model in the adapter's place."""
        assert self._enabled
        return self._enabled, self._our_names(self._enabled._adapted_names())

    def _expect(self, ours: str, shape: list[int]) -> None:
        """Note which tensor holds a weight. `shape` is the weight's, so a matrix is [in, out]."""
        is_matrix = self._weights[ours].is_matrix
        module, _, kind = ours.rpartition(".")
        source = self._family.source(module)
        theirs = f"{source.module}.{kind}"
        names = [theirs]
        if source.fused:
            names = self._experts.add(theirs, source, shape)
            shape = shape[1:]
        if source.outputs is not None:
            shape[1 if is_matrix else 0] = source.stored_outputs
        if is_matrix and source.inputs_first:
            self._inputs_first.update(names)
        elif is_matrix:
            self._outputs_first.update([theirs, *names])
            shape.reverse()
        self._sources[ours] = theirs, source
        self._shapes |= dict.fromkeys(names, tuple(shape))

    def _tie_head(self, head: str) -> None:
        embedding, tensors = self._embedding, self._tensors
        if not self.has_lm_head:
            # Back ends always hold a head. The embedding fills its place, and is never read there.
            self._ties = {head: embedding}
            for ours, (theirs, _) in self._sources.items():
                if ours.startswith("head"):
                    del self._shapes[theirs]
        # A stored head that differs is used, whatever the config says, as in transformers 5.
        elif self._family.tied and not _differ(tensors.get(head), tensors.get(embedding)):
            self._ties = {head: embedding}
            if head in tensors:
                tensors.setdefault(embedding, tensors.pop(head))

    def _weight(self, name: str) -> Values:
        weight = self._weights[name]
        if weight.compute is not None:
            return weight.compute()
        if name.startswith("head") and name != HEAD and not self.has_lm_head:
            vocab = self._family.architecture.vocab
            sizes = [axis if isinstance(axis, int) else vocab for axis in weight.axes]
            return torch.zeros(sizes, device="cpu")
        theirs, source = self._sources[name]
        values = self._read(theirs)
        if weight.is_matrix and source.inputs_first:
            values = values.mT  # Until the end, a matrix is [out, in].
        if source.outputs is not None:
            values = select_rows(values, source.outputs)
        if source.offset:
            values = dense(values, torch.float32) + source.offset
        if self._quantization == "int8" and weight.is_rounded:
            values = quantize(values, "int8")
        elif self._quantization == "int4" and (weight.is_rounded or weight.is_token_table):
            # A tied embedding is rounded as the head is, even while an adapter parts the two.
            role = HEAD if name == EMBEDDING and self._ties else name
            follows_norm = role == HEAD and self._head_follows_norm
            magnitudes = dense(self._weight(_FINAL_NORM)) if follows_norm else None
            bits = bits_in_int4(role, self._family.architecture)
            values = quantize(values, "int4", bits, magnitudes)
        return values.mT if weight.is_matrix else values

    @property
    def _head_follows_norm(self) -> bool:
        """Whether the head's rounding takes the sizes of its inputs from the last norm's weight."""
        architecture = self._family.architecture
        is_projected = architecture.embedding_width or architecture.head_transform
        reads_norm = architecture.final_norm and not is_projected
        return self._quantization == "int4" and self.has_lm_head and reads_norm

    def _adapted_names(self) -> set[str]:
        return self._adapter.names | self._with_ties(self._adapter.frozen)

    def _with_ties(self, names: Collection[str]) -> set[str]:
        return {*names, *(head for head, tied in self._ties.items() if tied in names)}

    def _our_names(self, names: set[str]) -> list[str]:
        stacks = {stack for stack, experts in self._experts.stacks.items() if names & {*experts}}
        wanted = names | stacks
        if self._head_follows_norm and self._sources[_FINAL_NORM][0] in names:
            wanted.add(self._sources[HEAD][0])
        return [ours for ours, (theirs, _) in self._sources.items() if theirs in wanted]

    def _read_on_host(self) -> dict[str, Floats]:
        """The tensors that the host computes with. They are copies of the file's values."""
        arrays = {}
        for name in self._host_shapes:
            values = dense(self._read(name), torch.float32)
            _check_finite(name, values)
            arrays[name] = values.numpy().copy()
        return arrays

    def _read(self, name: str) -> Values:
        """A tensor's values, with the adapter merged in."""
        if experts := self._experts.stacks.get(name):
            return stack_experts([self._read(expert) for expert in experts])
        adapter, tied = self._adapter, self._ties.get(name, name)
        stored = adapter.replacements.get(name) or adapter.frozen.get(tied) or self._tensors[tied]
        tensor = stored.read()
        if isinstance(tensor, Tensor) and tensor.dtype not in _DTYPES:
            raise InputError(
                f"{name} is {tensor.dtype}, but has no scales; quantised weights must be loaded "
                "from a checkpoint whose config.json has their quantization_config"
            )
        if change := adapter.changes.get(name):
            return dense(tensor) + change.delta(inputs_first=name not in self._outputs_first)
        return tensor

    def _renamed(
        self, tensors: Mapping[str, LazyTensor], ties: Mapping[str, str] | None = None
    ) -> dict[str, LazyTensor]:
        """The tensors that the model uses, checked, and under the names that it expects."""
        family = self._family
        tensors = self._experts.unfused(unwrapped(tensors), partial(_rename, family))
        known = {
            name: _rename(family, name)
            for name in tensors
            if not family.skips(name) and not _NOT_WEIGHTS.fullmatch(name)
        }
        head = family.source("head").module
        if not family.tied and f"{head}.bias" in known:  # Its parent's is then a stale copy.
            known.pop(f"{head.rpartition('.')[0]}.bias", None)
        for name in [name for name in known if known[name] not in self._shapes]:
            # Early GPTQ tools gave every projection a bias, of zeros if it had none.
            if name.endswith(".bias") and not dense(tensors[name].read()).any():
                del known[name]
        if surplus := sorted(name for name in known if known[name] not in self._shapes):
            raise InputError(
                f"the model has no place for {_some(surplus)}; the weights must be those of the "
                "language model that config.json describes, under transformers' names"
            )
        renamed: dict[str, LazyTensor] = {}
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
        """The adapter under the names that the model expects, if it fits the model."""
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
            if name not in self._outputs_first:
                shape = shape[::-1]
            self._check_shape(name, shape, f"LoRA for {name}")
        frozen = self._renamed(adapter.frozen, self._ties)
        replacements = self._renamed(adapter.replacements)
        if adapter.keeps_head_tied and self.has_lm_head:
            # The two are then one parameter, which `named_parameters` lists only once.
            for head, embedding in self._ties.items():
                if embedding in replacements:
                    replacements.setdefault(head, replacements[embedding])
        adapter = Adapter(adapter.config, changes, replacements, frozen)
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


def classifier_head(family: Family, adapter: Adapter) -> LazyTensor:
    name = family.classifier.weight
    head = adapter.replacements.get(name) or adapter.frozen.get(name)
    if head is None or len(head.shape) != 2 or not head.shape[0]:
        raise InputError(
            f"neither the adapter nor its base model has a classifier's head, the matrix {name}; "
            'train it with task_type="SEQ_CLS"'
        )
    return head


def adapter_vocab(family: Family, adapter: Adapter) -> int | None:
    """The vocabulary size that an adapter was trained with, if it touches the embedding or head."""
    head, embedding = _head_and_embedding(family)
    for name, stored in {**adapter.frozen, **adapter.replacements}.items():
        if _rename(family, name) in (head, embedding) and stored.shape:
            return stored.shape[0]
    for name, change in adapter.changes.items():
        if _rename(family, name) in (head, embedding):
            return len(change.up) if _rename(family, name) == head else change.down.shape[1]
    return None


def _head_and_embedding(family: Family) -> tuple[str, str]:
    head, embedding = family.source("head"), family.source("embedding.tokens")
    return f"{head.module}.weight", f"{embedding.module}.weight"


def _check_finite(name: str, values: Tensor) -> None:
    if not values.isfinite().all():
        raise InputError(f"{name} holds a NaN or an infinity; check the run that made it")


def _resized(stored: LazyTensor, rows: int) -> LazyTensor:
    """Like transformers' `resize_token_embeddings`, whose new rows are the old ones' mean."""

    def read() -> Tensor:
        old = dense(stored.read())
        if rows <= len(old):
            return old[:rows]
        mean = old.float().mean(0).to(old.dtype)
        return torch.cat([old, mean.expand(rows - len(old), *mean.shape)])

    return LazyTensor((rows, *stored.shape[1:]), read)


def _rename(family: Family, name: str) -> str:
    module, _, kind = name.rpartition(".")
    module = re.sub(rf"^(?:{family.prefix})\.", "", module)
    if module.endswith("LayerNorm"):
        kind = _OLD_NORM_NAMES.get(kind, kind)
    return f"{family.synonyms.get(module, module)}.{kind}"


def _differ(first: LazyTensor | None, second: LazyTensor | None) -> bool:
    if first is None or second is None or first is second:
        return False
    left, right = dense(first.read()), dense(second.read())
    return not torch.equal(left, right.to(left.dtype))


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
