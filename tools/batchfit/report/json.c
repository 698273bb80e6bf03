/* The report for scripts. */
#include "advice.h"
#include "core/plan.h"
#include "formats.h"

static void set_count(json_t *object, const char *key, int64_t count) {
    json_object_set_new(object, key, count < 0 ? json_null() : json_integer(count));
}

static void set_seconds(json_t *object, const char *key, double seconds) {
    json_object_set_new(object, key, json_real(seconds));
}

static void set_counts(json_t *object, const tally *counts) {
    set_count(object, "faults", tally_faults(counts));
    set_count(object, "surprises", counts->faults[FAULT_SURPRISE]);
    set_count(object, "probes", counts->faults[FAULT_PROBE]);
    set_count(object, "drill_faults", counts->faults[FAULT_DRILL]);
    set_count(object, "recovered", counts->recovered);
    set_count(object, "skips", counts->endings[ENDING_SKIPPED]);
    set_count(object, "samples_skipped", counts->samples_skipped);
    set_count(object, "give_ups", counts->endings[ENDING_GAVE_UP]);
    set_count(object, "stops", counts->endings[ENDING_STOPPED]);
    set_count(object, "kills", counts->kills);
    set_count(object, "leak_warnings", counts->leak_warnings);
    set_count(object, "steps_with_remedies", counts->steps_with_remedies);
    set_count(object, "inexact_steps", counts->inexact_steps);
    set_count(object, "unchecked_steps", counts->unchecked_steps);
    set_count(object, "remedy_failures", counts->remedy_failures);
    set_seconds(object, "lost_seconds", counts->lost_seconds);
    set_seconds(object, "waited_seconds", counts->waited_seconds);
}

static void set_runs_and_counts(json_t *object, const tally *counts) {
    set_count(object, "runs", counts->runs);
    set_count(object, "steps", counts->steps);
    set_counts(object, counts);
    set_seconds(object, "covered_seconds", counts->covered_seconds);
}

static json_t *add_row(json_t *rows) {
    json_t *row = json_object();
    json_array_append_new(rows, row);
    return row;
}

static void set_job(json_t *row, const excerpt *name, int64_t rank) {
    json_object_set_new(row, "name", excerpt_as_json(name));
    set_count(row, "rank", rank);
}

static void set_remark(json_t *row, const remark *latest, const char *text_key) {
    set_seconds(row, "time", latest->time);
    set_job(row, &latest->job, latest->rank);
    set_count(row, "index", latest->index);
    json_object_set_new(row, text_key, excerpt_as_json(&latest->text));
}

static void set_advice(json_t *row, const char *advice) {
    json_object_set_new(row, "advice", *advice ? json_string(advice) : json_null());
}

static void list_endings(json_t *rows, const summary *sum) {
    for (int i = 0; i < ENDING_COUNT; i++) {
        if (sum->total.endings[i] == 0) continue;
        json_t *row = add_row(rows);
        json_object_set_new(row, "status", json_string(endings[i].status));
        set_count(row, "count", sum->total.endings[i]);
        set_remark(row, &sum->last_endings[i], "message");
    }
}

static void list_causes(json_t *rows, const summary *sum) {
    for (const cause_row *cause = sum->causes; cause < sum->causes + sum->cause_count; cause++) {
        json_t *row = add_row(rows);
        json_object_set_new(row, "cause", excerpt_as_json(&cause->name));
        set_count(row, "count", cause->faults);
        set_remark(row, &cause->latest, "detail");
        set_advice(row, cause->advice.text);
    }
}

static void list_leaks(json_t *rows, const summary *sum) {
    for (const job_row *job = sum->jobs; job < sum->jobs + sum->job_count; job++) {
        if (job->counts.leak_warnings == 0) continue;
        json_t *row = add_row(rows);
        set_remark(row, &job->leak, "detail");
        set_count(row, "bytes_per_step", job->leak_bytes_per_step);
        set_count(row, "steps_left", job->leak_steps_left);
        set_advice(row, bf_cause_advice(BF_CAUSE_LEAK, job->leaks_in_pytorch));
    }
}

static void list_exactness(json_t *rows, const summary *sum) {
    for (const job_row *job = sum->jobs; job < sum->jobs + sum->job_count; job++) {
        if (job->counts.inexact_steps == 0 && job->counts.unchecked_steps == 0) continue;
        json_t *row = add_row(rows);
        set_remark(row, &job->exactness, "detail");
        set_count(row, "inexact_steps", job->counts.inexact_steps);
        set_count(row, "unchecked_steps", job->counts.unchecked_steps);
        set_advice(row, advise_on_exactness(&job->counts).text);
    }
}

static json_t *describe_periods(const remedy_row *remedy) {
    json_t *rows = json_array();
    for (int64_t i = bf_max(remedy->period_count - MAX_PERIODS, 0); i < remedy->period_count; i++) {
        const remedy_period *period = remedy_period_at(remedy, i);
        json_t *row = add_row(rows);
        set_count(row, "first_index", period->first_index);
        set_count(row, "last_index", period->last_index);
        set_seconds(row, "first_time", period->first_time);
        set_seconds(row, "last_time", period->last_time);
        json_object_set_new(row, "withdrawn", json_boolean(period->is_withdrawn));
    }
    return rows;
}

