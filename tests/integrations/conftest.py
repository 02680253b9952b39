import functools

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


@pytest.fixture
def quick_harness(monkeypatch):
    """Indexing its own tasks, listing packages and asking the hub would take most of the time."""
    from lm_eval.tasks import TaskManager

    only_ours = functools.partialmethod(TaskManager.__init__, include_defaults=False)
    monkeypatch.setattr(TaskManager, "__init__", only_ours)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)
    monkeypatch.setattr("lm_eval.models.huggingface.HFLM.get_model_info", lambda _: {})
