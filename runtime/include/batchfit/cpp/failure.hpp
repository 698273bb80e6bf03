// What an exception says about memory.
#ifndef BATCHFIT_CPP_FAILURE_HPP
#define BATCHFIT_CPP_FAILURE_HPP

#include <functional>
#include <new>
#include <system_error>

#include <batchfit/cpp/error.hpp>

namespace batchfit {

// Of an exception and those nested in it, the one that is latest here decides.
enum class Failure {
    other,   // rolled back and thrown again
    suspect, // often a lack of memory in disguise: retried while slices shrink, then thrown again
    too_large,
    out_of_memory,
    device_lost
};

// Knows a library's exceptions. It is asked about those that batchfit does not know itself.
using Classifier = std::function<Failure(const std::exception &)>;

namespace detail {

inline Failure failure_of(bf_status status) {
    if (status == BF_OUT_OF_MEMORY) return Failure::out_of_memory;
    if (status == BF_TOO_LARGE) return Failure::too_large;
    return status == BF_DEVICE_LOST ? Failure::device_lost : Failure::other;
}

inline Failure classify_one(const std::exception &exception, const Classifier &classifier) {
    if (const auto *own = dynamic_cast<const Error *>(&exception)) return failure_of(own->status());
    // A negative length is a mistake, although its exception is a bad_alloc.
    if (dynamic_cast<const std::bad_array_new_length *>(&exception)) return Failure::other;
    if (dynamic_cast<const std::bad_alloc *>(&exception)) return Failure::out_of_memory;
    const auto *system = dynamic_cast<const std::system_error *>(&exception);
    if (system && system->code() == std::errc::not_enough_memory) return Failure::out_of_memory;
    try {
        return classifier ? classifier(exception) : Failure::other;
    } catch (...) {
        return Failure::other;
    }
}

inline Failure classify(std::exception_ptr exception, const Classifier &classifier) noexcept {
    Failure gravest = Failure::other;
    while (exception) {
        try {
            std::rethrow_exception(std::exchange(exception, nullptr));
        } catch (const std::exception &known) {
            const Failure failure = classify_one(known, classifier);
            if (failure > gravest) gravest = failure;
            if (const auto *outer = dynamic_cast<const std::nested_exception *>(&known))
                exception = outer->nested_ptr();
        } catch (...) {
            break;
        }
    }
    return gravest;
}

} // namespace detail
} // namespace batchfit

#endif
