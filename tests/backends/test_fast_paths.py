"""A fast kernel gives the result of the module that it replaces, whatever the model's settings.

When you add a setting to layers/architecture.py, add a case here that turns it on. If the results
then differ, a kernel ignores the setting, and the layer must stop naming that kernel.
"""

import sys
from collections import defaultdict
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from typing import Literal, get_args, get_origin

import numpy as np
import pytest
import torch

import logitpack
from logitpack.backends.interface import Batch, Bucket, Keys, Layout
from logitpack.backends.torch import EagerBackend
from logitpack.backends.torch.kernels import find_kernels
from logitpack.backends.torch.operations import NativeOperations, Operations
from logitpack.layers import architecture as parts
from logitpack.layers.architecture import (
    Activation,
    Architecture,
    ClampedGate,
    DeltaNet,
    Layer,
    Mixture,
    QueryGrowth,
    RelativeBias,
    Rotary,
)
from logitpack.layers.basic import Replaceable
from logitpack.layers.transformer import Transformer
from tests.support.models import tiny_checkpoint

CPU_FLAGS = Path("/proc/cpuinfo").read_text().split() if sys.platform == "linux" else []
SIZES = {"vocab": 9, "width": 16, "inner": 12, "heads": 4, "kv_heads": 2, "head_dim": 8}
OTHERS = {"max_positions": 8, "norm": "rms", "norm_eps": 1e-5, "activation": "silu"}
STEP = {"decode_step"}
BLOCK = STEP | {"block"}


def model_with(last_layer=None, **settings):
    layers = Layer(0.3), Layer(**{"scale": 0.3} | (last_layer or {}))
    return Architecture(layers=layers, **SIZES | OTHERS | settings)


def rotary(blend):
    scaled = {"magnitude": 1.5, "factor": 4.0, "turns": (0.1, 1.0), "trained_length": 16}
    return model_with({"rotary": Rotary(8, 1e2, blend=blend, still_pairs=1, **scaled)})


def mixture(**settings):
    sizes = {"experts": 4, "top_k": 2, "inner": 6}
    return model_with({"routed": True}, mixture=Mixture(**sizes | settings))


# Each case has a model, and the kernels that it must do without.
CASES = {
    "plain": (model_with(), set()),
    "sizes": (model_with(vocab=40, width=9, inner=7, heads=3, kv_heads=1, head_dim=6), set()),
    "positions": (model_with(max_positions=9, stretches=True), set()),
    "layer norm": (model_with(norm="layer", norm_eps=0.5), set()),
    **{f"norm at {at}": (model_with(norm_at=at), set()) for at in ("output", "both", "sum")},
    **{kind: (model_with(qk_norm=kind), set()) for kind in ("per_head", "all_heads")},
    **{kind: (model_with(parallel=kind), set()) for kind in ("one_norm", "two_norms")},
    **{name: (model_with(activation=name), set()) for name in ("gelu", "gelu_tanh", "relu")},
    "gated": (model_with(gated=True, biases=("qkv", "output", "feed_forward", "head")), set()),
    "bidirectional": (model_with(bidirectional=True), set()),
    "bare layer norm": (
        model_with({"attention_norm": False}, norm="layer", norm_bias=False),
        set(),
    ),
    "masked head": (model_with(head_transform="gelu", biases=("head_transform",)), set()),
    **{f"{name} head": (model_with(head_transform=name), set()) for name in get_args(Activation)},
    "token types": (model_with(token_types=2), STEP),
    "padding id": (model_with(learned_positions=True, padding_id=1), STEP),
    "scales": (model_with(embedding_scale=3.0, logit_scale=2.0, logit_cap=1.0), set()),
    "alibi": (model_with(alibi=True), set()),
    "relative bias": (model_with(relative_bias=RelativeBias(4, 6, bidirectional=False)), set()),
    "window": (model_with({"scale": 2.0, "window": 3}), set()),
    "cap": (model_with({"cap": 0.1}), set()),
    "rotary": (model_with({"rotary": Rotary(4, 1e4)}), set()),
    **{blend: (rotary(blend), set()) for blend in ("llama3", "yarn", "yarn_unrounded")},
    "no final norm": (model_with(final_norm=False), STEP),
    "embedding norm": (model_with(embedding_norm=True), STEP),
    "embedding width": (model_with(embedding_width=5), STEP),
    "learned positions": (model_with(learned_positions=True), STEP),
    "quick_gelu": (model_with(activation="quick_gelu"), BLOCK | {"feed_forward"}),
    "sinks": (model_with(sinks=True), set()),
    "value norm": (model_with(value_norm=True), BLOCK),
    "branch scale": (model_with(branch_scale=0.5), set()),
    "layer scalars": (model_with(layer_scalars=True), BLOCK),
    "attention gate": (model_with(attention_gate=True), set()),
    "layer inputs": (model_with(layer_input_width=3), BLOCK),
    "fast growth": (model_with({"query_growth": QueryGrowth(2.0, 2)}), BLOCK),
    "slow growth": (model_with({"query_growth": QueryGrowth(1.0, 3)}), BLOCK),
    "a layer's sizes": (model_with({"kv_heads": 1, "head_dim": 4, "inner": 5}), BLOCK),
    "keys as values": (model_with({"keys_as_values": True}), BLOCK),
    "shared keys": (model_with({"kv_source": 0}), BLOCK),
    "encoder": (model_with(encoder=model_with(relative_bias=RelativeBias(8, 7, True))), BLOCK),
    "experts": (mixture(experts=3, top_k=1, inner=5, renormalised=False, biased=True), set()),
    "gated expert": (mixture(shared="gated", clamped_gate=ClampedGate(0.3, 1.7)), set()),
    "normed expert": (mixture(shared="normed", clamped_gate=ClampedGate(0.5, 3.0)), BLOCK),
    "DeltaNet": (model_with({"linear": True}, delta_net=DeltaNet(1, 4, 2, 6, 4)), set()),
    "wide DeltaNet": (
        model_with({"linear": True}, delta_net=DeltaNet(2, 1025, 4, 2, 3)),
        BLOCK | {"delta_rule"},
    ),
}
KERNEL_OF = {
    "Transformer": "decode_step",
    "Block": "block",
    "FeedForward": "feed_forward",
    "GatedDeltaNet": "delta_rule",
}


