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
        int count = bf_observation_split(&observations->items[i], parts);
        PyObject *item = PyList_New(count);
        for (int part = 0; item && part < count; part++) {
            PyObject *number = PyLong_FromLongLong(parts[part]);
            if (!number || PyList_SetItem(item, part, number) != 0) Py_CLEAR(item);
        }
        if (!item || PyList_Append(list, item) != 0) Py_CLEAR(list);
        Py_XDECREF(item);
    }
    return list;
}

static PyObject *export_names(const bf_remedy_names *names) {
    PyObject *list = PyList_New(names->count);
    for (int i = 0; list && i < names->count; i++) {
        PyObject *name = PyUnicode_FromString(names->items[i]);
        if (!name || PyList_SetItem(list, i, name) != 0) Py_CLEAR(list);
    }
    return list;
}

static bool is_stored(const bf_field *field, bool has_remedies, bool is_set) {
    return field->storage == BF_ALWAYS_STORED ||
           (field->storage == BF_STORED_WITH_REMEDIES ? has_remedies : is_set);
}

static bool is_left_out(PyObject *dict, const bf_field *field) {
    return field->storage != BF_ALWAYS_STORED && !PyDict_GetItemString(dict, field->name);
}

/* A job that has met no fault is written as the first release wrote it. */
static PyObject *export_job(const bf_job_record *job, const bf_remedy_names *names) {
    bool has_remedies = bf_knowledge_has_remedies(job);
    PyObject *dict = Py_BuildValue("{sd}", "waited_seconds", job->stats.waited_seconds);
    if (dict && has_remedies && !put(dict, "remedies", export_names(names))) Py_CLEAR(dict);
    for (const bf_field *const *list = count_lists; *list; list++)
        for (const bf_field *field = *list; dict && field->name; field++)
            if (is_stored(field, has_remedies, *bf_count_in(job, field) != 0) &&
                !put(dict, field->name, PyLong_FromLongLong(*bf_count_in(job, field))))
                Py_CLEAR(dict);
    for (const bf_field *field = bf_observation_lists; dict && field->name; field++) {
        const bf_observations *observations = bf_observations_in(job, field);
        if (is_stored(field, has_remedies, observations->count > 0) &&
            !put(dict, field->name,
                 export_observations(observations, observations == &job->search.too_large)))
            Py_CLEAR(dict);
    }
    return dict;
}

PyObject *bf_knowledge_export(const bf_jobs *jobs, const bf_remedy_names *names) {
    PyObject *dict = PyDict_New();
    for (int i = 0; dict && i < jobs->count; i++)
        if (!put(dict, jobs->records[i].name, export_job(&jobs->records[i], names))) Py_CLEAR(dict);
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
        int64_t parts[BF_OBSERVATION_PARTS] = {0};
        Py_ssize_t count = PyList_Check(item) ? PyList_Size(item) : 0;
        if (count < BF_FIXED_PARTS || count > BF_OBSERVATION_PARTS) return false;
        for (int part = 0; part < count; part++)
            if (!read_integer(PyList_GetItem(item, part), &parts[part])) return false;
        if (!bf_observations_add_parts(observations, parts)) return false;
    }
    return true;
}

static bool import_names(PyObject *list, bf_remedy_names *names) {
    if (!PyList_Check(list)) return false;
    for (Py_ssize_t i = 0; i < PyList_Size(list); i++) {
        PyObject *item = PyList_GetItem(list, i);
        Py_ssize_t length;
        const char *name = PyUnicode_Check(item) ? PyUnicode_AsUTF8AndSize(item, &length) : NULL;
        if (!name || !bf_remedy_names_add(names, name, (size_t)length)) return false;
    }
    return true;
}

static bool import_job(PyObject *dict, const bf_remedy_names *names, bf_job_record *job) {
    PyObject *remedies = PyDict_GetItemString(dict, "remedies");
    bf_remedy_names stored = {0};
    if (remedies && !import_names(remedies, &stored)) return refuse("remedies");
    for (const bf_field *const *list = count_lists; *list; list++)
        for (const bf_field *field = *list; field->name; field++) {
            if (is_left_out(dict, field)) continue;
            int64_t count;
            if (!read_integer(PyDict_GetItemString(dict, field->name), &count) ||
                !bf_count_set(job, field, count))
                return refuse(field->name);
        }
    for (const bf_field *field = bf_observation_lists; field->name; field++)
        if (!is_left_out(dict, field) &&
            !import_observations(PyDict_GetItemString(dict, field->name),
                                 bf_observations_in(job, field)))
            return refuse(field->name);
    bf_knowledge_translate(job, &stored, names);
    PyObject *waited = PyDict_GetItemString(dict, "waited_seconds");
    if (!waited || !(PyFloat_Check(waited) || PyLong_Check(waited)))
        return refuse("waited_seconds");
    job->stats.waited_seconds = PyFloat_AsDouble(waited);
    return !PyErr_Occurred();
}

bool bf_knowledge_import(PyObject *exported, const bf_remedy_names *names, bf_jobs *jobs) {
    if (!PyDict_Check(exported)) return refuse("jobs");
    PyObject *key;
    PyObject *job;
    for (Py_ssize_t at = 0; PyDict_Next(exported, &at, &key, &job);) {
        const char *name = PyUnicode_Check(key) ? PyUnicode_AsUTF8AndSize(key, NULL) : NULL;
        if (!name || strlen(name) > BF_MAX_NAME_BYTES || !PyDict_Check(job)) return refuse("jobs");
        if (!import_job(job, names, bf_jobs_use(jobs, name))) return false;
    }
    return true;
}
