"""A model does the tasks that it lists, and refuses the others."""

import pytest

import logitpack
from tests.api.test_clip import clip, pictures
from tests.support.models import tiny_checkpoint
from tests.support.pooled import classifier, headless

CALLS = {
    "score": [
        lambda model: model.score([("a", " cat")]),
        lambda model: model.score_documents(["a cat"]),
        lambda model: model.choose(["a"], ["cat", "dog"]),
        lambda model: model.surprisal(["a cat"], bow_correction=True),
        lambda model: logitpack.compare(model, model, ["a cat"]),
    ],
    "generate": [lambda model: model.generate(["a"], max_new_tokens=1)],
    "classify": [lambda model: model.classify(["a cat"])],
    "embed": [lambda model: model.embed(["a cat"])],
    "embed_images": [lambda model: model.embed(pictures(1))],
}
MODELS = {
    "llama": (lambda: tiny_checkpoint("llama"), ["score", "generate", "embed"]),
    "t5": (lambda: tiny_checkpoint("t5"), ["score", "generate"]),
    "classifier": (lambda: classifier()[1], ["classify", "embed"]),
    "headless": (headless, ["embed"]),
    "clip": (lambda: clip()[1], ["embed", "embed_images"]),
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_does_just_what_it_lists(kind):
    folder, tasks = MODELS[kind]
    with logitpack.load(folder(), device="cpu", prefix_cache=0) as model:
        assert model.info["tasks"] == tasks
        for task, calls in CALLS.items():
            for call in calls:
                forwards = model.stats.forwards
                if task in tasks:
                    assert len(call(model)) == 1
                    assert model.stats.forwards > forwards
                else:
                    with pytest.raises(logitpack.InputError):
                        call(model)
                    assert model.stats.forwards == forwards
