/* In sorted order, each sequence adds to the tree the tokens that it does not share with the one
   before. That visits the tree depth first. */
#include "plan.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { AHEAD = 8 }; /* sequences between asking for one's memory and reading it */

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
static const Sequence *visit(const Sequences *sequences, const Plan *plan, int32_t i) {
    if (sequences->count - i > 2 * AHEAD) {
        __builtin_prefetch(&sequences->each[plan->order[i + 2 * AHEAD]]);
        const Sequence *soon = &sequences->each[plan->order[i + AHEAD]];
        __builtin_prefetch(sequences->tokens + soon->prompt);
        __builtin_prefetch(sequences->tokens + soon->continuation);
    }
    return &sequences->each[plan->order[i]];
}

/* Writes the nodes, and adds to `read_counts` how many sequences want each one's output. */
static void write_nodes(const Sequences *sequences, Plan *plan, int32_t *path,
                        int32_t *read_counts) {
    int32_t node = 0, depth = 0;
    for (int32_t i = 0; i < sequences->count; i++) {
        const Sequence *one = visit(sequences, plan, i);
        while (depth > plan->shared[i]) plan->end_ids[path[--depth]] = node;
        for (; depth < one->length; depth++, node++) {
            plan->input_ids[node] = token_at(sequences, one, depth);
            plan->cache_ids[node] = depth;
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
        const Sequence *one = visit(sequences, plan, i);
        int32_t read = first_reads[plan->order[i]];
        for (int32_t depth = plan->shared[i]; depth < one->length; depth++) path[depth] = node++;
        for (int32_t wanted = one->first_wanted; wanted < one->length; wanted++) {
            int32_t place = places[path[wanted]]++;
            plan->read_nodes[place] = path[wanted];
            plan->read_indices[place] = read++;
        }
    }
}

bool walk_tree(const Sequences *sequences, Plan *plan) {
    int32_t *first_reads = allocate(sequences->count), *path = allocate(plan->longest);
    int32_t *places = allocate(plan->nodes);
    bool allocated = first_reads && path && places;
    if (allocated) {
        for (int32_t i = 0; i < sequences->count; i++) {
            const Sequence *one = &sequences->each[i];
            first_reads[i + 1] = first_reads[i] + (one->length - one->first_wanted);
        }
        write_nodes(sequences, plan, path, places + 1);
        for (int32_t node = 0; node < plan->nodes; node++) places[node + 1] += places[node];
        write_reads(sequences, plan, path, places, first_reads);
    }
    free(first_reads);
    free(path);
    free(places);
    return allocated;
}
