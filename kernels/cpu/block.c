/* A whole transformer layer, as layers/transformer.py defines it, without a return to Python. */
#include "vector.h"

/* What a layer holds between its kernels. Each is [tokens, its width]. */
typedef struct {
    float *normed, *branch, *query, *key, *value, *mixed, *inner, *angles;
} Activations;

/* Places the activations from `memory` on, if there is any, and returns their bytes. */
static int64_t lay_out(const Block *block, int64_t tokens, char *memory, Activations *to) {
    int64_t width = block->query->depth, queries = block->query->columns,
            keys = block->key->columns;
    struct {
        float **place;
        int64_t width;
    } parts[] = {
        {&to->normed, width},
        {&to->branch, width},
        {&to->query, queries},
        {&to->key, keys},
        {&to->value, keys},
        {&to->mixed, queries},
        {&to->inner, block->up->columns},
        {&to->angles, block->dims},
    };
    int64_t bytes = 0;
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) {
        *parts[i].place = memory ? (float *)(memory + bytes) : NULL;
        bytes += round_up(tokens * parts[i].width * sizeof(float), CACHE_LINE);
    }
    return bytes;
}

Needs block_needs(const Block *block, const Forward *forward) {
    const Matrix *matrices[] = {block->query, block->key, block->value, block->output,
                                block->gate,  block->up,  block->down};
    Needs needs = attention_needs(block->head_dim, forward->attention.key_count);
    for (size_t i = 0; i < sizeof matrices / sizeof *matrices; i++)
        if (matrices[i]) needs = either(needs, linear_needs(matrices[i], forward->tokens));
    needs.shared += lay_out(block, forward->tokens, NULL, &(Activations){0});
    return needs;
}

static Product product(const Matrix *matrix, float *y, Activation activation, Update update) {
    return (Product){matrix, y, 0, matrix->columns, activation, update};
}

/* A norm that is narrower than `width` covers one head at a time. */
static void apply_norm_in_place(const Norm *norm, float *x, int64_t tokens, int64_t width) {
    if (norm->weight) apply_norm(norm, x, x, tokens * width / norm->width);
}

/* The input of a branch: the residual stream itself, or its norm, written to `normed`. */
static const float *enter(const Residual *norms, const Forward *forward, float *normed) {
    if (!norms->input.weight) return forward->hidden;
    apply_norm(&norms->input, forward->hidden, normed, forward->tokens);
    return normed;
}

/* Adds the last projection of a branch to the residual stream. */
static void leave(const Residual *norms, const Matrix *matrix, const float *x,
                  const Forward *forward, float *branch, Scratch scratch) {
    int64_t tokens = forward->tokens, width = matrix->columns;
    float *hidden = forward->hidden;
    if (norms->output.weight) {
        linear(&(Linear){x, tokens, 1, {product(matrix, branch, IDENTITY, ASSIGN)}}, scratch);
        apply_norm(&norms->output, branch, branch, tokens);
#pragma omp for schedule(static)
        for (int64_t i = 0; i < tokens * width; i++) hidden[i] += branch[i];
    } else {
        linear(&(Linear){x, tokens, 1, {product(matrix, hidden, IDENTITY, ADD)}}, scratch);
    }
    apply_norm_in_place(&norms->sum, hidden, tokens, width);
}

static void self_attend(const Block *block, const Forward *forward, const float *x,
                        const Activations *held, Scratch scratch) {
    int64_t tokens = forward->tokens, head_dim = block->head_dim, dims = block->dims;
    Attention job = forward->attention;
    if (dims) {
#pragma omp for schedule(static) nowait /* the products end with a barrier */
        for (int64_t token = 0; token < tokens; token++)
            memcpy(held->angles + token * dims, block->angles + job.queries[tokens + token] * dims,
                   dims * sizeof(float));
    }
    Linear projections = {x,
                          tokens,
                          3,
                          {product(block->query, held->query, IDENTITY, ASSIGN),
                           product(block->key, held->key, IDENTITY, ASSIGN),
                           product(block->value, held->value, IDENTITY, ASSIGN)}};
    linear(&projections, scratch);
    apply_norm_in_place(&block->query_norm, held->query, tokens, block->query->columns);
    apply_norm_in_place(&block->key_norm, held->key, tokens, block->key->columns);

    job.kv_heads = block->key->columns / head_dim;
    Heads key = {held->key, held->angles, tokens, job.kv_heads, head_dim, dims};
    store_rows(&key, held->value, forward->rows, block->store);
    job.query = key, job.query.x = held->query, job.query.heads = block->query->columns / head_dim;
    job.store = block->store, job.y = held->mixed;
    job.window = block->window, job.scale = block->scale, job.cap = block->cap;
    attend(&job, scratch);
}

/* The first half of the feed-forward network, up to the input of its last projection. */
static void expand(const Block *block, const float *x, int64_t tokens, float *inner,
                   Scratch scratch) {
    const Matrix *activated = block->gate ? block->gate : block->up;
    Linear job = {x,
                  tokens,
                  block->gate ? 2 : 1,
                  {product(activated, inner, block->activation, ASSIGN),
                   product(block->up, inner, IDENTITY, MULTIPLY)}};
    linear(&job, scratch);
}

void run_block(const Block *block, const Forward *forward, Scratch scratch) {
    Activations held;
    int64_t tokens = forward->tokens;
    scratch.shared = (char *)scratch.shared + lay_out(block, tokens, scratch.shared, &held);
    const Residual *first = &block->attention_norms, *second = &block->feed_forward_norms;

    const float *normed = enter(first, forward, held.normed);
    self_attend(block, forward, normed, &held, scratch);
    /* Parallel branches both read the residual stream before either adds to it. */
    if (block->arrangement == ONE_NORM) expand(block, normed, tokens, held.inner, scratch);
    if (block->arrangement == TWO_NORMS)
        expand(block, enter(second, forward, held.normed), tokens, held.inner, scratch);
    leave(first, block->output, held.mixed, forward, held.branch, scratch);
    if (block->arrangement == IN_TURN)
        expand(block, enter(second, forward, held.normed), tokens, held.inner, scratch);
    leave(second, block->down, held.inner, forward, held.branch, scratch);
}
