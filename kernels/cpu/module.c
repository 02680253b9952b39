/* logitpack.backends.torch._kernels_*: checks shapes and indices, then runs without the GIL. */
#include "arrays.h"

#include <omp.h>

enum { WORTH_THREADS = 1 << 15 }; /* floats; below this, waking a thread costs more than it saves */

/* Unless there was a fault, every thread of a team runs `call`, which may use `worker`. */
#define RUN(threads, call)                                                                         \
    if (!arrays->faulty) {                                                                         \
        Worker measured = {0}, *worker = &measured;                                                \
        call;                                                                                      \
        int size = (int)larger(threads, 1);                                                        \
        Team *team = make_team(worker, size);                                                      \
        if (team) {                                                                                \
            PyThreadState *state = PyEval_SaveThread();                                            \
            _Pragma("omp parallel num_threads(size)") {                                            \
                Worker own = join_team(team, omp_get_thread_num()), *worker = &own;                \
                call;                                                                              \
            }                                                                                      \
            end_team(team);                                                                        \
            PyEval_RestoreThread(state);                                                           \
        } else {                                                                                   \
            arrays->faulty = !PyErr_NoMemory();                                                    \
        }                                                                                          \
    }
#define RUN_ON_ROWS(rows, floats_each, call)                                                       \
    RUN((rows) > 1 && (rows) * (floats_each) > WORTH_THREADS ? threads : 1, call)

static PyObject *give_back(Arrays *arrays) {
    release(arrays);
    return arrays->faulty ? NULL : Py_NewRef(Py_None);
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
    PyObject *x, *weights, *gated_weights, *y;
    int first, activation, threads;
    if (!PyArg_ParseTuple(args, "OOOOiii", &x, &weights, &gated_weights, &y, &first, &activation,
                          &threads))
        return NULL;
    Arrays *arrays = &(Arrays){0};
    const Matrix *matrix = borrow_handle(arrays, weights, MATRIX), *gated = matrix;
    if (gated_weights != Py_None) gated = borrow_handle(arrays, gated_weights, MATRIX);
    if (arrays->faulty) return NULL;
    Linear job = {.rows = ANY, .count = gated_weights == Py_None ? 1 : 2};
    int64_t columns = ANY;
    job.x = FLOATS(x, &job.rows, SIZE(matrix->depth));
    float *to = OUTPUT(y, "f", &job.rows, &columns);
    job.products[0] = (Product){matrix, to, first, columns, activation, ASSIGN, {0, 0}, columns};
    job.products[1] = (Product){gated, to, first, columns, IDENTITY, MULTIPLY, {0, 0}, columns};
    require(arrays, first >= 0 && first % STRIP == 0 && first + columns <= matrix->columns,
            "the columns are out of range, or do not start a strip");
    require(arrays, gated->depth == matrix->depth && gated->columns == matrix->columns,
            "the matrices' shapes do not agree");
    require(arrays, activation >= 0 && activation < SIGMOID, "no such activation");
    RUN(threads, linear(&job, worker));
    return give_back(arrays);
}

static PyObject *call_columns(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *weights, *ids, *y;
    int threads;
    if (!PyArg_ParseTuple(args, "OOOi", &weights, &ids, &y, &threads)) return NULL;
    Arrays *arrays = &(Arrays){0};
    const Matrix *matrix = borrow_handle(arrays, weights, MATRIX);
    if (!matrix) return NULL;
    int64_t count = ANY;
    const int32_t *columns = INTS(ids, &count);
    float *to = OUTPUT(y, "f", &count, SIZE(matrix->depth));
    require_below(arrays, columns, 0, count, matrix->columns);
    RUN_ON_ROWS(count, matrix->depth, look_up(matrix, columns, count, to, worker));
    return give_back(arrays);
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
    RUN_ON_ROWS(rows, norm.width, apply_norm(&norm, from, to, rows, worker));
    return give_back(arrays);
}

