"""What every model must do, measured against transformers on one unpadded sequence at a time."""

import functools

import numpy as np
import torch

from tests.support.models import reference_outputs

BUCKET = 16
TOLERANCE = 1e-4


def branching_sequences(vocab):
    """A trunk of several packs, with branches inside and beyond any window, and two strangers."""
    random = np.random.default_rng(0)

    def ids(count):
        return random.integers(0, vocab, count).tolist()

    trunk = ids(2 * BUCKET + 9)
    branches = [trunk[:at] + ids(count) for at, count in [(3, 9), (BUCKET, 4), (27, BUCKET)]]
    return [trunk, *branches, trunk[:BUCKET], [0, vocab - 1], ids(7)]


def assert_close(found, expected, tolerance=TOLERANCE):
    np.testing.assert_allclose(np.asarray(found), np.asarray(expected), rtol=0, atol=tolerance)


def check_everything(model, reference):
    check_prefill(model, reference)
    check_inner_hidden_states(model, reference)
    check_generation(model, reference)


def check_prefill(model, reference):
    check_logits(model, reference)
    check_last_hidden_states(model, reference)
    check_scores(model, reference)


def check_logits(model, reference):
    """They are right, and each distinct token is computed once."""
    inputs, extra, expected = _forwards(model, reference)
    model.reset_prefix_cache()
    before = model.stats.tokens_computed
    for logits, outputs in zip(model.logits(inputs, **extra), expected, strict=True):
        assert_close(logits, outputs.logits[0])
    if not model.is_encoder_decoder:
        prefixes = {tuple(ids[: end + 1]) for ids in inputs for end in range(len(ids))}
        assert model.stats.tokens_computed - before == len(prefixes)


def check_last_hidden_states(model, reference):
    inputs, extra, outputs = _forwards(model, reference)
    for last, each in zip(model.hidden_states(inputs, **extra), outputs, strict=True):
        assert_close(last, _hidden_states(each)[-1][0])


def check_inner_hidden_states(model, reference):
    inputs, extra, outputs = _forwards(model, reference)
    expected = list(map(_hidden_states, outputs))
    same_width = [i for i, each in enumerate(expected[0]) if each.shape == expected[0][0].shape]
    layers = same_width[::-1]
    for positions, kept in [("all", slice(None)), ("last", -1)]:
        found = model.hidden_states(inputs, layers=layers, positions=positions, **extra)
        for stacked, states in zip(found, expected, strict=True):
            wanted = torch.cat([states[layer] for layer in layers])[:, kept]
            # These states are not normed, so their error grows with their size.
            assert_close(stacked, wanted, TOLERANCE * max(1, wanted.abs().max() / 10))


def check_scores(model, reference):
    """The second call takes its contexts from the prefix cache."""
    sequences = branching_sequences(model.vocab_size)
    model.reset_prefix_cache()
    before = model.stats.tokens_cached
    for share in (0, 2 / 3):
        cuts = [max(1, int(len(ids) * share)) for ids in sequences]
        pairs = [(ids[:cut], ids[cut:]) for ids, cut in zip(sequences, cuts, strict=True)]
        for (context, tokens), score in zip(pairs, model.score(pairs), strict=True):
            distributions = _distributions(reference, context, tokens)
            assert_close(score.token_logprobs, distributions[range(len(tokens)), tokens])
            assert score.is_greedy == (distributions.argmax(-1).tolist() == tokens)
    assert model.is_encoder_decoder or model.stats.tokens_cached > before


def check_generation(model, reference, count=10):
    """Each token is transformers' first choice after those before it."""
    prompts, eos = branching_sequences(model.vocab_size)[1::2], model.info["eos_token_ids"]
    for prompt, out in zip(prompts, model.generate(prompts, max_new_tokens=count), strict=True):
        tokens = out.token_ids.tolist()
        assert len(tokens) == next((n + 1 for n, id in enumerate(tokens) if id in eos), count)
        distributions = _distributions(reference, prompt, tokens)
        assert distributions.argmax(-1).tolist() == tokens
        assert_close(out.token_logprobs, distributions[range(len(tokens)), tokens])


@functools.lru_cache(maxsize=32)
def _outputs(reference, ids, decoder_ids=None):
    """One forward of transformers serves every check and back end."""
    return reference_outputs(reference, ids, decoder_ids)


def _distributions(reference, context, tokens):
    """[tokens, vocabulary]: the log-probabilities from which each of `tokens` is predicted."""
    if reference.config.is_encoder_decoder:
        fed = reference.config.decoder_start_token_id, *tokens[:-1]
        return _outputs(reference, tuple(context), fed).logits[0].log_softmax(-1)
    logits = _outputs(reference, (*context, *tokens)).logits[0]
    return logits[len(context) - 1 : -1].log_softmax(-1)


def _hidden_states(outputs):
    return outputs.get("decoder_hidden_states") or outputs.hidden_states


def _forwards(model, reference):
    """Our inputs, our further keywords, and transformers' outputs."""
    sequences = branching_sequences(model.vocab_size)
    if not model.is_encoder_decoder:
        return sequences, {}, [_outputs(reference, tuple(ids)) for ids in sequences]
    # Some branches share a source, and the same beginning follows different sources.
    sources = [sequences[index % 3] for index in range(len(sequences))]
    fed = [[reference.config.decoder_start_token_id, *ids] for ids in sequences]
    expected = [_outputs(reference, *map(tuple, pair)) for pair in zip(sources, fed, strict=True)]
    return sources, {"decoder_input_ids": fed}, expected
