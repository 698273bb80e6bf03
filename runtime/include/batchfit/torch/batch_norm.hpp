// Finds BatchNorm, and makes its running statistics age by one step however many slices it has.
#ifndef BATCHFIT_TORCH_BATCH_NORM_HPP
#define BATCHFIT_TORCH_BATCH_NORM_HPP

#include <cmath>
#include <unordered_set>

#include <torch/nn/modules/batchnorm.h>

#include <batchfit/step.h>

namespace batchfit::libtorch::detail {

class BatchNorms {
  public:
    explicit BatchNorms(torch::nn::Module &model) {
        std::unordered_set<const void *> seen;
        model.apply([&](torch::nn::Module &module) {
            if (!seen.insert(&module).second) return;
            add(module.as<torch::nn::BatchNorm1dImpl>());
            add(module.as<torch::nn::BatchNorm2dImpl>());
            add(module.as<torch::nn::BatchNorm3dImpl>());
        });
    }

    bool mix_samples() const {
        return mix_samples_;
    }

    // Runs a slice's work with the momentum for a slice. Only the first advances the counters.
    template <class Work> void age_by_slice(const bf_slice &slice, Work &&work) {
        if (slice.slices == 1) return work();
        const ResetMomenta reset{learning_};
        std::vector<int64_t> counts;
        for (Layer &layer : learning_) {
            counts.push_back(layer.counter.item<int64_t>());
            // Without a momentum the statistics are a plain mean over steps.
            const int64_t steps = counts.back() + (slice.index == 0 || counts.back() == 0);
            const double rate = layer.momentum.value_or(1 / static_cast<double>(steps));
            layer.options->momentum(1 - std::pow(1 - rate, 1 / static_cast<double>(slice.slices)));
        }
        work();
        if (slice.index == 0) return;
        for (size_t i = 0; i < counts.size(); i++) learning_[i].counter.fill_(counts[i]);
    }

  private:
    struct Layer {
        torch::nn::BatchNormOptions *options;
        std::optional<double> momentum;
        torch::Tensor counter;
    };

    struct ResetMomenta {
        std::vector<Layer> &layers;

        ~ResetMomenta() {
            for (Layer &layer : layers) layer.options->momentum(layer.momentum);
        }
    };

    template <class Impl> void add(Impl *layer) {
        if (!layer) return;
        const bool has_statistics = layer->options.track_running_stats();
        mix_samples_ |= layer->is_training() || !has_statistics;
        if (layer->is_training() && has_statistics && layer->num_batches_tracked.defined())
            learning_.push_back(
                {&layer->options, layer->options.momentum(), layer->num_batches_tracked});
    }

    std::vector<Layer> learning_;
    bool mix_samples_ = false;
};

} // namespace batchfit::libtorch::detail

#endif
