/* Attention over only the keys that a query sees, read where they lie, with a running softmax.

   Many queries go in blocks. Each lane is one head of one query, and the lanes of a block share a
   key/value head, so nothing is summed across lanes. A few queries, as in decoding, share few keys
   and would leave most lanes idle, so each head of each goes alone, with a key in each lane. */
#include "vector.h"

enum {
    CHUNK = 8 * TILE_ROWS, /* keys at a time: their scores stay in the first-level cache */
    VALUE_ROWS = 4,
    FEW_QUERIES = 64,
};

typedef Floats Row[VECTORS];

typedef struct {
    Ints slots[VECTORS], positions[VECTORS], heads[VECTORS];
    Row peak, total, scores[CHUNK];
    Row *query, *mixed; /* [head_dim] each */
    const float *rows[CHUNK];
    int32_t keys[CHUNK];
} Queries;

/* Applies the scale, the cap and the bias to products of queries and keys. */
INLINE Floats adjust(const Attention *job, Floats products, Ints heads, Ints distances) {
    Floats scores = products * job->scale;
    if (job->cap) scores = (2 * sigmoid(scores * (2 / job->cap)) - 1) * job->cap;
    if (job->bias)
        for (int lane = 0; lane < LANES; lane++)
            scores[lane] +=
                job->bias[heads[lane] * (2 * job->reach + 1) + job->reach + distances[lane]];
    return scores;
}

/* ---- Many queries ---- */

/* scores[key] = key . query. Rows past `count` repeat the first, and are not read afterwards. */
APART void multiply_keys(Queries *block, int count, int64_t head_dim) {
    for (int first = 0; first < count; first += TILE_ROWS) {
        const float *keys[TILE_ROWS];
        Floats tile[TILE_ROWS][VECTORS] = {0};
        UNROLLED (int r = 0; r < TILE_ROWS; r++)
            keys[r] = block->rows[first + r < count ? first + r : 0];
        for (int64_t d = 0; d < head_dim; d++)
            UNROLLED (int r = 0; r < TILE_ROWS; r++)
                UNROLLED (int v = 0; v < VECTORS; v++)
                    tile[r][v] += keys[r][d] * block->query[d][v];
        UNROLLED (int r = 0; r < TILE_ROWS; r++)
            UNROLLED (int v = 0; v < VECTORS; v++) block->scores[first + r][v] = tile[r][v];
    }
}

/* Turns the scores into weights. `fade` gets how much the earlier ones fade. */
APART void weigh(const Attention *shared, Queries *block, int count, Floats *fade) {
    const Attention job = *shared;
    const int32_t *first = job.keys + job.key_count, *end = first + job.key_count;
    const int32_t *position = end + job.key_count;
    int32_t first_slot = block->slots[0][0], last_slot = block->slots[VECTORS - 1][LANES - 1];
    bool is_plain = !job.cap && !job.bias && job.window == INT32_MAX;
    Row peak, total = {0};
    UNROLLED (int v = 0; v < VECTORS; v++) peak[v] = block->peak[v];
    for (int i = 0; i < count; i++) {
        int32_t key = block->keys[i];
        Floats *scores = block->scores[i];
        if (is_plain && first[key] <= first_slot && last_slot < end[key]) { /* every lane sees it */
            UNROLLED (int v = 0; v < VECTORS; v++) scores[v] *= job.scale;
        } else {
            for (int v = 0; v < VECTORS; v++) {
                Ints slots = block->slots[v], distances = block->positions[v] - position[key];
                Ints visible =
                    (slots >= first[key]) & (slots < end[key]) & (distances < job.window);
                Floats adjusted = adjust(&job, scores[v], block->heads[v], distances);
                scores[v] = choose(visible, adjusted, all(MASK_VALUE));
            }
        }
        UNROLLED (int v = 0; v < VECTORS; v++) peak[v] = at_least(peak[v], scores[v]);
    }
    for (int i = 0; i < count; i++)
        UNROLLED (int v = 0; v < VECTORS; v++)
            total[v] += block->scores[i][v] = exponential(block->scores[i][v] - peak[v]);
    UNROLLED (int v = 0; v < VECTORS; v++) {
        fade[v] = exponential(block->peak[v] - peak[v]);
        block->peak[v] = peak[v];
        block->total[v] = block->total[v] * fade[v] + total[v];
    }
}

