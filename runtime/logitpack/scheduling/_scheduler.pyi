import numpy as np
from numpy.typing import NDArray

def plan(
    tokens: NDArray[np.int32],
    lengths: NDArray[np.int32],
    first_wanted: NDArray[np.int32],
    buckets: NDArray[np.int32],
    /,
) -> dict[str, bytearray]:
    """Return the int32 arrays of `Plan` in kernels/scheduler/plan.h, by name.

    `tokens` holds the sequences end to end, and `buckets` holds (tokens, cache rows) pairs end to
    end, cheapest first. The GIL is released, so no other thread may write to the arguments.
    """
