import pytest
import torch
import transformers

import logitpack
from benchmarks import random_models
from benchmarks.commands import main
from tests.support.models import tiny_checkpoint
from tests.support.requests import assert_match_reference


def test_a_drawn_model_loads_and_is_never_overwritten(tmp_path, monkeypatch):
    small = {"hidden_size": 48, "num_hidden_layers": 1, "moe_intermediate_size": 8}
    monkeypatch.setitem(random_models.KINDS, "experts", random_models.KINDS["experts"] | small)
    arguments = ["draw", "experts", str(tmp_path), "--tokenizer", str(tiny_checkpoint("llama"))]
    with pytest.raises(SystemExit, match=r"^0$"):
        main(arguments)
    with logitpack.load(tmp_path, backend="torch") as model:
        assert_match_reference(tmp_path, model.score([("the cat", " sat")]))
    with pytest.raises(SystemExit, match="is in use"):
        main(arguments)


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        ("1b", 1_235_814_400),  # This is the size of Llama-3.2-1B.
        ("wide", pytest.approx(630e6, rel=0.01)),
        ("experts", pytest.approx(500e6, rel=0.1)),
        ("hybrid", pytest.approx(500e6, rel=0.1)),
    ],
)
def test_the_size_of_each_kind(kind, size):
    settings = {"vocab_size": 49152, "tie_word_embeddings": True} | random_models.KINDS[kind]
    if settings["model_type"] not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the family")
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert model.num_parameters() == size
