// Tests array.hpp and the producer in plain C, with no Python. Each test's name is what it proves.

#include <cstdio>
#include <float_array/array.hpp>
#ifndef _WIN32
#include <sys/wait.h>
#endif

namespace fa = float_array;
using Floats = std::vector<float>;
extern "C" fa_tensor *start_ramp(int64_t length, float step);

#define CHECK(...) ((__VA_ARGS__) ? void() : (std::printf("line %d: %s\n", __LINE__, #__VA_ARGS__), std::exit(1)))
#define THROWS(Type, words, ...)                                                        \
    try { __VA_ARGS__; CHECK(!"an exception"); }                                        \
    catch (const Type &error) { CHECK(std::strstr(error.what(), words)); }
#define TEST(name) \
    static void name(); \
    static const bool name##_is_listed = (tests.emplace_back(#name, name), true); \
    static void name()

static std::vector<std::pair<const char *, void (*)()>> tests;
static fa::Array six() { return fa::Array::wrap(Floats{0, 1, 2, 3, 4, 5}, {2, 3}); }

TEST(a_wrapped_vector_is_not_copied) {
    Floats values(6);
    const float *address = values.data();
    fa::Array x = fa::Array::wrap(std::move(values), {2, 3});
    CHECK(x.ready() && x.data<float>() == address && x.dtype() == fa::float32);
    CHECK(x.shape() == fa::Shape{2, 3} && x.size() == 6 && x.ndim() == 2 && x.nbytes() == 24);
    CHECK(fa::Array::wrap(Floats{}, {0, 3}).size() == 0);
}

TEST(dtypes_have_numpys_names) {
    CHECK(fa::dtype_of<int8_t>.name() == "int8" && fa::dtype_of<uint64_t>.name() == "uint64");
    CHECK(fa::dtype_of<bool>.name() == "bool" && fa::bfloat16.name() == "bfloat16");
    CHECK(fa::dtype_of<std::complex<double>>.name() == "complex128");
}

TEST(wrong_use_is_a_clear_error) {
    THROWS(fa::DTypeError, "dtype float32, but float64", six().data<double>());
    THROWS(fa::DTypeError, "int32", fa::Promise({2}).data<int32_t>());
    THROWS(fa::ShapeError, "2 values do not fit shape (3,)", fa::Array::wrap(Floats(2), {3}));
    THROWS(fa::ShapeError, "negative", fa::Promise({-1, 2}));
    THROWS(fa::ShapeError, "too large", fa::Promise({int64_t(1) << 40, 0, int64_t(1) << 40}));
    THROWS(std::out_of_range, "Index 2", six()[2]);
    THROWS(std::out_of_range, "shape ()", six()[0][0][0]);
    THROWS(fa::Error, "default-constructed", fa::Array().shape());
    THROWS(fa::Error, "no shared state", fa::Array::deferred({}, {1}));
    fa::Promise promise({1});
    THROWS(fa::ShapeError, "(1,) was promised", promise.finish(six()));
    promise.finish();
    THROWS(fa::Error, "already ended", promise.finish());
    THROWS(fa::Error, "already ended", promise.data<float>());
}

TEST(a_table_of_a_newer_version_is_refused_before_any_call) {
    fa_table table{};
    table.version = FA_VERSION + 1;
    fa_tensor tensor{&table, {}};
    THROWS(fa::Error, "version 2", fa::Array{&tensor});
}

TEST(borrowed_memory_is_released_once_after_its_last_row) {
    int releases = 0;
    const float values[] = {1, 2, 3, 4};
    fa::Array row = fa::Array::borrow(values, {2, 2}, [&] { ++releases; })[-1];
    CHECK(releases == 0 && row.data<float>() == values + 2);
    row = {};
    CHECK(releases == 1);
    THROWS(fa::ShapeError, "null", fa::Array::borrow<float>(nullptr, {2}, [&] { ++releases; }));
    CHECK(releases == 1);
}

