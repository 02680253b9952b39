"""Every command, on a model that is not a causal language model, works or says why it cannot."""

import json

import pytest

from tests.api.test_clip import clip
from tests.jobs.support import run
from tests.support.models import tiny_checkpoint
from tests.support.pooled import classifier, headless

MODELS = {
    "classifier": lambda: classifier()[1],
    "headless": headless,
    "t5": lambda: tiny_checkpoint("t5"),
    "clip": lambda: clip()[1],
}
NO_HEAD = "no language-model head"
# For each command, its refusal for each model in turn. None means that it works.
REFUSALS = {
    "score": (None, NO_HEAD, None, NO_HEAD),
    "surprisal": (NO_HEAD, NO_HEAD, None, NO_HEAD),
    "perplexity": ("is a classifier", NO_HEAD, None, NO_HEAD),
    "compare": (NO_HEAD, NO_HEAD, None, NO_HEAD),
    "generate": (NO_HEAD, NO_HEAD, None, NO_HEAD),
    "embed": (None, None, "encoder-decoder", None),
}


@pytest.mark.parametrize("command", REFUSALS)
@pytest.mark.parametrize("kind", MODELS)
def test_a_command_works_or_gives_its_reason(kind, command, tmp_path):
    row = {"prompt" if command == "generate" else "text": "the cat sat"}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row) + "\n")
    folders = [MODELS[kind]()] * (2 if command == "compare" else 1)
    flags = ("--max-new-tokens", 3) if command == "generate" else ()
    outcome = run(command, *folders, tmp_path / "rows.jsonl", *flags)
    if refusal := REFUSALS[command][list(MODELS).index(kind)]:
        assert refusal in outcome.error
    else:
        assert outcome.error is None
        assert outcome.out
