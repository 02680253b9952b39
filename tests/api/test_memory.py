import subprocess
import sys

import pytest

from tests.support.models import tiny_checkpoint

SCORE = """
import resource, sys
import numpy as np
import logitpack

model = logitpack.load(sys.argv[1], backend=sys.argv[2], buckets=[1024])
documents = np.random.default_rng(0).integers(0, model.vocab_size, (int(sys.argv[3]), 2048))
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
scores = model.score_documents(documents, entropy=True)
assert sum(len(score.token_logprobs) for score in scores) == documents.size
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in KiB on Linux")
@pytest.mark.parametrize(
    ("backend", "documents"), [("torch", "8"), pytest.param("xla", "2", marks=pytest.mark.slow)]
)
def test_scoring_never_holds_all_the_logits(backend, documents, monkeypatch):
    """They would take 1.2 GB for each document."""
    monkeypatch.delenv("XLA_FLAGS")  # this much arithmetic needs optimised code
    sizes = {"vocab_size": 151_936, "max_position_embeddings": 2048, "hidden_size": 12}
    checkpoint = tiny_checkpoint("llama", tokenizer=None, num_hidden_layers=1, **sizes)
    added = subprocess.check_output([sys.executable, "-c", SCORE, checkpoint, backend, documents])
    assert int(added) * 1024 < 1e9
