// What slices change besides gradients: buffers and random generators.
#ifndef BATCHFIT_TORCH_STATE_HPP
#define BATCHFIT_TORCH_STATE_HPP

#include <mutex>

#include <batchfit/torch/snapshot.hpp>

namespace batchfit::libtorch::detail {

class SavedState {
  public:
    SavedState(const Tensors &tensors, const std::vector<at::Generator> &generators, Shelf &shelf)
        : tensors_(tensors, shelf) {
        for (at::Generator generator : generators) {
            const std::lock_guard<std::mutex> lock(generator.mutex());
            generators_.emplace_back(generator, generator.get_state());
        }
    }

    void restore() {
        tensors_.restore();
        for (auto &[generator, state] : generators_) {
            const std::lock_guard<std::mutex> lock(generator.mutex());
            generator.set_state(state);
        }
    }

  private:
    Snapshot tensors_;
    std::vector<std::pair<at::Generator, torch::Tensor>> generators_;
};

} // namespace batchfit::libtorch::detail

#endif
