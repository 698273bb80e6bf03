/* Values over time, in a fixed number of buckets that widen as the time grows. */
#ifndef CLI_REPORT_TIMELINE_H
#define CLI_REPORT_TIMELINE_H

#include "phrase.h"

enum { BUCKETS = 512, MAX_SERIES = 32 };

typedef struct bucket {
    int64_t count;
    double low, high;
    double last, last_time;
    bool follows_gap; /* no line leads here */
} bucket;

typedef struct series {
    uint64_t key;
    uint64_t job; /* of a remedy */
    phrase label;
    bool is_muted; /* drawn in grey */
    uint64_t last_run;
    double last_time, last_value;
    bucket buckets[BUCKETS]; /* a ring: use series_bucket */
} series;

typedef struct chart {
    int count;
    bool left_out_series;
    series series[MAX_SERIES];
} chart;

typedef enum chart_name {
    CHART_SLICE,
    CHART_REMEDIES,
    CHART_MEMORY,
    CHART_FAULTS,
    CHART_LOSSES, /* steps that did not commit, and kills */
    CHART_COUNT
} chart_name;

/* All zero is empty. Bucket n holds the times from n to n + 1 times the width. */
typedef struct timeline {
    double first_time, last_time;
    double bucket_seconds; /* a power of two, or 0 while it is empty */
    chart charts[CHART_COUNT];
} timeline;

/* Call it before adding a value at this time. */
void timeline_cover(timeline *line, double time);

int64_t timeline_bucket_at(const timeline *line, double time);

/* NULL if the chart is full. A new one has no label. */
series *chart_find(chart *plotted, uint64_t key);

void series_add(series *values, const timeline *line, double time, double value, bool follows_gap);

/* Empty for a number outside the timeline. */
bucket series_bucket(const series *values, const timeline *line, int64_t number);

#endif
