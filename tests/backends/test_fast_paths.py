"""A setting that a fast path does not know must take effect all the same."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from logitpack.backends.torch import attention
from logitpack.backends.torch.attention import Visibility
from logitpack.backends.torch.kernels import find_kernels
from logitpack.backends.torch.operations import NativeOperations, Operations
from logitpack.layers import basic
from logitpack.layers.architecture import Architecture, Layer
from logitpack.layers.attention import attend as plain_attend
from logitpack.layers.basic import FeedForward, Linear, Norm
from logitpack.layers.transformer import Transformer
from logitpack.layers.vocabulary import Head

pytestmark = pytest.mark.skipif(not find_kernels(), reason="the kernels are not built")

SIZES = {"vocab": 9, "width": 8, "inner": 8, "heads": 2, "kv_heads": 1, "head_dim": 4}
REST = {"max_positions": 8, "norm": "rms", "norm_eps": 1e-5, "activation": "silu"}
MODULES = [
    ("decoder.blocks.0.attention.query", Linear),
    ("decoder.blocks.0.feed_forward", FeedForward),
    ("decoder.blocks.0.feed_forward.down", Linear),
    ("decoder.final.norm", Norm),
    ("head", Head),
]


def fast_and_plain(change=lambda model: None, **settings):
    torch.manual_seed(0)
    architecture = Architecture(layers=(Layer(1.0),), **SIZES | REST | settings)
    models = [Transformer(architecture, 1, torch.float32, 8) for _ in range(2)]
    for model in models:
        change(model)
    pair = NativeOperations(models[0], *find_kernels()), Operations(models[1], torch.device("cpu"))
    for name, weight in models[1].weights.items():
        values = torch.randn([models[1].sharding.size(axis) for axis in weight.axes])
        for operations in pair:
            operations.install(name, values)
    return pair


def assert_same(pair, path):
    x, path = torch.randn(3, 8), path.removesuffix(".down")
    torch.testing.assert_close(*(each.model.get_submodule(path)(x) for each in pair))


@pytest.mark.parametrize(("path", "kind"), MODULES)
def test_a_new_attribute_takes_effect(monkeypatch, path, kind):
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda m, x: forward(m, x) + getattr(m, "shift", 0))
    assert_same(fast_and_plain(lambda m: setattr(m.get_submodule(path), "shift", 3.0)), path)


@pytest.mark.parametrize(("path", "kind"), MODULES)
def test_a_subclass_runs_its_own_forward(path, kind):
    shifted = type("Shifted", (kind,), {"forward": lambda m, x: kind.forward(m, x) + 3})
    pair = fast_and_plain(lambda m: setattr(m.get_submodule(path), "__class__", shifted))
    assert_same(pair, path)


@pytest.mark.parametrize(("path", "kind"), MODULES)
def test_a_setting_that_is_off_keeps_the_kernels(path, kind):
    fast, _ = fast_and_plain(lambda m: setattr(m.get_submodule(path), "shift", None))
    assert not isinstance(fast.model.get_submodule(path), kind)


def test_a_new_activation_takes_effect(monkeypatch):
    monkeypatch.setitem(basic.ACTIVATIONS, "sine", torch.sin)
    assert_same(fast_and_plain(activation="sine"), "decoder.blocks.0.feed_forward")


@dataclass(frozen=True)
class LayerWithTemperature(Layer):
    temperature: float = 1.0


@pytest.mark.parametrize("temperature", [1.0, 4.0])
def test_a_new_field_of_a_layer_takes_effect(monkeypatch, temperature):
    calls = []

    def attend(query, parts, layer, *rest):
        calls.append(layer)
        scaled = replace(layer, scale=layer.scale / layer.temperature)
        return plain_attend(query, parts, scaled, *rest)

    monkeypatch.setattr(attention, "attend", attend)
    slots = np.arange(5, dtype=np.int32)
    visibility = Visibility(
        np.stack([slots, slots]), np.stack([slots, slots, slots + 5, slots]), None
    )
    for operations in fast_and_plain():
        query, cache = torch.randn(5, 2, 4), torch.randn(5, 8)
        run = operations.attention(visibility)
        found = run(query, None, cache, LayerWithTemperature(1.0, temperature=temperature))
        torch.testing.assert_close(found, run(query, None, cache, Layer(1 / temperature)))
    assert len(calls) == (0 if temperature == 1 else 2)  # At its default it costs no speed.
