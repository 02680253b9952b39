/* Attention for a block of queries over only the keys that one of them sees, with a running
   softmax. Each lane is one head of one query, and the lanes of a block share a key/value head,
   so keys and values are read where they lie and nothing is summed across lanes. */
#include <stdlib.h>

#include "vector.h"

enum {
    CHUNK = 8 * TILE_ROWS, /* keys at a time: their scores stay in the first-level cache */
    VALUE_ROWS = 4,
    FEW_QUERIES = 64, /* so few are decoding: they share few keys, so narrow blocks waste less */
};

typedef Floats Row[VECTORS];

typedef struct {
    Ints slots[VECTORS], positions[VECTORS], heads[VECTORS];
    Row peak, total, scores[CHUNK];
    Row *query, *mixed; /* [head_dim] each */
    const float *rows[CHUNK];
    int32_t keys[CHUNK];
} Block;

/* scores[key] = key . query. Rows past `count` repeat the first, and are not read afterwards. */
INLINE void multiply_keys(const int vectors, Block *block, int count, int64_t head_dim) {
    for (int first = 0; first < count; first += TILE_ROWS) {
        const float *keys[TILE_ROWS];
        Floats tile[TILE_ROWS][VECTORS] = {0};
        UNROLLED (int r = 0; r < TILE_ROWS; r++)
            keys[r] = block->rows[first + r < count ? first + r : 0];
        for (int64_t d = 0; d < head_dim; d++)
            UNROLLED (int r = 0; r < TILE_ROWS; r++)
                UNROLLED (int v = 0; v < vectors; v++)
                    tile[r][v] += keys[r][d] * block->query[d][v];
        UNROLLED (int r = 0; r < TILE_ROWS; r++)
            UNROLLED (int v = 0; v < vectors; v++) block->scores[first + r][v] = tile[r][v];
    }
}

APART void score_chunk(int vectors, Block *block, int count, int64_t head_dim) {
    if (vectors == 1) multiply_keys(1, block, count, head_dim);
    if (vectors == VECTORS) multiply_keys(VECTORS, block, count, head_dim);
}

/* Turns the scores in one vector of lanes into weights. Returns how much earlier ones fade. */
INLINE Floats weigh(const Attention *job, Block *block, int count, int v) {
    const int32_t *first = job->keys + job->key_count, *end = first + job->key_count;
    const int32_t *position = end + job->key_count;
    Floats peak = block->peak[v], total = {0};
    for (int i = 0; i < count; i++) {
        int32_t key = block->keys[i];
        Ints slots = block->slots[v], distances = block->positions[v] - position[key];
        Floats scores = block->scores[i][v] * job->scale;
        if (job->cap) scores = (2 * sigmoid(scores * (2 / job->cap)) - 1) * job->cap;
        if (job->bias)
            for (int lane = 0; lane < LANES; lane++)
                scores[lane] += job->bias[block->heads[v][lane] * (2 * job->reach + 1) +
                                          job->reach + distances[lane]];
        Ints visible = (slots >= first[key]) & (slots < end[key]) & (distances < job->window);
        block->scores[i][v] = choose(visible, scores, all(MASK_VALUE));
        peak = at_least(peak, block->scores[i][v]);
    }
    for (int i = 0; i < count; i++)
        total += block->scores[i][v] = exponential(block->scores[i][v] - peak);
    Floats fade = exponential(block->peak[v] - peak);
    block->peak[v] = peak;
    block->total[v] = block->total[v] * fade + total;
    return fade;
}

/* Entries `d` to `d + height` of the result gain those of the values, which lie at `offset`. */
INLINE void mix_values(const int vectors, const int height, Block *block, int count, int64_t offset,
                       int64_t d, const Floats *fade) {
    Floats tile[VALUE_ROWS][VECTORS] = {0};
    for (int i = 0; i < count; i++)
        UNROLLED (int r = 0; r < height; r++)
            UNROLLED (int v = 0; v < vectors; v++)
                tile[r][v] += block->rows[i][offset + d + r] * block->scores[i][v];
    UNROLLED (int r = 0; r < height; r++)
        UNROLLED (int v = 0; v < vectors; v++)
            block->mixed[d + r][v] = block->mixed[d + r][v] * fade[v] + tile[r][v];
}

