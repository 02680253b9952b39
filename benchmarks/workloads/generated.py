"""Random words in the shapes of six common evaluations: their lengths, and what they share.

The lengths are means and deviations, in SmolLM2's tokens, of samples of the real tasks.
"""

from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from benchmarks.workloads.window import Window
from benchmarks.workloads.workload import Workload
from logitpack.arrays import Ids

# Common enough to be one token each, after a space, in the usual tokenizers.
_TEXT = """
the of and to in is that it was for on are as with they at be this from have or by one had not but
what all were when we there can an your which their said if do will each about how up out them then
she many some so these would other into has more her two like him see time could no make than first
been its who now people my made over did down only way find use may water long little very after
words called just where most know get through back much before go good new write our used me man too
any day same right look think also around another came come work three word must because does part
even place well such here take why things help put years different away again off went old number
great tell men say small every found still between name should home big give air line set own under
read last never us left end along while might next sound below saw something thought both few those
always looked show large often together asked house world going want school important until form
food keep children feet land side without boy once animals life enough took sometimes four head
above kind began almost live page got earth need far hand high year mother light parts country
father let night following picture being study second eyes soon times story boys since white days
"""
WORDS = _TEXT.split()
Question = list[tuple[Ids, Ids]]  # (context, continuation) pairs; a document has no context


class _Writer:
    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)

    def words(self, mean: float, deviation: float = 0) -> Ids:
        """At least one. Lengths are skewed to the right, as real ones are."""
        length = (
            self._random.gamma((mean / deviation) ** 2, deviation**2 / mean) if deviation else mean
        )
        return self._random.integers(len(WORDS), size=max(1, round(length)), dtype=np.int32)


def _hellaswag(write: _Writer) -> Iterator[Question]:
    """A short context with four long endings."""
    while True:
        context = write.words(45, 18)
        yield [(context, write.words(27, 15)) for _ in range(4)]


def _arc_10shot(write: _Writer) -> Iterator[Question]:
    """Each question has examples of its own, and four short answers."""
    while True:
        context = write.words(428, 45)
        yield [(context, write.words(6.6, 3)) for _ in range(4)]


def _mmlu_5shot(write: _Writer) -> Iterator[Question]:
    """The questions of a subject share their examples, and an answer is one token."""
    letters = np.arange(4, dtype=np.int32)[:, None]
    while True:
        examples = write.words(520)
        for _ in range(60):
            context = np.concatenate([examples, write.words(77, 25)])
            yield [(context, letter) for letter in letters]


def _winogrande(write: _Writer) -> Iterator[Question]:
    """Two contexts that differ in their last word, and one continuation. Sentences have twins."""
    while True:
        opening = write.words(7, 4)
        for _ in range(2):
            start, ending = np.concatenate([opening, write.words(9, 3)]), write.words(5.5, 2.6)
            yield [(np.concatenate([start, write.words(1)]), ending) for _ in range(2)]


def _lambada(write: _Writer) -> Iterator[Question]:
    """A passage and its last word."""
    while True:
        yield [(write.words(81, 12), write.words(1.1, 0.7))]


def _wikitext(write: _Writer) -> Iterator[Question]:
    """Documents, in which every token is scored."""
    while True:
        yield [(np.empty(0, np.int32), write.words(860, 60))]


class Shape(NamedTuple):
    write: Callable[[_Writer], Iterator[Question]]
    size: int  # questions in the default workload

    def questions(self) -> Iterator[Question]:
        """Without end, and the same every time."""
        return self.write(_Writer(seed=0))


SHAPES = {
    "like_hellaswag": Shape(_hellaswag, 60),
    "like_arc_10shot": Shape(_arc_10shot, 12),
    "like_mmlu_5shot": Shape(_mmlu_5shot, 60),
    "like_winogrande": Shape(_winogrande, 200),
    "like_lambada": Shape(_lambada, 100),
    "like_wikitext": Shape(_wikitext, 8),
}
GENERATION = "like_gsm8k"


def as_text(name: str, questions: int | None) -> Workload:
    shape = SHAPES[name]
    pairs = chain.from_iterable(islice(shape.questions(), questions or shape.size))
    texts = [tuple("".join(f" {WORDS[i]}" for i in ids) for ids in pair) for pair in pairs]
    if texts[0][0]:
        return Workload(name, "loglikelihood", texts)
    return Workload(name, "loglikelihood_rolling", [(text,) for _, text in texts])


def as_ids(name: str) -> Iterator[Window]:
    """The token ids of a workload, without end."""
    for context, targets in chain.from_iterable(SHAPES[name].questions()):
        before = context if len(context) else np.zeros(1, np.int32)
        yield Window(np.concatenate([before, targets[:-1]]), len(before) - 1)


def generation(questions: int | None) -> Workload:
    """Questions without examples, each answered greedily in at most 64 tokens."""
    write, options = _Writer(seed=0), {"until": ["Question:"], "max_gen_toks": 64}
    prompts = (write.words(60, 20) for _ in range(questions or 32))
    texts = ("Question:" + "".join(f" {WORDS[i]}" for i in ids) + "\nAnswer:" for ids in prompts)
    return Workload(GENERATION, "generate_until", [(text, options) for text in texts])


def logits_batch(batch: int, length: int) -> Workload:
    write = _Writer(seed=0)
    rows = [(write.words(length).tolist(),) for _ in range(batch)]
    return Workload(f"logits [{batch}, {length}]", "logits", list(rows))
