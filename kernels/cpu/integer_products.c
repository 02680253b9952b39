/* Products of integer weights, with an instruction that multiplies four bytes in each lane.

   Inputs go in fixed point, as three bytes each. That keeps log-probabilities as exact as float32
   does, and takes 3 instructions where floats take 4. With two bytes, one token in fifty is off by
   over 1e-3, so that serves only where inputs may be rounded.

   A chunk of a strip is unpacked once, and stays in registers while the block's rows go past it. */
#include <float.h>

#include "products.h"

enum { CHUNK_VECTORS = CHUNK / LANES, MIDDLE = 1 << 23 };

void to_fixed_point(const float *x, int64_t depth, bool is_rounded, FixedChunk *to, int64_t stride) {
    typedef uint8_t Narrow __attribute__((vector_size(LANES)));
    for (int64_t k = 0; k < depth; k += CHUNK, to += stride) {
        Floats inputs[CHUNK_VECTORS], sizes = {0}, halves[2] = {0};
        UNROLLED (int v = 0; v < CHUNK_VECTORS; v++) {
            inputs[v] = load_some(x + k + v * LANES, depth - k - v * LANES, 0);
            sizes += (Floats)((Ints)inputs[v] & INT32_MAX);
            halves[2 * v / CHUNK_VECTORS] += inputs[v];
        }
        /* The sizes add up to just under 2^23, so no sum of their products with bytes overflows.
           A NaN or an infinity goes into the scale, and from there into every result. */
        to->scale = sum_lanes(sizes) * (1.0001f / MIDDLE) + FLT_MIN;
        to->half_sums[0] = sum_lanes(halves[0]), to->half_sums[1] = sum_lanes(halves[1]);
        to->sum = to->half_sums[0] + to->half_sums[1];
        float inverse = 1 / to->scale;
        UNROLLED (int v = 0; v < CHUNK_VECTORS; v++) {
            Words fixed = (Words)to_nearest(inputs[v] * inverse) + (MIDDLE + (is_rounded ? 128 : 0));
            UNROLLED (int byte = 0; byte < 3; byte++) {
                Narrow bytes = __builtin_convertvector(fixed >> 8 * byte, Narrow);
                memcpy(to->bytes[byte] + v * LANES, &bytes, sizeof bytes);
            }
        }
    }
}

/* A chunk is in `parts` groups, and the inputs' bytes count from `lowest` on. */
INLINE void add_chunks(const int parts, const int lowest, const Matrix *matrix, int64_t column,
                       const FixedChunk *x, int64_t rows, Floats sums[][STRIP_VECTORS]) {
    const uint8_t *steps = strip_at(matrix, column);
    const bool has_offsets = matrix->terms == 2;
    for (int64_t k = 0; k < matrix->depth; k += CHUNK, steps += matrix->bits * STEP_BYTES) {
        Words quads[QUADS][STRIP_VECTORS], starts[2][STRIP_VECTORS];
        Floats scales[2][STRIP_VECTORS], offsets[2][STRIP_VECTORS] = {0};
        load_chunk(matrix, INTEGER, steps, quads);
        UNROLLED (int part = 0; part < parts; part++)
            UNROLLED (int v = 0; v < STRIP_VECTORS; v++) {
                int64_t input = k + part * CHUNK / 2;
                scales[part][v] = load_scales(matrix, column + v * LANES, input, 0);
                if (has_offsets) offsets[part][v] = load_scales(matrix, column + v * LANES, input, 1);
                /* Each input's highest byte is 128 too large, and its sum starts by undoing that. */
                Words excess = {0};
                UNROLLED (int i = 0; i < QUADS / parts; i++)
                    excess = add_quads(excess, 0x80808080 + (Words){0},
                                       quads[part * QUADS / 2 + i][v]);
                starts[part][v] = -excess;
            }
        for (int64_t r = 0; r < rows; r++, x++) {
            Floats scaled[STRIP_VECTORS];
            UNROLLED (int part = 0; part < parts; part++) {
                Words by_byte[3][STRIP_VECTORS] = {0};
                UNROLLED (int v = 0; v < STRIP_VECTORS; v++) by_byte[2][v] = starts[part][v];
                UNROLLED (int i = 0; i < QUADS / parts; i++)
                    UNROLLED (int byte = lowest; byte < 3; byte++) {
                        const int quad = part * QUADS / 2 + i;
                        Words inputs = (Words)all_bits(x->bytes[byte] + 4 * quad);
                        UNROLLED (int v = 0; v < STRIP_VECTORS; v++)
                            by_byte[byte][v] = add_quads(by_byte[byte][v], inputs, quads[quad][v]);
                    }
                UNROLLED (int v = 0; v < STRIP_VECTORS; v++) {
                    Words total = (by_byte[2][v] << 16) + (by_byte[1][v] << 8) + by_byte[0][v];
                    Floats product = __builtin_convertvector((Ints)total, Floats) * scales[part][v];
                    scaled[v] = part ? scaled[v] + product : product;
                }
            }
            UNROLLED (int v = 0; v < STRIP_VECTORS; v++) {
                Floats sum = sums[r][v] + scaled[v] * x->scale;
                UNROLLED (int part = 0; part < parts; part++)
                    if (has_offsets)
                        sum += offsets[part][v] * (parts == 1 ? x->sum : x->half_sums[part]);
                sums[r][v] = sum;
            }
        }
    }
}

void multiply_integers(const Product *product, const FixedChunk *x, RowBlock block, int64_t column) {
    if (!can_add_quads()) return; /* so that a build without the instruction has no such code */
    const Matrix matrix = *product->matrix;
    Floats sums[INTEGER_ROWS][STRIP_VECTORS];
    memset(sums, 0, block.rows * sizeof *sums);
    UNROLLED (int parts = 1; parts <= 2; parts++)
        UNROLLED (int lowest = 0; lowest <= 1; lowest++)
            if (parts == (splits_chunks(&matrix) ? 2 : 1) && lowest == (matrix.rounds_inputs ? 1 : 0))
                add_chunks(parts, lowest, &matrix, product->first + column, x, block.rows, sums);
    finish(product, block.first, block.rows, column, (Floats *)sums, STRIP_VECTORS);
}
