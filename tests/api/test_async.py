"""The calls for an event loop, and streams of several samples."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import logitpack
from logitpack import InputError
from tests.engine.test_client import before_each_forward
from tests.support.memory import added_peak
from tests.support.models import tiny_checkpoint
from tests.support.requests import assert_match_reference, branching_pairs, random_ids

PROMPTS = ["the cat", "hello world"]
SAMPLING = {"max_new_tokens": 8, "temperature": 1.0, "seed": 3, "n": 2, "stop": "e"}


def test_an_event_loop_gets_what_blocking_calls_give(model, checkpoint):
    async def main():
        stream = model.stream_batch(PROMPTS, **SAMPLING)
        scores = model.score_async(branching_pairs(), top_logprobs=2)
        vectors = model.embed_async(iter(PROMPTS), "mean", normalize=True)
        return await asyncio.gather(scores, vectors, stream.results_async())

    scores, vectors, outs = asyncio.run(main())
    assert_match_reference(checkpoint, scores + outs)
    np.testing.assert_allclose(vectors, model.embed(PROMPTS, "mean", True), atol=1e-5)
    assert [out.text for out in outs] == [out.text for out in model.generate(PROMPTS, **SAMPLING)]


def test_chunks_join_into_the_results_at_either_end(torch_model):
    async def read():
        return [chunk async for chunk in torch_model.stream_batch(PROMPTS, **SAMPLING)]

    for chunks in (asyncio.run(read()), list(torch_model.stream_batch(PROMPTS, **SAMPLING))):
        for index, out in enumerate(torch_model.generate(PROMPTS, **SAMPLING)):
            own = [chunk for chunk in chunks if chunk.index == index]
            assert "".join(chunk.text for chunk in own) == out.text
            assert [chunk.token_ids.item() for chunk in own] == out.token_ids.tolist()
            assert own[-1].finish_reason == out.finish_reason


def test_text_offsets_are_where_the_tokenizer_puts_each_token(torch_model):
    ids = torch_model.tokenizer(" the cat sat").input_ids
    bias = dict.fromkeys(ids, 50)
    (out,) = torch_model.generate(["a"], logit_bias=bias, frequency_penalty=9, max_new_tokens=6)
    starts = [len(torch_model.tokenizer.decode(out.token_ids[:count])) for count in range(6)]
    assert out.text_offsets.tolist() == starts


def test_one_sample_can_be_given_up_and_a_stream_is_read_once(torch_model):
    with torch_model.stream_batch([[5], [6]], max_new_tokens=9, eos_token_ids=[]) as stream:
        indices = []
        for chunk in stream:
            indices.append(chunk.index)
            stream.abort(0)
    assert (indices.count(0) <= 1, indices.count(1)) == (True, 9)
    with pytest.raises(logitpack.Error, match="asked for already"):
        stream.results()


def test_cancelling_aborts_the_work_and_the_loop_never_steps(torch_model, monkeypatch):
    in_forward, cancelled, steppers = threading.Event(), threading.Event(), set()

    def hold(_):
        steppers.add(threading.current_thread())
        in_forward.set()
        cancelled.wait()

    async def main():
        pairs = [(random_ids(60, seed), [5]) for seed in range(20)]
        task = asyncio.create_task(torch_model.score_async(pairs))
        await asyncio.to_thread(in_forward.wait)
        task.cancel()
        await asyncio.wait([task])
        cancelled.set()
        await torch_model.score_async([([5], [6])])

    before_each_forward(monkeypatch, hold)
    before = torch_model.stats.forwards
    asyncio.run(main())
    assert torch_model.stats.forwards - before == 2
    assert threading.current_thread() not in steppers


def test_a_lent_thread_takes_the_steps(torch_model, monkeypatch):
    steppers = set()
    before_each_forward(monkeypatch, lambda _: steppers.add(threading.current_thread()))

    async def main():
        while not torch_model._client._lenders:
            await asyncio.sleep(0.001)
        return await torch_model.score_async(branching_pairs())

    with ThreadPoolExecutor(1) as thread:
        torch_model.step_until(future := thread.submit(asyncio.run, main()))
    assert len(future.result()) == 10
    assert steppers == {threading.current_thread()}


def test_errors_name_their_input_and_closing_ends_a_stream(checkpoint):
    async def main(model):
        with pytest.raises(InputError, match="request 1"):
            await model.score_async([([5], [6]), ([5], [10**6])])
        with pytest.raises(logitpack.Error, match="closed"):  # noqa: PT012
            async for _ in model.stream_batch([[5]] * 500, max_new_tokens=90, eos_token_ids=[]):
                model.close()
        with pytest.raises(logitpack.Error, match="closed"):
            await model.embed_async(["a"])
        assert "closed" in model.status.failure

    asyncio.run(main(logitpack.load(checkpoint, device="cpu")))


def test_generation_pauses_while_nobody_reads_it(torch_model, monkeypatch):
    monkeypatch.setattr("logitpack.engine.client._MOST_UNREAD", 20)
    options = {"max_new_tokens": 60, "n": 4, "temperature": 1, "seed": 0, "eos_token_ids": []}
    chunks = iter(torch_model.stream_batch([[5]], **options))
    read, before = [next(chunks)], torch_model.stats.tokens_computed
    torch_model.generate([[6]], max_new_tokens=60, eos_token_ids=[])
    assert torch_model.stats.tokens_computed - before <= 60 + 20 + 2 * 4
    read += chunks
    for index, out in enumerate(torch_model.generate([[5]], **options)):
        assert [c.token_ids.item() for c in read if c.index == index] == out.token_ids.tolist()


@pytest.mark.slow
def test_many_long_samples_take_little_memory_for_each_token():
    with logitpack.load(tiny_checkpoint("llama", num_hidden_layers=1), prefix_cache=0) as model:
        options = {"max_new_tokens": 90, "eos_token_ids": []}
        model.generate([[5]], n=200, **options)
        assert added_peak(lambda: model.generate([[5]], n=1000, **options)) < 90_000 * 100


def test_encode_gives_the_ids_that_the_model_reads(torch_model):
    chat, long = [{"role": "user", "content": "the cat"}], "the cat sat " * 9000
    expected = torch_model.tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=False
    )
    assert torch_model.encode([chat])[0].tolist() == torch_model.tokenizer(expected).input_ids
    assert (
        torch_model.encode([long], truncate_to=500)[0].tolist()
        == torch_model.tokenizer(long).input_ids[-500:]
    )
    np.testing.assert_allclose(
        torch_model.embed(torch_model.encode([chat], "embed")), torch_model.embed([chat]), atol=1e-5
    )
    with pytest.raises(InputError, match="max_length"):
        torch_model.encode([long])


def test_a_second_read_leaves_the_first_alone(torch_model):
    stream = torch_model.stream_batch([[5]], max_new_tokens=9, eos_token_ids=[])
    next(chunks := iter(stream))
    with pytest.raises(logitpack.Error, match="asked for already"):
        next(iter(stream))
    assert len(list(chunks)) == 8


def test_another_thread_can_abort_what_a_loop_waits_for(torch_model, monkeypatch):
    in_forward, aborted = threading.Event(), threading.Event()
    before_each_forward(monkeypatch, lambda _: (in_forward.set(), aborted.wait()))
    stream = torch_model.stream_batch([[5, 6]], max_new_tokens=9)
    with ThreadPoolExecutor(1) as thread:
        results = thread.submit(asyncio.run, stream.results_async())
        in_forward.wait()
        stream.abort()
        try:
            assert results.result(timeout=60) == []
        finally:
            aborted.set()


def test_abandoned_work_does_not_delay_the_exit_and_a_fork_goes_on(checkpoint):
    script = f"""
import asyncio, atexit, os
atexit.register(lambda: print(model.stats.forwards))
import logitpack
model = logitpack.load({str(checkpoint)!r}, device="cpu")
large = [([5] * 60, [6])] * 200
asyncio.run(model.score_async(large))
if not (child := os.fork()):
    os._exit(len(asyncio.run(model.score_async(large))) != 200)
assert os.waitpid(child, 0)[1] == 0
next(left_open := model.stream([7], eos_token_ids=[]))
loop = asyncio.new_event_loop()
stream = model.stream_batch([[5]], n=20_000, max_new_tokens=90, eos_token_ids=[])
loop.run_until_complete(anext(chunks := aiter(stream)))
"""
    ran = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=300
    )
    assert (ran.returncode, "Traceback" in ran.stderr) == (0, False), ran.stderr
    assert int(ran.stdout) < 300  # The stream would pause only after 500 steps.
