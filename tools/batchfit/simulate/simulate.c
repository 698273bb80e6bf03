/* batchfit simulate */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "commands.h"
#include "core/text.h"
#include "document.h"
#include "hindsight.h"
#include "offer_flag.h"
#include "oracle.h"
#include "recording.h"
#include "score.h"
#include "system/system.h"

enum { POLICY, BUILT_IN, BEST_FIXED, ORACLE, PLAYERS };
enum { MAX_ROWS = (TRACE_KINDS + 1) * PLAYERS };

static const char BUILT_IN_POLICY[] = "default";
static const int64_t MAX_RECORDED_STEPS = 20000000;
static const int64_t MAX_RECORDED_SAMPLES = 10000000000;

typedef struct {
    phrase trace;
    score scores[PLAYERS];
    int64_t fixed_slice; /* 0 where slices are not enough, or the trace is a journal */
} result;

typedef struct {
    const char *policy;
    const char *journal;
    bool traces[TRACE_KINDS];
    int64_t seed;
    savings remedies;
    bool has_offer_flag; /* so the remedies take the place of a journal's too */
    bool with_readings;
    bool is_cut_short;
    int count;
    result results[TRACE_KINDS + 1];
} simulation;

static bool play(const simulation *run, track *job, result *into) {
    phrase error;
    oracle_price(job);
    score_oracle(&into->scores[ORACLE], job);
    if (score_policy(&into->scores[POLICY], job, run->policy, run->with_readings, &error) &&
        score_policy(&into->scores[BUILT_IN], job, BUILT_IN_POLICY, run->with_readings, &error))
        return true;
    complain("%s", error.text);
    return false;
}

static void play_best_fixed(result *into, int kind, uint64_t seed) {
    trace_step *steps = allocate(TRACE_STEPS, sizeof *steps);
    trace_make(kind, seed, steps);
    fixed_slice best = hindsight_best_slice(steps);
    free(steps);
    score *total = &into->scores[BEST_FIXED];
    *total = into->scores[ORACLE];
    total->cost = best.cost;
    total->faults = best.faults;
    into->fixed_slice = best.slice;
}

static bool play_trace(simulation *run, int kind) {
    result *into = &run->results[run->count++];
    into->trace = phrase_of("%s", trace_name(kind));
    track job = track_of_trace(kind, (uint64_t)run->seed);
    job.remedies = run->remedies;
    bool played = play(run, &job, into);
    track_free(&job);
    if (played && trace_family_of(kind) != TRACE_REMEDIED)
        play_best_fixed(into, kind, (uint64_t)run->seed);
    return played;
}

static bool read_recording(const char *path, recording *record) {
    journal_reader reader;
    journal_open(&reader, path);
    recording_read(record, &reader);
    if (!journal_close(&reader)) {
        complain("%s", reader.error.text);
        return false;
    }
    if (reader.damaged_lines > 0)
        complain("%s", journal_describe_damage(reader.name, reader.damaged_lines,
                                               reader.first_damaged_line)
                           .text);
    if (record->stretches == 0) complain("%s: it holds no step to simulate", reader.name);
    return record->stretches > 0;
}

static bool play_journal(simulation *run) {
    result *into = &run->results[run->count++];
    into->trace = phrase_of("journal");
    recording *record = allocate(1, sizeof *record);
    record->steps_left = MAX_RECORDED_STEPS;
    record->samples_left = MAX_RECORDED_SAMPLES;
    record->given = run->remedies;
    bool played = read_recording(run->journal, record);
    for (int i = 0; played && i < record->count; i++) {
        track *job = &record->jobs[i].steps;
        if (run->has_offer_flag) job->remedies = run->remedies;
        played = play(run, job, into);
    }
    run->is_cut_short = record->is_cut_short;
    if (played && run->is_cut_short)
        complain("the journal is too long, so only its first %s are simulated",
                 phrase_counted(into->scores[ORACLE].steps, "step").text);
    recording_clear(record);
    free(record);
    return played;
}

