"""What the model predicted at each row of the KV cache, so that a cached prompt needs no head."""

import numpy as np

from logitpack.arrays import Ids, Mask
from logitpack.engine.request import OutputSpec, TokenOutputs

_MOST_ALTERNATIVES = 128  # A row keeps at most this many, which take a kilobyte.


class Predictions:
    """A row has the outputs of the last request that scored a token there.

    They answer a later request at the same temperature that wants no more of them, if its token is
    the same one or is among the alternatives.
    """

    def __init__(self, rows: int) -> None:
        self._counts = np.zeros(rows, np.int32)  # of alternatives; a row without outputs has 0
        self._temperatures = np.zeros(rows, np.float64)
        self._tokens = np.zeros(rows, np.int32)
        self._logprobs = np.zeros(rows, np.float32)
        self._ranks = np.zeros(rows, np.int32)  # One that was not asked for is 0.
        self._entropies = np.zeros(rows, np.float32)  # One that was not asked for is NaN.
        # These two get more columns when a request first wants more.
        self._top_ids = np.zeros((rows, 1), np.int32)
        self._top_logprobs = np.zeros((rows, 1), np.float32)

    def forget(self, rows: Ids) -> None:
        self._counts[rows] = 0

    def store(self, rows: Ids, spec: OutputSpec, found: TokenOutputs) -> None:
        count, index = min(spec.top_k, _MOST_ALTERNATIVES), rows.astype(np.intp)
        if count > self._top_ids.shape[1]:
            self._top_ids = self._widened(self._top_ids, count)
            self._top_logprobs = self._widened(self._top_logprobs, count)
        self._counts[index], self._temperatures[index] = count, spec.temperature
        self._tokens[index], self._logprobs[index] = found.token_ids, found.logprobs
        self._ranks[index] = found.ranks if spec.ranks else 0
        self._entropies[index] = found.entropies if spec.entropy else np.nan
        self._top_ids[index, :count] = found.top_ids[:, :count]
        self._top_logprobs[index, :count] = found.top_logprobs[:, :count]

    def has(self, rows: Ids, spec: OutputSpec, targets: Ids) -> Mask:
        """Whether each row has all that `spec` wants, for its one of `targets`."""
        if not spec.top_k:
            return np.zeros(len(rows), np.bool_)
        index = rows.astype(np.intp)
        known: Mask = self._counts[index] >= spec.top_k
        if not known.any():
            return known
        is_own = self._tokens[index] == targets
        if spec.ranks:
            is_own &= self._ranks[index] > 0
        if spec.entropy:
            known &= ~np.isnan(self._entropies[index])
        known &= is_own | (self._top_ids[index, : spec.top_k] == targets[:, None]).any(1)
        known &= self._temperatures[index] == spec.temperature
        return known

    def get(self, rows: Ids, spec: OutputSpec, targets: Ids) -> TokenOutputs:
        """They mean nothing at a row that lacks them."""
        top = rows, slice(spec.top_k)
        top_ids, top_logprobs = self._top_ids[top], self._top_logprobs[top]
        logprobs, ranks = self._logprobs[rows], self._ranks[rows]
        listed, places = (top_ids == targets[:, None]).nonzero()
        logprobs[listed], ranks[listed] = top_logprobs[listed, places], places + 1
        entropies = self._entropies[rows] if spec.entropy else None
        return TokenOutputs(
            targets, logprobs, top_ids, top_logprobs, entropies, ranks=ranks if spec.ranks else None
        )

    def _widened(self, table: np.ndarray, columns: int) -> np.ndarray:
        """Only the rows in use are copied, so the others go on taking no memory."""
        wider, used = np.zeros((len(table), columns), table.dtype), np.flatnonzero(self._counts)
        wider[used, : table.shape[1]] = table[used]
        return wider
