/* The report in words, for the terminal and the page alike. */
#include <math.h>

#include "advice.h"
#include "charts.h"
#include "core/plan.h"
#include "formats.h"

enum {
    MAX_LEAKS_SHOWN = 8,
    MAX_JOBS_IN_DOUBT_SHOWN = 8,
    MAX_REMEDIES_SHOWN = 8,
    MAX_PERIODS_SHOWN = 3
};

static const char TIME_FORMAT[] = "%Y-%m-%d %H:%M:%S";

/* Adds "3 things" to a list with commas, unless there are none. */
static void list_counted(phrase *list, int64_t count, const char *one, const char *many) {
    if (count == 0) return;
    *list = phrase_of("%s%s%s %s", list->text, list->text[0] ? ", " : "", phrase_count(count).text,
                      count == 1 ? one : many);
}

static phrase list_troubles(const tally *total) {
    phrase list = {""};
    int64_t skips = total->endings[ENDING_SKIPPED];
    int64_t give_ups = total->endings[ENDING_GAVE_UP];
    list_counted(&list, give_ups, "give-up", "give-ups");
    list_counted(&list, skips, "batch skipped", "batches skipped");
    list_counted(&list, tally_endings(total) - skips - give_ups,
                 "step that failed or was interrupted", "steps that failed or were interrupted");
    list_counted(&list, total->kills, "run killed by a slice", "runs killed by a slice");
    list_counted(&list, total->inexact_steps, "inexact step", "inexact steps");
    list_counted(&list, total->leak_warnings, "leak warning", "leak warnings");
    if (tally_endings(total) > 0) return list;
    list_counted(&list, tally_faults(total) - total->recovered, "fault in an unfinished step",
                 "faults in unfinished steps");
    return list;
}

static void write_verdict(const document *page, const summary *sum) {
    phrase troubles = list_troubles(&sum->total);
    phrase unfinished = {""};
    if (sum->runs_without_stop > 0)
        unfinished = phrase_of(" %s did not stop: killed, or still going.",
                               phrase_counted(sum->runs_without_stop, "run").text);
    phrase verdict = phrase_of("Nothing went wrong%s.", unfinished.text[0] ? " so far" : "");
    const char *style = unfinished.text[0] ? "mixed" : "good";
    if (troubles.text[0]) {
        verdict = phrase_of("Needs a look: %s.", troubles.text);
        style = "bad";
    } else if (!summary_is_healthy(sum)) {
        verdict = phrase_of("Memory ran out. Every fault was recovered, and no sample was lost.");
    }
    phrase stopped = {""};
    if (sum->total.endings[ENDING_STOPPED] > 0)
        stopped = phrase_of(" The policy stopped %s.",
                            phrase_counted(sum->total.endings[ENDING_STOPPED], "step").text);
    document_paragraph(page, style,
                       phrase_of("%s%s%s", verdict.text, stopped.text, unfinished.text).text);
}

static phrase describe_runs(const summary *sum) {
    phrase ranks = {""};
    if (sum->rank_count > 0)
        ranks = phrase_of(" on %s", phrase_counted(sum->rank_count, "rank").text);
    return phrase_of("%s%s, from %s to %s UTC", phrase_count(sum->total.runs).text, ranks.text,
                     phrase_time(sum->first_time, TIME_FORMAT).text,
                     phrase_time(sum->last_time, TIME_FORMAT).text);
}

static phrase describe_faults(const tally *total) {
    if (tally_faults(total) == 0) return phrase_of("none");
    phrase kinds = {""};
    list_counted(&kinds, total->faults[FAULT_SURPRISE], "surprise", "surprises");
    list_counted(&kinds, total->faults[FAULT_PROBE], "planned probe", "planned probes");
    list_counted(&kinds, total->faults[FAULT_DRILL], "from the fire drill", "from the fire drill");
    return phrase_of("%s (%s); %s recovered", phrase_count(tally_faults(total)).text, kinds.text,
                     phrase_count(total->recovered).text);
}

static phrase describe_skips(const tally *total) {
    phrase list = {""};
    list_counted(&list, total->endings[ENDING_SKIPPED], "batch", "batches");
    list_counted(&list, total->samples_skipped, "sample", "samples");
    return list.text[0] ? list : phrase_of("none");
}

