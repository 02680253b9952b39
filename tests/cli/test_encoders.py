"""The commands on files with encoders, against sentence-transformers and transformers."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.jobs.support import as_csv, run, save
from tests.support.models import tiny_checkpoint, tiny_encoder, tiny_model, tiny_tokenizer
from tests.support.pooled import LONG, classifier, reference_classes, reranker, retriever, saved

library = pytest.importorskip("sentence_transformers")

QUERY, DOCUMENTS = "the cat", ["sat on the mat", "a dog", "[1] hello"]
PAIR = {"query": QUERY, "document": DOCUMENTS[0]}
NAMED = "--query-column", "q", "--document-column", "d"


@pytest.fixture(scope="module")
def cross_encoder():
    return library.CrossEncoder(str(reranker()))


@pytest.fixture
def score(tmp_path):
    def score(rows, *flags, model=None, name="rows.jsonl"):
        return run("score", model or reranker(), save(tmp_path / name, rows), *flags)

    return score


def near(expected):
    return pytest.approx(np.asarray(expected), abs=1e-4)


def relevance(results):
    return [each["relevance_score"] for each in results]


def test_the_usual_columns_are_read_as_a_pair(score, cross_encoder):
    names = [
        *[("query", "document"), ("Query", "Passage"), ("question", "passage")],
        *[("text", "text_pair"), ("sentence1", "sentence2"), ("premise", "hypothesis")],
        *[("context", "continuation"), ("prompt", "completion")],
    ]
    rows = [{second: DOCUMENTS[0], first: QUERY} for first, second in names]
    expected = {"relevance_score": near(cross_encoder.predict((QUERY, DOCUMENTS[0])))}
    expected["truncated"] = False
    assert [row["score"] for row in score(rows).rows] == [expected] * len(names)


def test_a_query_may_have_several_documents(score, cross_encoder):
    expected = cross_encoder.predict([(QUERY, each) for each in DOCUMENTS])
    rows = [{"query": QUERY, name: DOCUMENTS} for name in ("documents", "passage")]
    table = as_csv([{"q": QUERY, "d": json.dumps(DOCUMENTS)}])
    outcome = score([*rows, {"context": QUERY, "choices": DOCUMENTS}])
    assert "no context" not in outcome.notes
    for row in outcome.rows + score(table, *NAMED, name="rows.csv").rows:
        assert relevance(row["score"]["choices"]) == near(expected)
        assert row["score"]["best"] == expected.argmax()

    as_numpy_prints = as_csv([{"q": QUERY, "d": np.array(DOCUMENTS)}])
    assert "'d' must hold a list" in score(as_numpy_prints, *NAMED, name="rows.csv").error

    table = as_csv([{"q": QUERY, "d": "", "e": DOCUMENTS[1], "f": DOCUMENTS[2]}])
    flags = *NAMED, "--document-column", "e", "--document-column", "f"
    [row] = score(table, *flags, name="rows.csv").rows
    assert row["score"]["choices"][0] is None
    assert relevance(row["score"]["choices"][1:]) == near(expected[1:])


def test_one_text_gives_a_logit_and_join_makes_one_text(score, cross_encoder):
    batch = cross_encoder.tokenizer("the cat sat", return_tensors="pt")
    expected = {"reward": near(cross_encoder.model(**batch).logits.item()), "truncated": False}
    rows = [{"text": "the cat sat"}, {"context": "the cat", "continuation": "sat"}]
    rows.append({"prompt": "the cat", "chosen": "sat", "rejected": "ran"})
    text, joined, replies = (row["score"] for row in score(rows, "--join", " ").rows)
    assert [text, joined, replies["chosen"]] == [expected] * 3


def test_a_pair_gets_a_label_from_a_classifier_of_several(score):
    folder = tiny_encoder("roberta", "ForSequenceClassification", num_labels=3)
    expected = library.CrossEncoder(str(folder)).predict((QUERY, DOCUMENTS[0]))
    [row] = score([{"premise": QUERY, "hypothesis": DOCUMENTS[0]}], model=folder).rows
    label = f"LABEL_{expected.argmax()}"
    assert row["score"] == {"label": label, "logits": near(expected), "truncated": False}


def test_a_decoder_reads_a_row_with_text_as_that_text_unless_flags_name_a_pair(score, tmp_path):
    reference, folder = classifier(labels=("reward",))
    rows, output = [{"text": QUERY, "text_pair": " sat"}], tmp_path / "out.parquet"
    [row] = score(rows, model=folder).rows
    assert row["score"] == {"reward": near(reference_classes(reference, folder, QUERY)[0])}
    flags = "--query-column", "text", "--document-column", "text_pair", "-o", output
    assert score(rows, *flags, model=folder).error is None
    expected = library.CrossEncoder(str(folder)).predict([(QUERY, " sat")])
    assert relevance(pq.read_table(output)["score"].to_pylist()) == near(expected)


def test_a_language_model_that_is_saved_as_a_reranker_does_both(score, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    plain, folder = saved(tiny_model("qwen3"), tokenizer), tmp_path / "reranker"
    first = library.base.modules.Transformer(plain, transformer_task="text-generation")
    reference = library.CrossEncoder(modules=[first, library.cross_encoder.modules.LogitScore(7)])
    reference.save(str(folder), create_model_card=False)
    for flags in ([], ["--labels", "yes,no"]):
        found, expected = (score([{"text": QUERY}], *flags, model=m).rows for m in (folder, plain))
        assert found == expected
    assert "needs --query-column and" in score([PAIR], model=folder).error
    [row] = score([PAIR], "--query-column", "query", model=folder).rows
    assert relevance([row["score"]]) == near(reference.predict([(QUERY, DOCUMENTS[0])]))


@pytest.mark.parametrize(
    ("row", "flags", "said"),
    [
        ({"query": "a", "text": "b"}, [], "or --query-column query and --document-column text"),
        ({"text": "a", "hypothesis": "b"}, [], "may be a text or a pair"),
        (
            {"question": "a", "answer": "b"},
            [],
            "for a reranker --query-column and --document-column",
        ),
        (PAIR | {"text": "b"}, [], "may be a text or a pair"),
        (PAIR | {"passage": "b"}, [], "say which with --query-column"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, [], "pass --join '' for one text"),
        (PAIR | {"document": None}, [], "line 1: 'document' must hold text, not null"),
        (PAIR | {"document": ["a", [5]]}, [], "'document[1]' must hold text"),
        ({"query": "a", "passages": "b"}, [], "'passages' must hold a list"),
        (PAIR, NAMED, "expected the columns 'q' and 'd', but found 'query', 'document'"),
        (PAIR, [*NAMED, "--text-column", "t"], "leave out the other column flags"),
        (PAIR, ["--join", " "], "leave out --join"),
        (PAIR, ["--add-eos"], "leave out --add-eos"),
        (PAIR, ["--table"], "--table shows log-probabilities"),
    ],
)
def test_a_row_that_is_in_doubt_is_refused(score, row, flags, said):
    assert said in score([row], *flags).error


def test_an_empty_context_is_still_the_first_text_of_a_pair(score, cross_encoder):
    rows = [{"context": "", "continuation": "a dog"}, {"context": "", "choices": ["a dog", "a"]}]
    one, several = (row["score"] for row in score(rows).rows)
    expected = cross_encoder.predict([("", "a dog")] * 2)
    assert relevance([one, several["choices"][0]]) == near(expected)


@pytest.mark.parametrize("flags", [[], ["--labels", "a,b"]])
def test_a_job_cannot_gain_an_empty_join_that_changes_its_scores(flags, tmp_path):
    model = tiny_checkpoint("llama", "bos") if flags else reranker()
    rows = save(tmp_path / "rows.jsonl", [{"context": "the cat", "continuation": " sat"}])
    command = "score", model, rows, "-o", tmp_path / "out.jsonl", "--resume", *flags
    assert run(*command).error is None
    assert "cannot resume: join" in run(*command, "--join", "").error


def test_a_masked_model_takes_no_eos(score):
    model, row = tiny_encoder("roberta", "ForMaskedLM"), {"context": "a", "continuation": " dog"}
    assert "leave out --add-eos" in score([row], "--add-eos", model=model).error


def test_a_language_model_takes_no_pair_and_cuts_no_end(score):
    model = tiny_checkpoint("llama", "bos")
    assert "line 1: the row is a pair, which needs a classifier" in score([PAIR], model=model).error
    assert "need a classifier" in score([PAIR], "--query-column", "query", model=model).error
    assert "--truncate is for a" in score([{"text": "a"}], "--truncate", model=model).error


def test_truncate_cuts_and_marks_long_pairs(score, cross_encoder):
    pairs = [(QUERY, "a dog"), (QUERY, LONG), (LONG * 200, "a dog"), (QUERY, "~" * 91)]
    assert len(cross_encoder.tokenizer(*pairs[-1])["input_ids"]) == cross_encoder.max_seq_length
    rows = [{"query": query, "document": document} for query, document in pairs]
    error = score(rows[:2]).error
    assert "line 2: it has" in error
    assert "pass --truncate to cut it" in error
    outcome = score(rows, "--truncate")
    results = [row["score"] for row in outcome.rows]
    assert relevance(results) == near(cross_encoder.predict(pairs))
    assert [each["truncated"] for each in results] == [False, True, True, False]
    assert "--truncate cut 2 requests" in outcome.notes


def test_a_folder_of_long_rows_is_embedded_and_resumed(tmp_path):
    reference = library.SentenceTransformer(str(retriever()))
    texts = ["a dog", *("~" * count for count in range(30, 40)), LONG * 200]
    lengths = [len(reference.tokenizer(f"then: {text}")["input_ids"]) for text in texts]
    assert {40, 41} <= set(lengths)
    (tmp_path / "in").mkdir()
    command = "embed", retriever(), tmp_path / "in", "-o", tmp_path / "out", "--resume"
    command += "--prompt-name", "document"
    pq.write_table(pa.table({"text": texts[:2]}), tmp_path / "in/0.parquet")
    assert run(*command).error is None
    pq.write_table(pa.table({"text": texts[2:]}), tmp_path / "in/1.parquet")
    assert "pass --truncate to cut it" in run(*command).error
    assert "2 rows were done by an earlier run" in run(*command, "--truncate").notes
    results = pq.read_table(tmp_path / "out")["embedding"].to_pylist()
    assert [each["vector"] for each in results] == near(reference.encode_document(texts))
    assert [each["truncated"] for each in results] == [length > 40 for length in lengths]


def test_a_masked_models_figures_are_labelled(tmp_path):
    folder, rows = tiny_encoder("roberta", "ForMaskedLM"), tmp_path / "rows.jsonl"
    save(rows, [{"text": "the cat sat"}])
    assert "token pseudo-perplexity" in run("perplexity", folder, rows).out
    totals = json.loads(run("perplexity", folder, rows, "--json").out)
    assert (totals["is_pseudo"], totals["stride"]) == (True, 1)
    assert "pseudo-perplexity" in run("score", folder, rows, "--table").out
    assert "pseudo-log-likelihoods" in run("surprisal", folder, rows).notes