static json_t *score_as_json(const score *total) {
    return json_pack(
        "{sf sf sI sI sI sI sI sf sI sI}", "goodput", score_goodput(total), "cost", total->cost,
        "committed", (json_int_t)total->committed, "faults", (json_int_t)total->faults, "skips",
        (json_int_t)total->skips, "give_ups", (json_int_t)total->give_ups, "stops",
        (json_int_t)total->stops, "waited_seconds", total->waited_seconds, "steps_with_remedies",
        (json_int_t)total->steps_with_remedies, "inexact_steps", (json_int_t)total->inexact_steps);
}

static json_t *result_as_json(const result *each) {
    json_t *object = json_pack("{ss sI so so so}", "trace", each->trace.text, "steps",
                               (json_int_t)each->scores[ORACLE].steps, "policy",
                               score_as_json(&each->scores[POLICY]), "built_in",
                               score_as_json(&each->scores[BUILT_IN]), "oracle",
                               score_as_json(&each->scores[ORACLE]));
    if (each->fixed_slice == 0) return object;
    json_t *fixed = score_as_json(&each->scores[BEST_FIXED]);
    json_object_set_new(fixed, "slice", json_integer(each->fixed_slice));
    json_object_set_new(object, "best_fixed", fixed);
    return object;
}

static void print_as_json(const simulation *run) {
    json_t *traces = json_array();
    for (int i = 0; i < run->count; i++)
        json_array_append_new(traces, result_as_json(&run->results[i]));
    write_json(stdout, json_pack("{si ss sI sb sb so}", "version", JSON_OUTPUT_VERSION, "policy",
                                 phrase_visible(run->policy).text, "seed", (json_int_t)run->seed,
                                 "readings", run->with_readings, "cut_short", run->is_cut_short,
                                 "traces", traces));
}

/* The built-in policy is not shown beside itself. */
static int first_player(const simulation *run) {
    return strcmp(run->policy, BUILT_IN_POLICY) == 0 ? BUILT_IN : POLICY;
}

/* Gives how many rows there are, each a result's place times PLAYERS, plus a player. */
static int list_rows(const simulation *run, int rows[MAX_ROWS]) {
    int count = 0;
    for (int i = 0; i < run->count; i++)
        for (int player = first_player(run); player < PLAYERS; player++)
            if (player != BEST_FIXED || run->results[i].fixed_slice > 0)
                rows[count++] = i * PLAYERS + player;
    return count;
}

static void fill_row(const void *source, int row, phrase cells[MAX_COLUMNS]) {
    const simulation *run = source;
    int rows[MAX_ROWS] = {0};
    list_rows(run, rows);
    int player = rows[row] % PLAYERS;
    const result *each = &run->results[rows[row] / PLAYERS];
    const score *total = &each->scores[player];
    phrase fixed = phrase_of("fixed at %s", phrase_count(each->fixed_slice).text);
    const char *names[PLAYERS] = {bf_file_name(run->policy), "built-in", fixed.text, "oracle"};
    if (player == first_player(run)) cells[0] = each->trace;
    cells[1] = phrase_visible(names[player]);
    cells[2] = phrase_of("%.3f", score_goodput(total));
    cells[3] = phrase_count(total->committed);
    cells[4] = phrase_count(total->faults);
    cells[5] = phrase_count(total->skips);
    cells[6] = phrase_count(total->give_ups);
    cells[7] = phrase_duration(total->waited_seconds);
    cells[8] = phrase_count(total->steps_with_remedies);
    cells[9] = phrase_count(total->inexact_steps);
}

static void print_as_text(const simulation *run) {
    const document page = {stdout, false};
    document_table(&page, &(table){{"trace", "policy", "goodput", "committed", "faults", "skips",
                                    "give-ups", "waited", "with remedies", "inexact"},
                                   2,
                                   list_rows(run, (int[MAX_ROWS]){0}),
                                   fill_row,
                                   run});
    printf(
        "\nGoodput is the oracle's cost over the cost paid. Lost batches lower it; waits do not.\n"
        "%s\n",
        run->with_readings ? "Memory readings are simulated."
                           : "There are no memory readings; --readings adds them.");
    int64_t stops = 0;
    for (int i = 0; i < run->count; i++) stops += run->results[i].scores[POLICY].stops;
    if (stops > 0)
        printf("The policy stopped %s, whose remaining batches count as lost.\n",
               phrase_counted(stops, "job").text);
}