static json_t *describe_last_failure(const remedy_row *remedy) {
    if (remedy->failures == 0) return json_null();
    json_t *failure = json_object();
    set_remark(failure, &remedy->last_failure, "message");
    return failure;
}

static void set_level(json_t *row, const char *key, int64_t level) {
    set_count(row, key, level > 0 ? level : BF_UNKNOWN);
}

static void list_remedies(json_t *rows, const summary *sum) {
    for (int i = 0; i < sum->remedies.row_count; i++) {
        const remedy_row *remedy = &sum->remedies.rows[i];
        const excerpt *unit = &remedy->offer.unit;
        json_t *row = add_row(rows);
        json_object_set_new(row, "remedy", excerpt_as_json(&remedy->name));
        set_job(row, &remedy->job, remedy->rank);
        set_count(row, "steps", remedy->steps);
        set_level(row, "lowest_level", remedy->lowest_level);
        set_level(row, "highest_level", remedy->highest_level);
        set_level(row, "levels", remedy->offer.levels);
        json_object_set_new(row, "unit", unit->length > 0 ? excerpt_as_json(unit) : json_null());
        set_count(row, "period_count", remedy->period_count);
        json_object_set_new(row, "periods", describe_periods(remedy));
        set_count(row, "failures", remedy->failures);
        json_object_set_new(row, "last_failure", describe_last_failure(remedy));
        set_advice(row, advise_on_remedy(remedy).text);
    }
}

static void list_jobs(json_t *rows, const summary *sum) {
    for (const job_row *job = sum->jobs; job < sum->jobs + sum->job_count; job++) {
        json_t *row = add_row(rows);
        set_job(row, &job->name, job->rank);
        set_count(row, "last_index", job->last_index);
        set_count(row, "samples", job->samples);
        set_count(row, "last_slice", job->slice);
        set_count(row, "smallest_slice", job->smallest_slice);
        set_counts(row, &job->counts);
    }
}

static void list_ranks(json_t *rows, const summary *sum) {
    for (const rank_row *rank = sum->ranks; rank < sum->ranks + sum->rank_count; rank++) {
        json_t *row = add_row(rows);
        set_count(row, "rank", rank->rank);
        set_runs_and_counts(row, &rank->counts);
    }
}

static void list_damaged_files(json_t *rows, const summary *sum) {
    for (int i = 0; i < sum->damaged_count; i++) {
        json_t *row = add_row(rows);
        json_object_set_new(row, "file", json_string(phrase_visible(sum->damaged[i].name).text));
        set_count(row, "lines", sum->damaged[i].lines);
        set_count(row, "first_line", sum->damaged[i].first_line);
    }
}

static void list_notes(json_t *rows, const summary *sum) {
    for (int i = 0; prose_note_at(sum, i).text[0]; i++)
        json_array_append_new(rows, json_string(prose_note_at(sum, i).text));
}

static json_t *describe_last_kill(const summary *sum) {
    if (sum->total.kills == 0) return json_null();
    json_t *kill = json_object();
    set_seconds(kill, "time", sum->last_kill.time);
    set_job(kill, &sum->last_kill.job, sum->last_kill.rank);
    set_count(kill, "size", sum->killing_size);
    set_count(kill, "slice", sum->killing_slice);
    return kill;
}

void report_write_json(FILE *out, const report *content) {
    static const struct {
        const char *key;
        void (*fill)(json_t *rows, const summary *sum);
    } lists[] = {{"endings", list_endings},   {"causes", list_causes},
                 {"remedies", list_remedies}, {"exactness", list_exactness},
                 {"leaks", list_leaks},       {"jobs", list_jobs},
                 {"ranks", list_ranks},       {"damaged_files", list_damaged_files},
                 {"notes", list_notes}};
    const summary *sum = &content->sum;
    json_t *root =
        json_pack("{si sb}", "version", JSON_OUTPUT_VERSION, "healthy", summary_is_healthy(sum));
    set_count(root, "lines", sum->lines);
    set_count(root, "damaged_lines", sum->damaged_lines);
    json_object_set_new(root, "first_time", sum->lines ? json_real(sum->first_time) : json_null());
    json_object_set_new(root, "last_time", sum->lines ? json_real(sum->last_time) : json_null());
    set_count(root, "runs_without_stop", sum->runs_without_stop);
    set_runs_and_counts(root, &sum->total);
    json_object_set_new(root, "last_kill", describe_last_kill(sum));
    for (size_t i = 0; i < BF_COUNT(lists); i++) {
        json_t *rows = json_array();
        lists[i].fill(rows, sum);
        json_object_set_new(root, lists[i].key, rows);
    }
    write_json(out, root);
}
