#ifndef CARD_BUDGET_H
#define CARD_BUDGET_H

#include <stdbool.h>
#include <stddef.h>

/* The tests read and write these directly. */
typedef struct budget {
    size_t total_bytes, neighbour_bytes, used_bytes, allocations;
    size_t may_spill, spills; /* as on Windows: blocks are granted past the total, and counted */
} budget;

extern budget card_budget;

/* False if so much is not free. */
bool card_take(size_t bytes);

#endif
