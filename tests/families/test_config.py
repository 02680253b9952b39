"""A setting is computed as transformers computes it, or refused by name."""

import copy
import json
import re
import shutil

import pytest
import torch
import transformers

import logitpack
from logitpack.families import describe
from logitpack.families.config import _MEANINGFUL, Config
from logitpack.families.family import REGISTRY
from tests.families.checks import assert_close
from tests.support.configs import ENCODERS, TEXT_FAMILIES, tiny_settings
from tests.support.models import reference_logits, tiny_checkpoint, tiny_model

# What concerns only training, other heads, the tokenizer, or how transformers runs.
HARMLESS = re.compile(
    r".*(dropout|pdrop|_token_id|dtype).*|initializer_.*|init_std|layerdrop|summary_.*|output_.*"
    r"|_name_or_path|architectures|transformers_version|model_type|id2label|label2id|problem_type"
    r"|use_cache|return_dict|chunk_size_feed_forward|pretraining_tp|reorder_and_upcast_attn|n_ctx"
    r"|router_aux_loss_coef|router_jitter_noise"
    r"|is_decoder|_sliding_window_pattern"  # `layer_types` spells the last out
    # transformers 4 also writes these.
    r"|torchscript|use_bfloat16|tf_legacy_loss|finetuning_task|prefix|task_specific_params"
    r"|tokenizer_class|tie_encoder_decoder|cross_attention_hidden_size"
)


def spelled_out(given):
    config = transformers.AutoConfig.for_model(**copy.deepcopy(given))
    return json.loads(config.to_json_string(use_diff=False))


def unread(given):
    config = Config(given)
    REGISTRY[given["model_type"]](config)
    for_generation = transformers.GenerationConfig().to_dict()
    return {key for key in given.keys() - config.read if key not in for_generation}


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_every_default_setting_is_read_or_known_to_be_harmless(family):
    if family == "olmo3" and transformers.__version__.startswith("4."):
        pytest.skip("transformers 4 defaults to a rope_theta that we refuse as ambiguous")
    given = spelled_out({"model_type": family, "decoder_start_token_id": 0})
    describe(given)
    assert not {key for key in unread(given) - _MEANINGFUL.keys() if not HARMLESS.fullmatch(key)}


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_an_absent_setting_has_transformers_default(family):
    whole = tiny_settings(family)
    for given in [whole, *({k: v for k, v in whole.items() if k != key} for key in whole)]:
        try:
            ours, theirs = describe(given), describe(spelled_out(given))
        except logitpack.InputError:
            assert given is not whole
            continue
        assert (ours.architecture, ours.tied) == (theirs.architecture, theirs.tied), given


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_a_flipped_flag_is_computed_or_refused(family):
    defaults = spelled_out(tiny_settings(family))
    flags = {key for key, value in defaults.items() if isinstance(value, bool)}
    derived = {"is_encoder_decoder", "scale_decoder_outputs"} if family == "t5" else set()
    ids, fed = list(range(3, 15)), [7, 20, 21] if family == "t5" else None
    for key in sorted(flags - derived - transformers.GenerationConfig().to_dict().keys()):
        if HARMLESS.fullmatch(key):
            continue
        try:
            describe(defaults | {key: not defaults[key]})
        except logitpack.InputError as error:
            assert key in str(error)  # noqa: PT017
            continue
        reference = tiny_model(family, **{key: not defaults[key]})
        with logitpack.from_transformers(reference, backend="torch") as model:
            if model.is_encoder:
                assert_same_states(model, reference, ids)
                continue
            (logits,) = model.logits([ids], decoder_input_ids=fed and [fed])
        assert_close(logits, reference_logits(reference, ids, fed))


def assert_same_states(model, reference, ids):
    expected = reference.base_model(torch.tensor([ids])).last_hidden_state[0].detach()
    assert_close(model.hidden_states([ids])[0], expected)


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_a_decoder_that_is_not_causal_is_computed_or_refused(family):
    if not hasattr(transformers.PretrainedConfig, "validate_architecture"):
        pytest.skip("transformers 4 ignores is_causal")
    try:
        describe(tiny_settings(family, is_causal=False))
    except logitpack.InputError as error:
        assert "is_causal" in str(error)  # noqa: PT017
        return
    reference = tiny_model(family, is_causal=False)
    with logitpack.from_transformers(reference, backend="torch") as model:
        assert_same_states(model, reference, list(range(3, 25)))


@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoders_defaults_are_those_of_transformers(family):
    given = {"model_type": family}
    ours, theirs = describe(given), describe(spelled_out(given))
    assert (ours.architecture, ours.tied) == (theirs.architecture, theirs.tied)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 24}
LINEAR = {"rope_type": "linear", "factor": 8.0}


