"""8-bit floats, with a scale for each block, for each row or for the whole matrix."""

from logitpack.checkpoints.files import Stored
from logitpack.checkpoints.quantized._parts import (
    FLOAT8S,
    SCALES,
    Blocks,
    Decoders,
    Parts,
    float8_matrix,
    scale_values,
)
from logitpack.families._config import Config
from logitpack.layers.quantization import QuantizedMatrix


def decoders(config: Config) -> Decoders:
    if config.get("expert_dtype", "fp8") != "fp8":
        config.refuse("expert_dtype", "logitpack reads only 8-bit floats under this method")
    block = block_size(config, "weight_block_size")

    def decode(parts: Parts, ending: str) -> dict[str, Stored]:
        # Despite its name, a weight_scale_inv multiplies, as a weight_scale does.
        name = ending[: ending.index("_scale")]
        shape, stored = parts.shape(name, 2, 3), parts.shape(ending)
        rows, columns = shape[-2:]
        blocks = Blocks(shape, *(block or (128, 128)))
        if block is None and ending.endswith("_scale") and rows in stored:
            blocks = Blocks(shape, 1, columns)
        elif block is None and stored in (whole := Blocks(shape, rows, columns)).stored_shapes:
            blocks = whole
        weight, scales = (
            parts.take(name, FLOAT8S),
            parts.take(ending, SCALES, *blocks.stored_shapes),
        )

        def read() -> QuantizedMatrix:
            by_row = blocks.by_row(scale_values(scales()))
            return float8_matrix(weight(), min(blocks.width, columns), by_row)

        return {parts.stem + name: Stored(shape, read, outputs_first=len(shape) == 2)}

    # The last ending is that of fused experts.
    return dict.fromkeys((".weight_scale_inv", ".weight_scale", "_proj_scale_inv"), decode)


def block_size(config: Config, key: str) -> tuple[int, int] | None:
    if (block := config.get(key)) is None:
        return None
    if not isinstance(block, list) or [type(n) is int and n > 0 for n in block] != [True, True]:
        config.refuse(key, "it must list two positive integers")
    return block[0], block[1]
