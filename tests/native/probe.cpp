// An extension module that exposes each feature of the headers to test_python.py.

#ifdef USE_NANOBIND
#include <float_array/nanobind.hpp>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
namespace py = nanobind;
#define MODULE NB_MODULE
#define REGISTER_ERRORS float_array::register_nanobind_errors
#else
#include <float_array/pybind11.hpp>
#include <pybind11/stl.h>
namespace py = pybind11;
#define MODULE PYBIND11_MODULE
#define REGISTER_ERRORS float_array::register_pybind11_errors
#endif

#include "../../examples/native/mlp.hpp"

namespace {

std::atomic<int> releases{0}, callbacks{0};

// Runs a function on a thread that Python does not know, and joins it with the GIL held.
template <class Work> auto on_thread(Work work) { return std::async(std::launch::async, work).get(); }

std::string outcome(const fa::Array &x) {
    try {
        return x.bytes(), "ready";
    } catch (const fa::Error &error) {
        return std::to_string(error.status) + " " + error.what();
    }
}

// A thread that waits for an array, prints the outcome, and is joined after Python has finalized.
struct Reader {
    std::thread thread;
    ~Reader() { if (thread.joinable()) thread.join(); }
} late_reader;

struct Holder { fa::Array array; };

} // namespace

MODULE(probe, m) {
    REGISTER_ERRORS();
    m.def("same", [](fa::Array x) { return x; });
    m.def("same_map", [](fa::WeightMap weights) { return weights; });
    m.def("same_list", [](std::vector<fa::Array> arrays) { return arrays; });
    m.def("kind", [](const fa::Array &) { return "array"; });
    m.def("kind", [](const fa::WeightMap &) { return "map"; });
    m.def("kind", [](const std::string &) { return "text"; });
    m.def("describe", [](const fa::Array &x) { return x.dtype().name() + fa::to_string(x.shape()); });
    m.def("ready", [](const fa::Array &x) { return x.ready(); });
    m.def("wait_for", [](const fa::Array &x, double seconds) { return x.wait_for(seconds); });
    m.def("cancel", [](const fa::Array &x) { x.cancel(); });
    m.def("cancel_on_thread", [](const fa::Array &x) { on_thread([&] { x.cancel(); }); });
    m.def("row", [](const fa::Array &x, int64_t index) { return x[index]; });
    m.def("address", [](const fa::Array &x) { return reinterpret_cast<uintptr_t>(x.bytes()); });
    m.def("first", [](const fa::Array &x) { return *x.data<float>(); });
    m.def("first_without_gil", [](const fa::Array &x) {
        py::gil_scoped_release unlocked;
        return *x.data<float>();
    });
    m.def("outcome", outcome);
    m.def("outcome_on_thread", [](const fa::Array &x) {
        py::gil_scoped_release unlocked;
        return on_thread([&] { return outcome(x); });
    });
    m.def("copy", [](const fa::Array &x) {
        fa::Promise copy(x.shape(), x.dtype());
        if (const void *values = x.bytes(); x.size()) std::memcpy(copy.bytes(), values, x.nbytes());
        copy.finish();
        return copy.array();
    });
    m.def("follow", [](const fa::Array &x) {
        fa::Promise promise(x.shape(), x.dtype());
        promise.finish(x);
        return promise.array();
    });
    m.def("deferred", [](const fa::Array &x) {
        auto future = std::async(std::launch::async, [x] { return x.bytes(), x; });
        return fa::Array::deferred(future.share(), x.shape(), x.dtype());
    });
    m.def("wrap", [](fa::Shape shape) { return fa::Array::wrap(std::vector<float>{0, 1, 2, 3, 4, 5}, shape); });
    m.def("borrow", [] {
        auto *values = new double[2]{1, 2};
        return fa::Array::borrow(values, {2}, [values] { delete[] values, ++releases; });
    });
    m.def("releases", [] { return releases.load(); });
    m.def("count_when_ready", [](const fa::Array &x) { x.on_ready([] { ++callbacks; }); });
    m.def("callbacks", [] { return callbacks.load(); });
    m.def("read_until_after_exit", [](const fa::Array &x) {
        late_reader.thread = std::thread([x] { std::puts(outcome(x).c_str()); });
    });
    // Each thread keeps releasing arrays and resolving promises, across the interpreter's exit.
    m.def("churn", [](std::vector<fa::Array> arrays) {
        auto promises = std::make_shared<std::vector<fa::Promise>>();
        std::vector<fa::Array> results;
        for (size_t i = 0; i < arrays.size(); ++i) results.push_back(promises->emplace_back(fa::Shape{1}).array());
        std::thread([arrays = std::move(arrays), promises]() mutable {
            for (; !arrays.empty(); arrays.pop_back(), promises->pop_back()) {
                arrays.back().ready();
                promises->back().finish();
                std::this_thread::sleep_for(std::chrono::microseconds(300));
            }
        }).detach();
        return results;
    });

    py::class_<Holder>(m, "Holder")
        .def(py::init<fa::Array>())
        .def("first", [](Holder &self) { return *self.array.data<float>(); })
        .def("get", [](Holder &self) { return self.array; })
        .def("release_on_thread", [](Holder &self) { on_thread([&] { self.array = {}; }); });

    py::class_<fa::Promise>(m, "Promise")
        .def(py::init<fa::Shape>())
        .def("array", &fa::Promise::array)
        .def("cancelled", &fa::Promise::cancelled)
        .def("fail", [](fa::Promise &self, const std::string &why) { on_thread([&] { self.fail(why); }); })
        .def("fail_with_bad_text", [](fa::Promise &self) { self.fail("caf\xe9"); })
        .def("finish", [](fa::Promise &self, float first) {
            on_thread([&] { *self.data<float>() = first, self.finish(); });
        });

    py::class_<Mlp>(m, "Mlp")
        .def(py::init<fa::WeightMap>())
        .def("predict", &Mlp::predict)
        .def("train", &Mlp::train)
        .def("export_weights", &Mlp::export_weights)
        .def("import_weights", &Mlp::import_weights)
        .def("set_learning_rate", &Mlp::set_learning_rate);
}
