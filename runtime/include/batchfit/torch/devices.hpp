// The devices that a step uses. LibTorch's interface for any accelerator needs no CUDA header.
#ifndef BATCHFIT_TORCH_DEVICES_HPP
#define BATCHFIT_TORCH_DEVICES_HPP

#include <algorithm>

#include <ATen/DeviceAccelerator.h>

#include <batchfit/torch/snapshot.hpp>

namespace batchfit::libtorch::detail {

class Devices {
  public:
    void add_those_of(const Tensors &tensors) {
        for (const torch::Tensor &tensor : tensors) {
            if (!tensor.defined() || !at::isAccelerator(tensor.device().type())) continue;
            if (std::count(accelerators_.begin(), accelerators_.end(), tensor.device()) == 0)
                accelerators_.push_back(tensor.device());
        }
    }

    std::vector<at::Generator> default_generators() const {
        std::vector<at::Generator> generators{at::globalContext().defaultGenerator(torch::kCPU)};
        for (const torch::Device &device : accelerators_)
            generators.push_back(at::globalContext().defaultGenerator(device));
        return generators;
    }

    // Work of a failed attempt may be under way on any stream. A lost device shows here.
    void finish_work() const {
        for (const torch::Device &device : accelerators_)
            at::accelerator::synchronizeDevice(device.index());
    }

    // This makes room for libraries that allocate for themselves, such as cuBLAS.
    void empty_caches() const {
        for (const torch::Device &device : accelerators_) {
            auto *allocator =
                dynamic_cast<c10::DeviceAllocator *>(c10::GetAllocator(device.type()));
            if (allocator) allocator->emptyCache();
        }
    }

  private:
    std::vector<torch::Device> accelerators_;
};

} // namespace batchfit::libtorch::detail

#endif
