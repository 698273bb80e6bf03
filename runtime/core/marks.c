#include "marks.h"

#include <string.h>

void bf_marks_remove(bf_marks *marks, int index) {
    marks->count--;
    memmove(&marks->items[index], &marks->items[index + 1],
            (size_t)(marks->count - index) * sizeof(bf_mark));
}

void bf_marks_add(bf_marks *marks, bf_mark mark) {
    if (marks->count == BF_MAX_MARKS) bf_marks_remove(marks, 0);
    marks->items[marks->count++] = mark;
}

const bf_mark *bf_marks_find_heavier(const bf_marks *marks, bf_load load) {
    for (int i = 0; i < marks->count; i++)
        if (bf_load_within(load, marks->items[i].load)) return &marks->items[i];
    return NULL;
}

const bf_mark *bf_marks_find_lighter(const bf_marks *marks, bf_load load) {
    for (int i = 0; i < marks->count; i++)
        if (bf_load_within(marks->items[i].load, load)) return &marks->items[i];
    return NULL;
}

void bf_marks_remove_heavier(bf_marks *marks, bf_load load, int64_t since) {
    for (int i = marks->count - 1; i >= 0; i--)
        if (marks->items[i].since >= since && bf_load_within(load, marks->items[i].load))
            bf_marks_remove(marks, i);
}

void bf_marks_remove_lighter(bf_marks *marks, bf_load load) {
    for (int i = marks->count - 1; i >= 0; i--)
        if (bf_load_within(marks->items[i].load, load)) bf_marks_remove(marks, i);
}

bool bf_marks_keep_heaviest(bf_marks *marks, bf_load load) {
    if (bf_marks_find_heavier(marks, load)) return false;
    bf_marks_remove_lighter(marks, load);
    bf_marks_add(marks, (bf_mark){.load = load});
    return true;
}

bool bf_marks_keep_lightest(bf_marks *marks, bf_load load) {
    if (bf_marks_find_lighter(marks, load)) return false;
    bf_marks_remove_heavier(marks, load, 0);
    bf_marks_add(marks, (bf_mark){.load = load});
    return true;
}

const bf_mark *bf_marks_smallest(const bf_marks *marks, int64_t size) {
    const bf_mark *smallest = NULL;
    for (int i = 0; i < marks->count; i++) {
        const bf_mark *mark = &marks->items[i];
        if (mark->load.size > size) continue;
        if (!smallest || mark->load.slice < smallest->load.slice) smallest = mark;
    }
    return smallest;
}

int64_t bf_marks_largest_below(const bf_marks *marks, bf_load load) {
    int64_t largest = 0;
    for (int i = 0; i < marks->count; i++) {
        bf_load marked = marks->items[i].load;
        if (marked.size < load.size || marked.accumulating < load.accumulating) continue;
        if (marked.slice < load.slice && marked.slice > largest) largest = marked.slice;
    }
    return largest;
}
