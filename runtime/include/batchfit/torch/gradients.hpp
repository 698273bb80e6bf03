// Sums the slices' gradients in `.grad`, as autograd does by itself, and takes them out again.
#ifndef BATCHFIT_TORCH_GRADIENTS_HPP
#define BATCHFIT_TORCH_GRADIENTS_HPP

#include <cmath>
#include <unordered_map>
#include <unordered_set>

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/nn/utils/clip_grad.h>

#include <batchfit/cpp/error.hpp>
#include <batchfit/torch/update.hpp>

namespace batchfit::libtorch::detail {

// A parameter starts each attempt without a gradient, as after zero_grad. A loss may also reach
// other tensors that require one, such as an input or a second model. Those are found in its
// graph, and a rollback gives them back the gradient that they had.
class Gradients {
  public:
    Gradients(const torch::nn::Module &model, const torch::optim::Optimizer &optimizer) {
        for (const Tensors &tensors : {model.parameters(), parameters_of(optimizer)})
            for (const torch::Tensor &tensor : tensors)
                if (tensor.defined() && known_.insert(tensor.unsafeGetTensorImpl()).second)
                    parameters_.push_back(tensor);
    }

    const Tensors &parameters() const {
        return parameters_;
    }

    void clear() {
        for (const torch::Tensor &parameter : parameters_) parameter.mutable_grad().reset();
    }

    // Differs once a gradient has come, gone or changed in place.
    std::vector<int64_t> versions() const {
        std::vector<int64_t> all;
        all.reserve(parameters_.size());
        for (const torch::Tensor &parameter : parameters_)
            all.push_back(parameter.grad().defined() ? parameter.grad()._version() : -1);
        return all;
    }

    // `first_node` is what at::sequence_number::peek gave before the slice's forward pass. A part
    // of the graph that is older is needed again by the next slice, or by a retry.
    void backward(const torch::Tensor &loss, uint64_t first_node) {
        bool reaches_older_graph = false;
        std::unordered_set<const torch::autograd::Node *> seen;
        std::vector<const torch::autograd::Node *> pending{loss.grad_fn().get()};
        while (!pending.empty()) {
            const torch::autograd::Node *node = pending.back();
            pending.pop_back();
            if (!node || !seen.insert(node).second) continue;
            reaches_older_graph |= node->sequence_nr() < first_node;
            if (const auto *leaf = dynamic_cast<const torch::autograd::AccumulateGrad *>(node))
                note(leaf->variable);
            for (const auto &edge : node->next_edges()) pending.push_back(edge.function.get());
        }
        loss.backward({}, /*retain_graph=*/reaches_older_graph);
    }

    // Before backward can reach it. The graph shows only the leaves that it leads to.
    void note(const torch::Tensor &tensor) {
        if (!tensor.requires_grad() || !(tensor.is_leaf() || tensor.retains_grad())) return;
        const void *address = tensor.unsafeGetTensorImpl();
        if (known_.count(address) || others_.count(address)) return;
        const torch::Tensor &gradient = tensor.grad();
        others_.emplace(address, Other{decltype(Other::tensor)(tensor.getIntrusivePtr()),
                                       gradient.defined() ? gradient.clone() : gradient});
    }

    void roll_back() {
        clear();
        for (const auto &[address, other] : others_)
            if (auto alive = other.tensor.lock())
                torch::Tensor(std::move(alive)).mutable_grad() = other.gradient;
        others_.clear();
        drain_engine();
    }

    // Gives the norm before clipping.
    double clip(double max_norm) const {
        const double norm = torch::nn::utils::clip_grad_norm_(parameters_, max_norm);
        if (!std::isfinite(norm)) refuse();
        return norm;
    }

    void check_finite() const {
        for (const torch::Tensor &parameter : parameters_) {
            const torch::Tensor &gradient = parameter.grad();
            if (!gradient.defined()) continue;
            const torch::Tensor values = gradient.is_sparse() ? gradient._values() : gradient;
            if (!values.isfinite().all().item<bool>()) refuse();
        }
    }

  private:
    // The reference is weak, so that a tensor that a slice made goes with that slice.
    struct Other {
        c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
        torch::Tensor gradient;
    };

    [[noreturn]] static void refuse() {
        throw Error(BF_FAILED, "a gradient is infinite or NaN, so there was no update");
    }

    // A backward pass that fails leaves tasks in the engine's queue, and they hold activations
    // until the next pass drops them. That would be too late for the retry's forward pass.
    static void drain_engine() noexcept {
        try {
            torch::empty({0}).requires_grad_().backward(torch::empty({0}));
        } catch (...) {
            // The retry then has less room, but its result is the same.
        }
    }

    Tensors parameters_;
    std::unordered_set<const void *> known_;
    std::unordered_map<const void *, Other> others_;
};

} // namespace batchfit::libtorch::detail

#endif
