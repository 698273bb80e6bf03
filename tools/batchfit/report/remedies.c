#include "remedies.h"

#include <stdlib.h>

#include "core/plan.h"

static remedy_offer *find_offer(remedy_table *used, const char *name) {
    uint64_t key = text_hash(name, 0);
    for (int i = 0; i < used->offer_count; i++)
        if (used->offers[i].key == key) return &used->offers[i];
    return NULL;
}

static void note_offers(remedy_table *used, const json_t *offers) {
    for (size_t i = 0; i < json_array_size(offers) && i < BF_MAX_REMEDIES; i++) {
        const json_t *offer = json_array_get(offers, i);
        const char *name = json_string_value(json_object_get(offer, "name"));
        remedy_offer *kept = name ? find_offer(used, name) : NULL;
        if (name && !kept && used->offer_count < MAX_OFFERS)
            kept = &used->offers[used->offer_count++];
        if (kept)
            *kept = (remedy_offer){text_hash(name, 0), field_excerpt(offer, "unit"), kept->levels,
                                   field_count(offer, "cost_permille")};
    }
}

static void note_offered_levels(remedy_table *used, const json_t *line) {
    named_levels offered = field_levels(line, "offered");
    for (int i = 0; i < offered.count; i++) {
        remedy_offer *offer = find_offer(used, offered.names[i]);
        if (offer) offer->levels = offered.levels[i];
    }
}

/* NULL if the table is full. */
static remedy_row *find_row(remedy_table *used, const json_t *line, int64_t rank,
                            const char *name) {
    uint64_t key = text_hash(name, field_hash(line, "name", (uint64_t)rank));
    remedy_row *row = used->rows;
    while (row < used->rows + used->row_count && row->key != key) row++;
    if (row == used->rows + MAX_REMEDY_ROWS) {
        used->left_out_rows = true;
        return NULL;
    }
    if (row == used->rows + used->row_count) {
        used->row_count++;
        *row = (remedy_row){key, text_excerpt(name), field_excerpt(line, "name"), .rank = rank};
    }
    /* The offers are shared by all jobs, so only a written step has just stated its own. */
    const remedy_offer *offer = find_offer(used, name);
    if (offer && !field_equals(line, "event", "summary")) row->offer = *offer;
    return row;
}

static void note_failures(remedy_table *used, const json_t *line, int64_t rank) {
    named_levels failed = field_levels(line, "failed_remedies");
    for (int i = 0; i < failed.count; i++) {
        remedy_row *row = find_row(used, line, rank, failed.names[i]);
        if (!row) continue;
        row->failures++;
        remark_keep(&row->last_failure, line, rank, "message");
    }
}

const remedy_period *remedy_period_at(const remedy_row *row, int64_t number) {
    bool is_kept = number >= 0 && number >= row->period_count - MAX_PERIODS;
    return is_kept ? &row->periods[number % MAX_PERIODS] : NULL;
}

static remedy_period *period_of(const struct remedy_in_force *remedy) {
    return (remedy_period *)remedy_period_at(remedy->row, remedy->period);
}

static void add_steps(job_in_need *job, int64_t steps, const json_t *line, int64_t last_index) {
    for (int i = 0; i < job->count; i++) {
        add_count(&job->remedies[i].row->steps, steps);
        remedy_period *period = period_of(&job->remedies[i]);
        if (!period) continue;
        if (steps > 0) period->last_index = last_index;
        period->last_time = field_seconds(line, "time");
    }
    job->index = last_index;
    job->run_steps = field_count(line, "steps");
}

/* The index alone would not do: it jumps when a checkpoint is loaded. */
static int64_t add_unwritten_steps(job_in_need *job, const json_t *line, bool commits) {
    int64_t before = field_count(line, "index") - 1;
    int64_t committed = field_count(line, "steps") - commits - job->run_steps;
    int64_t steps = bf_max(bf_min(before - job->index, committed), 0);
    add_steps(job, steps, line, before);
    return steps;
}

static int64_t begin_period(remedy_row *row, const json_t *line) {
    row->periods[row->period_count % MAX_PERIODS] = (remedy_period){
        .first_index = field_count(line, "index"), .first_time = field_seconds(line, "time")};
    return row->period_count++;
}

