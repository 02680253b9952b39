/* Attention for a few queries, which is bound by reading the KV cache.

   A query's keys are cut into parts, so that any number of threads can share them. A task reads the
   rows of one part once, for all the heads, and the parts' softmaxes are joined at the end. The
   cuts depend only on the query's own keys, and so does its result. */
#include "attention.h"

enum {
    KEYS = 32, /* at a time */
    KEY_VECTORS = KEYS / LANES,
    MOST_PARTS = 64,
    MOST_HEADS = 4, /* that share each load of a key or a value */
};

/* The keys that each query sees, and what each part of them gives. */
typedef struct {
    int32_t *keys;   /* [tokens, key_count]: indices */
    int32_t *counts; /* [tokens] */
    /* [tokens, most_parts, heads, vectors + 2]: the weighted sum of values, the sums of weights in
       each lane, and the peak score in every lane. */
    Floats *results;
    int64_t most_parts, vectors;
} Parts;

static int32_t find_visible(const Attention *job, int64_t token, int32_t *found) {
    int64_t total = job->key_count;
    const int32_t *first = job->keys + total, *end = first + total, *positions = end + total;
    int32_t slot = job->queries[token], position = job->queries[job->query.tokens + token];
    int32_t count = 0;
    for (int32_t key = 0; key < total; key += LANES) {
        if (key + LANES <= total) { /* Nearly every run of keys is seen whole, or not at all. */
            Ints distances = position - (Ints)load(positions + key);
            Ints visible = ((Ints)load(first + key) <= slot) & (slot < (Ints)load(end + key)) &
                           (distances < job->window) & (distances > -job->window);
            if (!any(visible)) continue;
            if (!any(~visible)) {
                save(found + count, (Floats)(lane_numbers() + key));
                count += LANES;
                continue;
            }
        }
        for (int32_t i = key; i < smaller(key + LANES, total); i++)
            if (first[i] <= slot && slot < end[i] && abs(position - positions[i]) < job->window)
                found[count++] = i;
    }
    return count;
}

static int64_t part_size(int64_t count) {
    return KEYS * larger(pieces(count, KEYS * MOST_PARTS), 1);
}

static int64_t part_count(const Parts *parts, int64_t token) {
    return pieces(parts->counts[token], part_size(parts->counts[token]));
}

static Floats *results_of(const Attention *job, const Parts *parts, int64_t token, int64_t part) {
    int64_t index = token * parts->most_parts + part;
    return parts->results + index * job->query.heads * (parts->vectors + 2);
}

typedef struct {
    const int32_t *keys;
    int64_t count;
} Span;

/* Tasks go through the tokens for each part, so that keys which they share are still cached. */
static Span span_of(const Attention *job, const Parts *parts, int64_t task) {
    int64_t token = task % job->query.tokens, part = task / job->query.tokens;
    int64_t size = part_size(parts->counts[token]), first = part * size;
    int64_t count = larger(smaller(size, parts->counts[token] - first), 0);
    return (Span){parts->keys + token * job->key_count + first, count};
}

/* Up to KEYS keys. Spare entries repeat the last. */
typedef struct {
    const uint8_t *rows[KEYS];
    const uint8_t *next[KEYS]; /* the rows to ask for, as the same places in these are read */
    int32_t distances[KEYS];
    int count;
} Keys;

static void find_rows(const Attention *job, Span span, const uint8_t **rows) {
    for (int i = 0; i < KEYS; i++)
        rows[i] = row_at(job, job->keys[span.keys[smaller(i, span.count - 1)]]);
}

INLINE Floats load_ahead(const bool is_bfloat16, const Keys *keys, int key, int64_t offset) {
    __builtin_prefetch(keys->next[key] + offset, 0, 2);
    return load_entries(is_bfloat16, keys->rows[key] + offset);
}

