"""Loads a model and scores one pair, as a user's script would. `startup` runs and times it."""

import json
import sys
import time
from typing import Any

PAIR = "The capital of France is", " Paris"


def with_logitpack(model: str, options: dict[str, Any]) -> dict[str, Any]:
    import logitpack

    loaded = logitpack.load(model, **options)
    (score,) = loaded.score([PAIR])
    return {"logprob": score.logprob, "tokens": len(score.token_ids), "dtype": loaded.info["dtype"]}


def with_hf(model: str, options: dict[str, Any]) -> dict[str, Any]:
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    ((logprob, _),) = HFLM(model, **options).loglikelihood([Instance("loglikelihood", {}, PAIR, 0)])
    return {"logprob": logprob}


if __name__ == "__main__":
    name, model, options = sys.argv[1:]
    answer = {"logitpack": with_logitpack, "hf": with_hf}[name](model, json.loads(options))
    print(json.dumps(answer | {"at": time.time()}))
