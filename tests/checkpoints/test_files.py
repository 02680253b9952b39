"""Checkpoints in the forms that people have them."""

import json
import os
import random

import pytest
import torch
from safetensors.torch import load_file, save_file

import logitpack
from tests.checkpoints.support import assert_same_model, copied, logits_of, rewrite
from tests.support.configs import TEXT_FAMILIES
from tests.support.models import tiny_checkpoint, tiny_model

WEIGHTS, PICKLED = "model.safetensors", "pytorch_model.bin"
DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return copied("llama", tmp_path, tokenizer=None)


def load(folder):
    return logitpack.load(folder, backend="torch")


def refused(folder, message):
    with pytest.raises(logitpack.InputError, match=message):
        load(folder)


def pickle_instead(folder, contents, **options):
    (folder / WEIGHTS).unlink(missing_ok=True)
    torch.save(contents, folder / PICKLED, **options)


def shard(folder, name, save):
    tensors = load_file(folder / WEIGHTS)
    places = {key: f"{index % 2}-{name}" for index, key in enumerate(tensors)}
    for place in set(places.values()):
        save({key: tensors[key] for key in tensors if places[key] == place}, folder / place)
    (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / WEIGHTS).unlink()


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("family", ["gpt2", "t5"])  # tied tensors are there under each name
def test_pickled_state_dict(tmp_path, family, zipped):
    reference, folder = tiny_model(family), copied(family, tmp_path, tokenizer=None)
    pickle_instead(folder, reference.state_dict(), _use_new_zipfile_serialization=zipped)
    assert_same_model(load(folder), reference)


def test_a_pickle_that_holds_code_is_not_run(folder):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    pickle_instead(folder, {"weight": MakesAFolder()})
    refused(folder, "pickled code is never run")
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("contents", [{"model": {}, "step": 3}, [1], {1: torch.ones(1)}])
def test_a_pickle_of_something_else(folder, contents):
    pickle_instead(folder, contents)
    refused(folder, "is not a state dict")


def test_shards_as_transformers_writes_them(tmp_path):
    reference = tiny_model("llama")
    reference.save_pretrained(tmp_path, max_shard_size="70KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_same_model(load(tmp_path), reference)


def test_pickled_shards(folder):
    shard(folder, PICKLED, torch.save)
    assert_same_model(load(folder), tiny_model("llama"))


def test_faulty_shards(folder):
    shard(folder, WEIGHTS, save_file)
    first, second = folder / f"0-{WEIGHTS}", folder / f"1-{WEIGHTS}"
    rewrite(second, lambda tensors: tensors | load_file(first))
    refused(folder, "is in two shards")
    second.unlink()
    refused(folder, f"lacks the shard 1-{WEIGHTS}")
    index = folder / f"{WEIGHTS}.index.json"
    index.write_text(json.dumps({"weight_map": {DOWN: str(first)}}))  # a path, not a name
    refused(folder, "lacks the shard")
    index.write_text(json.dumps({"weight_map": [DOWN]}))
    refused(folder, "has no weight_map")


@pytest.mark.parametrize("family", [f for f in TEXT_FAMILIES if f != "t5"])
def test_names_without_the_base_prefix(tmp_path, family):
    reference, folder = tiny_model(family), copied(family, tmp_path, tokenizer=None)
    prefix = f"{next(reference.named_children())[0]}."
    assert any(name.startswith(prefix) for name in load_file(folder / WEIGHTS))
    rewrite(folder / WEIGHTS, lambda old: {k.removeprefix(prefix): v for k, v in old.items()})
    assert_same_model(load(folder), reference)


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("gpt2", ["h.0.attn.bias", "transformer.h.0.attn.masked_bias", "v_head.summary.weight"]),
        ("gpt_neo", ["transformer.h.0.attn.attention.bias"]),
        ("gpt_neox", ["gpt_neox.layers.0.attention.rotary_emb.inv_freq"]),
        ("codegen", ["transformer.h.0.attn.causal_mask"]),
        ("opt", ["model.decoder.version"]),
        ("t5", ["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"]),
    ],
)
def test_old_constants_are_passed_over(tmp_path, family, names):
    folder = copied(family, tmp_path, tokenizer=None)
    rewrite(folder / WEIGHTS, lambda old: old | dict.fromkeys(names, torch.ones(2, dtype=bool)))
    assert_same_model(load(folder), tiny_model(family))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_stored_types(tmp_path, dtype):
    reference = tiny_model("gemma2").to(dtype)  # 1 is added to its norms, which must not round
    reference.save_pretrained(tmp_path)
    widened = tiny_model("gemma2")
    widened.load_state_dict(reference.state_dict())
    assert_same_model(load(tmp_path), widened)


def test_a_tied_pair_stored_under_the_heads_name(tmp_path):
    folder, names = copied("gpt2", tmp_path), {"transformer.wte.weight": "lm_head.weight"}
    rewrite(folder / WEIGHTS, lambda old: {names.get(k, k): v for k, v in old.items()})
    assert_same_model(load(folder), tiny_model("gpt2"))


def test_a_stored_head_that_differs_is_used_though_the_config_ties_it(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    assert_same_model(load(folder), tiny_model("llama"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({DOWN: None}, "lacks layers.1.mlp.down_proj.weight"),
        ({"lm_head.weight": None}, "lacks lm_head.weight"),
        ({DOWN: torch.ones(70, 48)}, rf"{DOWN} has shape \[70, 48\].* gives \[48, 70\]"),
        ({DOWN: torch.ones(48, 70, dtype=torch.int8)}, "int8, but has no scales"),
        ({DOWN: torch.ones(48, 70).to(torch.float8_e4m3fn)}, "quantised weights"),
        ({"score.weight": torch.ones(2, 48)}, "no place for score.weight"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(48)}, "no place for .*q_proj.bias"),
        ({"model.layers.2.input_layernorm.weight": torch.ones(48)}, "no place for model.layers.2"),
        ({"norm.weight": torch.ones(48)}, "norm.weight.* differs"),
    ],
)
def test_wrong_tensors_are_named(folder, change, message):
    rewrite(
        folder / WEIGHTS, lambda old: {k: v for k, v in (old | change).items() if v is not None}
    )
    refused(folder, message)


@pytest.mark.parametrize("name", [WEIGHTS, PICKLED])
def test_damaged_files(folder, name):
    if name == PICKLED:
        pickle_instead(folder, tiny_model("llama").state_dict())
    whole, noise = (folder / name).read_bytes(), random.Random(0)
    pointer = b"version https://git-lfs.github.com/spec/v1\n"
    cuts = [whole[:size] for size in (0, 5, 100, len(whole) // 2, len(whole) - 30)]
    for damaged in [pointer, *cuts, *(noise.randbytes(200) for _ in range(20))]:
        (folder / name).write_bytes(damaged)
        refused(folder, f"{name} is damaged")


def test_no_weights(folder):
    (folder / WEIGHTS).unlink()
    refused(folder, f"has no {WEIGHTS} or {PICKLED}")


@pytest.mark.parametrize("backend", ["torch", "xla"])
def test_a_loaded_model_outlives_its_files(folder, backend):
    model = logitpack.load(folder, backend=backend, buckets=[16], max_length=16)
    before = logits_of(model)
    with (folder / WEIGHTS).open("r+b") as file:  # in place, which a memory map would show
        file.write((tiny_checkpoint("llama", None, seed=1) / WEIGHTS).read_bytes())
    assert torch.equal(logits_of(model), before)
