"""What every model must do, measured against transformers on one unpadded sequence at a time."""

import numpy as np
import torch

from tests.support.models import reference_distributions, reference_outputs

BUCKET = 16
TOLERANCE = 1e-4


def branching_sequences(vocab):
    """A trunk of three packs, with branches inside and beyond any window, and two strangers."""
    random = np.random.default_rng(0)

    def ids(count):
        return random.integers(0, vocab, count).tolist()

    trunk = ids(2 * BUCKET + 9)
    branches = [trunk[:at] + ids(count) for at, count in [(3, 9), (BUCKET, 4), (27, BUCKET)]]
    return [trunk, *branches, trunk[:BUCKET], [0, vocab - 1], ids(7)]


def assert_close(found, expected, tolerance=TOLERANCE):
    np.testing.assert_allclose(np.asarray(found), np.asarray(expected), rtol=0, atol=tolerance)


def check_everything(model, reference):
    check_logits(model, reference)
    check_hidden_states(model, reference)
    check_scores(model, reference)
    check_generation(model, reference)


def check_logits(model, reference):
    inputs, extra, expected = _forwards(model, reference)
    for logits, outputs in zip(model.logits(inputs, **extra), expected, strict=True):
        assert_close(logits, outputs.logits[0])


def check_hidden_states(model, reference):
    inputs, extra, outputs = _forwards(model, reference)
    expected = [each.decoder_hidden_states if extra else each.hidden_states for each in outputs]
    for last, states in zip(model.hidden_states(inputs, **extra), expected, strict=True):
        assert_close(last, states[-1][0])
    same_width = [i for i, each in enumerate(expected[0]) if each.shape == expected[0][0].shape]
    layers = same_width[::-1]
    found = model.hidden_states(inputs, layers=layers, **extra)
    for stacked, states in zip(found, expected, strict=True):
        wanted = torch.cat([states[layer] for layer in layers])
        assert_close(stacked, wanted, TOLERANCE * max(1, wanted.abs().max() / 10))  # not normed


def check_scores(model, reference):
    sequences = branching_sequences(model.vocab_size)
    pairs = [(ids[:cut], ids[cut:]) for ids in sequences for cut in {1, len(ids) * 2 // 3}]
    for (context, tokens), score in zip(pairs, model.score(pairs), strict=True):
        distributions = reference_distributions(reference, context, tokens)
        assert_close(score.token_logprobs, distributions[range(len(tokens)), tokens])
        assert score.is_greedy == (distributions.argmax(-1).tolist() == tokens)


def check_generation(model, reference, count=10):
    prompts = branching_sequences(model.vocab_size)[1::2]
    for prompt, out in zip(prompts, model.generate(prompts, max_new_tokens=count), strict=True):
        ids = torch.tensor([prompt])
        # Its cache fails for a T5 with more decoder than encoder layers.
        options = {"max_new_tokens": count, "do_sample": False, "use_cache": False}
        whole = reference.generate(ids, attention_mask=torch.ones_like(ids), **options)
        tokens = whole[0, 1 if model.is_encoder_decoder else len(prompt) :].tolist()
        assert out.token_ids.tolist() == tokens
        distributions = reference_distributions(reference, prompt, tokens)
        assert_close(out.token_logprobs, distributions[range(len(tokens)), tokens])


def _forwards(model, reference):
    """Our inputs, our further keywords, and transformers' outputs."""
    sequences = branching_sequences(model.vocab_size)
    if not model.is_encoder_decoder:
        return sequences, {}, [reference_outputs(reference, ids) for ids in sequences]
    # Some branches share a source, and the same beginning follows different sources.
    sources = [sequences[index % 3] for index in range(len(sequences))]
    fed = [[reference.config.decoder_start_token_id, *ids] for ids in sequences]
    expected = [reference_outputs(reference, *pair) for pair in zip(sources, fed, strict=True)]
    return sources, {"decoder_input_ids": fed}, expected