/* The lanes of products[head][key] add up to the score. */
INLINE void multiply_keys(const bool is_bfloat16, const int heads, const Keys *keys, int64_t offset,
                          const Floats *query, int64_t vectors, Floats products[][KEYS]) {
    for (int first = 0; first < KEYS; first += VECTORS) {
        Floats tile[MOST_HEADS][VECTORS] = {0};
        for (int64_t v = 0; v < vectors; v++)
            UNROLLED (int i = 0; i < VECTORS; i++) {
                int64_t at = offset + v * LANES * entry_bytes(is_bfloat16);
                Floats key = load_ahead(is_bfloat16, keys, first + i, at);
                UNROLLED (int h = 0; h < heads; h++) tile[h][i] += query[h * vectors + v] * key;
            }
        UNROLLED (int h = 0; h < heads; h++)
            UNROLLED (int i = 0; i < VECTORS; i++) products[h][first + i] = tile[h][i];
    }
}

/* Writes one head's weights, and fades what its `result` holds of the earlier keys. */
APART void weigh(const Attention *job, const Keys *keys, int32_t head, const Floats *products,
                 float *weights, Floats *result, int64_t vectors) {
    Floats scores[KEY_VECTORS], peak = result[vectors + 1];
    UNROLLED (int v = 0; v < KEY_VECTORS; v++) {
        Floats own[LANES];
        UNROLLED (int i = 0; i < LANES; i++) own[i] = products[v * LANES + i];
        Ints distances = (Ints)load(keys->distances + v * LANES);
        scores[v] = adjust(job, sum_each(own), head + (Ints){0}, distances);
        peak = at_least(peak, scores[v]);
    }
    peak = all(greatest_lane(peak));
    if (peak[0] > result[vectors + 1][0]) {
        Floats fade = exponential(result[vectors + 1] - peak);
        for (int64_t v = 0; v <= vectors; v++) result[v] *= fade;
        result[vectors + 1] = peak;
    }
    UNROLLED (int v = 0; v < KEY_VECTORS; v++) {
        Ints is_key = lane_numbers() + v * LANES < keys->count;
        Floats own = choose(is_key, exponential(scores[v] - peak), all(0));
        save(weights + v * LANES, own);
        result[vectors] += own;
    }
}

/* Adds `width` vectors of the values to each head's result, which lie `stride` apart. */
INLINE void mix_values(const bool is_bfloat16, const int heads, const int width, const Keys *keys,
                       int64_t offset, float weights[][KEYS], Floats *results, int64_t stride) {
    Floats tile[MOST_HEADS][VECTORS] = {0};
    for (int i = 0; i < KEYS; i++)
        UNROLLED (int v = 0; v < width; v++) {
            int64_t at = offset + v * LANES * entry_bytes(is_bfloat16);
            Floats value = load_ahead(is_bfloat16, keys, i, at);
            UNROLLED (int h = 0; h < heads; h++) tile[h][v] += weights[h][i] * value;
        }
    UNROLLED (int h = 0; h < heads; h++)
        UNROLLED (int v = 0; v < width; v++) results[h * stride + v] += tile[h][v];
}

/* `heads` heads from `first` on share a key/value head. */
INLINE void attend_heads(const bool is_bfloat16, const int heads, const Attention *job,
                         const Keys *keys, int64_t first, const Floats *queries, Floats *results) {
    const int64_t vectors = job->query.head_dim / LANES, stride = vectors + 2;
    const int64_t vector_bytes = LANES * entry_bytes(is_bfloat16);
    int64_t offset = first / (job->query.heads / job->kv_heads) * vectors * vector_bytes;
    Floats products[MOST_HEADS][KEYS];
    float weights[MOST_HEADS][KEYS];
    multiply_keys(is_bfloat16, heads, keys, offset, queries + first * vectors, vectors, products);
    results += first * stride;
    for (int h = 0; h < heads; h++)
        weigh(job, keys, (int32_t)(first + h), products[h], weights[h], results + h * stride,
              vectors);
    offset += job->kv_heads * vectors * vector_bytes;
    int64_t v = 0;
    for (; v + VECTORS <= vectors; v += VECTORS)
        mix_values(is_bfloat16, heads, VECTORS, keys, offset + v * vector_bytes, weights,
                   results + v, stride);
    for (; v < vectors; v++)
        mix_values(is_bfloat16, heads, 1, keys, offset + v * vector_bytes, weights, results + v,
                   stride);
}

