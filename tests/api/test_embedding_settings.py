"""A checkpoint's prompts, template, length limit and pooling, against sentence-transformers."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

import logitpack
from logitpack.jobs.resume import Record, upgraded_embedding
from logitpack.jobs.tasks.pooling import Embedding
from tests.api.test_pooling import assert_close, run
from tests.serving.support import serve_thread
from tests.support.configs import EOS
from tests.support.gguf_files import Type, write_gguf
from tests.support.models import tiny_checkpoint, tiny_model, tiny_tokenizer
from tests.support.pooled import CHAT, TEXTS, add_modules, headless, saved

library = pytest.importorskip("sentence_transformers")
PROMPTS = {"query": "ask: ", "passage": "the dog "}
INPUTS = [*TEXTS, "ask: the cat", " the mat \n"]
LONG = "the cat sat " * 20


def embedding_folder(folder, mode, as_chat=False, adds="eos", include_prompt=True, default=None):
    """Saves a model with prompts, a Normalize module and a length limit, and returns it."""
    tokenizer = tiny_tokenizer(adds)
    tokenizer.chat_template = tokenizer.chat_template if as_chat else None
    modules = library.sentence_transformer.modules
    model = library.SentenceTransformer(
        modules=[
            modules.Transformer(saved(tiny_model("llama").base_model, tokenizer)),
            modules.Pooling(48, mode, include_prompt),
            modules.Normalize(),
        ],
        prompts=PROMPTS,
        default_prompt_name=default,
    )
    model.max_seq_length = 48
    model.save(str(folder), create_model_card=False)
    return library.SentenceTransformer(str(folder))


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("mode", "settings"),
    [
        ("lasttoken", {}),
        ("mean", {"default": "passage"}),
        ("mean", {"include_prompt": False}),
        ("mean", {"include_prompt": False, "adds": "bos", "default": "query"}),
        ("weightedmean", {"include_prompt": False}),
    ],
)
def test_prompts(mode, settings, tmp_path):
    reference = embedding_folder(tmp_path, mode, **settings)
    with logitpack.load(tmp_path) as model:
        for name in (None, "query", "passage", "document"):
            expected = reference.encode(INPUTS, prompt_name=name)
            assert_close(model.embed(INPUTS, prompt_name=name), expected)


@pytest.mark.parametrize("settings", [{}, {"default": "passage", "include_prompt": False}])
def test_a_prompt_is_a_system_message_for_a_chat_template(settings, tmp_path):
    reference = embedding_folder(tmp_path, "mean", as_chat=True, **settings)
    with logitpack.load(tmp_path) as model:
        for name in (None, "query"):
            for inputs in (INPUTS, [CHAT]):
                expected = reference.encode(inputs, prompt_name=name)
                assert_close(model.embed(inputs, prompt_name=name), expected)


def test_a_prompt_that_cannot_be_applied_is_refused(tmp_path):
    embedding_folder(tmp_path, "mean", adds="bos", include_prompt=False)
    with logitpack.load(tmp_path) as model:
        with pytest.raises(logitpack.InputError, match="query, document, passage, not 'qeury'"):
            model.embed(TEXTS, prompt_name="qeury")
        for item, message in [([4, 5], "not text"), (CHAT, "is a chat"), ("", "adds no token")]:
            with pytest.raises(logitpack.InputError, match=f"request 1: .*{message}"):
                model.embed(["a dog ran", item], prompt_name="query")
    refused = pytest.raises(logitpack.InputError, match="write the prompt before each text")
    with logitpack.load(tiny_checkpoint("llama")) as model, refused:
        model.embed(TEXTS, prompt_name="query")


@pytest.mark.parametrize(("mode", "as_chat"), [("max", False), ("mean", True)])
def test_choosing_the_pooling_changes_nothing_else(mode, as_chat, tmp_path):
    reference = embedding_folder(tmp_path, mode, as_chat, default="query")
    with logitpack.load(tmp_path) as model:
        for ours, theirs in [("mean", "mean"), ("last", "lasttoken")]:
            reference[1] = type(reference[1])(48, pooling_mode=theirs)
            assert_close(model.embed(INPUTS, ours), reference.encode(INPUTS))
            with pytest.raises(logitpack.InputError, match="max_seq_length"):
                model.embed([LONG], ours)


def test_choosing_the_pooling_does_not_get_round_other_tokens():
    folder = add_modules(Path(headless()))
    update_json(folder / "sentence_bert_config.json", tokenizer_args={"add_eos_token": True})
    refused = pytest.raises(logitpack.InputError, match="add_eos_token")
    with logitpack.load(folder) as model, refused:
        model.embed(TEXTS, "last")


@pytest.mark.parametrize(
    "settings",
    [
        {"max_seq_length": None},
        {"max_seq_length": 20},
        {"max_seq_length": 20, "tokenizer_args": {"model_max_length": 16}},
    ],
)
def test_the_length_limit_is_that_of_sentence_transformers(settings):
    folder = add_modules(Path(headless()))
    update_json(folder / "tokenizer_config.json", model_max_length=12)
    update_json(folder / "sentence_bert_config.json", **settings)
    reference = library.SentenceTransformer(str(folder))
    limit = reference.max_seq_length
    with logitpack.load(folder) as model:
        fitting = "z" * (limit - 1)  # Each letter is a token, and an EOS follows.
        assert_close(model.embed([fitting]), reference.encode([fitting]))
        message = f"request 1: it has {limit + 1} tokens, .* max_seq_length is {limit};"
        with pytest.raises(logitpack.InputError, match=message):
            model.embed([fitting, fitting + "z"])


@pytest.mark.parametrize(
    ("mode", "settings"),
    [
        ("lasttoken", {}),
        ("lasttoken", {"as_chat": True, "default": "query"}),
        ("mean", {"adds": "bos", "include_prompt": False, "default": "query"}),
    ],
)
def test_the_server_truncates_as_sentence_transformers_does(tmp_path, mode, settings):
    reference, texts = embedding_folder(tmp_path, mode, **settings), [*TEXTS, LONG, LONG * 500]
    chats = [[{"role": "user", "content": [{"type": "text", "text": text}]}] for text in texts]
    with logitpack.load(tmp_path) as model, serve_thread(model) as server:
        for count in (model.max_length, 40):  # The first is over the folder's own limit.
            reference.max_seq_length = min(count, 48)
            for given in ({"input": texts}, {"messages": chats}):
                body = given | {"truncate_prompt_tokens": count}
                status, reply = server.ask("/v1/embeddings", body)
                assert status == 200, reply
                found = np.array([each["embedding"] for each in reply["data"]], np.float32)
                assert_close(found, reference.encode(texts))


def test_a_base_model_with_tied_embeddings_keeps_its_eos():
    folder = headless("gpt2")
    with logitpack.load(folder) as model:
        expected = library.SentenceTransformer(folder).encode(TEXTS)
        assert_close(model.embed(TEXTS, "mean"), expected)


def test_the_routes_and_the_command(tmp_path):
    folder, given, written = tmp_path / "model", tmp_path / "in.csv", tmp_path / "out.jsonl"
    reference = embedding_folder(folder, "weightedmean", include_prompt=False, default="passage")
    expected = reference.encode(TEXTS)
    with logitpack.load(folder) as model, serve_thread(model) as server:
        assert_close([each["array"] for each in server.choices("/embed", prompt=TEXTS)], expected)
        data = server.ask("/v1/embeddings", {"input": TEXTS})[1]["data"]
        assert_close([each["embedding"] for each in data], expected)
        for route, key in [("/embed", "prompt"), ("/v1/embeddings", "input")]:
            status, reply = server.ask(route, {key: LONG})
            assert (status, "max_seq_length is 48" in str(reply)) == (400, True)
    given.write_text("\n".join(["text", *TEXTS]))
    run("embed", folder, given, "-o", written, "--prompt-name", "query")
    vectors = [json.loads(line)["embedding"]["vector"] for line in written.read_text().splitlines()]
    assert_close(vectors, reference.encode(TEXTS, prompt_name="query"))


def gguf_keys(pooling_type, add_eos):
    number = None if pooling_type is None else int(pooling_type)
    return {"{}.pooling_type": number, "tokenizer.ggml.add_eos_token": add_eos}


@pytest.mark.filterwarnings("error:.*which logitpack ignores")
@pytest.mark.parametrize(
    ("pooling_type", "add_eos"),
    [
        (gguf.PoolingType.MEAN, True),
        (gguf.PoolingType.MEAN, False),
        (gguf.PoolingType.LAST, True),
        (None, True),
    ],
)
@torch.no_grad()
def test_a_gguf_file_pools_and_ends_a_text_as_in_llama_cpp(pooling_type, add_eos, tmp_path):
    path = tmp_path / "model.gguf"
    reference = write_gguf(path, "llama", Type.F32, gguf_keys(pooling_type, add_eos)).base_model
    ending = [EOS] if add_eos else []
    sequences = [ids + ending for ids in tiny_tokenizer()(TEXTS)["input_ids"]]
    states = [reference(torch.tensor([ids]))[0][0] for ids in sequences]
    means, lasts = [each.mean(0) for each in states], [each[-1] for each in states]
    with logitpack.load(path) as model:
        assert_close(model.embed(TEXTS), means if pooling_type == gguf.PoolingType.MEAN else lasts)
        assert_close(model.embed(TEXTS, "mean"), means)


def test_another_gguf_pooling_is_refused_by_name(tmp_path):
    write_gguf(path := tmp_path / "model.gguf", keys=gguf_keys(gguf.PoolingType.RANK, True))
    with logitpack.load(path) as model:
        with pytest.raises(logitpack.InputError, match="its pooling is rank"):
            model.embed(TEXTS)
        assert np.isfinite(model.score([("the", " cat")])[0].logprob)


def resumed(model, options, **pooling):
    """Whether a job keeps the vectors of a release that recorded `pooling`. It may be refused."""
    plain = {"mode": "last", "normalize": False, "prompt": "", "as_chat": False}
    recorded = {"job": "embed", "pooling": plain | {"max_tokens": None, "refusal": None} | pooling}
    task = Embedding(**options).for_model(model)
    settings, is_same = upgraded_embedding(task, recorded, model)
    Record(settings, None).require(task.settings())
    assert upgraded_embedding(task, task.settings(), model) == (task.settings(), True)
    return is_same


def test_an_earlier_releases_vectors_are_kept_only_if_they_are_todays(tmp_path):
    with logitpack.load(tiny_checkpoint("llama")) as model:
        assert resumed(model, {})
        assert resumed(model, {"pooling": "mean", "normalize": True}, mode="mean", normalize=True)
        with pytest.raises(logitpack.InputError, match="cannot resume: pooling"):
            resumed(model, {}, mode="mean")
    with logitpack.load(add_modules(Path(headless()), after=["Normalize"])) as model:
        own = {"mode": "mean", "normalize": True}
        assert resumed(model, {}, **own, max_tokens=40)
        assert not resumed(model, {}, **own)
        assert not resumed(model, {"pooling": "mean"}, mode="mean")
        with pytest.raises(logitpack.InputError, match="cannot resume: prompt_name"):
            resumed(model, {"prompt_name": "query"}, **own, max_tokens=40)
    for pooling_type, add_eos, is_same in [(3, False, True), (3, True, False), (1, False, False)]:
        path = tmp_path / f"{pooling_type}-{add_eos}.gguf"
        write_gguf(path, keys=gguf_keys(pooling_type, add_eos))
        with logitpack.load(path) as model:
            assert resumed(model, {}) == is_same
