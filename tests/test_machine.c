/* The parts of the state machine that the C interface does not reach: ranks and suspect faults. */
#include "core/machine.h"
#include "core/votes.h"
#include "support/testing.h"

typedef struct {
    bf_machine machine;
    int64_t limit;
    bf_outcome failure;
    bf_outcome first_update; /* later ones succeed */
    int updates_held;        /* applied and not undone */
    int updates_tried, agreements, give_ups, waits;
} rank;

static bf_options options;
static rank ranks[2];

static void reset(void) {
    bf_options_init(&options);
    options.max_wait_seconds = 1;
    memset(ranks, 0, sizeof ranks);
    for (int i = 0; i < 2; i++) {
        ranks[i].machine.options = &options;
        ranks[i].limit = 8;
        ranks[i].failure.status = BF_OUT_OF_MEMORY;
        ranks[i].first_update.undoable = true;
    }
}

static bf_outcome carry_out(rank *self, bf_action action) {
    const bf_step_state *step = &self->machine.step;
    if (action == BF_RUN_SLICE && step->count > self->limit) return self->failure;
    self->updates_held += action == BF_UPDATE;
    self->updates_held -= action == BF_ROLL_BACK && step->undo_update;
    self->give_ups += action == BF_GIVE_UP;
    self->waits += action == BF_WAIT;
    if (action == BF_UPDATE && self->updates_tried++ == 0) return self->first_update;
    return (bf_outcome){.undoable = true, .reading = BF_NO_READING};
}

static bf_action run_alone(rank *self, bf_action action) {
    while (action != BF_AGREE && action != BF_FINISH) {
        bf_outcome outcome = carry_out(self, action);
        action = bf_machine_report(&self->machine, &outcome);
    }
    return action;
}

/* Fails if one rank would be left waiting for the other. */
static bf_status run_together(void) {
    bf_request request = {.name = "train", .samples = 8, .across_ranks = true};
    bf_action actions[2];
    for (int i = 0; i < 2; i++) actions[i] = bf_machine_begin(&ranks[i].machine, &request);
    for (;;) {
        for (int i = 0; i < 2; i++) actions[i] = run_alone(&ranks[i], actions[i]);
        assert_int_equal(actions[0], actions[1]);
        if (actions[0] == BF_FINISH) break;
        bf_outcome agreed = BF_NO_VOTES;
        for (int i = 0; i < 2; i++) bf_votes_add(&agreed, &ranks[i].machine.step.vote, i, false);
        for (int i = 0; i < 2; i++) {
            ranks[i].agreements++;
            actions[i] = bf_machine_report(&ranks[i].machine, &agreed);
        }
    }
    assert_int_equal(ranks[0].machine.step.status, ranks[1].machine.step.status);
    return ranks[0].machine.step.status;
}

TEST(each_rank_recovers_alone_and_they_agree_twice) {
    reset();
    ranks[1].limit = 2;
    assert_ok(run_together());
    assert_int_equal(ranks[0].machine.step.slices_done, 1);
    assert_int_equal(ranks[1].machine.step.slices_done, 4);
    assert_int_equal(ranks[0].agreements, 2);
}

TEST(when_one_rank_gives_up_all_do) {
    reset();
    ranks[1].limit = 0;
    assert_int_equal(run_together(), BF_GAVE_UP);
    for (int i = 0; i < 2; i++) {
        assert_int_equal(ranks[i].give_ups, 1);
        assert_int_equal(ranks[i].updates_tried, 0);
        assert_int_equal(ranks[i].machine.step.slices_done, 0);
    }
}

TEST(an_update_that_fails_on_one_rank_is_redone_on_all) {
    reset();
    ranks[1].first_update.status = BF_OUT_OF_MEMORY;
    assert_ok(run_together());
    for (int i = 0; i < 2; i++) {
        assert_int_equal(ranks[i].updates_tried, 2);
        assert_int_equal(ranks[i].updates_held, 1);
    }
}

TEST(an_update_is_torn_if_any_rank_cannot_undo_it) {
    reset();
    ranks[0].first_update.undoable = false;
    ranks[1].first_update.status = BF_OUT_OF_MEMORY;
    assert_int_equal(run_together(), BF_TORN_UPDATE);
    assert_int_equal(ranks[0].give_ups + ranks[1].give_ups, 0);
}

TEST(a_suspect_fault_gets_smaller_slices_and_then_its_own_status) {
    for (int64_t limit = 0; limit <= 2; limit += 2) {
        reset();
        options.on_exhausted = BF_EXHAUSTED_SKIP;
        rank *self = &ranks[0];
        self->limit = limit;
        self->failure = (bf_outcome){.status = BF_FAILED, .suspect = true};
        run_alone(self, bf_machine_begin(&self->machine, &(bf_request){.name = "", .samples = 8}));
        assert_int_equal(self->machine.step.status, limit ? BF_OK : BF_FAILED);
        assert_true(self->machine.step.attempts >= 3);
        assert_int_equal(self->waits, 0);
        assert_int_equal(self->give_ups, limit == 0);
    }
}

TEST(a_lasting_suspect_on_one_rank_makes_all_save_and_outweighs_a_skip) {
    for (int64_t limit = 0; limit <= 8; limit += 8) {
        reset();
        options.on_exhausted = BF_EXHAUSTED_SKIP;
        ranks[0].limit = limit;
        ranks[1].limit = 0;
        ranks[1].failure = (bf_outcome){.status = BF_FAILED, .suspect = true};
        assert_int_equal(run_together(), BF_FAILED);
        for (int i = 0; i < 2; i++) assert_int_equal(ranks[i].give_ups, 1);
    }
}

TEST(an_update_that_fails_at_once_owes_nothing_to_the_retries_of_its_slices) {
    reset();
    ranks[1].limit = 2;
    ranks[1].first_update.status = BF_FAILED;
    assert_int_equal(run_together(), BF_FAILED);
    assert_int_equal(ranks[0].give_ups + ranks[1].give_ups, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_rank_recovers_alone_and_they_agree_twice),
        cmocka_unit_test(when_one_rank_gives_up_all_do),
        cmocka_unit_test(an_update_that_fails_on_one_rank_is_redone_on_all),
        cmocka_unit_test(an_update_is_torn_if_any_rank_cannot_undo_it),
        cmocka_unit_test(a_suspect_fault_gets_smaller_slices_and_then_its_own_status),
        cmocka_unit_test(a_lasting_suspect_on_one_rank_makes_all_save_and_outweighs_a_skip),
        cmocka_unit_test(an_update_that_fails_at_once_owes_nothing_to_the_retries_of_its_slices),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
