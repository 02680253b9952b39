/* Lays out the prefix tree of some token sequences in depth-first order. Plain C: nothing here
   touches Python. */
#ifndef LOGITPACK_PLAN_H
#define LOGITPACK_PLAN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A sequence is a prompt and then a continuation, so that many can point at one stored prompt. */
typedef struct {
    int32_t prompt, prompt_length; /* where the prompt lies in `tokens` */
    int32_t continuation;          /* where the tokens after the prompt start in `tokens` */
    int32_t length;                /* of the whole sequence, which may end inside its prompt */
    int32_t first_wanted;          /* outputs are wanted from this position on */
} Sequence;

typedef struct {
    const int32_t *tokens;
    const Sequence *each; /* [count] */
    int32_t count;
} Sequences;

static inline const int32_t *address_of(const Sequences *sequences, const Sequence *one,
                                        int32_t position) {
    int32_t beyond = position - one->prompt_length;
    return &sequences->tokens[beyond < 0 ? one->prompt + position : one->continuation + beyond];
}

typedef struct {
    /* From sort_sequences: [count] each. */
    int32_t *order;  /* the sequences in lexicographic order */
    int32_t *shared; /* how many tokens order[i] has in common with order[i - 1] */

    /* From measure_tree. */
    int64_t nodes; /* one for each distinct prefix */
    int64_t reads; /* wanted positions, over all sequences */
    int32_t longest;

    /* From walk_tree: [nodes] each. The subtree of node i is the nodes from i up to end_ids[i]. */
    int32_t *input_ids, *cache_ids, *end_ids;

    /* From walk_tree: [reads] each, by ascending node. Wanted positions are numbered sequence by
       sequence, and number read_indices[i] is the output of node read_nodes[i]. */
    int32_t *read_nodes, *read_indices;
} Plan;

/* With small pages, the faults on a large plan's new memory take as long as the planning. */
void prefer_huge_pages(void *data, size_t bytes);

void measure_tree(const Sequences *sequences, Plan *plan);

/* These two return false when memory runs out. */
bool sort_sequences(const Sequences *sequences, Plan *plan);
bool walk_tree(const Sequences *sequences, Plan *plan);

#endif
