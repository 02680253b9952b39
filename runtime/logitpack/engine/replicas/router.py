"""Chooses a replica for each request: the one that holds its prefix, while loads stay even."""

import zlib
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from logitpack.engine.plan import Plan
from logitpack.engine.request import Request

_BLOCK = 8  # Prefixes are remembered in whole blocks of this many tokens.
_SLOTS_PER_NEW_TOKEN = 16  # A decode step of 32 sequences costs about as much as a pack of 512.


class Router:
    """It remembers hashes of the prefixes that it sent. A wrong guess costs only time."""

    def __init__(self, replicas: int, pack: int, prefix_cache: int) -> None:
        self.loads = [0] * replicas  # the cost of each replica's unfinished requests, in tokens
        self._pack, self._capacity = pack, replicas * prefix_cache // _BLOCK
        self._holders = OrderedDict[int, int]()  # least recently used first

    def clear(self) -> None:
        self._holders.clear()

    def route(self, requests: Sequence[Request]) -> list[tuple[int, int, int]]:
        """Each request's index, replica and cost. The cost has been added to `loads`.

        Replicas take runs of the sorted requests, so that few prefixes are computed twice. Work
        for one pack is not split.
        """
        sequences = [_with_encoder_input(request) for request in requests]
        plan = Plan(sequences)
        order, shared = plan.order.tolist(), plan.shared.tolist()
        chains, hits, costs = [], [], []
        chain = [0]  # The hashes of the current sequence's first 0, 1, 2, ... blocks.
        for index, common, length in zip(order, shared, plan.lengths.tolist(), strict=True):
            del chain[common // _BLOCK + 1 :]
            known = len(chain)
            if self._capacity and length // _BLOCK >= known:
                ids = np.append(sequences[index].prompt, sequences[index].continuation)
                for block in ids[(known - 1) * _BLOCK : length - length % _BLOCK].reshape(
                    -1, _BLOCK
                ):
                    chain.append(zlib.crc32(block.data, chain[-1]))
            found = [depth for depth in range(known, len(chain)) if chain[depth] in self._holders]
            hit = max(found, default=known - 1)
            chains.append(chain[known:])
            hits.append((hit * _BLOCK, self._holders.get(chain[hit])))
            decoding = requests[index].decode_rows() * _SLOTS_PER_NEW_TOKEN
            costs.append(length - max(common, hit * _BLOCK) + max(decoding, 0))

        loads, routes, replica = self.loads, [], None
        even = max((sum(loads) + sum(costs)) / len(loads), self._pack)
        for index, common, (hit, holder), cost, hashes in zip(
            order, shared, hits, costs, chains, strict=True
        ):
            # A replica may go over its share by as many tokens as moving would compute again.
            if hit > common and holder is not None and loads[holder] <= even + hit:
                replica = holder
            elif replica is None or loads[replica] + cost / 2 > even + common:
                replica = loads.index(min(loads))
            loads[replica] += cost
            routes.append((index, replica, cost))
            for each in reversed(hashes):
                self._holders[each] = replica
                self._holders.move_to_end(each)
            while len(self._holders) > self._capacity:
                self._holders.popitem(last=False)
        return routes


def _with_encoder_input(request: Request) -> Request:
    if request.input_embeds is not None:  # Images share nothing, though their ids are the same.
        mark = np.array([zlib.crc32(request.input_embeds.tobytes()) >> 1], np.int32)
        return replace(request, prompt=np.concatenate([mark, request.prompt[1:]]))
    if request.encoder_ids is None:
        return request
    # An encoder shares whole inputs only, so different ones must differ from the first id.
    mark = np.array([zlib.crc32(request.encoder_ids.tobytes()) >> 1], np.int32)
    return replace(request, prompt=np.concatenate([mark, request.encoder_ids, request.prompt]))
