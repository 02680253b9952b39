"""What is left of one pack and of the caches, as groups take their shares."""

import sys
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple, Protocol

# Generation leaves this many recurrent states for the groups that score.
SPARED_STATES = 4


class Group(Protocol):
    @property
    def generates(self) -> bool: ...

    @property
    def next_call(self) -> int: ...


class Claim(NamedTuple):
    """Room that the generations of other calls must leave for `calls`, and for scores."""

    calls: Collection[int] = ()
    rows: int = 0
    sequences: int = 0
    local_rows: int = 0


@dataclass
class Budget:
    tokens: int  # This many slots are free.
    cached_keys: int  # The pack may attend to this many more cached tokens.
    encoded_keys: int  # It may attend to this many more tokens of encoder output.
    rows: int  # This many rows of the KV cache may be taken.
    spared_rows: int  # Generation leaves this many rows, so that a short score never waits.
    sequences: int  # This many more sequences may start to decode.
    claim: Claim
    first_slot: int = 0  # The next chunk starts at this slot.
    # In the local layers, this many rows may be taken, and this many rows and states read.
    local_rows: int = 0
    local_keys: int = 0
    states: int = 0
    # Each started group and each running sequence holds a state. There is room for this many more.
    state_holders: int = sys.maxsize

    def rows_for(self, group: Group) -> int:
        return self.rows - self._left_by(group, self.spared_rows, self.claim.rows)

    def local_rows_for(self, group: Group) -> int:
        return self.local_rows - self._left_by(group, self.spared_rows, self.claim.local_rows)

    def sequences_for(self, group: Group) -> int:
        places = min(self.sequences, self.state_holders - SPARED_STATES)
        return places - self._left_by(group, 0, self.claim.sequences)

    def may_start(self, group: Group) -> bool:
        """A group that generates must leave a state for its first sequence."""
        return self.state_holders > self._left_by(group, SPARED_STATES + 1, 0)

    def _left_by(self, group: Group, spared: int, claimed: int) -> int:
        if not group.generates:
            return 0
        return spared + (0 if group.next_call in self.claim.calls else claimed)
