#include "timeline.h"

#include <math.h>
#include <string.h>

static const double NARROWEST_BUCKET_SECONDS = 0x1p-10;

int64_t timeline_bucket_at(const timeline *line, double time) {
    return (int64_t)(time / line->bucket_seconds);
}

static void merge(bucket *into, const bucket *from) {
    if (from->count == 0) return;
    if (into->count == 0) {
        *into = *from;
        return;
    }
    into->count += from->count;
    into->low = fmin(into->low, from->low);
    into->high = fmax(into->high, from->high);
    if (from->last_time < into->last_time) return;
    into->last = from->last;
    into->last_time = from->last_time;
}

static void halve(series *values, int64_t first, int64_t last) {
    bucket wider[BUCKETS] = {0};
    for (int64_t number = first; number <= last; number++)
        merge(&wider[number / 2 % BUCKETS], &values->buckets[number % BUCKETS]);
    memcpy(values->buckets, wider, sizeof wider);
}

static void widen_buckets(timeline *line) {
    int64_t first = timeline_bucket_at(line, line->first_time);
    int64_t last = timeline_bucket_at(line, line->last_time);
    for (chart *each = line->charts; each < line->charts + CHART_COUNT; each++)
        for (int i = 0; i < each->count; i++) halve(&each->series[i], first, last);
    line->bucket_seconds *= 2;
}

void timeline_cover(timeline *line, double time) {
    if (line->bucket_seconds == 0) {
        line->bucket_seconds = NARROWEST_BUCKET_SECONDS;
        line->first_time = line->last_time = time;
    }
    double first = fmin(line->first_time, time);
    double last = fmax(line->last_time, time);
    while (timeline_bucket_at(line, last) - timeline_bucket_at(line, first) >= BUCKETS)
        widen_buckets(line);
    line->first_time = first;
    line->last_time = last;
}

series *chart_find(chart *plotted, uint64_t key) {
    for (int i = 0; i < plotted->count; i++)
        if (plotted->series[i].key == key) return &plotted->series[i];
    plotted->left_out_series |= plotted->count == MAX_SERIES;
    if (plotted->left_out_series) return NULL;
    plotted->series[plotted->count].key = key;
    return &plotted->series[plotted->count++];
}

void series_add(series *values, const timeline *line, double time, double value, bool follows_gap) {
    merge(&values->buckets[timeline_bucket_at(line, time) % BUCKETS],
          &(bucket){1, value, value, value, time, follows_gap});
    values->last_time = time;
    values->last_value = value;
}

bucket series_bucket(const series *values, const timeline *line, int64_t number) {
    bool is_inside = number >= timeline_bucket_at(line, line->first_time) &&
                     number <= timeline_bucket_at(line, line->last_time);
    return is_inside ? values->buckets[number % BUCKETS] : (bucket){0};
}
