/* Three ranks through the C interface, each in a thread of its own. */
#include <pthread.h>

#include "support/files.h"

enum { RANKS = 3 };

typedef struct {
    bf_tuner *tuner;
    bf_job job;
    bf_result result;
    bf_status status;
    int64_t limit;
    bf_status slice_failure, first_update, gather_status;
    double weight, gradient;
    int sums, updates, give_ups;
    char ballot[64];
} rank;

static rank ranks[RANKS];
static pthread_barrier_t barrier;

static bf_status gather(void *user, const void *own, void *all, size_t bytes) {
    memcpy(((rank *)user)->ballot, own, bytes);
    pthread_barrier_wait(&barrier);
    for (size_t i = 0; i < RANKS; i++) memcpy((char *)all + i * bytes, ranks[i].ballot, bytes);
    pthread_barrier_wait(&barrier);
    return ((rank *)user)->gather_status;
}

static bf_status sum(void *user, const bf_tensor *gradients, size_t count) {
    double all[RANKS];
    gather(user, gradients[0].data, all, sizeof(double));
    *(double *)gradients[0].data = all[0] + all[1] + all[2];
    ((rank *)user)->sums++;
    return BF_OK;
}

/* Every sample of rank r has the gradient r + 1. */
static bf_status run_slice(void *user, const bf_slice *slice) {
    rank *self = user;
    self->gradient += slice->weight * (double)(self - ranks + 1);
    return slice->count > self->limit ? self->slice_failure : BF_OK;
}

static bf_status update(void *user) {
    rank *self = user;
    self->weight += self->gradient;
    return self->updates++ == 0 ? self->first_update : BF_OK;
}

static void give_up(void *user, const char *message) {
    ((rank *)user)->give_ups++;
}

static void ignore(void *user, bf_log_level level, const char *message) {}

static void close_ranks(void) {
    for (int i = 0; i < RANKS; i++) bf_tuner_destroy(ranks[i].tuner);
    memset(ranks, 0, sizeof ranks);
}

/* Batches of 8, 16 and 24, whose mean gradient is 7/3. */
static void open_ranks(const char *option) {
    close_ranks();
    for (int i = 0; i < RANKS; i++) {
        rank *self = &ranks[i];
        *self = (rank){.job = BF_JOB_INIT,
                       .result = BF_RESULT_INIT,
                       .limit = 24,
                       .slice_failure = BF_OUT_OF_MEMORY};
        bf_config config = BF_CONFIG_INIT;
        config.ranks = &(bf_ranks){sizeof(bf_ranks), i, RANKS, self, gather, sum};
        config.options = OPTIONS("max_wait_seconds=0", option);
        config.log = ignore;
        assert_ok(bf_tuner_create(&config, &self->tuner, NULL));
        assert_ok(bf_tuner_register(self->tuner, BF_GRADIENT,
                                    (bf_tensor){&self->gradient, 1, BF_FLOAT64}, NULL));
        assert_ok(bf_tuner_register(self->tuner, BF_PARAMETER,
                                    (bf_tensor){&self->weight, 1, BF_FLOAT64}, NULL));
        self->job.samples = 8 * (i + 1);
        self->job.run_slice = run_slice;
        self->job.update = update;
        self->job.give_up = give_up;
        self->job.user = self;
    }
}

static void *step(void *user) {
    rank *self = user;
    self->status = bf_step(self->tuner, &self->job, &self->result);
    return NULL;
}

static void step_together(void) {
    pthread_t threads[RANKS];
    pthread_barrier_init(&barrier, NULL, RANKS);
    for (int i = 0; i < RANKS; i++) pthread_create(&threads[i], NULL, step, &ranks[i]);
    for (int i = 0; i < RANKS; i++) pthread_join(threads[i], NULL);
    pthread_barrier_destroy(&barrier);
}

static void expect_on_all(bf_status status, double weight) {
    step_together();
    for (int i = 0; i < RANKS; i++) {
        assert_int_equal(ranks[i].status, status);
        assert_near(ranks[i].weight, weight, 1e-14);
        assert_true(ranks[i].weight == ranks[0].weight);
    }
}

