/* Reads a collator's rows, which from Python takes longer than padding them.
 *
 * Only the common cases are here, and only for speed: rows.py gives the same result without this module.
 */

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>

/* The length of a list (where `type` is NULL) or of a plain vector of that type; -1 for anything else. */
static Py_ssize_t length_of(PyObject *row, PyArray_Descr *type) {
    if (type == NULL) return PyList_CheckExact(row) ? PyList_GET_SIZE(row) : -1;
    if (!PyArray_CheckExact(row)) return -1;
    PyArrayObject *array = (PyArrayObject *)row;
    int plain = PyArray_NDIM(array) == 1 && PyArray_IS_C_CONTIGUOUS(array) && PyArray_ISNOTSWAPPED(array);
    return plain && PyArray_TYPE(array) == type->type_num ? PyArray_DIM(array, 0) : -1;
}

/* Returns 0 unless every item is an int that fits. */
static int copy_integers(PyObject *row, npy_int64 *target) {
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(row); at++) {
        PyObject *item = PyList_GET_ITEM(row, at);
        int overflow;
        if (!PyLong_CheckExact(item)) return 0;
        target[at] = PyLong_AsLongLongAndOverflow(item, &overflow);
        if (overflow) return 0;
    }
    return 1;
}

static int copy_rows(PyObject *rows, PyArray_Descr *type, const npy_int64 *lengths, PyArrayObject *values) {
    char *target = PyArray_BYTES(values);
    for (Py_ssize_t number = 0; number < PyTuple_GET_SIZE(rows); number++) {
        PyObject *row = PyTuple_GET_ITEM(rows, number);
        size_t bytes = lengths[number] * PyArray_ITEMSIZE(values);
        /* Making `values` may have let other code run, so the row is measured again. */
        if (length_of(row, type) != lengths[number]) return 0;
        if (type != NULL) {
            memcpy(target, PyArray_DATA((PyArrayObject *)row), bytes);
        } else if (!copy_integers(row, (npy_int64 *)target)) {
            return 0;
        }
        target += bytes;
    }
    return 1;
}

static PyObject *read_rows(PyObject *rows, PyArray_Descr *type, PyArrayObject *lengths) {
    npy_int64 *each = PyArray_DATA(lengths);
    npy_intp total = 0;
    for (Py_ssize_t number = 0; number < PyTuple_GET_SIZE(rows); number++) {
        each[number] = length_of(PyTuple_GET_ITEM(rows, number), type);
        if (each[number] < 0 || each[number] > NPY_MAX_INTP - total) Py_RETURN_NONE;
        total += each[number];
    }
    PyObject *values = PyArray_SimpleNew(1, &total, type == NULL ? NPY_INT64 : type->type_num);
    if (values == NULL) return NULL;
    int copied = copy_rows(rows, type, each, (PyArrayObject *)values);
    PyObject *result = copied ? PyTuple_Pack(2, values, lengths) : Py_NewRef(Py_None);
    Py_DECREF(values);
    return result;
}

static PyObject *flattened(PyObject *module, PyObject *given) {
    if (!(PyList_CheckExact(given) || PyTuple_CheckExact(given)) || Py_SIZE(given) == 0) Py_RETURN_NONE;
    PyObject *rows = PySequence_Tuple(given); /* keeps the rows alive, whatever happens to a list */
    if (rows == NULL) return NULL;
    npy_intp count = PyTuple_GET_SIZE(rows);
    PyArrayObject *first = count ? (PyArrayObject *)PyTuple_GET_ITEM(rows, 0) : NULL;
    int numbers = first && PyArray_CheckExact(first) && (PyArray_ISINTEGER(first) || PyArray_ISFLOAT(first));
    PyArray_Descr *type = numbers ? PyArray_DescrFromType(PyArray_TYPE(first)) : NULL;

    PyObject *lengths = PyArray_SimpleNew(1, &count, NPY_INT64);
    PyObject *result = lengths == NULL ? NULL : read_rows(rows, type, (PyArrayObject *)lengths);
    Py_XDECREF(lengths);
    Py_XDECREF(type);
    Py_DECREF(rows);
    return result;
}

static PyMethodDef methods[] = {
    {"flattened", flattened, METH_O, "The values and lengths of lists of ints or of like arrays; else None."},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_rows", .m_methods = methods};

PyMODINIT_FUNC PyInit__rows(void) {
    import_array();
    return PyModule_Create(&definition);
}
