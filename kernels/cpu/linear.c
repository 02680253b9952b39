/* Matrix products in float32, on weights that stay in the type in which they were stored.

   Many rows are bound by arithmetic: a panel of weights is widened once, and stays in the
   second-level cache while rows stream past it. A few rows are bound by memory: weights are widened
   in registers as they arrive. With floating-point weights, each output sums in one fixed order
   either way, whatever the other rows are. */
#include "matrix.h"

enum {
    BLOCK_ROWS = 43 * TILE_ROWS,
    BLOCK_DEPTH = 768,
    STRIP_VECTORS = STRIP / LANES,
    FEW_ROWS = LANES == 16 ? 8 : 2, /* so many have a strip's sums in registers */
    PREFETCH_BYTES = 4096,
};

typedef Floats Sums[VECTORS];

typedef struct {
    Sums weights[BLOCK_DEPTH], sums[BLOCK_ROWS];
} Panel;

/* Inputs are summed in blocks of this many, which is a whole number of steps in any storage. */
INLINE int64_t block_depth(int64_t depth) {
    return round_up(pieces(depth, pieces(depth, BLOCK_DEPTH)), 8);
}

/* Applies the bias, the activation and the update to `vectors` sums of one row. */
INLINE void finish(const Product *product, int64_t row, int64_t column, const Floats *sums,
                   const int vectors) {
    const float *bias = product->matrix->bias;
    UNROLLED (int v = 0; v < vectors; v++, column += LANES) {
        int64_t count = product->columns - column;
        if (count <= 0) break;
        float *to = product->y + row * product->columns + column;
        Floats y = bias ? sums[v] + load(bias + product->first + column) : sums[v];
        y = activate(product->activation, y);
        if (product->update == MULTIPLY) y *= load_some(to, count, 0);
        if (product->update == ADD) y += load_some(to, count, 0);
        save_some(to, count, y);
    }
}

/* ---- A few rows ---- */

APART void finish_strip(const Product *product, int64_t rows, int64_t column,
                        Floats sums[][STRIP_VECTORS]) {
    for (int64_t r = 0; r < rows; r++) finish(product, r, column, sums[r], STRIP_VECTORS);
}

/* Integer levels are summed over a group and then scaled, which saves scaling each weight.
   `x_sums` is [groups, height]. Rows from `rows` up to `height` repeat the last. */
INLINE void add_strip(const Storage storage, const int height, const Matrix *matrix, int64_t column,
                      const float *x, int64_t rows, const float *x_sums,
                      Floats sums[][STRIP_VECTORS]) {
    const int inputs = inputs_per_step(storage);
    /* One row of integers would wait for each addition, so it alternates between two sums. */
    const int chains = storage >= INT8 && height == 1 ? 2 : 1;
    int64_t depth = matrix->depth, span = storage >= INT8 ? matrix->group_size : block_depth(depth);
    const uint8_t *step = strip_at(matrix, column);
    const float *terms = storage >= INT8 ? scales_at(matrix, column) : NULL, *from[FEW_ROWS];
    Levels levels = levels_of(storage, matrix);
    UNROLLED (int r = 0; r < height; r++) {
        from[r] = x + smaller(r, rows - 1) * depth;
        UNROLLED (int v = 0; v < STRIP_VECTORS; v++) sums[r][v] = all(0);
    }
    for (int64_t k = 0; k < depth;) {
        Floats tile[2][FEW_ROWS][STRIP_VECTORS] = {0};
        for (int64_t end = smaller(k + span, depth); k < end; k += inputs, step += STEP_BYTES) {
            prefetch(step + PREFETCH_BYTES, STEP_BYTES);
            UNROLLED (int input = 0; input < inputs; input++)
                UNROLLED (int v = 0; v < STRIP_VECTORS; v++) {
                    Floats weights = unpack(storage, step, input, v * LANES, &levels);
                    UNROLLED (int r = 0; r < height; r++)
                        tile[input % chains][r][v] += from[r][k + input] * weights;
                }
        }
        UNROLLED (int r = 0; r < height; r++)
            UNROLLED (int v = 0; v < STRIP_VECTORS; v++) {
                Floats sum = chains == 2 ? tile[0][r][v] + tile[1][r][v] : tile[0][r][v];
                sums[r][v] += storage >= INT8 ? sum * load(terms + v * LANES) : sum;
                if (storage >= INT8 && matrix->terms == 2)
                    sums[r][v] += x_sums[r] * load(terms + STRIP + v * LANES);
            }
        if (storage < INT8) continue;
        prefetch(terms + 8 * STRIP, 2 * STRIP * sizeof(float));
        terms += matrix->terms * STRIP, x_sums += FEW_ROWS;
    }
}

