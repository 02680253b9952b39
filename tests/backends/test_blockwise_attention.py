"""Attention over blocks of keys: its answers, its memory, and the single softmax behind it."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

import logitpack
from logitpack.backends import key_blocks
from logitpack.backends.compiled import view
from logitpack.backends.compiled.builds import builds
from logitpack.backends.compiled.graphs import Graphs
from logitpack.backends.devices.xla import XlaDevice
from logitpack.backends.interface import Bucket
from logitpack.layers.architecture import Layer
from logitpack.layers.attention import AttentionMask, KeysAndValues, RunningSoftmax, to_cache_rows
from logitpack.loading import plan
from logitpack.tools import tune
from logitpack_compiler.compiler import PlainHlo
from logitpack_compiler.errors import CompilerFailed
from logitpack_compiler.hlo import ELEMENT_TYPES, HloModule
from logitpack_compiler.lowering import lower
from tests.support.models import tiny_checkpoint
from tests.support.requests import assert_match_reference, branching_pairs, random_ids
from tests.support.shapes import config_folder

MIB = 2**20
SMALL = {"backend": "xla", "max_length": 64, "buckets": [24]}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def small_blocks(monkeypatch, tmp_path):
    """Blocks have 20 queries and 10 keys, so the last of each kind is short."""
    monkeypatch.setattr(key_blocks, "TILE", 10)
    monkeypatch.setattr(key_blocks, "_BLOCK_BYTES", 1)
    monkeypatch.setenv("LOGITPACK_CACHE_DIR", str(tmp_path))


def llama_8b(*arguments, **changes):
    config = llama_8b_config(*arguments, **changes)
    return Graphs(config.model(), config.layout)


def llama_8b_config(folder, degree=2, length=32768, blockwise=True, **changes):
    config_folder(folder, **{"num_hidden_layers": 1, "max_position_embeddings": 2**18} | changes)
    config = plan(folder, backend="xla", dtype="bfloat16", tp_degree=degree, max_length=length)
    return replace(config, layout=replace(config.layout, blockwise_attention=blockwise))


def layers_of(graphs, phase, tokens, keys, layers=1):
    return graphs.forward(phase, Bucket(tokens, keys), layers)[1]


def largest_float32(graph):
    instructions = HloModule.FromString(lower(graph).code).computations[-1].instructions
    shapes = [each.shape for each in instructions]
    floats = [each for each in shapes if each.element_type == ELEMENT_TYPES[torch.float32]]
    return 4 * max(math.prod(each.dimensions) for each in floats)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma2", {}),  # It has a window and a cap.
        ("gpt_oss", {"num_hidden_layers": 1, "layer_types": ["full_attention"]}),  # It has sinks.
        ("bloom", {"n_layer": 1}),  # It has ALiBi.
        ("t5", {"num_layers": 1, "num_decoder_layers": 1}),
        slow("gemma4_text", {}),  # Its later layers read the keys of earlier ones.
        slow("qwen3_5_text", {}),
    ],
)
def test_many_blocks_match_transformers(family, changes, small_blocks):
    checkpoint = tiny_checkpoint(family, **changes)
    with logitpack.load(checkpoint, **SMALL) as model:
        assert_match_reference(checkpoint, model.score(branching_pairs(8)))


@pytest.mark.parametrize("shares_masks", [True, slow(False)])
def test_decoding_in_blocks(shares_masks, small_blocks, monkeypatch):
    monkeypatch.setattr(key_blocks, "_BLOCK_BYTES", MIB if shares_masks else 1)
    size = property(lambda shape: shape.keys[-1] // 3)
    monkeypatch.setattr(key_blocks.AttentionShape, "key_block_size", size)
    checkpoint = tiny_checkpoint("ministral")
    with logitpack.load(checkpoint, **SMALL | {"max_length": 48}) as model:
        prompts = [random_ids(length, length) for length in (44, 3, 30)]
        assert_match_reference(checkpoint, model.generate(prompts, max_new_tokens=3))


def test_a_long_list_of_keys_is_a_tensor_of_its_own(small_blocks, monkeypatch):
    monkeypatch.setattr("logitpack.backends.compiled.graphs._MOST_KEYS_IN_BATCH", 24)
    monkeypatch.setenv("LOGITPACK_CHECK_BINARIES", "1")
    checkpoint, ids = tiny_checkpoint("ministral"), random_ids(60)
    with logitpack.load(checkpoint, **SMALL | {"buckets": [(24, 24), (24, 64)]}) as model:
        assert_match_reference(checkpoint, model.score([(ids[:1], ids[1:])]))


def in_blocks(query, key, value, visible):
    softmax = RunningSoftmax(query, Layer(scale=1.0))
    for rows, mask in zip(to_cache_rows(key, value).split(4), visible.split(4, 1), strict=True):
        softmax.add([(KeysAndValues.of(rows, query.shape[2]), AttentionMask(mask))])
    return softmax


def test_masked_blocks_count_for_nothing_beside_very_low_scores():
    query, key, value = torch.randn(3, 12, 2, 8, generator=torch.Generator().manual_seed(0))
    query[..., 0], key[..., 0] = 400, -420
    visible = torch.eye(12, dtype=torch.bool)  # Each query sees a key of one block only.
    heads_first = [each.transpose(0, 1) for each in (query, key, value)]
    expected = functional.scaled_dot_product_attention(*heads_first, visible, scale=1.0)
    found = in_blocks(query, key, value, visible).result()
    torch.testing.assert_close(found, expected.transpose(0, 1).flatten(1))


@pytest.mark.parametrize("place", [0, 5, 11])
def test_a_nan_in_a_masked_value_reaches_every_query_and_moves_no_key(place):
    query, key, value = torch.ones(3, 12, 2, 8)
    value[place] = torch.nan
    softmax = in_blocks(query, key, value, (torch.arange(12) == 6).expand(12, 12))
    assert softmax.result().isnan().all()
    assert view._after([softmax], torch.arange(4)).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(("tokens", "size"), [(32, 32), (256, 128), (600, 256), slow(2048, 256)])
def test_a_slot_multiplies_the_values_up_to_the_end_of_its_block(tokens, size):
    """`count_nonfinite` relies on this."""
    assert key_blocks.query_block_size(tokens) == size
    positions = plan(tiny_checkpoint("gpt2"), backend="xla").model().decoder.positions
    slots = torch.arange(tokens, dtype=torch.int32)
    query, key, value = torch.ones(3, tokens, 32, 2)
    value[place := tokens - 20] = torch.nan
    for blockwise in (True, False):
        table = {"pack": torch.stack([slots, slots, slots + 1, slots])}
        static = view.StaticView(table, positions, (), is_causal=True, blockwise=blockwise)
        spoilt = static.attend(0, Layer(scale=1.0), query, key, value).isnan().any(1)
        assert torch.equal(spoilt, slots >= place // size * size)


@pytest.mark.parametrize("degree", [slow(1), 2, slow(8), slow(24)])
def test_no_float32_value_of_an_8b_model_is_over_64_mib(degree, tmp_path):
    graphs = llama_8b(tmp_path, degree)
    longest = dict(sorted(graphs.shapes(decode=True), key=lambda shape: shape[1].cache_rows))
    for phase, bucket in longest.items():
        assert bucket.cache_rows >= 32768
        assert largest_float32(layers_of(graphs, phase, *bucket)) <= 64 * MIB


def test_keys_that_fit_one_block_give_the_same_graph_in_both_forms(tmp_path):
    forms = [llama_8b(tmp_path, blockwise=blockwise) for blockwise in (True, False)]
    assert len({lower(layers_of(each, "prefill", 512, 1024)).code for each in forms}) == 1
    assert largest_float32(layers_of(forms[1], "prefill", 512, 32768)) == 512 * MIB


@pytest.mark.slow
@pytest.mark.parametrize(
    ("phase", "tokens", "keys"), [("prefill", 512, 4096), ("decode", 32, 32768)]
)
def test_xla_needs_no_more_temporary_memory_for_more_keys(phase, tokens, keys, tmp_path):
    """The matrices are narrow, since XLA's widened copies of them would hide all else."""
    narrow = {"hidden_size": 128, "head_dim": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    graphs = llama_8b(tmp_path, length=4 * keys, **narrow)

    def temporary_bytes(keys):
        program = lower(layers_of(graphs, phase, tokens, keys, layers=2))
        return XlaDevice(2)._executable(program).get_compiled_memory_stats().temp_size_in_bytes

    assert temporary_bytes(4 * keys) <= temporary_bytes(keys) + MIB <= 128 * MIB


def test_the_estimate_of_memory_grows_only_with_a_single_softmax(tmp_path):
    def estimates(blockwise):
        both = (llama_8b_config(tmp_path, 2, n, blockwise, vocab_size=2) for n in (32768, 131072))
        return [config.memory_per_core()["working memory"] for config in both]

    short, long = estimates(blockwise=True)
    assert 32 * MIB <= short == long <= 128 * MIB
    assert estimates(blockwise=False) == pytest.approx([2048 * MIB, 8192 * MIB], rel=0.1)


@pytest.mark.parametrize(
    ("keys", "blockwise", "is_offered"),
    [(1024, True, False), (32768, True, True), (65536, True, False), (32768, False, False)],
)
def test_a_single_softmax_is_tried_where_it_differs_and_fits(keys, blockwise, is_offered, tmp_path):
    graph = layers_of(llama_8b(tmp_path, 2, 65536, blockwise), "prefill", 512, keys)
    ladder = builds(graph, (), fixed_layers=False)
    assert next(ladder).name == "the usual build"
    assert (next(ladder).name == "a single softmax") == is_offered


@pytest.mark.parametrize("fault", ["crash", "wrong"])
def test_a_single_softmax_replaces_a_build_that_fails(fault, small_blocks, monkeypatch, caplog):
    make_job, compile_hlo = PlainHlo.job, PlainHlo.compile

    def crashing(compiler, job, *others):
        if job.graph.name == "prefill.24x64":
            raise CompilerFailed("it crashed")
        return compile_hlo(compiler, job, *others)

    def miscompiling(compiler, graph):
        """The binary loses the rescaling of earlier blocks, and the CPU does not."""
        with monkeypatch.context() as patch:
            if graph.name == "prefill.24x64":
                patch.setattr(torch, "exp", lambda x: x.exp() if x.shape[-1] > 1 else x * 0 + 1)
            return make_job(compiler, graph)

    monkeypatch.setenv("LOGITPACK_CHECK_BINARIES", "1")
    if fault == "crash":
        monkeypatch.setattr(PlainHlo, "compile", crashing)
    else:
        monkeypatch.setattr(PlainHlo, "job", miscompiling)
    checkpoint = tiny_checkpoint("llama", num_hidden_layers=1)
    with logitpack.load(checkpoint, **SMALL) as model:
        assert_match_reference(checkpoint, model.score(branching_pairs(4)))
    [note] = [message for message in caplog.messages if "trying again" in message]
    assert note.endswith("trying again with a single softmax")
    assert ("it crashed" if fault == "crash" else "disagrees with the CPU") in note


@pytest.mark.parametrize(("speed", "stored"), [(150, True), (101, False)])
def test_tune_keeps_a_single_softmax_if_it_is_faster(speed, stored, small_blocks, monkeypatch):
    def measure(name, options, workload):
        return 100 if plan(name, **options).layout.blockwise_attention else speed

    checkpoint = tiny_checkpoint("llama")
    monkeypatch.setattr(tune, "_measure", measure)
    trials = list(tune.tune(str(checkpoint), SMALL, 600, generate=False))
    assert trials[-1][:2] == ("a single softmax", "long scoring")
    assert plan(checkpoint, **SMALL).tuning.single_softmax is stored


def test_the_trial_of_a_single_softmax_reaches_the_largest_bucket(monkeypatch):
    launched, run = set(), XlaDevice.run
    monkeypatch.setattr(XlaDevice, "run", lambda *given: (launched.add(given[1]), run(*given)))
    monkeypatch.setattr(tune, "_SEQUENCE_LENGTH", 8)
    options = SMALL | {"buckets": [(16, 32), (16, 64)]}
    tune._measure(str(tiny_checkpoint("llama", num_hidden_layers=1)), options, "long scoring")
    assert "prefill.16x64" in launched
