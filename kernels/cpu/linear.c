/* Matrix products, on weights that stay in the form in which they were stored.

   A task multiplies a block of rows by a strip or a panel of columns. In every way of doing that,
   an output's sum does not depend on the values in other rows. */
#include "products.h"

/* What a matrix takes its inputs as. */
typedef enum { FLOATS, PAIRS, FIXED_POINT, INPUT_FORM_COUNT } InputForm;

static InputForm input_form(const Matrix *matrix, int64_t rows) {
    if (multiplies_integers(matrix, rows)) return FIXED_POINT;
    bool is_paired = matrix->storage == BFLOAT16 && matrix->rounds_inputs && matrix->depth % 2 == 0;
    return is_paired && can_add_pairs() ? PAIRS : FLOATS;
}

bool take_same_inputs(const Matrix *first, const Matrix *second) {
    return input_form(first, 1) == input_form(second, 1) &&
           input_form(first, INT64_MAX) == input_form(second, INT64_MAX) &&
           first->rounds_inputs == second->rounds_inputs;
}

int64_t block_rows(const Matrix *matrix, int64_t rows) {
    return input_form(matrix, rows) == FIXED_POINT ? INTEGER_ROWS : FLOAT_ROWS;
}

INLINE void update(Update how, float *to, int64_t count, Floats y) {
    if (how == MULTIPLY) y *= load_some(to, count, 0);
    if (how == ADD) y += load_some(to, count, 0);
    save_some(to, count, y);
}

INLINE void finish_strip(const Activation activation, const Product *product, int64_t row,
                         int64_t rows, int64_t column, const Floats *sums, int vectors) {
    const Product own = *product;
    const float *bias = own.matrix->bias;
    int64_t width = own.columns - column;
    float *to = own.y + row * own.stride + column;
    for (int64_t r = 0; r < rows; r++, sums += vectors, to += own.stride) {
        Floats y[STRIP_VECTORS];
        UNROLLED (int v = 0; v < STRIP_VECTORS; v++)
            y[v] = bias ? sums[v] + load(bias + own.first + column + v * LANES) : sums[v];
        if (activation == GELU)
            gelu(y, STRIP_VECTORS);
        else
            UNROLLED (int v = 0; v < STRIP_VECTORS; v++)
                y[v] = activate(activation, own.clamp, y[v]);
        if (width >= STRIP)
            UNROLLED (int v = 0; v < STRIP_VECTORS; v++)
                update(own.update, to + v * LANES, LANES, y[v]);
        else
            UNROLLED (int v = 0; v < STRIP_VECTORS; v++)
                if (v * LANES < width) update(own.update, to + v * LANES, width - v * LANES, y[v]);
    }
}

void finish(const Product *product, int64_t row, int64_t rows, int64_t column, const Floats *sums,
            int vectors) {
    for (int v = 0; v < vectors && column + v * LANES < product->columns; v += STRIP_VECTORS)
        UNROLLED (Activation known = IDENTITY; known < ACTIVATION_COUNT; known++)
            if (known == product->activation)
                finish_strip(known, product, row, rows, column + v * LANES, sums + v, vectors);
}

/* A job's rows, cut into blocks and in the forms that its matrices take. */
typedef struct {
    const Linear *job;
    int64_t depth, chunks;
    int64_t height;    /* of a block, without experts */
    uint16_t *pairs;   /* [rows, depth] */
    FixedChunk *fixed; /* [chunks, rows] for each block in turn */
    bool needs[INPUT_FORM_COUNT], is_rounded;
} Inputs;

static int64_t block_count(const Inputs *inputs) {
    const Linear *job = inputs->job;
    return job->by_expert ? job->by_expert->count : pieces(job->rows, inputs->height);
}

static RowBlock block_at(const Inputs *inputs, int64_t index) {
    const Linear *job = inputs->job;
    if (job->by_expert) return job->by_expert->blocks[index];
    int64_t first = index * inputs->height;
    return (RowBlock){first, smaller(inputs->height, job->rows - first), 0};
}

static RowBlock block_with(const Inputs *inputs, int64_t row) {
    const RowBlocks *all = inputs->job->by_expert;
    if (!all) return block_at(inputs, row / inputs->height);
    const RowBlock *block = all->blocks;
    for (int64_t left = all->count; left > 1; left -= left / 2)
        if (block[left / 2].first <= row) block += left / 2;
    return *block;
}

