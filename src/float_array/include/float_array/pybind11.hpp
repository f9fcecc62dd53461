// Lets functions that are bound with pybind11 take and return float_array::Array and WeightMap.
#pragma once

#include <pybind11/pybind11.h>

#include "python.hpp"

namespace float_array {

// Makes this library's C++ errors become its Python errors. Converting an array also calls this.
inline void register_pybind11_errors() {
    static std::atomic<bool> registered{false};
    if (!registered && !registered.exchange(true))
        pybind11::register_local_exception_translator([](std::exception_ptr thrown) { python::translate(thrown); });
}

} // namespace float_array

namespace PYBIND11_NAMESPACE {
namespace detail {

template <class T> struct float_array_caster {
    PYBIND11_TYPE_CASTER(T, (const_name<std::is_same_v<T, float_array::Array>>("float_array.BaseFloatArray", "float_array.WeightMap")));

    bool load(handle source, bool) {
        float_array::register_pybind11_errors();
        if (float_array::python::load(source.ptr(), value)) return true;
        if (PyErr_Occurred()) throw error_already_set();
        return false;
    }
    static handle cast(const T &source, return_value_policy, handle) {
        float_array::register_pybind11_errors();
        if (PyObject *result = float_array::python::cast(source)) return result;
        throw error_already_set();
    }
};

template <> struct type_caster<float_array::Array> : float_array_caster<float_array::Array> {};
template <> struct type_caster<float_array::WeightMap> : float_array_caster<float_array::WeightMap> {};

} // namespace detail
} // namespace PYBIND11_NAMESPACE
