// A tuner for a LibTorch module and its optimizer.
//
// No tensor's memory is registered with the C tuner, since zero_grad, `to` and torch::load all
// free or replace storage. Each step looks the tensors up anew, and job.roll_back restores them.
// Saving happens inside the callbacks, before they change anything, so that a lack of memory for
// a copy is a fault like any other.
#ifndef BATCHFIT_TORCH_TUNER_HPP
#define BATCHFIT_TORCH_TUNER_HPP

#include <torch/optim/lbfgs.h>
#include <torch/utils.h>

#include <batchfit/cpp/tuner.hpp>
#include <batchfit/torch/batch.hpp>
#include <batchfit/torch/batch_norm.hpp>
#include <batchfit/torch/classify.hpp>
#include <batchfit/torch/devices.hpp>
#include <batchfit/torch/gradients.hpp>
#include <batchfit/torch/stand_ins.hpp>
#include <batchfit/torch/state.hpp>
#include <batchfit/torch/update.hpp>

namespace batchfit::libtorch {

// `samples` is taken from the batch. With BF_SUM, the loss function returns its slice's sum.
struct Job : batchfit::Job {
    // Runs on the whole batch's gradient, before clipping. It may run again after a fault.
    Callback<> before_update;
};

struct Result : batchfit::Result {
    torch::Tensor loss;   // of `step`: the whole batch's, detached; undefined if no slice was kept
    torch::Tensor output; // of `map`: the slices' rows, joined; undefined after a skip
};

namespace detail {

template <class Function>
using IfFunction = std::enable_if_t<!std::is_base_of_v<batchfit::Job, std::decay_t<Function>>>;

} // namespace detail

// The model and the optimizer must outlive it. It cannot be moved.
class Tuner : private detail::StandIns, private batchfit::Tuner {
    using Core = batchfit::Tuner;

  public:
    Tuner(torch::nn::Module &model, torch::optim::Optimizer &optimizer, const Config &config = {})
        : Core(complete(config, backend)), model_(model), optimizer_(optimizer) {
        detail::require(!dynamic_cast<torch::optim::LBFGS *>(&optimizer),
                        "LBFGS runs the loss itself, so batchfit cannot slice its steps");
        const bool can_undo = detail::can_undo(optimizer);
        add_to(*this, detail::Gradients(model, optimizer).parameters(), can_undo);
        if (!can_undo)
            warn("the optimizer is not one of LibTorch's own, so a fault in its step cannot be "
                 "undone, and is reported as a torn update");
        add_cache([this] {
            devices_.empty_caches();
            return size_t{0};
        });
    }

    template <class Impl>
    Tuner(const std::shared_ptr<Impl> &model, torch::optim::Optimizer &optimizer,
          const Config &config = {})
        : Tuner(dereference(model.get()), optimizer, config) {}

    template <class Impl>
    Tuner(const torch::nn::ModuleHolder<Impl> &model, torch::optim::Optimizer &optimizer,
          const Config &config = {})
        : Tuner(model.ptr(), optimizer, config) {}

    // Takes the place of zero_grad, backward and optimizer.step. `loss` gets a slice of each
    // tensor, and returns the mean over that slice. Failures are those of batchfit::Tuner::step.
    template <class Loss, class... Batch>
    Result step(const Job &job, Loss &&loss, const Batch &...batch) {
        Run run(*this, job, {batch...});
        return run.train([&](const Slice &slice) { return call(loss, slice, batch...); });
    }

    template <class Loss, class... Batch, class = detail::IfFunction<Loss>>
    Result step(Loss &&loss, const Batch &...batch) {
        return step(Job(), loss, batch...);
    }

    // Runs `function` on slices without gradients. It leaves the model in the mode that it is in.
    template <class Function, class... Batch>
    Result map(const Job &job, Function &&function, const Batch &...batch) {
        Run run(*this, job, {batch...});
        return run.evaluate([&](const Slice &slice) { return call(function, slice, batch...); });
    }

    template <class Function, class... Batch, class = detail::IfFunction<Function>>
    Result map(Function &&function, const Batch &...batch) {
        return map(Job(), function, batch...);
    }