APART void multiply_strip(const Linear *job, const Product *product, int64_t column,
                          const float *x_sums) {
    Floats sums[FEW_ROWS][STRIP_VECTORS];
    const Matrix *matrix = product->matrix;
    UNROLLED (int height = 1; height <= FEW_ROWS; height *= 2)
        if (height / 2 < job->rows && job->rows <= height)
            FOR_STORAGE(matrix->storage, add_strip(known, height, matrix, product->first + column,
                                                   job->x, job->rows, x_sums, sums));
    finish_strip(product, job->rows, column, sums);
}

/* The sum of each group of each row, which that group's offsets multiply: [groups, FEW_ROWS]. */
static void sum_groups(const Linear *job, const Matrix *matrix, float *x_sums) {
    memset(x_sums, 0, matrix->groups * FEW_ROWS * sizeof(float));
    for (int64_t r = 0; r < job->rows; r++)
        for (int64_t group = 0, k = 0; group < matrix->groups; group++, k += matrix->group_size) {
            int64_t end = smaller(k + matrix->group_size, matrix->depth);
            Floats sum = {0};
            for (int64_t i = k; i < end; i += LANES)
                sum += load_some(job->x + r * matrix->depth + i, end - i, 0);
            x_sums[group * FEW_ROWS + r] = sum_lanes(sum);
        }
}

/* Each thread takes one run of each matrix, so that it reads memory in order. */
static void multiply_few(const Linear *job, float *x_sums) {
    for (const Product *product = job->products; product < job->products + job->count; product++) {
        if (product->matrix->terms == 2) sum_groups(job, product->matrix, x_sums);
        /* A static schedule gives a strip of a gate and of what it gates to the same thread. */
#pragma omp for schedule(static) nowait
        for (int64_t strip = 0; strip < pieces(product->columns, STRIP); strip++)
            multiply_strip(job, product, strip * STRIP, x_sums);
    }
#pragma omp barrier
}

/* ---- Many rows ---- */

/* Memory to ask for, `pace` bytes at each input, so that it is read evenly and not in bursts. */
typedef struct {
    const uint8_t *at;
    int64_t pace;
} Ahead;

/* Adds `rows` x `depth` of x times `depth` x PANEL of weights. If `paired`, each entry of both
   holds two inputs in bfloat16. */
INLINE void add_tile(const bool paired, const int rows, const float *x, int64_t stride,
                     const Sums *weights, int64_t depth, bool fresh, Sums *sums, Ahead ahead) {
    Floats tile[TILE_ROWS][VECTORS] = {0};
    for (int64_t k = 0; k < depth; k++, ahead.at += ahead.pace) {
        __builtin_prefetch(ahead.at, 0, 2);
        UNROLLED (int r = 0; r < rows; r++) {
            Floats value = all_bits(x + r * stride + k);
            UNROLLED (int v = 0; v < VECTORS; v++)
                tile[r][v] = paired ? add_pairs(tile[r][v], value, weights[k][v])
                                    : tile[r][v] + value * weights[k][v];
        }
    }
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < VECTORS; v++)
            sums[r][v] = fresh ? tile[r][v] : sums[r][v] + tile[r][v];
}

APART void add_rows(bool paired, int64_t rows, const float *x, int64_t stride, const Sums *weights,
                    int64_t depth, bool fresh, Sums *sums, Ahead ahead) {
    UNROLLED (int known = 1; known <= TILE_ROWS; known++) { /* each height gets its own code */
        if (rows != known) continue;
        if (LANES == 16 && paired)
            add_tile(true, known, x, stride, weights, depth, fresh, sums, ahead);
        else
            add_tile(false, known, x, stride, weights, depth, fresh, sums, ahead);
    }
}

APART void widen_panel(Storage storage, const Matrix *matrix, int64_t column, int64_t first,
                       int64_t end, Sums *weights) {
    for (int v = 0; v < VECTORS; v++) {
        int64_t own = smaller(column + v * LANES, matrix->strips * STRIP - LANES);
        FOR_STORAGE(storage, widen(known, matrix, own, first, end, (Floats *)weights + v, VECTORS));
    }
}

static bool is_paired(const Matrix *matrix) {
    return matrix->rounds_inputs && matrix->storage == BFLOAT16 && matrix->depth % 2 == 0 &&
           can_add_pairs();
}

