"""Programs written for a release keep working: nothing that it offered is removed or changed."""

import json
from pathlib import Path

import pytest

import logitpack
from logitpack.integrations.lm_eval import LogitpackLM
from logitpack.integrations.transformers_neuronx import LlamaForSampling, NeuronConfig
from tests.released.interface import breaks, listing, parameters_of
from tests.support.models import tiny_checkpoint

LISTS = sorted(Path(__file__).parent.glob("*/interface.json"))
FIRST = Path(__file__).parent / "0.1.0"
# Differences that no program can notice, each with its reason.
HARMLESS = (
    # None stood for the default of `Model.generate`, which is 1.
    "$ logitpack generate: the default of --n was None, and is 1",
    "$ logitpack generate: the default of -n was None, and is 1",
    # The switch gained its opposite, --quotes. With neither, quotes still enclose cells.
    "$ logitpack perplexity: the default of --no-quotes was False, and is None",
    "$ logitpack score: the default of --no-quotes was False, and is None",
    # It used to refuse every call, whatever the arguments.
    "logitpack.integrations.transformers_neuronx.QuantizationConfig.__init__: ",
)


@pytest.fixture(scope="module")
def current():
    with logitpack.load(tiny_checkpoint("llama"), backend="torch") as model:
        return listing(model)


@pytest.mark.parametrize("path", LISTS, ids=lambda path: path.parent.name)
def test_nothing_is_removed_or_changed(path, current):
    changes = breaks(json.loads(path.read_text()), current)
    found = [each for each in changes if not each.startswith(HARMLESS)]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("function", "found"),
    [
        (lambda a, b=1, *, c=2: 0, None),
        (lambda a=0, b=1, c=2, d=3, *, e=4, **others: 0, None),
        (lambda a, b=1: 0, "c is gone"),
        (lambda a, d=0, b=1, *, c=2: 0, "b has moved"),
        (lambda a, *, b=1, c=2: 0, "b was POSITIONAL_OR_KEYWORD, and is KEYWORD_ONLY"),
        (lambda a, b=5, *, c=2: 0, "the default of b was 1, and is 5"),
        (lambda a, b, *, c=2: 0, "the default of b was 1, and is (required)"),
        (lambda a, b=1, *, c=2, d: 0, "d is new, and required"),
    ],
)
def test_only_compatible_changes_to_a_signature_pass(function, found):
    released = {"f": {"parameters": parameters_of(lambda a, b=1, *, c=2: 0)}}
    expected = [f"f: {found}"] if found else []
    assert breaks(released, {"f": {"parameters": parameters_of(function)}}) == expected


def test_the_loss_of_any_name_or_fact_is_found():
    released = json.loads((FIRST / "interface.json").read_text())
    for name, facts in released.items():
        assert breaks({name: facts}, {}) == [f"{name} is gone"]
        for fact, value in facts.items():
            if value:
                assert breaks({name: facts}, {name: facts | {fact: type(value)()}})
    order = {"field order": ["a", "b"]}
    assert not breaks({"C": order}, {"C": {"field order": ["a", "b", "c"]}})
    assert breaks({"C": order}, {"C": {"field order": ["b", "a"]}})


# The adapters take the keywords below through `**`, so no signature lists them.
LOADING = {"backend": "torch", "dtype": "float32", "tp_degree": 1, "dp_degree": 1, "max_length": 16}
LOADING |= {"buckets": [8], "device": "cpu", "layers_per_graph": 1, "revision": None}


def test_transformers_neuronx_keywords_are_still_taken(tmp_path):
    tuning = """all_reduce_dtype attention_layout attn_output_transposed bf16_rms_norm cache_layout
        collectives_layout compilation_worker_count duplicate_q_weight_sos fuse_mlp fuse_qkv
        fused_rmsnorm_mlp fused_rmsnorm_qkv group_query_attention
        mlp_in_weight_tiling_permute_order mlp_out_weight_tiling_permute_order
        mlp_out_weight_transpose on_device_embedding qkv_tiling sequence_parallel_norm
        sequence_parallel_norm_threshold shard_over_sequence weight_tiling"""
    config, folder = NeuronConfig(**dict.fromkeys(tuning.split(), True)), tiny_checkpoint("llama")
    theirs = {"amp": "f32", "n_positions": [8, 16], "batch_size": 2, "context_length_estimate": 4}
    theirs |= {"unroll": 1, "context_unroll": 1, "neuron_config": config}
    ours = LOADING | {"cache_dir": tmp_path, "tokenizer": folder, "add_bos": True}
    model = LlamaForSampling.from_pretrained(folder, **theirs, **ours)
    model.to_neuron()
    assert (model.runtime.max_length, model.config.batch_size, model.config.amp) == (16, 2, "f32")


def test_lm_eval_model_args_are_still_taken(tmp_path):
    theirs = {"attn_implementation": "eager", "batch_size": 4, "max_batch_size": 8}
    theirs |= {"logits_cache": True, "low_cpu_mem_usage": True, "offload_folder": str(tmp_path)}
    theirs |= {"trust_remote_code": True, "use_fast_tokenizer": True, "softmax_dtype": "float32"}
    folder = str(tiny_checkpoint("llama"))
    model = LogitpackLM(folder, tokenizer=folder, cache_dir=tmp_path, **theirs, **LOADING)
    assert model.max_length == 16
    assert LogitpackLM(folder, torch_dtype="float32", backend="causal").max_length > 16
