"""A GGUF file scores as the model that it stands for, with its own config and tokenizer."""

import copy
import struct
import sys

import gguf
import numpy as np
import pytest
import torch
import transformers

import logitpack
from logitpack.checkpoints.gguf.blocks import block_type
from logitpack.layers.quantization import QuantizedMatrix, dense
from tests.checkpoints.support import assert_same_model
from tests.support.configs import LIMIT
from tests.support.gguf_files import Type, finish, fuse_qkv, write_gguf
from tests.support.hub import local_hub
from tests.support.models import tiny_checkpoint, tiny_tokenizer

SMALL = [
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
    "MXFP4",
]
WINDOW = {"{}.attention.sliding_window": 5}
YARN = {"{}.rope.scaling.type": "yarn", "{}.rope.scaling.original_context_length": 12}
SCALED = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 12}
EXPERTS = {"{}.expert_count": 4}
# By family: the metadata that llama.cpp's converter adds, and the settings that it stands for.
FAMILIES = {
    "gemma2": (
        WINDOW | {"{}.attn_logit_softcapping": 2.0, "{}.final_logit_softcapping": 4.0},
        {"query_pre_attn_scalar": 16},
    ),
    "gemma3_text": (
        WINDOW | {"{}.rope.freq_base": 1e6, "{}.attention.sliding_window_pattern": 2},
        {"query_pre_attn_scalar": 16},
    ),
    "gpt2": ({"{}.attention.layer_norm_epsilon": 1e-5}, {"n_inner": 96}),
    "gpt_oss": (
        WINDOW
        | YARN
        | {"{}.rope.scaling.factor": 8.0, "{}.rope.freq_base": 150000.0}
        | {"{}.expert_count": 5, "{}.expert_feed_forward_length": 96},
        {"swiglu_limit": 7.0, "rope_scaling": SCALED | {"truncate": False}},
    ),
    "granite": (
        {"{}.attention.scale": 0.5, "{}.embedding_scale": 2.0}
        | {"{}.residual_scale": 0.25, "{}.logit_scale": 4.0},
        {"attention_multiplier": 0.5, "embedding_multiplier": 2.0}
        | {"residual_multiplier": 0.25, "logits_scaling": 4.0},
    ),
    "llama": ({}, {"attention_bias": True, "tie_word_embeddings": True}),
    "ministral3": (
        YARN
        | {"{}.rope.scaling.factor": 8.0, "{}.rope.freq_base": 500.0}
        | {"{}.attention.temperature_scale": 0.3},
        {},
    ),
    "mixtral": (EXPERTS | {"{}.rope.freq_base": 1e6}, {"sliding_window": None}),
    "olmo2": ({}, {}),
    "olmo3": (
        WINDOW | {"{}.rope.freq_base": 5e5, "{}.attention.sliding_window_pattern": [True, False]},
        {
            "sliding_window": 5,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": None,
            "rope_scaling": None,
        },
    ),
    "olmoe": ({"{}.expert_count": 7}, {}),
    "phi3": (WINDOW | {"{}.rope.dimension_count": 8}, {}),
    "qwen2": (
        YARN | {"{}.rope.scaling.factor": 8.0},
        {"use_sliding_window": False, "rope_scaling": SCALED},
    ),
    "smollm3": (
        {"{}.rope.freq_base": 2e6},
        {
            "num_hidden_layers": 4,
            "no_rope_layers": [1, 1, 1, 0],
            "use_sliding_window": False,
            "sliding_window": None,
        },
    ),
    "qwen3": ({}, {"use_sliding_window": False}),
    "qwen3_moe": (
        EXPERTS | {"{}.expert_feed_forward_length": 32},
        {"num_experts": 4, "moe_intermediate_size": 32, "mlp_only_layers": []},
    ),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")
@pytest.mark.parametrize("name", [*SMALL, "IQ2_XS", "IQ3_S", "TQ2_0", "F16", "BF16"])
def test_any_bytes_decode_exactly_as_in_the_gguf_package(name):
    kind = block_type(Type[name].value, "a tensor")
    raw = np.random.default_rng(0).integers(0, 256, (40, 512 // kind.entries * kind.size), np.uint8)
    expected = torch.tensor(gguf.dequantize(raw, Type[name]))
    values = kind.decode(torch.from_numpy(raw).flatten(), (40, 512))
    assert isinstance(values, QuantizedMatrix) == (name in SMALL)
    # Random bytes also make scales that are not numbers.
    usable = expected.isfinite() & (found := dense(values, torch.float32)).isfinite()
    assert usable.float().mean() > 0.8
    assert torch.equal(found[usable], expected[usable])


@pytest.mark.filterwarnings("error:.*ignores")
@pytest.mark.parametrize("edit", [None, fuse_qkv])
@pytest.mark.parametrize("family", FAMILIES)
def test_families(family, edit, path):
    if family in ("mixtral", "olmoe", "qwen3_moe") and transformers.__version__ < "5":
        pytest.skip("the test writes its file from transformers 5's experts")
    keys, settings = FAMILIES[family]
    reference = write_gguf(path, family, keys=keys, edit=edit, **settings)
    assert_same_model(logitpack.load(path), reference)


def test_agrees_with_transformers_reading_of_the_file_on_xla_at_degree_two(path):
    write_gguf(path, kind=Type.Q4_1, keys={"general.name": "tiny", "{}.vocab_size": 301})
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=torch.float32
    )
    model = logitpack.load(path, backend="xla", tp_degree=2, buckets=[8], max_length=8)
    assert_same_model(model, reference)


def test_it_updates_the_model_that_it_was_made_from(path):
    """The file holds the norms' epsilon in float32, and config.json holds it in decimal."""
    write_gguf(path, kind=Type.F32).save_pretrained(path.parent / "original")
    model, reference = logitpack.load(path.parent / "original"), write_gguf(path, kind=Type.Q4_0)
    model.update_weights(path)
    assert_same_model(model, reference)


def test_llama3s_rotary_factors_come_as_a_tensor(path):
    scaling = SCALED | {"rope_type": "llama3", "low_freq_factor": 0.3, "high_freq_factor": 4.0}
    scaled = write_gguf(path, rope_scaling=scaling).model.rotary_emb.inv_freq
    factors = (1e4 ** -(torch.arange(8) / 8) / scaled).numpy()
    reference = write_gguf(path, extra={"rope_freqs.weight": factors}, rope_scaling=scaling)
    assert_same_model(model := logitpack.load(path), reference)
    assert model.max_length == LIMIT


def test_it_scores_and_generates_text_as_the_original_does(path):
    write_gguf(path, kind=Type.F32).save_pretrained(path.parent / "original")
    original = logitpack.load(path.parent / "original", tokenizer=tiny_tokenizer())
    model, chat = logitpack.load(str(path)), [{"role": "user", "content": "naïve  dogs</s> 12"}]
    for call in (lambda m: m.score([("the cat", " sat")]), lambda m: m.generate([chat])):
        (ours,), (theirs,) = call(model), call(original)
        assert ours.token_ids.tolist() == theirs.token_ids.tolist()
        np.testing.assert_allclose(ours.token_logprobs, theirs.token_logprobs, atol=1e-5)
    assert model.info["eos_token_ids"] == [2]


def with_tokens(path, tokens, **settings):
    defaults = {"tokens": tokens, "token_type": None, "merges": None}
    keys = {f"tokenizer.ggml.{key}": value for key, value in (defaults | settings).items()}
    write_gguf(path, keys=keys | {"tokenizer.chat_template": "{{ 1 }}<|im_end|>"})
    return logitpack.load(path)


def test_a_sentencepiece_vocabulary_merges_by_score_and_falls_back_to_bytes(path):
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "▁a", "ab", "<|im_end|>"]
    types, scores = [2, 3, 3, 6, 6, 1, 1, 1, 1, 1, 3], [0.0] * 8 + [-2.0, -1.0, 0.0]
    model = with_tokens(path, tokens, model="llama", token_type=types, scores=scores)
    assert model.tokenizer("ab aé<|im_end|>").input_ids == [1, 5, 9, 8, 3, 4, 10]
    assert model.tokenizer.decode([5, 9, 8, 3, 4]) == "ab aé"
    assert model.info["eos_token_ids"] == [2, 10]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [("gpt-2", ["11", "11"]), ("llama-bpe", ["<s>", "11", "1", "1"]), ("smollm", ["1"] * 4)],
)
def test_the_named_rule_splits_the_text(rule, expected, path):
    model = with_tokens(path, ["1", "<s>", "</s>", "11"], merges=["1 1"], pre=rule)
    assert model.tokenizer.convert_ids_to_tokens(model.tokenizer("1111").input_ids) == expected


