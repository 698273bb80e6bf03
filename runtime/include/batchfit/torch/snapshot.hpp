// Copies of tensors, from which they can be restored.
#ifndef BATCHFIT_TORCH_SNAPSHOT_HPP
#define BATCHFIT_TORCH_SNAPSHOT_HPP

#include <vector>

#include <torch/types.h>

namespace batchfit::libtorch::detail {

using Tensors = std::vector<torch::Tensor>;

// The memory for copies. It outlasts a step, so that later steps find it ready.
class Shelf {
  public:
    enum class Place { beside_original, host };

    explicit Shelf(Place place) : place_(place) {}

    // A new place is tried in both directions, so that a tensor that cannot be restored is known
    // before any fault.
    torch::Tensor store(size_t index, const torch::Tensor &original) {
        if (index >= copies_.size()) copies_.resize(index + 1);
        torch::Tensor &copy = copies_[index];
        const torch::Device device = place_ == Place::host ? torch::kCPU : original.device();
        const bool may_write =
            copy.defined() && (!copy.is_inference() || c10::InferenceMode::is_enabled());
        if (may_write && copy.layout() == torch::kStrided && original.layout() == torch::kStrided &&
            copy.sizes() == original.sizes() && copy.dtype() == original.dtype() &&
            copy.device() == device)
            return copy.copy_(original);
        copy.reset();
        torch::Tensor fresh = original.to(device, /*non_blocking=*/false, /*copy=*/true);
        original.copy_(fresh);
        return copy = fresh;
    }

  private:
    Place place_;
    Tensors copies_;
};

// It holds tensors and no addresses, so LibTorch may free, resize or replace their storage.
class Snapshot {
  public:
    Snapshot() = default;

    Snapshot(const Tensors &tensors, Shelf &shelf) {
        for (const torch::Tensor &tensor : tensors) {
            if (!tensor.defined()) continue;
            torch::Tensor data = tensor.variable_data();
            torch::Tensor elements = without_repeats(data);
            torch::Tensor copy = shelf.store(entries_.size(), elements);
            entries_.push_back({tensor, std::move(data), std::move(elements), std::move(copy)});
        }
    }

    void restore() const {
        for (const Entry &entry : entries_) {
            entry.elements.copy_(entry.copy);
            if (!is_same_view(entry.tensor, entry.data)) entry.tensor.set_data(entry.data);
        }
    }

  private:
    // Autograd does not see writes to `data` and `elements`.
    struct Entry {
        torch::Tensor tensor, data, elements, copy;
    };

    // LibTorch refuses to write to an expanded tensor.
    static torch::Tensor without_repeats(torch::Tensor data) {
        if (data.layout() != torch::kStrided) return data;
        for (int64_t axis = 0; axis < data.dim(); axis++)
            if (data.stride(axis) == 0 && data.size(axis) > 1) data = data.narrow(axis, 0, 1);
        return data;
    }

    static bool is_same_view(const torch::Tensor &left, const torch::Tensor &right) {
        return left.layout() == torch::kStrided && left.is_alias_of(right) &&
               left.storage_offset() == right.storage_offset() && left.sizes() == right.sizes() &&
               left.strides() == right.strides();
    }

    std::vector<Entry> entries_;
};

} // namespace batchfit::libtorch::detail

#endif
