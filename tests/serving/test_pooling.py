"""Encoders on the server, against sentence-transformers and transformers."""

import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import transformers

import logitpack
from logitpack.serving import Settings
from tests.api.test_embedding_settings import update_json
from tests.serving.support import assert_aborted, serve_stepwise, serve_thread
from tests.support.configs import LIMIT
from tests.support.models import reference_encoder, tiny_encoder
from tests.support.pooled import CHAT, LONG, classifier, reference_classes, reranker, retriever

library = pytest.importorskip("sentence_transformers")

HEAD = "ForSequenceClassification"
QUERY = "the cat sat"
DOCUMENTS = ["a dog ran", "on the mat", "", "hello world", "a dog ran", "東京 in the rain"]
RERANK = {"query": QUERY, "documents": DOCUMENTS}


@contextmanager
def served(folder, **settings):
    with logitpack.load(folder) as model, serve_thread(model, Settings(**settings)) as client:
        yield client


@pytest.fixture(scope="module")
def pairs():
    with served(reranker()) as client:
        yield client


@pytest.fixture(scope="module")
def vectors():
    with served(retriever()) as client:
        yield client


@pytest.fixture(scope="module")
def cross_encoder():
    return library.CrossEncoder(str(reranker()))


def near(expected):
    return pytest.approx(np.asarray(expected), abs=1e-4)


def reply_to(client, path, **body):
    status, reply = client.ask(path, body)
    assert status == 200, reply
    return reply


def scores(client, **body):
    data = reply_to(client, "/score", **body)["data"]
    assert [each["index"] for each in data] == list(range(len(data)))
    return [each["score"] for each in data]


def refusal(client, path, **body):
    status, reply = client.ask(path, body)
    assert status == 400, reply
    return reply.get("error", reply)["message"]


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_documents_come_back_in_the_cross_encoders_order(pairs, cross_encoder, path):
    reply = reply_to(pairs, path, **RERANK, model="any", cache_salt="mine")
    expected = cross_encoder.predict([(QUERY, each) for each in DOCUMENTS])
    order = [each["index"] for each in reply["results"]]
    assert sorted(order) == list(range(len(DOCUMENTS)))
    assert [each["relevance_score"] for each in reply["results"]] == near(expected[order])
    assert expected[order] == near(sorted(expected, reverse=True))
    assert [each["document"]["text"] for each in reply["results"]] == [DOCUMENTS[i] for i in order]
    ids = cross_encoder.tokenizer([QUERY] * len(DOCUMENTS), DOCUMENTS)["input_ids"]
    assert reply["usage"]["total_tokens"] == sum(map(len, ids))

    objects = [{"text": each} for each in DOCUMENTS]
    best = reply_to(pairs, path, query=QUERY, documents=objects, top_n=2, return_documents=False)
    assert [(each["index"], len(each)) for each in best["results"]] == [(i, 2) for i in order[:2]]


def test_score_takes_one_query_or_one_for_each_document(pairs, cross_encoder):
    expected = cross_encoder.predict([(QUERY, each) for each in DOCUMENTS])
    assert scores(pairs, queries=QUERY, documents=DOCUMENTS) == near(expected)
    [one] = reply_to(pairs, "/v1/score", text_1=QUERY, text_2=DOCUMENTS[0])["data"]
    assert one["score"] == near(expected[0])
    queries = DOCUMENTS[::-1]
    logits = cross_encoder.predict(
        list(zip(queries, DOCUMENTS, strict=True)), activation_fn=torch.nn.Identity()
    )
    assert scores(pairs, text_1=queries, text_2=DOCUMENTS, use_activation=False) == near(logits)


def test_a_long_pair_is_cut_only_on_request(pairs, cross_encoder):
    documents = ["a dog", LONG, LONG * 200]
    expected = cross_encoder.predict([(QUERY, each) for each in documents])
    for long in documents[1:]:
        message = refusal(pairs, "/rerank", query=QUERY, documents=["a dog", long])
        assert "document 1: it has" in message
        assert "set truncate_prompt_tokens to -1 (or serve with --truncate) to cut" in message
    body = {"queries": QUERY, "documents": documents}
    assert scores(pairs, **body, truncate_prompt_tokens=-1) == near(expected)
    with served(reranker(), truncates=True) as client:
        assert scores(client, **body) == near(expected)
    shorter = library.CrossEncoder(str(reranker()), max_length=20).predict([(QUERY, LONG)])
    assert scores(pairs, queries=QUERY, documents=LONG, truncate_prompt_tokens=20) == near(shorter)