def test_a_sentencepiece_vocabulary_has_llama_cpps_default_ids(path):
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", "<|im_end|>", "<fim>"]
    ids = {"bos_token_id": None, "eos_token_id": 99, "eom_token_id": 6}
    model = with_tokens(path, tokens, model="llama", scores=[0.0] * 7, **ids)
    assert model.tokenizer("ab<|im_end|>").input_ids == [1, 3, 4, 0, 5]
    assert model.info["eos_token_ids"][:3] == [2, 6, 5]


@pytest.mark.parametrize(("name", "spaces"), [("Phi-3 as Llama", [3]), ("Llama", [3, 3])])
def test_phi3_is_known_by_its_name(name, spaces, path):
    own = {"model": "llama", "tokens": ["<unk>", "<s>", "</s>", "▁", "a", "<|user|>"]}
    own |= {"token_type": [2, 3, 3, 1, 1, 3], "scores": [0.0] * 6, "merges": None}
    keys = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    write_gguf(path, keys=keys | {"general.name": name})
    assert logitpack.load(path).tokenizer("<|user|> a").input_ids == [1, 5, *spaces, 4]


def test_gemma_4_gets_its_bos_whatever_the_file_says(path):
    tokens = ["<pad>", "<bos>", "<eos>", "a", "aa"]
    model = with_tokens(path, tokens, model="gemma4", merges=["a a"], add_bos_token=False)
    assert model.tokenizer("aaa").input_ids == [1, 4, 3]
    assert not logitpack.load(path, add_bos=False).info["add_bos"]


