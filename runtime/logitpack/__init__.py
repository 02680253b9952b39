"""A language model's logits at every position, from packed, precompiled graphs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from logitpack.errors import Error, InputError

if TYPE_CHECKING:
    from logitpack.loading import from_transformers, load
    from logitpack.model import Model
    from logitpack.results import Generation, Score, Stats

__all__ = [
    "Error",
    "Generation",
    "InputError",
    "Model",
    "Score",
    "Stats",
    "from_transformers",
    "load",
]

# Imported on first use: torch takes seconds, which `logitpack --help` should not pay.
_HOMES = {
    "Generation": "results",
    "Model": "model",
    "Score": "results",
    "Stats": "results",
    "from_transformers": "loading",
    "load": "loading",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
