"""A language model's logits at every position, from packed, precompiled graphs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from logitpack.errors import Error, InputError
from logitpack.imports import collector_paused

if TYPE_CHECKING:
    from logitpack.loading import from_transformers, load
    from logitpack.model import Model, compare
    from logitpack.results import Choice, Comparison, Generation, Score, Stats

__all__ = [
    "Choice",
    "Comparison",
    "Error",
    "Generation",
    "InputError",
    "Model",
    "Score",
    "Stats",
    "compare",
    "from_transformers",
    "load",
]

# These are imported on first use, so that `logitpack --help` does not wait seconds for torch.
_HOMES = {
    "Choice": "results",
    "Comparison": "results",
    "Generation": "results",
    "Model": "model",
    "Score": "results",
    "Stats": "results",
    "compare": "model",
    "from_transformers": "loading",
    "load": "loading",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with collector_paused():
        found = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return found
