#include <algorithm>
#include <cmath>
#include <fstream>
#include <random>
#include <stdexcept>

#include "testing.hpp"

namespace {

using batchfit::Block;
using batchfit::Config;
using batchfit::Error;
using batchfit::Failure;
using batchfit::Job;
using batchfit::Pool;
using batchfit::Result;
using batchfit::Slice;
using batchfit::tensor_of;
using batchfit::Tuner;

static_assert(!std::is_copy_constructible_v<Tuner> && std::is_nothrow_move_assignable_v<Tuner>);
static_assert(!std::is_copy_constructible_v<Pool> && std::is_nothrow_move_assignable_v<Pool>);
static_assert(!std::is_copy_constructible_v<Block> && std::is_nothrow_move_assignable_v<Block>);

// Sample i has the gradient i, so a step on 8 samples adds 3.5 to the weight.
struct Model {
    explicit Model(const Config &config = quiet_config(), bool guards_update = true)
        : tuner(config) {
        tuner.register_tensor(BF_GRADIENT, tensor_of(&gradient));
        tuner.register_tensor(BF_HOST_STATE, tensor_of(&samples_seen));
        if (guards_update) tuner.register_tensor(BF_PARAMETER, tensor_of(&weight));
    }

    // Each hook runs when the damage is done.
    Result step() {
        const auto run_slice = [&](const Slice &slice) {
            gradient += slice.weight * static_cast<double>(2 * slice.first + slice.count - 1) / 2;
            samples_seen += slice.count;
            return after_slice(slice);
        };
        return tuner.step(job, run_slice, [&] {
            weight += gradient;
            return after_update();
        });
    }

    void fit_only(int64_t samples) {
        after_slice = [=](const Slice &slice) {
            if (slice.count > samples) throw std::bad_alloc();
        };
    }

    void assert_steps(int64_t steps) const {
        assert_true(weight == 3.5 * static_cast<double>(steps));
        assert_int_equal(samples_seen, 8 * steps);
    }

    void assert_untouched_and_usable() {
        assert_steps(0);
        job = Job(8);
        after_slice = {};
        after_update = {};
        step();
        assert_steps(1);
    }

