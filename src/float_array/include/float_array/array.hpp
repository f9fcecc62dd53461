// Arrays whose shape and dtype are known now, and whose values may be computed later.
//
// This is C++17 on top of the C protocol in abi.h. It needs no Python, and nothing to link to.
#pragma once

#include <atomic>
#include <chrono>
#include <complex>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>
#include <type_traits>
#include <utility>
#include <vector>
#ifndef _WIN32
#include <unistd.h>
#endif

#include "abi.h"

namespace float_array {
inline namespace v1 {

using Shape = std::vector<int64_t>;

// The type of an array's elements, as a DLPack type code and a width.
struct DType {
    uint8_t code, bits;

    constexpr size_t itemsize() const { return bits / 8; }
    constexpr bool operator==(DType other) const { return code == other.code && bits == other.bits; }
    constexpr bool operator!=(DType other) const { return !(*this == other); }

    // Returns NumPy's name for the dtype, such as "float32".
    std::string name() const {
        static const char *const names[] = {
            "int", "uint", "float", "opaque", "bfloat", "complex", "bool", "float8_e3m4",
            "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2",
            "float8_e5m2fnuz", "float8_e8m0fnu"};
        if (code > 14) return "DLPack type " + std::to_string(code);
        return names[code] + (code < FA_BOOL ? std::to_string(bits) : "");
    }
};

inline constexpr DType float16{FA_FLOAT, 16}, bfloat16{FA_BFLOAT, 16};
inline constexpr DType float32{FA_FLOAT, 32}, float64{FA_FLOAT, 64};

// The dtype of a C++ type. Specialize it for your own 16-bit and 8-bit float types.
template <class T> inline constexpr DType dtype_of = [] {
    static_assert(std::is_arithmetic_v<T>, "Specialize float_array::dtype_of for this type.");
    uint8_t integer = std::is_signed_v<T> ? FA_INT : FA_UINT;
    return DType{std::is_floating_point_v<T> ? uint8_t{FA_FLOAT} : integer, 8 * sizeof(T)};
}();
template <> inline constexpr DType dtype_of<bool>{FA_BOOL, 8};
template <class T> inline constexpr DType dtype_of<std::complex<T>>{FA_COMPLEX, 16 * sizeof(T)};

// The address of an array's first element, and the step along each axis in elements.
struct View {
    const void *data;
    std::vector<int64_t> strides; // possibly negative or zero
};

// The base class of this header's exceptions. Reading a failed array throws it.
struct Error : std::runtime_error {
    using std::runtime_error::runtime_error;
    int32_t status = FA_FAILED;        // or FA_CANCELLED, or FA_DROPPED
    std::shared_ptr<fa_tensor> tensor; // the failed tensor, if there is one
};
struct DTypeError : Error { using Error::Error; };
struct ShapeError : Error { using Error::Error; };

// Formats a shape as Python does.
inline std::string to_string(const Shape &shape) {
    std::string text;
    for (int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
    return "(" + text + (shape.size() == 1 ? ",)" : ")");
}

namespace detail {

// python.hpp sets this, so that a Python thread waits without the GIL and notices Ctrl-C.
inline std::atomic<fa_tensor *(*)(fa_tensor *, double)> python_wait{nullptr};

inline int64_t checked_size(const Shape &shape) {
    int64_t size = 1;
    double nonzero = 1;
    for (int64_t n : shape) {
        if (n < 0 || (nonzero *= double(n ? n : 1)) > double(PTRDIFF_MAX / 32))
            throw ShapeError("Shape " + to_string(shape) + " has a negative size, or is too large.");
        size *= n;
    }
    return size;
}

inline void check_dtype(DType actual, DType wanted) {
    if (actual != wanted)
        throw DTypeError("The array has dtype " + actual.name() + ", but " + wanted.name() +
                         " is needed. Values are not converted, so cast the array first.");
}

// Returns zeroed memory that is aligned to a cache line.
inline std::shared_ptr<char> allocate(size_t bytes) {
    char *block = static_cast<char *>(std::calloc(bytes + 64, 1));
    if (!block) throw std::bad_alloc();
    return {block + 64 - reinterpret_cast<uintptr_t>(block) % 64, [block](char *) { std::free(block); }};
}

inline const char *first_element(const fa_view &view) {
    return static_cast<const char *>(view.data) + view.byte_offset;
}

// Copies strided values to `out` in C order, and returns the end of the output.
inline char *gather(const fa_view &view, int axis, const char *in, char *out) {
    int64_t item = view.dtype.bits / 8, n = view.shape[axis], step = view.strides[axis] * item;
    if (axis + 1 == view.ndim && step == item) item *= n, n = 1; // one copy for the whole run
    for (int64_t i = 0; i < n; ++i) {
        if (axis + 1 < view.ndim) out = gather(view, axis + 1, in + i * step, out);
        else std::memcpy(out, in + i * step, size_t(item)), out += item;
    }
    return out;
}

inline long process_id() {
#ifdef _WIN32
    return 0; // there is no fork
#else
    return getpid();
#endif
}

// A tensor whose C table calls virtual functions. It is ready from the start unless they are overridden.
struct Producer : fa_tensor {
    Producer(Shape sizes, DType dtype) : fa_tensor{}, shape(std::move(sizes)) {
        static const fa_table functions = {
            FA_VERSION,
            [](fa_tensor *t) { ++of(t).references; },
            [](fa_tensor *t) { if (--of(t).references == 0) delete &of(t); },
            [](fa_tensor *t, double seconds) noexcept { return of(t).wait(seconds); },
            [](fa_tensor *t, void (*callback)(void *), void *context) noexcept -> int32_t {
                try { return of(t).subscribe(callback, context); } catch (const std::exception &) { return 1; }
            },
            [](fa_tensor *t) noexcept { return of(t).error(); },
            [](fa_tensor *t) noexcept { of(t).cancel(); }};
        checked_size(shape);
        table = &functions;
        view = {nullptr, {FA_CPU, 0}, int32_t(shape.size()), {dtype.code, dtype.bits, 1}, shape.data(), nullptr, 0};
    }
    virtual ~Producer() = default;
    virtual int32_t wait(double) { return FA_READY; }
    virtual int32_t subscribe(void (*callback)(void *), void *context) { return callback(context), 0; }
    virtual const char *error() { return ""; }
    virtual void cancel() {}

    static Producer &of(fa_tensor *tensor) { return static_cast<Producer &>(*tensor); }
    const Shape shape;
    std::atomic<long> references{1};
    std::shared_ptr<void> owner; // keeps the values alive
};

// Holds one reference to a tensor.
struct Release {
    void operator()(fa_tensor *tensor) const { tensor->table->release(tensor); }
};
template <class T> std::unique_ptr<T, Release> own(T *tensor) { return std::unique_ptr<T, Release>(tensor); }

// Returns the error for the caller to throw. Do not move a by-value argument into it and throw here:
// if a function always throws, GCC 12.2 (-fipa-modref, from -O1) may miss that move and release twice.
inline Error error_of(const std::shared_ptr<fa_tensor> &tensor) {
    int32_t status = tensor->table->wait(tensor.get(), 0);
    const char *message = tensor->table->error(tensor.get());
    Error error(message ? message : "The producer failed, and gave no message.");
    error.status = status, error.tensor = tensor;
    return error;
}

} // namespace detail

// A read-only array that may be pending. Copies share the values, and any thread may use them.
class Array {
public:
    // Makes a placeholder, which throws if it is used before another array is assigned to it.
    Array() = default;

    // Shares a tensor of the C protocol, by adding a reference to it.
    explicit Array(fa_tensor *tensor) {
        if (tensor->table->version != FA_VERSION)
            throw Error("The tensor follows version " + std::to_string(tensor->table->version) +
                        " of the float-array protocol, but this code knows only version " +
                        std::to_string(FA_VERSION) + ". Rebuild it with newer headers.");
        const fa_view &view = tensor->view;
        if (view.device.device_type != FA_CPU || view.dtype.lanes != 1 || view.dtype.bits % 8 || view.ndim < 0)
            throw DTypeError("The tensor must be in CPU memory, with one lane of whole bytes.");
        shared_ = std::make_shared<Shared>(tensor);
    }

    // Takes over the values of a vector, with no copy.
    template <class T> static Array wrap(std::vector<T> &&values, Shape shape) {
        if (detail::checked_size(shape) != int64_t(values.size()))
            throw ShapeError(std::to_string(values.size()) + " values do not fit shape " + to_string(shape) + ".");
        auto owner = std::make_shared<std::vector<T>>(std::move(values));
        const T *first = owner->data();
        return from_memory(first, std::move(shape), dtype_of<T>, std::move(owner));
    }

    // Shares values in C order, with no copy. They must not change until `release` is called,
    // which happens once, after the last user in any language. If this throws, it is not called.
    template <class T> static Array borrow(const T *values, Shape shape, std::function<void()> release) {
        return borrow(values, std::move(shape), dtype_of<T>, std::move(release));
    }
    static Array borrow(const void *values, Shape shape, DType dtype, std::function<void()> release) {
        struct Releaser { std::function<void()> call; ~Releaser() { if (call) call(); } };
        auto owner = std::make_shared<Releaser>();
        Array array = from_memory(values, std::move(shape), dtype, owner);
        owner->call.swap(release);
        return array;
    }

    // Returns a pending array for the result of a future. A future has no callback, so a thread is
    // started if a reader has to wait for it. A Promise needs no thread.
    static Array deferred(std::shared_future<Array> future, Shape shape, DType dtype = float32);

    // These never block.
    const Shape &shape() const & { return shared().shape; }
    Shape shape() const && { return shared().shape; } // a copy, for `for (auto n : x[0].shape())`
    DType dtype() const { return {tensor()->view.dtype.code, tensor()->view.dtype.bits}; }
    int64_t size() const { return shared().size; }
    int64_t ndim() const { return int64_t(shape().size()); }
    size_t nbytes() const { return size_t(size()) * dtype().itemsize(); }
    fa_tensor *tensor() const { return shared().tensor; } // valid for as long as this array is
    int32_t status() const { return tensor()->table->wait(tensor(), 0); }
    bool ready() const { return status() != FA_PENDING; } // true for a failed array too
    void cancel() const { tensor()->table->cancel(tensor()); }

    // Returns a zero-copy view of one row, as x[index] does in Python. Never blocks.
    Array operator[](int64_t index) const;

    // Blocks while the array is pending, for at most `seconds`, and returns `ready()`.
    bool wait_for(double seconds) const {
        const auto start = std::chrono::steady_clock::now();
        while (!ready()) {
            double left = seconds - std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
            if (!(left > 0)) return false;
            auto python_wait = detail::python_wait.load();
            left = left < 3600 ? left : 3600;
            if (!python_wait) tensor()->table->wait(tensor(), left);
            else if (fa_tensor *interrupt = python_wait(root().get(), left))
                throw detail::error_of(detail::own(interrupt));
        }
        return true;
    }

    // Blocks, and returns the memory as the producer laid it out. Throws the producer's error.
    View view() const {
        const fa_view &v = ready_view();
        View result{detail::first_element(v), shape()};
        for (int64_t axis = v.ndim, step = 1; axis--; step *= v.shape[axis])
            result.strides[size_t(axis)] = v.strides ? v.strides[axis] : step;
        return result;
    }

    // Blocks, and returns the values in C order. Strided values are copied once. The pointer is
    // valid while any copy of this array exists, or of the array that it is a row of.
    const void *bytes() const {
        const fa_view &v = ready_view();
        bool in_order = true;
        for (int64_t axis = v.ndim, step = 1; v.strides && size() && axis--; step *= v.shape[axis])
            in_order = in_order && (v.shape[axis] == 1 || v.strides[axis] == step);
        if (in_order) return detail::first_element(v);
        Shared &s = shared();
        if (s.parent) return static_cast<const char *>(Array(s.parent).bytes()) + size_t(s.row) * nbytes();
        if (!s.has_copy) { // With glibc, call_once also works after a fork during the copy. A mutex would not.
            auto copy = detail::allocate(nbytes());
            auto fill = [&] { detail::gather(v, 0, detail::first_element(v), copy.get()), s.copy = copy; };
            std::call_once(s.once, fill), s.has_copy = true;
        }
        return s.copy.get();
    }

    // Returns `bytes()` as elements. Throws DTypeError, without waiting, if T is not the dtype.
    template <class T> const T *data() const {
        detail::check_dtype(dtype(), dtype_of<T>);
        return static_cast<const T *>(bytes());
    }

    // Calls `callback` once when the array is no longer pending, which may be now. It runs on the
    // producer's thread, so it should be short, and it must not throw.
    void on_ready(std::function<void()> callback) const {
        using Call = std::pair<Array, std::function<void()>>;
        auto run = [](void *call) noexcept { std::unique_ptr<Call>(static_cast<Call *>(call))->second(); };
        Call *call = new Call(*this, std::move(callback));
        if (tensor()->table->subscribe(tensor(), run, call)) delete call, throw std::bad_alloc();
    }

private:
    struct Shared {
        explicit Shared(fa_tensor *t)
            : tensor(t), shape(t->view.shape, t->view.shape + t->view.ndim), size(detail::checked_size(shape)) {
            t->table->retain(t);
        }
        ~Shared() { tensor->table->release(tensor); }
        fa_tensor *const tensor;
        const Shape shape;
        const int64_t size;
        std::shared_ptr<Shared> parent; // the array that this one is row number `row` of
        int64_t row = 0;
        std::shared_ptr<char> copy; // strided values, gathered in C order
        std::atomic<bool> has_copy{false};
        std::once_flag once;
    };

    explicit Array(std::shared_ptr<Shared> shared) : shared_(std::move(shared)) {}
    static Array from_memory(const void *values, Shape shape, DType dtype, std::shared_ptr<void> owner) {
        auto ready = detail::own(new detail::Producer(std::move(shape), dtype));
        ready->view.data = values, ready->owner = std::move(owner);
        Array array(ready.get());
        if (!values && array.size()) throw ShapeError("A null pointer cannot hold shape " + to_string(array.shape()) + ".");
        return array;
    }
    const fa_view &ready_view() const {
        if (status() != FA_READY && (wait_for(1e300), status() != FA_READY)) throw detail::error_of(root());
        return tensor()->view;
    }
    // Returns the tensor that this array is a row of, at any depth. Its error is the original one.
    std::shared_ptr<fa_tensor> root() const {
        const Shared *found = &shared();
        while (found->parent) found = found->parent.get();
        return {shared_, found->tensor};
    }
    Shared &shared() const {
        if (!shared_) throw Error("This Array was default-constructed or moved from. Assign an array to it.");
        return *shared_;
    }
    std::shared_ptr<Shared> shared_;
};

using WeightMap = std::map<std::string, Array>;

namespace detail {

// A producer whose outcome is set once, by any thread.
struct Cell : Producer {
    using Producer::Producer;

    // A forked child has none of the parent's threads, and may have inherited a locked mutex.
    int32_t status() const {
        int32_t found = outcome;
        return found == FA_PENDING && process != process_id() ? int32_t{FA_DROPPED} : found;
    }
    int32_t wait(double seconds) override {
        if (seconds != 0 && status() == FA_PENDING) {
            std::unique_lock<std::mutex> lock(mutex);
            auto done = [this] { return outcome != FA_PENDING; };
            if (seconds > 0 && seconds < 1e8) changed.wait_for(lock, std::chrono::duration<double>(seconds), done);
            else changed.wait(lock, done);
        }
        return status();
    }
    int32_t subscribe(void (*callback)(void *), void *context) override {
        if (status() == FA_PENDING) {
            std::lock_guard<std::mutex> lock(mutex);
            if (outcome == FA_PENDING) return callbacks.emplace_back(callback, context), 0;
        }
        return callback(context), 0;
    }
    const char *error() override {
        return outcome != FA_PENDING ? message.c_str()
                                     : "The process forked, and this array's producer stayed in the parent.";
    }
    void cancel() override { fail(FA_CANCELLED, "The array was cancelled before it had values."); }

    template <class Fill> void set_outcome(int32_t result, Fill fill) {
        if (status() != FA_PENDING) return;
        std::unique_lock<std::mutex> lock(mutex);
        if (outcome != FA_PENDING) return;
        fill();
        outcome = result;
        auto due = std::move(callbacks);
        lock.unlock();
        changed.notify_all();
        for (auto [callback, context] : due) callback(context);
    }
    void resolve(const void *values, const int64_t *strides, std::shared_ptr<void> holder) {
        set_outcome(FA_READY, [&] { view.data = values, view.strides = strides, owner = std::move(holder); });
    }
    void fail(int32_t result, std::string why) { set_outcome(result, [&] { message = std::move(why); }); }
    void fail(std::exception_ptr thrown) {
        try { if (thrown) std::rethrow_exception(thrown); }
        catch (const Error &e) { return fail(e.status, e.what()); }
        catch (const std::exception &e) { return fail(FA_FAILED, e.what()); }
        catch (...) {}
        fail(FA_FAILED, "The producer failed with an unknown exception.");
    }

    // Takes the outcome of another array, when that array has one.
    void follow(const Array &result) {
        check_dtype(result.dtype(), {view.dtype.code, view.dtype.bits});
        if (result.shape() != shape)
            throw ShapeError("The result has shape " + to_string(result.shape()) + ", but " +
                             to_string(shape) + " was promised.");
        result.on_ready([self = share(), result] {
            try {
                const void *first = result.view().data;
                self->resolve(first, result.tensor()->view.strides, std::make_shared<Array>(result));
            } catch (...) { self->fail(std::current_exception()); }
        });
    }
    std::shared_ptr<Cell> share() { return ++references, own(this); }

    std::atomic<int32_t> outcome{FA_PENDING};
    long process = process_id();
    std::mutex mutex;
    std::condition_variable changed;
    std::vector<std::pair<void (*)(void *), void *>> callbacks;
    std::string message;
};

// A producer that takes its outcome from a std::shared_future.
struct Deferred : Cell {
    Deferred(std::shared_future<Array> from, Shape sizes, DType dtype)
        : Cell(std::move(sizes), dtype), future(std::move(from)) {}

    // Destroying the last future of std::async blocks until its task ends, and `release` must not.
    ~Deferred() override {
        if (process != process_id()) (void)new std::shared_future<Array>(std::move(future));
        else if (future.valid() && future.wait_for(std::chrono::seconds(0)) == std::future_status::timeout)
            try { std::thread([last = std::move(future)] {}).detach(); } catch (const std::system_error &) {}
    }
    int32_t wait(double seconds) override { return advance(seconds != 0), Cell::wait(seconds); }
    int32_t subscribe(void (*callback)(void *), void *context) override {
        return advance(true), Cell::subscribe(callback, context);
    }
    void advance(bool must_follow) {
        if (status() != FA_PENDING) return;
        try {
            std::unique_lock<std::mutex> lock(mutex);
            if (!future.valid()) return;
            auto state = future.wait_for(std::chrono::seconds(0));
            if (state == std::future_status::timeout && !must_follow) return;
            auto take = [self = share(), taken = std::move(future)] {
                try { self->follow(taken.get()); } catch (...) { self->fail(std::current_exception()); }
            };
            lock.unlock();
            if (state == std::future_status::ready) take();
            else std::thread(std::move(take)).detach();
        } catch (...) { fail(std::current_exception()); }
    }
    std::shared_future<Array> future;
};

// A producer that is one row of another array.
struct Row : Producer {
    Row(const Array &whole, int64_t number)
        : Producer({whole.shape().begin() + 1, whole.shape().end()}, whole.dtype()), array(whole), index(number) {}

    int32_t wait(double seconds) override {
        int32_t status = parent->table->wait(parent, seconds);
        if (status == FA_READY) std::call_once(located, [this] {
            const fa_view &whole = parent->view;
            int64_t step = whole.strides ? whole.strides[0] : array.size() / whole.shape[0];
            view.data = first_element(whole) + (array.size() ? index * step * (whole.dtype.bits / 8) : 0);
            view.strides = whole.strides ? whole.strides + 1 : nullptr;
        });
        return status;
    }
    int32_t subscribe(void (*callback)(void *), void *context) override {
        return parent->table->subscribe(parent, callback, context);
    }
    const char *error() override { return parent->table->error(parent); }
    void cancel() override { array.cancel(); }

    const Array array;
    fa_tensor *const parent = array.tensor();
    const int64_t index;
    std::once_flag located;
};

} // namespace detail

inline Array Array::deferred(std::shared_future<Array> future, Shape shape, DType dtype) {
    if (!future.valid()) throw Error("The future has no shared state. Pass one from a promise or from std::async.");
    return Array(detail::own(new detail::Deferred(std::move(future), std::move(shape), dtype)).get());
}

inline Array Array::operator[](int64_t index) const {
    int64_t rows = ndim() ? shape()[0] : 0, row = index < 0 ? index + rows : index;
    if (row < 0 || row >= rows)
        throw std::out_of_range("Index " + std::to_string(index) + " is out of range for shape " + to_string(shape()) + ".");
    Array result(detail::own(new detail::Row(*this, row)).get());
    result.shared_->parent = shared_, result.shared_->row = row;
    return result;
}

// The producer's side of a pending array: fill `data()`, then call `finish()` or `fail()`.
// If the promise is destroyed before that, its readers get an error. It can move between threads.
class Promise {
public:
    explicit Promise(Shape shape, DType dtype = float32)
        : state_(new State{detail::own(new detail::Cell(std::move(shape), dtype)), dtype}) {}

    // Returns the array for the readers.
    Array array() const {
        Array result(state().cell.get());
        state_->has_readers = true;
        return result;
    }

    // Returns the buffer to fill, which starts as zeros, in C order. Do not write after finish().
    void *bytes() {
        State &s = open_state();
        if (!s.buffer) s.buffer = detail::allocate(size_t(detail::checked_size(s.cell->shape)) * s.dtype.itemsize());
        return s.buffer.get();
    }
    template <class T> T *data() { return detail::check_dtype(state().dtype, dtype_of<T>), static_cast<T *>(bytes()); }

    // Returns whether nobody wants the values: a reader cancelled, or all readers are gone.
    // Calling finish() or fail() is still allowed.
    bool cancelled() const {
        return state().cell->outcome == FA_CANCELLED || (state_->has_readers && state_->cell->references == 1);
    }

    // Makes the array ready with the buffer's values, or with those of `result`. Neither is copied.
    void finish() {
        void *values = bytes();
        end()->resolve(values, nullptr, state_->buffer);
    }
    void finish(const Array &result) {
        auto cell = end();
        try { cell->follow(result); } catch (...) { state_->ended = false; throw; }
    }

    // Makes every reader get an error with this message, or with the exception's message.
    void fail(std::string why) { end()->fail(FA_FAILED, std::move(why)); }
    void fail(std::exception_ptr error) { end()->fail(error); }

private:
    struct State {
        ~State() { if (!ended) cell->fail(FA_DROPPED, "The promise was destroyed before finish() or fail() was called."); }
        const std::shared_ptr<detail::Cell> cell;
        const DType dtype;
        std::shared_ptr<char> buffer{};
        bool ended = false;
        std::atomic<bool> has_readers{false};
    };
    State &state() const {
        if (!state_) throw Error("This Promise was moved from. Call array() before you move it.");
        return *state_;
    }
    State &open_state() const {
        if (state().ended) throw Error("This promise has already ended. Call finish() or fail() once.");
        return *state_;
    }
    // The result keeps the cell alive, because a reader that wakes up may destroy this promise.
    std::shared_ptr<detail::Cell> end() { return open_state().ended = true, state_->cell; }
    std::unique_ptr<State> state_;
};

} // namespace v1
} // namespace float_array