static phrase describe_time_lost(const summary *sum) {
    const tally *total = &sum->total;
    double wasted = tally_wasted_seconds(total);
    phrase covered = phrase_duration(total->covered_seconds);
    if (wasted == 0) return phrase_of("none of %s", covered.text);
    double percent = 100 * wasted / fmax(total->covered_seconds, wasted);
    return phrase_of(
        "%s of %s (%.*f%%)%s: %s in failed attempts, %s waiting", phrase_duration(wasted).text,
        covered.text, percent < 1 ? 2 : 1, percent, sum->rank_count > 1 ? " on the worst rank" : "",
        phrase_duration(total->lost_seconds).text, phrase_duration(total->waited_seconds).text);
}

static phrase describe_remedies(const tally *total) {
    phrase use =
        phrase_of("in force in %s", phrase_counted(total->steps_with_remedies, "step").text);
    if (total->remedy_failures == 0) return use;
    return phrase_of("%s; %s", use.text, phrase_counted(total->remedy_failures, "failure").text);
}

/* Empty if every step is known to be exact. */
static phrase describe_exactness(const tally *counts) {
    phrase list = {""};
    list_counted(&list, counts->inexact_steps, "inexact step", "inexact steps");
    list_counted(&list, counts->unchecked_steps, "step in unchecked slices",
                 "steps in unchecked slices");
    return list;
}

void prose_write_overview(const document *page, const summary *sum) {
    if (sum->lines == 0) {
        document_paragraph(page, "mixed", "The journal is empty.");
        return;
    }
    write_verdict(page, sum);
    if (!page->is_html) fputc('\n', page->out);
    document_fact(page, "Runs", describe_runs(sum).text);
    document_fact(page, "Steps",
                  phrase_of("%s committed", phrase_count(sum->total.steps).text).text);
    document_fact(page, "Faults", describe_faults(&sum->total).text);
    if (sum->remedies.row_count > 0)
        document_fact(page, "Remedies", describe_remedies(&sum->total).text);
    phrase exactness = describe_exactness(&sum->total);
    if (exactness.text[0]) document_fact(page, "Exactness", exactness.text);
    document_fact(page, "Skipped", describe_skips(&sum->total).text);
    document_fact(page, "Time lost", describe_time_lost(sum).text);
}

static void write_remark(const document *page, const remark *latest) {
    phrase when = phrase_time(latest->time, TIME_FORMAT);
    phrase job = describe_job(&latest->job, latest->rank);
    phrase said = phrase_of("Latest at %s (%s, step %s)%s", when.text, job.text,
                            phrase_count(latest->index).text, latest->text.length > 0 ? ":" : ".");
    document_detail(page, said.text);
    document_detail(page, excerpt_visible(&latest->text).text);
}

static void write_advice(const document *page, const char *advice) {
    if (*advice) document_detail(page, phrase_of("Advice: %s.", advice).text);
}

static void write_endings(const document *page, const summary *sum) {
    if (tally_endings(&sum->total) > 0) document_heading(page, "Steps that did not commit");
    for (int i = 0; i < ENDING_COUNT; i++) {
        if (sum->total.endings[i] == 0) continue;
        phrase steps = phrase_counted(sum->total.endings[i], "step");
        document_entry(page, phrase_of("%s: %s", endings[i].title, steps.text).text);
        write_remark(page, &sum->last_endings[i]);
    }
}

static void write_kills(const document *page, const summary *sum) {
    if (sum->total.kills == 0) return;
    const remark *kill = &sum->last_kill;
    document_heading(page, "Kills");
    document_entry(
        page, phrase_of("%s killed by a slice", phrase_counted(sum->total.kills, "run").text).text);
    document_detail(page, phrase_of("Latest, found at %s: a slice of %s at size %s, in %s.",
                                    phrase_time(kill->time, TIME_FORMAT).text,
                                    phrase_count(sum->killing_slice).text,
                                    phrase_count(sum->killing_size).text,
                                    describe_job(&kill->job, kill->rank).text)
                              .text);
}

