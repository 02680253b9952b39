/* logitpack.engine._planner: checks the arguments, then plans with the GIL released. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

#include "plan.h"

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

static PyMethodDef methods[] = {
    {"plan", plan, METH_VARARGS, "Lay out a prefix tree depth first; see the type stub."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "_planner",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__planner(void) { return PyModuleDef_Init(&definition); }
