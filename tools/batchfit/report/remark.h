/* The latest line of some kind. */
#ifndef CLI_REPORT_REMARK_H
#define CLI_REPORT_REMARK_H

#include "journal/fields.h"

typedef struct remark {
    double time;
    excerpt job;
    int64_t rank, index;
    excerpt text;
} remark;

/* False, and no change, if `latest` is of a later time than the line. */
static inline bool remark_keep(remark *latest, const json_t *line, int64_t rank,
                               const char *text_key) {
    double time = field_seconds(line, "time");
    if (time < latest->time) return false;
    *latest = (remark){time, field_excerpt(line, "name"), rank, field_count(line, "index"),
                       field_excerpt(line, text_key)};
    return true;
}

#endif
