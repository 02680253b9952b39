"""What the adapters that imitate a model class have in common."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor

from logitpack.errors import Error, InputError
from logitpack.loading import Options
from logitpack.model import Model

LOAD_KEYWORDS = frozenset({*Options.__annotations__, "revision", "tokenizer"})
NO_GRADIENTS = (
    "logitpack computes no gradients; train a transformers copy of the model, and pass its "
    "state_dict to update_weights"
)


def lacking(name: str, remedy: str = "leave it out") -> InputError:
    return InputError(f"logitpack does not support {name}; {remedy}")


def refuse(options: Mapping[str, Any], remedy: str = "leave it out") -> None:
    """Name the first option that asks for anything."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise lacking(name, remedy)


def load_keywords(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that `load` takes. Any other is refused."""
    refuse({name: value for name, value in options.items() if name not in LOAD_KEYWORDS})
    return {name: value for name, value in options.items() if name in LOAD_KEYWORDS}


@contextmanager
def naming(owners: Sequence[int]) -> Iterator[None]:
    """Make an error about request i name `owners[i]`, the caller's request that it is part of."""
    try:
        yield
    except Error as error:
        if error.request is None:
            raise
        raise type(error)(error.reason, owners[error.request]) from None


def transformers_config(contents: Mapping[str, Any]) -> Any:
    """The object for the contents of a config.json."""
    return transformers.CONFIG_MAPPING[contents["model_type"]].from_dict(dict(contents))


def depth(model: Model) -> int:
    """The number of layers in the decoder."""
    config = transformers_config(model.config)
    return int(config.num_decoder_layers if model.is_encoder_decoder else config.num_hidden_layers)


def padded(
    rows: Sequence[Sequence[int]], side: str, width: int = 0, fill: int = 0
) -> tuple[Tensor, Tensor]:
    """Ids and their attention mask, [rows, the longest or `width`]."""
    width = max([width, *map(len, rows)])
    ids = torch.full((len(rows), width), fill)
    mask = torch.zeros_like(ids)
    for index, row in enumerate(rows):
        span = slice(width - len(row), width) if side == "left" else slice(len(row))
        ids[index, span], mask[index, span] = torch.tensor(row, dtype=torch.long), 1
    return ids, mask


def unpadded(ids: Tensor, mask: Tensor | None) -> list[list[int]]:
    rows = ids if mask is None else [row[kept.bool()] for row, kept in zip(ids, mask, strict=True)]
    return [row.tolist() for row in rows]
