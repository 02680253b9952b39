/* logitpack.backends.torch._kernels_*: checks shapes and indices, then runs without the GIL. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

enum {
    ANY = -1,
    MOST_ARRAYS = 20,
    WORTH_THREADS = 1 << 15, /* floats; below this, waking a thread costs more than it saves */
};

/* The buffers of one call. After the first fault, which sets the exception, nothing is borrowed. */
typedef struct {
    Py_buffer views[MOST_ARRAYS];
    int count;
    bool faulty;
} Arrays;

static void require(Arrays *arrays, bool condition, const char *message) {
    if (!condition && !arrays->faulty) PyErr_SetString(PyExc_ValueError, message);
    arrays->faulty |= !condition;
}

/* Each of `sizes` is checked, or if it is ANY, filled in. */
static void *borrow(Arrays *arrays, PyObject *object, const char *format, int flags, int ndim,
                    int64_t *const *sizes) {
    Py_buffer *view = &arrays->views[arrays->count];
    if (arrays->faulty ||
        PyObject_GetBuffer(object, view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | flags) < 0) {
        arrays->faulty = true;
        return NULL;
    }
    arrays->count++;
    require(arrays, view->ndim == ndim && strcmp(view->format, format) == 0,
            "an array has the wrong type or rank");
    for (int axis = 0; axis < ndim && !arrays->faulty; axis++) {
        if (*sizes[axis] == ANY) *sizes[axis] = view->shape[axis];
        require(arrays, *sizes[axis] == view->shape[axis], "the arrays' shapes do not agree");
    }
    return view->buf;
}

#define SIZE(value) (&(int64_t){value})
#define SHAPE(...)                                                                                 \
    sizeof((int64_t *[]){__VA_ARGS__}) / sizeof(int64_t *), (int64_t *[]) { __VA_ARGS__ }
#define FLOATS(object, ...) borrow(arrays, object, "f", 0, SHAPE(__VA_ARGS__))
#define OPTIONAL(object, ...) (object == Py_None ? NULL : FLOATS(object, __VA_ARGS__))
#define INTS(object, ...) borrow(arrays, object, "i", 0, SHAPE(__VA_ARGS__))
#define OUTPUT(object, format, ...)                                                                \
    borrow(arrays, object, format, PyBUF_WRITABLE, SHAPE(__VA_ARGS__))

/* Unless there was a fault, every thread of a team runs `call`, which may use `scratch`. */
#define RUN(team, needs, call)                                                                     \
    if (!arrays->faulty) {                                                                         \
        int size = (int)larger(team, 1);                                                           \
        Needs bytes = needs;                                                                       \
        int64_t shared = round_up(bytes.shared, CACHE_LINE),                                       \
                own = round_up(bytes.own, CACHE_LINE);                                             \
        char *memory = malloc(shared + size * own + CACHE_LINE);                                   \
        if (memory) {                                                                              \
            char *start = memory + -(uintptr_t)memory % CACHE_LINE;                                \
            PyThreadState *state = PyEval_SaveThread();                                            \
            _Pragma("omp parallel num_threads(size)") {                                            \
                Scratch scratch = {start, start + shared + omp_get_thread_num() * own};            \
                (void)scratch;                                                                     \
                call;                                                                              \
            }                                                                                      \
            PyEval_RestoreThread(state);                                                           \
            free(memory);                                                                          \
        } else {                                                                                   \
            arrays->faulty = !PyErr_NoMemory();                                                    \
        }                                                                                          \
    }
#define RUN_ON_ROWS(floats, call) RUN((floats) > WORTH_THREADS ? threads : 1, (Needs){0}, call)

static void release(Arrays *arrays) {
    while (arrays->count > 0) PyBuffer_Release(&arrays->views[--arrays->count]);
}

static PyObject *give_back(Arrays *arrays) {
    release(arrays);
    return arrays->faulty ? NULL : Py_NewRef(Py_None);
}

static void require_below(Arrays *arrays, const int32_t *values, int64_t skip, int64_t count,
                          int64_t limit) {
    for (int64_t i = skip; i < skip + count && !arrays->faulty; i++)
        require(arrays, values[i] >= 0 && values[i] < limit, "an index is out of range");
}

