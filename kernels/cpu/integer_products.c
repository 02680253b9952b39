/* Products of integer weights, with instructions that multiply four bytes in each lane.

   Inputs go in fixed point, as three bytes each. That keeps log-probabilities as exact as float32
   does, and takes 3 multiplications where floats take 4. With two bytes, one token in fifty is off
   by over 1e-3, so that serves only where inputs may be rounded. */
#include <float.h>

#include "products.h"

enum { CHUNK_VECTORS = CHUNK / LANES };

void to_fixed_point(const float *x, int64_t depth, bool is_rounded, FixedChunk *to,
                    int64_t stride) {
    typedef uint8_t Narrow __attribute__((vector_size(LANES)));
    for (int64_t k = 0; k < depth; k += CHUNK, to += stride) {
        Floats inputs[CHUNK_VECTORS], sizes = {0}, halves[2] = {0};
        UNROLLED (int v = 0; v < CHUNK_VECTORS; v++) {
            inputs[v] = load_some(x + k + v * LANES, depth - k - v * LANES, 0);
            sizes += (Floats)((Ints)inputs[v] & INT32_MAX);
        }
        /* The sizes add up to a little under 2^23, so no sum of their products with levels
           overflows. A NaN or an infinity goes into the scale, and from there into every result. */
        to->scale = sum_lanes(sizes) * 0x1.02p-23f + FLT_MIN;
        float inverse = 1 / to->scale;
        UNROLLED (int v = 0; v < CHUNK_VECTORS; v++) {
            Words fixed = (Words)to_nearest(inputs[v] * inverse);
            if (is_rounded) fixed = (fixed + 128) & ~255u;
            halves[2 * v / CHUNK_VECTORS] += __builtin_convertvector((Ints)fixed, Floats);
            fixed = (fixed + 0x808080) ^ 0x808080; /* each byte is now signed */
            UNROLLED (int byte = 0; byte < 3; byte++) {
                Narrow bytes = __builtin_convertvector(fixed >> 8 * byte, Narrow);
                memcpy(to->bytes[byte] + v * LANES, &bytes, sizeof bytes);
            }
        }
        UNROLLED (int half = 0; half < 2; half++)
            to->half_sums[half] = (uint32_t)to_nearest(all(sum_lanes(halves[half])))[0];
        to->sum = to->half_sums[0] + to->half_sums[1];
    }
}

typedef struct {
    Floats scales[2][STRIP_VECTORS], offsets[2][STRIP_VECTORS]; /* for each group of a chunk */
    uint32_t zero;
} Terms;

INLINE void load_terms(const int groups, const bool has_offsets, const Matrix *matrix,
                       int64_t column, int64_t k, Terms *terms) {
    terms->zero = matrix->zero;
    UNROLLED (int group = 0; group < groups; group++) {
        load_scales(matrix, column, k + group * CHUNK / 2, 0, terms->scales[group]);
        if (has_offsets)
            load_scales(matrix, column, k + group * CHUNK / 2, 1, terms->offsets[group]);
    }
}

/* `total` is the sum of a group's bytes times the inputs' integers. */
INLINE Floats scaled(const int groups, const bool has_offsets, const Terms *terms, const int group,
                     const int v, const FixedChunk *x, Words total) {
    uint32_t sum = groups == 1 ? x->sum : x->half_sums[group];
    Floats levels = __builtin_convertvector((Ints)(total - sum * terms->zero), Floats);
    Floats result = levels * terms->scales[group][v];
    return has_offsets ? result + terms->offsets[group][v] * (float)(int32_t)sum : result;
}

#ifdef KERNELS_AVX512
/* A chunk of a strip is unpacked once, and stays in registers while all the rows go past it. */

bool multiplies_integers(const Matrix *matrix, int64_t rows) {
    (void)rows;
    return matrix->storage == INTEGER && __builtin_cpu_supports("avx512vnni");
}

