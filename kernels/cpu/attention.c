/* Attention over only the keys that a query sees, with a running softmax.

   Many queries go in blocks. Each lane is one head of one query, and the lanes of a block share a
   key/value head, so nothing is summed across lanes. A few queries go to decode_attention.c. */
#include "attention.h"

enum {
    KEYS = 8 * TILE_ROWS, /* at a time: their scores stay in the first-level cache */
    FEW_QUERIES = 64,
};

static void store_entries(const float *x, int64_t count, Store store, int64_t at) {
    if (store.is_bfloat16)
        for (int64_t i = 0; i < count; i += LANES)
            save_bfloat16((uint16_t *)store.rows + at + i, count - i,
                          load_some(x + i, count - i, 0));
    else
        memcpy((float *)store.rows + at, x, count * sizeof(float));
}

void store_rows(const Heads *key, const float *value, const int32_t *rows, Store store,
                Worker *worker) {
    int64_t width = key->heads * key->head_dim;
    float *rotated = own_memory(worker, width * sizeof(float));
    FOR_ROWS (token, key->tokens, 2 * width) {
        for (int64_t head = 0; head < key->heads; head++)
            rotate(key, token, head, 1, rotated + head * key->head_dim);
        store_entries(rotated, width, store, rows[token] * 2 * width);
        store_entries(value + token * width, width, store, rows[token] * 2 * width + width);
    }
}

typedef Floats Row[VECTORS];

/* Some keys that a block sees. */
typedef struct {
    int32_t indices[KEYS];
    const uint8_t *rows[KEYS]; /* each starts at the block's key/value head */
    int count;
} Keys;

typedef struct {
    Ints slots[VECTORS], positions[VECTORS], heads[VECTORS];
    Row peak, total, scores[KEYS];
    Row *query, *mixed; /* [padded] each */
    /* [KEYS, padded]: keys or values. Where they are stored, all would want the same cache sets. */
    float *entries;
    int64_t head_dim, padded; /* the second is a multiple of LANES */
    int64_t head_bytes;       /* in the KV cache */
} Queries;

/* Copies what lies `offset` bytes into each row, and fills out the last tile with zeros. */
APART void gather(Queries *block, const Keys *keys, bool is_bfloat16, int64_t offset) {
    const int64_t head_dim = block->head_dim, padded = block->padded;
    const int64_t size = entry_bytes(is_bfloat16), count = keys->count;
    float *to = block->entries;
    for (int i = 0; i < count; i++, to += padded) {
        const uint8_t *from = keys->rows[i] + offset;
        int64_t d = 0;
        for (; d + LANES <= head_dim; d += LANES)
            save(to + d, load_entries(is_bfloat16, from + d * size));
        if (d < head_dim) {
            uint8_t rest[sizeof(Floats)] = {0};
            memcpy(rest, from + d * size, (head_dim - d) * size);
            save(to + d, load_entries(is_bfloat16, rest));
        }
    }
    memset(to, 0, (round_up(count, TILE_ROWS) - count) * padded * sizeof(float));
}

/* scores[key] = key . query. Meanwhile, the keys and values of `next` are asked for. */
APART void multiply_keys(Queries *block, int count, const Keys *next, int64_t values) {
    const int64_t head_dim = block->head_dim, padded = block->padded;
    for (int first = 0; first < count; first += TILE_ROWS) {
        for (int i = first; i < first + TILE_ROWS && i < next->count; i++)
            for (int64_t at = 0; at < block->head_bytes; at += CACHE_LINE) {
                __builtin_prefetch(next->rows[i] + at, 0, 2);
                __builtin_prefetch(next->rows[i] + values + at, 0, 2);
            }
        const float *keys = block->entries + first * padded;
        Floats tile[TILE_ROWS][VECTORS] = {0};
        for (int64_t d = 0; d < head_dim; d++)
            UNROLLED (int r = 0; r < TILE_ROWS; r++)
                UNROLLED (int v = 0; v < VECTORS; v++)
                    tile[r][v] += keys[r * padded + d] * block->query[d][v];
        UNROLLED (int r = 0; r < TILE_ROWS; r++)
            UNROLLED (int v = 0; v < VECTORS; v++) block->scores[first + r][v] = tile[r][v];
    }
}

