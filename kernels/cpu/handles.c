/* A matrix or a layer is checked once, and goes to Python in a capsule that keeps its memory. */
#include "arrays.h"

#define SELF_ATTENTION "logitpack.SelfAttention"
#define DELTA_NET "logitpack.GatedDeltaNet"
#define FEED_FORWARD "logitpack.FeedForward"
#define MIXTURE "logitpack.Mixture"

typedef struct {
    union {
        Matrix matrix;
        Experts experts;
        SelfAttention attention;
        GatedDeltaNet delta_net;
        FeedForward feed_forward;
        Mixture mixture;
        Block block;
    };
    Arrays arrays;
    PyObject *args;    /* they hold the capsules of its parts */
    Matrix matrices[]; /* for experts */
} Kept;

static void discard(Kept *kept) {
    release(&kept->arrays);
    Py_DECREF(kept->args);
    PyMem_Free(kept);
}

static void destroy(PyObject *capsule) {
    discard(PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule)));
}

static PyObject *wrap(Kept *kept, const char *name) {
    PyObject *capsule = kept->arrays.faulty ? NULL : PyCapsule_New(kept, name, destroy);
    if (!capsule) discard(kept);
    return capsule;
}

/* Declares `kept` and its `arrays`, or returns if memory runs out. */
#define KEEP(matrix_count)                                                                         \
    Kept *kept = PyMem_Calloc(1, sizeof *kept + (matrix_count) * sizeof(Matrix));                  \
    if (!kept) return PyErr_NoMemory();                                                            \
    kept->args = Py_NewRef(args);                                                                  \
    Arrays *arrays = &kept->arrays

#define OPTIONAL_HANDLE(object, name)                                                              \
    (object == Py_None ? NULL : borrow_handle(arrays, object, name))

/* Both sizes are checked, or if they are ANY, filled in. */
static const Matrix *borrow_matrix(Arrays *arrays, PyObject *object, int64_t *depth,
                                   int64_t *columns) {
    const Matrix *matrix = borrow_handle(arrays, object, MATRIX);
    if (!matrix) return NULL;
    if (*depth == ANY) *depth = matrix->depth;
    if (*columns == ANY) *columns = matrix->columns;
    require(arrays, matrix->depth == *depth && matrix->columns == *columns,
            "the matrices' shapes do not agree");
    return matrix;
}

#define OPTIONAL_MATRIX(object, ...)                                                               \
    (object == Py_None ? NULL : borrow_matrix(arrays, object, __VA_ARGS__))

static void require_activation(Arrays *arrays, int activation) {
    require(arrays, activation >= 0 && activation < SIGMOID, "no such activation");
}

/* An INTEGER's levels become unsigned bytes. */
static void fill_table(Arrays *arrays, Matrix *matrix) {
    float least = 0;
    for (int i = 0; i < 16; i++) {
        float level = matrix->levels[i];
        require(arrays, level >= INT8_MIN && level <= INT8_MAX, "a level does not fit an int8");
        least = level < least ? level : least;
    }
    if (arrays->faulty) return;
    matrix->zero = (uint32_t)-least;
    for (int i = 0; i < 16; i++) matrix->table[i] = (uint8_t)(matrix->levels[i] - least);
}