static PyObject *call_store(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *key, *value, *angles, *store, *rows;
    int threads;
    if (!PyArg_ParseTuple(args, "OOOOOi", &key, &value, &angles, &store, &rows, &threads))
        return NULL;
    Arrays *arrays = &(Arrays){0};
    Heads keys = borrow_heads(arrays, key, angles);
    const float *values = FLOATS(value, &keys.tokens, &keys.heads, &keys.head_dim);
    Store stored = borrow_store(arrays, store, SIZE(2 * keys.heads * keys.head_dim));
    const int32_t *places = INTS(rows, &keys.tokens);
    require_below(arrays, places, 0, keys.tokens, stored.capacity);
    RUN_ON_ROWS(keys.tokens, keys.heads * keys.head_dim,
                store_rows(&keys, values, places, stored, worker));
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
    Attention job = {0};
    int threads;
    if (!PyArg_ParseTuple(args, "OOOOOOOOiffi", &query, &angles, &store, &queries, &keys, &bias,
                          &sinks, &y, &job.window, &job.scale, &job.cap, &threads))
        return NULL;
    Arrays *arrays = &(Arrays){0};
    Heads *heads = &job.query;
    *heads = borrow_heads(arrays, query, angles);
    int64_t width = ANY;
    job.store = borrow_store(arrays, store, &width);
    job.kv_heads = width / larger(2 * heads->head_dim, 1);
    require(arrays, width == 2 * job.kv_heads * heads->head_dim, "a row does not fit the heads");
    job.sinks = OPTIONAL(sinks, &heads->heads);
    job.y = OUTPUT(y, "f", &heads->tokens, SIZE(heads->heads * heads->head_dim));
    require(arrays, job.kv_heads > 0 && heads->heads % job.kv_heads == 0,
            "the heads do not form groups");
    borrow_visibility(arrays, &job, queries, keys, bias, job.store.capacity);
    RUN(threads, attend(&job, worker));
    return give_back(arrays);
}

static const int32_t *borrow_delta_keys(Arrays *arrays, PyObject *object, int64_t *count,
                                        int64_t tokens, int64_t capacity, int64_t states) {
    const int32_t *keys = INTS(object, SIZE(6), count);
    require(arrays, *count >= tokens, "each token must have a key");
    require_below(arrays, keys, 0, *count, capacity);
    if (arrays->faulty) return keys;
    const int32_t *parents = keys + *count, *positions = keys + 3 * *count;
    const int32_t *starts = keys + 4 * *count, *lengths = keys + 5 * *count;
    for (int64_t key = 0; key < *count && !arrays->faulty; key++) {
        int64_t parent = parents[key];
        require(arrays,
                parent == -1 || (parent >= 0 && parent < *count &&
                                 positions[parent] + (int64_t)1 == positions[key]),
                "a key's parent must be one position before it");
    }
    for (int64_t slot = 0; slot < tokens && !arrays->faulty; slot++) {
        int64_t length = lengths[slot], key = slot;
        require(arrays, length >= 0 && length <= positions[slot], "a state is too long");
        if (length) require_below(arrays, starts, slot, 1, states);
        /* The keys before an earlier slot with as long a state have been checked. */
        while (key >= 0 && positions[key] > length && !(key < slot && lengths[key] == length))
            key = parents[key];
        require(arrays, key >= 0, "each key after a token's state must have a parent");
    }
    return keys;
}

static PyObject *call_delta_rule(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *projected, *convolution, *strength, *log_decay, *keys, *store, *states, *y;
    DeltaRule job = {.tokens = ANY, .key_count = ANY, .value_heads = ANY, .value_dim = ANY};
    int threads;
    if (!PyArg_ParseTuple(args, "OOOOOOOOlli", &projected, &convolution, &strength, &log_decay,
                          &keys, &store, &states, &y, &job.key_heads, &job.key_dim, &threads))
        return NULL;
    Arrays *arrays = &(Arrays){0};
    job.y = OUTPUT(y, "f", &job.tokens, &job.value_heads, &job.value_dim);
    borrow_delta_rule(arrays, &job, convolution, store, states);
    job.projected = FLOATS(projected, &job.tokens, &job.channels);
    job.strength = FLOATS(strength, &job.tokens, &job.value_heads);
    job.log_decay = FLOATS(log_decay, &job.tokens, &job.value_heads);
    job.keys =
        borrow_delta_keys(arrays, keys, &job.key_count, job.tokens, job.capacity, job.state_count);
    RUN(threads, delta_rule(&job, worker));
    return give_back(arrays);
}

static PyObject *call_experts(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *handle, *x, *chosen, *weights, *y;
    int threads;
    if (!PyArg_ParseTuple(args, "OOOOOi", &handle, &x, &chosen, &weights, &y, &threads))
        return NULL;
    Arrays *arrays = &(Arrays){0};
    const Experts *experts = borrow_handle(arrays, handle, EXPERTS);
    if (!experts) return NULL;
    Choices choices = {.tokens = ANY, .top_k = ANY};
    const float *from = FLOATS(x, &choices.tokens, SIZE(experts->up->depth));
    choices.experts = INTS(chosen, &choices.tokens, &choices.top_k);
    choices.weights = FLOATS(weights, &choices.tokens, &choices.top_k);
    float *to = OUTPUT(y, "f", &choices.tokens, SIZE(experts->up->depth));
    require_below(arrays, choices.experts, 0, choices.tokens * choices.top_k, experts->count);
    RUN(threads, run_experts(experts, from, choices, to, ASSIGN, worker));
    return give_back(arrays);
}

