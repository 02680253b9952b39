"""A head may ban a whole shard of the vocabulary, or a whole tile of it, with a bias of -inf."""

import numpy as np
import pytest
import torch

import logitpack
from tests.standins.instance import on_standins
from tests.support.models import tiny_model

VOCAB = 8300  # Many slots take the head 4,096 columns at a time on a CPU, which gives three tiles.
LOWEST = torch.finfo(torch.float32).min
ALLOWED = {"first": slice(10, 40), "middle": slice(5000, 5030), "last": slice(8297, None)}
SAMPLING = [{}, {"temperature": 1.0}, {"temperature": 0.7, "top_p": 0.9}]


def load(source, back_end, monkeypatch):
    if back_end == "pytorch":
        monkeypatch.setenv("LOGITPACK_KERNELS", "off")
    ranks = {"xla on 2": 2, "xla on 4": 4}.get(back_end)
    options = {"backend": "xla", "tp_degree": ranks} if ranks else {"device": "cpu"}
    return logitpack.from_transformers(source, buckets=[256], **options)


def banning(allowed, value=-torch.inf):
    source = tiny_model("gptj", vocab_size=VOCAB, n_layer=1)
    bias = source.lm_head.bias.data
    kept = bias[allowed].clone()
    bias[:], bias[allowed] = value, kept
    return source


def pairs_of(allowed):
    ids = np.random.default_rng(0).choice(np.arange(VOCAB)[allowed], (4, 65)).tolist()
    return [([n, *each[:1]], each[1:]) for n, each in enumerate(ids)]


def sampled(model, options):
    return model.generate([[5]], max_new_tokens=6, seed=1, **options)[0]


@torch.no_grad()
def check(model, source, allowed):
    pairs = pairs_of(allowed)
    plain, full = model.score(pairs), model.score(pairs, top_logprobs=3, entropy=True)
    for (context, tokens), one, other in zip(pairs, plain, full, strict=True):
        logits = source(torch.tensor([context + tokens])).logits[0, 1:-1]
        logprobs = logits.log_softmax(1)
        for score in (one, other):
            expected = logprobs[range(len(tokens)), tokens]
            np.testing.assert_allclose(score.token_logprobs, expected, atol=1e-4)
        entropies = torch.distributions.Categorical(logits=logits[:, allowed]).entropy()
        np.testing.assert_allclose(other.token_entropies, entropies, atol=1e-4)
        np.testing.assert_allclose(other.top_logprobs, logprobs.topk(3).values, atol=1e-4)
        listed = logprobs.gather(1, torch.tensor(other.top_ids).long())
        np.testing.assert_allclose(other.top_logprobs, listed, atol=1e-4)
    assert model.score([([5], [6])])[0].logprob <= LOWEST
    logits = source(torch.tensor([[5, 6]])).logits[0]
    torch.testing.assert_close(model.logits([[5, 6]])[0], logits, atol=1e-4, rtol=0)
    if logits[0, 6] == -torch.inf:
        assert model.score([([5], [6])])[0].logprob == -torch.inf
    samples = []
    for options in SAMPLING:
        out = sampled(model, options)
        tokens = out.token_ids.tolist()
        logprobs = source(torch.tensor([[5, *tokens]])).logits[0, :-1].log_softmax(1)
        np.testing.assert_allclose(out.token_logprobs, logprobs[range(6), tokens], atol=1e-4)
        assert set(tokens) <= set(range(VOCAB)[allowed])
        assert options or tokens == logprobs.argmax(1).tolist()
        samples.append(tokens)
    return samples


BACK_ENDS = ["kernels", "pytorch", "xla on 2", pytest.param("xla on 4", marks=pytest.mark.slow)]


@pytest.mark.parametrize(
    ("where", "value"), [*((each, -torch.inf) for each in ALLOWED), ("first", LOWEST)]
)
@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_banned_shards_add_nothing(back_end, where, value, monkeypatch):
    allowed = ALLOWED[where]
    source = banning(allowed, value)
    samples = check(load(source, back_end, monkeypatch), source, allowed)
    # A finite bias bans them just as well, and takes none of the paths for banned shards.
    finite = logitpack.from_transformers(banning(allowed, -1e4), device="cpu")
    assert samples == [sampled(finite, options).token_ids.tolist() for options in SAMPLING]


@pytest.mark.parametrize(("first", "value"), [(8192, torch.nan), (0, -torch.inf)])
@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_a_nan_among_banned_tokens_or_a_ban_on_all_is_a_fault(back_end, first, value, monkeypatch):
    source = banning(ALLOWED["first"])
    source.lm_head.bias.data[first:] = value
    with pytest.raises(logitpack.Error, match="NaN"):
        load(source, back_end, monkeypatch).score(pairs_of(ALLOWED["first"]))


@pytest.mark.slow
@on_standins(cores=2)
def test_a_banned_shard_on_neuron_cores_passes_the_check_of_binaries():
    source = banning(ALLOWED["first"])
    with logitpack.from_transformers(source, tp_degree=2, buckets=[256], dtype="float32") as model:
        assert model.info["backend"] == "neuron"
        check(model, source, ALLOWED["first"])
