"""`Caller.generate`: transformers' options in, lamorel's dicts out."""

from typing import Any

import numpy as np
from transformers import StopStringCriteria

from logitpack.integrations._adapting import padded, refuse
from logitpack.integrations.transformers import LogitpackModel


def generate(
    model: LogitpackModel, contexts: list[list[int]], as_logprobs: bool, options: dict[str, Any]
) -> list[list[dict[str, Any]]]:
    def setting(name: str) -> Any:
        configs = options.get("generation_config"), model.generation_config
        values = (getattr(config, name, None) for config in configs)
        return options.get(name, next((value for value in values if value is not None), None))

    # The output does not show where a custom criterion ended a row and its padding began.
    refuse({"stopping_criteria": options.get("stopping_criteria")}, "use stop_strings")
    runtime, tokenizer = model.runtime, model.runtime.tokenizer
    ids, mask = padded(contexts, "right" if runtime.is_encoder_decoder else "left")
    has_beams = (setting("num_beams") or 1) > 1
    ours = {"tokenizer": tokenizer, "return_dict_in_generate": True, "output_scores": has_beams}
    output = model.generate(ids, attention_mask=mask, **options | ours)

    start = 1 if runtime.is_encoder_decoder else ids.shape[1]
    stops = setting("stop_strings") and StopStringCriteria(tokenizer, setting("stop_strings"))
    ends = np.isin(output.sequences.numpy(), setting("eos_token_id"))
    for column in range(start, ends.shape[1] if stops else 0):
        ends[:, column] |= stops(output.sequences[:, : column + 1], None).numpy()
    ends[:, -1] = True
    lengths = ends[:, start:].argmax(1) + 1
    drawn = [row[start:][:length] for row, length in zip(output.sequences, lengths, strict=True)]

    each = len(drawn) // len(contexts)
    scores = runtime.score([(contexts[row // each], tokens) for row, tokens in enumerate(drawn)])
    kind, convert = ("logprob", np.asarray) if as_logprobs else ("probability", np.exp)
    results = [
        {
            "text": tokenizer.decode(tokens, skip_special_tokens=True),
            "tokens": tokens,
            f"text_{kind}": np.asarray(convert(score.logprob)),
            f"tokens_{kind}": convert(score.token_logprobs),
        }
        for tokens, score in zip(drawn, scores, strict=True)
    ]
    if has_beams:
        for result, beam_score in zip(results, output.sequences_scores.tolist(), strict=True):
            result["beam_score"] = beam_score
    return [results[first : first + each] for first in range(0, len(results), each)]
