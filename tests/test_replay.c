/* The journal holds what it takes to make every decision again. */
#include "replay/replayer.h"
#include "support/remedied.h"
#include "support/scripted.h"
#include "support/wrapped.h"

static uint64_t random_state;

static bool one_in(int64_t chances) {
    return random_between(&random_state, 1, chances) == 1;
}

static bf_status fail_at_random(rig *self, const bf_slice *slice) {
    if (slice->count > 250 && self->job.size > 900) return BF_TOO_LARGE;
    return one_in(300) ? BF_OUT_OF_MEMORY : one_in(2000) ? BF_FAILED : BF_OK;
}

static bf_status update_at_random(void *user) {
    return one_in(50) ? BF_OUT_OF_MEMORY : BF_OK;
}

static size_t free_at_random(void *user) {
    return one_in(4);
}

static void live_through_a_night(uint64_t seed) {
    static const char *const settings[] = {
        "policy=default", "policy=patient",   "policy=shared_card", "policy=powers_of_two",
        "drill=0.1",      "slice_multiple=8", "policy=overnight"};
    static float weight;
    random_state = seed;
    rig *run = rig_open(OPTIONS("journal=run.jsonl", "profile=sizes", "log=quiet",
                                "max_wait_seconds=1", settings[seed % BF_COUNT(settings)]));
    assert_ok(
        bf_tuner_register(run->tuner, BF_PARAMETER, (bf_tensor){&weight, 1, BF_FLOAT32}, NULL));
    assert_ok(bf_tuner_add_cache(run->tuner, free_at_random, NULL, NULL));
    run->before_slice = fail_at_random;
    run->job.update = update_at_random;
    int64_t room = 40000;
    for (int i = 0; i < 400; i++) {
        if (one_in(40)) room = one_in(8) ? 100 : random_between(&random_state, 2000, 40000);
        if (one_in(200)) assert_ok(bf_tuner_forget(run->tuner, NULL));
        if (i == 200) assert_ok(bf_tuner_set_option(run->tuner, "min_slice", "3", NULL));
        if (i == 300) assert_ok(bf_tuner_unregister(run->tuner, &weight, NULL));
        run->job.samples = random_between(&random_state, 224, 288);
        run->job.size = random_between(&random_state, 90, one_in(20) ? 1000 : 128);
        run->bytes_per_sample = (size_t)run->job.size;
        if (seed % 2)
            bf_pool_set_limit(run->pool, (size_t)room);
        else
            run->limit = room / run->job.size;
        (one_in(5) ? rig_map : rig_step)(run);
    }
    rig_close(NULL);
}

static replay_tally replay(void) {
    journal_reader reader;
    journal_open(&reader, "run.jsonl");
    replay_tally tally = replay_journal(&reader);
    assert_true(journal_close(&reader));
    assert_int_equal(reader.damaged_lines, 0);
    return tally;
}

static void live_on_remedies(uint64_t seed) {
    static const char *const policies[] = {
        NULL, "return { on_oom = function(step) return step.slice // 4 end }",
        "return { plan = function(step) return step.index % 3 == 0 and { remedies = { offload = 2 "
        "} } end }"};
    random_state = seed;
    program.has_readings = seed % 2;
    program.state_bytes = 2000;
    program.update_bytes = 1000;
    rig *run = open_remedied(
        policies[seed % BF_COUNT(policies)],
        OPTIONS("journal=run.jsonl", "profile=sizes", "log=quiet", "max_wait_seconds=1"));
    for (int i = 0; i < 200; i++) {
        if (one_in(30)) program.room = random_between(&random_state, 1, one_in(4) ? 300 : 6000);
        if (one_in(60)) program.disk_is_full = one_in(2);
        if (i == 180) assert_ok(bf_tuner_set_option(run->tuner, "remedies", "offload", NULL));
        run->job.size = random_between(&random_state, 90, one_in(20) ? 5000 : 128);
        (one_in(5) ? rig_map : rig_step)(run);
    }
    rig_close(NULL);
    assert_contains(read_text("run.jsonl"), "\"next_remedies\":{\"recompute\"");
}

TEST(every_decision_comes_out_the_same) {
    for (uint64_t seed = 0; seed < 26; seed++) {
        remove("run.jsonl");
        (seed < 14 ? live_through_a_night : live_on_remedies)(seed);
        replay_tally tally = replay();
        const char *text = read_text("run.jsonl");
        assert_int_equal(tally.first_different_line, 0);
        assert_int_equal(tally.steps_left_out, 0);
        assert_int_equal(tally.same, count_in(text, "\"event\":\"step\"") +
                                         count_in(text, "\"event\":\"fault\""));
        assert_true(tally.same > 100);
    }
}

