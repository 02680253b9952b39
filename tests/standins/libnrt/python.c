/* The arithmetic is XLA's, which is reached through executor.py in the calling interpreter. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "standin.h"

static PyObject *checked(PyObject *object) {
    if (!object) PyErr_Print();
    require(object, "executor.py failed");
    return object;
}

static PyObject *call(const char *name, PyObject *arguments) {
    PyObject *module = checked(PyImport_ImportModule("tests.standins.libnrt.executor"));
    PyObject *function = checked(PyObject_GetAttrString(module, name));
    PyObject *result = checked(PyObject_CallObject(function, checked(arguments)));
    Py_DECREF(arguments);
    Py_DECREF(function);
    Py_DECREF(module);
    return result;
}

NRT_STATUS compile_program(const void *neff, size_t size, program_t *program) {
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *result = call("load", Py_BuildValue("(y#)", neff, (Py_ssize_t)size)), *slots;
    int status;
    require(PyArg_ParseTuple(result, "illO", &status, &program->id, &program->ranks, &slots), "load");
    program->slot_count = PyList_Size(slots);
    program->slots = calloc(program->slot_count, sizeof *program->slots);
    for (size_t n = 0; n < program->slot_count; n++) {
        struct slot *slot = &program->slots[n];
        const char *name;
        int is_output;
        PyObject *fields = PyList_GetItem(slots, n);
        require(PyArg_ParseTuple(fields, "spkl", &name, &is_output, &slot->size, &slot->replaces), "slot");
        snprintf(slot->name, NAME_SIZE, "%s", name);
        slot->is_output = is_output;
    }
    Py_DECREF(result);
    PyGILState_Release(gil);
    return status;
}

NRT_STATUS run_program(const program_t *program, char **buffers[], int ranks) {
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *addresses = checked(PyList_New(ranks));
    for (int rank = 0; rank < ranks; rank++)
        PyList_SetItem(addresses, rank, PyLong_FromVoidPtr(buffers[rank]));
    PyObject *result = call("execute", Py_BuildValue("(lN)", program->id, addresses));
    NRT_STATUS status = PyLong_AsLong(result);
    Py_DECREF(result);
    PyGILState_Release(gil);
    return status;
}
