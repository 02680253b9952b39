/* Arithmetic on LANES floats at once, in the compiler's portable vector types.
   A NaN in `x` comes out, so that the host can find it. Only `greatest_lane` may drop one. */
#ifndef LOGITPACK_VECTOR_H
#define LOGITPACK_VECTOR_H

#include <immintrin.h>
#include <string.h>

#include "kernels.h"

#define INLINE static inline __attribute__((always_inline))
#define APART static __attribute__((noinline)) /* so that a loop has every register to itself */
#define UNROLLED _Pragma("GCC unroll 32") for
#define MASK_VALUE (-1e30f)
#define ROUNDER (0x1.8p23f + 127) /* adding it leaves a biased exponent in the low bits */

typedef float Floats __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t Ints __attribute__((vector_size(LANES * sizeof(int32_t))));
typedef uint32_t Words __attribute__((vector_size(LANES * sizeof(uint32_t))));
typedef uint8_t Bytes __attribute__((vector_size(LANES * sizeof(uint32_t))));

/* What portable vectors cannot say.
   - `load_halves` widens float16, `load_shorts` uint16 and `load_bytes` int8.
   - `look_up_bytes` indexes each run of 16 bytes of a table. An index above 127 gives 0.
   - Where `can_add_pairs`, `add_pairs` adds the products of both bfloat16 halves of each lane. */
#ifdef KERNELS_AVX512
INLINE Floats load_halves(const void *from) {
    return (Floats)_mm512_cvtph_ps(_mm256_loadu_si256(from));
}
INLINE Words load_shorts(const void *from) {
    return (Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
}
INLINE Ints load_bytes(const void *from) {
    return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from));
}
INLINE Words load_table(const void *from) {
    return (Words)_mm512_broadcast_i32x4(_mm_loadu_si128(from));
}
INLINE Words look_up_bytes(Words table, Words indices) {
    return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}
