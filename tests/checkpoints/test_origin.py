"""`fingerprint`."""

import json

import pytest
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
