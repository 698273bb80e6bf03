/* A remedy is a way to need less memory that leaves the result as it is, such as recomputing
 * activations. A program offers its own in bf_config.remedies. The tuner gives each a level for
 * every attempt: 0 until slices alone do not fit, and then as little as it takes. */
#ifndef BATCHFIT_REMEDY_H
#define BATCHFIT_REMEDY_H

#include <batchfit/status.h>

#define BF_MAX_REMEDIES 8
#define BF_MAX_REMEDY_LEVELS 255
#define BF_MAX_REMEDY_NAME_BYTES 31

/* Holds any list of names, separated by commas. */
#define BF_REMEDY_LIST_BYTES 256

typedef enum bf_remedy_flag {
    BF_HELPS_SLICES = 1, /* of bf_step */
    BF_HELPS_UPDATE = 2,
    BF_HELPS_EVALUATION = 4, /* the slices of bf_map */
    BF_BEFORE_SLICING = 8,   /* it is tried before slices shrink, not after */
    BF_IF_FASTER = 16 /* it also takes the place of more slices, where the clock favours it */
} bf_remedy_flag;

typedef struct bf_remedy {
    size_t struct_size;
    const char *name; /* small letters, digits and underscores */
    double cost;      /* the share of a step's time that its top level adds, from 0 to 1000 */
    int levels;       /* 1 to BF_MAX_REMEDY_LEVELS; a higher level must need no more memory */
    unsigned flags;   /* bf_remedy_flag values, with at least one BF_HELPS */
    const char *unit; /* what a level counts, such as "blocks", for messages; may be NULL */

    /* Optional, for a remedy that lasts from step to step. Runs before the first slice of an
     * attempt that it helps, if the level is not the one that it last accepted, or 0 at first. A
     * failure counts as that slice's. Pool blocks that it takes are not released by a rollback. */
    bf_status (*apply)(void *user, int level);
    void *user;
} bf_remedy;

#define BF_REMEDY_INIT                                                                             \
    { sizeof(bf_remedy), NULL, 0.0, 1, BF_HELPS_SLICES, NULL, NULL, NULL }

#endif
