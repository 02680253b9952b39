"""The types of the NumPy arrays that pass between the layers of logitpack."""

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]

NO_IDS: Ids = np.empty(0, np.int32)