static Heads borrow_heads(Arrays *arrays, PyObject *x, PyObject *angles) {
    Heads heads = {
        .tokens = ANY, .heads = ANY, .head_dim = ANY, .dims = angles == Py_None ? 0 : ANY};
    heads.x = FLOATS(x, &heads.tokens, &heads.heads, &heads.head_dim);
    heads.angles = OPTIONAL(angles, &heads.tokens, &heads.dims);
    require(arrays, heads.heads > 0 && heads.head_dim > 0, "there must be heads, of some size");
    require(arrays, heads.dims % 2 == 0 && heads.dims <= heads.head_dim,
            "the angles do not fit a head");
    return heads;
}

/* A matrix or a block is checked once, and goes to Python in a capsule that keeps its memory. */
typedef struct {
    union {
        Matrix matrix;
        Block block;
    };
    Arrays arrays;
    PyObject *args;
} Kept;

static const char MATRIX[] = "logitpack.Matrix", BLOCK[] = "logitpack.Block";

static void discard(Kept *kept) {
    release(&kept->arrays);
    Py_XDECREF(kept->args);
    PyMem_Free(kept);
}

static void destroy(PyObject *capsule) {
    discard(PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule)));
}

static PyObject *wrap(Kept *kept, const char *name, PyObject *args) {
    kept->args = Py_NewRef(args);
    PyObject *capsule = kept->arrays.faulty ? NULL : PyCapsule_New(kept, name, destroy);
    if (!capsule) discard(kept);
    return capsule;
}

/* Converters for the "O&" format. */
static int as_matrix(PyObject *object, const Matrix **matrix) {
    return (*matrix = PyCapsule_GetPointer(object, MATRIX)) != NULL;
}

static int as_optional_matrix(PyObject *object, const Matrix **matrix) {
    return object == Py_None ? !(*matrix = NULL) : as_matrix(object, matrix);
}

static PyObject *make_matrix(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *codes, *scales, *levels, *bias;
    int storage, depth, columns, group_size, rounds_inputs;
    if (!PyArg_ParseTuple(args, "iiiOOOiOp", &storage, &depth, &columns, &codes, &scales, &levels,
                          &group_size, &bias, &rounds_inputs))
        return NULL;
    Kept *kept = PyMem_Calloc(1, sizeof *kept);
    if (!kept) return PyErr_NoMemory();
    Arrays *arrays = &kept->arrays;
    Matrix *matrix = &kept->matrix;
    require(arrays, storage >= 0 && storage < STORAGE_COUNT, "no such storage");
    require(arrays, depth > 0 && columns > 0, "a matrix must have inputs and outputs");
    *matrix = (Matrix){.storage = storage,
                       .depth = depth,
                       .columns = columns,
                       .strips = pieces(columns, STRIP),
                       .steps = pieces(depth, inputs_per_step(storage)),
                       .group_size = group_size,
                       .rounds_inputs = rounds_inputs};
    matrix->codes =
        borrow(arrays, codes, "B", 0, SHAPE(&matrix->strips, &matrix->steps, SIZE(STEP_BYTES)));
    matrix->bias = OPTIONAL(bias, SIZE(matrix->strips * STRIP));
    if (storage >= INT8) {
        require(arrays, group_size > 0 && group_size % inputs_per_step(storage) == 0,
                "a group must be a whole number of steps");
        matrix->groups = pieces(depth, larger(group_size, 1)), matrix->terms = ANY;
        matrix->scales =
            FLOATS(scales, &matrix->strips, &matrix->groups, &matrix->terms, SIZE(STRIP));
        require(arrays, matrix->terms == 1 || matrix->terms == 2, "a group has one or two terms");
    }
    if (storage >= INT4) matrix->levels = FLOATS(levels, SIZE(16));
    return wrap(kept, MATRIX, args);
}

