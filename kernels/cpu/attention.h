/* What attention for many queries and for a few have in common. */
#ifndef LOGITPACK_ATTENTION_H
#define LOGITPACK_ATTENTION_H

#include "vector.h"

/* A head's size must be a multiple of LANES. */
void attend_few(const Attention *job, Worker *worker);

/* One head of one token, times `scale`. Entry i is paired with entry i + dims / 2. */
INLINE void rotate(const Heads *heads, int64_t token, int64_t head, float scale,
                   float *restrict to) {
    const float *x = heads->x + (token * heads->heads + head) * heads->head_dim;
    for (int64_t i = 0, half = heads->dims / 2; i < half; i += LANES) {
        int64_t row = heads->positions ? heads->positions[token] : token, left = half - i;
        const float *angles = heads->angles + row * heads->dims;
        Floats cos = load_some(angles + i, left, 0), sin = load_some(angles + half + i, left, 0);
        Floats low = load_some(x + i, left, 0), high = load_some(x + half + i, left, 0);
        save_some(to + i, left, (low * cos - high * sin) * scale);
        save_some(to + half + i, left, (high * cos + low * sin) * scale);
    }
    for (int64_t i = heads->dims, end = heads->head_dim; i < end; i += LANES)
        save_some(to + i, end - i, load_some(x + i, end - i, 0) * scale);
}

/* Applies the cap and the bias to scores. */
INLINE Floats adjust(const Attention *job, Floats scores, Ints heads, Ints distances) {
    if (job->cap) scores = (2 * sigmoid(scores * (2 / job->cap)) - 1) * job->cap;
    if (job->bias)
        for (int lane = 0; lane < LANES; lane++)
            scores[lane] +=
                job->bias[heads[lane] * (2 * job->reach + 1) + job->reach + distances[lane]];
    return scores;
}

INLINE int64_t entry_bytes(bool is_bfloat16) { return is_bfloat16 ? 2 : 4; }

/* A row of the KV cache has the keys of each head, and then the values of each. */
INLINE const uint8_t *row_at(const Attention *job, int64_t row) {
    int64_t width = 2 * job->kv_heads * job->query.head_dim;
    return (const uint8_t *)job->store.rows + row * width * entry_bytes(job->store.is_bfloat16);
}

INLINE Floats load_entries(const bool is_bfloat16, const uint8_t *from) {
    return is_bfloat16 ? load_bfloat16(from) : load(from);
}

#endif
