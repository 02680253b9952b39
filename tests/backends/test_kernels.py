"""Each C kernel against PyTorch, on shapes that leave every kind of remainder."""

import os
import subprocess
import sys
import sysconfig
from dataclasses import replace
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import logitpack
from logitpack.backends.interface import Batch, Bucket, Keys, Layout
from logitpack.backends.torch import EagerBackend
from logitpack.backends.torch.attention import Visibility
from logitpack.backends.torch.kernels import Storage, instruction_sets
from logitpack.backends.torch.matrices import pack
from logitpack.backends.torch.operations import NativeOperations, Operations
from logitpack.checkpoints.gguf.blocks import block_type
from logitpack.checkpoints.quantized.parts import FLOAT4
from logitpack.checkpoints.rounding import quantize
from logitpack.layers.architecture import (
    Architecture,
    DeltaNet,
    Layer,
    Mixture,
    QueryGrowth,
    Rotary,
)
from logitpack.layers.quantization import (
    EMBEDDING,
    HEAD,
    QuantizedMatrix,
    Tied,
    dense,
    stack_experts,
)
from logitpack.layers.transformer import Block, Transformer
from tests.support.models import tiny_model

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


def test_gelu_is_as_near_to_float64_as_rounding_allows(kernels):
    ours, _ = both(kernels, width=1, inner=1, activation="gelu")
    for name in ("up", "down"):
        ours.install(f"decoder.blocks.0.feed_forward.{name}.weight", torch.ones(1, 1))
    x = torch.linspace(-9, 9, 20_001)[:, None]
    found = ours.model.decoder.layers[0].feed_forward(x).double()
    torch.testing.assert_close(found, torch.nn.functional.gelu(x.double()), atol=6e-8, rtol=6e-8)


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


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("kv_heads", "head_dim", "window"), [(12, 32, None), (4, 12, 20), (12, 3, 70)]
)
def test_attention_in_a_full_pack(kernels, is_causal, kv_heads, head_dim, window):
    """So many queries make tasks of several blocks, which straddle the requests."""
    lengths = np.array([256, 1, 131, 48, 3, 97, 2, 215])
    ends, slots = np.repeat(lengths.cumsum(), lengths), np.arange(lengths.sum())
    starts = ends - np.repeat(lengths, lengths)
    keys = np.int32([slots, slots if is_causal else starts, ends, slots - starts])
    query, store = (
        torch.randn(len(slots), 12, head_dim),
        torch.randn(len(slots), 2, kv_heads, head_dim),
    )
    ours, _ = both(kernels, heads=12, kv_heads=kv_heads, head_dim=head_dim)
    attention = ours.attention(Visibility(keys[[0, 3]], keys, None), "attention")
    found = attention(query, None, store.flatten(1), Layer(0.3, window=window))

    visible = (keys[1] <= slots[:, None]) & (slots[:, None] < ends)
    visible &= abs(slots[:, None] - slots) < (window or len(slots))
    parts = (each.transpose(0, 1) for each in (query, *store.unbind(1)))
    expected = torch.nn.functional.scaled_dot_product_attention(
        *parts, torch.from_numpy(visible), scale=0.3, enable_gqa=True
    )
    torch.testing.assert_close(found, expected.transpose(0, 1).flatten(1), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "alibi", "layer"),
    [
        (9, 3, 64, False, Layer(0.3)),
        (7, 1, 80, True, Layer(0.2, window=700)),
        (2, 2, 16, False, Layer(1.0, cap=2.0)),
        (4, 2, 10, False, Layer(1.0)),
    ],
)
def test_decoding_after_long_and_shared_prompts(
    kernels, dtype, heads, kv_heads, head_dim, alibi, layer
):
    """The first two sequences share 2,200 keys, which is more than the most parts of least size."""
    spans = [(0, 2, 0, 2200), (0, 1, 2200, 2231), (1, 2, 2200, 2265), (2, 3, 0, 1), (3, 4, 0, 33)]
    keys = np.int32(
        [(0, first, end, at) for first, end, *own in spans for at in range(*own)]
    ).T.copy()
    keys[0] = np.random.default_rng(0).permutation(len(keys[0]))
    queries = np.int32([[0, 1, 2, 3], [2230, 2264, 0, 32]])
    query, sinks = torch.randn(4, heads, head_dim), torch.randn(heads)
    store = torch.randn(len(keys[0]), 2 * kv_heads * head_dim).to(dtype)
    ours, theirs = both(kernels, heads=heads, kv_heads=kv_heads, head_dim=head_dim, alibi=alibi)

    def attend(operations, store, slots=slice(None)):
        seen = keys[:, (keys[1] <= queries[0, slots][-1]) & (keys[2] > queries[0, slots][0])]
        visibility = Visibility(queries[:, slots], seen, operations.model.decoder.positions)
        return operations.attention(visibility, "attention")(
            query[slots], None, store, layer, sinks
        )

    found = attend(ours, store)
    torch.testing.assert_close(found, attend(theirs, store.float()), atol=2e-5, rtol=1e-5)
    if head_dim % 16 == 0:
        assert torch.equal(attend(ours, store, slice(1, 2)), found[1:2])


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


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("group_size", [16, 32])
def test_fixed_point_holds_at_extremes_and_keeps_a_nan_in_its_row(kernels, bits, group_size):
    head = both(kernels, width=64, vocab=33)[0].model.head
    values = stored({"bits": bits, "zero": 2 ** (bits - 1), "group_size": group_size}, 33, 64)
    values.codes[0], values.codes[1] = 0, 2**bits - 1
    head.panels.install("weight", 0, values.mT)
    x = torch.randn(13, 64)
    x[0], x[1], x[2], x[3, 1:], x[4, 1:] = 1, -1, 0, 0, 0
    x[3, 0], x[4, 0], x[5, 7], x[6], x[7] = 1, -1, 1e5, x[6] * 1e-25, x[7] * 1e25
    x[8] = (0x7F7F - 2**15 * (torch.arange(64) % 2)) * 4.0
    x[11, 40], x[12, 3] = torch.nan, torch.inf
    weights = dense(values).double().T
    for found in (head(x), torch.cat([head(row) for row in x.split(1)])):
        # Each chunk of 32 inputs is exact to about 2**-24 of the sum of their sizes.
        bound = x[:11].double().abs().sum(1, keepdim=True) * weights.abs().amax(0) * 2**-20
        assert ((found[:11] - x[:11].double() @ weights).abs() <= bound).all()
        assert not found[11:].isfinite().any()


