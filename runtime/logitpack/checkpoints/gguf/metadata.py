"""A GGUF file's settings for its architecture, with types checked."""

from typing import Any

from logitpack.checkpoints.gguf.file import Contents
from logitpack.errors import InputError
from logitpack.layers.quantization import dense

Settings = dict[str, Any]
ROTARY_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
# These repeat what the tensors' shapes say, or are notes from training.
_REDUNDANT = {
    "attention.value_length",
    "attention.value_length_swa",
    "rope.scaling.finetuned",
    "vocab_size",
}
_READ_ELSEWHERE = {"pooling_type"}  # It is no part of the config, since only `embed` needs it.


class Metadata:
    """The keys under the architecture's name. It notices those that nobody reads."""

    def __init__(self, contents: Contents) -> None:
        self.path, self.entries = contents.files[0].path, contents.entries
        self.architecture = str(contents.metadata.get("general.architecture"))
        prefix = f"{self.architecture}."
        self._own = {
            k[len(prefix) :]: v for k, v in contents.metadata.items() if k.startswith(prefix)
        }
        self._read = _REDUNDANT | _READ_ELSEWHERE
        self._longest_axis = max((max(each.shape) for each in self.entries.values()), default=1)

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return self._own.get(key, default)

    def size(self, key: str, default: int | None = None) -> int:
        """Of a list with one for each layer, the first. The tensors' shapes check the others."""
        size = self.get(key, default)
        size = size[0] if isinstance(size, list) and size else size
        if type(size) is not int or size < 1:
            raise InputError(
                f"{self.path} gives {self.architecture}.{key} as {size!r:.60}, where logitpack "
                "needs a positive integer; convert the model again"
            )
        # Describing a model takes memory in proportion to its sizes, before any shape is checked.
        if size > self._longest_axis and "context_length" not in key:
            raise InputError(
                f"{self.path} gives {self.architecture}.{key} as {size}, but no tensor is that "
                "large; copy or convert it again"
            )
        return size

    def by_layer(self, key: str, depth: int, default: list[Any]) -> list[Any]:
        if not isinstance(values := self.get(key, default), list) or len(values) < depth:
            raise InputError(f"{self.path} needs a {key} for each layer; convert the model again")
        return values[:depth]

    def rotary_factors(self) -> dict[str, Any]:
        """Divisors for the rotation's frequencies, which are stored as tensors."""
        names = self.entries.keys() & ROTARY_TENSORS
        return {name: dense(self.entries[name].read()).tolist() for name in names}

    def renamed(self, names: dict[str, str]) -> Settings:
        return {new: self.get(old) for old, new in names.items() if self.get(old) is not None}

    def unread(self) -> list[str]:
        return sorted(key for key in self._own.keys() - self._read if self._own[key])