static PyObject *call_linear(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *x, *y;
    const Matrix *matrix, *gated;
    int first, activation, threads;
    if (!PyArg_ParseTuple(args, "OO&O&Oiii", &x, as_matrix, &matrix, as_optional_matrix, &gated, &y,
                          &first, &activation, &threads))
        return NULL;
    Arrays *arrays = &(Arrays){0};
    Linear job = {.rows = ANY, .count = gated ? 2 : 1};
    int64_t columns = ANY;
    job.x = FLOATS(x, &job.rows, SIZE(matrix->depth));
    float *to = OUTPUT(y, "f", &job.rows, &columns);
    job.products[0] = (Product){matrix, to, first, columns, activation, ASSIGN};
    job.products[1] = (Product){gated, to, first, columns, IDENTITY, MULTIPLY};
    require(arrays, first >= 0 && first % STRIP == 0 && first + columns <= matrix->columns,
            "the columns are out of range, or do not start a strip");
    require(arrays, !gated || (gated->depth == matrix->depth && gated->columns == matrix->columns),
            "the matrices' shapes do not agree");
    require(arrays, activation >= 0 && activation < ACTIVATION_COUNT, "no such activation");
    RUN(threads,
        either(linear_needs(matrix, job.rows), linear_needs(gated ? gated : matrix, job.rows)),
        linear(&job, scratch));
    return give_back(arrays);
}

static PyObject *call_columns(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *ids, *y;
    const Matrix *matrix;
    int threads;
    if (!PyArg_ParseTuple(args, "O&OOi", as_matrix, &matrix, &ids, &y, &threads)) return NULL;
    Arrays *arrays = &(Arrays){0};
    int64_t count = ANY;
    const int32_t *columns = INTS(ids, &count);
    float *to = OUTPUT(y, "f", &count, SIZE(matrix->depth));
    require_below(arrays, columns, 0, count, matrix->columns);
    RUN_ON_ROWS(count * matrix->depth, look_up(matrix, columns, count, to));
    return give_back(arrays);
}

/* `object` is (weight, bias, eps), or None for no norm. */
static Norm borrow_norm(Arrays *arrays, PyObject *object, int64_t width) {
    Norm norm = {.width = width};
    PyObject *weight, *bias;
    if (object == Py_None || arrays->faulty) return norm;
    arrays->faulty = !PyArg_Parse(object, "(OOf)", &weight, &bias, &norm.eps);
    if (arrays->faulty) return norm;
    norm.weight = FLOATS(weight, &norm.width);
    norm.bias = OPTIONAL(bias, &norm.width);
    return norm;
}

static PyObject *call_norm(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *x, *weights, *y;
    int threads;
    if (!PyArg_ParseTuple(args, "OO!Oi", &x, &PyTuple_Type, &weights, &y, &threads)) return NULL;
    Arrays *arrays = &(Arrays){0};
    Norm norm = borrow_norm(arrays, weights, ANY);
    int64_t rows = ANY;
    const float *from = FLOATS(x, &rows, &norm.width);
    float *to = OUTPUT(y, "f", &rows, &norm.width);
    RUN_ON_ROWS(rows * norm.width, apply_norm(&norm, from, to, rows));
    return give_back(arrays);
}

static PyObject *call_store(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *key, *value, *angles, *store, *rows;
    int threads;
    if (!PyArg_ParseTuple(args, "OOOOOi", &key, &value, &angles, &store, &rows, &threads))
        return NULL;
    Arrays *arrays = &(Arrays){0};
    Heads keys = borrow_heads(arrays, key, angles);
    int64_t capacity = ANY;
    const float *values = FLOATS(value, &keys.tokens, &keys.heads, &keys.head_dim);
    float *stored = OUTPUT(store, "f", &capacity, SIZE(2 * keys.heads * keys.head_dim));
    const int32_t *places = INTS(rows, &keys.tokens);
    require_below(arrays, places, 0, keys.tokens, capacity);
    RUN_ON_ROWS(keys.tokens * keys.heads * keys.head_dim,
                store_rows(&keys, values, places, stored));
    return give_back(arrays);
}

