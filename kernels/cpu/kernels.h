/* Float32 kernels for the torch back end, built once per instruction set. Arrays are row-major.
   Nothing here touches Python.

   Every thread of a team calls a kernel with the same job. They share out the work as team.h
   describes, and return when all of it is done. */
#ifndef LOGITPACK_KERNELS_H
#define LOGITPACK_KERNELS_H

#include "team.h"

/* A tile of a product is TILE_ROWS x VECTORS registers, which leaves just enough for operands. */
#ifdef KERNELS_AVX512
enum { LANES = 16, VECTORS = 4 };
#else
enum { LANES = 8, VECTORS = 2 };
#endif
enum { TILE_ROWS = 6, TILE_WIDTH = LANES * VECTORS };

/* ---- Matrices ---- */

/* A matrix is stored in strips of STRIP outputs. A strip is a run of steps of STEP_BYTES. */
enum { STRIP = 32, STRIP_VECTORS = STRIP / LANES, STEP_BYTES = 4 * STRIP };
typedef enum {
    FLOAT32,  /* a step is [STRIP] */
    BFLOAT16, /* a step is [STRIP, 2 inputs] */
    FLOAT16,  /* a step is [2 inputs, STRIP] */
    INTEGER,  /* codes of 2 to 6 or 8 bits that stand for an int8 each */
    FLOAT8,   /* codes in the E4M3 format, without NaNs */
    TABLE4,   /* codes of 4 bits that stand for any floats */
    STORAGE_COUNT
} Storage;

/* From INTEGER on, a weight is its code's level times its group's scale, plus its group's offset.

   The codes of a chunk of inputs take `bits` steps, each [STRIP, 4 bytes]. Input i is in byte
   i % 4. The low 8, 4 or 2 bits of the codes come first, and then any others. In each of those two
   parts, the chunk's QUADS runs of 4 inputs fill a step from its low bits up, and then the next. */
enum { CHUNK = 32, QUADS = CHUNK / 4, SCALE_BLOCK = 256 };
/* Each takes half the bytes of the one before. */
typedef enum { FLOAT32_SCALES, FLOAT16_SCALES, INT8_SCALES } ScaleType;

typedef struct {
    Storage storage;
    const uint8_t *codes; /* [strips, steps, STEP_BYTES] */
    const float *bias;    /* [strips, STRIP], or NULL */
    int64_t depth, columns, strips, steps;
    bool rounds_inputs; /* to 16 bits, where that makes a product faster */

    int bits, group_shift; /* a group has 2^group_shift inputs, and at least half a chunk */
    const float *levels;   /* [16], for a table of 4-bit codes; or NULL */
    /* An INTEGER's level is a byte less `zero`. The byte is the code, or its entry in `table`. */
    uint8_t table[16];
    uint32_t zero;
    ScaleType scale_type;
    const void *scales; /* [strips, groups, terms, STRIP]: scales, then offsets if terms is 2 */
    /* INT8_SCALES are times these float16s: [strips, blocks of SCALE_BLOCK inputs, terms, STRIP].
     */
    const uint16_t *block_scales;
    int64_t groups, blocks, terms;
} Matrix;

/* Python names those before SIGMOID. The last two are the factors of a `ClampedGate`. */
typedef enum {
    IDENTITY,
    GELU,
    GELU_TANH,
    RELU,
    SILU,
    SIGMOID,
    CLAMPED_GATE,
    CLAMPED_UP,
    ACTIVATION_COUNT
} Activation;

typedef struct {
    float limit, alpha;
} Clamp;

typedef enum { ASSIGN, MULTIPLY, ADD } Update;

/* y is updated with activation(x * matrix + bias), from the matrix's column `first` on. */
typedef struct {
    const Matrix *matrix;   /* or an array of them, one for each expert */
    float *y;               /* [rows, columns] */
    int64_t first, columns; /* `first` is a multiple of STRIP */
    Activation activation;
    Update update;
    Clamp clamp;
    int64_t stride; /* from one row of y to the next */
} Product;

static inline Product product_of(const Matrix *matrix, float *y, Activation activation,
                                 Update update) {
    return (Product){matrix, y, 0, matrix->columns, activation, update, {0, 0}, matrix->columns};
}

/* Rows that go through a matrix together. */
typedef struct {
    int64_t first, rows, expert;
} RowBlock;

typedef struct {
    int32_t count;
    RowBlock blocks[];
} RowBlocks;

/* Products of one input. Of two, the second may multiply the y of the first. */
typedef struct {
    const float *x; /* [rows, depth] */
    int64_t rows;
    int count;
    Product products[3];
    const RowBlocks *by_expert; /* in working memory; NULL without experts */
} Linear;

void linear(const Linear *job, Worker *worker);

/* The most rows that a RowBlock may have, in a job of so many. */
int64_t block_rows(const Matrix *matrix, int64_t rows);

/* Whether products with the two can read their inputs in the same form. */
bool take_same_inputs(const Matrix *first, const Matrix *second);

/* y[i] gets the weights of column ids[i], which is how an embedding is read from a head. */
void look_up(const Matrix *matrix, const int32_t *ids, int64_t count, float *y, Worker *worker);

/* ---- Rows ---- */

typedef struct {
    const float *weight; /* [width], or NULL where a block has no such norm */
    const float *bias;   /* [width] for a layer norm, NULL for an RMS norm */
    int64_t width;
    float eps;
} Norm;

/* x and y are [rows, width], and may be the same. */
void apply_norm(const Norm *norm, const float *x, float *y, int64_t rows, Worker *worker);

/* For each row: `moments` gets the peak p and the sums of exp(l - p) and of exp(l - p) * (l - p),
   and `best` the first column that holds the peak. */
