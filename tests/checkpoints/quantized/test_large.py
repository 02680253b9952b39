"""Real sizes: what rounding costs a trained model, and the memory that a 7B model takes."""

import subprocess
import sys
from pydoc_data.topics import topics

import gguf
import numpy as np
import pytest

import logitpack
from tests.support.gguf_files import Type, finish

pytestmark = pytest.mark.slow
WIDTH, INNER, DEPTH, VOCAB = 4096, 11008, 32, 32000  # Llama 2 7B
SCORE = """
import re, sys, logitpack, numpy
(score,) = logitpack.load(sys.argv[1]).score([(list(range(100)), list(range(28)))])
assert numpy.isfinite(score.token_logprobs).all() and score.token_logprobs.std() > 0
print(re.search(r"VmHWM:\\s*(\\d+) kB", open("/proc/self/status").read())[1])
"""


def write_7b(path):
    """Every matrix is a view of the same random Q4_K blocks."""
    block = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], (WIDTH, WIDTH))
    block |= {"ffn_gate": (INNER, WIDTH), "ffn_up": (INNER, WIDTH), "ffn_down": (WIDTH, INNER)}
    block |= {"attn_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
    shapes = {"token_embd": (VOCAB, WIDTH), "output": (VOCAB, WIDTH), "output_norm": (WIDTH,)}
    shapes |= {f"blk.{i}.{name}": shape for i in range(DEPTH) for name, shape in block.items()}
    blocks = np.random.default_rng(0).integers(0, 256, (VOCAB * WIDTH // 256, 144), np.uint8)
    blocks[:, :4] = np.array([1e-4, 7.5e-4], np.float16).view(np.uint8)  # Weights centre on zero.

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(DEPTH)
    writer.add_context_length(4096)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(INNER)
    writer.add_head_count(32)
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        else:
            raw = blocks[: np.prod(shape) // 256].reshape(shape[0], -1)
            writer.add_tensor(f"{name}.weight", raw, raw_dtype=Type.Q4_K)
    finish(writer)


def test_a_7b_model_in_four_bits_scores_in_under_6_gib(tmp_path):
    path = tmp_path / "7b.gguf"
    try:
        write_7b(path)
        peak = int(subprocess.check_output([sys.executable, "-c", SCORE, path])) << 10
    finally:
        path.unlink(missing_ok=True)
    print(f"{peak / 2**30:.2f} GiB at the peak")
    assert peak < 6 * 2**30


@pytest.mark.hub
def test_int8_costs_a_small_model_under_one_percent_of_perplexity():
    text = "\n".join(topics[name] for name in ("naming", "objects", "exceptions", "import"))

    def loss(**options):
        with logitpack.load("HuggingFaceTB/SmolLM2-135M", max_length=1024, **options) as model:
            return -model.score_documents([text])[0].token_logprobs.mean()

    assert 0 < abs(loss(quantization="int8") - loss()) < np.log(1.01)


@pytest.mark.hub
def test_int4_costs_a_small_model_under_six_percent_of_perplexity():
    """Rounding each group from its least to its greatest entry in 4 bits costs over 20%."""
    texts = [topics[name][:3000] for name in ("naming", "objects", "import")]

    def loss(**options):
        with logitpack.load("HuggingFaceTB/SmolLM2-135M", max_length=1024, **options) as model:
            return -np.concatenate([x.token_logprobs for x in model.score_documents(texts)]).mean()

    assert 0 < abs(loss(quantization="int4") - loss()) < np.log(1.06)
