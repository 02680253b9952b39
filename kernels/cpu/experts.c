/* A mixture of experts. Tokens are sorted by expert, so that each expert's weights are read once.
 */
#include <math.h>

#include "vector.h"

/* As in PyTorch, a NaN counts as the greatest, and so reaches the result. */
static void route_token(const float *logits, int64_t count, bool is_renormalised, int64_t top_k,
                        int32_t *experts, float *weights, bool *is_chosen) {
    memset(is_chosen, false, count);
    for (int64_t k = 0; k < top_k; k++) {
        int32_t best = -1;
        for (int32_t i = 0; i < count; i++)
            if (!is_chosen[i] && (best < 0 || logits[i] > logits[best] || isnan(logits[i])))
                best = i;
        is_chosen[best] = true, experts[k] = best;
    }
    float peak = logits[experts[0]], total = 0;
    for (int64_t i = 0; i < count; i++)
        if (is_chosen[i] || !is_renormalised) total += expf(logits[i] - peak);
    for (int64_t k = 0; k < top_k; k++) weights[k] = expf(logits[experts[k]] - peak) / total;
}

void route(const float *logits, int64_t count, bool is_renormalised, Choices choices,
           Worker *worker) {
    bool *is_chosen = own_memory(worker, count);
    FOR_ROWS (token, choices.tokens, choices.top_k * count)
        route_token(logits + token * count, count, is_renormalised, choices.top_k,
                    choices.experts + token * choices.top_k,
                    choices.weights + token * choices.top_k, is_chosen);
}

/* Gives each choice its place in the sorted order, and cuts each expert's rows into blocks. */
static void sort_choices(Choices choices, int64_t experts, int64_t most_rows, int64_t *starts,
                         int64_t *places, RowBlocks *blocks) {
    int64_t count = choices.tokens * choices.top_k;
    memset(starts, 0, experts * sizeof *starts);
    for (int64_t i = 0; i < count; i++) starts[choices.experts[i]]++;
    blocks->count = 0;
    for (int64_t expert = 0, first = 0; expert < experts; expert++) {
        int64_t rows = starts[expert];
        starts[expert] = first;
        for (int64_t left = pieces(rows, most_rows); left > 0; left--) {
            int64_t height = pieces(rows, left);
            blocks->blocks[blocks->count++] = (RowBlock){first, height, expert};
            first += height, rows -= height;
        }
    }
    for (int64_t i = 0; i < count; i++) places[i] = starts[choices.experts[i]]++;
}

void run_experts(const Experts *experts, const float *x, Choices choices, float *y, Update update,
                 Worker *worker) {
    int64_t used = worker->used, top_k = choices.top_k, count = choices.tokens * top_k;
    int64_t width = experts->up->depth;
    int64_t most_rows = smaller(block_rows(experts->gate, count), block_rows(experts->up, count));
    most_rows = smaller(most_rows, block_rows(experts->down, count));
    int64_t most_blocks = experts->count + count / most_rows;
    RowBlocks *blocks = shared_memory(worker, sizeof(RowBlocks) + most_blocks * sizeof(RowBlock));
    int64_t *starts = SHARED(int64_t, experts->count, 1), *places = SHARED(int64_t, count, 1);
    float *rows = SHARED(float, count, width), *inner = SHARED(float, count, experts->up->columns);

    FOR_TASKS (only, 1) sort_choices(choices, experts->count, most_rows, starts, places, blocks);
    FOR_ROWS (i, count, width)
        memcpy(rows + places[i] * width, x + i / top_k * width, width * sizeof *x);

    Activation of_up = experts->activation == CLAMPED_GATE ? CLAMPED_UP : IDENTITY;
    Product gate = product_of(experts->gate, inner, experts->activation, ASSIGN);
    Product up = product_of(experts->up, inner, of_up, MULTIPLY);
    gate.clamp = up.clamp = experts->clamp;
    linear(&(Linear){rows, count, 2, {gate, up}, blocks}, worker);
    Product down = product_of(experts->down, rows, IDENTITY, ASSIGN);
    linear(&(Linear){inner, count, 1, {down}, blocks}, worker);

    /* Each token sums its experts in its own order, whatever the other tokens chose. */
    FOR_ROWS (token, choices.tokens, top_k * width)
        for (int64_t i = 0; i < width; i += LANES) {
            float *to = y + token * width + i;
            Floats sum = {0};
            for (int64_t k = token * top_k; k < (token + 1) * top_k; k++)
                sum += choices.weights[k] * load_some(rows + places[k] * width + i, width - i, 0);
            save_some(to, width - i, update == ADD ? load_some(to, width - i, 0) + sum : sum);
        }
    worker->used = used;
}
