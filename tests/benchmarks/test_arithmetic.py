import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.arithmetic import Tree, cache_bytes, encoder_flops, necessary_flops, pruned_flops
from benchmarks.contenders.peers import steps
from benchmarks.workloads.window import Window
from logitpack.families import describe
from tests.support.models import reference_encoder, tiny_encoder, tiny_model


def test_the_tree_counts_each_prefix_once():
    random = np.random.default_rng(0)
    sequences = [random.integers(3, size=random.integers(1, 9), dtype=np.int32) for _ in range(60)]
    requests = [Window(ids, random.integers(len(ids))) for ids in sequences]
    prefixes = {tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))}
    wanted = {
        tuple(each.ids[: end + 1])
        for each in requests
        for end in range(each.first_wanted, len(each.ids))
    }
    tree = Tree.of(requests)
    assert sorted(tree.positions) == sorted(len(prefix) - 1 for prefix in prefixes)
    assert sorted(tree.wanted) == sorted(len(prefix) - 1 for prefix in wanted)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "mixtral"])
def test_the_count_is_what_transformers_multiplies_when_nothing_is_masked(family):
    """One token at a time, it attends only to visible keys, within a sliding window too."""
    model, ids, first_wanted = tiny_model(family), np.arange(20, dtype=np.int32), 15
    model.config._experts_implementation = "eager"  # The counter misses grouped products.
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        list(steps(model, torch.from_numpy(ids)[None]))
    angles = (n for name, n in counter.get_flop_counts().items() if name.endswith("rotary_emb"))
    unwanted = first_wanted * 2 * model.lm_head.weight.numel()
    counted = counter.get_total_flops() - sum(sum(each.values()) for each in angles) - unwanted
    architecture = describe(model.config.to_dict()).architecture
    assert necessary_flops(architecture, Tree.of([Window(ids, first_wanted)])) == counted


@pytest.mark.parametrize("family", ["distilbert", "modernbert"])
def test_an_encoders_count_is_what_transformers_multiplies_less_what_it_masks(family):
    model, lengths, counted = reference_encoder(tiny_encoder(family)), [1, 3, 40], 0
    architecture = describe(model.config.to_dict()).architecture
    for length in lengths:
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            outputs = model(torch.arange(5, 5 + length)[None], output_attentions=True)
        counts = counter.get_flop_counts()
        angles = sum(sum(counts[name].values()) for name in counts if name.endswith("rotary_emb"))
        masked = sum(int((each == 0).sum()) for each in outputs.attentions)
        counted += counter.get_total_flops() - angles - 4 * architecture.head_dim * masked
    assert bool(masked) == (family == "modernbert")
    assert encoder_flops(architecture, lengths) == counted


def test_the_last_layer_gives_unwanted_tokens_only_keys_and_values():
    model, ids, unwanted = tiny_model("llama"), np.arange(20, dtype=np.int32), 15
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        list(steps(model, torch.from_numpy(ids[:unwanted])[None]))
    counts = {name: sum(each.values()) for name, each in counter.get_flop_counts().items()}
    last = f"LlamaForCausalLM.model.layers.{model.config.num_hidden_layers - 1}"
    spared = counts[last] - counts[f"{last}.self_attn.k_proj"] - counts[f"{last}.self_attn.v_proj"]
    work = describe(model.config.to_dict()).architecture, Tree.of([Window(ids, unwanted)])
    assert pruned_flops(*work) == necessary_flops(*work) - spared


def test_a_step_reads_what_transformers_caches():
    model = tiny_model("llama")
    cache = model(torch.arange(20)[None], use_cache=True).past_key_values
    held = sum(each.nbytes for keys, values, *_ in cache for each in (keys, values))
    assert cache_bytes(describe(model.config.to_dict()).architecture, 20, 4) == held
