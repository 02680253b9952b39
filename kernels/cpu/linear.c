/* Matrix products on weights that were packed once. A panel stays in the second-level cache while
   rows stream past it. Each output sums in one fixed order, whatever the other rows are. */
#include "vector.h"

enum { BLOCK_ROWS = 32 * TILE_ROWS, BLOCK_DEPTH = 768, CACHE_LINE = 64 / sizeof(float) };

typedef Floats Sums[VECTORS];

/* Adds `rows` x `depth` of x times `depth` x PANEL of weights. Meanwhile it asks for a cache line
   of `ahead` at each step, so that memory is read evenly rather than in bursts. */
INLINE void add_tile(const int rows, const float *x, int64_t stride, const float *weights,
                     int64_t depth, bool fresh, Sums *sums, const float *ahead, int64_t pace) {
    Floats tile[TILE_ROWS][VECTORS] = {0};
    for (int64_t k = 0; k < depth; k++, weights += PANEL, ahead += pace) {
        __builtin_prefetch(ahead, 0, 2);
        Floats w[VECTORS];
        UNROLLED (int v = 0; v < VECTORS; v++) w[v] = load(weights + v * LANES);
        UNROLLED (int r = 0; r < rows; r++) {
            Floats value = all(x[r * stride + k]);
            UNROLLED (int v = 0; v < VECTORS; v++) tile[r][v] += value * w[v];
        }
    }
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < VECTORS; v++)
            sums[r][v] = fresh ? tile[r][v] : sums[r][v] + tile[r][v];
}

APART void add_rows(int64_t rows, const float *x, int64_t stride, const float *weights,
                    int64_t depth, bool fresh, Sums *sums, const float *ahead, int64_t pace) {
    UNROLLED (int known = 1; known <= TILE_ROWS; known++) /* each height gets its own code */
        if (rows == known) add_tile(known, x, stride, weights, depth, fresh, sums, ahead, pace);
}

static void finish(const Linear *job, int64_t panel, int64_t first, int64_t rows, Sums *sums) {
    int vectors = job->gated ? VECTORS / 2 : VECTORS;
    Sums bias = {0};
    if (job->bias) memcpy(bias, job->bias + panel * PANEL, sizeof bias);
    for (int64_t r = 0; r < rows; r++)
        for (int v = 0; v < vectors; v++) {
            int64_t column = (panel * vectors + v) * LANES;
            if (column >= job->columns) break;
            Floats y = activate(job->activation, sums[r][v] + bias[v]);
            if (job->gated) y *= sums[r][vectors + v] + bias[vectors + v];
            save_some(job->y + (first + r) * job->columns + column, job->columns - column, y);
        }
}

static void multiply(const Linear *job, int64_t panel, int64_t first, int64_t rows) {
    Sums sums[BLOCK_ROWS];
    int64_t step = pieces(job->depth, pieces(job->depth, BLOCK_DEPTH));
    int64_t pace = smaller(pieces(PANEL, pieces(rows, TILE_ROWS)), CACHE_LINE);
    for (int64_t k = 0; k < job->depth; k += step) {
        int64_t depth = smaller(step, job->depth - k);
        const float *weights = job->panels + (panel * job->depth + k) * PANEL;
        const float *ahead = weights + depth * PANEL; /* what is multiplied next */
        for (int64_t r = 0; r < rows; r += TILE_ROWS, ahead += depth * pace) {
            const float *x = job->x + (first + r) * job->depth + k;
            int64_t height = smaller(TILE_ROWS, rows - r);
            add_rows(height, x, job->depth, weights, depth, k == 0, sums + r, ahead, pace);
            if (k + depth == job->depth) finish(job, panel, first + r, height, sums + r);
        }
    }
}

void linear(const Linear *job, int threads) {
    int64_t blocks = pieces(job->rows, BLOCK_ROWS);
    if (blocks == 0) return;
    int64_t height = pieces(pieces(job->rows, blocks), TILE_ROWS) * TILE_ROWS;
#pragma omp parallel for schedule(guided) num_threads(threads)
    for (int64_t task = 0; task < blocks * job->panel_count; task++) {
        int64_t first = task / job->panel_count * height;
        multiply(job, task % job->panel_count, first, smaller(height, job->rows - first));
    }
}
