"""The types of the arrays that pass between the layers of logitpack."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

Ids = NDArray[np.int32]
Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]

NO_ROW = -1  # in a cache
NO_IDS: Ids = np.empty(0, np.int32)


def dtype_name(dtype: "torch.dtype | str") -> str:
    """The name that options, reports and JAX use, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")
