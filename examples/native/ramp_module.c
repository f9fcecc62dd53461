/* Gives the tensors of ramp.c to Python in capsules. It never imports float_array. */

#include <Python.h>
#include <float_array/abi.h>

fa_tensor *start_ramp(int64_t length, float step);

static void release_capsule(PyObject *capsule) {
    fa_tensor *tensor = PyCapsule_GetPointer(capsule, FA_CAPSULE_NAME);
    tensor->table->release(tensor);
}

static PyObject *start(PyObject *module, PyObject *arguments) {
    long long length;
    float step;
    if (!PyArg_ParseTuple(arguments, "Lf", &length, &step)) return NULL;
    fa_tensor *tensor = start_ramp(length, step);
    if (!tensor) return PyErr_Format(PyExc_RuntimeError, "A ramp of length %lld could not start.", length);
    PyObject *capsule = PyCapsule_New(tensor, FA_CAPSULE_NAME, release_capsule);
    if (!capsule) tensor->table->release(tensor);
    return capsule;
}

static PyMethodDef methods[] = {{"start", start, METH_VARARGS, "Return the capsule of a pending ramp."}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "ramp", .m_methods = methods};

PyMODINIT_FUNC PyInit_ramp(void) { return PyModule_Create(&definition); }