TEST(each_rank_keeps_its_own_slices_and_uneven_batches_are_weighted_over_all) {
    open_ranks(NULL);
    ranks[1].limit = 4;
    expect_on_all(BF_OK, 7.0 / 3);
    assert_int_equal(ranks[0].result.slices + ranks[2].result.slices, 2);
    assert_int_equal(ranks[1].result.slices, 4);
    assert_int_equal(ranks[1].sums, 1);
}

TEST(a_step_is_as_exact_as_its_least_exact_rank) {
    const bf_exactness expected[] = {BF_UNCHECKED, BF_EXACT, BF_INEXACT};
    for (bf_coupling coupling = BF_SAMPLES_UNCHECKED; coupling <= BF_SAMPLES_MEET; coupling++) {
        open_ranks(NULL);
        ranks[1].limit = 4;
        ranks[1].job.coupling = coupling;
        expect_on_all(BF_OK, 7.0 / 3);
        for (int i = 0; i < RANKS; i++) assert_int_equal(ranks[i].result.exact, expected[coupling]);
    }
}

static void change_policy_of(rank *self, const char *text, bf_status status) {
    write_text("mine.lua", text);
    assert_int_equal(bf_tuner_reload_policy(self->tuner, NULL), status);
}

TEST(one_ranks_policy_skips_or_stops_for_all_and_only_in_a_step_that_they_share) {
    write_text("mine.lua", "return {}");
    open_ranks("policy=mine.lua");
    change_policy_of(&ranks[1], "return { exact = 'off' }", BF_POLICY_ERROR);
    change_policy_of(&ranks[1], "return { plan = function() return 'skip' end }", BF_OK);
    expect_on_all(BF_SKIPPED, 0);
    change_policy_of(&ranks[2], "return { plan = function(s) return s.evaluates and 'stop' end }",
                     BF_OK);
    assert_ok(bf_map(ranks[2].tuner, &ranks[2].job, NULL));
    expect_on_all(BF_STOPPED, 0);
    assert_contains(ranks[0].result.message, "policy of rank 2");
    change_policy_of(&ranks[1], "return { on_commit = function() return 'stop' end }", BF_OK);
    expect_on_all(BF_OK, 7.0 / 3);
    assert_ok(bf_map(ranks[1].tuner, &ranks[1].job, NULL));
    expect_on_all(BF_STOPPED, 7.0 / 3);
    for (int i = 0; i < RANKS; i++) assert_int_equal(ranks[i].give_ups, 2);
}

TEST(weights_and_sums_count_over_all_ranks) {
    open_ranks(NULL);
    ranks[0].job.weights = (const double[8]){0};
    ranks[2].job.weights = (const double[24]){16};
    expect_on_all(BF_OK, 2.5);
    open_ranks(NULL);
    for (int i = 0; i < RANKS; i++) ranks[i].job.reduction = BF_SUM;
    expect_on_all(BF_OK, 112);
}

TEST(what_ends_the_step_on_one_rank_ends_it_on_all_and_they_can_go_on) {
    const struct {
        const char *option;
        bf_status failure, status;
    } cases[] = {{NULL, BF_OUT_OF_MEMORY, BF_GAVE_UP},
                 {"on_exhausted=skip", BF_OUT_OF_MEMORY, BF_SKIPPED},
                 {NULL, BF_FAILED, BF_FAILED},
                 {NULL, BF_INTERRUPTED, BF_INTERRUPTED}};
    for (size_t i = 0; i < BF_COUNT(cases); i++) {
        open_ranks(cases[i].option);
        ranks[1].limit = 0;
        ranks[1].slice_failure = cases[i].failure;
        expect_on_all(cases[i].status, 0);
        assert_contains(ranks[0].result.message, "rank 1");
        assert_null(strstr(ranks[1].result.message, "rank"));
        assert_int_equal(ranks[2].give_ups, cases[i].status == BF_GAVE_UP);
        ranks[1].limit = 24;
        expect_on_all(BF_OK, 7.0 / 3);
    }
}

