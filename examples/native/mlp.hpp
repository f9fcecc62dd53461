// A multilayer perceptron that trains and predicts on its own thread. It knows nothing of Python.
//
// The weights are "0.weight" of shape (outputs, inputs), "0.bias", "1.weight" and so on, in float32.
// There is a ReLU between layers. The loss is the mean squared error, and the optimizer is SGD.
#pragma once

#include <cmath>
#include <deque>
#include <float_array/array.hpp>

namespace fa = float_array;

class Mlp {
public:
    // Keeps the arrays, and neither copies nor waits for them.
    explicit Mlp(fa::WeightMap weights) : weights_(std::move(weights)) {
        for (size_t layer = 0; weights_.count(name(layer, "weight")); ++layer) {
            const fa::Shape shape = weights_.at(name(layer, "weight")).shape();
            if (shape.size() != 2) throw fa::ShapeError(name(layer, "weight") + " must be a matrix.");
            if (sizes_.empty()) sizes_.push_back(shape[1]);
            get(weights_, name(layer, "weight"), {shape[0], sizes_.back()});
            get(weights_, name(layer, "bias"), {shape[0]});
            sizes_.push_back(shape[0]);
        }
        if (sizes_.empty() || weights_.size() != 2 * (sizes_.size() - 1))
            throw fa::ShapeError("The weights must be named 0.weight, 0.bias, 1.weight and so on.");
        std::thread(work, queue_).detach();
    }

    // The worker finishes the queued calls, and then ends. Joining it here could block forever,
    // because a queued call may wait for an input that the caller has yet to supply.
    ~Mlp() { enqueue({}); }

    fa::WeightMap predict(const fa::WeightMap &inputs) {
        fa::Array x = get(inputs, "input", {batch_size(inputs), sizes_.front()});
        auto output = std::make_shared<fa::Promise>(fa::Shape{x.shape()[0], sizes_.back()});
        fa::WeightMap result = {{"output", output->array()}};
        enqueue([sizes = sizes_, x, output, weights = current_weights()] {
            if (output->cancelled()) return;
            try {
                output->finish(forward(sizes, weights, x).back());
            } catch (...) {
                output->fail(std::current_exception());
            }
        });
        return result;
    }

    // The new weights are pending arrays, so a later call can use them before the step has run.
    fa::WeightMap train(const fa::WeightMap &inputs) {
        const int64_t batch = batch_size(inputs);
        fa::Array x = get(inputs, "input", {batch, sizes_.front()});
        fa::Array labels = get(inputs, "labels", {batch, sizes_.back()});
        auto loss = std::make_shared<fa::Promise>(fa::Shape{batch});
        auto updated = std::make_shared<std::map<std::string, fa::Promise>>();
        fa::WeightMap result = {{"loss", loss->array()}};
        std::lock_guard<std::mutex> lock(weights_mutex_);
        fa::WeightMap before = weights_;
        for (auto &[key, array] : weights_) array = updated->try_emplace(key, array.shape()).first->second.array();
        enqueue([sizes = sizes_, x, labels, loss, updated, before, rate = rate_.load()] {
            fa::WeightMap after = before; // a step that fails leaves the weights as they were
            try {
                after = step(sizes, before, x, labels, rate, loss->data<float>());
                loss->finish();
            } catch (...) {
                loss->fail(std::current_exception());
            }
            for (auto &[key, promise] : *updated) promise.finish(after.at(key));
        });
        return result;
    }

    // Returns zero-copy views, because cancelling the exported arrays must not cancel the model's own.
    fa::WeightMap export_weights() {
        fa::WeightMap weights = current_weights();
        for (auto &[key, array] : weights) {
            fa::Promise view(array.shape());
            view.finish(array);
            array = view.array();
        }
        return weights;
    }

    void import_weights(fa::WeightMap weights) {
        fa::WeightMap old = current_weights(); // released after the lock, since that may run Python
        if (weights.size() != old.size()) throw fa::ShapeError("The weights must have the model's names.");
        for (const auto &[key, array] : old) get(weights, key, array.shape());
        std::lock_guard<std::mutex> lock(weights_mutex_);
        weights_.swap(weights);
    }

    void set_learning_rate(float rate) {
        if (!(rate >= 0) || std::isinf(rate)) throw std::invalid_argument("The rate must be finite and at least 0.");
        rate_ = rate;
    }

private:
    static std::string name(size_t layer, const char *part) { return std::to_string(layer) + "." + part; }

    static int64_t batch_size(const fa::WeightMap &inputs) {
        auto found = inputs.find("input");
        return found != inputs.end() && found->second.ndim() ? found->second.shape()[0] : 0;
    }

