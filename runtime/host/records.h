/* Opens and closes a tuner's journal and profile as its options say. */
#ifndef BF_HOST_RECORDS_H
#define BF_HOST_RECORDS_H

#include "tuner/tuner.h"

/* Replaces those whose path differs from the one in `previous`, which is NULL for a new tuner.
 * Returns BF_OK, BF_INVALID_ARGUMENT or BF_OUT_OF_MEMORY. A failure leaves the old ones. */
bf_status bf_records_open(bf_tuner *tuner, const bf_options *previous, bf_error *error);

void bf_records_close(bf_tuner *tuner);

#endif
