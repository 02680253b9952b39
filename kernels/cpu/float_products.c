/* Products in float32, of weights in any storage.

   A few rows are bound by memory: weights are widened in registers as they arrive. Many rows are
   bound by arithmetic: a panel of weights stays in the second-level cache while tiles of rows go
   past it. With floating-point weights, each output sums in one fixed order either way. */
#include "products.h"

/* ---- A few rows. Those from `rows` up to `height` repeat the last. ---- */

INLINE void add_floats(const Storage storage, const int height, const Matrix *matrix,
                       int64_t column, const float *const *x, Floats sums[][STRIP_VECTORS]) {
    const int inputs = inputs_per_step(storage);
    const uint8_t *step = strip_at(matrix, column);
    for (int64_t k = 0, depth = matrix->depth, span = block_depth(depth); k < depth;) {
        Floats tile[FEW_ROWS][STRIP_VECTORS] = {0};
        for (int64_t end = smaller(k + span, depth); k < end; k += inputs, step += STEP_BYTES) {
            prefetch(step + PREFETCH_BYTES, STEP_BYTES);
            UNROLLED (int input = 0; input < inputs; input++)
                UNROLLED (int v = 0; v < STRIP_VECTORS; v++) {
                    Floats weights =
                        load_weights(storage, step + lane_bytes(storage, v * LANES), input);
                    UNROLLED (int r = 0; r < height; r++) tile[r][v] += x[r][k + input] * weights;
                }
        }
        UNROLLED (int r = 0; r < height; r++)
            UNROLLED (int v = 0; v < STRIP_VECTORS; v++) sums[r][v] += tile[r][v];
    }
}

/* Levels are summed over a chunk, or half of one, and then scaled. */
INLINE void add_levels(const Storage storage, const int height, const Matrix *matrix,
                       int64_t column, const float *const *x, Floats sums[][STRIP_VECTORS]) {
    /* Too few sums would wait for each addition, so they then alternate with a second set. */
    const int chains = height * STRIP_VECTORS < 4 ? 2 : 1,
              span = splits_chunks(matrix) ? CHUNK / 2 : CHUNK;
    const uint8_t *steps = strip_at(matrix, column);
    Words quads[QUADS][STRIP_VECTORS];
    for (int64_t k = 0; k < matrix->depth; k += span) {
        if (k % CHUNK == 0) {
            load_chunk(matrix, storage, steps, true, quads);
            steps += matrix->bits * STEP_BYTES;
        }
        Floats tile[2][FEW_ROWS][STRIP_VECTORS] = {0};
        for (uint64_t i = k; i < (uint64_t)k + span; i += 4)
            UNROLLED (int input = 0; input < 4; input++)
                UNROLLED (int v = 0; v < STRIP_VECTORS; v++) {
                    Floats levels = level_of(matrix, storage, quads[i / 4 % QUADS][v], input);
                    UNROLLED (int r = 0; r < height; r++)
                        tile[input % chains][r][v] += x[r][i + input] * levels;
                }
        Floats scales[STRIP_VECTORS], offsets[STRIP_VECTORS];
        load_scales(matrix, column, k, 0, scales);
        UNROLLED (int r = 0; r < height; r++)
            UNROLLED (int v = 0; v < STRIP_VECTORS; v++)
                sums[r][v] += (chains == 2 ? tile[0][r][v] + tile[1][r][v] : tile[0][r][v]) *
                              (scales[v] * level_unit(storage));
        if (matrix->terms == 1) continue;
        load_scales(matrix, column, k, 1, offsets);
        for (int r = 0; r < height; r++) {
            Floats inputs = {0};
            for (int i = 0; i < span; i += LANES) inputs += load(x[r] + k + i);
            UNROLLED (int v = 0; v < STRIP_VECTORS; v++)
                sums[r][v] += sum_lanes(inputs) * offsets[v];
        }
    }
}

