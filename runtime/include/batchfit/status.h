/* Statuses and error text.
 *
 * A public struct that starts with `struct_size` may gain fields at its end. Start it from its
 * _INIT macro, and the program keeps working with later versions of the library. */
#ifndef BATCHFIT_STATUS_H
#define BATCHFIT_STATUS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if !defined(_WIN32)
#define BF_VISIBLE __attribute__((visibility("default")))
#elif defined(BF_BUILDING_DLL)
#define BF_VISIBLE __declspec(dllexport)
#else
#define BF_VISIBLE
#endif

#ifdef __cplusplus
#define BF_API extern "C" BF_VISIBLE
#else
#define BF_API extern BF_VISIBLE
#endif

/* Lets a program in C99 take what C11 has added. */
#ifdef __GNUC__
#define BF_EXTENSION __extension__
#else
#define BF_EXTENSION
#endif

/* Stands for a number of bytes that could not be measured. */
#define BF_UNKNOWN (-1)

#define BF_MESSAGE_BYTES 512

typedef enum bf_status {
    BF_OK = 0,
    BF_OUT_OF_MEMORY = 1,    /* a smaller slice, or waiting, may help */
    BF_TOO_LARGE = 2,        /* a smaller slice helps; more memory never will */
    BF_FAILED = 3,           /* the caller's own error */
    BF_DEVICE_LOST = 4,      /* only a new process can use the device again */
    BF_SKIPPED = 5,          /* the policy dropped this batch */
    BF_GAVE_UP = 6,          /* nothing fit; state is that of the last committed step */
    BF_TORN_UPDATE = 7,      /* the update may be half applied: reload a checkpoint */
    BF_INTERRUPTED = 8,      /* see bf_tuner_interrupt */
    BF_INVALID_ARGUMENT = 9, /* the call was refused and changed nothing */
    BF_POLICY_ERROR = 10,    /* the policy could not be loaded */
    BF_STOPPED = 11          /* the policy ends the run; state is that of the last committed step */
} bf_status;

/* Owned by the caller and written only on failure. NULL may be passed wherever one is taken. */
typedef struct bf_error {
    size_t struct_size;
    char message[BF_MESSAGE_BYTES];
} bf_error;

#define BF_ERROR_INIT                                                                              \
    { sizeof(bf_error), "" }

/* A static string such as "out of memory", for any value. Any thread. */
BF_API const char *bf_status_text(bf_status status);

/* The library's version as a static string, "major.minor.patch". Any thread. */
BF_API const char *bf_version(void);

#endif
