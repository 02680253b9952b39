"""The tokens of one sequence, as a model without prefix sharing would be fed them."""

from typing import NamedTuple

import numpy as np

from logitpack.arrays import Ids
from logitpack.engine.request import OutputSpec, Request


class Window(NamedTuple):
    ids: Ids
    first_wanted: int  # Log-probabilities are wanted from this position on.

    def request(self) -> Request:
        """The token that follows the last is not known, so id 0 is scored there."""
        prompt, rest = self.ids[: self.first_wanted + 1], self.ids[self.first_wanted + 1 :]
        return Request(prompt, np.append(rest, np.int32(0)), OutputSpec(top_k=1))
