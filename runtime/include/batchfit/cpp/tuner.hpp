// The owner of a tuner. Each method does what the bf_tuner_ function of its name does, and throws
// an Error where that returns a failure. See tuner.h for the rules on threads.
#ifndef BATCHFIT_CPP_TUNER_HPP
#define BATCHFIT_CPP_TUNER_HPP

#include <batchfit/cpp/bridge.hpp>

namespace batchfit {

// Names a cache for remove_cache.
using CacheId = const detail::Bridge::CacheHook *;

// Anything but float and double counts as bytes, so a random engine or a counter will do.
template <class Element> bf_tensor tensor_of(Element *data, size_t count = 1) {
    static_assert(std::is_trivially_copyable_v<Element>,
                  "a rollback copies bytes; restore other objects in job.roll_back");
    if constexpr (std::is_same_v<Element, float>)
        return {data, static_cast<int64_t>(count), BF_FLOAT32};
    else if constexpr (std::is_same_v<Element, double>)
        return {data, static_cast<int64_t>(count), BF_FLOAT64};
    else
        return {data, static_cast<int64_t>(count * sizeof(Element)), BF_BYTES};
}

class Tuner {
  public:
    explicit Tuner(const Config &config = {})
        : bridge_(std::make_unique<detail::Bridge>(config,
                                                   config.pool ? config.pool->share() : nullptr)) {}

    // Calls run_slice(const Slice &) for each slice, and then update(). Returns if the step has
    // committed or was skipped. A callback's exception that is no fault is thrown again after the
    // rollback, unless state may be damaged: then it is the cause of an Error.
    template <class RunSlice, class Update>
    Result step(const Job &job, RunSlice &&run_slice, Update &&update) {
        return bridge().run(bf_step, job, run_slice, update);
    }

    // Evaluates, as bf_map does. Failures are those of `step`.
    template <class RunSlice> Result map(const Job &job, RunSlice &&run_slice) {
        const auto no_update = [] {};
        return bridge().run(bf_map, job, run_slice, no_update);
    }

    // Of the latest step or map, also if it threw.
    const Result &last_result() const {
        return bridge().last_result();
    }

    // The memory must stay where it is until it is unregistered or the tuner destroyed.
    void register_tensor(bf_role role, bf_tensor tensor) {
        detail::check(bf_tuner_register, get(), role, tensor);
    }

    void register_accumulator(bf_tensor gradient, bf_tensor slice_gradient) {
        detail::check(bf_tuner_register_accumulator, get(), gradient, slice_gradient);
    }

    void unregister(const void *data) {
        detail::check(bf_tuner_unregister, get(), data);
    }

    // `reclaim` returns how many bytes it has freed.
    CacheId add_cache(std::function<size_t()> reclaim) {
        if (!reclaim) throw Error(BF_INVALID_ARGUMENT, "the reclaim function is empty");
        return bridge().add_cache(std::move(reclaim));
    }

    void remove_cache(CacheId cache) {
        bridge().remove_cache(cache);
    }

    void set_option(const char *name, const char *value) {
        detail::check(bf_tuner_set_option, get(), name, value);
    }

    int remedy_level(const char *name) const {
        return bf_tuner_remedy_level(get(), name);
    }

    // From a callback: throws the fault that makes the step go on without this remedy.
    [[noreturn]] void fail_remedy(const char *name) {
        if (bf_tuner_fail_remedy(get(), name) != BF_OK)
            throw Error(BF_INVALID_ARGUMENT, "fail_remedy needs a remedy that is in force");
        throw Error(BF_OUT_OF_MEMORY, "a remedy cannot work");
    }

    void reload_policy() {
        detail::check(bf_tuner_reload_policy, get());
    }

    void forget() {
        detail::check(bf_tuner_forget, get());
    }

    // Safe from any thread and from a signal handler.
    void interrupt() noexcept {
        if (bridge_) bf_tuner_interrupt(bridge_->tuner());
    }

    bf_stats stats(const char *name = nullptr) const {
        bf_stats counted = BF_STATS_INIT;
        if (bf_tuner_get_stats(get(), name, &counted) != BF_OK)
            throw Error(BF_INVALID_ARGUMENT, "another thread or process has the tuner");
        return counted;
    }

    // For the C calls. It stays this object's.
    bf_tuner *get() const {
        return bridge().tuner();
    }

  protected:
    void warn(const char *message) const {
        detail::write_log(bridge().config(), BF_LOG_WARNING, message);
    }

  private:
    detail::Bridge &bridge() const {
        if (!bridge_) throw Error(BF_INVALID_ARGUMENT, "the tuner has been moved from");
        return *bridge_;
    }

    std::unique_ptr<detail::Bridge> bridge_;
};

} // namespace batchfit

#endif