    // From now on, a rollback also restores this tensor and its gradient.
    void track(const torch::Tensor &tensor) {
        detail::require(tensor.defined(), "an undefined tensor cannot be tracked");
        tracked_.push_back(tensor);
    }

    void track(const at::Generator &generator) {
        detail::require(generator.defined(), "an undefined generator cannot be tracked");
        generators_.push_back(generator);
    }

    using Core::add_cache, Core::remove_cache, Core::set_option, Core::remedy_level,
        Core::fail_remedy, Core::forget, Core::reload_policy, Core::interrupt, Core::stats,
        Core::last_result;

  private:
    // One call of `step` or `map`.
    class Run {
      public:
        Run(Tuner &tuner, const Job &job, detail::Tensors batch)
            : tuner_(tuner), given_(job), job_(job), batch_(std::move(batch)),
              batch_norms_(tuner.model_), buffers_(tuner.model_.buffers()),
              gradients_(tuner.model_, tuner.optimizer_) {
            job_.samples = detail::count_samples(batch_);
            detail::require(job.max_grad_norm >= 0, "job.max_grad_norm must be 0 or more");
            job_.max_grad_norm = 0;
            job_.check_finite = false;
            if (batch_norms_.mix_samples()) {
                job_.coupling = BF_SAMPLES_MEET;
                // A slice of one has no variance, and LibTorch refuses it.
                job_.min_slice = std::max<int64_t>(job.min_slice, 2);
            }
            job_.roll_back = [this] { return roll_back(); };
            buffers_.insert(buffers_.end(), tuner.tracked_.begin(), tuner.tracked_.end());
            for (const torch::Tensor &parameter : gradients_.parameters())
                if (!tuner.tracks(parameter)) unsaved_parameters_.push_back(parameter);
        }

        template <class Loss> Result train(Loss loss) {
            detail::require(torch::GradMode::is_enabled(), "a step needs gradients to be enabled");
            trains_ = true;
            batchfit::Result &core = result_;
            core = tuner_.Core::step(
                job_, [&](const Slice &slice) { return train_on(slice, loss); }, [&] { update(); });
            result_.grad_norm = core.skipped() ? 0 : grad_norm_;
            return result_;
        }

        template <class Function> Result evaluate(Function function) {
            const torch::NoGradGuard no_gradients;
            torch::Tensor output;
            batchfit::Result &core = result_;
            core = tuner_.Core::map(job_, [&](const Slice &slice) {
                run_slice(slice,
                          [&] { detail::join(output, function(slice), slice, job_.samples); });
            });
            if (!core.skipped()) result_.output = output;
            return result_;
        }

      private:
        template <class Work> void run_slice(const Slice &slice, Work work) {
            if (tuner_.should_save_state) save_state();
            const int64_t batch_writes = detail::count_writes(batch_);
            const int64_t parameter_writes = detail::count_writes(unsaved_parameters_);
            batch_norms_.age_by_slice(slice, work);
            detail::require(detail::count_writes(batch_) == batch_writes,
                            "the function changed the batch in place, so a retry would see other "
                            "samples; let it change a clone");
            detail::require(detail::count_writes(unsaved_parameters_) == parameter_writes,
                            "the function changed a parameter in place, which a rollback undoes "
                            "only if you pass that parameter to tuner.track");
        }

        template <class Loss> bf_status train_on(const Slice &slice, Loss &loss_of) {
            if (slice.index == 0) {
                gradients_.clear();
                for (const auto *tensors : {&batch_, &tuner_.tracked_})
                    for (const torch::Tensor &tensor : *tensors) gradients_.note(tensor);
            }
            run_slice(slice, [&] {
                const uint64_t first_node = at::sequence_number::peek();
                const std::vector<int64_t> versions = gradients_.versions();
                torch::Tensor loss = loss_of(slice);
                detail::require(gradients_.versions() == versions,
                                "the loss function changed the gradients; it must call neither "
                                "backward nor zero_grad");
                detail::require(loss.defined() && loss.numel() == 1,
                                "the loss must be one number: the mean or the sum over its slice");
                if (job_.reduction == BF_MEAN && slice.weight != 1) loss = loss * slice.weight;
                gradients_.backward(loss, first_node);
                add_to_loss(loss.detach());
            });
            return slice.index + 1 == slice.slices ? finish_gradients() : BF_OK;
        }