void multiply_strip(const Product *product, const float *x, RowBlock block, int64_t column) {
    const Matrix matrix = *product->matrix;
    const float *rows[FEW_ROWS];
    UNROLLED (int r = 0; r < FEW_ROWS; r++) rows[r] = x + smaller(r, block.rows - 1) * matrix.depth;
    Floats sums[FEW_ROWS][STRIP_VECTORS];
    UNROLLED (int height = 1; height <= FEW_ROWS; height *= 2)
        if (height / 2 < block.rows && block.rows <= height) {
            memset(sums, 0, height * sizeof *sums);
            FOR_STORAGE(matrix.storage, FLOAT32, INTEGER,
                        add_floats(known, height, &matrix, product->first + column, rows, sums));
            FOR_STORAGE(matrix.storage, INTEGER, STORAGE_COUNT,
                        add_levels(known, height, &matrix, product->first + column, rows, sums));
        }
    finish(product, block.first, block.rows, column, (Floats *)sums, STRIP_VECTORS);
}

/* ---- Widening ---- */

/* Each writes inputs `first` to `end` of a strip as floats. It starts at a chunk, and finishes the
   step or chunk in which it ends. */
INLINE void widen_floats(const Storage storage, const Matrix *matrix, int64_t column, int64_t first,
                         int64_t end, float (*to)[STRIP]) {
    const int inputs = inputs_per_step(storage);
    const uint8_t *step = strip_at(matrix, column) + first / inputs * STEP_BYTES;
    for (int64_t k = first; k < end; k += inputs, step += STEP_BYTES)
        UNROLLED (int input = 0; input < inputs; input++, to++)
            UNROLLED (int lane = 0; lane < STRIP; lane += LANES)
                save(*to + lane, load_weights(storage, step + lane_bytes(storage, lane), input));
}

INLINE void widen_levels(const Storage storage, const Matrix *matrix, int64_t column, int64_t first,
                         int64_t end, float (*to)[STRIP]) {
    for (int64_t k = first; k < end; k += CHUNK, to += CHUNK) {
        Words quads[QUADS][STRIP_VECTORS];
        const uint8_t *steps = strip_at(matrix, column) + k / CHUNK * matrix->bits * STEP_BYTES;
        load_chunk(matrix, storage, steps, true, quads);
        for (int half = 0; half < CHUNK; half += CHUNK / 2) {
            Floats scales[STRIP_VECTORS], offsets[STRIP_VECTORS];
            /* An initialiser would become a slow string instruction on AVX2. */
            UNROLLED (int v = 0; v < STRIP_VECTORS; v++) offsets[v] = all(0);
            load_scales(matrix, column, k + half, 0, scales);
            if (matrix->terms == 2) load_scales(matrix, column, k + half, 1, offsets);
            UNROLLED (int v = 0; v < STRIP_VECTORS; v++) scales[v] *= level_unit(storage);
            /* Inputs are written in order, so that each cache line is filled at once. */
            for (int quad = half / 4; quad < half / 4 + QUADS / 2; quad++) {
                Words own[STRIP_VECTORS];
                UNROLLED (int v = 0; v < STRIP_VECTORS; v++) own[v] = quads[quad][v];
                UNROLLED (int i = 0; i < 4; i++)
                    UNROLLED (int v = 0; v < STRIP_VECTORS; v++)
                        save(to[4 * quad + i] + v * LANES,
                             level_of(matrix, storage, own[v], i) * scales[v] + offsets[v]);
            }
        }
    }
}

APART void widen(const Matrix *shared, int64_t column, int64_t first, int64_t end,
                 float (*to)[STRIP]) {
    const Matrix matrix = *shared;
    FOR_STORAGE(matrix.storage, FLOAT32, INTEGER,
                widen_floats(known, &matrix, column, first, end, to));
    FOR_STORAGE(matrix.storage, INTEGER, STORAGE_COUNT,
                widen_levels(known, &matrix, column, first, end, to));
}

