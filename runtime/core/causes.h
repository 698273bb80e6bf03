/* Why memory ran out. */
#ifndef BF_CORE_CAUSES_H
#define BF_CORE_CAUSES_H

#include <stdbool.h>

typedef enum bf_cause {
    BF_CAUSE_UNKNOWN,
    BF_CAUSE_LARGE_SLICE,
    BF_CAUSE_LEAK,
    BF_CAUSE_OTHER_PROCESS,
    BF_CAUSE_FRAGMENTATION,
    BF_CAUSE_OUTLIER_INPUT,
    BF_CAUSE_OPTIMIZER_STATE,
    BF_CAUSE_MODEL_TOO_LARGE,
    BF_CAUSE_LOWER_LIMIT,
    BF_CAUSE_DRILL,
    BF_CAUSE_SAMPLE_TOO_LARGE,
    BF_CAUSE_WHOLE_BATCH,
    BF_CAUSE_COUNT
} bf_cause;

/* As journals and policies spell it. */
const char *bf_cause_name(bf_cause cause);

/* What to do about it, as a clause without a capital or a full stop. */
const char *bf_cause_advice(bf_cause cause, bool in_pytorch);

#endif
