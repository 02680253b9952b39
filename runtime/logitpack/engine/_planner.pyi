import numpy as np
from numpy.typing import NDArray

def plan(tokens: NDArray[np.int32], sequences: NDArray[np.int32], /) -> dict[str, bytearray]:
    """Return the int32 arrays of `Plan` in kernels/planner/plan.h, by name.

    `sequences` holds the five fields of each `Sequence`, end to end. The GIL is released, so no
    other thread may write to the arguments.
    """

# These are described in kernels/planner/prefix_cache.h. `entries` holds a `Row` for each row.

def match(
    entries: NDArray[np.void],
    is_cached: NDArray[np.bool_],
    path: NDArray[np.int64],
    tokens: NDArray[np.int32],
    depths: NDArray[np.int32],
    rows: NDArray[np.int32],
    end_ids: NDArray[np.int32],
    first: int,
    most_missed: int,
    /,
) -> int: ...
def insert(
    entries: NDArray[np.void],
    is_cached: NDArray[np.bool_],
    path: NDArray[np.int64],
    tokens: NDArray[np.int32],
    depths: NDArray[np.int32],
    rows: NDArray[np.int32],
    /,
) -> None: ...
def forget(
    entries: NDArray[np.void], is_cached: NDArray[np.bool_], rows: NDArray[np.int32], /
) -> None: ...
def join_shards(
    moments: NDArray[np.float32],
    log_totals: NDArray[np.float64],
    entropies: NDArray[np.float32],
    mask: float,
    /,
) -> None:
    """Fill `log_totals` and `entropies` from [slots, shards, 3]. See kernels/planner/shards.h."""
