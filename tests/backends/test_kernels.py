"""Each C kernel against PyTorch, on shapes that leave every kind of remainder."""

import os
import subprocess
import sys
import sysconfig
from dataclasses import replace
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import numpy as np
import pytest
import torch

from logitpack.backends.interface import Batch, Bucket, Keys, Layout
from logitpack.backends.torch import EagerBackend
from logitpack.backends.torch.attention import Visibility
from logitpack.backends.torch.kernels import Storage, instruction_sets
from logitpack.backends.torch.matrices import pack
from logitpack.backends.torch.operations import NativeOperations, Operations
from logitpack.checkpoints.quantized.parts import FLOAT4
from logitpack.checkpoints.rounding import quantize
from logitpack.layers.architecture import Architecture, Layer, QueryGrowth, Rotary
from logitpack.layers.quantization import EMBEDDING, HEAD, QuantizedMatrix, Tied, dense
from logitpack.layers.transformer import Block, Transformer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the kernels are built on Linux")


@pytest.fixture(scope="module", params=["avx2", "avx512"])
def built(request, tmp_path_factory):
    """LOGITPACK_TEST_EMULATE emulates AVX-512 even where the processor has it."""
    name = request.param
    if "avx2" not in instruction_sets():
        pytest.skip("the processor has no AVX2")
    if name == "avx512" and (
        name not in instruction_sets() or "LOGITPACK_TEST_EMULATE" in os.environ
    ):
        return name, emulated_avx512(tmp_path_factory.mktemp("emulated"))
    return name, import_module(f"logitpack.backends.torch._kernels_{name}")


@pytest.fixture
def kernels(built):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.manual_seed(0)
    yield built
    torch.set_num_threads(threads)


def emulated_avx512(folder):
    """The AVX-512 source, built for AVX2 with SIMDe in place of the intrinsics."""
    if "libasan" in os.environ.get("LD_PRELOAD", ""):
        pytest.skip("the sanitizers check only the real builds")
    if not Path("/usr/include/simde").is_dir():
        pytest.skip("emulating AVX-512 needs SIMDe; install libsimde-dev")
    root, library = Path(__file__).parents[2], folder / "emulated.so"
    flags = "-O1 -shared -fPIC -fopenmp -mavx2 -mfma -mf16c -ffp-contract=fast -Wno-psabi"
    names = "-DKERNELS_AVX512 -DMODULE_INIT=PyInit_emulated"
    includes = [f"-I{root / 'tests/standins/avx512'}", f"-I{sysconfig.get_path('include')}"]
    sources = sorted(root.glob("kernels/cpu/*.c"))
    command = ["gcc", *flags.split(), *names.split(), *includes, *sources, "-lm", "-o", library]
    subprocess.run(command, check=True)
    return module_from_spec(spec_from_file_location("emulated", library))


def both(kernels, **changes):
    """The same random model with the kernels, and with PyTorch's operations."""
    sizes = {"vocab": 9, "width": 8, "inner": 8, "heads": 1, "kv_heads": 1, "head_dim": 2}
    rest = {"max_positions": 8, "norm": "rms", "norm_eps": 1e-5, "activation": "silu"}
    architecture = Architecture(**{"layers": (Layer(1.0),)} | sizes | rest | changes)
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
        visibility = Visibility(np.stack([slots, slots]), keys, each.model.decoder.positions)
        attention = each.attention(visibility, "attention")
        store = torch.empty(tokens, 2 * kv_heads * head_dim)
        attention.store(key, value, angles, store, torch.from_numpy(rows))
        results.append((store, attention(query, angles, store, layer)))
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-5)


