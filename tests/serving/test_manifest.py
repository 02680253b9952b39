import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.manual.pages import example
from tests.support.configs import LIMIT
from tests.support.models import BOS, reference_logprobs, reference_outputs

PROMPTS = ["the cat sat on the mat", "hello"]
CLIENT_PYTHON = os.environ.get("LOGITPACK_TEST_MANIFEST_PYTHON")


def assert_scores(choice, folder, ids):
    expected = reference_logprobs(folder, ids[:1], ids[1:])
    assert list(map(int, choice["tokens"])) == ids
    assert choice["token_logprobs"] == pytest.approx([None, *expected], abs=1e-4)


def last_state(folder, ids):
    return pytest.approx(reference_outputs(folder, ids).hidden_states[-1][0, -1].tolist(), abs=1e-4)


@pytest.mark.skipif(not CLIENT_PYTHON, reason=".ci/manifest makes the client's environment")
def test_the_real_client(server, model, folder):
    script = Path(__file__).with_name("manifest_client.py")
    found = json.loads(subprocess.check_output([CLIENT_PYTHON, script, server.url, *PROMPTS]))
    assert found["one"] == model.generate(PROMPTS, max_new_tokens=10)[0].text
    assert found["many"] == [out.text for out in model.generate(PROMPTS, max_new_tokens=4)]
    assert len(set(found["samples"])) == 3
    for prompt, choice, vector in zip(PROMPTS, found["scores"], found["vectors"], strict=True):
        assert choice["text"] == prompt
        assert_scores(choice, folder, model.tokenizer.encode(prompt))
        assert vector == last_state(folder, model.tokenizer.encode(prompt))


def test_completions(server, model):
    status, reply = server.ask("/completions", {"prompt": PROMPTS, "do_sample": False})
    assert (status, reply["object"]) == (200, "text_completion")
    for choice, out in zip(
        reply["choices"], model.generate(PROMPTS, max_new_tokens=10), strict=True
    ):
        assert (choice["text"], len(choice["tokens"])) == (out.text, len(out.token_ids))
        assert choice["token_logprobs"] == pytest.approx(out.token_logprobs, abs=1e-4)
        assert choice["logprob"] == pytest.approx(out.logprob, abs=1e-3)


def test_each_token_is_scored_from_those_before_it(server, model, folder):
    *choices, empty = server.choices("/score_sequence", prompt=[*PROMPTS, ""])
    for prompt, choice in zip(PROMPTS, choices, strict=True):
        assert_scores(choice, folder, model.tokenizer.encode(prompt))
        assert choice["logprob"] == pytest.approx(sum(choice["token_logprobs"][1:]))
    assert (empty["tokens"], empty["token_logprobs"], empty["logprob"]) == ([BOS], [None], 0)
    assert server.choices("/score_sequence", prompt="") == [empty]


def test_a_long_prompt_loses_its_start_and_says_so(server, folder):
    ids = list(range(3, LIMIT + 20))
    score, vector, out = (
        server.choices(path, prompt=ids)[0]
        for path in ("/score_sequence", "/embed", "/completions")
    )
    assert_scores(score, folder, ids[-LIMIT - 1 :])
    assert vector["array"] == last_state(folder, ids[-LIMIT:])
    assert score["truncated"] is vector["truncated"] is out["truncated"] is True


def test_params_and_images(server, folder):
    _, params = server.ask("/params")
    assert params["model_name"] == params["model_path"] == Path(folder).name
    status, reply = server.ask("/embed", {"prompt": "a", "modality": "image"})
    assert status == 400
    assert reply["message"].startswith("modality")


@pytest.mark.skipif(not CLIENT_PYTHON, reason=".ci/manifest makes the client's environment")
def test_the_manuals_example(server):
    code = example("docs/clients.md", "Manifest(").replace("http://127.0.0.1:8000", server.url)
    assert subprocess.run([CLIENT_PYTHON, "-c", code], check=False).returncode == 0