static void borrow_quantization(Arrays *arrays, Matrix *matrix, PyObject *object) {
    PyObject *levels, *scales, *block_scales;
    if (arrays->faulty || !PyArg_Parse(object, "(iIOiOO)", &matrix->bits, &matrix->zero, &levels,
                                       &matrix->group_shift, &scales, &block_scales)) {
        arrays->faulty = true;
        return;
    }
    int bits = matrix->bits;
    matrix->levels = OPTIONAL(levels, SIZE(16));
    bool is_even = matrix->storage == INTEGER && !matrix->levels;
    require(arrays,
            is_even                     ? bits >= 2 && bits <= 8 && bits != 7
            : matrix->storage == FLOAT8 ? bits == 8
                                        : bits == 4 && matrix->levels,
            "the storage has no such codes");
    require(arrays, matrix->group_shift >= 4 && matrix->group_shift <= 30, "no such group size");
    if (arrays->faulty) return;
    if (matrix->storage == INTEGER && matrix->levels) fill_table(arrays, matrix);
    int64_t depth = round_up(matrix->depth, CHUNK);
    matrix->steps = depth / CHUNK * bits;
    matrix->groups = pieces(depth, 1 << matrix->group_shift);
    matrix->blocks = pieces(depth, SCALE_BLOCK), matrix->terms = ANY;

    char format = format_of(arrays, scales);
    matrix->scale_type = format == 'b'   ? INT8_SCALES
                         : format == 'e' ? FLOAT16_SCALES
                                         : FLOAT32_SCALES;
    const char *formats[] = {"f", "e", "b"};
    matrix->scales = borrow(arrays, scales, formats[matrix->scale_type], 0,
                            SHAPE(&matrix->strips, &matrix->groups, &matrix->terms, SIZE(STRIP)));
    require(arrays, matrix->terms == 1 || matrix->terms == 2, "a group has one or two terms");
    if (matrix->scale_type == INT8_SCALES)
        matrix->block_scales =
            borrow(arrays, block_scales, "e", 0,
                   SHAPE(&matrix->strips, &matrix->blocks, &matrix->terms, SIZE(STRIP)));
}

PyObject *make_matrix(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *codes, *quantization, *bias;
    int storage, depth, columns, rounds_inputs;
    if (!PyArg_ParseTuple(args, "iiiOOOp", &storage, &depth, &columns, &codes, &quantization, &bias,
                          &rounds_inputs))
        return NULL;
    KEEP(0);
    Matrix *matrix = &kept->matrix;
    require(arrays, storage >= 0 && storage < STORAGE_COUNT, "no such storage");
    require(arrays, depth > 0 && columns > 0, "a matrix must have inputs and outputs");
    *matrix = (Matrix){.storage = storage,
                       .depth = depth,
                       .columns = columns,
                       .strips = pieces(columns, STRIP),
                       .steps = storage == FLOAT32 ? depth : pieces(depth, 2),
                       .rounds_inputs = rounds_inputs};
    if (storage >= INTEGER) borrow_quantization(arrays, matrix, quantization);
    matrix->codes =
        borrow(arrays, codes, "B", 0, SHAPE(&matrix->strips, &matrix->steps, SIZE(STEP_BYTES)));
    matrix->bias = OPTIONAL(bias, SIZE(matrix->strips * STRIP));
    return wrap(kept, MATRIX);
}

/* Copies one projection of every expert to `to`. */
static const Matrix *borrow_matrices(Arrays *arrays, PyObject *tuple, int64_t count, int64_t *depth,
                                     int64_t *columns, Matrix *to) {
    require(arrays, PyTuple_Size(tuple) == count, "each expert must have all its matrices");
    for (int64_t i = 0; i < count && !arrays->faulty; i++) {
        const Matrix *matrix = borrow_matrix(arrays, PyTuple_GetItem(tuple, i), depth, columns);
        if (!matrix) break;
        to[i] = *matrix;
        require(arrays, take_same_inputs(to, matrix), "the experts are stored too differently");
    }
    return to;
}

PyObject *make_experts(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *gates, *ups, *downs, *clamp;
    int activation;
    if (!PyArg_ParseTuple(args, "O!O!O!iO", &PyTuple_Type, &gates, &PyTuple_Type, &ups,
                          &PyTuple_Type, &downs, &activation, &clamp))
        return NULL;
    int64_t count = PyTuple_Size(gates), width = ANY, inner = ANY;
    KEEP(3 * count);
    Experts *experts = &kept->experts;
    require(arrays, count > 0, "there must be experts");
    require_activation(arrays, activation);
    experts->count = count, experts->activation = clamp == Py_None ? activation : CLAMPED_GATE;
    if (clamp != Py_None && !arrays->faulty)
        arrays->faulty = !PyArg_Parse(clamp, "(ff)", &experts->clamp.limit, &experts->clamp.alpha);
    experts->gate = borrow_matrices(arrays, gates, count, &width, &inner, kept->matrices);
    experts->up = borrow_matrices(arrays, ups, count, &width, &inner, kept->matrices + count);
    experts->down =
        borrow_matrices(arrays, downs, count, &inner, &width, kept->matrices + 2 * count);
    return wrap(kept, EXPERTS);
}

