/* batchfit._core: the state machine with its options, policy and messages. See _core.pyi. */
#include "knowledge.h"

#include "core/lockstep.h"
#include "core/padded.h"
#include "core/status.h"
#include "core/votes.h"
#include "cuda/codes.h"
#include "host/reload.h"

#include "record/messages.h"
#include "system/system.h"

typedef struct {
    PyObject_HEAD bf_host *host;
    PyObject *messages;
    char detail[BF_MESSAGE_BYTES / 2];
} machine_object;

static bf_host *host_of(PyObject *self) {
    return ((machine_object *)self)->host;
}

static bf_machine *machine_of(PyObject *self) {
    return &host_of(self)->machine;
}

/* Paths and policies may put any bytes into a message. */
static PyObject *decode(const char *text) {
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace");
}

/* Messages wait in a list, so that no Python code runs below a C frame of the library. */
static void keep_message(void *messages, bf_log_level level, const char *text) {
    PyObject *message = Py_BuildValue("iN", level, decode(text));
    if (!message || PyList_Append(messages, message) != 0) PyErr_Clear();
    Py_XDECREF(message);
}

/* Sets Python's error for any status but BF_OK. */
static bool succeeds(bf_status status, const bf_error *error) {
    if (status == BF_OK) return true;
    PyObject *arguments = Py_BuildValue("iN", status, decode(error->message));
    if (arguments)
        PyErr_SetObject(status == BF_OUT_OF_MEMORY ? PyExc_MemoryError : PyExc_ValueError,
                        arguments);
    Py_XDECREF(arguments);
    return false;
}

/* The texts are borrowed from the list. Their levels come with each call. */
static bool read_offers(PyObject *offers, bf_remedy remedies[BF_MAX_REMEDIES],
                        const bf_remedy *listed[BF_MAX_REMEDIES + 1]) {
    for (Py_ssize_t i = 0; i < PyList_Size(offers) && i < BF_MAX_REMEDIES; i++) {
        bf_remedy *remedy = &remedies[i];
        *remedy = (bf_remedy)BF_REMEDY_INIT;
        if (!PyArg_ParseTuple(PyList_GetItem(offers, i), "sdIs", &remedy->name, &remedy->cost,
                              &remedy->flags, &remedy->unit))
            return false;
        listed[i] = remedy;
    }
    return true;
}

static bool create_host(machine_object *self, PyObject *options, PyObject *offers,
                        const bf_ranks *ranks) {
    bf_remedy remedies[BF_MAX_REMEDIES];
    const bf_remedy *listed[BF_MAX_REMEDIES + 1] = {NULL};
    if (!read_offers(offers, remedies, listed)) return false;
    const char *texts[BF_OPTION_COUNT * 2 + 1] = {NULL};
    for (Py_ssize_t i = 0; i < PyList_Size(options) && i < BF_OPTION_COUNT * 2; i++)
        if (!(texts[i] = PyBytes_AsString(PyList_GetItem(options, i)))) return false;
    bf_config config = BF_CONFIG_INIT;
    config.options = texts;
    config.ranks = ranks;
    config.remedies = listed;
    config.log = keep_message;
    config.log_user = self->messages;
    bf_error error = BF_ERROR_INIT;
    bf_status status = bf_host_create("pytorch", &config, &self->host, &error);
    return succeeds(status, &error);
}

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    PyObject *options;
    PyObject *offers;
    PyObject *messages;
    bf_ranks ranks = BF_RANKS_INIT;
    if (!PyArg_ParseTuple(arguments, "O!O!O!ii", &PyList_Type, &options, &PyList_Type, &offers,
                          &PyList_Type, &messages, &ranks.rank, &ranks.count))
        return NULL;
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    Py_INCREF(messages);
    ((machine_object *)self)->messages = messages;
    if (!create_host((machine_object *)self, options, offers, &ranks)) Py_CLEAR(self);
    return self;
}

