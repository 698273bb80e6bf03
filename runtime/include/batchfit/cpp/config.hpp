// What a tuner is made from. Fields mean what those of the same name do in the C headers.
#ifndef BATCHFIT_CPP_CONFIG_HPP
#define BATCHFIT_CPP_CONFIG_HPP

#include <optional>
#include <string>
#include <vector>

#include <batchfit/cpp/callback.hpp>
#include <batchfit/cpp/failure.hpp>
#include <batchfit/cpp/pool.hpp>
#include <batchfit/tuner.h>

namespace batchfit {

struct Remedy {
    std::string name;
    double cost = 0;
    int levels = 1;
    unsigned flags = BF_HELPS_SLICES;
    std::string unit;
    Callback<int> apply; // (level)
};

struct Ranks {
    int rank = 0;
    int count = 1;
    Callback<const void *, void *, size_t> gather; // (own, all, bytes)
    Callback<const bf_tensor *, size_t> sum;       // (gradients, count)
};

struct Config {
    std::string policy;               // empty for "default"
    std::vector<std::string> options; // "name=value"
    const Pool *pool = nullptr;
    const bf_backend *backend = nullptr; // its functions are C's, and must not throw
    // If it throws, the line goes to standard error and the step goes on: it may have committed.
    std::function<void(bf_log_level, const char *)> log;
    std::optional<Ranks> ranks;
    std::vector<Remedy> remedies;
    Classifier classify;
};

namespace detail {

inline const char *text_or_null(const std::string &text) {
    return text.empty() ? nullptr : text.c_str();
}

inline void write_log(const Config &config, bf_log_level level, const char *message) noexcept {
    try {
        if (config.log) return config.log(level, message);
    } catch (...) {
        // The line is not lost: it is written below.
    }
    std::fprintf(stderr, "batchfit: %s\n", message);
}

} // namespace detail
} // namespace batchfit

#endif
