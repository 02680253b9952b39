/* logitpack.backends.eager._kernels_*: checks shapes and indices, then runs without the GIL. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

#include "kernels.h"

enum { ANY = -1, MOST_ARRAYS = 8 };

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

#define WITHOUT_GIL(call)                                                                          \
    if (!arrays->faulty) {                                                                         \
        PyThreadState *state = PyEval_SaveThread();                                                \
        call;                                                                                      \
        PyEval_RestoreThread(state);                                                               \
    }

static PyObject *give_back(Arrays *arrays) {
    while (arrays->count > 0) PyBuffer_Release(&arrays->views[--arrays->count]);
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

static PyObject *call_linear(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *x, *panels, *bias, *y;
    int activation, gated, threads;
    if (!PyArg_ParseTuple(args, "OOOOipi", &x, &panels, &bias, &y, &activation, &gated, &threads))
        return NULL;
    Arrays *arrays = &(Arrays){0};
    Linear job = {.rows = ANY,
                  .depth = ANY,
                  .columns = ANY,
                  .panel_count = ANY,
                  .activation = activation,
                  .gated = gated};
    job.x = FLOATS(x, &job.rows, &job.depth);
    job.panels = FLOATS(panels, &job.panel_count, &job.depth, SIZE(PANEL));
    job.bias = OPTIONAL(bias, &job.panel_count, SIZE(PANEL));
    job.y = OUTPUT(y, "f", &job.rows, &job.columns);
    require(arrays, job.depth > 0 && job.columns <= job.panel_count * PANEL >> gated,
            "the panels do not fit");
    require(arrays, activation >= 0 && activation < ACTIVATION_COUNT, "no such activation");
    WITHOUT_GIL(linear(&job, threads));
    return give_back(arrays);
}

static PyObject *call_norm(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *x, *weight, *bias, *y;
    Norm job = {.rows = ANY, .width = ANY};
    int threads;
    if (!PyArg_ParseTuple(args, "OOOOfi", &x, &weight, &bias, &y, &job.eps, &threads)) return NULL;
    Arrays *arrays = &(Arrays){0};
    job.x = FLOATS(x, &job.rows, &job.width);
    job.weight = FLOATS(weight, &job.width);
    job.bias = OPTIONAL(bias, &job.width);
    job.y = OUTPUT(y, "f", &job.rows, &job.width);
    WITHOUT_GIL(norm(&job, threads));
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
    WITHOUT_GIL(store_rows(&keys, values, places, stored, threads));
    return give_back(arrays);
}

static PyObject *call_attend(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *query, *angles, *store, *queries, *keys, *bias, *y, *sinks = Py_None;
    Attention job = {.key_count = ANY, .kv_heads = ANY};
    int threads;
    if (!PyArg_ParseTuple(args, "OOOOOOOiffi|O", &query, &angles, &store, &queries, &keys, &bias,
                          &y, &job.window, &job.scale, &job.cap, &threads, &sinks))
        return NULL;
    Arrays *arrays = &(Arrays){0};
    Heads *heads = &job.query;
    *heads = borrow_heads(arrays, query, angles);
    int64_t capacity = ANY, distances = ANY;
    job.store = FLOATS(store, &capacity, SIZE(2), &job.kv_heads, &heads->head_dim);
    job.queries = INTS(queries, SIZE(2), &heads->tokens);
    job.keys = INTS(keys, SIZE(4), &job.key_count);
    job.bias = OPTIONAL(bias, &heads->heads, &distances);
    job.sinks = OPTIONAL(sinks, &heads->heads);
    job.y = OUTPUT(y, "f", &heads->tokens, SIZE(heads->heads * heads->head_dim));
    job.reach = job.bias ? (distances - 1) / 2 : INT32_MAX;
    require(arrays, job.kv_heads > 0 && heads->heads % job.kv_heads == 0,
            "the heads do not form groups");
    require(arrays, !job.bias || distances % 2, "the bias must cover an odd number of distances");
    require_below(arrays, job.keys, 0, job.key_count, capacity);
    require_below(arrays, job.keys, 3 * job.key_count, job.key_count, job.reach + 1);
    require_below(arrays, job.queries, heads->tokens, heads->tokens, job.reach + 1);
    bool done = true;
    WITHOUT_GIL(done = attend(&job, threads));
    if (!done) arrays->faulty = !PyErr_NoMemory();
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
    bool done = true;
    WITHOUT_GIL(done = delta_rule(&job, threads));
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
    WITHOUT_GIL(summarise(x, rows, columns, sums, ids, threads));
    return give_back(arrays);
}

static int add_constants(PyObject *module) { return PyModule_AddIntMacro(module, PANEL); }

static PyMethodDef methods[] = {
    {"delta_rule", call_delta_rule, METH_VARARGS, NULL},
    {"linear", call_linear, METH_VARARGS, NULL},       {"norm", call_norm, METH_VARARGS, NULL},
    {"store", call_store, METH_VARARGS, NULL},         {"attend", call_attend, METH_VARARGS, NULL},
    {"summarise", call_summarise, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL},
};

static PyModuleDef_Slot slots[] = {{Py_mod_exec, add_constants}, {0, NULL}};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "_kernels",
    .m_methods = methods,
    .m_slots = slots,
};

PyMODINIT_FUNC MODULE_INIT(void) { return PyModuleDef_Init(&definition); }