TEST(an_update_that_fails_on_one_rank_is_redone_on_all_or_torn_on_all) {
    open_ranks(NULL);
    ranks[2].first_update = BF_OUT_OF_MEMORY;
    expect_on_all(BF_OK, 7.0 / 3);
    assert_int_equal(ranks[0].updates, 2);
    open_ranks(NULL);
    ranks[2].first_update = BF_OUT_OF_MEMORY;
    assert_ok(bf_tuner_unregister(ranks[0].tuner, &ranks[0].weight, NULL));
    step_together();
    for (int i = 0; i < RANKS; i++) assert_int_equal(ranks[i].status, BF_TORN_UPDATE);
    assert_contains(ranks[0].result.message, "rank 2");
}

TEST(a_bad_argument_on_one_rank_leaves_none_waiting) {
    open_ranks(NULL);
    ranks[2].job.samples = 0;
    step_together();
    assert_refused(ranks[2].status);
    assert_int_equal(ranks[0].status, BF_FAILED);
    assert_contains(ranks[0].result.message, "rank 2");
    ranks[2].job.samples = 24;
    expect_on_all(BF_OK, 7.0 / 3);
}

TEST(lost_contact_fails_every_later_step_at_once) {
    open_ranks(NULL);
    for (int i = 0; i < RANKS; i++) ranks[i].gather_status = BF_FAILED;
    expect_on_all(BF_FAILED, 0);
    step(&ranks[0]);
    assert_contains(ranks[0].result.message, "contact with the other ranks is lost");
}

TEST(evaluation_is_local_and_each_rank_has_its_own_files) {
    write_text("out.d/keep", "");
    open_ranks("journal=out.d/run.jsonl");
    assert_ok(bf_map(ranks[1].tuner, &ranks[1].job, NULL));
    assert_contains(read_text("out.d/run.rank1.jsonl"), "\"rank\":1,\"ranks\":3");
    open_ranks("profile=out.d/sizes");
    assert_ok(bf_map(ranks[2].tuner, &ranks[2].job, NULL));
    assert_contains(read_text("out.d/sizes.rank2"), ":eval");
    close_ranks();
}

TEST(bad_ranks_are_refused_and_a_config_too_short_to_hold_them_is_not) {
    bf_ranks cases[] = {{0}, BF_RANKS_INIT, {sizeof(bf_ranks), 2, 2, NULL, gather, sum}};
    bf_config config = BF_CONFIG_INIT;
    bf_tuner *tuner;
    for (size_t i = 0; i < BF_COUNT(cases); i++) {
        config.ranks = &cases[i];
        assert_refused(bf_tuner_create(&config, &tuner, NULL));
    }
    config.struct_size = offsetof(bf_config, ranks);
    assert_ok(bf_tuner_create(&config, &tuner, NULL));
    bf_tuner_destroy(tuner);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        FOLDER_TEST(each_rank_keeps_its_own_slices_and_uneven_batches_are_weighted_over_all),
        FOLDER_TEST(a_step_is_as_exact_as_its_least_exact_rank),
        FOLDER_TEST(one_ranks_policy_skips_or_stops_for_all_and_only_in_a_step_that_they_share),
        FOLDER_TEST(weights_and_sums_count_over_all_ranks),
        FOLDER_TEST(what_ends_the_step_on_one_rank_ends_it_on_all_and_they_can_go_on),
        FOLDER_TEST(an_update_that_fails_on_one_rank_is_redone_on_all_or_torn_on_all),
        FOLDER_TEST(a_bad_argument_on_one_rank_leaves_none_waiting),
        FOLDER_TEST(lost_contact_fails_every_later_step_at_once),
        FOLDER_TEST(evaluation_is_local_and_each_rank_has_its_own_files),
        FOLDER_TEST(bad_ranks_are_refused_and_a_config_too_short_to_hold_them_is_not),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