@pytest.mark.parametrize(
    ("written", "adds", "options", "opening"),
    [
        ("", True, {}, [1]),
        ("{{ bos_token }}", True, {}, [1]),
        ("{% if tools %}{{ bos_token }}{% endif %}", True, {}, [1]),
        ("{{ bos_token }}", False, {}, [1]),
        ("", False, {}, []),
        ("", True, {"add_bos": False}, []),
        ("", True, {"tokenizer": tiny_tokenizer("bos")}, []),
    ],
)
def test_a_chat_starts_with_one_bos_if_text_does(written, adds, options, opening, path):
    """llama.cpp's programs take off the template's BOS, and tokenise the rest as any text."""
    plain = tiny_tokenizer()
    keys = {"tokenizer.chat_template": written + plain.chat_template}
    write_gguf(path, keys=keys | {"tokenizer.ggml.add_bos_token": adds})
    model, chat = logitpack.load(path, **options), [{"role": "user", "content": "the cat"}]
    reply = [{"role": "assistant", "content": "sat"}]
    prompt = opening + plain.encode("user: the cat\nassistant:")
    np.testing.assert_allclose(model.logits([chat])[0], model.logits([prompt])[0], atol=1e-5)
    for score in (*model.score([(chat, reply)]), *model.score_documents([chat + reply])):
        assert score.token_ids.tolist() == plain.encode(" sat\n")
        (expected,) = model.score([(prompt, score.token_ids)])
        np.testing.assert_allclose(score.token_logprobs, expected.token_logprobs, atol=1e-5)


@pytest.mark.parametrize(("written", "differs"), [("", True), ("{{ bos_token }}", False)])
def test_the_fingerprint_shows_a_bos_that_is_added_to_chats(written, differs, path):
    keys = {"tokenizer.chat_template": written + tiny_tokenizer().chat_template}
    write_gguf(path, keys=keys | {"tokenizer.ggml.add_bos_token": True})
    model = logitpack.load(path)
    plain = copy.deepcopy(model.tokenizer)
    del plain.init_kwargs["add_bos_to_chats"]
    assert (logitpack.load(path, tokenizer=plain).fingerprint() != model.fingerprint()) == differs


def test_a_chat_with_tools_takes_the_files_template_for_them(path):
    write_gguf(path, keys={"tokenizer.chat_template.tool_use": "{{ tools[0].name }} dog"})
    model, chat = logitpack.load(path), [{"role": "user", "content": "a"}]
    for given, text in [
        (chat, "user: a\nassistant:"),
        ({"messages": chat, "tools": [{"name": "the"}]}, "the dog"),
    ]:
        np.testing.assert_allclose(model.logits([given])[0], model.logits([text])[0], atol=1e-5)


def test_an_unknown_rule_is_refused_unless_a_tokenizer_is_given(path):
    write_gguf(path, keys={"tokenizer.ggml.pre": "viking"})
    with pytest.raises(logitpack.InputError, match=r"rule 'viking'.*tokenizer="):
        logitpack.load(path)
    assert logitpack.load(path, tokenizer=tiny_checkpoint("llama")).score([("the", " cat")])


