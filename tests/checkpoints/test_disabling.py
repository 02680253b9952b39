"""`disable_adapter` and `remove_adapter`."""

from contextlib import ExitStack

import peft
import pytest
import torch

import logitpack
from logitpack.checkpoints.checkpoint import Checkpoint
from tests.checkpoints.support import assert_same_model, copied, load, logits_of, trained
from tests.checkpoints.test_lora import CASES
from tests.support.configs import VOCAB
from tests.support.gguf_files import SIZES, write_gguf
from tests.support.models import tiny_checkpoint, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def state(model):
    return logits_of(model).tolist(), model.fingerprint(), model.info


def assert_comes_off(base, adapter, **options):
    model, plain = load(base, adapter=adapter, **options), state(load(base, **options))
    adapted, compilations = state(model), model.stats.compilations
    assert all(ours != theirs for ours, theirs in zip(adapted, plain, strict=True))
    with model.disable_adapter():
        assert state(model) == plain
    assert state(model) == adapted
    model.remove_adapter()
    assert state(model) == plain
    assert model.stats.compilations == compilations


@pytest.fixture
def adapter(tmp_path):
    trained("llama").save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.fixture
def model(adapter):
    return load(tiny_checkpoint("llama"), adapter=adapter)


@pytest.mark.parametrize("case", CASES)
def test_the_base_returns_exactly(tmp_path, case):
    family, settings = CASES[case]
    # The embeddings that are saved with the adapter differ from the base's.
    reference = trained(family, overrides={"seed": 5}, **settings)
    reference.save_pretrained(tmp_path, save_embedding_layers=True)
    assert_comes_off(tiny_checkpoint(family), tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "int8"},
        {"quantization": "int4"},
        {"dtype": "bfloat16"},
        {"backend": "xla", "tp_degree": 2, "buckets": [16], "max_length": 32},
    ],
    ids=["int8", "int4", "bfloat16", "xla"],
)
def test_in_every_form_of_the_weights(tmp_path, options):
    trained("gpt2", target_modules=["c_attn", "lm_head"]).save_pretrained(tmp_path)
    assert_comes_off(tiny_checkpoint("gpt2"), tmp_path, **options)


def test_over_a_quantised_file(tmp_path):
    write_gguf(tmp_path / "model.gguf")
    trained("llama", overrides=SIZES).save_pretrained(tmp_path)
    assert_comes_off(tmp_path / "model.gguf", tmp_path)


@pytest.mark.parametrize(
    "case", ["whole-modules", "whole-tied-head", "whole-kept-tied", "kept-tied"]
)
def test_a_copy_of_a_peft_model(case):
    family, settings = CASES[case]
    reference = trained(family, **settings)
    model = logitpack.from_transformers(reference, backend="torch")
    assert model.info["adapter"] == "<in memory>"
    with model.disable_adapter():
        assert_same_model(model, tiny_model(family))
    assert_same_model(model, reference)


def test_a_policy_that_trains_beside_its_reference():
    model = load(tiny_checkpoint("llama"))
    plain, seen = state(model), set()
    for seed in 1, 2:
        policy = trained("llama", seed)
        adapter = peft.get_peft_model_state_dict(policy)
        model.update_weights(adapter, lora_config=policy.peft_config["default"])
        with model.disable_adapter():
            assert state(model) == plain
        assert_same_model(model, policy)
        assert model.info["adapter"] == "<in memory>"
        seen.add(model.fingerprint())
    assert len(seen - {plain[1]}) == 2


def test_only_the_adapters_weights_are_copied(tmp_path, monkeypatch):
    trained("llama", target_modules=["k_proj"], layers_to_transform=[1]).save_pretrained(tmp_path)
    model, copies = load(tiny_checkpoint("llama"), adapter=tmp_path), []
    weights = Checkpoint.weights
    monkeypatch.setattr(
        Checkpoint, "weights", lambda self, names: copies.extend(names) or weights(self, names)
    )
    with model.disable_adapter(), model.disable_adapter():
        pass
    assert copies == ["decoder.blocks.1.attention.key.weight"] * 2


def test_the_adapter_is_back_after_an_exception(model):
    adapted = state(model)
    with pytest.raises(ZeroDivisionError), model.disable_adapter():
        raise ZeroDivisionError
    assert state(model) == adapted


@pytest.mark.parametrize("interrupted", [1, 2], ids=["entering", "leaving"])
def test_the_adapter_is_back_after_ctrl_c_in_a_copy(model, monkeypatch, interrupted):
    adapted, weights, calls = state(model), Checkpoint.weights, []

    def some_weights(self, names):
        calls.append(names)
        for index, each in enumerate(weights(self, names)):
            if len(calls) == interrupted and index == 2:
                raise KeyboardInterrupt
            yield each

    monkeypatch.setattr(Checkpoint, "weights", some_weights)
    with pytest.raises(KeyboardInterrupt), model.disable_adapter():
        pass
    assert state(model) == adapted


def test_it_is_back_when_the_last_of_overlapping_blocks_ends(model):
    with ExitStack() as later:
        with model.disable_adapter():
            later.enter_context(model.disable_adapter())
        assert_same_model(model, tiny_model("llama"))
    assert_same_model(model, trained("llama"))


def test_nothing_changes_inside_the_block(model, adapter):
    with model.disable_adapter():
        for change in [
            lambda: model.update_weights(adapter),
            lambda: model.update_weights({"model.norm.weight": torch.ones(48)}),
            model.remove_adapter,
        ]:
            with pytest.raises(logitpack.InputError, match="while the adapter is disabled"):
                change()
        assert_same_model(model, tiny_model("llama"))
    assert_same_model(model, trained("llama"))


def test_closing_inside_the_block(model):
    with model.disable_adapter():
        model.close()
    with pytest.raises(logitpack.Error, match="is closed"):
        logits_of(model)


def assert_refused(model, message):
    before = state(model)
    with pytest.raises(logitpack.InputError, match=message), model.disable_adapter():
        pass
    with pytest.raises(logitpack.InputError, match=message):
        model.remove_adapter()
    assert state(model) == before


def test_without_an_adapter(model):
    model.update_weights(trained("llama").merge_and_unload().state_dict())
    assert model.info["adapter"] is None
    for each in model, load(tiny_checkpoint("llama")):
        assert_refused(each, "has no adapter to take off")


def test_where_the_base_is_gone(tmp_path):
    biased = logitpack.from_transformers(trained("gpt2", bias="all"), backend="torch")
    assert_refused(biased, "training has overwritten h.0.attn.c_attn.bias")
    resized = trained("llama", overrides={"vocab_size": VOCAB + 3})
    resized.save_pretrained(tmp_path, save_embedding_layers=True)
    assert_refused(load(tiny_checkpoint("llama"), adapter=tmp_path), "vocabulary was resized")


def test_base_files_that_change_give_an_error_and_never_the_other_model(adapter, tmp_path):
    folder = copied("llama", tmp_path / "base")
    before, inside = load(folder, adapter=adapter), load(folder, adapter=adapter)
    changed = pytest.raises(logitpack.Error, match="has changed since the model was loaded")
    with changed, inside.disable_adapter():
        tiny_model("llama", seed=1).save_pretrained(folder)
    with changed:
        logits_of(inside)
    with changed, before.disable_adapter():
        pass
    assert_same_model(before, trained("llama"))
