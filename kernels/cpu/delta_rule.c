/* Gated DeltaNet over a tree of tokens. layers/delta_rule.py gives the formulas.

   A token reads its nearest ancestors one by one, as attention would. Those further up have been
   folded into a recurrent state, if enough later tokens see them to repay that. Where the tree
   branches, the state is copied, so that the next branch can start from it again. A path and its
   depths begin after the cached state that the token starts from, which is only read. */
#include <math.h>

#include "vector.h"

enum {
    FOLD = 16,          /* the keys that go into a state at a time */
    LEAST_READERS = 24, /* the later tokens that must see a key for it to be folded */
    MOST_STATES = 6,
    ROWS_AHEAD = 4,  /* how far ahead of their use ancestors are asked for */
    FORGOTTEN = -40, /* the log-decay past which no sum of ours notices a key */
};

/* The offsets of one value head's parts within a cache row. */
typedef struct {
    int64_t key, update, log_decay;
} Parts;

/* `sums` is [key_dim, value_dim]. It holds the cached state and the first `depth` keys of the
   path, or is NULL if there are neither. It serves the slots before `end`. */
typedef struct {
    const float *sums;
    int64_t depth, end;
} State;

INLINE float *row_of(const DeltaRule *job, int64_t key) {
    return job->store + job->keys[key] * job->row_width;
}
INLINE int64_t parent_of(const DeltaRule *job, int64_t key) {
    return job->keys[job->key_count + key];
}
INLINE int64_t end_of(const DeltaRule *job, int64_t key) {
    return job->keys[2 * job->key_count + key];
}
INLINE int64_t state_length_of(const DeltaRule *job, int64_t slot) {
    return job->keys[5 * job->key_count + slot];
}
INLINE int64_t depth_of(const DeltaRule *job, int64_t slot) {
    return job->keys[3 * job->key_count + slot] - state_length_of(job, slot);
}
INLINE const float *cached_state(const DeltaRule *job, int64_t slot, int64_t head) {
    if (!state_length_of(job, slot)) return NULL;
    int64_t state = job->keys[4 * job->key_count + slot];
    return job->states + (state * job->value_heads + head) * job->key_dim * job->value_dim;
}

INLINE float dot(const float *a, const float *b, int64_t count) {
    Floats sums = all(0);
    for (int64_t i = 0; i < count; i += LANES)
        sums += load_some(a + i, count - i, 0) * load_some(b + i, count - i, 0);
    return sum_lanes(sums);
}

INLINE void normalise(float *x, int64_t count, float length) {
    float factor = length / sqrtf(dot(x, x, count) + 1e-6f);
    for (int64_t i = 0; i < count; i++) x[i] *= factor;
}

/* Convolves `count` channels of a token, from channel `first` on. */
static void convolve(const DeltaRule *job, int64_t slot, int64_t first, int64_t count,
                     float *restrict to) {
    memset(to, 0, count * sizeof(float));
    for (int64_t key = slot, tap = job->taps - 1; key >= 0 && tap >= 0; tap--) {
        const float *x =
            key < job->tokens ? job->projected + key * job->channels : row_of(job, key);
        const float *weights = job->convolution + tap * job->channels;
        for (int64_t i = 0; i < count; i++) to[i] += x[first + i] * weights[first + i];
        key = parent_of(job, key);
    }
    for (int64_t i = 0; i < count; i += LANES)
        save_some(to + i, count - i, activate(SILU, (Clamp){0}, load_some(to + i, count - i, 0)));
}

/* Writes a token's query, and its cache row with the value where the update will be. */
static void start_row(const DeltaRule *job, int64_t slot, float *query) {
    int64_t dim = job->key_dim, keys = job->key_heads * dim, heads = job->value_heads;
    float *row = row_of(job, slot), *key = row + job->channels;
    memcpy(row, job->projected + slot * job->channels, job->channels * sizeof(float));
    memcpy(row + job->row_width - heads, job->log_decay + slot * heads, heads * sizeof(float));
    convolve(job, slot, 0, keys, query);
    convolve(job, slot, keys, job->channels - keys, key);
    for (int64_t at = 0; at < keys; at += dim) {
        normalise(query + at, dim, 1 / sqrtf(dim));
        normalise(key + at, dim, 1);
    }
}

/* to = from * decay + the outer products of FOLD keys and their updates. `from` may be NULL. */
APART void fold(const DeltaRule *job, Parts parts, const int32_t *path, const float *from,
                float *to) {
    const float *rows[FOLD];
    float weights[FOLD], log_decay = 0;
    for (int n = FOLD - 1; n >= 0; n--) {
        rows[n] = row_of(job, path[n]);
        weights[n] = log_decay < FORGOTTEN ? 0 : expf(log_decay);
        log_decay += rows[n][parts.log_decay];
    }
    float decay = log_decay < FORGOTTEN ? 0 : expf(log_decay);
    int64_t width = job->value_dim;
    float keys[job->key_dim][FOLD];
    for (int n = 0; n < FOLD; n++)
        for (int64_t i = 0; i < job->key_dim; i++) keys[i][n] = rows[n][parts.key + i];
    for (int64_t column = 0; column < width; column += LANES) {
        int64_t left = width - column;
        Floats updates[FOLD];
        UNROLLED (int n = 0; n < FOLD; n++)
            updates[n] = load_some(rows[n] + parts.update + column, left, 0) * weights[n];
        for (int64_t i = 0; i < job->key_dim; i++) {
            Floats even = from ? load_some(from + i * width + column, left, 0) * decay : all(0);
            Floats odd = all(0);
            UNROLLED (int n = 0; n < FOLD; n += 2) {
                even += updates[n] * keys[i][n];
                odd += updates[n + 1] * keys[i][n + 1];
            }
            save_some(to + i * width + column, left, even + odd);
        }
    }
}