    double gradient = 0, weight = 0;
    int64_t samples_seen = 0;
    Tuner tuner;
    Job job{8};
    batchfit::Callback<Slice> after_slice;
    batchfit::Callback<> after_update;
};

Config with_classifier(Failure failure) {
    Config config = quiet_config();
    config.classify = [=](const std::exception &) { return failure; };
    return config;
}

TEST(each_form_of_a_fault_is_retried_in_slices) {
    const batchfit::Callback<> faults[] = {
        [] { throw std::bad_alloc(); },
        [] { throw std::system_error(std::make_error_code(std::errc::not_enough_memory)); },
        [] { throw Error(BF_TOO_LARGE, "an index would overflow"); },
        [] { return BF_OUT_OF_MEMORY; },
        [] {
            try {
                throw std::bad_alloc();
            } catch (...) {
                std::throw_with_nested(std::runtime_error("in layer 3"));
            }
        }};
    for (const auto &fault : faults) {
        Model model;
        model.after_slice = [&](const Slice &slice) { return slice.count > 2 ? fault() : BF_OK; };
        assert_int_equal(model.step().slices, 4);
        model.assert_steps(1);
        assert_int_equal(model.tuner.stats().faults_recovered, 2);
    }
}

TEST(another_exception_comes_back_unchanged_after_the_rollback) {
    Model model;
    model.after_slice = [](const Slice &) { throw Mistake{7}; };
    assert_int_equal(thrown_by<Mistake>([&] { model.step(); }).code, 7);
    assert_int_equal(model.tuner.last_result().attempts, 1);
    model.after_slice = [](const Slice &) { throw std::bad_array_new_length(); };
    thrown_by<std::bad_array_new_length>([&] { model.step(); });
    // An inner tuner's skip must not pass for this one's.
    model.after_slice = [](const Slice &) { throw Error(BF_SKIPPED, "from elsewhere"); };
    assert_error(BF_SKIPPED, "from elsewhere", [&] { model.step(); });
    model.after_slice = {};
    model.after_update = [] { throw Mistake{8}; };
    assert_int_equal(thrown_by<Mistake>([&] { model.step(); }).code, 8);
    model.assert_untouched_and_usable();
}

TEST(any_returned_status_becomes_an_error) {
    Model model;
    for (const bf_status status : {BF_FAILED, static_cast<bf_status>(15)}) {
        model.after_slice = [=](const Slice &) { return status; };
        assert_error(status, "step", [&] { model.step(); });
    }
    model.tuner.interrupt();
    assert_error(BF_INTERRUPTED, "interrupted", [&] { model.step(); });
    model.assert_untouched_and_usable();
}

TEST(a_torn_update_is_not_hidden_behind_its_exception) {
    Model model(quiet_config(), false);
    model.after_update = [] { throw std::out_of_range("no such layer"); };
    const Error error = assert_error(BF_TORN_UPDATE, "no such layer", [&] { model.step(); });
    cause_of<std::out_of_range>(error);
    model.after_update = [] { throw std::bad_alloc(); };
    cause_of<std::bad_alloc>(assert_error(BF_TORN_UPDATE, "update", [&] { model.step(); }));
}

TEST(a_lost_device_is_not_retried) {
    Model model(with_classifier(Failure::device_lost));
    model.after_slice = [](const Slice &) { throw std::runtime_error("illegal address"); };
    assert_error(BF_DEVICE_LOST, "illegal address", [&] { model.step(); });
    assert_int_equal(model.tuner.last_result().attempts, 1);
}

TEST(a_suspect_gets_smaller_slices_but_no_skip_and_no_endless_wait) {
    for (const char *option : {"on_exhausted=skip", "max_wait_seconds=1000"}) {
        Config config = with_classifier(Failure::suspect);
        config.options.insert(config.options.end(), {option, "min_slice=2"});
        Model model(config);
        int64_t most = 0;
        model.after_slice = [&](const Slice &slice) {
            if (slice.count > most) throw std::runtime_error("no engine");
        };
        thrown_by<std::runtime_error>([&] { model.step(); });
        assert_true(model.tuner.last_result().waited_seconds < 1);
        model.tuner.forget();
        most = 2;
        assert_int_equal(model.step().slices, 4);
        model.assert_steps(1);
    }
}

TEST(a_policys_stop_is_an_error_unless_it_would_hide_a_suspect) {
    const char *path = "cpp_policy.lua";
    std::ofstream(path) << "return {}";
    Config config = with_classifier(Failure::suspect);
    config.policy = path;
    Model model(config);
    std::ofstream(path) << "return { on_oom = function() return 'stop' end }";
    model.tuner.reload_policy();
    std::remove(path);
    model.fit_only(4);
    assert_int_equal(thrown_by<Error>([&] { model.step(); }).status(), BF_STOPPED);
    model.after_slice = [](const Slice &) { throw std::domain_error("no engine"); };
    thrown_by<std::domain_error>([&] { model.step(); });
    model.assert_untouched_and_usable();
}

TEST(a_classifier_that_throws_leaves_the_exception_alone) {
    Config config = quiet_config();
    config.classify = [](const std::exception &) -> Failure { throw Mistake(); };
    Model model(config);
    model.after_slice = [](const Slice &) { throw std::domain_error("mine"); };
    thrown_by<std::domain_error>([&] { model.step(); });
    model.assert_untouched_and_usable();
}

TEST(giving_up_is_an_error_and_a_skip_is_a_result) {
    Model model;
    std::string told;
    model.job.give_up = [&](const char *message) { told = message; };
    model.fit_only(0);
    cause_of<std::bad_alloc>(assert_error(BF_GAVE_UP, "bad", [&] { model.step(); }));
    assert_false(told.empty());
    model.tuner.set_option("on_exhausted", "skip");
    assert_true(model.step().skipped());
    model.assert_untouched_and_usable();
}

TEST(a_failed_checkpoint_is_thrown_or_else_logged) {
    std::string log;
    Config config = quiet_config();
    config.log = [&](bf_log_level, const char *line) { log += line; };
    Model model(config);
    model.job.give_up = [](const char *) { throw std::runtime_error("the disk is full"); };
    model.after_slice = [](const Slice &slice) {
        if (slice.attempt == 1) throw std::bad_alloc();
        throw Mistake();
    };
    thrown_by<Mistake>([&] { model.step(); });
    assert_true(log.find("the disk is full") != std::string::npos);
    model.fit_only(0);
    thrown_by<std::runtime_error>([&] { model.step(); });
    model.assert_untouched_and_usable();
}

TEST(nothing_is_updated_or_saved_after_a_failed_rollback) {
    const batchfit::Callback<> failures[] = {[] { throw Mistake(); }, [] { return BF_FAILED; },
                                             [] { throw std::bad_alloc(); }};
    for (const auto &failure : failures) {
        Model model;
        model.fit_only(4);
        bool saved = false;
        model.job.give_up = [&](const char *) { saved = true; };
        model.job.roll_back = failure;
        assert_error(BF_TORN_UPDATE, "do not save", [&] { model.step(); });
        assert_false(saved);
        model.job.roll_back = [] { return BF_DEVICE_LOST; };
        model.fit_only(0);
        assert_error(BF_DEVICE_LOST, "do not save", [&] { model.step(); });
        model.assert_untouched_and_usable();
    }
}

TEST(a_cache_makes_room_and_its_exception_ends_the_step) {
    Model model;
    model.fit_only(4);
    const auto broken = model.tuner.add_cache([]() -> size_t { throw Mistake{3}; });
    assert_int_equal(thrown_by<Mistake>([&] { model.step(); }).code, 3);
    model.assert_steps(0);
    model.tuner.remove_cache(broken);
    assert_error(BF_INVALID_ARGUMENT, "not added", [&] { model.tuner.remove_cache(nullptr); });

    bool is_full = true;
    model.tuner.forget();
    model.tuner.add_cache([]() -> size_t { throw std::bad_alloc(); });
    model.tuner.add_cache([&]() -> size_t { return std::exchange(is_full, false); });
    model.after_slice = [&](const Slice &) { return is_full ? BF_OUT_OF_MEMORY : BF_OK; };
    assert_int_equal(model.step().slices, 1);
    model.assert_steps(1);
}

TEST(a_log_that_throws_does_not_stop_the_step) {
    int lines = 0;
    Config config = quiet_config();
    config.log = [&](bf_log_level, const char *) { throw Mistake{++lines}; };
    Model model(config);
    model.fit_only(4);
    model.step();
    model.assert_steps(1);
    assert_true(lines > 0);
}

TEST(a_remedy_is_applied_and_may_throw_or_withdraw) {
    batchfit::Callback<int> apply = [](int) { throw Mistake{4}; };
    Config config = quiet_config();
    config.remedies = {
        {"offload", 0.1, 1, BF_HELPS_SLICES, "", [&](int level) { return apply(level); }},
        {"recompute", 0.3, 1, BF_HELPS_SLICES, "blocks", {}}};
    Model model(config);
    model.after_slice = [&](const Slice &) {
        if (model.tuner.remedy_level("recompute") == 0) throw std::bad_alloc();
    };
    assert_int_equal(thrown_by<Mistake>([&] { model.step(); }).code, 4);
    apply = [&](int) { model.tuner.fail_remedy("offload"); };
    const Result result = model.step();
    assert_string_equal(result.remedies, "recompute");
    model.assert_steps(1);
    assert_error(BF_INVALID_ARGUMENT, "in force", [&] { model.tuner.fail_remedy("offload"); });
}

// The other rank is a twin of this one.
struct Twins {
    Config config() {
        Config made = quiet_config();
        const auto gather = [this](const void *own, void *all, size_t bytes) {
            if (++gathers == failing_gather) throw Mistake{5};
            for (size_t rank = 0; rank < 2; rank++)
                std::memcpy(static_cast<char *>(all) + rank * bytes, own, bytes);
        };
        const auto sum = [this](const bf_tensor *gradients, size_t) {
            *static_cast<double *>(gradients[0].data) *= 2;
            if (std::exchange(sum_fails, false)) throw Mistake{6};
        };
        made.ranks = batchfit::Ranks{0, 2, gather, sum};
        return made;
    }

