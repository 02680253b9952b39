import mmap
import subprocess
import sys

import numpy as np
import pytest

from tests.support.memory import added_peak
from tests.support.models import tiny_checkpoint

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

SCORE = """
import sys
import numpy as np
import logitpack
from tests.support.memory import added_peak

model = logitpack.load(sys.argv[1], backend=sys.argv[2], buckets=[1024])
documents = np.random.default_rng(0).integers(0, model.vocab_size, (int(sys.argv[3]), 2048))
scores = []
print(added_peak(lambda: scores.extend(model.score_documents(documents, entropy=True))))
assert sum(len(score.token_logprobs) for score in scores) == documents.size
"""


def test_an_earlier_peak_does_not_hide_a_later_one():
    def touch(mib):
        """These pages are new, whereas malloc may hand out some that the process already has."""
        np.frombuffer(mmap.mmap(-1, mib << 20), np.uint8).fill(1)

    touch(200)
    assert 90 << 20 < added_peak(lambda: touch(100)) < 150 << 20


@pytest.mark.parametrize(
    ("backend", "documents"), [("torch", "8"), pytest.param("xla", "2", marks=pytest.mark.slow)]
)
def test_scoring_never_holds_all_the_logits(backend, documents, monkeypatch, pytestconfig):
    """They would take 1.2 GB for each document."""
    monkeypatch.delenv("XLA_FLAGS")  # this much arithmetic needs optimised code
    sizes = {"vocab_size": 151_936, "max_position_embeddings": 2048, "hidden_size": 12}
    checkpoint = tiny_checkpoint("llama", tokenizer=None, num_hidden_layers=1, **sizes)
    command = [sys.executable, "-c", SCORE, checkpoint, backend, documents]
    assert 0 < int(subprocess.check_output(command, cwd=pytestconfig.rootpath)) < 1e9


GROW = """
import sys
import numpy as np
import psutil
import logitpack

model = logitpack.load(sys.argv[1], device="cpu", max_length=16384)
ids = np.random.default_rng(0).integers(0, model.vocab_size, 16000).tolist()
for length in (2000, 16000):
    model.score([(ids[: length - 1], ids[length - 1 : length])])
    print(psutil.Process().memory_info().rss)
"""
WIDE_HEADS = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}


@pytest.mark.parametrize(
    ("family", "local_layer", "settings"),
    [
        ("qwen3_5_text", "linear_attention", WIDE_HEADS),
        ("gemma3_text", "sliding_attention", {"sliding_window": 128}),
    ],
)
def test_memory_grows_by_little_more_than_full_attentions_rows(family, local_layer, settings):
    """With a row for every token in every layer, it would grow by over four times as much."""
    layers = {"num_hidden_layers": 4, "layer_types": [*[local_layer] * 3, "full_attention"]}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 256}
    checkpoint = tiny_checkpoint(
        family, None, max_position_embeddings=16384, **layers, **heads, **settings
    )
    short, long = map(
        int, subprocess.check_output([sys.executable, "-c", GROW, checkpoint]).split()
    )
    assert long - short < 1.5 * 14000 * 2 * 2 * 256 * 4
