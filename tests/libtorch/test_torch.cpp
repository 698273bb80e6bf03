// Without an argument, runs the tests. Two arguments serve tests/python/test_libtorch.py:
// `classify` names the failure for each message on standard input, and `status` prints the memory
// that a program with LibTorch holds before it trains.
#include <fstream>
#include <iostream>

#include <ATen/CPUGeneratorImpl.h>
#include <batchfit/torch.hpp>
#include <c10/util/tempfile.h>
#include <torch/torch.h>

#include "../python/capped_allocator.cpp" // NOLINT(bugprone-suspicious-include)

#include "../cpp/testing.hpp"

namespace {

namespace nn = torch::nn;
namespace optim = torch::optim;
using batchfit::libtorch::Job;
using batchfit::libtorch::Result;
using batchfit::libtorch::Tuner;
using torch::Tensor;
using Tensors = std::vector<Tensor>;
// One type for all losses, so that the tuner's templates are compiled once.
using Loss = std::function<Tensor(const Tensor &, const Tensor &)>;

constexpr int64_t SAMPLES = 12;

enum class Method { sgd, adam, adamw, rmsprop, adagrad };

std::unique_ptr<optim::Optimizer> make_optimizer(Method method, const Tensors &all) {
    switch (method) {
    case Method::sgd:
        return std::make_unique<optim::SGD>(all, optim::SGDOptions(.1).momentum(.9).nesterov(true));
    case Method::adam:
        return std::make_unique<optim::Adam>(all, optim::AdamOptions().amsgrad(true));
    case Method::adamw:
        return std::make_unique<optim::AdamW>(all, optim::AdamWOptions().amsgrad(true));
    case Method::rmsprop:
        return std::make_unique<optim::RMSprop>(
            all, optim::RMSpropOptions().momentum(.9).centered(true));
    default: return std::make_unique<optim::Adagrad>(all, optim::AdagradOptions().lr_decay(.1));
    }
}

// Two that are made alike start alike. The optimizer also holds `scale`, which the model does not.
struct Training {
    explicit Training(bool is_noisy = false, Method method = Method::sgd,
                      std::vector<std::string> options = {}) {
        torch::manual_seed(0);
        model->push_back(nn::Linear(4, 6));
        if (is_noisy) model->push_back(norm);
        if (is_noisy) model->push_back(nn::Dropout(0.25));
        model->push_back(nn::Tanh());
        model->push_back(nn::Linear(6, 1));
        model->to(torch::kFloat64, false);
        norm->num_batches_tracked.set_data(torch::zeros({}, torch::kInt64));
        inputs = torch::randn({SAMPLES, 4}, torch::kFloat64);
        targets = torch::randn({SAMPLES, 1}, torch::kFloat64);
        optimizer = make_optimizer(method, parameters());
        tuner.emplace(model, *optimizer, quiet_config(std::move(options)));
    }

    Tensors parameters() const {
        Tensors all = model->parameters();
        all.push_back(scale);
        return all;
    }

    Tensor errors(const Tensor &x, const Tensor &y) {
        return (model->forward(x) * scale - y).square().squeeze(1);
    }

    Result step() {
        return tuner->step(job, loss, inputs, targets);
    }

    // The ordinary loop, which for several slices accumulates by hand.
    Tensor plain_step(int64_t slices = 1) {
        optimizer->zero_grad();
        if (slices > 1) norm->options.momentum(1 - std::pow(1 - 0.1, 1.0 / double(slices)));
        const Tensors xs = inputs.chunk(slices), ys = targets.chunk(slices);
        Tensor value;
        for (size_t i = 0; i < xs.size(); i++) {
            value = loss(xs[i], ys[i]);
            (slices == 1 ? value : value / slices).backward();
        }
        norm->num_batches_tracked -= slices - 1;
        norm->options.momentum(0.1);
        if (job.max_grad_norm > 0)
            grad_norm = nn::utils::clip_grad_norm_(parameters(), job.max_grad_norm);
        optimizer->step();
        return value;
    }

    // The last is a draw, which stands for the generator.
    Tensors state() const {
        Tensors all;
        for (const Tensors &group : {parameters(), model->buffers()})
            for (const Tensor &tensor : group) all.push_back(tensor.detach().clone());
        all.push_back(torch::rand({4}));
        return all;
    }