INLINE Floats at_least(Floats x, Floats least) { return _mm512_max_ps(least, x); }
INLINE Floats at_most(Floats x, Floats most) { return _mm512_min_ps(most, x); }
INLINE bool any(Ints mask) { return _mm512_movepi32_mask((__m512i)mask); }
INLINE Ints to_nearest(Floats x) { return (Ints)_mm512_cvtps_epi32(x); }
INLINE bool can_add_pairs(void) { return __builtin_cpu_supports("avx512bf16"); }
INLINE Floats add_pairs(Floats sums, Floats left, Floats right) {
    return (Floats)_mm512_dpbf16_ps((__m512)sums, (__m512bh)left, (__m512bh)right);
}
#else
INLINE Floats load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE Words load_shorts(const void *from) {
    return (Words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}
INLINE Ints load_bytes(const void *from) {
    return (Ints)_mm256_cvtepi8_epi32(_mm_loadu_si64(from));
}
INLINE Words load_table(const void *from) {
    return (Words)_mm256_broadcastsi128_si256(_mm_loadu_si128(from));
}
INLINE Words look_up_bytes(Words table, Words indices) {
    return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}
INLINE Floats at_least(Floats x, Floats least) { return _mm256_max_ps(least, x); }
INLINE Floats at_most(Floats x, Floats most) { return _mm256_min_ps(most, x); }
INLINE bool any(Ints mask) { return _mm256_movemask_ps((__m256)mask); }
INLINE Ints to_nearest(Floats x) { return (Ints)_mm256_cvtps_epi32(x); }
INLINE bool can_add_pairs(void) { return false; }
#define add_pairs(sums, left, right) (sums)
#endif

INLINE void prefetch(const void *from, const int bytes) {
    UNROLLED (int i = 0; i < bytes; i += CACHE_LINE) __builtin_prefetch((const char *)from + i);
}

/* A store to a line that another core has read would otherwise wait for that core. */
INLINE void prefetch_to_write(void *to, const int bytes) {
    UNROLLED (int i = 0; i < bytes; i += CACHE_LINE) __builtin_prefetch((char *)to + i, 1);
}

INLINE Floats all(float value) { return value - (Floats){0}; }
/* Like `all`, for a word that may not be a float. */
INLINE Floats all_bits(const void *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return (Floats)(word + (Words){0});
}
INLINE Floats choose(Ints mask, Floats yes, Floats no) {
    return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

INLINE Floats load(const void *from) {
    Floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void save(void *to, Floats x) { memcpy(to, &x, sizeof x); }

INLINE Floats load_bfloat16(const void *from) { return (Floats)(load_shorts(from) << 16); }

/* These two touch no more than `count` floats. */
INLINE Floats load_some(const float *from, int64_t count, float padding) {
    if (count >= LANES) return load(from);
    Floats x = all(padding);
    for (int lane = 0; lane < count; lane++) x[lane] = from[lane];
    return x;
}

INLINE void save_some(float *to, int64_t count, Floats x) {
    if (count >= LANES)
        save(to, x);
    else
        for (int lane = 0; lane < count; lane++) to[lane] = x[lane];
}

/* Rounds to the nearest bfloat16, and ties to even. */
INLINE void save_bfloat16(uint16_t *to, int64_t count, Floats x) {
    typedef uint16_t Halves __attribute__((vector_size(LANES * sizeof(uint16_t))));
    Words bits = (Words)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
    rounded = (Words)choose(x == x, (Floats)rounded, all(__builtin_nanf("")));
    Halves halves = __builtin_convertvector(rounded >> 16, Halves);
    if (count >= LANES)
        memcpy(to, &halves, sizeof halves);
    else
        memcpy(to, &halves, count * sizeof *to);
}

INLINE Ints lane_numbers(void) {
    Ints numbers;
    UNROLLED (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

INLINE float sum_lanes(Floats x) {
    UNROLLED (int apart = LANES / 2; apart; apart /= 2)
        x += __builtin_shuffle(x, lane_numbers() ^ apart);
    return x[0];
}

INLINE float greatest_lane(Floats x) {
    UNROLLED (int apart = LANES / 2; apart; apart /= 2)
        x = at_least(x, __builtin_shuffle(x, lane_numbers() ^ apart));
    return x[0];
}

/* Lane i gets the sum of the lanes of vectors[i]. It overwrites them. */
INLINE Floats sum_each(Floats vectors[LANES]) {
    Ints even = 2 * lane_numbers();
    UNROLLED (int count = LANES / 2; count; count /= 2)
        UNROLLED (int i = 0; i < count; i++)
            vectors[i] = __builtin_shuffle(vectors[2 * i], vectors[2 * i + 1], even) +
                         __builtin_shuffle(vectors[2 * i], vectors[2 * i + 1], even + 1);
    return vectors[0];
}

INLINE void transpose(Floats vectors[LANES]) {
    Ints even = 2 * lane_numbers();
    UNROLLED (int round = 1; round < LANES; round *= 2) {
        Floats old[LANES];
        UNROLLED (int i = 0; i < LANES; i++) old[i] = vectors[i];
        UNROLLED (int i = 0; i < LANES / 2; i++) {
            vectors[i] = __builtin_shuffle(old[2 * i], old[2 * i + 1], even);
            vectors[LANES / 2 + i] = __builtin_shuffle(old[2 * i], old[2 * i + 1], even + 1);
        }
    }
}

/* 2^n * exp(r) with |r| <= ln(2) / 2, where a Taylor series of degree 7 is good to 1e-8. It gives
   0 below e^-60: no sum of ours notices, and products stay clear of slow subnormal numbers. */
INLINE Floats exponential(Floats x) {
    Ints vanishes = x < -60.0f;
    x = at_most(at_least(x, all(-60.0f)), all(88.0f));
    Floats shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
    Floats r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln(2) in two parts, the first exact */
    Floats series = all(1.0f / 5040);
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLLED (int i = 0; i < 7; i++) series = series * r + terms[i];
    Floats power = (Floats)((Words)shifted << 23);
    return (Floats)(~vanishes & (Ints)(series * power));
}

INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exponential(-x)); }

/* The next three work in place on several vectors, so that their chains of arithmetic overlap. */
enum { MOST_VECTORS = 4 };

/* The highest power's term comes first. */
INLINE void polynomials(const float *terms, const int degree, Floats *x, const int count) {
    Floats sums[MOST_VECTORS];
    UNROLLED (int v = 0; v < count; v++) sums[v] = all(terms[0]);
    /* The empty statement of assembly makes the compiler interleave the vectors. */
    UNROLLED (int i = 1; i <= degree; i++)
        UNROLLED (int v = 0; v < count; v++) {
            sums[v] = sums[v] * x[v] + terms[i];
            if (LANES == 8) __asm__ volatile("" : "+x"(sums[v]));
        }
    UNROLLED (int v = 0; v < count; v++) x[v] = sums[v];
}

/* For |x| <= 126, or -127, which gives 0. The terms are a minimax fit to 2^r for |r| <= 1/2,
   which is good to 1e-8. */
INLINE void powers_of_two(Floats *x, const int count) {
    const float terms[] = {1.53533721e-4f,
                           1.33988773e-3f,
                           9.61843692e-3f,
                           5.55033237e-2f,
                           0.240226477f,
                           0.693147182f,
                           1};
    Floats shifted[MOST_VECTORS];
    UNROLLED (int v = 0; v < count; v++) shifted[v] = x[v] + ROUNDER, x[v] -= shifted[v] - ROUNDER;
    polynomials(terms, 6, x, count);
    UNROLLED (int v = 0; v < count; v++) x[v] *= (Floats)((Words)shifted[v] << 23);
}

/* GELU(x) is max(x, 0) less |x| times the normal distribution's tail beyond |x|. The terms are a
   minimax fit to that tail's logarithm in base 2, with which GELU is good to 2e-8. */
INLINE void gelu(Floats *x, const int count) {
    const float terms[] = {-2.33494598e-6f, 3.37377787e-5f, -1.61293647e-4f,
                           -1.91703992e-4f, 7.12686591e-3f, -5.25336154e-2f,
                           -0.459198296f,   -1.151106f,     -1};
    Floats size[MOST_VECTORS], tail[MOST_VECTORS];
    UNROLLED (int v = 0; v < count; v++)
        tail[v] = size[v] = at_most((Floats)((Ints)x[v] & INT32_MAX), all(8));
    polynomials(terms, 8, tail, count);
    powers_of_two(tail, count);
    UNROLLED (int v = 0; v < count; v++)
        x[v] = at_least(x[v], all(0)) - (Floats)((Ints)(size[v] * tail[v]) & (size[v] != 8));
}

/* GELU is not among these, since `gelu` takes several vectors at once. */
INLINE Floats activate(Activation activation, Clamp clamp, Floats x) {
    switch (activation) {
    case GELU_TANH: return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    case RELU: return at_least(x, all(0));
    case SILU: return x * sigmoid(x);
    case SIGMOID: return sigmoid(x);
    case CLAMPED_GATE: x = at_most(x, all(clamp.limit)); return x * sigmoid(x * clamp.alpha);
    case CLAMPED_UP: return at_most(at_least(x, all(-clamp.limit)), all(clamp.limit)) + 1;
    default: return x;
    }
}

#endif
