// A C tuner, with the C++ callbacks that it points to. It never moves.
#ifndef BATCHFIT_CPP_BRIDGE_HPP
#define BATCHFIT_CPP_BRIDGE_HPP

#include <atomic>
#include <list>
#include <memory>

#include <batchfit/cpp/call.hpp>

namespace batchfit::detail {

class Bridge {
  public:
    template <class Function> struct Hook {
        Bridge *bridge;
        Function function;
    };
    using CacheHook = Hook<std::function<size_t()>>;

    Bridge(Config config, std::shared_ptr<bf_pool> pool)
        : config_(std::move(config)), pool_(std::move(pool)) {
        std::vector<const char *> options;
        for (const std::string &option : config_.options) options.push_back(option.c_str());
        options.push_back(nullptr);
        std::list<bf_remedy> remedies;
        std::vector<const bf_remedy *> remedy_list;
        for (const Remedy &remedy : config_.remedies)
            remedy_list.push_back(&remedies.emplace_back(translate(remedy)));
        remedy_list.push_back(nullptr);
        const bf_ranks ranks = translate(config_.ranks.value_or(Ranks()));

        bf_config plain = BF_CONFIG_INIT;
        plain.policy = text_or_null(config_.policy);
        plain.options = options.data();
        plain.pool = pool_.get();
        plain.backend = config_.backend;
        plain.log = config_.log ? log : nullptr;
        plain.log_user = this;
        plain.ranks = config_.ranks ? &ranks : nullptr;
        plain.remedies = remedy_list.data();
        check(bf_tuner_create, &plain, &tuner_);
    }

    Bridge(const Bridge &) = delete;
    Bridge &operator=(const Bridge &) = delete;

    ~Bridge() {
        bf_tuner_destroy(tuner_);
    }

    bf_tuner *tuner() const noexcept {
        return tuner_;
    }

    const Config &config() const noexcept {
        return config_;
    }

    const Result &last_result() const noexcept {
        return last_result_;
    }

    const CacheHook *add_cache(std::function<size_t()> function) {
        std::list<CacheHook> added{{this, std::move(function)}};
        check(bf_tuner_add_cache, tuner_, reclaim, &added.front());
        caches_.splice(caches_.end(), added);
        return &caches_.back();
    }

    void remove_cache(const CacheHook *cache) {
        check(bf_tuner_remove_cache, tuner_, reclaim, const_cast<CacheHook *>(cache));
        caches_.remove_if([&](const CacheHook &each) { return &each == cache; });
    }

    // `entry` is bf_step or bf_map.
    template <class RunSlice, class Update>
    Result run(decltype(&bf_step) entry, const Job &job, RunSlice &run_slice, Update &update) {
        Call call(config_);
        Work<RunSlice, Update> work{call, job, run_slice, update};
        bf_job plain = work.translate();
        // C has to refuse the job too, since the other ranks wait for this one's vote.
        const char *mistake = find_mistake(job);
        if (mistake) plain.run_slice = nullptr;

        Call *idle = nullptr;
        if (!call_.compare_exchange_strong(idle, &call))
            throw Error(BF_INVALID_ARGUMENT, "the tuner is in a step already: calls are not "
                                             "re-entrant, and one thread at a time may use it");
        const std::unique_ptr<Bridge, Leave> leaving(this);
        last_result_.status = entry(tuner_, &plain, &last_result_);
        if (mistake) throw Error(BF_INVALID_ARGUMENT, mistake);
        call.finish(last_result_);
        return last_result_;
    }

  private:
    struct Leave {
        void operator()(Bridge *bridge) const noexcept {
            bridge->call_ = nullptr;
        }
    };

