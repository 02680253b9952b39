"""No choice of experts loses a token, and graphs do little more than the worst case needs."""

import json
import math

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import logitpack
from logitpack.backends.torch.kernels import find_kernels
from logitpack.backends.torch.operations import best_operations
from logitpack.families import describe
from logitpack.layers import experts as dispatch
from logitpack.layers.experts import Blocks
from logitpack.layers.transformer import Transformer
from logitpack.loading import plan
from logitpack_compiler import costs
from logitpack_compiler.graph import Graph, Port
from logitpack_compiler.hlo import ELEMENT_TYPES, HloModule
from logitpack_compiler.lowering import lower
from tests.compiler.graphs import Function
from tests.families.checks import assert_close
from tests.families.published import PUBLISHED
from tests.standins.instance import on_standins
from tests.support.configs import tiny_settings
from tests.support.models import tiny_checkpoint, tiny_model
from tests.support.requests import assert_match_reference, random_ids


def random_choices(random, tokens, experts, top_k):
    """From even to so skewed that all tokens choose the same experts."""
    scores = random.normal(size=(tokens, experts)) + random.normal(size=experts) * random.choice(
        [0, 1, 3, 1000]
    )
    return torch.from_numpy(scores.argsort(1)[:, :top_k].copy())


def assert_each_token_meets_its_experts(blocks, chosen, experts):
    """On a CPU, PyTorch refuses any index out of range."""

    def add_the_expert(x, owners):
        ids = torch.arange(experts)
        return x + (ids if owners is None else ids.index_select(0, owners))[:, None, None]

    x = torch.arange(len(chosen))[:, None] * 1000.0
    found = dispatch.run(add_the_expert, blocks, x, chosen, experts)
    assert torch.equal(torch.cat(list(found), 1), x + chosen)


def test_any_choice_fits_any_blocks():
    random = np.random.default_rng(0)
    for _ in range(300):
        tokens, experts = map(int, random.integers(1, [200, 9]))
        top_k, rows = map(int, random.integers(1, [experts + 1, tokens + 1]))
        chosen = random_choices(random, tokens, experts, top_k)
        chosen[0] = chosen[0, 0]  # In a graph, this is what a token with a NaN chooses.
        for blocks in Blocks.grouped(rows, tokens, experts, top_k), Blocks(1, 0, chosen.numel()):
            assert_each_token_meets_its_experts(blocks, chosen, experts)


def test_the_worst_case_fills_every_block():
    chosen = torch.arange(31).repeat_interleave(129)  # Each of these experts overflows by one.
    chosen = torch.cat([chosen, torch.full((4096 - len(chosen),), 127)]).view(8, 512).T
    blocks = dispatch.cheapest_blocks(512, 128, 8, 96)
    assert_each_token_meets_its_experts(blocks, chosen, 128)
    fewer = blocks._replace(gathered=blocks.gathered - 1)
    with pytest.raises(IndexError):
        assert_each_token_meets_its_experts(fewer, chosen, 128)


def test_counts_are_exact_in_the_largest_default_pack():
    random = np.random.default_rng(1)
    for _ in range(8):
        chosen = random_choices(random, 2048, 128, 8)
        assert_each_token_meets_its_experts(Blocks.grouped(128, 2048, 128, 8), chosen, 128)


def mixture_of(settings, degree=1, dtype=torch.bfloat16):
    architecture = describe(settings | {"num_hidden_layers": 1, "layer_types": None}).architecture
    return Transformer(architecture, degree, dtype, 1).decoder.layers[0].mixture


@torch.no_grad()
def test_a_token_is_untouched_by_the_others_and_by_their_nans():
    torch.manual_seed(0)
    mixture = mixture_of(tiny_settings("gpt_oss"), dtype=torch.float32).to_empty(device="cpu")
    for weight in mixture.parameters():
        weight.normal_(std=0.2)
    x = torch.randn(512, 48)
    assert mixture.experts._blocks(len(x)).gathered
    clean = mixture(x, x, None, torch.topk)
    x[1::2] = torch.nan  # The last token is among these, and most spare rows repeat it.
    spoilt = mixture(x, x, None, torch.topk)
    assert spoilt[1::2].isnan().all()
    torch.testing.assert_close(spoilt[::2], clean[::2])