/* Adds the products of `count` quads from `first` on, with one byte of each input. */
INLINE void add_bytes(const int first, const int count, const int byte, const int rows,
                      Words quads[QUADS][STRIP_VECTORS], const FixedChunk *x,
                      Words totals[][STRIP_VECTORS]) {
    UNROLLED (int quad = first; quad < first + count; quad++)
        UNROLLED (int r = 0; r < rows; r++) {
            __m512i inputs = (__m512i)all_bits(x[r].bytes[byte] + 4 * quad);
            UNROLLED (int v = 0; v < STRIP_VECTORS; v++)
                totals[r][v] = (Words)_mm512_dpbusd_epi32((__m512i)totals[r][v],
                                                          (__m512i)quads[quad][v], inputs);
        }
}

INLINE void add_rows(const int groups, const bool has_offsets, const bool is_rounded,
                     const int rows, Words quads[QUADS][STRIP_VECTORS], const Terms *terms,
                     const FixedChunk *x, Floats sums[][STRIP_VECTORS]) {
    const int count = QUADS / groups;
    UNROLLED (int group = 0; group < groups; group++) {
        Words totals[TILE_ROWS][STRIP_VECTORS] = {0};
        UNROLLED (int byte = 2; byte >= 0; byte--) {
            /* One row has sums for each byte, so that its additions do not wait for each other. */
            Words own[1][STRIP_VECTORS] = {0};
            UNROLLED (int r = 0; r < rows; r++)
                UNROLLED (int v = 0; v < STRIP_VECTORS; v++) totals[r][v] <<= 8;
            if (byte > 0 || !is_rounded)
                add_bytes(group * count, count, byte, rows, quads, x, rows == 1 ? own : totals);
            UNROLLED (int v = 0; v < STRIP_VECTORS; v++) totals[0][v] += own[0][v];
        }
        UNROLLED (int r = 0; r < rows; r++)
            UNROLLED (int v = 0; v < STRIP_VECTORS; v++)
                sums[r][v] +=
                    scaled(groups, has_offsets, terms, group, v, x + r, totals[r][v]) * x[r].scale;
    }
}

INLINE void add_chunks(const int groups, const bool has_offsets, const bool is_rounded,
                       const Matrix *matrix, int64_t column, const FixedChunk *x, int64_t rows,
                       Floats sums[][STRIP_VECTORS]) {
    const uint8_t *steps = strip_at(matrix, column);
    for (int64_t k = 0; k < matrix->depth;
         k += CHUNK, steps += matrix->bits * STEP_BYTES, x += rows) {
        Words quads[QUADS][STRIP_VECTORS];
        Terms terms;
        load_chunk(matrix, INTEGER, steps, false, quads);
        load_terms(groups, has_offsets, matrix, column, k, &terms);
        int64_t r = 0;
        for (; groups == 1 && r + TILE_ROWS <= rows; r += TILE_ROWS) /* two would lack registers */
            add_rows(groups, has_offsets, is_rounded, TILE_ROWS, quads, &terms, x + r, sums + r);
        for (; r < rows; r++)
            add_rows(groups, has_offsets, is_rounded, 1, quads, &terms, x + r, sums + r);
    }
}

INLINE void add_strip(const int groups, const bool has_offsets, const Matrix *matrix,
                      int64_t column, const FixedChunk *x, int64_t rows,
                      Floats sums[][STRIP_VECTORS]) {
    if (matrix->rounds_inputs)
        add_chunks(groups, has_offsets, true, matrix, column, x, rows, sums);
    else
        add_chunks(groups, has_offsets, false, matrix, column, x, rows, sums);
}

#else
/* AVX2 first sums in 16 bits, which the products of longer codes would overflow. It needs two
   instructions for each product, so this only saves widening the weights for a few rows. */

bool multiplies_integers(const Matrix *matrix, int64_t rows) {
    bool is_short = matrix->storage == INTEGER && !matrix->levels && matrix->bits <= 6;
    return is_short && rows <= TILE_ROWS;
}