/* Fills in what is the same in every layer. The job has its counts of tokens and heads. */
static void borrow_visibility(Arrays *arrays, Attention *job, PyObject *queries, PyObject *keys,
                              PyObject *bias, int64_t capacity) {
    int64_t tokens = job->query.tokens, distances = job->key_count = ANY;
    job->queries = INTS(queries, SIZE(2), &tokens);
    job->keys = INTS(keys, SIZE(4), &job->key_count);
    job->bias = OPTIONAL(bias, &job->query.heads, &distances);
    job->reach = job->bias ? (distances - 1) / 2 : INT32_MAX;
    require(arrays, !job->bias || distances % 2, "the bias must cover an odd number of distances");
    require_below(arrays, job->keys, 0, job->key_count, capacity);
    require_below(arrays, job->keys, 3 * job->key_count, job->key_count, job->reach + 1);
    require_below(arrays, job->queries, tokens, tokens, job->reach + 1);
}

static PyObject *call_attend(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *query, *angles, *store, *queries, *keys, *bias, *y, *sinks;
    Attention job = {.kv_heads = ANY};
    int threads;
    if (!PyArg_ParseTuple(args, "OOOOOOOOiffi", &query, &angles, &store, &queries, &keys, &bias,
                          &sinks, &y, &job.window, &job.scale, &job.cap, &threads))
        return NULL;
    Arrays *arrays = &(Arrays){0};
    Heads *heads = &job.query;
    *heads = borrow_heads(arrays, query, angles);
    int64_t capacity = ANY;
    job.store = FLOATS(store, &capacity, SIZE(2), &job.kv_heads, &heads->head_dim);
    job.sinks = OPTIONAL(sinks, &heads->heads);
    job.y = OUTPUT(y, "f", &heads->tokens, SIZE(heads->heads * heads->head_dim));
    require(arrays, job.kv_heads > 0 && heads->heads % job.kv_heads == 0,
            "the heads do not form groups");
    borrow_visibility(arrays, &job, queries, keys, bias, capacity);
    RUN(threads, attention_needs(heads->head_dim, job.key_count), attend(&job, scratch));
    return give_back(arrays);
}

static bool has_shape(const Matrix *matrix, int64_t depth, int64_t columns) {
    return matrix->depth == depth && matrix->columns == columns;
}

/* A norm of queries or keys covers one head, or all. */
static Norm borrow_head_norm(Arrays *arrays, PyObject *object, int64_t head_dim, int64_t width) {
    Norm norm = borrow_norm(arrays, object, ANY);
    require(arrays, !norm.weight || norm.width == head_dim || norm.width == width,
            "a norm does not fit the heads");
    return norm;
}

static PyObject *make_block(PyObject *Py_UNUSED(module), PyObject *args) {
    Block b = {.capacity = ANY, .positions = ANY, .dims = ANY};
    PyObject *norms[8], *store, *angles;
    int activation, arrangement, head_dim;
    if (!PyArg_ParseTuple(args, "(O&O&O&O&O&O&O&)(OOOOOOOO)iiOOiiff", as_matrix, &b.query,
                          as_matrix, &b.key, as_matrix, &b.value, as_matrix, &b.output,
                          as_optional_matrix, &b.gate, as_matrix, &b.up, as_matrix, &b.down, norms,
                          norms + 1, norms + 2, norms + 3, norms + 4, norms + 5, norms + 6,
                          norms + 7, &activation, &arrangement, &store, &angles, &head_dim,
                          &b.window, &b.scale, &b.cap))
        return NULL;
    Kept *kept = PyMem_Calloc(1, sizeof *kept);
    if (!kept) return PyErr_NoMemory();
    Arrays *arrays = &kept->arrays;
    int64_t width = b.query->depth, queries = b.query->columns, keys = b.key->columns;
    int64_t inner = b.up->columns;
    require(arrays, PyTuple_Check(PyTuple_GetItem(args, 0)), "the matrices must be in a tuple");
    require(arrays,
            has_shape(b.key, width, keys) && has_shape(b.value, width, keys) &&
                has_shape(b.output, queries, width) && has_shape(b.up, width, inner) &&
                has_shape(b.down, inner, width) && (!b.gate || has_shape(b.gate, width, inner)),
            "the matrices' shapes do not agree");
    require(arrays, head_dim > 0 && keys % head_dim == 0 && queries % keys == 0,
            "the heads do not form groups");
    require(arrays, activation >= 0 && activation < ACTIVATION_COUNT, "no such activation");
    require(arrays, arrangement >= 0 && arrangement < ARRANGEMENT_COUNT, "no such arrangement");
    b.activation = activation, b.arrangement = arrangement, b.head_dim = head_dim;
    Residual *residuals[] = {&b.attention_norms, &b.feed_forward_norms};
    for (int i = 0; i < 2; i++) {
        residuals[i]->input = borrow_norm(arrays, norms[3 * i], width);
        residuals[i]->output = borrow_norm(arrays, norms[3 * i + 1], width);
        residuals[i]->sum = borrow_norm(arrays, norms[3 * i + 2], width);
    }
    b.query_norm = borrow_head_norm(arrays, norms[6], head_dim, queries);
    b.key_norm = borrow_head_norm(arrays, norms[7], head_dim, keys);
    b.store = OUTPUT(store, "f", &b.capacity, SIZE(2 * keys));
    b.angles = OPTIONAL(angles, &b.positions, &b.dims);
    if (!b.angles) b.positions = INT32_MAX, b.dims = 0;
    require(arrays, b.dims % 2 == 0 && b.dims <= head_dim, "the angles do not fit a head");
    kept->block = b;
    return wrap(kept, BLOCK, args);
}

