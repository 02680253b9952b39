/* Matrix products in float32, on weights that stay in the type in which they were stored.

   Many rows are bound by arithmetic: a panel of weights is widened once, and stays in the
   second-level cache while rows stream past it. A few rows are bound by memory: weights are widened
   in registers as they arrive. With floating-point weights, each output sums in one fixed order
   either way, whatever the other rows are. */
#include "vector.h"

/* Runs `statement` with `known` as a constant, so that each storage gets its own code. */
#define FOR_STORAGE(storage, statement)                                                            \
    UNROLLED (Storage known = 0; known < STORAGE_COUNT; known++)                                   \
        if (known == (storage)) statement

/* The functions from here to `widen` turn stored weights into floats, a vector at a time. */
typedef struct {
    Floats low, high; /* the 16 levels of a 4-bit code; `high` is for vectors of 8 */
    Floats least;     /* the first level, in every lane */
} Levels;

INLINE Levels levels_of(Storage storage, const Matrix *matrix) {
    if (storage < INT4) return (Levels){0};
    const float *levels = matrix->levels;
    return (Levels){load(levels), load(levels + 16 - LANES), all(levels[0])};
}

INLINE const uint8_t *strip_at(const Matrix *matrix, int64_t column) {
    return matrix->codes + column / STRIP * matrix->steps * STEP_BYTES;
}

/* The scales of the first group, from `column` on. Offsets lie STRIP further. */
INLINE const float *scales_at(const Matrix *matrix, int64_t column) {
    return matrix->scales + column / STRIP * matrix->groups * matrix->terms * STRIP +
           column % STRIP;
}

/* `bytes` are sign-extended. A normal number only needs its exponent's bias changed. */
INLINE Floats from_e4m3(Ints bytes) {
    Ints size = bytes & 0x7f;
    Floats subnormal = __builtin_convertvector(size, Floats) * 0x1p-9f;
    Floats value = choose(size < 8, subnormal, (Floats)((size << 20) + (120 << 23)));
    return (Floats)((Ints)value | (bytes & INT32_MIN));
}

/* The levels of one input of a step, for LANES outputs from `lane` on. */
INLINE Floats unpack(const Storage storage, const uint8_t *step, const int input, int64_t lane,
                     const Levels *levels) {
    if (storage == FLOAT16) return load_halves(step + 2 * (input * STRIP + lane));
    if (storage == INT8 || storage == FLOAT8) {
        Ints bytes = load_bytes(step + input * STRIP + lane);
        return storage == INT8 ? __builtin_convertvector(bytes, Floats) : from_e4m3(bytes);
    }
    Words words;
    memcpy(&words, step + 4 * lane, sizeof words);
    if (storage == FLOAT32) return (Floats)words;
    if (storage == BFLOAT16) return (Floats)(input ? words & 0xffff0000 : words << 16);
    Ints codes = (Ints)(words >> 4 * input); /* a shuffle ignores the higher bits */
    if (LANES == 16) return __builtin_shuffle(levels->low, codes);
    if (storage == TABLE4) return __builtin_shuffle(levels->low, levels->high, codes);
    return __builtin_convertvector(codes & 15, Floats) + levels->least;
}

/* Writes the weights of inputs `first` to `end`, for LANES outputs from `column` on, to every
   `stride`th vector of `to`. It starts at a step, and finishes the step in which it ends. */
INLINE void widen(const Storage storage, const Matrix *matrix, int64_t column, int64_t first,
                  int64_t end, Floats *to, const int stride) {
    const int inputs = inputs_per_step(storage);
    const uint8_t *step = strip_at(matrix, column) + first / inputs * STEP_BYTES;
    Levels levels = levels_of(storage, matrix);
    for (int64_t k = first; k < end;) {
        Floats scale = {0}, offset = {0};
        int64_t stop = end;
        if (storage >= INT8) {
            int64_t group = k / matrix->group_size;
            const float *terms = scales_at(matrix, column) + group * matrix->terms * STRIP;
            scale = load(terms), offset = matrix->terms == 2 ? load(terms + STRIP) : offset;
            stop = smaller(end, (group + 1) * matrix->group_size);
        }
        for (; k < stop; k += inputs, step += STEP_BYTES)
            UNROLLED (int input = 0; input < inputs; input++, to += stride) {
                Floats level = unpack(storage, step, input, column % STRIP, &levels);
                *to = storage >= INT8 ? level * scale + offset : level;
            }
    }
}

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

