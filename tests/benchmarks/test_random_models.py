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


@pytest.mark.parametrize("kind", random_models.KINDS)
def test_each_kind_has_about_500m_parameters(kind):
    settings = random_models.KINDS[kind] | {"vocab_size": 49152, "tie_word_embeddings": True}
    if settings["model_type"] not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the family")
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert 450e6 < model.num_parameters() < 550e6
