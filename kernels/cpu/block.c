/* A whole transformer layer, as layers/transformer.py defines it, without a return to Python. */
#include <math.h>

#include "vector.h"

/* Where a branch puts its result. */
typedef struct {
    float *y;
    Update update;
} Output;

static void project(const Matrix *matrix, const float *x, int64_t tokens, Activation activation,
                    Output output, Worker *worker) {
    Product product = product_of(matrix, output.y, activation, output.update);
    linear(&(Linear){x, tokens, 1, {product}, NULL}, worker);
}

/* A norm that is narrower than `width` covers one head at a time. */
static void apply_norm_in_place(const Norm *norm, float *x, int64_t tokens, int64_t width,
                                Worker *worker) {
    if (norm->weight) apply_norm(norm, x, x, tokens * width / norm->width, worker);
}

/* Keys and values need no copy if they are stored as they are, in consecutive rows. */
static bool projects_into_store(const SelfAttention *layer, const Forward *forward) {
    if (layer->dims || layer->key_norm.weight || layer->store.is_bfloat16) return false;
    for (int64_t token = 1; token < forward->tokens; token++)
        if (forward->rows[token] != forward->rows[0] + token) return false;
    return forward->tokens > 0;
}

static void self_attend(const SelfAttention *layer, const Forward *forward, const float *x,
                        Output output, Worker *worker) {
    int64_t tokens = forward->tokens, head_dim = layer->head_dim, dims = layer->dims;
    int64_t query_width = layer->query->columns, key_width = layer->key->columns;
    float *query = SHARED(float, tokens, query_width), *mixed = SHARED(float, tokens, query_width);
    float *key = SHARED(float, tokens, key_width), *value = SHARED(float, tokens, key_width);
    Linear projections = {.x = x, .rows = tokens, .count = 3};
    projections.products[0] = product_of(layer->query, query, IDENTITY, ASSIGN);
    projections.products[1] = product_of(layer->key, key, IDENTITY, ASSIGN);
    projections.products[2] = product_of(layer->value, value, IDENTITY, ASSIGN);
    bool is_in_place = projects_into_store(layer, forward);
    for (int i = 0; is_in_place && i < 2; i++) {
        Product *product = &projections.products[1 + i];
        product->stride = 2 * key_width;
        product->y =
            (float *)layer->store.rows + forward->rows[0] * product->stride + i * key_width;
    }
    linear(&projections, worker);
    apply_norm_in_place(&layer->query_norm, query, tokens, query_width, worker);
    apply_norm_in_place(&layer->key_norm, key, tokens, key_width, worker);

    Attention job = forward->attention;
    job.kv_heads = key_width / head_dim;
    Heads keys = {key, layer->angles, job.queries + tokens, tokens, job.kv_heads, head_dim, dims};
    if (!is_in_place) store_rows(&keys, value, forward->rows, layer->store, worker);
    job.query = keys, job.query.x = query, job.query.heads = query_width / head_dim;
    job.store = layer->store, job.sinks = layer->sinks, job.y = mixed;
    job.window = layer->window, job.scale = layer->scale, job.cap = layer->cap;
    attend(&job, worker);
    if (layer->gate) project(layer->gate, x, tokens, SIGMOID, (Output){mixed, MULTIPLY}, worker);
    project(layer->output, mixed, tokens, IDENTITY, output, worker);
}

static float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

static void run_delta_net(const GatedDeltaNet *layer, const Forward *forward, const float *x,
                          Output output, Worker *worker) {
    DeltaRule job = layer->rule;
    int64_t tokens = forward->tokens, heads = job.value_heads, width = heads * job.value_dim;
    float *projected = SHARED(float, tokens, job.channels), *mixed = SHARED(float, tokens, width);
    float *strength = SHARED(float, tokens, heads), *log_decay = SHARED(float, tokens, heads);
    Linear projections = {.x = x, .rows = tokens, .count = 3};
    projections.products[0] = product_of(layer->query_key_value, projected, IDENTITY, ASSIGN);
    projections.products[1] = product_of(layer->strength, strength, SIGMOID, ASSIGN);
    projections.products[2] = product_of(layer->time_step, log_decay, IDENTITY, ASSIGN);
    linear(&projections, worker);
    FOR_ROWS (token, tokens, heads * LANES)
        for (int64_t head = 0; head < heads; head++) {
            float *own = log_decay + token * heads + head;
            *own = -expf(layer->A_log[head]) * softplus(*own + layer->dt_bias[head]);
            if (*own < layer->least_log_decay) *own = layer->least_log_decay;
        }

    job.projected = projected, job.strength = strength, job.log_decay = log_decay, job.y = mixed;
    job.tokens = tokens, job.keys = forward->delta_keys;
    job.key_count = forward->attention.key_count;
    delta_rule(&job, worker);
    apply_norm_in_place(&layer->norm, mixed, tokens, width, worker);
    project(layer->gate, x, tokens, SILU, (Output){mixed, MULTIPLY}, worker);
    project(layer->output, mixed, tokens, IDENTITY, output, worker);
}

