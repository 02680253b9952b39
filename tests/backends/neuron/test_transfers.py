"""What crosses between the host and the cores, counted at the calls into libnrt."""

import threading
from unittest import mock

import logitpack
from logitpack.backends.compiled.binaries import REPLAYS
from logitpack.backends.devices.libnrt import Library
from tests.standins.instance import on_standins
from tests.support.models import tiny_checkpoint
from tests.support.requests import random_ids


def transfers_of(work):
    """The function and size of each transfer. It fails unless both ranks make it at once."""
    transfers, call, together = [], Library.call, threading.Barrier(2, timeout=60)

    def counted(library, function, *arguments, **keywords):
        if function in ("nrt_tensor_write", "nrt_tensor_read") and together.wait() == 0:
            transfers.append((function, arguments[3]))
        return call(library, function, *arguments, **keywords)

    with mock.patch.object(Library, "call", counted):
        work()
    return transfers


@on_standins()
def test_a_pack_takes_four_transfers_and_only_an_unsettled_row_is_read_whole():
    vocab = 4000
    sizes = {"num_hidden_layers": 1, "vocab_size": vocab, "max_position_embeddings": 512}
    model = logitpack.load(tiny_checkpoint("llama", **sizes), backend="neuron", tp_degree=2)

    def score(seed):
        ids = random_ids(513, seed)
        model.score([(ids[:1], ids[1:])])

    def generate():
        prompts = [[3], [4], [5]]
        model.generate(prompts, max_new_tokens=1, temperature=1.0, top_k=50, seed=0)
        model.generate(prompts[:2], max_new_tokens=1, temperature=1e3, seed=0)

    for seed in range(REPLAYS):  # Compiling, loading and checking come first, and are not counted.
        score(seed)
        generate()
    before = model.stats.forwards
    assert len(transfers_of(lambda: score(REPLAYS))) == 4
    assert model.stats.forwards == before + 1
    reads = [size for function, size in transfers_of(generate) if function == "nrt_tensor_read"]
    summary, logits = 4 * (7 + 2 * 128), 4 * 2048
    assert reads == [3 * summary, 2 * summary, 2 * logits]