INLINE void take_chunk(const int vectors, const Attention *job, Block *block, int count) {
    int64_t head_dim = job->query.head_dim, values = job->kv_heads * head_dim, d = 0;
    score_chunk(vectors, block, count, head_dim);
    Row fade;
    for (int v = 0; v < vectors; v++) fade[v] = weigh(job, block, count, v);
    for (; d + VALUE_ROWS <= head_dim; d += VALUE_ROWS)
        mix_values(vectors, VALUE_ROWS, block, count, values, d, fade);
    for (; d < head_dim; d++) mix_values(vectors, 1, block, count, values, d, fade);
}

/* Lane i is pair `first + i`, counting (query, head in its group) pairs. Spare ones repeat the
 * last. */
INLINE void attend_block(const int vectors, const Attention *job, Block *block, int64_t kv_head,
                         int64_t first) {
    const Heads *query = &job->query;
    int64_t head_dim = query->head_dim, group = query->heads / job->kv_heads;
    int lanes = (int)smaller(vectors * LANES, query->tokens * group - first);
    int32_t nearest = INT32_MAX;
    for (int lane = 0; lane < vectors * LANES; lane++) {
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
    for (int v = 0; v < vectors; v++) block->peak[v] = all(MASK_VALUE), block->total[v] = all(0);
    for (int lane = 0; job->sinks && lane < vectors * LANES; lane++) {
        int v = lane / LANES, at = lane % LANES;
        block->peak[v][at] = job->sinks[block->heads[v][at]], block->total[v][at] = 1;
    }

    int32_t first_slot = block->slots[0][0], last_slot = block->slots[vectors - 1][LANES - 1];
    const int32_t *keys = job->keys;
    int64_t total = job->key_count;
    for (int64_t key = 0; key < total;) {
        int count = 0;
        for (; key < total && count < CHUNK; key++) {
            if (keys[total + key] > last_slot || keys[2 * total + key] <= first_slot) continue;
            if (nearest - keys[3 * total + key] >= job->window) continue;
            block->keys[count] = (int32_t)key;
            block->rows[count++] =
                job->store + (keys[key] * 2 * job->kv_heads + kv_head) * head_dim;
        }
        if (count) take_chunk(vectors, job, block, count);
    }

    for (int64_t d = 0; d < head_dim; d++)
        for (int v = 0; v < vectors; v++) block->mixed[d][v] /= block->total[v];
    for (int lane = 0; lane < lanes; lane++) {
        int v = lane / LANES, at = lane % LANES;
        float *y =
            job->y + ((first + lane) / group * query->heads + block->heads[v][at]) * head_dim;
        for (int64_t d = 0; d < head_dim; d++) y[d] = block->mixed[d][v][at];
    }
}

bool attend(const Attention *job, int threads) {
    int64_t head_dim = job->query.head_dim,
            width = job->query.tokens <= FEW_QUERIES ? LANES : PANEL;
    int64_t blocks = pieces(job->query.tokens * (job->query.heads / job->kv_heads), width);
    bool allocated = true;
#pragma omp parallel num_threads(threads) reduction(&& : allocated)
    {
        Block block = {.query = aligned_alloc(sizeof(Row), 2 * head_dim * sizeof(Row))};
        allocated = block.query != NULL;
        block.mixed = allocated ? block.query + head_dim : NULL;
#pragma omp for schedule(dynamic)
        for (int64_t task = 0; task < blocks * job->kv_heads; task++) {
            int64_t kv_head = task / blocks,
                    first = (blocks - 1 - task % blocks) * width; /* long ones first */
            if (allocated && width == LANES) attend_block(1, job, &block, kv_head, first);
            if (allocated && width == PANEL) attend_block(VECTORS, job, &block, kv_head, first);
        }
        free(block.query);
    }
    return allocated;
}
