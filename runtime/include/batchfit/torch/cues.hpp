// Learns from the C tuner when to save.
//
// One registered byte stands in for the state, and one for the weights. C copies them through this
// back end at the moments when it would save the real ones: the state before a step and before each
// slice of an evaluation, and the weights before an update unless update_guard is none. A
// registered BF_PARAMETER is also what tells C that an update can be undone.
#ifndef BATCHFIT_TORCH_CUES_HPP
#define BATCHFIT_TORCH_CUES_HPP

#include <batchfit/backend.h>

namespace batchfit::libtorch::detail {

struct Cues {
    struct Cue {
        char byte = 0;
        bool is_due = false;
    };

    Cues() {
        backend.context = this;
        backend.copy = [](void *context, const bf_tensor *to, const bf_tensor *from, size_t count) {
            Cues &cues = *static_cast<Cues *>(context);
            cues.state_cue.is_due |= from->data == &cues.state_cue.byte;
            cues.weights_cue.is_due |= from->data == &cues.weights_cue.byte;
            return bf_tensors_copy(to, from, count);
        };
    }

    Cues(const Cues &) = delete;
    Cues &operator=(const Cues &) = delete;

    bf_backend backend = BF_BACKEND_INIT;
    Cue state_cue, weights_cue;
};

} // namespace batchfit::libtorch::detail

#endif
