/* A bottom-up merge sort that carries common-prefix lengths along, so that a long shared
   beginning is read once per sequence, not once per comparison. It carries the token that follows
   too, which settles most comparisons without a cache miss. */
#include <stdlib.h>

#include "plan.h"

typedef struct {
    int32_t sequence;
    int32_t shared; /* with the entry before it, or at the head of a run, with the last merged */
    int64_t next;   /* its token at `shared` */
} Entry;

#define ENDED INT64_MIN /* in place of a token, so that a prefix sorts first */

static int64_t token_or_end(const Sequences *sequences, const Sequence *one, int32_t position) {
    return position == one->length ? ENDED : token_at(sequences, one, position);
}

static int32_t smaller(int32_t a, int32_t b) { return a < b ? a : b; }

/* How many tokens two sequences share because they point at the same prompt. */
static int32_t same_prompt(const Sequence *a, const Sequence *b) {
    if (a->prompt != b->prompt) return 0;
    return smaller(smaller(a->prompt_length, b->prompt_length), smaller(a->length, b->length));
}

/* Whether the right head goes first. The other head is left compared with the one that goes. */
static bool right_wins(const Sequences *sequences, Entry *left, Entry *right) {
    if (left->shared != right->shared) return right->shared > left->shared;
    int32_t at = left->shared;
    int64_t left_token = left->next, right_token = right->next;
    if (left_token == right_token && left_token != ENDED) {
        const Sequence *a = &sequences->each[left->sequence];
        const Sequence *b = &sequences->each[right->sequence];
        if (same_prompt(a, b) > at) at = same_prompt(a, b) - 1;
        do {
            left_token = token_or_end(sequences, a, ++at);
            right_token = token_or_end(sequences, b, at);
        } while (left_token == right_token && left_token != ENDED);
    }
    bool wins = right_token < left_token;
    Entry *loser = wins ? left : right;
    loser->shared = at;
    loser->next = wins ? left_token : right_token;
    return wins;
}

static void merge(const Sequences *sequences, Entry *left, Entry *middle, Entry *end, Entry *out) {
    Entry *right = middle;
    while (left < middle && right < end)
        *out++ = right_wins(sequences, left, right) ? *right++ : *left++;
    while (left < middle) *out++ = *left++;
    while (right < end) *out++ = *right++;
}

bool sort_sequences(const Sequences *sequences, Plan *plan) {
    int64_t count = sequences->count;
    if (count == 0) return true;
    Entry *entries = malloc(2 * (size_t)count * sizeof(Entry));
    if (!entries) return false;
    prefer_huge_pages(entries, 2 * (size_t)count * sizeof(Entry));

    Entry *from = entries, *to = entries + count;
    for (int32_t i = 0; i < count; i++)
        from[i] = (Entry){i, 0, token_or_end(sequences, &sequences->each[i], 0)};
    for (int64_t width = 1; width < count; width *= 2) {
        for (int64_t start = 0; start < count; start += 2 * width) {
            int64_t middle = start + width < count ? start + width : count;
            int64_t stop = middle + width < count ? middle + width : count;
            merge(sequences, from + start, from + middle, from + stop, to + start);
        }
        Entry *merged = to;
        to = from;
        from = merged;
    }
    for (int32_t i = 0; i < count; i++) {
        plan->order[i] = from[i].sequence;
        plan->shared[i] = from[i].shared;
    }
    free(entries);
    return true;
}
