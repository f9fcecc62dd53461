// Converts Array and WeightMap to and from Python objects, with only Python's limited C API.
//
// pybind11.hpp and nanobind.hpp are built on this. Include it yourself if you use no binding
// library. Every function needs the GIL. One that fails sets a Python exception.
#pragma once

#include <Python.h>

#include "array.hpp"

namespace float_array {
inline namespace v1 {
namespace python {

struct Decref {
    void operator()(PyObject *object) const { Py_DecRef(object); }
};
using Object = std::unique_ptr<PyObject, Decref>;

// Not a function's static: the import releases the GIL, and the static's lock could deadlock.
inline std::atomic<const fa_python_api *> loaded_api{nullptr};

inline const fa_python_api *api() {
    if (auto *found = loaded_api.load()) return found;
    Object module(PyImport_ImportModule("float_array"));
    Object capsule(module ? PyObject_CallMethod(module.get(), "_c_api", nullptr) : nullptr);
    if (!capsule) return nullptr;
    return loaded_api = static_cast<fa_python_api *>(PyCapsule_GetPointer(capsule.get(), FA_PYTHON_API_NAME));
}

// Every blocking wait of an Array goes through this function, with or without the GIL.
inline fa_tensor *wait(fa_tensor *tensor, double seconds) {
    if (!loaded_api && Py_IsInitialized() && PyGILState_GetThisThreadState()) {
        PyGILState_STATE state = PyGILState_Ensure();
        if (!api()) PyErr_Clear();
        PyGILState_Release(state);
    }
    if (auto *found = loaded_api.load()) return found->wait(tensor, seconds);
    return tensor->table->wait(tensor, seconds), nullptr;
}
inline const bool wait_is_installed = (detail::python_wait = &wait, true);

// Raises a C++ error in Python. An error that began in Python is raised as the same object.
inline void set_error(const Error &error) {
    if (error.tensor && api()) return api()->set_error(error.tensor.get());
    const char *name = dynamic_cast<const DTypeError *>(&error)   ? "DTypeError"
                       : dynamic_cast<const ShapeError *>(&error) ? "ShapeError" : nullptr;
    PyErr_Clear();
    Object module(name ? PyImport_ImportModule("float_array") : nullptr);
    Object type(module ? PyObject_GetAttrString(module.get(), name) : nullptr);
    PyErr_Format(type ? type.get() : PyExc_RuntimeError, "%s", error.what());
}

// Handles an Error for a binding library, and rethrows any other exception.
inline void translate(const std::exception_ptr &thrown) {
    try { if (thrown) std::rethrow_exception(thrown); } catch (const Error &error) { set_error(error); }
}

// Returns `convert()`. If that throws, sets a Python exception and returns false or null.
template <class Convert> auto guarded(Convert convert) -> decltype(convert()) {
    try { if (api()) return convert(); }
    catch (const Error &error) { set_error(error); }
    catch (const std::bad_alloc &) { PyErr_NoMemory(); }
    return {};
}

// The `load` functions never wait for values. For an object of the wrong kind, they return false
// and set no exception, so that another overload can be tried.
inline bool load(PyObject *object, Array &out) {
    return guarded([&] {
        fa_tensor *tensor = api()->from_python(object);
        if (tensor) out = Array(detail::own(tensor).get());
        return tensor != nullptr;
    });
}

inline bool load(PyObject *object, WeightMap &out) {
    return guarded([&] {
        Object dict(static_cast<PyObject *>(api()->map_from_python(object)));
        if (!dict || dict.get() == Py_None) return false;
        out.clear();
        PyObject *key, *value;
        for (Py_ssize_t position = 0; PyDict_Next(dict.get(), &position, &key, &value);) {
            Object name(PyUnicode_AsUTF8String(key));
            if (!name) return false;
            if (!load(value, out[{PyBytes_AsString(name.get()), size_t(PyBytes_Size(name.get()))}])) return false;
        }
        return true;
    });
}

// The `cast` functions never wait or copy, and return a new reference.
inline PyObject *cast(const Array &array) {
    return guarded([&] { return static_cast<PyObject *>(api()->to_python(array.tensor())); });
}

inline PyObject *cast(const WeightMap &weights) {
    return guarded([&]() -> PyObject * {
        Object dict(PyDict_New());
        if (!dict) return nullptr;
        for (const auto &[name, array] : weights) {
            Object key(PyUnicode_FromStringAndSize(name.data(), Py_ssize_t(name.size())));
            Object value(key ? cast(array) : nullptr);
            if (!value || PyDict_SetItem(dict.get(), key.get(), value.get())) return nullptr;
        }
        return static_cast<PyObject *>(api()->map_to_python(dict.get()));
    });
}

} // namespace python
} // namespace v1
} // namespace float_array
