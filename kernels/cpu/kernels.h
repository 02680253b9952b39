/* Float32 kernels for the torch back end, built once per instruction set. Arrays are row-major.
   Plain C with OpenMP: nothing here touches Python.

   Every thread of a parallel region calls a kernel with the same job. They share out the work, and
   return when all of it is done. */
#ifndef LOGITPACK_KERNELS_H
#define LOGITPACK_KERNELS_H

#include <stdbool.h>
#include <stdint.h>

/* A tile of a product is TILE_ROWS x VECTORS registers, which leaves just enough for operands. */
#ifdef KERNELS_AVX512
enum { LANES = 16, VECTORS = 4 };
#else
enum { LANES = 8, VECTORS = 2 };
#endif
enum { TILE_ROWS = 6, PANEL = LANES * VECTORS, CACHE_LINE = 64 };

typedef enum { IDENTITY, GELU, GELU_TANH, RELU, SILU, ACTIVATION_COUNT } Activation;

/* A matrix is stored in strips of STRIP outputs. A strip is a run of steps, each of which holds the
   weights of the next few inputs in STEP_BYTES bytes, laid out as shown. */
enum { STRIP = 32, STEP_BYTES = 4 * STRIP };
typedef enum {
    FLOAT32,  /* [STRIP] */
    BFLOAT16, /* [STRIP, 2 inputs] */
    FLOAT16,  /* [2 inputs, STRIP] */
    INT8,     /* [4 inputs, STRIP], signed */
    FLOAT8,   /* [4 inputs, STRIP], in the E4M3 format, without NaNs */
    INT4,     /* [STRIP, 8 inputs], low bits first; a code's level is the code plus levels[0] */
    TABLE4,   /* the same, but a code's level is levels[code] */
    STORAGE_COUNT
} Storage;

static inline int inputs_per_step(Storage storage) {
    return storage >= INT4 ? 8 : storage >= INT8 ? 4 : storage >= BFLOAT16 ? 2 : 1;
}

/* From INT8 on, a weight is its level times its group's scale, plus its group's offset. */
typedef struct {
    Storage storage;
    const uint8_t *codes; /* [strips, steps, STEP_BYTES] */
    const float *scales;  /* [strips, groups, terms, STRIP]: scales, then offsets if terms is 2 */
    const float *levels;  /* [16] */
    const float *bias;    /* [strips, STRIP], or NULL */
    int64_t depth, columns, strips, steps, groups, terms;
    int64_t group_size; /* inputs; a whole number of steps */
    bool rounds_inputs; /* to bfloat16, where that makes a product with BFLOAT16 weights faster */
} Matrix;

typedef enum { ASSIGN, MULTIPLY, ADD } Update;

/* y is updated with activation(x * matrix + bias), from the matrix's column `first` on. */
typedef struct {
    const Matrix *matrix;
    float *y;               /* [rows, columns] */
    int64_t first, columns; /* `first` is a multiple of STRIP */
    Activation activation;
    Update update;
} Product;

/* Products of one input. One that multiplies must come second, and have the y of the first. */
typedef struct {
    const float *x; /* [rows, depth] */
    int64_t rows;
    int count;
    Product products[3];
} Linear;

typedef struct {
    const float *weight; /* [width], or NULL where a block has no such norm */
    const float *bias;   /* [width] for a layer norm, NULL for an RMS norm */
    int64_t width;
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

/* The norms around one branch of a block, as in layers/transformer.py. */
typedef struct {
    Norm input, output, sum;
} Residual;

typedef enum { IN_TURN, ONE_NORM, TWO_NORMS, ARRANGEMENT_COUNT } Arrangement;

/* One transformer layer, with its part of the KV cache. */
typedef struct {
    const Matrix *query, *key, *value, *output, *gate, *up, *down; /* only `gate` may be NULL */
    Residual attention_norms, feed_forward_norms;
    Norm query_norm, key_norm;
    Activation activation;
    Arrangement arrangement; /* of attention and the feed-forward network */
    float *store;            /* [capacity, 2, kv_heads, head_dim] */
    const float *angles;     /* [positions, dims], or NULL */
    int64_t capacity, positions, dims, head_dim;
    int32_t window;
    float scale, cap;
} Block;

/* The tokens that go through some blocks. */
typedef struct {
    float *hidden;       /* [tokens, width], updated in place */
    const int32_t *rows; /* [tokens]: where their keys and values go */
    Attention attention; /* only the fields that are the same in every layer are set */
    int64_t tokens;
} Forward;

/* Working memory, aligned to a cache line: some for the whole team, and some for one thread. */
typedef struct {
    void *shared, *own;
} Scratch;

typedef struct {
    int64_t shared, own; /* bytes */
} Needs;

/* This one starts its own threads. It returns false when memory runs out. */
bool delta_rule(const DeltaRule *job, int threads);

Needs linear_needs(const Matrix *matrix, int64_t rows);
void linear(const Linear *job, Scratch scratch);

/* y[i] gets the weights of column ids[i], which is how an embedding is read from a head. */
void look_up(const Matrix *matrix, const int32_t *ids, int64_t count, float *y);

/* x and y are [rows, width], and may be the same. */
void apply_norm(const Norm *norm, const float *x, float *y, int64_t rows);

Needs attention_needs(int64_t head_dim, int64_t key_count);
void attend(const Attention *job, Scratch scratch);

/* Writes each token's rotated keys, and its values, to its row of `store`. */
void store_rows(const Heads *key, const float *value, const int32_t *rows, float *store);

Needs block_needs(const Block *block, const Forward *forward);
void run_block(const Block *block, const Forward *forward, Scratch scratch);

/* For each row: `moments` gets the peak p and the sums of exp(l - p) and of exp(l - p) * (l - p),
   and `best` the first column that holds the peak. */
void summarise(const float *logits, int64_t rows, int64_t columns, float *moments, int32_t *best);

/* Does `count` or a few more fused multiply-adds in registers, to measure the processor's peak. */
float multiply_add(int64_t count);

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t pieces(int64_t count, int64_t size) { return (count + size - 1) / size; }
static inline int64_t round_up(int64_t count, int64_t size) { return pieces(count, size) * size; }
static inline Needs either(Needs a, Needs b) {
    return (Needs){larger(a.shared, b.shared), larger(a.own, b.own)};
}

#endif
