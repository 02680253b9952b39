"""Real MTEB, which .ci/clients installs, against the same model in sentence-transformers."""

import json
import random
from functools import partial

import pytest

from tests.manual.pages import example
from tests.serving.support import serve_command

pytest.importorskip("mteb")

import datasets
import mteb
import sentence_transformers
import transformers
from mteb.abstasks import AbsTaskRetrieval, AbsTaskSTS
from mteb.models import OpenAIAPIEncodeWrapper, OpenAIAPIRerankWrapper

pytestmark = pytest.mark.hub
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIMIT = 64  # The longest sentences have more tokens.
WORDS = ["ferry", "ticket", "river", "bridge", "apple", "honey", "winter", "garden", "engine"]


class Overlap(AbsTaskSTS):
    """Two lists of words are as similar as the share of places in which they agree."""

    min_score, max_score = 0, 1
    metadata = mteb.TaskMetadata(
        name="Overlap",
        description="Lists of words that overlap.",
        type="STS",
        main_score="cosine_spearman",
        dataset={"path": "local", "revision": "1"},
        eval_langs=["eng-Latn"],
    )

    def load_data(self, **options):
        rng, rows = random.Random(0), []
        for length in [4, 8, 12, 80] * 6:
            words, share = rng.choices(WORDS, k=length), rng.random()
            others = [word if rng.random() < share else rng.choice(WORDS) for word in words]
            score = sum(a == b for a, b in zip(words, others, strict=True)) / length
            rows.append(
                {"sentence1": " ".join(words), "sentence2": " ".join(others), "score": score}
            )
        self.dataset = datasets.DatasetDict(test=datasets.Dataset.from_list(rows))
        self.data_loaded = True


class Find(AbsTaskRetrieval):
    """Each query is the start of one of its candidates, of which some have over 512 tokens."""

    metadata = mteb.TaskMetadata(
        name="Find",
        description="Lists of words, and their starts.",
        type="Reranking",
        main_score="map_at_1000",
        dataset={"path": "local", "revision": "1"},
        eval_langs=["eng-Latn"],
    )

    def load_data(self, **options):
        rng = random.Random(0)
        texts = {f"d{n}": rng.choices(WORDS, k=k) for n, k in enumerate([5, 9, 30, 600] * 2)}
        queries = [{"id": f"q{n}", "text": " ".join(texts[f"d{n}"][:3])} for n in range(4)]
        corpus = [{"id": name, "text": " ".join(words)} for name, words in texts.items()]
        split = {
            "queries": datasets.Dataset.from_list(queries),
            "corpus": datasets.Dataset.from_list(corpus),
            "relevant_docs": {f"q{n}": {f"d{n}": 1} for n in range(4)},
            "top_ranked": {f"q{n}": list(texts) for n in range(4)},
        }
        self.dataset, self.data_loaded = {"default": {"test": split}}, True


def scores(model):
    (result,) = mteb.evaluate(model, Overlap(), cache=None, show_progress_bar=False).task_results
    return {name: result.scores["test"][0][name] for name in ("cosine_pearson", "cosine_spearman")}


@pytest.mark.parametrize(("mode", "has_template"), [("mean", False), ("lasttoken", True)])
def test_the_scores_are_those_of_the_model_in_process(tmp_path, mode, has_template):
    base, folder = tmp_path / "base", tmp_path / "embedder"
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    tokenizer.chat_template = tokenizer.chat_template if has_template else None
    tokenizer.save_pretrained(base)
    transformers.AutoModel.from_pretrained(NAME, dtype="float32").save_pretrained(base)
    modules = sentence_transformers.sentence_transformer.modules
    parts = [modules.Transformer(str(base), max_seq_length=LIMIT), modules.Pooling(576, mode)]
    sentence_transformers.SentenceTransformer(modules=parts).save(
        str(folder), create_model_card=False
    )

    expected = scores(sentence_transformers.SentenceTransformer(str(folder)))
    flags = "--served-model-name", "local/embedder", "--max-length", 256, "--dp-degree", 1
    with serve_command(folder, *flags) as (server, _):
        for options in ({}, {"use_chat_template": False}):
            found = scores(OpenAIAPIEncodeWrapper(f"{server.url}/v1", "local/embedder", **options))
            print(f"{mode}, {options}: {found}, and {expected} in process")
            assert found == pytest.approx(expected, abs=1e-4)


def test_an_encoder_s_scores_are_those_of_the_model_in_process():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    reference = sentence_transformers.SentenceTransformer(name)
    reference.max_seq_length = LIMIT
    expected = scores(reference)
    with serve_command(name, "--max-length", LIMIT, "--dp-degree", 1) as (server, _):
        for options in ({}, {"use_chat_template": False}):
            found = scores(OpenAIAPIEncodeWrapper(f"{server.url}/v1", name, **options))
            assert found == pytest.approx(expected, abs=1e-4)


def test_a_reranker_s_scores_are_those_of_the_model_in_process(tmp_path):
    def predictions(model, folder):
        mteb.evaluate(model, Find(), cache=None, show_progress_bar=False, prediction_folder=folder)
        found = json.loads((folder / "Find_predictions.json").read_text())["default"]["test"]
        return {(query, name): score for query in found for name, score in found[query].items()}

    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    expected = predictions(sentence_transformers.CrossEncoder(name), tmp_path / "local")
    with serve_command(name, "--truncate", "--dp-degree", 1) as (server, _):
        found = predictions(OpenAIAPIRerankWrapper(f"{server.url}/v1", name), tmp_path / "served")
    assert len(found) == 32
    assert found == pytest.approx(expected, abs=1e-3)


def test_the_manual_s_example_works(monkeypatch, tmp_path):
    monkeypatch.setattr(mteb, "get_task", lambda name: Overlap())
    monkeypatch.setattr(mteb, "evaluate", partial(mteb.evaluate, cache=mteb.ResultCache(tmp_path)))
    code, names = example("docs/clients.md", "mteb.evaluate"), {}
    with serve_command(NAME, "--max-length", LIMIT, "--dp-degree", 1) as (server, _):
        exec(code.replace("http://127.0.0.1:8000", server.url), names)
    assert -1 < names["results"].task_results[0].get_score() < 1
