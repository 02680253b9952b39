/* logitpack.scheduling._scheduler: checks the arguments, then plans with the GIL released. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "plan.h"

enum { TOKENS, LENGTHS, FIRST_WANTED, BUCKETS, ARGUMENT_COUNT };
static const char *const ARGUMENT_NAMES[] = {"tokens", "lengths", "first_wanted", "buckets"};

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

/* Also fills in `sequences->offsets`. */
static bool check(const Py_buffer *views, Sequences *sequences) {
    const Bucket *buckets = views[BUCKETS].buf;
    Py_ssize_t numbers = item_count(&views[BUCKETS]);
    if (numbers == 0 || numbers % 2 || numbers > INT32_MAX)
        return refuse("buckets must hold one or more (tokens, cache rows) pairs");
    int64_t widest = 0, deepest = 0;
    for (Py_ssize_t i = 0; i < numbers / 2; i++) {
        if (buckets[i].tokens < 1 || buckets[i].cache_rows < 0)
            return refuse("a bucket needs at least one token and no negative cache rows");
        if (buckets[i].tokens > widest) widest = buckets[i].tokens;
        if (buckets[i].cache_rows > deepest) deepest = buckets[i].cache_rows;
    }
    if (item_count(&views[FIRST_WANTED]) != sequences->count)
        return refuse("first_wanted must have one entry per sequence");

    int64_t total = 0;
    for (int32_t i = 0; i < sequences->count; i++) {
        int32_t length = sequences->lengths[i], first = sequences->first_wanted[i];
        const char *fault = length < 0                     ? "has a negative length"
                            : length - 1 > deepest         ? "is longer than any bucket's cache"
                            : first < 0 || first > length ? "has first_wanted outside it"
                                                           : NULL;
        if (fault) {
            PyErr_Format(PyExc_ValueError, "sequence %d %s", i, fault);
            return false;
        }
        sequences->offsets[i] = total;
        total += length;
    }
    if (total != item_count(&views[TOKENS])) return refuse("lengths must add up to the tokens");
    if (total + widest >= INT32_MAX) return refuse("a plan holds fewer than 2**31 tokens");
    return true;
}

/* Or faults on a large plan's fresh pages take as long as the planning. */
static void prefer_huge_pages(void *data, size_t bytes) {
#ifdef MADV_HUGEPAGE
    const size_t huge = 1 << 21, skip = -(uintptr_t)data % huge;
    if (bytes < 2 * huge) return;
    madvise((char *)data + skip, (bytes - skip) / huge * huge, MADV_HUGEPAGE);
#endif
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

static bool build(const Sequences *sequences, const Py_buffer *bucket_view, PyObject *arrays) {
    const Bucket *buckets = bucket_view->buf;
    int32_t bucket_count = (int32_t)(item_count(bucket_view) / 2);
    Plan plan = {0};
    bool done;

    if (!ADD_ARRAY(order, sequences->count) || !ADD_ARRAY(shared, sequences->count)) return false;
    Py_BEGIN_ALLOW_THREADS
    done = sort_sequences(sequences, &plan);
    if (done) {
        measure_stream(sequences, &plan);
        cut_stream(sequences, buckets, bucket_count, &plan);
    }
    Py_END_ALLOW_THREADS
    if (!done) return out_of_memory();

    if (!ADD_ARRAY(pack_buckets, plan.packs) || !ADD_ARRAY(input_ids, plan.slots) ||
        !ADD_ARRAY(cache_ids, plan.slots) || !ADD_ARRAY(start_ids, plan.slots) ||
        !ADD_ARRAY(end_ids, plan.slots) || !ADD_ARRAY(read_slots, plan.reads) ||
        !ADD_ARRAY(read_indices, plan.reads))
        return false;
    Py_BEGIN_ALLOW_THREADS
    cut_stream(sequences, buckets, bucket_count, &plan);
    done = fill_packs(sequences, buckets, &plan) && map_reads(sequences, &plan);
    Py_END_ALLOW_THREADS
    return done || out_of_memory();
}

static PyObject *plan_views(const Py_buffer *views) {
    Py_ssize_t count = item_count(&views[LENGTHS]);
    if (count >= INT32_MAX) return PyErr_Format(PyExc_ValueError, "too many sequences");
    Sequences sequences = {
        .tokens = views[TOKENS].buf,
        .lengths = views[LENGTHS].buf,
        .first_wanted = views[FIRST_WANTED].buf,
        .offsets = malloc(((size_t)count + 1) * sizeof(int64_t)),
        .count = (int32_t)count,
    };
    if (!sequences.offsets) return PyErr_NoMemory();
    PyObject *arrays = PyDict_New();
    if (arrays && !(check(views, &sequences) && build(&sequences, &views[BUCKETS], arrays)))
        Py_CLEAR(arrays);
    free(sequences.offsets);
    return arrays;
}

static PyObject *plan(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *objects[ARGUMENT_COUNT];
    if (!PyArg_ParseTuple(args, "OOOO:plan", &objects[TOKENS], &objects[LENGTHS],
                          &objects[FIRST_WANTED], &objects[BUCKETS]))
        return NULL;
    Py_buffer views[ARGUMENT_COUNT];
    int held = 0;
    while (held < ARGUMENT_COUNT && borrow_int32(objects[held], ARGUMENT_NAMES[held], &views[held]))
        held++;
    PyObject *arrays = held == ARGUMENT_COUNT ? plan_views(views) : NULL;
    while (held > 0) PyBuffer_Release(&views[--held]);
    return arrays;
}

static PyMethodDef methods[] = {
    {"plan", plan, METH_VARARGS, "Cut sequences into depth-first packs; see the type stub."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "_scheduler",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__scheduler(void) { return PyModuleDef_Init(&definition); }
