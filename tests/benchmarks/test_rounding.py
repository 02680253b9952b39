import numpy as np
import pytest

import logitpack
from tests.support.gguf_files import SIZES, Type, write_gguf
from tests.support.models import tiny_checkpoint, tiny_tokenizer


def test_the_table_of_roundings(bench, tmp_path):
    folder, text = (
        tiny_checkpoint("llama", **SIZES),
        "the cat sat on the mat, and the dog ran in the rain",
    )
    write_gguf(tmp_path / f"{folder.name}-Q4_0.gguf", kind=Type.Q4_0)
    (tmp_path / "text.txt").write_text(text)
    flags = "--model", folder, "--folder", tmp_path, "--formats", "Q4_0"
    report, table = bench("rounding", tmp_path / "text.txt", *flags, "--windows", 2, "--length", 6)
    exact, int4, alone, theirs = report["rows"]

    ids = tiny_tokenizer()(text)["input_ids"]
    pairs = [(window[:1], window[1:]) for window in (ids[:6], ids[-6:])]
    found = logitpack.compare(
        *(logitpack.load(folder, quantization=q) for q in (None, "int4")), pairs
    )
    assert int4["kl"] == pytest.approx(np.mean([each.token_kl for each in found]), rel=1e-3)
    loss = -np.mean([each.base_logprobs for each in found])
    assert exact["perplexity"] == pytest.approx(np.exp(loss), rel=1e-4)
    assert f"{int4['perplexity']:.2f}" in table
    assert int4["kl"] < alone["kl"]
    # The file's head has 18 bytes for 32 weights. Ours has a byte for each, and a scale for a row.
    assert alone["bytes"] - theirs["bytes"] == len(tiny_tokenizer()) * (64 + 4 - 2 * 18)
