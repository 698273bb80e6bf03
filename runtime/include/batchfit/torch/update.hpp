// Undoes an optimizer's step, which allocates after it has changed some weights.
#ifndef BATCHFIT_TORCH_UPDATE_HPP
#define BATCHFIT_TORCH_UPDATE_HPP

#include <typeinfo>

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <batchfit/torch/snapshot.hpp>

namespace batchfit::libtorch::detail {

inline Tensors parameters_of(const torch::optim::Optimizer &optimizer) {
    Tensors parameters;
    for (const auto &group : optimizer.param_groups())
        parameters.insert(parameters.end(), group.params().begin(), group.params().end());
    return parameters;
}

// A subclass does not count, since it may keep state of its own.
inline bool can_undo(const torch::optim::Optimizer &optimizer) {
    namespace optim = torch::optim;
    const std::type_info &type = typeid(optimizer);
    return type == typeid(optim::SGD) || type == typeid(optim::Adam) ||
           type == typeid(optim::AdamW) || type == typeid(optim::RMSprop) ||
           type == typeid(optim::Adagrad);
}

inline Tensors tensors_of(const torch::optim::OptimizerParamState &state) {
    namespace optim = torch::optim;
    if (const auto *sgd = dynamic_cast<const optim::SGDParamState *>(&state))
        return {sgd->momentum_buffer()};
    if (const auto *adam = dynamic_cast<const optim::AdamParamState *>(&state))
        return {adam->exp_avg(), adam->exp_avg_sq(), adam->max_exp_avg_sq()};
    if (const auto *adamw = dynamic_cast<const optim::AdamWParamState *>(&state))
        return {adamw->exp_avg(), adamw->exp_avg_sq(), adamw->max_exp_avg_sq()};
    if (const auto *rmsprop = dynamic_cast<const optim::RMSpropParamState *>(&state))
        return {rmsprop->square_avg(), rmsprop->momentum_buffer(), rmsprop->grad_avg()};
    return {dynamic_cast<const optim::AdagradParamState &>(state).sum()};
}

// A clone of a parameter's state has counters of its own, and shares its tensors. So the clones
// restore the counters, and drop state that the step created. The snapshot restores the tensors.
class SavedUpdate {
  public:
    SavedUpdate(torch::optim::Optimizer &optimizer, Shelf &shelf) : optimizer_(optimizer) {
        const Tensors parameters = parameters_of(optimizer);
        Tensors changed;
        for (const torch::Tensor &parameter : parameters) {
            if (!parameter.grad().defined()) continue;
            changed.push_back(parameter);
            const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
            if (found == optimizer.state().end()) continue;
            for (const torch::Tensor &tensor : tensors_of(*found->second))
                changed.push_back(tensor);
        }
        for (const auto &[key, state] : optimizer.state()) states_[key] = state->clone();
        tensors_ = Snapshot(changed, shelf);
    }

    // It works once.
    void restore() {
        optimizer_.state().swap(states_);
        states_.clear();
        tensors_.restore();
    }

  private:
    torch::optim::Optimizer &optimizer_;
    std::remove_reference_t<decltype(optimizer_.state())> states_;
    Snapshot tensors_;
};

} // namespace batchfit::libtorch::detail

#endif
