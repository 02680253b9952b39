"""What all contenders have in common."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar, get_args

import torch
from torch import Tensor

from benchmarks.workloads import generated
from benchmarks.workloads.workload import Kind, Workload


class Absent(Exception):
    """Says why a peer cannot run here."""


def peer_module(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise Absent(f"{name} failed to import ({error})") from error


@dataclass(frozen=True)
class Setup:
    """What logitpack runs with, and so every peer too."""

    model: str
    backend: str
    dtype: str
    device: str  # of PyTorch
    tp_degree: int
    max_length: int
    longest: int  # sequence of any workload
    batch_sizes: tuple[int, ...] | None  # to search, in place of a peer's own


class Contender:
    lm: Any  # a back end of lm-eval
    kinds: ClassVar[tuple[Kind, ...]] = get_args(Kind)
    sampled: ClassVar[bool] = False  # too slow for whole workloads
    needs_neuron: ClassVar[bool] = False
    batch_sizes: ClassVar[tuple[int, ...]] = (1,)  # in the order to try them

    def warm_up(self) -> None:
        self.answer(Workload("warm-up", "loglikelihood", [(generated.WORDS[0], " and")]), 1)

    def forget(self) -> None:
        """Drop what earlier runs have cached, so that a timed run computes everything."""

    def answer(self, workload: Workload, batch_size: int) -> list[Any]:
        if workload.kind == "logits":
            ids = torch.tensor([row for (row,) in workload.requests])
            return list(self.logits(ids).float().cpu().numpy())
        from lm_eval.api.instance import Instance

        instances = [
            Instance(workload.kind, {}, arguments, index)
            for index, arguments in enumerate(workload.requests)
        ]
        self.lm.batch_size_per_gpu = batch_size
        return list(getattr(self.lm, workload.kind)(instances, disable_tqdm=True))

    def logits(self, ids: Tensor) -> Tensor:
        """[batch, length] to [batch, length, vocabulary]."""
        raise NotImplementedError
