"""Pools each input's hidden states into one row, for `embed` and `classify`."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from logitpack.api import Frontend
from logitpack.arrays import NO_IDS, Floats
from logitpack.checkpoints.pooling import Pooling
from logitpack.engine.call import Call, Pending
from logitpack.engine.client import EngineClient
from logitpack.engine.request import LAST_STATE, MEAN_STATE, Request, RequestOutput, TokenOutputs
from logitpack.errors import InputError
from logitpack.text.text_pairs import Tokens

# Some modes need every token's state, even of a shared prefix. A batch asks for this many numbers.
_BATCH_NUMBERS = 2**25


class Pooler:
    """Asks the engine for no more states than the modes need, and makes vectors of them."""

    def __init__(
        self, frontend: Frontend, pooling: Pooling, projects: bool, skipped: int = 0
    ) -> None:
        """`projects` applies the family's own layers. The first `skipped` tokens are not pooled."""
        self._frontend, self._pooling = frontend, pooling
        self._projects, self._skipped = projects, skipped
        only_means = set(pooling.modes) <= {"mean", "mean_sqrt_len"}
        self._device_averages = frontend.is_encoder and only_means
        width = frontend.architecture.output_width * len(pooling.modes)
        if projects:
            width = frontend.family.projections[-1].outputs
        for module in pooling.modules:
            if module.inputs not in (None, width):
                raise InputError(
                    f"this checkpoint's {type(module).__name__} module reads {module.inputs} "
                    f'numbers, but is given {width}; leave pooling as "auto", or mend the folder'
                )
            width = module.outputs or width
        self.width = min(width, pooling.truncate_dim or width)

    def request(self, tokens: Tokens, position: int | None = None) -> Request:
        """With `position`, only that token's state is read."""
        (ids, types), salt = tokens, self._frontend.salt
        if position is None and self._pooling.modes in (("cls",), ("last",)):
            position = self._skipped if self._pooling.modes == ("cls",) else len(ids) - 1
        if position is None:
            spec = MEAN_STATE if self._device_averages else LAST_STATE
            wanted = len(ids) - self._skipped
            return Request(ids, NO_IDS, spec, wanted, token_type_ids=types, salt=salt)
        if self._frontend.is_encoder:
            return Request(
                ids, NO_IDS, LAST_STATE, token_type_ids=types, position=position, salt=salt
            )
        return Request(ids[: position + 1], NO_IDS, LAST_STATE, salt=salt)

    def batches(self, requests: Sequence[Request]) -> list[list[Request]]:
        batches, size, width = [list[Request]()], 0, self._frontend.architecture.output_width
        for request in requests:
            if size >= _BATCH_NUMBERS:
                batches.append([])
                size = 0
            batches[-1].append(request)
            size += width if self._device_averages else width * request.prompt_outputs
        return batches

    def vectors(self, requests: list[Request], outputs: list[TokenOutputs]) -> Floats:
        """[requests, width]. It multiplies in torch, so that no second pool of threads runs."""
        states = [each.hidden_states[:, 0] for each in outputs]  # Each is [positions, width].
        counts = np.array([[each.prompt_outputs] for each in requests], np.float32)
        vectors = np.hstack([self._pooled(mode, states, counts) for mode in self._pooling.modes])
        if self._projects:
            vectors = self._frontend.client.checkpoint.project(vectors)
        tensor = torch.from_numpy(vectors).float()
        for module in self._pooling.modules:
            tensor = module(tensor)
        tensor = tensor[:, : self.width]
        if self._pooling.normalize:
            tensor = torch.nn.functional.normalize(tensor, dim=-1)
        return tensor.numpy()

    def _pooled(self, mode: str, states: list[Floats], counts: Floats) -> Floats:
        if mode == "mean_sqrt_len":
            return np.asarray(self._pooled("mean", states, counts) * np.sqrt(counts))
        if mode == "cls" or self._device_averages:
            rows = [each[0] for each in states]
        elif mode == "last":
            rows = [each[-1] for each in states]
        elif mode == "max":
            rows = [each.max(0) for each in states]
        elif mode == "mean":
            rows = [each.mean(0, np.float64) for each in states]
        else:
            rows = [
                np.average(each, 0, np.arange(len(each)) + self._skipped + 1) for each in states
            ]
        return np.array(rows, np.float32)


def pending_rows(
    client: EngineClient,
    rows: Floats,
    places: Sequence[int],
    batches: Sequence[Sequence[Request]],
    rows_of: Callable[[list[Request], list[TokenOutputs]], Floats],
) -> Pending[Floats]:
    """Request i fills `rows[places[i]]`. `rows_of` is given all that leave the engine together."""
    requests = [request for batch in batches for request in batch]

    def transform(outputs: list[RequestOutput]) -> list[RequestOutput]:
        if not (sound := [each for each in outputs if not each.error]):
            return outputs
        asked = [requests[each.request] for each in sound]
        found = iter(rows_of(asked, [each.values for each in sound]))
        return [
            each if each.error else each._replace(values=TokenOutputs(hidden_states=next(found)))
            for each in outputs
        ]

    def add(output: RequestOutput) -> None:
        rows[places[output.request]] = output.values.hidden_states

    call = Call(client, *batches, input_of=places.__getitem__, transform=transform)
    return Pending(call, add, lambda: rows)
