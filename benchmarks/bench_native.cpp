// The extension module that bench_native.py times.

#include <float_array/nanobind.hpp>
#include <nanobind/ndarray.h>

namespace fa = float_array;
namespace nb = nanobind;
using NDArray = nb::ndarray<nb::numpy, const float, nb::c_contig, nb::device::cpu>;

static volatile float sink;
static std::atomic<int64_t> resolved_at;

NB_MODULE(bench_native, m) {
    m.def("ours_same", [](fa::Array x) { return sink = *x.data<float>(), x; });
    m.def("theirs_same", [](NDArray x) { return sink = *x.data(), x; });

    m.def("ours_new", [](fa::Array x) {
        return fa::Array::wrap(std::vector<float>(x.data<float>(), x.data<float>() + 16), {16});
    });
    m.def("theirs_new", [](NDArray x) {
        auto *values = new std::vector<float>(x.data(), x.data() + 16);
        nb::capsule owner(values, [](void *p) noexcept { delete static_cast<std::vector<float> *>(p); });
        return NDArray(values->data(), {16}, owner);
    });

    // The delay lets the reader go to sleep first.
    m.def("resolve_later", [](int microseconds) {
        fa::Promise promise({16});
        fa::Array array = promise.array();
        std::thread([microseconds, promise = std::move(promise)]() mutable {
            std::this_thread::sleep_for(std::chrono::microseconds(microseconds));
            resolved_at = std::chrono::steady_clock::now().time_since_epoch().count();
            promise.finish();
            std::this_thread::sleep_for(std::chrono::microseconds(microseconds));
        }).detach();
        return array;
    });
    m.def("resolved_at", [] { return resolved_at.load(); });
    m.def("now", [] { return int64_t(std::chrono::steady_clock::now().time_since_epoch().count()); });
}