APART void attend_keys(const Attention *job, const Keys *keys, const Floats *queries,
                       Floats *results) {
    int64_t group = job->query.heads / job->kv_heads;
    int64_t most = pieces(group, pieces(group, MOST_HEADS));
    for (int64_t head = 0, count; head < job->query.heads; head += count) {
        count = smaller(most, group - head % group);
        UNROLLED (int heads = 1; heads <= MOST_HEADS; heads++)
            if (heads == count && job->store.is_bfloat16)
                attend_heads(true, heads, job, keys, head, queries, results);
            else if (heads == count)
                attend_heads(false, heads, job, keys, head, queries, results);
    }
}

static void attend_part(const Attention *job, const Parts *parts, int64_t task, Floats *queries) {
    Span span = span_of(job, parts, task);
    if (!span.count) return;
    int64_t tokens = job->query.tokens, token = task % tokens, vectors = parts->vectors;
    Floats *results = results_of(job, parts, token, task / tokens);
    for (int64_t head = 0; head < job->query.heads; head++) {
        rotate(&job->query, token, head, job->scale, (float *)(queries + head * vectors));
        Floats *result = results + head * (vectors + 2);
        for (int64_t v = 0; v <= vectors; v++) result[v] = all(0);
        result[vectors + 1] = all(MASK_VALUE);
    }
    while (span.count > 0) {
        Keys keys;
        keys.count = (int)smaller(KEYS, span.count);
        for (int i = 0; i < KEYS; i++) {
            int64_t key = span.keys[smaller(i, keys.count - 1)];
            keys.distances[i] = job->queries[tokens + token] - job->keys[3 * job->key_count + key];
        }
        Span rest = {span.keys + keys.count, span.count - keys.count};
        Span next = rest.count ? rest : span_of(job, parts, task + 1);
        find_rows(job, span, keys.rows);
        find_rows(job, next.count ? next : span, keys.next);
        attend_keys(job, &keys, queries, results);
        span = rest;
    }
}

static void join_parts(const Attention *job, const Parts *parts, int64_t token, int64_t head) {
    int64_t vectors = parts->vectors, count = part_count(parts, token);
    int64_t stride = job->query.heads * (vectors + 2);
    const Floats *results = results_of(job, parts, token, 0) + head * (vectors + 2);
    Floats sink = all(job->sinks ? job->sinks[head] : MASK_VALUE), peak = sink;
    Floats fades[MOST_PARTS], total = {0};
    for (int64_t i = 0; i < count; i++) peak = at_least(peak, results[i * stride + vectors + 1]);
    for (int64_t i = 0; i < count; i++) {
        fades[i] = exponential(results[i * stride + vectors + 1] - peak);
        total += results[i * stride + vectors] * fades[i];
    }
    float sum = sum_lanes(total) + (job->sinks ? exponential(sink - peak)[0] : 0);
    for (int64_t v = 0; v < vectors; v++) {
        Floats mixed = {0};
        for (int64_t i = 0; i < count; i++) mixed += results[i * stride + v] * fades[i];
        save(job->y + ((token * job->query.heads + head) * vectors + v) * LANES, mixed / sum);
    }
}

static int64_t most_parts_seen(const Attention *job, const Parts *parts) {
    int64_t most = 1;
    for (int64_t token = 0; token < job->query.tokens; token++)
        most = larger(most, part_count(parts, token));
    return most;
}

void attend_few(const Attention *job, Worker *worker) {
    int64_t used = worker->used, tokens = job->query.tokens, heads = job->query.heads;
    Parts parts = {.most_parts = smaller(MOST_PARTS, pieces(job->key_count, KEYS)),
                   .vectors = job->query.head_dim / LANES};
    parts.keys = SHARED(int32_t, tokens, job->key_count);
    parts.counts = SHARED(int32_t, tokens, 1);
    parts.results = SHARED(Floats, tokens, parts.most_parts * heads * (parts.vectors + 2));
    FOR_ROWS (token, tokens, job->key_count)
        parts.counts[token] = find_visible(job, token, parts.keys + token * job->key_count);
    Floats *queries = own_memory(worker, heads * parts.vectors * sizeof(Floats));
    FOR_TASKS (task, most_parts_seen(job, &parts) * tokens) attend_part(job, &parts, task, queries);
    FOR_ROWS (task, tokens * heads, parts.most_parts * job->query.head_dim)
        join_parts(job, &parts, task / heads, task % heads);
    worker->used = used;
}