static const struct remedy_in_force *find_in_force(const job_in_need *job, const remedy_row *row) {
    for (int i = 0; i < job->count; i++)
        if (job->remedies[i].row == row) return &job->remedies[i];
    return NULL;
}

static void change_remedies(remedy_table *used, job_in_need *job, const json_t *line, int64_t rank,
                            const named_levels *now) {
    const job_in_need before = *job;
    job->count = 0;
    for (int i = 0; i < now->count; i++) {
        remedy_row *row = find_row(used, line, rank, now->names[i]);
        if (!row) continue;
        int64_t level = now->levels[i];
        row->lowest_level = row->lowest_level > 0 ? bf_min(row->lowest_level, level) : level;
        row->highest_level = bf_max(row->highest_level, level);
        const struct remedy_in_force *stays = find_in_force(&before, row);
        job->remedies[job->count++] =
            stays ? *stays : (struct remedy_in_force){row, begin_period(row, line)};
    }
    for (int i = 0; i < before.count; i++) {
        remedy_period *period = period_of(&before.remedies[i]);
        if (period) period->is_withdrawn = !find_in_force(job, before.remedies[i].row);
    }
}

static void drop_need(remedy_table *used, int at) {
    int last = --used->need_count;
    used->need_keys[at] = used->need_keys[last];
    used->needs[at] = used->needs[last];
}

static int add_need(remedy_table *used, uint64_t key, const run_record *run) {
    if (used->need_count == MAX_JOBS_IN_NEED) {
        int quietest = 0;
        for (int i = 1; i < MAX_JOBS_IN_NEED; i++)
            if (used->needs[i].heard_at < used->needs[quietest].heard_at) quietest = i;
        drop_need(used, quietest);
        used->lost_track_of_jobs = true;
    }
    used->need_keys[used->need_count] = key;
    used->needs[used->need_count] = (job_in_need){.run = run->key};
    return used->need_count++;
}

static int64_t follow_job(remedy_table *used, const json_t *line, const run_record *run,
                          bool commits) {
    named_levels now = commits ? field_levels(line, "remedies") : (named_levels){0};
    if (now.count == 0 && used->need_count == 0) return 0;
    uint64_t key = field_hash(line, "name", run->key);
    int at = 0;
    while (at < used->need_count && used->need_keys[at] != key) at++;
    bool is_known = at < used->need_count;
    if (!is_known && now.count == 0) return 0;
    if (!is_known) at = add_need(used, key, run);
    job_in_need *job = &used->needs[at];
    job->heard_at = used->lines;
    int64_t index = field_count(line, "index");
    /* A summary may follow the end of the step that it describes. */
    if (is_known && field_equals(line, "event", "summary") && index == job->index) return 0;
    int64_t steps = is_known ? add_unwritten_steps(job, line, commits) : 0;
    if (commits) change_remedies(used, job, line, run->rank, &now);
    add_steps(job, commits, line, index);
    if (commits && now.count == 0) drop_need(used, at);
    return steps + (now.count > 0);
}

int64_t remedies_add(remedy_table *used, const json_t *line, const run_record *run) {
    used->lines++;
    if (field_equals(line, "event", "step")) {
        note_offered_levels(used, line);
        return follow_job(used, line, run, false);
    }
    if (line_shows_commit(line)) return follow_job(used, line, run, true);
    if (field_equals(line, "event", "fault")) note_failures(used, line, run->rank);
    note_offers(used, json_object_get(line, "offers"));
    if (field_equals(line, "event", "stop"))
        for (int at = used->need_count - 1; at >= 0; at--)
            if (used->needs[at].run == run->key) drop_need(used, at);
    return 0;
}

static int most_used_first(const void *left_row, const void *right_row) {
    const remedy_row *left = left_row;
    const remedy_row *right = right_row;
    if (left->steps != right->steps) return left->steps > right->steps ? -1 : 1;
    return (left->rank > right->rank) - (left->rank < right->rank);
}

void remedies_finish(remedy_table *used) {
    qsort(used->rows, (size_t)used->row_count, sizeof *used->rows, most_used_first);
}
