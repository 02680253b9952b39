/* Turns a matrix's stored weights into floats, a vector at a time. */
#ifndef LOGITPACK_MATRIX_H
#define LOGITPACK_MATRIX_H

#include "vector.h"

/* Runs `statement` with `known` as a constant, so that each storage gets its own code. */
#define FOR_STORAGE(storage, statement)                                                            \
    UNROLLED (Storage known = 0; known < STORAGE_COUNT; known++)                                   \
        if (known == (storage)) statement

typedef struct {
    Floats low, high; /* the 16 levels of a 4-bit code; `high` is for vectors of 8 */
    Floats least;     /* the first level, in every lane */
} Levels;

INLINE Levels levels_of(Storage storage, const Matrix *matrix) {
    if (storage < INT4) return (Levels){0};
    const float *levels = matrix->levels;
    return (Levels){load(levels), load(levels + 16 - LANES), all(levels[0])};
}

INLINE const uint8_t *strip_at(const Matrix *matrix, int64_t column) {
    return matrix->codes + column / STRIP * matrix->steps * STEP_BYTES;
}

/* The scales of the first group, from `column` on. Offsets lie STRIP further. */
INLINE const float *scales_at(const Matrix *matrix, int64_t column) {
    return matrix->scales + column / STRIP * matrix->groups * matrix->terms * STRIP +
           column % STRIP;
}

/* `bytes` are sign-extended. A normal number only needs its exponent's bias changed. */
INLINE Floats from_e4m3(Ints bytes) {
    Ints size = bytes & 0x7f;
    Floats subnormal = __builtin_convertvector(size, Floats) * 0x1p-9f;
    Floats value = choose(size < 8, subnormal, (Floats)((size << 20) + (120 << 23)));
    return (Floats)((Ints)value | (bytes & INT32_MIN));
}

/* The levels of one input of a step, for LANES outputs from `lane` on. */
INLINE Floats unpack(const Storage storage, const uint8_t *step, const int input, int64_t lane,
                     const Levels *levels) {
    if (storage == FLOAT16) return load_halves(step + 2 * (input * STRIP + lane));
    if (storage == INT8 || storage == FLOAT8) {
        Ints bytes = load_bytes(step + input * STRIP + lane);
        return storage == INT8 ? __builtin_convertvector(bytes, Floats) : from_e4m3(bytes);
    }
    Words words;
    memcpy(&words, step + 4 * lane, sizeof words);
    if (storage == FLOAT32) return (Floats)words;
    if (storage == BFLOAT16) return (Floats)(input ? words & 0xffff0000 : words << 16);
    Ints codes = (Ints)(words >> 4 * input); /* a shuffle ignores the higher bits */
    if (LANES == 16) return __builtin_shuffle(levels->low, codes);
    if (storage == TABLE4) return __builtin_shuffle(levels->low, levels->high, codes);
    return __builtin_convertvector(codes & 15, Floats) + levels->least;
}

/* Writes the weights of inputs `first` to `end`, for LANES outputs from `column` on, to every
   `stride`th vector of `to`. It starts at a step, and finishes the step in which it ends. */
INLINE void widen(const Storage storage, const Matrix *matrix, int64_t column, int64_t first,
                  int64_t end, Floats *to, const int stride) {
    const int inputs = inputs_per_step(storage);
    const uint8_t *step = strip_at(matrix, column) + first / inputs * STEP_BYTES;
    Levels levels = levels_of(storage, matrix);
    for (int64_t k = first; k < end;) {
        Floats scale = {0}, offset = {0};
        int64_t stop = end;
        if (storage >= INT8) {
            int64_t group = k / matrix->group_size;
            const float *terms = scales_at(matrix, column) + group * matrix->terms * STRIP;
            scale = load(terms), offset = matrix->terms == 2 ? load(terms + STRIP) : offset;
            stop = smaller(end, (group + 1) * matrix->group_size);
        }
        for (; k < stop; k += inputs, step += STEP_BYTES)
            UNROLLED (int input = 0; input < inputs; input++, to += stride) {
                Floats level = unpack(storage, step, input, column % STRIP, &levels);
                *to = storage >= INT8 ? level * scale + offset : level;
            }
    }
}

#endif