    nn::Sequential model;
    nn::BatchNorm1d norm{6};
    Tensor scale = torch::ones({}, torch::kFloat64).requires_grad_();
    Tensor inputs, targets;
    std::unique_ptr<optim::Optimizer> optimizer;
    std::optional<Tuner> tuner;
    Job job;
    Loss loss = [this](const Tensor &x, const Tensor &y) { return errors(x, y).mean(); };
    double grad_norm = 0;
};

void assert_close(const Tensors &actual, const Tensors &expected, double tolerance = 1e-12) {
    assert_int_equal(actual.size(), expected.size());
    for (size_t i = 0; i < actual.size(); i++)
        if (actual[i].sizes() != expected[i].sizes() ||
            !torch::allclose(actual[i], expected[i], 0, tolerance))
            fail_msg("tensor %zu differs", i);
}

// It fails late, so that there is something to undo.
Loss fitting_only(int64_t samples, const Loss &loss) {
    return [=](const Tensor &x, const Tensor &y) {
        Tensor value = loss(x, y);
        if (x.size(0) <= samples) return value;
        value.backward({}, true);
        return torch::empty({INT64_C(1) << 58});
    };
}

TEST(without_a_fault_the_bits_are_the_plain_loops) {
    const auto train = [](bool is_plain) {
        Training run(true, Method::adam);
        run.job.max_grad_norm = 0.1;
        Tensors seen;
        for (int step = 0; step < 3; step++) {
            if (is_plain) {
                seen.push_back(run.plain_step());
            } else {
                const Result result = run.step();
                assert_int_equal(result.exact, BF_EXACT);
                seen.push_back(result.loss);
                run.grad_norm = result.grad_norm;
            }
            seen.push_back(torch::scalar_tensor(run.grad_norm, torch::kFloat64));
        }
        for (const Tensor &tensor : run.state()) seen.push_back(tensor);
        return seen;
    };
    assert_close(train(false), train(true), 0);
}

// The step after the fault shows whether the optimizer's state is right too. False once `nth` is
// past the step's last allocation.
bool check_failure(Method method, int steps_before, int64_t slices, int64_t nth) {
    const std::string most = "max_slice=" + std::to_string(SAMPLES / slices);
    Training run(true, method, {most, "exact=off"});
    run.job.max_grad_norm = 0.1;
    for (int step = 0; step < steps_before; step++) run.plain_step();
    const int64_t refusals = figures.refusals;
    figures.fails_at = figures.allocations + nth;
    const Result result = run.step();
    figures.fails_at = 0;
    run.plain_step();
    const Tensors actual = run.state();
    assert_int_equal(result.attempts, 1 + figures.refusals - refusals);

    Training plain(true, method);
    plain.job.max_grad_norm = 0.1;
    for (int step = 0; step < steps_before; step++) plain.plain_step();
    plain.plain_step(result.slices);
    plain.plain_step();
    assert_close(actual, plain.state(), 0);
    return result.attempts > 1;
}

TEST(no_failed_allocation_leaves_a_trace) {
    const auto sweep = [](Method method, int steps_before, int64_t slices) {
        int64_t nth = 1;
        while (check_failure(method, steps_before, slices, nth)) nth++;
        assert_true(nth > 50);
    };
    sweep(Method::adam, 0, 1);
    sweep(Method::sgd, 0, 2);
    for (Method method :
         {Method::sgd, Method::adam, Method::adamw, Method::rmsprop, Method::adagrad})
        sweep(method, 1, 1);
}

TEST(a_failed_attempt_holds_no_memory_in_the_next) {
    for (int64_t nth = 1, attempts = 2; attempts > 1; nth++) {
        Training run(false, Method::sgd, {"min_slice=12", "max_wait_seconds=0"});
        // The copies for a rollback have their final sizes after two steps.
        run.step();
        run.step();
        run.optimizer->zero_grad();
        std::vector<int64_t> live_bytes;
        run.tuner->add_cache([] { return size_t{1}; });
        run.loss = [&](const Tensor &x, const Tensor &y) {
            live_bytes.push_back(figures.live_bytes);
            const Tensor errors = run.errors(x, y);
            return (errors.exp() + errors.sin()).mean();
        };
        figures.fails_at = figures.allocations + nth;
        attempts = run.step().attempts;
        figures.fails_at = 0;
        assert_int_equal(live_bytes.back(), live_bytes.front());
    }
}

TEST(storage_may_be_freed_and_replaced_between_steps) {
    const auto train = [](bool is_plain) {
        Training run;
        if (!is_plain) run.loss = fitting_only(5, run.loss);
        for (int step = 0; step < 3; step++) {
            if (is_plain)
                run.plain_step();
            else
                assert_int_equal(run.step().exact, BF_UNCHECKED);
            run.optimizer->zero_grad();
            for (Tensor &parameter : run.parameters()) parameter.set_data(parameter.data().clone());
            run.tuner->forget();
        }
        return run.state();
    };
    assert_close(train(false), train(true));
}

TEST(sums_and_weighted_means_give_the_whole_batchs_step) {
    for (const bf_reduction reduction : {BF_MEAN, BF_SUM}) {
        Training plain;
        const Tensor weights = torch::arange(SAMPLES, torch::kFloat64).sub(4).relu();
        plain.loss = [&](const Tensor &x, const Tensor &y) {
            return plain.errors(x, y).dot(weights) / (reduction == BF_MEAN ? 28 : 1);
        };
        const Tensor expected_loss = plain.plain_step();
        const Tensors expected = plain.state();

        Training run(false, Method::sgd, {"max_slice=5"});
        Tuner &tuner = *run.tuner;
        const auto loss_of = [&](const Tensor &x, const Tensor &y, const Tensor &w) {
            const Tensor sum = run.errors(x, y).dot(w);
            return reduction == BF_MEAN ? sum / w.sum() : sum;
        };
        const Tensor inputs = run.inputs, targets = run.targets;
        const double *first_weight = weights.data_ptr<double>();
        batchfit::libtorch::Job job;
        job.weights.assign(first_weight, first_weight + weights.numel());
        job.coupling = BF_SAMPLES_INDEPENDENT;
        job.reduction = reduction;
        batchfit::libtorch::Result result = tuner.step(job, loss_of, inputs, targets, weights);
        assert_int_equal(result.exact, BF_EXACT);
        assert_close({result.loss}, {expected_loss});
        assert_close(run.state(), expected);
    }
}

TEST(a_batch_without_weight_does_not_reuse_the_last_gradient) {
    Training run;
    run.step();
    const Tensor before = run.scale.detach().clone();
    run.job.weights.assign(SAMPLES, 0);
    assert_false(run.step().loss.defined());
    assert_true(torch::equal(run.scale, before));
}

TEST(batch_norm_in_training_is_never_called_exact_in_slices) {
    Training run(true);
    run.job.coupling = BF_SAMPLES_INDEPENDENT;
    const Loss whole = run.loss;
    run.loss = fitting_only(6, whole);
    assert_int_equal(run.step().exact, BF_INEXACT);
    run.loss = fitting_only(1, whole);
    assert_error(BF_GAVE_UP, "down to slice 2", [&] { run.step(); });
    run.loss = fitting_only(6, whole);
    run.tuner->set_option("exact", "require");
    assert_error(BF_GAVE_UP, "allocate", [&] { run.step(); });
    run.model->eval();
    assert_int_equal(run.step().exact, BF_EXACT);
}

TEST(batch_norm_does_not_overrule_a_policys_min_slice) {
    Training run(true);
    const c10::TempFile policy = c10::make_tempfile();
    std::ofstream(policy.name) << "return { min_slice = 6 }";
    batchfit::Config config = quiet_config();
    config.policy = policy.name;
    run.tuner.emplace(run.model, *run.optimizer, config);
    run.loss = fitting_only(4, run.loss);
    assert_error(BF_GAVE_UP, "down to slice 6", [&] { run.step(); });
}

TEST(batch_norm_without_a_momentum_weighs_each_step_alike) {
    Training run(true, Method::sgd, {"max_slice=6", "exact=off"});
    run.norm->options.momentum(std::nullopt);
    const Tensor means = torch::ones({6}, torch::kFloat64);
    run.loss = [&](const Tensor &x, const Tensor &) {
        return run.norm(means.expand({x.size(0), 6})).mean();
    };
    for (const double mean : {1, 2, 6}) {
        means.fill_(mean);
        assert_int_equal(run.step().slices, 2);
    }
    assert_close({run.norm->running_mean}, {torch::full_like(means, 3)});
}

TEST(zero_grad_in_the_loss_function_cannot_drop_a_slice) {
    for (const bool set_to_none : {true, false}) {
        Training run(false, Method::sgd, {"max_slice=6"});
        run.loss = [&](const Tensor &x, const Tensor &y) {
            run.optimizer->zero_grad(set_to_none);
            return run.errors(x, y).mean();
        };
        assert_error(BF_INVALID_ARGUMENT, "zero_grad", [&] { run.step(); });
    }
}

TEST(gradients_outside_the_model_count_each_sample_once) {
    const auto gradients = [](bool is_plain) {
        Training run;
        const Tensor critic = torch::ones({}, torch::kFloat64).requires_grad_();
        const Tensor source = run.inputs.clone().requires_grad_();
        (critic * 3).backward();
        run.inputs = source.tanh();
        run.inputs.retain_grad();
        const Tensor inner = critic * 2;
        inner.retain_grad();
        run.tuner->track(inner);
        run.loss = [&](const Tensor &x, const Tensor &y) {
            return run.errors(x * critic * inner, y).mean();
        };
        if (is_plain) {
            run.plain_step();
        } else {
            int attempts = 0;
            run.job.before_update = [&] { return ++attempts < 3 ? BF_OUT_OF_MEMORY : BF_OK; };
            assert_int_equal(run.step().slices, 4);
        }
        return Tensors{critic.grad(), source.grad(), run.inputs.grad(), inner.grad(), run.scale};
    };
    assert_close(gradients(false), gradients(true));
}

TEST(a_step_may_follow_an_evaluation_in_inference_mode) {
    Training run;
    run.model->register_buffer("count", torch::zeros({1}));
    {
        const c10::InferenceMode inference;
        run.tuner->map(Loss([](const Tensor &x, const Tensor &) { return x; }), run.inputs,
                       run.inputs);
    }
    assert_int_equal(run.step().status, BF_OK);
}

TEST(tracked_state_and_odd_buffers_are_restored) {
    Training run;
    Tensor queue = run.model->register_buffer("queue", torch::zeros({0}));
    Tensor sparse = run.model->register_buffer("sparse", torch::eye(2).to_sparse());
    run.model->register_buffer("expanded", torch::arange(3).expand({2, 3}));
    Tensor count = torch::zeros({});
    const auto generator = at::make_generator<at::CPUGeneratorImpl>(1);
    const at::Generator plain_generator = generator.clone();
    run.tuner->track(count);
    run.tuner->track(generator);
    int rollbacks = 0;
    run.job.roll_back = [&] { rollbacks++; };
    run.loss = fitting_only(6, [&](const Tensor &x, const Tensor &y) {
        count += x.size(0);
        queue.set_data(torch::cat({queue, torch::rand({x.size(0)}, generator)}));
        sparse.mul_(2);
        return run.errors(x, y).mean();
    });
    run.step();
    assert_true(count.item<int64_t>() == SAMPLES && rollbacks == 1);
    assert_close({queue, sparse.to_dense()},
                 {torch::rand({SAMPLES}, plain_generator), torch::eye(2) * 4}, 0);
}

struct OwnOptimizer : optim::SGD {
    using SGD::SGD;

