import threading
from itertools import count

import pytest

import logitpack
from logitpack.text.inputs import Inputs
from logitpack.threads import in_foreground, in_turn
from tests.support.models import tiny_checkpoint


def test_the_next_call_is_tokenised_before_the_present_one_runs(monkeypatch):
    texts, tokenised, forwards = iter(["the cat", "a dog", "rain"]), threading.Semaphore(0), []

    def documents(*arguments, real=Inputs.documents):
        tokenised.release()
        return real(*arguments)

    def work():
        text = next(texts, None)
        return text and model.score_documents([text])[0].logprob

    def before():
        forwards.append(model.stats.forwards)
        if len(forwards) == 1:
            assert tokenised.acquire(timeout=30)
            assert tokenised.acquire(timeout=30)
            assert model.stats.forwards == 0

    with logitpack.load(tiny_checkpoint("gpt2"), prefix_cache=0) as model:
        expected = [
            model.score_documents([text])[0].logprob for text in ("the cat", "a dog", "rain")
        ]
    monkeypatch.setattr(Inputs, "documents", documents)
    with logitpack.load(tiny_checkpoint("gpt2"), prefix_cache=0) as model:
        assert list(in_turn(work, before)) == expected
    assert forwards == [0, 1, 2, 3]


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_actions_run_in_order_on_the_foreground_thread_and_an_error_ends_all_calls(error):
    def act(number):
        assert threading.current_thread() is threading.main_thread()
        if number == 2:
            raise error
        done.append(number)

    def work():
        threads.append(threading.current_thread())
        number = next(numbers)
        return [in_foreground(act, number) for _ in range(2)]

    numbers, done, threads = count(), [], []
    with pytest.raises(error):
        list(in_turn(work, lambda: None))
    assert done == [0, 0, 1, 1]
    assert not any(thread.is_alive() for thread in threads)
