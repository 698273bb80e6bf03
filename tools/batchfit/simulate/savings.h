/* The remedies that a simulation offers, and a simple model of what they save and cost.
 *
 * A remedy saves a share of the memory and adds a share of the time, both in proportion to its
 * level. With several, each saves its share of what the others leave, and their times add up. */
#ifndef CLI_SIMULATE_SAVINGS_H
#define CLI_SIMULATE_SAVINGS_H

#include "core/remedies.h"

typedef enum work { WORK_SLICES, WORK_EVALUATION, WORK_UPDATE } work;

/* All zero offers nothing. */
typedef struct savings {
    bf_offers offers;
    double shares[BF_MAX_REMEDIES]; /* that each saves at its top level */
} savings;

savings savings_of_pytorch(void);

/* Takes "name:cost:share", or the name of one of PyTorch's. Returns BF_OK or BF_INVALID_ARGUMENT.
 */
bf_status savings_add(savings *model, const char *text, bf_error *error);

/* For offers whose savings nobody has recorded: as in `given`, else as PyTorch's, else half. */
savings savings_assume(const bf_offers *offers, const savings *given);

/* What is left of the memory that this work needs without remedies: above 0, and at most 1. */
double savings_memory_left(const savings *model, bf_remedy_set remedies, work kind);

/* How many times as long a step takes. */
double savings_slowdown(const savings *model, bf_remedy_set remedies);

#endif