    static fa::Array get(const fa::WeightMap &arrays, const std::string &key, const fa::Shape &shape) {
        auto found = arrays.find(key);
        if (found == arrays.end() || found->second.shape() != shape)
            throw fa::ShapeError("An array \"" + key + "\" of shape " + fa::to_string(shape) + " is needed.");
        if (found->second.dtype() != fa::float32)
            throw fa::DTypeError("\"" + key + "\" is " + found->second.dtype().name() + ". Cast it to float32.");
        return found->second;
    }

    fa::WeightMap current_weights() {
        std::lock_guard<std::mutex> lock(weights_mutex_);
        return weights_;
    }

    // Returns the input and then the output of each layer.
    static std::vector<fa::Array> forward(const fa::Shape &sizes, const fa::WeightMap &weights,
                                          const fa::Array &input) {
        std::vector<fa::Array> values = {input};
        const int64_t batch = input.shape()[0];
        for (size_t layer = 0; layer + 1 < sizes.size(); ++layer) {
            const int64_t in = sizes[layer], out = sizes[layer + 1];
            const float *x = values.back().data<float>(); // blocks if the input is pending
            const float *w = weights.at(name(layer, "weight")).data<float>();
            const float *b = weights.at(name(layer, "bias")).data<float>();
            std::vector<float> y(size_t(batch * out));
            for (int64_t row = 0; row < batch; ++row) {
                for (int64_t o = 0; o < out; ++o) {
                    float sum = b[o];
                    for (int64_t i = 0; i < in; ++i) sum += w[o * in + i] * x[row * in + i];
                    y[row * out + o] = layer + 2 < sizes.size() && sum < 0 ? 0 : sum;
                }
            }
            values.push_back(fa::Array::wrap(std::move(y), {batch, out}));
        }
        return values;
    }

    // Writes the loss of each example, and returns new weights. The old ones are never written to.
    static fa::WeightMap step(const fa::Shape &sizes, const fa::WeightMap &weights, const fa::Array &input,
                              const fa::Array &labels, float rate, float *losses) {
        const std::vector<fa::Array> values = forward(sizes, weights, input);
        const int64_t batch = input.shape()[0], width = sizes.back();
        const float *predicted = values.back().data<float>(), *wanted = labels.data<float>();
        std::vector<float> gradient(size_t(batch * width));
        for (int64_t i = 0; i < batch * width; ++i) {
            const float error = predicted[i] - wanted[i];
            losses[i / width] += error * error / float(width);
            gradient[i] = 2 * error / float(batch * width);
        }
        fa::WeightMap updated;
        for (size_t layer = sizes.size() - 1; layer--;) {
            const int64_t in = sizes[layer], out = sizes[layer + 1];
            const float *x = values[layer].data<float>();
            const float *w = weights.at(name(layer, "weight")).data<float>();
            const float *b = weights.at(name(layer, "bias")).data<float>();
            std::vector<float> new_w(w, w + out * in), new_b(b, b + out), below(size_t(batch * in));
            for (int64_t row = 0; row < batch; ++row) {
                for (int64_t o = 0; o < out; ++o) {
                    const float g = gradient[row * out + o];
                    new_b[o] -= rate * g;
                    for (int64_t i = 0; i < in; ++i) {
                        new_w[o * in + i] -= rate * g * x[row * in + i];
                        if (x[row * in + i] > 0) below[row * in + i] += g * w[o * in + i];
                    }
                }
            }
            updated[name(layer, "weight")] = fa::Array::wrap(std::move(new_w), {out, in});
            updated[name(layer, "bias")] = fa::Array::wrap(std::move(new_b), {out});
            gradient = std::move(below);
        }
        return updated;
    }

    struct Queue {
        std::mutex mutex;
        std::condition_variable has_work;
        std::deque<std::function<void()>> calls; // an empty function tells the worker to stop
    };

    void enqueue(std::function<void()> call) {
        std::lock_guard<std::mutex> lock(queue_->mutex);
        queue_->calls.push_back(std::move(call));
        queue_->has_work.notify_one();
    }

    static void work(std::shared_ptr<Queue> queue) {
        for (;;) {
            std::unique_lock<std::mutex> lock(queue->mutex);
            queue->has_work.wait(lock, [&] { return !queue->calls.empty(); });
            std::function<void()> call = std::move(queue->calls.front());
            queue->calls.pop_front();
            lock.unlock();
            if (!call) return;
            call();
        }
    }

    fa::Shape sizes_; // of the input, and then of each layer's output
    std::atomic<float> rate_{0.01f};
    std::mutex weights_mutex_;
    fa::WeightMap weights_;
    std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
};
