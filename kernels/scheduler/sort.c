/* A bottom-up merge sort that carries common-prefix lengths along, so that a long shared
   beginning is read once per sequence, not once per comparison. */
#include <stdlib.h>
#include <string.h>

#include "plan.h"

typedef struct {
    int32_t *order, *shared;
} Run;

/* Whether sequence a sorts no later than b, given that they agree on the first `*common` tokens.
   Leaves the full length of their common prefix in `*common`. */
static bool comes_first(const Sequences *sequences, int32_t a, int32_t b, int32_t *common) {
    const int32_t *left = sequences->tokens + sequences->offsets[a];
    const int32_t *right = sequences->tokens + sequences->offsets[b];
    int32_t left_length = sequences->lengths[a], right_length = sequences->lengths[b];
    int32_t limit = left_length < right_length ? left_length : right_length;
    int32_t at = *common;
    while (at < limit && left[at] == right[at]) at++;
    *common = at;
    return at < limit ? left[at] < right[at] : left_length <= right_length;
}

static void merge(const Sequences *sequences, Run from, Run to, int64_t start, int64_t middle,
                  int64_t stop) {
    int64_t head[2] = {start, middle};
    const int64_t end[2] = {middle, stop};
    int32_t common[2] = {0, 0}; /* of each side's head with the sequence written last */
    for (int64_t out = start; out < stop; out++) {
        int side;
        if (head[0] == end[0] || head[1] == end[1]) {
            side = head[0] == end[0];
        } else if (common[0] != common[1]) {
            side = common[1] > common[0];
        } else {
            int32_t between = common[0];
            side = !comes_first(sequences, from.order[head[0]], from.order[head[1]], &between);
            common[!side] = between;
        }
        to.order[out] = from.order[head[side]];
        to.shared[out] = common[side];
        if (++head[side] < end[side]) common[side] = from.shared[head[side]];
    }
}

bool sort_sequences(const Sequences *sequences, Plan *plan) {
    int64_t count = sequences->count;
    if (count == 0) return true;
    size_t bytes = (size_t)count * sizeof(int32_t);
    int32_t *spare = malloc(2 * bytes);
    if (!spare) return false;

    Run from = {plan->order, plan->shared}, to = {spare, spare + count};
    for (int32_t i = 0; i < count; i++) {
        from.order[i] = i;
        from.shared[i] = 0;
    }
    for (int64_t width = 1; width < count; width *= 2) {
        for (int64_t start = 0; start < count; start += 2 * width) {
            int64_t middle = start + width < count ? start + width : count;
            int64_t stop = middle + width < count ? middle + width : count;
            merge(sequences, from, to, start, middle, stop);
        }
        Run merged = to;
        to = from;
        from = merged;
    }
    if (from.order != plan->order) {
        memcpy(plan->order, from.order, bytes);
        memcpy(plan->shared, from.shared, bytes);
    }
    free(spare);
    return true;
}