/* `pairs` is x in bfloat16. With it, a step's words are copied whole, as FLOAT32's are. */
static void multiply_panel(const Product *product, const float *x, const float *pairs,
                           int64_t first, int64_t rows, int64_t column, Panel *panel) {
    const Matrix *matrix = product->matrix;
    bool paired = is_paired(matrix);
    int64_t total = matrix->depth >> paired, span = block_depth(total);
    int64_t own = product->first + column, column_bytes = matrix->steps * STEP_BYTES / STRIP;
    Ahead ahead = {matrix->codes + (own + larger(PANEL, STRIP)) * column_bytes,
                   pieces(PANEL * column_bytes, total * pieces(rows, TILE_ROWS))};
    ahead.pace = smaller(ahead.pace, CACHE_LINE);
    x = (paired ? pairs : x) + first * total;
    for (int64_t k = 0; k < total; k += span) {
        int64_t depth = smaller(span, total - k);
        widen_panel(paired ? FLOAT32 : matrix->storage, matrix, own, k, k + depth, panel->weights);
        for (int64_t r = 0; r < rows; r += TILE_ROWS, ahead.at += depth * ahead.pace) {
            int64_t height = smaller(TILE_ROWS, rows - r), row = first + r;
            bool is_last = k + depth == total;
            for (int64_t i = 0; is_last && i < height; i++)
                prefetch(product->y + (row + i) * product->columns + column, sizeof(Sums));
            Sums *sums = panel->sums + (span < total ? r : 0);
            add_rows(paired, height, x + r * total + k, total, panel->weights, depth, k == 0, sums,
                     ahead);
            for (int64_t i = 0; is_last && i < height; i++)
                finish(product, row + i, column, sums[i], VECTORS);
        }
    }
}

static void multiply_many(const Linear *job, Scratch scratch) {
    const Product *products = job->products;
    bool gated = job->count == 2 && products[1].update == MULTIPLY, paired = false;
    int64_t panels = 0, size = job->rows * products->matrix->depth;
    for (int i = 0; i < job->count; i++) {
        panels += gated && i ? 0 : pieces(products[i].columns, PANEL);
        paired |= is_paired(products[i].matrix);
    }
    if (paired) {
#pragma omp for schedule(static)
        for (int64_t i = 0; i < size; i += LANES)
            save_bfloat16((uint16_t *)scratch.shared + i, load_some(job->x + i, size - i, 0));
    }
    int64_t blocks = pieces(job->rows, BLOCK_ROWS);
    int64_t height = round_up(pieces(job->rows, blocks), TILE_ROWS);
#pragma omp for schedule(guided)
    for (int64_t task = 0; task < blocks * panels; task++) {
        int64_t first = task / panels * height, rows = smaller(height, job->rows - first);
        int64_t column = task % panels * PANEL;
        const Product *product = products;
        while (column >= product->columns) column -= round_up(product++->columns, PANEL);
        for (int i = 0; i <= gated && rows > 0; i++)
            multiply_panel(product + i, job->x, scratch.shared, first, rows, column, scratch.own);
    }
}

Needs linear_needs(const Matrix *matrix, int64_t rows) {
    int64_t pairs = is_paired(matrix) ? round_up(rows * matrix->depth, LANES) * 2 : 0;
    return (Needs){pairs, larger(sizeof(Panel), matrix->groups * FEW_ROWS * sizeof(float))};
}

void linear(const Linear *job, Scratch scratch) {
    if (job->rows == 0) return;
    bool is_few = job->rows <= FEW_ROWS;
    for (int i = 0; i < job->count; i++) {
        const Matrix *matrix = job->products[i].matrix;
        is_few &= matrix->depth % inputs_per_step(matrix->storage) == 0;
    }
    if (is_few)
        multiply_few(job, scratch.own);
    else
        multiply_many(job, scratch);
}

void look_up(const Matrix *matrix, const int32_t *ids, int64_t count, float *y) {
    enum { AT_ONCE = 64 };
#pragma omp for schedule(static)
    for (int64_t i = 0; i < count; i++)
        for (int64_t first = 0; first < matrix->depth; first += AT_ONCE) {
            Floats weights[AT_ONCE];
            int64_t end = smaller(first + AT_ONCE, matrix->depth), lane = ids[i] % LANES;
            FOR_STORAGE(matrix->storage,
                        widen(known, matrix, ids[i] - lane, first, end, weights, 1));
            for (int64_t k = first; k < end; k++) y[i * matrix->depth + k] = weights[k - first][lane];
        }
}

float multiply_add(int64_t count) {
    Floats sums[TILE_ROWS * VECTORS], total = {0};
    UNROLLED (int i = 0; i < TILE_ROWS * VECTORS; i++) sums[i] = all(count + i);
    for (int64_t done = 0; done < count; done += TILE_ROWS * PANEL)
        UNROLLED (int i = 0; i < TILE_ROWS * VECTORS; i++) sums[i] = sums[i] * 0.999f + 0.001f;
    UNROLLED (int i = 0; i < TILE_ROWS * VECTORS; i++) total += sums[i];
    return sum_lanes(total);
}
