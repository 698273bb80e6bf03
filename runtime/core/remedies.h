/* The remedies that a host offers, and sets of them. */
#ifndef BF_CORE_REMEDIES_H
#define BF_CORE_REMEDIES_H

#include <batchfit/remedy.h>

/* A level for each remedy, by its place among the offers. All zero is the empty set. A mask is a
 * set whose levels are 0 or BF_MAX_REMEDY_LEVELS. */
typedef union bf_remedy_set {
    uint64_t bits;
    uint8_t levels[BF_MAX_REMEDIES];
} bf_remedy_set;

#define BF_NO_REMEDIES ((bf_remedy_set){0})

static inline bf_remedy_set bf_remedies_masked(bf_remedy_set set, bf_remedy_set mask) {
    return (bf_remedy_set){set.bits & mask.bits};
}

/* Whether no level of `less` is above that of `more`. */
bool bf_remedies_within(bf_remedy_set less, bf_remedy_set more);

/* Level by level, the higher and the lower. */
bf_remedy_set bf_remedies_joined(bf_remedy_set left, bf_remedy_set right);
bf_remedy_set bf_remedies_capped(bf_remedy_set set, bf_remedy_set most);

/* What the places of a set stand for. Whatever stores a set stores these with it. */
typedef struct bf_remedy_names {
    int count;
    char items[BF_MAX_REMEDIES][BF_MAX_REMEDY_NAME_BYTES + 1];
} bf_remedy_names;

/* The name's place, or -1. Letter case does not matter. */
int bf_remedy_find(const bf_remedy_names *names, const char *name);

/* False if the list is full or has the name, or that is no name for a remedy. */
bool bf_remedy_names_add(bf_remedy_names *names, const char *name, size_t length);

/* Moves each level to the place of its name in `to`. False if one had to be left out. */
bool bf_remedies_translate(bf_remedy_set *set, const bf_remedy_names *from,
                           const bf_remedy_names *to);

/* The names of those that are in force, with `separator` between them. Gives `text`. */
const char *bf_remedies_list(const bf_remedy_names *names, bf_remedy_set set, const char *separator,
                             char text[BF_MESSAGE_BYTES]);

/* All zero is a host that offers none. */
typedef struct bf_offers {
    bf_remedy_names names;
    struct bf_offer {
        int64_t cost_permille; /* whole, so that a journal holds it exactly */
        unsigned flags;
        char unit[BF_MAX_REMEDY_NAME_BYTES + 1];
    } items[BF_MAX_REMEDIES];
    bf_remedy_set levels;
    bf_remedy_set for_slices, for_update, for_evaluation, before_slicing,
        if_faster;         /* masks, by flag */
    bf_remedy_set allowed; /* a mask, by the option */
} bf_offers;

/* Returns BF_OK or BF_INVALID_ARGUMENT. */
bf_status bf_offers_add(bf_offers *offers, const bf_remedy *remedy, bf_error *error);

/* Finds a name that a user gave. *place is -1 for one of batchfit's own remedies that this host
 * does not offer, so that one setting can serve several programs. Any other name is refused. */
bf_status bf_offers_look_up(const bf_offers *offers, const char *name, int *place, bf_error *error);

/* Takes the value of the option `remedies`. A failure changes nothing. */
bf_status bf_offers_allow(bf_offers *offers, const char *option, bf_error *error);

#endif