def note_values(value, seen):
    """Adds the value of each field, at any depth, to `seen[its class, its name]`."""
    for field in fields(value):
        setting = getattr(value, field.name)
        for each in setting if isinstance(setting, tuple) else [setting]:
            seen[type(value), field.name].add(each)
            if is_dataclass(each):
                note_values(each, seen)


def choices_in(annotation):
    if get_origin(annotation) is Literal:
        return set(get_args(annotation))
    return set().union(*map(choices_in, get_args(annotation)))


def test_the_cases_try_every_setting():
    seen = defaultdict(set)
    for architecture, _ in CASES.values():
        note_values(architecture, seen)
    for owner in filter(is_dataclass, vars(parts).values()):
        for field in fields(owner):
            values, name = seen[owner, field.name], f"{owner.__name__}.{field.name}"
            default = set() if field.default is MISSING else {field.default}
            assert len(values | default) > 1, f"no case changes {name}"
            assert choices_in(field.type) <= values, f"no case has one of the choices of {name}"


def logits_of(operations, weights):
    """A prefill of seven tokens and a decode step, after five tokens for any encoder."""
    shapes = {"buckets": (), "decode_buckets": (), "cache_rows": 13, "layers_per_graph": None}
    backend = EagerBackend(
        operations, Layout(dtype=torch.float32, tp_degree=1, max_length=8, **shapes)
    )
    backend.load(weights.items())
    rows, encoded, logits = np.arange(13, dtype=np.int32), Keys(), []
    if operations.model.encoder:
        encoded, slots = Keys.spanning(rows[8:], 0, 7), rows[:5]
        own = Keys.spanning(rows[8:], 0, 5)
        backend.forward(Batch("encoder", Bucket(5, 0), slots, own, Keys(), Keys(), slots))
    for phase, start, end in [("prefill", 0, 7), ("decode", 7, 8)]:
        new, slots = rows[start:end], rows[: end - start]
        own = Keys(new, slots, np.full_like(slots, len(slots)), new)
        cached = Keys.spanning(rows[:start], 0, len(slots))
        backend.forward(Batch(phase, Bucket(7, 7), new, own, cached, encoded, slots))
        logits.append(backend.logits(slots))
    return np.concatenate(logits)


@pytest.mark.parametrize(("architecture", "lost"), CASES.values(), ids=CASES)
def test_the_kernels_give_the_results_of_the_modules(architecture, lost):
    plain, in_pytorch, in_c = (Transformer(architecture, 1, torch.float32, 8) for _ in range(3))
    modules = [each for each in plain.modules() if isinstance(each, Replaceable)]
    assert {KERNEL_OF[type(each).__name__] for each in modules if not each.kernel} == lost
    for module in modules:
        module.kernel = None

    torch.manual_seed(0)
    weights = {}
    for name, weight in plain.weights.items():
        shape = [plain.sharding.size(axis) for axis in weight.axes]
        scale = shape[-2] ** -0.5 if weight.is_matrix else 1
        weights[name] = weight.compute() if weight.compute else torch.randn(shape) * scale
    expected = logits_of(Operations(plain, torch.device("cpu")), weights)
    fast = [Operations(in_pytorch, torch.device("cpu"))]
    if found := find_kernels():
        fast.append(NativeOperations(in_c, *found))
    for operations in fast:
        np.testing.assert_allclose(logits_of(operations, weights), expected, atol=2e-5, rtol=1e-5)


@pytest.mark.skipif("avx2" not in CPU_FLAGS, reason="the kernels need Linux and AVX2")
@pytest.mark.parametrize(
    ("setting", "dtype", "chosen"),
    [
        ("", "auto", "avx512" if "avx512vl" in CPU_FLAGS else "avx2"),
        ("avx2", "float32", "avx2"),
        ("none", "float32", None),
        ("avx2", "bfloat16", "avx2"),
        ("", "float16", None),
    ],
)
def test_a_model_on_the_cpu_runs_the_best_kernels(monkeypatch, setting, dtype, chosen):
    """The C kernels are optional, so without this test a build could lose them unnoticed."""
    names, called = {"linear", "norm", "columns", "blocks", "store", "attend", "summarise"}, set()

    def noting(name, kernel):
        def call(*arguments):
            called.add(name)
            return kernel(*arguments)

        return call

    monkeypatch.setenv("LOGITPACK_KERNELS", setting)
    if found := find_kernels():
        for name in names:
            monkeypatch.setattr(found[1], name, noting(name, getattr(found[1], name)))
    checkpoint = tiny_checkpoint("llama", None)
    model = logitpack.load(checkpoint, backend="torch", device="cpu", dtype=dtype)
    model.score([([5, 6, 7], [8, 9])])
    assert called == (names if chosen else set())
    assert (chosen or "PyTorch") in model.info["device"]