def test_split_files_from_the_hub(tmp_path):
    (folder := tmp_path / "repository").mkdir()
    reference = write_gguf(folder / "split.gguf", split=12)
    write_gguf(folder / "other.gguf", kind=Type.Q4_0)
    with local_hub(tmp_path / "cache") as hub:
        hub.push("maker/tiny", folder)
        model = logitpack.load("maker/tiny", gguf_file="split-00001-of-00002.gguf")
        other = logitpack.load("maker/tiny", gguf_file="other.gguf")
        with pytest.raises(logitpack.InputError, match=r"no config\.json.*gguf_file="):
            logitpack.load("maker/tiny")
        with pytest.raises(logitpack.InputError, match=r"has no absent\.gguf"):
            logitpack.load("maker/tiny", gguf_file="absent.gguf")
    assert_same_model(model, reference)
    assert model.fingerprint() != other.fingerprint()
    other.update_weights(folder / "split-00002-of-00002.gguf")
    assert_same_model(other, reference)

    (folder / "split-00002-of-00002.gguf").rename(folder / "renamed.gguf")
    with pytest.raises(logitpack.InputError, match="has no split-00002-of-00002"):
        logitpack.load(folder / "split-00001-of-00002.gguf")
    with pytest.raises(logitpack.InputError, match=r"split\.no 1 and split\.count 2"):
        logitpack.load(folder / "renamed.gguf")


def test_a_file_cut_anywhere_is_refused(path):
    write_gguf(path)
    whole = path.read_bytes()
    for length in [0, 3, 20, *np.geomspace(30, len(whole) - 40, 40).astype(int)]:
        path.write_bytes(whole[:length])
        with pytest.raises(logitpack.InputError, match=r"truncated.*download it again"):
            logitpack.load(path)


@pytest.mark.parametrize(
    ("at", "damage", "message"),
    [
        (0, b"vers", "does not start as a GGUF"),
        (4, struct.pack("<I", 1), "has version 1"),
        (4, struct.pack(">I", 3), "big-endian"),
        (8, struct.pack("<Q", 2**60), "truncated"),
        (24, struct.pack("<Q", 2**60), "truncated"),
    ],
)
def test_a_damaged_header_is_refused(at, damage, message, path):
    write_gguf(path)
    with path.open("r+b") as file:
        file.seek(at)
        file.write(damage)
    with pytest.raises(logitpack.InputError, match=message):
        logitpack.load(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keys": {"general.type": "adapter"}}, "type 'adapter'"),
        ({"keys": {"{}.block_count": None}}, "llama.block_count as None"),
        ({"keys": {"{}.block_count": 3}}, "lacks its embedding or layers"),
        ({"keys": {"{}.block_count": 1}}, r"tensor blk\.1\..*no place"),
        ({"keys": {"{}.feed_forward_length": 64}}, r"gate_proj\.weight has shape \[96, 64\]"),
        ({"keys": {"tokenizer.ggml.merges": ["zz top"]}}, "tokenizer in .* is damaged"),
        ({"extra": {"blk.1.ffn_up.weight": None}}, r"lacks layers\.1\.mlp\.up_proj"),
        ({"extra": {"output_norm.weight": np.ones(64, np.int32)}}, "output_norm.* the type I32"),
    ],
)
def test_inconsistent_files_are_refused(changes, message, path):
    write_gguf(path, **changes)
    with pytest.raises(logitpack.InputError, match=message):
        logitpack.load(path)


def test_any_damage_to_the_header_loads_or_is_refused(path):
    untokenized = dict.fromkeys(
        f"tokenizer.ggml.{key}" for key in ("tokens", "token_type", "merges")
    )
    write_gguf(path, keys=untokenized | {"tokenizer.chat_template": None}, num_hidden_layers=1)
    whole, random = path.read_bytes(), np.random.default_rng(0)
    end, refused = gguf.GGUFReader(path).data_offset, 0
    for at, byte in zip(random.integers(0, end, 150), random.integers(0, 256, 150), strict=True):
        path.write_bytes(whole[:at] + bytes([byte]) + whole[at + 1 :])
        try:
            logitpack.load(path).close()
        except logitpack.InputError:
            refused += 1
    assert refused > 100


def test_other_refusals(path, monkeypatch):
    with pytest.raises(logitpack.InputError, match=r"model\.gguf' does not exist"):
        logitpack.load(path)
    finish(gguf.GGUFWriter(path, "mamba"))
    with pytest.raises(logitpack.InputError, match=r"architecture 'mamba'.*gemma2"):
        logitpack.load(path)
    write_gguf(path)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(logitpack.Error, match=r"logitpack\[gguf\]"):
        logitpack.load(path)
