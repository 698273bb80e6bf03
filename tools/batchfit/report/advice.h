/* What the reader of a report can do. Each gives an empty phrase if there is nothing to advise. */
#ifndef CLI_REPORT_ADVICE_H
#define CLI_REPORT_ADVICE_H

#include "remedies.h"
#include "tally.h"

/* For the cause of this fault. */
phrase advise_on_fault(const json_t *line, const run_record *run);

phrase advise_on_remedy(const remedy_row *row);
phrase advise_on_exactness(const tally *counts);

#endif
