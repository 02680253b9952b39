/* Borrowing Python's arrays, with their shapes and indices checked. */
#ifndef LOGITPACK_ARRAYS_H
#define LOGITPACK_ARRAYS_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

#include "kernels.h"

enum { ANY = -1, MOST_ARRAYS = 20 };

/* The buffers of one call. After the first fault, which sets the exception, nothing is borrowed. */
typedef struct {
    Py_buffer views[MOST_ARRAYS];
    int count;
    bool faulty;
} Arrays;

static inline void require(Arrays *arrays, bool condition, const char *message) {
    if (!condition && !arrays->faulty) PyErr_SetString(PyExc_ValueError, message);
    arrays->faulty |= !condition;
}

/* The one-letter format of a buffer, or 0 with a fault. */
static inline char format_of(Arrays *arrays, PyObject *object) {
    Py_buffer view;
    if (arrays->faulty || PyObject_GetBuffer(object, &view, PyBUF_RECORDS_RO) < 0) {
        arrays->faulty = true;
        return 0;
    }
    char format = view.format[0];
    PyBuffer_Release(&view);
    return format;
}

/* Each of `sizes` is checked, or if it is ANY, filled in. */
static inline void *borrow(Arrays *arrays, PyObject *object, const char *format, int flags,
                           int ndim, int64_t *const *sizes) {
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

static inline void release(Arrays *arrays) {
    while (arrays->count > 0) PyBuffer_Release(&arrays->views[--arrays->count]);
}

static inline void require_below(Arrays *arrays, const int32_t *values, int64_t skip, int64_t count,
                                 int64_t limit) {
    for (int64_t i = skip; i < skip + count && !arrays->faulty; i++)
        require(arrays, values[i] >= 0 && values[i] < limit, "an index is out of range");
}

/* `object` is (weight, bias, eps), or None for no norm. */
static inline Norm borrow_norm(Arrays *arrays, PyObject *object, int64_t width) {
    Norm norm = {.width = width};
    PyObject *weight, *bias;
    if (object == Py_None || arrays->faulty) return norm;
    arrays->faulty = !PyArg_Parse(object, "(OOf)", &weight, &bias, &norm.eps);
    if (arrays->faulty) return norm;
    norm.weight = FLOATS(weight, &norm.width);
    norm.bias = OPTIONAL(bias, &norm.width);
    return norm;
}

/* NumPy has no bfloat16, so that comes as int16. */
static inline Store borrow_store(Arrays *arrays, PyObject *object, int64_t *width) {
    Store store = {.capacity = ANY, .is_bfloat16 = format_of(arrays, object) == 'h'};
    store.rows = OUTPUT(object, store.is_bfloat16 ? "h" : "f", &store.capacity, width);
    return store;
}

/* Fills in what is the same in every batch. The job has its sizes of heads. */
static inline void borrow_delta_rule(Arrays *arrays, DeltaRule *job, PyObject *convolution,
                                     PyObject *store, PyObject *states) {
    require(arrays,
            job->key_heads > 0 && job->value_heads > 0 && job->value_heads % job->key_heads == 0,
            "the heads do not form groups");
    require(arrays,
            job->key_dim > 0 && job->key_dim <= LARGEST_DELTA_HEAD && job->value_dim > 0 &&
                job->value_dim <= LARGEST_DELTA_HEAD,
            "a head is empty or too large");
    int64_t keys = job->key_heads * job->key_dim, values = job->value_heads * job->value_dim;
    job->channels = 2 * keys + values;
    job->row_width = job->channels + keys + values + job->value_heads;
    job->taps = job->capacity = job->state_count = ANY;
    job->convolution = FLOATS(convolution, &job->taps, &job->channels);
    job->store = OUTPUT(store, "f", &job->capacity, &job->row_width);
    job->states = FLOATS(states, &job->state_count, SIZE(values * job->key_dim));
}

/* handles.c makes capsules with these names. Each holds the struct of its name, already checked. */
#define MATRIX "logitpack.Matrix"
#define EXPERTS "logitpack.Experts"
#define BLOCK "logitpack.Block"

/* What a capsule holds. After a fault it gives NULL. */
static inline const void *borrow_handle(Arrays *arrays, PyObject *object, const char *name) {
    const void *held = arrays->faulty ? NULL : PyCapsule_GetPointer(object, name);
    arrays->faulty = !held;
    return held;
}

PyObject *make_matrix(PyObject *module, PyObject *args);
PyObject *make_experts(PyObject *module, PyObject *args);
PyObject *make_self_attention(PyObject *module, PyObject *args);
PyObject *make_delta_net(PyObject *module, PyObject *args);
PyObject *make_feed_forward(PyObject *module, PyObject *args);
PyObject *make_mixture(PyObject *module, PyObject *args);
PyObject *make_block(PyObject *module, PyObject *args);

#endif