def stored(kind, rows, columns):
    """A random [rows, columns] matrix in one of the forms that a checkpoint can give."""
    if isinstance(kind, torch.dtype):
        return torch.randn(rows, columns).to(kind)
    bits, size = kind["bits"], kind.get("group_size", columns)
    codes = torch.randint(2**bits, (rows, columns), dtype=torch.uint8)
    scales, offsets = torch.randn(2, rows, -(-columns // size))
    matrix = QuantizedMatrix(codes=codes, bits=bits, group_size=size, scales=scales / 2**bits)
    if kind.get("table") is E4M3:
        codes[codes % 128 == 127] = 0
    order = torch.randperm(columns) if kind.get("order") else None
    return replace(
        matrix, **kind | {"offsets": offsets if kind.get("offsets") else None, "order": order}
    )


E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
KINDS = [
    (torch.float32, Storage.FLOAT32),
    (torch.float64, Storage.FLOAT32),
    (torch.bfloat16, Storage.BFLOAT16),
    (torch.float16, Storage.FLOAT16),
    ({"bits": 8, "zero": 128}, Storage.INTEGER),
    ({"bits": 8, "zero": 128, "group_size": 16, "offsets": True}, Storage.INTEGER),
    ({"bits": 8, "group_size": 128, "table": E4M3}, Storage.FLOAT8),
    ({"bits": 4, "zero": 8, "group_size": 32}, Storage.INTEGER),
    ({"bits": 4, "group_size": 48, "offsets": True, "order": True}, Storage.INTEGER),
    ({"bits": 4, "group_size": 64, "table": torch.arange(16.0) ** 1.5 - 20}, Storage.TABLE4),
    *(({"bits": bits, "zero": 2, "group_size": 16}, Storage.INTEGER) for bits in (1, 2, 3, 5, 7)),
    ({"bits": 6, "zero": 32, "group_size": 96, "offsets": True}, Storage.INTEGER),
    ({"bits": 4, "group_size": 32, "offsets": True}, Storage.INTEGER),
    ({"bits": 4, "group_size": 32, "table": torch.arange(16.0) * 17 - 128}, Storage.INTEGER),
    ({"bits": 4, "group_size": 32, "table": FLOAT4}, Storage.INTEGER),
    ({"bits": 4, "group_size": 3}, Storage.FLOAT32),
    ({"bits": 8, "table": torch.arange(256.0).sqrt()}, Storage.FLOAT32),
]


@pytest.mark.parametrize(("kind", "storage"), KINDS)
@pytest.mark.parametrize(("width", "vocab"), [(37, 5), (840, 97)])
def test_a_matrix_keeps_its_storage_and_gives_the_results_of_float32(
    kernels, kind, storage, width, vocab
):
    ours, values = both(kernels, width=width, vocab=vocab)[0], stored(kind, vocab, width)
    ours.load([(EMBEDDING, Tied(values))])
    head, table, exact = ours.model.head, ours.model.embedding.tokens, dense(values, torch.float32)
    assert table.matrix is head.panels.matrices[0]
    assert table.matrix.storage == storage
    ids = torch.randperm(vocab).int()
    torch.testing.assert_close(table(ids), exact[ids], atol=1e-6, rtol=1e-6)
    for rows in (1, 2, 3, 7, 9, 263):
        x = torch.randn(rows, width) / width**0.5
        expected = (x.double() @ exact.double().T).float()
        torch.testing.assert_close(head(x), expected, atol=2e-5, rtol=1e-5)
        if vocab > 32:
            assert torch.equal(head(x, slice(32, 90)), head(x)[:, 32:90])


def test_a_gate_and_what_it_gates_may_be_stored_differently_and_change(kernels):
    pair, name = both(kernels, width=48, inner=72, gated=True), "decoder.blocks.0.feed_forward"
    for turn, (kind, _) in enumerate(KINDS):
        values = stored(kind, 72, 48).mT
        for each in pair:
            each.install(f"{name}.{('gate', 'up')[turn % 2]}.weight", values)
        for x in (torch.randn(1, 48) / 7, torch.randn(20, 48) / 7):
            ours, theirs = (each.model.get_submodule(name)(x) for each in pair)
            torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-5)


def test_a_new_head_leaves_the_embedding_that_it_was_tied_to(kernels):
    ours, values = both(kernels)[0], torch.randn(9, 8)
    ours.load([(EMBEDDING, Tied(values)), (HEAD, torch.zeros(8, 9))])
    assert torch.equal(ours.model.embedding.tokens(torch.arange(9)), values)
    assert not ours.model.head(values).any()


def test_a_nan_in_float8_is_kept():
    values = stored({"bits": 8, "table": E4M3}, 3, 8)
    values.codes[1, 2] = 255
    assert pack(values).codes.view(torch.float32).isnan().sum() == 1


def test_bfloat16_rounds_the_weights_and_at_most_the_inputs(kernels):
    head = both(kernels, width=1602, vocab=70)[0].model.head
    weight, x = torch.randn(1602, 70) / 40, torch.randn(21, 1602)
    x[3, 5] = torch.nan
    head.panels.install("weight", 0, weight, in_bfloat16=True)
    found = head(x)
    exact, rounded = (each.float() @ weight.bfloat16().float() for each in (x, x.bfloat16()))
    assert any(torch.allclose(found, each, atol=2e-5, equal_nan=True) for each in (exact, rounded))


ROTARY = Rotary(8, 1e4)
ARCHITECTURES = [
    {"gated": True, "qk_norm": "per_head"},
    {"norm": "layer", "biases": ("qkv", "output", "feed_forward"), "norm_at": "sum"},
    {"norm_at": "both", "layers": (Layer(0.3, ROTARY, window=5, cap=3.0), Layer(0.2, ROTARY))},
    {"norm_at": "output", "qk_norm": "all_heads", "head_dim": 10},
    {"parallel": "one_norm", "alibi": True, "layers": (Layer(0.3),) * 2},
    {"parallel": "two_norms", "activation": "gelu"},
]


def run_layers(kernels, monkeypatch, **changes):
    """Checks a prefill and then a decode step. Returns the layers that ran as modules."""
    sizes = {"width": 40, "inner": 72, "heads": 4, "kv_heads": 2, "head_dim": 16}
    pair = both(kernels, **sizes | {"layers": (Layer(0.3, ROTARY),) * 2} | changes)
    values = quantize(torch.randn(72, 40) / 6, "int4").mT
    unfused, forward = set(), Block.forward

    def record(block, *arguments):
        if block in pair[0].model.decoder.layers:
            unfused.add(block.index)
        return forward(block, *arguments)

    monkeypatch.setattr(Block, "forward", record)
    shapes = {"buckets": (), "decode_buckets": (), "cache_rows": 90, "layers_per_graph": None}
    layout = Layout(dtype=torch.float32, tp_degree=1, max_length=8, **shapes)
    slots = np.arange(80, dtype=np.int32)  # These are ten sequences of eight tokens.
    own = Keys(slots[::-1].copy(), slots, slots // 8 * 8 + 8, slots % 8)
    step = Keys(slots[:1] + 85, slots[:1], slots[:1] + 1, slots[:1] + 7)
    batches = [
        Batch("prefill", Bucket(80, 0), slots % 9, own, Keys(), Keys(), slots, (1,)),
        Batch(
            "decode",
            Bucket(1, 7),
            slots[:1],
            step,
            Keys.spanning(own.rows[:7], 0, 1),
            Keys(),
            slots[:1],
            (1,),
        ),
    ]
    backends = [EagerBackend(each, layout) for each in pair]
    for batch in batches:
        states = []
        for backend in backends:
            backend.forward(batch)
            states.append([backend.hidden_states(batch.wanted, layer) for layer in (1, None)])
            backend.load([("decoder.blocks.1.feed_forward.up.weight", values)])
        np.testing.assert_allclose(*states, atol=2e-5, rtol=1e-5)
    return unfused


@pytest.mark.parametrize("changes", ARCHITECTURES)
def test_fused_layers(kernels, monkeypatch, changes):
    assert not run_layers(kernels, monkeypatch, **changes)


def test_a_layer_with_another_setting_is_not_fused(kernels, monkeypatch):
    layers = Layer(0.3, query_growth=QueryGrowth(1.0, 2)), Layer(0.3)
    assert run_layers(kernels, monkeypatch, layers=layers) == {0}


def test_bad_arrays_are_refused(kernels):
    _, module = kernels
    x, store = np.zeros((1, 1, 4), np.float32), np.zeros((2, 8), np.float32)
    with pytest.raises(ValueError, match="out of range"):
        module.store(x, x, None, store, np.array([2], np.int32), 1)
    with pytest.raises(ValueError, match="shapes"):
        module.norm(store, (store[0, :7], None, 0.0), store, 1)
    with pytest.raises(ValueError, match="type"):
        module.norm(store.astype(float), (store[0], None, 0.0), store, 1)
    matrix = pack(torch.zeros(3, 8)).handle(module)
    with pytest.raises(ValueError, match="out of range"):
        module.columns(matrix, np.array([0, 3], np.int32), store, 1)
    with pytest.raises(ValueError, match="out of range"):
        module.linear(store, matrix, None, store.copy(), 0, 0, 1)
    with pytest.raises(ValueError, match="shapes"):
        replace(pack(torch.zeros(3, 8)), inputs=9).handle(module)
    with pytest.raises(ValueError, match="shapes"):
        module.feed_forward(None, matrix, matrix, 0)