def test_the_query_and_the_documents_have_limits_of_their_own(pairs, cross_encoder):
    tokenizer = cross_encoder.tokenizer

    def start(text, count):
        ids = tokenizer(text, add_special_tokens=False)["input_ids"]
        return tokenizer.decode(ids[:count]).rstrip("\N{REPLACEMENT CHARACTER}")

    documents = [LONG * 200, "a", "東京"]  # The last is cut inside a character.
    limits = {"max_tokens_per_query": 2, "max_tokens_per_doc": 4}
    expected = cross_encoder.predict([(start(QUERY, 2), start(each, 4)) for each in documents])
    assert scores(pairs, queries=QUERY, documents=documents, **limits) == near(expected)
    reply = reply_to(pairs, "/v2/rerank", query=QUERY, documents=documents, **limits)
    assert {each["document"]["text"] for each in reply["results"]} == set(documents)


def test_a_long_query_is_not_repeated_without_bound(pairs):
    body = {"query": LONG * 1000, "documents": ["a"] * 100, "truncate_prompt_tokens": -1}
    assert pairs.ask("/rerank", body)[0] == 413
    assert pairs.ask("/rerank", body | {"max_tokens_per_query": 5})[0] == 200


def test_an_embedding_model_gives_the_cosine_with_its_prompts(vectors):
    reference = library.SentenceTransformer(str(retriever()))
    documents = [*DOCUMENTS, LONG]
    cosines = reference.similarity(
        reference.encode_query([QUERY, *DOCUMENTS]), reference.encode_document(documents)
    )
    body = {"documents": documents, "truncate_prompt_tokens": -1}
    assert scores(vectors, queries=QUERY, **body) == near(cosines[0])
    assert scores(vectors, queries=[QUERY, *DOCUMENTS], **body) == near(cosines.diagonal())
    usage = reply_to(vectors, "/rerank", query="a", documents=["b"])["usage"]
    ids = reference.tokenizer(["dogs? a", "then: b"])["input_ids"]
    assert usage["total_tokens"] == sum(map(len, ids))
    assert refusal(vectors, "/rerank", query=LONG, documents=["a"]).startswith("query 0: ")


def test_embeddings_take_the_chats_that_mteb_sends(vectors):
    texts = [*DOCUMENTS, LONG]
    reference = library.SentenceTransformer(str(retriever()))
    expected = reference.encode(texts, normalize_embeddings=True)
    chats = [[{"role": "user", "content": [{"type": "text", "text": each}]}] for each in texts]
    for body in ({"input": texts}, {"messages": chats}):
        reply = reply_to(vectors, "/v1/embeddings", **body, truncate_prompt_tokens=LIMIT)
        assert [each["embedding"] for each in reply["data"]] == near(expected)
        assert "truncate_prompt_tokens" in refusal(vectors, "/v1/embeddings", **body)
    ids = reply_to(vectors, "/tokenize", prompt=QUERY)["tokens"]
    assert ids == reference.tokenizer(QUERY)["input_ids"]
    [manifest] = vectors.choices("/embed", prompt=QUERY)
    assert manifest["array"] == near(reference.encode(QUERY))


def test_classify_gives_an_encoders_labels_and_probabilities():
    folder = tiny_encoder("distilbert", HEAD, id2label={0: "bad", 1: "fair", 2: "good"})
    texts, tokenizer = [*DOCUMENTS, LONG], transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(texts, padding=True, truncation=True, max_length=30, return_tensors="pt")
    logits = reference_encoder(folder, HEAD)(**batch).logits.detach()
    labels = [("bad", "fair", "good")[index] for index in logits.argmax(1)]
    with served(folder) as client:
        for activates, expected in ((True, logits.softmax(1)), (False, logits)):
            body = {"input": texts, "truncate_prompt_tokens": 30, "use_activation": activates}
            reply = reply_to(client, "/classify", **body)
            assert [each["probs"] for each in reply["data"]] == near(expected)
            assert [(e["label"], e["num_classes"]) for e in reply["data"]] == [
                (label, 3) for label in labels
            ]
            assert reply["usage"]["prompt_tokens"] == batch["attention_mask"].sum()
        assert "has 3 labels" in refusal(client, "/rerank", **RERANK)


