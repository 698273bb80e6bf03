#include "runs.h"

static bool is_sooner_dropped(const run_record *left, const run_record *right) {
    return left->has_stop != right->has_stop ? left->has_stop : left->heard_at < right->heard_at;
}

static int make_room(run_table *runs) {
    if (runs->count < MAX_RUNS) return runs->count++;
    int dropped = 0;
    for (int i = 1; i < MAX_RUNS; i++)
        if (is_sooner_dropped(&runs->records[i], &runs->records[dropped])) dropped = i;
    runs->dropped_open_run |= !runs->records[dropped].has_stop;
    return dropped;
}

static run_record begin_record(uint64_t key, const json_t *line) {
    double time = field_seconds(line, "time");
    return (run_record){.key = key,
                        .rank =
                            field_has_number(line, "rank") ? field_count(line, "rank") : NO_RANK,
                        .first_time = time,
                        .last_time = time,
                        .in_pytorch = field_equals(line, "host", "pytorch"),
                        .has_start = field_equals(line, "event", "start")};
}

static void note_remedies(run_record *run, const json_t *line) {
    const json_t *options = json_object_get(line, "options");
    if (!json_object_get(options, "remedies")) return;
    run->remedies = !json_object_get(line, "offers")            ? REMEDIES_NOT_OFFERED
                    : !field_equals(options, "remedies", "all") ? REMEDIES_RESTRICTED
                                                                : REMEDIES_UNHINDERED;
}

run_record *runs_find(run_table *runs, const json_t *line, run_standing *standing) {
    uint64_t key = field_hash(line, "run", 0);
    int at = 0;
    while (at < runs->count && runs->keys[at] != key) at++;
    *standing = RUN_KNOWN;
    if (at == runs->count) {
        run_record fresh = begin_record(key, line);
        *standing = runs->dropped_open_run && !fresh.has_start ? RUN_RETURNING : RUN_NEW;
        at = make_room(runs);
        runs->keys[at] = key;
        runs->records[at] = fresh;
    }
    runs->records[at].heard_at = ++runs->lines;
    note_remedies(&runs->records[at], line);
    return &runs->records[at];
}