// Returns a ready tensor of floats with any strides. It counts no references.
static fa_tensor strided(const float *values, const int64_t (&shape)[2], const int64_t (&strides)[2], uint64_t offset = 0) {
    static fa_table table = *six().tensor()->table;
    table.retain = table.release = [](fa_tensor *) {};
    table.wait = [](fa_tensor *, double) -> int32_t { return FA_READY; };
    return {&table, {values, {FA_CPU, 0}, 2, {FA_FLOAT, 32, 1}, shape, strides, offset}};
}

TEST(the_shape_of_a_temporary_array_outlives_it) {
    static_assert(!std::is_reference_v<decltype(six()[0].shape())>);
    for (int64_t size : six()[0].shape()) CHECK(size == 3);
}

TEST(a_view_always_has_strides_and_outlives_a_temporary_row) {
    fa::Array x = six();
    const fa::View &row = x[1].view();
    CHECK(x.view().strides == fa::Shape{3, 1} && row.strides == fa::Shape{1} && row.data == x.data<float>() + 3);
}

TEST(strided_values_are_gathered_in_c_order) {
    const float values[] = {0, 1, 2, 3, 4, 5};
    const int64_t shape[] = {3, 2}, strides[] = {-1, 3};
    fa_tensor tensor = strided(values, shape, strides, 8);
    fa::Array x(&tensor);
    CHECK(x.view().data == values + 2 && x.view().strides == fa::Shape{-1, 3});
    const float *row = x[1].data<float>(), *all = x.data<float>();
    CHECK(Floats(all, all + 6) == Floats{2, 5, 1, 4, 0, 3});
    CHECK(row == all + 2 && *x[2][1].data<float>() == 3);
}

TEST(every_reader_and_callback_sees_the_values_of_a_racing_producer) {
    for (int round = 0; round < 300; ++round) {
        fa::Promise promise({2, 3});
        fa::Array x = promise.array(), row = x[1];
        CHECK(!x.ready() && !row.wait_for(round ? 0 : 0.001));
        std::atomic<int> calls{0};
        auto read = [&calls, row] {
            row.on_ready([&calls, row] { calls += row.data<float>()[2] == 7; });
            CHECK(row.data<float>()[2] == 7 && row.data<float>()[0] == 0);
        };
        std::thread first(read), second(read), producer([moved = std::move(promise)]() mutable {
            moved.data<float>()[5] = 7;
            moved.finish();
        });
        x = {}, row = {};
        first.join(), second.join(), producer.join();
        CHECK(calls == 2);
    }
}

TEST(a_failed_or_dropped_promise_fails_its_readers) {
    fa::Promise failed({2}), thrown({2}), replaced({2});
    failed.fail("no camera");
    THROWS(fa::Error, "no camera", failed.array()[0].data<float>());
    thrown.fail(std::make_exception_ptr(std::logic_error("bad model")));
    THROWS(fa::Error, "bad model", thrown.array().bytes());
    fa::Array x = replaced.array();
    replaced = fa::Promise({1});
    CHECK(x.status() == FA_DROPPED);
    THROWS(fa::Error, "destroyed before finish()", x.bytes());
}

TEST(an_error_holds_a_reference_to_its_tensor) {
    fa::Array x = fa::Promise({1}).array();
    try { x.bytes(), CHECK(!"an exception"); }
    catch (const fa::Error &error) { CHECK(error.tensor.get() == x.tensor() && error.tensor.use_count() == 2); }
}

TEST(an_interrupted_wait_throws_the_interrupts_tensor_and_leaves_the_array_pending) {
    static fa::Array interrupt = fa::Promise({}).array();
    fa::detail::python_wait = [](fa_tensor *, double) {
        return interrupt.tensor()->table->retain(interrupt.tensor()), interrupt.tensor();
    };
    auto references = [] { return fa::detail::Producer::of(interrupt.tensor()).references.load(); };
    fa::Promise promise({1});
    try { promise.array().bytes(), CHECK(!"an exception"); }
    catch (const fa::Error &error) { CHECK(error.tensor.get() == interrupt.tensor() && references() == 2); }
    fa::detail::python_wait = nullptr;
    CHECK(references() == 1 && !promise.array().ready());
}

