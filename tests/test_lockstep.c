/* Three machines whose slices wait for each other, against an oracle that knows every limit. */
#include "core/lockstep.h"
#include "core/machine.h"
#include "core/votes.h"
#include "support/testing.h"

enum { RANKS = 3, LEVELS = 3, MOST_ROUNDS = 2000 };

typedef struct {
    bf_machine machine;
    bf_action action;
    int64_t samples, room;
    int64_t samples_run; /* since the last rollback */
    int updates;
} rank;

static bf_options options;
static rank ranks[RANKS];

static void reset(void) {
    bf_options_init(&options);
    options.max_wait_seconds = 0;
    memset(ranks, 0, sizeof ranks);
    bf_remedy remedy = BF_REMEDY_INIT;
    remedy.name = "recompute";
    remedy.cost = 0.3;
    remedy.levels = LEVELS;
    for (int i = 0; i < RANKS; i++) {
        ranks[i].machine.options = &options;
        assert_ok(bf_offers_add(&ranks[i].machine.offers, &remedy, NULL));
        assert_ok(bf_offers_allow(&ranks[i].machine.offers, "all", NULL));
        ranks[i].samples = 8;
        ranks[i].room = 1000;
    }
}

static bf_step_state *step_of(int index) {
    return &ranks[index].machine.step;
}

static int64_t need(int64_t count, int level) {
    return count * (LEVELS + 1 - level);
}

static void report(rank *self, bf_outcome outcome) {
    self->action = bf_machine_report(&self->machine, &outcome);
}

static void run_alone(rank *self) {
    while (self->action != BF_PROPOSE && self->action != BF_RUN_SLICE && self->action != BF_AGREE &&
           self->action != BF_FINISH) {
        if (self->action == BF_PREPARE || self->action == BF_ROLL_BACK) self->samples_run = 0;
        self->updates += self->action == BF_UPDATE;
        report(self, (bf_outcome){.undoable = true, .reading = BF_NO_READING});
    }
}

static int count_at(bf_action action) {
    int count = 0;
    for (int i = 0; i < RANKS; i++) count += ranks[i].action == action;
    return count;
}

static void join_proposals(void) {
    bf_outcome agreed = {.proposal = step_of(0)->proposal};
    for (int i = 1; i < RANKS; i++)
        agreed.proposal = bf_lockstep_join(&step_of(i)->proposal, &agreed.proposal);
    for (int i = 0; i < RANKS; i++) report(&ranks[i], agreed);
}

/* A rank that has come to propose takes the others' verdict in place of their proposals. */
static void pool_votes(void) {
    bf_outcome agreed = BF_NO_VOTES;
    for (int i = 0; i < RANKS; i++)
        if (ranks[i].action == BF_AGREE) bf_votes_add(&agreed, &step_of(i)->vote, i, false);
    assert_true(count_at(BF_AGREE) == RANKS || agreed.status != BF_OK);
    for (int i = 0; i < RANKS; i++) report(&ranks[i], agreed);
}

static void run_slices(void) {
    bool fits[RANKS], all_fit = true;
    for (int i = 0; i < RANKS; i++) {
        const bf_step_state *step = step_of(i);
        assert_int_equal(step->plan.slices, step_of(0)->plan.slices);
        assert_int_equal(step->batch.remedies.bits, step_of(0)->batch.remedies.bits);
        assert_int_equal(step->first, ranks[i].samples_run);
        assert_true(step->count > 0);
        fits[i] = need(step->count, step->batch.remedies.levels[0]) <= ranks[i].room;
        all_fit &= fits[i];
        ranks[i].samples_run += step->count;
    }
    for (int i = 0; i < RANKS; i++)
        report(&ranks[i], (bf_outcome){.status = fits[i] ? BF_OK : BF_OUT_OF_MEMORY,
                                       .is_outrun = fits[i] && !all_fit});
}

