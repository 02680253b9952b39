/* The sequences are sorted first. In that order, each adds to the tree the tokens that it does not
   share with the one before, which visits the tree depth first. */
#include "plan.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { AHEAD = 8 }; /* sequences between asking for one's memory and reading it */
enum { LINE = 16 }; /* tokens in a cache line */

void prefer_huge_pages(void *data, size_t bytes) {
#ifdef MADV_HUGEPAGE
    const size_t huge = 1 << 21, skip = -(uintptr_t)data % huge;
    if (bytes < 2 * huge) return;
    madvise((char *)data + skip, (bytes - skip) / huge * huge, MADV_HUGEPAGE);
#endif
}

static int32_t *allocate(int64_t count) {
    int32_t *zeros = calloc((size_t)count + 1, sizeof(int32_t));
    if (zeros) prefer_huge_pages(zeros, (size_t)count * sizeof(int32_t));
    return zeros;
}

typedef struct {
    int32_t sequence;
    int32_t shared; /* with the entry before it, or at the head of a run, with the last merged */
    int64_t next;   /* its token at `shared` */
} Entry;

#define ENDED INT64_MIN /* in place of a token, so that a prefix sorts first */

static int64_t token_or_end(const Sequences *sequences, const Sequence *one, int32_t position) {
    return position == one->length ? ENDED : *address_of(sequences, one, position);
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

/* A bottom-up merge sort that carries common-prefix lengths along, so that a long shared
   beginning is read once per sequence, not once per comparison. It carries the token that follows
   too, which settles most comparisons without a cache miss. */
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

void measure_tree(const Sequences *sequences, Plan *plan) {
    plan->nodes = plan->reads = plan->longest = 0;
    for (int32_t i = 0; i < sequences->count; i++) {
        const Sequence *one = &sequences->each[i];
        plan->nodes += one->length - plan->shared[i]; /* only the totals matter, not the pairing */
        plan->reads += one->length - one->first_wanted;
        if (one->length > plan->longest) plan->longest = one->length;
    }
}

/* Sorted order jumps about in memory, so a large plan would otherwise wait at every sequence. */
static const Sequence *visit(const Sequences *sequences, const Plan *plan, int32_t i,
                             bool reads_tokens) {
    if (sequences->count - i > 2 * AHEAD) {
        __builtin_prefetch(&sequences->each[plan->order[i + 2 * AHEAD]]);
        const Sequence *soon = &sequences->each[plan->order[i + AHEAD]];
        int32_t from = plan->shared[i + AHEAD];
        int32_t to = reads_tokens ? from + smaller(soon->length - from, 8 * LINE) : from;
        for (int64_t at = from; at < to; at += LINE)
            __builtin_prefetch(address_of(sequences, soon, (int32_t)at));
    }
    return &sequences->each[plan->order[i]];
}

/* Writes the nodes but for their depths, and how many sequences want each one's output. */
static void write_nodes(const Sequences *sequences, Plan *plan, int32_t *path,
                        int32_t *read_counts) {
    int32_t node = 0, depth = 0;
    for (int32_t i = 0; i < sequences->count; i++) {
        const Sequence *one = visit(sequences, plan, i, true);
        while (depth > plan->shared[i]) plan->end_ids[path[--depth]] = node;
        for (; depth < one->length; depth++, node++) {
            plan->input_ids[node] = *address_of(sequences, one, depth);
            read_counts[node] = 0;
            path[depth] = node;
        }
        for (int32_t wanted = one->first_wanted; wanted < one->length; wanted++)
            read_counts[path[wanted]]++;
    }
    while (depth > 0) plan->end_ids[path[--depth]] = node;
}

/* The second half of a counting sort: `places` says where each node's next read goes. */
static void write_reads(const Sequences *sequences, Plan *plan, int32_t *path, int32_t *places,
                        const int32_t *first_reads) {
    int32_t node = 0;
    for (int32_t i = 0; i < sequences->count; i++) {
        const Sequence *one = visit(sequences, plan, i, false);
        int32_t read = first_reads[plan->order[i]];
        for (int32_t depth = plan->shared[i]; depth < one->length; depth++) path[depth] = node++;
        for (int32_t wanted = one->first_wanted; wanted < one->length; wanted++) {
            int32_t place = places[path[wanted]]++;
            plan->read_nodes[place] = path[wanted];
            plan->read_indices[place] = read++;
        }
    }
}

static void write_depths(const Sequences *sequences, Plan *plan) {
    int32_t *next = plan->cache_ids;
    for (int32_t i = 0; i < sequences->count; i++) {
        int32_t length = visit(sequences, plan, i, false)->length;
        for (int32_t depth = plan->shared[i]; depth < length; depth++) *next++ = depth;
    }
}

bool walk_tree(const Sequences *sequences, Plan *plan) {
    int32_t *first_reads = allocate(sequences->count), *path = allocate(plan->longest);
    /* New memory costs more than a walk, so the depths lend theirs until the end. */
    int32_t *places = plan->cache_ids;
    bool allocated = first_reads && path;
    if (allocated) {
        for (int32_t i = 0; i < sequences->count; i++) {
            const Sequence *one = &sequences->each[i];
            first_reads[i + 1] = first_reads[i] + (one->length - one->first_wanted);
        }
        write_nodes(sequences, plan, path, places);
        for (int32_t node = 0, total = 0; node < plan->nodes; node++) {
            int32_t count = places[node];
            places[node] = total;
            total += count;
        }
        write_reads(sequences, plan, path, places, first_reads);
        write_depths(sequences, plan);
    }
    free(first_reads);
    free(path);
    return allocated;
}
