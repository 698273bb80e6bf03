#include "knowledge.h"

#include "core/error.h"

typedef struct {
    const char *name;
    size_t offset;
} field;

#define FIELD(name, member)                                                                        \
    { name, offsetof(bf_job_record, member) }

static const field counts[] = {
    FIELD("steps_begun", steps_begun),
    FIELD("skips_in_a_row", skips_in_a_row),
    FIELD("last_slices", last_slices),
    FIELD("steps", stats.steps),
    FIELD("samples", stats.samples),
    FIELD("attempts", stats.attempts),
    FIELD("faults", stats.faults),
    FIELD("faults_recovered", stats.faults_recovered),
    FIELD("skips", stats.skips),
    FIELD("samples_skipped", stats.samples_skipped),
    FIELD("give_ups", stats.give_ups),
    FIELD("search_step", search.step),
    FIELD("changed_at", search.changed_at),
    FIELD("probe_failed_at", search.probe_failed_at),
    FIELD("whole_failed_at", search.whole_failed_at),
    FIELD("drops_in_a_row", search.drops_in_a_row),
    FIELD("patience", search.patience),
    FIELD("strained_in_a_row", search.strained_in_a_row),
    FIELD("drop_step", search.drop.step),
    FIELD("drop_slice", search.drop.slice),
};

/* Each mark is [size, slice, accumulating, since, free_bytes]. */
static const field mark_lists[] = {
    FIELD("fits", search.fits),
    FIELD("failures", search.failures),
    FIELD("too_large", search.too_large),
};

/* Leaves room for the search's arithmetic. */
static const int64_t MAX_COUNT = INT64_C(1) << 60;

static void *locate(const bf_job_record *job, const field *which) {
    return (char *)job + which->offset;
}

/* Takes over the reference to `value`, which may be NULL after an error. */
static bool put(PyObject *dict, const char *key, PyObject *value) {
    bool is_put = value && PyDict_SetItemString(dict, key, value) == 0;
    Py_XDECREF(value);
    return is_put;
}

static PyObject *export_marks(const bf_marks *marks) {
    PyObject *list = PyList_New(marks->count);
    for (int i = 0; list && i < marks->count; i++) {
        const bf_mark *mark = &marks->items[i];
        PyObject *item = Py_BuildValue("[LLiLL]", (long long)mark->load.size,
                                       (long long)mark->load.slice, mark->load.accumulating,
                                       (long long)mark->since, (long long)mark->free_bytes);
        if (!item || PyList_SetItem(list, i, item) != 0) Py_CLEAR(list);
    }
    return list;
}

static PyObject *export_job(const bf_job_record *job) {
    PyObject *dict = Py_BuildValue("{sdsi}", "waited_seconds", job->stats.waited_seconds,
                                   "room_came_back", job->search.room_came_back);
    for (size_t i = 0; dict && i < BF_COUNT(counts); i++)
        if (!put(dict, counts[i].name, PyLong_FromLongLong(*(int64_t *)locate(job, &counts[i]))))
            Py_CLEAR(dict);
    for (size_t i = 0; dict && i < BF_COUNT(mark_lists); i++)
        if (!put(dict, mark_lists[i].name, export_marks(locate(job, &mark_lists[i]))))
            Py_CLEAR(dict);
    return dict;
}

PyObject *bf_knowledge_export(const bf_jobs *jobs) {
    PyObject *dict = PyDict_New();
    for (int i = 0; dict && i < jobs->count; i++)
        if (!put(dict, jobs->records[i].name, export_job(&jobs->records[i]))) Py_CLEAR(dict);
    return dict;
}

static bool refuse(const char *what) {
    PyErr_Format(PyExc_ValueError, "'%s' is missing or out of range", what);
    return false;
}

static bool read_count(PyObject *value, int64_t lowest, int64_t *count) {
    int overflow = 0;
    if (!value || !PyLong_Check(value)) return false;
    *count = PyLong_AsLongLongAndOverflow(value, &overflow);
    return !overflow && *count >= lowest && *count <= MAX_COUNT;
}

static bool import_marks(PyObject *list, bf_marks *marks) {
    static const int64_t lowest[] = {0, 1, 0, 0, BF_UNKNOWN};
    if (!list || !PyList_Check(list)) return false;
    for (Py_ssize_t i = 0; i < PyList_Size(list); i++) {
        PyObject *item = PyList_GetItem(list, i);
        int64_t parts[BF_COUNT(lowest)];
        if (!PyList_Check(item) || PyList_Size(item) != BF_COUNT(lowest)) return false;
        for (size_t part = 0; part < BF_COUNT(lowest); part++)
            if (!read_count(PyList_GetItem(item, (Py_ssize_t)part), lowest[part], &parts[part]))
                return false;
        bf_marks_add(marks, (bf_mark){{parts[0], parts[1], parts[2] != 0}, parts[3], parts[4]});
    }
    return true;
}

static bool import_job(PyObject *dict, bf_job_record *job) {
    for (size_t i = 0; i < BF_COUNT(counts); i++)
        if (!read_count(PyDict_GetItemString(dict, counts[i].name), 0, locate(job, &counts[i])))
            return refuse(counts[i].name);
    for (size_t i = 0; i < BF_COUNT(mark_lists); i++)
        if (!import_marks(PyDict_GetItemString(dict, mark_lists[i].name),
                          locate(job, &mark_lists[i])))
            return refuse(mark_lists[i].name);
    int64_t flag;
    if (!read_count(PyDict_GetItemString(dict, "room_came_back"), 0, &flag))
        return refuse("room_came_back");
    job->search.room_came_back = flag != 0;
    PyObject *waited = PyDict_GetItemString(dict, "waited_seconds");
    if (!waited || !(PyFloat_Check(waited) || PyLong_Check(waited)))
        return refuse("waited_seconds");
    job->stats.waited_seconds = PyFloat_AsDouble(waited);
    return !PyErr_Occurred();
}

bool bf_knowledge_import(PyObject *exported, bf_jobs *jobs) {
    if (!PyDict_Check(exported)) return refuse("jobs");
    PyObject *key;
    PyObject *job;
    for (Py_ssize_t at = 0; PyDict_Next(exported, &at, &key, &job);) {
        const char *name = PyUnicode_Check(key) ? PyUnicode_AsUTF8AndSize(key, NULL) : NULL;
        if (!name || strlen(name) > BF_MAX_NAME_BYTES || !PyDict_Check(job)) return refuse("jobs");
        if (!import_job(job, bf_jobs_use(jobs, name))) return false;
    }
    return true;
}