/* A norm of queries or keys covers one head, or all. */
static Norm borrow_head_norm(Arrays *arrays, PyObject *object, int64_t head_dim, int64_t width) {
    Norm norm = borrow_norm(arrays, object, ANY);
    require(arrays, !norm.weight || norm.width == head_dim || norm.width == width,
            "a norm does not fit the heads");
    return norm;
}

PyObject *make_self_attention(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *query, *key, *value, *gate, *output, *query_norm, *key_norm, *store, *angles, *sinks;
    SelfAttention layer = {.positions = ANY, .dims = ANY};
    int head_dim;
    if (!PyArg_ParseTuple(args, "OOOOOOOOOOiiff", &query, &key, &value, &gate, &output, &query_norm,
                          &key_norm, &store, &angles, &sinks, &head_dim, &layer.window,
                          &layer.scale, &layer.cap))
        return NULL;
    KEEP(0);
    int64_t width = ANY, queries = ANY, keys = ANY;
    layer.query = borrow_matrix(arrays, query, &width, &queries);
    layer.key = borrow_matrix(arrays, key, &width, &keys);
    layer.value = borrow_matrix(arrays, value, &width, &keys);
    layer.gate = OPTIONAL_MATRIX(gate, &width, &queries);
    layer.output = borrow_matrix(arrays, output, &queries, &width);
    require(arrays, head_dim > 0 && keys % head_dim == 0 && queries % keys == 0,
            "the heads do not form groups");
    layer.head_dim = larger(head_dim, 1);
    layer.query_norm = borrow_head_norm(arrays, query_norm, head_dim, queries);
    layer.key_norm = borrow_head_norm(arrays, key_norm, head_dim, keys);
    layer.store = borrow_store(arrays, store, SIZE(2 * keys));
    layer.sinks = OPTIONAL(sinks, SIZE(queries / layer.head_dim));
    layer.angles = OPTIONAL(angles, &layer.positions, &layer.dims);
    if (!layer.angles) layer.positions = INT32_MAX, layer.dims = 0;
    require(arrays, layer.dims % 2 == 0 && layer.dims <= head_dim, "the angles do not fit a head");
    kept->attention = layer;
    return wrap(kept, SELF_ATTENTION);
}

PyObject *make_delta_net(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *query_key_value, *strength, *time_step, *gate, *output, *norm;
    PyObject *convolution, *dt_bias, *A_log, *store, *states;
    GatedDeltaNet layer = {0};
    DeltaRule *rule = &layer.rule;
    if (!PyArg_ParseTuple(args, "OOOOOOOOOOO(llll)f", &query_key_value, &strength, &time_step,
                          &gate, &output, &norm, &convolution, &dt_bias, &A_log, &store, &states,
                          &rule->key_heads, &rule->key_dim, &rule->value_heads, &rule->value_dim,
                          &layer.least_log_decay))
        return NULL;
    KEEP(0);
    borrow_delta_rule(arrays, rule, convolution, store, states);
    int64_t width = ANY, values = rule->value_heads * rule->value_dim;
    layer.query_key_value = borrow_matrix(arrays, query_key_value, &width, &rule->channels);
    layer.strength = borrow_matrix(arrays, strength, &width, &rule->value_heads);
    layer.time_step = borrow_matrix(arrays, time_step, &width, &rule->value_heads);
    layer.gate = borrow_matrix(arrays, gate, &width, &values);
    layer.output = borrow_matrix(arrays, output, &values, &width);
    layer.norm = borrow_norm(arrays, norm, rule->value_dim);
    layer.dt_bias = FLOATS(dt_bias, &rule->value_heads);
    layer.A_log = FLOATS(A_log, &rule->value_heads);
    kept->delta_net = layer;
    return wrap(kept, DELTA_NET);
}

