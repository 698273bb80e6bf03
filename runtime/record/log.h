/* Where messages go. */
#ifndef BF_RECORD_LOG_H
#define BF_RECORD_LOG_H

#include <batchfit/tuner.h>

#include "core/error.h"
#include "core/options.h"

/* Holds the longest message, which tells why a step gave up. */
enum { BF_EXPLANATION_BYTES = 2 * BF_MESSAGE_BYTES };

typedef struct bf_log {
    const bf_options *options;
    void (*write)(void *user, bf_log_level level, const char *message); /* or standard error */
    void *user;
    const bf_ranks *ranks; /* with more than one, each line names this one */
    const char *host;      /* "c", "pytorch" or "lua", whose users need different advice */
} bf_log;

static inline bool bf_log_shows(const bf_log *log, bf_log_level level) {
    return (int)level <= log->options->log;
}

void bf_log_write(const bf_log *log, bf_log_level level, const char *format, ...) BF_PRINTF(3);

#endif