static void destroy(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    bf_host_destroy(host_of(self));
    Py_XDECREF(((machine_object *)self)->messages);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *begin(PyObject *self, PyObject *arguments) {
    const char *name;
    long long samples;
    long long size;
    long long min_slice;
    int evaluates;
    int only_updates;
    int across_ranks;
    int in_lockstep;
    const char *levels;
    Py_ssize_t level_count;
    int slicing;
    long long multiple;
    int checks;
    if (!PyArg_ParseTuple(arguments, "sLLLppppy#(iL)p", &name, &samples, &size, &min_slice,
                          &evaluates, &only_updates, &across_ranks, &in_lockstep, &levels,
                          &level_count, &slicing, &multiple, &checks))
        return NULL;
    bf_request request = {name,
                          samples,
                          size,
                          min_slice,
                          evaluates,
                          .only_updates = only_updates,
                          .across_ranks = across_ranks,
                          .in_lockstep = in_lockstep,
                          .verdict = {(bf_slicing)slicing, multiple},
                          .checks = checks};
    memcpy(request.levels.levels, levels, (size_t)bf_min(level_count, BF_MAX_REMEDIES));
    bf_error error;
    if (bf_request_check(&request, "", &error) != BF_OK)
        return PyErr_Format(PyExc_ValueError, "%s", error.message);
    return PyLong_FromLong(bf_host_begin(host_of(self), &request));
}

static bool has_begun(PyObject *self) {
    if (!machine_of(self)->step.job) PyErr_SetString(PyExc_RuntimeError, "no step has begun");
    return machine_of(self)->step.job != NULL;
}

static PyObject *report(PyObject *self, bf_outcome *outcome) {
    return has_begun(self) ? PyLong_FromLong(bf_host_report(host_of(self), outcome)) : NULL;
}

/* Every step calls it several times, so it parses no format. */
static PyObject *succeed(PyObject *self, PyObject *const *arguments, Py_ssize_t count) {
    return report(self, &(bf_outcome){.strained = count > 0 && PyObject_IsTrue(arguments[0]) > 0,
                                      .undoable = count < 2 || PyObject_IsTrue(arguments[1]) > 0});
}

static PyObject *fail(PyObject *self, PyObject *arguments) {
    int status;
    int suspect;
    int undoable;
    const char *remedy = NULL;
    if (!PyArg_ParseTuple(arguments, "ipp|s", &status, &suspect, &undoable, &remedy)) return NULL;
    bf_outcome outcome = {.status = (bf_status)status, .suspect = suspect, .undoable = undoable};
    int place = remedy ? bf_remedy_find(&machine_of(self)->offers.names, remedy) : -1;
    if (place >= 0) outcome.failed_remedies.levels[place] = BF_MAX_REMEDY_LEVELS;
    return report(self, &outcome);
}

static PyObject *redo(PyObject *self, PyObject *unused) {
    return report(self, &(bf_outcome){.redo = true, .undoable = true});
}

static PyObject *follow(PyObject *self, PyObject *unused) {
    return report(self, &(bf_outcome){.is_outrun = true, .undoable = true});
}

static PyObject *report_verdict(PyObject *self, PyObject *arguments) {
    int slicing;
    long long counts[3] = {0};
    if (!PyArg_ParseTuple(arguments, "(iL)|LL", &slicing, &counts[0], &counts[1], &counts[2]))
        return NULL;
    return report(self, &(bf_outcome){.verdict = {(bf_slicing)slicing, counts[0]},
                                      .samples = counts[1],
                                      .size = counts[2]});
}

static PyObject *rules(PyObject *self, PyObject *unused) {
    const bf_slice_rules *given = &machine_of(self)->options->rules;
    return Py_BuildValue("LL", (long long)given->min_slice, (long long)given->multiple);
}

static PyObject *state_holdings(PyObject *self, PyObject *arguments) {
    long long bytes[3];
    int fit;
    if (!PyArg_ParseTuple(arguments, "LLLp", &bytes[0], &bytes[1], &bytes[2], &fit)) return NULL;
    bf_host_state_holdings(host_of(self), (bf_holdings){bytes[0], bytes[1], bytes[2], fit});
    Py_RETURN_NONE;
}

static PyObject *report_reading(PyObject *self, PyObject *arguments) {
    long long bytes[] = {BF_UNKNOWN, BF_UNKNOWN, BF_UNKNOWN, BF_UNKNOWN, BF_UNKNOWN, BF_UNKNOWN};
    int freed_own = 0;
    int freed_allocator = 0;
    if (!PyArg_ParseTuple(arguments, "LLLL|LLpp", &bytes[0], &bytes[1], &bytes[2], &bytes[3],
                          &bytes[4], &bytes[5], &freed_own, &freed_allocator))
        return NULL;
    bf_reading reading = {bytes[0],   bytes[1], bytes[2], bytes[3],
                          BF_UNKNOWN, bytes[4], bytes[5], false};
    return report(self, &(bf_outcome){.freed_own_cache = freed_own,
                                      .freed_allocator_cache = freed_allocator,
                                      .reading = reading});
}

/* Only a vote on an update can be suspect, and only one on slices can follow retries. So a ballot
 * has one flag for both. */
static PyObject *vote(PyObject *self, PyObject *unused) {
    const bf_outcome *own = &machine_of(self)->step.vote;
    return Py_BuildValue("iii", own->status, own->suspect || own->follows_retries, own->undoable);
}

static PyObject *report_votes(PyObject *self, PyObject *arguments) {
    PyObject *votes;
    int redo;
    if (!PyArg_ParseTuple(arguments, "O!p", &PyList_Type, &votes, &redo)) return NULL;
    bf_outcome agreed = BF_NO_VOTES;
    agreed.redo = redo;
    bool is_on_update = machine_of(self)->step.phase == BF_PHASE_UPDATE;
    for (int rank = 0; rank < PyList_Size(votes); rank++) {
        int parts[3];
        if (!PyArg_ParseTuple(PyList_GetItem(votes, rank), "ipp", &parts[0], &parts[1], &parts[2]))
            return NULL;
        bf_outcome cast = {.status = (bf_status)parts[0],
                           .suspect = parts[1] && is_on_update,
                           .follows_retries = parts[1] && !is_on_update,
                           .undoable = parts[2]};
        bf_votes_add(&agreed, &cast, rank, rank == host_of(self)->ranks.rank);
    }
    return report(self, &agreed);
}

static PyObject *proposal(PyObject *self, PyObject *unused) {
    const bf_proposal *own = &machine_of(self)->step.proposal;
    return Py_BuildValue("LLKKiiii", (long long)own->slices, (long long)own->most_slices,
                         (unsigned long long)own->remedies.bits,
                         (unsigned long long)own->available.bits, own->exactness, own->is_loose,
                         own->is_kept_whole, own->is_checked);
}

static PyObject *report_proposals(PyObject *self, PyObject *proposals) {
    bf_outcome agreed = {.proposal = machine_of(self)->step.proposal};
    for (Py_ssize_t i = 0; i < PyList_Size(proposals); i++) {
        long long counts[2];
        unsigned long long sets[2];
        int parts[4];
        if (!PyArg_ParseTuple(PyList_GetItem(proposals, i), "LLKKippp", &counts[0], &counts[1],
                              &sets[0], &sets[1], &parts[0], &parts[1], &parts[2], &parts[3]))
            return NULL;
        bf_proposal other = {counts[0], counts[1], {sets[0]}, {sets[1]}, (bf_exactness)parts[0],
                             parts[1],  parts[2],  parts[3]};
        agreed.proposal = bf_lockstep_join(&agreed.proposal, &other);
    }
    return PyErr_Occurred() ? NULL : report(self, &agreed);
}

static PyObject *blamed_rank(PyObject *self, PyObject *unused) {
    bf_blame blame = machine_of(self)->step.blame;
    if (!blame.is_another_ranks) Py_RETURN_NONE;
    return PyLong_FromLong(blame.rank);
}

static PyObject *slice(PyObject *self, PyObject *unused) {
    const bf_step_state *step = &machine_of(self)->step;
    return Py_BuildValue("LLLL", (long long)step->first, (long long)step->count,
                         (long long)step->slices_done, (long long)bf_step_slices(step));
}

static PyObject *counts(PyObject *self, PyObject *const *arguments, Py_ssize_t given) {
    const bf_step_state *step = &machine_of(self)->step;
    const bf_plan *plan = &step->plan;
    long long samples = given > 0 ? PyLong_AsLongLong(arguments[0]) : plan->samples;
    if (samples < 1) return PyErr_Occurred() ? NULL : PyTuple_New(0);
    bf_plan other;
    long long slices = given > 1 ? PyLong_AsLongLong(arguments[1]) : 0;
    if (slices < 0) return NULL;
    if (slices > 0) {
        int64_t most = bf_plan_make(&step->rules, samples, 1).slices;
        other = bf_plan_of(&step->rules, samples, bf_min(slices, most));
        plan = &other;
    } else if (samples != plan->samples) {
        other = bf_plan_make(&step->rules, samples, plan->slice);
        plan = &other;
    }
    PyObject *tuple = PyTuple_New(plan->slices);
    for (int64_t i = 0; tuple && i < plan->slices; i++) {
        PyObject *count = PyLong_FromLongLong(bf_plan_count(plan, i));
        if (!count || PyTuple_SetItem(tuple, i, count) != 0) Py_CLEAR(tuple);
    }
    return tuple;
}

static PyObject *pack(PyObject *self, PyObject *arguments) {
    const char *sizes;
    Py_ssize_t bytes;
    long long padded_size;
    long long multiple;
    int may_overfill;
    if (!has_begun(self) || !PyArg_ParseTuple(arguments, "y#LLp", &sizes, &bytes, &padded_size,
                                              &multiple, &may_overfill))
        return NULL;
    bf_padded padded = {(const void *)sizes, bytes / (Py_ssize_t)sizeof(int64_t), padded_size,
                        multiple, may_overfill};
    bf_packing packing;
    PyObject *list = PyList_New(0);
    int64_t first = bf_padded_pack(machine_of(self), &padded, &packing) ? 0 : padded.samples;
    while (list && first < padded.samples) {
        int64_t count = bf_packing_count(&packing, first);
        PyObject *item = PyLong_FromLongLong(count);
        if (!item || PyList_Append(list, item) != 0) Py_CLEAR(list);
        Py_XDECREF(item);
        first += count;
    }
    return list;
}

static PyObject *times_whole(PyObject *self, PyObject *unused) {
    if (!has_begun(self)) return NULL;
    return PyBool_FromLong(bf_speed_times_whole(&machine_of(self)->step.job->speed));
}

static PyObject *note_speed(PyObject *self, PyObject *arguments) {
    long long figures[3];
    double seconds;
    if (!has_begun(self) ||
        !PyArg_ParseTuple(arguments, "LLLd", &figures[0], &figures[1], &figures[2], &seconds))
        return NULL;
    bf_speed_note(&machine_of(self)->step.job->speed, (bf_packed){figures[0], (double)figures[1]},
                  figures[2], seconds);
    Py_RETURN_NONE;
}

static PyObject *ending(PyObject *self, PyObject *unused) {
    const bf_step_state *step = &machine_of(self)->step;
    return Py_BuildValue("iL", step->status, (long long)step->attempts);
}

static PyObject *attempt(PyObject *self, PyObject *unused) {
    const bf_machine *machine = machine_of(self);
    PyObject *levels = PyDict_New();
    for (int i = 0; levels && i < machine->offers.names.count; i++) {
        if (machine->step.batch.remedies.levels[i] == 0) continue;
        PyObject *level = PyLong_FromLong(machine->step.batch.remedies.levels[i]);
        if (!level || PyDict_SetItemString(levels, machine->offers.names.items[i], level) != 0)
            Py_CLEAR(levels);
        Py_XDECREF(level);
    }
    return Py_BuildValue("Nii", levels, machine->step.guard, bf_step_exactness(&machine->step));
}

static PyObject *reclaim_depth(PyObject *self, PyObject *unused) {
    return PyLong_FromLong(machine_of(self)->step.reclaim);
}

static PyObject *wait_seconds(PyObject *self, PyObject *unused) {
    return PyFloat_FromDouble(machine_of(self)->step.wait_seconds);
}

static PyObject *explain(PyObject *self, PyObject *arguments) {
    const char *detail;
    if (!has_begun(self) || !PyArg_ParseTuple(arguments, "z", &detail)) return NULL;
    char message[BF_EXPLANATION_BYTES];
    bf_messages_explain(&host_of(self)->log, &machine_of(self)->step, detail, message,
                        sizeof message);
    return decode(message);
}

static PyObject *settings(PyObject *self, PyObject *unused) {
    const bf_machine *machine = machine_of(self);
    bool wants_peak = machine->adviser.on_commit != NULL;
    int spill = machine->options->spill;
    bool refuses_spill =
        spill == BF_SPILL_OPTION_AUTO ? bf_system_drivers_spill() : spill == BF_SPILL_OPTION_FAULT;
    return Py_BuildValue(
        "{si si sN sd sN sN sN sN}", "log", machine->options->log, "update_guard",
        machine->options->update_guard, "watches_peak", PyBool_FromLong(wants_peak),
        "max_wait_seconds", machine->options->max_wait_seconds, "checks",
        PyBool_FromLong(machine->options->exact != BF_EXACT_OFF), "wants_speed",
        PyBool_FromLong(machine->options->optimize == BF_OPTIMIZE_SPEED), "refuses_spill",
        PyBool_FromLong(refuses_spill), "reloads", PyBool_FromLong(bf_reload_is_on(host_of(self))));
}

static PyObject *reload(PyObject *self, PyObject *unused) {
    bf_error error = BF_ERROR_INIT;
    if (!succeeds(bf_reload_now(host_of(self), &error), &error)) return NULL;
    Py_RETURN_NONE;
}

static PyObject *reload_if_changed(PyObject *self, PyObject *unused) {
    return PyBool_FromLong(bf_reload_if_changed(host_of(self)));
}

static PyObject *is_declined(PyObject *self, PyObject *unused) {
    return PyBool_FromLong(machine_of(self)->step.is_declined);
}

static PyObject *finish_evaluations(PyObject *self, PyObject *unused) {
    machine_of(self)->stop.finishes_evaluations = true;
    Py_RETURN_NONE;
}

static PyObject *has_stopped(PyObject *self, PyObject *unused) {
    return PyBool_FromLong(machine_of(self)->stop.has_stopped);
}

static PyObject *set_stopped(PyObject *self, PyObject *truth) {
    machine_of(self)->stop.has_stopped = PyObject_IsTrue(truth) > 0;
    Py_RETURN_NONE;
}

static PyObject *forget(PyObject *self, PyObject *unused) {
    bf_host_forget_sizes(host_of(self));
    Py_RETURN_NONE;
}

static PyObject *identify(PyObject *self, PyObject *arguments) {
    long long model;
    long long capacity;
    if (!PyArg_ParseTuple(arguments, "LL", &model, &capacity)) return NULL;
    bf_records *records = &host_of(self)->records;
    records->is_identified &=
        model == records->identity.model && capacity == records->identity.capacity;
    records->identity = (bf_identity){model, capacity};
    Py_RETURN_NONE;
}

static PyObject *set_detail(PyObject *self, PyObject *text) {
    char *detail = ((machine_object *)self)->detail;
    const char *bytes = PyBytes_AsString(text);
    if (!bytes) return NULL;
    snprintf(detail, sizeof((machine_object *)self)->detail, "%s", bytes);
    host_of(self)->detail = detail;
    Py_RETURN_NONE;
}

static PyObject *set_cause(PyObject *self, PyObject *text) {
    const char *bytes = PyBytes_AsString(text);
    if (!bytes) return NULL;
    bf_host_state_cause(host_of(self), bytes);
    Py_RETURN_NONE;
}

static PyObject *abandon(PyObject *self, PyObject *unused) {
    if (!machine_of(self)->step.job || machine_of(self)->action == BF_FINISH) Py_RETURN_FALSE;
    bool owes_vote = bf_machine_owes_vote(machine_of(self));
    bf_host_abandon(host_of(self));
    return PyBool_FromLong(owes_vote);
}

static PyObject *close_records(PyObject *self, PyObject *unused) {
    bf_records_close(&host_of(self)->records);
    Py_RETURN_NONE;
}

static PyObject *host_room_bytes(PyObject *module, PyObject *unused) {
    bf_reading reading;
    bf_system_read_room("", &reading);
    return PyLong_FromLongLong(reading.free_bytes);
}

static PyObject *name_cuda_code(PyObject *module, PyObject *code) {
    int overflow;
    long number = PyLong_AsLongAndOverflow(code, &overflow);
    if (PyErr_Occurred()) return NULL;
    return PyUnicode_FromString(bf_status_name(bf_cuda_code_status(number)));
}

static PyObject *export_jobs(PyObject *self, PyObject *unused) {
    return bf_knowledge_export(&machine_of(self)->jobs, &machine_of(self)->offers.names);
}

static PyObject *import_jobs(PyObject *self, PyObject *exported) {
    bf_jobs *jobs = PyMem_Calloc(1, sizeof *jobs);
    if (!jobs) return PyErr_NoMemory();
    bool is_whole = bf_knowledge_import(exported, &machine_of(self)->offers.names, jobs);
    size_t used_bytes = offsetof(bf_jobs, records) + (size_t)jobs->count * sizeof(bf_job_record);
    if (is_whole) memcpy(&machine_of(self)->jobs, jobs, used_bytes);
    PyMem_Free(jobs);
    if (!is_whole) return NULL;
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"begin", begin, METH_VARARGS, NULL},
    {"succeed", (PyCFunction)(void (*)(void))succeed, METH_FASTCALL, NULL},
    {"fail", fail, METH_VARARGS, NULL},
    {"redo", redo, METH_NOARGS, NULL},
    {"follow", follow, METH_NOARGS, NULL},
    {"proposal", proposal, METH_NOARGS, NULL},
    {"report_proposals", report_proposals, METH_O, NULL},
    {"report_verdict", report_verdict, METH_VARARGS, NULL},
    {"rules", rules, METH_NOARGS, NULL},
    {"report_reading", report_reading, METH_VARARGS, NULL},
    {"wait_seconds", wait_seconds, METH_NOARGS, NULL},
    {"slice", slice, METH_NOARGS, NULL},
    {"vote", vote, METH_NOARGS, NULL},
    {"report_votes", report_votes, METH_VARARGS, NULL},
    {"blamed_rank", blamed_rank, METH_NOARGS, NULL},
    {"counts", (PyCFunction)(void (*)(void))counts, METH_FASTCALL, NULL},
    {"pack", pack, METH_VARARGS, NULL},
    {"times_whole", times_whole, METH_NOARGS, NULL},
    {"note_speed", note_speed, METH_VARARGS, NULL},
    {"ending", ending, METH_NOARGS, NULL},
    {"attempt", attempt, METH_NOARGS, NULL},
    {"reclaim_depth", reclaim_depth, METH_NOARGS, NULL},
    {"state_holdings", state_holdings, METH_VARARGS, NULL},
    {"explain", explain, METH_VARARGS, NULL},
    {"settings", settings, METH_NOARGS, NULL},
    {"reload", reload, METH_NOARGS, NULL},
    {"reload_if_changed", reload_if_changed, METH_NOARGS, NULL},
    {"is_declined", is_declined, METH_NOARGS, NULL},
    {"finish_evaluations", finish_evaluations, METH_NOARGS, NULL},
    {"has_stopped", has_stopped, METH_NOARGS, NULL},
    {"set_stopped", set_stopped, METH_O, NULL},
    {"forget", forget, METH_NOARGS, NULL},
    {"export_jobs", export_jobs, METH_NOARGS, NULL},
    {"import_jobs", import_jobs, METH_O, NULL},
    {"identify", identify, METH_VARARGS, NULL},
    {"set_detail", set_detail, METH_O, NULL},
    {"set_cause", set_cause, METH_O, NULL},
    {"abandon", abandon, METH_NOARGS, NULL},
    {"close", close_records, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

/* Python's slots take functions as object pointers. */
static PyType_Slot slots[] = {
    {Py_tp_new, __extension__(void *) create},
    {Py_tp_dealloc, __extension__(void *) destroy},
    {Py_tp_methods, methods},
    {0, NULL},
};

#define CONSTANT(name)                                                                             \
    { #name, BF_##name }

static const struct {
    const char *name;
    long value;
} constants[] = {
    CONSTANT(SPILL_MARGIN_BYTES),
    CONSTANT(OK),
    CONSTANT(OUT_OF_MEMORY),
    CONSTANT(TOO_LARGE),
    CONSTANT(FAILED),
    CONSTANT(DEVICE_LOST),
    CONSTANT(SKIPPED),
    CONSTANT(GAVE_UP),
    CONSTANT(STOPPED),
    CONSTANT(TORN_UPDATE),
    CONSTANT(INTERRUPTED),
    CONSTANT(POLICY_ERROR),
    CONSTANT(SURVEY),
    CONSTANT(MEASURE),
    CONSTANT(PREPARE),
    CONSTANT(PROPOSE),
    CONSTANT(CHECK),
    CONSTANT(RUN_SLICE),
    CONSTANT(AGREE),
    CONSTANT(UPDATE),
    CONSTANT(ROLL_BACK),
    CONSTANT(RECLAIM),
    CONSTANT(WAIT),
    CONSTANT(GIVE_UP),
    CONSTANT(FINISH),
    CONSTANT(SLICING_UNCHECKED),
    CONSTANT(SLICING_UNKNOWN),
    CONSTANT(SLICING_EXACT),
    CONSTANT(SLICING_EXACT_WITH_BATCH),
    CONSTANT(SLICING_INEXACT),
    CONSTANT(SLICING_IMPOSSIBLE),
    CONSTANT(UNCHECKED),
    CONSTANT(EXACT),
    CONSTANT(INEXACT),
    CONSTANT(GUARD_SNAPSHOT),
    CONSTANT(GUARD_NONE),
    CONSTANT(UNKNOWN),
    CONSTANT(RECLAIM_QUICK),
    CONSTANT(RECLAIM_THOROUGH),
    CONSTANT(HELPS_SLICES),
    CONSTANT(HELPS_UPDATE),
    CONSTANT(HELPS_EVALUATION),
};

PyMODINIT_FUNC PyInit__core(void) {
    static PyMethodDef functions[] = {{"host_room_bytes", host_room_bytes, METH_NOARGS, NULL},
                                      {"name_cuda_code", name_cuda_code, METH_O, NULL},
                                      {NULL, NULL, 0, NULL}};
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "batchfit._core",
                                     .m_size = -1, .m_methods = functions};
    static PyType_Spec spec = {"batchfit._core.Machine", sizeof(machine_object), 0,
                               Py_TPFLAGS_DEFAULT, slots};
    PyObject *module = PyModule_Create(&definition);
    PyObject *type = module ? PyType_FromSpec(&spec) : NULL;
    bool is_built = type && PyModule_AddObjectRef(module, "Machine", type) == 0 &&
                    PyModule_AddStringConstant(module, "VERSION", bf_version()) == 0;
    for (size_t i = 0; is_built && i < BF_COUNT(constants); i++)
        is_built = PyModule_AddIntConstant(module, constants[i].name, constants[i].value) == 0;
    Py_XDECREF(type);
    if (!is_built) Py_CLEAR(module);
    return module;
}