static void convert_row(const Inputs *inputs, int64_t row) {
    int64_t depth = inputs->depth;
    const float *x = inputs->job->x + row * depth;
    for (int64_t i = 0; inputs->needs[PAIRS] && i < depth; i += LANES)
        save_bfloat16(inputs->pairs + row * depth + i, depth - i, load_some(x + i, depth - i, 0));
    if (inputs->needs[FIXED_POINT]) {
        RowBlock block = block_with(inputs, row);
        FixedChunk *to = inputs->fixed + block.first * inputs->chunks + (row - block.first);
        to_fixed_point(x, depth, inputs->is_rounded, to, block.rows);
    }
}

static Inputs prepare(const Linear *job, Worker *worker) {
    Inputs inputs = {.job = job, .depth = job->products->matrix->depth, .is_rounded = true};
    int64_t most_rows = FLOAT_ROWS;
    for (int i = 0; i < job->count; i++) {
        const Matrix *matrix = job->products[i].matrix;
        InputForm form = input_form(matrix, job->rows);
        inputs.needs[form] = true;
        inputs.is_rounded &= matrix->rounds_inputs || form != FIXED_POINT;
        most_rows = smaller(most_rows, block_rows(matrix, job->rows));
    }
    inputs.needs[PAIRS] &= job->rows > FEW_ROWS;
    inputs.chunks = pieces(inputs.depth, CHUNK);
    inputs.height = round_up(pieces(job->rows, pieces(job->rows, most_rows)), TILE_ROWS);
    if (inputs.needs[PAIRS]) inputs.pairs = SHARED(uint16_t, job->rows, inputs.depth);
    if (inputs.needs[FIXED_POINT]) inputs.fixed = SHARED(FixedChunk, job->rows, inputs.chunks);
    if (inputs.needs[PAIRS] || inputs.needs[FIXED_POINT])
        FOR_ROWS (row, job->rows, 2 * inputs.depth) convert_row(&inputs, row);
    return inputs;
}

static bool goes_by_strips(const Matrix *matrix, InputForm form, int64_t rows) {
    int64_t step = matrix->storage >= INTEGER ? CHUNK : inputs_per_step(matrix->storage);
    return form == FIXED_POINT || (rows <= FEW_ROWS && matrix->depth % step == 0);
}

static void multiply(Product product, const Inputs *inputs, RowBlock block, int64_t column,
                     int64_t width, Panel *panel) {
    const Matrix *matrix = product.matrix += block.expert;
    const float *x = inputs->job->x + block.first * inputs->depth;
    InputForm form = input_form(matrix, inputs->job->rows);
    if (!goes_by_strips(matrix, form, block.rows)) {
        bool is_paired = form == PAIRS;
        const void *rows = is_paired ? (void *)(inputs->pairs + block.first * inputs->depth) : x;
        multiply_panel(&product, rows, is_paired, block, column, panel);
        return;
    }
    for (int64_t end = smaller(column + width, product.columns); column < end; column += STRIP) {
        for (int64_t r = block.first; r < block.first + block.rows; r++)
            prefetch_to_write(product.y + r * product.stride + column, STRIP * sizeof(float));
        if (form == FIXED_POINT)
            multiply_integers(&product, inputs->fixed + block.first * inputs->chunks, block,
                              column);
        else
            multiply_strip(&product, x, block, column);
    }
}

void linear(const Linear *job, Worker *worker) {
    if (job->rows == 0) return;
    int64_t used = worker->used;
    Inputs inputs = prepare(job, worker);
    const Product *products = job->products;
    /* Narrower tasks keep more threads busy. Experts may differ in their storage. */
    int64_t width = job->by_expert ? PANEL : STRIP, tasks_in_block = 0;
    for (int i = 0; i < job->count; i++)
        if (!goes_by_strips(products[i].matrix, input_form(products[i].matrix, job->rows),
                            job->rows))
            width = PANEL;
    /* One task does the same columns of a gate and of what it gates. */
    int together = job->count == 2 && products[1].update == MULTIPLY ? 2 : 1;
    for (int i = 0; i < job->count; i += together)
        tasks_in_block += pieces(products[i].columns, width);
    Panel *panel = own_memory(worker, width == PANEL ? sizeof(Panel) : 0);
    FOR_TASKS (task, block_count(&inputs) * tasks_in_block) {
        RowBlock block = block_at(&inputs, task / tasks_in_block);
        int64_t column = task % tasks_in_block * width;
        const Product *product = products;
        while (column >= product->columns) column -= round_up(product++->columns, width);
        for (int i = 0; i < together; i++)
            multiply(product[i], &inputs, block, column, width, panel);
    }
    worker->used = used;
}
