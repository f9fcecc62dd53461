// Lets functions that are bound with nanobind take and return float_array::Array and WeightMap.
#pragma once

#include <nanobind/nanobind.h>

#include "python.hpp"

namespace float_array {

// Makes this library's C++ errors become its Python errors. Converting an array also calls this.
inline void register_nanobind_errors() {
    static std::atomic<bool> registered{false};
    if (!registered && !registered.exchange(true))
        nanobind::register_exception_translator([](const std::exception_ptr &thrown, void *) { python::translate(thrown); });
}

} // namespace float_array

NAMESPACE_BEGIN(NB_NAMESPACE)
NAMESPACE_BEGIN(detail)

template <class T> struct float_array_caster {
    using Value = T;
    static constexpr auto Name = const_name<std::is_same_v<T, float_array::Array>>("float_array.BaseFloatArray", "float_array.WeightMap");
    template <class U> using Cast = movable_cast_t<U>;
    template <class U> bool can_cast() const noexcept { return !error; }

    // This function may not throw, and returning false would lose the reason. So an error is
    // stored, and thrown when the argument is passed to the function.
    bool from_python(handle source, uint32_t, cleanup_list *) noexcept {
        float_array::register_nanobind_errors();
        error = nullptr;
        if (float_array::python::load(source.ptr(), value)) return true;
        if (PyErr_Occurred()) error = std::make_exception_ptr(python_error());
        return bool(error);
    }
    static handle from_cpp(const T &source, rv_policy, cleanup_list *) noexcept {
        float_array::register_nanobind_errors();
        return float_array::python::cast(source);
    }
    static handle from_cpp(const T *source, rv_policy policy, cleanup_list *list) noexcept {
        return source ? from_cpp(*source, policy, list) : none().release();
    }
    explicit operator T *() { return &checked(); }
    explicit operator T &() { return checked(); }
    explicit operator T &&() { return std::move(checked()); }

    T &checked() {
        if (error) std::rethrow_exception(error);
        return value;
    }
    T value;
    std::exception_ptr error;
};

template <> struct type_caster<float_array::Array> : float_array_caster<float_array::Array> {};
template <> struct type_caster<float_array::WeightMap> : float_array_caster<float_array::WeightMap> {};

NAMESPACE_END(detail)
NAMESPACE_END(NB_NAMESPACE)
