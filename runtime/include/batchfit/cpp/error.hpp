// The exception that stands for a failing status.
#ifndef BATCHFIT_CPP_ERROR_HPP
#define BATCHFIT_CPP_ERROR_HPP

#include <cstdio>
#include <cstring>
#include <exception>
#include <utility>

#include <batchfit/status.h>

namespace batchfit {

namespace detail {

// Later lines often hold a backtrace.
inline void append_first_line(char *target, size_t capacity, const std::exception_ptr &exception) {
    const auto append = [&](const char *text) {
        const size_t used = std::strlen(target);
        const int length = static_cast<int>(std::strcspn(text, "\n"));
        std::snprintf(target + used, capacity - used, " [%.*s]", length, text);
    };
    try {
        std::rethrow_exception(exception);
    } catch (const std::exception &known) {
        append(known.what());
    } catch (...) {
        append("an exception that is no std::exception");
    }
}

} // namespace detail

// It allocates nothing, so a lack of memory cannot take the place of the news that it carries.
// A callback may throw one with BF_OUT_OF_MEMORY, BF_TOO_LARGE or BF_DEVICE_LOST.
class Error : public std::exception {
  public:
    Error(bf_status status, const char *message, std::exception_ptr cause = nullptr) noexcept
        : status_(status) {
        cause_ = std::move(cause);
        std::snprintf(message_, sizeof message_, "%s", message);
        if (cause_) detail::append_first_line(message_, sizeof message_, cause_);
    }

    const char *what() const noexcept override {
        return message_;
    }

    bf_status status() const noexcept {
        return status_;
    }

    // The callback's exception that led to this one, or null.
    const std::exception_ptr &cause() const noexcept {
        return cause_;
    }

  private:
    bf_status status_;
    std::exception_ptr cause_;
    char message_[2 * BF_MESSAGE_BYTES];
};

namespace detail {

// Calls a C function whose last parameter is a bf_error, and throws if it fails.
template <class Function, class... Arguments>
void check(Function function, Arguments... arguments) {
    bf_error error = BF_ERROR_INIT;
    const bf_status status = function(arguments..., &error);
    if (status != BF_OK) throw Error(status, error.message);
}

} // namespace detail
} // namespace batchfit

#endif
