// What the C tuner gets in place of LibTorch's tensors.
//
// One stand-in each is registered for the state, the weights and the gradients. They have the real
// sizes, for messages and the profile, but no memory: only the back end below is given their
// addresses. C copies them at the moments when it would save the real ones, and that is the cue to
// do so. For the state that is before a step and before each slice of an evaluation. For the
// weights it is before an update, unless update_guard is none.
#ifndef BATCHFIT_TORCH_STAND_INS_HPP
#define BATCHFIT_TORCH_STAND_INS_HPP

#include <batchfit/cpp/tuner.hpp>
#include <batchfit/torch/snapshot.hpp>

namespace batchfit::libtorch::detail {

class StandIns {
  public:
    StandIns() {
        backend.context = this;
        backend.allocate_snapshot = [](void *context, size_t, void **block) {
            *block = context;
            return BF_OK;
        };
        backend.release_snapshot = [](void *, void *, size_t) {};
        backend.zero = [](void *, const bf_tensor *, size_t) { return BF_OK; };
        backend.copy = [](void *context, const bf_tensor *, const bf_tensor *source, size_t) {
            StandIns &self = *static_cast<StandIns *>(context);
            self.should_save_state |= source->data == address_of(BF_STATE);
            self.should_save_weights |= source->data == address_of(BF_PARAMETER);
            return BF_OK;
        };
    }

    StandIns(const StandIns &) = delete;
    StandIns &operator=(const StandIns &) = delete;

    // A registered BF_PARAMETER is what tells C that an update can be undone.
    static void add_to(batchfit::Tuner &tuner, const Tensors &parameters, bool can_undo_update) {
        int64_t weight_bytes = 0, gradient_bytes = 0;
        for (const torch::Tensor &parameter : parameters) {
            const int64_t bytes = parameter.numel() * parameter.element_size();
            weight_bytes += bytes;
            if (parameter.requires_grad()) gradient_bytes += bytes;
        }
        tuner.register_tensor(BF_STATE, stand_in(BF_STATE, 0));
        tuner.register_tensor(BF_GRADIENT, stand_in(BF_GRADIENT, gradient_bytes));
        if (can_undo_update)
            tuner.register_tensor(BF_PARAMETER, stand_in(BF_PARAMETER, weight_bytes));
    }

    bf_backend backend = BF_BACKEND_INIT;
    bool should_save_state = false, should_save_weights = false;

  private:
    // They are far apart, since C refuses tensors that overlap.
    static void *address_of(bf_role role) {
        const uintptr_t address = UINTPTR_MAX / 8 + 1;
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        return reinterpret_cast<void *>(address * (static_cast<uintptr_t>(role) + 1));
    }

    // C wants at least one element, and a floating-point type for a gradient.
    static bf_tensor stand_in(bf_role role, int64_t bytes) {
        return {address_of(role), bytes < 2 ? 1 : bytes / 2, BF_FLOAT16};
    }
};

} // namespace batchfit::libtorch::detail

#endif