static void feed_forward(const FeedForward *layer, const float *x, int64_t tokens, Output output,
                         Worker *worker) {
    float *inner = SHARED(float, tokens, layer->up->columns);
    Linear job = {.x = x, .rows = tokens, .count = layer->gate ? 2 : 1};
    const Matrix *activated = layer->gate ? layer->gate : layer->up;
    job.products[0] = product_of(activated, inner, layer->activation, ASSIGN);
    job.products[1] = product_of(layer->up, inner, IDENTITY, MULTIPLY);
    linear(&job, worker);
    project(layer->down, inner, tokens, IDENTITY, output, worker);
}

/* y gains x times a factor: the token's own, or else `factor`. */
static void add_scaled(const float *x, const float *factors, float factor, float *y, int64_t tokens,
                       int64_t width, Worker *worker) {
    FOR_ROWS (token, tokens, width) {
        float own = factors ? factors[token] : factor;
        for (int64_t i = token * width; i < (token + 1) * width; i++) y[i] += x[i] * own;
    }
}

static void run_mixture(const Block *block, const float *x, int64_t tokens, Output output,
                        Worker *worker) {
    const Mixture *mixture = block->mixture;
    int64_t count = mixture->experts->count, top_k = mixture->top_k;
    float *logits = SHARED(float, tokens, count);
    Choices choices = {.tokens = tokens, .top_k = top_k};
    choices.experts = SHARED(int32_t, tokens, top_k);
    choices.weights = SHARED(float, tokens, top_k);
    project(mixture->router, x, tokens, IDENTITY, (Output){logits, ASSIGN}, worker);
    route(logits, count, mixture->is_renormalised, choices, worker);
    if (!block->feed_forward) {
        run_experts(mixture->experts, x, choices, output.y, output.update, worker);
        return;
    }
    /* The shared expert goes first, since x may be the very stream that the output adds to. */
    float *shared = SHARED(float, tokens, block->width), *gates = SHARED(float, tokens, 1);
    project(mixture->shared_gate, x, tokens, SIGMOID, (Output){gates, ASSIGN}, worker);
    feed_forward(block->feed_forward, x, tokens, (Output){shared, ASSIGN}, worker);
    run_experts(mixture->experts, x, choices, output.y, output.update, worker);
    add_scaled(shared, gates, 0, output.y, tokens, block->width, worker);
}

/* The input of a branch: the norm of the residual stream, or without a norm, the stream itself. */
static const float *enter(const Block *block, const Residual *norms, const Forward *forward,
                          Worker *worker) {
    int64_t width = block->width;
    if (!norms->input.weight && block->arrangement == IN_TURN) return forward->hidden;
    float *x = SHARED(float, forward->tokens, width);
    if (norms->input.weight)
        apply_norm(&norms->input, forward->hidden, x, forward->tokens, worker);
    else /* The other branch is about to change the stream. */
        FOR_ROWS (token, forward->tokens, width)
            memcpy(x + token * width, forward->hidden + token * width, width * sizeof *x);
    return x;
}

/* A branch adds straight to the residual stream, unless its result is normed or scaled first. */
static Output output_of(const Block *block, const Residual *norms, const Forward *forward,
                        Worker *worker) {
    if (!norms->output.weight && norms->scale == 1) return (Output){forward->hidden, ADD};
    return (Output){SHARED(float, forward->tokens, block->width), ASSIGN};
}

static void leave(const Block *block, const Residual *norms, const Forward *forward, Output output,
                  Worker *worker) {
    int64_t tokens = forward->tokens, width = block->width;
    if (output.update == ASSIGN) {
        apply_norm_in_place(&norms->output, output.y, tokens, width, worker);
        add_scaled(output.y, NULL, norms->scale, forward->hidden, tokens, width, worker);
    }
    apply_norm_in_place(&norms->sum, forward->hidden, tokens, width, worker);
}

void run_block(const Block *block, const Forward *forward, Worker *worker) {
    const Residual *first = &block->attention_norms, *second = &block->feed_forward_norms;
    int64_t used = worker->used;
    const float *x = enter(block, first, forward, worker), *second_x = x;
    if (block->arrangement == TWO_NORMS) second_x = enter(block, second, forward, worker);
    int64_t kept = block->arrangement == IN_TURN ? used : worker->used;

    Output output = output_of(block, first, forward, worker);
    if (block->attention)
        self_attend(block->attention, forward, x, output, worker);
    else
        run_delta_net(block->delta_net, forward, x, output, worker);
    leave(block, first, forward, output, worker);
    worker->used = kept;

    if (block->arrangement == IN_TURN) second_x = enter(block, second, forward, worker);
    output = output_of(block, second, forward, worker);
    if (block->mixture)
        run_mixture(block, second_x, forward->tokens, output, worker);
    else
        feed_forward(block->feed_forward, second_x, forward->tokens, output, worker);
    leave(block, second, forward, output, worker);
    worker->used = used;
}
