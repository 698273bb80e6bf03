// What a step takes and gives. Fields mean what those of the same name do in step.h.
#ifndef BATCHFIT_CPP_JOB_HPP
#define BATCHFIT_CPP_JOB_HPP

#include <string>
#include <vector>

#include <batchfit/cpp/callback.hpp>
#include <batchfit/step.h>

namespace batchfit {

using Slice = bf_slice;

struct Job {
    // Not explicit, so that a number of samples will do for a job.
    Job(int64_t sample_count = 0) : samples(sample_count) {}

    int64_t samples;
    int64_t size = 0;
    int64_t min_slice = 0;
    std::vector<int64_t> sizes;  // empty, or one a sample
    std::vector<double> weights; // the same
    std::string name;
    bf_reduction reduction = BF_MEAN;
    bf_coupling coupling = BF_SAMPLES_UNCHECKED;
    bool check_finite = false;
    double max_grad_norm = 0;
    // If it fails, state is in doubt, and the step ends with BF_TORN_UPDATE.
    Callback<> roll_back;
    Callback<const char *> give_up; // (message)
};

struct Result : bf_result {
    Result() : bf_result BF_RESULT_INIT {}

    bool skipped() const noexcept {
        return status == BF_SKIPPED;
    }

    bf_status status = BF_OK;
};

} // namespace batchfit

#endif