/* The sums of `count` quads from `first` on, for two vectors. */
INLINE void sum_quads(const int bits, const int first, const int count, const uint8_t *steps,
                      const FixedChunk *x, Words totals[2]) {
    const int room = bits <= 4 ? QUADS : bits == 5 ? 4 : 2, run = room < count ? room : count;
    UNROLLED (int start = first; start < first + count; start += run) {
        __m256i halves[3][2] = {0};
        UNROLLED (int quad = start; quad < start + run; quad++) {
            __m256i codes[2];
            UNROLLED (int v = 0; v < 2; v++)
                codes[v] = (__m256i)load_codes(bits, steps + v * sizeof(Words), quad);
            UNROLLED (int byte = 0; byte < 3; byte++) {
                __m256i inputs = (__m256i)all_bits(x->bytes[byte] + 4 * quad);
                UNROLLED (int v = 0; v < 2; v++) {
                    __m256i sum =
                        _mm256_add_epi16(halves[byte][v], _mm256_maddubs_epi16(codes[v], inputs));
                    __asm__("" : "+x"(sum)); /* reordered additions would run out of registers */
                    halves[byte][v] = sum;
                }
            }
        }
        __m256i ones = _mm256_set1_epi16(1), bases = _mm256_set1_epi16(256);
        UNROLLED (int v = 0; v < 2; v++)
            totals[v] += (Words)_mm256_madd_epi16(halves[0][v], ones) +
                         (Words)_mm256_madd_epi16(halves[1][v], bases) +
                         ((Words)_mm256_madd_epi16(halves[2][v], bases) << 8);
    }
}

INLINE void add_chunks(const int groups, const bool has_offsets, const int bits,
                       const Matrix *matrix, int64_t column, const FixedChunk *x, int64_t rows,
                       Floats sums[][STRIP_VECTORS]) {
    const uint8_t *steps = strip_at(matrix, column);
    for (int64_t k = 0; k < matrix->depth; k += CHUNK, steps += bits * STEP_BYTES, x += rows) {
        prefetch(steps + PREFETCH_BYTES, bits * STEP_BYTES);
        Terms terms;
        load_terms(groups, has_offsets, matrix, column, k, &terms);
        for (int64_t r = 0; r < rows; r++)
            _Pragma("GCC unroll 1") for (int first = 0; first < STRIP_VECTORS; first += 2)
                UNROLLED (int group = 0; group < groups; group++) {
                Words totals[2] = {0};
                const uint8_t *own = steps + first * sizeof(Words);
                const FixedChunk *row = x + r;
                /* Loads that the compiler kept for the next turn would go through the stack. */
                __asm__ volatile("" : "+r"(own), "+r"(row));
                sum_quads(bits, group * QUADS / 2, QUADS / groups, own, row, totals);
                UNROLLED (int v = 0; v < 2; v++)
                    sums[r][first + v] +=
                        scaled(groups, has_offsets, &terms, group, first + v, row, totals[v]) *
                        row->scale;
            }
    }
}

INLINE void add_strip(const int groups, const bool has_offsets, const Matrix *matrix,
                      int64_t column, const FixedChunk *x, int64_t rows,
                      Floats sums[][STRIP_VECTORS]) {
    UNROLLED (int bits = 2; bits <= 6; bits++)
        if (bits == matrix->bits)
            add_chunks(groups, has_offsets, bits, matrix, column, x, rows, sums);
}
#endif

void multiply_integers(const Product *product, const FixedChunk *x, RowBlock block,
                       int64_t column) {
    const Matrix matrix = *product->matrix;
    Floats sums[INTEGER_ROWS][STRIP_VECTORS];
    memset(sums, 0, block.rows * sizeof *sums);
    UNROLLED (int groups = 1; groups <= 2; groups++) /* each case gets its own code */
        UNROLLED (int terms = 1; terms <= 2; terms++)
            if (groups == (splits_chunks(&matrix) ? 2 : 1) && terms == matrix.terms)
                add_strip(groups, terms == 2, &matrix, product->first + column, x, block.rows,
                          sums);
    finish(product, block.first, block.rows, column, (Floats *)sums, STRIP_VECTORS);
}
