/* logitpack.engine._planner: the engine's work on each token. This file checks the arguments. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "plan.h"
#include "prefix_cache.h"
#include "shards.h"

static const char TOO_LARGE[] = "a plan holds fewer than 2**31 tokens";

static bool refuse(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return false;
}

static bool out_of_memory(void) {
    PyErr_NoMemory();
    return false;
}

static Py_ssize_t item_count(const Py_buffer *view) { return view->len / view->itemsize; }

static bool borrow_int32(PyObject *object, const char *name, Py_buffer *view) {
    if (PyObject_GetBuffer(object, view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0) return false;
    if (view->ndim == 1 && view->itemsize == sizeof(int32_t) && strcmp(view->format, "i") == 0 &&
        (uintptr_t)view->buf % _Alignof(int32_t) == 0)
        return true;
    PyBuffer_Release(view);
    PyErr_Format(PyExc_TypeError, "%s must be a flat, aligned int32 buffer", name);
    return false;
}

static bool lies_within(int64_t start, int64_t length, int64_t tokens) {
    return start >= 0 && start + length <= tokens;
}

static bool check(const Sequences *sequences, int64_t tokens) {
    for (int32_t i = 0; i < sequences->count; i++) {
        const Sequence *one = &sequences->each[i];
        int64_t beyond = (int64_t)one->length - one->prompt_length;
        const char *fault = NULL;
        if (one->length < 0 || one->prompt_length < 0)
            fault = "has a negative length";
        else if (one->first_wanted < 0 || one->first_wanted > one->length)
            fault = "has first_wanted outside it";
        else if (!lies_within(one->prompt, one->prompt_length, tokens) ||
                 !lies_within(one->continuation, beyond > 0 ? beyond : 0, tokens))
            fault = "lies outside the tokens";
        if (fault) {
            PyErr_Format(PyExc_ValueError, "sequence %d %s", i, fault);
            return false;
        }
    }
    return true;
}

/* Adds an int32 array to `arrays`, which keeps it alive, and points `data` at it. */
static bool add_array(PyObject *arrays, const char *name, int64_t count, int32_t **data) {
    PyObject *array = PyByteArray_FromStringAndSize(NULL, count * sizeof(int32_t));
    if (!array) return false;
    *data = count ? (int32_t *)PyByteArray_AsString(array) : NULL; /* an empty one is unaligned */
    prefer_huge_pages(*data, count * sizeof(int32_t));
    bool added = PyDict_SetItemString(arrays, name, array) == 0;
    Py_DECREF(array);
    return added;
}

#define ADD_ARRAY(field, count) add_array(arrays, #field, count, &plan.field)

static bool build(const Sequences *sequences, PyObject *arrays) {
    Plan plan = {0};
    bool done;

    if (!ADD_ARRAY(order, sequences->count) || !ADD_ARRAY(shared, sequences->count)) return false;
    Py_BEGIN_ALLOW_THREADS
    done = sort_sequences(sequences, &plan);
    if (done) measure_tree(sequences, &plan);
    Py_END_ALLOW_THREADS
    if (!done) return out_of_memory();
    if (plan.nodes >= INT32_MAX || plan.reads >= INT32_MAX) return refuse(TOO_LARGE);

    if (!ADD_ARRAY(input_ids, plan.nodes) || !ADD_ARRAY(cache_ids, plan.nodes) ||
        !ADD_ARRAY(end_ids, plan.nodes) || !ADD_ARRAY(read_nodes, plan.reads) ||
        !ADD_ARRAY(read_indices, plan.reads))
        return false;
    Py_BEGIN_ALLOW_THREADS
    done = walk_tree(sequences, &plan);
    Py_END_ALLOW_THREADS
    return done || out_of_memory();
}

static bool plan_buffers(const Py_buffer *tokens, const Py_buffer *table, PyObject *arrays) {
    if (table->len % (Py_ssize_t)sizeof(Sequence)) return refuse("a sequence is five numbers");
    Py_ssize_t count = table->len / (Py_ssize_t)sizeof(Sequence);
    if (count >= INT32_MAX || item_count(tokens) >= INT32_MAX) return refuse(TOO_LARGE);
    Sequences sequences = {.tokens = tokens->buf, .each = table->buf, .count = (int32_t)count};
    return check(&sequences, item_count(tokens)) && build(&sequences, arrays);
}

static PyObject *plan(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *token_object, *table_object, *arrays = NULL;
    Py_buffer tokens, table;
    if (!PyArg_ParseTuple(args, "OO:plan", &token_object, &table_object)) return NULL;
    if (!borrow_int32(token_object, "tokens", &tokens)) return NULL;
    if (borrow_int32(table_object, "sequences", &table)) {
        arrays = PyDict_New();
        if (arrays && !plan_buffers(&tokens, &table, arrays)) Py_CLEAR(arrays);
        PyBuffer_Release(&table);
    }
    PyBuffer_Release(&tokens);
    return arrays;
}

/* The functions below are called in every step, so they take plain bytes. They check all
   that they use as an index. */