void look_up(const Matrix *matrix, const int32_t *ids, int64_t count, float *y, Worker *worker) {
    enum { AT_ONCE = 4 * CHUNK };
    FOR_TASKS (i, count)
        for (int64_t first = 0; first < matrix->depth; first += AT_ONCE) {
            _Alignas(CACHE_LINE) float widened[AT_ONCE][STRIP];
            int64_t end = smaller(first + AT_ONCE, matrix->depth), lane = ids[i] % STRIP;
            const float *weights = *widened;
            if (matrix->storage == FLOAT32)
                weights = (const float *)strip_at(matrix, ids[i]) + first * STRIP;
            else
                widen(matrix, ids[i] - lane, first, end, widened);
            for (int64_t k = first; k < end; k++)
                y[i * matrix->depth + k] = weights[(k - first) * STRIP + lane];
        }
}

/* ---- Many rows ---- */

enum { PANEL_VECTORS = PANEL / LANES, MOST_UNWIDENED_ROWS = 10 * TILE_ROWS };

/* The same steps of two strips. */
typedef struct {
    const uint8_t *first;
    int64_t apart; /* bytes */
} Strips;

typedef struct {
    const float *x;
    int64_t stride, depth; /* of x, in words */
    const uint8_t *weights;
    int64_t apart;
    Floats *sums; /* [rows, PANEL_VECTORS] */
    bool is_first;
    /* The next weights are asked for, `pace` bytes at each input, so that memory is read evenly. */
    Strips ahead;
    int64_t pace;
} Tile;

/* With `is_paired`, a word of x or of the weights holds two bfloat16s, which count as one input. */
INLINE void add_tile(const Storage storage, const bool is_paired, const int rows, const Tile *job) {
    const int inputs = inputs_per_step(storage);
    const uint8_t *weights = job->weights, *ahead = job->ahead.first;
    int64_t other = job->ahead.apart;
    Floats tile[TILE_ROWS][VECTORS] = {0};
    for (const float *x = job->x, *end = x + job->depth; x < end; weights += STEP_BYTES)
        UNROLLED (int input = 0; input < inputs; input++, x++) {
            __builtin_prefetch(ahead, 0, 2);
            ahead += job->pace + other, other = -other; /* the two strips take turns */
            /* An AVX2 tile reads every other cache line, which the processor predicts badly. */
            if (LANES == 8 && storage == FLOAT32) __builtin_prefetch(weights + 8 * STEP_BYTES);
            Floats w[VECTORS];
            UNROLLED (int v = 0; v < VECTORS; v++) {
                const uint8_t *step = weights + v / STRIP_VECTORS * job->apart;
                w[v] = load_weights(storage, step + lane_bytes(storage, v * LANES % STRIP), input);
            }
            UNROLLED (int r = 0; r < rows; r++) {
                Floats value = all_bits(x + r * job->stride);
                UNROLLED (int v = 0; v < VECTORS; v++)
                    tile[r][v] =
                        is_paired ? add_pairs(tile[r][v], value, w[v]) : tile[r][v] + value * w[v];
            }
            /* Loads that the compiler moved up from the next input would push sums out of
             * registers. */
            __asm__("" : "+r"(weights), "+r"(x));
        }
    Floats *sums = job->sums;
    bool is_first = job->is_first;
    UNROLLED (int r = 0; r < rows; r++, sums += PANEL_VECTORS)
        UNROLLED (int v = 0; v < VECTORS; v++)
            sums[v] = is_first ? tile[r][v] : sums[v] + tile[r][v];
}

APART void add_rows(Storage storage, bool is_paired, int64_t rows, const Tile *job) {
    UNROLLED (int height = 1; height <= TILE_ROWS; height++) /* each gets its own code */
        if (height == rows && is_paired && LANES == 16)
            add_tile(FLOAT32, true, height, job);
        else if (height == rows)
            FOR_STORAGE(storage, FLOAT32, INTEGER, add_tile(known, false, height, job));
}

