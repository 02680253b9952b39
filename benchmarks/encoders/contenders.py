"""logitpack and sentence-transformers' back ends, each from text to float32 values."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple

import torch

import logitpack
from benchmarks import machine
from benchmarks.contenders.contender import peer_module
from benchmarks.cpu.runner import Outcome, Runner
from benchmarks.timing import timed
from logitpack.errors import Error

Task = Literal["embed", "rerank"]
Inputs = list[str] | list[tuple[str, str]]


class Setting(NamedTuple):
    batch_size: int
    graph: str = ""  # ONNX's level of optimisation


class Ours(Runner):
    """Inputs are cut to `max_length`, as sentence-transformers cuts them."""

    def __init__(self, task: Task, name: str, max_length: int) -> None:
        self._model = logitpack.load(name, backend="torch", device="cpu", dtype="float32")
        self._answer = self._model.embed if task == "embed" else self._model.classify
        self._max_length = max_length

    def info(self) -> dict[str, Any]:
        return self._model.info | {
            "threads": torch.get_num_threads(),
            "pytorch_instructions": torch.backends.cpu.get_cpu_capability(),
        }

    def tokens_computed(self) -> int:
        return self._model.stats.tokens_computed

    def run(self, job: Inputs, setting: None) -> Outcome:
        self._model.reset_prefix_cache()
        seconds, values = timed(lambda: self._answer(job, truncate_to=self._max_length))
        return Outcome(seconds, values=values)


class SentenceTransformers(Runner):
    """Its default back end, which is PyTorch."""

    def __init__(self, task: Task, name: str) -> None:
        self._library, self._task = peer_module("sentence_transformers"), task
        self._models = self._load(name)

    def info(self) -> dict[str, Any]:
        model = next(iter(self._models.values()))
        length = getattr(model, "max_seq_length", None) or model.max_length
        versions = machine.describe()["versions"]
        return {"max_length": length, "graphs": list(self._models), "versions": versions}

    def run(self, job: Inputs, setting: Setting) -> Outcome:
        model = self._models[setting.graph]
        options = {"batch_size": setting.batch_size, "show_progress_bar": False}
        if self._task == "embed":
            seconds, values = timed(lambda: model.encode(job, **options))
        else:
            logits = torch.nn.Identity()
            seconds, values = timed(lambda: model.predict(job, activation_fn=logits, **options))
        return Outcome(seconds, values=values.reshape(len(job), -1))

    def _load(self, name: str) -> dict[str, Any]:
        return {"": self._model(name, "torch", dtype=torch.float32)}

    def _model(self, name: str, backend: str, **options: Any) -> Any:
        kind = "SentenceTransformer" if self._task == "embed" else "CrossEncoder"
        build = getattr(self._library, kind)
        return build(name, device="cpu", backend=backend, model_kwargs=options)


class Onnx(SentenceTransformers):
    """ONNX Runtime optimises every graph as it loads it.

    Optimum's O2 also fuses attention and the norms beforehand, and O3 approximates GELU as well.
    """

    _LEVELS: Sequence[str] = ("O2", "O3")

    def _load(self, name: str) -> dict[str, Any]:
        runtime = peer_module("onnxruntime")
        runtime.disable_telemetry_events()
        peer_module("optimum.onnxruntime")
        session = runtime.SessionOptions()
        session.intra_op_num_threads = torch.get_num_threads()
        session.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options = {"provider": "CPUExecutionProvider", "session_options": session}
        plain = self._model(name, "onnx", export=True, **options)
        models = {"plain": plain}
        with TemporaryDirectory() as folder:
            plain.save_pretrained(folder)
            for level in self._LEVELS:
                self._library.export_optimized_onnx_model(plain, level, folder)
                file = str(Path("onnx", f"model_{level}.onnx"))
                models[level] = self._model(folder, "onnx", file_name=file, **options)
        return models


class OpenVino(SentenceTransformers):
    def _load(self, name: str) -> dict[str, Any]:
        peer_module("optimum.intel.openvino")
        # By default it computes in bfloat16 where the processor can.
        config = {
            "INFERENCE_PRECISION_HINT": "f32",
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        }
        model = self._model(name, "openvino", export=True, load_in_8bit=False, ov_config=config)
        compiled = model.transformers_model.request
        precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        if precision != "f32":
            raise Error(f"OpenVINO computes in {precision} here, so it cannot be compared")
        return {"": model}


PEERS = {"torch": SentenceTransformers, "onnx": Onnx, "openvino": OpenVino}
