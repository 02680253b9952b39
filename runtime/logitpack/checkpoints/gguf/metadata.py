"""A GGUF file's settings for its architecture, with types checked."""

import math
from typing import Any, NoReturn

from logitpack.checkpoints.gguf.file import Contents
from logitpack.errors import InputError
from logitpack.families import limits
from logitpack.layers.quantization import dense

Settings = dict[str, Any]
ROTARY_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_LIMITS = {
    "attention.head_count": limits.HEADS,
    "attention.head_count_kv": limits.HEADS,
    "attention.key_length": limits.HEAD_SIZE,
    "attention.key_length_swa": limits.HEAD_SIZE,
    "attention.shared_kv_layers": limits.LAYERS,
    "attention.sliding_window": limits.ANY_SIZE,
    "block_count": limits.LAYERS,
    "context_length": limits.POSITIONS,
    "expert_count": limits.EXPERTS,
    "rope.scaling.original_context_length": limits.POSITIONS,
    "ssm.group_count": limits.HEADS,
    "ssm.time_step_rank": limits.HEADS,
    "vocab_size": limits.VOCABULARY,
}


class Metadata:
    """The keys under the architecture's name."""

    def __init__(self, contents: Contents) -> None:
        self.path, self.entries = contents.files[0].path, contents.entries
        self.architecture = str(contents.metadata.get("general.architecture"))
        prefix = f"{self.architecture}."
        self._own = {
            k[len(prefix) :]: v for k, v in contents.metadata.items() if k.startswith(prefix)
        }

    def get(self, key: str, default: Any = None) -> Any:
        return self._own.get(key, default)

    def size(self, key: str, default: int | None = None) -> int:
        """Of a list with one for each layer, the first. The tensors' shapes check the others."""
        size = self.get(key, default)
        size = size[0] if isinstance(size, list) and size else size
        if type(size) is not int or size < 1:
            self.refuse(key, "logitpack needs a positive integer; convert the model again")
        if size > (most := _LIMITS.get(key, limits.WIDTH)):
            self.refuse(key, f"logitpack's limit for it is {most:,}; copy or convert it again")
        return size

    def optional_size(self, key: str) -> int | None:
        """As in llama.cpp, 0 counts as absent."""
        return self.size(key) if self.get(key) else None

    def number(self, key: str, default: float) -> float:
        number: float = self.get(key, default)
        if type(number) not in (int, float) or not 0 < number < math.inf:
            self.refuse(key, "logitpack needs a positive number; convert the model again")
        return number

    def optional_number(self, key: str, default: float = 0.0) -> float | None:
        """None if it is 0, which turns a setting off."""
        return self.number(key, default) if self.get(key, default) else None

    def by_layer(self, key: str, depth: int, default: list[Any]) -> list[Any]:
        if not isinstance(values := self.get(key, default), list) or len(values) < depth:
            raise InputError(f"{self.path} needs a {key} for each layer; convert the model again")
        return values[:depth]

    def rotary_factors(self) -> dict[str, Any]:
        """Divisors for the rotation's frequencies, which are stored as tensors."""
        names = self.entries.keys() & ROTARY_TENSORS
        return {name: dense(self.entries[name].read()).flatten().tolist() for name in names}

    def require(self, key: str, value: Any) -> None:
        """Refuse a key that llama.cpp applies, unless it is absent or has the `value` we use."""
        if self.get(key, value) != value:
            self.refuse(key, f"logitpack computes only {value!r}; try the original checkpoint")

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise InputError(
            f"{self.path} gives {self.architecture}.{key} as {self.get(key)!r:.60}, but {reason}"
        )
