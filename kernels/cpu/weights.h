/* Reading a matrix's stored weights, for LANES outputs at a time. kernels.h gives the layouts. */
#ifndef LOGITPACK_WEIGHTS_H
#define LOGITPACK_WEIGHTS_H

#include "vector.h"

/* Runs `statement` with `known` as a constant, so that each storage gets its own code. */
#define FOR_STORAGE(storage, first, end, statement)                                                \
    UNROLLED (Storage known = first; known < end; known++)                                         \
        if (known == (storage)) statement

enum { PREFETCH_BYTES = 8192 }; /* how far ahead a stream of weights is asked for */

INLINE const uint8_t *strip_at(const Matrix *matrix, int64_t column) {
    return matrix->codes + column / STRIP * matrix->steps * STEP_BYTES;
}

/* ---- Floating-point weights ---- */

INLINE int inputs_per_step(Storage storage) { return storage == FLOAT32 ? 1 : 2; }

/* Where the outputs from `lane` on start within a step. */
INLINE int64_t lane_bytes(Storage storage, int64_t lane) {
    return lane * (storage == FLOAT16 ? 2 : 4);
}

INLINE Floats load_weights(const Storage storage, const uint8_t *step, const int input) {
    if (storage == FLOAT16) return load_halves(step + 2 * STRIP * input);
    Words words = (Words)load(step);
    if (storage == FLOAT32) return (Floats)words;
    return (Floats)(input ? words & 0xffff0000 : words << 16);
}

/* ---- Quantised weights ---- */

/* One quad's `width` bits of each code, moved to bit `place` of their bytes. */
INLINE Words load_field(const uint8_t *steps, const int width, const int quad, const int place) {
    const int shift = quad * width % 8 - place;
    Words words = (Words)load(steps + quad * width / 8 * STEP_BYTES);
    words = shift < 0 ? words << -shift : words >> shift;
    return words & 0x01010101u * ((1 << width) - 1) << place;
}

/* A lane gets a byte for each input of a quad: an INTEGER's level, or else the code. */
INLINE Words load_quad(const Matrix *matrix, const Storage storage, const int bits,
                       const uint8_t *steps, const int quad) {
    if (bits == 8) return (Words)load(steps + quad * STEP_BYTES);
    const int low = bits >= 4 ? 4 : 2;
    Words codes = load_field(steps, low, quad, 0);
    if (bits > low) codes |= load_field(steps + low * STEP_BYTES, bits - low, quad, low);
    if (storage != INTEGER) return codes;
    if (bits <= 4) return look_up_bytes(load_table(matrix->byte_levels), codes);
    return (Words)((Bytes)codes + (uint8_t)matrix->byte_levels[0]);
}

INLINE void load_chunk(const Matrix *matrix, const Storage storage, const uint8_t *steps,
                       Words quads[QUADS][STRIP_VECTORS]) {
#define LOAD(bits)                                                                                 \
    prefetch(steps + PREFETCH_BYTES, bits * STEP_BYTES);                                           \
    UNROLLED (int quad = 0; quad < QUADS; quad++)                                                  \
        UNROLLED (int v = 0; v < STRIP_VECTORS; v++)                                               \
            quads[quad][v] = load_quad(matrix, storage, bits, steps + v * sizeof(Words), quad);    \
    break
    switch (storage == FLOAT8 ? 8 : storage == TABLE4 ? 4 : matrix->bits) {
    case 2: LOAD(2);
    case 3: LOAD(3);
    case 4: LOAD(4);
    case 5: LOAD(5);
    case 6: LOAD(6);
    default: LOAD(8);
    }
#undef LOAD
}

/* The level of one input of a quad, divided by `level_unit`. */
INLINE Floats level_of(const Matrix *matrix, const Storage storage, Words quad, const int input) {
    if (storage == TABLE4) {
        Ints codes = (Ints)(quad >> 8 * input); /* a shuffle ignores the higher bits */
        if (LANES == 16) return __builtin_shuffle(load(matrix->levels), codes);
        return __builtin_shuffle(load(matrix->levels), load(matrix->levels + 16 - LANES), codes);
    }
    Words to_top = (Words)(lane_numbers() % 4 * 4 + input) << 24 | 0x808080;
    /* The ends need no shuffle, and so leave its ports to the others. */
    Ints top = (Ints)(input == 0 ? quad << 24 : input == 3 ? quad & 0xff000000 : look_up_bytes(quad, to_top));
    if (storage == INTEGER) return __builtin_convertvector(top, Floats);
    /* A normal E4M3 number only needs its exponent's bias changed. */
    Ints size = top & INT32_MAX;
    Floats subnormal = __builtin_convertvector(size, Floats) * 0x1p-33f;
    Floats value = choose(size < 8 << 24, subnormal, (Floats)((size >> 4) + (120 << 23)));
    return (Floats)((Ints)value | (top & INT32_MIN));
}

INLINE float level_unit(Storage storage) { return storage == INTEGER ? 0x1p-24f : 1; }

/* For input `k` of the outputs from `column` on: the scales if `term` is 0, or else the offsets. */
INLINE Floats load_scales(const Matrix *matrix, uint64_t column, uint64_t k, const int term) {
    uint64_t strip = column / STRIP, lane = column % STRIP, group = k >> matrix->group_shift;
    uint64_t at = ((strip * matrix->groups + group) * matrix->terms + term) * STRIP + lane;
    const uint8_t *from = (const uint8_t *)matrix->scales + (4 * at >> matrix->scale_type);
    __builtin_prefetch(from + PREFETCH_BYTES / 4);
    if (matrix->scale_type == FLOAT32_SCALES) return load(from);
    if (matrix->scale_type == FLOAT16_SCALES) return load_halves(from);
    at = ((strip * matrix->blocks + k / SCALE_BLOCK) * matrix->terms + term) * STRIP + lane;
    __builtin_prefetch(matrix->block_scales + at + 4 * STRIP);
    return __builtin_convertvector(load_bytes(from), Floats) *
           load_halves(matrix->block_scales + at);
}

/* Whether the two halves of a chunk are in different groups. */
INLINE bool splits_chunks(const Matrix *matrix) { return 1 << matrix->group_shift < CHUNK; }

#endif