static PyObject *call_blocks(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *capsules, *hidden, *rows, *queries, *keys, *bias;
    int threads;
    if (!PyArg_ParseTuple(args, "O!OOOOOi", &PyTuple_Type, &capsules, &hidden, &rows, &queries,
                          &keys, &bias, &threads))
        return NULL;
    Py_ssize_t count = PyTuple_Size(capsules);
    const Block **blocks = PyMem_Calloc(count + 1, sizeof *blocks);
    if (!blocks) return PyErr_NoMemory();
    Arrays *arrays = &(Arrays){0};
    Forward forward = {.tokens = ANY};
    Attention *attention = &forward.attention;
    int64_t width = ANY, capacity = INT32_MAX, positions = INT32_MAX;
    forward.hidden = OUTPUT(hidden, "f", &forward.tokens, &width);
    attention->query = (Heads){.tokens = forward.tokens, .heads = ANY};
    for (Py_ssize_t i = 0; i < count && !arrays->faulty; i++) {
        const Block *block = blocks[i] = PyCapsule_GetPointer(PyTuple_GetItem(capsules, i), BLOCK);
        if ((arrays->faulty = !block)) break;
        int64_t heads = block->query->columns / block->head_dim;
        if (i == 0) attention->query.heads = heads;
        require(arrays, block->query->depth == width, "the arrays' shapes do not agree");
        require(arrays, bias == Py_None || heads == attention->query.heads,
                "the bias does not fit the heads");
        capacity = smaller(capacity, block->capacity);
        positions = smaller(positions, block->positions);
    }
    borrow_visibility(arrays, attention, queries, keys, bias, capacity);
    forward.rows = INTS(rows, &forward.tokens);
    require_below(arrays, forward.rows, 0, forward.tokens, capacity);
    require_below(arrays, attention->queries, forward.tokens, forward.tokens, positions);
    Needs needs = {0};
    for (Py_ssize_t i = 0; i < count && !arrays->faulty; i++)
        needs = either(needs, block_needs(blocks[i], &forward));
    RUN(threads, needs,
        for (Py_ssize_t i = 0; i < count; i++) run_block(blocks[i], &forward, scratch));
    PyMem_Free(blocks);
    return give_back(arrays);
}