def check_a_full_pack_on_one_expert(**options):
    reference = tiny_model("gpt_oss", num_experts_per_tok=1)
    first, last = (layer.mlp.router.bias.data for layer in reference.model.layers)
    first[0] = last[-1] = 1000
    ids = torch.tensor([[start, *random_ids(63, start)] for start in range(8)])
    assert dispatch.cheapest_blocks(ids.numel(), len(first), 1, 40).gathered
    options |= {"dtype": "float32", "max_length": 64, "buckets": [512], "layers_per_graph": 1}
    with logitpack.from_transformers(reference, **options) as model:
        assert_close(model.logits(ids), reference(ids).logits.detach())
        assert (model.stats.forwards, model.stats.tokens_computed) == (1, 512)
        assert_match_reference(reference, model.generate([random_ids(5)], max_new_tokens=3))


def test_a_full_pack_on_one_expert():
    check_a_full_pack_on_one_expert(backend="torch")


@pytest.mark.slow
@on_standins()
def test_a_full_pack_on_one_expert_where_an_index_out_of_range_faults():
    check_a_full_pack_on_one_expert(backend="neuron", tp_degree=2)


def test_grouped_tokens_and_padded_ranks_match_transformers():
    sizes = {"num_hidden_layers": 1, "num_experts": 48, "num_experts_per_tok": 4}
    reference = tiny_model("olmoe", **sizes)
    reference.model.layers[0].mlp.gate.weight.data[:3] *= 9  # These get over a block of tokens.
    ids = torch.tensor([[start, *random_ids(63, start)] for start in range(8)])
    assert dispatch.cheapest_blocks(512, 48, 4, 14) == Blocks(128, 48, 15)
    options = {"backend": "xla", "tp_degree": 3, "max_length": 64, "buckets": [512]}
    with logitpack.from_transformers(reference, **options) as model:
        assert_close(model.logits(ids), reference(ids).logits.detach())
        other = tiny_model("olmoe", seed=1, **sizes)
        model.update_weights(other.state_dict())
        assert_close(model.logits(ids), other(ids).logits.detach())


@pytest.mark.parametrize("family", ["gpt_oss", "mixtral"])
def test_the_torch_back_end_computes_only_the_chosen_experts(family, monkeypatch):
    def pytorchs_flops():
        operations = best_operations(config, torch.device("cpu"))
        model = operations.model
        for name, weight in model.weights.items():
            operations.install(name, torch.randn([*map(model.sharding.size, weight.axes)]))
        experts, chosen = model.decoder.layers[0].mixture.experts, torch.tensor([[0, 3]] * 9)
        with FlopCounterMode(display=False) as counter:
            experts(torch.randn(9, 48), chosen, torch.rand(9, 2))
        return counter.get_total_flops()

    config = plan(tiny_checkpoint(family, None), backend="torch", device="cpu")
    if find_kernels():
        assert pytorchs_flops() == 0
    monkeypatch.setenv("LOGITPACK_KERNELS", "off")
    assert pytorchs_flops() == 9 * 2 * 3 * (2 * 48 * 40)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"num_experts_per_tok": 71}, "num_experts_per_tok = 71, but there are only 70"),
        ({"num_local_experts": 8}, "num_local_experts differs"),
        ({"num_experts": None}, "lacks num_local_experts"),
        ({"mlp_only_layers": "0"}, "mlp_only_layers"),
        ({"model_type": "olmoe", "clip_qkv": 8.0}, "clip_qkv"),
    ],
)
def test_refused_settings(overrides, message):
    with pytest.raises(logitpack.InputError, match=message):
        describe(tiny_settings("qwen3_moe") | overrides)