static PyObject *call_blocks(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *capsules, *hidden, *rows, *queries, *keys, *bias, *delta_keys;
    int threads;
    if (!PyArg_ParseTuple(args, "O!OOOOOOi", &PyTuple_Type, &capsules, &hidden, &rows, &queries,
                          &keys, &bias, &delta_keys, &threads))
        return NULL;
    Py_ssize_t count = PyTuple_Size(capsules);
    const Block **blocks = PyMem_Calloc(count + 1, sizeof *blocks);
    if (!blocks) return PyErr_NoMemory();
    Arrays *arrays = &(Arrays){0};
    Forward forward = {.tokens = ANY};
    Attention *attention = &forward.attention;
    int64_t width = ANY, capacity = INT32_MAX, positions = INT32_MAX, states = INT32_MAX;
    forward.hidden = OUTPUT(hidden, "f", &forward.tokens, &width);
    attention->query = (Heads){.tokens = forward.tokens, .heads = ANY};
    for (Py_ssize_t i = 0; i < count; i++) {
        const Block *block = blocks[i] = borrow_handle(arrays, PyTuple_GetItem(capsules, i), BLOCK);
        if (!block) break;
        require(arrays, block->width == width, "the arrays' shapes do not agree");
        if (block->delta_net) {
            require(arrays, delta_keys != Py_None, "gated DeltaNet needs its keys");
            capacity = smaller(capacity, block->delta_net->rule.capacity);
            states = smaller(states, block->delta_net->rule.state_count);
            continue;
        }
        const SelfAttention *layer = block->attention;
        int64_t heads = layer->query->columns / layer->head_dim;
        if (attention->query.heads == ANY) attention->query.heads = heads;
        require(arrays, bias == Py_None || heads == attention->query.heads,
                "the bias does not fit the heads");
        capacity = smaller(capacity, layer->store.capacity);
        positions = smaller(positions, layer->positions);
    }
    borrow_visibility(arrays, attention, queries, keys, bias, capacity);
    if (delta_keys != Py_None)
        forward.delta_keys = borrow_delta_keys(arrays, delta_keys, &attention->key_count,
                                               forward.tokens, capacity, states);
    forward.rows = INTS(rows, &forward.tokens);
    require_below(arrays, forward.rows, 0, forward.tokens, capacity);
    require_below(arrays, attention->queries, forward.tokens, forward.tokens, positions);
    RUN(threads, for (Py_ssize_t i = 0; i < count; i++) run_block(blocks[i], &forward, worker));
    PyMem_Free(blocks);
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
    RUN_ON_ROWS(rows, columns, summarise(x, rows, columns, sums, ids, worker));
    return give_back(arrays);
}

static PyObject *call_multiply_add(PyObject *Py_UNUSED(module), PyObject *args) {
    long long count;
    int threads;
    if (!PyArg_ParseTuple(args, "Li", &count, &threads)) return NULL;
    Arrays *arrays = &(Arrays){0};
    RUN(
        threads, FOR_TASKS (task, threads) {
            volatile float result = multiply_add(count);
            (void)result;
        });
    return give_back(arrays);
}

static PyObject *call_release(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    release_working_memory();
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"matrix", make_matrix, METH_VARARGS, NULL},
    {"experts", make_experts, METH_VARARGS, NULL},
    {"self_attention", make_self_attention, METH_VARARGS, NULL},
    {"delta_net", make_delta_net, METH_VARARGS, NULL},
    {"feed_forward", make_feed_forward, METH_VARARGS, NULL},
    {"mixture", make_mixture, METH_VARARGS, NULL},
    {"block", make_block, METH_VARARGS, NULL},
    {"delta_rule", call_delta_rule, METH_VARARGS, NULL},
    {"linear", call_linear, METH_VARARGS, NULL},
    {"columns", call_columns, METH_VARARGS, NULL},
    {"norm", call_norm, METH_VARARGS, NULL},
    {"store", call_store, METH_VARARGS, NULL},
    {"attend", call_attend, METH_VARARGS, NULL},
    {"run_experts", call_experts, METH_VARARGS, NULL},
    {"blocks", call_blocks, METH_VARARGS, NULL},
    {"summarise", call_summarise, METH_VARARGS, NULL},
    {"multiply_add", call_multiply_add, METH_VARARGS, NULL},
    {"release_working_memory", call_release, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "_kernels",
    .m_methods = methods,
};

PyMODINIT_FUNC MODULE_INIT(void) { return PyModuleDef_Init(&definition); }
