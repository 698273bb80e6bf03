// cmocka for C++. Include it last: its macros `fail` and `skip` would change other headers.
#ifndef TESTS_CPP_TESTING_HPP
#define TESTS_CPP_TESTING_HPP

#include <csetjmp>
#include <cstdarg>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include <batchfit/batchfit.hpp>

extern "C" {
#include <cmocka.h>
}

#define TEST(name) void name(void **)

// A mistake of the program's, which no retry cures.
struct Mistake {
    int code = 0;
};

template <class Exception, class Work> Exception thrown_by(Work work) {
    try {
        work();
    } catch (const Exception &exception) {
        return exception;
    }
    fail_msg("%s", "nothing was thrown");
    std::abort();
}

template <class Work> batchfit::Error assert_error(bf_status status, const char *part, Work work) {
    auto error = thrown_by<batchfit::Error>(work);
    if (!std::strstr(error.what(), part)) fail_msg("'%s' is not in: %s", part, error.what());
    assert_int_equal(error.status(), status);
    return error;
}

template <class Exception> Exception cause_of(const batchfit::Error &error) {
    assert_true(error.cause() != nullptr);
    return thrown_by<Exception>([&] { std::rethrow_exception(error.cause()); });
}

inline batchfit::Config quiet_config(std::vector<std::string> options = {}) {
    batchfit::Config config;
    config.options = std::move(options);
    config.options.emplace_back("max_wait_seconds=0");
    config.log = [](bf_log_level, const char *) {};
    return config;
}

#endif
