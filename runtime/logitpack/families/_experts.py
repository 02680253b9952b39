"""The settings and tensor names that the families with experts have in common."""

from dataclasses import replace

from logitpack.families._config import Config
from logitpack.families._family import Fused, Source, Sources
from logitpack.layers.architecture import Architecture, Mixture


def read_mixture(config: Config, inner: int, top_k_key: str = "num_experts_per_tok") -> Mixture:
    # transformers takes either name for the number of experts, whichever the family's own is.
    counts = {config.optional_size(key) for key in ("num_experts", "num_local_experts")} - {None}
    if len(counts) > 1:
        config.refuse("num_experts", "num_local_experts differs from it")
    experts, top_k = config.size("num_experts", "num_local_experts"), config.size(top_k_key)
    if top_k > experts:
        config.refuse(top_k_key, f"there are only {experts} experts")
    return Mixture(experts=experts, top_k=top_k, inner=inner)


def in_every_layer(base: Architecture, mixture: Mixture) -> Architecture:
    layers = tuple(replace(layer, routed=True) for layer in base.layers)
    return replace(base, mixture=mixture, layers=layers)


def sources(
    mixture: Mixture,
    router: str = "mlp.gate",
    experts: str = "mlp.experts",
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    interleaved: bool = False,
) -> Sources:
    """`names` are those of one expert's projections, where they are stored one by one.

    Fused experts are [experts, out, in], with the gate's outputs before the others. If they are
    `interleaved`, they are [experts, in, out], and the two kinds of output alternate.
    """
    gate, up = slice(0, mixture.inner), slice(mixture.inner, None)
    if interleaved:
        gate, up = slice(0, None, 2), slice(1, None, 2)
    fused = {
        "gate": Fused("gate_up_proj", gate, 2),
        "up": Fused("gate_up_proj", up, 2),
        "down": Fused("down_proj", slice(None), 1),
    }
    return {"mixture.router": router} | {
        f"mixture.experts.{ours}": Source(
            f"{experts}.{{}}.{theirs}", inputs_first=interleaved, fused=fused[ours]
        )
        for ours, theirs in zip(fused, names, strict=True)
    }
