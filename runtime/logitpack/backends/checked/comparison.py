"""Tells a wrong result from one that was only rounded differently."""

import torch
from torch import Tensor

# The most that a row may be off, as the root mean square of its values' relative errors.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.05}
# One column of a wide row barely moves that mean, so each column's median error has a limit too.
_COLUMN_FACTOR = 5
# A graph for fewer tokens than this is run more often, and judged by all its runs together.
FEW_TOKENS = 4
NOT_FINITE = "values are not finite"


def difference(
    found: Tensor, expected: Tensor, precision: torch.dtype, makes_choices: bool
) -> str | None:
    """What is wrong with `found`, or None. `precision` is the type that the model computes in."""
    if torch.equal(found, expected):
        return None
    rows = len(expected) if expected.dim() else 1
    is_exact = not expected.is_floating_point()
    found, expected = (each.reshape(rows, -1).float() for each in (found, expected))
    # Where the CPU overflows too, the model is at fault. Equal rows need no closer look.
    comparable = expected.isfinite().all(1) | (found == expected).all(1)
    found, expected = found[comparable], expected[comparable]
    if is_exact and not makes_choices:
        return f"{int((found != expected).sum()):,} whole numbers differ"
    if lost := int((expected.isfinite() & ~found.isfinite()).sum()):
        return f"{lost:,} {NOT_FINITE}"
    if not len(expected):
        return None

    # A graph may return token ids in some columns of a float tensor.
    both = torch.cat([found, expected])
    is_id = ((both == both.round()) & (both >= 0)).all(0) & (expected != 0).any(0)
    # Rounding tips close choices in a few rows, and in more of them at a lower precision.
    tipped = 1 / 16 if precision == torch.float32 else 1 / 3
    # In 16 bits, it also upsets the odd row of a model whose attention scores are large.
    allowed = tipped if makes_choices else 0 if precision == torch.float32 else 1 / 32
    return _ids_differ(found[:, is_id], expected[:, is_id], precision, tipped) or _numbers_differ(
        found[:, ~is_id], expected[:, ~is_id], _TOLERANCES[precision], allowed
    )


def _ids_differ(
    found: Tensor, expected: Tensor, precision: torch.dtype, allowed: float
) -> str | None:
    if not expected.numel():
        return None
    # Padding repeats a row, which must not count many times.
    found, expected = torch.cat([found, expected], 1).unique(dim=0).chunk(2, 1)
    if precision != torch.float32:  # Near-ties are so common that the order means little.
        ordered = expected.sort().values
        places = torch.searchsorted(ordered, found.contiguous()).clamp_max(ordered.shape[1] - 1)
        expected = ordered.gather(1, places)
    wrong = int((found != expected).sum())
    limit = max(2, allowed * found.numel())
    return f"{wrong:,} of {found.numel():,} ids differ" if wrong > limit else None


def _numbers_differ(
    found: Tensor, expected: Tensor, tolerance: float, allowed: float
) -> str | None:
    # Unused rows of the KV cache hold zeros, and would dilute the statistics.
    used = (found != 0).any(1) | (expected != 0).any(1)
    found, expected = found[used], expected[used]
    if not expected.numel():
        return None
    # An error counts against the value's own size plus a typical size, so that values near zero
    # do not dominate. Medians ignore the few huge activations that language models have.
    sizes = expected.abs().where(expected != 0, torch.nan)
    by_row = sizes.nanmedian(1, keepdim=True).values.nan_to_num()
    typical = torch.maximum(by_row, by_row.median()) + torch.finfo(torch.float32).tiny
    errors = ((found - expected).abs() / (expected.abs() + typical)).where(found != expected, 0)
    errors = errors.clamp_max(1)

    row_errors = errors.square().mean(1).sqrt()
    if (wrong := int((row_errors > tolerance).sum())) > allowed * len(errors):
        return f"{wrong:,} of {len(errors):,} rows are off, by up to {row_errors.max():.1%}"
    worst, column = errors.median(0).values.max(0)
    if worst > _COLUMN_FACTOR * tolerance:
        return f"column {int(column)} is off by {worst:.1%}"
    return None
