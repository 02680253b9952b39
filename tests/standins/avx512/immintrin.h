/* Takes the place of the compiler's header, so that the AVX-512 kernels run on AVX2. GCC splits
   their portable vectors itself. The few intrinsics that they use are made here from SIMDe's. */
#pragma once
#include_next <immintrin.h>
#include <simde/x86/avx512/setzero.h> /* insert.h needs it first */

#include <simde/x86/avx512/and.h>
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/cast.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/insert.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/min.h>
#include <simde/x86/avx512/mov_mask.h>
#include <simde/x86/avx512/set1.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/avx512/slli.h>
#include <simde/x86/f16c.h>

static inline simde__m512i emulated_join(simde__m256i low, simde__m256i high) {
    return simde_mm512_inserti64x4(simde_mm512_castsi256_si512(low), high, 1);
}

static inline simde__m512i emulated_cvtph_ps(simde__m256i x) {
    return emulated_join((simde__m256i)simde_mm256_cvtph_ps(simde_mm256_extracti128_si256(x, 0)),
                         (simde__m256i)simde_mm256_cvtph_ps(simde_mm256_extracti128_si256(x, 1)));
}

static inline simde__m512i emulated_cvtepi8_epi32(simde__m128i x) {
    return emulated_join(simde_mm256_cvtepi8_epi32(x),
                         simde_mm256_cvtepi8_epi32(simde_mm_unpackhi_epi64(x, x)));
}

/* The instruction adds the product of the high halves, and then that of the low ones. */
static inline simde__m512 emulated_dpbf16_ps(simde__m512 sums, simde__m512i a, simde__m512i b) {
    simde__m512i high = simde_mm512_set1_epi32(-65536);
    sums = simde_mm512_fmadd_ps((simde__m512)simde_mm512_and_si512(a, high),
                                (simde__m512)simde_mm512_and_si512(b, high), sums);
    return simde_mm512_fmadd_ps((simde__m512)simde_mm512_slli_epi32(a, 16),
                                (simde__m512)simde_mm512_slli_epi32(b, 16), sums);
}

static inline simde__m256i emulated_half(simde__m512i x, int half) {
    simde__m256i halves[2];
    __builtin_memcpy(halves, &x, sizeof x);
    return halves[half];
}

static inline simde__m512i emulated_cvtepu16_epi32(simde__m256i x) {
    return emulated_join(simde_mm256_cvtepu16_epi32(simde_mm256_extracti128_si256(x, 0)),
                         simde_mm256_cvtepu16_epi32(simde_mm256_extracti128_si256(x, 1)));
}

static inline simde__m512i emulated_cvtps_epi32(simde__m512i x) {
    return emulated_join(simde_mm256_cvtps_epi32((simde__m256)emulated_half(x, 0)),
                         simde_mm256_cvtps_epi32((simde__m256)emulated_half(x, 1)));
}

__attribute__((noinline, unused)) static simde__m512i
emulated_dpbusd_epi32(simde__m512i sums, simde__m512i left, simde__m512i right) {
    simde__m512i_private to = simde__m512i_to_private(sums), a = simde__m512i_to_private(left),
                         b = simde__m512i_to_private(right);
    for (int i = 0; i < 64; i++) to.u32[i / 4] += a.u8[i] * b.i8[i];
    return simde__m512i_from_private(to);
}

#define _mm512_cvtepu16_epi32 emulated_cvtepu16_epi32
#define _mm512_cvtps_epi32(x) emulated_cvtps_epi32((simde__m512i)x)
#define _mm512_broadcast_i32x4 simde_mm512_broadcast_i32x4
#define _mm512_shuffle_epi8 simde_mm512_shuffle_epi8
#define _mm512_movepi32_mask simde_mm512_movepi32_mask
#define _mm512_dpbusd_epi32 emulated_dpbusd_epi32
#define _mm512_max_ps simde_mm512_max_ps
#define _mm512_min_ps simde_mm512_min_ps
#define _mm512_cvtph_ps emulated_cvtph_ps
#define _mm512_cvtepi8_epi32 emulated_cvtepi8_epi32
#define _mm512_dpbf16_ps(sums, a, b) emulated_dpbf16_ps(sums, (simde__m512i)a, (simde__m512i)b)
#define __builtin_cpu_supports(feature) 1
