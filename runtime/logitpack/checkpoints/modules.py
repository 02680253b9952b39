"""The modules that follow the pooling in a sentence-transformers folder. They run on the host."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from logitpack.checkpoints.files import all_tensors, find_weight_files
from logitpack.checkpoints.location import Location
from logitpack.errors import InputError

KINDS = ("Dense", "LayerNorm", "Normalize", "Dropout")
EMBEDDING = "sentence_embedding"  # Modules pass the pooled vector on under this name.


class Module(nn.Module):
    """Its parameters have the names that they have in the folder."""

    inputs: int | None = None  # These are the widths of a module that has weights.
    outputs: int | None = None
    digest: str  # It covers the module's kind, settings and weights.


class Normalize(Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=-1)


class LayerNorm(Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.inputs = self.outputs = config["dimension"]
        self.norm = nn.LayerNorm(config["dimension"])

    def forward(self, vectors: Tensor) -> Tensor:
        normed: Tensor = self.norm(vectors)
        return normed


class Dense(Module):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.inputs, self.outputs = inputs, outputs = config["in_features"], config["out_features"]
        self.linear = nn.Linear(inputs, outputs, bias=config.get("bias", True))
        self.activation_function = activation(config.get("activation_function", "torch.nn.Tanh"))
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = (
                nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, False)
            )

    def forward(self, vectors: Tensor) -> Tensor:
        output: Tensor = self.activation_function(self.linear(vectors))
        return output if self.residual is None else output + self.residual(vectors)


def activation(name: Any) -> nn.Module:
    """`name` is a class's full name, such as "torch.nn.modules.activation.Tanh"."""
    short = str(name).rpartition(".")[2]
    if short == "Identity" or short in nn.modules.activation.__all__:
        takes_arguments = short in ("MultiheadAttention", "Threshold")
        if name.startswith("torch.nn.") and not takes_arguments:
            module: nn.Module = getattr(nn, short)()
            return module.eval()
    raise InputError(
        f"it names the activation {name!r:.100}, but logitpack runs only those of torch.nn"
    )


def read_module(location: Location, kind: str, path: str, output: str = EMBEDDING) -> Module:
    """The module must read the pooled vector, and pass it on under the name `output`."""
    config = location.read_json(f"{path}/config.json")
    source = config.get("module_input_name") or EMBEDDING
    target = config.get("module_output_name") or source
    if (source, target) != (EMBEDDING, output):
        raise InputError(
            f"its module {path} makes {target} of {source}, not {output} of {EMBEDDING}"
        )
    if kind == "Normalize":
        module: Module = Normalize()
        module.digest = kind
        return module
    if not config:
        raise location.missing(f"it lacks {path}/config.json")
    with torch.device("meta"):  # Random weights would advance the caller's generator.
        module = Dense(config) if kind == "Dense" else LayerNorm(config)
    files = find_weight_files(location, f"{path}/model.safetensors", f"{path}/pytorch_model.bin")
    weights, digest = {}, hashlib.sha256(json.dumps([kind, config], sort_keys=True).encode())
    for name, tensor in sorted(all_tensors(files).items()):
        values = tensor.read()
        assert isinstance(values, Tensor)
        weights[name] = values.to(torch.float32, copy=True)
        digest.update(weights[name].numpy().tobytes())
    try:
        module.load_state_dict(weights, assign=True)
    except RuntimeError:
        raise InputError(f"the weights in {path} do not fit its config.json") from None
    module.digest = digest.hexdigest()
    return module.requires_grad_(False)
