// Cuts a batch's tensors along their first axis, and joins what the slices give.
#ifndef BATCHFIT_TORCH_BATCH_HPP
#define BATCHFIT_TORCH_BATCH_HPP

#include <batchfit/cpp/error.hpp>
#include <batchfit/step.h>
#include <batchfit/torch/snapshot.hpp>

namespace batchfit::libtorch::detail {

template <class... Parts> void require(bool condition, const Parts &...message) {
    if (!condition) throw Error(BF_INVALID_ARGUMENT, c10::str("", message...).c_str());
}

inline int64_t count_samples(const Tensors &batch) {
    for (size_t i = 0; i < batch.size(); i++) {
        require(batch[i].defined() && batch[i].dim() > 0, "tensor ", i + 1,
                " of the batch has no first axis to cut; let the lambda capture it instead");
        require(batch[i].size(0) == batch[0].size(0), "tensor ", i + 1, " of the batch has ",
                batch[i].size(0), " samples, but the first has ", batch[0].size(0));
    }
    return batch[0].size(0);
}

inline torch::Tensor cut(const torch::Tensor &tensor, const bf_slice &slice) {
    return slice.count == tensor.size(0) ? tensor : tensor.narrow(0, slice.first, slice.count);
}

// Grows whenever one of the tensors is changed in place.
inline int64_t count_writes(const Tensors &tensors) {
    int64_t writes = 0;
    for (const torch::Tensor &tensor : tensors)
        if (!tensor.is_inference()) writes += tensor._version();
    return writes;
}

// The whole is allocated in a slice, where a lack of memory is a fault. Joining the parts at the
// end would need twice as much.
inline void join(torch::Tensor &whole, const torch::Tensor &part, const bf_slice &slice,
                 int64_t samples) {
    require(part.defined() && part.dim() > 0 && part.size(0) == slice.count,
            "map's function must return a tensor with one row for each of its ", slice.count,
            " samples");
    if (slice.count == samples) {
        whole = part;
        return;
    }
    std::vector<int64_t> shape = part.sizes().vec();
    shape[0] = samples;
    if (!whole.defined()) whole = torch::empty(shape, part.options());
    require(whole.sizes() == c10::IntArrayRef(shape), "map's function gave rows of shape ",
            whole.sizes().slice(1), " for one slice, and ", part.sizes().slice(1), " for another");
    cut(whole, slice).copy_(part);
}

} // namespace batchfit::libtorch::detail

#endif