@pytest.mark.parametrize(
    "name",
    [
        "Q4_0",
        "Q4_1",
        "Q5_0",
        "Q5_1",
        "Q8_0",
        "Q2_K",
        "Q3_K",
        "Q4_K",
        "Q5_K",
        "Q6_K",
        "IQ4_NL",
        "IQ4_XS",
    ],
)
def test_a_gguf_matrix_takes_the_room_that_it_has_in_the_file(kernels, name):
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType[name]
    blocks = block_type(kind.value, name)
    # With this bit clear in every byte, each float16 is finite and below 2.
    raw = torch.randint(256, (64, 512 // blocks.entries * blocks.size), dtype=torch.uint8) & 0xBF
    head = both(kernels, width=512, vocab=64)[0].model.head
    head.panels.install("weight", 0, blocks.decode(raw, (64, 512)).mT)
    packed = head.panels.matrices[0]
    tensors = [packed.codes, packed.quantization.scales, packed.quantization.block_scales]
    assert sum(each.nbytes for each in tensors if each is not None) <= 1.2 * raw.nbytes
    exact = torch.from_numpy(gguf.dequantize(raw.numpy(), kind)).double()
    for rows in (1, 5, 100):
        x = torch.randn(rows, 512) / exact.norm(dim=1).max().float()
        torch.testing.assert_close(head(x), (x.double() @ exact.T).float(), atol=2e-5, rtol=1e-5)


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


def test_a_transposed_matrix_may_end_in_a_piece_of_one_row(kernels):
    head, weight = both(kernels, width=2048, vocab=257)[0].model.head, torch.randn(2048, 257)
    head.panels.install("weight", 0, weight.bfloat16())
    assert torch.equal(head(torch.eye(2048)[:3]), weight.bfloat16().float()[:3])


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


def test_bfloat16_rounds_the_inputs_of_integers_less_than_it_would_floats(kernels):
    head = both(kernels, width=256, vocab=70)[0].model.head
    values, x = stored({"bits": 4, "zero": 8, "group_size": 32}, 70, 256), torch.randn(21, 256)
    head.panels.install("weight", 0, values.mT, in_bfloat16=True)
    exact, rounded = (each.float() @ dense(values).T for each in (x, x.bfloat16()))
    assert (head(x) - exact).norm() < (rounded - exact).norm() / 2


@pytest.mark.parametrize("tokens", [0, 1, 3, 400])
@pytest.mark.parametrize("kind", [torch.bfloat16, {"bits": 4, "zero": 8, "group_size": 32}])
def test_experts_with_any_number_of_tokens_each(kernels, tokens, kind):
    mixture = Mixture(experts=5, top_k=2, inner=70, biased=True)
    pair = both(kernels, width=96, mixture=mixture, layers=(Layer(1.0, routed=True),))
    name = "decoder.blocks.0.mixture.experts"
    for part, shape in [("gate", (70, 96)), ("up", (70, 96)), ("down", (96, 70))]:
        values = stack_experts([stored(kind, *shape) for _ in range(5)]).mT
        for each in pair:
            each.install(f"{name}.{part}.weight", values)
    # Expert 0 gets every token, which takes several blocks of rows, and expert 4 gets none.
    chosen = torch.stack([torch.randint(1, 4, (tokens,)), torch.zeros(tokens).long()], 1)
    x, weights = torch.randn(tokens, 96) / 20, torch.rand(tokens, 2) / 8
    ours, theirs = (each.model.get_submodule(name)(x, chosen, weights) for each in pair)
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-5)


ROTARY = Rotary(8, 1e4)
HYBRID = {
    "layers": (Layer(0.3, linear=True, routed=True), Layer(0.3, ROTARY, routed=True)),
    "delta_net": DeltaNet(2, 8, 4, 10, 4),
    "mixture": Mixture(experts=35, top_k=3, inner=20, shared="gated"),
    "attention_gate": True,
}
ARCHITECTURES = [
    {"gated": True, "qk_norm": "per_head"},
    {"norm": "layer", "biases": ("qkv", "output", "feed_forward"), "norm_at": "sum"},
    {"norm_at": "both", "layers": (Layer(0.3, ROTARY, window=5, cap=3.0), Layer(0.2, ROTARY))},
    {"norm_at": "output", "qk_norm": "all_heads", "head_dim": 10},
    {"parallel": "one_norm", "alibi": True, "layers": (Layer(0.3),) * 2},
    {"parallel": "two_norms", "activation": "gelu"},
    {"parallel": "two_norms", "norm_at": "sum", "branch_scale": 0.5, "sinks": True},
    HYBRID,
    HYBRID | {"norm_at": "sum"},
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


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text"])
@pytest.mark.parametrize("quantization", [None, "int4"])
def test_results_are_the_same_with_any_number_of_threads(
    kernels, monkeypatch, family, quantization
):
    """With far more threads than cores, most of them fall behind and skip loops."""
    monkeypatch.setattr("logitpack.backends.torch.operations.find_kernels", lambda: kernels)
    prompts = [list(range(3, 3 + length)) for length in (1, 20, 45)]
    options = {"backend": "torch", "device": "cpu", "quantization": quantization, "prefix_cache": 0}
    results = []
    with logitpack.from_transformers(tiny_model(family), **options) as model:
        for threads in (1, 2, 3, 64):
            torch.set_num_threads(threads)
            found = model.generate(prompts, max_new_tokens=6, eos_token_ids=[])
            results.append([each.token_logprobs.tolist() for each in found])
    assert all(each == results[0] for each in results)


def test_bfloat16_keeps_keys_and_values_in_16_bits(kernels):
    model = both(kernels, head_dim=8, **HYBRID)[1].model
    operations = NativeOperations(model, *kernels, in_bfloat16=True)
    cache = operations.empty_cache(model.decoder)
    cache.resize(SimpleNamespace(cache_rows=3, local=None, bidirectional=False))
    caches = cache.rows
    assert [each.dtype for each in caches] == [torch.float32, torch.bfloat16]
    key, value = torch.randn(2, 3, 1, 8)
    attention = operations.attention(Visibility(*np.zeros((2, 4, 0), np.int32), None), "attention")
    attention.store(key, value, None, caches[1], torch.arange(3).int())
    assert torch.equal(caches[1], torch.cat([key, value], 2)[:, 0].bfloat16())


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