    Tensor step(LossClosure closure) override {
        SGD::step(closure);
        throw Mistake();
    }
};

TEST(an_update_that_cannot_be_undone_is_reported_as_torn) {
    Training run(false, Method::adam, {"update_guard=none"});
    run.job.before_update = [] { figures.fails_at = figures.allocations + 10; };
    assert_error(BF_TORN_UPDATE, "can't allocate", [&] { run.step(); });

    std::string log;
    batchfit::Config config;
    config.log = [&](bf_log_level, const char *line) { log += line; };
    OwnOptimizer optimizer(run.parameters(), 0.1);
    Tuner tuner(*run.model, optimizer, config);
    assert_true(log.find("torn update") != std::string::npos);
    cause_of<Mistake>(assert_error(BF_TORN_UPDATE, "update",
                                   [&] { tuner.step(run.loss, run.inputs, run.targets); }));
}

TEST(errors_are_passed_on_with_the_state_as_it_was) {
    const Tensors expected = Training(true).state();
    Training run(true);
    run.job.before_update = [&] { run.inputs.mm(run.inputs); };
    thrown_by<c10::Error>([&] { run.step(); });
    run.job.before_update = [&] { run.scale.mutable_grad().fill_(NAN); };
    run.job.check_finite = true;
    assert_error(BF_FAILED, "NaN", [&] { run.step(); });
    run.job.max_grad_norm = 1;
    assert_error(BF_FAILED, "NaN", [&] { run.step(); });
    run.job.before_update = [] { TORCH_CHECK(false, "CUDA error: misaligned address"); };
    assert_error(BF_DEVICE_LOST, "misaligned", [&] { run.step(); });
    assert_close(run.state(), expected, 0);
}

TEST(giving_up_names_the_models_size) {
    Training run;
    run.loss = fitting_only(0, run.loss);
    assert_error(BF_GAVE_UP, "weights 304 bytes, gradients 304 bytes", [&] { run.step(); });
}

TEST(map_joins_rows_and_counts_each_once) {
    for (const char *option : {"drill=0", "drill=1"}) {
        Training run(false, Method::sgd, {option});
        Tensor count = torch::zeros({});
        run.tuner->track(count);
        const Loss errors = [&](const Tensor &x, const Tensor &y) {
            count += x.size(0);
            if (x.size(0) > 6 || (x.size(0) > 2 && count.item<int64_t>() > 6))
                throw std::bad_alloc();
            return run.errors(x, y);
        };
        const Result result = run.tuner->map(errors, run.inputs, run.targets);
        assert_close({result.output}, {run.errors(run.inputs, run.targets)});
        assert_true(count.item<int64_t>() == SAMPLES && !result.output.requires_grad());
    }
}

TEST(mistakes_are_named_in_the_first_step) {
    Training run;
    const auto assert_refused = [&](const char *cause, const Loss &loss) {
        assert_error(BF_INVALID_ARGUMENT, cause,
                     [&] { run.tuner->step(loss, run.inputs, run.targets); });
    };
    const Loss changes_scale = [&](const Tensor &x, const Tensor &y) {
        run.scale.detach().clamp_(0, 2);
        return run.loss(x, y);
    };
    assert_refused("one number", [&](auto x, auto y) { return run.errors(x, y); });
    assert_refused("the batch in place", [&](auto x, auto y) { return run.loss(x.relu_(), y); });
    assert_refused("tuner.track", changes_scale);
    run.tuner->track(run.scale);
    run.tuner->step(changes_scale, run.inputs, run.targets);
    assert_error(BF_INVALID_ARGUMENT, "one row",
                 [&] { run.tuner->map(run.loss, run.inputs, run.targets); });
    run.targets = run.targets.slice(0, 1);
    assert_refused("has 11 samples", run.loss);
    run.targets = run.scale;
    assert_refused("no first axis", run.loss);
    optim::LBFGS lbfgs(run.parameters());
    assert_error(BF_INVALID_ARGUMENT, "LBFGS", [&] { Tuner(run.model, lbfgs); });
}

void classify_input() {
    const char *names[] = {"other", "suspect", "too_large", "out_of_memory", "device_lost"};
    for (std::string message; std::getline(std::cin, message, '\0');)
        std::cout
            << names[static_cast<int>(batchfit::libtorch::classify(std::runtime_error(message)))]
            << '\n';
}

int test_all() {
    install_capped_allocator();
    // oneDNN allocates through an interface that this allocator does not offer.
    at::globalContext().setUserEnabledMkldnn(false);
    const CMUnitTest tests[] = {
        cmocka_unit_test(without_a_fault_the_bits_are_the_plain_loops),
        cmocka_unit_test(no_failed_allocation_leaves_a_trace),
        cmocka_unit_test(a_failed_attempt_holds_no_memory_in_the_next),
        cmocka_unit_test(storage_may_be_freed_and_replaced_between_steps),
        cmocka_unit_test(sums_and_weighted_means_give_the_whole_batchs_step),
        cmocka_unit_test(a_batch_without_weight_does_not_reuse_the_last_gradient),
        cmocka_unit_test(batch_norm_in_training_is_never_called_exact_in_slices),
        cmocka_unit_test(batch_norm_does_not_overrule_a_policys_min_slice),
        cmocka_unit_test(batch_norm_without_a_momentum_weighs_each_step_alike),
        cmocka_unit_test(zero_grad_in_the_loss_function_cannot_drop_a_slice),
        cmocka_unit_test(gradients_outside_the_model_count_each_sample_once),
        cmocka_unit_test(a_step_may_follow_an_evaluation_in_inference_mode),
        cmocka_unit_test(tracked_state_and_odd_buffers_are_restored),
        cmocka_unit_test(an_update_that_cannot_be_undone_is_reported_as_torn),
        cmocka_unit_test(errors_are_passed_on_with_the_state_as_it_was),
        cmocka_unit_test(giving_up_names_the_models_size),
        cmocka_unit_test(map_joins_rows_and_counts_each_once),
        cmocka_unit_test(mistakes_are_named_in_the_first_step),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}

} // namespace

int main(int argc, char **argv) {
    if (argc == 1) return test_all();
    if (std::strcmp(argv[1], "classify") == 0)
        classify_input();
    else
        std::cout << std::ifstream("/proc/self/status").rdbuf();
}
