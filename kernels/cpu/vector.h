/* Arithmetic on LANES floats at once, in the compiler's portable vector types.
   A NaN that goes into any of these functions comes out, so that the host can find it. */
#ifndef LOGITPACK_VECTOR_H
#define LOGITPACK_VECTOR_H

#include <string.h>

#include "kernels.h"

#define INLINE static inline __attribute__((always_inline))
#define APART static __attribute__((noinline)) /* so that a loop has every register to itself */
#define UNROLLED _Pragma("GCC unroll 16") for
#define MASK_VALUE (-1e30f)

typedef float Floats __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t Ints __attribute__((vector_size(LANES * sizeof(int32_t))));

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t pieces(int64_t count, int64_t size) { return (count + size - 1) / size; }

INLINE Floats all(float value) { return value - (Floats){0}; }
INLINE Floats choose(Ints mask, Floats yes, Floats no) {
    return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}
INLINE Floats at_least(Floats x, Floats least) { return choose(x < least, least, x); }

INLINE Floats load(const float *from) {
    Floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

/* These two touch no more than `count` floats. */
INLINE Floats load_some(const float *from, int64_t count, float padding) {
    if (count >= LANES) return load(from);
    Floats x = all(padding);
    for (int lane = 0; lane < count; lane++) x[lane] = from[lane];
    return x;
}

INLINE void save_some(float *to, int64_t count, Floats x) {
    if (count >= LANES)
        memcpy(to, &x, sizeof x);
    else
        for (int lane = 0; lane < count; lane++) to[lane] = x[lane];
}

INLINE float sum_lanes(Floats x) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += x[lane];
    return sum;
}

/* 2^n * exp(r) with |r| <= ln(2) / 2, where a Taylor series of degree 7 is good to 1e-8. It gives
   0 below e^-60: no sum of ours notices, and products stay clear of slow subnormal numbers. */
INLINE Floats exponential(Floats x) {
    const float rounder = 0x1.8p23f; /* adding it leaves the nearest integer in the low bits */
    Ints vanishes = x < -60.0f;
    x = choose(x > 88.0f, all(88.0f), choose(vanishes, all(0), x));
    Floats shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    Floats r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln(2) in two parts, the first exact */
    Floats series = all(1.0f / 5040);
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLLED (int i = 0; i < 7; i++) series = series * r + terms[i];
    Floats power = (Floats)((((Ints)shifted + 127) & 255) << 23);
    return choose(vanishes, all(0), series * power);
}

INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exponential(-x)); }

/* The normal distribution function, by Abramowitz and Stegun's 7.1.26: good to 1e-7. */
INLINE Floats normal_below(Floats x) {
    Floats z = choose(x < 0, -x, x) * 0.70710678f, t = 1.0f / (1.0f + 0.3275911f * z);
    Floats series = all(1.061405429f);
    const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f, 0};
    UNROLLED (int i = 0; i < 5; i++) series = series * t + terms[i];
    Floats tail = 0.5f * series * exponential(-z * z);
    return choose(x < 0, tail, 1.0f - tail);
}

INLINE Floats activate(Activation activation, Floats x) {
    switch (activation) {
    case GELU: return x * normal_below(x);
    case GELU_TANH: return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    case RELU: return at_least(x, all(0));
    case SILU: return x * sigmoid(x);
    default: return x;
    }
}

/* One head of one token, pairing entry i with entry i + dims / 2. */
INLINE void rotate(const Heads *heads, int64_t token, int64_t head, float *restrict to) {
    const float *x = heads->x + (token * heads->heads + head) * heads->head_dim;
    for (int64_t i = 0, half = heads->dims / 2; i < half; i++) {
        const float *cos = heads->angles + token * heads->dims, *sin = cos + half;
        to[i] = x[i] * cos[i] - x[half + i] * sin[i];
        to[half + i] = x[half + i] * cos[i] + x[i] * sin[i];
    }
    for (int64_t i = heads->dims; i < heads->head_dim; i++) to[i] = x[i];
}

#endif
