"""CodeGen: GPT-J, with its projections fused in the four slices that it was trained in."""

import torch

from logitpack.families import gptj
from logitpack.families._config import Config
from logitpack.families._family import QUERY_KEY_VALUE, Family, fused

SLICES = 4


def describe(config: Config) -> Family:
    base = gptj.architecture(config)
    if base.heads % SLICES:
        config.refuse("n_head", f"CodeGen's heads come in {SLICES} equal slices")
    query, value, key = torch.arange(3 * base.width).view(SLICES, 3, -1).unbind(1)
    outputs = gptj.in_halves(base, query), gptj.in_halves(base, key), value
    projections = fused("attn.qkv_proj", dict(zip(QUERY_KEY_VALUE, outputs, strict=True)))
    return gptj.family(config, base, projections)
