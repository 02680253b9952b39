"""Each C kernel against PyTorch, on shapes that leave every kind of remainder."""

import sys

import numpy as np
import pytest
import torch

from logitpack.backends.eager.attention import Visibility
from logitpack.backends.eager.kernels import find_kernels, instruction_sets
from logitpack.backends.eager.native import NativeOperations
from logitpack.backends.eager.operations import Operations
from logitpack.layers.architecture import Architecture, Layer
from logitpack.layers.transformer import Transformer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the kernels are built on Linux")


@pytest.fixture(params=instruction_sets())
def kernels(request, monkeypatch):
    monkeypatch.setenv("LOGITPACK_KERNELS", request.param)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.manual_seed(0)
    yield find_kernels()
    torch.set_num_threads(threads)


def both(kernels, **changes):
    """The same random model with the kernels, and with PyTorch's operations."""
    sizes = {"vocab": 9, "width": 8, "inner": 8, "heads": 1, "kv_heads": 1, "head_dim": 2}
    rest = {"max_positions": 8, "norm": "rms", "norm_eps": 1e-5, "activation": "silu"}
    architecture = Architecture(layers=(Layer(1.0),), **sizes | rest | changes)
    models = [Transformer(architecture, 1, torch.float32, 8) for _ in range(2)]
    pair = NativeOperations(models[0], *kernels), Operations(models[1], torch.device("cpu"))
    for name, weight in models[1].weights.items():
        shape = [models[1].sharding.size(axis) for axis in weight.axes]
        values = weight.compute() if weight.compute else torch.randn(shape) / shape[0] ** 0.5
        for operations in pair:
            operations.install(name, values)
    return pair


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "relu", "silu"])
@pytest.mark.parametrize(
    ("gated", "biases"), [(True, ()), (True, ("feed_forward",)), (False, ("feed_forward",))]
)
def test_feed_forward(kernels, activation, gated, biases):
    pair = both(kernels, width=37, inner=811, activation=activation, gated=gated, biases=biases)
    for rows in (0, 1, 2, 3, 4, 5, 6, 197):
        x = 3 * torch.randn(rows, 37)
        ours, theirs = (each.model.decoder.layers[0].feed_forward(x) for each in pair)
        torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "relu", "silu"])
def test_activations_hold_at_extremes_and_keep_a_nan(kernels, activation):
    pair = both(kernels, width=1, inner=1, activation=activation)
    for each in pair:
        for name in ("up", "down"):
            each.install(f"decoder.blocks.0.feed_forward.{name}.weight", torch.ones(1, 1))
    x = torch.cat([torch.linspace(-100, 100, 2001), torch.tensor([-1e9, 1e9, torch.nan])])[:, None]
    ours, theirs = (each.model.decoder.layers[0].feed_forward(x) for each in pair)
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=1e-6, equal_nan=True)


def test_a_product_does_not_depend_on_the_other_rows(kernels):
    head, x = both(kernels, width=900, vocab=70)[0].model.head, torch.randn(200, 900)
    assert torch.equal(head(x)[[0, 77, 199]], head(x[[0, 77, 199]]))


@pytest.mark.parametrize("norm", ["rms", "layer"])
@pytest.mark.parametrize("width", [3, 16, 301])
def test_norm(kernels, norm, width):
    x = torch.randn(120, width) + 5
    ours, theirs = (each.model.decoder.final(x) for each in both(kernels, norm=norm, width=width))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("columns", [1, 7, 16, 1001])
def test_summary_with_ties(kernels, columns):
    logits = (torch.randn(40, columns) * 3).round() - 1000
    ours, theirs = (each.summarise(logits, 1) for each in both(kernels))
    torch.testing.assert_close(ours, theirs)
    logits[0, -1] = torch.nan
    assert both(kernels)[0].summarise(logits, 1).moments[0, 1].isnan()


@pytest.mark.parametrize("tokens", [1, 23, 150])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "dims", "alibi", "layer"),
    [
        (6, 2, 16, 16, False, Layer(0.25)),
        (5, 5, 7, 4, False, Layer(1.0, window=9, cap=2.0)),
        (3, 1, 6, 0, True, Layer(0.5)),
    ],
)
def test_attention(kernels, tokens, heads, kv_heads, head_dim, dims, alibi, layer):
    random = np.random.default_rng(tokens)
    slots = np.arange(tokens, dtype=np.int32)
    rows = random.permutation(tokens).astype(np.int32)
    keys = np.stack([rows, slots, slots + random.integers(1, 90, tokens), slots]).astype(np.int32)
    query, key, value = (
        torch.randn(tokens, count, head_dim) for count in (heads, kv_heads, kv_heads)
    )
    angles = torch.randn(tokens, dims) if dims else None
    results = []
    for each in both(kernels, heads=heads, kv_heads=kv_heads, head_dim=head_dim, alibi=alibi):
        attention = each.attention(
            Visibility(np.stack([slots, slots]), keys, each.model.decoder.positions)
        )
        store = torch.empty(tokens, 2 * kv_heads * head_dim)
        attention.store(key, value, angles, store, torch.from_numpy(rows))
        results.append((store, attention(query, angles, store, layer)))
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-5)


def test_bad_arrays_are_refused(kernels):
    _, module = kernels
    x, store = np.zeros((1, 1, 4), np.float32), np.zeros((2, 8), np.float32)
    with pytest.raises(ValueError, match="out of range"):
        module.store(x, x, None, store, np.array([2], np.int32), 1)
    with pytest.raises(ValueError, match="shapes"):
        module.norm(store, store[0, :7], None, store, 0.0, 1)
    with pytest.raises(ValueError, match="type"):
        module.norm(store.astype(float), store[0], None, store, 0.0, 1)
