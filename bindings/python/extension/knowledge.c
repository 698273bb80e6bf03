#include "knowledge.h"

#include "core/knowledge.h"

static const bf_field *const count_lists[] = {bf_deciding_counts, bf_other_counts, NULL};

/* Takes over the reference to `value`, which may be NULL after an error. */
static bool put(PyObject *dict, const char *key, PyObject *value) {
    bool is_put = value && PyDict_SetItemString(dict, key, value) == 0;
    Py_XDECREF(value);
    return is_put;
}

static PyObject *export_observations(const bf_observations *observations, bool have_origins) {
    PyObject *list = PyList_New(0);
    for (int i = 0; list && i < observations->count; i++) {
        if (have_origins && observations->items[i].since == BF_FROM_PROFILE) continue;
        int64_t parts[BF_OBSERVATION_PARTS];
        bf_observation_split(&observations->items[i], parts);
        PyObject *item =
            Py_BuildValue("[LLLLL]", (long long)parts[0], (long long)parts[1], (long long)parts[2],
                          (long long)parts[3], (long long)parts[4]);
        if (!item || PyList_Append(list, item) != 0) Py_CLEAR(list);
        Py_XDECREF(item);
    }
    return list;
}

static PyObject *export_job(const bf_job_record *job) {
    PyObject *dict = Py_BuildValue("{sd}", "waited_seconds", job->stats.waited_seconds);
    for (const bf_field *const *list = count_lists; *list; list++)
        for (const bf_field *field = *list; dict && field->name; field++)
            if (!put(dict, field->name, PyLong_FromLongLong(*bf_count_in(job, field))))
                Py_CLEAR(dict);
    for (const bf_field *field = bf_observation_lists; dict && field->name; field++) {
        const bf_observations *observations = bf_observations_in(job, field);
        if (!put(dict, field->name,
                 export_observations(observations, observations == &job->search.too_large)))
            Py_CLEAR(dict);
    }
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

static bool read_integer(PyObject *value, int64_t *integer) {
    int overflow = 0;
    if (!value || !PyLong_Check(value)) return false;
    *integer = PyLong_AsLongLongAndOverflow(value, &overflow);
    return !overflow;
}

static bool import_observations(PyObject *list, bf_observations *observations) {
    if (!list || !PyList_Check(list)) return false;
    for (Py_ssize_t i = 0; i < PyList_Size(list); i++) {
        PyObject *item = PyList_GetItem(list, i);
        int64_t parts[BF_OBSERVATION_PARTS];
        if (!PyList_Check(item) || PyList_Size(item) != BF_OBSERVATION_PARTS) return false;
        for (int part = 0; part < BF_OBSERVATION_PARTS; part++)
            if (!read_integer(PyList_GetItem(item, part), &parts[part])) return false;
        if (!bf_observations_add_parts(observations, parts)) return false;
    }
    return true;
}

static bool import_job(PyObject *dict, bf_job_record *job) {
    for (const bf_field *const *list = count_lists; *list; list++)
        for (const bf_field *field = *list; field->name; field++) {
            int64_t count;
            if (!read_integer(PyDict_GetItemString(dict, field->name), &count) ||
                !bf_count_set(job, field, count))
                return refuse(field->name);
        }
    for (const bf_field *field = bf_observation_lists; field->name; field++)
        if (!import_observations(PyDict_GetItemString(dict, field->name),
                                 bf_observations_in(job, field)))
            return refuse(field->name);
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