        // A sum in 16 bits would stall after a few hundred slices.
        void add_to_loss(const torch::Tensor &part) {
            torch::Tensor &total = result_.loss;
            const auto type = c10::promoteTypes(part.scalar_type(), torch::kFloat32);
            total = total.defined() ? total + part.to(type) : part.to(type);
        }

        // This belongs to the last slice, because C takes any failure of an update that is not
        // guarded for a torn one.
        bf_status finish_gradients() {
            const bf_status status = given_.before_update();
            if (status != BF_OK) return status;
            if (given_.max_grad_norm > 0)
                grad_norm_ = gradients_.clip(given_.max_grad_norm);
            else if (given_.check_finite)
                gradients_.check_finite();
            return BF_OK;
        }

        void update() {
            // No slice runs if all weights are 0.
            if (!result_.loss.defined()) gradients_.clear();
            if (std::exchange(tuner_.should_save_weights, false))
                update_.emplace(tuner_.optimizer_, tuner_.update_shelf_);
            tuner_.optimizer_.step();
        }

        void save_state() {
            detail::Devices &devices = tuner_.devices_;
            for (const auto *tensors : {&batch_, &buffers_, &unsaved_parameters_})
                devices.add_those_of(*tensors);
            std::vector<at::Generator> generators = devices.default_generators();
            generators.insert(generators.end(), tuner_.generators_.begin(),
                              tuner_.generators_.end());
            state_.emplace(buffers_, generators, tuner_.state_shelf_);
            tuner_.should_save_state = false;
        }

        // What frees memory comes first. A tracked parameter is in both copies, and the state's is
        // the older.
        bf_status roll_back() {
            result_.loss.reset();
            if (trains_) gradients_.roll_back();
            tuner_.devices_.finish_work();
            if (update_) update_->restore();
            update_.reset();
            if (state_ && !tuner_.should_save_state) state_->restore();
            return given_.roll_back();
        }

        Tuner &tuner_;
        const Job &given_;
        batchfit::Job job_;
        detail::Tensors batch_;
        detail::BatchNorms batch_norms_;
        detail::Tensors buffers_, unsaved_parameters_;
        detail::Gradients gradients_;
        std::optional<detail::SavedState> state_;
        std::optional<detail::SavedUpdate> update_;
        Result result_;
        double grad_norm_ = 0;
        bool trains_ = false;
    };

    static torch::nn::Module &dereference(torch::nn::Module *model) {
        if (!model) throw Error(BF_INVALID_ARGUMENT, "the model is null");
        return *model;
    }

    static Config complete(Config config, const bf_backend &own_backend) {
        detail::require(!config.ranks, "libtorch::Tuner does not sum gradients over ranks");
        detail::require(!config.backend, "libtorch::Tuner takes no back end");
        config.backend = &own_backend;
        config.classify = [given = config.classify](const std::exception &exception) {
            const Failure failure = given ? given(exception) : Failure::other;
            return failure == Failure::other ? classify(exception) : failure;
        };
        return config;
    }

    template <class Function, class... Batch>
    static torch::Tensor call(Function &function, const Slice &slice, const Batch &...batch) {
        static_assert(sizeof...(batch) > 0, "pass the batch's tensors after the function");
        std::tuple parts{detail::cut(batch, slice)...};
        return std::apply(function, parts);
    }

    bool tracks(const torch::Tensor &tensor) const {
        return std::any_of(tracked_.begin(), tracked_.end(),
                           [&](const torch::Tensor &each) { return each.is_same(tensor); });
    }

    torch::nn::Module &model_;
    torch::optim::Optimizer &optimizer_;
    detail::Tensors tracked_;
    std::vector<at::Generator> generators_;
    detail::Devices devices_;
    detail::Shelf state_shelf_{detail::Shelf::Place::beside_original};
    detail::Shelf update_shelf_{detail::Shelf::Place::host};
};

} // namespace batchfit::libtorch

#endif