/* Adds `decay` times the state's answers to a key and to a query, for `vectors` of columns. */
INLINE void read_columns(const DeltaRule *job, const float *sums, int vectors, int64_t left,
                         const float *key, const float *query, float decay, float *predicted,
                         float *output) {
    Floats of_key[VECTORS] = {0}, of_query[VECTORS] = {0};
    for (int64_t i = 0; i < job->key_dim; i++, sums += job->value_dim)
        UNROLLED (int v = 0; v < vectors; v++) {
            Floats entries = load_some(sums + v * LANES, left, 0);
            of_key[v] += entries * key[i];
            of_query[v] += entries * query[i];
        }
    UNROLLED (int v = 0; v < vectors; v++, predicted += LANES, output += LANES) {
        save_some(predicted, left, load_some(predicted, left, 0) + of_key[v] * decay);
        save_some(output, left, load_some(output, left, 0) + of_query[v] * decay);
    }
}

/* Turns a token's value into its update, and writes its output. */
APART void step(const DeltaRule *job, Parts parts, int64_t head, int64_t slot, const float *query,
                const int32_t *path, State state) {
    int64_t width = job->value_dim, dim = job->key_dim;
    float *row = row_of(job, slot), *restrict update = row + parts.update;
    float *restrict output = job->y + (slot * job->value_heads + head) * width;
    const float *key = row + parts.key;
    float predicted[width], log_decay = row[parts.log_decay];
    for (int64_t i = 0; i < width; i++) predicted[i] = output[i] = 0;
    int64_t depth = depth_of(job, slot);
    while (depth > state.depth && !(log_decay < FORGOTTEN)) {
        const float *other = row_of(job, path[--depth]);
        if (depth >= state.depth + ROWS_AHEAD) {
            const float *next = row_of(job, path[depth - ROWS_AHEAD]);
            prefetch(next + parts.key, dim * sizeof(float));
            prefetch(next + parts.update, width * sizeof(float));
            __builtin_prefetch(next + parts.log_decay);
        }
        float decay = expf(log_decay), of_key = decay * dot(key, other + parts.key, dim);
        float of_query = decay * dot(query, other + parts.key, dim);
        for (int64_t i = 0; i < width; i++) {
            predicted[i] += of_key * other[parts.update + i];
            output[i] += of_query * other[parts.update + i];
        }
        log_decay += other[parts.log_decay];
    }
    if (state.sums && !(log_decay < FORGOTTEN)) {
        float decay = expf(log_decay);
        int64_t at = 0;
        for (; at + TILE_WIDTH <= width; at += TILE_WIDTH)
            read_columns(job, state.sums + at, VECTORS, LANES, key, query, decay, predicted + at,
                         output + at);
        for (; at < width; at += LANES)
            read_columns(job, state.sums + at, 1, width - at, key, query, decay, predicted + at,
                         output + at);
    }
    float strength = job->strength[slot * job->value_heads + head], own = dot(query, key, dim);
    for (int64_t i = 0; i < width; i++) {
        update[i] = strength * (update[i] - predicted[i]);
        output[i] += own * update[i];
    }
}

/* `path` has room for every key, and `room` for MOST_STATES states. */
static void run_head(const DeltaRule *job, int64_t head, const float *queries, int32_t *path,
                     float *room) {
    int64_t keys = job->key_heads * job->key_dim;
    int64_t key_offset = head / (job->value_heads / job->key_heads) * job->key_dim;
    Parts parts = {.key = job->channels + key_offset,
                   .update = job->channels + keys + head * job->value_dim,
                   .log_decay = job->row_width - job->value_heads + head};
    State states[MOST_STATES + 1] = {{.end = INT64_MAX}}, *top = states;
    for (int64_t slot = 0, known = 0; slot < job->tokens; slot++) {
        const float *cached = cached_state(job, slot, head);
        if (!slot || cached != states->sums ||
            state_length_of(job, slot) != state_length_of(job, slot - 1))
            top = states, top->sums = cached, known = 0;
        int64_t depth = depth_of(job, slot);
        for (int64_t key = slot, at = depth; at >= 0 && (at >= known || path[at] != key); at--) {
            path[at] = key;
            key = parent_of(job, key);
        }
        known = depth + 1;
        while (top->end <= slot) top--;
        while (top->depth + FOLD <= depth) {
            int64_t end = end_of(job, path[top->depth + FOLD - 1]);
            if (end - slot < LEAST_READERS) break;
            State below = *top;
            if (end < below.end && top < states + MOST_STATES) top++;
            float *sums = room + (top - states - 1) * job->key_dim * job->value_dim;
            *top = (State){sums, below.depth + FOLD, smaller(end, below.end)};
            fold(job, parts, path + below.depth, below.sums, sums);
        }
        step(job, parts, head, slot, queries + slot * keys + key_offset, path, *top);
    }
}

void delta_rule(const DeltaRule *job, Worker *worker) {
    int64_t used = worker->used, keys = job->key_heads * job->key_dim;
    int64_t states = MOST_STATES * job->key_dim * job->value_dim;
    float *queries = SHARED(float, job->tokens, keys);
    FOR_TASKS (slot, job->tokens) start_row(job, slot, queries + slot * keys);
    float *room = own_memory(worker, states * sizeof(float) + job->key_count * sizeof(int32_t));
    FOR_TASKS (head, job->value_heads)
        run_head(job, head, queries, (int32_t *)(room + states), room);
    worker->used = used;
}