@pytest.mark.parametrize(
    ("family", "as_in_4", "as_in_5"),
    [
        (
            "qwen2",
            {"rope_theta": 500, "rope_scaling": YARN},
            {"rope_parameters": YARN | {"rope_theta": 500}},
        ),
        (
            "gpt_neox",
            {"rotary_emb_base": 500, "rotary_pct": 0.5},
            {"rope_parameters": {"rope_theta": 500, "partial_rotary_factor": 0.5}},
        ),
        (
            "gemma3_text",
            {"rope_theta": 500, "rope_local_base_freq": 50, "rope_scaling": LINEAR},
            {
                "rope_parameters": {
                    "full_attention": LINEAR | {"rope_theta": 500},
                    "sliding_attention": {"rope_type": "default", "rope_theta": 50},
                }
            },
        ),
        (
            "gemma4_unified_text",
            {"global_head_dim": 24, "num_global_key_value_heads": 2, "rope_parameters": None},
            {"per_layer_config": {"01": {"head_dim": 24, "num_key_value_heads": 2}}},
        ),
        (
            "t5",
            {"tie_word_embeddings": False},
            {"tie_word_embeddings": True, "scale_decoder_outputs": False},
        ),
        (
            "gpt_neo",
            {"attention_types": [[["local"], 2]]},
            {"attention_layers": ["local", "local"]},
        ),
    ],
)
def test_two_spellings_give_one_architecture(family, as_in_4, as_in_5):
    plain, old, new = (describe(tiny_settings(family, **each)) for each in ({}, as_in_4, as_in_5))
    assert old.architecture == new.architecture != plain.architecture


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4_text", {"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input"),
        ("gemma4_text", {"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "1.rms_norm_eps"),
        ("gemma4_text", {"per_layer_config": {"9": {}}}, "per_layer_config"),
        ("gemma4_text", {"rope_scaling": LINEAR}, "rope_scaling"),
        ("gemma4_unified_text", {"num_global_key_value_heads": 4}, "4 key/value heads"),
        ("gemma4_unified_text", {"enable_moe_block": True}, "enable_moe_block"),
        ("olmo3", {"rope_theta": 1e4}, "rope_theta"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("gemma3_text", {"vision_config": {"a": 1}}, "vision_config"),
        ("gemma3_text", {"model_type": "gemma3"}, "lacks text_config"),
        ("gemma3", {"text_config": {"clip_qkv": 8}}, "text_config.clip_qkv = 8"),
        ("gemma3", {"text_config": {"final_logit_softcapping": 8}}, "final_logit_softcapping"),
        ("mistral3", {"text_config": {"model_type": "mistral4"}}, "model_type = 'mistral4'"),
        ("mistral3", {"text_config": {"layer_types": ["full_attention"] * 2}}, "layer_types"),
        ("llama", {"num_local_experts": 8}, "num_local_experts"),
        ("qwen3", {"num_experts": 128}, "num_experts"),
        ("codegen", {"auto_map": {"AutoModel": "own.Model"}}, "remote code is never run"),
        ("llama", {"model_type": "own", "auto_map": {"AutoModel": "own.Model"}}, "never run"),
        ("llama", {"model_type": "falcon"}, "'falcon' is not supported; use one of bert, bloom, "),
        ("llama", {"model_type": "_config"}, "'_config' is not supported"),
        ("llama", {"model_type": None}, "None is not supported"),
        ("llama", {"rope_scaling": {"rope_type": "axial"}}, "rope_type = 'axial'"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "lacks the rotary setting factor"),
        ("llama", {"rope_scaling": LINEAR | {"factor": 0}}, "factor = 0"),
        ("llama", {"rope_scaling": "linear"}, "rope_scaling"),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1, "2"]}}, "short_factor"),
        ("gemma3_text", {"rope_parameters": LINEAR}, "split into full_attention"),
        ("llama", {"partial_rotary_factor": 0.5, "rope_scaling": YARN}, "partial_rotary_factor"),
        ("llama", {"sliding_window": 4}, "sliding_window"),
        ("llama", {"sliding_window": 4096, "rope_scaling": LINEAR}, "sliding_window"),
        ("gemma3", {"sliding_window": 6}, "sliding_window"),
        ("llama", {"use_qk_norm": True}, "use_qk_norm"),
        ("gpt2", {"alibi": True}, "alibi"),
        ("llama", {"extra_biases": ["norm"]}, "extra_biases"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 1.0}}}, "per_layer_config"),
        ("gpt2", {"is_causal": False}, "is_causal"),
        ("llama", {"hidden_act": "relu2"}, "hidden_act = 'relu2'"),
        ("llama", {"hidden_size": "48"}, "hidden_size = '48'"),
        ("llama", {"hidden_size": None}, "lacks hidden_size"),
        ("llama", {"num_key_value_heads": 4}, "num_key_value_heads"),
        ("llama", {"mlp_bias": "false"}, "mlp_bias"),
        ("gemma2", {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ("gpt2", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("gpt2", {"n_head": 5}, "does not divide into 5 heads"),
        ("gpt_neox", {"head_dim": 32}, "head_dim"),
        ("gpt_neo", {"attention_types": [[["global"], 3]]}, "attention_types"),
        ("gptj", {"rotary_dim": 18}, "rotary_dim"),
        ("codegen", {"n_head": 2}, "n_head"),
        ("bloom", {"slow_but_exact": True, "pretraining_tp": 2}, "slow_but_exact"),
        ("t5", {"decoder_start_token_id": None}, "decoder_start_token_id"),
        ("t5", {"relative_attention_max_distance": 4}, "relative_attention_num_buckets"),
    ],
)
def test_refusal_names_the_cause(family, overrides, message):
    with pytest.raises(logitpack.InputError, match=message):
        describe(tiny_settings(family, **overrides))


@pytest.mark.parametrize(
    ("family", "overrides", "key"),
    [
        ("qwen3", {"rope_scaling": YARN | {"attn_factor": 0.878}}, "attn_factor"),
        ("llama", {"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("llama", {"rope_scaling": {"factor": 8.0}}, "factor"),
        ("llama", {"rope_scaling": LINEAR | {"beta_fast": 4}}, "beta_fast"),
        ("qwen2", {"rope_scaling": {"type": "default", "mrope_section": [1]}}, "mrope_section"),
        ("gemma3_text", {"rope_scaling": LINEAR | {"attention_factor": 2}}, "attention_factor"),
        ("llama", {"rope_scaling": YARN, "rope_parameters": {"rope_theta": 5}}, "rope_theta"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("gptj", {"rope_scaling": LINEAR}, "rope_scaling"),
        *(
            (family, {"partial_rotary_factor": 0.5}, "partial_rotary_factor")
            for family in ("llama", "mistral", "qwen2", "qwen3", "olmo2", "gemma2", "gemma3_text")
        ),
    ],
)
def test_a_rotary_key_that_transformers_ignores_only_warns(tmp_path, family, overrides, key):
    if key in ("factor", "partial_rotary_factor") and transformers.__version__.startswith("4."):
        pytest.skip("transformers 4 fails on this key, so there is no reference")
    shutil.copytree(tiny_checkpoint(family, None), tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text(json.dumps(tiny_settings(family, **overrides)))
    with pytest.warns(UserWarning, match=f"{key} = .* which transformers ignores"):
        model = logitpack.load(tmp_path, backend="torch")
    ids = list(range(3, 43))
    assert_close(model.logits([ids])[0], reference_logits(tmp_path, ids))


@pytest.mark.filterwarnings("error:config.json sets")
@pytest.mark.parametrize(
    ("family", "notes"),
    [
        ("llama", {"is_llama_config": True, "rope_interleaved": False, "unsloth_version": "1"}),
        ("llama", {"rope_scaling": {"rope_type": "default", "factor": 1.0}}),
        ("qwen2", {"attention_bias": True}),
        ("mistral", {"attention_bias": True, "mlp_bias": True}),
        ("qwen3_moe", {"use_qk_norm": True, "qkv_bias": False}),
        *((family, {"use_qk_norm": True}) for family in ("qwen3", "olmo2", "gemma3_text")),
        ("bloom", {"alibi": True}),
        ("llama", {"num_experts": 1}),
        ("llama", {"sliding_window": 4, "use_sliding_window": False}),
        ("llama", {"sliding_window": 4096}),
        ("llama", {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}),
        ("gemma3", {"sliding_window": 5}),
        ("phi3", {"auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"}}),
    ],
)
def test_settings_that_change_nothing_are_accepted(family, notes):
    plain = describe(tiny_settings(family))
    assert describe(tiny_settings(family, **notes)).architecture == plain.architecture


def test_a_bias_that_the_family_lacks_is_refused_among_the_tensors(tmp_path):
    shutil.copytree(tiny_checkpoint("llama", None, mlp_bias=True), tmp_path, dirs_exist_ok=True)
    given = tiny_settings("llama", model_type="mistral", mlp_bias=True)
    (tmp_path / "config.json").write_text(json.dumps(given))
    with pytest.raises(logitpack.InputError, match=r"no place for .*down_proj\.bias"):
        logitpack.load(tmp_path)


def test_a_refusal_comes_before_the_weights_are_looked_for(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny_settings("llama", clip_qkv=8)))
    with pytest.raises(logitpack.InputError, match="clip_qkv = 8"):
        logitpack.load(tmp_path)
