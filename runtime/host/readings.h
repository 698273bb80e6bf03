/* Fills in what a host's own memory reading leaves out. */
#ifndef BF_HOST_READINGS_H
#define BF_HOST_READINGS_H

#include "diagnosis/history.h"

/* When the heap was last read, and how long that took. All zero at first. */
typedef struct bf_heap_pace {
    double read_at, reading_seconds;
} bf_heap_pace;

/* A reading that tells nothing of the device is completed from the operating system. */
void bf_reading_complete(bf_heap_pace *pace, const bf_history *history, bf_reading *reading,
                         bool is_survey);

#endif
