"""logitpack, through its lm-eval back end, which tokenises as the peers do."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks import arithmetic
from benchmarks.contenders.contender import Contender
from benchmarks.workloads.census import Census
from benchmarks.workloads.window import Window
from benchmarks.workloads.workload import Arguments, Kind, Workload
from logitpack import Model, Stats
from logitpack.backends.choice import choose
from logitpack.errors import import_extra
from logitpack.families import describe
from logitpack.tools import estimate

NAME = "logitpack"


class Ours(Contender):
    def __init__(self, name: str, options: dict[str, Any], generate: bool) -> None:
        integration = import_extra("logitpack.integrations.lm_eval", "eval", "a comparison")
        self.lm = integration.LogitpackLM(name, **options)
        self._model: Model = self.lm.model
        self._model.warm_up(generate=generate)
        self._device = choose(self._model.backend, options.get("device"))[1] or torch.device("cpu")

    def logits(self, ids: Tensor) -> Tensor:
        return self._model.logits(ids)

    def info(self) -> dict[str, Any]:
        return self._model.info | {
            "max_length": self.lm.max_length,
            "torch_device": str(self._device),
            "threads": torch.get_num_threads(),
        }

    def stats(self) -> Stats:
        return self._model.stats

    def forget(self) -> None:
        self._model.reset_prefix_cache()

    def rate(self) -> float | None:
        """The peak FLOPS: published for NeuronCores, and measured for a CPU in float32."""
        info = self._model.info
        if "neuron" in info["backend"]:
            return estimate.FLOPS[info["dtype"]] * int(info["tp_degree"] * info["dp_degree"])
        is_measured = self._device.type == "cpu" and info["dtype"] == "float32"
        return arithmetic.peak_flops() if is_measured else None

    def census(self, workload: Workload) -> Census:
        windows = [self._windows(workload.kind, each) for each in workload.requests]
        flops = None
        if workload.kind != "generate_until" and not self._model.is_encoder_decoder:
            tree = arithmetic.Tree.of([window for own in windows for window in own])
            flops = arithmetic.necessary_flops(describe(self._model.config).architecture, tree)
        return Census.of(workload.kind, windows, flops)

    def _windows(self, kind: Kind, arguments: Arguments) -> list[Window]:
        """What one forward per sequence would be fed."""
        from lm_eval import utils

        lm, first = self.lm, arguments[0]
        if kind == "logits":
            return [Window(np.array(first, np.int32), 0)]
        if kind == "generate_until":
            pairs = [(lm.tok_encode(first), [0])]  # the prompt, and whatever follows it
        elif kind == "loglikelihood_rolling":
            ids, start = lm.tok_encode(first), lm.prefix_token_id
            overlapping = utils.get_rolling_token_windows(ids, start, lm.max_length, 1)
            pairs = list(map(utils.make_disjoint_window, overlapping))
        elif first:
            pairs = [lm._encode_pair(*arguments)]
        else:
            pairs = [([lm.prefix_token_id], lm.tok_encode(arguments[1], False))]
        fed = [((context + targets)[:-1][-lm.max_length :], targets) for context, targets in pairs]
        return [Window(np.array(ids, np.int32), max(len(ids) - len(own), 0)) for ids, own in fed]
