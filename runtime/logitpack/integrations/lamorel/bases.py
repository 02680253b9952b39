"""The names that a script for lamorel imports besides `Caller`."""

from typing import Any

import torch


class BaseModuleFunction(torch.nn.Module):
    """A head on the model. `Caller` sets `device` and `llm_config`, then calls `initialize`."""

    device: str
    llm_config: Any

    def initialize(self) -> None:
        raise NotImplementedError

    def forward(
        self, forward_outputs: Any, minibatch: Any, tokenized_contexts: Any, **kwargs: Any
    ) -> torch.Tensor:
        """A tensor with one row for each row of the minibatch."""
        raise NotImplementedError


class BaseUpdater:
    """A script may define one, but `Caller` refuses it."""


class BaseModelInitializer:
    """A script may define one, but `Caller` refuses it."""


def lamorel_init() -> None:
    """There are no processes to connect."""