/* Entries `d` to `d + height` of the result gain those of the values, which lie at `offset`. */
INLINE void mix_values(const int height, Queries *block, int count, int64_t offset, int64_t d,
                       const Floats *fade) {
    Floats tile[VALUE_ROWS][VECTORS] = {0};
    for (int i = 0; i < count; i++)
        UNROLLED (int r = 0; r < height; r++)
            UNROLLED (int v = 0; v < VECTORS; v++)
                tile[r][v] += block->rows[i][offset + d + r] * block->scores[i][v];
    UNROLLED (int r = 0; r < height; r++)
        UNROLLED (int v = 0; v < VECTORS; v++)
            block->mixed[d + r][v] = block->mixed[d + r][v] * fade[v] + tile[r][v];
}

APART void take_chunk(const Attention *job, Queries *block, int count) {
    int64_t head_dim = job->query.head_dim, values = job->kv_heads * head_dim, d = 0;
    multiply_keys(block, count, head_dim);
    Row fade;
    weigh(job, block, count, fade);
    for (; d + VALUE_ROWS <= head_dim; d += VALUE_ROWS)
        mix_values(VALUE_ROWS, block, count, values, d, fade);
    for (; d < head_dim; d++) mix_values(1, block, count, values, d, fade);
}

/* Lane i is pair `first + i`, counting (query, head in its group) pairs. Spare ones repeat the
 * last. */
INLINE void attend_block(const Attention *job, Queries *block, int64_t kv_head, int64_t first) {
    const Heads *query = &job->query;
    int64_t head_dim = query->head_dim, group = query->heads / job->kv_heads;
    int lanes = (int)smaller(PANEL, query->tokens * group - first);
    int32_t nearest = INT32_MAX;
    for (int lane = 0; lane < PANEL; lane++) {
        int64_t pair = first + smaller(lane, lanes - 1), token = pair / group;
        int v = lane / LANES, at = lane % LANES;
        block->slots[v][at] = job->queries[token];
        block->positions[v][at] = job->queries[query->tokens + token];
        block->heads[v][at] = (int32_t)(kv_head * group + pair % group);
        nearest = (int32_t)smaller(nearest, block->positions[v][at]);
        float *rotated = (float *)block->mixed; /* not yet in use */
        rotate(query, token, block->heads[v][at], rotated);
        for (int64_t d = 0; d < head_dim; d++) block->query[d][v][at] = rotated[d];
    }
    memset(block->mixed, 0, head_dim * sizeof(Row));
    for (int v = 0; v < VECTORS; v++) block->peak[v] = all(MASK_VALUE), block->total[v] = all(0);
    for (int lane = 0; job->sinks && lane < PANEL; lane++) {
        int v = lane / LANES, at = lane % LANES;
        block->peak[v][at] = job->sinks[block->heads[v][at]], block->total[v][at] = 1;
    }

    int32_t first_slot = block->slots[0][0], last_slot = block->slots[VECTORS - 1][LANES - 1];
    const int32_t *keys = job->keys;
    int64_t total = job->key_count;
    for (int64_t key = 0; key < total;) {
        int count = 0;
        for (; key < total && count < CHUNK; key++) {
            if (keys[total + key] > last_slot || keys[2 * total + key] <= first_slot) continue;
            if (nearest - keys[3 * total + key] >= job->window) continue;
            block->keys[count] = (int32_t)key;
            block->rows[count++] =
                job->store + (keys[key] * (2 * job->kv_heads) + kv_head) * head_dim;
        }
        if (count) take_chunk(job, block, count);
    }

    for (int64_t d = 0; d < head_dim; d++)
        for (int v = 0; v < VECTORS; v++) block->mixed[d][v] /= block->total[v];
    for (int lane = 0; lane < lanes; lane++) {
        int v = lane / LANES, at = lane % LANES;
        float *y =
            job->y + ((first + lane) / group * query->heads + block->heads[v][at]) * head_dim;
        for (int64_t d = 0; d < head_dim; d++) y[d] = block->mixed[d][v][at];
    }
}

static void attend_many(const Attention *job, Row *scratch) {
    int64_t blocks = pieces(job->query.tokens * (job->query.heads / job->kv_heads), PANEL);
    Queries block;
    block.query = scratch, block.mixed = scratch + job->query.head_dim;
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < blocks * job->kv_heads; task++) /* the long ones come first */
        attend_block(job, &block, task / blocks, (blocks - 1 - task % blocks) * PANEL);
}

/* ---- A few queries ---- */

/* The keys that one query sees. Both lists end with 2 * LANES repeats of their last entry. */
typedef struct {
    int32_t *rows, *distances;
    int64_t count;
} Visible;

