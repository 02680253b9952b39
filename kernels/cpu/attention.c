/* Attention over only the keys that a query sees, with a running softmax.

   Many queries go in blocks. Each lane is one head of one query, and the lanes of a block share a
   key/value head, so nothing is summed across lanes. A task takes several blocks, which share the
   work of finding and copying keys. A few queries go to decode_attention.c. */
#include <math.h>

#include "attention.h"

enum {
    KEYS = 8 * TILE_ROWS, /* at a time: their scores stay in the first-level cache */
    FEW_QUERIES = 64,
    MOST_BLOCKS = 128 / TILE_WIDTH, /* in a task */
    ENOUGH_TASKS = 64,              /* to keep the threads evenly busy */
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

/* The least and greatest slots and positions of some queries. */
typedef struct {
    int32_t first_slot, last_slot, first_position, last_position;
} Bounds;

/* Some keys that a task sees. */
typedef struct {
    int32_t first[KEYS], end[KEYS], positions[KEYS];
    const uint8_t *rows[KEYS]; /* each starts at the task's key/value head */
    int count, prefetched;
} Keys;

typedef struct {
    Ints slots[VECTORS], positions[VECTORS], heads[VECTORS];
    Row peak, total;
    Row *query, *mixed; /* [padded] each */
    Bounds bounds;
} Queries;

/* What the blocks of a task share. */
typedef struct {
    Row scores[KEYS];
    /* [KEYS + TILE_ROWS, padded] each. Where they are stored, all would want the same cache sets.
     */
    float *keys, *values;
    int64_t head_dim, padded;         /* the second is a multiple of LANES */
    int64_t head_bytes, values_apart; /* in the KV cache */
} Task;

INLINE bool may_see(Bounds bounds, int32_t window, int32_t first, int32_t end, int32_t position) {
    return first <= bounds.last_slot && bounds.first_slot < end &&
           bounds.first_position - position < window && position - bounds.last_position < window;
}

INLINE bool all_see(Bounds bounds, int32_t window, int32_t first, int32_t end, int32_t position) {
    return first <= bounds.first_slot && bounds.last_slot < end &&
           bounds.last_position - position < window && position - bounds.first_position < window;
}

/* Copies what lies `offset` bytes into each row. */
APART void gather(const Task *task, const Keys *keys, bool is_bfloat16, int64_t offset, float *to) {
    const int64_t head_dim = task->head_dim, padded = task->padded;
    const int64_t size = entry_bytes(is_bfloat16), count = keys->count;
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
}

/* scores[i] = key `from + i` . query. Meanwhile, the keys and values of `next` are asked for. */
APART void multiply_keys(Task *task, const Queries *block, int from, int count, Keys *next) {
    const int64_t head_dim = task->head_dim, padded = task->padded;
    for (int first = 0; first < count; first += TILE_ROWS) {
        for (int i = 0; i < TILE_ROWS && next->prefetched < next->count; i++) {
            const uint8_t *row = next->rows[next->prefetched++];
            for (int64_t at = 0; at < task->head_bytes; at += CACHE_LINE) {
                __builtin_prefetch(row + at, 0, 2);
                __builtin_prefetch(row + task->values_apart + at, 0, 2);
            }
        }
        const float *keys = task->keys + (from + first) * padded;
        Floats tile[TILE_ROWS][VECTORS] = {0};
        for (int64_t d = 0; d < head_dim; d++)
            UNROLLED (int r = 0; r < TILE_ROWS; r++)
                UNROLLED (int v = 0; v < VECTORS; v++)
                    tile[r][v] += keys[r * padded + d] * block->query[d][v];
        UNROLLED (int r = 0; r < TILE_ROWS; r++)
            UNROLLED (int v = 0; v < VECTORS; v++) task->scores[first + r][v] = tile[r][v];
    }
}

/* Turns the scores into weights. `fade` gets how much the earlier ones fade. */
APART void weigh(const Attention *shared, Task *task, Queries *block, const Keys *keys, int from,
                 int count, Floats *fade) {
    const Attention job = *shared;
    const Bounds bounds = block->bounds;
    Row peak, total = {0};
    UNROLLED (int v = 0; v < VECTORS; v++) peak[v] = block->peak[v];
    for (int i = 0; i < count; i++) {
        int32_t first = keys->first[from + i], end = keys->end[from + i];
        int32_t position = keys->positions[from + i];
        Floats *scores = task->scores[i];
        if (job.cap || job.bias || !all_see(bounds, job.window, first, end, position))
            for (int v = 0; v < VECTORS; v++) {
                Ints slots = block->slots[v], distances = block->positions[v] - position;
                Ints visible = (slots >= first) & (slots < end) & (distances < job.window) &
                               (distances > -job.window);
                Floats adjusted = adjust(&job, scores[v], block->heads[v], distances);
                scores[v] = choose(visible, adjusted, all(MASK_VALUE));
            }
        UNROLLED (int v = 0; v < VECTORS; v++) peak[v] = at_least(peak[v], scores[v]);
    }
    const int at_once = MOST_VECTORS / VECTORS; /* keys */
    for (int i = count; i % at_once; i++)
        UNROLLED (int v = 0; v < VECTORS; v++) task->scores[i][v] = all(-INFINITY);
    for (int i = 0; i < count; i += at_once) {
        Floats x[MOST_VECTORS];
        UNROLLED (int v = 0; v < MOST_VECTORS; v++) {
            Floats below = task->scores[i + v / VECTORS][v % VECTORS] - peak[v % VECTORS];
            x[v] = choose(below < -60.0f, all(-127), below * 1.44269504f); /* as `exponential` */
        }
        powers_of_two(x, MOST_VECTORS);
        UNROLLED (int v = 0; v < MOST_VECTORS; v++)
            total[v % VECTORS] += task->scores[i + v / VECTORS][v % VECTORS] = x[v];
    }
    UNROLLED (int v = 0; v < VECTORS; v++) {
        fade[v] = exponential(block->peak[v] - peak[v]);
        block->peak[v] = peak[v];
        block->total[v] = block->total[v] * fade[v] + total[v];
    }
}

/* `height` entries of the result gain those of the values. */
INLINE void mix_entries(const int height, const Task *task, const float *values, int count,
                        Row *mixed, const Floats *fade) {
    Floats tile[TILE_ROWS][VECTORS] = {0};
    for (int i = 0; i < count; i++, values += task->padded)
        UNROLLED (int r = 0; r < height; r++)
            UNROLLED (int v = 0; v < VECTORS; v++) tile[r][v] += values[r] * task->scores[i][v];
    UNROLLED (int r = 0; r < height; r++)
        UNROLLED (int v = 0; v < VECTORS; v++) mixed[r][v] = mixed[r][v] * fade[v] + tile[r][v];
}

/* The last tiles have 4 rows rather than 2, which would wait for each addition. */
APART void mix_values(const Task *task, Queries *block, int from, int count, const Floats *fade) {
    const float *values = task->values + from * task->padded;
    int64_t d = 0, end = round_up(task->head_dim, 4);
    for (; (end - d) % 4 || end - d >= 2 * TILE_ROWS; d += TILE_ROWS)
        mix_entries(TILE_ROWS, task, values + d, count, block->mixed + d, fade);
    for (; d < end; d += 4) mix_entries(4, task, values + d, count, block->mixed + d, fade);
}

/* Lists the next keys that some lane may see, from `*key` on. */
static void find_keys(const Attention *job, const Task *task, Bounds bounds, int64_t kv_head,
                      int64_t *key, Keys *found) {
    int64_t total = job->key_count, i = *key;
    const int32_t *rows = job->keys, *first = rows + total, *end = first + total;
    const int32_t *positions = end + total, window = job->window;
    int count = 0;
    for (; i < total && count < KEYS; i++) {
        if (!may_see(bounds, window, first[i], end[i], positions[i])) continue;
        found->first[count] = first[i], found->end[count] = end[i];
        found->positions[count] = positions[i];
        found->rows[count++] = row_at(job, rows[i]) + kv_head * task->head_bytes;
    }
    *key = i, found->count = count, found->prefetched = 0;
}

static Bounds join(Bounds earlier, Bounds later) {
    return (Bounds){earlier.first_slot, later.last_slot,
                    (int32_t)smaller(earlier.first_position, later.first_position),
                    (int32_t)larger(earlier.last_position, later.last_position)};
}

/* Lane i is pair `first + i`, counting (query, head in its group) pairs. Spare ones repeat the
   last. */
APART void start_block(const Attention *job, Queries *block, int64_t kv_head, int64_t first,
                       int lanes) {
    const Heads *query = &job->query;
    int64_t group = query->heads / job->kv_heads, token = first / group, head = first % group;
    int64_t padded = round_up(query->head_dim, LANES);
    float *rotated = (float *)block->mixed; /* [TILE_WIDTH, padded], not yet in use */
    for (int lane = 0; lane < TILE_WIDTH; lane++) {
        int v = lane / LANES, at = lane % LANES;
        int32_t slot = job->queries[token], position = job->queries[query->tokens + token];
        Bounds own = {slot, slot, position, position};
        block->bounds = lane ? join(block->bounds, own) : own;
        block->slots[v][at] = slot, block->positions[v][at] = position;
        block->heads[v][at] = (int32_t)(kv_head * group + head);
        block->peak[v][at] = job->sinks ? job->sinks[kv_head * group + head] : MASK_VALUE;
        block->total[v][at] = job->sinks ? 1 : 0;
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
}

APART void end_block(const Attention *job, const Queries *block, int64_t first, int lanes) {
    int64_t group = job->query.heads / job->kv_heads, head_dim = job->query.head_dim;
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

/* The block leaves out the keys at either end that only other blocks see. */
static void add_keys(const Attention *job, Task *task, Queries *block, const Keys *keys,
                     Keys *next) {
    const int32_t *first = keys->first, *end = keys->end, *positions = keys->positions;
    int from = 0, last = keys->count - 1;
    while (!may_see(block->bounds, job->window, first[from], end[from], positions[from]))
        if (++from > last) return;
    while (!may_see(block->bounds, job->window, first[last], end[last], positions[last])) last--;
    int count = last + 1 - from;
    Row fade;
    multiply_keys(task, block, from, count, next);
    weigh(job, task, block, keys, from, count, fade);
    mix_values(task, block, from, count, fade);
}

/* It does the pairs from `first` to `end`. */
static void attend_blocks(const Attention *job, Task *task, Queries *blocks, int64_t kv_head,
                          int64_t first, int64_t end) {
    int64_t count = pieces(end - first, TILE_WIDTH), key = 0;
    Bounds bounds = {0};
    for (int64_t i = 0, at = first; i < count; i++, at += TILE_WIDTH) {
        start_block(job, blocks + i, kv_head, at, (int)smaller(TILE_WIDTH, end - at));
        bounds = i ? join(bounds, blocks[i].bounds) : blocks[i].bounds;
    }
    Keys lists[2];
    find_keys(job, task, bounds, kv_head, &key, lists);
    for (int turn = 0; lists[turn].count; turn = 1 - turn) {
        Keys *keys = lists + turn, *next = lists + 1 - turn;
        find_keys(job, task, bounds, kv_head, &key, next);
        gather(task, keys, job->store.is_bfloat16, 0, task->keys);
        gather(task, keys, job->store.is_bfloat16, task->values_apart, task->values);
        /* A block's last tile may reach beyond the keys. */
        memset(task->keys + keys->count * task->padded, 0,
               TILE_ROWS * task->padded * sizeof(float));
        for (int64_t i = 0; i < count; i++) add_keys(job, task, blocks + i, keys, next);
    }
    for (int64_t i = 0, at = first; i < count; i++, at += TILE_WIDTH)
        end_block(job, blocks + i, at, (int)smaller(TILE_WIDTH, end - at));
}

static void attend_many(const Attention *job, Worker *worker) {
    int64_t pairs = job->query.tokens * (job->query.heads / job->kv_heads);
    int64_t blocks_each = pieces(pairs, TILE_WIDTH) * job->kv_heads / ENOUGH_TASKS;
    blocks_each = larger(1, smaller(blocks_each, MOST_BLOCKS));
    int64_t pairs_each = blocks_each * TILE_WIDTH, tasks_in_head = pieces(pairs, pairs_each);
    int64_t head_dim = job->query.head_dim, padded = round_up(head_dim, LANES);
    int64_t entries = (KEYS + TILE_ROWS) * padded, rows = 2 * blocks_each * padded;
    Row *memory = own_memory(worker, rows * sizeof(Row) + 2 * entries * sizeof(float));
    FOR_TASKS (index, tasks_in_head * job->kv_heads) {
        Task task;
        task.head_dim = head_dim, task.padded = padded;
        task.head_bytes = head_dim * entry_bytes(job->store.is_bfloat16);
        task.values_apart = job->kv_heads * task.head_bytes;
        task.keys = (float *)(memory + rows), task.values = task.keys + entries;
        Queries blocks[MOST_BLOCKS];
        for (int64_t i = 0; i < blocks_each; i++)
            blocks[i].query = memory + 2 * i * padded, blocks[i].mixed = blocks[i].query + padded;
        /* The long ones come first. */
        int64_t first = (tasks_in_head - 1 - index % tasks_in_head) * pairs_each;
        attend_blocks(job, &task, blocks, index / tasks_in_head, first,
                      smaller(first + pairs_each, pairs));
    }
}

void attend(const Attention *job, Worker *worker) {
    if (job->query.tokens <= FEW_QUERIES && job->query.head_dim % LANES == 0)
        attend_few(job, worker);
    else
        attend_many(job, worker);
}
