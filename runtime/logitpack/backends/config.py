"""All that a config and `load`'s options decide, before any weight is read or device touched."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from logitpack.arrays import dtype_name
from logitpack.backends.caches import CacheBytes, Spare
from logitpack.backends.hardware import BACKENDS, INF2, Capabilities, Chip
from logitpack.backends.interface import HEAD_ROWS, Backend, Layout
from logitpack.backends.key_blocks import all_attention_shapes, segment_working_bytes
from logitpack.backends.tuning import Tuning, fixed_form
from logitpack.layers.architecture import Architecture
from logitpack.layers.experts import Experts
from logitpack.layers.quantization import NamedWeights
from logitpack.layers.transformer import Transformer
from logitpack_compiler.store import Identity, key_of

# These files of compiled/ only run graphs or check them. Any other may define one.
_RUN_GRAPHS = ("backend.py", "binaries.py", "check.py", "probe.py", "snapshot.py")


@dataclass(frozen=True)
class EngineConfig:
    backend: str
    architecture: Architecture
    layout: Layout
    prefix_cache: int  # At most this many tokens are kept between calls.
    name: str = ""  # It is only shown, since checkpoints of one architecture share their graphs.
    tuning: Tuning = field(default_factory=Tuning)
    # What the engine grows into when a request outgrows `layout`, shortest first.
    longer: tuple["EngineConfig", ...] = ()
    chip: Chip = INF2  # Only a back end on NeuronCores reads it.
    spare: Spare = field(default_factory=Spare)  # The layout's caches include these entries.
    image_tower: "EngineConfig | None" = None  # A second model, on the same cores.

    @property
    def max_length(self) -> int:
        """The most tokens that the model sees at once, when it has grown as far as it can."""
        return (self.longer[-1] if self.longer else self).layout.max_length

    def holding(self, length: int) -> "EngineConfig":
        """The first of the longer configs that has room for `length` tokens."""
        found = next(each for each in self.longer if each.layout.max_length >= length)
        return replace(found, name=self.name)

    @property
    def untied(self) -> "EngineConfig":
        """The same, with a head that has a weight of its own."""
        return replace(self, layout=replace(self.layout, ties_head=False))

    @property
    def capabilities(self) -> Capabilities:
        return BACKENDS[self.backend]

    @property
    def label(self) -> str:
        """What `logitpack cache list` shows."""
        layout = self.layout
        dtype = dtype_name(layout.dtype)
        if layout.quantization:
            dtype += f", {layout.quantization} weights"
        return (
            f"{self.name} ({dtype}, tp_degree {layout.tp_degree}, max_length {layout.max_length})"
        )

    @property
    def tuning_key(self) -> str:
        """Tuned settings hold for one architecture, back end, chip, dtype, degree and length."""
        layout = self.layout
        model = self.architecture, layout.dtype, layout.tp_degree, layout.max_length
        # The key is a stored format, in which the default chip is not named.
        chip = {} if self.chip == INF2 else {"chip": self.chip.target}
        return key_of(
            backend=self.backend, model=fixed_form(model), quantization=layout.quantization, **chip
        )

    def model(self) -> Transformer:
        """A new model, on the meta device."""
        layout = self.layout
        return Transformer(
            self.architecture,
            layout.tp_degree,
            layout.dtype,
            layout.max_length,
            layout.quantization,
            layout.pads_shards,
            keeps_int8=layout.quantization == "int8" and self.capabilities.compiles,
            ties_head=layout.ties_head,
        )

    @property
    def identity(self) -> str:
        """Changes whenever the graphs might, so that a warm start need not export them."""
        source = hashlib.sha256()
        for path in graph_sources():
            source.update(path.name.encode() + path.read_bytes())
        # Later releases recognise the model by these keys, so they must keep their names.
        model = {key: getattr(self.layout, key) for key in ("dtype", "tp_degree", "max_length")}
        model["architecture"] = self.architecture
        if self.layout.quantization:
            model["quantization"] = self.layout.quantization
        return str(Identity(model, self.layout, source.hexdigest()))

    def memory_per_core(self, model: Transformer | None = None) -> dict[str, int]:
        """Bytes, by use. Working memory is an estimate: the compiler decides it.

        Passing a `model` saves the time to make one.
        """
        model, layout = model or self.model(), self.layout
        forwards = layout.forwards(model.encoder is not None, decode=True)
        shapes = all_attention_shapes(model, layout)
        mixers = [shape.working_bytes(layout.blockwise_attention) for shape in shapes]
        if layout.bidirectional:
            mixers = [segment_working_bytes(model, bucket) for _, bucket in forwards]
        nets = list(model.decoder.delta_nets.values())
        if nets and (local := layout.local):
            mixers += [
                nets[0].working_bytes(
                    bucket.tokens, local.keys(phase, bucket), local.states_read(phase, bucket)
                )
                for phase, bucket in forwards
            ]
        logits = min(HEAD_ROWS, layout.widest) * model.sharding.size("vocab")
        widths = {bucket.tokens for _, bucket in forwards}
        mixture = next((each for each in model.modules() if isinstance(each, Experts)), None)
        experts = max(map(mixture.working_bytes, widths)) if mixture else 0
        return {
            "weights": sum(weight.nbytes for weight in model.parameters()),
            "KV cache": CacheBytes.of(model, layout).total(layout),
            # It holds two float32 copies of the logits.
            "working memory": max(mixers) + experts + 2 * 4 * logits,
        }


class GrowingBackend(Backend, Protocol):
    def grown(self, config: EngineConfig) -> "GrowingBackend":
        """A back end with these weights and an empty KV cache, for one of the `longer` configs.

        After an exception this one still works, but what its KV cache held is lost.
        """


def graph_sources() -> list[Path]:
    """The source files that can change a graph. The compile cache covers its own lowering."""
    here = Path(__file__)
    compiled = sorted((here.parent / "compiled").rglob("*.py"))
    return [
        here,
        here.with_name("interface.py"),
        here.with_name("key_blocks.py"),
        *(path for path in compiled if path.name not in _RUN_GRAPHS),
        *sorted((here.parents[1] / "layers").rglob("*.py")),
    ]


def position_tables(model: Transformer) -> NamedWeights:
    """The only weights that depend on `max_length`. The host computes them."""
    for name, weight in model.weights.items():
        if weight.compute is not None and ".positions." in name:
            yield name, weight.compute()