def test_classify_gives_a_reward_model_a_chat():
    reference, folder = classifier(labels=("reward",))
    with served(folder) as client:
        [found] = reply_to(client, "/classify", messages=CHAT, use_activation=False)["data"]
    assert found["probs"] == near(reference_classes(reference, folder, CHAT))


@pytest.mark.parametrize(
    ("path", "body", "said"),
    [
        ("/rerank", {"documents": ["a"]}, "query: Field required"),
        ("/rerank", {"query": "a", "documents": []}, "documents: give at least one"),
        ("/rerank", {"query": "a", "documents": ["a", {"title": "b"}]}, "item 1 must be a string"),
        ("/rerank", RERANK | {"top_n": -1}, "top_n: "),
        ("/rerank", RERANK | {"rank_fields": ["title"]}, "rank_fields: this server has no such"),
        ("/rerank", RERANK | {"truncate_prompt_tokens": 2}, "truncate_prompt_tokens is 2, but"),
        ("/score", {"queries": ["a", "b"], "documents": "c"}, "one query for all documents"),
        ("/score", {"queries": "a", "text_1": "b", "documents": "c"}, "text_1: it is another name"),
        ("/classify", {}, "give either input or messages"),
        ("/classify", {"input": [["a", "b"]]}, "prompt 0 must be a string"),
    ],
)
def test_a_bad_request_gets_its_reason(pairs, path, body, said):
    assert said in refusal(pairs, path, **body)


def test_a_long_text_is_cut_on_the_tokenizers_side(tmp_path):
    folder, text = shutil.copytree(retriever(), tmp_path / "left"), LONG + " a dog ran"
    update_json(folder / "tokenizer_config.json", truncation_side="left")
    expected = library.SentenceTransformer(str(folder)).encode(text, normalize_embeddings=True)
    with served(folder, truncates=True) as client:
        reply = reply_to(client, "/v1/embeddings", input=text)
        assert "send it to /v1/embeddings" in refusal(client, "/embed", prompt=text)
    assert reply["data"][0]["embedding"] == near(expected)


def test_a_model_of_another_kind_is_refused(folder, vectors):
    with served(folder) as client:
        assert "is a language model" in refusal(client, "/rerank", **RERANK)
    assert "is not a classifier" in refusal(vectors, "/classify", input="a")


def test_an_encoder_completes_nothing():
    question = {"type": "predicate", "instructions": "Is it?"}
    with served(tiny_encoder("bert", "ForMaskedLM")) as client:
        for path, body in {
            "/v1/completions": {"prompt": "a b", "echo": True, "logprobs": 1, "max_tokens": 0},
            "/v1/chat/completions": {"messages": CHAT},
            "/v1/decisions": {"input": "a", "questions": [question]},
            "/completions": {"prompt": "a"},
            "/score_sequence": {"prompt": "a b"},
        }.items():
            assert "this model is an encoder" in refusal(client, path, **body)


def test_documents_hold_places_in_the_queue_until_their_client_leaves():
    body = {"query": QUERY, "documents": [f"{n} {LONG[:80]}" for n in range(200)]}
    with (
        logitpack.load(reranker(), buckets=[128]) as model,
        serve_stepwise(model, prompts=200, queue=201) as (client, steps),
    ):
        leaver = client.send("/rerank", body)
        steps.allow(1)
        client.await_queue(200)
        assert client.ask("/rerank", RERANK)[0] == 429
        assert client.ask("/score", {"queries": "a", "documents": ["b"] * 201})[0] == 413
        leaver.close()
        assert_aborted(model, client, steps, "/rerank")
