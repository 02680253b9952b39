"""A config with a huge size is refused before anything is built from it."""

import json
import shutil

import pytest
from typer.testing import CliRunner

import logitpack
from logitpack.cli import build_app
from logitpack.families import describe
from tests.checkpoints.support import assert_same_model
from tests.families.test_config import spelled_out
from tests.support.configs import ENCODERS, TEXT_FAMILIES, encoder_settings, tiny_settings
from tests.support.models import tiny_checkpoint

BILLION = 10**9
# These sizes take neither time nor memory.
FREE = ("window", "local_attention", "_distance", "_interval", "_step", "_scalar", "_base")


@pytest.mark.parametrize("family", [*TEXT_FAMILIES, *ENCODERS])
def test_a_billion_is_refused_wherever_it_would_be_used(family):
    given = spelled_out((encoder_settings if family in ENCODERS else tiny_settings)(family))
    usual = describe(given).architecture
    for key in [key for key, value in given.items() if type(value) is int]:
        if any(word in key for word in FREE):
            continue
        try:
            changed = describe(given | {key: BILLION}).architecture
        except logitpack.InputError as error:
            assert key in str(error)  # noqa: PT017
        else:
            assert changed == usual, key


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (tiny_settings("llama", num_hidden_layers=BILLION), "num_hidden_layers .* 1,024"),
        (tiny_settings("llama", vocab_size=BILLION), "vocab_size .* 4,194,304"),
        (tiny_settings("llama", max_position_embeddings=BILLION), "134,217,728"),
        (tiny_settings("opt", max_position_embeddings=10**8), "1,048,576"),
        (tiny_settings("mistral", sliding_window=10**30), "sliding_window"),
        (tiny_settings("gpt_neo", attention_types=[[["global"], BILLION]]), "attention_types"),
        (tiny_settings("mixtral", num_hidden_layers=1000, num_local_experts=4000), "together"),
        (tiny_settings("gemma3", text_config={"vocab_size": BILLION}), "text_config.vocab_size"),
        ({"model_type": "clip", "vision_config": {"image_size": BILLION}}, "image_size"),
        (
            tiny_settings(
                "llama", architectures=["LlamaForSequenceClassification"], num_labels=BILLION
            ),
            "num_labels",
        ),
    ],
)
def test_load_and_plan_refuse_it(settings, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(logitpack.InputError, match=message):
        logitpack.load(tmp_path)
    with pytest.raises(logitpack.InputError, match=message):
        CliRunner().invoke(build_app(), ["plan", str(tmp_path)], catch_exceptions=False)


def test_ten_million_positions_still_load(tmp_path):
    shutil.copytree(folder := tiny_checkpoint("llama", None), tmp_path, dirs_exist_ok=True)
    settings = tiny_settings("llama", max_position_embeddings=10_485_760)
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert_same_model(logitpack.load(tmp_path), folder)
