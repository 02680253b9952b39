"""The CPU's answers, and how far a device's may be from them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from logitpack.backends.config import EngineConfig
from logitpack.errors import Error
from logitpack.loading import load
from logitpack.model import Model
from logitpack.options import SCORE_SETTINGS
from logitpack.tools.selftest.report import Skip
from logitpack_compiler.memory import free_memory

# The limits are in nats. In float32, CPUs differ by 3e-3 on checkpoints with large logits.
_FLOAT32_WORST = 1e-2
# In 16 bits, the mean error may be this, or a multiple of the CPU's own error in that type.
_HALF_MEAN = 0.05
_TIMES_THE_CPU = 2

Values = NDArray[np.floating]


class Reference:
    """The same checkpoint on the CPU, with the torch back end. It is loaded when first needed."""

    def __init__(self, name: str, options: dict[str, Any], config: EngineConfig) -> None:
        self._name = name
        self._layout = config.layout
        shared = ("revision", "adapter", "gguf_file", *SCORE_SETTINGS)
        self._options = {key: options[key] for key in shared if key in options}
        weights = sum(weight.numel() for weight in config.model().parameters())
        self._weight_count = weights * self._layout.tp_degree
        self._binaries_are_checked = config.capabilities.compiles
        self._models: dict[torch.dtype, Model] = {}

    def compare(
        self, values: Values, ask: Callable[[Model], Values], relative: bool = False
    ) -> str:
        """`values` are the device's, and `ask` gets what they should be from the CPU's model.

        Hidden states have no unit, so they are `relative`: 1 is the CPU's root mean square.
        """
        needed = self._weight_count * torch.float32.itemsize
        if not self._models and free_memory() < 1.2 * needed:
            if self._binaries_are_checked:
                return "its binaries agree with the CPU, compared a layer at a time"
            raise Skip(f"it ran, but a comparison needs {needed / 2**30:.0f} GiB on the host")
        expected = ask(self._model(torch.float32))
        unit = float(np.sqrt(np.square(expected).mean())) if relative else 1.0
        differences = np.abs(values - expected) / unit
        mean, worst = differences.mean(), differences.max()
        found = f"{values.size:,} values, off the CPU by {mean:.1e} (mean) and {worst:.1e} (worst)"
        if self._layout.dtype == torch.float32:
            measure, difference, limit = "worst", worst, _FLOAT32_WORST
        else:
            measure, difference, limit = "mean", mean, _HALF_MEAN
            if mean > limit:
                rounded = ask(self._model(self._layout.dtype))
                limit = max(limit, _TIMES_THE_CPU * float(np.abs(rounded - expected).mean()) / unit)
        if not difference <= limit:  # A NaN fails too.
            raise Error(f"{found}; the {measure} may be {limit:.1e}")
        return found

    def close(self) -> None:
        for model in self._models.values():
            model.close()

    def _model(self, dtype: torch.dtype) -> Model:
        if dtype not in self._models:
            if self._models and free_memory() < 1.2 * self._weight_count * dtype.itemsize:
                raise Skip(f"it ran, but the host cannot also hold the model in {dtype}")
            options = self._options | {"dtype": dtype, "max_length": self._layout.max_length}
            self._models[dtype] = load(self._name, backend="torch", device="cpu", **options)
        return self._models[dtype]
