/* Turns a journal's fields back into the state machine's types. */
#ifndef CLI_REPLAY_RESTORE_H
#define CLI_REPLAY_RESTORE_H

#include <jansson.h>

#include "record/journal.h"

/* Each is false if the field is missing or out of range. Unknown options are left out. */
bool restore_options(const json_t *line, bf_options *options);
bool restore_knowledge(const json_t *line, bf_job_record *job);

/* False if the step had sizes that the line does not hold. The request keeps `sizes`. */
bool restore_sizes(const json_t *line, bf_request *request, int64_t sizes[BF_MAX_JOURNALED_SIZES]);

bf_reading restore_reading(const json_t *line);
bf_verdict restore_verdict(const json_t *line);
bf_status restore_fault_status(const json_t *line);
bf_move restore_move(const json_t *line, const bf_offers *offers);

/* From a line that has the options, which have been restored. */
bool restore_offers(const json_t *line, const bf_options *options, bf_offers *offers);

bf_remedy_set restore_remedies(const json_t *line, const char *key, const bf_offers *offers);

#endif