void summarise(const float *logits, int64_t rows, int64_t columns, float *moments, int32_t *best,
               Worker *worker);

/* Does `count` or a few more fused multiply-adds in registers, to measure the processor's peak. */
float multiply_add(int64_t count);

/* ---- Attention ---- */

/* One layer's part of the KV cache. */
typedef struct {
    void *rows; /* [capacity, 2, kv_heads, head_dim]: keys, then values */
    int64_t capacity;
    bool is_bfloat16; /* or else float32 */
} Store;

typedef struct {
    const float *x;           /* [tokens, heads, head_dim] */
    const float *angles;      /* [rows, dims]: cosines, then sines */
    const int32_t *positions; /* [tokens]: their rows of the angles; NULL if those are in order */
    int64_t tokens, heads, head_dim, dims;
} Heads;

typedef struct {
    Heads query;
    const int32_t *queries; /* [2, tokens]: slot (ascending) and position */
    const int32_t *keys;    /* [4, key_count]: row, first and end slots that see it, position */
    Store store;
    const float *bias;  /* [heads, 2 * reach + 1] by distance from -reach on, or NULL */
    const float *sinks; /* [heads]: a score that joins the softmax with no value, or NULL */
    float *y;           /* [tokens, heads, head_dim] */
    int64_t key_count, kv_heads, reach;
    int32_t window;
    float scale, cap; /* a cap of 0 is none */
} Attention;

/* Writes each token's rotated keys, and its values, to its row of `store`. */
void store_rows(const Heads *key, const float *value, const int32_t *rows, Store store,
                Worker *worker);

void attend(const Attention *job, Worker *worker);

/* ---- Gated DeltaNet ---- */

enum { LARGEST_DELTA_HEAD = 1024 }; /* parts of a head are kept on the stack */

/* The first `tokens` keys are the batch's own, by slot. layers/delta_rule.py describes a row. */
typedef struct {
    const float *projected;            /* [tokens, channels] */
    const float *convolution;          /* [taps, channels] */
    const float *strength, *log_decay; /* [tokens, value_heads] */
    /* [6, key_count]: row, parent's index or -1, end of the slots that see it, position, and for
       the batch's own keys the state that each starts from and the number of tokens in it */
    const int32_t *keys;
    float *store;        /* [capacity, row_width] */
    const float *states; /* [state_count, value_heads, key_dim, value_dim] */
    float *y;            /* [tokens, value_heads, value_dim] */
    int64_t tokens, key_count, channels, taps, capacity, row_width, state_count;
    int64_t key_heads, key_dim, value_heads, value_dim;
} DeltaRule;

void delta_rule(const DeltaRule *job, Worker *worker);

/* ---- Experts ---- */

typedef struct {
    const Matrix *gate, *up, *down; /* [count] each */
    int64_t count;
    Activation activation; /* CLAMPED_GATE if there is a clamp */
    Clamp clamp;
} Experts;

typedef struct {
    int32_t *experts; /* [tokens, top_k] */
    float *weights;   /* the same */
    int64_t tokens, top_k;
} Choices;

/* Fills in each token's choices from its row of a router's logits, [tokens, count]. */
void route(const float *logits, int64_t count, bool is_renormalised, Choices choices,
           Worker *worker);

/* y gains the weighted sum of each token's chosen experts, or is assigned it. */
void run_experts(const Experts *experts, const float *x, Choices choices, float *y, Update update,
                 Worker *worker);

/* ---- Whole layers, with the names that layers/ gives to their parts ---- */

typedef struct {
    const Matrix *query, *key, *value, *output;
    const Matrix *gate; /* or NULL */
    Norm query_norm, key_norm;
    Store store;
    const float *angles; /* [positions, dims], or NULL */
    const float *sinks;  /* [heads], or NULL */
    int64_t positions, dims, head_dim;
    int32_t window;
    float scale, cap;
} SelfAttention;

typedef struct {
    const Matrix *query_key_value, *strength, *time_step, *gate, *output;
    const float *dt_bias, *A_log; /* [value_heads] */
    float least_log_decay;
    Norm norm;
    DeltaRule rule; /* only the fields that are the same in every batch are set */
} GatedDeltaNet;

typedef struct {
    const Matrix *gate, *up, *down; /* `gate` may be NULL */
    Activation activation;
} FeedForward;

typedef struct {
    const Matrix *router;
    const Matrix *shared_gate; /* it scales the block's feed-forward network; NULL without one */
    const Experts *experts;
    int64_t top_k;
    bool is_renormalised;
} Mixture;

/* The norms around one branch of a block, and what multiplies its output. */
typedef struct {
    Norm input, output, sum;
    float scale;
} Residual;

typedef enum { IN_TURN, ONE_NORM, TWO_NORMS, ARRANGEMENT_COUNT } Arrangement;

/* It has `attention` or `delta_net`, and one or both of `feed_forward` and `mixture`. */
typedef struct {
    const SelfAttention *attention;
    const GatedDeltaNet *delta_net;
    const FeedForward *feed_forward;
    const Mixture *mixture;
    Residual attention_norms, feed_forward_norms;
    Arrangement arrangement; /* of the two branches */
    int64_t width;
} Block;

/* The tokens that go through some blocks. */
typedef struct {
    float *hidden;       /* [tokens, width], updated in place */
    const int32_t *rows; /* [tokens]: where their keys and values go */
    int64_t tokens;
    Attention attention;       /* only the fields that are the same in every layer are set */
    const int32_t *delta_keys; /* those of a DeltaRule, as many as attention has; or NULL */
} Forward;

void run_block(const Block *block, const Forward *forward, Worker *worker);

#endif