#define COUNT(view, type) ((view).len / (Py_ssize_t)sizeof(type))

static void release(Py_buffer *views, int count) {
    while (count) PyBuffer_Release(&views[--count]);
}

/* The first two views are the cache's arrays. */
static bool open_cache(const Py_buffer *views, PrefixCache *cache) {
    *cache = (PrefixCache){views[0].buf, views[1].buf, views[1].len};
    if (0 < cache->count && cache->count < INT32_MAX && COUNT(views[0], Row) == cache->count)
        return true;
    return refuse("the cache must have an entry and a flag for each row");
}

static bool check_rows(const Py_buffer *view, const PrefixCache *cache) {
    const int32_t *rows = view->buf;
    for (Py_ssize_t i = 0; i < COUNT(*view, int32_t); i++)
        if (rows[i] < 0 || rows[i] >= cache->count) return refuse("a row lies outside the cache");
    return true;
}

/* The views are the path, and then the nodes' tokens, depths and rows. Free `nodes->path`. */
static bool open_nodes(const Py_buffer *views, Nodes *nodes) {
    Py_ssize_t count = COUNT(views[1], int32_t), depth = COUNT(views[0], int64_t);
    if (views[2].len != views[1].len || views[3].len != views[1].len)
        return refuse("each node must have a token, a depth and a row");
    int64_t *path = malloc((size_t)(depth + count + 1) * sizeof(int64_t));
    if (!path) return out_of_memory();
    memcpy(path, views[0].buf, (size_t)depth * sizeof(int64_t));
    *nodes = (Nodes){views[1].buf, views[2].buf, views[3].buf, count, path, depth};
    return true;
}

static const char NO_PARENT[] = "a node has no parent on the path";

static PyObject *match(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer v[7];
    Py_ssize_t first, most_missed;
    if (!PyArg_ParseTuple(args, "y*y*y*y*y*w*y*nn:match", &v[0], &v[1], &v[2], &v[3], &v[4], &v[5],
                          &v[6], &first, &most_missed))
        return NULL;
    PrefixCache cache;
    Nodes nodes = {0};
    int64_t matched = -1;
    if (v[6].len != v[3].len || first < 0 || most_missed < 0)
        refuse("each node must have an end, and no count may be negative");
    else if (open_cache(v, &cache) && open_nodes(v + 2, &nodes))
        if ((matched = match_nodes(&cache, &nodes, v[6].buf, first, most_missed)) < 0)
            refuse(NO_PARENT);
    free(nodes.path);
    release(v, 7);
    return matched < 0 ? NULL : PyLong_FromLongLong(matched);
}

static PyObject *insert(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer v[6];
    if (!PyArg_ParseTuple(args, "w*w*y*y*y*y*:insert", &v[0], &v[1], &v[2], &v[3], &v[4], &v[5]))
        return NULL;
    PrefixCache cache;
    Nodes nodes = {0};
    bool done = open_cache(v, &cache) && open_nodes(v + 2, &nodes) && check_rows(&v[5], &cache) &&
                (insert_nodes(&cache, &nodes) || refuse(NO_PARENT));
    free(nodes.path);
    release(v, 6);
    return done ? Py_NewRef(Py_None) : NULL;
}

static PyObject *forget(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer v[3];
    if (!PyArg_ParseTuple(args, "w*w*y*:forget", &v[0], &v[1], &v[2])) return NULL;
    PrefixCache cache;
    bool done = open_cache(v, &cache) && check_rows(&v[2], &cache);
    if (done) forget_rows(&cache, v[2].buf, COUNT(v[2], int32_t));
    release(v, 3);
    return done ? Py_NewRef(Py_None) : NULL;
}

static PyObject *join_shards(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer v[3];
    float mask;
    if (!PyArg_ParseTuple(args, "y*w*w*f:join_shards", &v[0], &v[1], &v[2], &mask)) return NULL;
    Py_ssize_t slots = COUNT(v[1], double), shards = slots ? COUNT(v[0], Moments) / slots : 0;
    bool done = (COUNT(v[2], float) == slots && COUNT(v[0], Moments) == slots * shards) ||
                refuse("each slot must have its moments, a total and an entropy");
    const Moments *moments = v[0].buf;
    double *log_totals = v[1].buf;
    float *entropies = v[2].buf;
    for (Py_ssize_t i = 0; done && i < slots; i++)
        join_moments(moments + i * shards, shards, mask, &log_totals[i], &entropies[i]);
    release(v, 3);
    return done ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef methods[] = {
    {"plan", plan, METH_VARARGS, "Lay out a prefix tree depth first; see the type stub."},
    {"match", match, METH_VARARGS, "Find some nodes in the prefix cache."},
    {"insert", insert, METH_VARARGS, "Add some nodes to the prefix cache."},
    {"forget", forget, METH_VARARGS, "Take some rows out of the prefix cache."},
    {"join_shards", join_shards, METH_VARARGS, "Join the moments of each slot's shards."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "_planner",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__planner(void) { return PyModuleDef_Init(&definition); }
