"""The shapes that forwards have: the default buckets, and those that a user asks for."""

from collections.abc import Iterator, Sequence
from typing import Any

from logitpack.arguments import integer
from logitpack.backends.hardware import Capabilities
from logitpack.backends.interface import Bucket
from logitpack.errors import InputError
from logitpack.layers.architecture import Architecture
from logitpack.layers.sharding import TILE

# Every slot attends to its whole pack and to all cache rows read, masked or not, so narrow packs
# waste less. But below this size, the head's rows are mostly padding.
PACK = 512
DECODE_SEQUENCES = 32  # in a compiled step
# An encoder attends only within segments, so a wide pack wastes nothing and saves launches.
ENCODER_PACK = 2048


def default_buckets(
    can: Capabilities, on_cpu: bool, max_length: int, packs: Sequence[int]
) -> tuple[Bucket, ...]:
    """`packs` are ascending sizes for a back end that compiles. Only the last reads many keys."""
    if not can.compiles:
        return (Bucket(1024 if on_cpu else 4096, max_length),)
    if can.copies_kv_cache:
        return (Bucket(packs[0], max_length),)
    rows = [1024, 2048, *_ladder(8192, 2, max_length)]
    shapes = [(packs[0], rows[0]), *((packs[-1], each) for each in rows)]
    return tuple(sorted({Bucket(tokens, min(keys, max_length)) for tokens, keys in shapes}))


def extra_buckets(
    can: Capabilities, architecture: Architecture, defaults: Sequence[Bucket]
) -> tuple[Bucket, ...]:
    """Smaller shapes, for which the first score does not wait.

    With an encoder, most attention goes to its input, so they would not repay their compilation.
    """
    if not can.compiles or can.copies_kv_cache or architecture.encoder:
        return ()
    tokens, most = defaults[-1]
    between = [Bucket(tokens, rows) for rows in (256, 4096) if rows < most]
    # A step of an agent adds a few dozen tokens to its history.
    narrow = [Bucket(tokens // 4, rows) for rows in _ladder(1024, 4, most)]
    return tuple(each for each in (*narrow, *between) if each not in defaults)


def decode_buckets(
    can: Capabilities, on_cpu: bool, architecture: Architecture, max_length: int, rows: int
) -> tuple[Bucket, ...]:
    """The last reads all of the KV cache's `rows`."""
    if not can.compiles:
        return (Bucket(64 if on_cpu else 256, rows),)
    # A decode step is bound by reading weights and cache, so a small one must read less.
    sizes = [rows] if can.copies_kv_cache else _ladder(16384, 2, rows)
    buckets = [Bucket(DECODE_SEQUENCES, each) for each in sizes]
    if not can.copies_kv_cache and rows > 2048:
        buckets.append(Bucket(8, 2048))
    if architecture.mixture:  # One token reads only its own experts.
        enough = min(each.cache_rows for each in buckets if each.cache_rows >= max_length)
        buckets += [Bucket(1, keys) for _, keys in buckets if keys <= enough]
    return tuple(sorted(buckets))


def given_buckets(asked: Any, max_length: int) -> tuple[Bucket, ...]:
    buckets = set()
    for tokens, rows in _given_pairs(asked):
        rows = max_length if rows is None else integer("a bucket's cache rows", rows, 0)
        buckets.add(Bucket(tokens, min(rows, max_length)))
    if all(bucket.cache_rows < max_length - 1 for bucket in buckets):
        buckets.add(Bucket(max(buckets).tokens, max_length))  # Long sequences need one.
    return tuple(sorted(buckets))


def encoder_buckets(
    can: Capabilities, on_cpu: bool, max_length: int, pack: int
) -> tuple[tuple[Bucket, ...], tuple[Bucket, ...]]:
    """Those of one segment, which hold any request, and the wider extra ones for long jobs."""
    if not can.compiles:
        size = 1024 if on_cpu else 8192
        return _single_segments([size, max(size, max_length)]), ()
    sizes = _ladder(PACK, 2, max(PACK, max_length + -max_length % TILE))
    extra = [Bucket(pack, each) for each in (128, 256, 512, 1024) if pack % each == 0]
    return _single_segments(sizes), tuple(each for each in extra if each.segment < pack)


def given_encoder_buckets(asked: Any, max_length: int) -> tuple[Bucket, ...]:
    buckets = set()
    for tokens, segment in _given_pairs(asked):
        segment = tokens if segment is None else integer("a bucket's segment", segment, 1)
        if tokens % segment:
            raise InputError(
                f"an encoder's bucket is a size and the length of its segments, but {segment} does "
                f"not divide {tokens}; give the size alone, or a length that divides it"
            )
        buckets.add(Bucket(tokens, segment))
    if all(bucket.segment < max_length for bucket in buckets):
        buckets.add(Bucket(max_length, max_length))  # A request is never split.
    return tuple(sorted(buckets))


def _single_segments(sizes: Sequence[int]) -> tuple[Bucket, ...]:
    return tuple(Bucket(size, size) for size in sorted(set(sizes)))


def _given_pairs(asked: Any) -> Iterator[tuple[int, Any]]:
    """Each bucket's size, and its second number or None."""
    if not isinstance(asked, list | tuple) or not asked:
        raise InputError(f"buckets must list sizes or (tokens, cache rows) pairs, not {asked!r}")
    for each in asked:
        is_pair = isinstance(each, list | tuple) and len(each) == 2
        tokens, second = each if is_pair else (each, None)
        yield integer("a bucket's size", tokens, 1, 2**16), second


def _ladder(first: int, factor: int, last: int) -> list[int]:
    """Sizes that grow by `factor` up to `last`. One within an eighth of `last` is left out."""
    sizes = []
    while 9 * first < 8 * last:
        sizes.append(first)
        first *= factor
    return [*sizes, last]