    int gathers = 0, failing_gather = 0;
    bool sum_fails = false;
};

TEST(exceptions_of_the_ranks_callbacks_come_back) {
    for (int nth = 1; nth <= 3; nth++) {
        Twins twins;
        twins.failing_gather = nth;
        Model model(twins.config());
        assert_int_equal(thrown_by<Mistake>([&] { model.step(); }).code, 5);
        model.assert_steps(0);
    }
    Twins twins;
    twins.sum_fails = true;
    Model model(twins.config());
    assert_int_equal(thrown_by<Mistake>([&] { model.step(); }).code, 6);
    model.assert_untouched_and_usable();
}

TEST(a_refused_job_still_votes) {
    Twins twins;
    Model model(twins.config());
    model.job.weights = {1, 2};
    assert_error(BF_INVALID_ARGUMENT, "job.weights", [&] { model.step(); });
    assert_int_equal(twins.gathers, 1);
    model.job.weights.clear();
    model.job.sizes = {1};
    assert_error(BF_INVALID_ARGUMENT, "job.sizes", [&] { model.step(); });
}

TEST(the_fields_of_a_job_reach_the_tuner) {
    Model model(quiet_config({"max_slice=1"}));
    model.job.name = "critic";
    model.job.weights = {0, 0, 0, 2, 0, 0, 0, 1};
    model.job.reduction = BF_SUM;
    model.job.max_grad_norm = 1;
    model.job.coupling = BF_SAMPLES_INDEPENDENT;
    const Result result = model.step();
    assert_true(result.grad_norm == 13 && result.exact == BF_EXACT && result.slices == 8);
    assert_int_equal(model.tuner.stats("critic").steps, 1);

    model.job = Job(8);
    model.job.check_finite = true;
    model.after_slice = [&](const Slice &) { model.gradient = HUGE_VAL; };
    assert_error(BF_FAILED, "infinite", [&] { model.step(); });
    model.job.sizes.assign(8, -1);
    assert_error(BF_INVALID_ARGUMENT, "job.sizes", [&] { model.step(); });
    model.job.size = -1;
    assert_error(BF_INVALID_ARGUMENT, "job.size ", [&] { model.step(); });
}

TEST(registered_tensors_are_summed_restored_and_let_go) {
    Tuner tuner(quiet_config());
    float sum = 0, part = 0;
    std::mt19937 engine, plain_engine;
    tuner.register_accumulator(tensor_of(&sum), tensor_of(&part));
    tuner.register_tensor(BF_HOST_STATE, tensor_of(&engine));
    const auto run_slice = [&](const Slice &slice) {
        engine.discard(static_cast<unsigned>(slice.count));
        part = static_cast<float>(slice.first);
        return slice.count > 2 ? BF_TOO_LARGE : BF_OK;
    };
    tuner.step(4, run_slice, [] {});
    plain_engine.discard(4);
    assert_true(sum == 1 && engine == plain_engine);
    tuner.unregister(&sum);
    assert_error(BF_INVALID_ARGUMENT, "no registered", [&] { tuner.unregister(&sum); });
}

TEST(map_keeps_the_slices_before_an_exception) {
    Tuner tuner(quiet_config());
    std::vector<int> visits(8);
    const auto run_slice = [&](const Slice &slice) {
        if (slice.count > 2) throw std::bad_alloc();
        if (slice.first == 6) throw Mistake();
        std::for_each_n(visits.begin() + slice.first, slice.count, [](int &each) { each++; });
    };
    thrown_by<Mistake>([&] { tuner.map(8, run_slice); });
    assert_int_equal(tuner.last_result().samples_done, 6);
    assert_true(visits == std::vector<int>({1, 1, 1, 1, 1, 1, 0, 0}));
}

TEST(a_block_is_released_by_its_owner_alone) {
    Pool pool(1000);
    Config config = quiet_config();
    config.pool = &pool;
    Model model(config);
    Block workspace;
    model.after_slice = [&](const Slice &slice) {
        if (!workspace.data()) workspace = pool.take(100);
        const Block first = pool.take(100);
        const Block second = pool.take(static_cast<size_t>(slice.count) * 300);
        assert_ptr_not_equal(first.data(), workspace.data());
    };
    assert_int_equal(model.step().slice, 2);
    assert_int_equal(pool.stats().used_bytes, 100);
    workspace = Block();
    assert_true(pool.trim() >= 100 && pool.stats().used_bytes == 0);
    assert_error(BF_OUT_OF_MEMORY, "1001 bytes", [&] { return pool.take(1001); });
}

TEST(owners_may_move_and_go_in_any_order) {
    Block block;
    std::vector<Tuner> tuners;
    int reclaims = 0;
    {
        Pool pool;
        Config config = quiet_config();
        config.pool = &pool;
        tuners.emplace_back(config).add_cache([&] { return static_cast<size_t>(0 * reclaims++); });
        block = pool.take(sizeof(int));
    }
    Tuner moved = std::move(tuners[0]);
    const auto run_slice = [&](const Slice &slice) {
        *block.data<int>() = 1;
        return slice.count > 1 ? BF_OUT_OF_MEMORY : BF_OK;
    };
    assert_int_equal(moved.map(2, run_slice).slices, 2);
    assert_true(reclaims > 0);
    assert_error(BF_INVALID_ARGUMENT, "moved from", [&] { tuners[0].map(2, run_slice); });
}

TEST(bad_calls_are_refused_with_their_cause) {
    assert_error(BF_INVALID_ARGUMENT, "max_slize", [] { Tuner{quiet_config({"max_slize=3"})}; });
    Config config = quiet_config();
    config.ranks.emplace();
    assert_error(BF_INVALID_ARGUMENT, "gather", [&] { Tuner{config}; });
    Model model;
    model.after_slice = [&](const Slice &) { model.step(); };
    assert_error(BF_INVALID_ARGUMENT, "re-entrant", [&] { model.step(); });
    model.assert_untouched_and_usable();
}

} // namespace