/* Whether tiles can read a matrix where it lies, and so save a pass over it. */
static bool is_read_in_place(const Matrix *matrix, int64_t rows) {
    if (matrix->storage >= INTEGER || matrix->depth % inputs_per_step(matrix->storage))
        return false;
    return LANES == 16 || matrix->storage == FLOAT32 || rows <= MOST_UNWIDENED_ROWS;
}

/* The bytes of a strip that hold so many inputs. */
static int64_t bytes_of(const Matrix *matrix, int64_t inputs) {
    if (matrix->storage >= INTEGER) return pieces(inputs, CHUNK) * matrix->bits * STEP_BYTES;
    return pieces(inputs, inputs_per_step(matrix->storage)) * STEP_BYTES;
}

void multiply_panel(const Product *product, const void *x, bool is_paired, RowBlock block,
                    int64_t column, Panel *panel) {
    const Matrix *matrix = product->matrix;
    int64_t own = product->first + column, width = smaller(PANEL, product->columns - column);
    int64_t per_word = is_paired ? 2 : 1, total = matrix->depth / per_word;
    int64_t span = block_depth(total), strip_bytes = matrix->steps * STEP_BYTES;
    int64_t tiles = pieces(block.rows, TILE_ROWS) * pieces(width, TILE_WIDTH);
    bool is_in_place = is_read_in_place(matrix, block.rows);
    Storage storage = is_in_place ? matrix->storage : FLOAT32;
    for (int64_t k = 0; k < total; k += span) {
        Tile tile = {.stride = total, .depth = smaller(span, total - k), .is_first = k == 0};
        bool is_last = k + span >= total;
        const uint8_t *strip = strip_at(matrix, own);
        Strips weights = {strip + bytes_of(matrix, k * per_word), strip_bytes};
        if (!is_in_place) {
            for (int i = 0; i * STRIP < width; i++)
                widen(matrix, own + i * STRIP, k, k + tile.depth, panel->weights[i]);
            weights = (Strips){(const uint8_t *)panel->weights, sizeof *panel->weights};
        }
        tile.apart = width > STRIP ? weights.apart : 0;
        int64_t next = is_last ? 2 * strip_bytes : bytes_of(matrix, (k + span) * per_word);
        tile.ahead = (Strips){strip + next, strip_bytes};
        tile.pace = pieces(bytes_of(matrix, span * per_word), tiles * tile.depth);
        tile.pace = smaller(tile.pace, CACHE_LINE / 2);

        for (int64_t r = 0; r < block.rows; r += TILE_ROWS) {
            int64_t height = smaller(TILE_ROWS, block.rows - r), row = block.first + r;
            for (int64_t i = 0; is_last && i < height; i++)
                prefetch_to_write(product->y + (row + i) * product->stride + column, PANEL * 4);
            Floats *sums = panel->sums[span < total ? r : 0];
            tile.x = (const float *)x + r * total + k;
            for (int64_t i = 0; i < width; i += TILE_WIDTH) {
                tile.weights =
                    weights.first + i / STRIP * tile.apart + lane_bytes(storage, i % STRIP);
                tile.sums = sums + i / LANES;
                add_rows(storage, is_paired, height, &tile);
                tile.ahead.first += tile.depth * tile.pace;
            }
            if (is_last) finish(product, row, height, column, sums, PANEL_VECTORS);
        }
    }
}

float multiply_add(int64_t count) {
    Floats sums[TILE_ROWS * VECTORS], total = {0};
    UNROLLED (int i = 0; i < TILE_ROWS * VECTORS; i++) sums[i] = all(count + i);
    for (int64_t done = 0; done < count; done += TILE_ROWS * TILE_WIDTH)
        UNROLLED (int i = 0; i < TILE_ROWS * VECTORS; i++) sums[i] = sums[i] * 0.999f + 0.001f;
    UNROLLED (int i = 0; i < TILE_ROWS * VECTORS; i++) total += sums[i];
    return sum_lanes(total);
}