static void write_leaks(const document *page, const summary *sum) {
    int shown = 0;
    for (const job_row *job = sum->jobs; job < sum->jobs + sum->job_count; job++) {
        if (job->counts.leak_warnings == 0 || shown == MAX_LEAKS_SHOWN) continue;
        if (shown++ == 0) document_heading(page, "Leaks");
        document_entry(page, phrase_of("%s: %s", describe_job(&job->name, job->rank).text,
                                       phrase_counted(job->counts.leak_warnings, "warning").text)
                                 .text);
        write_remark(page, &job->leak);
        write_advice(page, bf_cause_advice(BF_CAUSE_LEAK, job->leaks_in_pytorch));
    }
}

/* Inexact jobs come first. */
static void write_exactness(const document *page, const summary *sum) {
    int shown = 0;
    for (int wants_inexact = 1; wants_inexact >= 0; wants_inexact--)
        for (const job_row *job = sum->jobs; job < sum->jobs + sum->job_count; job++) {
            phrase steps = describe_exactness(&job->counts);
            if (!steps.text[0] || (job->counts.inexact_steps > 0) != wants_inexact ||
                shown == MAX_JOBS_IN_DOUBT_SHOWN)
                continue;
            if (shown++ == 0) document_heading(page, "Steps that may differ from the plain loop's");
            document_entry(
                page,
                phrase_of("%s: %s", describe_job(&job->name, job->rank).text, steps.text).text);
            write_remark(page, &job->exactness);
            write_advice(page, advise_on_exactness(&job->counts).text);
        }
}

static void write_causes(const document *page, const summary *sum) {
    if (sum->cause_count > 0) document_heading(page, "Likely causes");
    for (const cause_row *cause = sum->causes; cause < sum->causes + sum->cause_count; cause++) {
        document_entry(page, phrase_of("%s: %s", describe_cause(&cause->name).text,
                                       phrase_counted(cause->faults, "fault").text)
                                 .text);
        write_remark(page, &cause->latest);
        write_advice(page, cause->advice.text);
    }
}

/* As in ", with 4 to 12 of 32 blocks". Empty for a remedy that is either on or off. */
static phrase describe_levels(const remedy_row *row) {
    if (row->steps == 0 || bf_max(row->offer.levels, row->highest_level) == 1)
        return phrase_of("%s", "");
    phrase range = phrase_count(row->lowest_level);
    if (row->highest_level > row->lowest_level)
        range = phrase_of("%s to %s", range.text, phrase_count(row->highest_level).text);
    if (row->offer.levels < row->highest_level) return phrase_of(", at level %s", range.text);
    return phrase_of(", with %s of %s %s", range.text, phrase_count(row->offer.levels).text,
                     row->offer.unit.length > 0 ? excerpt_label(&row->offer.unit).text : "levels");
}

static phrase describe_period(const remedy_period *period) {
    phrase steps = phrase_of("Step %s", phrase_count(period->first_index).text);
    if (period->last_index > period->first_index)
        steps = phrase_of("Steps %s to %s", phrase_count(period->first_index).text,
                          phrase_count(period->last_index).text);
    return phrase_of("%s: came at %s, and %s %s later.", steps.text,
                     phrase_time(period->first_time, TIME_FORMAT).text,
                     period->is_withdrawn ? "went" : "was still in force",
                     phrase_duration(fmax(period->last_time - period->first_time, 0)).text);
}

static void write_remedy(const document *page, const remedy_row *row) {
    document_entry(page,
                   phrase_of("%s: %s%s", describe_remedy(&row->name, &row->job, row->rank).text,
                             phrase_counted(row->steps, "step").text, describe_levels(row).text)
                       .text);
    int64_t first = bf_max(row->period_count - MAX_PERIODS_SHOWN, 0);
    if (first > 0)
        document_detail(
            page,
            phrase_of("It came %s times. The latest:", phrase_count(row->period_count).text).text);
    for (int64_t i = first; i < row->period_count; i++)
        document_detail(page, describe_period(remedy_period_at(row, i)).text);
    if (row->failures > 0) {
        document_detail(
            page, phrase_of("It failed %s.", phrase_counted(row->failures, "time").text).text);
        write_remark(page, &row->last_failure);
    }
    write_advice(page, advise_on_remedy(row).text);
}

