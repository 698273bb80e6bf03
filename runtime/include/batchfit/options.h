/* The option table and the shipped policies, for programs that list them. Any thread. */
#ifndef BATCHFIT_OPTIONS_H
#define BATCHFIT_OPTIONS_H

#include <batchfit/status.h>

/* Owned by the library. */
typedef struct bf_option_info {
    const char *name;
    const char *accepts; /* type and range, in words */
    const char *default_value;
    const char *help;
} bf_option_info;

/* Each counts from 0, and returns NULL past the last. */
BF_API const bf_option_info *bf_option_at(size_t index);
BF_API const char *bf_policy_name_at(size_t index);

#endif
