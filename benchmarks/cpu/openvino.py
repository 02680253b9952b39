"""transformers' model, converted to OpenVINO and run in float32."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.contenders.contender import peer_module
from benchmarks.cpu.runner import Outcome, Runner, Scoring
from benchmarks.timing import timed
from logitpack.arrays import Floats


def _causal_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    """Sequences are padded on the right, so no mask is needed, which is OpenVINO's fastest case."""
    copies = getattr(module, "num_key_value_groups", 1)
    key, value = (x[:, :, None].expand(-1, -1, copies, -1, -1).flatten(1, 2) for x in (key, value))
    mixed = functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, scale=options.get("scaling")
    )
    return mixed.transpose(1, 2), None


class _Scorer(nn.Module):
    """As in logitpack, the head runs only at the wanted places, and no logits are copied out."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.body, self.head = model.base_model, model.get_output_embeddings()

    def forward(self, ids: Tensor, places: Tensor, targets: Tensor) -> Tensor:
        hidden = self.body(ids, use_cache=False)[0].flatten(0, 1).index_select(0, places)
        return self.head(hidden).softmax(-1).gather(1, targets[:, None])[:, 0].log()  # type: ignore[no-any-return]


class OpenVino(Runner):
    def __init__(self, name: str) -> None:
        openvino, transformers = peer_module("openvino"), peer_module("transformers")
        transformers.AttentionInterface.register("causal", _causal_attention)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="causal"
        )
        example = torch.ones(2, 8, dtype=torch.int64), torch.arange(3), torch.arange(3)
        with warnings.catch_warnings(action="ignore"):  # Tracing warns of every Python branch.
            converted = openvino.convert_model(_Scorer(model).eval(), example_input=example)
        settings = {
            "INFERENCE_PRECISION_HINT": "f32",
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        }
        self._compiled = openvino.Core().compile_model(converted, "CPU", settings)

    def settings(self, job: Scoring) -> Sequence[int]:
        """Batch sizes."""
        return [size for size in (1, 2, 4, 8, 16) if size <= len(job.windows)]

    def run(self, job: Scoring, setting: int) -> Outcome:
        return Outcome(*timed(lambda: self._score(job, setting)))

    def _score(self, job: Scoring, batch_size: int) -> Floats:
        order = sorted(range(len(job.windows)), key=lambda index: -len(job.windows[index].ids))
        answers: dict[int, Floats] = {}
        for start in range(0, len(order), batch_size):
            indices = order[start : start + batch_size]
            windows = [job.windows[index] for index in indices]
            ids, places = np.zeros((len(windows), len(windows[0].ids)), np.int64), []
            for row, window in enumerate(windows):
                ids[row, : len(window.ids)] = window.ids
                places.append(row * ids.shape[1] + np.arange(window.first_wanted, len(window.ids)))
            targets = np.concatenate(
                [each.request().continuation for each in windows], dtype=np.int64
            )
            found = self._compiled([ids, np.concatenate(places), targets])[0]
            ends = np.cumsum([len(each) for each in places])
            answers.update(zip(indices, np.split(found, ends[:-1]), strict=True))
        return np.concatenate([answers[index] for index in sorted(answers)])
