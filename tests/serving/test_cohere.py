"""Cohere's real client, which .ci/clients installs, against sentence-transformers."""

import pytest

from tests.manual.pages import example
from tests.serving.support import serve_command

cohere = pytest.importorskip("cohere")
sentence_transformers = pytest.importorskip("sentence_transformers")

pytestmark = pytest.mark.hub
NAME = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "When does the boat go?"
DOCUMENTS = ["The soup was cold.", "The ferry leaves at seven. " * 200, "The boat goes at noon."]


@pytest.fixture(scope="module")
def url():
    with serve_command(NAME, "--api-key", "none", "--truncate", "--dp-degree", 1) as (server, _):
        yield server.url


def ranked(reply):
    return [(each.index, pytest.approx(each.relevance_score, abs=1e-3)) for each in reply.results]


def test_both_clients_rank_as_the_cross_encoder_does(url):
    reference = sentence_transformers.CrossEncoder(NAME)
    expected = [(each["corpus_id"], each["score"]) for each in reference.rank(QUERY, DOCUMENTS)]
    asked = {"model": NAME, "query": QUERY}
    with cohere.ClientV2("none", base_url=url) as client:
        assert ranked(client.rerank(**asked, documents=DOCUMENTS, top_n=2)) == expected[:2]
        reply = client.rerank(**asked, documents=DOCUMENTS[1:2], max_tokens_per_doc=3, priority=1)
        assert ranked(reply) == [(0, reference.predict((QUERY, "The ferry leaves")))]
        with pytest.raises(cohere.BadRequestError, match="at least one text"):
            client.rerank(**asked, documents=[])
    with cohere.Client("none", base_url=url) as client:
        objects = [{"text": each} for each in DOCUMENTS]
        reply = client.rerank(**asked, documents=objects, return_documents=True)
    assert ranked(reply) == expected
    assert [each.document.text for each in reply.results] == [DOCUMENTS[i] for i, _ in expected]
    with cohere.ClientV2("wrong", base_url=url) as client, pytest.raises(cohere.UnauthorizedError):
        client.rerank(**asked, documents=DOCUMENTS)


def test_the_manual_s_example_works(url):
    code, names = example("docs/clients.md", "cohere.ClientV2"), {}
    exec(code.replace("http://127.0.0.1:8000", url), names)
    assert [each.index for each in names["reply"].results] == [1]
