#include "readings.h"

#include "diagnosis/diagnosis.h"
#include "system/system.h"

/* Asking malloc walks its free lists. Where that is slow, or nothing has risen for a long while, it
 * gets one part in this of the time. */
enum { HEAP_SHARE = 200 };
static const double SLOW_HEAP_SECONDS = 0.002;

static bf_heap read_heap(bf_heap_pace *pace, const bf_history *history, bool is_survey) {
    double began_at = bf_system_seconds();
    bool may_skip = is_survey && (pace->reading_seconds > SLOW_HEAP_SECONDS ||
                                  bf_trend_is_calm(&history->trend, history->steps_begun));
    if (may_skip && began_at < pace->read_at + pace->reading_seconds * HEAP_SHARE)
        return (bf_heap){BF_UNKNOWN, 0};
    double work_began_at = bf_system_work_seconds();
    bf_heap heap = bf_system_read_heap();
    pace->reading_seconds = bf_system_work_seconds() - work_began_at;
    pace->read_at = began_at;
    return heap;
}

void bf_reading_complete(bf_heap_pace *pace, const bf_history *history, bf_reading *reading,
                         bool is_survey) {
    if (reading->free_bytes != BF_UNKNOWN) {
        if (reading->total_bytes != BF_UNKNOWN && reading->held_bytes != BF_UNKNOWN)
            reading->other_bytes =
                bf_max(reading->total_bytes - reading->free_bytes - reading->held_bytes, 0);
        return;
    }
    bf_heap heap = {reading->held_bytes, 0};
    if (heap.held_bytes == BF_UNKNOWN) heap = read_heap(pace, history, is_survey);
    reading->held_bytes = heap.held_bytes;
    if (is_survey && !bf_diagnosis_wants_room(history)) return;
    bf_system_read_room("", reading);
    if (reading->free_bytes != BF_UNKNOWN)
        reading->free_bytes = bf_min(reading->free_bytes + heap.spare_bytes, reading->total_bytes);
}