static void find_visible(const Attention *job, int64_t token, Visible *visible) {
    int64_t total = job->key_count, count = 0;
    const int32_t *rows = job->keys, *first = rows + total, *end = first + total;
    int32_t slot = job->queries[token], position = job->queries[job->query.tokens + token];
    for (int64_t start = 0; start < total; start += CHUNK) {
        int64_t stop = smaller(start + CHUNK, total);
        int any = 0; /* Most keys belong to other sequences, and this loop is vectorised. */
        for (int64_t key = start; key < stop; key++)
            any |= (first[key] <= slot) & (slot < end[key]);
        for (int64_t key = start; any && key < stop; key++) {
            int32_t distance = position - end[total + key];
            visible->rows[count] = rows[key], visible->distances[count] = distance;
            count += (first[key] <= slot) & (slot < end[key]) & (distance < job->window);
        }
    }
    for (int64_t i = count; count && i < count + 2 * LANES; i++)
        visible->rows[i] = visible->rows[i - 1], visible->distances[i] = visible->distances[i - 1];
    visible->count = count;
}

/* `query` and `mixed` have room for one head. Unless `is_cached`, keys are asked for ahead. */
APART void attend_head(const Attention *job, const Visible *visible, int64_t token, int32_t head,
                       bool is_cached, Floats *query, Floats *mixed) {
    int64_t head_dim = job->query.head_dim, vectors = head_dim / LANES;
    int64_t values = job->kv_heads * head_dim;
    const float *store = job->store + head / (job->query.heads / job->kv_heads) * head_dim;
    rotate(&job->query, token, head, (float *)query);
    for (int64_t v = 0; v < vectors; v++) mixed[v] = all(0);
    Floats total = {job->sinks ? 1 : 0};
    float peak = job->sinks ? job->sinks[head] : MASK_VALUE;
    for (int64_t first = 0; first < visible->count; first += LANES) {
        const float *rows[LANES];
        Floats products[LANES];
        UNROLLED (int i = 0; i < LANES; i++) {
            rows[i] = store + visible->rows[first + i] * (2 * values);
            products[i] = all(0);
        }
        for (int i = 0; !is_cached && i < LANES; i++) {
            const float *next = store + visible->rows[first + LANES + i] * (2 * values);
            for (int64_t d = 0; d < head_dim; d += CACHE_LINE / sizeof(float))
                __builtin_prefetch(next + d), __builtin_prefetch(next + values + d);
        }
        for (int64_t v = 0; v < vectors; v++)
            UNROLLED (int i = 0; i < LANES; i++)
                products[i] += query[v] * load(rows[i] + v * LANES);

        Ints distances, is_key = lane_numbers() < (int32_t)(visible->count - first);
        memcpy(&distances, visible->distances + first, sizeof distances);
        Floats scores = adjust(job, sum_each(products), head + (Ints){0}, distances);
        float greatest = greatest_lane(at_least(scores, all(peak)));
        Floats fade = exponential(all(peak - greatest));
        Floats weights = choose(is_key, exponential(scores - greatest), all(0));
        peak = greatest, total = total * fade + weights;
        for (int64_t v = 0; v < vectors; v++) {
            Floats sums[2] = {mixed[v] * fade};
            UNROLLED (int i = 0; i < LANES; i++)
                sums[i % 2] += weights[i] * load(rows[i] + values + v * LANES);
            mixed[v] = sums[0] + sums[1];
        }
    }
    float *y = job->y + (token * job->query.heads + head) * head_dim, sum = sum_lanes(total);
    for (int64_t v = 0; v < vectors; v++) save_some(y + v * LANES, LANES, mixed[v] / sum);
}

static void attend_few(const Attention *job, Floats *scratch) {
    int64_t heads = job->query.heads, vectors = job->query.head_dim / LANES, last = -1;
    Visible visible = {.rows = (int32_t *)(scratch + 2 * vectors)};
    visible.distances = visible.rows + job->key_count + 2 * LANES;
#pragma omp for schedule(static)
    for (int64_t task = 0; task < job->query.tokens * heads; task++) {
        int64_t token = task / heads, head = task % heads;
        bool is_cached = token == last && head % (heads / job->kv_heads);
        if (token != last) find_visible(job, last = token, &visible);
        attend_head(job, &visible, token, (int32_t)head, is_cached, scratch, scratch + vectors);
    }
}

Needs attention_needs(int64_t head_dim, int64_t key_count) {
    return (Needs){0, 2 * (head_dim * sizeof(Row) + (key_count + 2 * LANES) * sizeof(int32_t))};
}

void attend(const Attention *job, Scratch scratch) {
    if (job->query.tokens <= FEW_QUERIES && job->query.head_dim % LANES == 0)
        attend_few(job, scratch.own);
    else
        attend_many(job, scratch.own);
}