static int choose_traces(const arguments *given, simulation *run) {
    const char *name;
    for (int i = 0; (name = arguments_flag(given, "--trace", i)); i++) {
        bf_nearest nearest = {.word = name};
        for (int kind = 0; kind < TRACE_KINDS; kind++) {
            bf_nearest_offer(&nearest, trace_name(kind));
            run->traces[kind] |= nearest.edits == 0 && nearest.best == trace_name(kind);
        }
        if (nearest.edits > 0)
            return refuse_usage(
                given, phrase_of("unknown trace '%.64s'; did you mean '%s'?", name, nearest.best));
    }
    if (!run->journal && !arguments_flag(given, "--trace", 0))
        for (int kind = 0; kind < TRACE_KINDS; kind++) run->traces[kind] = true;
    return EXIT_SUCCESS;
}

static bool read_seed(const char *text, int64_t *seed) {
    errno = 0;
    *seed = strtoll(text, NULL, 10);
    return errno == 0 && text[strspn(text, "0123456789")] == '\0';
}

static int read_arguments(const arguments *given, simulation *run) {
    const char *flagged = arguments_flag(given, "--policy", 0);
    const char *operand = arguments_operand(given, 0);
    if (flagged && operand) return refuse_usage(given, phrase_of("the policy is given twice"));
    run->policy = flagged ? flagged : operand ? operand : BUILT_IN_POLICY;
    if (operand && strstr(operand, ".jsonl"))
        return refuse_usage(given, phrase_of("put --journal before a journal"));
    run->journal = arguments_flag(given, "--journal", 0);
    run->with_readings = arguments_flag(given, "--readings", 0);
    const char *seed = arguments_flag(given, "--seed", 0);
    if (seed && !read_seed(seed, &run->seed))
        return refuse_usage(
            given,
            phrase_of("--seed must be a whole number from 0 to 2^63 - 1, not '%.64s'", seed));
    run->has_offer_flag = arguments_flag(given, "--offer", 0);
    int code = read_offer_flag(given, &run->remedies);
    return code == EXIT_SUCCESS ? choose_traces(given, run) : code;
}

static int run_simulation(const arguments *given) {
    simulation run = {0};
    int code = read_arguments(given, &run);
    if (code != EXIT_SUCCESS) return code;
    if (run.journal && !play_journal(&run)) return EXIT_FAILURE;
    for (int kind = 0; kind < TRACE_KINDS; kind++)
        if (run.traces[kind] && !play_trace(&run, kind)) return EXIT_FAILURE;
    (arguments_flag(given, "--json", 0) ? print_as_json : print_as_text)(&run);
    return EXIT_SUCCESS;
}

const command simulate_command = {
    .name = "simulate",
    .summary = "compare a policy with the built-in one, on traces or a journal",
    .details = "Runs a policy on simulated memory, and prints its goodput beside the built-in\n"
               "policy's and an oracle's. Without --trace or --journal it runs every trace.\n"
               "It offers PyTorch's remedies, or the journal's, unless --offer names others.",
    .operand_name = "POLICY",
    .flags =
        (const flag[]){{"--policy", "POLICY", .help = "a shipped name or a path"},
                       {"--trace", "NAME",
                        "fixed, squeeze, neighbour, blips, long_samples, leak, oversize, "
                        "samples_meet, longest_first, shortest_first, quadratic, sawtooth, "
                        "flicker, square_wave, random_walk or jitter; may repeat",
                        true},
                       {"--journal", "FILE", .help = "infer a trace from a recorded run"},
                       OFFER_FLAG,
                       {"--seed", "N", .help = "vary the built-in traces (default 0)"},
                       {"--readings", .help = "simulate memory readings, as shared_card needs"},
                       {"--json", .help = "print JSON, for scripts"},
                       {0}},
    .run = run_simulation,
};
