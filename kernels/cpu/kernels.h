/* Float32 kernels for the torch back end, built once per instruction set. Arrays are row-major.
   Plain C with OpenMP: nothing here touches Python. */
#ifndef LOGITPACK_KERNELS_H
#define LOGITPACK_KERNELS_H

#include <stdbool.h>
#include <stdint.h>

/* A tile of a product is TILE_ROWS x VECTORS registers, which leaves just enough for operands. */
#ifdef __AVX512F__
enum { LANES = 16, VECTORS = 4 };
#else
enum { LANES = 8, VECTORS = 2 };
#endif
enum { TILE_ROWS = 6, PANEL = LANES * VECTORS };

typedef enum { IDENTITY, GELU, GELU_TANH, RELU, SILU, ACTIVATION_COUNT } Activation;

typedef struct {
    const float *x;      /* [rows, depth] */
    const float *panels; /* [panel_count, depth, PANEL]: the weights, PANEL outputs at a time */
    const float *bias;   /* [panel_count, PANEL], or NULL */
    float *y;            /* [rows, columns] */
    int64_t rows, depth, columns, panel_count;
    Activation activation;
    bool gated; /* the first half of each panel is activated, and multiplies the second */
} Linear;

typedef struct {
    const float *x, *weight; /* [rows, width] and [width] */
    const float *bias;       /* [width] for a layer norm, NULL for an RMS norm */
    float *y;
    int64_t rows, width;
    float eps;
} Norm;

typedef struct {
    const float *x;      /* [tokens, heads, head_dim] */
    const float *angles; /* [tokens, dims]: cosines, then sines */
    int64_t tokens, heads, head_dim, dims;
} Heads;

typedef struct {
    Heads query;
    const int32_t *queries; /* [2, tokens]: slot (ascending) and position */
    const int32_t *keys;    /* [4, key_count]: row, first and end slots that see it, position */
    const float *store;     /* [rows, 2, kv_heads, head_dim]: keys, then values */
    const float *bias;      /* [heads, 2 * reach + 1] by distance from -reach on, or NULL */
    const float *sinks;     /* [heads]: a score that joins the softmax with no value, or NULL */
    float *y;               /* [tokens, heads, head_dim] */
    int64_t key_count, kv_heads, reach;
    int32_t window;
    float scale, cap; /* a cap of 0 is none */
} Attention;

enum { LARGEST_DELTA_HEAD = 1024 }; /* parts of a head are kept on the stack */

/* The first `tokens` keys are the batch's own, by slot. layers/delta_rule.py describes a row. */
typedef struct {
    const float *projected;            /* [tokens, channels] */
    const float *convolution;          /* [taps, channels] */
    const float *strength, *log_decay; /* [tokens, value_heads] */
    const int32_t *rows, *parents;     /* [key_count]; a parent is a key's index, or -1 */
    const int32_t *ends, *positions;   /* [key_count]; an end is that of the slots that see it */
    float *store;                      /* [rows, row_width] */
    float *y;                          /* [tokens, value_heads, value_dim] */
    int64_t tokens, key_count, channels, taps, row_width;
    int64_t key_heads, key_dim, value_heads, value_dim;
} DeltaRule;

bool delta_rule(const DeltaRule *job, int threads); /* false when memory runs out */
void linear(const Linear *job, int threads);
void norm(const Norm *job, int threads);
bool attend(const Attention *job, int threads); /* false when memory runs out */

/* Writes each token's rotated keys, and its values, to its row of `store`. */
void store_rows(const Heads *key, const float *value, const int32_t *rows, float *store,
                int threads);

/* For each row: `moments` gets the peak p and the sums of exp(l - p) and of exp(l - p) * (l - p),
   and `best` the first column that holds the peak. */
void summarise(const float *logits, int64_t rows, int64_t columns, float *moments, int32_t *best,
               int threads);

#endif
