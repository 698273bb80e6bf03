/* What the jobs have learned, as plain Python values. The names here are a stored format. */
#ifndef BF_PYTHON_KNOWLEDGE_H
#define BF_PYTHON_KNOWLEDGE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "core/jobs.h"

/* A dict of job names to dicts, or NULL with an exception set. */
PyObject *bf_knowledge_export(const bf_jobs *jobs, const bf_remedy_names *names);

/* Fills an empty table. False with an exception set. */
bool bf_knowledge_import(PyObject *exported, const bf_remedy_names *names, bf_jobs *jobs);

#endif
