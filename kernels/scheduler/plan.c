/* The stream is the prefix tree in depth-first order: each sorted sequence adds the tokens that
   it does not share with the one before. Packs are consecutive pieces of the stream. */
#include "plan.h"

#include <stdlib.h>

static int32_t *allocate(int64_t count) { return calloc((size_t)count + 1, sizeof(int32_t)); }

void measure_stream(const Sequences *sequences, Plan *plan) {
    plan->distinct = plan->reads = plan->longest = 0;
    for (int32_t i = 0; i < sequences->count; i++) {
        int32_t length = sequences->lengths[i];
        plan->distinct += length - plan->shared[i]; /* only the totals matter, not the pairing */
        plan->reads += length - sequences->first_wanted[i];
        if (length > plan->longest) plan->longest = length;
    }
}

/* The cheapest bucket that holds all that remains, else the cheapest of the widest. */
static int32_t choose_bucket(const Bucket *buckets, int32_t count, int64_t depth,
                             int64_t remaining) {
    int32_t widest = -1;
    for (int32_t i = 0; i < count; i++) {
        if (buckets[i].cache_rows < depth) continue;
        if (buckets[i].tokens >= remaining) return i;
        if (widest < 0 || buckets[i].tokens > buckets[widest].tokens) widest = i;
    }
    return widest;
}

void cut_stream(const Sequences *sequences, const Bucket *buckets, int32_t bucket_count,
                Plan *plan) {
    int64_t first = 0; /* the slot of the current sequence's first new token */
    plan->slots = plan->packs = 0;
    for (int32_t i = 0; i < sequences->count; i++) {
        int64_t stop = first + sequences->lengths[plan->order[i]] - plan->shared[i];
        while (plan->slots < stop) {
            int64_t depth = plan->shared[i] + plan->slots - first;
            int32_t bucket =
                choose_bucket(buckets, bucket_count, depth, plan->distinct - plan->slots);
            if (plan->pack_buckets) plan->pack_buckets[plan->packs] = bucket;
            plan->packs++;
            plan->slots += buckets[bucket].tokens;
        }
        first = stop;
    }
}

/* Writes the stream, with `end_ids` counted from the start of the stream. */
static void walk_tree(const Sequences *sequences, Plan *plan, int32_t *path) {
    int32_t slot = 0, depth = 0;
    for (int32_t i = 0; i < sequences->count; i++) {
        int32_t sequence = plan->order[i];
        const int32_t *tokens = sequences->tokens + sequences->offsets[sequence];
        while (depth > plan->shared[i]) plan->end_ids[path[--depth]] = slot;
        for (; depth < sequences->lengths[sequence]; depth++, slot++) {
            plan->input_ids[slot] = tokens[depth];
            plan->cache_ids[slot] = depth;
            path[depth] = slot;
        }
    }
    while (depth > 0) plan->end_ids[path[--depth]] = slot;
    for (; slot < plan->slots; slot++) { /* padding: roots that see only themselves */
        plan->input_ids[slot] = plan->cache_ids[slot] = 0;
        plan->end_ids[slot] = slot + 1;
    }
}

bool fill_packs(const Sequences *sequences, const Bucket *buckets, Plan *plan) {
    int32_t *path = allocate(plan->longest);
    if (!path) return false;
    walk_tree(sequences, plan, path);
    free(path);

    int32_t first = 0;
    for (int32_t pack = 0; pack < plan->packs; pack++) {
        int32_t width = buckets[plan->pack_buckets[pack]].tokens;
        int32_t shallowest = INT32_MAX;
        for (int32_t slot = first; slot < first + width; slot++) {
            if (plan->cache_ids[slot] < shallowest) shallowest = plan->cache_ids[slot];
            plan->start_ids[slot] = shallowest;
            int32_t end = plan->end_ids[slot] - first;
            plan->end_ids[slot] = end > width ? width + 1 : end;
        }
        first += width;
    }
    return true;
}

/* Goes through the wanted positions in sorted order, so that memory is touched nearly in order.
   Each advances `next` of its slot; with `first_read`, it is first written to that place. */
static void visit_reads(const Sequences *sequences, Plan *plan, int32_t *path, int32_t *next,
                        const int32_t *first_read) {
    int32_t slot = 0;
    for (int32_t i = 0; i < sequences->count; i++) {
        int32_t sequence = plan->order[i], length = sequences->lengths[sequence];
        int32_t first = sequences->first_wanted[sequence];
        for (int32_t depth = plan->shared[i]; depth < length; depth++) path[depth] = slot++;
        for (int32_t depth = first; depth < length; depth++) {
            int32_t place = next[path[depth]]++;
            if (!first_read) continue;
            plan->read_slots[place] = path[depth];
            plan->read_indices[place] = first_read[sequence] + (depth - first);
        }
    }
}

/* A counting sort by slot. */
bool map_reads(const Sequences *sequences, Plan *plan) {
    int32_t *first_read = allocate(sequences->count), *path = allocate(plan->longest);
    int32_t *next = allocate(plan->distinct);
    bool allocated = first_read && path && next;
    if (allocated) {
        for (int32_t i = 0; i < sequences->count; i++)
            first_read[i + 1] =
                first_read[i] + (sequences->lengths[i] - sequences->first_wanted[i]);
        visit_reads(sequences, plan, path, next + 1, NULL);
        for (int32_t slot = 0; slot < plan->distinct; slot++) next[slot + 1] += next[slot];
        visit_reads(sequences, plan, path, next, first_read);
    }
    free(first_read);
    free(path);
    free(next);
    return allocated;
}
