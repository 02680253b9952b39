/* The ways to multiply a block of rows by a few columns of a matrix. linear.c chooses among them.
 */
#ifndef LOGITPACK_PRODUCTS_H
#define LOGITPACK_PRODUCTS_H

#include "weights.h"

enum {
    PANEL = 2 * STRIP,
    FEW_ROWS = LANES == 16 ? 8 : 2, /* so many have a strip's float sums in registers */
    FLOAT_ROWS = 43 * TILE_ROWS,    /* the most rows in a block */
    INTEGER_ROWS = 96,
    BLOCK_DEPTH = 768,
};

/* Floats are summed over this many inputs at a time, which is a whole number of chunks. */
INLINE int64_t block_depth(int64_t depth) {
    return round_up(pieces(depth, pieces(depth, BLOCK_DEPTH)), CHUNK);
}

/* Applies the bias, the activation and the update to [rows, vectors] sums, of whole strips. */
void finish(const Product *product, int64_t row, int64_t rows, int64_t column, const Floats *sums,
            int vectors);

/* Below, `x` starts at the block's first row, and `column` counts from the product's first. */

/* For up to FEW_ROWS, of a depth that fills the matrix's steps or chunks. */
void multiply_strip(const Product *product, const float *x, RowBlock block, int64_t column);

/* Working memory. The weights are laid out like two FLOAT32 strips. */
typedef struct {
    float weights[2][BLOCK_DEPTH][STRIP];
    Floats sums[FLOAT_ROWS][PANEL / LANES];
} Panel;

/* If `is_paired`, x is in bfloat16, like the weights. */
void multiply_panel(const Product *product, const void *x, bool is_paired, RowBlock block,
                    int64_t column, Panel *panel);

/* A chunk of one row in fixed point. An input is `scale` times an integer of 24 bits. */
typedef struct {
    int8_t bytes[3][CHUNK]; /* these are times 1, 256 and 65,536 */
    float scale;
    uint32_t sum, half_sums[2]; /* of the integers, modulo 2^32 */
} FixedChunk;

/* Whether that is the faster way for so many rows. */
bool multiplies_integers(const Matrix *matrix, int64_t rows);

/* `to` gets every `stride`th. If `is_rounded`, the lowest bytes are 0. */
void to_fixed_point(const float *x, int64_t depth, bool is_rounded, FixedChunk *to, int64_t stride);

/* x is [chunks, rows]. It does one strip. */
void multiply_integers(const Product *product, const FixedChunk *x, RowBlock block, int64_t column);

#endif