def hlo_of(mixture, tokens):
    module = Function(lambda x: mixture(x, x, None, torch.topk).to(x.dtype))
    module.mixture = mixture
    weights = {key: Port(key, tuple(w.shape), w.dtype) for key, w in module.named_parameters()}
    x, y = (Port(port, (tokens, len(mixture.router.weight)), torch.bfloat16) for port in "xy")
    return lower(Graph("mixture", module, (x,), (y,), weights, mixture.experts.ranks)).code


def cost_of_one_mixture(name, tokens):
    """Its cost at degree 1, and the number of weights in one of its experts."""
    mixture = mixture_of(PUBLISHED[name])
    return costs.count(hlo_of(mixture, tokens)), 3 * mixture.experts.down.weight[0].numel()


def test_a_large_pack_is_half_useful_with_no_scatter_and_no_large_float32_value():
    mixture, tokens, width = mixture_of(PUBLISHED["Qwen3-30B-A3B"], degree=8), 2048, 2048
    code = hlo_of(mixture, tokens)
    router, chosen = (2 * tokens * width * columns for columns in (128, 8 * 3 * 96))
    assert costs.count(code).flops <= router + 2 * chosen * 1.01

    values = [
        each for part in HloModule.FromString(code).computations for each in part.instructions
    ]
    assert "scatter" not in {each.opcode for each in values}

    def most_entries(dtype):
        shapes = (each.shape for each in values if each.shape.element_type == ELEMENT_TYPES[dtype])
        return max(math.prod(shape.dimensions) for shape in shapes)

    assert most_entries(torch.float32) == tokens * width
    # The blocks' outputs exist twice while they are joined.
    assert 2 * 2 * most_entries(torch.bfloat16) <= mixture.experts.working_bytes(tokens)


@pytest.mark.parametrize(
    ("name", "inner", "tokens", "rows"),
    [
        ("Qwen3-30B-A3B", 96, 2048, 128),
        ("Qwen3.5-35B-A3B", 64, 2048, 128),
        ("gpt-oss-20b", 768, 1024, 256),
        ("Mixtral-8x7B", 1792, 512, 256),
    ],
)
def test_packs_grow_with_the_experts_and_blocks_with_their_width(name, inner, tokens, rows):
    mixture = describe(PUBLISHED[name]).architecture.mixture
    assert dispatch.pack_size(mixture) == tokens
    assert dispatch.cheapest_blocks(tokens, mixture.experts, mixture.top_k, inner).rows == rows


def test_many_tiny_experts_keep_the_usual_pack():
    assert dispatch.pack_size(describe(tiny_settings("qwen3_moe")).architecture.mixture) == 512


@pytest.mark.parametrize(
    ("name", "experts", "most"), [("Qwen3-30B-A3B", 128, 0.32), ("gpt-oss-20b", 32, 0.61)]
)
def test_a_pack_takes_a_share_of_the_arithmetic_of_every_expert(name, experts, most):
    cost, expert = cost_of_one_mixture(name, 512)
    assert cost.flops <= most * 2 * 512 * experts * expert


@pytest.mark.parametrize(("name", "top_k"), [("Qwen3-30B-A3B", 8), ("Mixtral-8x7B", 2)])
def test_one_token_reads_only_its_own_experts(name, top_k):
    cost, expert = cost_of_one_mixture(name, 1)
    assert cost.bytes_read == pytest.approx(2 * top_k * expert, rel=0.01)


@pytest.mark.parametrize(
    ("name", "degree"),
    [("OLMoE-1B-7B", 2), ("gpt-oss-20b", 4), ("Qwen3-30B-A3B", 8), ("Mixtral-8x7B", 8)],
)
def test_published_models_fit_inferentia2(tmp_path, name, degree):
    mxfp4 = {"quantization_config": {"quant_method": "mxfp4"}} if "oss" in name else {}
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name] | mxfp4))
    layout = plan(tmp_path, backend="neuron").layout
    assert (layout.tp_degree, layout.decode_buckets[0].tokens) == (degree, 1)