static PyObject *call_delta_rule(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *projected, *convolution, *strength, *log_decay, *keys, *store, *y;
    int key_heads, key_dim, threads;
    if (!PyArg_ParseTuple(args, "OOOOOOOiii", &projected, &convolution, &strength, &log_decay,
                          &keys, &store, &y, &key_heads, &key_dim, &threads))
        return NULL;
    Arrays *arrays = &(Arrays){0};
    DeltaRule job = {.key_heads = key_heads, .key_dim = key_dim};
    job.tokens = job.key_count = job.taps = job.value_heads = job.value_dim = ANY;
    job.y = OUTPUT(y, "f", &job.tokens, &job.value_heads, &job.value_dim);
    require(arrays, job.tokens > 0 && key_heads > 0 && job.value_heads % key_heads == 0,
            "there must be tokens, and heads that form groups");
    require(arrays,
            key_dim > 0 && key_dim <= LARGEST_DELTA_HEAD && job.value_dim > 0 &&
                job.value_dim <= LARGEST_DELTA_HEAD,
            "a head is empty or too large");
    if (arrays->faulty) return give_back(arrays);
    int64_t key_width = job.key_heads * key_dim, value_width = job.value_heads * job.value_dim;
    int64_t capacity = ANY;
    job.channels = 2 * key_width + value_width;
    job.row_width = job.channels + key_width + value_width + job.value_heads;
    job.projected = FLOATS(projected, &job.tokens, &job.channels);
    job.convolution = FLOATS(convolution, &job.taps, &job.channels);
    job.strength = FLOATS(strength, &job.tokens, &job.value_heads);
    job.log_decay = FLOATS(log_decay, &job.tokens, &job.value_heads);
    job.store = OUTPUT(store, "f", &capacity, &job.row_width);
    job.rows = INTS(keys, SIZE(4), &job.key_count);
    require(arrays, job.key_count >= job.tokens, "each token must have a key");
    require_below(arrays, job.rows, 0, job.key_count, capacity);
    if (arrays->faulty) return give_back(arrays);
    job.parents = job.rows + job.key_count;
    job.ends = job.parents + job.key_count;
    job.positions = job.ends + job.key_count;
    for (int64_t key = 0; key < job.key_count; key++) {
        int64_t parent = job.parents[key], position = job.positions[key];
        require(arrays,
                position == 0 ? parent == -1
                              : position > 0 && parent >= 0 && parent < job.key_count &&
                                    job.positions[parent] == position - 1,
                "a key's parent must be one position before it");
    }
    if (arrays->faulty) return give_back(arrays);
    PyThreadState *state = PyEval_SaveThread();
    bool done = delta_rule(&job, threads);
    PyEval_RestoreThread(state);
    if (!done) arrays->faulty = !PyErr_NoMemory();
    return give_back(arrays);
}

static PyObject *call_summarise(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *logits, *moments, *best;
    int threads;
    if (!PyArg_ParseTuple(args, "OOOi", &logits, &moments, &best, &threads)) return NULL;
    Arrays *arrays = &(Arrays){0};
    int64_t rows = ANY, columns = ANY;
    const float *x = FLOATS(logits, &rows, &columns);
    float *sums = OUTPUT(moments, "f", &rows, SIZE(3));
    int32_t *ids = OUTPUT(best, "i", &rows, SIZE(1));
    RUN_ON_ROWS(rows * columns, summarise(x, rows, columns, sums, ids));
    return give_back(arrays);
}

static PyObject *call_multiply_add(PyObject *Py_UNUSED(module), PyObject *args) {
    long long count;
    int threads;
    if (!PyArg_ParseTuple(args, "Li", &count, &threads)) return NULL;
    Arrays *arrays = &(Arrays){0};
    RUN(threads, (Needs){.own = sizeof(float)},
        *(volatile float *)scratch.own = multiply_add(count));
    return give_back(arrays);
}

static PyMethodDef methods[] = {
    {"delta_rule", call_delta_rule, METH_VARARGS, NULL},
    {"matrix", make_matrix, METH_VARARGS, NULL},
    {"linear", call_linear, METH_VARARGS, NULL},
    {"columns", call_columns, METH_VARARGS, NULL},
    {"norm", call_norm, METH_VARARGS, NULL},
    {"store", call_store, METH_VARARGS, NULL},
    {"attend", call_attend, METH_VARARGS, NULL},
    {"block", make_block, METH_VARARGS, NULL},
    {"blocks", call_blocks, METH_VARARGS, NULL},
    {"summarise", call_summarise, METH_VARARGS, NULL},
    {"multiply_add", call_multiply_add, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "_kernels",
    .m_methods = methods,
};

PyMODINIT_FUNC MODULE_INIT(void) { return PyModuleDef_Init(&definition); }