/* Turns the scores into weights. `fade` gets how much the earlier ones fade. */
APART void weigh(const Attention *shared, Queries *block, const Keys *keys, Floats *fade) {
    const Attention job = *shared;
    const int32_t *first = job.keys + job.key_count, *end = first + job.key_count;
    const int32_t *position = end + job.key_count;
    int32_t first_slot = block->slots[0][0], last_slot = block->slots[VECTORS - 1][LANES - 1];
    bool is_plain = !job.cap && !job.bias && job.window == INT32_MAX;
    int count = keys->count;
    Row peak, total = {0};
    UNROLLED (int v = 0; v < VECTORS; v++) peak[v] = block->peak[v];
    for (int i = 0; i < count; i++) {
        int32_t key = keys->indices[i];
        Floats *scores = block->scores[i];
        bool is_seen_by_all = first[key] <= first_slot && last_slot < end[key];
        if (!is_plain || !is_seen_by_all)
            for (int v = 0; v < VECTORS; v++) {
                Ints slots = block->slots[v], distances = block->positions[v] - position[key];
                Ints visible = (slots >= first[key]) & (slots < end[key]) &
                               (distances < job.window) & (distances > -job.window);
                Floats adjusted = adjust(&job, scores[v], block->heads[v], distances);
                scores[v] = choose(visible, adjusted, all(MASK_VALUE));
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

/* Entries `d` to `d + height` of the result gain those of the values. */
INLINE void mix_entries(const int height, Queries *block, int count, int64_t d,
                        const Floats *fade) {
    Floats tile[TILE_ROWS][VECTORS] = {0};
    const float *values = block->entries + d;
    for (int i = 0; i < count; i++, values += block->padded)
        UNROLLED (int r = 0; r < height; r++)
            UNROLLED (int v = 0; v < VECTORS; v++) tile[r][v] += values[r] * block->scores[i][v];
    Row *mixed = block->mixed + d;
    UNROLLED (int r = 0; r < height; r++)
        UNROLLED (int v = 0; v < VECTORS; v++) mixed[r][v] = mixed[r][v] * fade[v] + tile[r][v];
}

APART void mix_values(Queries *block, int count, const Floats *fade) {
    int64_t d = 0;
    UNROLLED (int height = TILE_ROWS; height > 0; height -= 2) /* the padding evens an odd size */
        for (; d + height <= round_up(block->head_dim, 2); d += height)
            mix_entries(height, block, count, d, fade);
}

/* Lists the next keys that some lane sees, from `*key` on. No lane is before position `nearest`. */
static void find_keys(const Attention *job, const Queries *block, int32_t nearest, int64_t kv_head,
                      int64_t *key, Keys *found) {
    int64_t total = job->key_count, i = *key;
    const int32_t *rows = job->keys, *first = rows + total, *end = first + total;
    int32_t first_slot = block->slots[0][0], last_slot = block->slots[VECTORS - 1][LANES - 1];
    int count = 0;
    for (; i < total && count < KEYS; i++) {
        if (first[i] > last_slot || end[i] <= first_slot) continue;
        if (nearest - end[total + i] >= job->window) continue;
        found->indices[count] = (int32_t)i;
        found->rows[count++] = row_at(job, rows[i]) + kv_head * block->head_bytes;
    }
    *key = i, found->count = count;
}

/* Lane i is pair `first + i`, counting (query, head in its group) pairs. Spare ones repeat the
   last. It returns the lowest position. */
APART int32_t start_block(const Attention *job, Queries *block, int64_t kv_head, int64_t first,
                          int lanes) {
    const Heads *query = &job->query;
    int64_t group = query->heads / job->kv_heads, token = first / group, head = first % group;
    int64_t padded = block->padded;
    int32_t nearest = INT32_MAX;
    float *rotated = (float *)block->mixed; /* [TILE_WIDTH, padded], not yet in use */
    for (int lane = 0; lane < TILE_WIDTH; lane++) {
        int v = lane / LANES, at = lane % LANES;
        block->slots[v][at] = job->queries[token];
        block->positions[v][at] = job->queries[query->tokens + token];
        block->heads[v][at] = (int32_t)(kv_head * group + head);
        block->peak[v][at] = job->sinks ? job->sinks[kv_head * group + head] : MASK_VALUE;
        block->total[v][at] = job->sinks ? 1 : 0;
        nearest = (int32_t)smaller(nearest, block->positions[v][at]);
        rotate(query, token, kv_head * group + head, job->scale, rotated + lane * padded);
        if (lane + 1 < lanes && ++head == group) head = 0, token++;
    }
    for (int v = 0; v < VECTORS; v++)
        for (int64_t d = 0; d < padded; d += LANES) {
            Floats square[LANES];
            UNROLLED (int i = 0; i < LANES; i++)
                square[i] = load(rotated + (v * LANES + i) * padded + d);
            transpose(square);
            UNROLLED (int i = 0; i < LANES; i++) block->query[d + i][v] = square[i];
        }
    memset(block->mixed, 0, padded * sizeof(Row));
    return nearest;
}

APART void end_block(const Attention *job, const Queries *block, int64_t first, int lanes) {
    int64_t group = job->query.heads / job->kv_heads, head_dim = block->head_dim;
    for (int v = 0; v * LANES < lanes; v++) {
        float *y[LANES];
        int count = (int)smaller(LANES, lanes - v * LANES);
        for (int i = 0; i < count; i++) {
            int64_t token = (first + v * LANES + i) / group;
            y[i] = job->y + (token * job->query.heads + block->heads[v][i]) * head_dim;
        }
        Floats inverse = 1 / block->total[v];
        for (int64_t d = 0; d < head_dim; d += LANES) {
            Floats square[LANES];
            UNROLLED (int i = 0; i < LANES; i++) square[i] = block->mixed[d + i][v] * inverse;
            transpose(square);
            for (int i = 0; i < count; i++) save_some(y[i] + d, head_dim - d, square[i]);
        }
    }
}

static void attend_block(const Attention *job, Queries *block, int64_t kv_head, int64_t first) {
    int64_t pairs = job->query.tokens * (job->query.heads / job->kv_heads), key = 0;
    int64_t values = job->kv_heads * block->head_bytes;
    int lanes = (int)smaller(TILE_WIDTH, pairs - first);
    int32_t nearest = start_block(job, block, kv_head, first, lanes);
    Keys lists[2];
    find_keys(job, block, nearest, kv_head, &key, lists);
    for (int turn = 0; lists[turn].count; turn = 1 - turn) {
        Keys *keys = lists + turn, *next = lists + 1 - turn;
        find_keys(job, block, nearest, kv_head, &key, next);
        gather(block, keys, job->store.is_bfloat16, 0);
        multiply_keys(block, keys->count, next, values);
        Row fade;
        weigh(job, block, keys, fade);
        gather(block, keys, job->store.is_bfloat16, values);
        mix_values(block, keys->count, fade);
    }
    end_block(job, block, first, lanes);
}

static void attend_many(const Attention *job, Worker *worker) {
    int64_t blocks = pieces(job->query.tokens * (job->query.heads / job->kv_heads), TILE_WIDTH);
    int64_t head_dim = job->query.head_dim, padded = round_up(head_dim, LANES);
    Row *memory = own_memory(worker, padded * (2 * sizeof(Row) + KEYS * sizeof(float)));
    FOR_TASKS (task, blocks * job->kv_heads) {
        Queries block;
        block.head_dim = head_dim, block.padded = padded;
        block.head_bytes = head_dim * entry_bytes(job->store.is_bfloat16);
        block.query = memory, block.mixed = memory + padded;
        block.entries = (float *)(memory + 2 * padded);
        /* The long ones come first. */
        attend_block(job, &block, task / blocks, (blocks - 1 - task % blocks) * TILE_WIDTH);
    }
}

void attend(const Attention *job, Worker *worker) {
    if (job->query.tokens <= FEW_QUERIES && job->query.head_dim % LANES == 0)
        attend_few(job, worker);
    else
        attend_many(job, worker);
}
