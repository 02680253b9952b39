"""What a head is given, laid out as lamorel does it and computed only if the head reads it.

A head for a causal model finds the last token of the context in column 0 if inputs are
pre-encoded, and otherwise in column `len(tokenized_contexts[0]["input_ids"])`. lamorel gets there
by cutting that token off the contexts. We keep it, and put one more column of padding on the left:

    tokenized_contexts    . a b        c d e
    input_ids           . . a b X Y  . c d e Z .      pre-encoded:  b X Y  e Z .
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from logitpack.arguments import numbered
from logitpack.integrations._adapting import lacking, padded
from logitpack.model import Model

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
