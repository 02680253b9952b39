"""`fingerprint`."""

import json

import pytest
import tokenizers
import torch

import logitpack
from tests.checkpoints.support import copied, rewrite, trained
from tests.support.models import tiny_checkpoint, tiny_model, tiny_tokenizer


def fingerprint(folder, **options):
    return logitpack.load(folder, backend="torch", **options).fingerprint()


def edit(path, change):
    contents = json.loads(path.read_text())
    change(contents)
    path.write_text(json.dumps(contents))


def test_it_survives_copying_and_use(tmp_path):
    model = logitpack.load(copied("llama", tmp_path), backend="torch", max_length=32)
    model.tokenizer(["a", "the cat"], padding=True, truncation=True, max_length=2)
    assert model.fingerprint() == fingerprint(tiny_checkpoint("llama"))


def test_every_file_that_changes_an_answer_changes_it(tmp_path):
    folder, adapter = copied("llama", tmp_path / "model"), tmp_path / "adapter"
    norm = {"model.norm.weight": torch.ones(48)}
    trained("llama").save_pretrained(adapter)
    seen = [fingerprint(folder), fingerprint(folder, adapter=adapter)]
    for change in [
        lambda: rewrite(folder / "model.safetensors", lambda old: old | norm),
        lambda: edit(folder / "config.json", lambda old: old.update(rms_norm_eps=0.1)),
        lambda: edit(folder / "generation_config.json", lambda old: old.update(eos_token_id=9)),
        lambda: edit(folder / "tokenizer.json", lambda old: old["model"]["merges"].pop()),
        lambda: tiny_tokenizer("bos").save_pretrained(folder),
        lambda: edit(
            folder / "tokenizer.json", lambda old: old.update(normalizer={"type": "NFKC"})
        ),
        lambda: (folder / "chat_template.jinja").write_text("{{ messages[0].content }}"),
        lambda: trained("llama", seed=2).save_pretrained(adapter),
        lambda: edit(adapter / "adapter_config.json", lambda old: old.update(lora_alpha=1)),
    ]:
        change()
        seen.append(fingerprint(folder, adapter=adapter))
    assert len(set(seen)) == len(seen)


def test_weights_from_memory_are_like_no_others():
    model = logitpack.load(tiny_checkpoint("llama", None), backend="torch")
    before = model.fingerprint()
    model.update_weights({"model.norm.weight": torch.ones(48)})
    copies = [
        logitpack.from_transformers(tiny_model("llama", seed), backend="torch") for seed in (0, 1)
    ]
    assert len({before, model.fingerprint(), *(each.fingerprint() for each in copies)}) == 4


def test_files_that_changed_after_loading_are_not_taken_for_the_model(tmp_path):
    model = logitpack.load(copied("llama", tmp_path, tokenizer=None), backend="torch")
    tiny_model("llama", seed=1).save_pretrained(tmp_path)
    with pytest.raises(logitpack.Error, match="has changed since the model was loaded"):
        model.fingerprint()


def test_it_does_not_depend_on_how_the_library_describes_the_tokenizer(monkeypatch):
    """Version 0.20 of tokenizers changed how merges are written, and 1.0 renamed most keys."""

    def otherwise(core, real=tokenizers.Tokenizer.to_str):
        described = json.loads(real(core)) | {"version": "2.0", "role_to_token": None}
        described["pre_tokenizer"] = {"type": "Split", "pattern": {"Regex": {"pattern": " ?"}}}
        described["added_tokens"] = [
            each | {"control": False} for each in described["added_tokens"]
        ]
        merges = list(map(" ".join, described["model"]["merges"]))
        described["model"] |= {"byte_level": True, "merges": merges}
        return json.dumps(described)

    model = logitpack.load(tiny_checkpoint("llama"))
    before, in_format_1 = model.fingerprint(), model._fingerprint_in_format_1()
    monkeypatch.setattr(tokenizers.Tokenizer, "to_str", otherwise)
    assert model.fingerprint() == before
    assert model._fingerprint_in_format_1() != in_format_1