TEST(a_producer_learns_that_nobody_wants_its_array) {
    fa::Promise promise({1});
    CHECK(!promise.cancelled());
    fa::Array x = promise.array();
    CHECK(!promise.cancelled());
    x = {};
    CHECK(promise.cancelled());
}

TEST(cancelling_and_finishing_at_once_gives_one_outcome) {
    for (int round = 0; round < 300; ++round) {
        fa::Promise promise({1});
        fa::Array x = promise.array();
        std::thread reader([x] { x.cancel(); });
        *promise.data<float>() = 3;
        promise.finish();
        reader.join();
        CHECK(promise.cancelled() ? x.status() == FA_CANCELLED : *x.data<float>() == 3);
    }
}

TEST(a_future_gives_its_result_or_its_error) {
    std::promise<fa::Array> source;
    fa::Promise inner({2, 3});
    fa::Array x = fa::Array::deferred(source.get_future().share(), {2, 3});
    CHECK(!x.ready() && !x.wait_for(0.001));
    source.set_value(inner.array());
    CHECK(!x.ready());
    inner.finish(six());
    CHECK(x[1].data<float>()[2] == 5);

    auto lazy = [](auto work) { return std::async(std::launch::deferred, work).share(); };
    CHECK(fa::Array::deferred(lazy(six), {2, 3}).data<float>()[1] == 1);
    THROWS(fa::Error, "(6,) was promised", fa::Array::deferred(lazy(six), {6}).bytes());
    THROWS(fa::Error, "but bfloat16", fa::Array::deferred(lazy(six), {2, 3}, fa::bfloat16).bytes());
    auto broken = []() -> fa::Array { throw std::runtime_error("no GPU"); };
    THROWS(fa::Error, "no GPU", fa::Array::deferred(lazy(broken), {1}).bytes());
}

TEST(dropping_an_array_does_not_wait_for_its_async_task) {
    fa::Promise gate({1}), passed({1});
    fa::Array after = passed.array();
    auto task = [x = gate.array(), done = std::move(passed)]() mutable { return x.bytes(), done.finish(), x; };
    fa::Array::deferred(std::async(std::launch::async, std::move(task)).share(), {1});
    gate.finish();
    CHECK(after.bytes());
}

TEST(a_producer_in_plain_c_can_be_read_and_cancelled) {
    auto ramp = [](int64_t length) {
        fa_tensor *tensor = start_ramp(length, 0.5f);
        fa::Array x(tensor);
        return tensor->table->release(tensor), x;
    };
    for (int round = 0; round < 100; ++round) {
        fa::Promise copy({1000});
        copy.finish(ramp(1000));
        CHECK(copy.array().data<float>()[999] == 499.5f);
    }
    fa::Array x = ramp(200000000);
    x.cancel();
    THROWS(fa::Error, "ramp was cancelled", x.bytes());
}

#ifndef _WIN32
TEST(a_forked_child_does_not_wait_for_the_parents_producer) {
    fa::Promise promise({1});
    if (fork() == 0) {
        THROWS(fa::Error, "forked", promise.array().bytes());
        _exit(0);
    }
    int status = -1;
    CHECK(wait(&status) > 0 && status == 0 && !promise.array().ready());
}

#ifndef __SANITIZE_THREAD__ // that sanitizer replaces pthread_once with one that cannot survive a fork
TEST(a_child_that_is_forked_during_a_copy_to_c_order_can_read_the_array) {
    const float value = 7;
    const int64_t shape[] = {2048, 2048}, strides[] = {0, 0};
    fa_tensor tensor = strided(&value, shape, strides);
    fa::Array x(&tensor);
    std::promise<void> started;
    std::thread reader([&] { started.set_value(), x.bytes(); });
    started.get_future().wait();
    std::this_thread::sleep_for(std::chrono::milliseconds(2)); // no event marks the start of the copy
    if (fork() == 0) alarm(30), _exit(x.data<float>()[x.size() - 1] != 7);
    int status = -1;
    reader.join();
    CHECK(wait(&status) > 0 && status == 0);
}
#endif
#endif

int main() {
    std::setvbuf(stdout, nullptr, _IONBF, 0);
    for (auto [name, test] : tests) std::puts(name), test();
    std::puts("All passed.");
}