    template <class RunSlice, class Update> struct Work {
        Call &call;
        const Job &job;
        RunSlice &run_slice;
        Update &update;

        static Work &of(void *user) {
            return *static_cast<Work *>(user);
        }

        bf_job translate() {
            bf_job plain = BF_JOB_INIT;
            plain.samples = job.samples;
            plain.size = job.size;
            plain.min_slice = job.min_slice;
            plain.sizes = job.sizes.empty() ? nullptr : job.sizes.data();
            plain.weights = job.weights.empty() ? nullptr : job.weights.data();
            plain.name = text_or_null(job.name);
            plain.reduction = job.reduction;
            plain.coupling = job.coupling;
            plain.check_finite = job.check_finite;
            plain.max_grad_norm = job.max_grad_norm;
            plain.user = this;
            plain.run_slice = [](void *user, const bf_slice *slice) {
                const auto work = [&] { return status_of(of(user).run_slice, *slice); };
                return of(user).call.attempt(work, slice->count);
            };
            plain.update = [](void *user) { return of(user).call.attempt(of(user).update); };
            if (job.roll_back)
                plain.roll_back = [](void *user) { of(user).call.roll_back(of(user).job); };
            if (job.give_up)
                plain.give_up = [](void *user, const char *message) {
                    of(user).call.give_up(of(user).job, message);
                };
            return plain;
        }
    };

    static const char *find_mistake(const Job &job) {
        const auto fits = [&](size_t length) {
            return length == 0 || static_cast<int64_t>(length) == job.samples;
        };
        if (!fits(job.weights.size())) return "job.weights must be empty, or hold one a sample";
        return fits(job.sizes.size()) ? nullptr : "job.sizes must be empty, or hold one a sample";
    }

    // A step that is started through the C handle has no call, and nowhere to throw to.
    template <class Use> std::invoke_result_t<Use, Call &> in_call(Use use) noexcept {
        Call stray(config_);
        Call *call = call_;
        return use(call ? *call : stray);
    }

    static void log(void *user, bf_log_level level, const char *message) {
        write_log(static_cast<Bridge *>(user)->config_, level, message);
    }

    static size_t reclaim(void *user) {
        const CacheHook &hook = *static_cast<CacheHook *>(user);
        return hook.bridge->in_call([&](Call &call) { return call.reclaim(hook.function); });
    }

    static bf_status apply(void *user, int level) {
        const auto &hook = *static_cast<Hook<const Remedy *> *>(user);
        const auto work = [&] { return hook.function->apply(level); };
        return hook.bridge->in_call([&](Call &call) { return call.attempt(work); });
    }

    static bf_status gather(void *user, const void *own, void *all, size_t bytes) {
        Bridge &bridge = *static_cast<Bridge *>(user);
        const auto work = [&] { return bridge.config_.ranks->gather(own, all, bytes); };
        return bridge.in_call([&](Call &call) { return call.insist(work); });
    }

    static bf_status sum(void *user, const bf_tensor *gradients, size_t count) {
        Bridge &bridge = *static_cast<Bridge *>(user);
        const auto work = [&] { return bridge.config_.ranks->sum(gradients, count); };
        return bridge.in_call([&](Call &call) { return call.attempt_anyway(work); });
    }

    bf_remedy translate(const Remedy &remedy) {
        bf_remedy plain = BF_REMEDY_INIT;
        plain.name = remedy.name.c_str();
        plain.cost = remedy.cost;
        plain.levels = remedy.levels;
        plain.flags = remedy.flags;
        plain.unit = text_or_null(remedy.unit);
        plain.apply = remedy.apply ? apply : nullptr;
        remedies_.push_back({this, &remedy});
        plain.user = &remedies_.back();
        return plain;
    }

    bf_ranks translate(const Ranks &ranks) {
        bf_ranks plain = BF_RANKS_INIT;
        plain.rank = ranks.rank;
        plain.count = ranks.count;
        plain.user = this;
        plain.gather = ranks.gather ? gather : nullptr;
        plain.sum = ranks.sum ? sum : nullptr;
        return plain;
    }

    const Config config_;
    std::shared_ptr<bf_pool> pool_;
    std::list<Hook<const Remedy *>> remedies_;
    std::list<CacheHook> caches_;
    std::atomic<Call *> call_{nullptr};
    Result last_result_;
    bf_tuner *tuner_ = nullptr;
};

} // namespace batchfit::detail

#endif
