/* Turns token sequences into depth-first packs. Plain C: nothing here touches Python. */
#ifndef LOGITPACK_PLAN_H
#define LOGITPACK_PLAN_H

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    const int32_t *tokens;       /* all sequences, end to end */
    const int32_t *lengths;      /* [count] */
    const int32_t *first_wanted; /* [count] results are wanted from this position on */
    int64_t *offsets;            /* [count] where each sequence starts in `tokens` */
    int32_t count;
} Sequences;

typedef struct {
    int32_t tokens;     /* slots in a pack */
    int32_t cache_rows; /* rows of the path cache that the pack can read */
} Bucket;

typedef struct {
    /* The prefix tree, from sort_sequences. */
    int32_t *order;  /* [count] sequences in lexicographic order */
    int32_t *shared; /* [count] tokens that order[i] has in common with order[i - 1] */

    /* From measure_stream and cut_stream. */
    int64_t distinct; /* nodes of the tree */
    int64_t reads;    /* wanted positions, over all sequences */
    int64_t slots;    /* `distinct` plus the last pack's padding */
    int32_t packs;
    int32_t longest;
    int32_t *pack_buckets; /* [packs] */

    /* From fill_packs: [slots] each. */
    int32_t *input_ids, *cache_ids, *start_ids, *end_ids;

    /* From map_reads: [reads] each, by ascending slot. Wanted positions are numbered sequence by
       sequence; number read_indices[i] is computed in slot read_slots[i] of the stream. */
    int32_t *read_slots, *read_indices;
} Plan;

/* These three return false when memory runs out. */
bool sort_sequences(const Sequences *sequences, Plan *plan);
bool fill_packs(const Sequences *sequences, const Bucket *buckets, Plan *plan);
bool map_reads(const Sequences *sequences, Plan *plan);

void measure_stream(const Sequences *sequences, Plan *plan);

/* Counts the packs and, if `pack_buckets` is set, records their buckets. `buckets` come cheapest
   first, and one of them must have at least `longest - 1` cache rows. */
void cut_stream(const Sequences *sequences, const Bucket *buckets, int32_t bucket_count,
                Plan *plan);

#endif
