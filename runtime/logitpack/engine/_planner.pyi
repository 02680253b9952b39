import numpy as np
from numpy.typing import NDArray

def plan(tokens: NDArray[np.int32], sequences: NDArray[np.int32], /) -> dict[str, bytearray]:
    """Return the int32 arrays of `Plan` in kernels/planner/plan.h, by name.

    `sequences` holds the five fields of each `Sequence`, end to end. The GIL is released, so no
    other thread may write to the arguments.
    """