int main() {
    const CMUnitTest tests[] = {
        cmocka_unit_test(each_form_of_a_fault_is_retried_in_slices),
        cmocka_unit_test(another_exception_comes_back_unchanged_after_the_rollback),
        cmocka_unit_test(any_returned_status_becomes_an_error),
        cmocka_unit_test(a_torn_update_is_not_hidden_behind_its_exception),
        cmocka_unit_test(a_lost_device_is_not_retried),
        cmocka_unit_test(a_suspect_gets_smaller_slices_but_no_skip_and_no_endless_wait),
        cmocka_unit_test(a_policys_stop_is_an_error_unless_it_would_hide_a_suspect),
        cmocka_unit_test(a_classifier_that_throws_leaves_the_exception_alone),
        cmocka_unit_test(giving_up_is_an_error_and_a_skip_is_a_result),
        cmocka_unit_test(a_failed_checkpoint_is_thrown_or_else_logged),
        cmocka_unit_test(nothing_is_updated_or_saved_after_a_failed_rollback),
        cmocka_unit_test(a_cache_makes_room_and_its_exception_ends_the_step),
        cmocka_unit_test(a_log_that_throws_does_not_stop_the_step),
        cmocka_unit_test(a_remedy_is_applied_and_may_throw_or_withdraw),
        cmocka_unit_test(exceptions_of_the_ranks_callbacks_come_back),
        cmocka_unit_test(a_refused_job_still_votes),
        cmocka_unit_test(the_fields_of_a_job_reach_the_tuner),
        cmocka_unit_test(registered_tensors_are_summed_restored_and_let_go),
        cmocka_unit_test(map_keeps_the_slices_before_an_exception),
        cmocka_unit_test(a_block_is_released_by_its_owner_alone),
        cmocka_unit_test(owners_may_move_and_go_in_any_order),
        cmocka_unit_test(bad_calls_are_refused_with_their_cause),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