/* Fails if one rank would be left waiting for another. */
static bf_status step_together(bf_slicing slicing_of_rank_1) {
    for (int i = 0; i < RANKS; i++) {
        bf_request request = {.name = "train",
                              .samples = ranks[i].samples,
                              .across_ranks = true,
                              .in_lockstep = true,
                              .levels = {.levels = {LEVELS}},
                              .verdict = {i == 1 ? slicing_of_rank_1 : BF_SLICING_EXACT, 0}};
        ranks[i].updates = 0;
        ranks[i].action = bf_machine_begin(&ranks[i].machine, &request);
    }
    for (int round = 0; count_at(BF_FINISH) < RANKS; round++) {
        assert_true(round < MOST_ROUNDS);
        for (int i = 0; i < RANKS; i++) run_alone(&ranks[i]);
        if (count_at(BF_PROPOSE) == RANKS) {
            join_proposals();
        } else if (count_at(BF_RUN_SLICE) == RANKS) {
            run_slices();
        } else if (count_at(BF_FINISH) < RANKS) {
            assert_int_equal(count_at(BF_PROPOSE) + count_at(BF_AGREE), RANKS);
            pool_votes();
        }
    }
    for (int i = 0; i < RANKS; i++) {
        assert_int_equal(step_of(i)->status, step_of(0)->status);
        assert_int_equal(ranks[i].updates, step_of(0)->status == BF_OK);
        if (ranks[i].updates > 0) assert_int_equal(ranks[i].samples_run, ranks[i].samples);
    }
    return step_of(0)->status;
}

static bool can_fit(void) {
    int64_t slices = INT64_MAX;
    for (int i = 0; i < RANKS; i++) slices = bf_min(slices, ranks[i].samples);
    for (int i = 0; i < RANKS; i++)
        if (need((ranks[i].samples + slices - 1) / slices, LEVELS) > ranks[i].room) return false;
    return true;
}

TEST(a_step_commits_whenever_one_attempt_fits_on_all_ranks) {
    int commits = 0, give_ups = 0;
    for (uint64_t seed = 0; seed < 300; seed++) {
        uint64_t random = seed;
        reset();
        for (int step = 0; step < 30; step++) {
            for (int i = 0; i < RANKS; i++) {
                if (step == 0 || seed % 2) ranks[i].samples = random_between(&random, 1, 24);
                if (random_between(&random, 0, 5) == 0)
                    ranks[i].room = random_between(&random, 0, 1 << random_between(&random, 1, 8));
            }
            bool fits = can_fit();
            assert_int_equal(step_together(BF_SLICING_EXACT), fits ? BF_OK : BF_GAVE_UP);
            commits += fits;
            give_ups += !fits;
        }
    }
    assert_true(commits > 1000 && give_ups > 1000);
}

TEST(slices_and_remedies_end_on_all_ranks_when_memory_is_back) {
    reset();
    ranks[2].room = 2;
    assert_ok(step_together(BF_SLICING_EXACT));
    assert_true(step_of(0)->slices_done > 1 && step_of(0)->batch.remedies.bits != 0);
    ranks[2].room = 1000;
    for (int step = 0; step < 100; step++) assert_ok(step_together(BF_SLICING_EXACT));
    assert_int_equal(step_of(0)->slices_done, 1);
    assert_int_equal(step_of(0)->batch.remedies.bits, 0);
}

TEST(samples_that_meet_on_one_rank_keep_every_batch_whole_while_a_remedy_serves) {
    reset();
    ranks[0].room = need(8, LEVELS);
    assert_ok(step_together(BF_SLICING_INEXACT));
    assert_int_equal(step_of(0)->slices_done, 1);
    ranks[0].room = need(4, LEVELS);
    assert_ok(step_together(BF_SLICING_INEXACT));
    for (int i = 0; i < RANKS; i++) assert_int_equal(bf_step_exactness(step_of(i)), BF_INEXACT);
}

TEST(a_rank_that_cannot_be_sliced_ends_the_step_of_one_that_must_be) {
    reset();
    ranks[0].room = need(4, LEVELS);
    assert_int_equal(step_together(BF_SLICING_IMPOSSIBLE), BF_GAVE_UP);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_step_commits_whenever_one_attempt_fits_on_all_ranks),
        cmocka_unit_test(slices_and_remedies_end_on_all_ranks_when_memory_is_back),
        cmocka_unit_test(
            samples_that_meet_on_one_rank_keep_every_batch_whole_while_a_remedy_serves),
        cmocka_unit_test(a_rank_that_cannot_be_sliced_ends_the_step_of_one_that_must_be),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
