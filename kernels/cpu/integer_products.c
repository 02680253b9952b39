/* Products of integer weights, with an instruction that multiplies four bytes in each lane.

   Inputs go in fixed point, as three bytes each. That keeps log-probabilities as exact as float32
   does, and takes 3 instructions where floats take 4. With two bytes, one token in fifty is off by
   over 1e-3, so that serves only where inputs may be rounded.

   A chunk of a strip is unpacked once, and stays in registers while the block's rows go past it. */
#include <float.h>

#include "products.h"

enum { CHUNK_VECTORS = CHUNK / LANES, MIDDLE = 1 << 23 };

void to_fixed_point(const float *x, int64_t depth, bool is_rounded, FixedChunk *to,
                    int64_t stride) {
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
            Words fixed =
                (Words)to_nearest(inputs[v] * inverse) + (MIDDLE + (is_rounded ? 128 : 0));
            UNROLLED (int byte = 0; byte < 3; byte++) {
                Narrow bytes = __builtin_convertvector(fixed >> 8 * byte, Narrow);
                memcpy(to->bytes[byte] + v * LANES, &bytes, sizeof bytes);
            }
        }
    }
}

/* A chunk of a strip, whose inputs are in one group or in two. */
typedef struct {
    Words quads[QUADS][STRIP_VECTORS];
    /* An input's highest byte is 128 too large, so each sum starts by undoing that. */
    Words starts[2][STRIP_VECTORS];
    Floats scales[2][STRIP_VECTORS], offsets[2][STRIP_VECTORS];
    bool has_offsets;
} Chunk;

INLINE void unpack(const int groups, const Matrix *matrix, int64_t column, int64_t k,
                   const uint8_t *steps, Chunk *chunk) {
    load_chunk(matrix, INTEGER, steps, chunk->quads);
    chunk->has_offsets = matrix->terms == 2;
    UNROLLED (int group = 0; group < groups; group++)
        UNROLLED (int v = 0; v < STRIP_VECTORS; v++) {
            int64_t own = column + v * LANES, input = k + group * CHUNK / 2;
            chunk->scales[group][v] = load_scales(matrix, own, input, 0);
            chunk->offsets[group][v] =
                chunk->has_offsets ? load_scales(matrix, own, input, 1) : all(0);
            Words excess = {0}, middles = 0x80808080 + (Words){0};
            UNROLLED (int i = 0; i < QUADS / groups; i++)
                excess = add_quads(excess, middles, chunk->quads[group * QUADS / 2 + i][v]);
            chunk->starts[group][v] = -excess;
        }
}

/* Adds the products of one byte of a group's inputs. */
INLINE void add_bytes(const int groups, const int group, const int byte, const int rows,
                      const Chunk *chunk, const FixedChunk *x, Words totals[][STRIP_VECTORS]) {
    UNROLLED (int i = 0; i < QUADS / groups; i++)
        UNROLLED (int r = 0; r < rows; r++) {
            const int quad = group * QUADS / 2 + i;
            Words inputs = (Words)all_bits(x[r].bytes[byte] + 4 * quad);
            UNROLLED (int v = 0; v < STRIP_VECTORS; v++)
                totals[r][v] = add_quads(totals[r][v], inputs, chunk->quads[quad][v]);
        }
}

/* The inputs' bytes count from `lowest` on. */
INLINE void add_rows(const int groups, const int lowest, const int rows, const Chunk *chunk,
                     const FixedChunk *x, Floats sums[][STRIP_VECTORS]) {
    UNROLLED (int group = 0; group < groups; group++) {
        Words totals[TILE_ROWS][STRIP_VECTORS];
        UNROLLED (int r = 0; r < rows; r++)
            UNROLLED (int v = 0; v < STRIP_VECTORS; v++) totals[r][v] = chunk->starts[group][v];
        add_bytes(groups, group, 2, rows, chunk, x, totals);
        UNROLLED (int byte = 1; byte >= 0; byte--) {
            /* One row has sums for each byte, so that its additions do not wait for each other. */
            Words own[TILE_ROWS][STRIP_VECTORS] = {0};
            if (rows == 1 && byte >= lowest) add_bytes(groups, group, byte, rows, chunk, x, own);
            UNROLLED (int r = 0; r < rows; r++)
                UNROLLED (int v = 0; v < STRIP_VECTORS; v++)
                    totals[r][v] = (totals[r][v] << 8) + own[r][v];
            if (rows > 1 && byte >= lowest) add_bytes(groups, group, byte, rows, chunk, x, totals);
        }
        UNROLLED (int r = 0; r < rows; r++)
            UNROLLED (int v = 0; v < STRIP_VECTORS; v++)
                sums[r][v] += __builtin_convertvector((Ints)totals[r][v], Floats) *
                              (chunk->scales[group][v] * x[r].scale);
        if (chunk->has_offsets)
            UNROLLED (int r = 0; r < rows; r++)
                UNROLLED (int v = 0; v < STRIP_VECTORS; v++)
                    sums[r][v] +=
                        chunk->offsets[group][v] * (groups == 1 ? x[r].sum : x[r].half_sums[group]);
    }
}

INLINE void add_chunks(const int groups, const int lowest, const Matrix *matrix, int64_t column,
                       const FixedChunk *x, int64_t rows, Floats sums[][STRIP_VECTORS]) {
    const uint8_t *steps = strip_at(matrix, column);
    for (int64_t k = 0; k < matrix->depth;
         k += CHUNK, steps += matrix->bits * STEP_BYTES, x += rows) {
        Chunk chunk;
        unpack(groups, matrix, column, k, steps, &chunk);
        int64_t r = 0;
        for (; groups == 1 && r + TILE_ROWS <= rows; r += TILE_ROWS) /* two would lack registers */
            add_rows(groups, lowest, TILE_ROWS, &chunk, x + r, sums + r);
        for (; r < rows; r++) add_rows(groups, lowest, 1, &chunk, x + r, sums + r);
    }
}

void multiply_integers(const Product *product, const FixedChunk *x, RowBlock block,
                       int64_t column) {
    if (!can_add_quads()) return; /* so that a build without the instruction has no such code */
    const Matrix matrix = *product->matrix;
    Floats sums[INTEGER_ROWS][STRIP_VECTORS];
    memset(sums, 0, block.rows * sizeof *sums);
    UNROLLED (int groups = 1; groups <= 2; groups++)
        UNROLLED (int lowest = 0; lowest <= 1; lowest++)
            if (groups == (splits_chunks(&matrix) ? 2 : 1) &&
                lowest == (matrix.rounds_inputs ? 1 : 0))
                add_chunks(groups, lowest, &matrix, product->first + column, x, block.rows, sums);
    finish(product, block.first, block.rows, column, (Floats *)sums, STRIP_VECTORS);
}
