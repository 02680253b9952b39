"""Checkpoints store experts one by one, or fused. Fused tensors are read as if one by one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from logitpack.checkpoints.files import Stored
from logitpack.errors import InputError
from logitpack.families import Source
from logitpack.layers.quantization import Values, select_expert, select_rows


@dataclass
class _FusedLayout:
    shape: tuple[int, ...]  # The first axis is the experts.
    outputs_last: bool
    # For each projection in it: the name of each expert's tensor, and which outputs it has.
    parts: list[tuple[list[str], slice]] = field(default_factory=list)


class StoredExperts:
    """The names that a model's experts may have in a checkpoint."""

    def __init__(self) -> None:
        # The names of each expert's tensor, by a name with {} in place of the expert's number.
        self.stacks: dict[str, list[str]] = {}
        self._fused: dict[str, _FusedLayout] = {}

    def add(self, stack: str, source: Source, shape: Sequence[int]) -> list[str]:
        """`shape` is that of our weight: [experts, in, out], or [experts, out] for a bias."""
        assert source.fused
        names = self.stacks[stack] = [stack.format(expert) for expert in range(shape[0])]
        sizes = [*shape[1:-1], shape[-1] * source.fused.projections]
        whole = (shape[0], *(sizes if source.inputs_first else sizes[::-1]))
        name = stack.partition("{}")[0] + source.fused.name + "_bias" * stack.endswith(".bias")
        layout = self._fused.setdefault(name, _FusedLayout(whole, source.inputs_first))
        layout.parts.append((names, source.fused.outputs))
        return names

    def unfused(
        self, tensors: Mapping[str, Stored], rename: Callable[[str], str]
    ) -> dict[str, Stored]:
        """`tensors`, with each fused one replaced by its parts. Nothing is read."""
        others, parts = dict[str, Stored](), dict[str, Stored]()
        for given, stored in tensors.items():
            if (layout := self._fused.get(rename(given))) is None:
                others[given] = stored
            elif stored.shape == layout.shape:
                parts |= _split(stored, layout)
            else:
                raise InputError(
                    f"{given} has shape {list(stored.shape)}, but the config gives "
                    f"{list(layout.shape)}; use weights and a config of the same model"
                )
        if twice := [given for given in others if rename(given) in parts]:
            raise InputError(f"{twice[0]} is also in a fused tensor; give each expert only once")
        return others | parts


def _split(fused: Stored, layout: _FusedLayout) -> dict[str, Stored]:
    reader, tensors = _Reader(fused, layout.outputs_last), {}
    axis = -1 if layout.outputs_last else 0
    for names, outputs in layout.parts:
        shape = list(layout.shape[1:])
        shape[axis] //= len(layout.parts)
        for expert, name in enumerate(names):
            tensors[name] = Stored(tuple(shape), partial(reader.read, expert, outputs))
    return tensors


class _Reader:
    """Experts are read in order, and a fused tensor may have to be decoded whole. It is therefore
    kept from the first expert's turn to the last one's."""

    def __init__(self, fused: Stored, outputs_last: bool) -> None:
        self._fused, self._outputs_last = fused, outputs_last
        self._kept: Values | None = None

    def read(self, expert: int, outputs: slice) -> Values:
        kept = self._kept
        whole = self._fused.read() if kept is None or expert == 0 else kept
        self._kept = whole if expert + 1 < whole.shape[0] else None
        own = select_expert(whole, expert)
        if self._outputs_last and len(own.shape) == 2:
            return select_rows(own.mT, outputs).mT
        return select_rows(own, outputs)