PyObject *make_feed_forward(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *gate, *up, *down;
    int activation;
    if (!PyArg_ParseTuple(args, "OOOi", &gate, &up, &down, &activation)) return NULL;
    KEEP(0);
    FeedForward *layer = &kept->feed_forward;
    int64_t width = ANY, inner = ANY;
    layer->gate = OPTIONAL_MATRIX(gate, &width, &inner);
    layer->up = borrow_matrix(arrays, up, &width, &inner);
    layer->down = borrow_matrix(arrays, down, &inner, &width);
    require_activation(arrays, layer->activation = activation);
    return wrap(kept, FEED_FORWARD);
}

PyObject *make_mixture(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *router, *shared_gate, *experts;
    int top_k, is_renormalised;
    if (!PyArg_ParseTuple(args, "OOOip", &router, &shared_gate, &experts, &top_k, &is_renormalised))
        return NULL;
    KEEP(0);
    Mixture *mixture = &kept->mixture;
    mixture->top_k = top_k, mixture->is_renormalised = is_renormalised;
    if ((mixture->experts = borrow_handle(arrays, experts, EXPERTS))) {
        int64_t width = mixture->experts->up->depth, count = mixture->experts->count;
        mixture->router = borrow_matrix(arrays, router, &width, &count);
        mixture->shared_gate = OPTIONAL_MATRIX(shared_gate, &width, SIZE(1));
        require(arrays, top_k > 0 && top_k <= count, "a token must choose some of the experts");
    }
    return wrap(kept, MIXTURE);
}

/* `object` is the three norms and the scale. */
static Residual borrow_residual(Arrays *arrays, PyObject *object, int64_t width) {
    Residual residual = {0};
    PyObject *input, *output, *sum;
    if (arrays->faulty || !PyArg_Parse(object, "(OOOf)", &input, &output, &sum, &residual.scale)) {
        arrays->faulty = true;
        return residual;
    }
    residual.input = borrow_norm(arrays, input, width);
    residual.output = borrow_norm(arrays, output, width);
    residual.sum = borrow_norm(arrays, sum, width);
    return residual;
}

PyObject *make_block(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *attention, *feed_forward, *mixture, *attention_norms, *feed_forward_norms;
    int arrangement;
    if (!PyArg_ParseTuple(args, "OOOOOi", &attention, &feed_forward, &mixture, &attention_norms,
                          &feed_forward_norms, &arrangement))
        return NULL;
    KEEP(0);
    Block *block = &kept->block;
    if (PyCapsule_IsValid(attention, DELTA_NET))
        block->delta_net = borrow_handle(arrays, attention, DELTA_NET);
    else
        block->attention = borrow_handle(arrays, attention, SELF_ATTENTION);
    const FeedForward *dense = block->feed_forward = OPTIONAL_HANDLE(feed_forward, FEED_FORWARD);
    const Mixture *routed = block->mixture = OPTIONAL_HANDLE(mixture, MIXTURE);
    if (arrays->faulty) return wrap(kept, BLOCK);

    int64_t width =
        (block->attention ? block->attention->output : block->delta_net->output)->columns;
    require(arrays, routed ? !dense == !routed->shared_gate : dense != NULL,
            "a block has a feed-forward network, experts, or both and a gate");
    require(arrays,
            (!dense || dense->up->depth == width) && (!routed || routed->router->depth == width),
            "the matrices' shapes do not agree");
    require(arrays, arrangement >= 0 && arrangement < ARRANGEMENT_COUNT, "no such arrangement");
    block->width = width, block->arrangement = arrangement;
    block->attention_norms = borrow_residual(arrays, attention_norms, width);
    block->feed_forward_norms = borrow_residual(arrays, feed_forward_norms, width);
    return wrap(kept, BLOCK);
}