/* One that failed may have no steps, so it has a share of the page of its own. */
static void write_remedies(const document *page, const remedy_table *used) {
    if (used->row_count > 0) document_heading(page, "Remedies");
    int shown = 0;
    for (int i = 0; i < used->row_count; i++) {
        if (shown >= MAX_REMEDIES_SHOWN * (used->rows[i].failures > 0 ? 2 : 1)) continue;
        write_remedy(page, &used->rows[i]);
        shown++;
    }
    if (shown < used->row_count)
        document_entry(page,
                       phrase_of("and %d more, which --json lists", used->row_count - shown).text);
}

static void fill_counts(const tally *counts, phrase *cells) {
    cells[0] = phrase_count(tally_faults(counts));
    cells[1] = phrase_count(counts->faults[FAULT_PROBE]);
    cells[2] = phrase_count(counts->endings[ENDING_SKIPPED]);
    cells[3] = phrase_duration(tally_wasted_seconds(counts));
}

static phrase count_or_dash(int64_t count) {
    return count > 0 ? phrase_count(count) : phrase_of("-");
}

static void fill_job(const void *jobs, int row, phrase cells[MAX_COLUMNS]) {
    const job_row *job = (const job_row *)jobs + row;
    cells[0] = describe_job(&job->name, job->rank);
    cells[1] = count_or_dash(job->last_index);
    cells[2] = count_or_dash(job->samples);
    cells[3] = count_or_dash(job->slice);
    cells[4] = count_or_dash(job->smallest_slice);
    fill_counts(&job->counts, cells + 5);
}

static void fill_rank(const void *ranks, int row, phrase cells[MAX_COLUMNS]) {
    const rank_row *rank = (const rank_row *)ranks + row;
    cells[0] = phrase_count(rank->rank);
    cells[1] = phrase_count(rank->counts.runs);
    cells[2] = phrase_count(rank->counts.steps);
    fill_counts(&rank->counts, cells + 3);
}

static void write_tables(const document *page, const summary *sum) {
    if (sum->job_count > 0) {
        document_heading(page, "Jobs");
        document_table(page, &(table){{"job", "last step", "batch", "last slice", "smallest",
                                       "faults", "probes", "skips", "time lost"},
                                      1,
                                      sum->job_count,
                                      fill_job,
                                      sum->jobs});
    }
    if (sum->rank_count > 0) {
        document_heading(page, "Ranks");
        document_table(page,
                       &(table){{"rank", "runs", "steps", "faults", "probes", "skips", "time lost"},
                                1,
                                sum->rank_count,
                                fill_rank,
                                sum->ranks});
    }
}

phrase prose_note_at(const summary *sum, int index) {
    if (index < sum->damaged_count) {
        const damaged_file *file = &sum->damaged[index];
        return journal_describe_damage(file->name, file->lines, file->first_line);
    }
    index -= sum->damaged_count;
    const struct {
        bool applies;
        const char *text;
    } notes[] = {
        {sum->damaged_count == MAX_DAMAGED_FILES, "more files may have damaged lines"},
        {sum->left_out_jobs, "there are more jobs than rows; the totals count them all"},
        {sum->left_out_causes, "there are more causes than are listed"},
        {sum->remedies.left_out_rows,
         "there are more remedies than rows; the totals count them all"},
        {sum->remedies.lost_track_of_jobs,
         "too many jobs had remedies at once, so the counts of their steps may be low"},
        {sum->spare_rank.runs > 0, "there are more ranks than rows; the totals count them all"},
        {sum->lost_track_of_runs,
         "too many runs were open at once, so the counts of runs and steps may be low"},
        {sum->met_unknown_rank,
         "a rank's journal lacks its start line, so its steps are counted as a run of their own"},
    };
    for (size_t i = 0; i < BF_COUNT(notes); i++)
        if (notes[i].applies && index-- == 0) return phrase_of("%s", notes[i].text);
    return phrase_of("%s", "");
}

void prose_write_details(const document *page, const summary *sum) {
    write_endings(page, sum);
    write_kills(page, sum);
    write_leaks(page, sum);
    write_exactness(page, sum);
    write_remedies(page, &sum->remedies);
    write_causes(page, sum);
    write_tables(page, sum);
    for (int i = 0; prose_note_at(sum, i).text[0]; i++) {
        if (i == 0) document_heading(page, "Notes");
        document_detail(page, prose_note_at(sum, i).text);
    }
}

void report_write_text(FILE *out, const report *content) {
    const document page = {out, false};
    prose_write_overview(&page, &content->sum);
    prose_write_details(&page, &content->sum);
}
