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

/* A lane gets a byte for each input of a quad. */
INLINE Words load_codes(const int bits, const uint8_t *steps, const int quad) {
    if (bits == 8) return (Words)load(steps + quad * STEP_BYTES);
    const int low = bits >= 4 ? 4 : 2;
    Words codes = load_field(steps, low, quad, 0);
    return bits > low ? codes | load_field(steps + low * STEP_BYTES, bits - low, quad, low) : codes;
}

INLINE void load_quads(const Matrix *matrix, const int bits, const bool has_table,
                       const bool is_signed, const uint8_t *steps,
                       Words quads[QUADS][STRIP_VECTORS]) {
    prefetch(steps + PREFETCH_BYTES, bits * STEP_BYTES);
    UNROLLED (int quad = 0; quad < QUADS; quad++)
        UNROLLED (int v = 0; v < STRIP_VECTORS; v++) {
            Words bytes = load_codes(bits, steps + v * sizeof(Words), quad);
            if (has_table) bytes = look_up_bytes(load_table(matrix->table), bytes);
            quads[quad][v] = is_signed ? (Words)((Bytes)bytes - (uint8_t)matrix->zero) : bytes;
        }
}

/* An INTEGER's bytes are its levels if `is_signed`, and else those plus `zero`. Others' are codes.
 */
INLINE void load_chunk(const Matrix *matrix, const Storage storage, const uint8_t *steps,
                       const bool is_signed, Words quads[QUADS][STRIP_VECTORS]) {
    if (storage != INTEGER) {
        load_quads(matrix, storage == FLOAT8 ? 8 : 4, false, false, steps, quads);
        return;
    }
    switch (matrix->levels ? 0 : matrix->bits) {
    case 0: load_quads(matrix, 4, true, is_signed, steps, quads); break;
    case 2: load_quads(matrix, 2, false, is_signed, steps, quads); break;
    case 3: load_quads(matrix, 3, false, is_signed, steps, quads); break;
    case 4: load_quads(matrix, 4, false, is_signed, steps, quads); break;
    case 5: load_quads(matrix, 5, false, is_signed, steps, quads); break;
    case 6: load_quads(matrix, 6, false, is_signed, steps, quads); break;
    default: load_quads(matrix, 8, false, is_signed, steps, quads);
    }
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
    Ints top = (Ints)(input == 0   ? quad << 24
                      : input == 3 ? quad & 0xff000000
                                   : look_up_bytes(quad, to_top));
    if (storage == INTEGER) return __builtin_convertvector(top, Floats);
    /* A normal E4M3 number only needs its exponent's bias changed. */
    Ints size = top & INT32_MAX;
    Floats subnormal = __builtin_convertvector(size, Floats) * 0x1p-33f;
    Floats value = choose(size < 8 << 24, subnormal, (Floats)((size >> 4) + (120 << 23)));
    return (Floats)((Ints)value | (top & INT32_MIN));
}

INLINE float level_unit(Storage storage) { return storage == INTEGER ? 0x1p-24f : 1; }

/* Those of input `k` in the strip at `column`: the scales if `term` is 0, or else the offsets. */
INLINE void load_scales(const Matrix *matrix, uint64_t column, uint64_t k, const int term,
                        Floats scales[STRIP_VECTORS]) {
    uint64_t strip = column / STRIP, group = k >> matrix->group_shift;
    uint64_t at = ((strip * matrix->groups + group) * matrix->terms + term) * STRIP;
    const uint8_t *from = (const uint8_t *)matrix->scales + (4 * at >> matrix->scale_type);
    __builtin_prefetch(from + PREFETCH_BYTES / 4);
    if (matrix->scale_type == FLOAT32_SCALES) {
        __builtin_prefetch(from + PREFETCH_BYTES / 4 + CACHE_LINE);
        UNROLLED (int v = 0; v < STRIP_VECTORS; v++) scales[v] = load(from + 4 * v * LANES);
    } else if (matrix->scale_type == FLOAT16_SCALES) {
        UNROLLED (int v = 0; v < STRIP_VECTORS; v++) scales[v] = load_halves(from + 2 * v * LANES);
    } else {
        at = ((strip * matrix->blocks + k / SCALE_BLOCK) * matrix->terms + term) * STRIP;
        const uint16_t *units = matrix->block_scales + at;
        __builtin_prefetch(units + 8 * STRIP);
        UNROLLED (int v = 0; v < STRIP_VECTORS; v++)
            scales[v] = __builtin_convertvector(load_bytes(from + v * LANES), Floats) *
                        load_halves(units + v * LANES);
    }
}

/* Whether the two halves of a chunk are in different groups. */
INLINE bool splits_chunks(const Matrix *matrix) { return 1 << matrix->group_shift < CHUNK; }

#endif
