import pytest
import transformers


@pytest.fixture
def hf_keeps_t5s_head(monkeypatch):
    """lm-eval ties weights again after loading, which under transformers 5 discards that head."""
    tie = transformers.T5ForConditionalGeneration.tie_weights

    def only_while_loading(model, *arguments, **keywords):
        if arguments or keywords:
            tie(model, *arguments, **keywords)

    monkeypatch.setattr(transformers.T5ForConditionalGeneration, "tie_weights", only_while_loading)