TEST(checks_verdicts_recounts_and_redos_come_out_the_same) {
    int redos = 0;
    int verdicts = 0;
    for (uint64_t seed = 0; seed < SWEEP(150); seed++) {
        remove("run.jsonl");
        scripted_open_at_random(seed, "journal=run.jsonl");
        for (int i = 0; i < 60; i++) {
            scripted_change_at_random();
            scripted_step();
        }
        scripted_close(NULL);
        replay_tally tally = replay();
        const char *text = read_text("run.jsonl");
        assert_int_equal(tally.first_different_line, 0);
        assert_int_equal(tally.steps_left_out, 0);
        redos += count_in(text, "\"event\":\"redo\"");
        verdicts += count_in(text, "\"event\":\"verdict\"");
    }
    assert_true(redos > SWEEP(100) && verdicts > SWEEP(100));
}

static bf_status take_any_time(rig *self, const bf_slice *slice) {
    wrapped_clock.slept_seconds += (double)random_between(&random_state, 1, 9);
    int64_t room = program.room * (1 + slice->remedies[RECOMPUTE] / 4);
    int64_t size = self->job.sizes ? self->job.sizes[slice->first] : self->job.size;
    return slice->count * size * size <= room ? BF_OK : BF_OUT_OF_MEMORY;
}

TEST(forecasts_steady_turns_timings_and_filled_slices_come_out_the_same) {
    program.remedies[RECOMPUTE].flags |= BF_IF_FASTER;
    for (uint64_t seed = 0; seed < 8; seed++) {
        remove("run.jsonl");
        random_state = seed;
        program.has_readings = seed % 2;
        rig *run = open_remedied(
            seed < 4 ? NULL : "return { plan = function(s) return math.min(s.suggested, 12) end }",
            OPTIONS("journal=run.jsonl", "log=quiet"));
        run->before_slice = take_any_time;
        int64_t sizes[32];
        for (int i = 0; i < 600; i++) {
            program.room = random_between(&random_state, 40000, 120000);
            run->job.size = random_between(&random_state, 60, 128);
            for (int j = 0; j < 32; j++) sizes[j] = run->job.size - j;
            run->job.sizes = seed % 4 < 2 ? NULL : sizes;
            assert_ok((one_in(5) ? rig_map : rig_step)(run));
        }
        rig_close(NULL);
        replay_tally tally = replay();
        assert_int_equal(tally.first_different_line, 0);
        assert_int_equal(tally.steps_left_out, 0);
        assert_contains(read_text("run.jsonl"), "\"timed_microseconds\"");
        assert_contains(read_text("run.jsonl"), "\"curve_bend\"");
        if (!program.has_readings) assert_contains(read_text("run.jsonl"), "\"candidates\"");
    }
}

TEST(skips_stops_and_reloads_come_out_the_same) {
    static const char *const policies[] = {
        "return { max_skips = 1, plan = function(s)\n"
        "  return ({ 'skip', 'skip', 'stop', 'give_up' })[s.index % 9] end }",
        "return { min_slice = 3, on_commit = function(s) return s.index % 5 == 0 and 'stop' end,\n"
        "  on_oom = function(s) return s.elapsed_seconds * 1e6 % 3 < 1 and 'stop' end }"};
    random_state = 1;
    write_text("mine.lua", policies[0]);
    rig *run = rig_open(OPTIONS("journal=run.jsonl", "policy=mine.lua", "reload_seconds=0"));
    for (int i = 0; i < 400; i++) {
        if (i % 50 == 0) write_text("mine.lua", policies[i / 50 % 2]);
        if (one_in(10)) run->limit = random_between(&random_state, 4, 300);
        (one_in(5) ? rig_map : rig_step)(run);
    }
    rig_close(NULL);
    scripted_open(BF_SLICING_INEXACT, 1 << 20,
                  "return { plan = function(s) return s.exact == false and 'skip' or 8 end }",
                  OPTIONS("journal=run.jsonl"));
    assert_int_equal(scripted_step(), BF_SKIPPED);
    replay_tally tally = replay();
    assert_int_equal(tally.first_different_line, 0);
    assert_int_equal(tally.steps_left_out, 0);
    assert_true(count_in(read_text("run.jsonl"), "\"move\":\"stop\"") > 40);
}

TEST(a_decision_that_was_changed_is_found) {
    rig *run = rig_open(OPTIONS("journal=run.jsonl"));
    run->limit = 100;
    rig_run(run, 1);
    char *text = read_text("run.jsonl");
    strstr(text, "\"next_slice\":64")[strlen("\"next_slice\":")] = '5';
    write_text("run.jsonl", text);
    assert_int_equal(replay().first_different_line, 4);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        REMEDY_TEST(every_decision_comes_out_the_same),
        SCRIPTED_TEST(checks_verdicts_recounts_and_redos_come_out_the_same),
        REMEDY_TEST(forecasts_steady_turns_timings_and_filled_slices_come_out_the_same),
        SCRIPTED_TEST(skips_stops_and_reloads_come_out_the_same),
        FOLDER_TEST(a_decision_that_was_changed_is_found),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
