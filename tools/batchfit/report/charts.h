/* Which lines of a journal go on which chart. */
#ifndef CLI_REPORT_CHARTS_H
#define CLI_REPORT_CHARTS_H

#include "runs.h"
#include "timeline.h"

void charts_add(timeline *charts, const json_t *line, const run_record *run);

/* "train", or "train, rank 3". */
phrase describe_job(const excerpt *name, int64_t rank);

/* "recompute in train, rank 3". */
phrase describe_remedy(const excerpt *name, const excerpt *job, int64_t rank);

/* "other process" for other_process. */
phrase describe_cause(const excerpt *name);

#endif
