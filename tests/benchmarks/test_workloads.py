from itertools import islice

import pytest

from benchmarks.arithmetic import Tree
from benchmarks.workloads import generated, sources
from benchmarks.workloads.passages import read_passages
from logitpack import InputError

# Requests, tokens asked and distinct tokens in samples of the real tasks, by SmolLM2's tokenizer.
REAL = {
    "like_hellaswag": (240, 16_924, 8_625),
    "like_arc_10shot": (48, 20_833, 5_290),
    "like_mmlu_5shot": (240, 143_348, 5_003),
    "like_winogrande": (400, 8_643, 4_442),
    "like_lambada": (100, 8_109, 8_050),
    "like_wikitext": (8, 6_887, 6_873),
}


@pytest.mark.parametrize("name", generated.SHAPES)
def test_generated_workloads_have_the_size_and_sharing_of_the_real_ones(name):
    (workload,) = sources.find(name)
    requests = list(islice(generated.as_ids(name), len(workload.requests)))
    asked = sum(len(request.ids) for request in requests)
    found = len(requests), asked, len(Tree.of(requests).positions)
    assert found == pytest.approx(REAL[name], rel=0.1)
    assert sources.find(name) == [workload]


@pytest.mark.hub
def test_a_generated_word_is_one_token():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    assert len(tokenizer.encode(" " + " ".join(generated.WORDS))) == len(set(generated.WORDS))


def test_a_file_gives_one_workload_for_each_kind_of_row(rows_file):
    rows = [{"context": "a", "choices": ["b", "c"]}, {"text": "d"}, {"text": "beyond the limit"}]
    pairs, documents = sources.find(str(rows_file("mixed.jsonl", rows)), limit=2)
    assert (pairs.name, pairs.requests) == ("mixed:loglikelihood", [("a", "b"), ("a", "c")])
    assert (documents.kind, documents.requests) == ("loglikelihood_rolling", [("d",)])


@pytest.mark.parametrize(
    ("rows", "complaint"),
    [
        ([], "holds no requests"),
        ([{"text": "a"}, {"other": 1}], "line 2"),
        ([{"context": [1], "continuation": [2]}], "take text"),
    ],
)
def test_a_bad_file_is_refused(rows_file, rows, complaint):
    with pytest.raises(InputError, match=complaint):
        sources.find(str(rows_file("bad.jsonl", rows)))


def test_a_task_gives_the_requests_that_lm_eval_would_send(task_folder):
    (workload,) = sources.find("tiny_choice", 1, task_folder)
    assert workload.kind == "loglikelihood"
    assert workload.requests == [("the cat sat", " on"), ("the cat sat", " the mat")]
    with pytest.raises(InputError, match="samples"):
        sources.find("tiny_sampling", 1, task_folder)


def test_passages_are_distinct_lines_under_their_headings(rows_file):
    page = " = Cats = \n \n One . \n = = Diet = = \n Two . \n = = Sleep = = \n Three . \n Three . "
    path = rows_file("pages.jsonl", [{"page": page}, {"text": "No heading"}])
    (path.parent / "text.md").write_text("# Dogs\n\nFour.\n")
    found = read_passages(path.parent)
    assert found == [
        ("Cats", "One ."),
        ("Cats Diet", "Two ."),
        ("Cats Sleep", "Three ."),
        ("No heading", "No heading"),
        ("Dogs", "Four."),
    ]
    sample = read_passages(path.parent, 3)
    assert len(set(sample) & set(found)) == 3
    assert sample == read_passages(path.parent, 3)


@pytest.mark.parametrize(("rows", "complaint"), [([], "no passages"), ([{"text": 1}], "line 1")])
def test_a_bad_file_of_passages_is_refused(rows_file, rows, complaint):
    with pytest.raises(InputError, match=complaint):
        read_passages(rows_file("bad.jsonl", rows))
