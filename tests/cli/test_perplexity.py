import math
import os
from html.parser import HTMLParser

import pytest

import logitpack
from logitpack.cli import pages
from tests.jobs.support import run, save
from tests.support.models import BOS, reference_logprobs, tiny_checkpoint, tiny_tokenizer

encode = tiny_tokenizer().encode
TEXT = "the cat sat on the café mat\nthe dog ran in the rain\n"


@pytest.fixture
def perplexity(tmp_path):
    def perplexity(content, *flags, name="in.txt"):
        return run("perplexity", tiny_checkpoint("llama"), save(tmp_path / name, content), *flags)

    return perplexity


def reference(context_ids, ids):
    return reference_logprobs(tiny_checkpoint("llama"), context_ids, ids)


class Parsed(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.tokens, self.marks, self._title = set(), [], [], None
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "i":
            self.marks.append(dict(attributes)["data-mark"])
        else:
            self._title = dict(attributes).get("title")

    def handle_endtag(self, tag):
        if tag != "i":
            self._title = None

    def handle_data(self, data):
        if self._title:
            self.tokens.append((data, float(self._title.split()[0])))


def test_totals_follow_their_definitions(perplexity):
    lines = TEXT.splitlines()
    logprob = sum(reference([BOS], encode(line)).sum() for line in lines)
    tokens = sum(len(encode(line)) for line in lines)
    expected = {
        "token_perplexity": math.exp(-logprob / tokens),
        "word_perplexity": math.exp(-logprob / 13),
        "byte_perplexity": math.exp(-logprob / 51),
        "bits_per_byte": -logprob / 51 / math.log(2),
        "logprob": logprob,
        "num_documents": 2,
        "num_continuations": 0,
        "num_skipped": 0,
        "num_tokens": tokens,
        "num_words": 13,
        "num_bytes": 51,
        "window": 96,
        "stride": 96,
    }
    assert perplexity(TEXT, "--lines", "--json").rows == [pytest.approx(expected, rel=1e-4)]


@pytest.mark.parametrize(
    ("flags", "contexts"),
    [([], ([13], [15, 16, 17])), (["--bos-per-window"], ([BOS], [BOS, 16, 17]))],
)
def test_window_and_stride_are_those_used(perplexity, flags, contexts):
    ids = list(range(10, 20))
    rows = [{"text": ids}]
    [found] = perplexity(rows, "--json", "--max-length", 4, *flags, name="in.jsonl").rows
    windows = zip(([BOS], *contexts), (ids[:4], ids[4:8], ids[8:]), strict=True)
    logprob = sum(reference(*window).sum() for window in windows)
    assert (found["window"], found["stride"], found["num_tokens"]) == (4, 4, 10)
    assert found["logprob"] == pytest.approx(logprob, abs=1e-3)
    assert found["word_perplexity"] is found["byte_perplexity"] is None


def test_each_figure_is_labelled(perplexity):
    lines = [" ".join(line.split()) for line in perplexity(TEXT).out.splitlines()]
    [figures] = perplexity(TEXT, "--json").rows
    for unit in ("token", "word", "byte"):
        value = figures[f"{unit}_perplexity"]
        assert f"{unit} perplexity {value:.4f} exp(-log-likelihood / {unit}s)" in lines
    assert "words 13 split at white space" in lines


def test_text_without_spaces_does_not_overflow(perplexity):
    [found] = perplexity("東京" * 100, "--json").rows
    assert found["word_perplexity"] is None
    assert found["byte_perplexity"] > 1


def test_what_has_no_perplexity_is_refused(perplexity):
    assert "has no text to score" in perplexity("").error
    rows = [{"context": "a", "choices": ["b"]}]
    assert "line 1: the row has choices" in perplexity(rows, name="in.jsonl").error


def test_the_page_keeps_text_as_text(perplexity, tmp_path):
    text = '<script>alert("$rows")</script> &amp; 東京🙂 \ufffd  a ,\r\n\tb'
    path = tmp_path / "page.html"
    assert perplexity([{"text": text}], "--html", path, name="<img>.jsonl").error is None
    parsed = Parsed(path)
    assert "".join(piece for piece, _ in parsed.tokens) == text
    assert not parsed.tags & {"script", "img", "link"}
    bits = reference([BOS], encode(text)) / -math.log(2)
    assert parsed.tokens[0] == ("<", pytest.approx(bits[0], abs=0.01))
    assert sum(each for _, each in parsed.tokens) == pytest.approx(bits.sum(), abs=0.1)
    assert "already exists" in perplexity(text, "--html", path).error


def test_the_page_marks_what_has_no_shape(perplexity, tmp_path):
    rows = [{"context": "the\n\ncat", "continuation": " sat\x00 on\x1b the mat\n"}]
    perplexity(rows, "--html", tmp_path / "page.html", name="in.jsonl")
    assert Parsed(tmp_path / "page.html").marks == ["↵", "↵", "\\x00", "\\x1b", "↵"]


def test_contexts_count_towards_the_size_of_the_page(perplexity, tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "_MAX_TOKENS", 4)
    rows = [{"context": "the cat", "continuation": " sat"}] * 3
    perplexity(rows, "--html", tmp_path / "page.html", name="in.jsonl")
    assert [text for text, _ in Parsed(tmp_path / "page.html").tokens] == [" sat"]
    assert "stops at 4 tokens" in (tmp_path / "page.html").read_text()


def test_a_long_page_says_where_it_stops(perplexity, tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "_MAX_TOKENS", 3)
    perplexity(TEXT, "--lines", "--html", tmp_path / "page.html")
    assert [text for text, _ in Parsed(tmp_path / "page.html").tokens] == ["the", " cat", " sat"]
    assert "stops at 3 tokens" in (tmp_path / "page.html").read_text()


def test_a_page_that_appears_during_the_run_is_kept(perplexity, tmp_path, monkeypatch):
    path, load = tmp_path / "page.html", logitpack.load
    monkeypatch.setattr(logitpack, "load", lambda name: (save(path, "precious"), load(name))[1])
    assert "already exists" in perplexity(TEXT, "--html", path).error
    assert path.read_text() == "precious"


def test_a_page_does_not_replace_a_pipe(perplexity, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    assert "name an ordinary file" in perplexity(TEXT, "--html", pipe, "--overwrite").error
    assert pipe.is_fifo()
