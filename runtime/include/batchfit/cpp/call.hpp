// Carries exceptions around the C frames of one bf_step or bf_map.
//
// Every callback runs inside a catch, and C sees only a status. A fault's exception is kept as the
// cause, in case nothing fits. Any other is kept as the error, and once there is one, each later
// callback that can fail does so without running. That is how a callback with no status of its
// own, such as a cache's, ends the step. When C has returned, `finish` throws what matters most:
// damaged state first, then the error, then the status.
#ifndef BATCHFIT_CPP_CALL_HPP
#define BATCHFIT_CPP_CALL_HPP

#include <batchfit/cpp/config.hpp>
#include <batchfit/cpp/job.hpp>

namespace batchfit::detail {

class Call {
  public:
    explicit Call(const Config &config) : config_(config) {}

    // For work that is retried after a fault. `samples` is 0 unless it is a slice.
    template <class Work> bf_status attempt(Work &&work, int64_t samples = 0) noexcept {
        return error_ || damage_ != BF_OK ? BF_FAILED : attempt_anyway(work, samples);
    }

    // The same, for work that other ranks wait for.
    template <class Work> bf_status attempt_anyway(Work &&work, int64_t samples = 0) noexcept {
        try {
            const bf_status status = status_of(work);
            if (status != BF_OK) note_fault(nullptr, false);
            return status;
        } catch (...) {
            return report(std::current_exception(), samples);
        }
    }

    // For work that must run even after an error, and is never retried.
    template <class Work> bf_status insist(Work &&work) noexcept {
        try {
            return status_of(work);
        } catch (...) {
            note_error(std::current_exception());
            return BF_FAILED;
        }
    }

    // A cache that has no memory to free itself with has freed nothing.
    size_t reclaim(const std::function<size_t()> &cache) noexcept {
        try {
            return cache();
        } catch (...) {
            const Failure failure = classify(std::current_exception(), config_.classify);
            if (failure == Failure::device_lost)
                note_damage(BF_DEVICE_LOST, std::current_exception());
            else if (failure != Failure::out_of_memory)
                note_error(std::current_exception());
            return 0;
        }
    }

    void roll_back(const Job &job) noexcept {
        if (damage_ != BF_OK) return;
        try {
            const bf_status status = job.roll_back();
            if (status != BF_OK) throw Error(status, bf_status_text(status));
        } catch (...) {
            const bool is_lost =
                classify(std::current_exception(), config_.classify) == Failure::device_lost;
            note_damage(is_lost ? BF_DEVICE_LOST : BF_TORN_UPDATE, std::current_exception());
        }
    }

    // Damaged state must not be saved.
    void give_up(const Job &job, const char *message) noexcept {
        if (damage_ != BF_OK) return;
        insist([&] {
            const bf_status status = job.give_up(message);
            if (status != BF_OK) throw Error(status, "job.give_up failed");
        });
    }

    // Returns for a step that has committed or was skipped.
    void finish(Result &result) const {
        if (result.status == BF_TORN_UPDATE || result.status == BF_DEVICE_LOST)
            throw Error(result.status, result.message, error_ ? error_ : fault_);
        if (damage_ != BF_OK) {
            result.status = damage_;
            throw Error(damage_,
                        "recovery from a failed attempt failed too, so do not save this state",
                        damage_cause_);
        }
        if (error_) std::rethrow_exception(error_);
        const bool is_exhausted =
            result.status == BF_GAVE_UP || result.status == BF_STOPPED || result.skipped();
        if (is_exhausted && is_fault_suspected_) std::rethrow_exception(fault_);
        if (result.status != BF_OK && !result.skipped())
            throw Error(result.status, result.message, is_exhausted ? fault_ : nullptr);
    }

  private:
    // The ladder may try a size again before it goes on to a smaller one.
    static constexpr int most_repeated_suspicions = 2;

    bf_status report(const std::exception_ptr &exception, int64_t samples) noexcept {
        const Failure failure = classify(exception, config_.classify);
        const bool is_suspected = failure == Failure::suspect;
        if (failure == Failure::other || (is_suspected && !may_suspect(samples))) {
            note_error(exception);
            return BF_FAILED;
        }
        note_fault(exception, is_suspected);
        if (failure == Failure::device_lost) return BF_DEVICE_LOST;
        return failure == Failure::too_large ? BF_TOO_LARGE : BF_OUT_OF_MEMORY;
    }

    // A mere suspicion is worth smaller slices, but no long wait for memory.
    bool may_suspect(int64_t samples) noexcept {
        if (samples < smallest_suspected_)
            smallest_suspected_ = samples;
        else
            repeated_suspicions_++;
        return samples > 1 && repeated_suspicions_ <= most_repeated_suspicions;
    }

    void note_fault(const std::exception_ptr &exception, bool is_suspected) noexcept {
        fault_ = exception;
        is_fault_suspected_ = is_suspected;
    }

    // Only the first can be thrown, so the others are logged.
    void note_error(const std::exception_ptr &exception) noexcept {
        if (error_)
            write_log(config_, BF_LOG_WARNING,
                      Error(BF_FAILED, "another callback failed too", exception).what());
        else
            error_ = exception;
    }

    void note_damage(bf_status status, const std::exception_ptr &exception) noexcept {
        damage_ = status;
        damage_cause_ = exception;
    }

    const Config &config_;
    std::exception_ptr fault_, error_, damage_cause_;
    bf_status damage_ = BF_OK;
    bool is_fault_suspected_ = false;
    int64_t smallest_suspected_ = INT64_MAX;
    int repeated_suspicions_ = 0;
};

} // namespace batchfit::detail

#endif