/* Applies the bias, the activation and the update to [rows, vectors] sums, which it overwrites.
   Each step is a loop of its own, so that its long chains of arithmetic overlap. */
INLINE void finish(const Product *product, int64_t row, int64_t rows, int64_t column, Floats *sums,
                   const int vectors) {
    const Product own = *product;
    const float *bias = own.matrix->bias;
    for (int v = 0; bias && v < vectors && column + v * LANES < own.columns; v++)
        for (int64_t r = 0; r < rows; r++)
            sums[r * vectors + v] += load(bias + own.first + column + v * LANES);
    UNROLLED (Activation known = IDENTITY + 1; known < ACTIVATION_COUNT; known++)
        if (known == own.activation)
            for (int64_t i = 0; i < rows * vectors; i++) sums[i] = activate(known, sums[i]);
    for (int v = 0; v < vectors && column < own.columns; v++, column += LANES)
        for (int64_t r = 0, count = own.columns - column; r < rows; r++) {
            float *to = own.y + (row + r) * own.columns + column;
            Floats y = sums[r * vectors + v];
            if (own.update == MULTIPLY) y *= load_some(to, count, 0);
            if (own.update == ADD) y += load_some(to, count, 0);
            save_some(to, count, y);
        }
}

/* ---- A few rows ---- */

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
    finish(product, 0, job->rows, column, (Floats *)sums, STRIP_VECTORS);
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

/* Where a tile finds its weights. Widening bfloat16 is so cheap that it is done in registers. */
typedef enum {
    WIDENED, /* in the panel, as floats */
    HALVES,  /* in a BFLOAT16 matrix */
    PAIRS,   /* the same, and x is in bfloat16 too, so that two inputs count as one */
    SOURCE_COUNT
} Source;

/* Adds `rows` x `depth` of x times `depth` x PANEL of weights. These start at `weights`, or in a
   matrix, at `weights` and `second` for the two halves of the panel. */
INLINE void add_tile(const Source source, const int rows, const float *x, int64_t stride,
                     const uint8_t *weights, const uint8_t *second, int64_t depth, bool fresh,
                     Sums *sums, Ahead ahead) {
    const int inputs = source == HALVES ? 2 : 1, half = VECTORS / 2;
    const int64_t step = source == WIDENED ? sizeof(Sums) : STEP_BYTES, apart = second - weights;
    Floats tile[TILE_ROWS][VECTORS] = {0};
    for (int64_t k = 0; k < depth; k += inputs, weights += step, ahead.at += inputs * ahead.pace) {
        __builtin_prefetch(ahead.at, 0, 2);
        UNROLLED (int input = 0; input < inputs; input++) {
            Sums w;
            UNROLLED (int v = 0; v < VECTORS; v++) {
                bool is_apart = source != WIDENED && v >= half;
                w[v] = unpack(source == HALVES ? BFLOAT16 : FLOAT32, weights + is_apart * apart,
                              input, (v - is_apart * half) * LANES, NULL);
            }
            UNROLLED (int r = 0; r < rows; r++) {
                Floats value = all_bits(x + r * stride + k + input);
                UNROLLED (int v = 0; v < VECTORS; v++)
                    tile[r][v] = source == PAIRS ? add_pairs(tile[r][v], value, w[v])
                                                 : tile[r][v] + value * w[v];
            }
            /* Words that were kept for their second halves would push sums out of registers. */
            if (source == HALVES) __asm__("" : "+r"(weights));
        }
    }
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int v = 0; v < VECTORS; v++)
            sums[r][v] = fresh ? tile[r][v] : sums[r][v] + tile[r][v];
}

APART void add_rows(Source source, int64_t rows, const float *x, int64_t stride,
                    const uint8_t *weights, const uint8_t *second, int64_t depth, bool fresh,
                    Sums *sums, Ahead ahead) {
    UNROLLED (Source from = 0; from < (LANES == 16 ? SOURCE_COUNT : 1); from++)
        UNROLLED (int height = 1; height <= TILE_ROWS; height++) /* each gets its own code */
            if (from == source && height == rows)
                add_tile(from, height, x, stride, weights, second, depth, fresh, sums, ahead);
}

APART void widen_panel(const Matrix *matrix, int64_t column, int64_t first, int64_t end,
                       Sums *weights) {
    for (int v = 0; v < VECTORS; v++) {
        int64_t own = smaller(column + v * LANES, matrix->strips * STRIP - LANES);
        FOR_STORAGE(matrix->storage,
                    widen(known, matrix, own, first, end, (Floats *)weights + v, VECTORS));
    }
}

/* AVX2 has no registers to spare for widening. */
static Source source_of(const Matrix *matrix) {
    if (LANES < 16 || matrix->storage != BFLOAT16 || matrix->depth % 2) return WIDENED;
    return matrix->rounds_inputs && can_add_pairs() ? PAIRS : HALVES;
}

/* `pairs` is x in bfloat16, where the matrix needs that. */
static void multiply_panel(const Product *product, const float *x, const float *pairs,
                           int64_t first, int64_t rows, int64_t column, Panel *panel) {
    const Matrix *matrix = product->matrix;
    Source source = source_of(matrix);
    int64_t total = matrix->depth / (source == PAIRS ? 2 : 1), span = block_depth(total);
    int64_t own = product->first + column, column_bytes = matrix->steps * STEP_BYTES / STRIP;
    Ahead ahead = {matrix->codes + (own + larger(PANEL, STRIP)) * column_bytes,
                   pieces(PANEL * column_bytes, total * pieces(rows, TILE_ROWS))};
    ahead.pace = smaller(ahead.pace, CACHE_LINE / (source == HALVES ? 2 : 1));
    x = (source == PAIRS ? pairs : x) + first * total;
    for (int64_t k = 0; k < total; k += span) {
        int64_t depth = smaller(span, total - k);
        const uint8_t *weights = (const uint8_t *)panel->weights, *second = weights;
        if (source == WIDENED) {
            widen_panel(matrix, own, k, k + depth, panel->weights);
        } else {
            int64_t skipped = k / (source == HALVES ? 2 : 1) * STEP_BYTES;
            weights = strip_at(matrix, own) + skipped;
            second = strip_at(matrix, smaller(own + STRIP, matrix->columns - 1)) + skipped;
        }
        for (int64_t r = 0; r < rows; r += TILE_ROWS, ahead.at += depth * ahead.pace) {
            int64_t height = smaller(TILE_ROWS, rows - r), row = first + r;
            bool is_last = k + depth == total;
            for (int64_t i = 0; is_last && i < height; i++)
                prefetch(product->y + (row + i) * product->columns + column, sizeof(Sums));
            Sums *sums = panel->sums + (span < total ? r : 0);
            add_rows(source, height, x + r * total + k, total, weights, second, depth, k == 0, sums,
                     ahead);
            if (is_last) finish(product, row, height, column, (Floats *)sums, VECTORS);
        }
    }
}

static void multiply_many(const Linear *job, Scratch scratch) {
    const Product *products = job->products;
    bool gated = job->count == 2 && products[1].update == MULTIPLY, paired = false;
    int64_t panels = 0, size = job->rows * products->matrix->depth;
    for (int i = 0; i < job->count; i++) {
        panels += gated && i ? 0 : pieces(products[i].columns, PANEL);
        paired |= source_of(products[i].matrix) == PAIRS;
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
    int64_t pairs = source_of(matrix) == PAIRS ? round_up(rows * matrix->depth, LANES) * 2 : 0;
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
            for (int64_t k = first; k < end; k++)
                y[i * matrix->depth + k] = weights[k - first][lane];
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
